"""A workspace as `cache` and `artifacts` see it."""

import os
import stat
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO

from msgspec import Struct

from ci_parallel.core.globs import PathPatterns
from ci_parallel.system.tasks import CheckStop

# Small enough that a search for secrets in one leaves the event loop its turn.
_CHUNK = 256 * 1024


class Found(Struct, frozen=True):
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
    ) -> list[Found]:
        """The files, links and directories that match, sorted so that parents come first.

        `choose` is given a directory and names in it, and returns those that are to be looked at.
        """
        bases = {glob.base for glob in patterns.globs}
        pending = sorted((base for base in bases if not self.is_reserved(base)), reverse=True)
        found: dict[str, Found] = {}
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

    def look_at(self, path: str, *, follows_links: bool) -> Found | None:
        absolute = self.absolute(path)
        try:
            status = os.lstat(absolute)
            if not stat.S_ISLNK(status.st_mode):
                return Found(path, status)
            if follows_links and os.path.exists(absolute):
                status = os.stat(absolute)
            return Found(path, status, os.readlink(absolute))
        except (FileNotFoundError, NotADirectoryError):
            return None

    def _enters(self, directory: Found, patterns: PathPatterns, followed: set[object]) -> bool:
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
