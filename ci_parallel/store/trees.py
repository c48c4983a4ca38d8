"""Puts results back together from the flat records of a turn log."""

from collections.abc import Callable, Mapping, Sequence
from itertools import count, takewhile

from msgspec import Struct

from ci_parallel.core.events import StepEnded
from ci_parallel.core.keys import item_keys_in, round_key
from ci_parallel.core.results import Result
from ci_parallel.core.structs import replace


class RecordedEnd(Struct, frozen=True):
    # Its result has no members yet.
    event: StepEnded
    # None if they are those of its `steps_planned` line.
    member_keys: Sequence[str] | None
    tolerated_keys: frozenset[str]


def assemble(
    ends: Mapping[str, RecordedEnd], planned: Callable[[str], Sequence[str]] = lambda key: ()
) -> dict[str, StepEnded]:
    """Members end before their group, so the order of `ends` builds each tree from its leaves."""
    results: dict[str, Result] = {}
    for key, end in ends.items():
        keys = planned(key) if end.member_keys is None else end.member_keys
        members = (results[one] for one in keys if one in results and not end.event.result.is_job)
        round_keys = takewhile(results.__contains__, (round_key(key, index) for index in count()))
        result = replace(
            end.event.result,
            members=tuple(replace(one, tolerated=one.key in end.tolerated_keys) for one in members),
            round_results=tuple(results[one] for one in round_keys),
        )
        items = (ends[one].event.result.item for one in item_keys_in(key) if one in ends)
        result = replace(result, items=tuple(filter(None, items)))
        if result.rounds and result.round_results and result.last_attempt:
            # Only the round has the log that holds a long response.
            result = replace(result, last_attempt=result.round_results[-1].last_attempt)
        results[key] = result
    return {key: replace(ends[key].event, result=result) for key, result in results.items()}
