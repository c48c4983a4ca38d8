"""Searches the disk for globs, in both of the modes that `core.globs` describes.

`Tree` finds a set of files, for `cache`, `artifacts` and worktrees. `find_paths` lists the items of
`for_each` as a shell would. wcmatch's own search is not used, since it either follows no symlink
under `**` or follows a cycle of them round and round.
"""

import os
import re
import stat
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, TypeAlias

from msgspec import Struct

from ci_parallel.core.bounds import MAX_ITEMS
from ci_parallel.core.errors import Code, StepError
from ci_parallel.core.globs import (
    WILDCARD,
    PathPatterns,
    escape,
    expand_braces,
    name_matcher,
    shown,
)
from ci_parallel.system.tasks import CheckStop

# A chunk is small enough that searching it for secrets does not starve the event loop.
_CHUNK_BYTES = 256 * 1024
_WILDCARD_OR_BRACE = re.compile(r"[*?[{]")

# Takes a directory and names in it, and returns the names that the search should look at.
ChooseNames: TypeAlias = Callable[[str, list[str]], list[str]]


class TreeEntry(Struct, frozen=True):
    """A file, directory or symlink, as it was when it was found."""

    path: str
    # Where symlinks are followed, this is the status of the target, unless the link is broken.
    status: os.stat_result
    # Only a symlink has a target.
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
        """A value that every write changes, even a write that restores the content and mtime."""
        status = self.status
        return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


class Tree:
    """The files of a workspace. The methods block, and raise OSError."""

    def __init__(self, root: Path, own_paths: Iterable[str], check_stop: CheckStop) -> None:
        """`own_paths` are absolute. A search finds nothing at or within them, or within `.git`."""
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
        while chunk := file.read(_CHUNK_BYTES):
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
        may_enter: Callable[[TreeEntry], bool] = lambda directory: True,
        choose: ChooseNames | None = None,
    ) -> list[TreeEntry]:
        """Returns the entries that the patterns cover, sorted so that parents come first."""
        bases = {glob.base for glob in patterns.globs}
        pending = sorted((base for base in bases if not self.is_reserved(base)), reverse=True)
        covered: dict[str, TreeEntry] = {}
        seen: set[str] = set()
        followed: set[object] = set()
        while pending:
            self.check_stop()
            path = pending.pop()
            if path in seen or patterns.excludes(path):
                continue
            seen.add(path)
            entry = self.look_at(path, follows_links=follows_links)
            if entry is None:
                continue
            if patterns.covers(path):
                covered[path] = entry
            if entry.is_directory and may_enter(entry) and self._enters(entry, patterns, followed):
                names = self._candidates(path, patterns)
                names = choose(path, names) if choose else names
                # The search for outputs follows no links, and has to notice a nested `.git`.
                pending += reversed(self._children(path, names, skips_git=follows_links))
        return [covered[path] for path in sorted(covered)]

    def look_at(self, path: str, *, follows_links: bool) -> TreeEntry | None:
        """Returns None if there is nothing at the path."""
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
        """Whether the patterns can match anything new in the directory.

        They cannot behind a symlink to an ancestor, or behind one whose target the search has
        already entered at the same point of every glob. `followed` records those targets.
        """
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
        """Returns the names in the directory that may match, to spare the others an `lstat`."""
        globs = patterns.globs_above(directory)
        wanted = {name for glob in globs for name in glob.next_names(directory)}
        try:
            names = os.listdir(self.absolute(directory))
            if "*" in wanted:
                return names
            matchers = map(name_matcher, wanted - {"**"})
            chosen = {name for matcher in matchers for name in filter(matcher, names)}
            if "**" in wanted:
                with os.scandir(self.absolute(directory)) as entries:
                    chosen.update(
                        entry.name for entry in entries if entry.is_symlink() or entry.is_dir()
                    )
        except (FileNotFoundError, NotADirectoryError):
            return []
        return list(chosen)

    def _children(self, directory: str, names: list[str], *, skips_git: bool) -> list[str]:
        kept = (name for name in names if not (skips_git and name == ".git"))
        paths = (os.path.join(directory, name) for name in kept)
        return sorted(path for path in paths if not self.is_reserved(path))


class GlobPart(Struct, frozen=True):
    """A piece of a pattern: either text from the plan, or the value of a template."""

    text: str
    is_value: bool = False


def find_paths(root: Path, parts: Sequence[GlobPart]) -> list[str]:
    """Returns the sorted paths that a shell would list for the pattern. Raises StepError.

    A template value that names an existing path is matched literally.
    """
    texts = [part.text.replace("\0", "") for part in parts]
    for index, text in enumerate(texts):
        is_ambiguous = parts[index].is_value and _WILDCARD_OR_BRACE.search(text)
        if is_ambiguous and _names_a_path(root, "".join(texts[:index]), text, texts[index + 1 :]):
            texts[index] = escape(text)
    return sorted(_list(root, "".join(texts)))


