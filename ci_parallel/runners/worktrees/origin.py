"""A workspace within its repository, and what the worktrees of a run share."""

import posixpath
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from msgspec import Struct

from ci_parallel.core.answers import StoredApply
from ci_parallel.core.errors import Code, StepError
from ci_parallel.runners.services import Services
from ci_parallel.system.files import reason
from ci_parallel.system.repository.directories import Directories
from ci_parallel.system.repository.snapshots import Snapshot


class Origin(Struct, frozen=True):
    """A snapshot of the repository that a workspace is in."""

    services: Services
    directories: Directories
    snapshot: Snapshot
    # From the top of the repository to the workspace: "." if that is the top.
    prefix: str
    # Our own output, from the top of the repository.
    own_paths: Sequence[str]
    # The changes of earlier runs that led to these very files, latest first.
    applies: Sequence[StoredApply] = ()

    @property
    def root(self) -> Path:
        return self.snapshot.store.root

    @property
    def applied_steps(self) -> set[str]:
        return {fingerprint for one in self.applies for fingerprint in one.steps}

    def from_top(self, path: str) -> str:
        return posixpath.normpath(posixpath.join(self.prefix, path))

    def from_workspace(self, path: str) -> str:
        return posixpath.relpath(f"/{path}", f"/{self.prefix}")


@contextmanager
def reporting_os_errors(action: str, code: Code = Code.GIT_ERROR) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StepError(code, f"cannot {action}: {reason(error)}") from None
