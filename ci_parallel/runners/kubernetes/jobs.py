"""One attempt on the cluster: make the Job, follow its pod, read its log, and leave nothing."""

import asyncio
import os
from contextlib import suppress
from functools import partial

from ci_parallel.core.attempts import AttemptOutput
from ci_parallel.core.errors import Code, StepError
from ci_parallel.core.events import Notice
from ci_parallel.core.units import parse_duration
from ci_parallel.core.values import Json, listing
from ci_parallel.plan.jobs import Job, PreparedJob
from ci_parallel.runners.kubernetes.cluster import Cluster, Credentials
from ci_parallel.runners.kubernetes.manifests import (
    CONTAINER,
    LogDemuxer,
    ManifestBuilder,
    Manifests,
)
from ci_parallel.runners.kubernetes.pods import (
    PodState,
    PodWatch,
    pending_error,
    pod_error,
    pull_error_in,
    state_of,
)
from ci_parallel.runners.services import Config, Services
from ci_parallel.runners.shell.invocation import bind, finish_command
from ci_parallel.runners.shell.process import collect, start_capture
from ci_parallel.system.process.command_files import interpret
from ci_parallel.system.tasks import retrying, wait_despite_cancel

_PENDING_SECONDS = 15
_RESTARTS_AFTER_EVICTION = 3
_REMOVAL_SECONDS = 20.0
_LOG_TRIES = 5


class KubernetesRunner:
    def __init__(self, config: Config, services: Services) -> None:
        self.config = config
        self.services = services
        self.id = os.urandom(6).hex()
        credentials = Credentials(config.text("kubeconfig"), services)
        self.cluster = Cluster(
            credentials, config.text("namespace") or credentials.namespace, services
        )
        self.watch = PodWatch(self.cluster, self.id)
        self.pending_timeout = parse_duration(
            config.settings.get("pending_timeout", _PENDING_SECONDS)
        )
        # This is assumed until a pod fails to start the wrapper.
        self.image_has_shell = True
        services.closing.push_async_callback(self._close)

    def prepare(self, job: Job) -> PreparedJob:
        return _PreparedPodJob(job, self)

    async def _close(self) -> None:
        watch = self.watch
        if not await self.services.grace.until(
            lambda: not watch.alive or bool(watch.failure), _REMOVAL_SECONDS
        ):
            self.services.emit(
                Notice(f"these pods are still shutting down: {listing(sorted(watch.alive))}", True)
            )
        await watch.close()


