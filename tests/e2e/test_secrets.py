import base64
import json
from urllib.parse import quote

import pytest
import yaml

from tests.support.server import in_turn, status

TOKEN = 'tk/3f9"a+Zq&77'
PEM = "-----BEGIN-----\nMIIfirstline\nMIIsecondline\n-----END-----"


def everything_left(project, ran):
    files = [path for path in ran.directory.rglob("*") if path.is_file()] + [
        project / "outputs",
        project / "summary",
    ]
    return "\n".join([ran.stdout, ran.stderr, *(path.read_text() for path in files)])


def test_a_secret_shows_nowhere_in_any_form(project, serve):
    server = serve(in_turn(status(400, {"error": f"bad token {TOKEN}"})))
    project.write(
        "plan.yml",
        f"""
        secrets: [CERT]
        env: {{DERIVED_API_KEY: "made-{{{{ 'up' }}}}-here"}}
        steps:
          - id: a
            name: "{{{{ env.MY_TOKEN }}}}"
            run: |
              printf %s "${{MY_TOKEN:0:5}}"; sleep 0.1; echo "${{MY_TOKEN:5}}"
              echo "$CERT" | sed 's/^/> /' >&2
              echo "$MY_TOKEN" | base64; printf "me:%s" "$MY_TOKEN" | base64
              echo {{{{ env.MY_TOKEN | tojson }}}} "{{{{ env.MY_TOKEN }}}}" $DERIVED_API_KEY
              echo "t=$MY_TOKEN" >> "$GITHUB_OUTPUT"; echo "$MY_TOKEN" >> "$GITHUB_STEP_SUMMARY"
          - {{id: b, for_each: "{{{{ [env.MY_TOKEN] }}}}", tolerate: 1, http: "{server.url}/{{{{ item }}}}?t={{{{ item }}}}"}}
          - {{id: c, run: "echo {{{{ step.a.outputs.t }}}}", save_to: true-value}}
          - {{id: d, tolerate: 1, run: 'head -c 131065 /dev/zero | tr "\\0" x; echo "$MY_TOKEN"; seq 200000; echo "$CERT" >&2; exit 1'}}
        outputs: {{text: "{{{{ step.c.response }}}}", list: ["{{{{ env.CERT }}}}"]}}
    """,
    )
    env = {
        "MY_TOKEN": TOKEN,
        "CERT": PEM,
        "GITHUB_OUTPUT": "outputs",
        "GITHUB_STEP_SUMMARY": "summary",
        "GITHUB_ACTIONS": "true",
    }
    ran = project.cli(
        "action", env={**env, "INPUT_PLAN": "plan.yml", "INPUT_OUTPUT-DIR": "ci-parallel-results"}
    )
    left = everything_left(project, ran)
    forms = [
        "tk/3f",
        "a+Zq",
        "MIIfirst",
        "MIIsecond",
        "made-up-here",
        base64.b64encode(TOKEN.encode()).decode()[:12],
    ]
    assert (ran.results["error"]["code"], [form for form in forms if form in left]) == (
        "MASKED",
        [],
    )
    assert (ran.results["outputs"]["text"], (project / "true-value").read_text()) == (
        "***",
        f"{TOKEN}\n",
    )
    assert (
        server.seen[0].query["t"],
        quote(TOKEN, safe="") in left,
        json.dumps(TOKEN) in left,
    ) == (TOKEN, False, False)


def test_a_mask_that_a_job_adds(project):
    plan = """
        - {id: a, run: 'v=$(echo terces | rev); echo "::add-mask::$v"; echo "$v" >&2; echo "v=$v" >> "$GITHUB_OUTPUT"'}
        - {id: b, run: "echo {{ step.a.outputs.v }} | rev; echo {{ step.a.outputs.v }}"}
        - {id: c, run: "echo ::add-mask::completed; echo ::add-mask::1; echo 1"}
    """
    ran = project.run(plan, env={"GITHUB_OUTPUT": "outputs", "GITHUB_STEP_SUMMARY": "summary"})
    assert (ran["b"]["response"], "secret" in everything_left(project, ran)) == (
        "terces\n***",
        False,
    )
    assert (ran.results["status"], ran["c"]["status"], ran["c"]["attempts"]) == (
        "completed",
        "completed",
        1,
    )

    in_workflow = project.run(plan, env={"GITHUB_ACTIONS": "true"})
    assert [line for line in in_workflow.stderr.splitlines() if "secret" in line] == [
        "::add-mask::secret"
    ]


