"""How a run is divided: what a shard leaves to `merge`, and what `merge` takes from the shards."""

from collections.abc import Sequence

from ci_parallel.core.errors import Failure
from ci_parallel.core.results import Status
from ci_parallel.engine.context import EngineContext
from ci_parallel.engine.node import Node
from ci_parallel.engine.replay import replay
from ci_parallel.plan.steps import Step


class ListSharding:
    """Decides where each step of one list runs. In a run that is not divided, all run here.

    Sets of steps are bit masks over positions, as in `Order`.
    """

    def __init__(self, steps: Sequence[Step], context: EngineContext, follows_shard: bool) -> None:
        """`follows_shard`: the list itself waits for a sharded loop, so no shard has run it."""
        self._is_shard = context.shard is not None
        self._results = None if follows_shard else context.shard_results
        self._follows_shard = follows_shard
        # The steps that are a sharded loop, or have one within.
        self._sharded = 0
        if context.shard or context.shard_results:
            self._sharded = sum(step.has_sharded_loop << at for at, step in enumerate(steps))
        self.left_to_merge: set[int] = set()

    @property
    def is_partial(self) -> bool:
        return self._is_shard and bool(self._sharded)

    @property
    def shard_failure(self) -> Failure | None:
        """In `merge`: a shard failed, so this list must run nothing that needs success."""
        return self._results.failure if self._results and self._sharded else None

    def follows_shard(self, upstream: int) -> bool:
        return self._follows_shard or bool(upstream & self._sharded)

    def leave_to_merge(self, node: Node, upstream: int) -> bool:
        """In a shard, skips a step that waits for a sharded loop. Returns whether it did."""
        if not (self._is_shard and upstream & self._sharded) or node.is_cleanup:
            return False
        self.left_to_merge.add(node.position)
        node.skip("it waits for a sharded loop, so `merge` runs it")
        return True

    def was_opened_by_shards(self, node: Node, upstream: int) -> bool:
        """In `merge`, whether the shards ran a loop within the step. Its `if` is then not asked."""
        if self._results is None or self.follows_shard(upstream):
            return False
        return self._is_sharded(node) and self._results.has_loop_within(node.key)

    def replay_if_recorded(self, node: Node, upstream: int) -> bool:
        """In `merge`, ends a step with the result that the shards have. Returns whether it did."""
        if self._results is None or self.follows_shard(upstream):
            return False
        ended = self._results.ends.get(node.key)
        if ended is None:
            return False
        # A sharded loop that the shards skipped is decided again, so that it cannot pass unrun.
        if self._is_sharded(node) and ended.result.status in (Status.SKIPPED, Status.COMPLETED):
            return False

        replay(node, self._results.ends)
        return True

    def _is_sharded(self, node: Node) -> bool:
        return bool(self._sharded >> node.position & 1)
