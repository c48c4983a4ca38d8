"""Finds any of a growing set of byte strings, in time that does not grow with the set."""

import sys
from bisect import bisect_right, insort
from collections.abc import Iterator
from itertools import compress, count
from typing import Literal

# For up to this many strings, one `bytes.find` for each beats the index.
_FEW = 32
_WORD_FORMATS: dict[int, Literal["B", "H", "I"]] = {1: "B", 2: "H", 4: "I"}
_PREFIX_BYTES = 4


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
