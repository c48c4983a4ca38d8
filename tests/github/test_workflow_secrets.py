"""The workflow's file says which values come from `secrets`."""

import textwrap

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ci_parallel.github.workflow_secrets import gaps_in, values_in_workflow

REF = "me/repo/.github/workflows/ci.yml@refs/heads/main"


def found(project, steps, inputs=None, job="", **env):
    text = f"jobs:\n  build:\n{textwrap.indent(job, '    ')}\n    steps:\n"
    project.write(
        ".github/workflows/ci.yml", text + textwrap.indent(textwrap.dedent(steps), " " * 6)
    )
    return read(project, inputs, **env)


def read(project, inputs=None, **env):
    own = {"GITHUB_WORKSPACE": str(project.path), "GITHUB_JOB": "build", "GITHUB_WORKFLOW_REF": REF}
    return set(values_in_workflow({**project.env, **own, **env}, inputs or {}).secrets)


@pytest.mark.parametrize(
    ("written", "value", "secrets"),
    [
        ("${{ secrets.A }}", "postgres", {"postgres"}),
        ("${{ github.token }}", "made-up", {"made-up"}),
        ("${{ SECRETS['A'] }}", "made-up", {"made-up"}),
        ("db://${{ vars.USER }}:${{secrets.A}}@host", "db://app:made@up@host", {"made@up"}),
        ("${{ secrets.A || 'nothing' }}", "nothing", set()),
        ("${{ secrets.A != '' }}", "false", set()),
        ("${{ toJSON(secrets) }}", '{\n  "A": "one-1",\n  "B": "two-2"\n}', {"one-1", "two-2"}),
        ("${{ format('no secrets {0}', steps.secrets.outputs.a) }}", "no secrets here", set()),
        ("${{ secrets.A }}", "", set()),
    ],
)
def test_a_variable(project, written, value, secrets):
    assert found(project, "- run: x", job=f"env:\n  NAME: {written}", NAME=value) == secrets


def test_a_secret_that_is_pasted_into_an_input_is_cut_out_of_it(project):
    steps = """
        - uses: me/ci-parallel@v2
          with:
            run: |
              deploy ${{ matrix.os }} ${{ secrets.A }} now
              login ${{ secrets.B }}
    """
    inputs = {"run": "deploy linux made-up-1 now\nlogin two\nlines-2"}
    assert found(project, steps, inputs) == {"made-up-1", "two\nlines-2"}


def test_another_steps_secret_of_the_same_name_does_not_count(project):
    steps = """
        - {uses: me/other@v1, env: {NAME: "${{ secrets.A }}"}}
        - {uses: me/ci-parallel@v2, with: {plan: a.yml}, env: {NAME: "${{ matrix.os }}"}}
    """
    assert found(project, steps, {"plan": "a.yml"}, NAME="linux") == set()


@pytest.mark.parametrize("inputs", [{"plan": "other.yml"}, {"plan": "b.yml"}, {}])
def test_the_secret_of_a_step_that_cannot_be_matched_counts(project, inputs):
    steps = """
        - run: make
        - {uses: me/ci-parallel@v2, with: {plan: b.yml}}
        - {uses: me/wrapper@v1, with: {file: a.yml}, env: {NAME: "${{ secrets.A }}"}}
    """
    assert found(project, steps, inputs, NAME="made-up") == {"made-up"}


def test_a_secret_that_an_earlier_step_hands_on(project):
    steps = """
        - run: |
            echo "ONE=${{ secrets.A }}" >> "$GITHUB_ENV"
            echo "TWO=$OWN" >> "$GITHUB_ENV"
            echo "THREE=$HOME" >> "$GITHUB_ENV"
          env: {OWN: "${{ secrets.B }}"}
    """
    assert found(project, steps, ONE="one-1", TWO="two-2", THREE="/home") == {"one-1", "two-2"}


def test_a_secret_that_goes_through_a_composite_action(project):
    step = {"uses": "me/ci-parallel@v2", "with": {"run": "go ${{ inputs.a }}/${{ inputs.b }}"}}
    project.write("own/action.yml", {"runs": {"using": "composite", "steps": [step]}})
    steps = '- {uses: ./own, with: {a: "${{ secrets.A }}", b: plain}}'
    assert found(project, steps, {"run": "go made-up/plain"}) == {"made-up"}


def test_a_reusable_workflow(project):
    job = {"env": {"NAME": "${{ secrets.A }}"}, "steps": [{"run": "x"}]}
    project.write(".github/workflows/called.yaml", {"jobs": {"build": job}})
    project.write(".github/workflows/ci.yml", {"jobs": {"build": {"uses": "./called.yaml"}}})
    assert read(project, NAME="made-up") == {"made-up"}


def test_the_workflows_own_commit_counts_when_another_is_checked_out(project):
    found(project, "- run: x", job="env: {NAME: '${{ secrets.A }}'}")
    project.commit()
    commit = project.git("rev-parse", "HEAD").strip()
    assert found(project, "- run: x", NAME="made-up", GITHUB_WORKFLOW_SHA=commit) == {"made-up"}


@pytest.mark.parametrize("text", ["build: [", "jobs: {build: [1]}", "jobs: {build: {steps: [1]}}"])
def test_a_file_that_is_no_workflow_adds_nothing(project, text):
    project.write(".github/workflows/ci.yml", text)
    assert read(project, NAME="made-up") == set()


@given(st.data())
def test_what_was_pasted_is_always_among_the_readings(data):
    pieces = st.text("ab :", min_size=1, max_size=3)
    pasted = data.draw(st.lists(pieces.filter(str.strip), min_size=1, max_size=2))
    literals = ["<", *(data.draw(pieces) for _ in pasted[1:]), ">"]
    value = "".join(map("".join, zip(literals, [*pasted, ""], strict=True)))
    for text, readings in zip(pasted, gaps_in(value, literals), strict=True):
        assert text.strip() in readings


def test_a_literal_of_the_workflow_is_not_guessed_to_be_secret(project):
    env = {"DB_PASSWORD": "test-password-1", "URL": "pg://app:h7Kq2mZx@db"}
    project.write(".github/workflows/ci.yml", {"env": env, "jobs": {"build": {"steps": []}}})
    workflow = {"GITHUB_ACTIONS": "true", "GITHUB_JOB": "build"}
    assert (
        project.run(["echo $DB_PASSWORD $URL"], env=env).only["response"] == "*** pg://app:***@db"
    )
    ran = project.run(["echo $DB_PASSWORD $URL"], env=env | workflow)
    assert ran.only["response"] == " ".join(env.values())
