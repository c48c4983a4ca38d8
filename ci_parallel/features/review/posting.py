"""Decides what a review says and where, and posts it exactly once."""

from __future__ import annotations

import asyncio
import os
import re
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial

from msgspec import Struct

from ci_parallel.core.attempts import LeftOut
from ci_parallel.core.errors import StepError
from ci_parallel.core.results import Finding
from ci_parallel.core.values import Json
from ci_parallel.features.review.api import PullRequestApi, RejectedError
from ci_parallel.features.review.markers import (
    Marker,
    finding_marker,
    markers_in,
    positions_of_new,
    short_hash,
    with_markers,
)
from ci_parallel.features.review.patches import parse_hunks
from ci_parallel.github.summary import code_span, fenced, prose
from ci_parallel.report.wording import count_findings, describe_omissions

# GitHub allows 65,536 characters. The rest is for the heading.
_LONGEST_BODY = 60_000
_LONGEST_MESSAGE = 6_000
_LONGEST_SUGGESTION = 20_000

# A review with many more has made GitHub time out. The rest go into the body.
_MOST_COMMENTS = 30
# After a 5xx, GitHub may still create the review. These are the waits before each look for it.
_LOOK_AFTER_SECONDS = (1, 3)
_TRIES = 3
# GitHub's words for why it takes no review at all: a forced push has removed the commit, or the
# account has a pending review, which may be a person's and so is not ours to delete.
_NO_REVIEW = re.compile("commit|pending review", re.IGNORECASE)

# Reads a file's lines at the pull request's head, by line number, as far as they are available.
ReadLines = Callable[[str], Awaitable[Mapping[int, str]]]


class PublicReview(Struct, frozen=True):
    """A review as it may be posted, with secrets masked and paths from the repository's root."""

    findings: Sequence[Finding]
    failed: Sequence[LeftOut]
    left_out: Sequence[LeftOut]
    # Nothing was reviewed.
    is_void: bool
    # How many findings `only` hides.
    hidden: int | None
    # None if the step has no `summary`.
    summary: str | None

    def heading(self, repeated: int = 0) -> str:
        is_void = self.is_void and not self.findings
        heading = "nothing was reviewed" if is_void else count_findings(self.findings)
        if repeated:
            heading += f", of which {repeated:,} reported before"
        unreviewed = 0 if is_void else len(self.failed) + len(self.left_out)
        return f"ci-parallel: {heading}{describe_omissions(self.hidden, unreviewed)}"


