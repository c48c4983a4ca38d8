import pytest
from hypothesis import given
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from ci_parallel.core import bounds as time_limits
from ci_parallel.core.errors import Code, StepError
from ci_parallel.core.schemas.output import OutputSchema, with_implied_types

DRAFT_4, DRAFT_7 = (f"http://json-schema.org/draft-0{number}/schema#" for number in (4, 7))
DRAFT_2019 = "https://json-schema.org/draft/2019-09/schema"
SLOW, STUBBORN = "^(a|aa)+$", "a" * 80 + "!"
DOUBLING = {
    "$ref": "#/$defs/0",
    "$defs": {
        **{str(at): {"allOf": [{"$ref": f"#/$defs/{at + 1}"}] * 2} for at in range(40)},
        "40": {},
    },
}


def passes(schema, value):
    try:
        OutputSchema(schema).check(value)
    except StepError as error:
        if error.failure.code is not Code.SCHEMA_MISMATCH:
            raise
        return False
    return True


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"pattern": r"^\p{L}+$"}, "é", "1"),
        ({"pattern": r"^(?<year>\d{4})$"}, "2026", "26"),
        ({"propertyNames": {"pattern": r"\p{Lu}"}}, {"É": 1}, {"é": 1}),
        ({"patternProperties": {r"\p{Lu}": {"type": "null"}}}, {"é": 1}, {"É": 1}),
        ({"patternProperties": {r"\p{Lu}": {}}, "additionalProperties": False}, {"É": 1}, {"é": 1}),
        (
            {"allOf": [{"patternProperties": {r"\p{Lu}": {}}}], "unevaluatedProperties": False},
            {"É": 1},
            {"é": 1},
        ),
        ({"$schema": DRAFT_7, "pattern": r"\p{L}", "items": {"$ref": "#"}}, ["é"], ["1"]),
        (
            {
                "$schema": DRAFT_7,
                "definitions": {"n": {"$id": "#n", "type": "integer"}},
                "items": {"$ref": "#n"},
            },
            [1],
            ["a"],
        ),
        (
            {
                "$schema": DRAFT_4,
                "definitions": {"n": {"id": "#n", "type": "integer"}},
                "items": {"$ref": "#n"},
            },
            [1],
            ["a"],
        ),
        ({"$schema": DRAFT_2019, "items": [{}], "unevaluatedItems": False}, [1], [1, 2]),
        (
            {
                "$schema": DRAFT_2019,
                "properties": {"a": {"$recursiveRef": "#", "unevaluatedProperties": False}},
            },
            {"a": {"a": {}}},
            {"a": {"b": 1}},
        ),
        (
            {
                "$defs": {"a": {"properties": {"a": {}}}},
                "$ref": "#/$defs/a",
                "unevaluatedProperties": False,
            },
            {"a": 1},
            {"b": 1},
        ),
        (
            {
                "$id": "urn:derived",
                "$ref": "urn:base",
                "$defs": {
                    "more": {"$dynamicAnchor": "more", "properties": {"a": {}}},
                    "base": {
                        "$id": "urn:base",
                        "$dynamicRef": "#more",
                        "unevaluatedProperties": False,
                        "$defs": {"none": {"$dynamicAnchor": "more"}},
                    },
                },
            },
            {"a": 1},
            {"b": 1},
        ),
        (
            {"items": {"$id": "urn:old", "$schema": DRAFT_7, "dependencies": {"a": ["b"]}}},
            [{"a": 1, "b": 1}],
            [{"a": 1}],
        ),
        ({"uniqueItems": True}, [1, True, "1", [1], [True], {}, []], [{"a": [1]}, {"a": [1.0]}]),
    ],
)
def test_what_a_schema_accepts(schema, good, bad):
    assert [value for value in (good, bad) if passes(schema, value)] == [good]


