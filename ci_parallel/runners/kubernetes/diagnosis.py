"""Reads a pod's status, and tells the cluster's errors apart from a command that failed."""

import re

from ci_parallel.core.errors import Code, StepError
from ci_parallel.core.values import Json
from ci_parallel.runners.kubernetes.manifests import CONTAINER

_CANNOT_PULL = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull")
_CANNOT_CREATE = ("CreateContainerConfigError", "CreateContainerError", "RunContainerError")
_CANNOT_START = ("StartError", "ContainerCannotRun")
# The kubelet says this when it is busy, and tries again by itself.
_KUBELET_RETRIES = re.compile(r"pull QPS exceeded|failed to sync \w+ cache")


def state_of(pod: Json) -> Json:
    """The job's container: a mapping with `waiting`, `running` or `terminated`."""
    statuses = pod.get("status", {}).get("containerStatuses") or () if pod else ()
    return next((one.get("state", {}) for one in statuses if one["name"] == CONTAINER), {})


def pull_error_of(pod: Json) -> str:
    """Why an image could not be pulled just now, if that is so."""
    for container in _containers_of(pod):
        waiting = container.get("state", {}).get("waiting", {})
        if waiting.get("reason") == "ErrImagePull":
            return str(waiting.get("message") or "ErrImagePull")
    return ""


def pull_error_in(events: list[Json]) -> str:
    """Why the latest pull failed, according to a pod's events."""
    in_order = sorted(events, key=lambda event: event.get("lastTimestamp") or "", reverse=True)
    messages = (event.get("message", "") for event in in_order)
    return next((one for one in messages if one.startswith("Failed to pull image")), "")


def _containers_of(pod: Json) -> list[Json]:
    status = pod.get("status", {})
    return [*(status.get("initContainerStatuses") or ()), *(status.get("containerStatuses") or ())]


def pod_error(
    pod: Json, own_secret: str, *, is_gone: bool, pull_error: str = ""
) -> StepError | None:
    """What keeps this pod from ever giving the command's own result.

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
        said = waiting.get("message") or waiting.get("reason") or ""
        if waiting.get("reason") == "ImagePullBackOff" and pull_error:
            said = pull_error
        if _KUBELET_RETRIES.search(said):
            continue
        if waiting.get("reason") in _CANNOT_PULL:
            return StepError(
                Code.IMAGE_PULL,
                f"cannot pull the image {container.get('image')}: {said}",
                transient=True,
            )
        # Our Secret is made just after the Job, so the kubelet may look for it a moment too early.
        if waiting.get("reason") in _CANNOT_CREATE and f'"{own_secret}" not found' not in said:
            return StepError(Code.START_FAILED, f"the container could not be made: {said}")
    if status.get("phase") == "Failed":
        why = status.get("message") or "an init container failed"
        return StepError(
            Code.START_FAILED, f"the pod failed before the command ran: {why}", transient=True
        )
    return None


def condition_of(pod: Json, kind: str, status: str) -> Json:
    conditions = pod.get("status", {}).get("conditions") or () if pod else ()
    return next((one for one in conditions if (one["type"], one["status"]) == (kind, status)), None)


def pending_error(pod: Json, events: list[Json], *, others_run: bool) -> StepError | None:
    """For a pod that has been pending for long: the reason, unless there is cause to wait on."""
    said = {event.get("reason"): event.get("message", "") for event in events}
    if unscheduled := condition_of(pod, "PodScheduled", "False"):
        why = unscheduled.get("message", "")
        lacks_room = "Insufficient" in why or "Too many pods" in why
        if (lacks_room and others_run) or said.keys() & {"TriggeredScaleUp", "Nominated"}:
            return None
        return StepError(Code.UNSCHEDULABLE, f"the pod cannot be scheduled: {why}", transient=True)
    why = said.get("FailedMount") if pod else said.get("FailedCreate")
    if not why or _KUBELET_RETRIES.search(why):
        return None
    if not ("exceeded quota" in why and others_run) and "ci-parallel-given" not in why:
        return StepError(Code.START_FAILED, f"the pod cannot be made: {why}")
    return None
