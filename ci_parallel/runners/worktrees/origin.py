"""A workspace within its repository, and what the worktrees of a run share."""

import hashlib
import os
import posixpath
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from ci_parallel.core.errors import Code, StepError
from ci_parallel.core.results import Changes
from ci_parallel.runners.services import Services
from ci_parallel.system.files import atomic_write, reason
from ci_parallel.system.logs import patch_name
from ci_parallel.system.repository.directories import Directories
from ci_parallel.system.repository.snapshots import Snapshot
from ci_parallel.system.scratch import FileText


class Origin(NamedTuple):
    """A snapshot of the repository that a workspace is in."""

    services: Services
    directories: Directories
    snapshot: Snapshot
    # From the top of the repository to the workspace: "." if that is the top.
    prefix: str
    # Our own output, from the top of the repository.
    own_paths: Sequence[str]

    @property
    def root(self) -> Path:
        return self.snapshot.store.root

    def from_top(self, path: str) -> str:
        return posixpath.normpath(posixpath.join(self.prefix, path))

    def from_workspace(self, path: str) -> str:
        return posixpath.relpath(f"/{path}", f"/{self.prefix}")


def with_patch(changes: Changes, key: str, patch: bytes, services: Services) -> Changes:
    """Stores the patch in the output directory, in place of an earlier round's. Raises StepError."""
    path = services.logs.directory / patch_name(key)
    with reporting_os_errors(f"write {path}", Code.OUTPUT_ERROR):
        if not patch:
            path.unlink(missing_ok=True)
            return changes
        path.parent.mkdir(exist_ok=True)
        with atomic_write(path) as file:
            file.write(patch)
        return changes._replace(
            # A copy, since a later job may clean the output directory away.
            patch=FileText(services.scratch.write(patch), len(patch)),
            sha256=hashlib.sha256(patch).hexdigest(),
            patch_file=patch_name(key),
            path=os.path.abspath(path),
        )


@contextmanager
def reporting_os_errors(action: str, code: Code = Code.GIT_ERROR) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StepError(code, f"cannot {action}: {reason(error)}") from None
