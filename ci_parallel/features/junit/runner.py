"""Wraps a runner, so that a job with `junit` is judged by its report as well as its exit code."""

import asyncio
import hashlib
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from os.path import dirname
from pathlib import Path

from ci_parallel.core.attempts import AttemptOutput, Case, CasePart, JunitReport
from ci_parallel.core.bounds import MAX_TEXT_BYTES, MIB
from ci_parallel.core.errors import Code, Failure, StepError, TemplateError, with_hint
from ci_parallel.core.events import Notice
from ci_parallel.core.globs import PathPatterns, shown
from ci_parallel.core.structs import replace
from ci_parallel.core.text import printable, to_utf8
from ci_parallel.core.values import listing, plural, to_text
from ci_parallel.features.junit.locating import locate
from ci_parallel.features.junit.loops import NO_CASES_HINT, NO_TESTS_EXIT_CODE
from ci_parallel.features.junit.parsing import MOST_CASES, ParsedCase, parse_report
from ci_parallel.plan.jobs import Job, Limit, PreparedJob, Runner, WrappingJob
from ci_parallel.plan.paths import paths_within
from ci_parallel.plan.specs import RunSpec
from ci_parallel.runners.services import Services
from ci_parallel.runners.shell.process import directory
from ci_parallel.system.files import read_bounded, reason
from ci_parallel.system.redaction import Secrets
from ci_parallel.system.tasks import CheckStop, in_stoppable_thread
from ci_parallel.system.tree import Tree, TreeEntry
from ci_parallel.templates.scripts import Script

# File times advance in steps of up to 10 ms. After this wait, any write gets a later time.
_FILE_CLOCK_SECONDS = 0.02
_LONGEST_NAME = 1000
_LONGEST_DETAILS = 16 * 1024
# Once one job's cases have this much text, later ones keep only their names and messages.
_MOST_DETAILS = 4 * MIB
# A secret that is known only by its shape, such as a private key, may reach this far past a cut.
_SHAPE_MARGIN = 8 * 1024
_MOST_NAMED = 3
_MOST_EARLIER_FAILURES = 10
_PYTEST = re.compile(r"(?<![^\s/])py\.?test(?!\S)")
_NEXT_COMMAND = re.compile(r"[\n;]|&&")
_IGNORED_IN_SCRIPT = re.compile(r"\\\n|(?<!\S)#.*")


class JunitRunner:
    """Checks the reports of the jobs that have `junit`, and passes all other jobs through."""

    def __init__(self, runner: Runner, services: Services) -> None:
        self._runner = runner
        self.services = services
        # The key of the job that is about to write each report, or is writing it.
        self.writers: dict[Limit, str] = {}
        # The key of the job that took each version of a file for its report.
        self.readers: dict[tuple[str, tuple[int, ...]], str] = {}
        self._has_warned = False

    def prepare(self, job: Job) -> PreparedJob:
        prepared = self._runner.prepare(job)
        if not job.spec.junit:
            return prepared
        reporting = _ReportingJob(job, prepared, self)
        if reporting.is_reused:
            return reporting
        other = self.writers.setdefault(reporting.turn, job.key)
        if other != job.key and not self._has_warned:
            self._has_warned = True
            message = (
                f"{other} and {job.key} have the same `junit`, so they run one after another; "
                "give each its own file, for example with {{ loop.index }} in the name"
            )
            self.services.emit(Notice(message, is_warning=True))
        return reporting


