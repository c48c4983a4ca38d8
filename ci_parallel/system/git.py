"""Which code is checked out, so that an old result never stands for new code."""

import hashlib
import os
import subprocess
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from ci_parallel.system.disk import reason

_GIT_SECONDS = 60


class GitError(Exception):
    """Git gave no answer. The message says why."""


class Checkout(NamedTuple):
    commit: str | None
    # The commit and every change to tracked files; outside git, the folder.
    state: str
    # Why git could not tell. The state then matches no other run's.
    problem: str | None = None


def inspect_checkout(folder: Path, environ: Mapping[str, str]) -> Checkout:
    root = repository_of(folder, environ)
    if root is None:
        # A checkout that was made without git still has a commit.
        commit = environ.get("GITHUB_SHA")
        return Checkout(commit, _digest(os.fsencode(folder), (commit or "").encode()))
    try:
        head = git(folder, environ, "rev-parse", "--verify", "HEAD")
        changes = git(folder, environ, "diff-index", "--binary", "--no-ext-diff", "HEAD", "--")
    except GitError as error:
        return Checkout(None, os.urandom(16).hex(), str(error))
    prefix = folder.relative_to(root)
    return Checkout(head.decode().strip(), _digest(head, changes, os.fsencode(prefix)))


def repository_of(folder: Path, environ: Mapping[str, str]) -> Path | None:
    return next((one for one in _searched(folder, environ) if (one / ".git").exists()), None)


def git(folder: Path, environ: Mapping[str, str], *arguments: str) -> bytes:
    """Its stdout. Raises GitError."""
    try:
        done = subprocess.run(
            ["git", "--no-optional-locks", *arguments],
            cwd=folder,
            env=environ,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_GIT_SECONDS,
        )
    except OSError as error:
        raise GitError(f"cannot start git: {reason(error)}") from None
    except subprocess.TimeoutExpired:
        raise GitError(f"git gave no answer in {_GIT_SECONDS}s") from None
    if done.returncode:
        raise GitError(done.stderr.decode(errors="replace").strip().partition("\n")[0])
    return done.stdout


def _searched(folder: Path, environ: Mapping[str, str]) -> Iterator[Path]:
    """The directories in which git would look for the repository."""
    ceilings = environ.get("GIT_CEILING_DIRECTORIES", "").split(":")
    resolved = {os.path.realpath(ceiling) for ceiling in ceilings if ceiling}
    yield folder
    for parent in folder.parents:
        if str(parent) in resolved:
            return
        yield parent


def _digest(*parts: bytes) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()
