"""Reads the shards' output directories for `merge`, checks that they belong together and had
each item exactly once, and combines their results.
"""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct, field

from ci_parallel.core.attempts import Export
from ci_parallel.core.errors import Code, Failure, UsageError
from ci_parallel.core.events import Notice, StepEnded
from ci_parallel.core.keys import indexes_in, item_key
from ci_parallel.core.merging import is_altered
from ci_parallel.core.results import Item, Kind, Result, Status, Stop, StopReason, Work
from ci_parallel.core.structs import replace
from ci_parallel.core.units import parse_moment
from ci_parallel.core.values import Json, listing, to_text
from ci_parallel.features.shards.division import ShardResults, ran_same_plan
from ci_parallel.plan.steps import Members, Plan, Step
from ci_parallel.store.artifact_index import (
    ARTIFACT_INDEX,
    ARTIFACTS,
    artifacts_of,
    check_unchanged,
    read_left_out,
    read_warnings,
)
from ci_parallel.store.directory import TURN_LOG
from ci_parallel.store.log_records import FinishedRecord, PlannedRecord, RunStartedRecord, is_end
from ci_parallel.store.reading import RecordedEnd, assemble, read_turn_log
from ci_parallel.store.rebuilding import from_end_record, stored_patch, whole_response
from ci_parallel.store.record import EndRecord
from ci_parallel.store.upgrade import fails_the_merge
from ci_parallel.system.git.status import CheckoutState
from ci_parallel.system.logs import PATCHES, log_name
from ci_parallel.system.scratch import Scratch

_MOST_NAMED = 50
_LONGEST_NAME = 200

# Steps of these kinds may read any file, so any missing artifact could matter to them.
_MAY_READ_ANY_FILE = (Kind.RUN, Kind.PROMPT, Kind.APPLY)


class RecordedShard(Struct):
    """What the turn log of one shard holds."""

    directory: Path
    start: RunStartedRecord
    # The members of each group, by the group's key. The plan's own steps are under "".
    planned: dict[str, PlannedRecord] = field(default_factory=dict)
    # The steps by key, in the order in which they ended.
    ends: dict[str, RecordedEnd] = field(default_factory=dict)
    # None if the shard was killed.
    finish: FinishedRecord | None = None
    is_superseded: bool = False

    def keys_planned_in(self, group: str) -> Sequence[str]:
        return self.planned[group]["keys"] if group in self.planned else ()

    def about(self, group: str, key: str) -> str | None:
        """Returns what a planned member's label adds to its key."""
        texts = self.planned[group].get("about") if group in self.planned else None
        return texts[self.planned[group]["keys"].index(key)] if texts else None

    @property
    def number(self) -> int:
        return self.start["shard"]["number"]

    def __str__(self) -> str:
        return f"shard {self.number} ({self.directory})"


class _Member(NamedTuple):
    """An item or a batch of a sharded loop as it was planned, and the number of its shard."""

    shard: int
    item: Item


