"""What `--dry-run` prints: the order, the limits, the items, and what the prompts would cost."""

import math
from collections.abc import AsyncIterator, Iterator, Sequence
from pathlib import Path

from ci_parallel.core.errors import StepError
from ci_parallel.core.keys import without_indexes
from ci_parallel.core.labels import Excerpt, label_of
from ci_parallel.core.results import FailureEntry, Kind
from ci_parallel.core.units import format_duration
from ci_parallel.core.values import Json, listing, plural
from ci_parallel.engine.extensions import Division
from ci_parallel.features.preview.dry_run import Estimate, RunnerEstimate
from ci_parallel.loader.load import Loaded
from ci_parallel.plan.steps import (
    Apply,
    Gate,
    ItemQuery,
    ItemReader,
    Items,
    JobSpec,
    Loop,
    Members,
    Step,
    SubPlan,
)
from ci_parallel.templates.lookup import Names

_MOST_LISTED = 20
_MOST_LINES = 40
_MOST_ROWS = 2000
_METHOD = (
    "Input tokens are estimated from the words and signs of each prompt, with no tokenizer;\n"
    "attachments, retries, later rounds and cache discounts are not counted.\n"
    "Files are read as they are now, though an earlier step may change them."
)


def describe_estimate(estimate: Estimate) -> Iterator[str]:
    notes = [f"{notice.label}: {notice.message}" for notice in estimate.notices]
    tolerated = describe_errors([failure for failure in estimate.errors if failure.tolerated])
    if remarks := [*_first_of(notes), *(f"tolerated: {line}" for line in tolerated)]:
        yield from ["", *remarks]
    if estimate.first:
        yield from _first_prompt(*estimate.first)
    if not (estimate.runners or estimate.reused or estimate.not_known):
        return
    to_send = sum(runner.prompts for runner in estimate.runners.values())
    yield from ["", f"{plural(to_send, 'prompt')} to send, {estimate.reused:,} reused"]
    for name, runner in estimate.runners.items():
        yield f"  {name}: {plural(runner.prompts, 'prompt')}; {_usage_of(runner)}"
    if steps := list(dict.fromkeys(map(without_indexes, estimate.not_known))):
        yield f"  not counted, since they need what is not known yet: {listing(steps)}"
    if not all(runner.is_agent for runner in estimate.runners.values()):
        yield _METHOD


def describe_jobs(estimate: Estimate, excerpt: Excerpt, *, is_partial: bool) -> Iterator[str]:
    """Lists what a partial run has selected, and what the cache would do."""
    if is_partial:
        yield from ["", f"{plural(len(estimate.jobs), 'job')} selected"]
        yield from _first_of([f"  {label_of(job, excerpt)}" for job in estimate.jobs], _MOST_ROWS)
    uses = [(job, job.last_attempt.cache) for job in estimate.jobs if job.last_attempt]
    if cached := [(job, use) for job, use in uses if use.key]:
        hits = sum(use.is_hit for _, use in cached)
        yield from ["", f"{hits:,} of {plural(len(cached), 'cached job')} would be a hit"]
        rows = [
            ("hit" if use.is_hit else "miss", label_of(job, excerpt), use.miss or "")
            for job, use in cached
        ]
        yield from _table(rows)


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return _first_of(lines, _MOST_ROWS)


def describe_errors(errors: Sequence[FailureEntry]) -> list[str]:
    return _first_of([f"{result.key}: {error.message}" for result, error, _ in errors])


def _first_of(lines: list[str], most: int = _MOST_LISTED) -> list[str]:
    return [*lines[:most], f"… and {len(lines) - most:,} more"] if len(lines) > most else lines


def _first_prompt(key: str, request: Json) -> Iterator[str]:
    yield from ["", f"The first prompt, {key}:"]
    attached = (f"attach: {attachment['path']}" for attachment in request.get("attachments", ()))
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


