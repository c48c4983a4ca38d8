"""Gets text past Gemini CLI to its model unchanged.

On stdin, a leading `/` runs a command, and `@word` attaches any file with that word in its name.
No setting turns this off. The text of a custom command is the only prompt that it does not scan.
"""

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from ci_parallel.core.errors import Code, StepError
from ci_parallel.runners.prompt.agents.toml import as_toml

COMMAND_PREFIX = "ci-parallel-prompt-"
# A custom command has placeholders of its own: `@{file}`, `!{script}` and `{{args}}`.
_INSIDE_PLACEHOLDER = re.compile(r"(?<=[@!])(?=\{)|(?<=\{)(?=\{args\}\})")
# An empty script runs nothing and expands to nothing, so it can split a placeholder in two.
_EMPTY_SCRIPT = "!{}"
_REWRITTEN_IN_SYSTEM = re.compile(
    r"\$\{(?:AgentSkills|SubAgents|AvailableTools|[^{}\s]+_ToolName)\}|\n\n\n"
)
_DROPPED_FROM_HISTORY = ("/", "?", "<session_context>", "<hook_context>")


def is_scanned(prompt: str) -> bool:
    return "@" in prompt or prompt.startswith("/")


def is_rewritten_as_system(text: str) -> bool:
    return bool(_REWRITTEN_IN_SYSTEM.search(text.strip()))


def is_dropped_on_resume(prompt: str) -> bool:
    return prompt.lstrip().startswith(_DROPPED_FROM_HISTORY)


@contextmanager
def custom_command(prompt: str, home: Path) -> Iterator[str]:
    """Yields what to type for the prompt. The command exists only within the block."""
    directory = home / "commands"
    text = f"prompt = {as_toml(_INSIDE_PLACEHOLDER.sub(_EMPTY_SCRIPT, prompt))}\n"
    with ExitStack() as cleanup:
        try:
            directory.mkdir(parents=True, exist_ok=True)
            descriptor, name = tempfile.mkstemp(prefix=COMMAND_PREFIX, dir=directory)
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
