"""Large inputs had no limit but the memory, and long JSON was stored whole."""

import json

from ci_parallel.core.bounds import MAX_DIFF_LINES, MAX_PLAN_NODES, MAX_VALUES


def test_json_with_too_many_values_is_filtered_by_a_command(project):
    project.write("data", b"[" + b"0," * MAX_VALUES + b"0]")
    source = {"id": "a", "run": "cat data"}
    error = project.run([source, {"run": "echo {{ step.a.output[0] }}"}]).error
    assert "more than 5,000,000 keys and values" in error
    assert "A command can read a step's output from `step.ID.file`" in error
    ran = project.run([source, {"id": "b", "run": "head -c 2 {{ step.a.file }}"}])
    assert (ran.code, ran["b"]["response"]) == (0, "[0")


def test_a_yaml_file_with_too_many_nodes_is_saved_as_json(project):
    text = json.dumps([{"id": 1, "data": [0] * MAX_PLAN_NODES}])
    project.write("items.yml", text)
    project.write("items.json", text)
    loop = {"run": "echo {{ item.id }}"}
    error = project.run([{"for_each": {"file": "items.yml"}, **loop}]).error
    assert error.startswith("TOO_LARGE: cannot read items from items.yml")
    assert "save it as JSON" in error
    assert project.run([{"for_each": {"file": "items.json"}, **loop}]).code == 0


def test_the_largest_file_of_a_diff_is_named_and_can_be_excluded(project):
    project.write("data", b"a\n" * (MAX_DIFF_LINES + 1))
    project.write("later", "code")
    commit = "git -c user.name=a -c user.email=a@example.com commit -q --allow-empty -m"
    history = {"run": f"git init -q && {commit} first && git add data later && {commit} second"}
    assert project.run([history]).code == 0
    loop = {"run": "echo {{ item.path }}"}
    error = project.run([{"for_each": {"diff": "HEAD~"}, **loop}]).error
    assert error.startswith("TOO_LARGE")
    assert "use `exclude` for the largest files: data, later" in error
    ran = project.run([{"for_each": {"diff": {"base": "HEAD~", "exclude": ["data"]}}, **loop}])
    assert ran.only["output"] == ["later"]


def test_nested_rounds_are_lowered(project):
    def nested(outermost):
        inner = {"steps": [{"run": "touch ran", "rounds": 100}], "rounds": 100}
        return [{"steps": [inner], "rounds": outermost}]

    error = project.run(nested(2)).error
    assert "TOO_LARGE: nested `rounds` could run a step 20,000 times" in error
    assert not (project / "ran").exists()
    assert project.run(nested(1)).code == 0


def test_long_json_is_in_the_log_and_a_schema_has_it_stored(project):
    values = ["a" * 1000] * 5000
    size = len(project.write("data", values).read_bytes())
    ran = project.run([{"run": "cat data"}])
    assert ran.only["output"] == f"[… {size:,} bytes left out …]"
    assert json.loads((ran.directory / ran.only["log_file"]).read_text()) == values
    ran = project.run([{"run": "cat data", "output_schema": {"type": "array"}}])
    assert ran.only["output"] == values
