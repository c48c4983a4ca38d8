"""Blocking questions to git: what is checked out, what has changed, and what is committed.

In a partial clone, such as a sparse checkout in a workflow, any command fetches what it lacks. So
this module also has the variables that say whether git may fetch, and with which credentials.
"""

import hashlib
import os
import re
import subprocess
import time
from collections.abc import Callable, Collection, Container, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path, PurePosixPath

from msgspec import Struct

from ci_parallel.core.text import to_bytes
from ci_parallel.system.files import reason

# Git before 2.39.4 does not know the first. The second makes its fetch fail before it connects.
NO_FETCH = {"GIT_NO_LAZY_FETCH": "1", "GIT_ALLOW_PROTOCOL": "none"}
# Git asks a helper only once a server has refused it, so the checkout's own credentials come first.
# Unlike a header, its answer does not follow a redirect to another address.
_HELPER = (
    '!f() { test "$1" != get || '
    'printf "username=x-access-token\\npassword=%s\\n" "$GITHUB_TOKEN"; }; f'
)

_GIT_SECONDS = 60

# These limit all searches for committed text together, since they hold up the run. Past them, no
# text counts as committed.
_MOST_SECONDS = 5.0
_MOST_TEXTS = 200
_SEARCH = ("grep", "-ohIF", "--no-color", "--no-line-number", "--no-column", "-f", "-")

# Under these events a workflow has the repository's secrets, though a stranger may have caused it.
_PRIVILEGED_EVENTS = ("pull_request_target", "workflow_run", "issue_comment")


class GitError(Exception):
    """Git gave no answer. The message says why."""


