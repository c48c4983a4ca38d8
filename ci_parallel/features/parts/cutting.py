"""Cuts a text into parts at places that depend on its content, so that an edit changes few of them.

Filling each part to the limit would move every later cut after an insertion. Here each possible cut
has a rank, which comes from the text that follows it, and a range that is too long is cut at its
best one.
"""

import io
import re
from bisect import bisect
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING
from zlib import crc32

from ci_parallel.core.results import Joints
from ci_parallel.core.text import to_bytes

if TYPE_CHECKING:
    from markdown_it import MarkdownIt

_BYTE_ORDER_MARK = "\ufeff"
_FRONT_MATTER_ENDS = {"---": ("---", "..."), "+++": ("+++",)}
_CUTTABLE_BLOCKS = ("paragraph_open", "code_block", "html_block")
# The parser does not look into HTML or indented code, where other dialects have fences and tables.
_HIDDEN_BLOCK = re.compile(
    r"```|~~~|<(table|pre|script|style)|^[ \t|:]*-[ \t:-]*\|[ \t|:-]*\r?$", re.I | re.M
)
_WHOLE_ELEMENTS = ("pre", "table")
_FENCE = re.compile(r"^[ \t]*(```|~~~)", re.M)
_VERBATIM_HTML = re.compile(r"\s*<(!--|(pre|script|style|textarea)\b)", re.I)
_BELOW_HEADINGS = 7

# The lines before which a text may be cut, each with the level of its heading. A lower tier is used
# only within what the higher ones have left too long.
Tier = Mapping[int, int]


def cut(text: str, most: int, *, is_markdown: bool) -> tuple[list[str], Joints]:
    """Returns parts of up to `most` characters, except where there is no place to cut.

    Models drop the white space at the ends of a reply, so that is kept in the joints.
    """
    has_crlf = 0 < text.count("\r\n") == text.count("\r") == text.count("\n")
    text = text.replace("\r\n", "\n") if has_crlf else text
    mark = _BYTE_ORDER_MARK if text.startswith(_BYTE_ORDER_MARK) else ""
    text = text.removeprefix(mark)
    # `splitlines` would also split at characters that Markdown does not count as line breaks.
    lines = io.StringIO(text, newline="").readlines()
    cuts = _Cuts(lines, most)
    if cuts.has_long_range:
        by_line = dict.fromkeys(range(len(lines)), _BELOW_HEADINGS)
        for tier in _markdown_tiers(lines) if is_markdown else [by_line]:
            cuts.add_from(tier)
    spans = list(cuts.spans())
    edges = [0, *(edge for span in spans for edge in span), len(text)]
    separators = [text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True)]
    separators[0] = mark + separators[0]
    return [text[start:end] for start, end in spans], Joints(tuple(separators), has_crlf)


class _Cuts:
    """The numbers of the lines at which parts start, and then the number of lines."""

    def __init__(self, lines: Sequence[str], most: int) -> None:
        self._lines = lines
        self._most = most
        self._starts = [0, *accumulate(map(len, lines))]
        # For each line: where the text before it ends, without white space.
        lengths = zip(self._starts, map(len, map(str.rstrip, lines)), strict=False)
        ends = (start + length if length else 0 for start, length in lengths)
        self._ends = [0, *accumulate(ends, max)]
        first = next((number for number, line in enumerate(lines) if line.strip()), len(lines))
        self._chosen = sorted({first, len(lines)})

    @property
    def has_long_range(self) -> bool:
        return any(self._size(*span) > self._most for span in pairwise(self._chosen))

    def spans(self) -> Iterator[tuple[int, int]]:
        return ((self._starts[first], self._ends[end]) for first, end in pairwise(self._chosen))

    def add_from(self, tier: Tier) -> None:
        if not self.has_long_range:
            return
        places = [number for number in sorted(tier) if self._lines[number].strip()]
        ranks = [tier[place] << 32 | self._hash_at(place) for place in places]
        # A block that is too long by itself is set apart first, or all around it would be cut too.
        blocks = pairwise(sorted({*self._chosen, *places}))
        too_long = (edge for span in blocks if self._size(*span) > self._most for edge in span)
        chosen = {*self._chosen, *too_long}
        ranges = list(pairwise(sorted(chosen)))
        while ranges:
            first, end = ranges.pop()
            if self._size(first, end) > self._most and (allowed := self._among(places, first, end)):
                best = places[_index_of_least(ranks, allowed)]
                chosen.add(best)
                ranges += [(first, best), (best, end)]
        self._chosen = sorted(chosen)

    def _among(self, places: Sequence[int], first: int, end: int) -> range:
        """The indexes of the places within a range.

        A short part lacks context, so those near its ends are left out if there are others.
        """
        low, high, least = bisect(places, first), bisect(places, end - 1), self._most // 4
        start = bisect(places, least, low, high, key=lambda place: self._size(first, place))
        stop = bisect(places, -least, low, high, key=lambda place: -self._size(place, end))
        return range(start, stop) or range(low, high)

    def _hash_at(self, place: int) -> int:
        """It takes two lines, since many blocks start alike."""
        return crc32(to_bytes("".join(self._lines[place : place + 2])))

    def _size(self, first: int, end: int) -> int:
        return self._ends[end] - self._starts[first]


