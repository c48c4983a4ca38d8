import re

import pytest
from jsonschema import Draft202012Validator

from ci_parallel.core.errors import StepError
from ci_parallel.core.schemas.output import OutputSchema
from ci_parallel.features.preview.placeholders import placeholder_for
from ci_parallel.features.review.gathering import FINDINGS_SCHEMA

TREE = {"type": "object", "required": ["name"]}
TREE["properties"] = {"name": {"type": "string"}, "kids": {"type": "array", "items": {"$ref": "#"}}}


@pytest.mark.parametrize(
    "schema",
    [
        FINDINGS_SCHEMA,
        TREE,
        {"type": "integer", "exclusiveMinimum": 10, "multipleOf": 7},
        {"type": "integer", "maximum": -3},
        {"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1},
        {"type": "string", "minLength": 30},
        {"type": "string", "maxLength": 2},
        {"type": "string", "pattern": r"^(feat|fix)\([a-z]+\): \d{3}$"},
        {"type": ["null", "boolean"]},
        {"type": "array", "minItems": 3, "uniqueItems": True, "items": {"type": "integer"}},
        {"type": "array", "minItems": 2, "uniqueItems": True, "items": {"enum": ["a", "b"]}},
        {"type": "array", "prefixItems": [{"const": 1}, {"type": "string"}], "items": False},
        {"type": "object", "minProperties": 2, "additionalProperties": {"type": "integer"}},
        {"oneOf": [{"type": "string", "minLength": 3, "maxLength": 1}, {"type": "integer"}]},
        {"allOf": [{"required": ["a"]}, {"properties": {"b": {"const": 2}}, "required": ["b"]}]},
        {"$defs": {"a/b": {"enum": [4]}}, "type": "array", "items": {"$ref": "#/$defs/a~1b"}},
    ],
)
def test_a_placeholder_fits_its_schema(schema):
    Draft202012Validator(schema).validate(placeholder_for(OutputSchema(schema)))


@pytest.mark.parametrize(
    "pattern",
    [
        r"^v\d+\.\d+(\.\d+)?(?:-rc\d{1,2})*$",
        r"^(?P<key>[A-Z]{2,}-[1-9]\d*)\b|^none$",
        r"^(?!-)[^\s\]/]+?/.{3}\Z",
        r"(?i)^(a(b|c){2}){2}{id}$",
        r"^é[а-я][\u4e00-\u9fff]\x41$",
        r"^(a?)\1[]x]$",
    ],
)
def test_a_placeholder_matches_its_pattern(pattern):
    assert re.search(pattern, placeholder_for(OutputSchema({"pattern": pattern})))


def test_a_pattern_that_is_too_hard_asks_for_examples():
    with pytest.raises(StepError, match="add `examples`"):
        placeholder_for(OutputSchema({"pattern": r"^(?=.*[A-Z])\w{8}$"}))


def test_a_list_has_an_element_so_that_a_later_loop_runs():
    assert placeholder_for(OutputSchema({"type": "array", "items": {"type": "string"}})) == ["mock"]


def test_the_first_example_is_taken():
    assert placeholder_for(OutputSchema({"type": "integer", "examples": [9, 3]})) == 9


def test_a_schema_that_is_too_hard_asks_for_examples():
    with pytest.raises(StepError, match="add `examples`"):
        placeholder_for(OutputSchema({"type": "string", "not": {"pattern": "mock"}}))
