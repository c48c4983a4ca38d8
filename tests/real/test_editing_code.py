"""Worktrees, rounds and `apply` with the real agent CLIs, and the examples that use them."""

import json
import shutil

import pytest
import yaml

from tests.support import migration
from tests.support.documents import yaml_blocks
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
    project.write("../bin/mypy", '#!/bin/sh\nfor last; do :; done\ngrep typed "$last"').chmod(0o755)
    project.write("../bin/pytest", "#!/bin/sh\n! grep -r broken src").chmod(0o755)
    project.env["PATH"] = f"{project / '../bin'}:{project.env['PATH']}"

    def run(name, task, *options, code=0, **files):
        for file, text in files.items():
            project.write(f"src/{file}.py", text)
        project.commit()
        inputs = ("--input", f"task={task}") if task else ()
        ran = project.cli("run", f"../examples/{name}", *inputs, *options)
        assert ran.code == code, ran
        return ran.results["outputs"]

    return run


def test_the_migration_example(project, example):
    work = script("grep -q typed src/a.py || echo typed >> src/a.py")
    assert example("migrate-files.yml", work, a="") == {"changed": ["src/a.py"]}
    assert project.git("status", "--short") == " M src/a.py\n"


@pytest.mark.parametrize("name", ["migrate-files.yml", "race-agents.yml", "best-of-three.yml"])
def test_an_example_fails_if_every_agent_gives_up(project, example, name):
    example(name, script(say="I could not do it"), code=1, a="typed")
    assert project.git("status", "--short") == ""


UNTYPED = "def double(number):\n    return 2 * number\n"
TYPED = "def double(number: int) -> int:\n    return 2 * number\n"


def run_the_readmes_plan(project, *commands):
    """With the real mypy and pytest. The agent's orders are added to the plan's prompt."""
    project.write(".gitignore", "__pycache__\n")
    project.write("src/__init__.py", "")
    project.write("src/shop.py", UNTYPED)
    project.write(
        "test_shop.py", "from src.shop import double\ndef test():\n    assert double(2) == 4\n"
    )
    plan = yaml.safe_load(yaml_blocks()["README.md-5"])
    plan["steps"][0]["steps"][0]["prompt"] += script(*commands, say="I did what I could")
    project.write("plan.yml", plan)
    project.commit()
    return project.cli("run", "plan.yml")


needs_mypy = pytest.mark.skipif(
    not shutil.which("mypy"), reason="needs mypy, from the extra `lint`"
)
ANNOTATE = "perl -pi -e 's/[(]number[)]:/(number: int) -> int:/' {{ item }}"


@needs_mypy
def test_the_readmes_plan_annotates_what_needs_it(project):
    ran = run_the_readmes_plan(project, ANNOTATE)
    assert (ran.code, (project / "src/shop.py").read_text()) == (0, TYPED), ran


@needs_mypy
@pytest.mark.parametrize(
    ("commands", "code"),
    [((), "EXIT_CODE"), ((ANNOTATE, "perl -pi -e s/2/3/ {{ item }}"), "CHECK_FAILED")],
    ids=["gives up", "breaks the tests"],
)
def test_the_readmes_plan_fails_and_changes_nothing_if_the_agent(project, commands, code):
    ran = run_the_readmes_plan(project, *commands)
    assert (ran.code, ran.results["failures"][0]["code"]) == (1, code), ran
    assert project.git("status", "--short") == ""


def test_the_race_example(project, example):
    # Only Gemini CLI sets this variable. Claude Code changes nothing, and Codex never ends.
    work = 'if [ "$GEMINI_CLI" ]; then echo fixed > src/a.py; elif [ -z "$CLAUDECODE" ]; then sleep 62.5; fi'
    outputs = example("race-agents.yml", script(work), a="fine")
    assert (outputs, (project / "src/a.py").read_text()) == ({"winner": "gemini"}, "fixed\n")


def test_the_judge_example(project, example, serve):
    judge = serve(lambda seen: completion('{"best": 2, "why": "shortest"}'))
    project.env["OLLAMA_HOST"] = judge.url
    options = ("--set", "defaults.model=ollama/m")
    outputs = example("best-of-three.yml", script("pwd > src/a.py"), *options, a="broken")
    patches = json.loads(judge.seen[0].prompt.strip().splitlines()[-1])
    assert (outputs, len(set(patches))) == ({"why": "shortest"}, 3)
    assert f"+{(project / 'src/a.py').read_text()}" in patches[2]


def test_the_planner_example(project, example, serve):
    tasks = [
        {"name": "use", "task": script("cp src/b.py src/a.py"), "needs": ["make"]},
        {"name": "make", "task": script("echo made > src/b.py"), "needs": []},
    ]
    project.env["OLLAMA_HOST"] = serve(lambda seen: completion(json.dumps(tasks))).url
    example("plan-and-build.yml", None, "--set", "defaults.model=ollama/m", a="broken")
    assert (project / "src/a.py").read_text() == "made\n"
