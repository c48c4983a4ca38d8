"""Passes cache keys from steps and items to the cached jobs that wait for them.

A job's key includes the keys of the jobs before it, so a change there makes it run again.
"""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress

from ci_parallel.core.attempts import UNCACHED, CacheUse
from ci_parallel.core.errors import StepError
from ci_parallel.core.results import Result
from ci_parallel.core.structs import replace
from ci_parallel.engine.dependencies import ItemGraph, UpstreamTotals
from ci_parallel.engine.node import Node
from ci_parallel.plan.jobs import Scope, Upstream
from ci_parallel.plan.paths import paths_from
from ci_parallel.plan.steps import Data, JobSpec, Loop, Order, Step, SubPlan
from ci_parallel.templates.lookup import Names
from ci_parallel.templates.template import render


class StepKeys:
    """Passes the cache keys of a list's steps to the steps that wait for them."""

    def __init__(self, order: Order) -> None:
        self._order = order
        self._positions: dict[str, int] = {}
        # For each position: the step's id, its key, and a bit mask of the steps that the key
        # covers.
        self._keys: dict[int, tuple[str, Upstream, int]] = {}
        # A bit mask of the steps that have a key to pass on.
        self._contributors = 0
        self._totals = UpstreamTotals[Mapping[str, Upstream]]({}, self._add_key)

    def add(self, position: int, node: Node) -> None:
        if key := _passed_on_by_step(node):
            included = self._order.upstream[position] if _includes_upstream(node) else 0
            self._keys[position] = (node.step.id, key, included)
            self._positions[node.step.id] = position
            self._contributors |= 1 << position

    def scope_for(self, scope: Scope, position: int) -> Scope:
        return _with_upstream_keys(
            scope, self._totals.of(self._order.upstream[position] & self._contributors)
        )

    def _add_key(self, keys: Mapping[str, Upstream], position: int) -> Mapping[str, Upstream]:
        """Adds a step's key to `keys`, and drops the keys that it already covers."""
        step_id, key, included = self._keys[position]
        others = {name: keys[name] for name in keys if not included >> self._positions[name] & 1}
        return {**others, step_id: key}


class ItemKeys:
    """Under `after`, passes the cache keys of items to the items that wait for them."""

    def __init__(self, loop: Loop, graph: ItemGraph) -> None:
        self._graph = graph
        self._keys: dict[int, Upstream] = {}

    def add(self, position: int, node: Node) -> None:
        # For a step within the item, this also has the keys of the steps before it.
        is_item = node.item is not None
        waited_for = self._waited_for(position) if is_item else node.scope.upstream
        if key := _passed_on_by_item(node, waited_for.values()):
            self._keys[position] = key

    def scope_for(self, scope: Scope, position: int) -> Scope:
        return _with_upstream_keys(scope, self._waited_for(position))

    def _waited_for(self, position: int) -> dict[str, Upstream]:
        known = (earlier for earlier in self._graph.waits[position] if earlier in self._keys)
        return {self._graph.keys[earlier]: self._keys[earlier] for earlier in known}


def _passed_on_by_job(use: CacheUse) -> Upstream:
    return Upstream(use.key or UNCACHED, uses_secret=use.uses_secret)


def _passed_on_by_step(node: Node) -> Upstream | None:
    """Returns one key for all the jobs with `cache` within a step, or None if it has none."""
    assert node.result
    attempts = (result.last_attempt for result in node.result.walk() if result.last_attempt)
    keys = [_passed_on_by_job(attempt.cache) for attempt in attempts if attempt.cache.key]
    return _combined([*keys, *_skipped_inputs_within(node)])


def _includes_upstream(node: Node) -> bool:
    """Whether the step's key already covers the keys of all the steps that it waited for.

    A job's key covers those keys, but only if this run computed it for this workspace. So a reused
    job does not count, and neither does a step with a worktree anywhere within it.
    """
    assert node.result
    if not node.attempts or any(step.worktree for step in node.step.walk()):
        return False
    attempts = (result.last_attempt for result in node.result.walk() if result.last_attempt)
    return any(attempt.cache.key and not attempt.reuse.origin for attempt in attempts)


