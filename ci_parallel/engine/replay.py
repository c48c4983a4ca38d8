"""Ends a node with a result that was recorded before: by a shard, or by an earlier run."""

from collections.abc import Mapping, Sequence

from ci_parallel.core.events import RoundRejected, StepEnded, StepsPlanned, StepStarted
from ci_parallel.core.keys import round_key
from ci_parallel.core.results import Kind, Result, Status
from ci_parallel.core.structs import replace
from ci_parallel.engine.context import EngineContext
from ci_parallel.engine.failures import Severity, severity_of
from ci_parallel.engine.node import Node


def replay(node: Node, ends: Mapping[str, StepEnded]) -> None:
    """Ends the node as recorded. `ends` has its own end, and that of each step within it."""
    ended = ends[node.key]
    result = ended.result
    if node.launched_at is None:
        _announce_start(result, ends, node.context)
    _announce_members(result, ends, node.context)
    if result.status is Status.FAILED:
        severities = {severity_of(failure.error.code) for failure in result.failures()}
        node.severity = Severity.FATAL if severities - {Severity.ORDINARY} else Severity.ORDINARY
        # Whether its group tolerates it is decided again, over the failures of all the shards.
        result = replace(result, tolerated=node.tolerates_itself and result.tolerated)
    attempts = [inner.last_attempt for inner in result.walk() if inner.last_attempt]
    node.exports = tuple(attempt.process.export for attempt in attempts if attempt.process.export)
    node.end(result, ended.request)


def _announce_start(result: Result, ends: Mapping[str, StepEnded], context: EngineContext) -> None:
    if result.launched_at is not None:
        event = StepStarted(
            at=max(result.launched_at, result.ready_at or 0),
            key=result.key,
            step_id=result.step_id,
            kind=result.kind,
            work=result.work,
            item=result.item,
            in_loop=ends[result.key].in_loop,
            has_rounds=result.rounds.count is not None,
        )
        context.emit(event)


def _announce_members(
    result: Result, ends: Mapping[str, StepEnded], context: EngineContext
) -> None:
    """Emits the events that led up to a result, so that the new turn log is complete."""

    def announce(kind: Kind, members: Sequence[Result], jobs: int) -> None:
        at, keys = result.launched_at or result.completed_at, [member.key for member in members]
        context.emit(StepsPlanned(at, result.key, kind, keys, jobs, ends[result.key].in_loop))
        for member in members:
            _announce_start(member, ends, context)
            _announce_members(member, ends, context)
            context.emit(replace(ends[member.key], result=member))

    if rounds := result.rounds.results:
        announce(Kind.STEPS, rounds, sum(inner.is_job for inner in rounds) - result.is_job)
    for index, error in result.rounds.rejections:
        context.emit(RoundRejected(result.completed_at, round_key(result.key, index), error))
    # A step with rounds has the members of its last round, and that round has announced them.
    if (members := result.own_members) and not (rounds and result.rounds.count):
        announce(result.kind, members, sum(member.is_job for member in members))
