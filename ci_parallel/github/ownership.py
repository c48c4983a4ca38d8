"""A container runs as root, and root's files would break the next checkout on that runner."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def restore_ownership(workspace: Path, others: list[Path], since: float) -> None:
    """Give the workspace's owner all that root has made or changed there since the step began."""
    owner = workspace.stat()
    if os.geteuid() != 0 or owner.st_uid == 0:
        return
    for root in [workspace, *(path for path in others if not path.is_relative_to(workspace))]:
        for path in _all_within(root):
            with suppress(OSError):
                status = os.lstat(path)
                if status.st_uid == 0 and status.st_ctime >= since:
                    os.lchown(path, owner.st_uid, owner.st_gid)


def _all_within(root: Path) -> Iterator[str]:
    yield str(root)
    for directory, directories, files in os.walk(root):
        yield from (os.path.join(directory, name) for name in directories + files)
