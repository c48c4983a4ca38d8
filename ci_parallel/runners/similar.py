"""When a model's stored reply also answers a request that is not quite the same.

Two things change between a run and its resume without changing the question: a `max_tokens` that
was raised because some replies were cut off, and the times and temporary paths in the output that
a round gives the next one as feedback.
"""

import json
import re
from collections.abc import Sequence
from functools import lru_cache

from ci_parallel.core.results import AttemptOutput
from ci_parallel.core.text import whole
from ci_parallel.core.values import Json, to_text
from ci_parallel.system.jsonio import dumps, dumps_for_fingerprint

# What the providers call `max_tokens`, as a runner's `params` may have it.
CAP_NAMES = ("max_completion_tokens", "max_tokens", "max_output_tokens")
_NON_SPACES = re.compile(r"\S+")
# Durations, times, process ids and addresses have a digit, and temporary paths a slash.
_MAY_VARY = re.compile(r"[\d/]")
_CHARACTERS_PER_TOKEN = 4


def similar_identity(identity: Sequence[Json], feedback: Sequence[str]) -> bytes:
    """A prompt's identity without its cap on tokens, and without what varies in the feedback."""
    runner, request, *rest = identity
    request = {name: value for name, value in request.items() if name != "max_tokens"}
    encoded = dumps_for_fingerprint([_without_cap(runner), request, *rest])
    for text in feedback:
        steady = _NON_SPACES.sub(lambda word: "#" if _MAY_VARY.search(word[0]) else word[0], text)
        encoded = encoded.replace(dumps(text)[1:-1], dumps(steady)[1:-1])
    return encoded


def fits(answer: AttemptOutput, cap: int | None) -> bool:
    """Whether the model could have given the whole of this reply under the cap."""
    if cap is None:
        return True
    reported = answer.usage and answer.usage.output_tokens
    return (reported or len(whole(answer.response or "")) // _CHARACTERS_PER_TOKEN) <= cap


@lru_cache(maxsize=64)
def _without_cap(runner_identity: str) -> str:
    runner_type, settings = json.loads(runner_identity)
    params = settings.get("params", {})
    if not params.keys() & set(CAP_NAMES):
        return runner_identity
    settings["params"] = {name: value for name, value in params.items() if name not in CAP_NAMES}
    if not settings["params"]:
        del settings["params"]
    return to_text([runner_type, settings])
