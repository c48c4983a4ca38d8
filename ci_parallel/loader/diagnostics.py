"""What is wrong with a plan, where, and how to mend it. Collected, so all are told at once."""

import re
from functools import cached_property
from typing import NamedTuple

from ci_parallel.core.errors import UsageError
from ci_parallel.core.values import plural

_WIDEST_LINE = 160
_MOST_SHOWN = 100


class Origin:
    """A file, or with no text an option such as `--set a.timeout=1m`."""

    def __init__(self, name: str, text: str = "") -> None:
        self.name = name
        self.text = text

    @cached_property
    def lines(self) -> list[str]:
        """Split where YAML splits, so that its line numbers hold."""
        return re.split("\r\n|[\r\n\x85\u2028\u2029]", self.text)


class Spot(NamedTuple):
    """Lines and columns count from 0."""

    origin: Origin
    line: int = 0
    column: int = 0
    end_line: int = 0
    end_column: int = 0
    # The text of an unquoted scalar, before it became a number, a boolean or null.
    written: str | None = None

    def narrowed_to(self, snippet: str) -> "Spot":
        """The place of a snippet within this value, if it stands there as it is."""
        snippet = snippet.partition("\n")[0]
        lines = self.origin.lines[self.line : self.end_line + 1] if snippet else []
        for number, text in enumerate(lines, self.line):
            column = text.find(snippet, self.column if number == self.line else 0)
            if column >= 0:
                return Spot(self.origin, number, column, number, column + len(snippet))
        return self

    def __str__(self) -> str:
        name = self.origin.name
        return f"{name}:{self.line + 1}:{self.column + 1}" if self.origin.text else name

    def excerpt(self) -> list[str]:
        if not self.origin.text or self.line >= len(self.origin.lines):
            return []
        text = self.origin.lines[self.line].replace("\t", "→")
        end = self.end_column if self.end_line == self.line else len(text)
        start = max(0, self.column - _WIDEST_LINE // 2) if len(text) > _WIDEST_LINE else 0
        width = max(1, min(end, start + _WIDEST_LINE) - self.column)
        gutter = f"{self.line + 1:>4}"
        return [
            f"{gutter} | {text[start : start + _WIDEST_LINE]}".rstrip(),
            f"{' ' * len(gutter)} | {' ' * (self.column - start)}^{'~' * (width - 1)}",
        ]


class Problem(NamedTuple):
    spot: Spot
    message: str
    mend: str

    def __str__(self) -> str:
        return "\n".join(
            [f"{self.spot}: {self.message}", *self.spot.excerpt(), f"     = {self.mend}"]
        )


class PlanError(UsageError):
    """The plan cannot run. Its text lists every problem."""

    def __init__(self, problems: list[Problem]) -> None:
        shown = [str(problem) for problem in problems[:_MOST_SHOWN]]
        hidden = f" (the first {_MOST_SHOWN} are shown)" if len(problems) > _MOST_SHOWN else ""
        super().__init__("\n\n".join([*shown, f"{plural(len(problems), 'problem')}{hidden}"]))
        self.problems = problems


class Problems:
    def __init__(self) -> None:
        # By place and message, since a file or an anchor that is used twice is checked twice.
        self._found: dict[tuple[str, int, int, str], Problem] = {}

    def add(self, spot: Spot, message: str, mend: str) -> None:
        key = (spot.origin.name, spot.line, spot.column, message)
        self._found.setdefault(key, Problem(spot, message, mend))

    def fatal(self, spot: Spot, message: str, mend: str) -> PlanError:
        """For a problem past which nothing more can be learned."""
        self.add(spot, message, mend)
        return self.error()

    def raise_any(self) -> None:
        if self._found:
            raise self.error()

    def error(self) -> PlanError:
        return PlanError([self._found[key] for key in sorted(self._found, key=lambda key: key[:3])])
