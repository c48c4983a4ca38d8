"""`--only`: finds the steps and the items that the user has named."""

import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from ci_parallel.core.errors import Code, Failure, UsageError
from ci_parallel.core.keys import member_key
from ci_parallel.core.labels import Excerpt
from ci_parallel.core.results import Item
from ci_parallel.core.values import did_you_mean, listing, to_text
from ci_parallel.engine.selection import Target, Whole
from ci_parallel.plan.steps import Loop, Members, Step

_MOST_LISTED = 50
_ID = re.compile(r"[\w-]+(?:@\d+)?")


class _Part(NamedTuple):
    """One step on the way to what is named."""

    step_id: str
    # What is in its brackets.
    items: str | None = None


class Only:
    """One name of steps, as in `checks/lint` or `tests[*io*]`."""

    def __init__(self, text: str, members: Members) -> None:
        """Raises UsageError if the plan has no such step."""
        self._text = text
        wanted, steps = _parse(text), dict(steps_in(members))
        ids = tuple(part.step_id for part in wanted)
        paths = [ids] if ids in steps else [path for path in steps if path[-len(ids) :] == ids]
        if not paths:
            raise UsageError(f"--only {text} matches no step; {_hint_for(text, steps)}")
        # For each part with brackets that has matched no item so far: the items that there were.
        self._passed_over: dict[_Part, dict[str, None]] = {}
        self._matched: set[_Part] = set()
        routes = [(*map(_Part, path[: -len(ids)]), *wanted) for path in paths]
        self.targets = [_Route(self, route) for route in routes if _has_loops(route, steps)]
        if not self.targets:
            raise UsageError(f"--only {text} names items of a step that has no `for_each`")

    def failure(self, excerpt: Excerpt) -> Failure | None:
        """Call it after the run, since an inner loop has other items each time."""
        for part, seen in self._passed_over.items():
            if part not in self._matched:
                names = listing([excerpt(name, 80) for name in seen], _MOST_LISTED) or "none"
                message = f"--only {self._text} matches no item of '{part.step_id}', which has "
                return Failure(Code.ITEMS_ERROR, message + names)
        return None

    def matching(self, part: _Part, loop: Loop, items: Sequence[Item]) -> list[bool]:
        """An index goes before a name, and a name before a glob."""
        pattern = part.items
        if pattern is None:
            return [True] * len(items)
        size = loop.batch or 1
        names = list(map(_names_of, items))
        # With `batch: auto`, an index in the log is that of a batch, which differs from run to run.
        matches = [
            isinstance(size, int) and str(item.position // size) == pattern for item in items
        ]
        if not any(matches):
            matches = [pattern in own for own in names]
        if not any(matches):
            matches = [any(fnmatchcase(name, pattern) for name in own) for own in names]
        if any(matches):
            self._matched.add(part)
        else:
            self._passed_over.setdefault(part, {}).update(dict.fromkeys(own[0] for own in names))
        return matches


class _Route(Target):
    """The parts that are left to follow. `entered` is that of the loop whose items come next."""

    def __init__(self, only: Only, rest: Sequence[_Part], entered: _Part | None = None) -> None:
        self._only, self._rest, self._entered = only, rest, entered

    def of_steps(self, steps: Sequence[Step]) -> Sequence[Target | None]:
        part, *rest = self._rest
        is_loop = any(step.id == part.step_id and isinstance(step.body, Loop) for step in steps)
        if is_loop and (rest or part.items is not None):
            inner: Target = _Route(self._only, rest, part)
        else:
            inner = _Route(self._only, rest) if rest else Whole()
        return [inner if step.id == part.step_id else None for step in steps]

    def of_items(self, key: str, loop: Loop, items: Sequence[Item]) -> Sequence[Target | None]:
        assert self._entered
        inner = _Route(self._only, self._rest) if self._rest else Whole()
        matches = self._only.matching(self._entered, loop, items)
        return [inner if is_match else None for is_match in matches]


def steps_in(
    members: Members, path: tuple[str, ...] = ()
) -> Iterator[tuple[tuple[str, ...], Step]]:
    """Yields every step, with the ids that lead to it."""
    for step in members.steps:
        yield (*path, step.id), step
        if step.each.members:
            yield from steps_in(step.each.members, (*path, step.id))


def _parse(text: str) -> list[_Part]:
    """Takes dots too, as --set does. A path in brackets may have brackets of its own."""
    parts, rest = [], text.strip()
    while match := _ID.match(rest):
        step_id, rest, items = match[0].partition("@")[0], rest[match.end() :], None
        if rest.startswith("[") and (end := _closing_bracket(rest)):
            items, rest = rest[1:end], re.sub(r"^@\d+", "", rest[end + 1 :])
        parts.append(_Part(step_id, items))
        if not rest:
            return parts
        rest = rest[1:] if rest[0] in "/." else ""
    return [_Part(text)]


def _closing_bracket(text: str) -> int | None:
    depth = 0
    for position, character in enumerate(text):
        depth += (character == "[") - (character == "]")
        if not depth:
            return position
    return None


def _has_loops(route: Sequence[_Part], steps: dict[tuple[str, ...], Step]) -> bool:
    ids = tuple(part.step_id for part in route)
    return all(
        part.items is None or isinstance(steps[ids[:depth]].body, Loop)
        for depth, part in enumerate(route, 1)
    )


def _hint_for(text: str, steps: dict[tuple[str, ...], Step]) -> str:
    keys = {member_key("/".join(path[:-1]), path[-1]): step for path, step in steps.items()}
    names = [
        f"{key} ({step.first_line[:40]})" if step.first_line else key for key, step in keys.items()
    ]
    guess = did_you_mean(text, [*keys, *(step.id for step in keys.values())])
    return f"{f'{guess} The' if guess else 'the'} steps are: {listing(names, _MOST_LISTED)}"


def _names_of(item: Item) -> list[str]:
    """A mapping, such as a matrix's combination, also goes by each of its plain values."""
    mapping = item.value if isinstance(item.value, dict) else {}
    fields = [mapping["path"]] if "path" in mapping and item.key else mapping.values()
    values = (value for value in fields if value is not None and not isinstance(value, dict | list))
    return [item.key or to_text(item.value), *map(to_text, values)]
