"""A digest of the files that `git diff` says nothing about, though they are not ignored.

Those are the untracked ones, those that git was told to overlook, and those with a filter, which
may be on disk as a pointer or as ciphertext.
"""

import hashlib
import os
import stat
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from ci_parallel.system.files import sha256_of
from ci_parallel.system.git import GitError, git, has_repository, inspect_checkout, own_streams

# Opening a file takes about as long as hashing so many bytes.
_BYTES_PER_FILE = 4096


def untracked_digest(
    root: Path, environ: Mapping[str, str], is_ignored: Callable[[str], bool], most_bytes: float
) -> str | None:
    """Blocks. None if git cannot list the files, or if they are larger than `most_bytes` in all.

    `root` is the top of a repository. `is_ignored` takes an absolute path.
    """
    digest, streams = hashlib.sha256(), own_streams()
    try:
        for path in _untracked_in(root, environ, is_ignored):
            with suppress(FileNotFoundError):
                status = path.lstat()
                if (status.st_dev, status.st_ino) in streams:
                    continue
                most_bytes -= status.st_size + _BYTES_PER_FILE
                if most_bytes < 0:
                    return None
                content = _content_of(path, status.st_mode, environ)
                digest.update(os.fsencode(f"{path.relative_to(root)}\0{content}\0"))
        digest.update(b"\0".join(_overlooked_in(root, environ, is_ignored)))
    except (GitError, OSError):
        return None
    return digest.hexdigest()


def _untracked_in(
    root: Path, environ: Mapping[str, str], is_ignored: Callable[[str], bool]
) -> Iterator[Path]:
    """Also those in submodules. A clone within the repository is listed, and then its own."""
    listed = git(root, environ, "ls-files", "-z", "--others", "--exclude-standard")
    names = os.fsdecode(listed).split("\0")[:-1]
    for name in names:
        if not is_ignored(str(root / name)):
            yield root / name
            if name.endswith("/"):
                yield from _untracked_in(root / name, environ, is_ignored)
    if (root / ".gitmodules").exists():
        for entry in os.fsdecode(git(root, environ, "ls-files", "-z", "--stage")).split("\0"):
            submodule = root / entry.partition("\t")[2]
            if entry.startswith("160000") and has_repository(submodule):
                yield from _untracked_in(submodule, environ, is_ignored)


def _overlooked_in(
    root: Path, environ: Mapping[str, str], is_ignored: Callable[[str], bool]
) -> Iterator[bytes]:
    """A file with a filter may be huge, and its size is enough to tell which form it is in."""
    for entry in git(root, environ, "ls-files", "-z", "-v").split(b"\0")[:-1]:
        if not entry.startswith(b"H") and not is_ignored(
            str(path := root / os.fsdecode(entry[2:]))
        ):
            yield entry + str(sha256_of(path)).encode()
    for name in git(root, environ, "ls-files", "-z", ":(exclude,attr:!filter)").split(b"\0")[:-1]:
        with suppress(FileNotFoundError):
            yield b"%b %d" % (name, (root / os.fsdecode(name)).lstat().st_size)


def _content_of(path: Path, mode: int, environ: Mapping[str, str]) -> str:
    if stat.S_ISLNK(mode):
        return f"link {os.readlink(path)}"
    if stat.S_ISDIR(mode):
        return f"repository {inspect_checkout(path, environ).state}"
    return f"file {bool(mode & stat.S_IXUSR)} {sha256_of(path)}"
