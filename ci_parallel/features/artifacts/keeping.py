"""Copies `artifacts` into the output directory, and back again for `merge` and for reuse."""

import asyncio
import hashlib
import os
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct, field

from ci_parallel.core.errors import Code, Failure, StepError, UsageError, with_hint
from ci_parallel.core.events import Notice
from ci_parallel.core.keys import outermost_loop_of
from ci_parallel.core.structs import replace
from ci_parallel.core.text import to_bytes
from ci_parallel.core.values import listing
from ci_parallel.engine.context import KeepArtifacts
from ci_parallel.features.artifacts.searches import (
    LoopSearches,
    Search,
    StartedStep,
    Writers,
    find_all,
)
from ci_parallel.loader.checks import build_paths_within
from ci_parallel.loader.context import BuildContext
from ci_parallel.loader.document import Map
from ci_parallel.plan.steps import Step
from ci_parallel.runners.services import Services
from ci_parallel.store.artifact_index import (
    ARTIFACTS,
    Artifact,
    Claim,
    IndexWriter,
    KeptFile,
    check_unchanged,
)
from ci_parallel.system.environment import add_env_file
from ci_parallel.system.files import atomic_write, reason, sha256_of
from ci_parallel.system.redaction import Secrets, ShapeWatcher, redacted
from ci_parallel.system.tasks import CheckStop, in_stoppable_thread
from ci_parallel.system.tree import Tree, TreeEntry
from ci_parallel.system.workspace import Workspace

_MOST_WARNINGS = 20
_CLASH_HINT = (
    "give each its own file, for example with {{ loop.index }} in the name. "
    "To keep a file that all of them add to, name it in the `artifacts` of a later step"
)


class _LeftOutError(Exception):
    """A file cannot be kept as an artifact. The message says why."""


class _Copy(NamedTuple):
    """The state in which a file was last copied."""

    stamp: tuple[int, ...]
    # It is empty if the copy has a secret masked.
    sha256: str
    copied_at: float
    # Whether a reused job brought the file back. No other step can then have written it.
    is_restored: bool


class _Findings(Struct):
    """What the searches of one step have come across."""

    problems: list[str] = field(default_factory=list)
    clashes: list[str] = field(default_factory=list)
    claims: dict[str, Claim] = field(default_factory=dict)

    def give_up(self, problem: str) -> None:
        """Claims a file that cannot exist, so that the step is not reused without the real ones."""
        self.problems.append(problem)
        self.claims[""] = Claim("", is_written=True)


def add_artifacts(step: Step, section: Map, context: BuildContext, outer: BuildContext) -> Step:
    """Loads `artifacts`."""
    if "artifacts" not in section:
        return step
    return replace(step, artifacts=build_paths_within(section, "artifacts", context))


