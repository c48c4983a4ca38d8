"""Gathers the findings within a step's result, and what was not reviewed."""

import posixpath
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from itertools import takewhile
from typing import NamedTuple

from msgspec import Struct

from ci_parallel.core.attempts import LeftOut
from ci_parallel.core.errors import Code, StepError
from ci_parallel.core.merging import as_stored, is_altered, output_of
from ci_parallel.core.results import CONDITION_IS_FALSE, SEVERITIES, Finding, Kind, Result, Status
from ci_parallel.core.schemas.output import OutputSchema
from ci_parallel.core.structs import replace
from ci_parallel.core.values import Json, to_text
from ci_parallel.features.review.diffs import UNREADABLE

_LINE = {"type": "integer", "minimum": 1}


FINDINGS_SCHEMA: Json = {
    "type": "object",
    "required": ["findings"],
    "properties": {
        "findings": {
            "type": "array",
            "description": "Empty if there is nothing to report",
            "items": {
                "type": "object",
                "required": ["line", "severity", "message"],
                "properties": {
                    "path": {"type": "string", "description": "Needed if several files were shown"},
                    "line": {**_LINE, "description": "Its number in the new file"},
                    "end_line": {**_LINE, "description": "The last line, if there are several"},
                    "severity": {"type": "string", "enum": list(SEVERITIES)},
                    "message": {"type": "string", "description": "What is wrong, and why"},
                    "suggestion": {
                        "type": "string",
                        "description": "Only code: all that should replace those lines",
                    },
                },
            },
        }
    },
}

# A linter exits with this to say that it has findings.
FOUND_SOMETHING = 1
_SKIPPED = "skipped"
# A job that fails with one of these may have printed findings all the same.
_WITH_FINDINGS = (Code.EXIT_CODE, Code.BAD_REPORT)


class Found(NamedTuple):
    finding: Finding
    job: str
    # Its lines are those of the head of a diff, and not those of the checkout.
    is_at_head: bool
    # Its line does not tell whether a change has caused it, as with a syntax error.
    is_whole_file: bool = False


class _Subject(Struct, frozen=True):
    """What a result is about, and what it takes from the results around it."""

    # Its key stands in if it is about no file.
    label: str
    # The ids that lead to it from the source, joined by dots.
    place: str
    paths: Sequence[str] = ()
    # Tells apart the items of one file.
    patch: str = ""
    is_in_diff: bool = False
    is_tolerated: bool = False

    @property
    def names(self) -> Sequence[str]:
        return self.paths or [self.label]


