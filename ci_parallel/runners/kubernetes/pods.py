"""Follows a runner's pods, and tells the cluster's errors apart from a command that failed."""

import asyncio
import re
from contextlib import suppress

from ci_parallel.core.errors import Code, StepError
from ci_parallel.core.text import LineSplitter
from ci_parallel.core.values import Json, parse_json
from ci_parallel.runners.kubernetes.cluster import Cluster
from ci_parallel.runners.kubernetes.manifests import CONTAINER, JOB_LABEL, RUNNER_LABEL

_CANNOT_PULL = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull")
_CANNOT_CREATE = ("CreateContainerConfigError", "CreateContainerError", "RunContainerError")
_CANNOT_START = ("StartError", "ContainerCannotRun")
# The kubelet says this when it is busy, and tries again by itself.
_KUBELET_RETRIES = re.compile(r"pull QPS exceeded|failed to sync \w+ cache")

_WATCH_SECONDS = 120
_PAUSE_SECONDS = 0.3


class PodState:
    """The pod of one Job, as it was last seen."""

    def __init__(self) -> None:
        self.pod: Json = None
        self.is_gone = False
        # Why the latest pull of an image failed.
        self.pull_error = ""
        self.changed = asyncio.Event()


class PodWatch:
    """Watches all the pods of a runner over one connection, which is reopened when it drops."""

    def __init__(self, cluster: Cluster, runner_id: str) -> None:
        self._cluster = cluster
        self._selector = f"{RUNNER_LABEL}={runner_id}"
        self._task: asyncio.Task[None] | None = None
        self._starting = asyncio.Lock()
        # By the Job's name.
        self.pod_states: dict[str, PodState] = {}
        # The names of the pods that exist, those of finished jobs too.
        self.alive: set[str] = set()
        self.failure: StepError | None = None

    async def start(self) -> None:
        """Lists the pods before it returns, so that a wrong token shows before any Job is made."""
        async with self._starting:
            if self._task is None:
                self._task = asyncio.create_task(self._follow(await self._list()))

    async def close(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])

    async def _follow(self, version: str) -> None:
        while not self.failure:
            with suppress(StepError, TimeoutError, ValueError, KeyError):
                async with asyncio.timeout(_WATCH_SECONDS + 15):
                    await self._watch(version)
            await asyncio.sleep(_PAUSE_SECONDS)
            try:
                version = await self._list()
            except StepError as error:
                self.failure = None if error.transient else error
        for pod_state in self.pod_states.values():
            pod_state.changed.set()

    async def _list(self) -> str:
        """Brings the pods up to date, and returns the resource version to watch from."""
        listed = await self._cluster.get("pods", labelSelector=self._selector) or {}
        pods = {pod["metadata"]["name"]: pod for pod in listed.get("items") or ()}
        for pod_state in self.pod_states.values():
            if pod_state.pod and pod_state.pod["metadata"]["name"] not in pods:
                self._record(pod_state.pod, is_gone=True)
        self.alive &= pods.keys()
        for pod in pods.values():
            self._record(pod, is_gone=False)
        return str(listed.get("metadata", {}).get("resourceVersion", ""))

    async def _watch(self, version: str) -> None:
        query = {
            "labelSelector": self._selector,
            "resourceVersion": version,
            "timeoutSeconds": str(_WATCH_SECONDS),
        }
        lines = LineSplitter()
        async with self._cluster.stream("pods", watch="1", **query) as chunks:
            async for chunk in chunks:
                for event in (
                    parse_json(line.decode()) for line in lines.feed(chunk) if line.strip()
                ):
                    if event["type"] == "ERROR":
                        return
                    self._record(event["object"], is_gone=event["type"] == "DELETED")

    def _record(self, pod: Json, *, is_gone: bool) -> None:
        metadata = pod["metadata"]
        if is_gone:
            self.alive.discard(metadata["name"])
        else:
            self.alive.add(metadata["name"])
        pod_state = self.pod_states.get(metadata.get("labels", {}).get(JOB_LABEL, ""))
        if pod_state and (
            not pod_state.pod or pod_state.pod["metadata"]["name"] == metadata["name"]
        ):
            pod_state.pod, pod_state.is_gone = pod, is_gone
            pod_state.pull_error = pull_error_of(pod) or pod_state.pull_error
            pod_state.changed.set()


