"""Where a command's program is, and why the system would not start it."""

import errno
import os
from collections.abc import Mapping, Sequence
from functools import lru_cache

from ci_parallel.core.values import describe
from ci_parallel.system.files import reason

_NOT_FOUND_OR_DENIED = {errno.ENOENT, errno.ENOTDIR, errno.EACCES}


def find_program(name: str, env: Mapping[bytes, bytes], directory: str) -> str | None:
    """Looks each time anew, since a step may install a newer one."""
    return next(filter(_is_executable, _candidates(name, env.get(b"PATH"), directory)), None)


def why_not_started(error: Exception, name: str, env: Mapping[bytes, bytes], directory: str) -> str:
    """The system has one error code for several causes, so this looks at the file."""
    code = error.errno if isinstance(error, OSError) else None
    if code == errno.E2BIG:
        return "an argument or an env value is too large for the system; pass it through `stdin:`"
    if code == errno.ENOEXEC:
        return "it is not a program for this machine; a script needs a first line such as #!/bin/sh"
    if code not in _NOT_FOUND_OR_DENIED:
        return reason(error)
    if program := find_program(name, env, directory):
        return _interpreter_problem(program) or reason(error)
    if file := next(filter(os.path.isfile, _candidates(name, env.get(b"PATH"), directory)), None):
        return f"{reason(error)}; make {os.path.normpath(file)} executable with `chmod +x`"
    return reason(error) if "/" in name else "it is not on PATH"


@lru_cache(maxsize=256)
def _candidates(name: str, search_path: bytes | None, directory: str) -> Sequence[str]:
    if "/" in name:
        return [os.path.join(directory, name)]
    entries = (os.defpath if search_path is None else os.fsdecode(search_path)).split(":")
    return [os.path.join(directory, entry, name) for entry in dict.fromkeys(entries)]


def _is_executable(path: str) -> bool:
    return os.access(path, os.X_OK) and os.path.isfile(path)


def _interpreter_problem(program: str) -> str | None:
    try:
        with open(program, "rb") as file:
            line = file.readline(256)
    except OSError:
        return None
    if not line.startswith(b"#!") or not (words := line[2:].split()):
        return None
    if not _is_executable(interpreter := os.fsdecode(words[0])):
        return f"its #! line names {describe(interpreter)}, which is missing or not executable"
    if line.endswith(b"\r\n"):
        return "its #! line ends in a carriage return; save it with Unix line endings"
    return None