class Shards:
    """The combined results, logs and artifacts of all the shards of a run."""

    def __init__(self, shards: list[RecordedShard], notices: list[Notice]) -> None:
        self.notices = notices
        self._checkouts = {shard.start.get("checkout") for shard in shards}
        failures = list(filter(None, map(_failure_of, shards)))
        self.failure = next(iter(failures), None)
        # The errors of shards that were killed or stopped, which no failed job elsewhere explains.
        self.unfinished = [failure for failure in failures if failure.code is Code.CANCELLED]
        self.ends: dict[str, StepEnded] = {}
        self.loops: dict[str, dict[int, Json]] = {}
        # The shards' logs and patches, by their names in the merged directory.
        self.logs: dict[str, Path] = {}
        # Maps each variable that is stored masked, and so is not handed on, to the job that set it.
        self.masked_variables: dict[str, str] = {}
        results = [self._add_shard(shard) for shard in shards]
        # Each shard's own results of the jobs that all shards ran, where another's was kept.
        self.repeated = [
            {
                key: result
                for key, result in own.items()
                if result.is_job and result is not self.ends[key].result
            }
            for own in results
        ]
        for key, planned in _sharded_loops(shards).items():
            has_batches = any("batches" in shard.planned.get(key, ()) for shard in shards)
            members = (_batches_of if has_batches else _items_of)(key, planned, shards)
            self._add_loop(key, members, shards)
        # Artifacts come after loops, since an item that two shards had explains a conflict better.
        self.artifacts = artifacts_of({str(shard): shard.directory for shard in shards})
        # What became of each artifact that a shard could not store.
        self.left_out: list[str] = []
        for shard in shards:
            _check_artifact_index(shard)
            left_out = read_left_out(shard.directory).items()
            self.left_out += (f"{path} was left out, since {why}" for path, why in left_out)
            for warning in read_warnings(shard.directory):
                notices.append(Notice(f"{shard}: {warning}", is_warning=True))

        if names := list(self.masked_variables):
            message = f"the shards stored {listing(names)} masked, so this run does not set it"
            notices.append(Notice(message, is_warning=True))

    @property
    def files(self) -> dict[str, Path]:
        """The files to copy into the merged directory, by their names there."""
        return self.logs | {
            f"{ARTIFACTS}/{artifact.path}": file for artifact, file in self.artifacts.items()
        }

    @property
    def results(self) -> ShardResults:
        return ShardResults(self.ends, self.loops, self.failure, self.repeated)

    def untested_edits(self, here: CheckoutState) -> Iterator[Notice]:
        if here.is_edited and here.state not in self._checkouts:
            message = "this checkout has uncommitted changes that the shards did not run with"
            yield Notice(message, is_warning=True)

    def _add_shard(self, shard: RecordedShard) -> dict[str, Result]:
        results: dict[str, Result] = {}
        for key, event in assemble(shard.ends, shard.keys_planned_in).items():
            results[key] = result = event.result
            rival = self.ends.get(key)
            if rival is None or _badness(result) > _badness(rival.result):
                self.ends[key] = event
                if result.changes and result.changes.path:
                    path = Path(result.changes.path)
                    self.logs[f"{PATCHES}/{path.name}"] = path
                if (shard.directory / log_name(key)).is_file() and result.is_job:
                    self.logs[log_name(key)] = shard.directory / log_name(key)
            if (
                (attempt := result.last_attempt)
                and attempt.process.export
                and "exports" in attempt.altered
            ):
                export = self._without_masks(attempt.process.export, key)
                attempt.process = replace(attempt.process, export=export)
        return results

    def _without_masks(self, export: Export, key: str) -> Export:
        env = {name: value for name, value in export.env.items() if not is_altered(value)}
        path = tuple(entry for entry in export.path if not is_altered(entry))
        masked = sorted(export.env.keys() - env.keys())
        if path != export.path:
            masked.append("PATH")
        self.masked_variables |= dict.fromkeys(masked, key)
        return Export(env, path, export.summary)

    def _add_loop(
        self, loop: str, members: Sequence[_Member], shards: Sequence[RecordedShard]
    ) -> None:
        """Takes the loop's items, and records as cancelled those that their shard never ended."""
        self.loops[loop] = {}
        unfinished: dict[int, list[str]] = {}
        for number, planned in members:
            key = item_key(loop, planned.position)
            if key not in self.ends:
                self.ends[key] = self._cancelled(loop, planned, shards[number - 1], len(shards))
                if not planned.is_unknown:
                    values = planned.value if planned.is_batch else [planned.value]
                    unfinished.setdefault(number, []).extend(map(_name_of, values))
            item = self.ends[key].result.item
            self.loops[loop][planned.position] = item and item.value
        for number, names in unfinished.items():
            message = f"shard {number} never finished these items of '{loop}': "
            self.notices.append(Notice(message + listing(names, _MOST_NAMED), is_warning=True))

    def _cancelled(self, loop: str, item: Item, owner: RecordedShard, shards: int) -> StepEnded:
        key = item_key(loop, item.position)
        firsts = (self.ends.get(item_key(loop, index)) for index in range(shards))
        sibling = next(filter(None, firsts), None)
        result = Result(
            key=key,
            step_id=loop.rpartition("/")[2],
            kind=sibling.result.kind if sibling else Kind.RUN,
            status=Status.CANCELLED,
            completed_at=sibling.at if sibling else parse_moment(owner.start["at"]) or 0.0,
            work=Work(owner.about(loop, key) if item.is_unknown else None),
            item=item,
            error=Failure(Code.CANCELLED, f"shard {owner.number} never finished it"),
            stop=Stop(StopReason.SIGNAL, f"shard {owner.number}"),
        )
        return StepEnded(result.completed_at, result, loop, None, in_loop=True)


def read_shards(
    directories: Sequence[Path], identity: Mapping[str, Json], output: Path, scratch: Scratch
) -> Shards:
    """`identity` is that of the run that merges. Raises UsageError, saying which shard is wrong."""
    try:
        return Shards(*_read_directories(directories, identity, output, scratch))
    except (LookupError, ValueError):  # a line is malformed, or contradicts another
        raise UsageError("a shard's turn log is damaged; run that shard again") from None


