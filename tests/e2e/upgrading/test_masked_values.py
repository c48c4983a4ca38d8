"""A value that is stored masked, or is missing, is never used as data."""

import json

import pytest

from tests.support.github import Step
from tests.support.server import completion

SECRET = {"A_TOKEN": "made-up-1"}
LOOP = {"id": "each", "for_each": [1], "shard": True, "run": "true"}
PRINTS = """printf '{"token": "%s", "user": "me"}' $A_TOKEN
echo $A_TOKEN >&2; printf 'token=%s\\nversion=2\\n' $A_TOKEN >> $GITHUB_OUTPUT"""
GET = {"id": "get", "run": PRINTS}


def merged(project, plan, env=None, shard_env=SECRET):
    shard = project.run(plan, "--shard", "1/1", "--output-dir", "shard", env=shard_env)
    assert shard.code == 0, shard
    (project / "out").unlink(missing_ok=True)
    return project.cli("merge", "plan.yml", "shard", env=env)


@pytest.mark.parametrize(
    "expression",
    [
        "step.get.response",
        "step.get.response | length",
        "step.get.file",
        "step.get.stderr",
        "step.get.token | default('none')",
        "step.get.output | tojson",
        "step.get.output == {}",
        "step.get.outputs.token",
        "step.get | tojson",
        "step.each.results[0].item",
        "step.each.output",
        "step.each.output | join(',')",
        "step.each.results | map(attribute='response') | list",
    ],
)
def test_a_step_that_reads_a_masked_value_fails(project, expression):
    loop = {**LOOP, "for_each": "{{ [env.A_TOKEN] }}", "run": "echo {{ item }}"}
    later = {"run": f"echo {{{{ {expression} }}}} > deployed", "tolerate": 1}
    ran = merged(project, [GET, loop, later], SECRET)
    assert (ran.code, ran.results["error"]["code"]) == (1, "MASKED"), ran
    assert not (project / "deployed").exists()


def test_the_value_can_be_got_after_the_loop_and_the_rest_can_be_read(project):
    use = "echo {{ step.get.token }} > deployed"
    assert (
        "get the value in a step after the sharded loop" in merged(project, [GET, LOOP, use]).error
    )
    assert merged(project, [LOOP, GET, use], SECRET).code == 0
    assert (project / "deployed").read_text() == "made-up-1\n"
    rest = {"id": "rest", "run": "echo {{ step.get.user }} {{ step.get.outputs.version }}"}
    assert merged(project, [GET, LOOP, rest])["rest"]["response"] == "me 2"


@pytest.mark.parametrize(
    "use",
    [{"save_to": "out"}, {"on_result": [{"matches": "CRITICAL", "action": "abort_pipeline"}]}],
    ids=["save_to", "a rule"],
)
def test_a_group_that_uses_its_masked_response_fails(project, use):
    ran = merged(project, [{"steps": [{**LOOP, "run": "echo $A_TOKEN"}], **use}])
    assert (ran.results["error"]["code"], (project / "out").exists()) == ("MASKED", False)


def test_stars_that_a_job_printed_and_a_plain_word_are_data(project):
    loop = {**LOOP, "run": "echo '***' $POSTGRES_PASSWORD $CACHE_KEY; echo $A_TOKEN >&2"}
    env = {**SECRET, "POSTGRES_PASSWORD": "postgres", "CACHE_KEY": "linux-3f9a6c1d"}
    ran = merged(project, [loop, {"id": "b", "run": "echo {{ step.each.output }}"}], shard_env=env)
    assert ran["b"]["response"] == "*** postgres linux-3f9a6c1d"


def test_a_variable_that_was_handed_on_masked_must_be_given_to_merge(project):
    plan = ['echo "SESSION=$A_TOKEN" >> "$GITHUB_ENV"', LOOP, "printenv SESSION > deployed"]
    ran = merged(project, plan)
    assert "without SESSION" in ran.results["error"]["message"]
    assert "Set it in the environment of `merge`" in ran.results["error"]["message"]
    assert (ran.code, (project / "deployed").exists()) == (1, False)
    assert merged(project, plan, {"SESSION": "own"}).code == 0
    assert (project / "deployed").read_text() == "own\n"


@pytest.mark.parametrize("content", ["%s", r"\0%s"], ids=["masked", "left out"])
def test_no_command_runs_without_an_artifact(project, content):
    loop = {**LOOP, "run": f"printf '{content}' $A_TOKEN > out; touch fine"}
    ran = merged(project, [{**loop, "artifacts": ["out", "fine"]}, "touch built"])
    assert (ran.results["error"]["code"], (project / "built").exists()) == ("MASKED", False)
    assert "leave the file out of `artifacts`" in ran.results["error"]["message"]
    assert merged(project, [{**loop, "artifacts": ["fine"]}, "touch built"]).code == 0


def test_a_conversation_that_named_a_variable_does_not_go_on_in_merge(project, serve):
    server = serve(lambda seen: completion("ok"))

    def plan(word):
        return {
            "inputs": {"language": {"default": "French"}},
            "runners": {"ai": {"type": "openai", "url": server.url, "model": "m"}},
            "steps": [{"prompt": f"Speak {word}"}, LOOP, {"prompt": "Go on", "resume": True}],
        }

    ran = merged(project, plan("{{ env.LANGUAGE }}"), shard_env={"LANGUAGE": "French"})
    assert "pass an input in place of the variable" in ran.error
    assert merged(project, plan("{{ inputs.language }}")).code == 0
    assert server.seen[-1].json["messages"][0]["content"] == "Speak French"


def test_an_output_of_the_action_never_holds_a_mask(project):
    def run(plan):
        project.write("plan.yml", plan)
        return Step(project, {"plan": "plan.yml", "upload-artifact": "false"}, env=SECRET)

    step = run(
        {"steps": [GET, {"id": "b", "run": "echo b"}], "outputs": {"t": "{{ step.get.token }}"}}
    )
    assert (step.ran.code, step.outputs["error-code"], "t" in step.outputs) == (1, "MASKED", False)
    assert "write the value to $GITHUB_ENV" in step.ran.results["error"]["message"]
    results = json.loads(step.outputs["results"])
    assert (results["get"]["error_type"], results["b"]) == ("MASKED", "b")
    assert "***" not in json.dumps(step.outputs)
    assert run(['echo "T=$A_TOKEN" >> "$GITHUB_ENV"']).ran.code == 0
