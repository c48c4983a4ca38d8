"""Files as the running workflow's own commit has them, whatever is checked out."""

import re
from collections.abc import Mapping
from pathlib import Path

from ci_parallel.system.git import GitError, git, repository_of
from ci_parallel.system.git_access import NO_FETCH

# Under these events a workflow has the repository's secrets, though a stranger may have caused it.
_PRIVILEGED_EVENTS = ("pull_request_target", "workflow_run", "issue_comment")


def privileged_event(environ: Mapping[str, str]) -> str | None:
    event = environ.get("GITHUB_EVENT_NAME")
    return event if event in _PRIVILEGED_EVENTS else None


def workflow_commit(environ: Mapping[str, str]) -> str | None:
    commit = environ.get("GITHUB_WORKFLOW_SHA") or environ.get("GITHUB_SHA", "")
    return commit if re.fullmatch("[0-9a-f]{40,64}", commit) else None


def has_commit(directory: Path, commit: str, environ: Mapping[str, str]) -> bool:
    """Blocks. Left to itself, a partial clone would fetch the commit with all of its history."""
    try:
        git(directory, {**environ, **NO_FETCH}, "cat-file", "-e", f"{commit}^{{commit}}")
    except GitError:
        return False
    return True


def read_at_workflow_commit(directory: Path, name: str, environ: Mapping[str, str]) -> bytes | None:
    """None if that commit has no such file. Blocks, fetches if it must, and raises GitError."""
    commit = workflow_commit(environ)
    if commit is None:
        raise GitError("neither GITHUB_WORKFLOW_SHA nor GITHUB_SHA names a commit")
    if repository_of(directory, environ) is None:
        raise GitError("the checkout is not a git repository")
    if not has_commit(directory, commit, environ):
        is_shallow = git(directory, environ, "rev-parse", "--is-shallow-repository") == b"true\n"
        options = ("--quiet", "--no-tags", "--no-recurse-submodules", *["--depth=1"] * is_shallow)
        git(directory, environ, "fetch", *options, "origin", commit)
    entry = git(directory, environ, "ls-tree", commit, "--", name).split()
    if not entry:
        return None
    if not entry[0].startswith(b"100"):
        raise GitError("it is not a regular file there")
    return git(directory, environ, "cat-file", "blob", entry[2].decode())
