"""The `findings` step: gathers findings, writes SARIF, posts the review, and gives a verdict."""

import json
import os
import posixpath
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial

from ci_parallel.core.attempts import AttemptOutput, LeftOut, ReviewNotes
from ci_parallel.core.errors import Code, StepError, UsageError
from ci_parallel.core.events import Notice
from ci_parallel.core.results import SEVERITIES, Finding, Kind
from ci_parallel.core.structs import replace
from ci_parallel.core.text import to_utf8
from ci_parallel.core.values import plural, to_text
from ci_parallel.features.review.api import ForbiddenError, PullRequestApi
from ci_parallel.features.review.gathering import Review
from ci_parallel.features.review.markers import short_hash
from ci_parallel.features.review.posting import PublicReview, Reviewer
from ci_parallel.features.review.sarif_output import sarif_of
from ci_parallel.features.review.selecting import Selector, ShownFindings
from ci_parallel.github.commands import TOKEN_HINT, pull_request_in
from ci_parallel.plan.jobs import Job, PreparedJob
from ci_parallel.plan.specs import FindingsSpec
from ci_parallel.plan.steps import JobSpec, Plan
from ci_parallel.report.wording import count_findings
from ci_parallel.runners.late_variables import LATE_VARIABLE_HINT, LateVariables
from ci_parallel.runners.services import Services
from ci_parallel.system.git.status import NO_FETCH, fetch_variables, repository_of
from ci_parallel.templates.lookup import Names
from ci_parallel.templates.views import results_in, whole_result


class FindingsRunner:
    def __init__(self, services: Services, *, is_mock: bool, matrix: str) -> None:
        """`matrix` is the action's input of that name."""
        self.services = services
        self.is_mock = is_mock
        self.leg = "" if matrix in ("", "null") else short_hash(matrix)

    def prepare(self, job: Job) -> PreparedJob:
        return _PreparedFindings(job, self)


