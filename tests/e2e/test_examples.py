"""Every plan and workflow that the manual or the examples show is checked, and each example is run."""

import asyncio
import json
import re
import shutil
import subprocess
import sys
from importlib import import_module

import pytest
import yaml
from jsonschema import Draft202012Validator

from ci_parallel import run_plan
from ci_parallel.core.errors import Code
from ci_parallel.github.commands import ACTION_INPUTS
from ci_parallel.github.inputs import ActionInputs
from ci_parallel.loader import format as plan_format
from ci_parallel.loader.json_schema import plan_schema
from ci_parallel.loader.writing import as_yaml
from ci_parallel.runners import dispatch
from ci_parallel.runners.dispatch import RUNNER_TYPES
from tests.support.documents import PAGES, is_workflow, timeless, workflows, yaml_blocks
from tests.support.project import ROOT
from tests.support.pull_request import PullRequest, finding, reviewing
from tests.support.server import providers_at, reply, status
from tests.support.virtual import load

PLANS = {name: text for name, text in yaml_blocks().items() if not is_workflow(text)}
EXAMPLES = {
    "largest-files": (
        ["--input", "files=pages/**/*.md"],
        {"total-lines": 3, "longest": ["pages/b/c d.md has 2 lines", "pages/a.md has 1 lines"]},
    ),
    "evaluate": ([], {}),
    "translate-pages": ([], {}),
    "ask-and-judge": (
        [],
        {"model": "anthropic/claude-haiku-4-5", "answer": "from claude-haiku-4-5"},
    ),
    "smoke-test": (["--input", "site=SERVER", "--set", "pages.tolerate=1"], {"broken": ["/gone"]}),
}
# Where a plan is kept, if a workflow names it by another path.
PLAN_FILES = {
    "tests.yml": "examples/sharded-tests.yml",
    "translate.yml": "examples/translate-pages.yml",
    "shards.yml": ".github/state/shards.yml",
    "kept.yml": ".github/state/kept.yml",
}
ANSWER = {"findings": [finding(1)], "best": 1, "why": "it is", "same": True}
MODEL_EXAMPLES = [
    path.name for path in sorted(ROOT.glob("examples/*.yml")) if "prompt:" in path.read_text()
]


def check_plan(text, directory=ROOT):
    document = as_yaml(load(text, directory, needs_inputs=False).document)
    for form in (text, document):
        Draft202012Validator(plan_schema(RUNNER_TYPES)).validate(yaml.load(form, yaml.CSafeLoader))


@pytest.mark.parametrize("name", PLANS)
def test_a_plan_in_the_manual(name):
    check_plan(PLANS[name], ROOT / "examples")


@pytest.mark.parametrize("name", workflows())
def test_a_workflow_uses_the_action_rightly(name):
    jobs = yaml.safe_load(workflows()[name])["jobs"].values()
    uses = [
        {"plan": "ci-parallel.yml", **step.get("with", {})}
        for job in jobs
        for step in job.get("steps", [])
        if re.match(r"OWNER/ci-parallel|\./", step.get("uses", ""))
    ]
    assert uses
    for given in uses:
        assert given.keys() <= set(ACTION_INPUTS)
        if "run" in given:
            del given["plan"]
            inputs = ActionInputs({f"INPUT_{name.upper()}": text for name, text in given.items()})
            given["plan"] = inputs.plan(ROOT).text
        path = ROOT / PLAN_FILES.get(given["plan"], given["plan"][:200])
        check_plan(
            *((given["plan"],) if "\n" in given["plan"] else (path.read_text(), path.parent))
        )


def test_every_example_is_run_below_or_by_a_test_of_its_own():
    files = (
        "real/test_editing_code.py",
        "e2e/test_everyday_examples.py",
        "e2e/test_less_work_examples.py",
        "e2e/test_model_examples.py",
        "features/review/test_merge_commits.py",
    )
    own = "".join((ROOT / "tests" / file).read_text() for file in files)
    names = {path.stem for path in (ROOT / "examples").glob("*.yml")}
    assert {name for name in names if f"{name}.yml" not in own} <= EXAMPLES.keys()


def everything_server(seen):
    if seen.method == "GET":
        return status(404) if seen.path == "/gone" else "ok"
    has_schema = seen.json.keys() & {"response_format", "output_config"}
    return reply(seen, json.dumps(ANSWER) if has_schema else f"from {seen.json['model']}")


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_runs_and_so_does_its_materialized_form(project, serve, name):
    server = serve(everything_server)
    shutil.copytree(ROOT / "examples", project / "examples")
    project.write("paths.txt", "/\n/gone\n")
    project.commit()
    project.write("pages/a.md", "one\n")
    project.write("pages/b/c d.md", "one\ntwo\n")
    project.write("docs/c d.md", "one\n")
    project.env |= providers_at(server.url)
    options, outputs = EXAMPLES[name]
    options = [
        f"examples/{name}.yml",
        *(option.replace("SERVER", server.url) for option in options),
    ]

    original = project.cli("run", *options).results
    assert (original["status"], original["outputs"], original["counts"]["completed"] > 1) == (
        "completed",
        outputs,
        True,
    )
    assert (project / "translated/German/docs/c d.md").exists() == (name == "translate-pages")
    text = project.cli("materialize", *options).stdout
    assert timeless(project.run(text).results) == timeless(original)
    assert project.cli("materialize", "plan.yml").stdout == text


