"""Fills in the templates in a step's `inputs`, `outputs` and `artifacts`, and checks the result."""

import posixpath
from collections.abc import Iterable, Iterator

from ci_parallel.core.errors import TemplateError
from ci_parallel.core.globs import escape, expand_braces, is_git_directory, names_of, shown
from ci_parallel.core.values import Json, describe, to_text
from ci_parallel.templates.expressions import Expression
from ci_parallel.templates.lookup import Names
from ci_parallel.templates.template import Template

WITHIN_HINT = "name files or directories, relative to the workspace"

# Marks the place of an empty value until the whole pattern is known. No path contains a NUL.
_EMPTY = "\0-"


def paths_from(entries: Iterable[Template | Json], names: Names, key: str) -> list[str]:
    """Returns the normalised patterns in the list under `key`. Raises StepError."""
    return [_normalised(pattern) for pattern in _filled_in(entries, names, key)]


def paths_within(entries: Iterable[Template | Json], names: Names, key: str) -> list[str]:
    """Like `paths_from`, but rejects a pattern that leads outside the workspace.

    Use it for files that are written, removed or published.
    """
    patterns = list(_filled_in(entries, names, key))
    for pattern in patterns:
        if problem := why_not_within(pattern):
            raise TemplateError(f"`{key}` cannot take '{shown(pattern)}': {problem}; {WITHIN_HINT}")
    return [_normalised(pattern) for pattern in patterns]


def why_not_within(pattern: str) -> str | None:
    """Says why the pattern is not limited to a part of the workspace. Raises StepError."""
    if pattern.startswith("!"):
        return None
    for alternative in expand_braces(pattern):
        names = names_of(alternative)
        if "/" in names or ".." in names:
            return "it is outside the workspace"
        if any(map(is_git_directory, names)):
            return "it is inside git's own directory"
        if set(names) <= {"*", "**"}:
            return "it is the whole workspace"
    return None


def _normalised(pattern: str) -> str:
    sign = "!" if pattern.startswith("!") else ""
    return sign + posixpath.normpath(pattern.removeprefix("!"))


def _filled_in(entries: Iterable[Template | Json], names: Names, key: str) -> Iterator[str]:
    """Yields the patterns. An entry that is a single template may give a list of them."""

    def escaped(value: Json) -> str:
        if value is None or isinstance(value, dict | list) or "\0" in to_text(value):
            raise TemplateError(f"`{key}` cannot take {describe(value)}; it takes paths and globs")
        return escape(to_text(value), keeps_stars=True) or _EMPTY

    def rendered(part: str | Expression) -> str:
        return part if isinstance(part, str) else escaped(part.evaluate(names))

    for entry in entries:
        if not isinstance(entry, Template):
            patterns = [to_text(entry).replace("\0", "")]
        elif len(entry.parts) == 1 and isinstance(value := entry.value(names), list):
            patterns = list(map(escaped, value))
        else:
            patterns = ["".join(map(rendered, entry.parts))]
        yield from (_without_empty_values(pattern, key) for pattern in patterns)


def _without_empty_values(pattern: str, key: str) -> str:
    """Rejects an empty value that is a whole name: `out/{{ item }}` would become all of `out`."""
    names = pattern.removeprefix("!").split("/")
    pattern = pattern.replace(_EMPTY, "")
    if names == [""] or _EMPTY in names:
        raise TemplateError(f"`{key}` cannot take '{shown(pattern)}': a name is empty")
    return pattern
