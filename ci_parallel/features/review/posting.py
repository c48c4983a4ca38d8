"""Decides what a review says and where, and posts it exactly once."""

from __future__ import annotations

import asyncio
import hashlib
import itertools
import os
import re
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from msgspec import Struct

from ci_parallel import __version__
from ci_parallel.core.attempts import LeftOut
from ci_parallel.core.errors import Code, StepError
from ci_parallel.core.results import Finding
from ci_parallel.core.values import Json, dumps, parse_json, to_text
from ci_parallel.features.review.diffs import parse_hunks
from ci_parallel.github.summary import code_span, fenced, prose
from ci_parallel.report.wording import count_findings
from ci_parallel.system.http.client import HttpClient
from ci_parallel.system.http.messages import HttpRequest, HttpResponse, checked_headers, retry_after
from ci_parallel.system.tasks import retrying

_PAGE = 100
_REQUEST_SECONDS = 60
_READ_RETRY_WAITS = (1, 3, 9)
_RATE_LIMIT_TRIES = 4
# GitHub asks for at least this where a secondary limit gives no time.
_RATE_LIMIT_SECONDS = 60
_LONGEST_WAIT = 600

_FIRST_LINE = re.compile(r"<!-- ci-parallel ([0-9a-f. ]+) -->")
# Leaves out white space, and whatever depends on the encoding.
_INSIGNIFICANT = re.compile(r"[^!-~]")

# GitHub allows 65,536 characters. The rest is for the heading.
_LONGEST_BODY = 60_000
_LONGEST_MESSAGE = 6_000
_LONGEST_SUGGESTION = 20_000

# A review with many more has made GitHub time out. The rest go into the body.
_MOST_COMMENTS = 30
# After a 5xx, GitHub may still create the review. These are the waits before each look for it.
_LOOK_AFTER_SECONDS = (1, 3)
_TRIES = 3

# Reads a file's lines at the pull request's head, by line number, as far as they are available.
ReadLines = Callable[[str], Awaitable[Mapping[int, str]]]


class PublicReview(Struct, frozen=True):
    """A review as it may be posted, with secrets masked and paths from the repository's root."""

    findings: Sequence[Finding]
    failed: Sequence[LeftOut]
    left_out: Sequence[LeftOut]
    # Nothing was reviewed.
    is_void: bool