def state_of(pod: Json) -> Json:
    """The state of the job's container: a mapping with `waiting`, `running` or `terminated`."""
    statuses = pod.get("status", {}).get("containerStatuses") or () if pod else ()
    return next((status.get("state", {}) for status in statuses if status["name"] == CONTAINER), {})


def pull_error_of(pod: Json) -> str:
    """Why an image has just failed to be pulled, or an empty string if none has."""
    for container in _containers_of(pod):
        waiting = container.get("state", {}).get("waiting", {})
        if waiting.get("reason") == "ErrImagePull":
            return str(waiting.get("message") or "ErrImagePull")
    return ""


def pull_error_in(events: list[Json]) -> str:
    """Why the latest pull failed, according to a pod's events."""
    in_order = sorted(events, key=lambda event: event.get("lastTimestamp") or "", reverse=True)
    messages = (event.get("message", "") for event in in_order)
    return next((text for text in messages if text.startswith("Failed to pull image")), "")


def _containers_of(pod: Json) -> list[Json]:
    status = pod.get("status", {})
    return [*(status.get("initContainerStatuses") or ()), *(status.get("containerStatuses") or ())]


def pod_error(
    pod: Json, own_secret: str, *, is_gone: bool, pull_error: str = ""
) -> StepError | None:
    """Returns the error, if any, that keeps this pod from ever giving the command's own result.

    `pull_error` is why the latest pull failed. The back-off that follows may not repeat it.
    """
    status, ended = pod.get("status", {}), state_of(pod).get("terminated")
    disruption = condition_of(pod, "DisruptionTarget", "True")
    is_going = is_gone or pod["metadata"].get("deletionTimestamp")
    if is_going or disruption or status.get("reason") in ("Evicted", "NodeLost", "Terminated"):
        why = (disruption or status).get("message") or "it was deleted"
        return StepError(Code.EVICTED, f"the pod was evicted: {why}")
    if ended and ended.get("reason") == "OOMKilled":
        message = "the pod ran out of memory and was killed; raise `resources.limits.memory`"
        return StepError(Code.OOM_KILLED, message, transient=True)
    if ended and ended.get("reason") in _CANNOT_START:
        return StepError(
            Code.START_FAILED, f"the container could not start: {ended.get('message')}"
        )
    if ended:
        return None

    for container in _containers_of(pod):
        waiting = container.get("state", {}).get("waiting", {})
        detail = waiting.get("message") or waiting.get("reason") or ""
        if waiting.get("reason") == "ImagePullBackOff" and pull_error:
            detail = pull_error
        if _KUBELET_RETRIES.search(detail):
            continue
        if waiting.get("reason") in _CANNOT_PULL:
            return StepError(
                Code.IMAGE_PULL,
                f"cannot pull the image {container.get('image')}: {detail}",
                transient=True,
            )
        # Our Secret is made just after the Job, so the kubelet may look for it a moment too early.
        if waiting.get("reason") in _CANNOT_CREATE and f'"{own_secret}" not found' not in detail:
            return StepError(Code.START_FAILED, f"the container could not be made: {detail}")
    if status.get("phase") == "Failed":
        why = status.get("message") or "an init container failed"
        return StepError(
            Code.START_FAILED, f"the pod failed before the command ran: {why}", transient=True
        )
    return None


def condition_of(pod: Json, kind: str, status: str) -> Json:
    conditions = pod.get("status", {}).get("conditions") or () if pod else ()
    return next(
        (entry for entry in conditions if (entry["type"], entry["status"]) == (kind, status)), None
    )


def pending_error(pod: Json, events: list[Json], *, others_run: bool) -> StepError | None:
    """Explains why a pod has been pending for long. Returns None if it may yet start."""
    messages = {event.get("reason"): event.get("message", "") for event in events}
    if unscheduled := condition_of(pod, "PodScheduled", "False"):
        why = unscheduled.get("message", "")
        lacks_room = "Insufficient" in why or "Too many pods" in why
        if (lacks_room and others_run) or messages.keys() & {"TriggeredScaleUp", "Nominated"}:
            return None
        return StepError(Code.UNSCHEDULABLE, f"the pod cannot be scheduled: {why}", transient=True)
    why = messages.get("FailedMount") if pod else messages.get("FailedCreate")
    if not why or _KUBELET_RETRIES.search(why):
        return None
    if not ("exceeded quota" in why and others_run) and "ci-parallel-given" not in why:
        return StepError(Code.START_FAILED, f"the pod cannot be made: {why}")
    return None
