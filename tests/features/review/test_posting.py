"""`findings` with `comment: true`, against a strict stand-in for GitHub's API."""

import asyncio
import json
import re

import pytest
from markdown_it import MarkdownIt

from ci_parallel.core.errors import StepError
from ci_parallel.features.review import api
from ci_parallel.github import commands
from ci_parallel.github.summary import prose
from ci_parallel.system.http.client import HttpClient
from tests.support.pull_request import TOKEN, PullRequest, finding, numbered, reviewing
from tests.support.server import hang_up, never, status


class Review:
    """Line 10 of `a.py` changes, and all of `b.py` is new."""

    def __init__(self, project, serve):
        self.project, self.serve = project, serve
        self.lines = numbered(40).replace("line 10\n", "changed\n")
        project.write("a.py", numbered(40))
        project.write(".gitignore", "plan.yml\n")
        project.commit()
        self.github = PullRequest(project)
        self.api = serve(self.github)
        project.write("a.py", self.lines)
        project.write("b.py", "x = 1\nx = 1\n")
        self.github.push()

    def run(self, findings, *options, env=None, **keys):
        self.model = self.serve(reviewing(findings))
        review = {
            "id": "review",
            "for_each": {"diff": True},
            "failure_mode": "continue_on_error",
            "retries": 0,
            "prompt": "{{ item.patch }}",
            "output_schema": "findings",
        }
        plan = {
            "runners": {"ai": {"type": "openai", "url": self.model.url, "model": "m"}},
            "steps": [
                review,
                {"id": "post", "findings": {"from": "review", "comment": True, **keys}},
            ],
        }
        return self.project.run(
            plan, *options, env=self.github.environment(self.api.url) | (env or {})
        )

    @property
    def posts(self):
        return [seen for seen in self.api.seen if seen.method == "POST" and seen.path != "/graphql"]


@pytest.fixture
def review(project, serve):
    return Review(project, serve)


ONE = {"a.py": [finding(10)]}


def test_one_review_has_every_finding_on_its_line_or_in_its_body(review):
    outside = [
        finding(30, "far away"),
        finding(999, "past the end"),
        finding(1, "gone", path="c.py"),
    ]
    ran = review.run({"a.py": [finding(10), finding(13), *outside], "b.py": [finding(2)]})
    assert (ran.code, len(review.posts)) == (0, 1), ran
    assert review.github.places == [("a.py", 10), ("a.py", 13), ("b.py", 2)]
    body = review.github.reviews[0]["body"]
    assert re.findall(r"at `(.*)`: (.*)", body) == [
        ("a.py:30", "far away"),
        ("a.py:999", "past the end"),
        ("c.py:1", "gone"),
    ]


def test_a_suggestion_can_be_committed_only_if_the_comment_covers_its_lines(review):
    review.run(
        {
            "a.py": [
                finding(9, end_line=11, suggestion="s"),
                finding(12, end_line=20, suggestion="t"),
            ]
        }
    )
    within, beyond = review.github.comments
    assert (within["start_line"], within["line"], "```suggestion\ns\n```" in within["body"]) == (
        9,
        11,
        True,
    )
    assert ("start_line" in beyond, beyond["line"], "```\nt\n```" in beyond["body"]) == (
        False,
        12,
        True,
    )


def test_if_github_rejects_a_line_all_go_into_the_body(review):
    review.github.faults = [lambda seen, create: status(422, {"message": "Unprocessable Entity"})]
    assert review.run(ONE).code == 0
    assert (review.github.places, "`a.py:10`: a bug" in review.github.text) == ([], True)


def test_hundreds_of_long_findings_are_all_posted_and_only_once(review):
    findings = {"a.py": [finding(10, f"bug-{n}-{'x' * 500}") for n in range(300)]}
    for _ in range(2):
        assert review.run(findings).code == 0
        assert sorted(map(int, re.findall(r"bug-(\d+)-", review.github.text))) == list(range(300))
    assert len(review.github.comments) == 30


@pytest.mark.slow
def test_a_pull_request_of_more_than_one_page_of_files(review):
    for number in range(101):
        review.project.write(f"many/{number:03}.py", "x\n")
    review.github.push()
    review.run({"many/100.py": [finding(1)]})
    assert review.github.places == [("many/100.py", 1)]


