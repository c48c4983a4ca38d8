"""Gathers the findings within a step's result, and what was not reviewed."""

import posixpath
from collections.abc import Callable, Iterator, Sequence

from ci_parallel.core.attempts import LeftOut
from ci_parallel.core.errors import Code, StepError
from ci_parallel.core.merging import as_stored, is_altered, output_of
from ci_parallel.core.results import SEVERITIES, Finding, Kind, Result, Status
from ci_parallel.core.schemas.output import OutputSchema
from ci_parallel.core.values import Json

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

_SKIPPED = "skipped"


class Review:
    """The findings within one step's result, and the files that were or were not reviewed."""

    def __init__(self, source: Result, as_path: Callable[[str], str | None]) -> None:
        """`as_path` gives a file's path from the workspace, or None if the text names no file."""
        self.reviewed: set[str] = set()
        # The files that should have been reviewed and were not.
        self.failed: list[LeftOut] = []
        # The entries of `failed` whose job completed, so that nothing else fails the run for them.
        self.unreadable: list[LeftOut] = []
        self._left_out: list[LeftOut] = []
        self._as_path = as_path
        self._schema = OutputSchema(FINDINGS_SCHEMA["properties"]["findings"]["items"])
        self._findings: dict[tuple[str, int, int, str, str], Finding] = {}
        self._visit(source, (), source.key)

    @property
    def findings(self) -> list[Finding]:
        """The findings, in the order of their files and lines."""
        return [self._findings[key] for key in sorted(self._findings)]

    @property
    def left_out(self) -> list[LeftOut]:
        """The files that were left out on purpose, without those that another job has reviewed."""
        return [
            entry
            for entry in self._left_out
            if entry.reason != _SKIPPED or entry.path not in self.reviewed
        ]

    @property
    def not_reviewed(self) -> tuple[LeftOut, ...]:
        return tuple(dict.fromkeys((*self.failed, *self.left_out)))

    @property
    def is_void(self) -> bool:
        """Whether something should have been reviewed, and nothing was."""
        return bool(self.failed) and not self.reviewed

    def _visit(self, result: Result, paths: Sequence[str], label: str) -> None:
        """`paths` are the files that the result is about. `label` stands in if there are none."""
        if result.item:
            paths, label = self._paths_in(result.item.value) or paths, result.key
        self._left_out += result.group.left_out or ()
        names = paths or [label]
        # A list's output is only that of its last step.
        is_list = result.kind is Kind.STEPS
        if result.status is Status.SKIPPED:
            self._left_out += [LeftOut(name, _SKIPPED) for name in names]
        elif result.status is Status.COMPLETED and _has_findings(result) and not is_list:
            self._take(result, paths, names)
        elif members := list(_parts_with_findings(result)):
            for member in members:
                self._visit(member, paths, label if is_list else member.key)
            if result.error and result.has_own_error:
                self._fail(result, names)
        elif result.error and result.error.code is Code.EXIT_CODE and _has_findings(result):
            self._take(result, paths, names)
        elif result.error:
            self._fail(result, names)
        elif result.kind is not Kind.FOR_EACH:
            self._fail(result, names, "it gave no findings; add `output_schema: findings`")

    def _take(self, result: Result, paths: Sequence[str], names: Sequence[str]) -> None:
        """Adds the findings in the result's output. `names` are its files, or else its label."""
        entries, problem = output_of(result, as_stored)["findings"], ""
        # A message is only read, but a suggestion would put a shard's mask into the code.
        has_masks = any(
            inner.last_attempt and inner.last_attempt.altered for inner in result.walk()
        )
        for entry in map(_without_nulls, entries):
            if has_masks and isinstance(entry, dict) and is_altered(entry.get("suggestion")):
                del entry["suggestion"]
            try:
                self._schema.check(entry)
            except StepError as error:
                problem = problem or f"a finding cannot be read: {error}"
            else:
                self._add(self._finding(entry, paths), result.key)
        # A linter exits with 1 to say that it has findings.
        is_lint = (
            bool(entries) and result.last_attempt and result.last_attempt.process.exit_code == 1
        )
        if problem or (result.error and not is_lint):
            self._fail(result, names, problem)
        else:
            self.reviewed.update(names)

    def _fail(self, result: Result, names: Sequence[str], problem: str = "") -> None:
        if result.error:
            first_line, _, _ = result.error.message.partition("\n")
            problem = f"{result.status}: {first_line}"
        entries = [LeftOut(name, problem) for name in names]
        self.failed += entries
        if not result.error:
            self.unreadable += entries

    def _finding(self, entry: Json, paths: Sequence[str]) -> Finding:
        line, end_line = int(entry["line"]), int(entry.get("end_line", 0))
        return Finding(
            path=self._path_meant(entry.get("path", "").strip(), paths),
            line=line,
            end_line=end_line if end_line > line else None,
            severity=entry["severity"],
            message=entry["message"].strip() or "(no message)",
            suggestion=entry.get("suggestion") or None,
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

    def _add(self, finding: Finding, job: str) -> None:
        """Adds a finding. Of two that say the same about the same lines, the more severe stays."""
        words = " ".join(finding.message.casefold().split()).rstrip(".")
        # Findings without a path are kept apart by job, since they may be about different files.
        origin = "" if finding.path else job
        key = (finding.path or "", finding.line, finding.last_line, words, origin)
        if key not in self._findings or finding.rank > self._findings[key].rank:
            self._findings[key] = finding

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


def _without_nulls(entry: Json) -> Json:
    if not isinstance(entry, dict):
        return entry
    return {key: value for key, value in entry.items() if value is not None}


def _has_findings(result: Result) -> bool:
    is_single = result.is_job or result.kind in (Kind.STEPS, Kind.PLAN)
    output = output_of(result, as_stored) if is_single else None
    return isinstance(output, dict) and isinstance(output.get("findings"), list)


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
