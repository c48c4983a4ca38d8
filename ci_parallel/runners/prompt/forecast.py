"""What a prompt counts for in a budget, before it is sent and if its runner reports no usage."""

from ci_parallel.core.structs import replace
from ci_parallel.core.usage import Forecast, Usage
from ci_parallel.core.values import Json
from ci_parallel.runners.prompt.usage import priced

# The estimate of the input can be too low, most of all for code.
_INPUT_MARGIN = 1.5
# Guesses, which give way to what the step's calls turn out to use.
_ADDED_BY_SERVER_TOKENS = 1000
_ATTACHMENT_TOKENS = 8192
_UNCAPPED_REPLY_TOKENS = 8192
_AGENT = Usage(200_000, 10_000, 1.0)


def forecast_of_call(input_tokens: int, cap: int | None, attachments: int, price: Json) -> Forecast:
    known = Usage(round(input_tokens * _INPUT_MARGIN), cap or 0)
    unknown_input = _ADDED_BY_SERVER_TOKENS + attachments * _ATTACHMENT_TOKENS
    guessed = Usage(unknown_input, 0 if cap else _UNCAPPED_REPLY_TOKENS)
    return Forecast(priced(known, price), priced(guessed, price))


def with_estimates(reported: Usage, estimate: Usage, price: Json) -> Usage:
    """A gateway that does not count reports 0, which no real call can use."""
    input_tokens = reported.input_tokens or estimate.input_tokens
    output_tokens = reported.output_tokens or estimate.output_tokens
    usage = replace(reported, input_tokens=input_tokens, output_tokens=output_tokens)
    has_only_cost = reported.cost_usd and not reported.tokens
    return usage if has_only_cost else priced(usage, price)


def forecast_of_agent(input_tokens: int, price: Json) -> Forecast:
    """An agent takes as many turns as it likes, and sends the whole conversation in each."""
    return Forecast(priced(Usage(input_tokens, 0), price), priced(_AGENT, price))
