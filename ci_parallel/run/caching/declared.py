"""What a job's `cache` declares, with its templates filled in, and the rules for those files."""

import os
import platform
from collections.abc import Sequence
from contextlib import suppress
from functools import cache

from ci_parallel.core.errors import Code, StepError
from ci_parallel.core.jobs import Job
from ci_parallel.core.keys import without_indexes
from ci_parallel.core.path_patterns import PathPatterns, parents_of, paths_from, paths_within
from ci_parallel.core.values import Json, to_text
from ci_parallel.store.cache.key import KeyParts, digest_of
from ci_parallel.system.file_sets.inputs import Snapshot
from ci_parallel.system.file_sets.tree import Found, Tree


class Declared:
    """Its methods raise StepError."""

    def __init__(self, job: Job, request: dict[str, Json]) -> None:
        assert job.spec.cache
        self.job = job
        self._request = request
        self._variables = job.spec.cache.env
        names = job.scope.names
        self.root = job.scope.files.root
        self.inputs = PathPatterns(paths_from(job.spec.cache.inputs, names, "inputs"))
        self.outputs = PathPatterns(paths_within(job.spec.cache.outputs, names, "outputs"))

    @property
    def job_id(self) -> str:
        """The same in the next run, even if the job's position in its loop is not."""
        names = [item.key or item.value for item in self.job.scope.items]
        return digest_of([without_indexes(self.job.key), names])

    def key_parts(self, inputs: Snapshot) -> KeyParts:
        scope, schema = self.job.scope, self.job.step.schema
        variables = {name: scope.names["env"].get(name) for name in (*self._variables, *scope.env)}
        settings = {
            "the script": self._request["run"],
            "the shell": self._request.get("shell"),
            "`stdin`": self._request.get("stdin"),
            "the working directory": scope.directory,
            "PATH": scope.path,
            "`outputs`": sorted(self.outputs.patterns),
            "`output_schema`": schema and schema.document,
            "the system": _system(),
        }

        def digests(values: dict[str, Json]) -> dict[str, str]:
            # Without the workspace's path, so that another clone has the same key.
            texts = {name: to_text([value]) for name, value in values.items()}
            return {name: digest_of(text.split(str(self.root))) for name, text in texts.items()}

        upstream = dict(scope.upstream_keys)
        return KeyParts(inputs.contents, upstream, digests(variables), digests(settings))

    def check_inputs(self, inputs: Snapshot) -> None:
        """Each pattern on its own, since one with a typo would give false hits."""
        if not self.inputs.included:
            raise StepError(
                Code.CACHE_ERROR, "`inputs` is empty; name the files that the job reads"
            )
        for pattern in self.inputs.unmatched(inputs.files):
            message = f"the input '{pattern}' matches no file; paths are relative to the workspace"
            raise StepError(Code.CACHE_ERROR, message)

    def check_apart(self, inputs: Snapshot) -> None:
        """Outputs are removed before the job runs, and a source must never be."""
        for path in filter(self.outputs.covers, inputs.files):
            raise StepError(
                Code.CACHE_ERROR,
                f"{path} is both an input and an output. If the job makes it from nothing, add "
                f'"!{self.outputs.matching(path)}" to `inputs`; '
                "if it edits it, take it out of `outputs`",
            )

    def find_outputs(self, tree: Tree) -> list[Found]:
        for glob in self.outputs.globs:
            for parent in parents_of(glob.base):
                if os.path.islink(tree.absolute(parent)):
                    message = (
                        f"the output {glob.base} is behind the link {parent}; name its real path"
                    )
                    raise StepError(Code.CACHE_ERROR, message)
        found = tree.find(self.outputs, follows_links=False)
        for path in (one.path for one in found if os.path.basename(one.path) == ".git"):
            message = f'the outputs hold the repository {path}; to leave it alone, add "!{path}"'
            raise StepError(Code.CACHE_ERROR, message)
        return found

    def check_made(self, outputs: Sequence[Found]) -> None:
        for pattern in self.outputs.unmatched([one.path for one in outputs]):
            message = f"the output '{pattern}' was not made; paths are relative to the workspace"
            raise StepError(Code.CACHE_ERROR, message)


@cache
def _system() -> list[str]:
    """With the distribution, since what is built on one may not run on another."""
    system = [platform.system(), platform.machine()]
    with suppress(OSError):
        system += [platform.freedesktop_os_release().get(name, "") for name in ("ID", "VERSION_ID")]
    return system
