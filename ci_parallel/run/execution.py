"""Runs a plan from start to end. `Run.execute` lists the stages, and is the place to start."""

import asyncio
import re
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from msgspec import Struct

from ci_parallel.core.errors import Failure, UsageError
from ci_parallel.core.events import (
    BugFound,
    Event,
    Listener,
    Notice,
    RunFinished,
    RunStarted,
    StepEnded,
)
from ci_parallel.core.results import Outcome, Status, Stop, StopReason
from ci_parallel.core.structs import replace
from ci_parallel.core.values import Json, listing, plural
from ci_parallel.engine.context import EngineContext, Mode
from ci_parallel.engine.scheduler import Scheduler
from ci_parallel.features.artifacts.keeping import Artifacts
from ci_parallel.features.preview.mock import MockingRunner
from ci_parallel.features.resume.answers import AnswerPool, StoredAnswer
from ci_parallel.features.resume.checkouts import CheckoutWatch
from ci_parallel.features.resume.runner import ReusingRunner
from ci_parallel.features.shards.division import shard_identity
from ci_parallel.features.shards.merging import Shards, read_shards, what_merge_lacks
from ci_parallel.features.shards.timings import Timings
from ci_parallel.github.commands import pull_request_in
from ci_parallel.run.context import RunContext, make_checkout_watch, make_services, timings_for
from ci_parallel.run.features import CHECKS, Features, item_reader, job_runners
from ci_parallel.run.preflight import check_runners
from ci_parallel.run.selecting import Choice
from ci_parallel.runners.dispatch import Dispatcher
from ci_parallel.runners.late_variables import LateVariables
from ci_parallel.runners.services import Services
from ci_parallel.store.directory import save_traceback
from ci_parallel.store.turn_log import LineReader
from ci_parallel.system.environment import add_env_files
from ci_parallel.system.git.status import CheckoutState
from ci_parallel.system.process.resources import enough_open_files
from ci_parallel.system.signals import Interruption

_NOT_FOUND = re.compile(r"^exited with code 127\b|: command not found$|is not on PATH")

_DIRECTORY_CHECK_SECONDS = 1.0
# What writing the results costs on a slow machine, per step and per byte of answers.
_SECONDS_PER_STEP = 30e-6
_SECONDS_PER_BYTE = 10e-9


class _StartingState(Struct, frozen=True):
    """What a run reads from the workspace and from earlier runs before it writes anything."""

    # None if the run keeps no output.
    checkout: CheckoutWatch | None
    # The fields of the turn log's first line that say which code and which shard this run has.
    identity: dict[str, Json]
    # The shards to merge, with `merge`.
    shards: Shards | None
    timings: Timings | None
    # None without `resume`, and empty if its directory holds no run.
    resumed_runs: Sequence[Path] | None
    choice: Choice


