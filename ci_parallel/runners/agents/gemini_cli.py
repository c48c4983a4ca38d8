"""Google's Gemini CLI: how to run it, and how to read its output."""

import json
import os
import re
import shlex
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from itertools import takewhile
from pathlib import Path

from ci_parallel.core.attempts import Usage, total_usage
from ci_parallel.core.bounds import MIB
from ci_parallel.core.errors import Code, StepError, with_hint
from ci_parallel.core.structs import replace
from ci_parallel.core.text import to_bytes, to_utf8, whole
from ci_parallel.core.values import Json, to_text
from ci_parallel.runners.agents.reports import (
    UNREADABLE,
    AgentReport,
    EventReader,
    FinishedRun,
    OutputFormat,
    as_line,
    json_values,
    per_model,
    tool_call,
)
from ci_parallel.runners.agents.runner import (
    AGENT_TYPE,
    AgentRunner,
    AgentTurn,
    Cli,
    as_toml,
    home_of,
    path_in,
    records_in,
    session_id,
)
from ci_parallel.runners.prompt.errors import message_in
from ci_parallel.runners.prompt.usage import count, count_all
from ci_parallel.system.process.manager import Command
from ci_parallel.system.redaction import Secrets
from ci_parallel.system.scratch import Scratch

_AUTH_EXIT_CODE = 41

_TELEMETRY_FILE = b"GEMINI_TELEMETRY_OUTFILE"
_TELEMETRY_SUFFIX = ".ci-parallel-telemetry"

_SIGNS_OF_A_WORKFLOW = (b"GITHUB_SHA", b"SURFACE")

_COMMAND_PREFIX = "ci-parallel-prompt-"
# A custom command has placeholders of its own: `@{file}`, `!{script}` and `{{args}}`.
_INSIDE_PLACEHOLDER = re.compile(r"(?<=[@!])(?=\{)|(?<=\{)(?=\{args\}\})")
# An empty script runs nothing and expands to nothing, so it can split a placeholder in two.
_EMPTY_SCRIPT = "!{}"
_REWRITTEN_IN_SYSTEM = re.compile(
    r"\$\{(?:AgentSkills|SubAgents|AvailableTools|[^{}\s]+_ToolName)\}|\n\n\n"
)
_DROPPED_FROM_HISTORY = ("/", "?", "<session_context>", "<hook_context>")

CLI = Cli(
    "gemini",
    "@google/gemini-cli",
    ("GEMINI_API_KEY", "GOOGLE_API_KEY"),
    setting_prefixes=("GEMINI_", "GOOGLE_"),
    can_fork=False,
    session_flags=frozenset({"--resume", "-r", "--session-id", "--session-file"}),
    edit_tools=frozenset({"write_file", "replace"}),
)
RUNNER_TYPE = replace(AGENT_TYPE, key_variables=CLI.key_variables)

# The CLI cuts a longer prompt short, with only a warning.
_LONGEST_PROMPT = 8 * MIB
# Settings could allow these tools, and leaving plan mode would allow all of them.
_READ_ONLY_POLICY = b"""\
[[rule]]
toolName = ["run_shell_command", "write_file", "replace", "enter_plan_mode", "exit_plan_mode"]
decision = "deny"
priority = 999
"""
# A tool that is denied outright is not registered at all.
_DENIALS = ("policy_violation", "tool_not_registered")
_DOTENV_NAME = re.compile(r"(?m)(?:^|(?<=[\r\u2028\u2029]))\W*?(?:export\s+)?([\w.-]+)\s*[=:]")
# The names in a project's `.env` that could redirect the CLI's requests, or start a program.
_STEERS_CLI = re.compile(
    r"(?i)^(GEMINI|GOOGLE|CODE_ASSIST|SANDBOX|OTEL|OTLP|GIT|LD|DYLD|BASH|RIPGREP)(_|$)|_PROXY$"
    r"|^(ENV|NODE_OPTIONS|NODE_EXTRA_CA_CERTS|NODE_TLS_REJECT_UNAUTHORIZED)$"
)
# The CLI takes these even from a directory that it does not trust.
_HARMLESS = {*CLI.key_variables, "GOOGLE_CLOUD_PROJECT", "GOOGLE_CLOUD_LOCATION"}
# A throttle has the same words as a spent quota, but names a wait: "Retrying after".
_RETRY = re.compile(r"Attempt (\d+) failed with status (\d{3})\. Retrying with backoff[^{]*(.*)")
_API_ERROR = re.compile(r'Error when talking to Gemini API.*?"code\\*": ?(\d{3})\b')
_ONLY_COMMAND = re.compile(rf"/{_COMMAND_PREFIX}\w+")


