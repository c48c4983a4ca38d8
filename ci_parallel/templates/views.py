"""Results as templates see them: which fields each kind has, and how each field is read."""

from collections.abc import Callable, Iterator, Mapping
from difflib import get_close_matches
from itertools import chain
from typing import Any

from ci_parallel.core.attempts import AttemptOutput, ReviewNotes
from ci_parallel.core.errors import MaskedError, NotKnownError, NotSelectedError, split_hint
from ci_parallel.core.files import FILES, Files
from ci_parallel.core.merging import as_stored, exact_bytes_of, is_altered, output_of, response_of
from ci_parallel.core.results import GROUP_KINDS, LIST_KINDS, Changes, Kind, Result, Status
from ci_parallel.core.text import Text, whole
from ci_parallel.core.units import format_moment
from ci_parallel.core.values import Json, check_line_count
from ci_parallel.templates.lookup import (
    Missing,
    MissingKey,
    Names,
    View,
    member,
    missing_key,
    plain,
)

_NO_ATTEMPT = AttemptOutput()

# The limits on `round.feedback`.
_CHARACTERS_OF_OUTPUT = 8_000
# More is read than is kept, so that masking sees the whole of a secret that the cut runs through.
_BYTES_READ = 256 * 1024
_MOST_JOBS = 20


class ResultView(View):
    """A name means a field of the result, or else a member, or else a key of its output."""

    __slots__ = ("_cache", "_files", "_result")

    def __init__(self, result: Result, files: Files) -> None:
        self._result = result
        self._files = files
        # Each item of a later loop may read the same merged value.
        self._cache: dict[str | int, Any] = {}

    def __eq__(self, other: object) -> bool:
        if isinstance(other, str | int | float):
            raise ValueError(f"{self._result.key} is a whole result; compare .response or .status")
        return self is other

    __hash__ = object.__hash__

    def _field(self, name: str | int) -> Any:
        if self._result.is_unknown:
            raise NotKnownError
        if self._result.is_partial and not self._is_known_in_part(name):
            raise NotSelectedError(self._result.key)
        if name not in self._cache:
            self._cache[name] = self._look_up(name)
        return self._cache[name]

    def _is_known_in_part(self, name: str | int) -> bool:
        """A clean-up may ask how a step went, and a member of a list speaks for itself."""
        result = self._result
        is_list = result.kind not in LIST_KINDS and bool(result.members)
        is_member = name not in self._own_fields() and name in self._steps()
        return name in ("status", "key") or (is_list and (name == "steps" or is_member))

    def _look_up(self, name: str | int) -> Any:
        if name in self._own_fields():
            return _GETTERS[str(name)](self)
        return self._member_or_output_key(name)

    def _own_fields(self) -> frozenset[str]:
        result = self._result
        fields = fields_of(result.kind, in_loop=bool(result.item))
        # These fields exist only on a step that uses the matching feature.
        optional = {
            "rounds": result.rounds.count is not None,
            "changes": result.changes is not None,
            "completed": result.group.winners is not None,
            "runner": result.job.runner is not None,
            "left_out": result.group.left_out is not None,
            "by_axis": result.group.by_axis is not None,
        }
        return fields.union(name for name, is_present in optional.items() if is_present)

    def _view_of(self, result: Result) -> "ResultView":
        return ResultView(result, self._files)

    def _member_or_output_key(self, name: str | int) -> Any:
        result = self._result
        members = {} if result.kind in LIST_KINDS else self._steps()
        if str(name) in members:
            return members[str(name)]
        output = self._field("output")
        try:
            return member(output, name)
        except Missing:
            if result.status is not Status.COMPLETED:
                message = f"{result.key} has no '{name}': it is {result.status}"
                raise MissingKey(str(name), (), self, message) from None
            keys = output if isinstance(output, dict) else ()
            known = chain(fields_of(result.kind), members, keys)
            raise MissingKey(str(name), known, self) from None

    def _plain(self) -> Json:
        fields = self._own_fields()
        record = {}
        for name in [name for name in _GETTERS if name in fields - _TEMPLATES_ONLY]:
            try:
                value = self._field(name)
            except Missing:
                value = None
            is_steps = name == "steps"
            record[name] = (
                {key: plain(view) for key, view in value.items()} if is_steps else plain(value)
            )
        return record

    @property
    def _attempt(self) -> AttemptOutput:
        return self._result.last_attempt or _NO_ATTEMPT

    def _response(self) -> Text:
        response = response_of(self._result)
        if response is None:
            result = self._result
            which = "one of its parts" if result.group.joints else "its last step"
            is_completed = result.status is Status.COMPLETED
            why = f"{which} gave none" if is_completed else f"it is {result.status}"
            raise Missing(f"{result.key} has no response: {why}. `| default(…)` gives a fallback")
        return response

    def _steps(self) -> "StepViews":
        return StepViews({inner.step_id: self._view_of(inner) for inner in self._result.members})

    def _members_with(self, status: Status) -> list["ResultView"]:
        members = self._result.members
        return [self._view_of(inner) for inner in members if inner.status is status]

    def _completed(self) -> list["ResultView"]:
        if self._result.group.winners is None:
            return self._members_with(Status.COMPLETED)
        members = {inner.key: inner for inner in self._result.members}
        return [self._view_of(members[key]) for key in self._result.group.winners]

    def _file(self) -> str:
        self._response()  # raises if there is none
        return self._files.holding(exact_bytes_of(self._result))


