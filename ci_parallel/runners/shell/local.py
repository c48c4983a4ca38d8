"""`run` jobs on this machine."""

import os
from itertools import chain
from pathlib import Path

from ci_parallel.core.attempts import AttemptOutput
from ci_parallel.core.errors import Code, StepError
from ci_parallel.core.results import Kind
from ci_parallel.core.shapes import RunnerType
from ci_parallel.core.structs import replace
from ci_parallel.core.text import chunks_of
from ci_parallel.plan.jobs import Job, PreparedJob
from ci_parallel.runners.services import Config, Services
from ci_parallel.runners.shell.invocation import (
    BASH_OPTIONS,
    LONGEST_ARGUMENT,
    assignments,
    bind,
    finish_command,
    fits_environment,
    portable_shell,
)
from ci_parallel.runners.shell.process import Execution, directory, encoded, environment
from ci_parallel.system.files import reason
from ci_parallel.system.process.command_files import CommandFiles
from ci_parallel.system.process.manager import Command
from ci_parallel.system.process.resources import find_program
from ci_parallel.templates.scripts import BoundScript, quoted

RUNNER_TYPE = RunnerType(Kind.RUN, {})

_SUFFIXES = {"pwsh": ".ps1", "python": ".py", "python3": ".py"}


class ShellRunner:
    def __init__(self, services: Services) -> None:
        self._services = services

    def prepare(self, job: Job) -> PreparedJob:
        return _PreparedCommand(job, self._services)


def create(config: Config, services: Services) -> ShellRunner:
    return ShellRunner(services)


class _PreparedCommand(PreparedJob):
    def __init__(self, job: Job, services: Services) -> None:
        self._invocation = bind(job)
        super().__init__(self._invocation.request)
        self._job = job
        self._services = services
        self._execution = Execution(job, services)
        self._scratch_files: list[str] = []

    async def run(self, attempt: AttemptOutput) -> None:
        try:
            has_files = self._services.has_command_files
            files = CommandFiles(self._services.scratch) if has_files else None
            command = self._command(files)
        except OSError as error:
            raise StepError(
                Code.START_FAILED, f"cannot write a temporary file: {reason(error)}", transient=True
            ) from None
        try:
            code = await self._execution.run(command, attempt)
        except StepError as error:
            # A missing program is retried, as it is in a script, where it is just an exit code.
            error.transient |= error.failure.code is Code.START_FAILED
            raise
        finally:
            while self._scratch_files:
                Path(self._scratch_files.pop()).unlink(missing_ok=True)
        try:
            read = files.collect if files else lambda: ({}, None)
            finish_command(self._invocation, code, read, attempt, self._job, self._services.secrets)
        finally:
            # A background process of the job may still write to the files.
            if files and self._execution.child and not self._execution.child.lingers:
                files.remove()

    def restore(self, attempt: AttemptOutput) -> None:
        """The earlier run's log may be gone, so one is made from what the job printed."""
        chunks = [chunks_of(attempt.response or ""), [attempt.process.line_break.encode()]]
        if attempt.process.stderr:
            chunks += [chunks_of(attempt.process.stderr), [b"\n"]]
        if attempt.response or attempt.process.stderr:
            name = self._services.logs.write(self._job.key, chain(*chunks), self._services.secrets)
            attempt.log = replace(attempt.log, file=name)

    def _command(self, files: CommandFiles | None) -> Command:
        invocation, scope = self._invocation, self._job.scope
        env = environment(scope, self._services)
        if files:
            env.update({name.encode(): os.fsencode(path) for name, path in files.paths.items()})
        command = Command(invocation.argv, env, directory(scope), invocation.stdin)
        return self._in_shell(invocation.script, command) if invocation.script else command

    def _in_shell(self, script: BoundScript, command: Command) -> Command:
        text, shell, program = script.text, self._invocation.shell, None
        if fits_environment(script.variables):
            command.env.update(encoded(script.variables))
        else:
            # The values are sourced on the first line, so that errors keep their line numbers.
            text = f". {quoted(self._write(assignments(script.variables)))}; {text}"
        if shell is None:
            program = find_program("bash", command.env, command.directory)
            if program and len(text) < LONGEST_ARGUMENT and not text.startswith(("-", "+")):
                # The last word is the script's `$0`.
                return replace(command, argv=[program, *BASH_OPTIONS, "-c", text, "bash"])
            shell = ("bash", *BASH_OPTIONS, "{0}") if program else portable_shell(script.text)
        if shell[0] == "python" and not find_program("python", command.env, command.directory):
            shell = ("python3", *shell[1:])
        path = self._write(text.encode(errors="replace"), _SUFFIXES.get(shell[0], ""))
        return replace(command, argv=[word.replace("{0}", path) for word in shell], program=program)

    def _write(self, data: bytes, suffix: str = "") -> str:
        """Writes a temporary file that is removed after the attempt, and returns its path."""
        self._scratch_files.append(self._services.scratch.write(data, suffix))
        return self._scratch_files[-1]