class GeminiCli(AgentRunner):
    cli = CLI

    def arguments(self, turn: AgentTurn) -> list[str]:
        if len(to_bytes(turn.prompt)) > _LONGEST_PROMPT:
            message = f"Gemini CLI reads only {_LONGEST_PROMPT // MIB} MiB of a prompt"
            raise StepError(Code.TOO_LARGE, f"{message}; name a file for it to read instead")
        arguments = ["--output-format=stream-json", "--skip-trust"]
        if self.edits:
            arguments.append("--approval-mode=yolo")
        else:
            policy = self.services.scratch.write(_READ_ONLY_POLICY, ".toml")
            arguments += ["--approval-mode=default", f"--admin-policy={policy}"]
        if turn.model:
            arguments.append(f"--model={turn.model}")
        if turn.session:
            arguments.append(f"--resume={turn.session}")
        return arguments + self.args

    def variables(self, turn: AgentTurn, keys: dict[str, str], command: Command) -> dict[str, str]:
        scratch = self.services.scratch
        variables = {
            **_dotenv_overrides(command),
            **keys,
            **_telemetry_variables(command.env, scratch),
        }
        variables |= _shell_variables(command.env, keys, scratch)
        if turn.system:
            variables["GEMINI_SYSTEM_MD"] = scratch.write(to_utf8(turn.system), ".md")
        return variables

    def sending(self, prompt: str, command: Command) -> AbstractContextManager[str]:
        return (
            _custom_command(prompt, _home(command)) if _is_scanned(prompt) else nullcontext(prompt)
        )

    def takes_system(self, system: str) -> bool:
        return not _is_rewritten_as_system(system)

    def remembers(self, prompt: str) -> bool:
        return not _is_dropped_on_resume(prompt)

    def reader(self, command: Command) -> EventReader:
        return _GeminiReader(self.services.secrets, command)


def _home(command: Command) -> Path:
    return (path_in(command, "GEMINI_CLI_HOME") or home_of(command)) / ".gemini"


def _dotenv_overrides(command: Command) -> dict[str, str]:
    """An empty value for each setting in the checkout's `.env` files, so that they cannot set it.

    With `--skip-trust` the CLI loads no other settings of the checkout, but it does load these.
    """
    if command.env.get(b"GEMINI_CLI_TRUST_WORKSPACE") == b"true":
        return {}
    names: set[str] = set()
    where, homes = Path(command.directory), (home_of(command), path_in(command, "GEMINI_CLI_HOME"))
    for directory in takewhile(lambda path: path not in homes, (where, *where.parents)):
        names.update(_names_in(directory / ".gemini/.env"))
        names.update(filter(_STEERS_CLI.search, _names_in(directory / ".env")))
    return {name: "" for name in names - _HARMLESS if name.encode() not in command.env}


def _names_in(path: Path) -> list[str]:
    with suppress(OSError):
        return _DOTENV_NAME.findall(path.read_text(errors="replace")) if path.is_file() else []
    return []