def git(
    directory: Path,
    environ: Mapping[str, str],
    *arguments: str,
    stdin: bytes = b"",
    accepts: Container[int] = (0,),
    seconds: float = _GIT_SECONDS,
) -> bytes:
    """Runs git, and returns its stdout. Blocks, and raises GitError."""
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
    """Returns variables that point git at a checkout of another user, which it would not discover.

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


def fetch_variables(environ: Mapping[str, str], token: str | None = None) -> dict[str, str]:
    """Returns the variables for a git command that may fetch.

    With them git never prompts, and gives `GITHUB_TOKEN` only to the workflow's own repository.
    `environ` is the process's, so that no job's $GITHUB_ENV can name another server. `token` is a
    step's own, in place of the process's. Variables keep the token out of command lines and files,
    and need git 2.31.
    """
    variables = {"GIT_TERMINAL_PROMPT": "0"}
    token = (token or environ.get("GITHUB_TOKEN", "")).strip()
    server, repository = environ.get("GITHUB_SERVER_URL"), environ.get("GITHUB_REPOSITORY")
    if not (token and server and repository):
        return variables
    url = f"{server.rstrip('/')}/{repository}"
    # The empty value drops the user's helpers for that URL, which would save the token.
    settings = [
        (f"credential.{url}{suffix}.helper", helper)
        for suffix in ("", ".git")
        for helper in ("", _HELPER)
    ]
    count = environ.get("GIT_CONFIG_COUNT", "")
    first = int(count) if count.isdecimal() else 0
    for index, (key, value) in enumerate(settings, first):
        variables |= {f"GIT_CONFIG_KEY_{index}": key, f"GIT_CONFIG_VALUE_{index}": value}
    return variables | {"GIT_CONFIG_COUNT": str(first + len(settings)), "GITHUB_TOKEN": token}


class FileTimes(Struct, frozen=True):
    commit: bytes
    # The time of last change of each file. In a repository, only of those that are not committed.
    files: dict[str, int | None]

    def differs_from(self, other: "FileTimes", is_ignored: Callable[[str], bool]) -> bool:
        changed = {path for path, _ in self.files.items() ^ other.files.items()}
        return self.commit != other.commit or not all(map(is_ignored, changed))


def read_file_times(directory: Path, environ: Mapping[str, str]) -> FileTimes:
    """Notes the state of a directory's files, to tell later whether any has changed. Blocks.

    In a repository it covers the whole repository, except for the files that git ignores.
    """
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


class CheckoutState(Struct, frozen=True):
    commit: str | None
    # The commit and every change to tracked files; outside git, the directory.
    state: str
    # Why git could not tell. The state then matches no other run's.
    problem: str | None = None
    # A digest of the untracked files, where that is wanted. Outside git there is none.
    untracked: str | None = None
    is_edited: bool = False


def inspect_checkout(
    directory: Path, environ: Mapping[str, str], is_ignored: Callable[[str], bool] | None = None
) -> CheckoutState:
    """Identifies the code that is checked out. Blocks.

    `is_ignored` takes an absolute path, and says that changes to it do not count.
    """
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
    state = _digest(head, changes, os.fsencode(prefix))
    return CheckoutState(head.decode().strip(), state, is_edited=bool(changes))


def repository_of(directory: Path, environ: Mapping[str, str]) -> Path | None:
    return next(filter(has_repository, _searched(directory, environ)), None)


def has_repository(directory: Path) -> bool:
    """Whether it has a `.git`. Like git, this ignores the empty one that Codex can leave behind."""
    entry = directory / ".git"
    try:
        return bool(os.listdir(entry))
    except OSError:  # a linked worktree and a submodule have a file
        return os.path.exists(entry)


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


class CommittedText:
    """Asks git whether strings are committed, which makes them no secret.

    Whoever can read a run's artifact can read its repository too.
    """

    def __init__(self, directory: Path, environ: Mapping[str, str]) -> None:
        self._directory = directory
        self._environ = {**environ, **NO_FETCH}
        self._seconds_left = _MOST_SECONDS
        self._texts_left = _MOST_TEXTS

    def among(self, texts: Collection[str]) -> set[str]:
        """Returns the strings that occur in a file at HEAD. Blocks."""
        texts = sorted(texts)[: self._texts_left]
        self._texts_left -= len(texts)
        if not texts or self._seconds_left <= 0:
            return set()
        began = time.monotonic()
        try:
            # The strings go through stdin, since other processes can see arguments.
            patterns = to_bytes("\n".join(texts))
            matches = self._git(*_SEARCH, "HEAD", "--", ":/", *self._exclusions, stdin=patterns)
        except GitError:
            self._seconds_left = 0
            return set()
        self._seconds_left -= time.monotonic() - began
        return set(matches.decode(errors="surrogateescape").split("\n")) & set(texts)

    @cached_property
    def _exclusions(self) -> list[str]:
        """Pathspecs for what a sparse checkout omits. Git gives up at a file it never fetched."""
        if self._git("config", "--bool", "core.sparseCheckout") != b"true\n":
            return []
        listed = os.fsdecode(self._git("ls-files", "-z", "-t", "--full-name", ":/")).split("\0")
        present = {PurePosixPath(entry[2:]).parent for entry in listed if entry[:1] != "S"}
        present.update(*[directory.parents for directory in present])
        absent = (PurePosixPath(entry[2:]) for entry in listed if entry[:1] == "S")
        outermost = {
            next(part for part in (*reversed(path.parents), path) if part not in present)
            for path in absent
        }
        return [f":(top,exclude,literal){path}" for path in outermost]

    def _git(self, *arguments: str, stdin: bytes = b"") -> bytes:
        return git(
            self._directory,
            self._environ,
            *arguments,
            stdin=stdin,
            accepts=(0, 1),
            seconds=self._seconds_left,
        )


def privileged_event(environ: Mapping[str, str]) -> str | None:
    event = environ.get("GITHUB_EVENT_NAME")
    return event if event in _PRIVILEGED_EVENTS else None


def workflow_commit(environ: Mapping[str, str]) -> str | None:
    commit = environ.get("GITHUB_WORKFLOW_SHA") or environ.get("GITHUB_SHA", "")
    return commit if re.fullmatch("[0-9a-f]{40,64}", commit) else None


def has_commit(directory: Path, commit: str, environ: Mapping[str, str]) -> bool:
    """Whether the commit is here. A partial clone is kept from fetching its history. Blocks."""
    try:
        git(directory, {**environ, **NO_FETCH}, "cat-file", "-e", f"{commit}^{{commit}}")
    except GitError:
        return False
    return True


def read_at_workflow_commit(directory: Path, name: str, environ: Mapping[str, str]) -> bytes | None:
    """Reads a file as the running workflow's own commit has it, whatever is checked out.

    Returns None if that commit has no such file. Blocks, fetches if it must, and raises GitError.
    """
    commit = workflow_commit(environ)
    if commit is None:
        raise GitError("neither GITHUB_WORKFLOW_SHA nor GITHUB_SHA names a commit")
    if repository_of(directory, environ) is None:
        raise GitError("the checkout is not a git repository")
    if not has_commit(directory, commit, environ):
        is_shallow = git(directory, environ, "rev-parse", "--is-shallow-repository") == b"true\n"
        depth = ["--depth=1"] if is_shallow else []
        options = ("--quiet", "--no-tags", "--no-recurse-submodules", *depth)
        git(directory, environ, "fetch", *options, "origin", commit)
    entry = git(directory, environ, "ls-tree", commit, "--", name).split()
    if not entry:
        return None
    if not entry[0].startswith(b"100"):
        raise GitError("it is not a regular file there")
    return git(directory, environ, "cat-file", "blob", entry[2].decode())
