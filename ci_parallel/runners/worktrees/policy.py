"""Which changes a patch may hold."""

import os
from collections.abc import Sequence

from ci_parallel.core.globs import matches, selecting
from ci_parallel.core.values import listing
from ci_parallel.runners.worktrees.origin import Origin

# A change to a workflow could hand the repository's secrets to whoever wrote it.
_PROTECTED = ".github"


def why_not_allowed(
    paths: Sequence[str], allow: Sequence[str] | None, deny: Sequence[str], origin: Origin
) -> str | None:
    """`paths` are from the top of the repository, and the globs from the workspace."""

    allowed = [_from_top(glob, origin) for glob in allow or () if glob]
    denied = [_from_top(glob, origin) for glob in deny if glob]

    def why(path: str) -> str | None:
        allowing = selecting(allowed, path)
        if selecting(denied, path):
            return "`deny` forbids changes to"
        if allow is not None and not allowing:
            return "`allow` does not cover"
        if matches(_PROTECTED, path.lower()) and not any(_PROTECTED in one for one in allowing):
            return f"only an `allow` that names {_PROTECTED} permits changes to"
        return None

    refused: dict[str, list[str]] = {}
    for path in paths:
        if reason := why(path):
            refused.setdefault(reason, []).append(origin.from_workspace(path))
    return "; ".join(f"{reason} {listing(names)}" for reason, names in refused.items()) or None


def _from_top(glob: str, origin: Origin) -> str:
    """A file's own name, as an item gives it, is no exclusion even if it starts with `!`."""
    if glob.startswith("!") and not os.path.lexists(origin.root / origin.from_top(glob)):
        return "!" + origin.from_top(glob[1:].lstrip("/"))
    return "./" + origin.from_top(glob.lstrip("/"))
