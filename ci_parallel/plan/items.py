"""The contract between a loop and the source of its items."""

import asyncio
from collections.abc import Callable, Sequence
from pathlib import Path

from msgspec import Struct

from ci_parallel.core.attempts import LeftOut
from ci_parallel.core.values import Json
from ci_parallel.templates.lookup import Names


class ItemSource(Struct, frozen=True):
    """Where a loop's items come from, as the plan says it. Each kind of source is a subclass."""

    def default_name(self, variable: str) -> str | None:
        """A template that names each item, for a loop that has no `name`."""
        return None

    @property
    def leaves_out_files(self) -> bool:
        """Whether its loop's result has `left_out`."""
        return False

    @property
    def description(self) -> str | None:
        """What a dry run says in place of the number of items, if it should not count them."""
        return None


class Items(Struct, frozen=True):
    values: Sequence[Json]
    # A note for the user about how the items were read.
    notice: str | None = None
    # The files that the source looked at and made no item of.
    left_out: tuple[LeftOut, ...] | None = None
    # Set if these are only a part of the items. It reads the next part.
    read_more: Callable[[], "asyncio.Future[Items]"] | None = None


class ItemQuery(Struct, frozen=True):
    """What a source needs to know about the loop that is starting."""

    root: Path
    names: Names
    # The names outside the outermost loop around this one, if there is such a loop.
    names_outside_loops: Names | None = None
    min_items: int | None = None
    in_parts: bool = False
    is_dry_run: bool = False
    # Whether a step comes before the loop. In a dry run, that step has not written its files.
    follows_a_step: bool = False


# A reader that may take long returns a future, so that the run can be stopped meanwhile.
# It raises StepError, at once or through the future.
Reading = Items | asyncio.Future[Items]
ItemReader = Callable[[ItemSource, ItemQuery], Reading]
