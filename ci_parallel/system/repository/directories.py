"""Where checkouts live: in the run's temporary directory, and no longer than the run."""

import fcntl
import itertools
import os
import shutil
from contextlib import suppress
from pathlib import Path

from ci_parallel.system.scratch import Scratch

_LOCK = "git/lock"


class Directories:
    """The guardian removes them if we are killed. If it is killed too, the next run does."""

    def __init__(self, scratch: Scratch) -> None:
        self._root = Path(scratch.directory, _LOCK).parent.resolve()
        self._root.mkdir()
        self._numbers = itertools.count()
        # Locked before it gets its name, so that no other run can take it for an abandoned one.
        self._lock = os.open(self._root / "new-lock", os.O_CREAT | os.O_WRONLY, 0o600)
        fcntl.flock(self._lock, fcntl.LOCK_EX)
        (self._root / "new-lock").rename(self._root / "lock")

    def new_path(self) -> Path:
        return self._root / str(next(self._numbers))

    def remove_abandoned(self) -> None:
        """Blocks."""
        for path in self._root.parent.parent.glob(f"ci-parallel-*/{_LOCK}"):
            with suppress(OSError), path.open("rb") as lock:
                if os.fstat(lock.fileno()).st_uid == os.getuid() and path.parent != self._root:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    remove_tree(path.parent.parent)

    def close(self) -> None:
        remove_tree(self._root)
        os.close(self._lock)


def remove_tree(path: Path) -> None:
    """Also if a job has made a directory read-only, as Go does with its modules. Blocks."""
    shutil.rmtree(path, ignore_errors=True)
    if path.exists():
        for parent, names, _ in os.walk(path):
            for name in names:
                with suppress(OSError):
                    if not os.path.islink(directory := os.path.join(parent, name)):
                        os.chmod(directory, 0o700)
        shutil.rmtree(path, ignore_errors=True)