class _ReportingJob(WrappingJob):
    def __init__(self, job: Job, command: PreparedJob, runner: JunitRunner) -> None:
        paths = paths_within(job.spec.junit, job.scope.names, "junit")
        self._patterns = PathPatterns(paths)
        if not self._patterns.included:
            raise TemplateError("`junit` names no file")
        self._shown = listing([shown(path) for path in self._patterns.included])
        self._root = job.scope.files.root
        # Jobs with one path take turns, so that each reads the report that it wrote.
        self.turn = Limit(f"junit {self._root} {sorted(paths)}", 1, varies_by_item=True)
        super().__init__(command)
        self.limits = () if command.is_reused else (self.turn, *command.limits)
        self._job = job
        self._runner = runner
        # By the title of a case: how it failed in this job's earlier attempts.
        self._earlier_failures: dict[str, list[CasePart]] = {}
        # By path: the digest of each report with a `timestamp` that was there before this attempt.
        self._dated_reports: dict[str, bytes | None] = {}

    async def run(self, attempt: AttemptOutput) -> None:
        if self.is_reused:
            await self.inner.run(attempt)
            if attempt.tests is None:
                message = "its stored result was made without `junit`"
                raise StepError(Code.BAD_REPORT, message, free_retry=True)
            return
        try:
            await self._run_and_check(attempt)
        finally:
            self._runner.writers.pop(self.turn, None)

    async def _run_and_check(self, attempt: AttemptOutput) -> None:
        earlier = await in_stoppable_thread(self._get_ready)
        last_change = max((file.status.st_ctime for file in earlier), default=0)
        if abs(time.time() - last_change) < _FILE_CLOCK_SECONDS:
            await asyncio.sleep(_FILE_CLOCK_SECONDS)
        try:
            await self.inner.run(attempt)
        except StepError as error:
            # The command's own error says more than that it left no report.
            with suppress(StepError):
                await self._take_report(attempt, earlier)
            if not self._found_no_tests(attempt, error):
                parts = (self._failures(attempt), self._not_run(attempt), str(error))
                error.failure = Failure(error.failure.code, "; ".join(filter(None, parts)))
                raise
            attempt.check(self._job.step.schema)
            return
        report = await self._take_report(attempt, earlier)
        if failed := self._failures(attempt):
            message = "; ".join(
                filter(None, (f"{failed}, but it exited with 0", self._not_run(attempt)))
            )
            raise StepError(Code.TESTS_FAILED, message, transient=True)
        if not (report.cases or self._is_in_batch):
            raise _bad_report(
                with_hint(f"the report {self._shown} has no test case", NO_CASES_HINT)
            )

    @property
    def _is_in_batch(self) -> bool:
        """A batch may happen to have no test, so its loop checks that some batch has one."""
        return any(item.is_batch for item in self._job.scope.items)

    def _found_no_tests(self, attempt: AttemptOutput, error: StepError) -> bool:
        """Whether a batch has failed only because none of its items has a test to run."""
        return (
            self._is_in_batch
            and error.failure.code is Code.EXIT_CODE
            and attempt.process.exit_code == NO_TESTS_EXIT_CODE
            and attempt.tests is not None
            and all(case.is_skipped for case in attempt.tests.cases)
            and _ends_with_its_only_pytest(self._job.spec.details)
        )

    async def _take_report(
        self, attempt: AttemptOutput, earlier: Sequence[TreeEntry]
    ) -> JunitReport:
        """Adds the report to the attempt. Raises StepError."""
        report = await in_stoppable_thread(partial(self._read, earlier, attempt.cache.is_hit))
        report = replace(report, cases=tuple(map(self._with_earlier_failures, report.cases)))
        attempt.tests = report = _for_storing(report, self._runner.services.secrets)
        for case in report.cases:
            if case.failure:
                self._earlier_failures.setdefault(case.title, []).append(case.failure)
        return report

    def _with_earlier_failures(self, case: Case) -> Case:
        """Adds how the case failed in earlier attempts, under the tags that Surefire uses."""
        if case.title not in self._earlier_failures:
            return case
        prefix = "rerun" if case.failure else "flaky"
        failures = self._earlier_failures[case.title][:_MOST_EARLIER_FAILURES]
        parts = (replace(part, tag=prefix + part.tag.title()) for part in failures)
        return replace(case, parts=(*case.parts, *parts))

    def _failures(self, attempt: AttemptOutput) -> str:
        cases = attempt.tests.cases if attempt.tests else ()
        if failed := [case.title for case in cases if case.failure]:
            return f"{len(failed):,} of {plural(len(cases), 'test')} failed: {self._named(failed)}"
        return ""

    def _not_run(self, attempt: AttemptOutput) -> str:
        if positions := attempt.tests and attempt.tests.items_without_cases:
            values = self._job.scope.items[-1].value
            return f"not run: {self._named([to_text(values[position]) for position in positions])}"
        return ""

    def _named(self, names: Sequence[str]) -> str:
        excerpt = self._runner.services.secrets.excerpt
        shown_names = [excerpt(name, 120) for name in names[:_MOST_NAMED]]
        return listing([*shown_names, *names[_MOST_NAMED:]], _MOST_NAMED)

    # The methods below block, run in a thread, and raise StepError.

    def _get_ready(self, check_stop: CheckStop) -> list[TreeEntry]:
        """Makes the report's directory, and returns the reports that are there already."""
        for glob in self._patterns.globs:
            base = self._root / glob.base
            parent = base.parent if glob.covers(glob.base) else base
            with suppress(OSError):  # the tool may still manage, and if not the report is missing
                parent.mkdir(parents=True, exist_ok=True)
        earlier = self._find(check_stop)
        self._dated_reports = {file.path: self._digest_if_dated(file) for file in earlier}
        return earlier

    def _digest_if_dated(self, file: TreeEntry) -> bytes | None:
        with suppress(OSError, ValueError):
            data = read_bounded(Path(self._root, file.path), MAX_TEXT_BYTES)
            return hashlib.sha256(data).digest() if b" timestamp=" in data else None
        return None

    def _is_only_touched(self, file: TreeEntry) -> bool:
        """A report that says when it was made cannot come out the same from another run."""
        before = self._dated_reports.get(file.path)
        return before is not None and before == self._digest_if_dated(file)

    def _find(self, check_stop: CheckStop) -> list[TreeEntry]:
        try:
            found = Tree(self._root, (), check_stop).find(self._patterns, follows_links=True)
        except OSError as error:
            raise _bad_report(f"cannot read the report {self._shown}: {reason(error)}") from None
        # A directory stands for its XML files, since Surefire writes text files beside them.
        return [
            entry
            for entry in found
            if entry.is_file
            and (entry.path.endswith(".xml") or not self._patterns.covers(dirname(entry.path)))
        ]

    def _read(
        self, earlier: Sequence[TreeEntry], is_cached: bool, check_stop: CheckStop
    ) -> JunitReport:
        found = self._find(check_stop)
        # A cache hit leaves a file alone if it is already correct.
        files = found if is_cached else self._written_by_job(found, earlier)
        parsed: list[ParsedCase] = []
        room = MAX_TEXT_BYTES
        for file in files:
            room -= file.status.st_size
            try:
                if room < 0:
                    raise ValueError(f"a job's reports may have {MAX_TEXT_BYTES // MIB} MiB in all")
                data = read_bounded(Path(self._root, file.path), MAX_TEXT_BYTES)
                parsed += parse_report(data, check_stop)
                if len(parsed) > MOST_CASES:
                    raise ValueError(f"a job's reports may have {MOST_CASES:,} test cases in all")
            except (OSError, ValueError) as error:
                raise _bad_report(f"cannot read the report {file.path}: {reason(error)}") from None
        scope = self._job.scope
        item = scope.items[-1] if scope.items else None
        return locate(parsed, item, str(self._root), directory(scope))

    def _written_by_job(
        self, found: Sequence[TreeEntry], earlier: Sequence[TreeEntry]
    ) -> list[TreeEntry]:
        if not found:
            hint = (
                "either the command ended before it wrote one, or `junit` does not name "
                "the file that it writes, relative to the workspace"
            )
            raise _bad_report(with_hint(f"it wrote no report at {self._shown}", hint))
        writes = set(map(_last_write, earlier))
        files = [file for file in found if _last_write(file) not in writes]
        files = [file for file in files if not self._is_only_touched(file)]
        if not files:
            raise _bad_report(f"the report {self._shown} is stale: this attempt did not write it")
        if lacking := self._patterns.unmatched([file.path for file in files]):
            raise _bad_report(f"this attempt wrote no report at {listing(lacking)}")
        for file in files:
            reader = self._runner.readers.setdefault((file.path, file.stamp), self._job.key)
            if reader != self._job.key:
                message = f"{reader} has already taken {file.path} for its report"
                raise _bad_report(with_hint(message, "give each job's `junit` its own files"))
        return files


