"""Shows a run in a workflow's log, with log groups and annotations, and no forged commands."""

import os
from collections.abc import Container
from pathlib import Path

from ci_parallel.core.attempts import Case
from ci_parallel.core.events import Notice
from ci_parallel.core.keys import is_in_round
from ci_parallel.core.results import SEVERITIES, Finding, Kind, Outcome, Result, findings_of
from ci_parallel.core.text import printable
from ci_parallel.github.commands import (
    ERRORS,
    JOB_COMMANDS,
    OTHER_JOB_COMMANDS,
    as_job_output,
    command,
    escape_commands,
    relative_to_workspace,
)
from ci_parallel.report.console import Console, chunks_of_log
from ci_parallel.report.figures import Figures
from ci_parallel.report.wording import is_web_page, status_word, why_failed, with_output
from ci_parallel.system.git.status import repository_of

# GitHub shows ten of each kind for a step.
MOST_ANNOTATIONS = 10
_SHOWN_CHARACTERS = {Kind.HTTP: 2_000, Kind.PROMPT: 64_000}


class WorkflowLog(Console):
    # The jobs' own `::error` lines count against the same ten.
    _errors_by_jobs = 0

    def escape(self, text: str) -> str:
        return escape_commands(text)

    def notice(self, notice: Notice) -> None:
        self.writer.line(
            command("warning" if notice.is_warning else "notice", self._plain(notice.message))
        )

    def show_end(self, result: Result, text: str) -> None:
        attempt = result.last_attempt if result.is_job else None
        is_text = attempt and attempt.response and not is_web_page(result)
        if not attempt or not (attempt.log.file if result.kind is Kind.RUN else is_text):
            self.say(status_word(result), text)
            return
        self.writer.line(command("group", f"{status_word(result):<9} {self.clean(text)}"))
        if result.kind is Kind.RUN:
            self._show_log(result, only_commands=False)
        else:
            most = _SHOWN_CHARACTERS[result.kind]
            response = self.secrets.redact(self.encoder.read(attempt.response or ""))
            excerpt = printable(response[:most]) + ("…" if len(response) > most else "")
            self.writer.line(escape_commands("| " + excerpt.replace("\n", "\n| ")))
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
        file = escape_commands(self._plain(_in_repository(finding.path)))
        place = {"file": file, "line": str(finding.line), "endLine": str(finding.last_line)}
        return command(level, self._plain(finding.message), **place)

    def pass_over(self, result: Result) -> None:
        """Passes on the workflow commands of a job whose output is not shown."""
        if _may_hold_commands(result):
            self._show_log(result, only_commands=True)

    def show_rounds_end(self, result: Result) -> None:
        """Annotates the last round's errors. Until the rounds end, a later one could fix them."""
        if not is_in_round(result.key):
            for job in filter(_may_hold_commands, with_output(result).walk()):
                self._show_last_attempt(job, ERRORS, only_commands=True)

    def show_verdict(self, outcome: Outcome, figures: Figures) -> None:
        failures = [failure for failure in outcome.failures if not failure.tolerated]
        is_own = outcome.has_own_error or not failures
        if outcome.error and is_own:
            self.writer.line(command("error", self._plain(outcome.error.message)))
        room = max(1, MOST_ANNOTATIONS - self._errors_by_jobs - is_own)
        # A job's failed tests take its place.
        causes = [(job, case) for job in failures for case in job.result.failed_tests or (None,)]
        annotated = causes if len(causes) <= room else causes[: room - 1]
        for (result, error, _), case in annotated:
            if case:
                self.writer.line(self._test_annotation(case))
            else:
                title = escape_commands(self.label(result))
                self.writer.line(command("error", self._plain(error.message), title=title))
        if rest := len(causes) - len(annotated):
            self.writer.line(command("error", f"{rest:,} more failures; see the summary"))
        super().show_verdict(outcome, figures)

    def _test_annotation(self, case: Case) -> str:
        properties = {"title": escape_commands(self.secrets.excerpt(case.title, 200))}
        if case.file:
            file = _in_repository(case.file)
            properties["file"] = escape_commands(self._plain(file))
            if case.line:
                properties["line"] = str(case.line)
        why = why_failed(case, self.secrets.excerpt) or "the test failed"
        return command("error", self._plain(why), **properties)

    def _show_log(self, result: Result, *, only_commands: bool) -> None:
        """Shows a job's log. The errors of an attempt that was retried are not annotated."""
        attempt = result.last_attempt
        if attempt and attempt.log.file and attempt.log.start:
            chunks = chunks_of_log(
                self._directory / attempt.log.file, self.secrets, 0, attempt.log.start
            )
            self.writer.write(
                as_job_output(chunks, OTHER_JOB_COMMANDS, only_commands=only_commands)
            )
        obeyed = OTHER_JOB_COMMANDS if is_in_round(result.key) else JOB_COMMANDS
        self._show_last_attempt(result, obeyed, only_commands=only_commands)

    def _show_last_attempt(
        self, result: Result, obeyed: Container[str], *, only_commands: bool
    ) -> None:
        attempt = result.last_attempt
        if not (attempt and attempt.log.file):
            return
        if "error" in obeyed:
            texts = (attempt.response, attempt.process.stderr)
            self._errors_by_jobs += sum(
                text.count("::error") for text in texts if type(text) is str
            )
        chunks = chunks_of_log(self._directory / attempt.log.file, self.secrets, attempt.log.start)
        self.writer.write(as_job_output(chunks, obeyed, only_commands=only_commands))

    @property
    def _directory(self) -> Path:
        return self.encoder.logs.directory

    def _plain(self, text: str) -> str:
        return printable(self.secrets.redact(text))


def _in_repository(path: str) -> str:
    """GitHub wants a path from the repository's top, which a checkout's `path` moves."""
    top = repository_of(Path.cwd(), os.environ) or repository_of(
        Path(path).absolute().parent, os.environ
    )
    return relative_to_workspace(Path(path), {"GITHUB_WORKSPACE": str(top)} if top else os.environ)


def _may_hold_commands(result: Result) -> bool:
    attempt = result.last_attempt
    if result.kind is not Kind.RUN or attempt is None:
        return False
    texts = (attempt.response or "", attempt.process.stderr or "")
    return bool(attempt.log.start) or any(type(text) is not str or "::" in text for text in texts)
