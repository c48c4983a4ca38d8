"""One run, put together from the parts: load, check, execute, write down."""

import asyncio
import errno
import os
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AsyncExitStack, ExitStack, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ci_parallel.core.errors import Code, Failure, StepError, UsageError
from ci_parallel.core.events import Event, Listener, Notice, RunFinished, RunStarted, StepEnded
from ci_parallel.core.files import FILES
from ci_parallel.core.plan import SourceKind
from ci_parallel.core.results import Outcome, Status, Stop, StopReason
from ci_parallel.core.shards import Shard, ShardResults
from ci_parallel.core.templates.template import render
from ci_parallel.core.values import Json, plural
from ci_parallel.engine.context import EngineContext, Items
from ci_parallel.engine.scheduler import Scheduler
from ci_parallel.github.context import github_context, is_withheld_from_jobs
from ci_parallel.loader.load import Loaded, PlanText, load_plan
from ci_parallel.loader.settings import Options
from ci_parallel.loader.sources.items import items_from
from ci_parallel.run.preflight import check_runners, key_variables, secrets_of, shard_identity
from ci_parallel.runners.answer_pool import AnswerPool
from ci_parallel.runners.dispatch import Dispatcher
from ci_parallel.runners.registry import RUNNER_TYPES
from ci_parallel.runners.reuse import ReusingRunner
from ci_parallel.runners.services import Services
from ci_parallel.runners.shell.background import BackgroundOutput
from ci_parallel.store.directory import CARRIED, RESULTS, TURN_LOG, OutputDirectory, runs_in
from ci_parallel.store.encoder import RecordEncoder
from ci_parallel.store.results_file import write_results
from ci_parallel.store.turn_log import TurnLog
from ci_parallel.system.files import DRAFT_PREFIX, reason
from ci_parallel.system.git import Checkout, inspect_checkout
from ci_parallel.system.http.client import HttpClient
from ci_parallel.system.logs import LOGS, Logs
from ci_parallel.system.process.manager import Processes
from ci_parallel.system.process.open_files import raise_open_file_limit
from ci_parallel.system.scratch import Scratch
from ci_parallel.system.signals import Grace, Interruption
from ci_parallel.system.tasks import in_thread
from ci_parallel.system.workspace import Workspace

if TYPE_CHECKING:
    from ci_parallel.store.carried import Reusable
    from ci_parallel.store.shards import Shards

DEFAULT_OUTPUT_DIR = "ci-parallel-results"

_DIRECTORY_CHECK_SECONDS = 1.0
# What writing the results costs on a slow machine: for each step, and for each byte of answers.
_SECONDS_PER_STEP = 30e-6
_SECONDS_PER_BYTE = 10e-9


class RunRequest(NamedTuple):
    source: PlanText
    options: Options
    workspace: Path
    environ: Mapping[str, str]
    output_dir: Path = Path(DEFAULT_OUTPUT_DIR)
    resume: Path | None = None
    shard: Shard | None = None
    # The folders of the shards to merge.
    merge: Sequence[Path] = ()
    # The checkout, if the workspace is a folder within it.
    boundary: Path | None = None
    # False inside somebody else's program.
    owns_process: bool = True

    def load(self) -> Loaded:
        return load_plan(
            self.source,
            self.options,
            workspace=self.workspace,
            environ=self.environ,
            runner_types=RUNNER_TYPES,
        )


