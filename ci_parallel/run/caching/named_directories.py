"""The files that a script reads without naming them: those in a directory, and a tool's own."""

import glob
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from ci_parallel.run.caching.by_products import CACHE_TAG, VIRTUAL_ENVIRONMENT
from ci_parallel.system.file_sets.git_status import ignored_among
from ci_parallel.system.file_sets.tree import Tree

# The files in which a tool looks up what to do. Lock files are left out, since tools rewrite them.
_TOOL_FILES = {
    **dict.fromkeys(("make", "gmake"), ("[Mm]akefile", "GNUmakefile", "*.mk")),
    **dict.fromkeys(("npm", "npx", "pnpm", "yarn", "bun"), ("package.json",)),
    **dict.fromkeys(("uv", "poetry", "pdm", "hatch"), ("pyproject.toml",)),
    **dict.fromkeys(("gradle", "gradlew"), ("build.gradle*", "settings.gradle*")),
    **dict.fromkeys(("mvn", "mvnw"), ("pom.xml",)),
    "pytest": ("pyproject.toml", "pytest.ini", "setup.cfg", "tox.ini", "conftest.py"),
    "tox": ("pyproject.toml", "tox.ini", "tox.toml"),
    "nox": ("noxfile.py",),
    "just": ("[Jj]ustfile", ".justfile"),
    "task": ("[Tt]askfile.y*ml",),
    "rake": ("Rakefile",),
    "cargo": ("Cargo.toml",),
    "go": ("go.mod",),
    "tsc": ("tsconfig*.json",),
    "deno": ("deno.json*",),
    "composer": ("composer.json",),
}
_NO_SOURCES = frozenset({".git", "node_modules", "__pycache__"})
# Where a script names a directory in order to write to it, or only prints its name.
_NOT_READ = re.compile(
    r"(?:^|[;|&({])[ \t]*(?:mkdir|echo|printf)[ \t][^\n;|&()`]*+(?!\|[^|])"
    r"|[ \t](?:-o|--(?:out|dest|target)[\w-]*)[ \t=][^\s;|&()]+"
    r"|(?:^|[ \t])#[^\n]*",
    re.MULTILINE | re.IGNORECASE,
)
_DESTINATION = re.compile(r"(\b(?:cp|mv|rsync)[ \t][^\n;|&()]*)[ \t][^\s;|&()]+")


def without_destinations(script: str) -> str:
    return _DESTINATION.sub(r"\1", _NOT_READ.sub(" ", script))


def tool_files(tree: Tree, word: str, directories: Sequence[str]) -> Iterator[str]:
    """Absolute paths. Most tools also look in the directories above their own."""
    for pattern in _TOOL_FILES.get(os.path.basename(word), ()):
        for directory in (Path(os.path.normpath(directory)) for directory in directories):
            for parent in (directory, *directory.parents):
                if parent.is_relative_to(tree.root):
                    yield from (str(parent / name) for name in glob.glob(pattern, root_dir=parent))


def paths_named(tree: Tree, word: str, directories: Sequence[str]) -> Iterator[str]:
    """The directory or the matches of the glob, but no directory that the script works in."""
    for directory in directories:
        is_glob = "*" in word and "/" in word and not word.startswith(("/", "../"))
        for name in glob.glob(word, root_dir=directory) if is_glob else [word]:
            absolute = os.path.normpath(os.path.join(directory, name))
            if not (absolute.startswith(f"{tree.root}/") and (is_glob or os.path.isdir(absolute))):
                continue
            if not any(Path(os.path.normpath(own)).is_relative_to(absolute) for own in directories):
                yield os.path.relpath(absolute, tree.root)


def sources_in(
    tree: Tree, paths: Iterable[str], counts: Callable[[str], bool], environ: Mapping[str, str]
) -> set[str]:
    """The files at or within the paths, apart from what git ignores and what tools keep there."""
    named, sources = set(paths), set()
    level = sorted(named)
    while level := [path for path in level if counts(path) and _may_hold_sources(tree, path)]:
        ignored, children = ignored_among(tree, level, environ), []
        for path in (path for path in level if path not in ignored):
            tree.check_stop()
            absolute = tree.absolute(path)
            if not os.path.isdir(absolute) or (os.path.islink(absolute) and path not in named):
                sources.add(path)
            elif os.access(absolute, os.R_OK | os.X_OK):
                children += [f"{path}/{name}" for name in os.listdir(absolute)]
        level = children
    return sources


def _may_hold_sources(tree: Tree, path: str) -> bool:
    marks = (f"{tree.absolute(path)}/{name}" for name in (CACHE_TAG, VIRTUAL_ENVIRONMENT))
    is_generated = not _NO_SOURCES.isdisjoint(path.split("/")) or any(map(os.path.exists, marks))
    return not (is_generated or tree.is_reserved(path))
