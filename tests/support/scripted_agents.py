"""The real agent CLIs on a scripted model, which obeys the `@@` lines of the latest prompt."""

import json
import os
import shutil
from pathlib import Path

import pytest

TYPES = ("claude-code", "codex", "gemini-cli")
# What the model reports for each of its turns: one for each action, and one for the answer.
INPUT_TOKENS, OUTPUT_TOKENS = 1000, 50
PRICE = {"input": 4, "output": 20}

_SETTINGS = {
    "claude-code": {"model": "claude-opus-5-6"},
    # With no network, Codex would wait five seconds to send its analytics.
    "codex": {"model": "scripted", "price": PRICE, "args": ["-c", "analytics.enabled=false"]},
    "gemini-cli": {"model": "gemini-2.5-flash", "price": PRICE},
}
_PASSED_ON = ("HOME", "ANTHROPIC_", "CLAUDE_CODE_", "OPENAI_", "GEMINI_", "GOOGLE_GEMINI_")

MARKS = [
    pytest.mark.agents,
    pytest.mark.skipif(
        "SCRIPTED_MODEL_URL" not in os.environ
        or not all(map(shutil.which, ("claude", "codex", "gemini"))),
        reason="needs claude, codex and gemini, on a scripted model at SCRIPTED_MODEL_URL",
    ),
]


def connect(project):
    """Gives the project's runs the CLIs' settings and keys, and a HOME outside the workspace."""
    project.env.update(
        {name: os.environ[name] for name in os.environ if name.startswith(_PASSED_ON)}
    )


def runner(kind, **settings):
    return {"type": kind, **_SETTINGS[kind], **settings}


def script(*commands, say="ok", recall=False, status=None):
    """A prompt on which the agent runs each one-line command in its shell, and then answers.

    With `recall`, the answer is `seen: ` and every MARK-word in the conversation's prompts.
    With `status`, an HTTP status or "quota", every request fails.
    """
    lines = [f"@@RUN {command}" for command in commands]
    lines.append("@@HISTORY" if recall else f"@@SAY {say}")
    lines += [f"@@STATUS {status}"] if status else []
    return "\n".join(["", *lines, ""])


def usage(turns):
    """A result's `usage` after so many turns. Claude Code's own price for its model is PRICE."""
    read, written = turns * INPUT_TOKENS, turns * OUTPUT_TOKENS
    cost = (read * PRICE["input"] + written * PRICE["output"]) / 1e6
    return {"input_tokens": read, "output_tokens": written, "cost_usd": pytest.approx(cost)}


def requests(containing):
    """The model's requests that hold this text."""
    lines = Path(os.environ["SCRIPTED_MODEL_LOG"]).read_text().splitlines()
    return [json.loads(line) for line in lines if json.dumps(containing)[1:-1] in line]