class Reviewer:
    """Posts the findings that are new to the pull request, as comments where it can."""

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

    async def post(self, review: PublicReview) -> int | None:
        """Returns how many findings were new, or None if nothing was posted. Raises StepError."""
        await self._read_diff()
        earlier = await self._earlier_markers()
        findings = sorted(review.findings, key=lambda finding: -finding.rank)
        markers = [await self._marker_of(finding) for finding in findings]
        new = [(findings[index], markers[index]) for index in _positions_of_new(markers, earlier)]
        unreviewed = [
            # A failure is news on each push. That a binary is left out is news only once.
            *(
                _unreviewed_paragraph(file, _short_hash(self._author, file.path, self._head))
                for file in review.failed
            ),
            *(_unreviewed_paragraph(file, _short_hash(*file)) for file in review.left_out),
        ]
        if not new and all(paragraph.marker in earlier for paragraph in unreviewed):
            return None

        is_void = review.is_void and not findings
        heading = f"ci-parallel: {'nothing was reviewed' if is_void else count_findings(findings)}"
        if repeated := len(findings) - len(new):
            heading += f", of which {repeated:,} reported before"
        if unreviewed and not is_void:
            heading += f"; {len(unreviewed):,} not reviewed"
        inline = [
            (finding, marker)
            for finding, marker in new
            if self._hunk_of(finding, finding.line) is not None
        ]
        inline = inline[:_MOST_COMMENTS]
        others = [_finding_paragraph(*pair) for pair in new if pair not in inline]
        bodies = list(_split_into_bodies([*unreviewed, *others]))
        try:
            await self._create(heading, bodies[0], [self._comment(*pair) for pair in inline])
        except ReviewRejectedError:
            if not inline:
                raise
            # GitHub does not say which comment it rejects.
            paragraphs = [_finding_paragraph(*pair) for pair in new]
            bodies = list(_split_into_bodies([*unreviewed, *paragraphs]))
            await self._create(heading, bodies[0], [])
        for body in bodies[1:]:
            await self._create(f"{heading} (continued)", body, [])
        return len(new)

    async def _read_diff(self) -> None:
        """Reads GitHub's own diff, since a comment must be within a hunk as GitHub sees it."""
        for file in await self._api.listed("files"):
            lines = [
                (hunk_index, line.number, line.text)
                for hunk_index, hunk in enumerate(parse_hunks(file.get("patch") or ""))
                for line in hunk.lines
                if line.number
            ]
            self._hunks[file["filename"]] = {number: hunk_index for hunk_index, number, _ in lines}
            self._texts[file["filename"]] = {number: text for _, number, text in lines}

    async def _earlier_markers(self) -> list[str]:
        """Returns the markers that our own account has posted.

        If other accounts counted, anyone could silence a finding by copying its marker.
        """
        login = await self._api.own_login()

        def is_ours(user: Json) -> bool:
            return bool(user) and (user["login"] == login if login else user["type"] == "Bot")

        posts = [*await self._api.listed("reviews"), *await self._api.listed("comments")]
        return [
            word for post in posts if is_ours(post["user"]) for word in _markers_in(post["body"])
        ]

    async def _marker_of(self, finding: Finding) -> Marker:
        path, number = finding.path or "", finding.line
        texts = self._texts.setdefault(path, {})
        if path and path not in self._files_read and not {number, number - 1 or 1} <= texts.keys():
            self._files_read.add(path)
            texts = self._texts[path] = {**await self._read_lines(path), **texts}
        return _finding_marker(self._author, finding, texts.get(number), texts.get(number - 1))

    def _hunk_of(self, finding: Finding, line: int) -> int | None:
        return self._hunks.get(finding.path or "", {}).get(line)

    def _comment(self, finding: Finding, marker: Marker) -> dict[str, Json]:
        is_whole = self._hunk_of(finding, finding.line) == self._hunk_of(finding, finding.last_line)
        text = _comment_text(finding, can_commit=is_whole)
        comment = {"path": finding.path, "line": finding.line, "side": "RIGHT"}
        if is_whole and finding.end_line:
            comment |= {"start_line": finding.line, "start_side": "RIGHT", "line": finding.end_line}
        return {**comment, "body": _with_markers([marker], text)}

    async def _create(
        self, heading: str, paragraphs: Sequence[Paragraph], comments: list[dict[str, Json]]
    ) -> None:
        """Creates one review. Its nonce shows whether a failed request has created it anyway."""
        nonce = os.urandom(8).hex()
        text = "\n\n".join([heading, *(paragraph.text for paragraph in paragraphs)])
        body = _with_markers([nonce, *(paragraph.marker for paragraph in paragraphs)], text)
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
            if any(
                nonce in _markers_in(review["body"]) for review in await self._api.listed("reviews")
            ):
                return True
        return False


# The few calls to GitHub's REST API that a review needs.


class ForbiddenError(StepError):
    """The token may not do that."""


class ReviewRejectedError(StepError):
    """GitHub answered 422. For a review, that usually means a line that is not in its diff."""


class PullRequestApi:
    def __init__(
        self, http: HttpClient, url: str, token: str, repository: str, number: int
    ) -> None:
        self._http = http
        self._url = url.rstrip("/")
        self._path = f"/repos/{repository}/pulls/{number}"
        self._headers = checked_headers(
            {
                "authorization": f"Bearer {token}",
                "accept": "application/vnd.github+json",
                "content-type": "application/json",
                "user-agent": f"ci-parallel/{__version__}",
                "x-github-api-version": "2022-11-28",
            }
        )

    async def own_login(self) -> str | None:
        """Returns the token's account, or None for an app's token, which may not ask."""
        with suppress(ForbiddenError):
            return str((await self._get("/user"))["login"])
        return None

    async def listed(self, what: str) -> list[Json]:
        """The pull request's `files`, `reviews` or `comments`.

        Pages are asked for by number. A `Link` header could lead the token to another host.
        """
        entries: list[Json] = []
        for page in itertools.count(1):
            batch = await self._get(f"{self._path}/{what}?per_page={_PAGE}&page={page}")
            entries += batch
            if len(batch) < _PAGE:
                break
        return entries

    async def create_review(self, review: Mapping[str, Json]) -> None:
        """After a transient StepError, the review may or may not exist."""
        await self._send("POST", f"{self._path}/reviews", dumps(review))

    async def _get(self, path: str) -> Json:
        response = await retrying(lambda: self._send("GET", path), _READ_RETRY_WAITS)
        try:
            return parse_json(response.text)
        except ValueError:
            raise StepError(Code.BAD_REPLY, f"GitHub's answer to {path} is not JSON") from None

    async def _send(self, method: str, path: str, body: bytes | None = None) -> HttpResponse:
        request = HttpRequest(method, self._url + path, self._headers, body, follow_redirects=False)
        for tries_left in reversed(range(_RATE_LIMIT_TRIES)):
            response = await self._fetch(request)
            wait = _rate_limit_wait(response)
            if wait is None or wait > _LONGEST_WAIT or not tries_left:
                break
            await asyncio.sleep(wait)
        if response.status < 300:
            return response
        message = f"GitHub answered {response.status} to {method} {path}: {_message_in(response)}"
        if wait is None and response.status in (403, 404):
            raise ForbiddenError(Code.HTTP_STATUS, message)
        if response.status == 422:
            raise ReviewRejectedError(Code.HTTP_STATUS, message)
        raise StepError(Code.HTTP_STATUS, message, transient=response.status >= 500)

    async def _fetch(self, request: HttpRequest) -> HttpResponse:
        try:
            async with asyncio.timeout(_REQUEST_SECONDS):
                return await self._http.transport.fetch(request)
        except TimeoutError:
            message = f"GitHub gave no answer in {_REQUEST_SECONDS}s"
            raise StepError(Code.TIMEOUT, message, transient=True) from None


