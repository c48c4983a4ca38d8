"""The command's standard streams, which may be closed, full or no longer read."""

import os
import sys
from collections.abc import Iterable

from ci_parallel.core.bounds import EXIT_FAILED
from ci_parallel.core.text import to_utf8
from ci_parallel.system.files import reason, write_all


def open_closed_streams() -> None:
    """Opens /dev/null for each closed stream. After `2>&-`, our next file would become stderr."""
    for descriptor, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:
            null = os.open(os.devnull, os.O_RDWR)
            if null != descriptor:
                os.dup2(null, descriptor)
                os.close(null)
            setattr(sys, name, os.fdopen(descriptor, "r" if name == "stdin" else "w"))


def print_data(chunks: Iterable[bytes]) -> bool:
    """Returns whether it worked. A reader that has seen enough, such as `head`, is no failure."""
    try:
        for chunk in chunks:
            write_all(sys.stdout.fileno(), chunk)
    except BrokenPipeError:
        pass
    except OSError as error:
        print(f"error: cannot write to stdout: {reason(error)}", file=sys.stderr)
        return False
    return True


def print_or_exit(text: str) -> None:
    if not print_data([to_utf8(text) + b"\n"]):
        sys.exit(EXIT_FAILED)
