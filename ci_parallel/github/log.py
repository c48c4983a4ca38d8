"""The console, as a workflow's log wants it: folds, annotations, and no forged commands."""

from ci_parallel.core.events import Notice
from ci_parallel.core.results import Outcome, Result
from ci_parallel.core.text import Text
from ci_parallel.github.commands import as_job_output, command, disarm
from ci_parallel.report.console import Console, chunks_of_log
from ci_parallel.report.wording import printable

# GitHub shows ten of each kind for a step.
MOST_ANNOTATIONS = 10
_SHOWN_CHARACTERS = {"http": 2_000, "prompt": 64_000}


class WorkflowLog(Console):
    # The jobs' own `::error` lines count against the same ten.
    _errors_by_jobs = 0

    def clean(self, text: str) -> str:
        return disarm(super().clean(text))

    def notice(self, notice: Notice) -> None:
        self.outlet.line(
            command("warning" if notice.is_warning else "notice", self._plain(notice.message))
        )

    def show_end(self, result: Result, text: str) -> None:
        reply = result.reply if result.is_job else None
        if not reply or not (reply.log_file if result.kind == "run" else reply.response):
            self.say(result.status, text)
            return
        self.outlet.line(command("group", f"{result.status:<9} {self.clean(text)}"))
        if result.kind == "run":
            self._show_log(result, only_commands=False)
        else:
            most = _SHOWN_CHARACTERS[result.kind]
            response = self.secrets.redact(self.recorder.read(reply.response or ""))
            shown = printable(response[:most]) + "…" * (len(response) > most)
            self.outlet.line(disarm("| " + shown.replace("\n", "\n| ")))
        self.outlet.line(command("endgroup"))

    def pass_over(self, result: Result) -> None:
        reply = result.reply
        if (
            result.kind == "run"
            and reply
            and any(map(_may_hold_command, (reply.response, reply.stderr)))
        ):
            self._show_log(result, only_commands=True)

    def show_verdict(self, outcome: Outcome, seconds: float) -> None:
        faults = [fault for fault in outcome.faults if not fault.tolerated]
        room = max(1, MOST_ANNOTATIONS - self._errors_by_jobs)
        shown = faults if len(faults) <= room else faults[: room - 1]
        for result, error, _ in shown:
            self.outlet.line(
                command("error", self._plain(error.message), title=disarm(self.label(result)))
            )
        if len(shown) < len(faults):
            self.outlet.line(
                command("error", f"{len(faults) - len(shown):,} more failures; see the summary")
            )
        elif outcome.error and not faults:
            self.outlet.line(command("error", self._plain(outcome.error.message)))
        super().show_verdict(outcome, seconds)

    def _show_log(self, result: Result, *, only_commands: bool) -> None:
        reply = result.reply
        if reply and reply.log_file:
            self._errors_by_jobs += sum(
                text.count("::error")
                for text in (reply.response, reply.stderr)
                if isinstance(text, str)
            )
            chunks = chunks_of_log(self.recorder.logs.folder / reply.log_file)
            self.outlet.write(as_job_output(chunks, only_commands=only_commands))

    def _plain(self, text: str) -> str:
        return printable(self.secrets.redact(text))


def _may_hold_command(text: Text | None) -> bool:
    return text is not None and (not isinstance(text, str) or "::" in text)
