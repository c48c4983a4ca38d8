"""Schema files, sub-plans and other files that a plan names."""

import pytest

from ci_parallel import UsageError
from ci_parallel.core.errors import Code
from ci_parallel.loader.writing import as_yaml
from tests.support.virtual import load, simulate

USES_SCHEMA = "[{id: a, run: 1 say 7, output_schema: {file: s.json}}]"


@pytest.mark.parametrize("text", ['{"type": "string"}', "type: string"])
def test_a_schema_file_is_enforced(tmp_path, text):
    (tmp_path / "s.json").write_text(text)
    assert simulate(USES_SCHEMA, workspace=tmp_path).failures == [
        ("a", Code.SCHEMA_MISMATCH, False)
    ]


def test_materialize_writes_a_schema_file_in(tmp_path):
    (tmp_path / "s.json").write_text('{"maximum": 1.5}')
    inline = USES_SCHEMA.replace("file: s.json", "maximum: 1.5")
    assert as_yaml(load(USES_SCHEMA, tmp_path).document) == as_yaml(load(inline).document)


@pytest.mark.parametrize(("is_beside_plan", "status"), [(True, "completed"), (False, "failed")])
def test_a_schema_file_is_beside_the_plan_or_else_in_the_workspace(project, is_beside_plan, status):
    project.write("ci/inner.yml", USES_SCHEMA)
    project.write("s.json", {"type": "string"})
    if is_beside_plan:
        project.write("ci/s.json", {"type": "integer"})
    assert simulate("[{plan: ci/inner.yml}]", workspace=project.path).status == status


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (None, "cannot read the schema file 's.json': no such file"),
        ("", "holds nothing, not a mapping"),
        ("[1]", "holds a list, not a mapping"),
        ('{\n"type": ]', r"s\.json:2:"),
        ('{"type": "text"}', "not a valid JSON Schema"),
    ],
)
def test_a_bad_schema_file_is_rejected(tmp_path, text, said):
    if text is not None:
        (tmp_path / "s.json").write_text(text)
    with pytest.raises(UsageError, match=said):
        load(USES_SCHEMA, tmp_path)


def test_a_schema_files_path_takes_no_template():
    with pytest.raises(UsageError, match="fixed path"):
        load("[{run: x, output_schema: {file: '{{ env.S }}'}}]")


def after(project, command):
    project.write("gen.yml", "[{run: touch old-ran}]")
    project.write("other.yml", "[{run: touch new-ran}]")
    return project.run([{"run": command}, {"plan": "gen.yml"}])


@pytest.mark.parametrize(
    "command", ["cp other.yml gen.yml", "ln -sf other.yml gen.yml", r"printf '\351' > gen.yml"]
)
def test_a_sub_plan_that_a_step_has_changed_fails_without_running(project, command):
    assert after(project, command).error.startswith(
        "START_FAILED: gen.yml has changed, but sub-plans are read at the start"
    )
    assert not list(project.path.glob("*-ran"))


@pytest.mark.parametrize("command", ["cp gen.yml x; mv x gen.yml", "rm gen.yml"])
def test_a_sub_plan_with_no_other_version_runs(project, command):
    assert after(project, command).code == 0


@pytest.mark.parametrize("source", [{"file": "new.txt"}, {"glob": "*.txt"}])
def test_items_are_read_when_their_loop_starts(project, source):
    plan = [{"run": "echo new.txt > new.txt"}, {"for_each": source, "run": "cp {{ item }} copy"}]
    project.run(plan)
    assert (project / "copy").read_text() == "new.txt\n"
