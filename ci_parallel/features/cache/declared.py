"""What a job's `cache` declares, with its templates filled in, and the rules for those files."""

import os
import shlex
from collections.abc import Sequence
from pathlib import Path

from ci_parallel.core.errors import Code, Failure, StepError
from ci_parallel.core.events import Listener, Notice
from ci_parallel.core.globs import PathPatterns, escape, is_git_directory, parents_of
from ci_parallel.core.keys import indexes_in, is_within, without_indexes, without_rounds
from ci_parallel.core.results import Result
from ci_parallel.core.values import Json
from ci_parallel.features.cache.files import InputSnapshot
from ci_parallel.features.cache.storage import digest_of
from ci_parallel.plan.jobs import Job
from ci_parallel.plan.paths import paths_from, paths_within
from ci_parallel.system.tree import Tree, TreeEntry

_NO_OUTPUTS = (".git", "node_modules", "__pycache__")


class Declared:
    """One job's `cache` settings. The constructor and the checks raise StepError."""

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
        """Identifies the job in a cache, which plans with the same step ids may share."""
        return digest_of([self._plan_name, self._id_in_plan])

    @property
    def _id_in_plan(self) -> str:
        """Identifies the job by its items, since its position in a loop may differ between runs."""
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
        """Requires every pattern to match a file, since a typo would give false hits."""
        if not self.inputs.included:
            raise StepError(
                Code.CACHE_ERROR, "`inputs` is empty; name the files that the job reads"
            )
        for pattern in self.inputs.unmatched(inputs.files):
            message = f"the input '{pattern}' matches no file; paths are relative to the workspace"
            raise StepError(Code.CACHE_ERROR, message)

    def check_apart(self, inputs: InputSnapshot) -> None:
        """Rejects a file that is both an input and an output, since a hit would overwrite it."""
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
        entries = tree.find(self.outputs, follows_links=False)
        for path in (
            entry.path for entry in entries if is_git_directory(os.path.basename(entry.path))
        ):
            message = f'the outputs hold the repository {path}; to leave it alone, add "!{path}"'
            raise StepError(Code.CACHE_ERROR, message)
        return entries

    def written_beside_outputs(self, tree: Tree, since: float) -> str | None:
        """Finds a new file near outputs that were not made, as when a build goes to `lib`."""
        parents = [escape(os.path.dirname(glob.base)) or "." for glob in self.outputs.globs]
        entries = tree.find(
            PathPatterns(parents),
            follows_links=False,
            may_enter=lambda directory: os.path.basename(directory.path) not in _NO_OUTPUTS,
        )
        new = (file for file in entries if not file.is_directory and file.status.st_ctime >= since)
        return next((file.path for file in new if not self.inputs.excludes(file.path)), None)

    def check_made(self, outputs: Sequence[TreeEntry]) -> None:
        """An item of a loop may make nothing at all. `EmptyOutputs` judges those together."""
        if outputs or not self.job.scope.loops:
            for pattern in self.outputs.unmatched([entry.path for entry in outputs]):
                raise StepError(Code.CACHE_ERROR, _not_made(pattern))


def _not_made(pattern: str) -> str:
    return f"the output '{pattern}' was not made; paths are relative to the workspace"


class EmptyOutputs:
    """Finds a step of a loop whose `outputs` match nothing for any item, as after a typo."""

    def __init__(self, emit: Listener) -> None:
        self._emit = emit
        # By key without indexes: an output that was not made, or None once any item has made one.
        self._steps: dict[str, str | None] = {}

    def add(self, declared: Declared, *, has_made_any: bool) -> None:
        step = without_rounds(without_indexes(declared.job.key))
        if has_made_any:
            self._steps[step] = None
        elif declared.outputs.globs:
            self._steps.setdefault(step, declared.outputs.unmatched([])[0])

    def check(self, key: str, members: Sequence[Result], *, is_whole: bool) -> Failure | None:
        """A `LoopCheck`. If only some items have run, the others may be those that make files."""
        has_run_all = is_whole and not any(member.error or member.is_partial for member in members)
        for step, pattern in self._steps.items() if not indexes_in(key) else ():
            if pattern and is_within(step, without_rounds(key)):
                message = f"{_not_made(pattern)}, and no item of {step} made any"
                if has_run_all:
                    return Failure(Code.CACHE_ERROR, message)
                self._emit(Notice(message))
        return None


class Claims:
    """Records which job each output belongs to.

    Two jobs that shared an output would store or undo each other's work. Each glob is indexed by
    its rarest literal part, so that a path is compared with few globs.
    """

    def __init__(self) -> None:
        # The jobs' outputs, by workspace, then by literal part, then by the job's key.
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
        """Raises StepError if another job claims one of the outputs. May run in any thread."""
        own_key = without_rounds(declared.job.key)
        claims = self._claims.get(declared.root, {})
        for path in (file.path for file in outputs if not file.is_directory):
            substrings = (
                path[start : start + length]
                for length in self._lengths
                for start in range(len(path) - length + 1)
            )
            for literal in filter(claims.__contains__, substrings):
                for key, patterns in list(claims[literal].items()):
                    if key != own_key and patterns.covers(path):
                        message = (
                            f"{path} is also an output of {key}; give each job its own outputs"
                        )
                        raise StepError(Code.CACHE_ERROR, message)