class Run:
    """Executes a plan once."""

    def __init__(
        self,
        context: RunContext,
        interruption: Interruption,
        *,
        listeners: Sequence[Listener] = (),
        line_readers: Sequence[LineReader] = (),
        last_check: Callable[[Outcome], Failure | None] | None = None,
    ) -> None:
        """`last_check` may fail a run whose jobs all passed, before it is reported as completed."""
        self._context = context
        self._request = context.request
        self._output = context.output
        self._interruption = interruption
        self._listeners = list(listeners)
        self._line_readers = line_readers
        self._last_check = last_check
        self._notices = list(context.loaded.notices)
        self._mode = Mode.MOCK if context.request.is_mock else Mode.REAL
        self._scheduler: Scheduler | None = None
        self._reusing: ReusingRunner | None = None
        self._artifacts: Artifacts | None = None
        self._steps_ended = 0

    async def execute(self) -> Outcome:
        """Runs the plan and stores its results. Raises UsageError, but only before any job runs."""
        context = self._context
        logs, grace = self._output.encoder.logs, self._interruption.grace
        services = make_services(context, logs, grace, self._emit)
        dispatcher = self._set_up_runners(services)
        with enough_open_files(context.loaded.plan.max_jobs or 1):
            start = self._read_starting_state()
            pool = await self._open_output(services, start)
            features = self._set_up_features(dispatcher, services, start, pool)
            scheduler = self._set_up_scheduler(features, services, start)
            self._announce_start(scheduler, start)
            outcome = await self._run_jobs(scheduler, features, services, start)
            self._mask_late_secrets()
            self._give_closing_notices(dispatcher, outcome, start.choice)
            return self._write_results(outcome, scheduler)

    # The stages of `execute`, in order.

    def _set_up_runners(self, services: Services) -> Dispatcher:
        """Checks that the plan's runners have their keys and settings. Raises UsageError."""
        context, plan, is_mock = self._context, self._context.loaded.plan, self._request.is_mock
        runners = job_runners(self._request, services)
        dispatcher = Dispatcher(services, runners, context.key_names.add, sends_prompts=not is_mock)
        names, variables = context.plan_names(), LateVariables(plan, services.workspace)
        check_runners(plan, dispatcher, names, variables)
        if not is_mock:
            for check in CHECKS:
                check(plan, names, variables)
        return dispatcher

    def _read_starting_state(self) -> _StartingState:
        """Reads the checkout and earlier runs' output. Writes nothing, and raises UsageError."""
        # Without an output directory no answer is kept, so no job needs a fingerprint.
        checkout = make_checkout_watch(self._context) if self._request.keeps_output else None
        identity = self._identity(checkout.at_start) if checkout else {}
        choice = Choice(self._context, self._emit)
        identity |= choice.identity
        shards = self._read_shards(identity)
        if shards and checkout:
            self._notices += shards.untested_edits(checkout.at_start)
        # The timings may be in the output directory, which the next stage clears.
        timings, notices = timings_for(self._request)
        self._notices += notices
        return _StartingState(checkout, identity, shards, timings, self._runs_to_resume(), choice)

    async def _open_output(self, services: Services, start: _StartingState) -> AnswerPool | None:
        """Locks and clears the output directory, and returns the stored answers, if any.

        For `merge`, it also brings in the shards' files. Raises UsageError.
        """
        context, shards = self._context, start.shards
        self._output.lock()
        if any(step.artifacts for step in context.loaded.plan.walk()):
            index, own_paths = self._output.artifact_index, self._request.own_paths()
            self._artifacts = Artifacts(services, context.files, index, own_paths)
        if shards:
            await self._restore_artifacts(shards)
        answers = self._output.open(
            resume=start.resumed_runs,
            is_rerun=self._request.is_rerun,
            files=shards.files if shards else {},
            artifacts=shards.artifacts if shards else (),
            line_readers=self._line_readers,
            on_failure=self._on_write_error,
        )
        if shards:  # a merge takes these jobs from the shards, whatever it has stored for them
            answers = [answer for answer in answers if answer.key not in shards.ends]
        return self._pool_of(answers, start.resumed_runs)

    def _set_up_features(
        self,
        dispatcher: Dispatcher,
        services: Services,
        start: _StartingState,
        pool: AnswerPool | None,
    ) -> Features:
        """Wraps the dispatcher in the runners that reuse, mock or cache, and adds the listeners."""
        request, loaded, output = self._request, self._context.loaded, self._output
        # The output's listeners come first, so that secrets are known before anything is shown.
        self._listeners = [*output.listeners, *self._listeners, self._on_event]
        if start.checkout:
            self._reusing = ReusingRunner(
                dispatcher, pool, start.checkout, services, loaded, self._artifacts
            )
            self._listeners.append(self._reusing.on_event)
        runner = MockingRunner(dispatcher) if request.is_mock else self._reusing or dispatcher
        applies, save_applies = output.applies, output.save_applies
        features = Features(
            request, loaded.plan, services, self._mode, runner, pool, applies, save_applies
        )
        self._listeners += features.listeners
        if self._reusing and not request.is_mock:
            features.node_types.append(self._reusing.items)
        return features

    def _set_up_scheduler(
        self, features: Features, services: Services, start: _StartingState
    ) -> Scheduler:
        """Makes the scheduler, and lets a signal stop it."""
        engine_context = EngineContext(
            names=self._context.names,
            runner=features.runner,
            read_items=item_reader(services),
            emit=self._emit,
            mode=self._mode,
            masking=self._context.masking,
            artifacts=self._artifacts,
            completed_before=self._output.completed_before,
            epoch=time.time() - asyncio.get_running_loop().time(),
        )
        shard_results = start.shards.results if start.shards else None
        extensions = features.extensions(shard_results, start.timings, start.choice.selection)
        self._scheduler = Scheduler(self._context.loaded.plan, engine_context, extensions)
        self._interruption.connect(self._on_stop, self._writing_time)
        return self._scheduler

    def _announce_start(self, scheduler: Scheduler, start: _StartingState) -> None:
        """Emits the first event, and then the notices that the earlier stages have collected."""
        run_id, loaded = self._context.id, self._context.loaded
        name = loaded.plan.name or self._request.source.name
        self._emit(RunStarted(scheduler.now(), run_id, name, loaded.settings, start.identity))
        for notice in self._notices:
            self._emit(notice)

    async def _run_jobs(
        self, scheduler: Scheduler, features: Features, services: Services, start: _StartingState
    ) -> Outcome:
        """Runs the jobs, and then ends the processes and connections that they left open."""
        watching = asyncio.ensure_future(self._watch_output())
        try:
            await features.before_first_step()
            outcome = await scheduler.run()
            await features.after_last_step()
        finally:
            watching.cancel()
            self._output.flush()
            stopped = services.background.still_running()
            await asyncio.gather(services.processes.close(), services.closing.aclose())
            await services.http.close()

        self._check_output()
        if start.shards:
            outcome = _with_shard_failures(outcome, start.shards)
        if outcome.status is Status.COMPLETED:
            outcome = outcome.failed_by(start.choice.failure())
        has_failed = outcome.status is not Status.COMPLETED
        for notice in services.background.notices(stopped, run_failed=has_failed):
            self._emit(notice)
        return replace(outcome, is_mock=self._request.is_mock, is_partial=self._request.is_partial)

    def _mask_late_secrets(self) -> None:
        """Masks secrets in what was written before they were known."""
        add_env_files(self._request.workspace, self._context.secrets)  # a job may have written one
        for notice in (*self._output.mask_late_secrets(), *self._output.masked_answer_notices()):
            self._emit(notice)

    def _give_closing_notices(
        self, dispatcher: Dispatcher, outcome: Outcome, choice: Choice
    ) -> None:
        notices = [*_unset_notices(dispatcher), *self._context.files.notices()]
        # `--failed` resumes unasked, so stored answers are news only if some were reused.
        if self._reusing and (outcome.reused_count or not self._request.only_failed):
            notices += self._reusing.notices(str(self._request.output_dir))
        if outcome.status is Status.COMPLETED:
            notices += choice.notices_after_pass(outcome.steps)
        if self._request.is_container_action:
            notices += _missing_tool_notices(outcome)
        for notice in notices:
            self._emit(notice)

    def _write_results(self, outcome: Outcome, scheduler: Scheduler) -> Outcome:
        """Writes `results.json` and emits the last event. A write error fails the run."""
        output = self._output
        if self._last_check and outcome.status is Status.COMPLETED:
            outcome = outcome.failed_by(self._last_check(outcome))
        output.write_results(self._context.id, outcome)
        # The results come first, since after a signal there may not be time for both.
        if not output.failure and any(job.junit for job in self._context.loaded.plan.jobs()):
            if notice := output.write_junit(outcome):
                self._emit(notice)
            if output.failure:
                output.write_results(self._context.id, outcome)
        index = output.artifact_index.sha256
        self._emit(RunFinished(scheduler.now(), outcome.failed_by(output.failure), index))
        output.finish(outcome)
        return outcome.failed_by(output.failure)

    # Parts of those stages.

    def _identity(self, checkout: CheckoutState) -> dict[str, Json]:
        """Returns the fields by which `merge` tells that shards belong together."""
        request = self._request
        identity: dict[str, Json] = {"commit": checkout.commit, "checkout": checkout.state}
        if request.is_mock:
            identity["mock"] = True
        if request.shard and request.merge:
            raise UsageError(
                "`shard` and `merge` belong to different steps; give this step one of them"
            )
        if request.shard or request.merge:
            identity.update(shard_identity(self._context.loaded, request.shard, request.environ))
            # Under `pull_request_target`, the commit stays the same from one push to the next.
            if pull_request := pull_request_in(self._context.names["github"]):
                identity["head"] = pull_request.head
        return identity

    def _read_shards(self, identity: dict[str, Json]) -> Shards | None:
        if not self._request.merge:
            return None
        directories = [self._request.workspace / directory for directory in self._request.merge]
        shards = read_shards(directories, identity, self._output.path, self._context.scratch)
        self._notices += shards.notices
        return shards

    def _runs_to_resume(self) -> Sequence[Path] | None:
        if not self._request.resume:
            return None
        earlier = self._request.workspace / self._request.resume
        if earlier.is_file():
            raise UsageError(f"--resume takes a directory, and {earlier} is a file")
        return self._request.resumed_runs()

    def _pool_of(
        self, answers: Sequence[StoredAnswer], runs: Sequence[Path] | None
    ) -> AnswerPool | None:
        """Returns the pool of answers, if there is one, and notes whether the run resumes."""
        resume = self._request.resume
        if self._request.is_mock:
            self._notices.append(Notice("this is a mock run: no prompt is sent"))
            return None
        if runs and resume not in self._request.restored and not self._request.only_failed:
            count = plural(sum(not answer.load_item for answer in answers), "stored answer")
            self._notices.append(Notice(f"resuming from {resume}: {count}"))
        elif resume and not runs:
            self._notices.append(Notice(f"there is no run to resume in {resume}; starting afresh"))
        if not answers:
            return None
        return AnswerPool(answers, self._context.loaded.plan, resumes=bool(resume))

    async def _restore_artifacts(self, shards: Shards) -> None:
        """Puts the shards' artifacts into the workspace, and checks that `merge` lacks nothing."""
        not_put_back: Sequence[str] = ()
        if self._artifacts:
            self._notices += await self._artifacts.put_back(shards.artifacts)
            not_put_back = self._artifacts.not_put_back
        plan, environ = self._context.loaded.plan, self._request.environ
        shards.failure = shards.failure or what_merge_lacks(plan, shards, not_put_back, environ)

    # Events, signals and the output directory, while the jobs run.

    def _emit(self, event: Event) -> None:
        for listener in self._listeners:
            listener(event)

    def _on_event(self, event: Event) -> None:
        if type(event) is StepEnded:
            self._steps_ended += 1
            if event.result.last_attempt:
                self._context.scratch.keep_attempt(event.result.last_attempt)
        elif type(event) is BugFound:
            save_traceback(self._output.path, event.error, self._context.secrets, event.key)

    def _on_stop(self, by: str, forced: bool) -> None:
        if forced and self._artifacts:
            self._artifacts.stop()
        if self._scheduler:
            self._scheduler.stop(Stop(StopReason.SIGNAL, by, forced))

    def _on_write_error(self) -> None:
        """Stops the run, since work whose result cannot be stored is wasted."""
        if self._scheduler:
            self._scheduler.stop(Stop(StopReason.ABORT, "a write error"))

    def _writing_time(self) -> float:
        """Estimates how many seconds it takes to write all the results so far once."""
        kept_bytes = self._context.scratch.kept_bytes
        return self._steps_ended * _SECONDS_PER_STEP + kept_bytes * _SECONDS_PER_BYTE

    async def _watch_output(self) -> None:
        """Checks every second that the output directory is there, and writes the heartbeat."""
        while True:
            await asyncio.sleep(_DIRECTORY_CHECK_SECONDS)
            self._check_output()
            self._output.write_heartbeat()

    def _check_output(self) -> None:
        if notice := self._output.check():
            self._emit(notice)


