"""The actions' `run` and `for-each`, and the container's hint about a missing tool."""

import json

import pytest

from tests.support.github import Step


def act(project, inputs, *arguments):
    return Step(project, {**inputs, "upload-artifact": "false"}, *arguments)


def results_of(step):
    (values,) = json.loads(step.outputs["results"]).values()
    return values


def test_each_line_is_a_command_and_all_run_though_one_fails(project):
    step = act(
        project, {"run": "# first\nfalse\n\nsleep 0.2; echo a \\\n  b\r\necho '{{.Id}} {{ x }}'\n"}
    )
    assert (step.code, list(step.ran["all"]["output"].values())[1:]) == (
        1,
        ["a b", "{{.Id}} {{ x }}"],
    )


def test_they_all_run_at_once(project):
    lines = [f"touch {n}; until test -e 6; do sleep 0.01; done" for n in range(7)]
    assert act(project, {"run": "\n".join(lines)}).code == 0


def test_the_other_inputs_apply(project):
    step = act(project, {"run": "false\ntrue", "max-parallel": "1", "failure-mode": "fail_fast"})
    assert json.loads(step.outputs["counts"])["cancelled"] == 1


@pytest.mark.parametrize(
    ("items", "values"),
    [
        ("3.10\r\n\n# it's $HOME\n", ["<3.10>", "<# it's $HOME>"]),
        ('["3.10", {"a": 1}]', ["<3.10>", '<{"a": 1}>']),
        ("[id].tsx", ["<[id].tsx>"]),
        ("[]", []),
    ],
)
def test_for_each(project, items, values):
    step = act(project, {"for-each": items, "run": 'value={{ item }}\necho "<$value>"'})
    assert (step.code, results_of(step)) == (0, values)


@pytest.mark.parametrize(
    ("inputs", "said"),
    [
        ({"run": "true", "plan": "['true']"}, "give them or `plan`"),
        ({"for-each": "a"}, "give `run`"),
        ({"run": "echo {{ item | nope }}"}, "no filter 'nope'"),
        ({"run": "# nothing"}, "only comments"),
        ({"run": "true", "for-each": "[a, b]"}, "not a JSON list"),
        ({"run": "true", "for-each": '["a",'}, "not a JSON list"),
        ({"run": "cd web\nmake test"}, "write `cd web && COMMAND`"),
        ({"run": "true", "progress": "loud"}, "one of auto"),
    ],
)
def test_a_wrong_input_is_rejected(project, inputs, said):
    step = act(project, inputs)
    assert (step.code, said in step.log) == (2, True)


@pytest.mark.parametrize(
    ("run", "options", "hints"),
    [
        ("no-such-tool", [], True),
        (["no-such-tool"], [], True),
        ("no-such-tool", ["--host"], False),
        ("false", [], False),
    ],
)
def test_in_the_container_a_missing_tool_points_to_the_host_action(project, run, options, hints):
    assert ("use the host action" in act(project, {"plan": [{"run": run}]}, *options).log) == hints


def test_a_backslash_does_not_continue_a_comment(project):
    step = act(project, {"run": "# no \\\necho a # b \\\necho '#' \\\n c"})
    assert list(step.ran["all"]["output"].values()) == ["a", "# c"]


def test_the_placeholder_of_each_is_refused(project):
    step = act(project, {"for-each": "a", "run": "echo {}"})
    assert (step.code, "{{ item }}" in step.commands("error")[0][2]) == (2, True)


@pytest.mark.parametrize("run", ["# later: {{ item }}\nfalse", "false {{ 'event-loop' }}"])
def test_commands_that_only_mention_an_item_are_run(project, run):
    assert act(project, {"run": run}).code == 1


def test_the_error_does_not_count_the_one_step_that_holds_the_commands(project):
    message = act(project, {"run": "false\nfalse"}).ran.results["error"]["message"]
    assert message.split("\n")[0] == "all failed:"