def _last_write(file: TreeEntry) -> tuple[object, ...]:
    """Unlike the file's stamp, this stays the same if only its mode or its owner changes."""
    return file.path, file.status.st_ino, file.status.st_size, file.status.st_mtime_ns


def _ends_with_its_only_pytest(spec: RunSpec) -> bool:
    """Otherwise pytest's exit code may have kept a later command from running."""
    if isinstance(spec.command, Script):
        script = "".join(part if isinstance(part, str) else "value" for part in spec.command.parts)
        *others, last = _NEXT_COMMAND.split(_IGNORED_IN_SCRIPT.sub("", script).strip(" \n;"))
    else:
        others, last = [], " ".join(word.source for word in spec.command)
    runs = (command for command in others if not re.search(r"\binstall\b", command))
    return bool(_PYTEST.search(last)) and not any(map(_PYTEST.search, runs))


def _bad_report(message: str) -> StepError:
    return StepError(Code.BAD_REPORT, message, transient=True)


def _for_storing(report: JunitReport, secrets: Secrets) -> JunitReport:
    """Cuts the report's long texts, and learns the secrets in what is left."""
    room = _MOST_DETAILS

    def cut(text: str, most: int) -> str:
        text = text if text.isascii() and text.isprintable() else printable(text)
        if len(text) <= most:
            return text
        # Masking comes first, since half a secret would not be recognised.
        start = to_utf8(text[: most + secrets.longest + _SHAPE_MARGIN])
        secrets.add_shapes(start)
        return secrets.redact_part(start, 0, most).decode(errors="ignore") + "…"

    def cut_part(part: CasePart) -> CasePart:
        nonlocal room
        details = cut(part.details, _LONGEST_DETAILS) if room > 0 else ""
        room -= len(details)
        kind, message = cut(part.type, _LONGEST_NAME), cut(part.message, _LONGEST_NAME)
        return CasePart(part.tag, kind, message, details)

    def cut_case(case: Case) -> Case:
        return replace(
            case,
            classname=cut(case.classname, _LONGEST_NAME),
            name=cut(case.name, _LONGEST_NAME),
            file=case.file and cut(case.file, _LONGEST_NAME),
            parts=tuple(map(cut_part, case.parts)),
        )

    cases = tuple(map(cut_case, report.cases))
    texts = [f"{case.classname}\n{case.name}" for case in cases]
    texts += [f"{part.message}\n{part.details}" for case in cases for part in case.parts]
    secrets.add_shapes(to_utf8("\n".join(texts)))
    return replace(report, cases=cases)
