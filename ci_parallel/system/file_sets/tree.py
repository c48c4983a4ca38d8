"""A workspace as `cache` and `artifacts` see it."""

import os
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

from msgspec import Struct

from ci_parallel.core.path_patterns import PathPatterns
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

    def find(self, patterns: PathPatterns, *, follows_links: bool) -> list[Found]:
        """The files, links and directories that match, sorted so that parents come first."""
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
                # Outputs follow no links, and a nested `.git` among them must be noticed.
                pending += self._children(path, skips_git=follows_links)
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
        may_match = any(glob.may_match_within(directory.path) for glob in patterns.globs)
        if directory.target is None or not may_match:
            return may_match
        progress = [frozenset(glob.progress(directory.path)) for glob in patterns.globs]
        absolute = self.absolute(directory.path)
        parent, real = os.path.realpath(os.path.dirname(absolute)), os.path.realpath(absolute)
        if Path(parent).is_relative_to(real) or (real, *progress) in followed:
            return False
        followed.add((real, *progress))
        return True

    def _children(self, directory: str, *, skips_git: bool) -> list[str]:
        """The last first."""
        try:
            names = os.listdir(self.absolute(directory))
        except (FileNotFoundError, NotADirectoryError):
            return []
        paths = (os.path.join(directory, one) for one in names if not (skips_git and one == ".git"))
        return sorted((one for one in paths if not self.is_reserved(one)), reverse=True)
