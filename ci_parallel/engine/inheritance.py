"""What the steps of a list pass on to those that wait for them: env, conversations, cache keys."""

from collections.abc import Mapping, Sequence

from msgspec import Struct

from ci_parallel.core.jobs import Scope, Upstream
from ci_parallel.core.plan import NOTHING, JobSpec
from ci_parallel.core.results import AttemptOutput, Conversation, Export, Status
from ci_parallel.core.structs import replace
from ci_parallel.engine.cache_keys import following, includes_upstream, passed_on_by_step
from ci_parallel.engine.node import Node

# Enough for as many chains of `depends_on` as run side by side.
_MOST_TOTALS_KEPT = 64


class _Contribution(Struct, frozen=True):
    """What one member passes on."""

    step_id: str
    exports: tuple[Export, ...]
    # The attempt that holds a conversation which later steps may continue.
    prompt: AttemptOutput | None
    cache_key: Upstream | None
    # The members whose cache keys are a part of that key, and need not be passed on as well.
    included: int


class _Total(Struct, frozen=True):
    """What a set of members passes on together."""

    env: Mapping[str, str] = NOTHING
    path: tuple[str, ...] = ()
    conversations: Mapping[str, Conversation] = NOTHING
    # By the id of the step.
    cache_keys: Mapping[str, Upstream] = NOTHING


class Inheritance:
    """Sets of members are bit masks over positions, as in `Order`."""

    def __init__(self, upstream: Sequence[int], owned: frozenset[str]) -> None:
        """`owned`: the runners whose conversation an earlier round has left to this list."""
        self._upstream = upstream
        self._owned = owned
        # By runner: the latest conversation, whether or not its step completed.
        self.conversations: dict[str, Conversation] = {}
        self._contributions: dict[int, _Contribution] = {}
        self._contributors = 0
        self._positions: dict[str, int] = {}
        # By set of members. The next step of a sequence adds one member to the latest total.
        self._totals: dict[int, _Total] = {}

    def add(self, node: Node) -> None:
        """Takes what a member that has ended passes on."""
        self.conversations.update(node.conversations)
        body, result, position = node.step.body, node.result, node.position
        assert result
        is_shared = isinstance(body, JobSpec) and body.shares_conversation
        prompt = result.last_attempt if is_shared and result.status is Status.COMPLETED else None
        key = passed_on_by_step(node) if node.context.has_cache else None
        if node.exports or prompt or key:
            included = self._upstream[position] if key and includes_upstream(node) else 0
            contribution = _Contribution(node.step.id, node.exports, prompt, key, included)
            self._contributions[position] = contribution
            self._contributors |= 1 << position
            self._positions[node.step.id] = position

    def scope_for(self, scope: Scope, position: int) -> Scope:
        """The list's scope, plus what the member's upstream steps have passed on, in plan order."""
        total = self._total_of(self._upstream[position] & self._contributors)
        if total.env:
            scope = scope.with_env(total.env, is_exported=True)
        if total.path:
            scope = replace(scope, path=total.path + scope.path)
        if total.cache_keys:
            scope = following(scope, total.cache_keys)
        if (own := total.conversations) or scope.own_conversations:
            conversations = {**scope.conversations, **own}
            scope = replace(
                scope, conversations=conversations, own_conversations=self._owned.union(own)
            )
        return scope

    def close(self) -> None:
        """Frees the conversations. A loop of lists would otherwise keep every prompt in memory."""
        self._totals.clear()
        for contribution in self._contributions.values():
            if contribution.prompt:
                contribution.prompt.conversation = None

    def _total_of(self, members: int) -> _Total:
        """Starts from the longest beginning of the members whose total is known."""
        rest = []
        while members and members not in self._totals:
            rest.append(members.bit_length() - 1)
            members ^= 1 << rest[-1]
        total = self._totals.pop(members, _Total())
        self._totals[members] = total
        for position in reversed(rest):
            members |= 1 << position
            self._totals[members] = total = self._plus(total, self._contributions[position])
            if len(self._totals) > _MOST_TOTALS_KEPT:
                del self._totals[next(iter(self._totals))]
        return total

    def _plus(self, total: _Total, added: _Contribution) -> _Total:
        env, path, conversations, keys = (
            total.env,
            total.path,
            total.conversations,
            total.cache_keys,
        )
        if added.exports:
            env = dict(env)
            for export in added.exports:
                env.update(export.env)
                path = export.path + path
        if conversation := added.prompt and added.prompt.conversation:
            conversations = {**conversations, conversation.runner: conversation}
        if added.included:
            others = (name for name in keys if not added.included >> self._positions[name] & 1)
            keys = {name: keys[name] for name in others}
        if added.cache_key:
            keys = {**keys, added.step_id: added.cache_key}
        return _Total(env, path, conversations, keys)
