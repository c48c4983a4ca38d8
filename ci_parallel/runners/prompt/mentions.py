"""Tells JSON that a reply gives as its answer from JSON that its prose only mentions.

In doubt it is a mention, since that costs no more than asking again.
"""

import re
from typing import NamedTuple

from ci_parallel.core.values import Json

_CONTEXT_CHARACTERS = 200
_MARKUP = " \t\r*_`"
_SET_APART = re.compile(r"(?:\A|[\n:.!?>：。]|```\w*)\Z")
_SENTENCE_ENDS = re.compile(r"\Z|[\n.!<。A-Z]")
_EXAMPLE_FOLLOWS = re.compile(
    r"\b(?:example|e\.g\.|such as|looks? like|would (?:be|look|return|give)"
    r"|(?:the|expected) format)[^.!?\n]{0,40}\Z",
    re.IGNORECASE,
)
_GIVES_UP = re.compile(
    r"\bI(?: could ?n.t| can ?not| can.t|(?: am|.m| was) (?:unable|not able) to| do ?n.t have)"
    r"(?! (?:find|spot|identify)\b| \w+ any\b)"
)


class Candidate(NamedTuple):
    value: Json
    # The text next to it, or next to its code fence.
    before: str = ""
    after: str = ""


def candidate_at(text: str, start: int, end: int, value: Json) -> Candidate:
    before = text[max(0, start - _CONTEXT_CHARACTERS) : start]
    return Candidate(value, before, text[end : end + _CONTEXT_CHARACTERS])


def is_mention(candidate: Candidate, reply: str) -> bool:
    before, after = candidate.before.rstrip(_MARKUP), candidate.after.lstrip(_MARKUP)
    if _EXAMPLE_FOLLOWS.search(before.rstrip()) or not _SENTENCE_ENDS.match(after):
        return True
    if _is_empty(candidate.value):
        # An empty answer reads as "nothing is wrong", which a model that gave up has not said.
        return not _SET_APART.search(before) or bool(_GIVES_UP.search(reply))
    # An object may end a sentence, as in "The answer is {…}". A list there is likely a footnote.
    ends_sentence = isinstance(candidate.value, dict) and before[-1:].isalpha()
    return not (ends_sentence or _SET_APART.search(before))


def _is_empty(value: Json) -> bool:
    if isinstance(value, dict):
        return all(inner in ([], {}, "", None) for inner in value.values())
    return bool(value == [])
