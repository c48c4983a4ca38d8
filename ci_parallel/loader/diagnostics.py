"""What is wrong with a plan, where, and how to fix it. All are reported at once."""

import re
from functools import cached_property

from msgspec import Struct

from ci_parallel.core.errors import UsageError
from ci_parallel.core.values import plural

_WIDEST_LINE = 160
_MOST_SHOWN = 100
# What YAML takes for the end of a line.
LINE_BREAK = re.compile("\r\n|[\r\n\x85\u2028\u2029]")


class SourceFile:
    """A file, or an option such as `--set a.timeout=1m`, which has a name and no text."""

    def __init__(self, name: str, text: str = "") -> None:
        self.name = name
        self.text = text

    @cached_property
    def lines(self) -> list[str]:
        """The text is split where YAML splits it, so that YAML's line numbers apply."""
        return LINE_BREAK.split(self.text)


class Span(Struct, frozen=True):
    """A place in a source file. Lines and columns count from 0."""

    source_file: SourceFile
    line: int = 0
    column: int = 0
    end_line: int = 0
    end_column: int = 0
    # The text of an unquoted scalar, before it became a number, a boolean or null.
    written: str | None = None

    def contains(self, other: "Span") -> bool:
        """Whether the other span starts within this one."""
        start, end = (self.line, self.column), (self.end_line, self.end_column)
        return start <= (other.line, other.column) < end

    def narrowed_to(self, snippet: str) -> "Span":
        """Returns the place of a snippet in this span, or the whole span if it is not found."""
        snippet = snippet.partition("\n")[0]
        lines = self.source_file.lines[self.line : self.end_line + 1] if snippet else []
        for number, text in enumerate(lines, self.line):
            column = text.find(snippet, self.column if number == self.line else 0)
            if column >= 0:
                return Span(self.source_file, number, column, number, column + len(snippet))
        return self

    def __str__(self) -> str:
        name = self.source_file.name
        return f"{name}:{self.line + 1}:{self.column + 1}" if self.source_file.text else name

    def excerpt(self) -> list[str]:
        """Returns the span's first line, and a line that underlines the span."""
        if not self.source_file.text or self.line >= len(self.source_file.lines):
            return []
        text = self.source_file.lines[self.line].replace("\t", "→")
        end = self.end_column if self.end_line == self.line else len(text)
        start = max(0, self.column - _WIDEST_LINE // 2) if len(text) > _WIDEST_LINE else 0
        width = max(1, min(end, start + _WIDEST_LINE) - self.column)
        gutter = f"{self.line + 1:>4}"
        return [
            f"{gutter} | {text[start : start + _WIDEST_LINE]}".rstrip(),
            f"{' ' * len(gutter)} | {' ' * (self.column - start)}^{'~' * (width - 1)}",
        ]


class Diagnostic(Struct, frozen=True):
    span: Span
    message: str
    hint: str

    def __str__(self) -> str:
        return "\n".join(
            [f"{self.span}: {self.message}", *self.span.excerpt(), f"     = {self.hint}"]
        )


class PlanError(UsageError):
    """The plan cannot run. Its text lists every problem."""

    def __init__(self, diagnostics: list[Diagnostic]) -> None:
        shown = [str(problem) for problem in diagnostics[:_MOST_SHOWN]]
        hidden = f" (the first {_MOST_SHOWN} are shown)" if len(diagnostics) > _MOST_SHOWN else ""
        super().__init__("\n\n".join([*shown, f"{plural(len(diagnostics), 'problem')}{hidden}"]))
        self.diagnostics = diagnostics


class Diagnostics:
    """Collects the problems of a plan, so that all are reported at once."""

    def __init__(self) -> None:
        # The key is the place and the message, since a file or an anchor that is used twice is
        # checked twice.
        self._problems: dict[tuple[str, int, int, str], Diagnostic] = {}

    def add(self, span: Span, message: str, hint: str) -> None:
        key = (span.source_file.name, span.line, span.column, message)
        self._problems.setdefault(key, Diagnostic(span, message, hint))

    def fatal(self, span: Span, message: str, hint: str) -> PlanError:
        """Adds a problem that prevents further checks, and returns the error to raise."""
        self.add(span, message, hint)
        return self.error()

    def raise_any(self) -> None:
        if self._problems:
            raise self.error()

    def error(self) -> PlanError:
        return PlanError(
            [self._problems[key] for key in sorted(self._problems, key=lambda key: key[:3])]
        )
