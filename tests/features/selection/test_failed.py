"""`--failed`, after edits, kills and signals."""

import re
import signal
import sys

import pytest

from tests.support.project import wait_until
from tests.support.server import completion


def job(name, **keys):
    """It fails while there is a file named after its last word."""
    return {
        "id": name.split()[0],
        "run": f"echo {name} >> ran; test ! -e {name.split(' ', 1)[-1]}.bad",
        **keys,
    }


def started(project, plan, *options, bad=(), code=None):
    for path in project.path.glob("*.bad"):
        path.unlink()
    for name in ("ran", *(f"{name}.bad" for name in bad)):
        project.write(name, "")
    ran = project.run(plan, "-j1", *options)
    assert ran.code == (bool(bad) if code is None else code), ran
    return (project / "ran").read_text().splitlines()


def loop(items, **keys):
    return job("t {{ item }}", for_each=items, failure_mode="continue_on_error", **keys)


def test_it_reruns_the_failed_items_wherever_they_are_now_and_does_not_deploy(project):
    started(project, [job("setup"), loop(["a", "b", "c"]), job("deploy")], bad="bc")
    plan = [job("setup"), loop(["new", "c", "b", "a"]), job("deploy")]
    assert started(project, plan, "--failed", bad="c") == ["setup", "t c", "t b"]
    assert started(project, plan, "--failed", bad=["setup"]) == ["setup"]
    assert started(project, plan, "--failed") == ["setup", "t c"]
    assert started(project, plan, "--failed") == []


def test_a_pass_names_the_steps_that_the_failure_had_skipped(project):
    unwanted = job("extra", **{"if": "false"})
    steps = [unwanted, job("build {{ item.x }}"), job("check {{ item.x }}")]
    each = {"id": "m", "for_each": {"matrix": {"x": ["a", "b"]}}, "steps": steps}
    plan = [{**each, "failure_mode": "continue_on_error"}, job("deploy")]
    started(project, plan, bad="a")
    (project / "a.bad").unlink()
    first, second = project.run(plan, "--failed"), project.run(plan, "--failed")
    for ran in (first, second):
        assert ran.code == 0
        assert "a failure had skipped that: m/check, deploy. To finish" in ran.stderr
    assert first["m"]["by_axis"]["x"]["a"]["pass_rate"] is None
    assert "stored answer" not in first.stderr
    started(project, plan)
    assert "skipped" not in project.run(plan, "--failed").stderr


def test_with_nothing_to_run_it_names_the_last_run_and_leaves_it_alone(project):
    plan = [loop(["a", "b"], shard=True)]
    directory = project.run(plan, "--shard", "2/2").directory
    before = {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}
    ran = project.run(plan, "--failed", "--json")
    assert (ran.code, ran.stdout) == (0, (directory / "results.json").read_text())
    assert re.search(r"nothing failed .*, which started at \d.* as shard 2/2\n", ran.stderr)
    assert {path: path.read_bytes() for path in before} == before


def test_after_a_merge_it_runs_what_failed_in_any_shard(project):
    run = "echo {{ item }} >> ran; for name in {{ item }}; do test ! -e $name.bad; done"
    plan = [{"for_each": ["a", "b", "c", "d"], "shard": True, "batch": "auto", "run": run}]
    for number in (1, 2):
        options = ("--shard", f"{number}/2", "--output-dir", f"shards/{number}", "-j2")
        started(project, plan, *options, bad="ad")
    assert project.cli("merge", "plan.yml", "shards").code == 1
    assert started(project, plan, "--failed") == ["a d"]


def test_findings_are_gathered_again_with_those_of_the_item_that_had_failed(project):
    finding = {"path": "plan.yml", "line": 1, "severity": "note", "message": "found"}
    project.write("findings.json", {"findings": [finding]})
    find = {"run": "test -e ok && cat findings.json", "output_schema": "findings"}
    plan = [{"id": "find", "for_each": [1], **find}, {"id": "all", "findings": "find"}]
    assert project.run(plan)["all"]["output"] == []
    project.write("ok", "")
    assert project.run(plan, "--failed")["all"]["output"][0]["message"] == "found"


def test_a_step_that_was_cancelled_because_it_waits_for_a_failure_stays_out(project):
    plan = [{"parallel": [job("test"), job("deploy", depends_on="test"), job("lint")]}]
    assert started(project, plan, bad=["test"]) == ["test"]
    assert started(project, plan, "--failed") == ["test", "lint"]


def test_a_step_without_an_id_is_followed_when_the_plan_is_edited(project):
    first, test, deploy = (job(name)["run"] for name in ("first", "test", "deploy"))
    started(project, [test, deploy], bad=["test"])
    assert started(project, [first, test, deploy], "--failed", bad=["test"]) == ["first", "test"]
    assert started(project, [first, deploy], "--failed", code=2) == []


