"""Secrets, and how they are kept out of text, JSON and streams."""

import base64
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import AnyStr
from urllib.parse import quote, quote_plus

from ci_parallel.core.values import Json, to_text

MASK = "***"

_SECRET_NAME = re.compile(r"TOKEN|SECRET|PASSWORD|_KEY$", re.IGNORECASE)
_SHORTEST_GUESSED = 8
# A shorter line of a secret, such as a lone brace, would mask half of all JSON.
_SHORTEST_LINE = 4
_BASE64_LINE = 76


class Secrets:
    def __init__(self) -> None:
        self.on_mask: Callable[[str], None] | None = None
        self.names: set[str] = set()
        self.needles: list[bytes] = []
        self.longest = 0
        self._known: set[str] = set()
        self._texts: list[str] = []
        # Each needle as it looks once it has been written into a JSON string.
        self._in_json: list[bytes] = []

    def add(self, value: str) -> None:
        value = value.strip()
        if not value or value in self._known:
            return
        self._known.add(value)
        self._texts = sorted({*self._texts, *_spellings(value)})
        self.needles = [_encode(text) for text in self._texts]
        self.longest = max(map(len, self.needles))
        self._in_json = sorted(
            {_encode(json.dumps(text, ensure_ascii=False)[1:-1]) for text in self._texts}
        )

    def add_mask(self, value: str) -> None:
        """A secret that a job has registered."""
        if self.on_mask and value.strip() not in self._known:
            self.on_mask(value)
        self.add(value)

    def add_from(self, variables: Mapping[str, Json]) -> None:
        """Add the variables that are declared secret, or whose names say that they are."""
        for name, value in variables.items():
            if name in self.names:
                self.add(to_text(value))
            elif _SECRET_NAME.search(name) and len(text := to_text(value)) >= _SHORTEST_GUESSED:
                self.add(text)

    def redact(self, text: str) -> str:
        spans = find_spans(text, self._texts)
        return masked(text, spans, MASK, 0, len(text)) if spans else text

    def redact_part(self, data: bytes, start: int, end: int) -> bytes:
        """`data[start:end]`, in which a secret that the cut runs through is masked as well."""
        return masked(data, find_spans(data, self.needles), MASK.encode(), start, end)

    def redact_data(self, value: Json) -> Json:
        if isinstance(value, str):
            return self.redact(value)
        if isinstance(value, dict):
            return {self.redact(str(key)): self.redact_data(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.redact_data(item) for item in value]
        if isinstance(value, bool) or value is None:
            return value
        text = self.redact(str(value))
        return value if text == str(value) else text

    def may_be_in(self, encoded_json: bytes) -> bool:
        """A quick test, to spare most records the slow walk of `redact_data`."""
        return any(map(encoded_json.__contains__, self._in_json))

    def excerpt(self, text: str, length: int = 500, *, from_end: bool = False) -> str:
        """A short piece of a text on one line. Redacted first, so that no cut halves a secret."""
        reach = 4 * length + self.longest
        data = _encode(text[-reach:] if from_end else text[:reach])
        start, end = (max(0, len(data) - length), len(data)) if from_end else (0, length)
        piece = " ".join(self.redact_part(data, start, end).decode(errors="ignore").split())
        if len(data) <= length:
            return piece
        return f"…{piece}" if from_end else f"{piece}…"


class StreamRedactor:
    """Redacts a stream, holding back only what could be the start of a secret."""

    def __init__(self, secrets: Secrets) -> None:
        self._secrets = secrets
        self._held = b""
        # How much of what is held belongs to a secret whose mask has been written already.
        self._covered = 0

    def feed(self, chunk: bytes, *, final: bool = False) -> bytes:
        needles = self._secrets.needles
        if not needles or not (chunk or self._held):
            return chunk
        data, covered = self._held + chunk, self._covered
        spans = find_spans(data, needles, [(0, covered)] if covered else [])
        cut = len(data) if final else min(_unfinished_from(data, needle) for needle in needles)
        start = spans.pop(0)[1] if covered else 0
        reached = max([start, *(end for begin, end in spans if begin < cut)])
        self._held, self._covered = data[cut:], max(0, reached - cut)
        return masked(data, spans, MASK.encode(), start, cut)


def find_spans(
    text: AnyStr, needles: Iterable[AnyStr], known: Iterable[tuple[int, int]] = ()
) -> list[tuple[int, int]]:
    """Where the needles are, in order, with overlaps merged."""
    found = list(known)
    for needle in needles:
        at = text.find(needle)
        while at >= 0:
            found.append((at, at + len(needle)))
            at = text.find(needle, at + 1)
    spans: list[tuple[int, int]] = []
    for start, end in sorted(found):
        if spans and start < spans[-1][1]:
            spans[-1] = (spans[-1][0], max(end, spans[-1][1]))
        else:
            spans.append((start, end))
    return spans


def masked(
    text: AnyStr, spans: list[tuple[int, int]], mask: AnyStr, start: int, end: int
) -> AnyStr:
    pieces = []
    for begin, finish in spans:
        if begin < end and finish > start:
            pieces += [text[start:begin], mask]
            start = finish
    pieces.append(text[start:end])
    return text[:0].join(pieces)


def _unfinished_from(data: bytes, needle: bytes) -> int:
    at = data.find(needle[0], max(0, len(data) - len(needle) + 1))
    while at >= 0 and not needle.startswith(data[at:]):
        at = data.find(needle[0], at + 1)
    return len(data) if at < 0 else at


def _encode(text: str) -> bytes:
    try:
        return text.encode(errors="surrogateescape")
    except UnicodeEncodeError:
        return text.encode(errors="replace")


def _spellings(value: str) -> Iterator[str]:
    raw = _encode(value)
    yield value
    yield from (line.strip() for line in value.splitlines() if len(line.strip()) >= _SHORTEST_LINE)
    yield from (quote(raw), quote(raw, safe=""), quote_plus(raw))
    for escaped in (json.dumps(value)[1:-1], json.dumps(value, ensure_ascii=False)[1:-1]):
        yield from (escaped, escaped.replace("/", "\\/"))
    # As our own messages and shown commands quote it.
    yield from (
        repr(value)[1:-1],
        value.replace("'", "'\\''"),
        re.sub(r'[\\"$`]', r"\\\g<0>", value),
    )
    yield from (text for text in _base64_spellings(raw) if len(text) >= _SHORTEST_GUESSED)


def _base64_spellings(raw: bytes) -> Iterator[str]:
    for data in (raw, raw + b"\n"):
        text = base64.b64encode(data).decode()
        yield text
        yield from (text[at : at + _BASE64_LINE] for at in range(0, len(text), _BASE64_LINE))
    # Inside a longer encoded text, only the characters that its neighbours do not touch are fixed.
    for shift, skipped in enumerate((0, 2, 3)):
        fixed = base64.b64encode(bytes(shift) + raw).decode()[skipped : (shift + len(raw)) * 4 // 3]
        yield from (fixed, fixed.replace("+", "-").replace("/", "_"))
