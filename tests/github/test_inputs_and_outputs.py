import json
import os
import re

import pytest
import yaml

from ci_parallel.github.commands import ACTION_INPUTS
from ci_parallel.plan.steps import BUILT_IN_OUTPUTS
from tests.support.github import Step
from tests.support.project import ROOT

QUIET = {"upload-artifact": "false"}


def test_both_actions_the_command_and_the_manual_agree(project):
    container, host = (
        yaml.safe_load((ROOT / name).read_text()) for name in ("action.yml", "host/action.yml")
    )
    assert (container["inputs"], tuple(container["inputs"])) == (host["inputs"], ACTION_INPUTS)
    assert host["outputs"] == container["outputs"]
    assert (
        set(container["outputs"])
        == set(BUILT_IN_OUTPUTS)
        == set(Step(project, {"plan": "[{run: 'true'}]"}).outputs)
    )
    documented = re.findall(
        r"^\| `([\w-]+)` \|", (ROOT / "docs/actions.md").read_text(), re.MULTILINE
    )
    assert documented == [*ACTION_INPUTS, *container["outputs"]]


def test_outputs_are_set_on_failure_and_cannot_be_forged(project):
    step = Step(
        project,
        {
            **QUIET,
            "plan": """
        steps:
          - {id: a, run: "printf 'x\\\\nstatus=hacked\\\\nEOF\\\\n\\\\rstatus<<EOF'"}
          - {id: b, for_each: [0, 3], max_parallel: 1, run: "exit {{ item }}"}
        outputs: {text: "{{ step.a.response }}", list: [1], late: "{{ step.b.output.5 }}"}
    """,
        },
    )
    outputs, text = step.outputs, step.ran["a"]["response"]
    assert (step.code, outputs["status"], outputs["error-code"], outputs["failed"]) == (
        1,
        "failed",
        "FOREACH_ITEM_FAILED",
        '["b[1]"]',
    )
    assert (json.loads(outputs["results"])["a"], json.loads(outputs["outputs"])) == (
        text,
        {"text": text, "list": [1], "late": None},
    )
    assert (
        json.loads(outputs["counts"])["failed"],
        outputs["list"],
        outputs["late"],
        outputs["artifact-name"],
    ) == (1, "[1]", "null", "")
    assert outputs["text"].startswith("x\nstatus=hacked\n")
    assert re.fullmatch(
        r"ci-parallel-results/ci-parallel-\w{8}/turn-log.jsonl", outputs["turn-log"]
    )


def test_outputs_stay_within_githubs_limits(project):
    steps = [
        {"id": "big", "run": "seq 30000"},
        {
            "id": "k" * 190,
            "for_each": {"range": 600},
            "tolerate": "all",
            "run": "echo {{ item.x }}",
        },
    ]
    step = Step(project, {**QUIET, "plan": steps})
    assert (step.code, json.loads(step.outputs["results"])) == (
        0,
        {"truncated": True, "file": step.outputs["results-file"]},
    )
    assert (0 < len(json.loads(step.outputs["failed"])) < 600, len(step.commands("warning"))) == (
        True,
        2,
    )

    step = Step(
        project,
        {**QUIET, "plan": {"steps": steps[:1], "outputs": {"all": "{{ step.big.response }}"}}},
    )
    assert (step.code, step.outputs["error-code"], "all" in step.outputs) == (1, "TOO_LARGE", False)
    assert ("from the artifact" in step.commands("error")[0][2], step.ran.results["status"]) == (
        True,
        "failed",
    )


