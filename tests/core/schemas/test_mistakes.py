import pytest

from ci_parallel.core.errors import StepError
from ci_parallel.core.schemas.mistakes import find_mistakes
from ci_parallel.core.schemas.output import OutputSchema
from ci_parallel.core.schemas.validation import FORMATS
from ci_parallel.features.preview.placeholders import placeholder_for
from ci_parallel.features.review.gathering import FINDINGS_SCHEMA

DRAFT_7 = "http://json-schema.org/draft-07/schema#"
TYPO = {"type": "string", "patern": "a"}


@pytest.mark.parametrize(
    ("schema", "location"),
    [
        ({"items": {"anyOf": [True, TYPO]}}, ("items", "anyOf", 1, "patern")),
        ({"type": "object", "$defs": {"a": TYPO}}, ("$defs", "a", "patern")),
        ({"$ref": "#/parts/a", "parts": {"a": TYPO}}, ("parts", "a", "patern")),
        ({"type": "object", "dependencies": {"a": ["b"]}}, ("dependencies",)),
        ({"$schema": DRAFT_7, "prefixItems": [{"type": "string"}]}, ("prefixItems",)),
        ({"type": "string", "format": "datetime"}, ("format",)),
        ({"description": "anything"}, ()),
        ({"properties": {}}, ()),
        ({"format": "int32"}, ()),
    ],
)
def test_a_mistake_is_found_wherever_it_is(schema, location):
    assert [mistake.location for mistake in find_mistakes(schema)] == [location]


@pytest.mark.parametrize(
    "schema",
    [
        FINDINGS_SCHEMA,
        {"properties": {"requried": {"const": TYPO, "default": TYPO, "examples": [TYPO]}}},
        {"if": {"type": "array"}, "then": {"contains": {}, "minContains": 2}, "else": False},
        {"items": {"$ref": "#"}},
        {"type": "integer", "format": "int32", "nullable": True, "example": 1, "x-order": 1},
        {"$schema": DRAFT_7, "id": "a", "type": "string", "markdownDescription": "b"},
    ],
)
def test_a_sound_schema_has_none(schema):
    assert find_mistakes(schema) == []


def test_what_pydantic_writes_is_sound():
    import datetime
    import decimal
    from typing import Annotated, Any, Literal

    pydantic = pytest.importorskip("pydantic")

    class Cat(pydantic.BaseModel):
        kind: Literal["cat"]
        born: Annotated[datetime.date, pydantic.Field(gt=datetime.date(2000, 1, 1))]

    class Dog(pydantic.BaseModel):
        kind: Literal["dog"]
        price: Annotated[decimal.Decimal, pydantic.Field(ge=0, deprecated=True)]

    class Home(pydantic.BaseModel):
        pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
        others: tuple[
            pydantic.UUID4, pydantic.SecretStr, pydantic.IPvAnyNetwork, pydantic.HttpUrl, Any
        ]
        raw: pydantic.Json[set[bytes]]

    assert find_mistakes(Home.model_json_schema()) == []


@pytest.mark.parametrize(
    ("name", "right", "wrong"),
    [
        ("date", "2024-02-29", "2023-02-29"),
        ("date-time", "2026-01-02t03:04:05.6+01:00", "2026-01-02T03:04:05"),
        ("time", "23:59:60Z", "24:00:00Z"),
        ("duration", "P1DT0.5S", "P1DT"),
        ("email", "a.b+c@d-e.example", "a..b@example.com"),
        ("email", '"a b"@[192.0.2.1]', "a@b@example.com"),
        ("idn-email", "zoë@bücher.example", "zoë"),
        ("hostname", "a-b.example", "-a.example"),
        ("ipv4", "0.0.0.0", "1.2.3"),
        ("ipv6", "::", "1::2::3"),
        ("uri", "urn:a:b%20c", "example.com/a"),
        ("uri", "https://[::1]/?a=b#c", "https://example.com/a b"),
        ("iri", "https://example.com/é", "é"),
        ("uri-reference", "../a", "100%"),
        ("uri-template", "/a{?b,c}", "/a{b"),
        ("uuid", "123E4567-e89b-12d3-a456-426614174000", "123e4567e89b12d3a456426614174000"),
        ("json-pointer", "/a~1b/0", "a"),
        ("relative-json-pointer", "1#", "/a"),
        ("regex", r"\p{L}+", "(a"),
    ],
)
def test_a_format(name, right, wrong):
    types = ["array", "string", "number"]
    schema = OutputSchema(
        {"$schema": DRAFT_7, "type": types, "items": {"$ref": "#"}, "format": name}
    )
    schema.check([right, 5])
    for value in (wrong, [wrong]):
        with pytest.raises(StepError, match=f"is not a '{name}'"):
            schema.check(value)


@pytest.mark.parametrize("name", FORMATS)
def test_a_mock_run_has_a_placeholder_for_each_format(name):
    assert (
        placeholder_for(OutputSchema({"type": "string", "format": name})) == FORMATS[name].example
    )
