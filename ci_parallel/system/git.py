"""What git can tell: which code is checked out, and whether files have changed."""

import hashlib
import os
import subprocess
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from ci_parallel.system.files import reason
from ci_parallel.system.git_access import fetch_variables

_GIT_SECONDS = 60


class FileTimes(Struct, frozen=True):
    commit: bytes
    # The time of last change of each file. In a repository, only of those that are not committed.
    files: dict[str, int | None]

    def differs_from(self, other: "FileTimes", is_ignored: Callable[[str], bool]) -> bool:
        changed = {path for path, _ in self.files.items() ^ other.files.items()}
        return self.commit != other.commit or not all(map(is_ignored, changed))


def read_file_times(directory: Path, environ: Mapping[str, str]) -> FileTimes:
    """Blocks. In a repository it covers all of it, except for the files that git ignores."""
    if root := repository_of(directory, environ):
        with suppress(GitError):
            commit = git(root, environ, "rev-parse", "HEAD")
            status = git(root, environ, "status", "--porcelain", "-z", "-uall", "--no-renames")
            names = [os.fsdecode(entry[3:]) for entry in status.split(b"\0") if entry]
            return FileTimes(commit, dict(_times_of(str(root / name) for name in names)))
    paths = (
        os.path.join(parent, name) for parent, _, names in os.walk(directory) for name in names
    )
    return FileTimes(b"", dict(_times_of(paths)))


def own_streams() -> set[tuple[int, int]]:
    """The device and inode of our stdout and stderr, which may be files in the workspace."""
    streams = set()
    for descriptor in (1, 2):
        with suppress(OSError):
            status = os.fstat(descriptor)
            streams.add((status.st_dev, status.st_ino))
    return streams


def _times_of(paths: Iterator[str]) -> Iterator[tuple[str, int | None]]:
    own_output = own_streams()
    for path in paths:
        try:
            status = os.lstat(path)
        except OSError:
            yield path, None
        else:
            if (status.st_dev, status.st_ino) not in own_output:
                yield path, status.st_ctime_ns


class GitError(Exception):
    """Git gave no answer. The message says why."""


class CheckoutState(Struct, frozen=True):
    commit: str | None
    # The commit and every change to tracked files; outside git, the directory.
    state: str
    # Why git could not tell. The state then matches no other run's.
    problem: str | None = None
    # A digest of the untracked files, where that is wanted. Outside git there is none.
    untracked: str | None = None


def inspect_checkout(
    directory: Path, environ: Mapping[str, str], is_ignored: Callable[[str], bool] | None = None
) -> CheckoutState:
    """Blocks. `is_ignored` takes an absolute path, and says that changes to it do not count."""
    root = repository_of(directory, environ)
    if root is None:
        # A checkout that was made without git still has a commit.
        commit = environ.get("GITHUB_SHA")
        return CheckoutState(commit, _digest(os.fsencode(directory), (commit or "").encode()))
    try:
        head = git(directory, environ, "rev-parse", "--verify", "HEAD")
        names = git(root, environ, "diff-index", "--name-only", "-z", "HEAD") if is_ignored else b""
        excluded = [
            f":(exclude,literal){name}"
            for name in os.fsdecode(names).split("\0")
            if is_ignored and is_ignored(str(root / name))
        ]
        # Without --submodule=diff, every change within a submodule looks the same: "dirty".
        options = ("--binary", "--no-ext-diff", "--submodule=diff")
        changes = git(root, environ, "diff-index", *options, "HEAD", "--", *excluded)
    except GitError as error:
        return CheckoutState(None, os.urandom(16).hex(), str(error))
    prefix = directory.relative_to(root)
    return CheckoutState(head.decode().strip(), _digest(head, changes, os.fsencode(prefix)))


def repository_of(directory: Path, environ: Mapping[str, str]) -> Path | None:
    return next(filter(has_repository, _searched(directory, environ)), None)


def has_repository(directory: Path) -> bool:
    """Like git, it passes over an empty `.git`, which Codex's sandbox can leave behind."""
    entry = directory / ".git"
    try:
        return bool(os.listdir(entry))
    except OSError:  # a linked worktree and a submodule have a file
        return os.path.exists(entry)


def git(
    directory: Path,
    environ: Mapping[str, str],
    *arguments: str,
    stdin: bytes = b"",
    accepts: Container[int] = (0,),
    seconds: float = _GIT_SECONDS,
) -> bytes:
    """Its stdout. Raises GitError."""
    try:
        done = subprocess.run(
            ["git", "--no-optional-locks", *arguments],
            cwd=directory,
            env={**_location(directory, environ), **environ, **fetch_variables(environ)},
            input=stdin,
            capture_output=True,
            timeout=seconds,
        )
    except OSError as error:
        raise GitError(f"cannot start git: {reason(error)}") from None
    except subprocess.TimeoutExpired:
        raise GitError(f"git gave no answer in {seconds:g}s") from None
    if done.returncode not in accepts:
        raise GitError(done.stderr.decode(errors="replace").strip().partition("\n")[0])
    return done.stdout


def _location(directory: Path, environ: Mapping[str, str]) -> dict[str, str]:
    """Names a checkout of another user, as in a container, since git refuses to discover one.

    Git's reason is that a stranger could put a `.git`, whose settings run commands, above the
    directory. So it must be the workflow's checkout, or have the directory's owner or ours.
    """
    root = repository_of(directory, environ)
    if root is None or "GIT_DIR" in environ:
        return {}
    user, owner = os.geteuid(), (root / ".git").lstat().st_uid
    if user == owner == root.stat().st_uid:
        return {}
    workspace = environ.get("GITHUB_WORKSPACE")
    is_in_workspace = workspace and root.resolve().is_relative_to(os.path.realpath(workspace))
    if is_in_workspace or owner in (user, directory.stat().st_uid):
        return {"GIT_DIR": str(root.absolute() / ".git"), "GIT_WORK_TREE": str(root.absolute())}
    return {}


def _searched(directory: Path, environ: Mapping[str, str]) -> Iterator[Path]:
    """The directories in which git would look for the repository."""
    ceilings = environ.get("GIT_CEILING_DIRECTORIES", "").split(":")
    resolved = {os.path.realpath(ceiling) for ceiling in ceilings if ceiling}
    yield directory
    for parent in directory.parents:
        if str(parent) in resolved:
            return
        yield parent


def _digest(*parts: bytes) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()