@pytest.mark.parametrize(
    "inputs", ["# mine\nversion: 3.10\nnames: [a, b]\n", 'version=3.10\nnames=["a", "b"]']
)
@pytest.mark.parametrize("hyphen", ["-", "_"])
def test_every_input_has_its_effect(project, inputs, hyphen):
    project.write("sub/team.yml", "defaults: {retries: 1}")
    project.write("above.txt", "above")
    project.write(
        "sub/my plan.yml",
        """
        inputs: {version: , names: }
        defaults: {failure_mode: fail_fast}
        steps: [{id: a, for_each: "{{ inputs.names }}", run: "echo {{ inputs.version }} {{ '../above.txt' | read }} $(basename $PWD)"}]
    """,
    )
    given = {
        "plan": "my plan.yml",
        "inputs": inputs,
        "set": "\na.name=Named\n",
        "max-parallel": "40",
        "failure-mode": "continue-on-error",
        "max-parallel-ceiling": "40",
        "profile": "team.yml",
        "working-directory": "sub",
        "output-dir": "out",
        "resume": "out",
    }
    step = Step(
        project, {name.replace("-", hyphen): value for name, value in {**given, **QUIET}.items()}
    )
    assert (step.outputs["results"], step.outputs["results-file"]) == (
        '{"a":["3.10 above sub","3.10 above sub"]}',
        "sub/out/results.json",
    )
    assert (step.ran.events[0]["settings"]["run_limit"], step.ran["a"]["name"]) == (40, "Named")
    notices = [text for *_, text in step.commands("notice")]
    assert (
        "failure-mode (continue_on_error) is overridden" in notices[0],
        "starting afresh" in notices[1],
    ) == (True, True)


@pytest.mark.parametrize(
    ("name", "value", "said"),
    [
        ("plan", " ", "`plan` is empty"),
        ("plan", "absent.yml", "cannot read the plan"),
        ("plan", "- rnu: x", "<inline plan>:1:3"),
        ("inputs", "- a", "not a mapping"),
        ("inputs", "a: [", "not valid YAML"),
        ("upload-artifact", "yes please", "true or false"),
        ("retention-days", "soon", "number of days"),
        ("artifact-name", "a/b", "may not hold '/'"),
        ("working-directory", "absent", "cannot enter"),
        ("shard", "0/2", "I from 1 to N"),
        ("merge", "shards/*", "no directory matches"),
    ],
)
def test_a_bad_input_is_an_annotation_and_still_sets_outputs(project, name, value, said):
    step = Step(project, {"plan": "[{run: touch ran}]", name: value})
    assert (
        step.code,
        step.outputs["status"],
        step.outputs["results"],
        (project / "ran").exists(),
    ) == (2, "failed", "{}", False)
    assert said in step.commands("error")[0][2]


def test_plan_errors_are_annotated_on_their_lines(project):
    project.write(
        "ci/plan.yml", "".join(f"- {{run: x, key{n}: '##[error]x'}}\n" for n in range(12))
    )
    errors = Step(project, {"plan": "plan.yml", "working-directory": "ci"}).commands("error")
    assert [where for _, where, _ in errors] == [
        f"file=ci/plan.yml,line={n},col=12" for n in range(1, 11)
    ]


def test_env_path_and_summary_are_passed_on_in_plan_order(project):
    script = "sleep {{ item }}; echo V={{ item }} >> $GITHUB_ENV; printf '/{{ item }}/a\\n/{{ item }}/b\\n' >> $GITHUB_PATH; echo '# {{ item }}' >> $GITHUB_STEP_SUMMARY"
    step = Step(project, {**QUIET, "plan": [{"for_each": [0.3, 0], "run": script}]})
    assert (step.env, step.path.split()) == ("V=0.3\nV=0\n", ["/0.3/a", "/0.3/b", "/0/a", "/0/b"])
    assert step.summary.split()[-4:] == ["#", "0.3", "#", "0"]


def test_outputs_that_cannot_be_written_fail_the_step(project):
    for plan, code in (("[{run: 'true'}]", 1), ("[]", 2)):
        ran = project.run(plan, env={"GITHUB_OUTPUT": "absent/file"})
        assert (ran.code, "cannot write $GITHUB_OUTPUT" in ran.stderr) == (code, True)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_what_root_writes_goes_to_the_workspaces_owner(project):
    project.forks = False  # a new interpreter starts late enough for `old` to count as old
    os.utime(project.write("old", "root's before the step"))
    os.chown(project.path, 1234, 1234)
    assert (
        Step(
            project,
            {
                **QUIET,
                "plan": "[{run: 'mkdir -p a/b; ln -s /etc/hosts a/link; echo x', save_to: c/d}]",
            },
        ).code
        == 0
    )
    assert {path.name for path in project.path.rglob("*") if path.lstat().st_uid != 1234} == {"old"}
    assert os.stat("/etc/hosts").st_uid == 0
