"""What a dry run has found, in words."""

from collections.abc import Iterator, Sequence

from ci_parallel.core.keys import without_indexes
from ci_parallel.core.results import FailureEntry
from ci_parallel.core.values import Json, listing, plural
from ci_parallel.run.estimate import Estimate, RunnerEstimate

_MOST_LISTED = 20
_MOST_LINES = 40
_METHOD = (
    "Input tokens are estimated from the words and signs of each prompt, with no tokenizer;\n"
    "attachments, retries, later rounds and cache discounts are not counted.\n"
    "Files are read as they are now, though an earlier step may change them."
)


def describe_estimate(found: Estimate) -> Iterator[str]:
    notes = [f"{notice.label}: {notice.message}" for notice in found.notices]
    tolerated = describe_errors([one for one in found.errors if one.tolerated])
    if remarks := [*_first_of(notes), *(f"tolerated: {line}" for line in tolerated)]:
        yield from ["", *remarks]
    if found.first:
        yield from _first_prompt(*found.first)
    if not (found.runners or found.reused or found.not_known):
        return
    to_send = sum(runner.prompts for runner in found.runners.values())
    yield from ["", f"{plural(to_send, 'prompt')} to send, {found.reused:,} reused"]
    for name, runner in found.runners.items():
        yield f"  {name}: {plural(runner.prompts, 'prompt')}; {_usage_of(runner)}"
    if steps := list(dict.fromkeys(map(without_indexes, found.not_known))):
        yield f"  not counted, since they need what is not known yet: {listing(steps)}"
    if not all(runner.is_agent for runner in found.runners.values()):
        yield _METHOD


def describe_errors(errors: Sequence[FailureEntry]) -> list[str]:
    return _first_of([f"{result.key}: {error.message}" for result, error, _ in errors])


def _first_of(lines: list[str], most: int = _MOST_LISTED) -> list[str]:
    return lines[:most] + [f"… and {len(lines) - most:,} more"] * (len(lines) > most)


def _first_prompt(key: str, request: Json) -> Iterator[str]:
    yield from ["", f"The first prompt, {key}:"]
    attached = (f"attach: {one['path']}" for one in request.get("attachments", ()))
    system = [f"system: {request['system']}"] if "system" in request else []
    for text in (*system, *attached, request["prompt"]):
        yield from (f"  | {line}" for line in _first_of(text.split("\n"), _MOST_LINES))


def _usage_of(runner: RunnerEstimate) -> str:
    if runner.is_agent:
        return "an agent's tokens cannot be estimated"
    most = runner.most_output_tokens
    tokens = f"about {runner.input_tokens:,} tokens in"
    if most is not None:
        tokens += f", at most {most:,} out"
    if not runner.price:
        return f"{tokens}; set `price` for the cost"
    cost = f"about ${runner.cost(0):,.4f} for the input"
    if most is None:
        return f"{tokens}; {cost}; set `max_tokens` to bound the rest"
    return f"{tokens}; {cost}, at most ${runner.cost(most):,.4f} in all"