class StepViews(dict[str, ResultView], View):
    """Results by id: `step` in a template, and a group's `steps`."""

    def _field(self, name: str | int) -> Any:
        if str(name) not in self:
            raise missing_key(name, self)
        return self[str(name)]

    def _plain(self) -> Json:
        return {step_id: view._plain() for step_id, view in self.items()}


class RoundView(View):
    """The `round` variable of templates."""

    def __init__(
        self, index: int, previous: Result | None, files: Files, redact: Callable[[str], str]
    ) -> None:
        self._index = index
        self._previous = previous
        self._files = files
        self._redact = redact
        self.feedback = "\n\n".join(self._feedback())

    def _field(self, name: str | int) -> Any:
        if name == "index":
            return self._index
        if name == "feedback":
            return self.feedback
        if name != "previous":
            raise missing_key(name, ("index", "previous", "feedback"))
        if self._previous is None:
            raise Missing("the first round has no previous one. `| default(…)` gives a fallback")
        return ResultView(self._previous, self._files)

    def _plain(self) -> Json:
        return {name: self._field(name) for name in ("index", "feedback")}

    def _feedback(self) -> Iterator[str]:
        if self._previous is None:
            return
        yield "The previous round failed."
        failures = [failure for failure in self._previous.failures() if not failure.tolerated]
        for result, error, _ in failures[:_MOST_JOBS]:
            # A hint is for the plan's author. An agent might follow it to silence the failure.
            message, _ = split_hint(error.message)
            # The step is named by its id and not its key, so that the text stays the same if an
            # item moves in its list.
            yield self._redact(f"{result.step_id}: {message}")
            attempt = result.last_attempt if result.is_job else None
            printed = (attempt.response, attempt.process.stderr) if attempt else ()
            if streams := [stream for stream in printed if stream]:
                yield "Its output ended with:\n" + self._tail_of(streams)

    def _tail_of(self, streams: list[Text]) -> str:
        """Joins the ends of the streams.

        Two long ones get half each: either may hold the reason.
        """
        tails = [self._redact(_end_of(stream)) for stream in streams]
        if len(tails) == 2:
            room = _CHARACTERS_OF_OUTPUT - 1
            tails[1] = tails[1][-max(room // 2, room - len(tails[0])) :]
        return "\n".join(tails)[-_CHARACTERS_OF_OUTPUT:]


def _end_of(text: Text) -> str:
    if isinstance(text, str):
        return text
    return text.slice(max(0, text.size - _BYTES_READ), text.size).decode(errors="replace")


class _ChangesView(View):
    def __init__(self, changes: Changes) -> None:
        self._changes = changes

    def _field(self, name: str | int) -> Any:
        if name == "patch":
            return whole(self._changes.patch or "")
        return member(self._plain(), name)

    def _plain(self) -> Json:
        return {"files": list(self._changes.files), "patch_file": self._changes.path}


# A stored value may have had a secret masked or a part cut out. A template may read the parts of it
# that are intact, and gets a MaskedError for anything else.


def _readable_output(result: Result) -> Any:
    try:
        return output_of(result)
    except MaskedError:
        return _guarded(output_of(result, as_stored), result.key, "output")


def _readable_item(result: Result) -> Any:
    if not (item := result.item):
        return None
    return _guarded(item.value, result.key, "item") if item.is_altered else item.value


def _readable(value: Json, result: Result, field: str) -> Any:
    """Guard a value from `field` of the job's record, if that field was altered when stored."""
    is_listed = result.last_attempt and field in result.last_attempt.altered
    return _guarded(value, result.key, field.removeprefix("kept_")) if is_listed else value


def _guarded(value: Json, key: str, field: str) -> Any:
    """Return an intact value, wrap an altered list or mapping, and raise for any other value.

    `key` and `field` name the result and its field for the error.
    """
    if not is_altered(value):
        return value
    if isinstance(value, dict | list):
        return _Altered(value, key, field)
    raise MaskedError(key, field)


class _Altered(View):
    """A list or a mapping whose intact elements can be read, but not the whole."""

    def __init__(self, value: Json, key: str, field: str) -> None:
        self._value = value
        self._where = key, field

    def _field(self, name: str | int) -> Any:
        return _guarded(member(self._value, name), *self._where)

    def _plain(self, *ignored: object) -> Json:
        raise MaskedError(*self._where)

    __bool__ = __contains__ = __eq__ = __iter__ = __len__ = __str__ = _plain
    __hash__ = object.__hash__


def results_in(steps: Mapping[str, ResultView]) -> dict[str, Result]:
    return {step_id: view._result for step_id, view in steps.items()}


def whole_result(result: Result) -> Result:
    """Raises StepError if the run has not selected all of it."""
    if result.is_partial:
        raise NotSelectedError(result.key)
    return result


def with_result(names: Names, result: Result) -> Names:
    """Add a step's own result to the names, for its `assert`, `until` or rules."""
    view = ResultView(result, names[FILES])
    return {**names, "result": view, "step": StepViews({**names["step"], result.step_id: view})}


def is_mistyped_field(name: str) -> bool:
    return name not in _GETTERS and bool(get_close_matches(name, _GETTERS, cutoff=0.75))


def _lines(text: str) -> list[str]:
    check_line_count(text, "\0" if text.endswith("\0") else "\n")
    if text.endswith("\0"):  # as from `git -z` or `find -print0`, where a name may hold anything
        return [name for name in text.split("\0") if name]
    return [line.removesuffix("\r") for line in text.split("\n") if line.strip()]


def _parse_headers(lines: str) -> dict[str, str]:
    headers: dict[str, str] = {}
    for line in filter(None, lines.split("\n")):
        name, _, value = line.partition(":")
        name = name.lower()
        headers[name] = f"{headers[name]}, {value}" if name in headers else value
    return headers


def _notes_of(view: ResultView) -> ReviewNotes:
    return view._attempt.review or ReviewNotes()


def _as_dict(record: Any) -> Json:
    return record and record._asdict()


_GETTERS: dict[str, Callable[[ResultView], Any]] = {
    "key": lambda view: view._result.key,
    "index": lambda view: view._result.item and view._result.item.position,
    "item": lambda view: _readable_item(view._result),
    # It stays an enum, so that a comparison can tell it from other strings.
    "status": lambda view: view._result.status,
    "attempts": lambda view: view._result.attempts,
    "launched_at": lambda view: format_moment(view._result.launched_at),
    "completed_at": lambda view: format_moment(view._result.completed_at),
    "response": lambda view: whole(view._response()),
    "output": lambda view: _readable_output(view._result),
    "error": lambda view: _as_dict(view._result.error),
    "usage": lambda view: view._result.usage and view._result.usage.figures,
    "lines": lambda view: _lines(view._field("response")),
    "file": lambda view: view._file(),
    "exit_code": lambda view: view._attempt.process.exit_code,
    "stderr": lambda view: _readable(
        whole(view._attempt.process.stderr or ""), view._result, "stderr"
    ),
    "outputs": lambda view: _readable(
        dict(view._attempt.process.outputs or {}), view._result, "outputs"
    ),
    "status_code": lambda view: view._attempt.http.status_code,
    "headers": lambda view: _readable(
        _parse_headers(view._attempt.http.headers or ""), view._result, "kept_headers"
    ),
    "results": lambda view: [view._view_of(inner) for inner in view._result.all_members()],
    "completed": lambda view: view._completed(),
    "started": lambda view: [
        view._view_of(inner) for inner in view._result.members if inner.has_started
    ],
    "flaky": lambda view: view._result.job.is_flaky,
    "cached": lambda view: view._result.is_cached,
    "failed": lambda view: view._members_with(Status.FAILED),
    "steps": lambda view: view._steps(),
    "duration_ms": lambda view: view._result.duration_ms,
    "runner": lambda view: view._result.job.runner,
    "left_out": lambda view: list(map(_as_dict, view._result.group.left_out or ())),
    "by_axis": lambda view: view._result.group.by_axis,
    "not_reviewed": lambda view: list(map(_as_dict, _notes_of(view).not_reviewed)),
    "hidden": lambda view: _notes_of(view).hidden or 0,
    "rounds": lambda view: view._result.rounds.count,
    "changes": lambda view: view._result.changes and _ChangesView(view._result.changes),
}
# A template can read these by name, but they are left out when a whole result becomes JSON.
_TEMPLATES_ONLY = frozenset(
    {"lines", "file", "completed", "failed", "started", "headers", "flaky", "cached"}
)
_BY_KIND = {
    Kind.RUN: frozenset({"exit_code", "stderr", "outputs"}),
    Kind.HTTP: frozenset({"status_code", "headers"}),
    Kind.FINDINGS: frozenset({"not_reviewed", "hidden"}),
    Kind.APPLY: frozenset({"results", "completed", "failed"}),
    Kind.FOR_EACH: frozenset({"results", "completed", "failed", "started"}),
    **dict.fromkeys((Kind.STEPS, Kind.PARALLEL, Kind.PLAN, Kind.JOIN), frozenset({"steps"})),
}
# These say how a step went, as opposed to what it printed or answered.
STATUS_FIELDS = frozenset(
    {"status", "error", "exit_code", "status_code", "attempts", "usage", "flaky", "cached"}
    | {"key", "index", "item", "launched_at", "completed_at", "duration_ms", "rounds", "runner"}
)
_OF_ITEMS = frozenset({"index", "item"})
_OF_JOBS = frozenset({"flaky", "cached"})
_OF_SOME_STEPS = frozenset({"rounds", "changes", "runner", "left_out", "by_axis"})
_COMMON = frozenset(_GETTERS).difference(_OF_ITEMS, _OF_JOBS, _OF_SOME_STEPS, *_BY_KIND.values())


def fields_of(kind: Kind, *, in_loop: bool = False) -> frozenset[str]:
    """The names that mean a field of this kind of result, and so hide a key of its output."""
    of_jobs = () if kind in GROUP_KINDS else _OF_JOBS
    return _COMMON.union(_BY_KIND.get(kind, ()), of_jobs, _OF_ITEMS if in_loop else ())
