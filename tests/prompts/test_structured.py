import pytest

from ci_parallel.core.errors import StepError
from ci_parallel.core.schemas import OutputSchema
from ci_parallel.runners.provider_schemas import ANTHROPIC, OPENAI, adapt, undo_adaptation
from ci_parallel.runners.structured import find_output

NEEDS_N = OutputSchema({"type": "object", "required": ["n"]})
TREE = {"type": "object", "properties": {"kids": {"type": "array", "items": {"$ref": "#"}}}}


@pytest.mark.parametrize(
    "text",
    [
        ' {"n": 1}\n\n',
        '```\n{"n": 1}\n```',
        'Like {"n": 0}? No:\n```json\n{"n": 1}\n```\nDone.',
        'See [1] and {this}: {"n": 1}.',
        '<think>{"n": 0, "longer": true}</think>{"n": 1}',
    ],
)
def test_json_is_found_in_a_fence_or_in_prose(text):
    assert find_output(text, NEEDS_N, False) == ({"n": 1}, True)


@pytest.mark.parametrize(
    "text",
    ['{"wrong": {"n": 1}}', 'Here: {"a": [{"n": 1}, ', "none", 'x {"n": NaN}', "[" * 10**5],
    ids=lambda text: text[:20],
)
def test_a_part_of_a_wrong_answer_is_not_the_answer(text):
    with pytest.raises(StepError):
        find_output(text, NEEDS_N, True)


def test_openai_gets_closed_objects_with_every_property_required():
    schema = {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "required": ["a"],
        "properties": {"a": {"oneOf": [{"$ref": "#/$defs/d", "title": "x"}, {"type": "null"}]}},
        "$defs": {
            "d": {
                "type": "object",
                "properties": {"b": {"type": "string", "minLength": 1, "format": "date"}},
            }
        },
    }
    optional = {
        "anyOf": [
            {"type": "string", "format": "date", "description": "(minLength: 1)"},
            {"type": "null"},
        ]
    }
    assert adapt(schema, OPENAI) == {
        "type": "object",
        "required": ["a"],
        "additionalProperties": False,
        "properties": {"a": {"anyOf": [{"$ref": "#/$defs/d"}, {"type": "null"}]}},
        "$defs": {
            "d": {
                "type": "object",
                "properties": {"b": optional},
                "required": ["b"],
                "additionalProperties": False,
            }
        },
    }
    assert undo_adaptation({"a": {"b": None}}, schema) == {"a": {}}
    assert undo_adaptation({"a": None}, schema) == {"a": None}


def test_a_root_that_is_no_object_is_wrapped_and_unwrapped():
    schema = {"type": "array", "items": {"type": "integer"}}
    assert adapt(schema, ANTHROPIC)["properties"] == {"value": schema}
    assert find_output('{"value": [1]}', OutputSchema(schema), True) == ([1], False)
    assert find_output("[1]", OutputSchema(schema), True) == ([1], True)


@pytest.mark.parametrize(
    "schema",
    [
        {},
        {"type": "object"},
        {"type": "array"},
        {"allOf": [TREE]},
        {"type": "string", "anyOf": [{}]},
        {"type": "array", "items": {"$ref": "#"}},
    ],
)
def test_a_schema_that_cannot_be_enforced_is_left_alone(schema):
    assert adapt(schema, OPENAI) is None


def test_only_openai_takes_recursion():
    assert (adapt(TREE, OPENAI) is None, adapt(TREE, ANTHROPIC) is None) == (False, True)
