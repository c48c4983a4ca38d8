"""Temporary directories. The usual case does without `tempfile` and `shutil`, whose import would
be 3% of a short run.
"""

import os
import sys

_PREFIX = "ci-parallel-"


def make_directory() -> str:
    """An absolute path. Only we may enter it. Raises OSError."""
    # A program that has imported it may have told it where to go.
    if "tempfile" not in sys.modules:
        parent = os.getenv("TMPDIR") or os.getenv("TEMP") or os.getenv("TMP") or "/tmp"
        path = os.path.abspath(f"{parent}/{_PREFIX}{os.urandom(6).hex()}")
        try:
            os.mkdir(path, 0o700)
            return path
        except OSError:  # `tempfile` knows of other places
            pass
    import tempfile

    return os.path.abspath(tempfile.mkdtemp(prefix=_PREFIX))


def remove_directory(path: str) -> None:
    """As much of it as can be removed. Follows no link."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            for name in os.listdir(descriptor):
                os.unlink(name, dir_fd=descriptor)
        finally:
            os.close(descriptor)
        os.rmdir(path)
    except OSError:  # it holds more than plain files
        import shutil

        shutil.rmtree(path, ignore_errors=True)