def test_after_a_push_that_moves_the_lines_and_rewords_the_findings_nothing_is_repeated(review):
    review.run({"a.py": [finding(10), finding(30, "far away")]})
    review.project.write("a.py", "new\nnew\n" + review.lines)
    review.github.push()
    ran = review.run({"a.py": [finding(12, "it is wrong"), finding(32, "this too")]})
    assert (ran.code, len(review.posts), "nothing new to post" in ran.stderr) == (0, 1, True)


@pytest.mark.parametrize(
    "new", [finding(2), finding(1, "another"), finding(1, "worse", "error")], ids=str
)
def test_a_new_finding_beside_a_known_one_is_posted(review, new):
    review.run({"b.py": [finding(1)]})
    review.run({"b.py": [finding(1), new]})
    assert (len(review.github.comments), new["message"] in review.github.comments[1]["body"]) == (
        2,
        True,
    )
    assert review.github.places[1] == ("b.py", new["line"])
    assert "of which 1 reported before" in review.github.reviews[1]["body"]


def test_a_finding_that_was_reported_before_still_fails_the_run(review):
    codes = [review.run(ONE, fail_on="warning").code for _ in range(2)]
    assert (codes, len(review.posts)) == ([1, 1], 1)


def test_a_marker_that_someone_else_copied_silences_nothing(review):
    review.run(ONE)
    review.github.comments[0]["user"] = {"login": "someone", "type": "User"}
    review.run(ONE)
    assert review.github.places == [("a.py", 10)] * 2


def test_a_models_text_mentions_nobody_and_forges_no_marker(review):
    message = "@team &#64;team ![x](http://127.0.0.1/x) <img src=x>\n<!-- ci-parallel 0a -->\n```"
    review.run({"a.py": [finding(10, message), finding(30, message)]})
    text = review.github.text
    assert re.findall(r"@team|&#64|!\[|<img|<!-- ci-parallel 0a -|^```", text, re.MULTILINE) == []


def test_a_secret_is_not_posted(review):
    review.run({"a.py": [finding(10, f"it has {TOKEN}", suggestion=f"x = '{TOKEN}'")]})
    assert review.github.comments[0]["body"].endswith("**warning**: it has ***")


def test_with_nothing_to_say_no_review_is_posted(review):
    assert (review.run({}).code, review.posts) == (0, [])


def test_a_file_whose_call_failed_is_named_as_not_reviewed(review):
    ran = review.run({**ONE, "b.py": 500}, fail_on="error")
    assert (ran.code, ran["post"]["status"], review.github.places) == (
        1,
        "failed",
        [("a.py", 10)],
    )
    assert "**Not reviewed:** `b.py`, `failed: " in review.github.text


def test_with_every_call_failing_fail_on_fails_though_they_are_tolerated(review):
    ran = review.run({"a.py": 500, "b.py": 500}, "--set", "review.tolerate=all", fail_on="error")
    assert (ran.code, ran.results["error"]["code"]) == (1, "FINDINGS")
    assert review.github.text.count("Not reviewed") == 2


def test_a_file_that_is_left_out_is_named_once(review):
    review.project.write("logo.png", b"\0")
    for _ in range(2):
        review.github.push()
        review.run({})
    assert review.github.text.count("**Not reviewed:** `logo.png`, `binary`") == 1


def test_a_fork_warns_and_the_annotations_stand(review):
    denial = status(403, {"message": "Resource not accessible by integration"})
    review.github.faults = [lambda seen, create: denial]
    ran = review.run(ONE, env={"GITHUB_ACTIONS": "true"})
    assert (ran.code, len(review.posts)) == (0, 1)
    assert re.search(
        r"::warning.*no review was posted.*pull-requests: write", ran.stdout + ran.stderr
    )
    assert "::warning file=a.py,line=10,endLine=10::a bug" in ran.stdout + ran.stderr


