"""What the steps of a list pass on to those that wait for them: env, conversations, cache keys."""

from ci_parallel.core.jobs import Scope, Upstream
from ci_parallel.core.plan import JobSpec
from ci_parallel.core.results import AttemptOutput, Conversation, Export, Status
from ci_parallel.core.structs import replace
from ci_parallel.engine.cache_keys import following, passed_on_by_step
from ci_parallel.engine.node import Node


class Inheritance:
    def __init__(self, owned: frozenset[str] = frozenset()) -> None:
        """`owned`: the runners whose conversation an earlier round has left to this list."""
        self._owned = owned
        # By runner: the latest conversation, whether or not its step completed.
        self.conversations: dict[str, Conversation] = {}
        self._exports: dict[int, tuple[Export, ...]] = {}
        # The attempts that hold a conversation which later steps may continue.
        self._prompts: dict[int, AttemptOutput] = {}
        # With the id of each one's step.
        self._cache_keys: dict[int, tuple[str, Upstream]] = {}

    def add(self, node: Node) -> None:
        """Takes what a member that has ended passes on."""
        if node.exports:
            self._exports[node.position] = node.exports
        self.conversations.update(node.conversations)
        body, result = node.step.body, node.result
        is_shared = isinstance(body, JobSpec) and body.shares_conversation
        if is_shared and result and result.status is Status.COMPLETED and result.last_attempt:
            self._prompts[node.position] = result.last_attempt
        if node.context.has_cache and result and (key := passed_on_by_step(node)):
            self._cache_keys[node.position] = (node.step.id, key)

    def scope_for(self, scope: Scope, upstream: int) -> Scope:
        """The list's scope, plus what the `upstream` steps have passed on, in plan order."""
        for position in sorted(self._exports):
            for export in self._exports[position] if upstream >> position & 1 else ():
                scope = scope.with_env(export.env) if export.env else scope
                scope = replace(scope, path=export.path + scope.path)
        if keys := dict(one for at, one in self._cache_keys.items() if upstream >> at & 1):
            scope = following(scope, keys)
        own = {
            attempt.conversation.runner: attempt.conversation
            for position, attempt in sorted(self._prompts.items())
            if attempt.conversation and upstream >> position & 1
        }
        if own or scope.own_conversations:
            conversations = {**scope.conversations, **own}
            scope = replace(
                scope, conversations=conversations, own_conversations=self._owned.union(own)
            )
        return scope

    def close(self) -> None:
        """Frees the conversations. A loop of lists would otherwise keep every prompt in memory."""
        for attempt in self._prompts.values():
            attempt.conversation = None