class _GeminiReader(EventReader):
    """Reads the events of `--output-format stream-json`."""

    def __init__(self, secrets: Secrets, command: Command) -> None:
        super().__init__(secrets)
        self._home = _home(command)
        self._env = command.env
        self._started_at = ""
        self._report = AgentReport(None)
        # What the model has said since its last tool call.
        self._pieces: list[str] = []
        self._tools: dict[str, tuple[str, Json]] = {}
        self._last_error = ""
        self._last_stderr = ""
        self._uses_command = _is_scanned(to_text(command.stdin))
        self._has_lost_prompt = False

    def read_event(self, event: Json) -> str:
        kind = event["type"]
        if kind == "init":
            self._report = replace(self._report, session=session_id(event["session_id"]))
            self._started_at = event["timestamp"]
        elif kind == "message" and event["role"] == "user":
            # With any other text around it, the command is not run as we wrote it.
            if self._uses_command and not _ONLY_COMMAND.fullmatch(event["content"]):
                self._has_lost_prompt = True
                self.on_fatal()
        elif kind == "message" and event["role"] == "assistant":
            self._pieces.append(to_text(event["content"]))
        elif kind == "tool_use":
            self.tool_calls += 1
            self._tools[event["tool_id"]] = to_text(event["tool_name"]), event["parameters"]
            call = tool_call(event["tool_name"], event["parameters"])
            return self.from_model(as_line(self._take_text()) + call)
        elif kind == "tool_result":
            if (event.get("error") or {}).get("type") in _DENIALS:
                self.note_denial(*self._tools[event["tool_id"]])
            return self.from_tool(as_line(event.get("output")))
        elif kind == "error":
            self._last_error = to_text(event["message"])
            return as_line(self._last_error)
        elif kind == "result":
            return self._read_result(event)
        return ""

    def read_stderr(self, line: str) -> None:
        self._last_stderr = line.strip() or self._last_stderr
        if retry := _RETRY.match(line):
            self.retrying(int(retry[2]), message_in(retry[3]), is_first=retry[1] == "1")
        elif failure := _API_ERROR.match(line):
            self._report = replace(self._report, status=int(failure[1]))

    def report(self, exit_code: int | None) -> AgentReport:
        report = _with_ending(self._report, self._env, exit_code, self._last_stderr)
        if report.usage.input_tokens is None and exit_code != _AUTH_EXIT_CODE:
            return replace(report, usage=self._saved_usage())
        return report

    def check(self) -> None:
        if self._has_lost_prompt or (self._uses_command and self._has_sent_command_as_text()):
            raise StepError(
                Code.AGENT_FAILED,
                with_hint(
                    "Gemini CLI did not pass the prompt on as written",
                    "a prompt with `@`, or a leading `/`, is sent as a custom command. Remove "
                    "any SessionStart hook that adds context, and any prompt in `args`",
                ),
            )

    def _has_sent_command_as_text(self) -> bool:
        """The CLI sends the name of a command that it has not loaded as an ordinary prompt."""
        for record in self._saved_records(_COMMAND_PREFIX):
            with suppress(*UNREADABLE):
                if record["type"] == "user" and _ONLY_COMMAND.fullmatch(
                    record["content"][0]["text"]
                ):
                    return True
        return False

    def _saved_records(self, word: str) -> Iterator[Json]:
        pattern = f"tmp/*/chats/session-*-{str(self._report.session)[:8]}.jsonl"
        return records_in(self._home, pattern, word)

    def _saved_usage(self) -> Usage:
        """Sums the replies in the session file. A CLI stopped in a tool call prints no result."""
        # The usage is kept by id, since a reply is saved again as its tool calls go on.
        replies = {}
        for reply in self._saved_records('"tokens"'):
            with suppress(*UNREADABLE):
                if reply["timestamp"] >= self._started_at:
                    tokens = reply["tokens"]
                    written = count_all(tokens, "output", "thoughts")
                    replies[reply["id"]] = Usage(
                        count(tokens, "input"), written, cache_read_tokens=count(tokens, "cached")
                    )
        return total_usage(replies.values()) or Usage()

    def _read_result(self, result: Json) -> str:
        text, report = (
            self._take_text(),
            replace(self._report, usage=_usage_of(result.get("stats"))),
        )
        if result.get("status") == "success" and not self._last_error.startswith("Loop detected"):
            self._report = replace(report, text=text)
        else:
            error = (result.get("error") or {}).get("message") or self._last_error
            self._report = replace(report, error=to_text(error))
        return self.from_model(as_line(text))

    def _take_text(self) -> str:
        text, self._pieces = "".join(self._pieces), []
        return text


