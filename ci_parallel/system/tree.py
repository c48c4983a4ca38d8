"""A workspace as `cache` and `artifacts` see it."""

import glob
import os
import re
import stat
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO

from msgspec import Struct

from ci_parallel.core.bounds import MAX_ITEMS
from ci_parallel.core.errors import Code, StepError
from ci_parallel.core.globs import WILDCARD, PathPatterns, expand_braces
from ci_parallel.system.tasks import CheckStop

# Small enough that a search for secrets in one leaves the event loop its turn.
_CHUNK = 256 * 1024


class TreeEntry(Struct, frozen=True):
    path: str
    # Of what a link leads to, if links are followed and it leads anywhere.
    status: os.stat_result
    # For a link.
    target: str | None = None

    @property
    def is_file(self) -> bool:
        return stat.S_ISREG(self.status.st_mode)

    @property
    def is_directory(self) -> bool:
        return stat.S_ISDIR(self.status.st_mode)

    @property
    def mode(self) -> int:
        return self.status.st_mode & 0o777

    @property
    def stamp(self) -> tuple[int, ...]:
        """Any write changes it, also one that puts the content and the time back."""
        status = self.status
        return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


class Tree:
    """Its methods raise OSError."""

    def __init__(self, root: Path, own_paths: Iterable[str], check_stop: CheckStop) -> None:
        """`own_paths` are absolute. Nothing at or within them is ever found."""
        self.root = str(root)
        self.check_stop = check_stop
        self._reserved = tuple(f"{path}/" for path in (*own_paths, f"{root}/.git"))

    def absolute(self, path: str) -> str:
        return path if path.startswith("/") else f"{self.root}/{path}"

    def is_reserved(self, path: str) -> bool:
        return f"{self.absolute(path)}/".startswith(self._reserved)

    def leads_outside(self, path: str) -> bool:
        return not Path(os.path.realpath(self.absolute(path))).is_relative_to(self.root)

    def chunks(self, file: IO[bytes]) -> Iterator[bytes]:
        while chunk := file.read(_CHUNK):
            self.check_stop()
            yield chunk

    def read(self, path: str) -> Iterator[bytes]:
        with open(self.absolute(path), "rb", buffering=0) as file:
            yield from self.chunks(file)

    def find(
        self,
        patterns: PathPatterns,
        *,
        follows_links: bool,
        choose: Callable[[str, list[str]], list[str]] | None = None,
    ) -> list[TreeEntry]:
        """The files, links and directories that match, sorted so that parents come first.

        `choose` is given a directory and names in it, and returns those that are to be looked at.
        """
        bases = {glob.base for glob in patterns.globs}
        pending = sorted((base for base in bases if not self.is_reserved(base)), reverse=True)
        found: dict[str, TreeEntry] = {}
        seen: set[str] = set()
        followed: set[object] = set()
        while pending:
            self.check_stop()
            path = pending.pop()
            if path in seen or patterns.excludes(path):
                continue
            seen.add(path)
            one = self.look_at(path, follows_links=follows_links)
            if one and patterns.covers(path):
                found[path] = one
            if one and one.is_directory and self._enters(one, patterns, followed):
                names = self._candidates(path, patterns)
                names = choose(path, names) if choose else names
                # Outputs follow no links, and a nested `.git` among them must be noticed.
                pending += self._children(path, names, skips_git=follows_links)
        return [found[path] for path in sorted(found)]

    def look_at(self, path: str, *, follows_links: bool) -> TreeEntry | None:
        absolute = self.absolute(path)
        try:
            status = os.lstat(absolute)
            if not stat.S_ISLNK(status.st_mode):
                return TreeEntry(path, status)
            if follows_links and os.path.exists(absolute):
                status = os.stat(absolute)
            return TreeEntry(path, status, os.readlink(absolute))
        except (FileNotFoundError, NotADirectoryError):
            return None

    def _enters(self, directory: TreeEntry, patterns: PathPatterns, followed: set[object]) -> bool:
        """Not a link that leads back, or to where the patterns can match nothing new."""
        globs = patterns.globs_above(directory.path)
        may_match = any(glob.may_match_within(directory.path) for glob in globs)
        if directory.target is None or not may_match:
            return may_match
        progress = [frozenset(glob.progress(directory.path)) for glob in patterns.globs]
        absolute = self.absolute(directory.path)
        parent, real = os.path.realpath(os.path.dirname(absolute)), os.path.realpath(absolute)
        if Path(parent).is_relative_to(real) or (real, *progress) in followed:
            return False
        followed.add((real, *progress))
        return True

    def _candidates(self, directory: str, patterns: PathPatterns) -> list[str]:
        """The names in it that may match. The others may be thousands, and cost no `lstat`."""
        wanted = [glob.literals_within(directory) for glob in patterns.globs_above(directory)]
        literals = {literal for literals, _ in wanted for literal in literals}
        try:
            names = os.listdir(self.absolute(directory))
            if "" in literals:
                return names
            chosen = {name for literal in literals for name in names if literal in name}
            if any(is_recursive for _, is_recursive in wanted):
                with os.scandir(self.absolute(directory)) as entries:
                    chosen.update(
                        entry.name for entry in entries if entry.is_symlink() or entry.is_dir()
                    )
        except (FileNotFoundError, NotADirectoryError):
            return []
        return list(chosen)

    def _children(self, directory: str, names: list[str], *, skips_git: bool) -> list[str]:
        """The last first."""
        kept = (name for name in names if not (skips_git and name == ".git"))
        paths = (os.path.join(directory, name) for name in kept)
        return sorted((path for path in paths if not self.is_reserved(path)), reverse=True)


_SPECIAL = re.compile(r"[*?[{]")
# Hides a path's own braces and commas while the pattern's are expanded. No path has a NUL.
_HIDDEN = {"{": "\0(", "}": "\0)", ",": "\0;"}


class GlobPart(Struct, frozen=True):
    """A stretch of a pattern: text from the plan, or the value of a template."""

    text: str
    is_value: bool = False


def find_paths(root: Path, parts: Sequence[GlobPart]) -> list[str]:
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
