"""Tells which code is checked out when a job starts, for the fingerprints of reusable jobs."""

import hashlib
import math
import os
import re
import stat
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from ci_parallel.core.bounds import MIB
from ci_parallel.core.keys import outermost_loop_of, without_indexes
from ci_parallel.core.structs import replace
from ci_parallel.features.resume.made_files import MadeFiles
from ci_parallel.features.resume.saved_files import RunWorkspace
from ci_parallel.system.files import sha256_of
from ci_parallel.system.git.status import (
    CheckoutState,
    GitError,
    git,
    has_repository,
    inspect_checkout,
    own_streams,
    repository_of,
)

# Each file is charged this much extra, since opening one takes about as long as hashing that.
_BYTES_PER_FILE = 4096

# Untracked files are hashed even without `reuse`, which may be added before resuming, but that
# chance is not worth reading large files for.
_MOST_UNTRACKED_WITHOUT_REUSE = 4 * MIB


# Python derives these from files that do count, and puts times into them. So an install or an
# import leaves other bytes on each machine.
_IS_BY_PRODUCT = re.compile(r"(^|/)(__pycache__/[^/]+\.pyc|[^/]+\.egg-info/[^/]+)$").search


class CheckoutWatch:
    """Tracks the checkout's state. Git is slow, so it is asked only if a file may have changed.

    The items of a loop end in no fixed order. If each saw what the earlier ones left, reuse would
    be a matter of chance. So the state for a loop leaves out what its own `save_to` and its own
    reusable jobs have written.
    """

    def __init__(
        self,
        files: RunWorkspace,
        environ: Mapping[str, str],
        *,
        is_own_file: Callable[[str], bool],
        is_left_over: Callable[[str], bool] | None,
        has_reuse: bool,
    ) -> None:
        """Both predicates take an absolute path, and return true for a file that does not count.

        `is_own_file` is asked about untracked files. `is_left_over` recognises what an earlier
        run's `save_to` wrote, which was not there when that run started.
        """
        self._files = files
        self._environ = environ
        self._is_own_file = is_own_file
        self._is_left_over = is_left_over
        self._most_untracked = math.inf if has_reuse else _MOST_UNTRACKED_WITHOUT_REUSE
        # The digests that an earlier run's reusable jobs left their artifacts with, by path.
        self._artifacts: dict[str, set[str]] = {}
        self._made_at = time.time()
        self.made = MadeFiles(files, is_own_file)
        self.at_start = self.latest = self._inspect(files.saves)
        if has_reuse:
            self.made.let_clock_tick()
        # How many `save_to` writes there had been when `latest` was read. None if it is out of
        # date.
        self._latest_saves: int | None = 0
        self._has_job_ended = False
        # Whether each step started before anything could change a file, by its key without indexes.
        self._came_first: dict[str, bool] = {}
        # For each loop's key: how many saves came before the loop, and the state that its jobs
        # share.
        self._saves_before: dict[str, int] = {}
        self._states: dict[str, CheckoutState] = {}
        # The state before each sharded loop, by its key, and the one that a further loop may share.
        self._before_loop: dict[str, CheckoutState] = {}
        self._before_items: tuple[int, CheckoutState] | None = None

    def overlook(self, artifacts: Iterable[tuple[str, str]]) -> None:
        """Takes the paths and digests of stored artifacts, which their jobs did not start with."""
        for path, sha256 in artifacts:
            self._artifacts.setdefault(str(self._files.root / path), set()).add(sha256)
            self._latest_saves = None

    def state_before(self, loop: str) -> CheckoutState:
        """Returns the state that all the items of a sharded loop start from. Blocks.

        It is read once, so the reports and other files that items leave do not count. Neither do
        those of another sharded loop, unless some other job has ended in between.
        """
        if loop not in self._before_loop:
            saves = self._files.saves
            if self._before_items is None or self._before_items[0] != saves:
                self._before_items = saves, self._inspect(saves, is_needed=True)
            self._before_loop[loop] = self._before_items[1]
        return self._before_loop[loop]

    def state_for(self, key: str) -> CheckoutState:
        """Returns the state of the checkout that the job starts from. Blocks."""
        loop, files = outermost_loop_of(key), self._files
        if loop not in self._states:
            saves = self._saves_before.setdefault(loop, files.saves)
            if saves != files.saves:
                self.latest, self._latest_saves = self._inspect(saves), None
            elif saves != self._latest_saves:
                self.latest, self._latest_saves = self._inspect(saves), saves
            self._states[loop] = self.latest
        return self._states[loop]

    def sees_start(self, key: str) -> bool:
        """Whether the job is known to start from `at_start`, without asking git."""
        is_untouched = not (self._has_job_ended or self._files.saves)
        return self._came_first.setdefault(without_indexes(key), is_untouched)

    def difference_from(self, checkout: tuple[str | None, str | None] | None) -> str | None:
        """Says how the code that a stored answer's run started with differs from this run's."""
        if checkout is None:
            return None
        (commit, state), now = checkout, self.at_start
        if now.problem:
            return f"git cannot tell which code is checked out ({now.problem})"
        if commit and commit != now.commit:
            return f"made on another commit ({commit[:12]})"
        if state and state != now.state:
            return "made with other changes to tracked files, or in another directory"
        return None

    def job_reused(self) -> None:
        """Notes a job that changed no file. Later jobs still come after it, as when it ran."""
        self._has_job_ended = True

    def job_ended(self, *, is_reusable: bool, is_sharded: bool) -> None:
        """Notes the end of a job that may have changed files."""
        self._latest_saves, self._has_job_ended = None, True
        if not is_sharded:
            self._before_items = None
        if not is_reusable:
            self._states.clear()
            self.made.look_again()

    def _inspect(self, saves: int, *, is_needed: bool = False) -> CheckoutState:
        """Reads the checkout's state, counting only the first `saves` of this run's saves.

        If the untracked files cannot be hashed, their digest is random, so that it matches nothing.
        With `is_needed`, they are hashed however large they are.
        """
        files, is_left_over = self._files, self._is_left_over

        def is_unseen(path: str) -> bool:
            return files.is_as_saved(path, after=saves) or bool(is_left_over and is_left_over(path))

        has_unseen = is_left_over or saves != files.saves
        state = inspect_checkout(files.root, self._environ, is_unseen if has_unseen else None)
        root = repository_of(files.root, self._environ)
        if root is None or state.problem:
            return state
        digest = _untracked_digest(
            root,
            self._environ,
            lambda path: self._is_own_file(path) or is_unseen(path) or self._is_old_artifact(path),
            math.inf if is_needed else self._most_untracked,
        )
        return replace(state, untracked=digest or os.urandom(16).hex())

    def _is_old_artifact(self, path: str) -> bool:
        """Whether the file is as a stored job left it, and this run has not touched it."""
        if path not in self._artifacts or sha256_of(Path(path)) not in self._artifacts[path]:
            return False
        return os.stat(path).st_ctime < self._made_at


def _untracked_digest(
    root: Path, environ: Mapping[str, str], is_ignored: Callable[[str], bool], most_bytes: float
) -> str | None:
    """Returns a digest of the files that git does not ignore but `git diff` does not show. Blocks.

    Those are untracked files, files marked assume-unchanged or skip-worktree, and files with a
    filter, which may be on disk as a pointer or as ciphertext. Returns None if git cannot list
    them, or if they are larger than `most_bytes` in all.

    `root` is the top of a repository, and `is_ignored` takes an absolute path.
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
    """Yields the untracked paths, including those in submodules and in nested clones."""
    listed = git(root, environ, "ls-files", "-z", "--others", "--exclude-standard")
    names = os.fsdecode(listed).split("\0")[:-1]
    for name in names:
        if not (_IS_BY_PRODUCT(name) or is_ignored(str(root / name))):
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
    """Yields a description of each tracked file whose content `git diff` may not reflect.

    A file with a filter is described by its size alone. It may be huge, and the size is enough to
    tell which form it is in.
    """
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
