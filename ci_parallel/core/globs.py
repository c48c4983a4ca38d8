"""Glob patterns, apart from the disk."""

import posixpath
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

from ci_parallel.core.bounds import MAX_TEXT_BYTES
from ci_parallel.core.errors import Code, StepError

WILDCARD = re.compile(r"[*?[]")
_MOST_ALTERNATIVES = 100_000
_ALTERNATIVES = re.compile(r"\{([^{},]*+,[^{}]*+)\}")


def expand_braces(pattern: str) -> set[str]:
    """`*.{md,txt}` gives `*.md` and `*.txt`. Raises StepError if there are too many."""
    done: set[str] = set()
    pending, room = {pattern}, MAX_TEXT_BYTES
    while pending:
        current, pending = pending, set()
        for one in current:
            match = _ALTERNATIVES.search(one)
            if match is None:
                done.add(one)
                continue
            before, after = one[: match.start()], one[match.end() :]
            for choice in match[1].split(","):
                pending.add(expanded := before + choice + after)
                room -= len(expanded)
                if room < 0 or len(done) + len(pending) > _MOST_ALTERNATIVES:
                    raise StepError(
                        Code.TOO_LARGE,
                        f"the glob's braces make too many patterns (the limit is "
                        f"{_MOST_ALTERNATIVES:,}); use * or [ab] instead",
                    )
    return done


def matches(pattern: str, path: str) -> bool:
    """Whether it matches the path or a directory above it. Wildcards match dot names too.

    A pattern also matches its own spelling, so a path such as `app/[id].ts` needs no escaping.
    """
    pattern = posixpath.normpath(pattern)
    if pattern == "." or f"{path}/".startswith(f"{pattern}/"):
        return True
    return any(_matches(one.split("/"), path.split("/")) for one in expand_braces(pattern))


def selecting(patterns: Sequence[str], path: str) -> list[str]:
    """The patterns that match the path, or none if one that starts with `!` does.

    A list of only exclusions stands for everything else.
    """
    excluding = [pattern[1:] for pattern in patterns if pattern.startswith("!")]
    including = [pattern for pattern in patterns if not pattern.startswith("!")]
    if any(matches(pattern, path) for pattern in excluding):
        return []
    if excluding and not including:
        return ["."]
    return [pattern for pattern in including if matches(pattern, path)]


def _matches(parts: list[str], names: list[str]) -> bool:
    # How many names the parts so far can have matched.
    reached = {0}
    for part in parts:
        if part == "**":
            reached = set(range(min(reached), len(names) + 1))
        else:
            candidates = (at for at in reached if at < len(names))
            reached = {
                at + 1 for at in candidates if names[at] == part or fnmatchcase(names[at], part)
            }
            if not reached:
                return False
    return True
