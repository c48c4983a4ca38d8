"""Chooses the system prompts that are marked for a provider's prompt cache."""

from ci_parallel.runners.prompt.base import PreparedPrompt

# In characters. No model caches less than 512 tokens.
_SHORTEST_CACHED = 2000
_SAME_FOR_ALL_ITEMS = ("inputs", "github", "run")


class CacheMarks:
    def __init__(self) -> None:
        # A gateway may know nothing of caching.
        self.are_rejected = False
        # The hashes of the long system prompts that items have sent.
        self._systems: set[int] = set()

    def should_mark(self, prepared: PreparedPrompt) -> bool:
        """Writing to the cache costs extra, so only what other items will read is marked."""
        system, template = prepared.system or "", prepared.spec.system
        has_others = any(len(loop.items) > 1 for loop in prepared.job.scope.loops)
        if self.are_rejected or not has_others or len(system) < _SHORTEST_CACHED:
            return False
        is_fixed = template is None or all(
            path[0] in _SAME_FOR_ALL_ITEMS
            for expression in template.expressions
            for path in expression.paths
        )
        was_sent = hash(system) in self._systems
        self._systems.add(hash(system))
        return is_fixed or was_sent