class Artifacts:
    """Keeps the artifacts of one run's steps."""

    def __init__(
        self, services: Services, files: Workspace, index: IndexWriter, own_paths: Iterable[Path]
    ) -> None:
        """`own_paths` are the paths that the run itself writes, which are never artifacts."""
        self._secrets = services.secrets
        self._logs = services.logs
        self._emit = services.emit
        self._directory = services.logs.directory
        self._files = files
        self._index = index
        self._own_paths = [os.path.realpath(path) for path in own_paths]
        # One thread copies at a time, so that an earlier state of a file never replaces a later
        # one.
        self._lock = threading.Lock()
        self._copying: set[asyncio.Future[Failure | None]] = set()
        self._copied: dict[str, _Copy] = {}
        self._writers = Writers()
        # The running outermost loops that have steps with artifacts, by key.
        self._loops: dict[str, LoopSearches] = {}
        self._is_stopped = False
        self._warnings_left = _MOST_WARNINGS
        # `put_back` lists here each artifact that it could not restore, with the reason.
        self.not_put_back: list[str] = []

    def watch(self, key: str, root: Path, globs: list[str]) -> KeepArtifacts:
        """Notes that a step starts, and returns the function that copies its files when it ends.

        The step fails only if another item has written the same file. Other problems are warnings.
        """
        step = StartedStep.now(key, root, globs, in_worktree=root != self._files.root)
        loop = self._loops.get(outermost_loop_of(key)) if "[" in key else None
        if loop and loop.root == root:
            loop.started(key)
        else:
            loop = None
        return lambda is_beside: self._start_copying(key, [Search(step, is_beside, globs)], loop)

    def watch_loop(self, key: str, root: Path) -> KeepArtifacts:
        """Returns the function that copies, at the loop's end, what its items' searches skipped."""
        self._loops[key] = LoopSearches(root)
        return lambda _: self._start_copying(key, self._loops.pop(key).incomplete(), None)

    def stop(self) -> None:
        """Cancels all copying, when the grace period after a signal has run out."""
        self._is_stopped = True
        for copying in self._copying:
            copying.cancel()

    async def put_back(self, artifacts: Mapping[Artifact, Path]) -> list[Notice]:
        """Writes the shards' artifacts into the workspace, for `merge`.

        Raises UsageError before writing any if one is not as its shard recorded it.
        """
        warnings = await in_stoppable_thread(partial(self._put_back, artifacts))
        return [Notice(message, is_warning=True) for message in warnings]

    async def restore(self, key: str, files: Sequence[KeptFile]) -> None:
        """Brings a reused step's artifacts into the workspace and the output directory.

        It never replaces a file. Raises StepError.
        """
        try:
            await in_stoppable_thread(partial(self._restore, key, files))
        except (OSError, UsageError, _LeftOutError) as error:
            message = f"cannot bring back its artifacts: {reason(error)}"
            raise StepError(Code.OUTPUT_ERROR, message, free_retry=True) from None

    def _start_copying(
        self, key: str, searches: list[Search], loop: LoopSearches | None
    ) -> asyncio.Future[Failure | None]:
        copying = asyncio.ensure_future(self._keep(key, searches, loop))
        self._copying.add(copying)
        copying.add_done_callback(self._copying.discard)
        return copying

    async def _keep(
        self, key: str, searches: list[Search], loop: LoopSearches | None
    ) -> Failure | None:
        """Copies what the searches find. Returns a failure if items wrote the same file."""
        findings = _Findings()
        problems, clashes = findings.problems, findings.clashes
        try:
            for search in searches:
                if self._is_stopped:
                    raise asyncio.CancelledError
                await in_stoppable_thread(partial(self._copy_all, search, loop, findings))
        except asyncio.CancelledError:
            findings.give_up("there was no time left to copy them all")
        except OSError as error:
            self._logs.on_error(ARTIFACTS, error)
        if problems and self._warnings_left:
            self._warnings_left -= 1
            more = "" if self._warnings_left else "; later steps get no such warning"
            message = f"artifacts of {key}: {listing(problems, most=5)}{more}"
            self._emit(Notice(message, is_warning=True))
            with suppress(OSError):
                self._index.warn(self._secrets.redact(message))
        if searches and not searches[0].step.in_worktree:
            self._claim(key, findings.claims, is_loop=searches[0].is_repeat)
        if not clashes:
            return None
        return Failure(Code.OUTPUT_ERROR, with_hint(f"artifacts: {listing(clashes)}", _CLASH_HINT))

    def _claim(self, key: str, claims: Mapping[str, Claim], *, is_loop: bool) -> None:
        """Records a step's files. A loop has only those that no item was seen to write."""
        if claims or not is_loop:
            try:
                self._index.claim(
                    key, {self._secrets.redact(path): claims[path] for path in claims}
                )
            except OSError as error:
                self._logs.on_error(ARTIFACTS, error)

    # The methods below block, and run in a thread.

    def _copy_all(
        self, search: Search, loop: LoopSearches | None, findings: _Findings, check_stop: CheckStop
    ) -> None:
        step, is_beside = search.step, search.is_beside
        tree = Tree(step.root, self._own_paths, check_stop)
        with self._lock:
            try:
                files, unmatched = loop.find(tree, search) if loop else find_all(tree, search.globs)
            except (OSError, StepError) as error:
                findings.give_up(f"cannot search for them: {reason(error)}")
                return
            findings.problems += [f"'{pattern}' matches no file" for pattern in unmatched]
            for file in files:
                copy = self._copied.get(file.path)
                is_copied = copy is not None and copy.stamp == file.stamp
                if copy and is_copied and copy.is_restored:
                    continue
                # A file that was copied before the step started is an earlier step's.
                is_new = not (copy and is_copied) or (
                    copy.copied_at > step.started_at and not search.is_repeat
                )
                sha256 = copy.sha256 if copy and is_copied else ""
                try:
                    if clash := self._writers.clash(step, file, _read(tree, file.path), is_beside):
                        findings.clashes.append(clash)
                    elif not is_copied:
                        sha256 = self._copy(tree, file, step.key if step.in_worktree else None)
                        self._writers.add(step, file, _read(tree, file.path))
                except _LeftOutError as error:
                    findings.problems.append(f"{file.path} is left out, since {error}")
                    self._leave_out(file.path, str(error))
                    sha256 = ""
                if is_new:
                    findings.claims[file.path] = Claim(sha256, step.may_have_written(file))

    def _restore(self, key: str, files: Sequence[KeptFile], check_stop: CheckStop) -> None:
        tree, claims = Tree(self._files.root, self._own_paths, check_stop), {}
        with self._lock:
            for path, sha256, mode, source in files:
                if tree.leads_outside(path) or tree.is_reserved(path):
                    raise _LeftOutError(f"{path} would land outside the workspace")
                target = Path(tree.absolute(path))
                if source and not os.path.lexists(target):
                    _write(tree, source, target, mode)
                elif sha256_of(target) == sha256:
                    # The new change time shows later jobs that the file is this run's.
                    target.chmod(target.stat().st_mode)
                else:
                    continue  # a job of this run has written it meanwhile, and will keep it
                file = TreeEntry(path, target.stat())
                claims[path] = Claim(self._copy(tree, file, None, is_restored=True), True)
            self._index.claim(key, claims)

    def _leave_out(self, path: str, why: str) -> None:
        # An earlier copy is removed, since it would be taken for the file's last state.
        if self._copied.pop(path, None):
            (self._directory / ARTIFACTS / path).unlink(missing_ok=True)
        self._index.leave_out(self._secrets.redact(path), why)

    def _copy(
        self, tree: Tree, file: TreeEntry, key: str | None, *, is_restored: bool = False
    ) -> str:
        """Returns the file's digest, or an empty string if the copy has a secret masked."""
        secrets = self._secrets
        if tree.leads_outside(file.path):
            raise _LeftOutError("it is outside the workspace")
        if secrets.occur_in([to_bytes(file.path)]):
            raise _LeftOutError("its name holds a secret")
        add_env_file(tree.absolute(file.path), secrets)
        # A `save_to` file is not searched for new secrets. Its response has been searched already,
        # or comes from a model, whose tokens are made up.
        if tree.absolute(file.path) not in self._files.saved:
            _add_shapes(_read(tree, file.path), secrets)
        chunks = _read(tree, file.path)
        if has_secret := secrets.occur_in(_read(tree, file.path)):
            chunks = _masked(chunks, secrets)
        target, digest = self._directory / ARTIFACTS / file.path, hashlib.sha256()
        target.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(target) as copy:
            for chunk in chunks:
                copy.write(chunk)
                digest.update(chunk)
            os.fchmod(copy.fileno(), file.mode | 0o600)
        self._index.add(Artifact(file.path, file.mode, digest.hexdigest(), has_secret, key))
        sha256 = "" if has_secret else digest.hexdigest()
        self._copied[file.path] = _Copy(file.stamp, sha256, time.time(), is_restored)
        return sha256

    def _put_back(self, artifacts: Mapping[Artifact, Path], check_stop: CheckStop) -> list[str]:
        """Checks every artifact and then writes them. Returns the warnings."""
        tree = Tree(self._files.root, self._own_paths, check_stop)
        for artifact, source in artifacts.items():
            if tree.leads_outside(os.path.dirname(artifact.path)) or tree.is_reserved(
                artifact.path
            ):
                raise UsageError(f"the artifact {artifact.path} would land outside the workspace")
            check_unchanged(source, artifact.sha256)
        replaced = []
        for artifact, source in artifacts.items():
            target = Path(tree.absolute(artifact.path))
            if artifact.masked:
                if not self._is_unmasked_original(tree, artifact):
                    self.not_put_back.append(f"{artifact.path} was stored with a secret masked")
                continue
            is_right = target.is_file() and sha256_of(target) == artifact.sha256
            if target.is_file() and not is_right:
                replaced.append(artifact.path)
            if not is_right or target.stat().st_mode & 0o777 != artifact.mode:
                _write(tree, source, target, artifact.mode)
        warnings = []
        if replaced:
            warnings.append(
                f"the shards' artifacts have replaced other content in {listing(replaced)}"
            )
        if self.not_put_back:
            warnings.append(f"not put back: {listing(self.not_put_back)}")
        return warnings

    def _is_unmasked_original(self, tree: Tree, artifact: Artifact) -> bool:
        """Whether the workspace already has the file of which the artifact is a masked copy."""
        digest, secrets = hashlib.sha256(), self._secrets
        with suppress(_LeftOutError):
            add_env_file(tree.absolute(artifact.path), secrets)
            _add_shapes(_read(tree, artifact.path), secrets)
            if not secrets.occur_in(_read(tree, artifact.path)):  # it may be the masked copy
                return False
            for chunk in _masked(_read(tree, artifact.path), secrets):
                digest.update(chunk)
        return digest.hexdigest() == artifact.sha256


