import pytest

EDIT = "echo new > edited"


def run(project, script, step, **settings):
    project.write("edited", "old")
    project.commit()
    runner = {"type": "command", "command": ["sh", "-c", script], **settings}
    return project.run({"runners": {"agent": runner}, "steps": [step]})


@pytest.mark.parametrize("keys", [{}, {"reuse": False}, {"worktree": True}])
@pytest.mark.parametrize(("script", "code"), [(EDIT, 0), ("true", 1)])
def test_an_agent_may_say_nothing_if_it_changed_files(project, keys, script, code):
    ran = run(project, script, {"prompt": "hi", **keys})
    assert (ran.code, "the reply is empty" in ran.stderr) == (code, bool(code))


def test_codex_may_end_its_turn_without_a_message(project):
    script = EDIT + """; echo '{"type": "turn.completed"}'"""
    assert run(project, script, {"prompt": "hi"}, format="codex").code == 0


@pytest.mark.parametrize(
    "step",
    [
        {"prompt": "hi", "save_to": "saved"},
        {"steps": [{"prompt": "hi"}], "save_to": "saved"},
        {"prompt": "hi", "output_schema": {"type": "object"}},
    ],
)
def test_a_reply_that_is_needed_may_not_be_empty(project, step):
    saved = project.write("saved", "old")
    assert (run(project, EDIT, step).code, saved.read_text()) == (1, "old")
