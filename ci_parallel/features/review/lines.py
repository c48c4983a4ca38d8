"""Moves findings between the head of a change and the checkout, and tells which are in the change.

A model is shown the head's lines. A linter reads the checkout, which for a pull request is a merge
with the base, so the same line may have another number there.
"""

import re
from pathlib import Path
from typing import NamedTuple

from ci_parallel.core.results import Finding
from ci_parallel.system.git.commands import ANY_CODE, Git

# With these, neither the user's settings nor any attribute changes what `git diff` prints.
AS_PLAIN_TEXT = ("--text", "--no-color", "--no-ext-diff", "--no-textconv", "--inter-hunk-context=0")
_HUNK_HEADER = re.compile(rb"^@@ -(\d+)(?:,(\d+))? \+(\d+)(?:,(\d+))? @@", re.MULTILINE)


class Edit(NamedTuple):
    """Lines that were replaced. An empty range starts at the line that follows it."""

    old: range
    new: range


class Moved(NamedTuple):
    finding: Finding
    # The lines that it has on the other side, which may be none.
    lines: range


class Comparison:
    """The differences between a commit and a later one, or else the workspace's files.

    Paths are relative to the workspace. Call `read` first. The methods raise StepError.
    """

    def __init__(self, git: Git, top: Path, prefix: str, *commits: str) -> None:
        """`prefix` is the workspace's path within the repository."""
        self._git = git
        self._top = top
        self._prefix = "" if prefix == "." else f"{prefix}/"
        self._new_commit = commits[-1]
        self._diff = ("diff", "--find-renames", "-l10000", f"--relative={self._prefix}", *commits)
        # The old path of each file that differs, by its new one, and the reverse.
        self._old_paths: dict[str, str] = {}
        self._new_paths: dict[str, str] = {}
        self._deleted: set[str] = set()
        self._edits: dict[str, list[Edit]] = {}
        self._lengths: dict[str, int] = {}

    async def read(self) -> None:
        listed = await self._git.run(self._top, *self._diff, "--name-status", "-z", "--")
        fields = iter(listed.names)
        for status in fields:
            old = next(fields)
            new = next(fields) if status.startswith("R") else old
            self._old_paths[new], self._new_paths[old] = old, new
            self._deleted |= {old} if status == "D" else set()

    def has_changed(self, path: str) -> bool:
        return path in self._old_paths

    def is_deleted(self, path: str) -> bool:
        return path in self._deleted

    async def touches(self, path: str, lines: range) -> bool:
        """Whether any of these new lines has changed, or is next to lines that were removed."""
        changed = (
            edit.new or range(edit.new.start - 1, edit.new.start + 1)
            for edit in await self._edits_of(path)
        )
        return any(_overlap(lines, other) for other in changed)

    async def new_length(self, path: str) -> int:
        """The number of lines that a file has in the later of two commits."""
        if path not in self._lengths:
            name = f"{self._new_commit}:{self._prefix}{path}"
            data = (await self._git.run(self._top, "cat-file", "-p", name, accepts=ANY_CODE)).stdout
            self._lengths[path] = data.removesuffix(b"\n").count(b"\n") + 1
        return self._lengths[path]

    async def to_old(self, finding: Finding) -> Moved:
        path = finding.path or ""
        edits = [Edit(edit.new, edit.old) for edit in await self._edits_of(path)]
        return _moved(finding._replace(path=self._old_paths.get(path, finding.path)), edits)

    async def to_new(self, finding: Finding) -> Moved:
        path = self._new_paths.get(finding.path or "")
        edits = await self._edits_of(path) if path else []
        return _moved(finding._replace(path=path or finding.path), edits)

    async def _edits_of(self, path: str) -> list[Edit]:
        if path in self._old_paths and path not in self._edits:
            paths = (f":(literal){self._prefix}{name}" for name in {path, self._old_paths[path]})
            options = (*AS_PLAIN_TEXT, "--unified=0", "--", *paths)
            diff = (await self._git.run(self._top, *self._diff, *options)).stdout
            self._edits[path] = [
                Edit(_lines(*header[:2]), _lines(*header[2:]))
                for header in _HUNK_HEADER.findall(diff)
            ]
        return self._edits.get(path, [])


def _lines(start: bytes, count: bytes) -> range:
    """For no lines, git gives the number of the line before."""
    size = int(count or 1)
    first = int(start) + (not size)
    return range(first, first + size)


def lines_of(finding: Finding) -> range:
    return range(finding.line, finding.last_line + 1)


def _overlap(first: range, second: range) -> bool:
    return max(first.start, second.start) < min(first.stop, second.stop)


def _moved(finding: Finding, edits: list[Edit]) -> Moved:
    own = lines_of(finding)
    lines = range(_counterpart(own[0], edits).start, _counterpart(own[-1], edits).stop)
    is_intact = len(lines) == len(own) and not any(_overlap(own, edit.old) for edit in edits)
    finding = finding._replace(
        line=lines.start,
        end_line=lines[-1] if len(lines) > 1 else None,
        # It would overwrite other code.
        suggestion=finding.suggestion if is_intact else None,
    )
    return Moved(finding, lines)


def _counterpart(line: int, edits: list[Edit]) -> range:
    shift = 0
    for edit in edits:
        if line in edit.old:
            return edit.new
        if line >= edit.old.stop:
            shift = edit.new.stop - edit.old.stop
    return range(line + shift, line + shift + 1)
