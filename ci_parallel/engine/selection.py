"""Which steps and items run, when not all of them do."""

from collections.abc import Iterable, Sequence

from msgspec import Struct

from ci_parallel.core.results import Item
from ci_parallel.plan.steps import Loop, Members, Step


class Target:
    """What somebody wants of one step or item. It leads on to the targets within that."""

    # All of the step is wanted.
    is_whole = False
    # The step must not start, even if another waits for it.
    is_barred = False

    @property
    def is_wanted(self) -> bool:
        """Whether the step, or anything within it, is wanted."""
        return True

    def of_steps(self, steps: Sequence[Step]) -> "Sequence[Target | None]":
        return [None] * len(steps)

    def of_items(self, key: str, loop: Loop, items: Sequence[Item]) -> "Sequence[Target | None]":
        """`items` are those of the source, before `batch` has joined any."""
        return [None] * len(items)


class Whole(Target):
    is_whole = True


class InnerStep(Target):
    """One step of a list, by its id."""

    def __init__(self, step_id: str) -> None:
        self._step_id = step_id

    def of_steps(self, steps: Sequence[Step]) -> Sequence[Target | None]:
        return [Whole() if step.id == self._step_id else None for step in steps]


class Selection(Struct, frozen=True):
    """All that is wanted of one step or item."""

    targets: tuple[Target, ...] = ()
    # It is wanted whole because of a step around it, or of one that waits for it.
    is_needed: bool = False

    @property
    def is_whole(self) -> bool:
        return self.is_needed or any(target.is_whole for target in self.targets)

    @property
    def is_barred(self) -> bool:
        return any(target.is_barred for target in self.targets) and not self._has_wanted_target

    @property
    def runs(self) -> bool:
        return self._has_wanted_target or (self.is_needed and not self.is_barred)

    @property
    def is_everything(self) -> bool:
        return self.is_needed and not self.targets

    @property
    def _has_wanted_target(self) -> bool:
        return any(target.is_wanted for target in self.targets)

    def adding(self, target: Target | None) -> "Selection":
        """Makes the step needed: whole, or as far as the target says."""
        if target is None or self.is_barred:
            return Selection(self.targets, is_needed=True)
        return Selection((*self.targets, target), self.is_needed)

    def within(self, step: Step) -> "Selection":
        """The selection for a step that starts. A part of some steps would mean nothing."""
        joins_parts = isinstance(step.body, Loop) and step.body.source.joins_responses
        return EVERYTHING if step.has_rounds or step.first or joins_parts else self

    def of_steps(self, members: Members) -> "list[Selection]":
        """The selection for each member, where those that a selected one waits for are needed."""
        steps = members.steps
        chosen = self._split([target.of_steps(steps) for target in self.targets], len(steps))
        needed = 0
        for upstream, selection in zip(members.order.upstream, chosen, strict=True):
            needed |= upstream if selection.runs else 0
        return [
            selection.adding(None) if needed >> position & 1 else selection
            for position, selection in enumerate(chosen)
        ]

    def of_items(self, key: str, loop: Loop, items: Sequence[Item]) -> "list[Selection]":
        return self._split([part.of_items(key, loop, items) for part in self.targets], len(items))

    def _split(self, found: Sequence[Sequence[Target | None]], size: int) -> "list[Selection]":
        is_whole = self.is_whole
        rows = zip(*found, strict=True) if found else [()] * size
        return [Selection(tuple(filter(None, row)), is_whole) for row in rows]


EVERYTHING = Selection(is_needed=True)


def joined(selections: Iterable[Selection]) -> Selection:
    """The selection for a batch of items."""
    parts = list(selections)
    targets = dict.fromkeys(target for part in parts for target in part.targets)
    return Selection(tuple(targets), any(part.is_needed for part in parts))
