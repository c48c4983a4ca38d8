"""What the readers of the agent CLIs' output share. Each CLI's own module knows its format."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import suppress

from msgspec import Struct

from ci_parallel.core.attempts import Usage
from ci_parallel.core.structs import replace
from ci_parallel.core.text import LineSplitter, Text, to_utf8
from ci_parallel.core.values import Json, to_text
from ci_parallel.runners.prompt.errors import is_key_rejected, is_quota_spent
from ci_parallel.runners.prompt.usage import parse_reply
from ci_parallel.system.redaction import Secrets
from ci_parallel.system.scratch import Scratch

# What reading JSON of an unexpected shape can raise.
UNREADABLE = (ValueError, LookupError, TypeError, AttributeError)

_QUOTED = re.compile(r"'[^']*'" + r'|"(?:[^"\\]|\\.)*+"')
_WRITES = re.compile(
    # Output that goes to another stream, or to a temporary file, changes nothing that matters.
    r">>?+[ \t]*+(?![&>(=]|/dev/|/tmp/)"
    r"|(?:^|[\n;|&(])[ \t]*(?:(?:tee|touch|cp|mv|rm|patch|apply_patch)\b(?![^\n;|&]* /tmp/)"
    r"|(?:sed|perl)[ \t]+(?:-\w+[ \t]+)*-(?:[Eprn]*i|-in-place)|git[ \t]+(?:apply|mv|rm)\b)"
)

# The CLIs replace the providers' error codes with sentences of their own.
_QUOTA_SENTENCES = (
    "check your plan and billing",
    "exhausted your daily quota",
    "quota will reset after",
    "hit your usage limit",
    "usage limit reached",
)

# After the first rejection, a CLI that is logged in renews its token.
_REJECTIONS_TO_GIVE_UP = 2


class AgentReport(Struct, frozen=True):
    """What a CLI says about one run. With neither text nor an error, it did not finish."""

    text: str | None
    # Claude Code's cost is that of the whole session so far; its tokens are this call's.
    usage: Usage = Usage()
    error: str | None = None
    # The HTTP status with which the model's API caused the error.
    status: int | None = None
    # Why the model stopped, if the CLI says.
    finish_reason: str = ""
    session: str | None = None
    # The output tokens that the cost covers.
    priced_tokens: int | None = None


class FinishedRun(Struct, frozen=True):
    """A run of a CLI that has exited."""

    stdout: str
    stderr: Text
    exit_code: int
    env: Mapping[bytes, bytes]


class OutputFormat(Struct, frozen=True):
    """How to read a CLI that the user's own command line starts: a `format` of `command`."""

    # The report has neither text nor an error if the output is not in this format.
    read: Callable[[FinishedRun], AgentReport]
    # The flag that makes the CLI print this format.
    flag: str = ""
    # Returns the variables to add to the CLI's environment.
    variables: Callable[[Mapping[bytes, bytes], Scratch], Mapping[str, str]] = lambda *_: {}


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
        # An error that the CLI is retrying in vain, and the callback that stops the CLI.
        self.fatal: AgentReport | None = None
        self.on_fatal: Callable[[], None] = lambda: None
        self._rejections = 0
        self._stdout, self._stderr = LineSplitter(), LineSplitter()

    @abstractmethod
    def read_event(self, event: Json) -> str:
        """Takes in one event, and returns its text for the transcript."""

    def read_stderr(self, line: str) -> None:  # noqa: B027 - most CLIs say it all on stdout
        pass

    @abstractmethod
    def report(self, exit_code: int | None) -> AgentReport:
        """Reports on the ended run. The exit code is None if ci-parallel stopped the CLI."""

    def check(self) -> None:  # noqa: B027 - most CLIs report their own failures
        """Raises StepError if the run cannot have done its work, whatever the CLI reports."""

    def own_usage(self, report: AgentReport, earlier: AgentReport | None) -> Usage:
        """This run's usage, without what the report repeats from the session that it continued."""
        return report.usage

    def note_denial(self, tool: str, parameters: Json) -> None:
        """Records a denied tool call. A shell tool has its script in `command` or `cmd`."""
        self.denied.append(tool)
        if isinstance(parameters, dict):
            script = parameters.get("command") or parameters.get("cmd")
            self.has_denied_write |= isinstance(script, str) and writes_a_file(script)

    def from_model(self, text: str) -> str:
        """Marks new token-like strings as samples and not secrets, since the model made them up."""
        self._secrets.add_samples(text)
        return text

    def from_tool(self, text: str) -> str:
        """Registers token-like strings in a tool's output as secrets."""
        self._secrets.add_shapes(to_utf8(text))
        return text

    def feed(self, stdout: bytes, stderr: bytes) -> tuple[bytes, bytes]:
        """Reads the next chunks of output, and returns what to log in their place."""
        for line in self._stderr.feed(stderr):
            self.read_stderr(line.decode(errors="replace"))
        lines = (line.decode(errors="replace") for line in self._stdout.feed(stdout))
        return to_utf8("".join(map(self._read_line, lines))), stderr

    def finish(self, exit_code: int | None) -> AgentReport:
        """Reads the last unfinished lines, and returns the report."""
        self.feed(b"\n", b"\n")
        report = self.report(exit_code)
        if self.fatal and report.text is None:
            return replace(report, error=self.fatal.error, status=self.fatal.status)
        return report

    def retrying(self, status: int | None, error: str, *, is_first: bool) -> None:
        """Notes that the CLI will retry a failed request, and stops it if that cannot help."""
        self._rejections = (0 if is_first else self._rejections) + is_key_rejected(status, error)
        is_futile = self._rejections >= _REJECTIONS_TO_GIVE_UP or is_out_of_quota(status, error)
        if is_futile and not self.fatal:
            self.fatal = AgentReport(None, error=error, status=status)
            self.on_fatal()

    def _read_line(self, line: str) -> str:
        with suppress(*UNREADABLE):
            return self.read_event(parse_reply(line))
        return as_line(line)


def as_line(value: Json) -> str:
    text = to_text(value).rstrip("\n") if value else ""
    return text and f"{text}\n"


def tool_call(name: Json, arguments: Json) -> str:
    return f"> {to_text(name)} {to_text(arguments)}\n"


def json_values(text: str) -> list[Json]:
    """Parses what a CLI printed: one JSON value, perhaps after a banner, or one on each line."""
    for start in (0, text.find("\n{") + 1):
        with suppress(ValueError):
            value = parse_reply(text[start:])
            return value if isinstance(value, list) else [value]
    return [parse_reply(line) for line in text.split("\n") if line.startswith("{")]


def per_model(by_name: Json) -> list[Json]:
    """The entries of a mapping from model names to their usage. Malformed ones are skipped."""
    models = by_name.values() if isinstance(by_name, dict) else ()
    return [model for model in models if isinstance(model, dict)]


def writes_a_file(command: str) -> bool:
    """Whether a shell command plainly changes a file. A program's own writes go unnoticed."""
    return bool(_WRITES.search(_QUOTED.sub("''", command)))


def is_out_of_quota(status: int | None, error: str) -> bool:
    is_spent = any(sentence in error.lower() for sentence in _QUOTA_SENTENCES)
    return is_spent or is_quota_spent(status, error)
