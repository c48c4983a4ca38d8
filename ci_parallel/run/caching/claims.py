"""Which job each output belongs to. Two that shared one would store or undo each other's work."""

from collections.abc import Sequence
from pathlib import Path

from ci_parallel.core.errors import Code, StepError
from ci_parallel.core.keys import without_rounds
from ci_parallel.core.path_patterns import PathPatterns, parents_of
from ci_parallel.run.caching.declared import Declared
from ci_parallel.system.file_sets.tree import Found


class Claims:
    def __init__(self) -> None:
        # By workspace and the start of a glob, and then by job.
        self._claims: dict[tuple[Path, str], dict[str, PathPatterns]] = {}

    def add(self, declared: Declared) -> None:
        for glob in declared.outputs.globs:
            jobs = self._claims.setdefault((declared.root, glob.base), {})
            jobs[without_rounds(declared.job.key)] = declared.outputs

    def check(self, declared: Declared, outputs: Sequence[Found]) -> None:
        """May run in any thread. Raises StepError."""
        own = without_rounds(declared.job.key)
        for path in (one.path for one in outputs if not one.is_directory):
            for base in ("", *parents_of(path), path):
                for key, patterns in list(self._claims.get((declared.root, base), {}).items()):
                    if key != own and patterns.covers(path):
                        message = (
                            f"{path} is also an output of {key}; give each job its own outputs"
                        )
                        raise StepError(Code.CACHE_ERROR, message)
