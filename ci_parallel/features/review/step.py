"""The `findings` step: gathers findings, writes SARIF, posts the review, and gives a verdict."""

import json
import os
import posixpath
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

from ci_parallel import __version__
from ci_parallel.core.attempts import AttemptOutput, LeftOut
from ci_parallel.core.errors import Code, StepError, UsageError
from ci_parallel.core.events import Notice
from ci_parallel.core.results import SEVERITIES, Finding, Kind, Result
from ci_parallel.core.text import to_utf8
from ci_parallel.core.values import Json, plural, to_text
from ci_parallel.features.review.gathering import Review
from ci_parallel.features.review.posting import (
    ForbiddenError,
    PublicReview,
    PullRequestApi,
    Reviewer,
)
from ci_parallel.github.commands import TOKEN_HINT, pull_request_in
from ci_parallel.plan.jobs import Job, PreparedJob
from ci_parallel.plan.specs import FindingsSpec
from ci_parallel.plan.steps import JobSpec, Plan
from ci_parallel.report.wording import count_findings
from ci_parallel.runners.late_variables import LATE_VARIABLE_HINT, LateVariables
from ci_parallel.runners.services import Services
from ci_parallel.system.git.status import NO_FETCH, fetch_variables, repository_of
from ci_parallel.templates.lookup import Names
from ci_parallel.templates.views import results_in

_SARIF_SCHEMA = (
    "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
)


class FindingsRunner:
    def __init__(self, services: Services, *, is_mock: bool) -> None:
        self.services = services
        self.is_mock = is_mock

    def prepare(self, job: Job) -> PreparedJob:
        return _PreparedFindings(job, self)


class _PreparedFindings(PreparedJob):
    def __init__(self, job: Job, runner: FindingsRunner) -> None:
        self._spec: FindingsSpec = job.spec.details
        self._job = job
        self._runner = runner
        self._services = runner.services
        self._files = job.scope.files
        self._sarif = self._spec.sarif.text(job.scope.names) if self._spec.sarif else None
        if self._sarif is not None:
            self._files.target(self._sarif)
        self._top = repository_of(self._files.root, self._services.environ) or self._files.root
        self._prefix = self._files.root.relative_to(self._top).as_posix()
        super().__init__({"from": self._spec.source})

    @property
    def _source(self) -> Result:
        return results_in(self._job.scope.names["step"])[self._spec.source]

    async def run(self, attempt: AttemptOutput) -> None:
        review = Review(self._source, self._as_path)
        output = [finding._asdict() for finding in review.findings]
        attempt.response, attempt.given_output = to_text(output), (output,)
        attempt.not_reviewed = review.not_reviewed
        try:
            if self._sarif is not None:
                is_mock = self._runner.is_mock
                sarif = sarif_of(review, self._spec.source, self._prefix, is_mock=is_mock)
                sarif = self._services.secrets.redact_data(sarif)
                self._files.save(self._sarif, [to_utf8(json.dumps(sarif, indent=1) + "\n")])
        finally:
            if self._spec.comments:
                await self._post(review)
        if self._spec.fail_on:
            _judge(review, self._spec.fail_on)

    def _as_path(self, text: str) -> str | None:
        with suppress(OSError, ValueError):
            if (self._files.root / text).is_file():
                return os.path.relpath(self._files.root / text, self._files.root)
        return None

    async def _post(self, review: Review) -> None:
        names = self._job.scope.names
        request = pull_request_in(names["github"])
        if self._runner.is_mock or request is None:
            why = "this is a mock run" if request else "this run is for no pull request"
            self._tell(f"no review is posted, since {why}")
            return
        if not (token := to_text(names["env"].get("GITHUB_TOKEN", "")).strip()):
            raise StepError(Code.AUTH, TOKEN_HINT)
        # The URL comes from our own environment, so that no job's $GITHUB_ENV can redirect the
        # token.
        url = self._services.environ.get("GITHUB_API_URL") or "https://api.github.com"
        api = PullRequestApi(self._services.http, url, token, request.repository, request.number)
        author = to_text([*map(names["github"].get, ("workflow", "job")), self._source.key])
        reviewer = Reviewer(
            api, request.head, author, lambda path: self._lines_of(path, request.head, token)
        )
        try:
            count = await reviewer.post(self._public_review(review))
        except ForbiddenError as error:
            hint = "It needs `pull-requests: write`, which a fork's `pull_request` never gets"
            self._tell(f"no review was posted: {error}. {hint}", is_warning=True)
        except (LookupError, TypeError):
            raise StepError(Code.BAD_REPLY, f"{url} does not answer as GitHub's API does") from None
        else:
            posted = f"posted a review with {plural(count or 0, 'new finding')}"
            self._tell("nothing new to post" if count is None else posted)

    def _public_review(self, review: Review) -> PublicReview:
        redact = self._services.secrets.redact

        def public(finding: Finding) -> Finding:
            path, suggestion = finding.path, finding.suggestion
            return finding._replace(
                path=path and redact(posixpath.normpath(posixpath.join(self._prefix, path))),
                message=redact(finding.message),
                # A masked suggestion would put `***` into the code.
                suggestion=suggestion if suggestion and redact(suggestion) == suggestion else None,
            )

        failed, left_out = (
            [LeftOut(*map(redact, entry)) for entry in dict.fromkeys(entries)]
            for entries in (review.failed, review.left_out)
        )
        return PublicReview(list(map(public, review.findings)), failed, left_out, review.is_void)

    async def _lines_of(self, path: str, head: str, token: str) -> Mapping[int, str]:
        """Reads a file's lines at the commit `head`, or else from the workspace."""
        data = b""
        try:
            git = self._services.new_git(fetch_variables(self._services.environ, token))
            # A partial clone may fetch the file, but would fetch the commit with all its history.
            await git.run(self._top, "cat-file", "-e", head, env=NO_FETCH)
            data = (await git.run(self._top, "cat-file", "blob", f"{head}:{path}")).stdout
        except StepError:
            with suppress(StepError):
                data = self._files.read_bytes(str(Path(self._top, path)))
        return dict(enumerate(data.decode(errors="replace").split("\n"), 1)) if data else {}

    def _tell(self, message: str, *, is_warning: bool = False) -> None:
        self._services.emit(Notice(f"{self._job.key}: {message}", is_warning))


