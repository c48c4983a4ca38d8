"""The answers that earlier runs stored, and which job gets each.

Several jobs may send the same request: ten items may all ask "pick a topic". If one took its
neighbour's answer, the later prompts of both would change, and be paid for again. So an answer is
reserved for the job that first got it, its owner, as long as that job may still run.
"""

import hashlib
import json
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from msgspec import Struct

from ci_parallel.core.attempts import AttemptOutput
from ci_parallel.core.events import StepEnded
from ci_parallel.core.keys import indexes_in, is_in_round, item_keys_in, without_indexes
from ci_parallel.core.text import to_utf8
from ci_parallel.core.values import Json
from ci_parallel.plan.jobs import Scope
from ci_parallel.plan.specs import PromptSpec
from ci_parallel.plan.steps import JobSpec, Members, Plan
from ci_parallel.store.artifact_index import KeptFile


class Owner(Struct, frozen=True):
    """Names a job in a way that survives a change in the order of a loop's items."""

    # The job's key without indexes, such as `review[]/diff`. If the items are unknown, the full
    # key.
    path: str
    # A digest of the item of each loop around it, outermost first.
    items: tuple[str, ...] = ()

    @classmethod
    def of(cls, key: str, items: tuple[str, ...]) -> "Owner":
        return cls(without_indexes(key), items) if items else cls(key)


class StoredStep(Struct, frozen=True):
    """A worktree step that an earlier run completed."""

    # The end event of the step and of each step within it, by key.
    ends: Mapping[str, StepEnded]
    # A directory with the artifacts of those steps, if they could be kept.
    artifacts: Path | None


class StoredItem(Struct, frozen=True):
    """An item of a sharded loop that passed in an earlier attempt."""

    # The end event of the item and of each step within it, and the logs of its jobs, by key.
    ends: Mapping[str, StepEnded]
    logs: Mapping[str, bytes]


class StoredArtifacts(Struct, frozen=True):
    """The artifacts of a stored command or item, and of the groups around it."""

    # The `step_path` of each of those steps whose `artifacts` were searched for.
    steps: frozenset[str] = frozenset()
    # The digest of each file, by its path.
    digests: Mapping[str, str] = {}
    # Writes the contents into temporary files. Raises StepError.
    load: Callable[[], list[KeptFile]] = list


class StoredAnswer(Struct, frozen=True):
    """What an earlier run stored for a job, a worktree step or an item. It is loaded on demand."""

    fingerprint: str
    key: str
    owner: Owner
    # The run and the line of its turn log in which the answer was first given.
    origin: str
    # The commit that the answer was made on, and a digest of the uncommitted changes. It is None
    # for a model's answer, which holds for any code.
    checkout: tuple[str | None, str | None] | None
    load: Callable[[], AttemptOutput]
    # Loads a whole worktree step, given the key that it has in this run. It is None for a job.
    load_step: Callable[[str], StoredStep] | None = None
    # A looser fingerprint, which `AnswerPool.similar_to` searches by.
    similar_fingerprint: str | None = None
    # The files that a worktree step's patch changes.
    files: Sequence[str] = ()
    # Whether the first release stored this patch. See `Changes.is_converted`.
    is_converted: bool = False
    # Loads a whole item of a sharded loop. It is None for a job and for a worktree step.
    load_item: Callable[[], StoredItem] | None = None
    artifacts: StoredArtifacts = StoredArtifacts()


class _Asker(Struct, frozen=True):
    """The job that is looking for an answer."""

    key: str
    scope: Scope


