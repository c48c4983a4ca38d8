"""Finds and parses the running workflow's files, for what GitHub's variables do not say.

A file that cannot be read is treated as absent.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import yaml
from msgspec import Struct

from ci_parallel.core.values import Json
from ci_parallel.system.git.status import GitError, git, has_commit, workflow_commit

_WORKFLOWS = ".github/workflows"
# The inputs that a merge shares with its shards, and those that keep it from finding them.
_SET_INPUTS = (
    *("plan", "run", "for-each", "inputs", "set", "profile", "working-directory", "mock"),
    *("matrix", "upload-artifact", "artifact-name"),
)


class ShardJobs(Struct, frozen=True):
    """What the workflow's files say about the jobs whose shards a merge finds, by their ids."""

    # The merge surely does not wait for these.
    not_needed: frozenset[str] = frozenset()
    # It needs these, and they always run shards of its plan.
    expected: frozenset[str] = frozenset()


class WorkflowFiles:
    """The workflows in the checkout. The methods block."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self.root = Path(environ.get("GITHUB_WORKSPACE") or ".")
        self.job_id = environ.get("GITHUB_JOB", "")
        self._environ = environ
        # In a reusable workflow the variable names the caller, and act does not set it.
        ref = environ.get("GITHUB_WORKFLOW_REF", "")
        self._name = ref.partition(f"/{_WORKFLOWS}/")[2].partition("@")[0]
        self._parsed: dict[str, list[Json]] = {}

    def with_running_job(self) -> list[Json]:
        """The workflows that may hold the running job."""
        named = self._having_job(self._versions(f"{_WORKFLOWS}/{self._name}") if self._name else [])
        if any("steps" in workflow["jobs"][self.job_id] for workflow in named):
            return named
        texts = dict.fromkeys(map(read_file, self._all_paths()))
        return self._having_job([parse(text) for text in texts if self.job_id.encode() in text])

    def shard_jobs(self, is_running_step: Callable[[Json], bool]) -> ShardJobs:
        """Reads the `needs` of the running job, which merges shards.

        A job in a reusable workflow is known by its id there, which need not be unique in the run.
        So an id counts as needed if any job that has it may be.
        """
        places = [place for first in self._started() for place in self._places_in(first, [])]
        # A workflow that we cannot read may hold the running job, under an id that another has too.
        has_unread = any(self._is_unread_call(place[-1]) for place in places)
        own = [
            place
            for place in places
            if place[-1].id == self.job_id
            and (steps := place[-1].steps)
            and (not has_unread or any(map(is_running_step, steps)))
        ]
        needed = [
            inner[-1]
            for place in own
            for job in place
            for earlier in job.needed()
            for inner in self._places_of(earlier, [])
        ]
        if not own or any(map(self._is_unread_call, needed)):
            return ShardJobs()
        ids = frozenset(place[-1].id for place in places)
        return ShardJobs(
            not_needed=ids - {self.job_id, *(job.id for job in needed)},
            expected=ids.intersection(*(place[-1].shard_jobs(is_running_step) for place in own)),
        )

    def _started(self) -> list[Json]:
        """The workflows of which one has started this run."""
        if self._name:
            return self._versions(f"{_WORKFLOWS}/{self._name}")
        title = self._environ.get("GITHUB_WORKFLOW")
        workflows = {path.name: parse(read_file(path)) for path in self._all_paths()}
        titled = [
            workflow
            for name, workflow in workflows.items()
            if isinstance(workflow, dict) and workflow.get("name", name) == title
        ]
        # Within a reusable workflow, act gives that one's title and not its caller's.
        is_called = any("workflow_call" in workflow.get("on", "") for workflow in titled)
        return list(workflows.values()) if is_called else titled

    def _places_in(self, workflow: Json, callers: list["_Job"]) -> Iterator[list["_Job"]]:
        """Yields each job of a workflow and of those that it calls, after the jobs that call it."""
        for job_id in mapping(workflow, "jobs"):
            yield from self._places_of(_Job(workflow, job_id), callers)

    def _places_of(self, job: "_Job", callers: list["_Job"]) -> Iterator[list["_Job"]]:
        yield [*callers, job]
        if all(job.uses != caller.uses for caller in callers):
            for workflow in self._called_by(job):
                yield from self._places_in(workflow, [*callers, job])

    def _called_by(self, job: "_Job") -> list[Json]:
        return self._versions(job.uses[2:]) if job.uses.startswith(("./", "$/")) else []

    def _is_unread_call(self, job: "_Job") -> bool:
        return bool(job.uses) and not self._called_by(job)

    def _having_job(self, workflows: list[Json]) -> list[Json]:
        return [each for each in workflows if mapping(mapping(each, "jobs"), self.job_id)]

    def _all_paths(self) -> list[Path]:
        return sorted(self.root.glob(f"{_WORKFLOWS}/*.y*ml"))

    def _versions(self, path: str) -> list[Json]:
        """A workflow as the checkout has it and as the run's own commit does, which may differ."""
        if path not in self._parsed:
            texts, commit = [read_file(self.root / path)], workflow_commit(self._environ)
            if commit and has_commit(self.root, commit, self._environ):
                # A sparse checkout has to fetch this one file.
                with suppress(GitError):
                    blob = f"{commit}:{path}"
                    texts.append(git(self.root, self._environ, "cat-file", "blob", blob))
            workflows = map(parse, dict.fromkeys(texts))
            self._parsed[path] = [each for each in workflows if mapping(each, "jobs")]
        return self._parsed[path]