def _read_directories(
    directories: Sequence[Path], identity: Mapping[str, Json], output: Path, scratch: Scratch
) -> tuple[list[RecordedShard], list[Notice]]:
    """Returns the latest attempt of each shard, in order. Raises UsageError."""
    attempts = [shard for path in directories for shard in _shards_in(path, output, scratch)]
    notices: list[Notice] = []
    shards = _latest_attempts(attempts, notices)
    for shard in shards:
        _check_origin(shard, shards[0], identity)
    first = shards[0].start
    others = [shard for shard in shards if shard.start.get("checkout") != first.get("checkout")]
    if others and first.get("commit"):
        # This is only a warning, since a set-up step may stamp a tracked file with the machine.
        message = f"{shards[0]} and {others[0]} ran with different uncommitted changes"
        notices.append(Notice(message, is_warning=True))
    return shards, notices


def _shards_in(directory: Path, output: Path, scratch: Scratch) -> Iterator[RecordedShard]:
    """Reads a shard's own directory, or one that holds several, as download-artifact makes."""
    count = 0
    for path in _directories_in(directory):
        if shard := _read_shard(path, scratch):
            if path.resolve() == output.resolve():
                raise UsageError(f"merging would replace {shard}; choose another --output-dir")
            count += 1
            yield shard
            if path == directory:
                return
    if not count:
        raise UsageError(
            f"{directory} holds no shard's output: there is no {TURN_LOG} of a run with --shard"
        )


def _directories_in(directory: Path) -> Iterator[Path]:
    """Yields each directory that holds a run, at any depth, starting with `directory` itself."""
    if (directory / TURN_LOG).is_file():
        yield directory
    yield from sorted({log.parent for log in directory.rglob(TURN_LOG)} - {directory})


def _read_shard(directory: Path, scratch: Scratch) -> RecordedShard | None:
    """Returns None if the run was not a shard."""
    records = read_turn_log(directory / TURN_LOG)
    start = next((record for record in records if record["event"] == "run_started"), None)
    if start is None or "shard" not in start:
        return None
    shard = RecordedShard(directory, start)
    for record in records:
        if record["event"] == "steps_planned":
            planned = shard.planned.setdefault(record["parent"] or "", record)
            if planned is not record:  # a loop over stdin is planned in several lines
                planned["keys"] += record["keys"]
        elif is_end(record):
            shard.ends[record["key"]] = _end_from(record, directory, scratch)
        elif record["event"] == "run_finished":
            shard.finish = record
        elif record["event"] == "run_superseded":
            shard.is_superseded = True
    return shard


def _end_from(record: EndRecord, directory: Path, scratch: Scratch) -> RecordedEnd:
    exact = whole_response(directory, record["key"], record.get("response_sha256"))
    response = exact or record.get("response")
    event = from_end_record(record, response, stored_patch(record, directory))
    if event.result.last_attempt:
        scratch.keep_attempt(event.result.last_attempt)
    return RecordedEnd(
        event=event,
        member_keys=record.get("members"),
        tolerated_keys=frozenset(record.get("tolerated_members", ())),
    )


def _latest_attempts(attempts: list[RecordedShard], notices: list[Notice]) -> list[RecordedShard]:
    total = attempts[0].start["shard"]["total"]
    latest: dict[int, RecordedShard] = {}
    for shard in sorted(attempts, key=lambda shard: shard.start["shard"]["attempt"]):
        if shard.start["shard"]["total"] != total:
            raise UsageError(
                f"{shard} is one of {shard.start['shard']['total']}, "
                f"but {attempts[0]} is one of {total}"
            )
        if earlier := latest.get(shard.number):
            if earlier.start["shard"]["attempt"] == shard.start["shard"]["attempt"]:
                raise UsageError(
                    f"shard {shard.number} is there twice: "
                    f"in {earlier.directory} and in {shard.directory}"
                )
            notices.append(Notice(f"{shard} replaces the earlier attempt in {earlier.directory}"))
        latest[shard.number] = shard
    if missing := [f"{number}/{total}" for number in range(1, total + 1) if number not in latest]:
        raise UsageError(
            f"shard {listing(missing, most=50)} is missing; merge needs all {total}, "
            "each from a whole run with --shard"
        )
    return [latest[number] for number in sorted(latest)]