class AnswerPool:
    """Matches jobs with stored answers, and gives each answer out at most once."""

    def __init__(self, answers: Sequence[StoredAnswer], plan: Plan, *, resumes: bool) -> None:
        """Unless the run `resumes`, the pool gives out nothing and only counts the matches."""
        self.resumes = resumes
        self.unused = {answer.origin: answer for answer in answers if not answer.load_item}
        # The whole items that a re-run may reuse, by fingerprint.
        self.items = {answer.fingerprint: answer for answer in answers if answer.load_item}
        self.size = len(self.unused)
        # Whether the first release stored any of the worktree steps.
        self.has_converted_patch = any(answer.is_converted for answer in self.unused.values())
        self._prompts = dict(_prompts_in(plan.members, ""))
        self._owners = {answer.owner for answer in self.unused.values()}
        # The answers by fingerprint and owner, and then by key, since a loop may repeat an item.
        self._owned: dict[tuple[str, Owner], dict[str, StoredAnswer]] = {}
        # For each fingerprint, the answers that no job has yet considered taking from their owner.
        self._unexamined: dict[str, deque[StoredAnswer]] = {}
        self._similar: dict[tuple[str, Owner], list[StoredAnswer]] = {}
        # The owners that have already asked for an answer in this run.
        self._arrived: set[Owner] = set()
        self._item_digests: dict[int, tuple[Sequence[Json], frozenset[str]]] = {}
        # The answers that were given in a round, by the key of the step that has the rounds.
        self._in_rounds: dict[str, list[StoredAnswer]] = {}
        # The answers that were given within each item, by its key.
        self._in_items: dict[str, list[StoredAnswer]] = {}
        for answer in self.unused.values():
            for item in item_keys_in(answer.key) if self.items else ():
                self._in_items.setdefault(item, []).append(answer)
            if is_in_round(answer.key):
                self._in_rounds.setdefault(answer.key.partition("@")[0], []).append(answer)
            self._owned.setdefault((answer.fingerprint, answer.owner), {})[answer.key] = answer
            self._unexamined.setdefault(answer.fingerprint, deque()).append(answer)
            similar = answer.similar_fingerprint or answer.fingerprint
            self._similar.setdefault((similar, answer.owner), []).append(answer)
        self._shared_fingerprints = {
            fingerprint for fingerprint, answers in self._unexamined.items() if len(answers) > 1
        }

    def has(self, fingerprint: str) -> bool:
        return fingerprint in self._unexamined

    def similar_to(self, fingerprint: str, key: str, scope: Scope) -> list[StoredAnswer]:
        """Returns the unused answers that this same job got for a similar request, latest first."""
        answers = self._similar.get((fingerprint, _owner_of(key, scope)), [])
        return [answer for answer in reversed(answers) if answer.origin in self.unused]

    def take(self, fingerprint: str, key: str, scope: Scope) -> StoredAnswer | None:
        """Gives out the job's own answer with this fingerprint, or else one that no owner needs."""
        job, owner = _Asker(key, scope), _owner_of(key, scope)
        self._arrived.update((owner, Owner(job.key)))
        answer = (
            self._owned_answer(fingerprint, owner, job)
            or self._owned_answer(fingerprint, Owner(job.key), job)
            or self._spare_answer(fingerprint, owner, job)
        )
        if answer is None:
            return None
        self.size += self.unused.pop(answer.origin, None) is None
        del self._owned[fingerprint, answer.owner][answer.key]
        if answer.load_step:
            # A worktree step's answer also stands for the single answers of the prompts within it.
            for inner in self._in_rounds.pop(answer.key, ()):
                self.size -= self.unused.pop(inner.origin, None) is not None
        return answer if self.resumes else None

    def take_item(self, item: StoredAnswer) -> None:
        """Notes that an item is reused, and with it the single answers of its jobs."""
        for answer in self._in_items.pop(item.key, ()):
            self.size -= self.unused.pop(answer.origin, None) is not None

    def _owned_answer(self, fingerprint: str, owner: Owner, job: _Asker) -> StoredAnswer | None:
        """Returns the owner's answer under the job's key, or else one whose item has moved."""
        answers = self._owned.get((fingerprint, owner), {})
        moved = (answer for answer in answers.values() if not _is_in_place(answer, job))
        return answers.get(job.key) or next(moved, None)

    def _spare_answer(self, fingerprint: str, owner: Owner, job: _Asker) -> StoredAnswer | None:
        """Returns another job's answer that is not reserved for it."""
        candidates = self._unexamined.get(fingerprint)
        while candidates:
            answer = candidates.popleft()
            if answer.origin in self.unused and not self._is_reserved(answer, owner, job):
                return answer
        return None

    def _is_reserved(self, answer: StoredAnswer, owner: Owner, job: _Asker) -> bool:
        """Whether the answer's owner has yet to run, and is likely to send this request again."""
        if answer.owner == owner:
            return True  # it belongs to an equal item, which is still at its position
        if answer.owner in self._arrived:
            return False
        is_shared = answer.fingerprint in self._shared_fingerprints
        if not answer.owner.items and indexes_in(answer.key):
            # The first release stored some answers of loops without their items.
            return is_shared
        if not is_shared and owner in self._owners:
            return False  # this job asked something else last time, so the request has moved
        if answer.owner.path != owner.path:
            prompt = self._prompts.get(answer.owner.path)
            return prompt is not None and prompt == self._prompts.get(owner.path)
        for loop, ours, theirs in zip(
            job.scope.loops, owner.items, answer.owner.items, strict=False
        ):
            if ours != theirs:
                return theirs in self._digests_of(loop.items)
        return False

    def _digests_of(self, items: Sequence[Json]) -> frozenset[str]:
        if id(items) not in self._item_digests:
            # Holding on to the list keeps its id from passing to another.
            self._item_digests[id(items)] = (items, frozenset(map(item_digest, items)))
        return self._item_digests[id(items)][1]


def _owner_of(key: str, scope: Scope) -> Owner:
    return Owner.of(key, tuple(item_digest(loop.item) for loop in scope.loops))


def _is_in_place(answer: StoredAnswer, job: _Asker) -> bool:
    """Whether the positions at which the answer was given still hold the same items."""
    levels = zip(job.scope.loops, indexes_in(answer.key), answer.owner.items, strict=False)
    return all(
        index < len(loop.items) and item_digest(loop.items[index]) == digest
        for loop, index, digest in levels
    )


def _prompts_in(members: Members, prefix: str) -> Iterator[tuple[str, str]]:
    """Yields the `Owner.path` and the template of each prompt step."""
    for step in members.steps:
        inner = step.each
        path = prefix + step.id + ("" if inner is step else "[]")
        if inner.members:
            yield from _prompts_in(inner.members, f"{path}/")
        elif isinstance(inner.body, JobSpec) and isinstance(inner.body.details, PromptSpec):
            yield path, inner.body.details.text.source


def item_digest(item: Json) -> str:
    return hashlib.sha256(to_utf8(json.dumps(item, ensure_ascii=False))).hexdigest()[:16]
