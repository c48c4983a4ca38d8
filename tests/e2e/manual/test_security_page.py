"""What docs/security.md states."""

import os
from pathlib import Path

import pytest

from tests.support.github import Step
from tests.support.server import in_turn


def test_a_reply_is_not_expanded_as_a_template(run, serve):
    steps = [
        {"id": "a", "http": serve(in_turn("{{ 1 + 1 }}")).url},
        {"id": "b", "run": "echo {{ step.a.response }}"},
    ]
    assert run(steps)["steps"]["b"]["response"] == "{{ 1 + 1 }}"


def test_an_input_is_not_expanded_as_a_template(run):
    plan = {"inputs": {"x": None}, "steps": [{"id": "a", "run": "echo {{ inputs.x }}"}]}
    assert run(plan, inputs={"x": "{{ 1 + 1 }}"})["steps"]["a"]["response"] == "{{ 1 + 1 }}"


def test_read_does_not_follow_a_link_out_of_the_workspace(project, run_step):
    (project / "link").symlink_to(project.write("../outside", "private"))
    assert run_step({"run": "echo {{ 'link' | read }}"})["error"]["code"] == "TEMPLATE_ERROR"


def test_save_to_does_not_follow_a_link_into_git(project, run_step):
    project.commit()
    (project / "link").symlink_to(project / ".git")
    assert run_step({"run": "echo hi", "save_to": "link/new"})["status"] == "failed"
    assert not (project / ".git/new").exists()


@pytest.mark.parametrize(
    ("name", "value", "shown"),
    [
        ("MY_SECRET_SAUCE", "abcd1234", "***"),
        ("MY_SECRET_SAUCE", "abc1234", "abc1234"),
        ("MY_KEY_FILE", "abcd1234", "abcd1234"),
    ],
)
def test_a_variable_is_secret_by_its_name_from_8_characters(run_step, name, value, shown):
    assert run_step({"run": f"echo ${name}"}, env={name: value})["response"] == shown


def test_a_top_level_input_is_secret_by_its_name(run):
    plan = {
        "inputs": {"password": None},
        "steps": [{"id": "a", "run": "echo {{ inputs.password }}"}],
    }
    assert run(plan, inputs={"password": "abcd1234"})["steps"]["a"]["response"] == "***"


def test_a_runners_key_is_masked_whatever_its_name(run_step, serve):
    server = serve(lambda seen: seen.headers["authorization"])
    runner = {"type": "http", "url": server.url, "api_key_env": "PLAIN"}
    assert run_step({"http": "/"}, runner, env={"PLAIN": "k-123"})["response"] == "Bearer ***"


def test_a_line_of_a_secret_is_masked_from_4_characters(run):
    plan = {"secrets": ["LINES"], "steps": [{"id": "a", "run": "echo wxyz xyz pqr"}]}
    assert run(plan, env={"LINES": "pqr\nwxyz"})["steps"]["a"]["response"] == "*** xyz pqr"


def test_the_private_temporary_directory_is_closed_to_other_users(project):
    assert project.run([{"run": 'ls -ld "$TMPDIR"/*/'}]).only["response"].startswith("drwx------")


def test_the_private_temporary_directory_is_removed_at_the_end(project):
    ran = project.run([{"id": "a", "run": "echo hi"}, {"id": "b", "run": "echo {{ step.a.file }}"}])
    assert Path(ran["b"]["response"]).is_relative_to(project.env["TMPDIR"])
    assert os.listdir(project.env["TMPDIR"]) == []


def test_jobs_inherit_the_token_for_requesting_oidc_tokens(project):
    name = "ACTIONS_ID_TOKEN_REQUEST_TOKEN"
    inputs = {"plan": [{"run": f"printf %s ${name} | wc -c"}], "upload-artifact": "false"}
    step = Step(project, inputs, env={name: "made-up-1", "ACTIONS_RUNTIME_TOKEN": "made-up-1"})
    assert int(step.ran.only["response"]) == 9