class Outline:
    """Describes the plan's settings, and each step in one line."""

    def __init__(self, read_items: ItemReader, workspace: Path, division: Division | None) -> None:
        """With a `division`, each sharded loop says how many of its items run here."""
        self._read_items = read_items
        self._workspace = workspace
        self._division = division
        # The tables of the loops whose items are worth listing.
        self._item_lines: list[str] = []

    async def lines(self, loaded: Loaded, file_name: str, names: Names) -> list[str]:
        plan, settings = loaded.plan, loaded.settings
        rows = [row async for row in self._rows(plan.members, names, "")]
        width = max(len(label) for label, _ in rows)
        return [
            f"{plan.name or file_name}: at most {plural(settings['run_limit'], 'job')} at once",
            *(
                f"  {key} {settings[key]['value']} ({settings[key]['from']})"
                for key in ("max_parallel", "failure_mode")
            ),
            *([f"  profile {settings['profile']}"] if settings.get("profile") else []),
            *(f"  {notice.label}: {notice.message}" for notice in loaded.notices),
            "",
            *(f"{label:<{width}}  {about}" for label, about in rows),
            *self._item_lines,
        ]

    async def _rows(
        self, members: Members, names: Names, indent: str
    ) -> AsyncIterator[tuple[str, str]]:
        steps, order = members.steps, members.order
        for step, waits, link in zip(steps, order.waits, order.links, strict=True):
            inner = step.each
            facts: list[str] = [inner.kind]
            if inner.late_runner:
                facts[0] += f" on {inner.late_runner.source}"
            elif isinstance(inner.body, JobSpec) and inner.body.runner:
                facts[0] += f" on {inner.body.runner.name}"
            if isinstance(step.body, Loop):
                facts[0] += (
                    f" for {step.body.source.description or await self._count(step.body, names)}"
                )
            if link.is_async:
                facts.append("async")
            if waits:
                facts.append(f"after {', '.join(steps[position].id for position in waits)}")
            yield indent + step.id, "; ".join([*facts, *_settings(step, inner)])
            if inner.members:
                # A sub-plan's inputs are not known yet.
                visible = {**names, "inputs": {}} if isinstance(inner.body, SubPlan) else names
                async for row in self._rows(inner.members, visible, indent + "  "):
                    yield row

    async def _count(self, loop: Loop, names: Names) -> str:
        try:
            query = ItemQuery(self._workspace, names, min_items=0, each=loop.each, is_dry_run=True)
            reading = self._read_items(loop.source, query)
            values = (reading if isinstance(reading, Items) else await reading).values
        except StepError:
            return "items known only at run time"
        count = len(values)
        if values and loop.source.describe_item(values[0]):
            rows = list(map(loop.source.describe_item, values))
            self._item_lines += ["", f"The items of {loop.each.id}:", *_table(rows)]
        text = plural(count, "item")
        if isinstance(loop.batch, int):
            count = math.ceil(count / loop.batch)
            text += f" in {plural(count, 'batch')}"
        if loop.sharded and self._division and loop.after is None:
            text += f" ({len(self._division.share_of(loop, count)):,} in this shard)"
        return f"{text} in a batch for each slot" if loop.batch == "auto" else text


def _settings(step: Step, inner: Step) -> Iterator[str]:
    """Describes a step's settings. `inner` is what each item runs, or else the step itself."""
    if condition := inner.condition or step.condition:
        yield f"if {condition.expression.source}"
    if step.kind is Kind.JOIN:
        yield str(step.failure_mode)
    elif not isinstance(step.body, JobSpec | Gate | Apply):
        yield f"{step.max_parallel} at once, {step.failure_mode}"
    if isinstance(inner.body, Apply):
        source = inner.body.source
        yield f"from {source if isinstance(source, str) else source.source}"
        if inner.body.check:
            yield "checked"
        if inner.body.commit:
            yield "commits"
    if step.first:
        yield f"first {step.first}"
    if isinstance(step.body, Loop) and step.body.after is not None:
        yield (
            f"after their dependencies' {step_id}"
            if (step_id := step.body.after_step)
            else "in the order of `after`"
        )
    if isinstance(inner.body, JobSpec) and inner.body.cache:
        yield "cached"
    if inner.worktree:
        yield "in a worktree"
    if inner.rounds:
        most = inner.rounds.most
        yield f"up to {plural(most, 'round') if isinstance(most, int) else f'{most.source} rounds'}"
    if inner.assertions:
        yield plural(len(inner.assertions), "assertion")
    failures, share = step.tolerance.failures, step.tolerance.share
    if failures or share:
        yield f"tolerates {failures or f'{share / 10_000:g}%'}"
    if inner.late_timeout:
        yield f"timeout {inner.late_timeout.source}"
    elif inner.timeout:
        yield f"timeout {format_duration(inner.timeout)}"
