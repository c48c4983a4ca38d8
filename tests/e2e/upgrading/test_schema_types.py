"""Keywords that let a value of another type pass."""

import pytest


def run(project, printed, schema):
    return project.run([{"run": f"echo '{printed}'", "output_schema": schema}])


@pytest.mark.parametrize(("printed", "kind"), [('"no"', "string"), ("[1]", "array")])
def test_keywords_imply_their_type(project, printed, kind):
    schema = {"required": ["ok"], "properties": {"ok": {"const": True}}}
    assert "is not of type 'object'" in run(project, printed, schema).error
    assert run(project, printed, {**schema, "type": ["object", kind]}).code == 0


def test_a_property_has_an_implied_type_and_a_branch_has_none(project):
    inner = {"properties": {"a": {"minItems": 1}}}
    assert "is not of type 'array'" in run(project, '{"a": 1}', inner).error
    branches = {"type": ["object", "null"], "anyOf": [{"required": ["a"]}]}
    assert run(project, "null", branches).code == 0


def test_a_keyword_of_another_type_is_a_plan_error(project):
    ran = run(project, "[1]", {"type": "array", "minLength": 1})
    assert (ran.code, "write 'minItems'" in ran.stderr) == (2, True)
    assert run(project, "[1]", {"type": "array", "minItems": 1}).code == 0


@pytest.mark.parametrize(
    "inner", [{"minimum": 2}, {"minItems": 1}, {"pattern": "^a$"}, {"minProperties": 0}]
)
def test_a_mock_answer_has_the_implied_type(project, inner):
    step = {"prompt": "hi", "output_schema": {"required": ["a"], "properties": {"a": inner}}}
    plan = {"runners": {"agent": {"type": "command", "command": ["cat"]}}, "steps": [step]}
    assert project.run(plan, "--mock").code == 0
