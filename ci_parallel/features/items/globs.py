"""`for_each: {glob: …}`: the standard library's patterns, plus braces and a `**` that ends."""

import glob
import os
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from msgspec import Struct

from ci_parallel.core.bounds import MAX_ITEMS
from ci_parallel.core.errors import Code, StepError
from ci_parallel.core.globs import WILDCARD, expand_braces

_SPECIAL = re.compile(r"[*?[{]")
# Hides a path's own braces and commas while the pattern's are expanded. No path has a NUL.
_HIDDEN = {"{": "\0(", "}": "\0)", ",": "\0;"}


class Part(Struct, frozen=True):
    """A stretch of a pattern: text from the plan, or the value of a template."""

    text: str
    is_value: bool = False


def find_paths(root: Path, parts: Sequence[Part]) -> list[str]:
    """Sorted. A value that names an existing path is literal. Raises StepError."""
    texts = [part.text.replace("\0", "") for part in parts]
    for at, text in enumerate(texts):
        if parts[at].is_value and _SPECIAL.search(text) and _names_a_path(root, texts, at):
            texts[at] = _escape(text)
    return sorted(_find(root, "".join(texts)))


def _names_a_path(root: Path, texts: list[str], at: int) -> bool:
    value = texts[at]
    rest_of_name = "" if value.endswith("/") else "".join(texts[at + 1 :]).partition("/")[0]
    pattern = "".join(texts[:at]) + _escape(value) + rest_of_name
    return any(os.path.normpath(value) in os.path.normpath(path) for path in _find(root, pattern))


def _escape(path: str) -> str:
    return glob.escape(path).translate(str.maketrans(_HIDDEN))


def _find(root: Path, pattern: str) -> Iterable[str]:
    paths: set[str] = set()
    for alternative in expand_braces(pattern):
        for character, hidden in _HIDDEN.items():
            alternative = alternative.replace(hidden, character)
        paths.update(_matches(root, alternative))
    return _each_once(root, paths) if "**" in pattern else paths


def _matches(root: Path, pattern: str) -> list[str]:
    """What `glob.glob` gives, one name at a time so that `**` can be ours."""
    start, names = pattern, list[str]()
    while WILDCARD.search(start):
        start, name = os.path.split(start)
        names.insert(0, name)
    if not names:
        return glob.glob(pattern, root_dir=root)
    paths = [start]
    for name in names[:-1]:
        paths = _directories(root, paths) if name == "**" else _children(root, paths, f"{name}/")
    if names[-1] == "**":
        itself = _children(root, paths, "")
        paths = itself + _children(root, _directories(root, paths), "*")
    else:
        paths = _children(root, paths, names[-1])
    return [path for path in paths if path]


def _children(root: Path, parents: list[str], name: str) -> list[str]:
    """An empty name stands for the directory itself, with a slash at its end."""
    if not name:
        return [os.path.join(one, "") for one in parents if os.path.isdir(os.path.join(root, one))]
    paths: list[str] = []
    for parent in parents:
        found = glob.iglob(name, root_dir=os.path.join(root, parent))
        paths += (os.path.join(parent, child) for child in found)
        if len(paths) > MAX_ITEMS:
            message = f"the glob matches more than {MAX_ITEMS:,} paths; make it narrower"
            raise StepError(Code.TOO_LARGE, message)
    return paths


def _directories(root: Path, starts: list[str]) -> list[str]:
    """What `**` stands for: each directory once, through a link only if there is no other way."""
    found: dict[str, str] = {}
    starts = sorted(starts, key=lambda start: (os.path.islink(root / start), start))
    reals = [(start, os.path.realpath(root / start)) for start in starts]
    pending = deque((start, real, real) for start, real in reals)
    while pending:
        path, real, origin = pending.popleft()
        if real in found:
            continue
        found[real] = path
        for entry in _subdirectories(real):
            child = os.path.join(path, entry.name)
            if not entry.is_symlink():
                pending.appendleft((child, entry.path, origin))
                continue
            target = os.path.realpath(entry.path)
            leads_back = any(Path(one).is_relative_to(target) for one in (real, origin))
            if not leads_back:
                pending.append((child, target, origin))
    return list(found.values())


def _subdirectories(path: str) -> Iterator[os.DirEntry[str]]:
    """Sorted, so that the same one of two links wins on every machine."""
    try:
        with os.scandir(path) as entries:
            visible = [entry for entry in entries if not entry.name.startswith(".")]
    except OSError:  # as in a shell, what cannot be listed matches nothing
        return
    for entry in sorted(visible, key=lambda entry: entry.name):
        if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():
            yield entry


def _each_once(root: Path, paths: set[str]) -> Iterable[str]:
    """Of the paths that lead through links to one entry of one directory, the most direct."""
    parents = {os.path.dirname(path) for path in paths}
    real = {parent: os.path.realpath(os.path.join(root, parent)) for parent in parents}
    base = os.path.realpath(root)
    linked = {one for one in parents if real[one] != os.path.normpath(os.path.join(base, one))}
    if not linked:
        return paths
    chosen: dict[tuple[str, str], str] = {}
    for path in sorted(paths, key=lambda path: (os.path.dirname(path) in linked, path)):
        parent, name = os.path.split(path)
        chosen.setdefault((real[parent], name), path)
    return chosen.values()