@pytest.mark.parametrize("name", MODEL_EXAMPLES)
def test_an_example_with_prompts_passes_with_mock_and_no_key(project, name):
    shutil.copytree(ROOT / "examples", project / "examples")
    for tool in ("pytest", "mypy"):
        project.write(f"bin/{tool}", "#!/bin/sh").chmod(0o755)
    project.write("bin/ruff", """#!/bin/sh\necho '{"findings": []}'""").chmod(0o755)
    project.commit()
    project.git("update-ref", "refs/remotes/origin/HEAD", "HEAD")
    project.write("docs/a.md", "one\n")
    project.write("build.log", "one\n")
    project.write("src/a.py", "one = 1\n")
    project.commit()
    env = {"PATH": f"{project / 'bin'}:{project.env['PATH']}"}
    ran = project.cli("run", f"examples/{name}", "--mock", env=env)
    assert (ran.code, ran.results["failures"]) == (0, []), ran
    assert any(event.get("kind") == "prompt" for event in ran.events)
    assert project.cli("run", f"examples/{name}", "--dry-run").code == 0


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text("utf-8"))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md", ROOT / "examples/README.md"])
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)", page.read_text("utf-8")):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_every_example_is_listed():
    listed = (ROOT / "examples/README.md").read_text("utf-8")
    files = [*ROOT.glob("examples/*.yml"), *ROOT.glob("examples/workflows/*.yml")]
    assert [path.name for path in files if f"{path.name})" not in listed] == []


def test_every_command_and_option_is_in_the_manual(project):
    manual = "".join(page.read_text("utf-8") for page in ROOT.glob("docs/*.md"))
    commands = re.findall(r"(?m)^  (\w+)  ", project.cli("--help").stdout.split("Commands:")[1])
    assert {"run", "each", "log"} <= set(commands)
    for command in commands:
        options = re.findall(r"(?<= )--[a-z-]+", project.cli(command, "--help").stdout)
        names = {command, *options} - {"--help"}
        assert {name for name in names if f"`{name}" not in manual} == set()


def test_every_key_and_error_code_is_in_the_manual():
    shapes = [
        plan_format.PLAN,
        plan_format.DEFAULTS,
        plan_format.HTTP,
        plan_format.RULE,
        plan_format.SOURCE,
        plan_format.PROFILE,
        plan_format.APPLY,
        plan_format.FINDINGS,
        *(plan_format.SOURCE.fields[name].shape for name in ("diff", "packages", "parts")),
        *(field.shape for field in plan_format.ROUND_KEYS.values()),
    ]
    shapes += [plan_format.step_shape(list(plan_format.KEYS_BY_KIND), is_loop=True)]
    shapes += [plan_format.runner_shape(name, kind) for name, kind in RUNNER_TYPES.items()]
    quoted = " ".join(
        re.findall(r"`([^`\n]+)`", "\n".join(page.read_text("utf-8") for page in PAGES))
    )
    words = {*Code, *(key for shape in shapes for key in shape.fields)}
    assert words - set(re.findall(r"\w+", quoted)) == set()


def python_block(page):
    return re.search(
        r"^```python\n(.*?)^```",
        (ROOT / "docs" / page).read_text("utf-8"),
        re.DOTALL | re.MULTILINE,
    )[1]


def test_the_librarys_example_runs(project):
    shutil.copytree(ROOT / "examples", project / "examples")
    project.write("a.md", "one\ntwo\n")
    done = subprocess.run(
        [sys.executable, "-c", python_block("commands.md")],
        cwd=project.path,
        capture_output=True,
        text=True,
    )
    assert done.stdout.splitlines() == [
        "completed {'total-lines': 2, 'longest': ['a.md has 2 lines']}",
        str(list(range(10))),
    ]


def test_a_runner_takes_one_module_and_its_registration(project, monkeypatch):
    project.write("parrot.py", python_block("architecture.md"))
    monkeypatch.syspath_prepend(project.path)
    monkeypatch.chdir(project.path)
    parrot = import_module("parrot")
    monkeypatch.setitem(dispatch._MODULES, "parrot", parrot)
    monkeypatch.setitem(RUNNER_TYPES, "parrot", parrot.RUNNER_TYPE)
    plan = project.write(
        "plan.yml", "{runners: {p: {type: parrot, greeting: Hello}}, steps: [{id: a, prompt: you}]}"
    )
    assert asyncio.run(run_plan(plan))["steps"]["a"]["response"] == "Hello you"


def test_the_readmes_plan_reviews_every_text_file_of_an_awkward_change(project, serve):
    model = serve(reviewing({"new-name.txt": [finding(21)]}))
    (job,) = yaml.safe_load(workflows()["README.md-4"])["jobs"].values()
    plan = job["steps"][1]["with"]["plan"]
    expected = project.commit_an_awkward_change()
    request = PullRequest(project, base="origin/main")
    env = {**request.environment(serve(request).url), "OPENAI_BASE_URL": model.url}
    assert project.run(plan, env=env).code == 0
    assert sorted(seen.prompt.splitlines()[-1] for seen in model.seen) == expected
    assert (request.places, "logo.png" in request.text) == ([("new-name.txt", 21)], True)
