"""The console, as a workflow's log wants it: log groups, annotations, and no forged commands."""

import os
from pathlib import Path

from ci_parallel.core.events import Notice
from ci_parallel.core.findings import SEVERITIES, Finding, findings_of
from ci_parallel.core.results import Kind, Outcome, Result
from ci_parallel.core.text import Text
from ci_parallel.github.commands import as_job_output, command, escape_commands
from ci_parallel.github.context import relative_to_workspace
from ci_parallel.report.console import Console, chunks_of_log
from ci_parallel.report.wording import printable

# GitHub shows ten of each kind for a step.
MOST_ANNOTATIONS = 10
_SHOWN_CHARACTERS = {Kind.HTTP: 2_000, Kind.PROMPT: 64_000}


class WorkflowLog(Console):
    # The jobs' own `::error` lines count against the same ten.
    _errors_by_jobs = 0

    def clean(self, text: str) -> str:
        return escape_commands(super().clean(text))

    def notice(self, notice: Notice) -> None:
        self.writer.line(
            command("warning" if notice.is_warning else "notice", self._plain(notice.message))
        )

    def show_end(self, result: Result, text: str) -> None:
        attempt = result.last_attempt if result.is_job else None
        if not attempt or not (attempt.log_file if result.kind is Kind.RUN else attempt.response):
            self.say(result.status, text)
            return
        self.writer.line(command("group", f"{result.status:<9} {self.clean(text)}"))
        if result.kind is Kind.RUN:
            self._show_log(result, only_commands=False)
        else:
            most = _SHOWN_CHARACTERS[result.kind]
            response = self.secrets.redact(self.encoder.read(attempt.response or ""))
            shown = printable(response[:most]) + "…" * (len(response) > most)
            self.writer.line(escape_commands("| " + shown.replace("\n", "\n| ")))
        self.writer.line(command("endgroup"))

    def show_findings(self, result: Result) -> None:
        super().show_findings(result)
        # One annotation of each level is left for the run's own errors and warnings.
        room = dict.fromkeys(SEVERITIES, MOST_ANNOTATIONS - 1)
        room["error"] -= self._errors_by_jobs
        for finding in findings_of(result):
            room[finding.severity] -= 1
            if room[finding.severity] >= 0:
                self._errors_by_jobs += finding.severity == "error"
                self.writer.line(self._annotation(finding))

    def _annotation(self, finding: Finding) -> str:
        level = "notice" if finding.severity == "note" else finding.severity
        if finding.path is None:
            return command(level, self._plain(f"{finding.place}: {finding.message}"))
        file = escape_commands(self._plain(relative_to_workspace(Path(finding.path), os.environ)))
        place = {"file": file, "line": str(finding.line), "endLine": str(finding.last_line)}
        return command(level, self._plain(finding.message), **place)

    def pass_over(self, result: Result) -> None:
        attempt = result.last_attempt
        if (
            result.kind is Kind.RUN
            and attempt
            and any(map(_may_hold_command, (attempt.response, attempt.stderr)))
        ):
            self._show_log(result, only_commands=True)

    def show_verdict(self, outcome: Outcome, seconds: float) -> None:
        failures = [failure for failure in outcome.failures if not failure.tolerated]
        room = max(1, MOST_ANNOTATIONS - self._errors_by_jobs)
        shown = failures if len(failures) <= room else failures[: room - 1]
        for result, error, _ in shown:
            self.writer.line(
                command(
                    "error", self._plain(error.message), title=escape_commands(self.label(result))
                )
            )
        if len(shown) < len(failures):
            self.writer.line(
                command("error", f"{len(failures) - len(shown):,} more failures; see the summary")
            )
        elif outcome.error and not failures:
            self.writer.line(command("error", self._plain(outcome.error.message)))
        super().show_verdict(outcome, seconds)

    def _show_log(self, result: Result, *, only_commands: bool) -> None:
        attempt = result.last_attempt
        if attempt and attempt.log_file:
            self._errors_by_jobs += sum(
                text.count("::error")
                for text in (attempt.response, attempt.stderr)
                if isinstance(text, str)
            )
            chunks = chunks_of_log(self.encoder.logs.directory / attempt.log_file)
            self.writer.write(as_job_output(chunks, only_commands=only_commands))

    def _plain(self, text: str) -> str:
        return printable(self.secrets.redact(text))


def _may_hold_command(text: Text | None) -> bool:
    return text is not None and (not isinstance(text, str) or "::" in text)