@pytest.mark.parametrize(
    ("schema", "said"),
    [
        ({"pattern": "("}, "is not a 'regex': missing \\)"),
        ({"$defs": {"n": {"$id": "#n"}}}, "for draft 7, add \\$schema"),
        ({"$schema": DRAFT_7, "items": [{"$ref": "#n"}], "$ref": "#m"}, "names nothing"),
        ({"type": "object", "$ref": "#/type/x"}, "names nothing"),
    ],
)
def test_a_bad_schema_is_rejected_with_its_cause(schema, said):
    with pytest.raises(ValueError, match=said):
        OutputSchema(schema)


def test_a_bad_pattern_that_draft_4_lets_through_fails_the_step():
    with pytest.raises(StepError, match="not a regular expression"):
        OutputSchema({"$schema": DRAFT_4, "patternProperties": {"(": {}}}).check({"a": 1})


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"pattern": SLOW}, STUBBORN),
        ({"not": {"pattern": SLOW}}, STUBBORN),
        ({"propertyNames": {"pattern": SLOW}}, {STUBBORN: 1}),
        ({"patternProperties": {SLOW: {}}}, {STUBBORN: 1}),
        ({"additionalProperties": False, "patternProperties": {SLOW: {}}}, {STUBBORN: 1}),
        ({"unevaluatedProperties": False, "patternProperties": {SLOW: {}}}, {STUBBORN: 1}),
        ({"$schema": DRAFT_7, "items": {"$ref": "#"}, "pattern": SLOW}, [STUBBORN]),
        (DOUBLING, 1),
    ],
)
def test_a_check_that_would_not_end_runs_out_of_time(monkeypatch, schema, value):
    monkeypatch.setattr(time_limits, "_FIRST_SECONDS", 0.02)
    with pytest.raises(StepError, match="took too long"):
        OutputSchema(schema).check(value)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("schema", "make"),
    [
        ({"uniqueItems": True}, lambda numbers: [{"n": n} for n in numbers]),
        ({"uniqueItems": True}, lambda numbers: [n * (2**61 - 1) for n in numbers]),
        ({"items": True, "unevaluatedItems": False}, list),
        (
            {"additionalProperties": True, "unevaluatedProperties": False},
            lambda numbers: dict.fromkeys(map(str, numbers)),
        ),
    ],
)
def test_a_large_value_passes_where_the_library_takes_quadratic_time(schema, make):
    assert passes(schema, make(range(200_000)))


def test_a_large_value_gets_more_time(monkeypatch):
    monkeypatch.setattr(time_limits, "_FIRST_SECONDS", 0.001)
    assert passes({"items": {"type": "integer"}}, list(range(5000)))


NAMES = st.sampled_from(["a", "b", "ab"])
VALUES = st.recursive(
    st.sampled_from([None, 2, 2.0, 3, "a", "b"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner),
    max_leaves=5,
)


def schemas_of(inner):
    single = (
        "additionalProperties unevaluatedProperties unevaluatedItems items contains if then else"
    )
    entries = st.one_of(
        st.tuples(st.sampled_from(single.split()), inner),
        st.tuples(
            st.sampled_from(["allOf", "anyOf", "oneOf", "prefixItems"]),
            st.lists(inner, min_size=1, max_size=2),
        ),
        st.tuples(
            st.sampled_from(["properties", "patternProperties", "dependentSchemas"]),
            st.dictionaries(NAMES, inner, max_size=2),
        ),
    )
    return st.lists(entries, min_size=1, max_size=3).map(dict)


LEAVES = st.sampled_from([True, False, {"type": "string"}, {"pattern": "a"}, {"uniqueItems": True}])


@given(schemas_of(LEAVES | schemas_of(LEAVES)), st.lists(VALUES, min_size=4, max_size=4))
def test_our_keywords_agree_with_the_librarys(schema, values):
    library = Draft202012Validator(with_implied_types(schema))
    assert [passes(schema, value) for value in values] == list(map(library.is_valid, values))