def _check_origin(shard: RecordedShard, first: RecordedShard, identity: Mapping[str, Json]) -> None:
    if shard.is_superseded:
        raise UsageError(
            f"{shard} is left from an earlier run: the latest one there never started; "
            "run that shard again"
        )
    if shard.start.get("partial"):
        raise UsageError(f"{shard} was a partial run; run it again without --only or --failed")
    if shard.start.get("mock", False) != identity.get("mock", False):
        what = "was a mock run, and this is not" if "mock" in shard.start else "was a real run"
        raise UsageError(f"{shard} {what}; give --mock to all the shards and `merge`, or to none")
    if not ran_same_plan(shard.start, identity):
        raise UsageError(
            f"{shard} ran another plan; give merge the same plan, inputs and --set as the shards"
        )
    commit, here = shard.start["commit"], identity["commit"]
    if commit != first.start["commit"]:
        raise UsageError(
            f"{shard} ran on the commit {commit}, but {first} is on {first.start['commit']}"
        )
    if commit and here and commit != here:
        raise UsageError(f"{shard} ran on the commit {commit}, but this checkout is on {here}")
    head, latest = shard.start.get("head"), identity.get("head") or first.start.get("head")
    if head and latest and head != latest:
        raise UsageError(f"{shard} ran on the pull request at {head}, which is now at {latest}")


def _items_of(loop: str, planned: PlannedRecord, shards: Sequence[RecordedShard]) -> list[_Member]:
    """Finds the one shard that had each item. Raises UsageError.

    An item that none had is put down to a shard that never reached the loop, if there is one.
    """
    values = planned.get("items")
    owners_by_key: dict[str, list[RecordedShard]] = {
        item_key(loop, index): [] for index in range(planned["total_items"])
    }
    borrowers: dict[str, RecordedShard] = {}
    for shard in shards:
        borrowed = set(shard.planned[loop].get("borrowed", ()) if loop in shard.planned else ())
        for key in shard.keys_planned_in(loop):
            if key not in borrowed:
                owners_by_key[key].append(shard)
            elif key not in shard.ends or not shard.ends[key].event.result.is_partial:
                borrowers.setdefault(key, shard)
    # An item that is there only for others has no owner. Each shard that needs it runs it whole.
    for key, shard in borrowers.items():
        owners_by_key[key] = owners_by_key[key] or [shard]
    absent = [shard.number for shard in shards if loop not in shard.planned]
    missing = [
        f"{key} ({_name_of(values[position])})" if values else key
        for position, (key, owners) in enumerate(owners_by_key.items())
        if not (owners or absent)
    ]
    repeated = [_described(key, owners) for key, owners in owners_by_key.items() if len(owners) > 1]
    _check_division(loop, missing, repeated)

    def likely_owner(position: int) -> int:
        in_turn = position % len(shards) + 1
        return in_turn if in_turn in absent else absent[0]

    return [
        _Member(
            owners[0].number if owners else likely_owner(position),
            _planned_item(position, values[position] if values else None),
        )
        for position, owners in enumerate(owners_by_key.values())
    ]


def _batches_of(
    loop: str, planned: PlannedRecord, shards: Sequence[RecordedShard]
) -> list[_Member]:
    """Like `_items_of`, for the batches of `batch: auto`. It checks the items within them.

    The items that are left over make a batch for each shard that never reached the loop.
    """
    values = planned.get("items")

    def member(number: int, position: int, batch: Sequence[int]) -> _Member:
        value = [values[index] for index in batch] if values else None
        return _Member(number, replace(_planned_item(position, value), weights=[1] * len(batch)))

    def name(position: int) -> str:
        return _name_of(values[position]) if values else f"item {position}"

    members = []
    holders: dict[int, list[str]] = {position: [] for position in range(planned["total_items"])}
    for shard in (shard for shard in shards if loop in shard.planned):
        own = shard.planned[loop]
        for key, batch in zip(own["keys"], own["batches"], strict=True):
            members.append(member(shard.number, indexes_in(key)[-1], batch))
            for position in batch:
                holders[position].append(str(shard.number))
    missing = [position for position, numbers in holders.items() if not numbers]
    repeated = [
        f"{name(position)} (shards {' and '.join(numbers)})"
        for position, numbers in holders.items()
        if len(numbers) > 1
    ]
    absent = [shard.number for shard in shards if loop not in shard.planned]
    _check_division(loop, [] if absent else list(map(name, missing)), repeated)
    for turn, number in enumerate(absent[: len(missing)]):
        members.append(member(number, number - 1, missing[turn :: len(absent)]))
    return members


def _planned_item(position: int, value: Json) -> Item:
    """`value` is None if no shard recorded it."""
    return Item(position, value, is_altered=value is None or is_altered(value))


def _name_of(value: Json) -> str:
    return to_text(value)[:_LONGEST_NAME]


