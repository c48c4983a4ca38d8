"""Finds many strings in bytes at once: whole, or as the pieces that a tool has cut them to."""

import re
import sys
from bisect import bisect_right, insort
from collections.abc import Iterator
from itertools import compress, count, pairwise
from typing import Literal

# For up to this many strings, one `bytes.find` for each beats the index.
_FEW = 32
_WORD_FORMATS: dict[int, Literal["B", "H", "I"]] = {1: "B", 2: "H", 4: "I"}
_PREFIX_BYTES = 4

CUT = "…".encode()
# What tools print in place of the text that they leave out. The last is from Python's unittest.
# Each pattern starts with a literal, which is found much faster than one of several alternatives.
_ELLIPSES = [re.compile(pattern) for pattern in (rb"\.\.\.\.*", CUT, rb"\[\d{1,9} chars\]")]
_UNFINISHED_ELLIPSIS = re.compile(rb"(?:\.\.?|\xe2\x80?|\[\d{0,9}(?: [chars]{0,5})?)\Z")
_LONGEST_ELLIPSIS = len("[123456789 chars]")
_SHORTEST_FRAGMENT = 6
# What a message calls a secret whose source is not known.
UNNAMED = "a secret"
# A word is shorter than the 12 characters that pytest keeps, so those are masked in any case.
_WORD = re.compile(rb"(?=.{,11}\Z)[ -/:-@_]*(?:[A-Z]?[a-z]*|[A-Z]*)[ -/:-@_]*")


class SubstringSet:
    """A set of byte strings to search for.

    The text is read as aligned words of 1, 2 or 4 bytes, which Python can look up at C speed.
    Wherever a string of at least 2 * width - 1 bytes occurs, one of its first `width` offsets is
    aligned, so the word at that offset gives it away. The Aho-Corasick libraries would have to
    rebuild their automaton for each added string, which is quadratic.
    """

    def __init__(self) -> None:
        self.longest = 0
        self._members: set[bytes] = set()
        self._sorted: list[bytes] = []
        self._prefixes: set[bytes] = set()
        # By width, then by word: the offset of the word in a string, and that string's length.
        self._words: dict[int, dict[int, set[tuple[int, int]]]] = {}

    def __bool__(self) -> bool:
        return bool(self._members)

    def add(self, member: bytes) -> None:
        if member in self._members:
            return
        self._members.add(member)
        insort(self._sorted, member)
        self._prefixes.update(member[:length] for length in range(1, _PREFIX_BYTES + 1))
        self.longest = max(self.longest, len(member))
        width = max(width for width in _WORD_FORMATS if 2 * width - 1 <= len(member))
        words = self._words.setdefault(width, {})
        for offset in range(width):
            word = int.from_bytes(member[offset : offset + width], sys.byteorder)
            words.setdefault(word, set()).add((offset, len(member)))

    def occurs_in(self, data: bytes) -> bool:
        if len(self._sorted) <= _FEW:
            return bool(self._sorted) and any(map(data.__contains__, self._sorted))
        return any(self._find_by_words(data))

    def find(self, data: bytes) -> Iterator[tuple[int, int]]:
        """The start and end of every occurrence, overlapping ones too, in no particular order."""
        if len(self._sorted) > _FEW:
            yield from self._find_by_words(data)
            return
        for member in self._sorted:
            start = -1
            while (start := data.find(member, start + 1)) >= 0:
                yield start, start + len(member)

    def incomplete_from(self, data: bytes) -> int:
        """Where the longest ending starts that more data could turn into an occurrence."""
        for start in range(max(0, len(data) - self.longest + 1), len(data)):
            if data[start : start + _PREFIX_BYTES] in self._prefixes:
                ending = data[start:]
                after = bisect_right(self._sorted, ending)
                if after < len(self._sorted) and self._sorted[after].startswith(ending):
                    return start
        return len(data)

    def _find_by_words(self, data: bytes) -> Iterator[tuple[int, int]]:
        for width, known in list(self._words.items()):  # another thread may add a string
            words = memoryview(data)[: len(data) - len(data) % width].cast(_WORD_FORMATS[width])
            for number in compress(count(), map(known.__contains__, words)):
                for offset, length in tuple(known[words[number]]):
                    start = number * width - offset
                    end = start + length
                    if start >= 0 and end <= len(data) and data[start:end] in self._members:
                        yield start, end


