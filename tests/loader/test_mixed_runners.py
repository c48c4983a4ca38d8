"""A valid plan loads whichever types of runner it mixes, and whatever was loaded before it."""

import json
from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ci_parallel import UsageError
from ci_parallel.runners.dispatch import RUNNER_TYPES
from tests.support.virtual import load

URL = "http://localhost/v1"
REQUIRED = {
    "openai": {"url": URL, "model": "m"},
    "openai-responses": {"url": URL, "model": "m"},
    "anthropic": {"url": URL, "model": "m"},
    "a2a": {"url": URL},
    "claude-code": {},
    "codex": {},
    "gemini-cli": {},
    "command": {"command": ["agent"]},
    "http": {"url": URL},
    "kubernetes": {"image": "alpine"},
}
OPTIONAL = {
    "max_parallel": st.integers(1, 32),
    "requests_per_minute": st.integers(1, 1000),
    "api_key_env": st.just("KEY"),
    "headers": st.just({"x-team": "a"}),
    "stream": st.booleans(),
    "price": st.just({"input": 1, "output": 2}),
    "format": st.sampled_from(["text", "claude", "codex", "gemini"]),
    "per_host": st.just({"max_parallel": 2}),
}
JOBS = {"prompt": "hello", "http": "/path", "run": "make"}


def runner(type_name):
    return {"type": type_name, **REQUIRED[type_name]}


def runners_of_type(type_name):
    keys = {"max_parallel", "requests_per_minute", *RUNNER_TYPES[type_name].settings}
    optional = {key: values for key, values in OPTIONAL.items() if key in keys}
    settings = st.fixed_dictionaries({}, optional=optional)
    return settings.map(lambda more: runner(type_name) | more)


def loaded_types(runners):
    named = {f"r{number}": one for number, one in enumerate(runners)}
    kinds = {name: RUNNER_TYPES[one["type"]].serves for name, one in named.items()}
    steps = [{"runner": name, kind: JOBS[kind]} for name, kind in kinds.items()]
    plan = load(json.dumps({"runners": named, "steps": steps})).plan
    return [step.body.runner.type for step in plan.walk()]


@pytest.mark.parametrize("count", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_every_pair_and_triple_of_types_loads(count):
    for types in product(RUNNER_TYPES, repeat=count):
        assert loaded_types(map(runner, types)) == list(types)


@given(
    st.lists(st.sampled_from(list(RUNNER_TYPES)).flatmap(runners_of_type), min_size=2, max_size=12)
)
def test_generated_plans_with_mixed_runners_load_in_one_process(runners):
    assert loaded_types(runners) == [one["type"] for one in runners]


def test_a_setting_of_one_type_is_rejected_on_another():
    with pytest.raises(UsageError, match="unknown key 'model' in a runner of type a2a"):
        loaded_types([runner("openai"), runner("a2a") | {"model": "m"}])