class Run:
    """Add listeners before `execute`, and close it when done with the outcome."""

    def __init__(self, request: RunRequest) -> None:
        """Raises UsageError. Writes nothing."""
        self.request = request
        self.loaded = request.load()
        self.id = f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{os.urandom(4).hex()}"
        self.directory = request.workspace / request.output_dir
        self.listeners: list[Listener] = []
        self.line_readers: list[Callable[[bytes], None]] = []
        # May still fail a run whose jobs all passed, before anything says that it completed.
        self.last_check: Callable[[Outcome], Failure | None] | None = None
        self.grace = Grace()
        self.interruption = Interruption(self.grace)
        self.sources = partial(items_from, request.workspace)
        self._scratch = Scratch()
        self._files = Workspace(request.workspace, self._scratch, boundary=request.boundary)
        self._notices = list(self.loaded.notices)
        self._resources = ExitStack()
        self._resources.callback(self._scratch.close)
        self._scheduler: Scheduler | None = None
        self._write_fault: Failure | None = None
        self._reusable: Reusable | None = None
        self._steps_ended = 0
        self.names = {
            "inputs": self.loaded.inputs,
            "env": dict(request.environ),
            "github": github_context(request.environ),
            "run": {"id": self.id},
            FILES: self._files,
        }
        self._key_names = key_variables(self.loaded.plan, self._names_with_env())
        self.secrets = secrets_of(self.loaded, self._key_names, request.environ)
        self.encoder = RecordEncoder(self.secrets, Logs(self.directory, self._on_write_fault))

    def close(self) -> None:
        self.interruption.close()
        self._resources.close()

    async def execute(self) -> Outcome:
        """Raises UsageError, but only before anything has run."""
        request, plan = self.request, self.loaded.plan
        services = self._services()
        dispatcher = Dispatcher(services)
        check_runners(plan, dispatcher, self.plan_names())
        raise_open_file_limit(plan.max_jobs or 1)
        identity = self._identity()
        shards = self._read_shards(identity)
        turn_log, pool = self._open_directory(shards)
        runner = ReusingRunner(dispatcher, pool, self._checkout, self._inspect_checkout)
        self.listeners[:] = [turn_log, *self.listeners, self._after_event, runner.on_event]

        clock = asyncio.get_running_loop().time
        scheduler = self._scheduler = Scheduler(
            plan,
            EngineContext(
                names=self.names,
                runner=runner,
                sources=self._items_from,
                emit=self._emit,
                on_variables=self.secrets.add_from,
                epoch=time.time() - clock(),
                shard=request.shard,
                shard_results=ShardResults(
                    shards.ends, shards.loops, shards.failure, shards.repeated
                )
                if shards
                else None,
            ),
        )
        self.interruption.writing_time = self.writing_time
        self.interruption.on_stop = lambda by, forced: scheduler.stop(
            Stop(StopReason.SIGNAL, by, forced)
        )
        if self.interruption.cause:
            self.interruption.on_stop(self.interruption.cause, False)
        name = plan.name or request.source.name
        self._emit(RunStarted(scheduler.now(), self.id, name, self.loaded.settings, identity))
        for notice in self._notices:
            self._emit(notice)
        watching = asyncio.ensure_future(self._watch_directory(turn_log))
        try:
            outcome = await scheduler.run()
        finally:
            watching.cancel()
            turn_log.flush()
            stopped = services.background.still_running()
            await asyncio.gather(services.processes.close(), services.closing.aclose())
            await services.http.close()

        self._check_directory(turn_log)
        has_failed_job = any(one.result.is_job and not one.tolerated for one in outcome.failures)
        if shards and shards.failure and not has_failed_job:
            outcome = self._failed_by(shards.failure, outcome)
        has_failed = outcome.status is not Status.COMPLETED
        for notice in (
            *services.background.notices(stopped, run_failed=has_failed),
            *runner.notices(),
            *self.loaded.stale_file_warnings(),
        ):
            self._emit(notice)
        outcome = self._write_down(outcome)
        self._emit(RunFinished(scheduler.now(), outcome))
        turn_log.flush()
        if turn_log.is_removed:
            self._restore_directory(turn_log)
        if self._reusable and outcome.status is Status.COMPLETED and not self._write_fault:
            with suppress(OSError):  # the file as it is has all the answers
                self._reusable.prune(self.directory, turn_log.logged_again)
        return self._failed_by(self._write_fault, outcome)

    def writing_time(self) -> float:
        """About how many seconds it takes to write all the results so far once."""
        return self._steps_ended * _SECONDS_PER_STEP + self._scratch.kept_bytes * _SECONDS_PER_BYTE

    def plan_names(self) -> dict[str, Json]:
        """The names as the plan's first step will see them. Raises UsageError."""
        try:
            env = render(dict(self.loaded.plan.env), self.names)
        except StepError as error:
            raise UsageError(f"the plan's env: {error}") from None
        self.secrets.add_from(env)
        return {**self.names, "env": {**self.request.environ, **env}}

    def _emit(self, event: Event) -> None:
        for listener in self.listeners:
            listener(event)

    def _after_event(self, event: Event) -> None:
        if type(event) is StepEnded:
            self._steps_ended += 1
            if event.result.last_attempt:
                self._scratch.keep_attempt(event.result.last_attempt)

    def _items_from(
        self, root: Path, kind: SourceKind, argument: Json
    ) -> Items | asyncio.Future[Items]:
        read = partial(items_from, root, kind, argument)
        return read() if kind in (SourceKind.LIST, SourceKind.RANGE) else in_thread(read)

    async def _watch_directory(self, turn_log: TurnLog) -> None:
        while True:
            await asyncio.sleep(_DIRECTORY_CHECK_SECONDS)
            self._check_directory(turn_log)

    def _check_directory(self, turn_log: TurnLog) -> None:
        """A job may remove the output directory, as `git clean -x` does, and make it again."""
        if not turn_log.is_removed:
            return
        if not self.directory.is_dir():
            self._on_write_fault(TURN_LOG, OSError(errno.ENOENT, "a job removed the directory"))
        elif self._restore_directory(turn_log):
            message = (
                f"a job removed {self.directory / TURN_LOG}. It has been written again, but "
                "the logs of earlier jobs may be lost; choose an --output-dir that no job cleans"
            )
            self._emit(Notice(message, is_warning=True))

    def _restore_directory(self, turn_log: TurnLog) -> bool:
        """Puts the answers back, so that resume finds them. Says whether that worked."""
        try:
            (self.directory / LOGS).mkdir(parents=True, exist_ok=True)
            turn_log.restore()
            if self._reusable:
                self._reusable.carry_into(self.directory)
        except OSError as error:
            self._on_write_fault(TURN_LOG, error)
            return False
        return True

    # Before anything runs

    def _names_with_env(self) -> dict[str, Json]:
        with suppress(StepError):
            env = render(dict(self.loaded.plan.env), self.names)
            return {**self.names, "env": {**self.request.environ, **env}}
        return self.names

    def _services(self) -> Services:
        request = self.request
        job_environ = {
            os.fsencode(name): os.fsencode(value)
            for name, value in request.environ.items()
            if name not in self._key_names and not is_withheld_from_jobs(name)
        }
        return Services(
            self._files.root,
            request.environ,
            job_environ,
            Processes(self._scratch, self.grace, owns_process=request.owns_process),
            HttpClient(request.environ),
            self._scratch,
            self.secrets,
            self.encoder.logs,
            self.grace,
            self._emit,
            AsyncExitStack(),
            BackgroundOutput(),
            self._is_own_file,
            is_shard=request.shard is not None,
        )

    def _is_own_file(self, path: str) -> bool:
        """Whether we wrote it, and not a job."""
        is_in_output = Path(path).is_relative_to(self.directory.resolve())
        return is_in_output or path in self._files.saved or DRAFT_PREFIX in path

    @cached_property
    def _checkout(self) -> Checkout:
        return self._inspect_checkout()

    def _inspect_checkout(self) -> Checkout:
        # `save_to` files appear in no fixed order, which would make reuse a matter of chance.
        return inspect_checkout(self._files.root, self.request.environ, self._files.saved)

    def _identity(self) -> dict[str, Json]:
        """Also looks at the checkout, which must happen before any job can change it."""
        request = self.request
        identity = {"commit": self._checkout.commit, "checkout": self._checkout.state}
        if request.shard and request.merge:
            raise UsageError(
                "`shard` and `merge` belong to different steps; give this step one of them"
            )
        if request.shard or request.merge:
            identity.update(shard_identity(self.loaded, request.shard, request.environ))
        return identity

    def _read_shards(self, identity: dict[str, Json]) -> "Shards | None":
        if not self.request.merge:
            return None
        from ci_parallel.store.shards import read_shards

        directories = [self.request.workspace / directory for directory in self.request.merge]
        shards = read_shards(directories, identity, self.directory, self._scratch)
        self._notices += shards.notices
        return shards

    def _open_directory(self, shards: "Shards | None") -> tuple[TurnLog, AnswerPool | None]:
        self.output = OutputDirectory(self.directory)
        self._resources.callback(self.output.close)
        try:
            pool = self._carry_over()
            self.output.clear()
            if shards:
                shards.copy_logs(self.directory)
            turn_log = TurnLog(self.directory, self.encoder, self.line_readers)
        except OSError as error:
            raise self.output.unusable(error) from None
        self._resources.callback(turn_log.close)
        return turn_log, pool

    def _carry_over(self) -> AnswerPool | None:
        if not self.request.resume:
            (self.directory / CARRIED).unlink(missing_ok=True)
            return None
        earlier = self.request.workspace / self.request.resume
        if earlier.is_file():
            raise UsageError(f"--resume takes a directory, and {earlier} is a file")
        from ci_parallel.store.carried import Reusable

        self._reusable = Reusable(self._scratch, self.encoder)
        if earlier.resolve() != self.directory.resolve():
            # Not reused, but not lost to a mistyped --resume either.
            self._reusable.read(self.directory)
        runs = runs_in(earlier)
        answers = self._reusable.read(*runs)
        self._reusable.carry_into(self.directory)
        if not runs:
            message = f"there is no run to resume in {self.request.resume}; starting afresh"
        else:
            message = (
                f"resuming from {self.request.resume}: {plural(len(answers), 'stored answer')}"
            )
        self._notices.append(Notice(message))
        return AnswerPool(answers, self.loaded.plan) if answers else None

    # Afterwards

    def _on_write_fault(self, name: str, error: OSError) -> None:
        """Work whose result cannot be kept is wasted, so the run stops."""
        if self._write_fault is None:
            self._write_fault = Failure(
                Code.OUTPUT_ERROR, f"cannot write {self.directory / name}: {reason(error)}"
            )
            if self._scheduler:
                self._scheduler.stop(Stop(StopReason.ABORT, "a write error"))

    def _write_down(self, outcome: Outcome) -> Outcome:
        if self.last_check and outcome.status is Status.COMPLETED:
            outcome = self._failed_by(self.last_check(outcome), outcome)
        fault_before = self._write_fault
        try:
            write_results(
                self.directory, self.id, self._failed_by(fault_before, outcome), self.encoder
            )
        except OSError as error:
            self._on_write_fault(RESULTS, error)
        if self._write_fault is not fault_before:
            with suppress(OSError):  # it would not tell of this fault
                (self.directory / RESULTS).unlink()
        return self._failed_by(self._write_fault, outcome)

    @staticmethod
    def _failed_by(failure: Failure | None, outcome: Outcome) -> Outcome:
        if failure is None:
            return outcome
        is_cancelled = outcome.status is Status.CANCELLED
        return outcome._replace(
            status=outcome.status if is_cancelled else Status.FAILED, error=failure
        )