class Reviewer:
    """Posts the findings that are new to the pull request, as comments where it can."""

    def __init__(
        self,
        api: PullRequestApi,
        head: str,
        author: str,
        read_lines: ReadLines,
        warn: Callable[[str], None],
    ) -> None:
        """`author` tells our findings from those that another step has posted."""
        self._author = author
        self._api = api
        self._head = head
        self._read_lines = read_lines
        self._warn = warn
        # By path and line number: the line's text, and which hunk of the diff it is in.
        self._texts: dict[str, Mapping[int, str]] = {}
        self._hunks: dict[str, dict[int, int]] = {}
        self._files_read: set[str] = set()
        # GitHub takes no review from us, so the findings go into the pull request's conversation.
        self._posts_remarks = False

    async def post(self, review: PublicReview) -> int | None:
        """Returns how many findings were new, or None if no review was posted. Raises StepError."""
        await self._read_diff()
        login = await self._api.own_login()
        remarks = _by(login, await self._api.remarks())
        posts = _by(
            login, [*await self._api.listed("reviews"), *await self._api.listed("comments")]
        )
        earlier = [word for post in (*posts, *remarks) for word in markers_in(post["body"])]
        if review.summary is not None:
            await self._post_summary(review, remarks)
        findings = sorted(review.findings, key=lambda finding: -finding.rank)
        markers = [await self._marker_of(finding) for finding in findings]
        new = [(findings[index], markers[index]) for index in positions_of_new(markers, earlier)]
        unreviewed = [
            # A failure is news on each push. That a binary is left out is news only once.
            *(
                _unreviewed_paragraph(file, short_hash(self._author, file.path, self._head))
                for file in review.failed
            ),
            *(_unreviewed_paragraph(file, short_hash(*file)) for file in review.left_out),
        ]
        if not new and all(paragraph.marker in earlier for paragraph in unreviewed):
            return None
        await self._post_new(review.heading(len(findings) - len(new)), new, unreviewed)
        return len(new)

    async def _post_summary(self, review: PublicReview, remarks: Sequence[Json]) -> None:
        marker, summary = short_hash(self._author, "summary"), review.summary or ""
        text = prose(summary[: _LONGEST_BODY // 2]) + "…" * (len(summary) > _LONGEST_BODY // 2)
        body = with_markers([marker], f"\n{text}\n\n{review.heading()}, at {self._head[:12]}")
        earlier = next((post for post in remarks if marker in markers_in(post["body"])), None)
        if earlier is None:
            await self._once(partial(self._api.create_remark, body), marker)
        elif earlier["body"] != body:
            await self._api.update_remark(earlier["id"], body)

    async def _post_new(
        self, heading: str, new: Sequence[tuple[Finding, Marker]], unreviewed: Sequence[Paragraph]
    ) -> None:
        inline = [pair for pair in new if self._hunk_of(pair[0], pair[0].line) is not None]
        inline = inline[:_MOST_COMMENTS]
        while True:
            others = [_finding_paragraph(*pair) for pair in new if pair not in inline]
            first, *rest = _split_into_bodies([*unreviewed, *others])
            try:
                await self._create(heading, first, [self._comment(*pair) for pair in inline])
                break
            except RejectedError as error:
                if self._posts_remarks:
                    raise
                # For a bad line, GitHub does not say which comment it rejects.
                self._posts_remarks = not inline or bool(_NO_REVIEW.search(str(error)))
                where = "one comment" if self._posts_remarks else "the review's body"
                self._warn(f"the findings go into {where}, and not on their lines: {error}")
                inline = []
        for body in rest:
            await self._create(f"{heading} (continued)", body, [])

    async def _read_diff(self) -> None:
        """Reads GitHub's own diff, since a comment must be within a hunk as GitHub sees it."""
        try:
            files = await self._api.listed("files")
        except RejectedError as error:
            self._warn(f"the findings go into the review's body, and not on their lines: {error}")
            return
        for file in files:
            lines = [
                (hunk_index, line.number, line.text)
                for hunk_index, hunk in enumerate(parse_hunks(file.get("patch") or ""))
                for line in hunk.lines
                if line.number
            ]
            self._hunks[file["filename"]] = {number: hunk_index for hunk_index, number, _ in lines}
            self._texts[file["filename"]] = {number: text for _, number, text in lines}

    async def _marker_of(self, finding: Finding) -> Marker:
        path, number = finding.path or "", finding.line
        # GitHub's diff is that of a later commit if there has been a push since the run began.
        if path and path not in self._files_read:
            self._files_read.add(path)
            self._texts[path] = await self._read_lines(path) or self._texts.get(path, {})
        texts = self._texts.get(path, {})
        return finding_marker(self._author, finding, texts.get(number), texts.get(number - 1))

    def _hunk_of(self, finding: Finding, line: int) -> int | None:
        return self._hunks.get(finding.path or "", {}).get(line)

    def _comment(self, finding: Finding, marker: Marker) -> dict[str, Json]:
        is_whole = self._hunk_of(finding, finding.line) == self._hunk_of(finding, finding.last_line)
        text = _comment_text(finding, can_commit=is_whole)
        comment = {"path": finding.path, "line": finding.line, "side": "RIGHT"}
        if is_whole and finding.end_line:
            comment |= {"start_line": finding.line, "start_side": "RIGHT", "line": finding.end_line}
        return {**comment, "body": with_markers([marker], text)}

    async def _create(
        self, heading: str, paragraphs: Sequence[Paragraph], comments: list[dict[str, Json]]
    ) -> None:
        """Creates one review, or a comment in its place."""
        nonce = os.urandom(8).hex()
        if self._posts_remarks:
            heading += f", at {self._head[:12]}"
        text = "\n\n".join([heading, *(paragraph.text for paragraph in paragraphs)])
        body = with_markers([nonce, *(paragraph.marker for paragraph in paragraphs)], text)
        # Without `event` it would stay pending, where nobody sees it.
        review = {"commit_id": self._head, "event": "COMMENT", "body": body, "comments": comments}
        if self._posts_remarks:
            await self._once(partial(self._api.create_remark, body), nonce)
        else:
            await self._once(partial(self._api.create_review, review), nonce)

    async def _once(self, create: Callable[[], Awaitable[None]], marker: str) -> None:
        """The post's marker shows whether a request that failed has created it anyway."""
        for tries_left in reversed(range(_TRIES)):
            try:
                await create()
                return
            except StepError as error:
                if error.transient and await self._exists(marker):
                    return
                if not (error.transient and tries_left):
                    raise

    async def _exists(self, marker: str) -> bool:
        for wait in _LOOK_AFTER_SECONDS:
            await asyncio.sleep(wait)
            posts = [*await self._api.listed("reviews"), *await self._api.remarks()]
            if any(marker in markers_in(post["body"]) for post in posts):
                return True
        return False


def _by(login: str, posts: Iterable[Json]) -> list[Json]:
    """If other accounts counted, anyone could silence a finding by copying its marker."""
    return [post for post in posts if post["user"] and post["user"]["login"] == login]


# The text of a review: its comments, and its body.


class Paragraph(Struct, frozen=True):
    """A paragraph of a review's body."""

    marker: str
    text: str


def _comment_text(finding: Finding, *, can_commit: bool) -> str:
    """`can_commit` says that the comment covers exactly the lines that the suggestion replaces."""
    return _with_suggestion(f"**{finding.severity}**:", finding, "suggestion" if can_commit else "")


def _finding_paragraph(finding: Finding, marker: Marker) -> Paragraph:
    start = f"**{finding.severity}** at {code_span(finding.place[-1000:])}:"
    return Paragraph(str(marker), _with_suggestion(start, finding, ""))


def _unreviewed_paragraph(left_out: LeftOut, marker: str) -> Paragraph:
    path, reason = (code_span(text[:1000]) for text in left_out)
    return Paragraph(marker, f"**Not reviewed:** {path}, {reason}")


def _split_into_bodies(paragraphs: Sequence[Paragraph]) -> Iterator[list[Paragraph]]:
    """Yields as few bodies as will hold all the paragraphs, and at least one."""
    body: list[Paragraph] = []
    size = 0
    for paragraph in paragraphs:
        length = len(paragraph.marker) + len(paragraph.text) + 3
        if size + length > _LONGEST_BODY:
            yield body
            body, size = [], 0
        body.append(paragraph)
        size += length
    yield body


def _with_suggestion(start: str, finding: Finding, language: str) -> str:
    message = finding.message
    if len(message) > _LONGEST_MESSAGE:
        message = message[:_LONGEST_MESSAGE] + "…"
    parts = [f"{start} {prose(message)}"]
    if finding.suggestion == "" and not language:
        parts.append("Suggestion: delete these lines.")
    elif finding.suggestion is not None and len(finding.suggestion) <= _LONGEST_SUGGESTION:
        parts.append(fenced(finding.suggestion, language))
    return "\n\n".join(parts)