def _check_division(loop: str, missing: list[str], repeated: list[str]) -> None:
    problems = [f"no shard had {listing(missing, _MOST_NAMED)}"] if missing else []
    if repeated:
        problems.append(f"several had {listing(repeated, _MOST_NAMED)}")
    if problems:
        raise UsageError(
            f"the shards divided '{loop}' differently: {'; '.join(problems)}. "
            "Re-run all the shards, with the same --timings, at a path that none of them writes to"
        )


def _described(key: str, owners: Sequence[RecordedShard]) -> str:
    items = (shard.ends[key].event.result.item for shard in owners if key in shard.ends)
    names = [f"{(item.key or to_text(item.value))[:60]}, " for item in items if item]
    numbers = " and ".join(str(shard.number) for shard in owners)
    return f"{key} ({names[0] if names else ''}shards {numbers})"


def _badness(result: Result) -> tuple[bool, bool, int, bool, bool]:
    """Where shards disagree about a step that each of them ran, the worst result is kept."""
    return (
        result.status is Status.FAILED and not result.tolerated,
        result.status is Status.CANCELLED,
        sum(1 for _ in result.failures()),
        not result.is_partial,
        result.status is Status.COMPLETED,
    )


def _check_artifact_index(shard: RecordedShard) -> None:
    """Rejects a changed index, since one that has lost lines would seem to have fewer artifacts.

    A shard that did not complete fails the merge anyway, and its own error says more.
    """
    finish = shard.finish
    if finish and not finish["error"] and "artifact_index_sha256" in finish:
        check_unchanged(shard.directory / ARTIFACT_INDEX, finish["artifact_index_sha256"])


def _failure_of(shard: RecordedShard) -> Failure | None:
    if not shard.finish:
        return Failure(
            Code.CANCELLED, f"{shard} never finished: it was killed, or is still running"
        )
    error = shard.finish["error"]
    if error and fails_the_merge(shard.start, error):
        return Failure(Code(error["code"]), f"{shard} did not complete: {error['message']}")
    return None


def _sharded_loops(shards: list[RecordedShard]) -> dict[str, PlannedRecord]:
    """Maps each sharded loop to one shard's record of it. Raises UsageError if they disagree."""
    seen: dict[str, tuple[RecordedShard, PlannedRecord]] = {}
    for shard in shards:
        for key, planned in shard.planned.items():
            if "items_digest" in planned:
                other, theirs = seen.setdefault(key, (shard, planned))
                if planned["items_digest"] != theirs["items_digest"]:
                    raise UsageError(
                        f"{shard} had another list of items for '{key}' than {other}: "
                        f"{_difference(planned, theirs)}. Give every shard the same files and the "
                        "same steps before the loop, sort a list that a command makes, "
                        "and re-run all the shards"
                    )
    return {key: planned for key, (_, planned) in seen.items()}


def _difference(first: PlannedRecord, second: PlannedRecord) -> str:
    counts = f"{first['total_items']:,} items against {second['total_items']:,}"
    if "items" in first and "items" in second:
        names = set(map(_name_of, first["items"])) ^ set(map(_name_of, second["items"]))
        if names:
            return f"{counts}, and only one of them had {listing(sorted(names))}"
    is_same_size = first["total_items"] == second["total_items"]
    return "as many items, but other ones or in another order" if is_same_size else counts


def what_merge_lacks(
    plan: Plan, shards: Shards, not_put_back: Sequence[str], environ: Mapping[str, str]
) -> Failure | None:
    """Fails if a step that `merge` runs would miss a file or a variable that the shards made.

    Call this once the artifacts have been put back.
    """
    files = [*shards.left_out, *not_put_back]
    steps, variables = list(_after_shards(plan.members)), shards.masked_variables
    if files and (user := next((step for step in steps if step.kind in _MAY_READ_ANY_FILE), None)):
        return Failure(
            Code.MASKED,
            f"'{user.id}' would run without an artifact: {listing(files, most=5)}. Keep the secret "
            "out of that file, or leave the file out of `artifacts` if no later step needs it",
        )
    unset = [name for name in variables if name not in environ or name == "PATH"]
    if unset and steps:
        return Failure(
            Code.MASKED,
            f"'{steps[0].id}' would run without {listing(unset)}, which {variables[unset[0]]} set "
            "and the shards stored masked. Set it in the environment of `merge`: empty, if no "
            "later step needs it",
        )
    return None


def _after_shards(members: Members) -> Iterator[Step]:
    """Yields the steps that wait for a sharded loop, and so run only in `merge`."""
    sharded = 0  # a bit for the position of each step that has a sharded loop
    for position, step in enumerate(members.steps):
        if members.order.upstream[position] & sharded:
            yield from step.walk()
        elif step.members:
            yield from _after_shards(step.members)
        if step.has_sharded_loop:
            sharded |= 1 << position