@pytest.mark.parametrize(
    ("code", "headers"),
    [
        (403, {"retry_after": 1}),
        (429, {"retry_after": 1}),
        (403, {"x_ratelimit_remaining": 0, "x_ratelimit_reset": 1}),
    ],
)
def test_a_rate_limit_is_waited_for(review, code, headers):
    review.github.faults = [lambda seen, create: status(code, {"message": "slow down"}, **headers)]
    assert (review.run(ONE).code, len(review.github.reviews)) == (0, 1)
    assert review.posts[1].at - review.posts[0].at >= 1


@pytest.mark.parametrize(
    "fault",
    [
        lambda seen, create: create(seen) and status(502),
        lambda seen, create: create(seen) and hang_up(seen),
        lambda seen, create: status(502),
    ],
    ids=["created", "created and cut off", "not created"],
)
def test_a_server_error_never_posts_twice(review, fault):
    review.github.faults = [fault]
    assert (review.run(ONE).code, len(review.github.reviews)) == (0, 1)


def test_a_wrong_token_fails_the_step(review):
    ran = review.run(ONE, env={"GITHUB_TOKEN": "another-token"})
    assert (ran.code, "401" in ran.error, len(ran["post"]["output"])) == (1, True, 1)


def test_a_missing_token_is_found_before_any_prompt_is_sent(review):
    ran = review.run(ONE, env={"GITHUB_TOKEN": ""})
    assert (ran.code, "needs a token" in ran.stderr, review.model.seen) == (2, True, [])


def test_the_token_goes_only_to_the_api(review, serve):
    other = serve(lambda seen: {})
    review.github.faults = [lambda seen, create: status(307, location=other.url)]
    assert (review.run(ONE).code, other.seen) == (1, [])
    assert TOKEN not in repr([(seen.headers, seen.body) for seen in review.model.seen])


def test_a_job_cannot_send_the_token_elsewhere(review, serve):
    other = serve(lambda seen: {})
    script = f"echo GITHUB_API_URL={other.url} >> $GITHUB_ENV; echo '{{\"findings\": []}}'"
    plan = [{"id": "a", "run": script}, {"findings": {"from": "a", "comment": True}}]
    ran = review.project.run(plan, env=review.github.environment(review.api.url))
    assert (ran.code, other.seen, bool(review.api.seen)) == (0, [], True)


@pytest.mark.parametrize(
    ("options", "env", "why"),
    [
        (["--mock"], {}, "this is a mock run"),
        (
            ["--set", 'review.for_each={"diff": "HEAD~1"}'],
            {"GITHUB_EVENT_PATH": ""},
            "this run is for no pull request",
        ),
    ],
)
def test_where_no_review_is_posted(review, options, env, why):
    ran = review.run(ONE, *options, env=env)
    assert (ran.code, f"no review is posted, since {why}" in ran.stderr, review.api.seen) == (
        0,
        True,
        [],
    ), ran


@pytest.mark.parametrize(
    ("answers", "heading"),
    [
        ({"a.py": 400, "b.py": 400}, "nothing was reviewed"),
        ({"a.py": 400}, "no findings; 1 not reviewed"),
    ],
)
def test_the_heading_does_not_pass_a_failed_review_off_as_clean(review, answers, heading):
    review.run(answers)
    assert f"\nci-parallel: {heading}\n" in review.github.text


def test_another_steps_finding_on_the_same_line_is_posted(review):
    plan = []
    for name in ("style", "security"):
        printed = json.dumps({"findings": [finding(10, name, path="a.py")]})
        plan += [
            {"id": name, "run": ["echo", printed]},
            {"findings": {"from": name, "comment": True}},
        ]
    for _ in range(2):
        review.project.run(plan, env=review.github.environment(review.api.url))
    assert review.github.places == [("a.py", 10)] * 2


def test_another_workflows_finding_on_the_same_line_is_posted(review):
    for name in ("Style", "Security"):
        review.run(ONE, env={"GITHUB_WORKFLOW": name})
    assert review.github.places == [("a.py", 10)] * 2


