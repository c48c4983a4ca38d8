"""Which job each output belongs to. Two that shared one would store or undo each other's work."""

from collections.abc import Sequence
from pathlib import Path

from ci_parallel.core.errors import Code, StepError
from ci_parallel.core.keys import without_rounds
from ci_parallel.core.path_patterns import PathPatterns
from ci_parallel.run.caching.declared import Declared
from ci_parallel.system.file_sets.tree import Found


class Claims:
    """Each glob is filed under its rarest literal part, so a path is compared with few of them."""

    def __init__(self) -> None:
        # By workspace, by that part, and then by job.
        self._claims: dict[Path, dict[str, dict[str, PathPatterns]]] = {}
        self._lengths: frozenset[int] = frozenset()

    def add(self, declared: Declared) -> None:
        claims = self._claims.setdefault(declared.root, {})
        key = without_rounds(declared.job.key)
        for glob in declared.outputs.globs:
            literal = min(reversed(glob.literals), key=lambda text: len(claims.get(text, ())))
            claims.setdefault(literal, {})[key] = declared.outputs
            self._lengths |= {len(literal)}

    def check(self, declared: Declared, outputs: Sequence[Found]) -> None:
        """May run in any thread. Raises StepError."""
        own = without_rounds(declared.job.key)
        claims = self._claims.get(declared.root, {})
        for path in (file.path for file in outputs if not file.is_directory):
            parts = (
                path[start : start + length]
                for length in self._lengths
                for start in range(len(path) - length + 1)
            )
            for literal in filter(claims.__contains__, parts):
                for key, patterns in list(claims[literal].items()):
                    if key != own and patterns.covers(path):
                        message = (
                            f"{path} is also an output of {key}; give each job its own outputs"
                        )
                        raise StepError(Code.CACHE_ERROR, message)
