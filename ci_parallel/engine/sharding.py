"""What shards have done, for `merge` to take as it stands instead of running it again."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ci_parallel.core.errors import Failure
from ci_parallel.core.events import StepEnded, StepsPlanned, StepStarted
from ci_parallel.core.results import Result, Status
from ci_parallel.core.values import Json
from ci_parallel.engine.failures import Severity, severity_of
from ci_parallel.engine.node import Node


class ShardResults(NamedTuple):
    # By key. A sharded loop's items are here; so is each step beside or before such a loop.
    ends: Mapping[str, StepEnded]
    # The items of each sharded loop that the shards reached.
    loops: Mapping[str, Sequence[Json]]
    # Why a shard as a whole failed: it was killed, or it timed out, for example.
    failure: Failure | None = None

    def items(self, key: str) -> Sequence[Json] | None:
        return self.loops.get(key)

    def covers(self, node: Node, *, holds_shard: bool) -> bool:
        ended = self.ends.get(node.key)
        if not holds_shard:
            return ended is not None
        has_failed = ended is not None and ended.result.status in (Status.FAILED, Status.CANCELLED)
        return has_failed or self.has_loop_within(node.key)

    def has_loop_within(self, key: str) -> bool:
        return any(f"{loop}/".startswith((f"{key}/", f"{key}[")) for loop in self.loops)

    def replay(self, node: Node) -> None:
        ended = self.ends[node.key]
        result = ended.result
        self._announce(node, result)
        if result.status is Status.FAILED:
            severities = {severity_of(fault.error.code) for fault in result.failures()}
            node.severity = (
                Severity.FATAL if severities - {Severity.ORDINARY} else Severity.ORDINARY
            )
            # Whether the group tolerates it is decided anew, over all shards.
            is_own_choice = result.is_job and node.step.tolerance.allowance(1) > 0
            result = result._replace(tolerated=is_own_choice and result.tolerated)
        replies = [one.last_attempt for one in result.walk() if one.last_attempt]
        node.exports = tuple(attempt.export for attempt in replies if attempt.export)
        node.end(result, ended.request)

    def _announce(self, node: Node, result: Result) -> None:
        """Emit all that led up to a result, so that the merged turn log is whole."""
        emit, key = node.scheduler.emit, result.key
        if result.launched_at is not None:
            at = max(result.launched_at, result.ready_at or 0)
            emit(StepStarted(at, key, result.step_id, result.kind, result.name, result.item))
        if members := result.own_members:
            keys, jobs = [one.key for one in members], sum(one.is_job for one in members)
            at = result.launched_at or result.completed_at
            emit(StepsPlanned(at, key, result.kind, keys, jobs))
            for member in members:
                self._announce(node, member)
                emit(self.ends[member.key]._replace(result=member))