def _with_shard_failures(outcome: Outcome, shards: Shards) -> Outcome:
    """Fails a merge if a shard failed as a whole.

    If a job has failed too, its error stays, and the shards that did not finish are named in front.
    """
    if not any(failure.result.is_job and not failure.tolerated for failure in outcome.failures):
        return outcome.failed_by(shards.failure)
    if shards.unfinished and (error := outcome.error):
        message = "; ".join(failure.message for failure in (*shards.unfinished, error))
        return outcome.failed_by(error._replace(message=message))
    return outcome


def _unset_notices(dispatcher: Dispatcher) -> Iterator[Notice]:
    """Names the keys and variables that are unset. Only a mock run gets this far without them."""
    if unset := list(dispatcher.unset):
        yield Notice(f"a real run needs more: {listing(unset)}")


def _missing_tool_notices(outcome: Outcome) -> Iterator[Notice]:
    """Points users of the container action to the host action, if a command was not found."""
    keys = [
        failure.result.key
        for failure in outcome.failures
        if _NOT_FOUND.search(failure.error.message)
    ]
    if keys:
        message = (
            f"{listing(keys)} did not find a command. This action's container has only bash, git, "
            "curl, jq and Python; for the runner's own tools, use the host action, by adding /host "
            "before the @ in `uses`"
        )
        yield Notice(message, is_warning=True)
