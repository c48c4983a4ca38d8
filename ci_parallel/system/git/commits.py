"""Commits on the user's branch, each with only the files that one patch changed.

They are made in the user's repository with the user's configuration, so they are what
`git commit` would make: filtered, with its line endings, and signed.
"""

import asyncio
import fcntl
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from ci_parallel.core.errors import Code, StepError
from ci_parallel.system.git.commands import ANY_CODE, GitOutput
from ci_parallel.system.git.snapshots import Conversions, Directories, Snapshot
from ci_parallel.system.git.store import OWN_IDENTITY, REMOVED, path_of, with_nuls

# This file in the git directory lists the lock files that a commit under way may leave behind.
_NOTE = "ci-parallel-locks"
_POLL_SECONDS = 0.05
# A lock that was made later than this after the note belongs to some other command.
_LONGEST_COMMIT_SECONDS = 10


class Commits:
    """Makes a series of commits, and then publishes them. Raises StepError or OSError."""

    def __init__(self, snapshot: Snapshot, directories: Directories) -> None:
        self._snapshot = snapshot
        self._store = snapshot.store
        self._conversions = Conversions(snapshot.store, directories)
        self._head = snapshot.head
        # The changed paths' new entries for the user's index, and the old ones to roll back to.
        self._entries: list[str] = []
        self._old_entries: list[str] = []

    async def make(self, commits: Sequence[tuple[Sequence[str], str]]) -> None:
        """Makes a commit of each pair of changed entries and message. No branch moves yet.

        A file's last version is taken from the workspace, where `check` may have corrected it.
        """
        if not commits:
            return
        staged, held_back = await self._read_index()
        steps = [
            [entry for entry in entries if path_of(entry) not in held_back]
            for entries, _ in commits
        ]
        on_disk = {path_of(entry): entry for entries in steps for entry in entries}
        added = await self._as_added(on_disk)

        index = self._conversions.copy_of_index(writes_to_user=True)
        await index.run("read-tree", self._head or "--empty")
        original = committed = (await index.run("write-tree", "--missing-ok")).line
        for entries, (_, message) in zip(steps, commits, strict=True):
            converted = []
            for entry in entries:
                path = path_of(entry)
                if entry == on_disk[path] or entry.startswith(REMOVED):
                    converted.append(added[path] if entry == on_disk[path] else entry)
                else:  # a later patch changes the file again
                    is_as_is = added[path] == on_disk[path] and not added[path].startswith(REMOVED)
                    options = ["--no-filters"] if is_as_is else []
                    cleaned = await self._conversions.cleaned(index, entry, *options)
                    # Git may be set to disregard the mode on disk.
                    has_last_mode = entry[:6] == on_disk[path][:6]
                    converted.append(added[path][:6] + cleaned[6:] if has_last_mode else cleaned)
            await index.put(converted)
            parent, committed = committed, (await index.run("write-tree", "--missing-ok")).line
            if committed != parent:
                self._head = await self._commit(committed, message)
        if committed == original:  # a run that was killed had made them already
            self._head = self._snapshot.head
        self._entries = sorted(added.values())
        removals = [f"{REMOVED} {'0' * len(original)}\t{path}" for path in added]
        self._old_entries = removals + [staged[path] for path in added if path in staged]

    async def publish(self) -> None:
        """Moves the branch and the index. If either is locked, both stay as they were."""
        old = self._snapshot.head
        if not self._head or self._head == old:
            return
        with noting_locks(self._store.git_directory, await self._locks()):
            await self._put(self._entries)
            try:
                await self._run("update-ref", "-m", "ci-parallel", "HEAD", self._head, old or "")
            except StepError:
                await self._put(self._old_entries)
                raise
            # Without a refresh, the files would look changed.
            await self._run("update-index", "-q", "--refresh", may_fail=True)

    async def _read_index(self) -> tuple[dict[str, str], set[str]]:
        """Returns the user's index entries by path, and the paths that git is told to overlook."""
        staged, held_back = {}, set()
        is_merging = self._store.user_files["MERGE_HEAD"].exists()
        for line in (await self._run("ls-files", "-z", "-v", "--stage")).names:
            tag, _, entry = line.partition(" ")
            staged[path_of(entry)] = entry
            is_merging |= not entry.partition("\t")[0].endswith(" 0")
            if tag != "H":  # skip-worktree, or assume-unchanged
                held_back.add(path_of(entry))
        if is_merging:
            message = "cannot commit during a merge; finish or abort it first"
            raise StepError(Code.GIT_ERROR, message)
        return staged, held_back

    async def _as_added(self, entries: Mapping[str, str]) -> dict[str, str]:
        """Returns, by path, the entries that `git add` makes of these files in the workspace."""
        index = self._conversions.copy_of_index(writes_to_user=True)
        removed = {path: entry for path, entry in entries.items() if entry.startswith(REMOVED)}
        present = entries.keys() - removed.keys()
        await index.put(removed.values())
        await index.run("update-index", "--add", "-z", "--stdin", stdin=with_nuls(present))
        listed = (await index.run("ls-files", "-z", "--stage")).names
        added = (entry.replace(" 0\t", "\t", 1) for entry in listed if path_of(entry) in present)
        return removed | {path_of(entry): entry for entry in added}

    async def _commit(self, tree: str, message: str) -> str:
        signs = await self._run("config", "--type=bool", "commit.gpgsign", may_fail=True)
        options = ["-S"] if signs.line == "true" else []
        options += ["-p", self._head] if self._head else []
        has_identity = (await self._run("var", "GIT_COMMITTER_IDENT", may_fail=True)).code == 0
        commit = await self._store.git.run(
            self._store.root,
            "commit-tree",
            *options,
            tree,
            stdin=(await self._run("stripspace", stdin=message)).line + "\n",
            env={} if has_identity else OWN_IDENTITY,
        )
        return commit.line

    async def _locks(self) -> list[Path]:
        branch = (await self._run("symbolic-ref", "-q", "HEAD", may_fail=True)).line or "HEAD"
        options = [word for name in ("index", "HEAD", branch) for word in ("--git-path", name)]
        paths = (await self._run("rev-parse", "--path-format=absolute", *options)).line.split("\n")
        return [Path(f"{path}.lock") for path in paths]

    async def _put(self, entries: Sequence[str]) -> None:
        await self._run("update-index", "-z", "--index-info", stdin=with_nuls(entries))

    async def _run(
        self, *arguments: str, stdin: str | None = None, may_fail: bool = False
    ) -> GitOutput:
        accepts = ANY_CODE if may_fail else (0,)
        return await self._store.git.run(self._store.root, *arguments, stdin=stdin, accepts=accepts)


