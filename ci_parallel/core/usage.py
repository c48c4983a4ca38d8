"""The tokens and the money that prompts take."""

from collections.abc import Iterable
from typing import NotRequired, TypedDict

from msgspec import Struct
from msgspec.structs import astuple


class UsageFigures(TypedDict):
    """Usage as results and templates show it."""

    input_tokens: int | None
    output_tokens: int | None
    cost_usd: float | None
    cost_is_partial: NotRequired[bool]


class Usage(Struct, frozen=True, gc=False):
    """The tokens and the cost of one or more calls. An unknown figure is None, not 0."""

    input_tokens: int | None = None
    output_tokens: int | None = None
    cost_usd: float | None = None
    # These matter only for the price: the part of the input that a provider's cache gave, and the
    # extra charge for writing to that cache, as a number of input tokens.
    cache_read_tokens: int | None = None
    surcharge_tokens: float | None = None

    @property
    def figures(self) -> UsageFigures:
        return {
            "input_tokens": self.input_tokens,
            "output_tokens": self.output_tokens,
            "cost_usd": self.cost_usd,
        }

    @property
    def tokens(self) -> int:
        return (self.input_tokens or 0) + (self.output_tokens or 0)


def total_usage(usages: Iterable[Usage | None]) -> Usage | None:
    known = [usage for usage in usages if usage]
    if len(known) < 2:
        return known[0] if known else None
    columns = [
        [part for part in column if part is not None]
        for column in zip(*map(astuple, known), strict=True)
    ]
    return Usage(*(round(sum(column), 10) if column else None for column in columns))


class Forecast(Struct, frozen=True):
    """The most that a call is expected to use."""

    # The usage that follows from the request.
    known: Usage = Usage()
    # A guess at the usage that nothing limits, such as a reply without `max_tokens`.
    guessed: Usage = Usage()


class Spending(Struct, frozen=True):
    """The usage of several attempts."""

    usage: Usage = Usage()
    # Whether one of the attempts was paid for at an unknown cost.
    has_unpriced: bool = False

    @property
    def cost_is_partial(self) -> bool:
        return self.has_unpriced and self.usage.cost_usd is not None

    @property
    def figures(self) -> UsageFigures:
        figures = self.usage.figures
        if self.cost_is_partial:
            figures["cost_is_partial"] = True
        return figures
