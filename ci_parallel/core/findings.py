"""A finding, and the schema that asks for findings."""

from typing import NamedTuple

from ci_parallel.core.results import Result
from ci_parallel.core.values import Json

# From the least severe to the most.
SEVERITIES = ("note", "warning", "error")

_LINE = {"type": "integer", "minimum": 1}
FINDINGS_SCHEMA: Json = {
    "type": "object",
    "required": ["findings"],
    "properties": {
        "findings": {
            "type": "array",
            "description": "Empty if there is nothing to report",
            "items": {
                "type": "object",
                "required": ["line", "severity", "message"],
                "properties": {
                    "path": {"type": "string", "description": "Needed if several files were shown"},
                    "line": {**_LINE, "description": "Its number in the new file"},
                    "end_line": {**_LINE, "description": "The last line, if there are several"},
                    "severity": {"type": "string", "enum": list(SEVERITIES)},
                    "message": {"type": "string", "description": "What is wrong, and why"},
                    "suggestion": {
                        "type": "string",
                        "description": "Only code: all that should replace those lines",
                    },
                },
            },
        }
    },
}


class Finding(NamedTuple):
    # Relative to the workspace. None if neither the finding nor its item names a file.
    path: str | None
    line: int
    end_line: int | None
    severity: str
    message: str
    suggestion: str | None

    @property
    def rank(self) -> int:
        return SEVERITIES.index(self.severity)

    @property
    def last_line(self) -> int:
        return self.end_line or self.line

    @property
    def place(self) -> str:
        lines = f"{self.line}-{self.end_line}" if self.end_line else self.line
        return f"{self.path}:{lines}" if self.path else f"line {lines}"


def findings_of(step: Result) -> list[Finding]:
    """Those of a `findings` step that has ended, most severe first."""
    output = step.last_attempt.output if step.last_attempt else None
    return sorted((Finding(**one) for one in output or ()), key=lambda one: -one.rank)
