"""A plan's regular expressions, searched under a time limit.

The `regex` library is slow to import, so a plan without a pattern or a schema must not import this.
"""

import re

import regex

from ci_parallel.core.bounds import TimeLimit
from ci_parallel.core.errors import Code, StepError
from ci_parallel.core.values import describe

_CHARACTERS_PER_SECOND = 5_000_000
# The `regex` package writes a repeat out as often as its minimum count, which takes memory.
_MOST_ELEMENTS = 1_100_000

_TOKEN = re.compile(
    r"""
      \\k<(?P<group>\w+)>
    | \\u\{(?P<code_point>[0-9A-Fa-f]{1,6})\}
    | \\c(?P<control>[A-Za-z])
    | \\[NpP]\{[^{}]*\}
    | \\.
    | \{(?=[0-9,])(?P<minimum>[0-9]*)(?:,[0-9]*)?\}
    | .
    """,
    re.VERBOSE | re.DOTALL,
)


class RegularExpression:
    """Accepts Python's syntax, and what JSON Schema takes from JavaScript's, such as `\\p{L}`."""

    def __init__(self, source: str) -> None:
        """Raises ValueError if the source is not a usable pattern."""
        self._source = source
        self._limit = TimeLimit()
        if _written_out_size(source) > _MOST_ELEMENTS:
            raise ValueError(f"its repeat counts multiply to more than {_MOST_ELEMENTS:,}")
        try:
            self._compiled = regex.compile(_TOKEN.sub(_translate, source), regex.VERSION0)
        except (regex.error, RecursionError, OverflowError, KeyError) as error:
            raise ValueError(str(error)) from None

    def search(self, text: str) -> bool:
        """Raises StepError when time runs out."""
        seconds = self._limit.seconds + len(text) / _CHARACTERS_PER_SECOND
        try:
            # The timeout counts every thread's processor time, so other threads must wait.
            return self._compiled.search(text, concurrent=False, timeout=seconds) is not None
        except (TimeoutError, MemoryError):
            self._limit.lower()
            raise StepError(
                Code.TIMEOUT,
                f"the regular expression {describe(self._source)} took too long on {len(text):,} "
                "characters; avoid a repeat that can match the same text in several ways, "
                "such as (a|aa)+ or .*.*",
            ) from None


def _translate(token: re.Match[str]) -> str:
    """Rewrite one token of a pattern in the syntax of the `regex` library."""
    if token["group"]:
        return f"(?P={token['group']})"
    if token["code_point"]:
        return f"\\U{token['code_point']:0>8}"
    if token["control"]:
        return f"\\x{ord(token['control']) % 32:02x}"
    # To `re`, the braces of `/users/{id}` or `{e}` are text. To `regex` they ask for a fuzzy match.
    return r"\{" if token[0] == "{" else token[0]


def _written_out_size(source: str) -> int:
    """Roughly how many elements the pattern has once `(ab){3}` has become `ababab`."""
    groups, last = [0], 0
    for token in _TOKEN.finditer(source):
        if token[0] == "(":
            groups.append(0)
        elif token[0] == ")" and len(groups) > 1:
            last = groups.pop()
            groups[-1] += last
        elif token["minimum"]:
            groups[-1] += last * max(int(token["minimum"][:12]) - 1, 0)
        else:
            last = 1
            groups[-1] += 1
    return sum(groups)
