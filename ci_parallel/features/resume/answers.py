"""Answers that earlier runs stored, and which job gets each."""

import hashlib
import json
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from ci_parallel.core.events import StepEnded
from ci_parallel.core.keys import indexes_in, is_in_round, without_indexes
from ci_parallel.core.results import AttemptOutput
from ci_parallel.core.text import to_utf8
from ci_parallel.core.values import Json
from ci_parallel.plan.jobs import Scope
from ci_parallel.plan.specs import PromptSpec
from ci_parallel.plan.steps import JobSpec, Loop, Members, Plan, Step

# Answers that earlier runs stored, and which job each belongs to.


class Owner(Struct, frozen=True):
    """Names a job in a way that survives a change in the order of a loop's items."""

    # The job's key without its indexes, such as `review[]/diff`. If `items` is unknown, its key.
    path: str
    # A digest of the item of each loop around it, outermost first.
    items: tuple[str, ...] = ()

    @classmethod
    def of(cls, key: str, items: tuple[str, ...]) -> "Owner":
        return cls(without_indexes(key), items) if items else cls(key)


class StoredStep(Struct, frozen=True):
    """A worktree step that an earlier run completed."""

    # Its end, and that of each step within.
    ends: Mapping[str, StepEnded]
    # A directory with the artifacts of those steps, if they could be kept.
    artifacts: Path | None


class StoredAnswer(Struct, frozen=True):
    fingerprint: str
    key: str
    owner: Owner
    # The run and the line of its turn log in which the answer was first given.
    origin: str
    # The commit that it was made on, and a digest of the changes. None for a model's answer,
    # which holds for any code.
    checkout: tuple[str | None, str | None] | None
    load: Callable[[], AttemptOutput]
    # For a whole worktree step. It takes the step's new key.
    load_step: Callable[[str], StoredStep] | None = None
    similar_fingerprint: str | None = None
    # Those of a worktree step's patch.
    files: Sequence[str] = ()
    # As `Changes.is_converted`.
    is_converted: bool = False


class StoredChange(NamedTuple):
    """How a run changed the workspace: by an `apply`, or by other steps."""

    # That of the `apply`, or of the step that found the change. Empty for the end of the run.
    key: str
    # The ids of the git trees before and after. There is no `tree` while the run goes on.
    base: str
    tree: str
    # The fingerprints of the worktree steps whose patches it applied.
    steps: Sequence[str] = ()
    # What it changed, as `git update-index --index-info` takes it.
    entries: Sequence[str] = ()
    # False from just before the first file is written until the `apply` has completed.
    is_written: bool = True
    # The commit that was checked out.
    head: str | None = None
    # With no `tree`: a digest of the workspace's path, and when the run began and ceased to work
    # on `base`.
    workspace: str = ""
    opened_at: float = 0
    killed_at: float = 0
    # Also with no `tree`: the id of `base` without the paths in `entries`, which need not count.
    essence: str = ""


def item_digest(item: Json) -> str:
    return hashlib.sha256(to_utf8(json.dumps(item, ensure_ascii=False))).hexdigest()[:16]


# Decides which stored answer a job gets, where several jobs send the same request.
#
# Ten items may all ask "pick a topic". If one took its neighbour's answer, the later prompts of
# both would change, and be paid for again. So an answer is kept for its owner while that may still
# run.


class _Asker(Struct, frozen=True):
    key: str
    scope: Scope


