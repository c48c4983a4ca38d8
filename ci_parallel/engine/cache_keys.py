"""What a step or an item passes on to the cached jobs that wait for it."""

import hashlib
from collections.abc import Iterable, Mapping

from ci_parallel.core.jobs import Scope
from ci_parallel.core.results import UNCACHED, Result
from ci_parallel.core.structs import replace


def key_of_step(result: Result) -> str | None:
    """One key for all the jobs with `cache` within it. None if it has none."""
    attempts = (one.last_attempt for one in result.walk() if one.last_attempt)
    return combined(attempt.cache_key for attempt in attempts if attempt.cache_key)


def key_of_item(result: Result) -> str | None:
    """For `after`, which says that the item's work is needed: so a job without `cache` counts."""
    attempts = (one.last_attempt for one in result.walk() if one.is_job and one.last_attempt)
    return combined(attempt.cache_key or UNCACHED for attempt in attempts)


def combined(keys: Iterable[str]) -> str | None:
    ordered = sorted(set(keys))
    if UNCACHED in ordered:
        return UNCACHED
    return hashlib.sha256(" ".join(ordered).encode()).hexdigest() if ordered else None


def following(scope: Scope, keys: Mapping[str, str]) -> Scope:
    """A name that the scope has already keeps its key too, since ids repeat in nested lists."""
    merged = dict(scope.upstream_keys)
    for name, key in keys.items():
        merged[name] = combined([merged[name], key]) or key if name in merged else key
    return replace(scope, upstream_keys=merged)
