"""What a run keeps in its output directory, from carrying old answers over to `results.json`."""

import errno
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from ci_parallel.core.errors import Code, Failure, StepError
from ci_parallel.core.events import Event, Listener, Notice, StepEnded, StepStarted
from ci_parallel.core.results import Kind, Outcome, Result, Status
from ci_parallel.core.text import to_utf8, whole
from ci_parallel.core.values import dumps, listing
from ci_parallel.features.resume.answers import StoredAnswer
from ci_parallel.features.resume.carried import Reusable, is_wanted, masked_answer_line
from ci_parallel.features.resume.saved_files import SavedFiles
from ci_parallel.features.worktrees.history import read_applies, write_applies
from ci_parallel.features.worktrees.origin import StoredChange
from ci_parallel.github.workflow_secrets import WORKFLOW_SECRET
from ci_parallel.report.junit import junit_of
from ci_parallel.store import late_masking
from ci_parallel.store.artifact_index import Artifact, IndexWriter
from ci_parallel.store.directory import (
    CARRIED,
    HEARTBEAT,
    JUNIT,
    RESULTS,
    TRACEBACK,
    TURN_LOG,
    OutputDirectory,
    has_own_junit,
    may_hold_answers,
    write_heartbeat,
)
from ci_parallel.store.encoder import RecordEncoder
from ci_parallel.store.late_masking import rewrite_lines
from ci_parallel.store.log_records import Verdict, verdict_of
from ci_parallel.store.results_file import write_results
from ci_parallel.store.turn_log import LineReader, TurnLog
from ci_parallel.system.files import atomic_write, reason
from ci_parallel.system.logs import LOGS, PATCHES, Logs, NoLogs
from ci_parallel.system.redaction import Secrets
from ci_parallel.system.scratch import Scratch


