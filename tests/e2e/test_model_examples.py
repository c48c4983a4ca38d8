"""The examples with models, against a server that answers as each of them needs."""

import json
import re
import shutil

import pytest

from tests.support.project import ROOT
from tests.support.server import providers_at, reply

SHORT = [
    "review-pull-request.yml",
    "translate-pages.yml",
    "reduce-log.yml",
    "evaluate.yml",
    "plan-and-build.yml",
]


@pytest.fixture
def answering(project, serve):
    shutil.copytree(ROOT / "examples", project / "examples")

    def start(answer):
        server = serve(lambda seen: reply(seen, answer(seen)))
        project.env |= providers_at(server.url)
        return server

    return start


@pytest.mark.parametrize("name", SHORT)
def test_it_has_at_most_15_lines(name):
    assert len((ROOT / "examples" / name).read_text().splitlines()) <= 15


def test_a_tree_is_translated_and_an_edit_costs_one_part_in_each_language(project, answering):
    def translate(seen):
        language = re.search("into (\\w+)", str(seen.json["system"]))[1]
        return seen.prompt.replace("loop", f"<{language}>")

    model = answering(translate)
    page = (ROOT / "docs/plans.md").read_text("utf-8")
    for text in (page, page.replace("\n## Loops\n", "\n## All loops\n")):
        project.write("docs/a/plans.md", text.encode())
        model.seen.clear()
        ran = project.cli("run", "examples/translate-pages.yml", "--resume", "ci-parallel-results")
        for language in ("French", "German"):
            translated = ran.directory / f"artifacts/translated/{language}/docs/a/plans.md"
            assert translated.read_text("utf-8") == text.replace("loop", f"<{language}>")
    assert len(model.seen) == 2


def test_a_long_log_is_reduced_to_one_report_that_has_every_error(project, answering):
    model = answering(lambda seen: " ".join(re.findall(r"E\d+", seen.prompt)) + "\n" + "." * 9000)
    errors = [f"E{number}" for number in range(12)]
    project.write("build.log", "".join(f"{error}\n" + "~~~ fine\n" * 3000 for error in errors))
    for options in ([], ["--resume", "ci-parallel-results"]):
        model.seen.clear()
        ran = project.cli("run", "examples/reduce-log.yml", *options)
        assert (ran.code, ran["notes"]["rounds"] > 1) == (0, True), ran
        assert (project / "report.txt").read_text().split("\n")[0].split() == errors
    assert model.seen == []
    (project / "build.log").unlink()
    assert project.cli("run", "examples/reduce-log.yml").code == 1
    assert model.seen == []


@pytest.mark.parametrize(("weak", "code"), [("gpt-5-mini", 0), ("claude-haiku-4-5", 1)])
def test_each_model_has_its_own_gate(project, answering, weak, code):
    def answer(seen):
        if "output_config" in seen.json:
            return json.dumps({"same": "wrong" not in seen.prompt})
        return (
            "wrong"
            if seen.json["model"] == weak and seen.prompt.startswith(("How", "What"))
            else "ok"
        )

    answering(answer)
    ran = project.cli("run", "examples/evaluate.yml")
    assert ran.code == code
    assert re.search(rf"/{weak} +60% \(3 of 5\)", ran.stderr)


def test_a_planned_task_starts_from_the_edits_that_it_needs(project, answering):
    tasks = [
        {"name": "use", "task": "cat lib.txt > use.txt", "needs": ["lib"]},
        {"name": "lib", "task": "echo made > lib.txt", "needs": []},
    ]
    answering(lambda seen: json.dumps(tasks))
    plan = (project / "examples/plan-and-build.yml").read_text()
    project.write("bin/pytest", "#!/bin/sh\ngrep made use.txt").chmod(0o755)
    project.commit()
    agent = "{type: command, command: [sh]}"
    env = {"PATH": f"{project / 'bin'}:{project.env['PATH']}"}
    ran = project.run(plan.replace("{type: claude-code, edit: true}", agent), env=env)
    assert (ran.code, (project / "use.txt").read_text()) == (0, "made\n"), ran
