"""Wraps a runner, so that a job whose answer an earlier run stored is not run again."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Sequence
from functools import lru_cache, partial
from operator import attrgetter

from ci_parallel.core.attempts import AttemptOutput
from ci_parallel.core.errors import Code
from ci_parallel.core.events import Event, Notice, StepEnded
from ci_parallel.core.results import Kind
from ci_parallel.core.structs import replace
from ci_parallel.core.text import whole
from ci_parallel.core.values import Json, dumps, dumps_for_fingerprint, listing, plural, to_text
from ci_parallel.features.resume.answers import AnswerPool, StoredAnswer
from ci_parallel.features.resume.checkouts import CheckoutWatch
from ci_parallel.features.resume.shard_items import LACKS_ARTIFACTS, ShardItems
from ci_parallel.features.resume.stored_artifacts import NeededArtifacts, Restorer
from ci_parallel.features.resume.surroundings import Surroundings
from ci_parallel.loader.load import Loaded
from ci_parallel.plan.jobs import Job, PreparedJob, Runner
from ci_parallel.plan.paths import paths_within
from ci_parallel.runners.prompt.models import CAP_NAMES
from ci_parallel.runners.prompt.usage import estimate_tokens
from ci_parallel.runners.services import Services

_NON_SPACES = re.compile(r"\S+")
# Matches a word that may differ between runs. Durations, times, process ids and addresses have a
# digit, and temporary paths have a slash.
_MAY_VARY = re.compile(r"[\d/]")

_REPLACEMENT_CHARACTER = "\ufffd".encode()
_REMOTE_RUNNERS = ("a2a", "kubernetes")

_OTHER_SURROUNDINGS = (
    "made with other inputs, environment variables or untracked files, or after a step that wrote "
    "other files (have git ignore the files that only the job itself writes)"
)


class ReusingRunner:
    """Reuses stored answers, and gives each job the fingerprint that later runs search by."""

    def __init__(
        self,
        runner: Runner,
        pool: AnswerPool | None,
        checkout: CheckoutWatch,
        services: Services,
        loaded: Loaded,
        restorer: Restorer | None = None,
    ) -> None:
        """`restorer` is None in a dry run, and for a plan without `artifacts`."""
        self._runner = runner
        self._checkout = checkout
        self._surroundings = Surroundings(services)
        self._inputs = loaded.inputs
        self._artifacts = NeededArtifacts(loaded.plan.members, services.workspace)
        self._restorer = restorer
        self.items = ShardItems(loaded, pool, checkout, services, self._artifacts, restorer)
        for answer in pool.unused.values() if pool else ():
            checkout.overlook(answer.artifacts.digests.items())
        # Whether each running job that may change files is reusable, by its key.
        self._may_edit: dict[str, bool] = {}
        self._pool = pool
        # The `reuse` setting that kept a job from taking a matching answer, by the fingerprint.
        self._declined: dict[str, bool | None] = {}
        # The `similar_fingerprint` of each job that found no answer.
        self._missed: set[str | None] = set()
        # The keys of jobs that ran again only because they lack `reuse: true`.
        self._repeated: dict[str, None] = {}
        self._has_reused_command = False
        # How many reused replies have failed an assertion.
        self._failed_assertions = 0
        # How many jobs found their answer, and ran again for the sake of their artifacts.
        self._lacking_artifacts = 0
        # The keys of the reused jobs that write artifacts into the workspace.
        self._restoring: set[str] = set()

    def prepare(self, job: Job) -> PreparedJob:
        prepared = self._runner.prepare(job)
        if job.scope.in_worktree and not prepared.pure:
            # The job's answer is useless without its edits, so it is reused only with the whole
            # step.
            return self._runner.prepare(replace(job, spec=replace(job.spec, reuse=False)))
        schema = job.step.schema
        identity = [
            prepared.runner_identity,
            prepared.request,
            prepared.unlogged,
            schema and schema.document,
        ]
        find = self._find_reply if prepared.pure else self._find_result
        answer = find(job, prepared, identity)
        reused = self._reuse(job, prepared, answer) if answer else None
        return reused or self._from_fallback(job) or prepared

    def on_event(self, event: Event) -> None:
        if type(event) is not StepEnded:
            return
        result = event.result
        may_write = result.is_job or result.kind is Kind.APPLY
        is_set_up = may_write and not self.items.holds(result.key)
        self._checkout.made.step_ended(result.key, is_set_up=is_set_up)
        is_reusable = self._may_edit.pop(result.key, None)
        may_have_edited = not result.is_reused or result.key in self._restoring
        if (is_reusable is not None and may_have_edited) or result.kind is Kind.APPLY:
            is_sharded = self.items.holds(result.key)
            self._checkout.job_ended(is_reusable=bool(is_reusable), is_sharded=is_sharded)
        elif is_reusable is not None:
            self._checkout.job_reused()
        if result.is_reused and result.error and not result.rounds.results:
            self._failed_assertions += result.error.code is Code.ASSERTION_FAILED
        if result.last_attempt and result.last_attempt.reuse.changed_files:
            self._repeated.pop(result.key, None)

    def notices(self, directory: str) -> Iterator[Notice]:
        """Reports how many answers were reused, and why the rest were not."""
        yield from self.items.notices()
        pool = self._pool
        if pool is None or not pool.size:
            return
        matched = pool.size - len(pool.unused) - self._lacking_artifacts
        if not pool.resumes:
            if matched:
                answers = plural(matched, "stored answer")
                yield Notice(f"`--resume {directory}` would have reused {answers}")
            return
        reasons = Counter(map(self._why_unused, pool.unused.values()))
        reasons += Counter({LACKS_ARTIFACTS: self._lacking_artifacts})
        lines = [f"reused {matched:,} of {plural(pool.size, 'stored answer')}"]
        lines += [f"{count:,} not reused: {reason}" for reason, count in reasons.most_common()]
        if self._failed_assertions:
            failed = f"{self._failed_assertions:,} of those failed an assertion"
            lines.insert(1, f"{failed}; to ask again, set `retries` on the step")
        if self._has_reused_command and self._checkout.at_start.untracked is None:
            lines.append("outside a git repository, `reuse: true` cannot tell that files changed")
        yield Notice("\n".join(lines))
        if keys := list(self._repeated):
            yield Notice(
                f"`reuse: true` would have saved {plural(len(keys), 'job')}: {listing(keys)}. "
                "Set it only where later steps need the output, and no files that the job writes"
            )

    def _find_reply(
        self, job: Job, prepared: PreparedJob, identity: list[Json]
    ) -> StoredAnswer | None:
        """Fingerprints a prompt to a model and finds its stored reply, which holds for any code."""
        pool, encoded = self._pool, dumps_for_fingerprint(identity)
        prepared.fingerprint = fingerprint = similar = _digest(encoded)
        if prepared.cap is not None or job.scope.feedback:
            similar = _digest(_similar_identity(identity, job.scope.feedback))
            prepared.similar_fingerprint = similar
        if pool is None:
            return None
        fingerprint = _first_release_fingerprint(fingerprint, encoded, identity, pool)
        if job.spec.reuse is False:
            self._declined[fingerprint] = False
            return None
        if answer := pool.take(fingerprint, job.key, job.scope):
            return answer
        for answer in pool.similar_to(similar, job.key, job.scope):
            if _fits_under_cap(answer.load(), prepared.cap):
                return pool.take(answer.fingerprint, job.key, job.scope)
        return None

    def _find_result(
        self, job: Job, prepared: PreparedJob, identity: list[Json]
    ) -> StoredAnswer | None:
        """Fingerprints a command, a request or an agent's job, and finds its stored result.

        Such a result also depends on the checked-out code and the environment. For a local job the
        fingerprint covers untracked files and inherited variables too, and the similar one does
        not.
        """
        pool, watch, scope, reuse = self._pool, self._checkout, job.scope, job.spec.reuse
        if job.spec.kind is not Kind.HTTP:
            self._may_edit[job.key] = bool(reuse)
        checkout = watch.state_for(job.key) if reuse else watch.at_start
        identity = [*identity, checkout.state, dict(scope.env), scope.path, scope.directory]
        # An agent's reply or a request may have been paid for, so their fingerprints never change.
        is_command = job.spec.kind is Kind.RUN
        if is_command and (globs := self._artifacts.globs_for(job.key)):
            own_globs = paths_within(job.step.artifacts, scope.names, "artifacts")
            identity += [json.dumps(list(globs.values()), default=attrgetter("source")), own_globs]
        encoded = dumps_for_fingerprint(identity)
        if is_command:
            encoded = self._surroundings.portable(encoded)
        prepared.fingerprint = fingerprint = similar = _digest(encoded)
        if _is_local(job):
            script = f"{prepared.runner_identity} {prepared.request.get('run', '')}"
            variables = self._surroundings.variables_digest(script, is_portable=is_command)
            # Without `reuse`, git is not asked what earlier jobs did, so the state may be wrong.
            is_certain = bool(reuse) or watch.sees_start(job.key)
            surroundings = f"{checkout.untracked} {variables} {is_certain}"
            if is_command and not watch.sees_start(job.key):
                # An earlier job may have built ignored files from the plan's inputs.
                surroundings += _digest(dumps_for_fingerprint(self._inputs))
            if is_command and reuse:
                texts = [prepared.request, dict(scope.env)]
                surroundings += watch.made.digest_for(job.key, texts, scope.directory)
            prepared.fingerprint = fingerprint = _digest(encoded + surroundings.encode())
            prepared.similar_fingerprint = similar
        if pool is None:
            return None
        if not reuse:
            if pool.has(fingerprint):
                self._declined[fingerprint] = reuse
                if reuse is None:
                    self._repeated[job.key] = None
            return None
        answer = pool.take(fingerprint, job.key, scope)
        if answer is None and job.spec.kind is Kind.PROMPT:
            # An agent's reply that the first release stored: see `_first_release_fingerprint`.
            stored = _first_release_fingerprint(similar, encoded, identity, pool)
            answer = pool.take(stored, job.key, scope)
        if answer is None:
            self._missed.add(similar)
        return answer

    def _reuse(self, job: Job, prepared: PreparedJob, answer: StoredAnswer) -> PreparedJob | None:
        """Returns the job that gives the answer, or None if its artifacts cannot come back."""
        if job.spec.kind is not Kind.RUN:
            return _Reused(prepared, answer)
        files = self._artifacts.to_restore(job.key, answer.artifacts)
        if files is None:
            self._lacking_artifacts += 1
            return None
        self._has_reused_command = True
        if not (files and self._restorer):
            return _Reused(prepared, answer)
        self._restoring.add(job.key)
        return _Reused(prepared, answer, partial(self._restorer.restore, job.key, files))

    def _from_fallback(self, job: Job) -> PreparedJob | None:
        """Looks for an answer that one of the job's fallback runners gave in an earlier run."""
        if not (job.spec.fallbacks and self._pool):
            return None
        other = self.prepare(replace(job, spec=job.spec.with_next_runner()))
        return other if other.is_reused else None

    def _why_unused(self, answer: StoredAnswer) -> str:
        if answer.fingerprint in self._declined:
            is_unset = self._declined[answer.fingerprint] is None
            return "the step does not set `reuse`" if is_unset else "the step has `reuse: false`"
        if answer.load_step:
            return "no worktree step had the same definition, item and starting files"
        if (answer.similar_fingerprint or answer.fingerprint) in self._missed:
            return _OTHER_SURROUNDINGS
        if difference := self._checkout.difference_from(answer.checkout):
            return difference
        if answer.checkout and self._checkout.latest.state != self._checkout.at_start.state:
            return "no job made the same request on the same code, which a step had changed"
        return "no job of this run made the same request"