class Review:
    """The findings within the results of some steps, and what was or was not reviewed."""

    def __init__(self, as_path: Callable[[str], str | None], shown_patches: Container[str]) -> None:
        """`as_path` gives a file's path from the workspace, or None if the text names no file.

        `shown_patches` are the places of the commands that are given an item's text.
        """
        self.found: list[Found] = []
        # The files that should have been reviewed and were not.
        self.failed: list[LeftOut] = []
        # The start and the head of the first diff.
        self.commits: tuple[str, str] | None = None
        # Each subject that a job has reviewed, and whether it did so at the head of a diff.
        self._reviews: list[tuple[_Subject, bool]] = []
        self._unexcused: list[LeftOut] = []
        self._cancelled: list[tuple[LeftOut, str]] = []
        self._left_out: list[LeftOut] = []
        self._as_path = as_path
        self._shown_patches = shown_patches
        self._schema = OutputSchema(FINDINGS_SCHEMA["properties"]["findings"]["items"])

    @property
    def left_out(self) -> list[LeftOut]:
        """The files that were left out on purpose, without those that another job has reviewed."""
        reviewed = {name for subject, _ in self._reviews for name in subject.names}
        return [
            entry
            for entry in self._left_out
            if entry.reason != _SKIPPED or entry.path not in reviewed
        ]

    @property
    def not_reviewed(self) -> tuple[LeftOut, ...]:
        return tuple(dict.fromkeys((*self.failed, *self.left_out)))

    @property
    def unexcused(self) -> list[LeftOut]:
        """The entries of `failed` that are not tolerated, and did not just lose a race."""
        done = {(name, subject.patch) for subject, _ in self._reviews for name in subject.names}
        unfinished = (entry for entry, patch in self._cancelled if (entry.path, patch) not in done)
        return list(dict.fromkeys([*self._unexcused, *unfinished]))

    @property
    def is_void(self) -> bool:
        """Whether something should have been reviewed, and nothing was."""
        return bool(self.failed) and not self._reviews

    def add(self, source: Result, inner: Sequence[str]) -> None:
        """`inner` are the ids that lead to the one step within the source that counts."""
        self._visit(source, _Subject(source.key, source.step_id), inner)

    def discount_checkout(self, reason: str, *, only_items: bool) -> None:
        """Counts what was reviewed in the checkout as not reviewed, or only the items of diffs."""
        reviews, self._reviews = self._reviews, []
        for subject, is_at_head in reviews:
            if is_at_head or (only_items and not subject.is_in_diff):
                self._reviews.append((subject, is_at_head))
            else:
                self._add_failed([LeftOut(name, reason) for name in subject.names])

    def _visit(self, result: Result, subject: _Subject, inner: Sequence[str]) -> None:
        subject = self._entered(result, subject)
        # A list's output is only that of its last step.
        is_list = result.kind is Kind.STEPS
        if result.status is Status.SKIPPED:
            self._left_out += [LeftOut(name, _SKIPPED) for name in subject.names]
        elif inner and result.kind is not Kind.FOR_EACH:
            self._visit_named(result, subject, inner)
        elif result.status is Status.COMPLETED and _has_findings(result) and not is_list:
            self._take(result, subject)
        elif members := list(_parts_with_findings(result)):
            for member in members:
                self._visit(member, _of_member(member, subject, result), inner)
            if result.error and result.has_own_error:
                self._fail(result, subject)
        elif result.error and result.error.code in _WITH_FINDINGS and _has_findings(result):
            self._take(result, subject)
        elif result.error:
            self._fail(result, subject)
        elif result.kind is not Kind.FOR_EACH:
            self._fail(result, subject, "it gave no findings; add `output_schema: findings`")

    def _visit_named(self, group: Result, subject: _Subject, inner: Sequence[str]) -> None:
        member = next((member for member in group.members if member.step_id == inner[0]), None)
        was_kept_from_running = member is None or (
            member.status is Status.SKIPPED and member.skip_reason != CONDITION_IS_FALSE
        )
        if member is None or (was_kept_from_running and group.error):
            self._fail(group, subject, f"it has no step '{inner[0]}'")
        elif member.status is Status.SKIPPED and (first := _clean_pass_before(member, group)):
            self._take(first, _of_member(first, subject, group))
        else:
            self._visit(member, _of_member(member, subject, group), inner[1:])

    def _entered(self, result: Result, subject: _Subject) -> _Subject:
        """Adds what the result says about itself, and takes note of what its diff left out."""
        if result.item:
            paths = self._paths_in(result.item.value)
            patch = to_text(_patches_in(result.item.value)) if paths else subject.patch
            subject = replace(subject, label=result.key, paths=paths or subject.paths, patch=patch)
        if (left_out := result.group.left_out) is not None:
            self.commits = self.commits or result.group.commits
            self._left_out += (entry for entry in left_out if entry.reason != UNREADABLE)
            self._add_failed([entry for entry in left_out if entry.reason == UNREADABLE])
            subject = replace(subject, is_in_diff=True)
        return replace(subject, is_tolerated=subject.is_tolerated or result.tolerated)

    def _take(self, result: Result, subject: _Subject) -> None:
        """Adds the findings in the result's output."""
        output, problem = output_of(result, as_stored), ""
        is_shown_patch = subject.place in self._shown_patches and "sarif" not in output
        is_at_head = subject.is_in_diff and (result.kind is not Kind.RUN or is_shown_patch)
        # A message is only read, but a suggestion would put a shard's mask into the code.
        has_masks = any(
            inner.last_attempt and inner.last_attempt.altered for inner in result.walk()
        )
        for entry in map(_without_nulls, output["findings"]):
            if has_masks and isinstance(entry, dict) and is_altered(entry.get("suggestion")):
                del entry["suggestion"]
            try:
                self._schema.check(entry)
            except StepError as error:
                problem = problem or f"a finding cannot be read: {error}"
            else:
                finding, is_whole = self._finding(entry, subject.paths), "whole_file" in entry
                self.found.append(Found(finding, result.key, is_at_head, is_whole))
        if problem or (result.error and not (output["findings"] and _has_found_something(result))):
            self._fail(result, subject, problem)
        else:
            self._reviews.append((subject, is_at_head))

    def _fail(self, result: Result, subject: _Subject, problem: str = "") -> None:
        if result.error:
            cause = next((failure.error for failure in result.failures()), result.error)
            first_line, _, _ = cause.message.partition("\n")
            problem = f"{result.status}: {first_line.removeprefix('cancelled because ')}"
        entries = [LeftOut(name, problem) for name in subject.names]
        if result.error and subject.is_tolerated:
            self.failed += entries
        elif result.status is Status.CANCELLED:
            self.failed += entries
            self._cancelled += ((entry, subject.patch) for entry in entries)
        else:
            self._add_failed(entries)

    def _add_failed(self, entries: Sequence[LeftOut]) -> None:
        self.failed += entries
        self._unexcused += entries

    def _finding(self, entry: Json, paths: Sequence[str]) -> Finding:
        line, end_line = int(entry["line"]), int(entry.get("end_line", 0))
        return Finding(
            path=self._path_meant(entry.get("path", "").strip(), paths),
            line=line,
            end_line=end_line if end_line > line else None,
            severity=entry["severity"],
            message=entry["message"].strip() or "(no message)",
            suggestion=entry.get("suggestion"),
        )

    def _path_meant(self, named: str, paths: Sequence[str]) -> str | None:
        if named in paths:
            return named
        # A model may copy a name as a diff writes it, or give only its last part.
        fitting = [
            path
            for path in paths
            if named in ("", f"a/{path}", f"b/{path}", posixpath.basename(path))
        ]
        if len(fitting) == 1:
            return fitting[0]
        return (self._as_path(named) or posixpath.normpath(named)) if named else None

    def _paths_in(self, item: Json) -> list[str]:
        """Returns the files that an item is about.

        The item may be a file's name, a mapping with a `path`, or a batch or a matrix's combination
        of those.
        """
        if isinstance(item, str):
            return list(filter(None, [self._as_path(item)]))
        if isinstance(item, dict):
            if isinstance(item.get("path"), str):
                return [item["path"]]
            item = [value for value in item.values() if isinstance(value, dict)] or [*item.values()]
        inner = item if isinstance(item, list) else ()
        return list(dict.fromkeys(path for value in inner for path in self._paths_in(value)))


