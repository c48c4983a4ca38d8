"""Secrets, and how they are kept out of text, JSON and streams."""

import base64
import json
import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from urllib.parse import quote, quote_plus, unquote

from ci_parallel.core.merging import MASK
from ci_parallel.core.text import printable, to_bytes, to_utf8
from ci_parallel.core.values import Json, to_text
from ci_parallel.system.secret_detection import (
    PEM_START,
    SHORTEST_GUESSED,
    is_plain_word,
    looks_random,
    looks_secret,
    parts_of,
    private_parts,
    shapes_in,
)
from ci_parallel.system.substrings import CUT, UNNAMED, Fragments, SubstringSet

# Base64 is usually wrapped at 76, 64 or 60 characters.
SHORTEST_WRAPPED_LINE = 60
_LINE = rb"[\w+/-]{%d}" % SHORTEST_WRAPPED_LINE
# The break comes first in these patterns, so that the search skips from one to the next.
_BREAK = re.compile(rb"\n(?:(?<=%b\n)|(?<=%b\r\n))" % (_LINE, _LINE))
BREAK_IN_JSON = re.compile(rb"\\[rn](?<=%b..)" % _LINE)

# A shorter line of a secret, such as a lone brace, would mask half of all JSON.
_SHORTEST_LINE = 4
# The rest of a dummy key, such as `sk-1234567890`, is in ordinary text too.
_SHORTEST_MASKED_ALONE = 20
_BASE64_LINE = 76
_NEVER_ESCAPED = re.compile(r"[A-Za-z0-9_.-]+")
_MOST_WITH_ENCODINGS = 500
_LONGEST_SHAPE = 16 * 1024
_CONTEXT_BYTES = SHORTEST_WRAPPED_LINE + 1