class Turn:
    """A lock by which runs take turns at changing a repository.

    It is released by `close`, or when the process ends. Whoever takes it clears the lock files of a
    run that died. The methods raise OSError.
    """

    def __init__(self, git_directory: Path) -> None:
        self._directory = git_directory
        self._descriptor = os.open(git_directory, os.O_RDONLY | os.O_DIRECTORY)

    def take(self) -> bool:
        """Tries to take the lock without waiting, and returns whether it is ours."""
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except OSError:  # a file system without locks
            pass
        _remove_abandoned_locks(self._directory / _NOTE)
        return True

    async def wait(self) -> None:
        while not self.take():
            await asyncio.sleep(_POLL_SECONDS)

    def close(self) -> None:
        os.close(self._descriptor)


@contextmanager
def noting_locks(git_directory: Path, locks: Sequence[Path]) -> Iterator[None]:
    """Records the lock files that git is about to take, since it leaves them if it is killed."""
    note = git_directory / _NOTE
    note.write_bytes(b"\0".join(os.fsencode(lock) for lock in locks if not lock.exists()))
    try:
        yield
    finally:
        note.unlink(missing_ok=True)


def _remove_abandoned_locks(note: Path) -> None:
    with suppress(FileNotFoundError):
        latest = note.stat().st_mtime + _LONGEST_COMMIT_SECONDS
        for lock in (Path(os.fsdecode(name)) for name in note.read_bytes().split(b"\0")):
            with suppress(FileNotFoundError):
                if lock.suffix == ".lock" and lock.stat().st_mtime <= latest:
                    lock.unlink()
        note.unlink()