class Fragments:
    """Finds what is left of a secret that a tool has shortened, as in `'Zq81Lm...Ue4Oi7'`.

    A fragment is a secret's start before an ellipsis, its end after one, or a part between two.
    The bytes next to the ellipsis must be from a private part of the secret. That spares a common
    prefix, and it settles nearly every ellipsis with one look-up on each side.
    """

    def __init__(self, spellings: SubstringSet) -> None:
        self._spellings = spellings
        self._backwards = SubstringSet()
        # By each run of `_SHORTEST_FRAGMENT` bytes in a private part: what the secret is called.
        self._sources: dict[bytes, str] = {}

    def add(self, private_part: bytes, source: str) -> None:
        # With a byte to spare, the whole part counts as an incomplete one too.
        self._backwards.add(private_part[::-1] + b"\0")
        self._sources.update(dict.fromkeys(_runs_in(private_part), source))

    def source_of(self, fragment: bytes) -> str:
        return next(filter(None, map(self._sources.get, _runs_in(fragment))), UNNAMED)

    def find(self, data: bytes, before: bytes = b"") -> Iterator[tuple[int, int]]:
        """The span of every fragment. `before` may hold the ellipsis that one follows."""
        text = before + data
        ellipses = _ellipses_in(text) if self._sources else []
        for (start, end), (following, _) in pairwise([*ellipses, (-1, -1)]):
            spans = []
            if text[start - _SHORTEST_FRAGMENT : start] in self._sources:
                spans.append((self._start_before(text, start), start))
            if text[end : end + _SHORTEST_FRAGMENT] in self._sources:
                spans.append((end, self._end_after(text, end)))
                # pytest's summary shortens a message that is shortened already.
                if 0 < following - end <= self._backwards.longest and all(
                    run in self._sources for run in _runs_in(text[end:following])
                ):
                    spans.append((end, following))
            for first, last in spans:
                is_long = last - first >= _SHORTEST_FRAGMENT
                if is_long and first >= len(before) and not _WORD.fullmatch(text[first:last]):
                    yield first - len(before), last - len(before)

    def may_be_in(self, encoded_json: bytes) -> bool:
        for start, end in _ellipses_in(encoded_json) if self._sources else ():
            left = encoded_json[max(0, start - _SHORTEST_FRAGMENT) : start]
            right = encoded_json[end : end + _SHORTEST_FRAGMENT]
            if left in self._sources or right in self._sources or b"\\" in left + right:
                return True
        return False

    def incomplete_from(self, data: bytes, before: bytes) -> int:
        """Where a fragment may start whose ellipsis or end is still to come.

        The start of a secret with nothing after it is left to the spellings, which hold it back.
        """
        text = before + data
        starts = [len(text)]
        unfinished = _UNFINISHED_ELLIPSIS.search(text, max(0, len(text) - _LONGEST_ELLIPSIS))
        if unfinished and text[: unfinished.start()][-_SHORTEST_FRAGMENT:] in self._sources:
            starts.append(self._start_before(text, unfinished.start()))
        reach = self._backwards.longest + 2 * _LONGEST_ELLIPSIS
        for _, end in _ellipses_in(text, max(text.rfind(b"\n") + 1, len(text) - reach)):
            run = text[end : end + _SHORTEST_FRAGMENT]
            if end >= len(before) and (len(run) < _SHORTEST_FRAGMENT or run in self._sources):
                starts.append(end)
        return max(0, min(starts) - len(before))

    def _start_before(self, text: bytes, end: int) -> int:
        start = max(0, end - self._spellings.longest)
        return start + self._spellings.incomplete_from(text[start:end])

    def _end_after(self, text: bytes, start: int) -> int:
        following = text[start : start + self._backwards.longest]
        return start + len(following) - self._backwards.incomplete_from(following[::-1])


def _ellipses_in(data: bytes, start: int = 0) -> list[tuple[int, int]]:
    return sorted(match.span() for pattern in _ELLIPSES for match in pattern.finditer(data, start))


def _runs_in(data: bytes) -> Iterator[bytes]:
    starts = range(len(data) - _SHORTEST_FRAGMENT + 1)
    return (data[start : start + _SHORTEST_FRAGMENT] for start in starts)
