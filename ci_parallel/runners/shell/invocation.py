"""A `run` step with its templates filled in, wherever it is going to run."""

from collections.abc import Callable

from msgspec import Struct

from ci_parallel.core.attempts import AttemptOutput, Export
from ci_parallel.core.errors import Code, StepError, TemplateError, with_hint
from ci_parallel.core.structs import replace
from ci_parallel.core.values import Json
from ci_parallel.plan.jobs import Job
from ci_parallel.plan.specs import RunSpec
from ci_parallel.runners.shell.process import exit_error
from ci_parallel.system.redaction import Secrets
from ci_parallel.templates.scripts import BoundScript, Script, argument, quoted
from ci_parallel.templates.shell_syntax import has_pipeline

BASH_OPTIONS = ("-e", "-o", "pipefail")

_SIGPIPE_EXIT_CODE = 141
_HOW_TO_TURN_OFF = "write `set +o pipefail` before it, or set `shell: bash -e {0}` in the plan"
_NO_PIPEFAIL = (
    "this script has a pipeline, but bash is not installed and sh has no pipefail; "
    "install bash, or set `shell: sh` to let only the last command count"
)

# Linux rejects one argument or variable of 128 KiB, and macOS 256 KiB of them in all.
LONGEST_ARGUMENT = 24_000


class Invocation(Struct, frozen=True):
    """What a `run` job runs: a `script` in a shell, or else the program and arguments in `argv`."""

    script: BoundScript | None
    argv: list[str]
    shell: tuple[str, ...] | None
    stdin: str | None

    @property
    def request(self) -> dict[str, Json]:
        request: dict[str, Json] = {"run": self.script.shown if self.script else self.argv}
        if self.shell:
            request["shell"] = " ".join(self.shell)
        if self.stdin is not None:
            request["stdin"] = self.stdin
        return request


def bind(job: Job) -> Invocation:
    """Fills in the templates of a `run` job. Raises TemplateError."""
    spec: RunSpec = job.spec.details
    names = job.scope.names
    stdin = spec.stdin.text(names) if spec.stdin else None
    if isinstance(spec.command, Script):
        return Invocation(spec.command.bind(names), [], spec.shell, stdin)
    argv: list[str] = []
    for template in spec.command:
        value = template.value(names)
        argv += map(argument, value if isinstance(value, list) else [value])
    if not argv or not argv[0]:
        raise TemplateError("`run` gives no program to start")
    return Invocation(None, argv, None, stdin)


def portable_shell(script: str) -> tuple[str, ...]:
    """Returns a command that picks the default shell on the machine where the script runs.

    That shell has pipefail, so that `false | tee log` fails. `{0}` stands for the script's file.
    """
    last_resort = 'exec sh -e "$0"'
    if has_pipeline(script):
        last_resort = f"echo {quoted(_NO_PIPEFAIL)} >&2; exit 2"
    choices = (
        'command -v bash >/dev/null && exec bash -e -o pipefail "$0"',
        '(set -o pipefail) 2>/dev/null && exec sh -e -o pipefail "$0"',
        last_resort,
    )
    return "sh", "-c", "; ".join(choices), "{0}"


def pipefail_hint(script: str, code: int, message: str) -> str | None:
    """A hint for a failed script, unless it has no pipeline or sets pipefail for itself."""
    if code < 0 or "pipefail" in script or "pipefail" in message or not has_pipeline(script):
        return None
    if code == _SIGPIPE_EXIT_CODE:
        return (
            "141 is SIGPIPE: a command such as `head` or `grep -q` closed a pipeline early. "
            f"To allow that, {_HOW_TO_TURN_OFF}"
        )
    return (
        f"a pipeline fails if any of its commands does. To count only the last, {_HOW_TO_TURN_OFF}"
    )


def fits_environment(variables: dict[str, str]) -> bool:
    return sum(map(len, variables.values())) + 30 * len(variables) < LONGEST_ARGUMENT


def assignments(variables: dict[str, str]) -> bytes:
    """Returns a script that sets the variables, for values too large for the environment."""
    lines = [f"{name}={quoted(value)}\n" for name, value in variables.items()]
    return "".join(lines).encode(errors="surrogateescape")


def finish_command(
    invocation: Invocation,
    code: int,
    read_command_files: Callable[[], tuple[dict[str, str], Export | None]],
    attempt: AttemptOutput,
    job: Job,
    secrets: Secrets,
) -> None:
    """Completes the output of a command that has ended.

    Raises StepError if it failed. Every such error is transient, so that `retries` applies.
    """
    attempt.process = replace(attempt.process, exit_code=code if code >= 0 else 128 - code)
    try:
        outputs, export = read_command_files()
        attempt.process = replace(attempt.process, outputs=outputs, export=export)
        if attempt.process.export:
            secrets.add_exported(attempt.process.export.env)
        attempt.check(None if code else job.step.schema)
    except StepError as error:
        error.transient = True
        if not code:
            raise
    if code:
        streams = [attempt.process.stderr, attempt.response]
        streams = streams[::-1] if attempt.process.ends_on_stdout else streams
        raise _with_pipefail_hint(exit_error(code, secrets, *streams), invocation, code)


def _with_pipefail_hint(error: StepError, invocation: Invocation, code: int) -> StepError:
    if invocation.shell or not invocation.script:
        return error
    hint = pipefail_hint(invocation.script.text, code, str(error))
    return StepError(Code.EXIT_CODE, with_hint(str(error), hint), transient=True) if hint else error