def test_what_jobs_do_not_inherit(project):
    plan = "{runners: {ai: {type: openai, url: 'http://x', api_key_env: MODEL}}, steps: [{run: env | cut -d= -f1}]}"
    env = {
        "MODEL": "key-0",
        "ACTIONS_RUNTIME_TOKEN": "b",
        "INPUT_PLAN": plan,
        "INPUT_OTHER": "c",
        "KEPT": "d",
    }
    ran = project.cli("action", env={**env, "INPUT_OUTPUT-DIR": "ci-parallel-results"})
    assert env.keys() & set(ran.only["response"].split()) == {"KEPT"}
    assert env.keys() & set(project.run(plan, env=env).only["response"].split()) == {
        "KEPT",
        "INPUT_OTHER",
    }


def test_a_refusal_does_not_quote_a_secret(project):
    plan = "{runners: {ai: {type: openai, url: '{{ env.URL_TOKEN }}', model: m}}, steps: [{prompt: hi}]}"
    ran = project.run(plan, env={"URL_TOKEN": "not-a-url"})
    assert (ran.code, "'***' does not start with http" in ran.stderr) == (2, True)


@pytest.mark.slow
@pytest.mark.parametrize(
    "step",
    [
        {"run": "v=$(echo terces | rev)-{{ item }}; echo ::add-mask::$v; echo $v"},
        {"env": {"A_TOKEN": "{{ 'terces' | reverse }}-{{ item }}"}, "run": "echo $A_TOKEN"},
    ],
    ids=["add-mask", "env"],
)
def test_hundreds_of_secrets_are_all_masked(project, step):
    ran = project.run(
        [{"for_each": {"range": 300}, **step}],
        env={"GITHUB_OUTPUT": "outputs", "GITHUB_STEP_SUMMARY": "summary"},
    )
    assert ran.results["counts"]["completed"] == 300
    assert "secret-" not in everything_left(project, ran)


def test_a_groups_own_env_is_masked_before_any_job_has_it(project):
    plan = [
        {
            "env": {"A_TOKEN": "{{ 'terces-desrever' | reverse }}"},
            "name": "{{ env.A_TOKEN }}",
            "steps": [{"run": "true"}],
        }
    ]
    assert "reversed-secret" not in project.run(plan).stderr


def test_a_sub_plans_secret_input_is_masked(project):
    inner = {"inputs": {"api_token": None}, "steps": [{"run": "echo {{ inputs.api_token }}"}]}
    ran = project.run(
        [{"plan": inner, "with": {"api_token": "{{ env.PLAIN }}"}}],
        env={"PLAIN": TOKEN, "GITHUB_OUTPUT": "outputs", "GITHUB_STEP_SUMMARY": "summary"},
    )
    assert "a+Zq" not in everything_left(project, ran)


def test_materialize_masks_a_secret_input(project):
    project.write(
        "plan.yml", {"inputs": {"api_token": None, "other": None}, "steps": [{"run": "true"}]}
    )
    ran = project.cli(
        "materialize", "plan.yml", "--input", f"api_token={TOKEN}", "--input", "other=kept"
    )
    assert yaml.safe_load(ran.stdout)["inputs"] == {
        "api_token": {"default": "***"},
        "other": {"default": "kept"},
    }
    assert "masked as secret: api_token" in ran.stderr


@pytest.mark.parametrize("is_nested", [False, True])
def test_jobs_do_not_inherit_a_key_whose_variable_is_named_by_a_template(project, is_nested):
    runners = {"ai": {"type": "openai", "url": "http://x", "api_key_env": "{{ inputs.name }}"}}
    plan = {
        "inputs": {"name": {"default": "MODEL"}},
        "runners": runners,
        "steps": [{"run": "true"}],
    }
    look = {"id": "look", "run": "echo ${MODEL:-withheld}"}
    outer = [look, {"plan": plan}] if is_nested else {**plan, "steps": [look]}
    assert project.run(outer, env={"MODEL": "key-0"})["look"]["response"] == "withheld"