def _passed_on_by_item(node: Node, waited_for: Iterable[Upstream]) -> Upstream | None:
    """Returns the key that an item passes on to the items that are `after` it.

    `after` says that the item's work is needed, so a job without `cache` makes the item uncached.
    An item that ran no job passes on the keys that it waited for, since it has none of its own to
    cover them.
    """
    assert node.result
    jobs = (result for result in node.result.walk() if result.is_job)
    keys = [_passed_on_by_job(job.last_attempt.cache) for job in jobs if job.last_attempt]
    return _combined([*(keys or waited_for), *_skipped_inputs_within(node)])


def _combined(parts: list[Upstream]) -> Upstream | None:
    """Combines keys into one, which is UNCACHED if any of them is."""
    if not parts:
        return None
    keys = sorted({part.key for part in parts})
    if UNCACHED in keys:
        return Upstream(UNCACHED)
    inputs = frozenset().union(*(part.skipped_inputs for part in parts))
    uses_secret = any(part.uses_secret for part in parts)
    return Upstream(hashlib.sha256(" ".join(keys).encode()).hexdigest(), inputs, uses_secret)


def _with_upstream_keys(scope: Scope, upstream: Mapping[str, Upstream]) -> Scope:
    """Adds keys to a scope. Two under one name are combined, since ids repeat in nested lists."""
    merged = {**scope.upstream, **upstream}
    for name in scope.upstream.keys() & upstream.keys():
        merged[name] = _combined([scope.upstream[name], upstream[name]]) or upstream[name]
    return replace(scope, upstream=merged)


def _skipped_inputs_within(node: Node) -> Iterator[Upstream]:
    step = node.step
    if node.attempts and not step.has_rounds:
        # The step has started, so its own `env` and inputs are already among its names.
        step = replace(step, env={}, body=step.members or step.body)
    return _skipped_inputs(step, node.result, node.scope.names)


def _skipped_inputs(step: Step, result: Result | None, names: Names) -> Iterator[Upstream]:
    """Yields the inputs of the jobs with `cache` that did not run, which a later job may read.

    Most of those jobs never had a scope, so their template names are rebuilt here. Where that is
    not enough to tell the inputs, as for the items of a skipped loop, it yields UNCACHED.
    """
    body = step.body
    has_key = result and result.is_job and result.last_attempt and result.last_attempt.cache.key
    if has_key or not any(isinstance(job.body, JobSpec) and job.body.cache for job in step.walk()):
        return
    names = _with_values(names, "env", step.env)
    if isinstance(body, JobSpec) and body.cache:
        yield _inputs_of(body.cache.inputs, names)
    elif isinstance(body, Loop):
        for member in result.members if result else ():
            if member.item:
                loop = {"index": member.item.position}
                item_names = {**names, body.variable: member.item.value, "loop": loop}
                yield from _skipped_inputs(body.each, member, item_names)
        if not result or not result.attempts or result.group.unstarted:
            unknown = {name: names[name] for name in names.keys() - {body.variable, "loop"}}
            yield from _skipped_inputs(body.each, None, unknown)
    elif step.members:
        if isinstance(body, SubPlan):
            rendered = _with_values(names, "inputs", body.inputs)["inputs"]
            inputs = {name: rendered[name] for name in rendered.keys() & body.inputs.keys()}
            defaults = body.plan.input_defaults
            inputs |= {name: defaults[name] for name in defaults.keys() - body.inputs.keys()}
            names = _with_values({**names, "inputs": inputs}, "env", body.plan.env)
        results = {member.step_id: member for member in result.members} if result else {}
        for inner in step.members.steps:
            yield from _skipped_inputs(inner, results.get(inner.id), names)


def _with_values(names: Names, group: str, data: Mapping[str, Data]) -> Names:
    """Renders `data` into `names[group]`. A value that cannot be rendered is left undefined."""
    if not data:
        return names
    values = {name: value for name, value in names[group].items() if name not in data}
    for name in data:
        with suppress(StepError):
            values[name] = render(data[name], names)
    return {**names, group: values}


def _inputs_of(inputs: Data, names: Names) -> Upstream:
    try:
        # A skipped job has no key. Later jobs hash the files that these patterns match.
        return Upstream("", frozenset([tuple(paths_from(inputs, names, "inputs"))]))
    except StepError:
        return Upstream(UNCACHED)
