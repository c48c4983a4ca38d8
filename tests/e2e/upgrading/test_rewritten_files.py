"""A prompt is not sent with the old contents of a file that an earlier step has rewritten."""

import pytest

# The agent leaves a file, which shows that it was asked.
RUNNERS = {"agent": {"type": "command", "command": ["sh", "-c", 'cat > "$HOME/asked"; echo {}']}}


def run(project, *steps):
    project.write("given.txt", '{"type": "object"}')
    return project.run({"runners": RUNNERS, "steps": list(steps)})


@pytest.mark.parametrize("key", ["prompt", "system"])
def test_a_prompt_file(project, key):
    ran = run(project, "echo new > given.txt", {"prompt": "hi", key: {"file": "given.txt"}})
    late = "{{ 'given.txt' | read }}"
    assert (ran.code, f'`{key}: "{late}"`' in ran.error) == (1, True)
    assert not (project / "asked").exists()
    assert run(project, "echo new > given.txt", {"prompt": "hi", key: late}).code == 0
    assert "new" in (project / "asked").read_text()


@pytest.mark.parametrize("body", [{"prompt": "hi"}, {"steps": [{"prompt": "hi"}]}])
def test_a_schema_file(project, body):
    step = {**body, "output_schema": {"file": "given.txt"}}
    ran = run(project, "echo '{required: [a]}' > given.txt", step)
    assert (ran.code, "write it before the run" in ran.error) == (1, True)
    assert not (project / "asked").exists()
    assert run(project, step).code == 0


def test_the_copy_in_a_worktree(project):
    project.commit()
    steps = ["echo new > given.txt", {"prompt": {"file": "given.txt"}}]
    assert "given.txt has changed" in run(project, {"worktree": True, "steps": steps}).error
    assert run(project, {"worktree": True, "steps": steps[1:]}).code == 0


@pytest.mark.parametrize("before", ["true", "touch given.txt", "rm given.txt"])
def test_a_file_that_has_no_newer_contents_when_it_is_used(project, before):
    ran = run(project, before, {"prompt": {"file": "given.txt"}}, "echo new > given.txt")
    assert (ran.code, "warning" in ran.stderr) == (0, False)
