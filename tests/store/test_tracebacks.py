"""A bug of ours fails the run, and leaves its traceback in the output directory."""

import pytest

BUG = """
import os
from {module} import {owner}

def broken(*arguments, **keywords):
    raise ZeroDivisionError(os.environ["MY_TOKEN"])

async def broken_job(*arguments):
    broken()

{owner}.{method} = {replacement}
"""
TOKEN = "not-for-the-file"
IN_A_JOB = ("ci_parallel.system.process.manager", "Processes", "wait", "broken_job")
IN_THE_ENGINE = ("ci_parallel.engine.lists", "ListGroup", "member_ended", "broken")
IN_THE_LOADER = ("ci_parallel.loader.diagnostics", "Diagnostics", "raise_any", "broken")


def run_with_bug(project, where):
    fields = dict(zip(("module", "owner", "method", "replacement"), where, strict=True))
    project.write("bug/sitecustomize.py", BUG.format(**fields))
    env = {
        "PYTHONPATH": "bug",
        "MY_TOKEN": TOKEN,
        "GITHUB_OUTPUT": str(project.write("outputs", "")),
    }
    return project.run([{"run": "true"}], env=env)


@pytest.mark.parametrize("where", [IN_A_JOB, IN_THE_ENGINE, IN_THE_LOADER], ids=lambda one: one[1])
def test_a_bug_fails_the_run_and_leaves_a_redacted_traceback(project, where):
    ran = run_with_bug(project, where)
    saved = (ran.directory / "traceback.txt").read_text()
    assert (ran.code, "traceback.txt" in ran.stderr, TOKEN in ran.stderr) == (1, True, False)
    assert ", in broken\n" in saved
    assert "ZeroDivisionError: ***" in saved
    assert "failed" in (project / "outputs").read_text()


def test_the_next_run_removes_the_traceback(project):
    run_with_bug(project, IN_A_JOB)
    assert not (project.run([{"run": "true"}]).directory / "traceback.txt").exists()
