"""What all kinds of workspace share: a package, and the reading of manifests and member globs."""

import json
import posixpath
import tomllib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct
from wcmatch import glob

from ci_parallel.core.errors import Code, StepError
from ci_parallel.core.globs import PathPatterns
from ci_parallel.core.values import Json
from ci_parallel.system.files import read_text_file, reason
from ci_parallel.system.tree import Tree

_GLOB_FLAGS = glob.GLOBSTAR | glob.BRACE
_INSTALLED = ("node_modules", "bower_components", ".venv")


class Edge(NamedTuple):
    """A dependency on the package in a directory. There may be none there."""

    path: str
    # It is a dev, peer or optional dependency, which gives way in a cycle.
    is_weak: bool = False


class Package(Struct, frozen=True):
    name: str
    # Relative to the workspace, which is itself `.`.
    path: str
    kind: str
    edges: Sequence[Edge]
    scripts: Sequence[str] = ()
    # The root has it as a dev dependency, so any package may use it, as with a shared config.
    is_shared: bool = False


@contextmanager
def reading(path: str) -> Iterator[None]:
    """Names the manifest in any error that its content causes."""
    try:
        yield
    except (OSError, ValueError) as error:
        raise StepError(Code.ITEMS_ERROR, f"cannot read {path}: {reason(error)}") from None
    except (TypeError, AttributeError, LookupError) as error:
        message = f"cannot read {path}: a field is missing or has the wrong type ({error})"
        raise StepError(Code.ITEMS_ERROR, message) from None


def read_manifest(root: Path, path: str, parse: Callable[[str], Json] | None = None) -> Json:
    """A file that is not there reads as an empty mapping. Raises StepError."""
    if not (root / path).is_file():
        return {}
    parse = parse or (tomllib.loads if path.endswith(".toml") else json.loads)
    with reading(path):
        return dict(parse(read_text_file(root / path)) or {})


def within(directory: str, path: str) -> str:
    return posixpath.normpath(posixpath.join(directory, path))


def directories_with(root: Path, manifest: str, patterns: Iterable[str]) -> list[str]:
    """The directories that match one of the globs and have the manifest."""
    files = [posixpath.normpath(f"{pattern}/{manifest}") for pattern in patterns]
    found = Tree(root, (), lambda: None).find(
        PathPatterns(files),
        follows_links=True,
        may_enter=lambda directory: posixpath.basename(directory.path) not in _INSTALLED,
    )
    # That search also matches names with a leading dot, which only uv and Cargo do.
    matcher = glob.compile(files, flags=_GLOB_FLAGS | glob.DOTGLOB * manifest.endswith(".toml"))
    paths = matcher.filter([entry.path for entry in found if entry.is_file])
    return [posixpath.dirname(path) or "." for path in paths]


def matches_any(path: str, patterns: Iterable[str]) -> bool:
    return glob.globmatch(path, list(map(posixpath.normpath, patterns)), flags=_GLOB_FLAGS)


def table(data: Mapping[str, Json], *keys: str) -> Json:
    """The mapping at these keys, which is empty if any of them is missing."""
    for key in keys:
        data = data.get(key) or {}
    return data