class _Reused(PreparedJob):
    """A job that loads a stored answer. It sends nothing, so no limit or budget applies to it."""

    is_reused = True

    def __init__(
        self,
        prepared: PreparedJob,
        answer: StoredAnswer,
        restore_artifacts: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        super().__init__(prepared.request)
        self._restore_artifacts = restore_artifacts
        self.fingerprint, self.runner_name = prepared.fingerprint, prepared.runner_name
        self.similar_fingerprint = prepared.similar_fingerprint
        self._prepared = prepared
        self._answer = answer

    async def run(self, attempt: AttemptOutput) -> None:
        attempt.take_from(self._answer.load())
        self._prepared.restore(attempt)
        if self._restore_artifacts:
            await self._restore_artifacts()


def _similar_identity(identity: Sequence[Json], feedback: Sequence[str]) -> bytes:
    """Encodes a prompt's identity without its token cap and the varying words of its feedback.

    Both can change between a run and its resume without changing the question. `max_tokens` is
    raised when some replies were cut off, and the output that a round gives the next one as
    feedback has times and temporary paths in it.
    """
    runner, request, *rest = identity
    request = {name: value for name, value in request.items() if name != "max_tokens"}
    encoded = dumps_for_fingerprint([_without_cap(runner), request, *rest])
    for text in feedback:
        steady = _NON_SPACES.sub(lambda word: "#" if _MAY_VARY.search(word[0]) else word[0], text)
        encoded = encoded.replace(dumps(text)[1:-1], dumps(steady)[1:-1])
    return encoded


def _fits_under_cap(answer: AttemptOutput, cap: int | None) -> bool:
    """Whether the model could have given the whole of this reply under the cap."""
    if cap is None:
        return True
    reported = answer.usage and answer.usage.output_tokens
    return (reported or estimate_tokens(whole(answer.response or ""))) <= cap


@lru_cache(maxsize=64)
def _without_cap(runner_identity: str) -> str:
    """Removes the token cap from the `params` in a runner's identity."""
    runner_type, settings = json.loads(runner_identity)
    params = settings.get("params", {})
    if not params.keys() & set(CAP_NAMES):
        return runner_identity
    settings["params"] = {name: value for name, value in params.items() if name not in CAP_NAMES}
    if not settings["params"]:
        del settings["params"]
    return to_text([runner_type, settings])


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def _is_local(job: Job) -> bool:
    """Whether the job is a local process, which inherits our variables and can read any file."""
    runner = job.spec.runner
    return job.spec.kind is not Kind.HTTP and not (runner and runner.type in _REMOTE_RUNNERS)


def _first_release_fingerprint(
    fingerprint: str, encoded: bytes, identity: list[Json], pool: AnswerPool
) -> str:
    """Returns the fingerprint under which the first release may have stored this answer.

    Its answers were paid for, so they are still reused. Their fingerprints differ in two ways. It
    encoded each byte of a file name that is not UTF-8 as `?`, where we have U+FFFD; this function
    handles that. It also left untracked files and variables out of an agent's fingerprint, so for
    an agent the caller passes the similar fingerprint, which lacks them too.
    """
    if _REPLACEMENT_CHARACTER not in encoded or pool.has(fingerprint):
        return fingerprint
    text = json.dumps(identity, ensure_ascii=False, separators=(",", ":"))
    return _digest(text.encode(errors="replace"))