def test_an_item_that_was_edited_runs_in_its_new_form(project):
    started(project, [loop(["a", "b"])], bad="b")
    assert started(project, [loop(["a", "b2"])], "--failed") == ["t b2"]


def test_a_groups_own_failure_runs_all_of_it_again(project):
    plan = [{"steps": [job("a"), job("b")], "assert": "inputs.ok"}, job("deploy")]
    plan = {"inputs": {"ok": {"default": False}}, "steps": plan}
    started(project, plan, code=1)
    assert started(project, plan, "--failed", bad="a") == ["a"]
    assert started(project, plan, "--failed", code=1) == ["a", "b"]
    assert started(project, plan, "--failed", "--input", "ok=true") == ["a", "b"]


def test_a_step_that_its_if_left_out_can_still_be_read(project):
    optional = job("extra", **{"if": "false"})
    plan = [optional, {**job("t"), "env": {"X": "{{ step.extra.response | default('') }}"}}]
    started(project, plan, bad="t")
    assert started(project, plan, "--failed") == ["t"]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_what_never_finished_runs(project, number):
    waits = "echo {{ item }} >> ran; test {{ item }} != 2 -o -e go || { touch waiting; sleep 30; }"
    plan = [{"for_each": {"range": 150}, "run": waits}]
    process = project.launch(plan, "-j1")
    wait_until((project / "waiting").exists)
    process.send_signal(number)
    project.finish(process)
    project.write("go", "")
    assert started(project, plan, "--failed") == list(map(str, range(2, 150)))


def test_a_run_with_only_neither_forgets_a_failure_nor_adds_what_it_never_selected(project):
    waits = {"id": "waits", "run": "test -e go || { touch waiting; sleep 30; }"}
    plan = [{"parallel": [job("lint"), loop(["a", "b"]), waits]}, job("deploy")]
    process = project.launch(plan, "--only", "waits")
    wait_until((project / "waiting").exists)
    process.kill()
    project.finish(process)
    project.write("go", "")
    assert started(project, plan, "--failed") == []
    started(project, plan, bad="ab")
    assert started(project, plan, "--only", "lint", "--only", "t[a]") == ["lint", "t a"]
    assert started(project, plan, "--failed") == ["t b"]


def test_it_must_be_given_the_inputs_of_the_run_that_failed(project):
    plan = {"inputs": {"to": {"default": "prod"}}, "steps": [job("deploy {{ inputs.to }}")]}
    started(project, plan, "--input=to=staging", "--set=deploy.timeout=9", bad=["staging"])
    assert "had --input to, --set deploy.timeout; give" in project.run(plan, "--failed").stderr


def test_a_failure_stays_due_while_its_if_is_false(project):
    plan = [job("e2e", **{"if": "env.E2E is defined"})]
    project.write("e2e.bad", "")
    runs = [
        project.run(plan, *options, env=env)
        for options, env in [([], {"E2E": 1}), (["--failed"], {}), (["--failed"], {"E2E": 1})]
    ]
    assert [ran.code for ran in runs] == [1, 0, 1]
    assert "not passed yet, since `if` was false: e2e" in runs[1].stderr


def test_after_a_rejected_plan_it_gives_results_of_its_own(project):
    project.run(["true"])
    project.run([{"bogus": 1}])
    ran = project.run(["true"], "--failed", "--json")
    assert '"partial"' in ran.stdout
    assert "nothing failed" in ran.stderr


def test_of_a_batch_only_the_files_with_failed_tests_run(project):
    for name, value in {"a": 1, "b": 0, "c": 1}.items():
        project.write(f"test_{name}.py", f"def test(): assert {value}")
    run = f"echo {{{{ item }}}} >> ran; {sys.executable} -m pytest {{{{ item }}}} --junitxml=r.xml"
    plan = [{"for_each": {"glob": "test_*.py"}, "batch": "auto", "run": run, "junit": "r.xml"}]
    started(project, plan, code=1)
    assert started(project, plan, "--failed", code=1) == ["test_b.py"]


def test_the_prompts_that_a_failed_step_waits_for_are_not_paid_again(project, serve):
    model = serve(lambda seen: completion("hi"))
    project.env["OLLAMA_HOST"] = model.url
    plan = [{"model": "ollama/m", "prompt": "hello"}, job("t")]
    started(project, plan, bad="t")
    assert (started(project, plan, "--failed"), len(model.seen)) == (["t"], 1)


def test_it_needs_an_earlier_run_of_this_plan(project):
    assert "needs an earlier run" in project.run([job("a")], "--failed").stderr
    assert "give one of them" in project.run([job("a")], "--failed", "--only", "a").stderr
    project.run({"name": "Other", "steps": [job("a")]})
    assert "was of Other, not of plan.yml" in project.run([job("a")], "--failed").stderr
    project.write("ci-parallel-results/turn-log.jsonl", '{"event": "step_failed"}\n')
    assert project.run([job("a")], "--failed").code == 2
