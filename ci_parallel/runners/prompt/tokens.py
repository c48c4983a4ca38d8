"""About how many tokens a prompt has. Each model has its own tokenizer, so this uses none.

It cuts the text where byte-pair tokenizers do, and guesses how many tokens each piece becomes.
"""

import re
from typing import TYPE_CHECKING

from ci_parallel.core.values import to_text

if TYPE_CHECKING:
    from ci_parallel.runners.prompt.base import PreparedPrompt

# Each match is one token: most words, a part of a long one, a digit or two, a few signs.
_TOKEN = re.compile(
    r" ?[A-Z]?[a-z]{1,9}| ?[A-Z]{1,4}|[0-9]{1,2}| ?[!-/:-@\[-`{-~]{1,2}|\s{1,16}|[^\x00-\x7f]|.",
    re.DOTALL,
)
# What a chat template adds around the conversation, and around each message.
_PER_PROMPT = 10
_PER_MESSAGE = 5


def estimate_tokens(text: str) -> int:
    return _TOKEN.subn("", text)[1]


def estimate_input(prompt: "PreparedPrompt") -> int:
    texts = [prompt.system or "", *(message["content"] for message in prompt.messages)]
    if prompt.schema:
        texts.append(to_text(prompt.schema.document))
    return _PER_PROMPT + sum(_PER_MESSAGE + estimate_tokens(text) for text in texts)
