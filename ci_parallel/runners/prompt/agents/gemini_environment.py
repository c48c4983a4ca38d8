"""The environment of the commands that Gemini CLI runs.

When it sees that it is in a GitHub workflow, it gives them only a short list of variables, and no
setting extends that list. So it is not shown the signs, and each command's Bash restores them.
"""

import os
import shlex
from collections.abc import Iterable

from ci_parallel.core.text import to_bytes
from ci_parallel.system.scratch import Scratch

_SIGNS_OF_A_WORKFLOW = (b"GITHUB_SHA", b"SURFACE")


def shell_variables(
    env: dict[bytes, bytes], keys: Iterable[str], scratch: Scratch
) -> dict[str, str]:
    """Takes the signs out of `env`. Commands get only those of the keys that `env` has."""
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
