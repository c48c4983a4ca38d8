"""Wraps a runner, so that a job whose answer an earlier run stored is not run again."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import fields

from ci_parallel.core.answers import StoredAnswer
from ci_parallel.core.events import Event, Notice, StepEnded
from ci_parallel.core.jobs import Job, PreparedJob, Runner
from ci_parallel.core.results import AttemptOutput
from ci_parallel.core.values import Json, listing, plural
from ci_parallel.runners.answer_pool import AnswerPool
from ci_parallel.system.git import Checkout
from ci_parallel.system.jsonio import dumps

_REPLACEMENT_CHARACTER = "\ufffd".encode()


class ReusingRunner:
    """Also gives each job its fingerprint, by which a later run will find its answer."""

    def __init__(self, runner: Runner, checkout: Checkout, pool: AnswerPool | None) -> None:
        self._runner = runner
        self._checkout = checkout
        self._pool = pool
        # The fingerprints of stored answers that a job matched but may not reuse, with its `reuse`.
        self._declined: dict[str, bool | None] = {}
        # The keys of jobs that ran again only because they lack `reuse: true`.
        self._repeated: dict[str, None] = {}

    def prepare(self, job: Job) -> PreparedJob:
        prepared = self._runner.prepare(job)
        identity = self._identity_of(job, prepared)
        encoded = dumps(identity)
        prepared.fingerprint = fingerprint = _digest(encoded)
        if self._pool is None:
            return prepared
        if _REPLACEMENT_CHARACTER in encoded and not self._pool.has(fingerprint):
            fingerprint = _first_release_fingerprint(identity)
        reuse = job.spec.reuse
        if reuse or (reuse is None and prepared.pure):
            answer = self._pool.take(fingerprint, job)
            return _Reused(prepared, answer) if answer else prepared
        if self._pool.has(fingerprint):
            self._declined[fingerprint] = reuse
            if reuse is None:
                self._repeated[job.key] = None
        return prepared

    def on_event(self, event: Event) -> None:
        if (
            type(event) is StepEnded
            and event.result.last_attempt
            and event.result.last_attempt.changed_files
        ):
            self._repeated.pop(event.result.key, None)

    def notices(self) -> Iterator[Notice]:
        """How many answers were reused, and why the rest were not."""
        pool = self._pool
        if pool is None or not pool.size:
            return
        reasons = Counter(map(self._why_unused, pool.unused.values()))
        lines = [f"reused {pool.size - len(pool.unused):,} of {plural(pool.size, 'stored answer')}"]
        lines += [f"{count:,} not reused: {reason}" for reason, count in reasons.most_common()]
        yield Notice("\n".join(lines))
        if keys := list(self._repeated):
            yield Notice(
                f"`reuse: true` would have saved {plural(len(keys), 'job')}: {listing(keys)}. "
                "Set it only where later steps need the output, and no files that the job writes"
            )

    def _identity_of(self, job: Job, prepared: PreparedJob) -> list[Json]:
        schema, scope = job.step.schema, job.scope
        identity = [
            prepared.runner_identity,
            prepared.request,
            prepared.unlogged,
            schema and schema.document,
        ]
        if not prepared.pure:
            identity += [self._checkout.state, dict(scope.env), scope.path, scope.directory]
        return identity

    def _why_unused(self, answer: StoredAnswer) -> str:
        if answer.fingerprint in self._declined:
            is_unset = self._declined[answer.fingerprint] is None
            return "the step does not set `reuse`" if is_unset else "the step has `reuse: false`"
        if answer.checkout:
            (commit, state), now = answer.checkout, self._checkout
            if now.problem:
                return f"git cannot tell which code is checked out ({now.problem})"
            if commit and commit != now.commit:
                return f"made on another commit ({commit[:12]})"
            if state and state != now.state:
                return "made with other changes to tracked files, or in another directory"
        return "no job of this run made the same request"


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def _first_release_fingerprint(identity: list[Json]) -> str:
    """It wrote `?` for each byte of a file's name that is not UTF-8."""
    text = json.dumps(identity, ensure_ascii=False, separators=(",", ":"))
    return _digest(text.encode(errors="replace"))


class _Reused(PreparedJob):
    """Under no runner's limit and no budget, since nothing is sent."""

    def __init__(self, prepared: PreparedJob, answer: StoredAnswer) -> None:
        super().__init__(prepared.request)
        self.fingerprint = prepared.fingerprint
        self._prepared = prepared
        self._answer = answer

    async def run(self, attempt: AttemptOutput) -> None:
        stored = self._answer.load()
        for field in fields(AttemptOutput):
            setattr(attempt, field.name, getattr(stored, field.name))
        self._prepared.restore(attempt)