class Secrets:
    """The values to mask. The set only grows."""

    def __init__(self, on_mask: Callable[[str], None] | None = None) -> None:
        """`on_mask` is told of each secret that a job registers."""
        self._on_mask = on_mask
        # The variables that are declared secret.
        self.names: set[str] = set()
        # Every spelling of every secret.
        self.spellings = SubstringSet()
        # Says which of some texts are in the repository, and so are no secret.
        self.committed_among: Callable[[Collection[str]], set[str]] = lambda texts: set()
        # The secrets in the order in which they became known, and whether to mask their encodings.
        self._known: dict[str, bool] = {}
        # Strings that may look secret but are not, such as those that are committed.
        self._public: set[str] = set()
        # By spelling: what a message calls the secret.
        self._sources: dict[bytes, str] = {}
        # Each spelling as it looks once it has been written into a JSON string.
        self._in_json = SubstringSet()
        self._fragments = Fragments(self.spellings)

    @property
    def longest(self) -> int:
        """How far from a position the text must be known to tell whether a secret covers it."""
        longest = self.spellings.longest
        return longest and longest + 2 * (longest // SHORTEST_WRAPPED_LINE + 1) + _CONTEXT_BYTES

    def add(self, value: str, source: str = UNNAMED, *, with_encodings: bool = True) -> None:
        value = value.strip()
        if not value or value in self._known:
            return
        self._known[value] = with_encodings
        for text in set(_spellings(value)) if with_encodings else (value,):
            self._add_spelling(text, source)
        for part in private_parts(value) if with_encodings else ():
            for text in set(_escaped_spellings(part)):
                self._fragments.add(to_bytes(text), source)
                # A cut within the common prefix leaves the private part whole.
                if len(part) >= _SHORTEST_MASKED_ALONE and looks_random(part):
                    self._add_spelling(text, source)
        for part in parts_of(value):
            self.add(part, source, with_encodings=with_encodings)

    def _add_spelling(self, text: str, source: str) -> None:
        if (spelling := to_bytes(text)) not in self._sources:
            self._sources[spelling] = source
            self.spellings.add(spelling)
            self._in_json.add(to_utf8(json.dumps(text, ensure_ascii=False)[1:-1]))

    def add_mask(self, value: str) -> None:
        """Adds a secret that a job has registered with `::add-mask::`."""
        if self._on_mask and value.strip() not in self._known:
            self._on_mask(value)
        self.add(value, "a value from ::add-mask::")

    def add_from(self, variables: Mapping[str, Json]) -> None:
        """Adds the variables that are declared secret or look it, and the secrets within others."""
        for name, value in variables.items():
            for secret in self._secrets_in(name, to_text(value).strip()):
                self.add(secret, f"the secret in {name}")

    def add_exported(self, variables: Mapping[str, Json]) -> None:
        """Adds the secrets in a job's $GITHUB_ENV, and passes the declared ones to `on_mask`.

        These variables reach later workflow steps, whose logs list them.
        """
        self.add_from(variables)
        for name in sorted(self.names.intersection(variables)):
            if self._on_mask and (value := to_text(variables[name]).strip()):
                self._on_mask(value)

    def add_from_file(self, file_name: str, variables: Iterable[tuple[str, str]]) -> None:
        """Like `add_from`, but skips committed values, such as those copied from a sample file."""
        sources = {
            secret: f"the secret in {name} of {file_name}"
            for name, value in variables
            for secret in self._secrets_in(name, value.strip())
        }
        for secret in self._uncommitted(sources):
            self.add(secret, sources[secret])

    def add_shapes(self, data: bytes, *, is_whole: bool = True) -> None:
        """Adds what has the shape of a secret in a text, such as a job's output."""
        shapes = shapes_in(data, is_whole=is_whole) if len(data) >= SHORTEST_GUESSED else {}
        for secret in self._uncommitted(shapes):
            # A listing can hold thousands of signed URLs, which nobody encodes again.
            with_encodings = self.count < _MOST_WITH_ENCODINGS
            for text in (secret, unquote(secret)):
                self.add(text, f"what looks like {shapes[secret]}", with_encodings=with_encodings)

    def _uncommitted(self, texts: Iterable[str]) -> list[str]:
        """Returns the strings that are neither in the repository nor known secrets already."""
        new = [text for text in texts if text and not (text in self._known or text in self._public)]
        if new:
            # Git searches line by line, so a text of several lines cannot be looked up.
            self._public |= self.committed_among({text for text in new if "\n" not in text})
        return [text for text in new if text not in self._public]

    def add_samples(self, text: str) -> None:
        """Marks whatever looks secret in the text as public, unless it is a known secret."""
        self._public.update(shapes_in(to_bytes(text), is_variable=True))

    def add_literal(self, value: str) -> None:
        """Marks a value as public, so that a variable with it is secret only if declared so."""
        self._public.add(value.strip())
        self.add_samples(value)

    def is_secret_variable(self, name: str, value: str) -> bool:
        """Whether the variable is declared secret, looks secret, or contains a known secret."""
        value = value.strip()
        if name in self.names or value in self._known or self._secrets_in(name, value):
            return True
        # A secret such as a user's name can be a part of PATH by chance.
        data = to_bytes(value)
        held = (data[start:end].decode(errors="replace") for start, end in self.find(data))
        return not name.endswith("PATH") and any(
            len(text) >= SHORTEST_GUESSED and not is_plain_word(text) for text in held
        )

    def _secrets_in(self, name: str, value: str) -> list[str]:
        if name in self.names:
            guesses = [value]
        elif value in self._public or len(value) < SHORTEST_GUESSED:
            return []
        else:
            guesses = [value] if looks_secret(name, value) else []
        # A URL's password is also printed by itself.
        shapes = shapes_in(to_bytes(value), is_variable=True)
        return guesses + [
            text
            for secret in shapes
            if secret not in self._public
            for text in (secret, unquote(secret))
        ]

    @property
    def count(self) -> int:
        return len(self._known)

    def added_after(self, count: int) -> "LateSecrets":
        """Returns the secrets that became known after the first `count`."""
        return LateSecrets(list(self._known.items())[count:])

    def find(self, data: bytes, before: bytes = b"") -> Iterator[tuple[int, int]]:
        """The span of every secret, also if it is shortened, or in base64 wrapped over lines."""
        yield from self.spellings.find(data)
        yield from self._fragments.find(data, before)
        unwrapped = Unwrapped(data, before)
        if unwrapped.has_breaks:
            for start, end in self.spellings.find(unwrapped.data):
                yield unwrapped.original_start(start), unwrapped.original_end(end)

    def sources_in(self, chunks: Iterable[bytes]) -> set[str]:
        """Returns a description of each secret in a stream, which does not give the secret away."""
        sources, ending = set[str](), b""
        for chunk in chunks if self.spellings else ():
            data = ending + chunk
            for found in {data[start:end] for start, end in self.find(data)}:
                sources.add(self._sources.get(found) or self._fragments.source_of(found))
            ending = data[-self.longest :]
        return sources

    def occur_in(self, chunks: Iterable[bytes]) -> bool:
        """Whether a stream has a secret, even in UTF-16 or UTF-32, which pad ASCII with NULs."""
        ending = b""
        for chunk in chunks if self.spellings else ():
            data = ending + chunk
            if any(self.find(data)) or (0 in data and any(self.find(data.replace(b"\0", b"")))):
                return True
            ending = data[-4 * self.longest :]
        return False

    def incomplete_from(self, data: bytes, before: bytes) -> int:
        """Where the longest ending starts that more data could turn into a secret."""
        skipped = max(0, len(data) - self.longest)
        before = (before + data[max(0, skipped - _CONTEXT_BYTES) : skipped])[-_CONTEXT_BYTES:]
        ending = data[skipped:]
        # A last carriage return may be the first half of a break.
        unwrapped = Unwrapped(ending + b"\n" if ending.endswith(b"\r") else ending, before)
        start = min(
            self.spellings.incomplete_from(ending), self._fragments.incomplete_from(ending, before)
        )
        if unwrapped.has_breaks:
            across = unwrapped.original_start(self.spellings.incomplete_from(unwrapped.data))
            start = min(start, across)
        return skipped + start

    def redact(self, text: str) -> str:
        """Masks every secret. If colour codes break one up, the text loses its colour codes."""
        if not self.spellings:
            return text
        text = self._redact_exact(text)
        plain = printable(text)
        return text if plain == text or (masked := self._redact_exact(plain)) == plain else masked

    def _redact_exact(self, text: str) -> str:
        data = to_bytes(text)
        spans = _merged(self.find(data))
        return (
            _masked(data, spans, 0, len(data)).decode(errors="surrogateescape") if spans else text
        )

    def redact_part(self, data: bytes, start: int, end: int) -> bytes:
        """Redacts `data[start:end]`, including any secret that lies only partly within it."""
        return _masked(data, _merged(self.find(data)), start, end)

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
        """Whether the JSON may hold a secret. This spares most records the slow `redact_data`."""
        if not self._known:
            return False
        if b"\\u001b" in encoded_json:  # colour codes may break one up
            return True
        return (
            self._in_json.occurs_in(encoded_json)
            or bool(BREAK_IN_JSON.search(encoded_json))
            or self._fragments.may_be_in(encoded_json)
        )

    def excerpt(self, text: str, length: int = 500, *, from_end: bool = False) -> str:
        """Shortens a string to one line. It is redacted first, so that no cut halves a secret."""
        if not self.spellings and len(text) <= length and text.isascii():
            return " ".join(text.split())
        reach = 4 * length + self.longest
        data = to_bytes(text[-reach:] if from_end else text[:reach])
        start, end = (max(0, len(data) - length), len(data)) if from_end else (0, length)
        piece = self.redact(self.redact_part(data, start, end).decode(errors="ignore"))
        piece = " ".join(piece.split())
        if len(data) <= length:
            return piece
        return f"…{piece}" if from_end else f"{piece}…"


class LateSecrets(Secrets):
    """Secrets that became known late, when a shortened label or message may hold part of one."""

    def __init__(self, values: Iterable[tuple[str, bool]]) -> None:
        super().__init__()
        self._backwards = SubstringSet()
        for value, with_encodings in values:
            self.add(value, with_encodings=with_encodings)
            self._backwards.add(to_bytes(value)[::-1])

    def redact_cuts(self, text: str) -> str:
        """Masks the start of a secret before a `…`, and the end of one after it.

        These cuts are our own and in no answer, so it masks more readily than `Fragments` does.
        """
        pieces = to_bytes(text).split(CUT)
        for index, piece in enumerate(pieces):
            start = len(piece) - self._backwards.incomplete_from(piece[::-1]) if index else 0
            end = self.spellings.incomplete_from(piece) if index < len(pieces) - 1 else len(piece)
            spans = [(0, start), (end, len(piece))]
            long = (span for span in spans if span[1] - span[0] >= _SHORTEST_LINE)
            pieces[index] = _masked(piece, _merged(long), 0, len(piece))
        return CUT.join(pieces).decode(errors="surrogateescape")


class ShapeWatcher:
    """Adds what has the shape of a secret in a stream, wherever that is cut into chunks."""

    def __init__(self, secrets: Secrets) -> None:
        self._secrets = secrets
        self._ending = b""

    def feed(self, chunk: bytes, *, final: bool = False) -> None:
        if not (chunk or (final and self._ending)):
            return
        data = self._ending + chunk
        self._secrets.add_shapes(data, is_whole=final)
        ending = data[-_LONGEST_SHAPE:]
        key_start = ending.rfind(PEM_START)
        is_within_key = key_start > ending.rfind(b"-----END ")
        self._ending = ending[key_start if is_within_key else ending.rfind(b"\n") + 1 :]


class StreamRedactor:
    """Redacts a stream, holding back only what could be the start of a secret."""

    def __init__(self, secrets: Secrets) -> None:
        self._secrets = secrets
        self._held = b""
        # The last bytes that came before the held ones.
        self._before = b""
        # How much of what is held belongs to a secret whose mask has been written already.
        self._covered = 0

    def feed(self, chunk: bytes, *, final: bool = False) -> bytes:
        secrets, before = self._secrets, self._before
        if not secrets.spellings or not (chunk or self._held):
            return chunk
        data, covered = self._held + chunk, self._covered
        spans = _merged([*secrets.find(data, before), *([(0, covered)] if covered else [])])
        cut = len(data) if final else secrets.incomplete_from(data, before)
        start = spans.pop(0)[1] if covered else 0
        reached = max([start, *(end for begin, end in spans if begin < cut)])
        self._held, self._covered = data[cut:], max(0, reached - cut)
        self._before = (before + data[max(0, cut - _CONTEXT_BYTES) : cut])[-_CONTEXT_BYTES:]
        return _masked(data, spans, start, cut)


class Unwrapped:
    """Data without the line breaks that `base64` adds, and a map back to the original."""

    def __init__(self, original: bytes, before: bytes = b"") -> None:
        """`before` is what came just before `original` in a stream."""
        # The positions of the removed bytes: in the original, and in `data`.
        self._removed: list[int] = []
        if b"\n" in original:
            for match in _BREAK.finditer(before + original, len(before)):
                position = match.start() - len(before)
                if position and original[position - 1] == ord("\r"):
                    self._removed.append(position - 1)
                self._removed.append(position)
        self._gaps = [position - number for number, position in enumerate(self._removed)]
        starts = [0, *(position + 1 for position in self._removed)]
        ends = [*self._removed, len(original)]
        self.data = b"".join(original[start:end] for start, end in zip(starts, ends, strict=True))

    @property
    def has_breaks(self) -> bool:
        return bool(self._removed)

    def original_start(self, start: int) -> int:
        return start + bisect_right(self._gaps, start)

    def original_end(self, end: int) -> int:
        return end + bisect_left(self._gaps, end)


def _merged(unordered: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    """The spans in order, with overlaps merged."""
    spans: list[tuple[int, int]] = []
    for start, end in sorted(unordered):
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
    """Yields the forms in which a secret may be printed: whole, by line, escaped or encoded."""
    yield from _escaped_spellings(value)
    yield from (line.strip() for line in value.splitlines() if len(line.strip()) >= _SHORTEST_LINE)
    encoded = _base64_spellings(to_bytes(value))
    yield from (text for text in encoded if len(text) >= SHORTEST_GUESSED)


def _escaped_spellings(value: str) -> Iterator[str]:
    yield value
    if _NEVER_ESCAPED.fullmatch(value):
        return
    raw = to_bytes(value)
    yield from (quote(raw), quote(raw, safe=""), quote_plus(raw))
    for escaped in (json.dumps(value)[1:-1], json.dumps(value, ensure_ascii=False)[1:-1]):
        yield from (escaped, escaped.replace("/", "\\/"))
    # XML and HTML, such as a test report, escape it like this.
    in_markup = value.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    in_attribute = in_markup.replace('"', "&quot;")
    yield from (in_markup, in_attribute, in_attribute.replace("'", "&#x27;"))
    # Our own messages and shown commands quote it in these ways.
    yield from (
        repr(value)[1:-1],
        value.replace("'", "'\\''"),
        re.sub(r'[\\"$`]', r"\\\g<0>", value),
    )


def _base64_spellings(raw: bytes) -> Iterator[str]:
    for data in (raw, raw + b"\n"):
        text = base64.b64encode(data).decode()
        yield text
        yield from (
            text[start : start + _BASE64_LINE] for start in range(0, len(text), _BASE64_LINE)
        )
    # Inside a longer encoded text, only the characters that its neighbours do not touch are fixed.
    for shift, skipped in enumerate((0, 2, 3)):
        fixed = base64.b64encode(bytes(shift) + raw).decode()[skipped : (shift + len(raw)) * 4 // 3]
        yield from (fixed, fixed.replace("+", "-").replace("/", "_"))


def redacted(chunks: Iterable[bytes], secrets: Secrets) -> Iterator[bytes]:
    redactor = StreamRedactor(secrets)
    yield from map(redactor.feed, chunks)
    yield redactor.feed(b"", final=True)
