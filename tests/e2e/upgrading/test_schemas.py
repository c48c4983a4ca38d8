"""A schema that let anything pass is an error, and passes once its hint is followed."""

import pytest

ANY_JSON = {"type": ["object", "array", "string", "number", "boolean", "null"]}


@pytest.mark.parametrize(
    ("written", "said", "fixed"),
    [
        ({"type": "object", "requried": ["a"]}, "did you mean 'required'?", {"required": ["a"]}),
        ({"type": "object", "owner": "me"}, "x-owner", {"type": "object", "x-owner": "me"}),
        ({"a": "string"}, "under `properties`", {"properties": {"a": {"type": "string"}}}),
        ({"title": "string"}, "for any JSON, write", ANY_JSON),
        ({}, "checks nothing", ANY_JSON),
        ({"type": "string", "format": "url"}, "write 'uri'", {"format": "uri"}),
    ],
)
def test_a_schema_that_checks_less_than_it_says(project, written, said, fixed):
    script = """touch ran; echo '{"a": "b"}'"""
    ran = project.run([{"run": script, "output_schema": written}])
    assert (ran.code, said in ran.stderr, (project / "ran").exists()) == (2, True, False)
    assert project.run([{"run": script, "output_schema": fixed}]).code == 0


def test_a_format_is_checked(project):
    step = {"run": """echo '"nobody"'""", "output_schema": {"type": "string", "format": "email"}}
    error = project.run([step]).error
    assert ("is not a 'email'" in error, "remove `format`" in error) == (True, True)
    assert project.run([{**step, "output_schema": {"type": "string"}}]).code == 0


def test_the_error_points_into_the_schemas_file(project):
    project.write("schema.yml", "type: object\nproperties:\n  a: {type: string, minLenght: 1}\n")
    ran = project.run([{"run": "true", "output_schema": {"file": "schema.yml"}}])
    assert "schema.yml:3:21: 'minLenght'" in ran.stderr