def _write(tree: Tree, source: Path, target: Path, mode: int) -> None:
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(target) as file, source.open("rb") as stored:
            file.writelines(tree.chunks(stored))
            os.fchmod(file.fileno(), mode)
    except OSError as error:
        raise UsageError(f"cannot write the artifact {target}: {reason(error)}") from None


def _read(tree: Tree, path: str) -> Iterator[bytes]:
    """Reads a file. It raises _LeftOutError, so that an OSError always means a failed write."""
    try:
        yield from tree.read(path)
    except OSError as error:
        raise _LeftOutError(f"it cannot be read: {reason(error)}") from None


def _add_shapes(chunks: Iterable[bytes], secrets: Secrets) -> None:
    """Adds what has the shape of a secret in a text file.

    Binary files are skipped, since programs hold the sample keys of their libraries.
    """
    watcher = ShapeWatcher(secrets)
    for chunk in chunks:
        if b"\0" in chunk:
            return
        watcher.feed(chunk)
    watcher.feed(b"", final=True)


def _masked(chunks: Iterable[bytes], secrets: Secrets) -> Iterator[bytes]:
    return redacted(map(_checked_as_text, chunks), secrets)


def _checked_as_text(chunk: bytes) -> bytes:
    if b"\0" in chunk:
        raise _LeftOutError("it is binary and holds a secret")
    return chunk
