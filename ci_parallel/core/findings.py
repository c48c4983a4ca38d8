"""A finding, as results hold it and reports show it."""

from typing import NamedTuple

from ci_parallel.core.results import Result

# From the least severe to the most.
SEVERITIES = ("note", "warning", "error")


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
    """Returns the findings of a `findings` step that has ended, most severe first."""
    output = step.last_attempt.output if step.last_attempt else None
    findings = [Finding(**fields) for fields in output or ()]
    return sorted(findings, key=lambda finding: -finding.rank)
