import pytest

from ci_parallel.core.errors import StepError
from ci_parallel.core.schemas.output import OutputSchema
from ci_parallel.runners.prompt.provider_schemas import ANTHROPIC, OPENAI, adapt, undo_adaptation
from ci_parallel.runners.prompt.structured import find_output

NEEDS_N = OutputSchema({"type": "object", "required": ["n"]})
TREE = {"type": "object", "properties": {"kids": {"type": "array", "items": {"$ref": "#"}}}}


@pytest.mark.parametrize(
    "text",
    [
        ' {"n": 1}\n\n',
        '```\n{"n": 1}\n```',
        'Like {"m": 0}? No:\n```json\n{"n": 1}\n```\nDone.',
        'It is {"n": 1}. Again: { "n":1 }',
        '```js\nlet a = {"n": 2};\n```\n```json\n{"n": 1}\n```',
        'See [1] and {this}: {"n": 1}.',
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


@pytest.mark.parametrize(
    "text",
    [
        'The format is {"n": 0, "why": "an example"}. My verdict: {"n": 1}',
        '```json\n{"n": 0}\n```\nNo, rather:\n```json\n{"n": 1}\n```',
        'The format is\n```json\n{"n": 0}\n```\nMy verdict: {"n": 1}',
        'Like {"n": 0}? No:\n```json\n{"n": 1}\n```',
        '{"n": true} or {"n": 1}',
    ],
)
def test_two_different_valid_values_are_a_mismatch(text):
    with pytest.raises(StepError, match="several different JSON values"):
        find_output(text, NEEDS_N, False)


@pytest.mark.parametrize(
    "text",
    [
        '{"ok": false} (a pass would be {"ok": true})',
        'The format is {"ok": true}. Mine: {"ok": false,}',
        '```json\n{"ok": true}\n```\nis the format. Mine:\n```json\n{"ok": False}\n```',
    ],
)
def test_an_example_that_passes_does_not_hide_an_answer_that_fails(text):
    schema = OutputSchema({"type": "object", "properties": {"ok": {"const": True}}})
    with pytest.raises(StepError, match='gives "ok" again'):
        find_output(text, schema, False)


def test_an_example_in_prose_does_not_replace_a_wrong_answer_in_a_fence():
    with pytest.raises(StepError, match="'n' is a required property"):
        find_output('Like {"n": 0}:\n```json\n{"m": 1}\n```', NEEDS_N, False)


def pair_of(first, reference, required=("a/b", "c")):
    properties = {"a/b": first, "c": {"$ref": reference}}
    return {"type": "object", "properties": properties, "required": list(required)}


INTEGER = {"type": "integer"}


@pytest.mark.parametrize("subset", [OPENAI, ANTHROPIC])
@pytest.mark.parametrize(
    ("schema", "answer"),
    [
        (
            {"type": "array", "items": pair_of(INTEGER, "#/items/properties/a~1b")},
            lambda c: {"value": [{"a/b": 1, "c": c}]},
        ),
        (
            pair_of({"oneOf": [INTEGER, {"type": "null"}]}, "#/properties/a~1b/oneOf/0"),
            lambda c: {"a/b": 1, "c": c},
        ),
        (pair_of(INTEGER, "#/properties/a~1b", ["c"]), lambda c: {"a/b": 1, "c": c}),
    ],
    ids=["wrapped root", "renamed oneOf", "optional property"],
)
def test_a_reference_keeps_its_meaning_when_its_target_moves(schema, answer, subset):
    adapted = OutputSchema(adapt(schema, subset))
    adapted.check(answer(2))
    with pytest.raises(StepError, match="not of type 'integer'"):
        adapted.check(answer(None))


def test_a_schema_with_an_anchor_is_left_alone():
    assert adapt(pair_of({**INTEGER, "$anchor": "n"}, "#n"), OPENAI) is None


def test_a_copied_target_does_not_replace_a_definition():
    schema = {**pair_of(INTEGER, "#/properties/a~1b"), "$defs": {"target0": {"type": "null"}}}
    assert adapt(schema, OPENAI)["$defs"] == {"target0": {"type": "null"}, "target0_": INTEGER}
