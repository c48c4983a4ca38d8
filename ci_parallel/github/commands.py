"""What a step and GitHub's runner tell each other: workflow commands and variables."""

import json
import re
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from ci_parallel.core.text import LineSplitter
from ci_parallel.core.values import Json

# The runner's string search passes over invisible characters, so they may stand anywhere in these.
_INVISIBLE = r"[^\x20-\x7e\r\n]*"
_OLD_FORM = re.compile(rf"#{_INVISIBLE}#{_INVISIBLE}\[")
_NEW_FORM = re.compile(rf"(?:\A|(?<=[\r\n]))([^\x21-\x7e\r\n]*):{_INVISIBLE}:")
ERRORS = frozenset({"error"})
OTHER_JOB_COMMANDS = frozenset({"warning", "notice", "debug", "add-matcher", "remove-matcher"})
JOB_COMMANDS = ERRORS | OTHER_JOB_COMMANDS
_COMMAND_LINE = re.compile(r"[ \t]*::([a-z-]+)(?: [^\r\n]*)?::", re.IGNORECASE | re.ASCII)
_GROUP_LINE = re.compile(r"^[ \t]*::\w+::")
_MASK_LINE = re.compile(r"^[ \t]*::add-mask::.*\n?", re.MULTILINE)
_LONGEST_LINE = 1024 * 1024
_LONGEST_MESSAGE = 4000

ACTION_INPUTS = (
    "plan",
    "run",
    "for-each",
    "only",
    "inputs",
    "set",
    "max-parallel",
    "failure-mode",
    "max-parallel-ceiling",
    "profile",
    "working-directory",
    "output-dir",
    "upload-artifact",
    "artifact-name",
    "retention-days",
    "resume",
    "shard",
    "merge",
    "timings",
    "cache-dir",
    "cache-size",
    "no-cache",
    "keep-state",
    "mock",
    "progress",
    "matrix",
)

TOKEN_HINT = (
    "`comment: true` needs a token; add `GITHUB_TOKEN: ${{ github.token }}` to the workflow "
    "step's `env:`"
)

_WITHHELD = frozenset(
    {"ACTIONS_RUNTIME_TOKEN"}
    | {f"INPUT_{name.upper().replace('-', hyphen)}" for name in ACTION_INPUTS for hyphen in "-_"}
)
# These name the step's own files or a secret, and are left out of the `github` context.
_NOT_IN_CONTEXT = frozenset({"token", "output", "env", "path", "state", "step_summary"})


# These write our workflow commands, and keep anybody else's text from becoming one.


def command(name: str, message: str = "", **properties: str | int) -> str:
    """Formats one workflow command, such as `::error file=a::message`."""
    listed = ",".join(
        f"{key}={_escape(str(value)).replace(':', '%3A').replace(',', '%2C')}"
        for key, value in properties.items()
    )
    # act splits a line at its last `::`.
    text = escape_commands(message[:_LONGEST_MESSAGE]).replace("::", ": :")
    return f"::{name}{' ' if listed else ''}{listed}::{_escape(text)}"


def mask_commands(secret: str, environ: Mapping[str, str]) -> bytes:
    """Returns an `add-mask` command for each line of the secret, since act masks single lines.

    Under act, a line with `::` in it is left out: act would print it instead of masking it.
    """
    lines = [
        line
        for line in secret.splitlines()
        if line.strip() and not ("::" in line and "ACT" in environ)
    ]
    return "".join(f"::add-mask::{_escape(line)}\n" for line in lines).encode(errors="replace")


def escape_commands(text: str) -> str:
    """Changes the text just enough that no part of it is read as a command."""
    return _NEW_FORM.sub(r"\1: :", _OLD_FORM.sub("## [", text))


def escape_commands_in_json(line: bytes) -> bytes:
    """Escapes commands in JSON without changing its value, since a `#` is always in a string."""
    if b"#" not in line:
        return line
    return re.sub(rb"#(?=[^\x20-\x7e]*#)", rb"\\u0023", line)


def as_job_output(
    chunks: Iterable[bytes], obeyed: Container[str], *, only_commands: bool = False
) -> Iterator[bytes]:
    """Filters a `run` job's log, so that GitHub obeys only the commands in `obeyed`."""
    splitter = LineSplitter(longest=_LONGEST_LINE)
    for lines in filter(None, map(splitter.feed_joined, chunks)):
        text = _MASK_LINE.sub("", lines.decode(errors="replace"))
        if only_commands or ":" in text or "#" in text:
            text = "".join(_filtered(line, obeyed, only_commands) for line in text.split("\n")[:-1])
        yield text.encode()


def _filtered(line: str, obeyed: Container[str], only_commands: bool) -> str:
    if (match := _COMMAND_LINE.match(line)) and match[1].lower() in obeyed:
        first, carriage_return, rest = line.partition("\r")
        return _OLD_FORM.sub("## [", first) + carriage_return + escape_commands(rest) + "\n"
    if match and not only_commands and match[1].lower() in ("group", "endgroup"):
        # Groups do not nest, and the job's output is in one of ours.
        title = _GROUP_LINE.sub("", line)
        return f"▸ {escape_commands(title)}\n" if title.strip() else ""
    return "" if only_commands else escape_commands(line) + "\n"


def _escape(text: str) -> str:
    return text.replace("%", "%25").replace("\r", "%0D").replace("\n", "%0A")


# What GitHub tells a step through its environment.


def is_in_workflow(environ: Mapping[str, str]) -> bool:
    return environ.get("GITHUB_ACTIONS") == "true"


def is_withheld_from_jobs(variable: str) -> bool:
    return variable in _WITHHELD


def github_context(environ: Mapping[str, str]) -> dict[str, Json]:
    context: dict[str, Json] = {
        key: value
        for name, value in environ.items()
        if name.startswith("GITHUB_")
        and (key := name.removeprefix("GITHUB_").lower()) not in _NOT_IN_CONTEXT
    }
    context["event"] = {}
    if path := environ.get("GITHUB_EVENT_PATH"):
        with suppress(OSError, ValueError):
            context["event"] = json.loads(Path(path).read_bytes())
    return context


class PullRequest(Struct, frozen=True):
    repository: str
    number: int
    head: str


def pull_request_in(github: Mapping[str, Json]) -> PullRequest | None:
    """Returns the event's pull request, if it has one. `github` comes from `github_context`."""
    with suppress(LookupError, TypeError, ValueError):
        request = github["event"]["pull_request"]
        return PullRequest(github["repository"], int(request["number"]), request["head"]["sha"])
    return None


def relative_to_workspace(path: Path, environ: Mapping[str, str]) -> str:
    """Makes a path relative if it can, since a container's paths mean nothing to later steps."""
    root = Path(environ.get("GITHUB_WORKSPACE") or Path.cwd()).resolve()
    path = path.resolve()
    return str(path.relative_to(root) if path.is_relative_to(root) else path)
