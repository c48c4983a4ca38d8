"""What a job's `cache` declares, with its templates filled in, and the rules for those files."""

import os
import shlex
from collections.abc import Sequence
from pathlib import Path

from ci_parallel.core.errors import Code, StepError
from ci_parallel.core.globs import PathPatterns, is_git_directory, parents_of
from ci_parallel.core.keys import without_indexes, without_rounds
from ci_parallel.core.values import Json
from ci_parallel.features.cache.files import InputSnapshot
from ci_parallel.features.cache.storage import digest_of
from ci_parallel.plan.jobs import Job
from ci_parallel.plan.paths import paths_from, paths_within
from ci_parallel.system.tree import Tree, TreeEntry


class Declared:
    """Its methods raise StepError."""

    def __init__(self, job: Job, request: dict[str, Json], plan_name: str) -> None:
        assert job.spec.cache
        self.job = job
        self.request = request
        self._plan_name = plan_name
        self.variables = job.spec.cache.env
        names = job.scope.names
        self.root = job.scope.files.root
        self.inputs = PathPatterns(paths_from(job.spec.cache.inputs, names, "inputs"))
        self.outputs = PathPatterns(paths_within(job.spec.cache.outputs, names, "outputs"))

    @property
    def job_id(self) -> str:
        """Plans that share a cache may well have steps with the same id."""
        return digest_of([self._plan_name, self._id_in_plan])

    @property
    def _id_in_plan(self) -> str:
        """The same in the next run, even if the job's position in its loop is not."""
        names = [item.key or item.value for item in self.job.scope.items]
        return digest_of([without_indexes(self.job.key), names])

    @property
    def notes_name(self) -> str:
        return digest_of(
            [str(self.root), self._id_in_plan, self.inputs.patterns, self.outputs.patterns]
        )

    @property
    def script(self) -> str:
        """All the text in which the job may name a file, a program or a variable."""
        run = self.request["run"]
        command = run if isinstance(run, str) else shlex.join(run)
        return "\n".join([self.request.get("shell", ""), command, self.request.get("stdin", "")])

    def may_be_input(self, path: str) -> bool:
        return not (self.inputs.excludes(path) or self.outputs.covers(path))

    def check_inputs(self, inputs: InputSnapshot) -> None:
        """Each pattern on its own, since one with a typo would give false hits."""
        if not self.inputs.included:
            raise StepError(
                Code.CACHE_ERROR, "`inputs` is empty; name the files that the job reads"
            )
        for pattern in self.inputs.unmatched(inputs.files):
            message = f"the input '{pattern}' matches no file; paths are relative to the workspace"
            raise StepError(Code.CACHE_ERROR, message)

    def check_apart(self, inputs: InputSnapshot) -> None:
        """A hit replaces the outputs, and a source must never be replaced."""
        for path in filter(self.outputs.covers, inputs.files):
            raise StepError(
                Code.CACHE_ERROR,
                f"{path} is both an input and an output. If the job makes it from nothing, add "
                f'"!{self.outputs.matching(path)}" to `inputs`; '
                "if it edits it, take it out of `outputs`",
            )

    def find_outputs(self, tree: Tree) -> list[TreeEntry]:
        for glob in self.outputs.globs:
            for parent in parents_of(glob.base):
                if os.path.islink(tree.absolute(parent)):
                    message = (
                        f"the output {glob.base} is behind the link {parent}; name its real path"
                    )
                    raise StepError(Code.CACHE_ERROR, message)
        found = tree.find(self.outputs, follows_links=False)
        for path in (one.path for one in found if is_git_directory(os.path.basename(one.path))):
            message = f'the outputs hold the repository {path}; to leave it alone, add "!{path}"'
            raise StepError(Code.CACHE_ERROR, message)
        return found

    def check_made(self, outputs: Sequence[TreeEntry]) -> None:
        for pattern in self.outputs.unmatched([one.path for one in outputs]):
            message = f"the output '{pattern}' was not made; paths are relative to the workspace"
            raise StepError(Code.CACHE_ERROR, message)


# Which job each output belongs to. Two that shared one would store or undo each other's work.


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

    def check(self, declared: Declared, outputs: Sequence[TreeEntry]) -> None:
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