def _names_a_path(root: Path, before: str, value: str, after: Sequence[str]) -> bool:
    rest_of_name = "" if value.endswith("/") else "".join(after).partition("/")[0]
    paths = _list(root, before + escape(value) + rest_of_name)
    return any(os.path.normpath(value) in os.path.normpath(path) for path in paths)


def _list(root: Path, pattern: str) -> Iterable[str]:
    paths = {path for glob in expand_braces(pattern) for path in _list_without_braces(root, glob)}
    return _without_aliases(root, paths) if "**" in pattern else paths


def _list_without_braces(root: Path, pattern: str) -> list[str]:
    start, names = pattern, list[str]()
    while WILDCARD.search(start):
        start, name = os.path.split(start)
        names.insert(0, name)
    paths = [shown(start)]
    if not names:
        return paths if start and os.path.lexists(os.path.join(root, paths[0])) else []
    for name in names[:-1]:
        if name == "**":
            paths = _directories_under(root, paths)
        else:
            paths = _entries_matching(root, paths, name, only_directories=True)
    if names[-1] == "**":
        # As in a shell, a final `**` gives the directory itself, with a slash, and all within it.
        within = _entries_matching(root, _directories_under(root, paths), "*")
        paths = _entries_matching(root, paths, "") + within
    else:
        paths = _entries_matching(root, paths, names[-1])
    return [path for path in paths if path]


def _entries_matching(
    root: Path, parents: list[str], pattern: str, *, only_directories: bool = False
) -> list[str]:
    """Matches one name of a glob in each parent. An empty name gives the parent, with a slash."""
    paths: list[str] = []
    for parent in parents:
        directory = os.path.join(root, parent)
        if WILDCARD.search(pattern):
            names = list(filter(name_matcher(pattern, like_shell=True), _entries_of(directory)))
        else:
            name = shown(pattern)
            names = [name] if os.path.lexists(os.path.join(directory, name)) else []
        if only_directories:
            names = [name for name in names if os.path.isdir(os.path.join(directory, name))]
        paths += (os.path.join(parent, name) for name in names)
        if len(paths) > MAX_ITEMS:
            message = f"the glob matches more than {MAX_ITEMS:,} paths; make it narrower"
            raise StepError(Code.TOO_LARGE, message)
    return paths


def _directories_under(root: Path, starts: list[str]) -> list[str]:
    """Expands `**`. Each directory is listed once, through a symlink only if it has to be."""
    by_real_path: dict[str, str] = {}
    starts = sorted(starts, key=lambda start: (os.path.islink(root / start), start))
    reals = [(start, os.path.realpath(root / start)) for start in starts]
    pending = deque((start, real, real) for start, real in reals)
    while pending:
        path, real, origin = pending.popleft()
        if real in by_real_path:
            continue
        by_real_path[real] = path
        # The names are sorted so that the same one of two links wins on every machine.
        for name, entry in sorted(_entries_of(real).items()):
            if name.startswith("."):
                continue
            if entry.is_dir(follow_symlinks=False):
                pending.appendleft((os.path.join(path, name), entry.path, origin))
            elif entry.is_symlink() and os.path.isdir(entry):
                target = os.path.realpath(entry)
                if not (Path(real).is_relative_to(target) or Path(origin).is_relative_to(target)):
                    pending.append((os.path.join(path, name), target, origin))
    return list(by_real_path.values())


def _entries_of(directory: str) -> dict[str, os.DirEntry[str]]:
    try:
        with os.scandir(directory) as entries:
            return {entry.name: entry for entry in entries}
    except OSError:  # as in a shell, a directory that cannot be listed matches nothing
        return {}


def _without_aliases(root: Path, paths: set[str]) -> Iterable[str]:
    """Where several paths lead to the same entry, keeps one, and prefers one without symlinks."""
    parents = {os.path.dirname(path) for path in paths}
    real = {parent: os.path.realpath(os.path.join(root, parent)) for parent in parents}
    base = os.path.realpath(root)
    linked = {path for path in parents if real[path] != os.path.normpath(os.path.join(base, path))}
    if not linked:
        return paths
    chosen: dict[tuple[str, str], str] = {}
    for path in sorted(paths, key=lambda path: (os.path.dirname(path) in linked, path)):
        parent, name = os.path.split(path)
        chosen.setdefault((real[parent], name), path)
    return chosen.values()