def _judge(review: Review, fail_on: str) -> None:
    if review.is_void:
        path, reason = review.failed[0]
        raise StepError(Code.FINDINGS, f"nothing was reviewed: {path} ({reason})")
    if review.unreadable:
        path, reason = review.unreadable[0]
        raise StepError(Code.FINDINGS, f"{path} was not reviewed: {reason}")
    if severe := [
        finding for finding in review.findings if finding.rank >= SEVERITIES.index(fail_on)
    ]:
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


def sarif_of(review: Review, source: str, prefix: str, *, is_mock: bool) -> Json:
    """Returns the review as SARIF 2.1.0.

    `source` is the id of the step that reviewed, and `prefix` is the workspace's path within the
    repository.
    """
    about = {"text": f"Findings of the step '{source}'"}
    rule = {"id": source, "shortDescription": about, "fullDescription": about, "help": about}
    failed = [*review.failed, LeftOut(source, "this is a mock run")] if is_mock else review.failed
    notifications = [
        {"level": level, "message": {"text": _escape_braces(f"Not reviewed: {path} ({reason})")}}
        for level, entries in (("error", failed), ("note", review.left_out))
        for path, reason in entries
    ]
    run = {
        "tool": {"driver": {"name": "ci-parallel", "version": __version__, "rules": [rule]}},
        "invocations": [
            {"executionSuccessful": not failed, "toolExecutionNotifications": notifications}
        ],
        "results": [_sarif_result(finding, source, prefix) for finding in review.findings],
    }
    return {"$schema": _SARIF_SCHEMA, "version": "2.1.0", "runs": [run]}


def _sarif_result(finding: Finding, rule: str, prefix: str) -> Json:
    # GitHub rejects a whole file for one result without a location.
    path = posixpath.normpath(posixpath.join(prefix, (finding.path or "").lstrip("/")))
    artifact = {"uri": quote(os.fsencode(path))}
    region = {"startLine": finding.line, "endLine": finding.last_line}
    result = {
        "ruleId": rule,
        "level": finding.severity,
        "message": {"text": _escape_braces(finding.message)},
        "locations": [{"physicalLocation": {"artifactLocation": artifact, "region": region}}],
    }
    if finding.suggestion:
        replacement = {"deletedRegion": region, "insertedContent": {"text": finding.suggestion}}
        change = {"artifactLocation": artifact, "replacements": [replacement]}
        result["fixes"] = [{"artifactChanges": [change]}]
    return result


def _escape_braces(text: str) -> str:
    """Doubles the braces, since single ones are placeholders in a SARIF message."""
    return text.replace("{", "{{").replace("}", "}}")
