"""Worktrees, rounds and `apply` with the real agent CLIs, and the examples that use them."""

import json
import shutil

import pytest

from tests.support import migration
from tests.support.project import ROOT
from tests.support.scripted_agents import MARKS, TYPES, connect, requests, runner, script, usage
from tests.support.server import completion

pytestmark = MARKS


@pytest.fixture(autouse=True)
def _connected(project):
    connect(project)
    # Gemini CLI would start twice for each turn. test_agents.py leaves it that way.
    project.env["GEMINI_CLI_NO_RELAUNCH"] = "true"


@pytest.mark.parametrize("kind", TYPES)
def test_twelve_files_with_every_outcome(project, kind):
    migration.prepare(project)
    mark = f"MARK-{kind.replace('-', '')}"
    prompt = mark + "{{ round.index }} {{ round.feedback }}" + script(migration.AGENT, recall=True)
    steps = migration.steps({"prompt": prompt, "resume": True})
    plan = {"runners": {"agent": runner(kind, edit=True)}, "budget": {"usd": 20}, "steps": steps}
    ran = project.run(plan)

    assert ran.code == 0, ran
    assert migration.actual_files(project.path) == migration.expected_files()
    assert {one["key"]: one["code"] for one in ran.results["failures"]} == migration.LEFT_OUT
    assert [one["rounds"] for one in ran["fix"]["results"]] == migration.ROUNDS
    assert ran.results["usage"] == usage(2 * sum(migration.ROUNDS))
    repaired = migration.SECOND_ROUND[0]
    assert (
        ran["fix"]["results"][repaired]["steps"]["step_1"]["response"] == f"seen: {mark}0 {mark}1"
    )
    told = requests(f"NOT-MIGRATED {migration.FILES[repaired]}")
    assert any(f"{mark}1" in json.dumps(request) for request in told)
    assert not requests("The conversation so far")


@pytest.fixture
def example(project):
    """Runs an example on a project whose `mypy` and `pytest` are scripts."""
    shutil.copytree(ROOT / "examples", project.path.parent / "examples")
    project.write("../bin/mypy", '#!/bin/sh\ngrep typed "$1"').chmod(0o755)
    project.write("../bin/pytest", "#!/bin/sh\n! grep -r broken src").chmod(0o755)
    project.env["PATH"] = f"{project / '../bin'}:{project.env['PATH']}"

    def run(name, task, *options, **files):
        for file, text in files.items():
            project.write(f"src/{file}.py", text)
        project.commit()
        ran = project.cli("run", f"../examples/{name}", "--input", f"task={task}", *options)
        assert ran.code == 0, ran
        return ran.results["outputs"]

    return run


def test_the_migration_example(project, example):
    outputs = example("migrate-files.yml", script("echo typed >> src/a.py"), a="", b="")
    assert outputs == {"changed": ["src/a.py"], "left-out": ["src/b.py"]}
    assert project.git("status", "--short") == " M src/a.py\n"


def test_the_race_example(project, example):
    # Only Gemini CLI sets this variable. Claude Code changes nothing, and Codex never ends.
    work = 'if [ "$GEMINI_CLI" ]; then echo fixed > src/a.py; elif [ -z "$CLAUDECODE" ]; then sleep 62.5; fi'
    outputs = example("race-agents.yml", script(work), a="fine")
    assert (outputs, (project / "src/a.py").read_text()) == ({"winner": "gemini"}, "fixed\n")


def test_the_judge_example(project, example, serve):
    judge = serve(lambda seen: completion('{"best": 2, "why": "shortest"}'))
    project.env.update(MODEL_URL=judge.url, MODEL="m", MODEL_KEY="the-key")
    outputs = example("best-of-three.yml", script("pwd > src/a.py"), a="broken")
    patches = json.loads(judge.seen[0].prompt.strip().splitlines()[-1])
    assert (outputs, len(set(patches))) == ({"why": "shortest"}, 3)
    assert f"+{(project / 'src/a.py').read_text()}" in patches[2]