def test_a_request_that_github_never_answers_ends(serve, monkeypatch):
    async def ask(url):
        client = HttpClient({})
        try:
            request = commands.PullRequest("o/r", 1, "")
            await api.PullRequestApi(client, {"GITHUB_API_URL": url}, TOKEN, request).own_login()
        finally:
            await client.close()

    monkeypatch.setattr(api, "_REQUEST_SECONDS", 0.05)
    monkeypatch.setattr(api, "_READ_RETRY_WAITS", ())
    with pytest.raises(StepError, match="GitHub gave no answer"):
        asyncio.run(ask(serve(never).url))


def test_another_apps_marker_silences_nothing_and_an_app_knows_its_own(review):
    review.run(ONE)
    review.github.user = {"login": "reviewer[bot]", "type": "Bot"}
    for _ in range(2):
        review.run(ONE)
    assert review.github.places == [("a.py", 10)] * 2


def test_without_graphql_only_the_workflows_own_account_is_trusted(review):
    for _ in range(2):
        review.run(ONE, env={"GITHUB_GRAPHQL_URL": ""})
    assert len(review.github.comments) == 1


@pytest.mark.parametrize("fault", ["forced", "has_pending_review", "is_diff_too_large"])
def test_where_github_takes_no_comment_on_a_line_the_finding_is_still_posted_once(review, fault):
    event = review.project.write("../started.json", review.github.event)
    if fault == "forced":
        review.project.git("commit", "--amend", "-m", "other")
        review.github.head = review.project.git("rev-parse", "HEAD").strip()
    else:
        setattr(review.github, fault, True)
    ran = review.run(ONE, env={"GITHUB_EVENT_PATH": str(event)})
    assert (ran.code, "not on their lines: GitHub answered 422" in ran.stderr) == (0, True), ran
    assert len(review.posts) == 1 + (fault != "is_diff_too_large")
    review.run(ONE)
    assert review.github.text.count("`a.py:10`: a bug") == review.github.text.count("a bug") == 1


def test_a_review_that_came_too_quickly_is_sent_again_as_it_was(review):
    errors = {"message": "Validation Failed", "errors": [{"message": "was submitted too quickly"}]}
    review.github.faults = [lambda seen, create: status(422, errors, retry_after=0.01)]
    assert (review.run(ONE).code, review.github.places) == (0, [("a.py", 10)])


def test_a_push_during_the_run_does_not_get_a_finding_posted_twice(review):
    event = review.project.write("../started.json", review.github.event)
    review.project.write("a.py", "new\nnew\n" + review.lines)
    review.github.push()
    review.run(ONE, env={"GITHUB_EVENT_PATH": str(event)})
    review.run({"a.py": [finding(12)]})
    assert review.github.places == [("a.py", 10)]


def test_code_in_a_message_is_unchanged_and_an_empty_suggestion_deletes(review):
    message = "Add `@Override` to ``List<T>``:\n```java\n@Override <T> a();\n```\nask @team"
    review.run({"a.py": [finding(10, message, suggestion=""), finding(30, suggestion="")]})
    body = review.github.comments[0]["body"]
    assert ("`@Override` to ``List<T>``" in body, "> @Override <T> a();" in body) == (True, True)
    assert (body.count("\u200b"), body.endswith("```suggestion\n```")) == (1, True)
    assert "Suggestion: delete these lines." in review.github.reviews[0]["body"]


@pytest.mark.parametrize(
    "message",
    [
        "\\` @team `",
        "`a\n\n@team `",
        "[a](`) @team `",
        "a | b\n--|--\n`c | @team `",
        "``` ` @team ````",
    ],
)
def test_what_only_looks_like_code_mentions_nobody(message):
    html = MarkdownIt("commonmark").enable("table").render(prose(message))
    assert "@team" not in re.sub("(?s)<code.*?</code>", "", html)


def test_the_summary_is_posted_even_with_no_finding_and_a_failure_of_it_loses_none(review):
    review.run({}, summary="All of {{ findings | length }} by @team, {{ env.GITHUB_TOKEN }}")
    (remark,) = review.github.remarks
    assert "All of 0 by @\u200bteam, ***\n\nci-parallel: no findings" in remark["body"]
    ran = review.run(ONE, summary="{{ findings[5] }}")
    assert (ran.code, review.github.places, len(review.github.remarks)) == (1, [("a.py", 10)], 1)