def _rate_limit_wait(response: HttpResponse) -> float | None:
    """Returns the seconds to wait if this is a rate limit, which GitHub reports as 403 or 429."""
    if response.status not in (403, 429):
        return None
    headers = response.headers
    if (wait := retry_after(headers)) is not None:
        return wait
    reset = headers.get("x-ratelimit-reset", "")
    if headers.get("x-ratelimit-remaining") == "0" and reset.isdecimal():
        return max(0, int(reset) - time.time()) + 1
    is_limit = response.status == 429 or "rate limit" in response.text.lower()
    return _RATE_LIMIT_SECONDS if is_limit else None


def _message_in(response: HttpResponse) -> str:
    with suppress(ValueError, LookupError, TypeError):
        body = parse_json(response.text)
        return "; ".join(map(to_text, [body["message"], *body.get("errors", ())]))
    return "(no message)"


# Hidden markers, by which a later run knows what has been said already.
#
# A finding is known by its file and the text of its line, since its number and its wording both
# change from push to push. Only the first line of a comment is read, and no model's text is there.


class Marker(NamedTuple):
    line: str
    # These two tell apart findings on lines with the same text.
    line_before: str
    message: str
    rank: int

    def __str__(self) -> str:
        return ".".join(map(str, self))


def _short_hash(*parts: str | None) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:10]


def _finding_marker(
    author: str, finding: Finding, line: str | None, line_before: str | None
) -> Marker:
    """`line` and `line_before` are the texts of those lines, or None if they cannot be read."""
    texts = [_INSIGNIFICANT.sub("", text or "") for text in (line, line_before)]
    place = f"line {finding.line}" if line is None else texts[0]
    return Marker(
        _short_hash(author, finding.path, place),
        _short_hash(texts[1]),
        _short_hash(finding.message),
        finding.rank,
    )


def _with_markers(words: Iterable[object], text: str) -> str:
    return f"<!-- ci-parallel {' '.join(map(str, words))} -->\n{text}"


def _markers_in(body: str | None) -> list[str]:
    match = _FIRST_LINE.match(body or "")
    return match[1].split() if match else []


def _positions_of_new(markers: Sequence[Marker], words: Iterable[str]) -> list[int]:
    """Returns the positions of the new markers. Each earlier one accounts for only one finding."""
    earlier: dict[str, list[Marker]] = {}
    for parts in (word.split(".") for word in words):
        if len(parts) == len(Marker._fields) and parts[3].isdecimal():
            earlier.setdefault(parts[0], []).append(
                Marker(parts[0], parts[1], parts[2], int(parts[3]))
            )
    tests: list[Callable[[Marker, Marker], bool]] = [
        lambda old, new: old.message == new.message and old.line_before == new.line_before,
        lambda old, new: old.message == new.message,
        # What is more severe than before may well be another finding.
        lambda old, new: old.line_before == new.line_before and old.rank >= new.rank,
        lambda old, new: old.rank >= new.rank,
    ]
    remaining = dict(enumerate(markers))
    for is_same in tests:
        for position, new in list(remaining.items()):
            candidates = earlier.get(new.line, [])
            if old := next((old for old in candidates if is_same(old, new)), None):
                candidates.remove(old)
                del remaining[position]
    return list(remaining)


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
    if finding.suggestion and len(finding.suggestion) <= _LONGEST_SUGGESTION:
        parts.append(fenced(finding.suggestion, language))
    return "\n\n".join(parts)
