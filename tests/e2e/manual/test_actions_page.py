"""What docs/actions.md states."""

import json

from tests.support.github import Step, commands_in
from tests.support.server import echo

PASSES = [{"run": "true"}]


def act(project, plan, *arguments, **inputs):
    return Step(project, {"plan": plan, "upload-artifact": "false", **inputs}, *arguments)


def test_the_max_parallel_input_loses_to_the_plans_defaults(project):
    step = act(project, {"defaults": {"max_parallel": 2}, "steps": PASSES}, max_parallel="7")
    assert step.ran.events[0]["settings"]["max_parallel"]["value"] == 2


def test_the_failure_mode_input_is_used_if_the_plan_has_none(project):
    plan = [{"for_each": [1, 2], "max_parallel": 1, "run": "exit 1"}]
    assert act(project, plan, failure_mode="continue_on_error").ran.results["counts"]["failed"] == 2


def test_each_line_of_set_wins_over_the_plan(project):
    plan = [{"id": name, "run": "echo old"} for name in "ab"]
    step = act(project, plan, set="a.run=echo one\nb.run=echo two")
    assert json.loads(step.outputs["results"]) == {"a": "one", "b": "two"}


def test_the_profile_is_found_without_being_named(project):
    project.write(".github/ci-parallel.yml", {"defaults": {"max_parallel": 3}})
    assert act(project, PASSES).ran.events[0]["settings"]["max_parallel"]["value"] == 3


def test_each_use_gets_a_new_output_directory(project):
    first, second = (act(project, PASSES).outputs["results-file"] for _ in range(2))
    assert first != second
    assert (project / first).exists()


def test_retention_is_left_to_the_repository_by_default(project, services):
    Step(project, {"plan": PASSES}, env=services.environ())
    assert [artifact.expires_at for artifact in services.artifacts] == [""]


def test_nothing_is_uploaded_if_the_upload_is_off(project, services):
    step = Step(project, {"plan": PASSES, "upload-artifact": "false"}, env=services.environ())
    assert (step.code, services.server.seen) == (0, [])


def test_the_error_code_of_a_run_that_completes_is_empty(project):
    assert act(project, PASSES).outputs["error-code"] == ""


def test_the_error_code_of_a_rejected_plan(project):
    assert act(project, [{"rnu": "true"}]).outputs["error-code"] == "INVALID_PLAN"


def test_the_usage_output_has_tokens_and_cost(project, serve):
    runner = {
        "type": "openai",
        "url": serve(echo).url,
        "model": "m",
        "price": {"input": 1e6, "output": 0},
    }
    step = act(project, {"runners": {"ai": runner}, "steps": [{"prompt": "hi"}]})
    assert json.loads(step.outputs["usage"]) == {
        "input_tokens": 7,
        "output_tokens": 3,
        "cost_usd": 7,
    }


def test_json_outputs_are_on_one_line(project):
    plan = {"steps": [{"id": "a", "run": "seq 3"}], "outputs": {"all": ["{{ step.a.response }}"]}}
    assert [name for name, value in act(project, plan).outputs.items() if "\n" in value] == []


def test_the_command_writes_the_same_outputs_as_the_action(project):
    project.run({"steps": PASSES, "outputs": {"own": 1}}, env={"GITHUB_OUTPUT": "outputs"})
    names = {line.partition("=")[0] for line in (project / "outputs").read_text().splitlines()}
    assert names == set(act(project, "plan.yml").outputs)


def test_plan_outputs_that_together_pass_100_kib_are_replaced_by_the_files_path(project):
    halves = dict.fromkeys("ab", "{{ 'x' * 60000 }}")
    outputs = act(project, {"steps": PASSES, "outputs": halves}).outputs
    assert json.loads(outputs["outputs"]) == {"truncated": True, "file": outputs["results-file"]}


def test_a_jobs_notices_debug_lines_and_matchers_are_obeyed(project):
    lines = ["::notice::a", "::debug::b", "::add-matcher::m.json", "::remove-matcher owner=m::"]
    project.write("printed", "\n".join(lines))
    obeyed = commands_in(act(project, [{"run": "cat printed"}]).log)
    assert set(commands_in("\n".join(lines))) <= set(obeyed)


def test_a_jobs_other_commands_are_shown_but_not_obeyed(project):
    step = act(project, [{"run": "echo ::set-output name=a::b; echo ::add-path::/c"}])
    assert step.commands("set-output", "add-path") == []
    assert "add-path" in step.log


def test_an_agents_reply_cannot_make_an_annotation(project):
    plan = {
        "runners": {"ai": {"type": "command", "command": ["cat"]}},
        "steps": [{"prompt": "::warning::a"}],
    }
    assert act(project, plan).commands("warning") == []
