"""The shell of a script that names none. It has pipefail, so that `false | tee log` fails."""

from functools import lru_cache

from ci_parallel.core.templates.shell.script import quoted
from ci_parallel.core.templates.shell.syntax import has_pipeline

BASH_OPTIONS = ("-e", "-o", "pipefail")

_SIGPIPE_EXIT_CODE = 141
_WAY_BACK = "write `set +o pipefail` before it, or set `shell: bash -e {0}` in the plan"
_NO_PIPEFAIL = (
    "this script has a pipeline, but bash is not installed and sh has no pipefail; "
    "install bash, or set `shell: sh` to let only the last command count"
)


def portable_shell(script: str) -> tuple[str, ...]:
    """A command that picks the shell where the script runs. `{0}` stands for the script's file."""
    last_resort = 'exec sh -e "$0"'
    if _has_pipeline(script):
        last_resort = f"echo {quoted(_NO_PIPEFAIL)} >&2; exit 2"
    choices = (
        'command -v bash >/dev/null && exec bash -e -o pipefail "$0"',
        '(set -o pipefail) 2>/dev/null && exec sh -e -o pipefail "$0"',
        last_resort,
    )
    return "sh", "-c", "; ".join(choices), "{0}"


def pipefail_hint(script: str, code: int, message: str) -> str | None:
    """A hint for a failed script, unless it has no pipeline or sets pipefail for itself."""
    if code < 0 or "pipefail" in script or "pipefail" in message or not _has_pipeline(script):
        return None
    if code == _SIGPIPE_EXIT_CODE:
        return (
            "141 is SIGPIPE: a command such as `head` or `grep -q` closed a pipeline early. "
            f"To allow that, {_WAY_BACK}"
        )
    return f"a pipeline fails if any of its commands does. To count only the last, {_WAY_BACK}"


@lru_cache(maxsize=64)
def _has_pipeline(script: str) -> bool:
    if "|" not in script:
        return False

    return has_pipeline(script)