class AnswerPool:
    """Each answer is given out once."""

    def __init__(self, answers: Iterable[StoredAnswer], plan: Plan, *, resumes: bool) -> None:
        """Unless the run `resumes`, it gives out nothing, and only counts what it could have."""
        self.resumes = resumes
        self.unused = {answer.origin: answer for answer in answers}
        self.size = len(self.unused)
        self.has_converted_patch = any(answer.is_converted for answer in self.unused.values())
        self._prompts = dict(_prompts_in(plan.members, ""))
        self._owners = {answer.owner for answer in self.unused.values()}
        # By fingerprint and owner, then by key: a loop may have the same item twice.
        self._owned: dict[tuple[str, Owner], dict[str, StoredAnswer]] = {}
        # By fingerprint: those that no job has yet considered taking from their owner.
        self._unexamined: dict[str, deque[StoredAnswer]] = {}
        self._similar: dict[tuple[str, Owner], list[StoredAnswer]] = {}
        self._arrived: set[Owner] = set()
        self._digests: dict[int, tuple[Sequence[Json], frozenset[str]]] = {}
        # By the key of the step with rounds that they were given in.
        self._within: dict[str, list[StoredAnswer]] = {}
        for answer in self.unused.values():
            if is_in_round(answer.key):
                self._within.setdefault(answer.key.partition("@")[0], []).append(answer)
            self._owned.setdefault((answer.fingerprint, answer.owner), {})[answer.key] = answer
            self._unexamined.setdefault(answer.fingerprint, deque()).append(answer)
            similar = answer.similar_fingerprint or answer.fingerprint
            self._similar.setdefault((similar, answer.owner), []).append(answer)
        self._shared = {one for one, answers in self._unexamined.items() if len(answers) > 1}

    def has(self, fingerprint: str) -> bool:
        return fingerprint in self._unexamined

    def similar_to(self, fingerprint: str, key: str, scope: Scope) -> list[StoredAnswer]:
        """The unused answers that this very job got for a similar request, the latest first."""
        answers = self._similar.get((fingerprint, _owner_of(key, scope)), [])
        return [answer for answer in reversed(answers) if answer.origin in self.unused]

    def take(self, fingerprint: str, key: str, scope: Scope) -> StoredAnswer | None:
        job, owner = _Asker(key, scope), _owner_of(key, scope)
        self._arrived.update((owner, Owner(job.key)))
        answer = (
            self._own(fingerprint, owner, job)
            or self._own(fingerprint, Owner(job.key), job)
            or self._spare(fingerprint, owner, job)
        )
        if answer is None:
            return None
        self.size += self.unused.pop(answer.origin, None) is None
        del self._owned[fingerprint, answer.owner][answer.key]
        if answer.load_step:
            # A worktree step's answer also stands for the single answers of the prompts within it.
            for inner in self._within.pop(answer.key, ()):
                self.size -= self.unused.pop(inner.origin, None) is not None
        return answer if self.resumes else None

    def _own(self, fingerprint: str, owner: Owner, job: _Asker) -> StoredAnswer | None:
        answers = self._owned.get((fingerprint, owner), {})
        moved = (answer for answer in answers.values() if not _is_in_place(answer, job))
        return answers.get(job.key) or next(moved, None)

    def _spare(self, fingerprint: str, owner: Owner, job: _Asker) -> StoredAnswer | None:
        candidates = self._unexamined.get(fingerprint)
        while candidates:
            answer = candidates.popleft()
            if answer.origin in self.unused and not self._is_reserved(answer, owner, job):
                return answer
        return None

    def _is_reserved(self, answer: StoredAnswer, owner: Owner, job: _Asker) -> bool:
        """Whether its owner is still to come, and is likely to send this request again."""
        if answer.owner == owner:
            return True  # an equal item, at the position that it had
        if answer.owner in self._arrived:
            return False
        is_shared = answer.fingerprint in self._shared
        if not answer.owner.items and indexes_in(answer.key):
            return is_shared  # the first release did not always record the item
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
        if id(items) not in self._digests:
            # Holding on to the list keeps its id from passing to another.
            self._digests[id(items)] = (items, frozenset(map(item_digest, items)))
        return self._digests[id(items)][1]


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
    """The template of each prompt step, by its `Owner.path`."""
    for step in members.steps:
        inner: Step = step.body.each if isinstance(step.body, Loop) else step
        path = prefix + step.id + ("" if inner is step else "[]")
        if inner.members:
            yield from _prompts_in(inner.members, f"{path}/")
        elif isinstance(inner.body, JobSpec) and isinstance(inner.body.details, PromptSpec):
            yield path, inner.body.details.text.source