def _usage_of(stats: Json) -> Usage:
    """Thinking is paid for as output, but only the total includes it."""
    read, written = count(stats, "input_tokens"), count(stats, "output_tokens")
    if read is None or written is None:
        return Usage(read, written)
    written = max(written, (count(stats, "total_tokens") or 0) - read)
    return Usage(read, written, cache_read_tokens=count(stats, "cached"))


def _with_ending(
    report: AgentReport, env: Mapping[bytes, bytes], exit_code: int | None, last_stderr: str = ""
) -> AgentReport:
    """Adds what neither JSON format tells: the finish reason, and a failure to authenticate."""
    report = replace(report, finish_reason=_take_finish_reason(env, report.session))
    if exit_code == _AUTH_EXIT_CODE:
        return replace(report, error=report.error or last_stderr, status=401)
    return report


def _read_finished(run: FinishedRun) -> AgentReport:
    """Reads `--output-format json`: one object, laid out differently from `stream-json`."""
    report = AgentReport(None)
    with suppress(*UNREADABLE):
        report = _report_of(json_values(run.stdout)[-1])
    failure = _failure_in(whole(run.stderr)) if run.exit_code and report.error is None else None
    if failure:
        report = replace(failure, usage=report.usage)
    report = _with_ending(report, run.env, run.exit_code)
    # The finish reason belongs to an earlier reply, and not to the call that failed.
    return replace(report, finish_reason="") if failure else report


def _failure_in(stderr: str) -> AgentReport | None:
    """Gemini CLI reports a failed API call on stderr, as the last JSON among its stack traces."""
    start = f"\n{stderr}".rfind("\n{")
    with suppress(*UNREADABLE):
        result = json.JSONDecoder().raw_decode(stderr, max(start, 0))[0]
        if result["error"]:
            return _report_of(result)
    return None


def _report_of(result: Json) -> AgentReport:
    stats = result.get("stats")
    models = per_model(stats.get("models") if isinstance(stats, dict) else None)
    usages = [
        Usage(count(tokens, "prompt"), count_all(tokens, "candidates", "thoughts"))
        for tokens in (model.get("tokens") for model in models)
    ]
    error, response = result.get("error"), result.get("response")
    return AgentReport(
        None if response is None else to_text(response),
        total_usage(usages) or Usage(),
        to_text(error.get("message", error)) if error else None,
        count(error, "code"),
    )


# Only the CLI's telemetry says why the model stopped, so it is written to a file and read back.


def _telemetry_variables(env: Mapping[bytes, bytes], scratch: Scratch) -> dict[str, str]:
    """Sends the telemetry to a scratch file, unless the user has turned it on for themselves."""
    if env.get(b"GEMINI_TELEMETRY_ENABLED") in (b"true", b"1"):
        return {}
    return {
        "GEMINI_TELEMETRY_ENABLED": "true",
        "GEMINI_TELEMETRY_TARGET": "local",
        "GEMINI_TELEMETRY_LOG_PROMPTS": "false",
        _TELEMETRY_FILE.decode(): scratch.write(b"", _TELEMETRY_SUFFIX),
    }


def _take_finish_reason(env: Mapping[bytes, bytes], session: str | None) -> str:
    """Returns the finish reason of the agent's last reply, if any, and removes the file.

    The CLI records the API's `OTHER` as a normal ending, so such a reply completes.
    """
    path, reason = os.fsdecode(env.get(_TELEMETRY_FILE, b"")), ""
    if not path.endswith(_TELEMETRY_SUFFIX):
        return reason
    with suppress(OSError):
        for reply in _replies_in(path):
            # Subagents, and the calls that route a prompt or check for loops, have other roles.
            if reply.get("role", "main") == "main" and session in (None, reply.get("session.id")):
                reason = to_text((reply.get("finish_reasons") or [""])[-1])
        os.unlink(path)
    return reason


