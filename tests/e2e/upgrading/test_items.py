"""Loops that ran on nothing, or on the wrong text, fail with the step that makes them pass."""

import json

import pytest

from tests.support.github import Step

EMPTY_FILES = {"none.txt": "\n", "none.csv": "url\n", "none.json": "[]", "none.yml": "# a\n"}


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ({"glob": "tets/*.py"}, "the glob 'tets/*.py' matches nothing"),
        ({"glob": "{{ env.DIR }}/*"}, "the glob 'tets/*' matches nothing"),
        *(({"file": name}, f"{name} has no items") for name in EMPTY_FILES),
        ({"matrix": {"a": [1], "b": {"glob": "*.c"}, "include": [{"a": 2}]}}, "'*.c' matches"),
    ],
)
def test_an_empty_source(project, source, said):
    for name, text in EMPTY_FILES.items():
        project.write(name, text)

    def run(**keys):
        steps = [{"for_each": source, "run": "true", **keys}, "touch deployed"]
        return project.run({"env": {"DIR": "tets"}, "steps": steps})

    error = run().error
    assert error.startswith("ITEMS_ERROR")
    assert (said in error, "`min_items: 0`" in error) == (True, True)
    assert not (project / "deployed").exists()
    assert (run(min_items=0).code, (project / "deployed").exists()) == (0, True)


def inner_loop(pattern):
    return {"for_each": {"glob": pattern}, "run": "true"}


@pytest.mark.parametrize(
    "step",
    [
        *(
            {"for_each": source, "run": "false"}
            for source in ([], "{{ [] }}", {"range": 0}, {"stdin": "lines"})
        ),
        {"for_each": {"matrix": {"a": [], "b": {"glob": "*.yml"}}}, "run": "false"},
        {"for_each": ["a"], "steps": [inner_loop("{{ item }}/*")]},
        {
            "for_each": ["a"],
            "env": {"HOME": "{{ item }}"},
            "steps": [inner_loop("{{ env.HOME }}/*")],
        },
        {
            "for_each": ["a"],
            "with": {"dir": "{{ item }}"},
            "plan": {"inputs": {"dir": None}, "steps": [inner_loop("{{ inputs.dir }}/*")]},
        },
    ],
)
def test_what_may_be_empty(project, step):
    assert project.run([step]).code == 0


@pytest.mark.parametrize("pattern", ["*.c", "{{ env.HOME }}/*.c"])
def test_an_inner_glob_that_is_the_same_for_every_item_may_not(project, pattern):
    ran = project.run([{"for_each": ["a"], "steps": [inner_loop(pattern)]}])
    assert "matches nothing" in ran.error


def test_a_dry_run_reports_an_empty_glob_unless_an_earlier_step_may_fill_it(project):
    assert "matches nothing" in project.run([inner_loop("*.c")], "--dry-run").stderr
    assert project.run(["touch a.c", inner_loop("*.c")], "--dry-run").code == 0


def test_the_glob_of_each(project):
    ran = project.cli("each", "--glob", "*.c", "echo")
    assert (ran.code, "give them on stdin" in ran.stderr, "min_items" in ran.stderr) == (
        1,
        True,
        False,
    )
    assert project.cli("each", "echo").code == 0


def act(project, **inputs):
    names = {name.replace("_", "-"): value for name, value in inputs.items()}
    return Step(project, {**names, "upload-artifact": "false"})


def test_the_actions_for_each_is_empty(project):
    step = act(project, run="echo {{ item }}")
    assert (step.code, step.outputs["error-code"]) == (1, "ITEMS_ERROR")
    assert ("for-each is empty" in step.log, "`each.min_items=0`" in step.log) == (True, True)
    assert act(project, run="echo {{ item }}", set="each.min_items=0").code == 0
    assert act(project, run="echo {{ item }}", for_each="[]").code == 0


def test_the_actions_items_are_data_whatever_braces_they_hold(project):
    items = ["${{ matrix.os }}", "{{{ env.HOME }}} 'é' \\ \"😀\"\n.", {"a": {"b": "{{ item }}"}}]
    step = act(project, run="printf %s {{ item }}", for_each=json.dumps(items))
    assert step.ran["each"]["output"] == items


@pytest.mark.parametrize(
    "script",
    [
        "if false; then\ntouch deployed\nfi",
        "false &&\ntouch deployed",
        "false |\ntouch deployed",
        "cat <<EOF\ntouch deployed\nEOF",
        "echo '\ntouch deployed\n'",
        "for x in; do\ntouch deployed\ndone",
    ],
)
def test_a_line_of_the_actions_run_that_is_not_a_whole_command(project, script):
    step = act(project, run=script)
    assert (step.code, "write the command on one line" in step.log) == (2, True)
    assert not (project / "deployed").exists()


def test_whole_commands_run(project):
    script = "if false; then touch deployed; fi\ntrue && \\\n  [[ -n $(touch ran) ]] || true"
    assert act(project, run=script).code == 0
    assert [(project / name).exists() for name in ("deployed", "ran")] == [False, True]


def test_lines_for_another_interpreter_are_not_read_as_bash(project):
    assert act(project, run="print(1)\nprint(2)", set="defaults.shell=python").code == 0


@pytest.mark.parametrize(
    ("source", "said", "fixed"),
    [
        (["${{ matrix.os }}"], "the action's `inputs`", "{{ [inputs.os] }}"),
        (["{{ inputs.os }}"], "the whole list one expression", "{{ [inputs.os] }}"),
        ({"matrix": {"a": [{"b": "${{ matrix.os }}"}]}}, "`inputs`", "{{ [inputs.os] }}"),
    ],
)
def test_a_template_among_written_items(project, source, said, fixed):
    def run(items):
        step = {"for_each": items, "run": "echo {{ item }}"}
        return project.run({"inputs": {"os": None}, "steps": [step]}, "--input", "os=linux")

    ran = run(source)
    assert (ran.code, said in ran.stderr) == (2, True)
    assert run(fixed).only["output"] == ["linux"]


@pytest.mark.parametrize("default", ["${{ github.sha }}", "{{ env.HOME }}"])
def test_a_template_as_an_inputs_default(project, default):
    def run(value):
        return project.run({"inputs": {"a": {"default": value}}, "steps": ["true"]})

    assert (run(default).code, run("fixed").code) == (2, 0)


def test_braces_that_are_data(project):
    project.write("items.txt", "${{ matrix.os }}\n")
    for source, items in (
        (["{{.Id}}", "{{ name }}", "{{"],) * 2,
        ({"file": "items.txt"}, ["${{ matrix.os }}"]),
    ):
        assert project.run([{"for_each": source, "run": "echo {{ item }}"}]).only["output"] == items