class _PreparedFindings(PreparedJob):
    def __init__(self, job: Job, runner: FindingsRunner) -> None:
        self._spec: FindingsSpec = job.spec.details
        self._job = job
        self._runner = runner
        self._services = services = runner.services
        self._files, self._names = job.scope.files, job.scope.names
        self._sarif = self._spec.sarif.text(self._names) if self._spec.sarif else None
        if self._sarif is not None:
            self._files.target(self._sarif)
        self._top = repository_of(self._files.root, services.environ) or self._files.root
        self._prefix = self._files.root.relative_to(self._top).as_posix()
        self._request = pull_request_in(self._names["github"])
        self._token = to_text(self._names["env"].get("GITHUB_TOKEN", "")).strip()
        self._git = services.new_git(fetch_variables(services.environ, self._token))
        self._steps = results_in(self._names["step"])
        self._sources = [".".join(path) for path in self._spec.sources]
        super().__init__({"from": self._sources if self._sources[1:] else self._sources[0]})

    async def run(self, attempt: AttemptOutput) -> None:
        review = Review(self._as_path, self._spec.shown_patches)
        for step_id, *inner in self._spec.sources:
            review.add(whole_result(self._steps[step_id]), inner)
        selection = await self._select(review)
        findings = selection.at_head if self._request else selection.in_checkout
        output = [finding._asdict() for finding in findings]
        attempt.response, attempt.given_output = to_text(output), (output,)
        hidden = None if self._spec.only == "all" else selection.hidden
        attempt.review = notes = ReviewNotes(review.not_reviewed, hidden)
        # What has been found is posted even if the summary or the report fails.
        try:
            if self._sarif is not None:
                self._write_sarif(self._sarif, selection.in_checkout, review)
            if self._spec.summary:
                summary = self._spec.summary.text({**self._names, "findings": output})
                attempt.review = notes = replace(notes, summary=summary.strip())
        finally:
            if self._spec.comments:
                await self._post(findings, review, notes)
        if self._spec.fail_on:
            _judge(findings, review, self._spec.fail_on)

    def _as_path(self, text: str) -> str | None:
        with suppress(OSError, ValueError):
            if (self._files.root / text).is_file():
                return os.path.relpath(self._files.root / text, self._files.root)
        return None

    async def _select(self, review: Review) -> ShownFindings:
        only = self._spec.only
        earlier = (result.group.commits for step in self._steps.values() for result in step.walk())
        commits = review.commits or next(filter(None, earlier), None)
        if only == "all" and not (commits or self._request):
            return ShownFindings.of_all(review.found)
        selector = Selector(self._git, self._top, self._files.root, self._names["github"])
        try:
            return await selector.select(review, commits, only)
        except StepError as error:
            shown = "every finding is shown, on the line that it came with"
            self._tell(f"{shown}, since the change cannot be read: {error}", is_warning=True)
        # A suggestion on the wrong line would overwrite other code.
        return ShownFindings.of_all(
            found._replace(finding=found.finding._replace(suggestion=None))
            if self._request and not found.is_at_head
            else found
            for found in review.found
        )

    def _write_sarif(self, path: str, findings: Sequence[Finding], review: Review) -> None:
        names = [self._names["github"].get(name) for name in ("workflow", "job")]
        names += [self._runner.leg, self._prefix.strip("."), self._job.key]
        sarif = sarif_of(
            findings,
            review,
            rule=",".join(self._sources),
            category="/".join(["ci-parallel", *filter(None, names)]),
            prefix=self._prefix,
            is_mock=self._runner.is_mock,
        )
        text = json.dumps(self._services.secrets.redact_data(sarif), indent=1)
        self._files.save(path, [to_utf8(f"{text}\n")])

    async def _post(self, findings: Sequence[Finding], review: Review, notes: ReviewNotes) -> None:
        request = self._request
        if self._runner.is_mock or request is None:
            why = "this is a mock run" if request else "this run is for no pull request"
            self._tell(f"no review is posted, since {why}")
            return
        if not self._token:
            raise StepError(Code.AUTH, TOKEN_HINT)
        # The URLs come from our own environment, so that no job's $GITHUB_ENV can redirect the
        # token.
        api = PullRequestApi(self._services.http, self._services.environ, self._token, request)
        keys = (".".join([self._steps[first].key, *rest]) for first, *rest in self._spec.sources)
        author = to_text([*map(self._names["github"].get, ("workflow", "job")), *keys])
        read_lines = partial(self._lines_of, request.head)
        reviewer = Reviewer(
            api, request.head, author, read_lines, partial(self._tell, is_warning=True)
        )
        try:
            count = await reviewer.post(self._public_review(findings, review, notes))
        except ForbiddenError as error:
            hint = "It needs `pull-requests: write`, which a fork's `pull_request` never gets"
            self._tell(f"no review was posted: {error}. {hint}", is_warning=True)
        except (LookupError, TypeError):
            raise StepError(
                Code.BAD_REPLY, f"{api.url} does not answer as GitHub's API does"
            ) from None
        else:
            posted = f"posted a review with {plural(count or 0, 'new finding')}"
            self._tell("nothing new to post" if count is None else posted)

    def _public_review(
        self, findings: Sequence[Finding], review: Review, notes: ReviewNotes
    ) -> PublicReview:
        redact = self._services.secrets.redact

        def public(finding: Finding) -> Finding:
            path, suggestion = finding.path, finding.suggestion
            return finding._replace(
                path=path and redact(posixpath.normpath(posixpath.join(self._prefix, path))),
                message=redact(finding.message),
                # A masked suggestion would put `***` into the code.
                suggestion=None if suggestion and redact(suggestion) != suggestion else suggestion,
            )

        failed, left_out = (
            [LeftOut(*map(redact, entry)) for entry in dict.fromkeys(entries)]
            for entries in (review.failed, review.left_out)
        )
        summary = redact(notes.summary or "") if self._spec.summary else None
        return PublicReview(
            list(map(public, findings)), failed, left_out, review.is_void, notes.hidden, summary
        )

    async def _lines_of(self, head: str, path: str) -> Mapping[int, str]:
        """Reads a file's lines at the commit `head`. There are none if git cannot."""
        with suppress(StepError):
            # A partial clone may fetch the file, but would fetch the commit with all its history.
            await self._git.run(self._top, "cat-file", "-e", head, env=NO_FETCH)
            data = (await self._git.run(self._top, "cat-file", "blob", f"{head}:{path}")).stdout
            return dict(enumerate(data.decode(errors="replace").split("\n"), 1))
        return {}

    def _tell(self, message: str, *, is_warning: bool = False) -> None:
        self._services.emit(Notice(f"{self._job.key}: {message}", is_warning))


def _judge(findings: Sequence[Finding], review: Review, fail_on: str) -> None:
    if review.is_void:
        path, reason = review.failed[0]
        raise StepError(Code.FINDINGS, f"nothing was reviewed: {path} ({reason})")
    if unexcused := review.unexcused:
        (path, reason), more = unexcused[0], len(unexcused) - 1
        others = f" (and {more:,} more)" if more else ""
        raise StepError(Code.FINDINGS, f"{path} was not reviewed: {reason}{others}")
    if severe := [finding for finding in findings if finding.rank >= SEVERITIES.index(fail_on)]:
        raise StepError(Code.FINDINGS, f"{count_findings(severe)}, and `fail_on` is {fail_on}")


def check_review_token(plan: Plan, names: Names, variables: LateVariables) -> None:
    """Raises UsageError if a review will lack its token, before any prompt has been paid for."""
    if names["env"].get("GITHUB_TOKEN") or not pull_request_in(names["github"]):
        return

    def comments(job: JobSpec) -> bool:
        return job.kind is Kind.FINDINGS and bool(job.details.comments)

    if any(map(comments, plan.jobs())) and any(
        map(comments, variables.jobs_without("GITHUB_TOKEN"))
    ):
        raise UsageError(f"{TOKEN_HINT}. {LATE_VARIABLE_HINT}")
