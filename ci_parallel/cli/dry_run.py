"""`run --dry-run`: the order, the limits, the number of items, and what the prompts would cost."""

import asyncio
from collections.abc import Iterator

from ci_parallel.cli.estimate import describe_errors, describe_estimate
from ci_parallel.core.errors import StepError, UsageError
from ci_parallel.core.plan import Apply, Gate, JobSpec, Loop, Members, SourceKind, Step, SubPlan
from ci_parallel.core.results import Kind
from ci_parallel.core.templates.template import render
from ci_parallel.core.text import printable
from ci_parallel.core.times import format_duration
from ci_parallel.core.values import Json, plural
from ci_parallel.github.commands import escape_commands
from ci_parallel.loader.sources.items import items_from
from ci_parallel.run.context import RunContext
from ci_parallel.run.estimate import Estimate, estimate


def preview(run: RunContext) -> tuple[str, UsageError | None]:
    """The text, and the errors that would fail the run."""
    plan, settings = run.loaded.plan, run.loaded.settings
    try:
        names = run.plan_names()
    except UsageError:  # a dry run need not have the real run's environment
        names = run.names
    lines = [
        (
            f"{plan.name or run.request.source.name}: "
            f"at most {plural(settings['run_limit'], 'job')} at once"
        ),
        *(
            f"  {key} {settings[key]['value']} ({settings[key]['from']})"
            for key in ("max_parallel", "failure_mode")
        ),
        *([f"  profile {settings['profile']}"] if settings.get("profile") else []),
        *(f"  {notice.label}: {notice.message}" for notice in run.loaded.notices),
        "",
    ]
    rows = list(_rows(plan.members, run, names, ""))
    width = max(len(label) for label, _ in rows)
    lines += [f"{label:<{width}}  {about}" for label, about in rows]
    # What follows the shards depends on their results.
    found = Estimate() if run.request.merge else asyncio.run(estimate(run))
    lines += describe_estimate(found)
    fatal = describe_errors([one for one in found.errors if not one.tolerated])
    error = UsageError(run.secrets.redact("\n".join(fatal))) if fatal else None
    return escape_commands(printable(run.secrets.redact("\n".join(lines)))), error


def _rows(
    members: Members, run: RunContext, names: dict[str, Json], indent: str
) -> Iterator[tuple[str, str]]:
    steps, order = members.steps, members.order
    for step, waits, link in zip(steps, order.waits, order.links, strict=True):
        inner = step.body.each if isinstance(step.body, Loop) else step
        facts: list[str] = [inner.kind]
        if inner.late_runner:
            facts[0] += f" on {inner.late_runner.source}"
        elif isinstance(inner.body, JobSpec) and inner.body.runner:
            facts[0] += f" on {inner.body.runner.name}"
        if isinstance(step.body, Loop):
            facts[0] += f" for {_items(step.body, run, names)}"
        facts += ["async"] * link.is_async
        if waits:
            facts.append(f"after {', '.join(steps[position].id for position in waits)}")
        yield indent + step.id, "; ".join([*facts, *_settings(step, inner)])
        if inner.members:
            # A sub-plan's inputs are not known yet.
            visible = {**names, "inputs": {}} if isinstance(inner.body, SubPlan) else names
            yield from _rows(inner.members, run, visible, indent + "  ")


def _settings(step: Step, inner: Step) -> Iterator[str]:
    if condition := inner.condition or step.condition:
        yield f"if {condition.expression.source}"
    if step.kind is Kind.JOIN:
        yield str(step.failure_mode)
    elif not isinstance(step.body, JobSpec | Gate | Apply):
        yield f"{step.max_parallel} at once, {step.failure_mode}"
    if isinstance(inner.body, Apply):
        source = inner.body.source
        yield f"from {source if isinstance(source, str) else source.source}"
        yield from ["checked"] * bool(inner.body.check) + ["commits"] * bool(inner.body.commit)
    if step.first:
        yield f"first {step.first}"
    if isinstance(step.body, Loop) and step.body.after is not None:
        yield "in the order of `after`"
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


def _items(loop: Loop, run: RunContext, names: dict[str, Json]) -> str:
    if loop.source.has_diff:
        return "the items of a diff"
    if loop.source.kind is SourceKind.STDIN:
        return "the items on stdin"
    try:
        count = len(
            items_from(run.request.workspace, loop.source.kind, render(loop.source.argument, names))
        )
    except StepError:
        return "items known only at run time"
    text = plural(count, "item")
    if loop.batch:
        count = -(-count // loop.batch)
        text += f" in {plural(count, 'batch')}"
    if loop.sharded and (shard := run.request.shard) and not run.request.timings:
        text += f" ({len(range(shard.number - 1, count, shard.total)):,} in this shard)"
    return text
