"""Secrets, and how they are kept out of text, JSON and streams."""

import base64
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from urllib.parse import quote, quote_plus

from ci_parallel.core.text import to_bytes, to_utf8
from ci_parallel.core.values import Json, to_text
from ci_parallel.system.substrings import SubstringSet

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
        # Every spelling of every secret.
        self.spellings = SubstringSet()
        self._known: set[str] = set()
        # Each spelling as it looks once it has been written into a JSON string.
        self._in_json = SubstringSet()

    @property
    def longest(self) -> int:
        return self.spellings.longest

    def add(self, value: str) -> None:
        value = value.strip()
        if not value or value in self._known:
            return
        self._known.add(value)
        for text in set(_spellings(value)):
            self.spellings.add(to_bytes(text))
            self._in_json.add(to_utf8(json.dumps(text, ensure_ascii=False)[1:-1]))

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
        if not self.spellings:
            return text
        data = to_bytes(text)
        spans = _merged(self.spellings.find(data))
        return (
            _masked(data, spans, 0, len(data)).decode(errors="surrogateescape") if spans else text
        )

    def redact_part(self, data: bytes, start: int, end: int) -> bytes:
        """`data[start:end]`, in which a secret that the cut runs through is masked as well."""
        return _masked(data, _merged(self.spellings.find(data)), start, end)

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
        return self._in_json.occurs_in(encoded_json)

    def excerpt(self, text: str, length: int = 500, *, from_end: bool = False) -> str:
        """A short piece of a text on one line. Redacted first, so that no cut halves a secret."""
        reach = 4 * length + self.longest
        data = to_bytes(text[-reach:] if from_end else text[:reach])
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
        spellings = self._secrets.spellings
        if not spellings or not (chunk or self._held):
            return chunk
        data, covered = self._held + chunk, self._covered
        spans = _merged([*spellings.find(data), *([(0, covered)] if covered else [])])
        cut = len(data) if final else spellings.incomplete_from(data)
        start = spans.pop(0)[1] if covered else 0
        reached = max([start, *(end for begin, end in spans if begin < cut)])
        self._held, self._covered = data[cut:], max(0, reached - cut)
        return _masked(data, spans, start, cut)


def _merged(found: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    """The spans in order, with overlaps merged."""
    spans: list[tuple[int, int]] = []
    for start, end in sorted(found):
        if spans and start < spans[-1][1]:
            spans[-1] = (spans[-1][0], max(end, spans[-1][1]))
        else:
            spans.append((start, end))
    return spans


def _masked(data: bytes, spans: list[tuple[int, int]], start: int, end: int) -> bytes:
    pieces = []
    for begin, finish in spans:
        if begin < end and finish > start:
            pieces.append(data[start:begin])
            start = finish
    pieces.append(data[start:end])
    return MASK.encode().join(pieces)


def _spellings(value: str) -> Iterator[str]:
    raw = to_bytes(value)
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