class RunOutput:
    """The files of one run in its output directory.

    Nothing is written before `lock`. After `open`, a write error raises nothing: it is kept in
    `failure`, and fails the run.
    """

    turn_log: TurnLog
    _directory: OutputDirectory

    def __init__(self, path: Path, secrets: Secrets, scratch: Scratch, saved: SavedFiles) -> None:
        self.path = path
        self._saved = saved
        self.encoder = RecordEncoder(secrets, Logs(path, self._on_write_error))
        self.artifact_index = IndexWriter(path)
        # The first write error.
        self.failure: Failure | None = None
        # Whether a write error kept us from masking what was written before a secret was known.
        self.may_hold_secrets = False
        # The changes to the workspace that earlier runs recorded, followed by this run's.
        self.applies: Sequence[StoredChange] = ()
        self._scratch = scratch
        self._reusable: Reusable | None = None
        self._on_failure: Callable[[], None] = lambda: None
        self._resources = ExitStack()
        # How many secrets were known when the first file was written.
        self._secrets_at_start = 0

    def lock(self) -> None:
        """Takes the directory for this run alone. Raises UsageError."""
        self._directory = OutputDirectory(self.path)
        self._resources.callback(self._directory.close)

    def open(
        self,
        *,
        resume: Sequence[Path] | None,
        is_rerun: bool,
        files: Mapping[str, Path],
        artifacts: Iterable[Artifact],
        line_readers: Sequence[LineReader],
        on_failure: Callable[[], None],
    ) -> list[StoredAnswer]:
        """Clears the earlier run away, and returns the answers of the runs in `resume`.

        Without `resume`, it returns the answers of the directory's earlier run, which are kept for
        a later resume. `files` maps names in the directory to the shards' files to copy there, and
        `artifacts` are the index entries of those that are artifacts. Raises UsageError.
        """
        self._on_failure = on_failure
        # The shards did not know the secrets that only `merge` is given.
        self._secrets_at_start = 0 if files else self.encoder.secrets.count
        try:
            answers = self._carry_over(resume, is_rerun=is_rerun)
            self._directory.clear()
            for name, source in files.items():
                (self.path / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source, self.path / name)
            for artifact in artifacts:
                self.artifact_index.add(artifact)
            self.turn_log = TurnLog(self.path, self.encoder, line_readers)
        except OSError as error:
            raise self._directory.unusable(error) from None
        self._resources.callback(self.turn_log.close)
        return answers

    @property
    def listeners(self) -> list[Listener]:
        return [SecretWatch(self.encoder.secrets), self.turn_log]

    def flush(self) -> None:
        self.turn_log.flush()

    def save_applies(self, applies: Sequence[StoredChange]) -> None:
        """Replaces `patches/applied.json`. Raises OSError."""
        self.applies = applies
        write_applies(self.path, applies, self.encoder.secrets)

    @property
    def completed_before(self) -> Mapping[str, int]:
        """The keys of the steps that the resumed runs completed, each with its rank in time."""
        return self._reusable.completed if self._reusable else {}

    def files(self) -> Iterator[Path]:
        return self._directory.files()

    def write_heartbeat(self) -> None:
        write_heartbeat(self.path)

    def check(self) -> Notice | None:
        """Notices that a job has removed the turn log, as `git clean -x` does.

        If the directory exists again, the log is restored and a warning returned. If not, the run
        fails.
        """
        if not self.turn_log.is_removed:
            return None
        if not self.path.is_dir():
            self._on_write_error(TURN_LOG, OSError(errno.ENOENT, "a job removed the directory"))
        elif self._restore():
            message = (
                f"a job removed {self.path / TURN_LOG}. It has been written again, but "
                "the logs of earlier jobs may be lost; choose an --output-dir that no job cleans"
            )
            return Notice(message, is_warning=True)
        return None

    def mask_late_secrets(self) -> list[Notice]:
        """Masks, in the files already written, the secrets that became known during the run.

        It is called once the jobs have ended, since one may have printed what a later one masked.
        """
        secrets = self.encoder.secrets
        if secrets.count == self._secrets_at_start:
            return []
        self.encoder.late = late = secrets.added_after(self._secrets_at_start)

        self.turn_log.flush()
        removed: list[str] = []
        try:
            for path in self.files():
                is_patch = path.parent == self.path / PATCHES and path.suffix == ".patch"
                if path.parent == self.path / LOGS or path == self.path / TRACEBACK:
                    late_masking.mask_text_file(path, late)
                elif is_patch and late_masking.holds_secret(path, late):
                    path.unlink()
                    removed.append(f"{PATCHES}/{path.name} shows a secret, so it is not stored")
            removed += late_masking.mask_artifacts(self.path, self.artifact_index, late)
            self.save_applies(self.applies)
            self.turn_log.rewrite(partial(late_masking.masked_log_line, encoder=self.encoder))
        except OSError as error:
            self.may_hold_secrets = True
            self._on_write_error(TURN_LOG, error)
        return [Notice(message, is_warning=True) for message in removed]

    def masked_answer_notices(self) -> list[Notice]:
        """Warns of answers that masking has made unusable for resume.

        It must be called after `mask_late_secrets`, which can add to them.
        """
        return [
            Notice(
                f"{listing(keys, most=5)}: the answer holds {source}, which is masked, so "
                "resume will run the job again. If that is no secret, "
                + (
                    "move it from `secrets` to `vars`"
                    if source == WORKFLOW_SECRET
                    else "rename the variable, or commit the text that has it"
                ),
                is_warning=True,
            )
            for source, keys in self.encoder.masked_answers().items()
        ]

    def write_junit(self, outcome: Outcome) -> Notice | None:
        """Makes `junit.xml` from the turn log, so it must come after `mask_late_secrets`."""
        if (self.path / JUNIT).exists() and not has_own_junit(self.path):
            message = (
                f"{self.path / JUNIT} was not written by ci-parallel, so it is left as it is and "
                "lacks this run's tests; move it, or choose another --output-dir"
            )
            return Notice(message, is_warning=True)
        self.turn_log.flush()
        verdict = verdict_of(outcome)
        self.encoder.encode(verdict, Verdict)  # this masks it in place
        try:
            with atomic_write(self.path / JUNIT) as file:
                file.write(to_utf8(junit_of(self.path, verdict)))
        except OSError as error:
            self._on_write_error(JUNIT, error)
        return None

    def write_results(self, run_id: str, outcome: Outcome) -> None:
        failure_before = self.failure
        try:
            write_results(self.path, run_id, outcome.failed_by(failure_before), self.encoder)
        except OSError as error:
            self._on_write_error(RESULTS, error)
        if self.failure is not failure_before:
            with suppress(OSError):  # the file would not report this error
                (self.path / RESULTS).unlink()

    def finish(self, outcome: Outcome) -> None:
        """Tidies the directory after the turn log's last line has been emitted."""
        self.turn_log.flush()
        if self.turn_log.is_removed:
            self._restore()
        with suppress(OSError):
            (self.path / HEARTBEAT).unlink()
        is_whole = not (outcome.is_mock or outcome.is_partial)
        is_done = outcome.status is Status.COMPLETED and is_whole and not self.failure
        if self._reusable and is_done:
            with suppress(OSError):  # the unpruned file has all the answers too
                self._reusable.prune(self.path, self.turn_log.logged_again)
        if self.encoder.late:
            self._mask_carried_answers()

    def close(self) -> None:
        self._resources.close()

    def _carry_over(self, resume: Sequence[Path] | None, *, is_rerun: bool) -> list[StoredAnswer]:
        """Rescues what earlier runs stored before the directory is cleared. Returns the answers."""
        own = [] if self.path.resolve() in map(Path.resolve, resume or ()) else [self.path]
        self.save_applies(
            [change for run in (*own, *(resume or ())) for change in read_applies(run)]
        )
        self._saved.write()
        if resume is None and not may_hold_answers(self.path):
            return []

        self._reusable = Reusable(self._scratch, self.encoder, is_rerun=is_rerun)
        if resume is None:
            answers = self._reusable.read(self.path, only=is_wanted)
            self._reusable.completed.clear()
        else:
            # The directory's own answers are not reused, but a mistyped --resume must not lose
            # them.
            self._reusable.read(*own)
            answers = self._reusable.read(*resume)
        self._reusable.carry_into(self.path)
        return answers

    def _mask_carried_answers(self) -> None:
        try:
            rewrite_lines(self.path / CARRIED, partial(masked_answer_line, encoder=self.encoder))
        except OSError as error:
            self.may_hold_secrets = True
            self._on_write_error(CARRIED, error)

    def _restore(self) -> bool:
        """Rewrites what resume needs after a job has removed it. Returns whether that worked."""
        try:
            (self.path / LOGS).mkdir(parents=True, exist_ok=True)
            self.turn_log.restore()
            if self._reusable:
                self._reusable.carry_into(self.path)
            self.save_applies(self.applies)
            self._saved.write()
        except OSError as error:
            self._on_write_error(TURN_LOG, error)
            return False
        return True

    def _on_write_error(self, name: str, error: OSError) -> None:
        if self.failure is None:
            message = f"cannot write {self.path / name}: {reason(error)}"
            self.failure = Failure(Code.OUTPUT_ERROR, message)
            self._on_failure()


