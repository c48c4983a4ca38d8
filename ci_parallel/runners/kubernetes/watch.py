"""One watch over all the pods of a runner, which starts over whenever it is dropped."""

import asyncio
from contextlib import suppress

from ci_parallel.core.errors import StepError
from ci_parallel.core.values import Json, parse_json
from ci_parallel.runners.kubernetes.cluster import Cluster
from ci_parallel.runners.kubernetes.diagnosis import pull_error_of
from ci_parallel.runners.kubernetes.manifests import JOB_LABEL, RUNNER_LABEL
from ci_parallel.system.http.sse import LineSplitter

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
    def __init__(self, cluster: Cluster, runner_id: str) -> None:
        self._cluster = cluster
        self._selector = f"{RUNNER_LABEL}={runner_id}"
        self._task: asyncio.Task[None] | None = None
        self._starting = asyncio.Lock()
        self.pod_states: dict[str, PodState] = {}
        # The names of the pods that exist, those of finished jobs too.
        self.alive: set[str] = set()
        self.failure: StepError | None = None

    async def start(self) -> None:
        """The first list is made here, so that a wrong token shows before any Job is made."""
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
        listed = await self._cluster.get("pods", labelSelector=self._selector) or {}
        pods = {pod["metadata"]["name"]: pod for pod in listed.get("items") or ()}
        for pod_state in self.pod_states.values():
            if pod_state.pod and pod_state.pod["metadata"]["name"] not in pods:
                self._see(pod_state.pod, is_gone=True)
        self.alive &= pods.keys()
        for pod in pods.values():
            self._see(pod, is_gone=False)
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
                for event in (parse_json(line.decode()) for line in lines.feed(chunk) if line):
                    if event["type"] == "ERROR":
                        return
                    self._see(event["object"], is_gone=event["type"] == "DELETED")

    def _see(self, pod: Json, *, is_gone: bool) -> None:
        metadata = pod["metadata"]
        (self.alive.discard if is_gone else self.alive.add)(metadata["name"])
        pod_state = self.pod_states.get(metadata.get("labels", {}).get(JOB_LABEL, ""))
        if pod_state and (
            not pod_state.pod or pod_state.pod["metadata"]["name"] == metadata["name"]
        ):
            pod_state.pod, pod_state.is_gone = pod, is_gone
            pod_state.pull_error = pull_error_of(pod) or pod_state.pull_error
            pod_state.changed.set()
