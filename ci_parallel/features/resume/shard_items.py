"""Lets a re-run reuse the items of a sharded loop that passed in an earlier attempt.

An item is reused as a whole or not at all, since one of its commands may need the files of another.
So it is recognised before it starts, by all that it could depend on.
"""

import hashlib
import json
from collections.abc import Awaitable, Callable, Iterator, Sequence
from functools import partial

from ci_parallel.core.errors import StepError
from ci_parallel.core.events import Notice
from ci_parallel.core.keys import groups_around, without_indexes
from ci_parallel.core.results import Kind
from ci_parallel.core.structs import replace
from ci_parallel.core.values import Json, dumps_for_fingerprint, listing, plural
from ci_parallel.engine.extensions import Extensions, NodeType
from ci_parallel.engine.node import Node, Placement
from ci_parallel.engine.replay import replay
from ci_parallel.engine.rounds import DrivenGroup
from ci_parallel.features.resume.answers import AnswerPool, StoredAnswer, StoredItem
from ci_parallel.features.resume.checkouts import CheckoutWatch
from ci_parallel.features.resume.step_inputs import inputs_of
from ci_parallel.features.resume.stored_artifacts import NeededArtifacts, Restorer
from ci_parallel.features.resume.surroundings import Surroundings
from ci_parallel.loader.context import BuildContext
from ci_parallel.loader.document import Map, bare
from ci_parallel.loader.load import Loaded
from ci_parallel.plan.steps import JobSpec, Members, RerunSpec, Step
from ci_parallel.runners.services import Services
from ci_parallel.store.artifact_index import KeptFile

# These may depend on the machine, and change no result.
_LIMITS = ("max_parallel", "group_max_parallel")

# An item has a single fingerprint, which cannot tell these apart.
_OTHER_START = (
    "the plan, the item, a value that it reads, an environment variable or a file differs "
    "(the files that earlier steps write count too)"
)
LACKS_ARTIFACTS = (
    "its artifacts cannot come back: one is masked, missing or changed, or may be another job's "
    "(give each job `artifacts` of its own)"
)


def add_rerun(step: Step, section: Map, inner: BuildContext, context: BuildContext) -> Step:
    """Marks the items of a sharded loop as reusable. It must be called after the other keys."""
    if not section.get("shard") or not all(map(_can_be_skipped, step.walk())):
        return step
    # Other items need the files that an item with dependents makes.
    if "after" in section or any(within.save_to for within in step.walk() if within is not step):
        return step
    definition = json.dumps(bare(section), sort_keys=True)
    return replace(step, rerun=RerunSpec(definition, tuple(dict.fromkeys(context.reads.names))))


def _can_be_skipped(step: Step) -> bool:
    """A worktree step is reused by its own rules, and a job with `cache` has `reuse` off."""
    is_declined = isinstance(step.body, JobSpec) and step.body.reuse is False
    return not (is_declined or step.worktree or step.kind is Kind.APPLY)


