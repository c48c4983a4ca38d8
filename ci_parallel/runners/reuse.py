"""Wraps a runner, so that a job whose answer an earlier run stored is not run again."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ci_parallel.core.events import Event, Notice, StepEnded
from ci_parallel.core.jobs import Job, PreparedJob, Runner
from ci_parallel.core.results import AttemptOutput, Kind
from ci_parallel.core.structs import replace
from ci_parallel.core.values import Json, listing, plural
from ci_parallel.runners.checkouts import CheckoutWatch
from ci_parallel.system.jsonio import dumps

if TYPE_CHECKING:
    from ci_parallel.core.answers import StoredAnswer
    from ci_parallel.runners.answer_pool import AnswerPool

_REPLACEMENT_CHARACTER = "\ufffd".encode()


class ReusingRunner:
    """Also gives each job its fingerprint, by which a later run will find its answer."""

    def __init__(self, runner: Runner, pool: "AnswerPool | None", checkout: CheckoutWatch) -> None:
        self._runner = runner
        self._checkout = checkout
        # The running jobs that may change tracked files, by key, and whether each is reusable.
        self._may_edit: dict[str, bool] = {}
        self._pool = pool
        # The fingerprints of stored answers that a job matched but may not reuse, with its `reuse`.
        self._declined: dict[str, bool | None] = {}
        # The keys of jobs that ran again only because they lack `reuse: true`.
        self._repeated: dict[str, None] = {}

    def prepare(self, job: Job) -> PreparedJob:
        prepared = self._runner.prepare(job)
        if job.scope.in_worktree and not prepared.pure:
            # Its answer is no use without its edits, so it is reused only with the whole step.
            return self._runner.prepare(replace(job, spec=replace(job.spec, reuse=False)))
        if not prepared.pure and job.spec.kind is not Kind.HTTP:
            self._may_edit[job.key] = bool(job.spec.reuse)
        identity = self._identity_of(job, prepared)
        encoded = dumps(identity)
        prepared.fingerprint = fingerprint = _digest(encoded)
        if self._pool is None:
            return prepared
        if _REPLACEMENT_CHARACTER in encoded and not self._pool.has(fingerprint):
            fingerprint = _first_release_fingerprint(identity)
        reuse = job.spec.reuse
        if reuse or (reuse is None and prepared.pure):
            answer = self._pool.take(fingerprint, job.key, job.scope)
            return _Reused(prepared, answer) if answer else self._from_fallback(job) or prepared
        if self._pool.has(fingerprint):
            self._declined[fingerprint] = reuse
            if reuse is None:
                self._repeated[job.key] = None
        return self._from_fallback(job) or prepared

    def on_event(self, event: Event) -> None:
        if type(event) is not StepEnded:
            return
        result = event.result
        is_reusable = self._may_edit.pop(result.key, None)
        if (is_reusable is not None and not result.is_reused) or result.kind is Kind.APPLY:
            self._checkout.job_ended(is_reusable=bool(is_reusable))
        if result.last_attempt and result.last_attempt.changed_files:
            self._repeated.pop(result.key, None)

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

    def _from_fallback(self, job: Job) -> PreparedJob | None:
        """An answer that a later runner of the list gave is paid for too."""
        if not job.spec.fallbacks:
            return None
        other = self.prepare(replace(job, spec=job.spec.with_next_runner()))
        return other if other.is_reused else None

    def _identity_of(self, job: Job, prepared: PreparedJob) -> list[Json]:
        schema, scope = job.step.schema, job.scope
        identity = [
            prepared.runner_identity,
            prepared.request,
            prepared.unlogged,
            schema and schema.document,
        ]
        if not prepared.pure:
            watch = self._checkout
            checkout = watch.state_for(job.key) if job.spec.reuse else watch.at_start
            identity += [checkout.state, dict(scope.env), scope.path, scope.directory]
        return identity

    def _why_unused(self, answer: "StoredAnswer") -> str:
        if answer.fingerprint in self._declined:
            is_unset = self._declined[answer.fingerprint] is None
            return "the step does not set `reuse`" if is_unset else "the step has `reuse: false`"
        if answer.load_step:
            return "no worktree step had the same definition, item and files, and allowed reuse"
        if answer.checkout:
            (commit, state), now = answer.checkout, self._checkout.at_start
            if now.problem:
                return f"git cannot tell which code is checked out ({now.problem})"
            if commit and commit != now.commit:
                return f"made on another commit ({commit[:12]})"
            if state and state != now.state:
                return "made with other changes to tracked files, or in another directory"
            if self._checkout.latest.state != now.state:
                return "no job made the same request on the same code, which a step had changed"
        return "no job of this run made the same request"


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def _first_release_fingerprint(identity: list[Json]) -> str:
    """It wrote `?` for each byte of a file's name that is not UTF-8."""
    text = json.dumps(identity, ensure_ascii=False, separators=(",", ":"))
    return _digest(text.encode(errors="replace"))


class _Reused(PreparedJob):
    """Under no runner's limit and no budget, since nothing is sent."""

    is_reused = True

    def __init__(self, prepared: PreparedJob, answer: "StoredAnswer") -> None:
        super().__init__(prepared.request)
        self.fingerprint, self.runner_name = prepared.fingerprint, prepared.runner_name
        self._prepared = prepared
        self._answer = answer

    async def run(self, attempt: AttemptOutput) -> None:
        attempt.take_from(self._answer.load())
        self._prepared.restore(attempt)
