"""Decides what a review says and where, and posts it exactly once."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Mapping, Sequence

from msgspec import Struct

from ci_parallel.core.errors import StepError
from ci_parallel.core.findings import Finding
from ci_parallel.core.hunks import parse_hunks
from ci_parallel.core.results import LeftOut
from ci_parallel.core.values import Json
from ci_parallel.github.reviews import wording
from ci_parallel.github.reviews.api import PullRequestApi, RejectedError
from ci_parallel.github.reviews.markers import Marker, digest, marked, marker_of, unsaid, words_in
from ci_parallel.report.wording import count_findings

# A review with many more has made GitHub time out. The rest go into the body.
_MOST_COMMENTS = 30
# After a 5xx, GitHub may still create the review. These are the waits before each look for it.
_LOOK_AFTER_SECONDS = (1, 3)
_TRIES = 3

# By number: a file's lines at the head, as far as they can be had.
ReadLines = Callable[[str], Awaitable[Mapping[int, str]]]


class Report(Struct, frozen=True):
    """With secrets masked, and paths from the top of the repository."""

    findings: Sequence[Finding]
    failed: Sequence[LeftOut]
    left_out: Sequence[LeftOut]
    # Nothing was reviewed.
    is_void: bool


class Reviewer:
    def __init__(self, api: PullRequestApi, head: str, author: str, read_lines: ReadLines) -> None:
        """`author` tells our findings from those that another step has posted."""
        self._author = author
        self._api = api
        self._head = head
        self._read_lines = read_lines
        # By path and line number: the line's text, and which hunk of the diff it is in.
        self._texts: dict[str, dict[int, str]] = {}
        self._hunks: dict[str, dict[int, int]] = {}
        self._files_read: set[str] = set()

    async def post(self, report: Report) -> int | None:
        """How many findings were new. None if there was nothing new to say. Raises StepError."""
        await self._read_diff()
        said = await self._said_before()
        findings = sorted(report.findings, key=lambda one: -one.rank)
        markers = [await self._marker_of(finding) for finding in findings]
        new = [(findings[at], markers[at]) for at in unsaid(markers, said)]
        unreviewed = [
            # A failure is news on each push. That a binary is left out is news only once.
            *(
                wording.unreviewed_entry(one, digest(self._author, one.path, self._head))
                for one in report.failed
            ),
            *(wording.unreviewed_entry(one, digest(*one)) for one in report.left_out),
        ]
        if not new and all(entry.marker in said for entry in unreviewed):
            return None

        is_void = report.is_void and not findings
        heading = f"ci-parallel: {'nothing was reviewed' if is_void else count_findings(findings)}"
        if repeated := len(findings) - len(new):
            heading += f", of which {repeated:,} reported before"
        if unreviewed and not is_void:
            heading += f"; {len(unreviewed):,} not reviewed"
        inline = [one for one in new if self._hunk_of(one[0], one[0].line) is not None]
        inline = inline[:_MOST_COMMENTS]
        others = [wording.finding_entry(*one) for one in new if one not in inline]
        bodies = list(wording.in_bodies([*unreviewed, *others]))
        try:
            await self._create(heading, bodies[0], [self._comment(*one) for one in inline])
        except RejectedError:
            if not inline:
                raise
            # GitHub does not say which comment it rejects.
            entries = [wording.finding_entry(*one) for one in new]
            bodies = list(wording.in_bodies([*unreviewed, *entries]))
            await self._create(heading, bodies[0], [])
        for body in bodies[1:]:
            await self._create(f"{heading} (continued)", body, [])
        return len(new)

    async def _read_diff(self) -> None:
        """GitHub's own, since a comment must be within a hunk as it sees them."""
        for file in await self._api.listed("files"):
            lines = [
                (at, line.number, line.text)
                for at, hunk in enumerate(parse_hunks(file.get("patch") or ""))
                for line in hunk.lines
                if line.number
            ]
            self._hunks[file["filename"]] = {number: at for at, number, _ in lines}
            self._texts[file["filename"]] = {number: text for _, number, text in lines}

    async def _said_before(self) -> list[str]:
        """Only our own account counts, or anyone could silence a finding by copying its marker."""
        login = await self._api.own_login()

        def is_ours(user: Json) -> bool:
            return bool(user) and (user["login"] == login if login else user["type"] == "Bot")

        posts = [*await self._api.listed("reviews"), *await self._api.listed("comments")]
        return [word for one in posts if is_ours(one["user"]) for word in words_in(one["body"])]

    async def _marker_of(self, finding: Finding) -> Marker:
        path, number = finding.path or "", finding.line
        texts = self._texts.setdefault(path, {})
        if path and path not in self._files_read and not {number, number - 1 or 1} <= texts.keys():
            self._files_read.add(path)
            texts = self._texts[path] = {**await self._read_lines(path), **texts}
        return marker_of(self._author, finding, texts.get(number), texts.get(number - 1))

    def _hunk_of(self, finding: Finding, line: int) -> int | None:
        return self._hunks.get(finding.path or "", {}).get(line)

    def _comment(self, finding: Finding, marker: Marker) -> Json:
        is_whole = self._hunk_of(finding, finding.line) == self._hunk_of(finding, finding.last_line)
        text = wording.comment_text(finding, can_commit=is_whole)
        comment = {"path": finding.path, "line": finding.line, "side": "RIGHT"}
        if is_whole and finding.end_line:
            comment |= {"start_line": finding.line, "start_side": "RIGHT", "line": finding.end_line}
        return {**comment, "body": marked([marker], text)}

    async def _create(self, heading: str, entries: Sequence[wording.Entry], comments: Json) -> None:
        nonce = os.urandom(8).hex()
        text = "\n\n".join([heading, *(entry.text for entry in entries)])
        body = marked([nonce, *(entry.marker for entry in entries)], text)
        # Without `event` it would stay pending, where nobody sees it.
        review = {"commit_id": self._head, "event": "COMMENT", "body": body, "comments": comments}
        for tries_left in reversed(range(_TRIES)):
            try:
                await self._api.create_review(review)
                return
            except StepError as error:
                if error.transient and await self._exists(nonce):
                    return
                if not (error.transient and tries_left):
                    raise

    async def _exists(self, nonce: str) -> bool:
        for wait in _LOOK_AFTER_SECONDS:
            await asyncio.sleep(wait)
            if any(nonce in words_in(one["body"]) for one in await self._api.listed("reviews")):
                return True
        return False