class _PreparedPodJob(PreparedJob):
    # The cluster needs some deadline by which to clean up if we are killed.
    default_timeout = 24 * 3600.0

    def __init__(self, job: Job, runner: KubernetesRunner) -> None:
        self._invocation = bind(job)
        super().__init__(
            {**self._invocation.request, "runner": runner.config.name}, (runner.config.limit,)
        )
        self._job = job
        self._runner = runner
        self._services = runner.services
        self._log = runner.services.logs.file_for(job.key)
        self._restarts_left = _RESTARTS_AFTER_EVICTION

    async def run(self, attempt: AttemptOutput) -> None:
        runner, job = self._runner, self._job
        needs_shell = self._invocation.script is not None or self._invocation.stdin is not None
        wraps = needs_shell or runner.image_has_shell
        timeout = job.step.timeout or self.default_timeout
        manifests = ManifestBuilder(job, runner.config, self._services).build(
            self._invocation, runner.id, timeout, wraps=wraps
        )
        await runner.watch.start()

        capture = start_capture(job, self._log, self._services)
        output = LogDemuxer(manifests.tag, capture)
        try:
            code = await self._run(manifests, output)
        except StepError as error:
            if error.failure.code is Code.EVICTED and self._restarts_left:
                self._restarts_left -= 1
                error.free_retry = True
            elif wraps and not needs_shell and '"sh"' in str(error):
                # Container runtimes have no code for a missing program; they only quote its name.
                runner.image_has_shell, error.free_retry = False, True
            raise
        finally:
            output.finish()
            collect(capture, self._log, attempt)
        if wraps and not code and not output.saw_beginning:
            message = (
                "the node has dropped the start of the pod's log, "
                "so the output is not whole; print less"
            )
            raise StepError(Code.TOO_LARGE, message)
        finish_command(
            self._invocation,
            code,
            lambda: interpret(*output.files),
            attempt,
            job,
            self._services.secrets,
        )

    async def _run(self, manifests: Manifests, output: LogDemuxer) -> int:
        watch, services, key = self._runner.watch, self._services, self._job.key
        pod_state = watch.pod_states[manifests.name] = PodState()
        try:
            owner = await services.submit(
                key, self._create(manifests), lambda _: self._remove(manifests, pod_state)
            )
            try:
                if manifests.secret_data:
                    await self._runner.cluster.create("secrets", manifests.secret(owner))
                return await self._follow(manifests.name, pod_state, output)
            finally:
                await self._clean_up(manifests, pod_state)
        finally:
            del watch.pod_states[manifests.name]

    async def _create(self, manifests: Manifests) -> Json:
        try:
            return await self._runner.cluster.create("jobs", manifests.job)
        except StepError as error:
            if error.transient:  # the Job may have been created all the same
                await self._services.grace.finish(
                    self._runner.cluster.delete(f"jobs/{manifests.name}")
                )
            raise

    async def _clean_up(self, manifests: Manifests, pod_state: PodState) -> None:
        """Removes the Job. A cancellation is ignored, since the Job must go in any case."""
        task = asyncio.ensure_future(
            self._services.cancel_remote(self._job.key, self._remove(manifests, pod_state))
        )
        await wait_despite_cancel(task)

    async def _remove(self, manifests: Manifests, pod_state: PodState) -> None:
        cluster = self._runner.cluster
        await cluster.delete(f"jobs/{manifests.name}")
        if manifests.secret_data:
            await cluster.delete(f"secrets/{manifests.name}")
        # The slot is not free while the command still runs.
        await self._services.grace.until(
            lambda: pod_state.is_gone or "running" not in state_of(pod_state.pod), 4
        )

    async def _follow(self, name: str, pod_state: PodState, output: LogDemuxer) -> int:
        log = _PodLog(self._runner.cluster, output)
        following: asyncio.Task[None] | None = None
        try:
            while True:
                pod = await self._next_pod_state(name, pod_state)
                pod_failure, state = await self._pod_error(pod, name, pod_state), state_of(pod)
                if pod_failure or "terminated" in state:
                    break
                if "running" in state and not following:
                    self.waiting_for = None
                    following = asyncio.create_task(log.follow(pod["metadata"]["name"]))
        finally:
            if following:
                following.cancel()
                await asyncio.wait([following])
        if pod_failure is None or pod_failure.failure.code is Code.OOM_KILLED:
            await log.read_rest(pod["metadata"]["name"])
        if pod_failure:
            raise pod_failure
        return int(state["terminated"]["exitCode"])

    async def _pod_error(self, pod: Json, name: str, pod_state: PodState) -> StepError | None:
        diagnose = partial(pod_error, pod, name, is_gone=pod_state.is_gone)
        pod_failure = diagnose(pull_error=pod_state.pull_error)
        if pod_failure and pod_failure.failure.code is Code.IMAGE_PULL and not pod_state.pull_error:
            # The watch missed the failed pull itself, so only the events still have its cause.
            with suppress(StepError):
                events = await self._events_about(pod["metadata"]["name"])
                return diagnose(pull_error=pull_error_in(events))
        return pod_failure

    async def _events_about(self, name: str) -> list[Json]:
        events = await self._runner.cluster.get(
            "events", fieldSelector=f"involvedObject.name={name}"
        )
        return (events or {}).get("items") or []

    async def _next_pod_state(self, name: str, pod_state: PodState) -> Json:
        runner = self._runner
        while not pod_state.changed.is_set() and not runner.watch.failure:
            is_running = "running" in state_of(pod_state.pod)
            self.waiting_for = None if is_running else "with its pod still pending"
            try:
                async with asyncio.timeout(None if is_running else runner.pending_timeout):
                    await pod_state.changed.wait()
            except TimeoutError:
                await self._check_pending(name, pod_state)
        pod_state.changed.clear()
        if runner.watch.failure:
            raise StepError(*runner.watch.failure.failure)
        return pod_state.pod

    async def _check_pending(self, name: str, pod_state: PodState) -> None:
        cluster, pod = self._runner.cluster, pod_state.pod
        if pod is None and await cluster.get(f"jobs/{name}") is None:
            raise StepError(Code.EVICTED, "the Job was deleted before it had a pod")
        events = await self._events_about(pod["metadata"]["name"] if pod else name)
        others_run = any(
            other.pod and other.pod["spec"].get("nodeName")
            for other in self._runner.watch.pod_states.values()
            if other is not pod_state
        )
        error = pending_error(pod, events, others_run=others_run)
        if error and not pod_state.changed.is_set():
            raise error


class _PodLog:
    """Reads a pod's log. Each request starts at the top, so the bytes already seen are skipped."""

    def __init__(self, cluster: Cluster, output: LogDemuxer) -> None:
        self._cluster = cluster
        self._output = output
        self._seen = 0

    async def follow(self, pod: str) -> None:
        while True:
            with suppress(StepError):
                await self._read(pod, follow="true")
            await asyncio.sleep(1)

    async def read_rest(self, pod: str) -> None:
        async def read_once() -> None:
            try:
                await self._read(pod)
            except StepError as error:
                error.transient = error.failure.code is not Code.AUTH
                raise

        try:
            await retrying(read_once, [0.5] * (_LOG_TRIES - 1))
        except StepError as error:
            raise StepError(error.failure.code, f"cannot read the pod's log: {error}") from None

    async def _read(self, pod: str, **query: str) -> None:
        position = 0
        async with self._cluster.stream(f"pods/{pod}/log", container=CONTAINER, **query) as chunks:
            async for chunk in chunks:
                fresh = chunk[max(0, self._seen - position) :]
                position += len(chunk)
                self._seen += len(fresh)
                self._output.feed(fresh)
