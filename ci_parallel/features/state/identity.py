"""Which step of which workflow this is, and the names and the record that say so.

No variable names one use of a step, so its identity is put together from all that may differ
between two uses. Keys and names hold only digests of it.
"""

import hashlib
import json
import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress

from msgspec import Struct

from ci_parallel.core.values import Json, parse_json, to_text
from ci_parallel.features.shards.division import Shard

# The members that the action adds to its artifact.
RECORD = "workflow-step.json"
USED_TIMINGS = "used-timings.json"
RECORD_VERSION = 1

# The inputs that decide what a step does. The others say where things go, and a workflow may well
# put the number of the attempt into those.
_DEFINING_INPUTS = (
    *("plan", "run", "for-each", "inputs", "set", "profile"),
    *("max-parallel", "failure-mode", "max-parallel-ceiling"),
)
_TAG_LENGTH = 8
_DEFAULT_NAME = re.compile(
    r"ci-parallel-(?:[\w-]*-)?attempt(?P<attempt>[0-9]{1,9})-"
    r"(?P<step>[0-9a-f]{8})(?P<plan>[0-9a-f]{8})?[0-9a-f]{8}(?:-shard-[0-9]+)?"
)


def digest(*parts: Json) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


class WorkflowStepRecord(Struct, frozen=True):
    """The content of `workflow-step.json`, by which later jobs and attempts know an artifact."""

    version: int
    identity: str
    attempt: int
    # The job and its matrix values, in words for a message.
    label: str
    # The job's id, and the runner's system in words.
    job: str
    system: str
    # Shards belong together if this is the same. It is a digest of the word in the input `matrix`,
    # or else of the job and the step.
    shard_set: str
    # A digest of the job, the step and the matrix values.
    leg: str
    # Each name and value as a digest, since a value may be masked in one job and not in another.
    matrix: dict[str, str]
    # These two are set for a shard.
    plan: str | None
    shard: Shard | None


class DefaultName(Struct, frozen=True):
    """What an artifact's default name says, which saves downloading those of other steps."""

    attempt: int
    step_tag: str
    plan_tag: str | None

    @classmethod
    def parse(cls, name: str) -> "DefaultName | None":
        match = _DEFAULT_NAME.fullmatch(name)
        return cls(int(match["attempt"]), match["step"], match["plan"]) if match else None


def tag_of(whole: str) -> str:
    return whole[:_TAG_LENGTH]


class WorkflowStep:
    """One use of the action: a step in one matrix leg of one job, with its inputs."""

    def __init__(
        self,
        environ: Mapping[str, str],
        inputs: Mapping[str, str],
        *,
        directory: str,
        shard: Shard | None,
        plan_digest: str | None,
        is_mock: bool,
        redact: Callable[[str], str],
    ) -> None:
        """`directory` is relative to the checkout. A shard and a merge have a `plan_digest`."""
        self.shard = shard
        self.is_under_act = "ACT" in environ
        self.run_id = digest(environ.get("GITHUB_RUN_ID"))
        attempt = environ.get("GITHUB_RUN_ATTEMPT", "")
        self.attempt = int(attempt) if attempt.isdecimal() else 1
        self._job, self._step = environ.get("GITHUB_JOB", ""), environ.get("GITHUB_ACTION", "")
        self._redact = redact
        self._values = _matrix_values(inputs["matrix"])
        self.matrix = {digest(name): digest(value) for name, value in self._values.items()}
        self._leg = digest(self._job, self._step, self.matrix)
        # A digest of the word that the user gave as the input `matrix`.
        self.word = self.matrix.get(digest(""))
        self.has_id = not (self._step.startswith("__") or self._step.isdigit())

        # A branch reads the default branch's cache, so the ref is left out.
        workflow = environ.get("GITHUB_WORKFLOW_REF", "").partition("@")[0]
        # A mock run shares nothing with a real one.
        context = digest(workflow or environ.get("GITHUB_WORKFLOW"), directory, is_mock)
        self._system = runner = f"{environ.get('RUNNER_OS', '')} {environ.get('RUNNER_ARCH', '')}"
        # A secret is left out, since a token differs in each attempt and a digest can be guessed.
        given = {name: redact(inputs[name]) for name in _DEFINING_INPUTS}
        if inputs.get("only"):
            given["only"] = redact(inputs["only"])
        # Where the step is in its workflow. Unlike the inputs, that rarely changes between runs.
        self.place = digest(context, self._leg, runner, shard, plan_digest is not None)
        self.identity = digest(self.place, given)
        # The identity without the step's position, which changes when another is put above it.
        self.work = digest(
            context, self._job, self.matrix, runner, shard, plan_digest is not None, given
        )
        # The same two for what all the shards of a plan and their merge share.
        self.plan_name = digest(context, given["plan"], given["run"])
        self.plan = digest(context, plan_digest)

    def default_artifact_name(self) -> str:
        """It has a random part, since a reusable workflow may run twice with one identity."""
        plan_tag = tag_of(self.plan) if self.shard else ""
        parts = [
            "ci-parallel",
            self._job,
            self._step if self.has_id else "",
            f"attempt{self.attempt}",
            f"{tag_of(self.identity)}{plan_tag}{os.urandom(4).hex()}",
            f"shard-{self.shard.number}" if self.shard else "",
        ]
        return "-".join(re.sub(r"[^\w-]", "_", part, flags=re.ASCII)[:60] for part in parts if part)

    def record(self) -> WorkflowStepRecord:
        """Call it after the run, when all the secrets are known."""
        values = ", ".join(self._values.values())
        return WorkflowStepRecord(
            version=RECORD_VERSION,
            identity=self.identity,
            attempt=self.attempt,
            label=self._redact(f"{self._job} ({values})" if values else self._job)[:200],
            job=self._job,
            system=self._system.strip(),
            shard_set=self.word or digest(self._job, self._step),
            leg=self._leg,
            matrix=self.matrix,
            plan=self.plan if self.shard else None,
            shard=self.shard,
        )


def _matrix_values(text: str) -> dict[str, str]:
    """Reads the input `matrix`. GitHub gives an object or `null`, and a user may give any word."""
    with suppress(ValueError):
        values = parse_json(text or "null")
        if values is None or isinstance(values, dict):
            return {name: to_text(value) for name, value in (values or {}).items()}
    return {"": text}