def _index_of_least(ranks: list[int], among: range) -> int:
    """Of equals it takes one near the middle, or equal lines would take quadratic time."""
    middle = among[len(among) // 2]
    least_after = min(ranks[middle : among.stop])
    least = min(ranks[among.start : middle], default=least_after)
    return (
        ranks.index(least, among.start) if least < least_after else ranks.index(least_after, middle)
    )


def _markdown_tiers(lines: Sequence[str]) -> list[Tier]:
    """Outer blocks come before inner ones, such as a list's items, and single lines come last."""
    skipped = _front_matter_lines(lines)
    tokens = _block_parser().parse("\n" * skipped + "".join(lines[skipped:]))
    # By depth, and by whether the block follows a heading, which should stay with it.
    blocks: dict[tuple[int, bool], dict[int, int]] = defaultdict(dict)
    single_lines: dict[int, int] = {}
    follows_heading, whole_until = False, 0
    closing_lines = {
        name: [number for number, line in enumerate(lines) if f"</{name}>" in line]
        for name in _WHOLE_ELEMENTS
    }
    for token in tokens:
        if token.map and token.type != "inline" and token.map[0] >= whole_until:
            first, end = token.map
            is_heading = token.type == "heading_open"
            level = int(token.tag[1]) if is_heading else _BELOW_HEADINGS
            blocks[token.level, follows_heading][first] = level
            follows_heading = is_heading
            if token.type == "table_open":
                whole_until = end
            elif token.type == "html_block" and (name := _left_open(token.content)):
                # The parser ends most HTML at a blank line, even within such an element.
                closing = closing_lines[name]
                if (index := bisect(closing, end - 1)) < len(closing):
                    whole_until = closing[index] + 1
            elif token.type in _CUTTABLE_BLOCKS and not _HIDDEN_BLOCK.search(token.content):
                single_lines |= dict.fromkeys(range(first, end), _BELOW_HEADINGS)
    return [*(blocks[key] for key in sorted(blocks)), single_lines]


def _left_open(html: str) -> str | None:
    names = (name for name in _WHOLE_ELEMENTS if html.rfind(f"<{name}") > html.rfind(f"</{name}>"))
    return next(names, None)


def _block_parser() -> "MarkdownIt":
    # Only a plan with `parts` should wait for these imports.
    from markdown_it import MarkdownIt
    from markdown_it.rules_block import StateBlock, html_block

    def html_up_to_a_fence(state: StateBlock, first: int, end: int, silent: bool) -> bool:
        """CommonMark takes a fence directly below `<details>` for HTML, but MDX does not."""
        if not html_block(state, first, end, silent):
            return False
        token = state.tokens[-1]
        if not _VERBATIM_HTML.match(token.content) and (fence := _FENCE.search(token.content)):
            token.content = token.content[: fence.start()]
            state.line = first + token.content.count("\n")
            token.map = [first, state.line]
        return True

    parser = MarkdownIt("commonmark", {"inline_definitions": True}).enable("table")
    # The original rule stays, since it also tells where HTML ends a paragraph.
    parser.block.ruler.before("html_block", "html_up_to_a_fence", html_up_to_a_fence)
    return parser.disable("inline")


def _front_matter_lines(lines: Sequence[str]) -> int:
    ends = _FRONT_MATTER_ENDS.get(lines[0].rstrip(), ())
    closing = (number for number in range(1, len(lines)) if lines[number].rstrip() in ends)
    return next(closing, -1) + 1 if ends else 0
