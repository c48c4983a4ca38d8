"""Where a stranger's change may be checked out, the profile is the workflow's own."""

import pytest

from tests.support.project import Project
from tests.support.server import echo

PROFILE = ".github/ci-parallel.yml"
PLAN = [{"prompt": "hi"}]


def profile(server):
    return {"runners": {"ai": {"type": "openai", "url": server.url, "model": "m"}}}


@pytest.fixture
def change(project, serve):
    """The base's server, the change's server, and the environment. The change is checked out."""
    own, other = serve(echo), serve(echo)
    project.write(PROFILE, profile(own))
    project.commit()
    commit = project.git("rev-parse", "HEAD").strip()
    project.write(PROFILE, profile(other))
    project.commit()
    return own, other, {"GITHUB_EVENT_NAME": "pull_request_target", "GITHUB_WORKFLOW_SHA": commit}


@pytest.mark.parametrize("event", ["pull_request_target", "workflow_run", "issue_comment"])
def test_it_comes_from_the_workflows_commit(project, change, event):
    own, other, env = change
    ran = project.run(PLAN, env={**env, "GITHUB_EVENT_NAME": event})
    assert (len(own.seen), len(other.seen)) == (1, 0)
    assert f"profile   {PROFILE} at the workflow's commit" in ran.stderr


def test_under_other_events_it_is_the_checkouts(project, change):
    _, other, env = change
    ran = project.run(PLAN, env={**env, "GITHUB_EVENT_NAME": "pull_request"})
    assert (len(other.seen), f"profile   {PROFILE}\n" in ran.stderr) == (1, True)


def test_one_that_only_the_change_has_is_not_used(project, serve):
    project.commit()
    env = {"GITHUB_EVENT_NAME": "workflow_run", "GITHUB_SHA": project.git("rev-parse", "HEAD")[:40]}
    project.write(PROFILE, profile(server := serve(echo)))
    assert (project.run(PLAN, env=env).code, server.seen) == (2, [])


def test_a_shallow_checkout_fetches_the_commit(project, change, tmp_path):
    own, other, env = change
    project.git("clone", "-q", "--depth=1", f"file://{project.path}", tmp_path / "shallow")
    assert Project(tmp_path / "shallow").run(PLAN, env=env).code == 0
    assert (len(own.seen), len(other.seen)) == (1, 0)


def test_without_that_commit_the_profile_must_be_named(project, change):
    _, other, env = change
    env = {**env, "GITHUB_WORKFLOW_SHA": "1" * 40}
    ran = project.run(PLAN, env=env)
    assert (ran.code, other.seen) == (2, [])
    assert "name a file that you trust in `profile`" in ran.stderr
    assert project.run(PLAN, "--profile", PROFILE, env=env).code == 0
