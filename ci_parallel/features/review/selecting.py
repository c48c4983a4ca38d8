"""Puts a review's findings on the lines of the commit that shows them, and applies `only`."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from msgspec import Struct

from ci_parallel.core.results import Finding
from ci_parallel.core.values import Json
from ci_parallel.features.review.gathering import Found, Review, without_duplicates
from ci_parallel.features.review.lines import Comparison, Moved, lines_of
from ci_parallel.system.git.commands import Git
from ci_parallel.system.git.ranges import Ancestry, Range, range_of_event

_NOT_CHECKED_OUT = "it read the checkout, which does not have the change"


class ShownFindings(Struct, frozen=True):
    """The findings that are shown, in the order of their files and lines."""

    at_head: list[Finding]
    in_checkout: list[Finding]
    hidden: int = 0

    @classmethod
    def of_all(cls, found: Iterable[Found]) -> "ShownFindings":
        """For a review with no change to compare with."""
        findings = without_duplicates(found)
        return cls(findings, findings)


class Selector:
    """The methods raise StepError."""

    def __init__(self, git: Git, top: Path, root: Path, github: Json) -> None:
        """`top` is that of the repository, and `root` the workspace."""
        self._git, self._top, self._root, self._github = git, top, root, github
        self._prefix = root.relative_to(top).as_posix()
        self._ancestry = Ancestry(git, top, may_fetch=True)

    async def select(
        self, review: Review, commits: Sequence[str] | None, only: str
    ) -> ShownFindings:
        """`commits` are a diff's start and head. Without them, the event's own are used."""
        if not commits:
            wanted = range_of_event(self._github)
            wanted = Range(None, wanted.head) if only == "all" else wanted
            commits = (await self._ancestry.compared(wanted))[:2]
        start, head = commits
        for commit in (head,) if only == "all" else commits:
            await self._ancestry.fetch(commit)
        is_checked_out = await self._ancestry.is_checked_out(head, self._github)
        if not is_checked_out:
            review.discount_checkout(_NOT_CHECKED_OUT, only_items=only == "all")
        change = Comparison(self._git, self._top, self._prefix, start, head)
        checkout = Comparison(self._git, self._top, self._prefix, head)
        if review.found and only != "all":
            await change.read()
        if review.found:
            await checkout.read()

        at_head, in_checkout, hidden = [], [], []
        for found in review.found:
            here = Moved(found.finding, lines_of(found.finding))
            old = here if found.is_at_head else await checkout.to_old(found.finding)
            new = await checkout.to_new(found.finding) if found.is_at_head else here
            if only == "all" or await self._is_in(change, found, old, only):
                at_head.append(found._replace(finding=_explained(old, found.finding)))
                in_checkout.append(found._replace(finding=(new if is_checked_out else old).finding))
            else:
                hidden.append(found._replace(finding=new.finding))
        shown = without_duplicates(at_head), without_duplicates(in_checkout)
        return ShownFindings(*shown, len(without_duplicates(hidden)))

    async def _is_in(self, change: Comparison, found: Found, at_head: Moved, only: str) -> bool:
        """A finding whose file or line cannot be found is shown, since only that may be wrong."""
        path = at_head.finding.path
        if path is None or path.startswith("../"):
            return True
        if not change.has_changed(path):
            return not os.path.isfile(self._root / path)
        if only == "changed-files" or found.is_whole_file or change.is_deleted(path):
            return True
        if await change.touches(path, at_head.lines):
            return True
        return found.is_at_head and at_head.finding.line > await change.new_length(path)


def _explained(at_head: Moved, original: Finding) -> Finding:
    if at_head.lines:
        return at_head.finding
    note = f" (on line {original.line} of the checkout, which the change's own commit lacks)"
    return at_head.finding._replace(message=original.message + note)
