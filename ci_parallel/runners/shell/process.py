"""Running a job's process on this machine: what `run` jobs and agent CLIs have in common."""

import asyncio
import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress

from ci_parallel.core.attempts import AttemptOutput, LogPart
from ci_parallel.core.errors import Code, StepError, TemplateError
from ci_parallel.core.events import LinesPrinted
from ci_parallel.core.results import Display
from ci_parallel.core.structs import replace
from ci_parallel.core.text import Text, as_left_by_terminal
from ci_parallel.core.values import Json
from ci_parallel.plan.jobs import Job, Scope
from ci_parallel.runners.services import Services
from ci_parallel.system.logs import NEXT_ATTEMPT, LogFile
from ci_parallel.system.process.capture import Capture, OutputFilter
from ci_parallel.system.process.child import Child
from ci_parallel.system.process.manager import Command, describe_exit
from ci_parallel.system.redaction import Secrets
from ci_parallel.templates.scripts import argument

# Rules, workflow commands, and a package manager's echo of the script that it starts.
_FILLER_LINE = re.compile(
    r"[\s=_*-]*|\s*::(endgroup|add-mask)::.*|npm (error|ERR!)( code \w+)?\s*|[>$] \S.*"
)
# What npm, pnpm, Yarn, Bun and make print around a script, whatever the script has done.
_TASK_RUNNERS_LINE = re.compile(
    r"npm (error|ERR!|warn|notice)|\s*(ELIFECYCLE|ERR_PNPM_RECURSIVE)|Exit status \d"
    r"|error Command failed|info Visit|error: script |make(\[\d+\])?: (\*\*\* \[|Leaving|Entering)"
)
_NODE_ERROR = re.compile(r"\w*Error\b")


class Execution:
    """A job's process, over all its attempts."""

    child: Child | None = None

    def __init__(self, job: Job, services: Services, *, obeys_masks: bool = True) -> None:
        self._job = job
        self._services = services
        self._obeys_masks = obeys_masks
        self._log = services.logs.file_for(job.key)

    async def run(
        self, command: Command, attempt: AttemptOutput, output_filter: OutputFilter | None = None
    ) -> int:
        """Runs one attempt, puts what it printed into `attempt`, and returns its exit code."""
        services = self._services
        if self.child:
            # What the last attempt left running would be in this one's way.
            await services.processes.end(self.child)
            services.background.forget(self._job.key)
        capture = start_capture(
            self._job,
            self._log,
            services,
            obeys_masks=self._obeys_masks,
            output_filter=output_filter,
        )
        spec, slot = self._job.spec, services.slots.take()
        command = replace(command, idle_timeout=spec.idle_timeout, stop_grace=spec.stop_grace)
        command.env[b"CI_PARALLEL_SLOT"] = b"%d" % slot
        child = None
        try:
            self.child = child = services.processes.start(command, capture)
            code = await self._wait(child)
        except (asyncio.CancelledError, StepError) as error:
            if child and (child.pid or not isinstance(error, StepError)):
                with suppress(StepError):
                    collect(capture, self._log, attempt)
            raise
        finally:
            services.slots.give_back(slot)
        collect(capture, self._log, attempt)
        if not child.is_drained:
            services.background.watch(self._job.key, child, capture)
        return code

    async def _wait(self, child: Child) -> int:
        return await self._services.processes.wait(child)


def start_capture(
    job: Job,
    log: LogFile,
    services: Services,
    *,
    obeys_masks: bool = True,
    output_filter: OutputFilter | None = None,
) -> Capture:
    """Begins to capture an attempt, which is marked off in the log from any earlier one."""
    if log.exists:
        log.write(NEXT_ATTEMPT)
        log.close()

    def show(lines: bytes, is_stdout: bool) -> None:
        services.emit(LinesPrinted(job.key, lines, is_stdout))

    is_live = (job.spec.display or services.display) is Display.LIVE
    return Capture(
        log,
        services.scratch,
        services.secrets,
        obeys_masks=obeys_masks,
        output_filter=output_filter,
        on_lines=show if is_live else None,
    )


def collect(capture: Capture, log: LogFile, attempt: AttemptOutput) -> None:
    """Puts the captured output into `attempt`. Raises StepError if it could not be kept."""
    attempt.response, stderr = capture.texts()
    attempt.process = replace(
        attempt.process,
        stderr=stderr,
        line_break=capture.line_break,
        ends_on_stdout=capture.ends_on_stdout,
    )
    has_log = log.exists or attempt.response or stderr
    attempt.log = LogPart(log.name if has_log else None, capture.log_start)


def exit_error(code: int, secrets: Secrets, *streams: Text | None) -> StepError:
    """Describes a failed exit, quoting the last line that says anything.

    The stream that was written last comes first.
    """
    lines = [line for stream in streams for line in _last_lines_of(stream, secrets)]
    own = (line for line in lines if not _TASK_RUNNERS_LINE.match(line))
    # If the task runner has failed by itself, its first line says why.
    last = next(own, lines[-1] if lines else None)
    if last and last.startswith("Node.js v"):  # it follows an uncaught error and its stack
        last = next(filter(_NODE_ERROR.match, own), last)
    quote = f": {secrets.excerpt(last.strip('= '), 200, from_end=True)}" if last else ""
    return StepError(Code.EXIT_CODE, describe_exit(code) + quote, transient=True)


def _last_lines_of(printed: Text | None, secrets: Secrets) -> list[str]:
    """The lines that have any content, from the last."""
    if printed is not None and not isinstance(printed, str):
        ending = printed.slice(max(0, printed.size - 64 * 1024), printed.size)
        printed = ending.decode(errors="replace")
    # Redacted before it is split, because a secret may span lines.
    lines = map(as_left_by_terminal, reversed(secrets.redact(printed or "").split("\n")[-100:]))
    return [line for line in lines if not _FILLER_LINE.fullmatch(line)]


def env_as_text(env: Mapping[str, Json]) -> dict[str, str]:
    texts = {}
    for name, value in env.items():
        try:
            texts[name] = argument(value)
        except TemplateError as error:
            raise TemplateError(f"env {name}: {error}") from None
    return texts


def environment(
    scope: Scope, services: Services, is_withheld: Callable[[str, str], bool] | None = None
) -> dict[bytes, bytes]:
    """Returns a job's environment, less the variables for which `is_withheld(name, value)`."""
    env = dict(services.job_environ)
    if scope.env:
        env.update(encoded(env_as_text(scope.env)))
    if is_withheld:
        # A variable that the plan itself sets is never withheld.
        chosen = set(map(os.fsencode, scope.env.keys() - scope.exported))
        env = {
            name: value
            for name, value in env.items()
            if name in chosen or not is_withheld(os.fsdecode(name), os.fsdecode(value))
        }
    if scope.path:
        entries = [*map(os.fsencode, scope.path), env.get(b"PATH", b"")]
        env[b"PATH"] = b":".join(entries).rstrip(b":")
    if scope.directory:
        env[b"PWD"] = os.fsencode(directory(scope))
    return env


def encoded(variables: Mapping[str, str]) -> dict[bytes, bytes]:
    return {
        name.encode(errors="replace"): value.encode(errors="surrogateescape")
        for name, value in variables.items()
    }


def directory(scope: Scope) -> str:
    root = scope.files.root
    return os.path.normpath(root / scope.directory) if scope.directory else str(root)
