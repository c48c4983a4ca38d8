"""Text from a plan, a job or a model, made safe to stand in GitHub's Markdown."""

import itertools
import re

from ci_parallel.core.text import printable

# What starts a mention, an entity that could spell one, an HTML tag or comment, or an image.
_ACTIVE = re.compile(r"@(?=\w)|&(?=#|\w+;)|<(?=[A-Za-z!/?])|!(?=\[)")
_ZERO_WIDTH_SPACE = "\u200b"


def code_span(text: str) -> str:
    text = printable(text).replace("\n", " ")
    taken = {len(run) for run in re.findall("`+", text)}
    quote = "`" * next(length for length in itertools.count(1) if length not in taken)
    padding = " " * bool(taken)
    return f"{quote}{padding}{text}{padding}{quote}"


def code_block(text: str) -> str:
    # Indented and not fenced, because no text can close an indented block.
    return "\n".join(f"    {line}" for line in printable(text).split("\n"))


def fenced(text: str, language: str = "") -> str:
    """With the text exactly as it is."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return "\n".join([fence + language, text.removesuffix("\n"), fence])


def prose(text: str) -> str:
    """Markdown that mentions nobody, loads nothing, and cannot reach into what follows it."""
    text = _ACTIVE.sub(lambda found: found[0] + _ZERO_WIDTH_SPACE, printable(text))
    # A code fence that is left open ends with its quotation.
    return "\n" + re.sub(r"(?m)^", "> ", text) if "```" in text or "~~~" in text else text
