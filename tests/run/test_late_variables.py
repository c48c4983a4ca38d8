"""Keys and settings that an earlier step writes to $GITHUB_ENV."""

import pytest

from tests.features.review.test_diffs import event
from tests.support.server import echo, status

KEY = "opensesame"
LOG_IN = {"run": 'echo "DOOR=$(echo open)sesame" >> "$GITHUB_ENV"'}
ASK = {"id": "ask", "prompt": "hi"}
MARK = {"run": "touch ran"}


@pytest.fixture
def server(serve):
    return serve(echo)


def plan_of(server, *steps, **settings):
    runner = {"type": "openai", "url": server.url, "model": "m", "api_key_env": "DOOR", **settings}
    return {"runners": {"ai": runner}, "steps": list(steps)}


def keys_of(server):
    return [seen.request.headers["authorization"].removeprefix("Bearer ") for seen in server.seen]


@pytest.mark.parametrize(
    "steps",
    [
        [LOG_IN, ASK],
        [{"parallel": [LOG_IN, MARK]}, {"for_each": [1], **ASK}],
        [{"run": "sh tools/login.sh"}, ASK],
        [{"run": ["sh", "login.sh"], "working_directory": "tools"}, ASK],
        [{"run": 'echo A=1 >> "$GITHUB_ENV"; { echo B=2; sh tools/key; } >> "$GITHUB_ENV"'}, ASK],
        [{"run": "sh tools/log?n.sh  # writes to GITHUB_ENV"}, ASK],
        [LOG_IN, {"plan": {"steps": [ASK]}}],
    ],
)
def test_a_key_from_an_earlier_step_is_used(project, server, steps):
    project.write("tools/login.sh", LOG_IN["run"])
    project.write("tools/key", f"echo DOOR={KEY}")
    ran = project.run(plan_of(server, *steps))
    assert (ran.code, keys_of(server)) == (0, [KEY]), ran


def test_a_sub_plans_own_runner_gets_it_too(project, server):
    ran = project.run([{"plan": plan_of(server, LOG_IN, ASK)}])
    assert (ran.code, keys_of(server)) == (0, [KEY]), ran


@pytest.mark.parametrize(
    "steps",
    [
        [MARK, ASK],
        [MARK, ASK, LOG_IN],
        [MARK, {"parallel": [LOG_IN, ASK]}],
        [MARK, {"run": 'echo "OTHER=1" >> "$GITHUB_ENV"'}, ASK],
        [MARK, {"prompt": "first"}, LOG_IN, ASK],
    ],
    ids=["no writer", "later", "beside", "another variable", "one prompt is earlier"],
)
def test_a_key_that_no_earlier_step_sets_is_rejected_before_the_run(project, server, steps):
    ran = project.run(plan_of(server, *steps))
    assert (ran.code, (project / "ran").exists()) == (2, False)
    assert "its key, DOOR, is not set" in ran.stderr
    assert "mention GITHUB_ENV" in ran.stderr


def test_a_step_that_sets_no_key_after_all_fails_the_prompt(project, server):
    ran = project.run(plan_of(server, {"run": "true # GITHUB_ENV"}, ASK))
    assert (ran.error[:4], "DOOR" in ran.error, server.seen) == ("AUTH", True, [])


def test_the_key_is_masked_in_our_files_and_for_later_workflow_steps(project, server):
    prints = {"run": f"{LOG_IN['run']}; cat $GITHUB_ENV"}
    plan = plan_of(server, prints, {"run": "echo $DOOR"}, ASK)
    ran = project.run(plan, env={"GITHUB_ACTIONS": "true"})
    printed = ran.stdout + ran.stderr
    assert (ran.code, f"::add-mask::{KEY}\n" in printed, printed.count(KEY)) == (0, True, 1)
    files = [path for path in ran.directory.rglob("*") if path.is_file()]
    assert [path for path in files if KEY.encode() in path.read_bytes()] == []


def test_each_item_uses_its_own_key(project, server):
    steps = [{"run": 'echo DOOR=key-of-{{ item }} >> "$GITHUB_ENV"'}, ASK]
    project.run(plan_of(server, {"for_each": ["a", "b"], "steps": steps}))
    assert sorted(keys_of(server)) == ["key-of-a", "key-of-b"]


def test_the_url_and_the_model_from_an_earlier_step(project, server):
    start = {"run": f'printf "%s\\n" URL={server.url} MODEL=tiny >> "$GITHUB_ENV"'}
    plan = plan_of(server, start, ASK, url="{{ env.URL }}", model="{{ env.MODEL }}")
    assert project.run(plan, "--dry-run").code == 0
    for arguments in ([], ["--resume", "ci-parallel-results"]):
        assert project.run(plan, *arguments, env={"DOOR": KEY}).code == 0
    assert [seen.json["model"] for seen in server.seen] == ["tiny"]


def test_a_late_key_does_not_excuse_a_missing_url(project, server):
    ran = project.run(plan_of(server, MARK, LOG_IN, ASK, url="{{ env.URL }}"))
    assert (ran.code, "env.URL" in ran.stderr, (project / "ran").exists()) == (2, True, False)


def test_a_job_cannot_change_a_url_that_was_set(project, server, serve):
    other = serve(echo)
    change = {"run": f'echo URL={other.url} >> "$GITHUB_ENV"'}
    plan = plan_of(server, change, ASK, url="{{ env.URL }}")
    project.run(plan, env={"URL": server.url, "DOOR": KEY})
    assert (keys_of(server), other.seen) == ([KEY], [])


@pytest.mark.parametrize("variable", ["GITHUB_TOKEN", "OTHER"])
def test_the_reviews_token_from_an_earlier_step(project, serve, variable):
    github = serve(lambda seen: status(403, {"message": "Resource not accessible"}))
    env = event(project, "pull_request", pull_request={"number": 1, "head": {"sha": "1" * 40}})
    env |= {"GITHUB_API_URL": github.url, "GITHUB_REPOSITORY": "acme/shop"}
    finding = {"path": "a", "line": 1, "severity": "note", "message": "hm"}
    project.write("found.json", {"findings": [finding]})
    steps = [
        {"run": f'echo {variable}=app-token-7f3a9c21 >> "$GITHUB_ENV"'},
        {"id": "lint", "run": "cat found.json", "output_schema": "findings"},
        {"findings": {"from": "lint", "comment": True}},
    ]
    ran = project.run(steps, env=env)
    expected = (0, {"app-token-7f3a9c21"}) if variable == "GITHUB_TOKEN" else (2, set())
    assert (ran.code, set(keys_of(github))) == expected
