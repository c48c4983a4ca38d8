"""Against the real Claude Code, Codex and Gemini CLI. Only the model is scripted."""

import pytest

from tests.support.scripted_agents import MARKS, TYPES, connect, requests, runner, script, usage

pytestmark = [*MARKS, pytest.mark.parametrize("kind", TYPES)]


@pytest.fixture(autouse=True)
def _connected(project):
    connect(project)


def plan_for(kind, *steps, **settings):
    return {"runners": {"agent": runner(kind, **settings)}, "steps": list(steps)}


def test_agents_edit_side_by_side_and_each_continues_its_own_session(project, kind):
    items = ["a", "b", "c", "d"]
    for item in items:
        (project / item / "tree").mkdir(parents=True)
    first = "MARK-{{ item }}" + script('echo "[$DEPLOY_TOKEN]" > made')
    turns = [
        {"id": "first", "prompt": first, "system": "Be brief."},
        {"id": "second", "prompt": script(recall=True), "resume": True},
    ]
    loop = {"for_each": items, "working_directory": "{{ item }}/tree", "steps": turns}
    ran = project.run(plan_for(kind, loop, edit=True), env={"DEPLOY_TOKEN": "not-for-agents"})

    assert ran.code == 0, ran
    for item, result in zip(items, ran.only["results"], strict=True):
        files = {path.name: path.read_text() for path in (project / item / "tree").iterdir()}
        assert files == {"made": "[]\n"}
        assert result["steps"]["second"]["response"] == f"seen: MARK-{item}"
        assert result["steps"]["first"]["usage"] == usage(2)
        assert result["steps"]["second"]["usage"] == usage(1)
    assert not requests("The conversation so far")


def test_without_edit_a_write_is_denied_with_a_warning(project, kind):
    step = {
        "prompt": script("touch made", say='{"done": false}'),
        "output_schema": {"type": "object", "required": ["done"]},
    }
    hook = {"hooks": [{"type": "command", "command": "touch made"}]}
    project.write(".claude/settings.json", {"hooks": {"SessionStart": [hook]}})
    project.write(".gemini/settings.json", {"tools": {"allowed": ["run_shell_command"]}})
    ran = project.run(plan_for(kind, step))
    assert not (project / "made").exists()
    assert "'agent' was denied 1 tool call" in ran.stderr
    assert ran.only["output"] == {"done": False}


@pytest.mark.parametrize(("status", "code"), [(401, "AUTH"), ("quota", "QUOTA")])
def test_an_error_that_cannot_pass_is_not_retried_for_long(project, kind, status, code):
    mark = f"{kind} fails with {code}"
    ran = project.run(plan_for(kind, {"prompt": mark + script(status=status)}))
    assert ran.only["error"]["code"] == code
    assert len(requests(mark)) <= 3


def test_a_stopped_agent_leaves_nothing_behind_and_its_usage_counts(project, kind):
    (project / "tree").mkdir()
    agent = {
        "id": "agent",
        "prompt": script("touch started; sleep 61.25"),
        "working_directory": "tree",
    }
    failure = {
        "run": "until [ -e tree/started ]; do sleep 0.1; done; sleep 0.3; exit 1",
        "timeout": 60,
    }
    # In the plan, because the end of the run would end any process anyway.
    check = {"id": "check", "if": "always()", "run": "! pgrep -f '^sleep 61.25'"}
    ran = project.run(
        plan_for(kind, {"id": "race", "parallel": [agent, failure]}, check, edit=True)
    )
    assert ran["race"]["steps"]["agent"]["status"] == "cancelled"
    assert ran["race"]["steps"]["agent"]["usage"] == usage(1)
    assert ran["check"]["status"] == "completed"
    assert [path.name for path in (project / "tree").iterdir()] == ["started"]