class _Job:
    """A job as a workflow's file has it."""

    def __init__(self, workflow: Json, job_id: str) -> None:
        self.id = job_id
        self._workflow = workflow
        settings = mapping(mapping(workflow, "jobs"), job_id)
        self.uses = str(settings.get("uses", ""))
        self.steps = _as_list(settings.get("steps", []))
        self._has_condition = "if" in settings
        self._has_matrix = "strategy" in settings
        self._needs = [str(name).lower() for name in _as_list(settings.get("needs", []))]

    def needed(self) -> list["_Job"]:
        """The jobs of the same file that it needs, directly or not. GitHub ignores their case."""
        others = {name.lower(): name for name in mapping(self._workflow, "jobs")}
        jobs = [self]
        for job in jobs:
            jobs += (
                _Job(self._workflow, others.pop(name)) for name in job._needs if name in others
            )
        return jobs[1:]

    def shard_jobs(self, is_running_step: Callable[[Json], bool]) -> set[str]:
        """The jobs in its own `needs` that always run a shard with the inputs of its merge."""
        merges = [_set_inputs(step) for step in self.steps if is_running_step(step)]
        # With a matrix, each leg of the merge may be meant for another of those jobs.
        if self._has_matrix or len(merges) != 1:
            return set()
        if "${{" in str(merges[0]) or "upload-artifact" in merges[0]:
            return set()
        return {
            job.id
            for job in self.needed()
            if job.id.lower() in self._needs
            and not any(each._has_condition for each in (job, *job.needed()))
            for step in job.steps
            if "shard" in mapping(step, "with")
            and "if" not in step
            and _set_inputs(step) == merges[0]
        }


def _set_inputs(step: Json) -> dict[str, Json]:
    return {name: value for name, value in mapping(step, "with").items() if name in _SET_INPUTS}


def _as_list(value: Json) -> list[Json]:
    return value if isinstance(value, list) else [value]


def mapping(owner: Json, key: str) -> dict[str, Json]:
    value = owner.get(key) if isinstance(owner, dict) else None
    return value if isinstance(value, dict) else {}


def read_file(path: Path) -> bytes:
    with suppress(OSError):
        return path.read_bytes() if path.is_file() else b""
    return b""


def parse(text: bytes) -> Json:
    """Parses YAML with every scalar left as a string. Returns None if it is not valid."""
    with suppress(yaml.YAMLError, RecursionError):
        return yaml.load(text, getattr(yaml, "CBaseLoader", yaml.BaseLoader))
    return None