class ShardItems:
    """Makes the nodes of sharded loops' items: each with its fingerprint, and reused if it can."""

    def __init__(
        self,
        loaded: Loaded,
        pool: AnswerPool | None,
        checkout: CheckoutWatch,
        services: Services,
        artifacts: NeededArtifacts,
        restorer: Restorer | None,
    ) -> None:
        self._pool = pool
        self._checkout = checkout
        self._services = services
        self._artifacts = artifacts
        self._restorer = restorer
        self._surroundings = Surroundings(services)
        self._paths = set(_item_paths(loaded.plan.members, "", is_shard=services.is_shard))
        # An earlier step may build ignored files, so the whole plan counts.
        self._plan_digest = self._digest(_without_limits(loaded)) if self._paths else ""
        self._passed = {item.key: item for item in pool.items.values()} if pool else {}
        self._reused = 0
        # The keys of the items that passed before and run again, by the reason.
        self._repeated: dict[str, list[str]] = {}

    def __call__(self, step: Step) -> NodeType | None:
        return self._make_node if step.rerun else None

    def holds(self, key: str) -> bool:
        """Whether the key is that of such an item, or of a step within one."""
        keys = (*groups_around(key), key) if self._paths else ()
        return not self._paths.isdisjoint(map(without_indexes, keys))

    def notices(self) -> Iterator[Notice]:
        if self._passed:
            passed = plural(len(self._passed), "item")
            lines = [f"reused {self._reused:,} of {passed} that passed in an earlier attempt"]
            lines += [f"not {listing(keys)}: {why}" for why, keys in self._repeated.items()]
            yield Notice("\n".join(lines))

    def _make_node(self, placement: Placement, extensions: Extensions) -> Node:
        scheduler, parent, position, key, step, scope, item = placement
        assert parent
        assert item
        if without_indexes(key) in self._paths:
            fingerprint = self._fingerprint(placement)
            item = replace(item, fingerprint=fingerprint)
            if found := self._find(key, fingerprint):
                answer, files = found
                return _ReusedItem(
                    placement._replace(item=item), extensions, partial(self._take, answer, files)
                )
        return scheduler.make_node(parent, position, key, replace(step, rerun=None), scope, item)

    def _fingerprint(self, placement: Placement) -> str:
        key, step = placement.key, placement.step
        assert step.rerun
        checkout = self._checkout.state_before(key.rpartition("[")[0])
        variables = self._surroundings.variables_digest(step.rerun.definition, is_portable=True)
        # The plan's digest stands for the step's definition, which may have limits in it.
        inputs = inputs_of(step, replace(step.rerun, definition=self._plan_digest), placement.scope)
        # `resume` may name the output of another workflow run, whose passes do not count.
        run_id = self._services.environ.get("GITHUB_RUN_ID")
        made = self._checkout.made.digest_for_item(key)
        files = [checkout.state, checkout.untracked, made]
        return self._digest([run_id, key, inputs, files, variables])

    def _digest(self, value: Json) -> str:
        encoded = self._surroundings.portable(dumps_for_fingerprint(value))
        return hashlib.sha256(encoded).hexdigest()[:32]

    def _find(self, key: str, fingerprint: str) -> tuple[StoredAnswer, list[KeptFile]] | None:
        answer = self._pool.items.get(fingerprint) if self._pool else None
        files = self._artifacts.to_restore(key, answer.artifacts) if answer else None
        if answer and files is not None:
            return answer, files
        if key in self._passed:
            difference = self._checkout.difference_from(self._passed[key].checkout)
            why = LACKS_ARTIFACTS if answer else difference or _OTHER_START
            self._repeated.setdefault(why, []).append(key)
        return None

    async def _take(self, answer: StoredAnswer, files: Sequence[KeptFile]) -> StoredItem:
        """Brings back an item's artifacts and logs. Raises StepError."""
        assert self._pool
        assert answer.load_item
        if files and self._restorer:
            await self._restorer.restore(answer.key, files)
        stored = answer.load_item()
        for key, log in stored.logs.items():
            self._services.logs.write(key, [log], self._services.secrets)
        self._pool.take_item(answer)
        self._reused += 1
        return stored


class _ReusedItem(DrivenGroup):
    """An item that ends as it did in an earlier attempt."""

    _stored: StoredItem

    def __init__(
        self,
        placement: Placement,
        extensions: Extensions,
        take: Callable[[], Awaitable[StoredItem]],
    ) -> None:
        super().__init__(placement, extensions)
        self._take = take

    async def drive(self) -> None:
        self._stored = await self._take()

    def finish(self) -> None:
        try:
            if self.error:
                raise self.error
            ended = self._stored.ends[self.key]
            result = replace(ended.result, item=self.item)
            self._save(result)
        except StepError as error:
            self.fail_to_start(error.failure)
        else:
            replay(self, {**self._stored.ends, self.key: replace(ended, result=result)})


def _item_paths(members: Members, prefix: str, *, is_shard: bool) -> Iterator[str]:
    """Yields the keys, without indexes, of the items whose files no later step can need.

    In a run that is no shard, the steps that wait for a loop run on the same machine.
    """
    for position, step in enumerate(members.steps):
        if not is_shard and any(mask >> position & 1 for mask in members.order.upstream):
            continue
        inner = step.each
        path = prefix + step.id + ("" if inner is step else "[]")
        if inner.rerun:
            yield path
        elif inner.members:
            yield from _item_paths(inner.members, f"{path}/", is_shard=is_shard)


def _without_limits(loaded: Loaded) -> Json:
    document = bare(loaded.document)
    defaults = {key: value for key, value in document["defaults"].items() if key not in _LIMITS}
    return [{**document, "defaults": defaults}, loaded.inputs]
