"""Runs git as one of the run's processes, so that a stop or a kill ends it too."""

import asyncio
import os
import re
from collections.abc import Container, Mapping
from pathlib import Path
from typing import NamedTuple

from ci_parallel.core.errors import Code, StepError
from ci_parallel.core.text import chunks_of, whole
from ci_parallel.system.logs import Logs, NoLog
from ci_parallel.system.process.capture import Capture
from ci_parallel.system.process.manager import Command, Processes
from ci_parallel.system.process.resources import usable_cpus
from ci_parallel.system.redaction import Secrets
from ci_parallel.system.scratch import Scratch

# Any exit code of git's own. Death by a signal, as when memory runs out, is still an error.
ANY_CODE = range(129)
SUBMODULE_MODE = "160000"
# This is the first version with `merge-tree --write-tree`.
_OLDEST_VERSION = (2, 38)
# More git processes at once would only compete for the disk.
_MOST_AT_ONCE = max(4, min(usable_cpus(), 16))
# Git sets these for its hooks. They would send every command to the user's repository.
_IGNORED_VARIABLE = re.compile(
    rb"GIT_(DIR|WORK_TREE|INDEX_FILE|COMMON_DIR|OBJECT_DIRECTORY"
    rb"|DIFF_OPTS|ATTR_SOURCE|\w+_PATHSPECS)"
)
_SETTINGS = (
    "core.hooksPath=/dev/null",
    "core.fsmonitor=false",
    "core.splitIndex=false",
    "core.untrackedCache=false",
    "core.safecrlf=false",
    "merge.directoryRenames=false",
)


class GitOutput(NamedTuple):
    code: int
    stdout: bytes
    # The start of stderr, or else the exit code.
    complaint: str

    @property
    def line(self) -> str:
        return os.fsdecode(self.stdout).removesuffix("\n")

    @property
    def names(self) -> list[str]:
        """The NUL-terminated fields that a command prints with `-z`."""
        return os.fsdecode(self.stdout).split("\0")[:-1]


class Git:
    def __init__(
        self,
        processes: Processes,
        scratch: Scratch,
        logs: Logs,
        environ: Mapping[bytes, bytes],
        workspace: Path,
    ) -> None:
        self.processes = processes
        self._scratch = scratch
        self._log = NoLog(logs, "")
        self._environ = {
            name: environ[name] for name in environ if not _IGNORED_VARIABLE.fullmatch(name)
        }
        self._directory = str(workspace)
        self._slots = asyncio.Semaphore(_MOST_AT_ONCE)

    async def run(
        self,
        directory: Path,
        *arguments: str,
        env: Mapping[str, str | Path] = {},
        stdin: str | None = None,
        accepts: Container[int] = (0,),
    ) -> GitOutput:
        """Runs git in a directory. Raises StepError if its exit code is not among `accepts`."""
        # In a container the checkout belongs to another user.
        settings = (*_SETTINGS, f"safe.directory={directory}")
        options = [word for setting in settings for word in ("-c", setting)]
        argv = ["git", "-C", str(directory), "--no-optional-locks", *options, *arguments]
        code, stdout, stderr = await self.execute(argv, env, stdin)
        complaint = " ".join(stderr.split("\n")[:3]) or f"exit code {code}"
        if code not in accepts:
            raise StepError(Code.GIT_ERROR, f"git {arguments[0]} failed: {complaint}")
        return GitOutput(code, stdout, complaint)

    async def execute(
        self, argv: list[str], env: Mapping[str, str | Path] = {}, stdin: str | None = None
    ) -> tuple[int, bytes, str]:
        """Runs any program, and returns its exit code, stdout and stderr."""
        environ = self._environ | {os.fsencode(name): os.fsencode(env[name]) for name in env}
        capture = Capture(self._log, self._scratch, Secrets(), obeys_masks=False)
        async with self._slots:
            child = self.processes.start(Command(argv, environ, self._directory, stdin), capture)
            code = await self.processes.wait(child)
        stdout, stderr = capture.texts()
        return code, b"".join([*chunks_of(stdout), capture.line_break.encode()]), whole(stderr)

    async def check_version(self) -> None:
        """Raises StepError if git is missing or too old."""
        needs = "`worktree` and `apply` need git {}.{} or later".format(*_OLDEST_VERSION)
        try:
            _, stdout, _ = await self.execute(["git", "--version"])
        except StepError as error:
            raise StepError(Code.GIT_ERROR, f"{needs}: {error}") from None
        version = stdout.decode(errors="replace").strip()
        if tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST_VERSION:
            raise StepError(Code.GIT_ERROR, f"{needs}, and this is {version}; install a newer one")
