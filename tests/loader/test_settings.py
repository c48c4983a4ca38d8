import pytest

from ci_parallel import UsageError
from ci_parallel.loader.settings import Assignment, parse_inputs
from tests.support.virtual import load

LAYERS = ["set", "plan", "action input", "profile"]
PLACES = {
    "set": "--set",
    "plan": "plan.yml:1:",
    "action input": "the action's input max-parallel",
    "profile": ".github/ci-parallel.yml:1:",
}


def load_with(tmp_path, values, **options):
    if "profile" in values:
        (tmp_path / ".github").mkdir(exist_ok=True)
        (tmp_path / ".github/ci-parallel.yml").write_text(
            f"defaults: {{max_parallel: {values['profile']}}}"
        )
    if "set" in values:
        options["assignments"] = [Assignment(f"defaults.max_parallel={values['set']}", "--set")]
    if "action input" in values:
        options["action_inputs"] = {"max-parallel": str(values["action input"])}
    defaults = f"defaults: {{max_parallel: {values['plan']}}}\n" if "plan" in values else ""
    return load(defaults + "steps: [{run: x}]", tmp_path, **options)


@pytest.mark.parametrize("strongest", range(5))
def test_the_strongest_layer_wins_and_says_so(tmp_path, strongest):
    loaded = load_with(
        tmp_path, {layer: 10 + rank for rank, layer in enumerate(LAYERS) if rank >= strongest}
    )
    setting = loaded.settings["max_parallel"]
    assert (setting["value"], setting["origin"]) == [
        *zip(range(10, 14), LAYERS, strict=True),
        (4, "built in"),
    ][strongest]
    assert setting["from"].startswith(PLACES.get(setting["origin"], "built in"))
    assert any("is overridden" in notice.message for notice in loaded.notices) == (strongest < 2)


@pytest.mark.parametrize("value", [0, 33, "many"])
@pytest.mark.parametrize("layer", LAYERS)
def test_a_bad_limit_is_refused_at_every_layer(tmp_path, layer, value):
    with pytest.raises(UsageError) as rejection:
        load_with(tmp_path, {layer: value})
    assert str(rejection.value).startswith(PLACES[layer])
    assert all(
        part in str(rejection.value) for part in ("from 1 to 32", "--max-parallel-ceiling N")
    )


def test_the_ceiling_comes_from_the_flag_or_else_the_profile(tmp_path):
    (tmp_path / "p.yml").write_text("{max-parallel-ceiling: 64, defaults: {max_parallel: 64}}")
    assert load("[{run: x}]", tmp_path, {"CI_PARALLEL_PROFILE": "p.yml"}).plan.max_jobs == 64
    for ceiling, said in (("40", "from 1 to 40"), ("1025", "from 1 to 1024")):
        with pytest.raises(UsageError, match=said):
            load("[{run: x}]", tmp_path, profile="p.yml", ceiling=Assignment(ceiling, "flag"))


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (None, "cannot read the profile"),
        ("steps: []", "unknown key 'steps'"),
        ("a: [", "not valid YAML"),
    ],
)
def test_a_bad_profile(tmp_path, text, said):
    if text:
        (tmp_path / "p.yml").write_text(text)
    with pytest.raises(UsageError, match=said):
        load("[{run: x}]", tmp_path, profile="p.yml")


def test_a_profiles_runners_serve_a_plan_and_only_the_used_ones_must_fit_it(tmp_path):
    (tmp_path / "p.yml").write_text("""
        defaults: {runner: b, timeout: 9}
        runners: {a: {type: a2a, url: "{{ inputs.absent }}"}, b: {type: command, command: [cat]}}
    """)
    plan = load("[{prompt: x}, {run: x}]", tmp_path, profile="p.yml").plan
    assert [runner.name for runner in plan.runners] == ["b"]
    assert [(step.body.runner, step.timeout) for step in plan.members.steps] == [
        (plan.runners[0], 9),
        (None, 9),
    ]


def test_a_groups_runner_is_for_the_jobs_that_it_can_serve():
    plan = load("""
        runners: {a: {type: command, command: [cat]}, b: {type: command, command: [cat]}}
        steps: [{runner: b, parallel: [{prompt: x}, {prompt: x, runner: a}, {run: x}]}]
    """).plan
    assert [
        step.body.runner and step.body.runner.name for step in plan.members.steps[0].body.steps
    ] == ["b", "a", None]


def test_set_reaches_nested_steps_and_replaces_any_spelling():
    texts = [
        "checks.lint.timeout=1m",
        "checks.parallelism=10",
        "checks.lint.env={A: 3.10}",
        "checks.lint.run=echo a: b",
    ]
    plan = "[{id: checks, max_concurrency: 2, parallel: [{id: lint, timeout-minutes: 5, run: x}]}]"
    (checks,) = load(
        plan, assignments=[Assignment(text, text) for text in texts]
    ).plan.members.steps
    (lint,) = checks.body.steps
    assert (checks.max_parallel, lint.timeout, lint.env, lint.body.details.command.parts) == (
        10,
        60,
        {"A": "3.10"},
        ("echo a: b",),
    )


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("lint.timeout=1", "write checks.lint"),
        ("cheks.timeout=1", "did you mean 'checks'"),
        ("timeout=1", "not PATH=VALUE"),
        ("checks.timout=1", "did you mean 'timeout'"),
        ("checks.env={", "not valid YAML"),
    ],
)
def test_a_set_that_misses_is_an_error(text, said):
    with pytest.raises(UsageError, match=said):
        load(
            "[{id: checks, parallel: [{id: lint, run: x}]}]",
            assignments=[Assignment(text, "--set")],
        )


def test_inputs():
    given = parse_inputs(["a=3.10", "b=3", "c=[1]", "d=[x", "e=", "f=a=b"])
    assert given == {"a": "3.10", "b": 3, "c": [1], "d": "[x", "e": "", "f": "a=b"}
    with pytest.raises(UsageError, match="NAME=VALUE"):
        parse_inputs(["a"])
    with pytest.raises(UsageError, match="did you mean 'base'"):
        load("{inputs: {base: {default: 1}}, steps: [{run: x}]}", inputs={"bsae": 1})
