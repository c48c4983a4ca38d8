"""Finds the JSON in a model's reply, and checks it against the user's own schema."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from ci_parallel.core.errors import Code, StepError
from ci_parallel.core.schemas.output import OutputSchema, parse_output
from ci_parallel.core.values import Json, parse_json
from ci_parallel.runners.prompt.provider_schemas import undo_adaptation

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

_FENCED = re.compile(r"^[ \t]*```[\w-]*[ \t]*\r?\n(.*?)^[ \t]*```", re.DOTALL | re.MULTILINE)
_SOURCE_CODE = re.compile(r"^[ \t]*```(?!json)[\w-]+.*?^[ \t]*```", re.DOTALL | re.MULTILINE)
_OPENER = re.compile(r"[{\[]")
_MOST_FALSE_STARTS = 200


class _Candidate(NamedTuple):
    """A JSON value in the reply that may be the answer."""

    value: Json
    # The text next to it, or next to its code fence.
    before: str = ""
    after: str = ""


def find_output(reply: str, schema: OutputSchema, was_adapted: bool) -> tuple[Json, bool]:
    """Returns the output, and whether the reply has it verbatim. Raises StepError."""
    candidates, asides = _candidates(reply)
    outputs, passed, mismatch = [], [], None
    for candidate in candidates:
        try:
            outputs.append(_checked(candidate.value, schema, was_adapted))
            passed.append(candidate)
        except StepError as error:
            if error.failure.code is not Code.SCHEMA_MISMATCH:
                raise
            mismatch = mismatch or error
    if not outputs:
        if mismatch:
            raise mismatch
        return parse_output(reply, schema), True
    is_answered = not all(_is_mention(candidate, reply) for candidate in passed)
    for aside in asides:
        with suppress(StepError):
            outputs.append(_checked(aside.value, schema, was_adapted))
            passed.append(aside)
    # Neither length nor position tells an example from the verdict. As JSON, true is not 1.
    if len(outputs) > 1 and len({json.dumps(output, sort_keys=True) for output, _ in outputs}) > 1:
        message = "the reply has several different JSON values that match output_schema"
        raise StepError(Code.SCHEMA_MISMATCH, message)
    values = [candidate.value for candidate in passed]
    if key := _key_used_elsewhere(values, _SOURCE_CODE.sub("", reply)):
        message = f"the reply gives {key} again, in JSON that is broken or fails output_schema"
        raise StepError(Code.SCHEMA_MISMATCH, message)
    if not is_answered:
        message = "the reply mentions JSON in its prose, but does not give it as the answer"
        raise StepError(Code.SCHEMA_MISMATCH, message)
    return outputs[0]


def _key_used_elsewhere(passed: list[Json], reply: str) -> str | None:
    """A key of the valid value that also appears in other JSON in the reply.

    The valid value may then be the model's example, next to a real answer that is not valid.
    """
    if not isinstance(passed[0], dict):
        return None
    own = json.dumps(passed, ensure_ascii=False)
    for name in passed[0]:
        key = json.dumps(name, ensure_ascii=False)
        # The search is far quicker if the pattern starts with fixed text.
        pattern = re.compile(rf"{re.escape(key)}(?<!\\{re.escape(key)})\s*:")
        if len(pattern.findall(reply)) > len(pattern.findall(own)):
            return key
    return None


def _checked(candidate: Json, schema: OutputSchema, was_adapted: bool) -> tuple[Json, bool]:
    try:
        schema.check(candidate)
    except StepError:
        if not was_adapted:
            raise
        restored = undo_adaptation(candidate, schema.document)
        schema.check(restored)
        return restored, False
    return candidate, True


def _candidates(text: str) -> tuple[list[_Candidate], Iterable[_Candidate]]:
    """Returns the possible answers, likeliest first, and other values that may contradict them."""
    with suppress(ValueError):
        return [_Candidate(parse_json(text))], ()
    fenced = []
    for fence in _FENCED.finditer(text):
        with suppress(ValueError):
            candidate = _candidate_at(text, *fence.span(), parse_json(fence[1]))
            fenced.append(candidate._replace(after=""))
    # A model that corrects itself does so at the end; in prose, `[1]` is more likely a footnote.
    if fenced:
        return fenced[::-1], _in_prose(_FENCED.sub("", text))
    return sorted(_in_prose(text), key=lambda candidate: -len(str(candidate.value))), ()


def _in_prose(text: str) -> Iterator[_Candidate]:
    """Yields only outermost values, so that a part of a bad answer cannot pass for the answer."""
    decoder, position, false_starts = json.JSONDecoder(), 0, 0
    while (opener := _OPENER.search(text, position)) and false_starts < _MOST_FALSE_STARTS:
        try:
            position = decoder.raw_decode(text, opener.start())[1]
            yield _candidate_at(
                text, opener.start(), position, parse_json(text[opener.start() : position])
            )
        except json.JSONDecodeError as error:
            if error.pos > opener.end() and text[opener.end() : error.pos].lstrip()[:1] in (
                '"',
                "{",
                "[",
            ):
                return
            position, false_starts = opener.end(), false_starts + 1
        except (ValueError, RecursionError):
            return


def _candidate_at(text: str, start: int, end: int, value: Json) -> _Candidate:
    before = text[max(0, start - _CONTEXT_CHARACTERS) : start]
    return _Candidate(value, before, text[end : end + _CONTEXT_CHARACTERS])


def _is_mention(candidate: _Candidate, reply: str) -> bool:
    """Whether the reply's prose only mentions the value, and does not give it as the answer.

    In doubt it is a mention, since that costs no more than asking again. Only English wording is
    recognised.
    """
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
