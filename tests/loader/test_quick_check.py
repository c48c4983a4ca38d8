from hypothesis import given
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from ci_parallel.loader import format as plan_format
from ci_parallel.loader.checker import is_surely_valid
from ci_parallel.runners.dispatch import RUNNER_TYPES

SHAPES = [
    plan_format.PLAN,
    plan_format.HTTP,
    plan_format.RULE,
    plan_format.SOURCE,
    plan_format.step_shape(list(plan_format.KEYS_BY_KIND), is_loop=True),
    *(plan_format.runner_shape(name, kind) for name, kind in RUNNER_TYPES.items()),
]
SCHEMAS = list(
    {
        str(field.schema): field.schema for shape in SHAPES for field in shape.fields.values()
    }.values()
)
WORDS = st.sampled_from(
    ["", "a", "a b", "a\n", "1", "2xx", "10%", "all", "1h", "0s", "{{ a }}", "join", "fail_fast"]
)
VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-1, 1100)
    | st.sampled_from([0.5, -0.5, 2e9 + 0.5])
    | WORDS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=2),
    max_leaves=4,
)


@given(VALUES)
def test_it_agrees_with_jsonschema(value):
    for schema in SCHEMAS:
        assert is_surely_valid(value, schema) == Draft202012Validator(schema).is_valid(value), (
            schema
        )


def test_a_keyword_that_it_does_not_know_is_left_to_jsonschema():
    assert not is_surely_valid(3, {"multipleOf": 3})