def without_duplicates(found: Iterable[Found]) -> list[Finding]:
    """Sorts by file and line. Of two that say the same about the same lines, the graver stays."""
    findings: dict[tuple[str, int, int, str, str], Finding] = {}
    for finding, job, *_ in found:
        words = " ".join(finding.message.casefold().split()).rstrip(".")
        # Findings without a path are kept apart by job, since they may be about different files.
        origin = "" if finding.path else job
        key = (finding.path or "", finding.line, finding.last_line, words, origin)
        if key not in findings or finding.rank > findings[key].rank:
            findings[key] = finding
    return [findings[key] for key in sorted(findings)]


def _of_member(member: Result, subject: _Subject, group: Result) -> _Subject:
    label = subject.label if group.kind is Kind.STEPS else member.key
    place = subject.place if member.item else f"{subject.place}.{member.step_id}"
    return replace(subject, label=label, place=place)


def _patches_in(item: Json) -> list[str]:
    if isinstance(item, dict) and "patch" in item:
        return [item["patch"]]
    values = item.values() if isinstance(item, dict) else item if isinstance(item, list) else ()
    return [patch for value in values for patch in _patches_in(value)]


def _has_found_something(job: Result) -> bool:
    exit_code = job.last_attempt.process.exit_code if job.last_attempt else None
    return exit_code == FOUND_SOMETHING and bool(job.error and job.error.code is Code.EXIT_CODE)


def _without_nulls(entry: Json) -> Json:
    if not isinstance(entry, dict):
        return entry
    return {key: value for key, value in entry.items() if value is not None}


def _has_findings(result: Result) -> bool:
    is_single = result.is_job or result.kind in (Kind.STEPS, Kind.PLAN)
    output = output_of(result, as_stored) if is_single else None
    return isinstance(output, dict) and isinstance(output.get("findings"), list)


def _clean_pass_before(skipped: Result, group: Result) -> Result | None:
    """Finds the first pass of a second one that was skipped, if it left nothing to verify."""
    earlier = takewhile(lambda member: member is not skipped, group.members)
    passes = [member for member in earlier if _has_findings(member)]
    if not passes or group.kind is not Kind.STEPS or passes[-1].status is not Status.COMPLETED:
        return None
    return None if output_of(passes[-1], as_stored)["findings"] else passes[-1]


def _parts_with_findings(group: Result) -> Iterator[Result]:
    """Yields a group's members, except the steps of a list that only prepare or follow up."""
    for member in group.all_members():
        is_review = any(
            _has_findings(inner) or inner.kind is Kind.FOR_EACH for inner in member.walk()
        )
        is_skipped_end = member is group.last_step and member.status is Status.SKIPPED
        is_list = group.kind in (Kind.STEPS, Kind.PLAN)
        if not is_list or is_review or member.error or (is_skipped_end and not group.error):
            yield member