class NoOutput(RunOutput):
    """Keeps nothing, so it leaves no directory and takes no lock."""

    def __init__(self, path: Path, secrets: Secrets, scratch: Scratch, saved: SavedFiles) -> None:
        super().__init__(path, secrets, scratch, saved)
        self.encoder = RecordEncoder(secrets, NoLogs(path, self._on_write_error))

    def lock(self) -> None:
        pass

    def open(self, **options: object) -> list[StoredAnswer]:
        return []

    @property
    def listeners(self) -> list[Listener]:
        return [SecretWatch(self.encoder.secrets)]

    def flush(self) -> None:
        pass

    def write_heartbeat(self) -> None:
        pass

    def check(self) -> None:
        pass

    def mask_late_secrets(self) -> list[Notice]:
        return []

    def write_junit(self, outcome: Outcome) -> None:
        pass

    def write_results(self, run_id: str, outcome: Outcome) -> None:
        pass

    def finish(self, outcome: Outcome) -> None:
        pass


class SecretWatch:
    """Learns secrets from the requests and results of jobs, before any of those is written.

    The output of commands and HTTP replies is searched earlier, where it is read, since error
    messages quote it.
    """

    def __init__(self, secrets: Secrets) -> None:
        self._secrets = secrets

    def __call__(self, event: Event) -> None:
        if type(event) is StepStarted:
            if event.request or event.item:
                self._secrets.add_shapes(dumps([event.request, event.item and event.item.value]))
        elif type(event) is StepEnded:
            if event.result.launched_at is None and event.result.item:
                self._secrets.add_shapes(dumps(event.result.item.value))
            self._learn_from(event.result)

    def _learn_from(self, result: Result) -> None:
        attempt = result.last_attempt
        if attempt and attempt.process.outputs:
            self._secrets.add_from(attempt.process.outputs)
        # Any secret that a model was given is already known, so other tokens in its reply are made
        # up and need no masking.
        try:
            if attempt and attempt.response and result.kind is Kind.PROMPT:
                self._secrets.add_samples(whole(attempt.response))
        except StepError:  # it is too long to read
            return
