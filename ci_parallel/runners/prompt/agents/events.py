"""Reads the events that an agent CLI prints while it works."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress

from ci_parallel.core.structs import replace
from ci_parallel.core.text import to_utf8
from ci_parallel.core.usage import Usage
from ci_parallel.core.values import Json, to_text
from ci_parallel.runners.prompt.agent_reports import UNREADABLE, Report
from ci_parallel.runners.prompt.agents.writes import writes_a_file
from ci_parallel.runners.prompt.local_agent import is_out_of_quota
from ci_parallel.runners.prompt.provider_errors import is_key_rejected
from ci_parallel.runners.prompt.usage import parse_reply
from ci_parallel.system.redaction import Secrets

# After the first rejection, a CLI that is logged in renews its token.
_REJECTIONS_TO_GIVE_UP = 2


class EventReader(ABC):
    """Reads one run of a CLI, and turns its JSON Lines into a transcript for the log.

    The events are not logged themselves: they split text into pieces, and a secret with it.
    """

    def __init__(self, secrets: Secrets) -> None:
        self._secrets = secrets
        self.tool_calls = 0
        # The names of the tools whose calls the CLI denied.
        self.denied: list[str] = []
        self.has_denied_write = False
        # An error that the CLI is retrying in vain, and whom to tell of it.
        self.fatal: Report | None = None
        self.on_fatal: Callable[[], None] = lambda: None
        self._rejections = 0
        self._stdout, self._stderr = _Lines(), _Lines()

    @abstractmethod
    def read_event(self, event: Json) -> str:
        """Returns what the transcript shows of it."""

    def read_stderr(self, line: str) -> None:  # noqa: B027 - most CLIs say it all on stdout
        pass

    @abstractmethod
    def report(self, exit_code: int | None) -> Report:
        """What is known once the CLI has ended. It has no exit code if we stopped it."""

    def check(self) -> None:  # noqa: B027 - most CLIs report their own failures
        """Raises StepError if the run cannot have done its work, whatever the CLI reports."""

    def own_usage(self, report: Report, earlier: Report | None) -> Usage:
        """Without what the report repeats from the session that this run continued."""
        return report.usage

    def note_denial(self, tool: str, parameters: Json) -> None:
        """Each CLI's shell tool has its script as `command` or `cmd`."""
        self.denied.append(tool)
        if isinstance(parameters, dict):
            script = parameters.get("command") or parameters.get("cmd")
            self.has_denied_write |= isinstance(script, str) and writes_a_file(script)

    def from_model(self, text: str) -> str:
        """A token that no tool or prompt has shown the model before is its own invention."""
        self._secrets.add_samples(text)
        return text

    def from_tool(self, text: str) -> str:
        self._secrets.add_shapes(to_utf8(text))
        return text

    def feed(self, stdout: bytes, stderr: bytes) -> tuple[bytes, bytes]:
        for line in self._stderr.feed(stderr):
            self.read_stderr(line)
        return to_utf8("".join(map(self._read_line, self._stdout.feed(stdout)))), stderr

    def finish(self, exit_code: int | None) -> Report:
        self.feed(b"\n", b"\n")
        report = self.report(exit_code)
        if self.fatal and report.text is None:
            return replace(report, error=self.fatal.error, status=self.fatal.status)
        return report

    def retrying(self, status: int | None, error: str, *, is_first: bool) -> None:
        """The CLI is about to repeat a request, which failed for the first time or again."""
        self._rejections = (0 if is_first else self._rejections) + is_key_rejected(status, error)
        is_futile = self._rejections >= _REJECTIONS_TO_GIVE_UP or is_out_of_quota(status, error)
        if is_futile and not self.fatal:
            self.fatal = Report(None, error=error, status=status)
            self.on_fatal()

    def _read_line(self, line: str) -> str:
        with suppress(*UNREADABLE):
            return self.read_event(parse_reply(line))
        return as_line(line)


class _Lines:
    def __init__(self) -> None:
        self._unfinished = bytearray()

    def feed(self, chunk: bytes) -> list[str]:
        self._unfinished += chunk
        if b"\n" not in chunk:
            return []
        *lines, self._unfinished = self._unfinished.split(b"\n")
        return [line.decode(errors="replace") for line in lines]


def as_line(value: Json) -> str:
    text = to_text(value).rstrip("\n") if value else ""
    return text and f"{text}\n"


def tool_call(name: Json, arguments: Json) -> str:
    return f"> {to_text(name)} {to_text(arguments)}\n"