def _replies_in(path: str) -> Iterator[dict[str, Json]]:
    """The file has one indented JSON object after another."""
    lines: list[bytes] = []
    with open(path, "rb") as file:
        for line in file:
            lines.append(line)
            if line.rstrip() == b"}":
                text, lines = b"".join(lines), []
                with suppress(*UNREADABLE):
                    if b'"gemini_cli.api_response"' in text:
                        yield dict(json.loads(text)["attributes"])


# When the CLI sees that it is in a GitHub workflow, it gives the commands that it runs only a short
# list of variables, and no setting extends that list. So the variables that show a workflow are
# hidden from the CLI, and each command's Bash restores them.


def _shell_variables(
    env: dict[bytes, bytes], keys: Iterable[str], scratch: Scratch
) -> dict[str, str]:
    """Moves the signs of a workflow out of `env` and into a `BASH_ENV` script.

    The script also unsets each of `keys` that `env` lacks, so that commands do not get it.
    """
    hidden = {name: env.pop(name) for name in (*_SIGNS_OF_A_WORKFLOW, b"BASH_ENV") if name in env}
    lines = [
        # The CLI sets this for its commands. A script that starts the CLI reads this file too.
        '[ -n "${GEMINI_CLI-}" ] || return 0',
        "unset BASH_ENV",
        *(f"unset {shlex.quote(name)}" for name in keys if name.encode() not in env),
        *(
            f"export {name.decode()}={shlex.quote(os.fsdecode(value))}"
            for name, value in hidden.items()
        ),
        '[ ! -f "${BASH_ENV-}" ] || . "$BASH_ENV"',
    ]
    return {"BASH_ENV": scratch.write(to_bytes("\n".join(lines)), ".sh")}


# The functions below get text past the CLI to its model unchanged. On stdin, a leading `/` runs a
# command, and `@word` attaches any file with that word in its name. No setting turns this off. The
# text of a custom command is the only prompt that the CLI does not scan.


def _is_scanned(prompt: str) -> bool:
    """Whether the CLI would find a command or a file reference in this prompt on stdin."""
    return "@" in prompt or prompt.startswith("/")


def _is_rewritten_as_system(text: str) -> bool:
    return bool(_REWRITTEN_IN_SYSTEM.search(text.strip()))


def _is_dropped_on_resume(prompt: str) -> bool:
    return prompt.lstrip().startswith(_DROPPED_FROM_HISTORY)


@contextmanager
def _custom_command(prompt: str, home: Path) -> Iterator[str]:
    """Yields what to type for the prompt. The command exists only within the block."""
    directory = home / "commands"
    text = f"prompt = {as_toml(_INSIDE_PLACEHOLDER.sub(_EMPTY_SCRIPT, prompt))}\n"
    with ExitStack() as cleanup:
        try:
            directory.mkdir(parents=True, exist_ok=True)
            descriptor, name = tempfile.mkstemp(prefix=_COMMAND_PREFIX, dir=directory)
            draft, path = Path(name), Path(f"{name}.toml")
            cleanup.callback(draft.unlink, missing_ok=True)
            cleanup.callback(path.unlink, missing_ok=True)
            with os.fdopen(descriptor, "wb") as file:
                file.write(text.encode())
            # Other jobs load every command, and must not find half of one.
            draft.rename(path)
        except OSError as error:
            raise StepError(
                Code.START_FAILED,
                f"cannot write the prompt for Gemini CLI to {directory}: {error.strerror}. "
                "Set GEMINI_CLI_HOME to a directory that can be written",
            ) from None
        yield f"/{path.stem}"


create = GeminiCli
FORMAT = OutputFormat(_read_finished, "--output-format json", _telemetry_variables)
