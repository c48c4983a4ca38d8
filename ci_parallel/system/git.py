"""Which code is checked out, so that an old result never stands for new code."""

import hashlib
import os
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple


class Checkout(NamedTuple):
    commit: str | None
    # The commit and every change to tracked files; outside git, the folder.
    state: str


def inspect_checkout(folder: Path, environ: Mapping[str, str]) -> Checkout:
    root = next((one for one in (folder, *folder.parents) if (one / ".git").exists()), None)
    if root is None:
        # A checkout that was made without git still has a commit.
        commit = environ.get("GITHUB_SHA")
        return Checkout(commit, _digest(os.fsencode(folder), (commit or "").encode()))
    head = _git(folder, environ, "rev-parse", "--verify", "--quiet", "HEAD")
    changes = head and _git(
        folder, environ, "diff-index", "--binary", "--no-ext-diff", "HEAD", "--"
    )
    if head is None or changes is None:
        # We cannot tell what the code is, so it matches no other run.
        return Checkout(None, os.urandom(16).hex())
    prefix = folder.relative_to(root)
    return Checkout(head.decode().strip(), _digest(head, changes, os.fsencode(prefix)))


def _git(folder: Path, environ: Mapping[str, str], *arguments: str) -> bytes | None:
    try:
        return subprocess.run(
            ["git", "--no-optional-locks", *arguments],
            cwd=folder,
            env=environ,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            check=True,
            timeout=60,
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return None


def _digest(*parts: bytes) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()
