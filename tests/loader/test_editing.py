import pytest

from ci_parallel import UsageError
from ci_parallel.loader.load import PlanText
from ci_parallel.loader.writing import edit, save


@pytest.mark.parametrize(
    ("before", "assignment", "after"),
    [
        (
            "- id: a  # A\n  max_parallel:  2  # why\n",
            "a.parallelism=10",
            "- id: a  # A\n  max_parallel:  10  # why\n",
        ),
        ("- id: a\n  max_parallel: 2\n", "a.parallelism=0", "- id: a\n  parallelism: 0\n"),
        ("- id: a\n  timeout-minutes: 2\n", "a.timeout=90s", "- id: a\n  timeout: 90s\n"),
        (
            "- id: a # é\r\n  run: |\r\n    x\r\n",
            "a.retries=2",
            "- id: a # é\r\n  retries: 2\r\n  run: |\r\n    x\r\n",
        ),
        ("- run: |\n    x\n", "step_1.retries=2", "- retries: 2\n  run: |\n    x\n"),
        (
            "- id: a\n  run: |\n    x\n    # y\n\n# next\n- run: z\n",
            "a.run=echo a: b",
            '- id: a\n  run: "echo a: b"\n\n# next\n- run: z\n',
        ),
        (
            "- id: a\n  for_each:\n    - 1\n    - 2\n  # c\n  run: x",
            "a.for_each=[3]",
            "- id: a\n  for_each: [3]\n  # c\n  run: x",
        ),
        ("- id: a\n  retries:\n  run: x", "a.retries=1", "- id: a\n  retries: 1\n  run: x"),
        (
            "- {id: g, parallel: [{id: b, run: x}]}",
            "g.b.name={{ x }}",
            '- {id: g, parallel: [{name: "{{ x }}", id: b, run: x}]}',
        ),
        (
            "x-a: &a {retries: 1}\nsteps:\n- <<: *a\n  id: a\n",
            "a.retries=2",
            "x-a: &a {retries: 1}\nsteps:\n- <<: *a\n  id: a\n  retries: 2\n",
        ),
        (
            "# top\nsteps: [{run: x}]\n",
            "defaults.retries=2",
            "# top\ndefaults:\n  retries: 2\nsteps: [{run: x}]\n",
        ),
        (
            "# top\n- run: x\n",
            "defaults.retries=2",
            "# top\ndefaults:\n  retries: 2\nsteps:\n- run: x\n",
        ),
        (
            "defaults: # none\nsteps: []",
            "defaults.retries=2",
            "defaults: # none\n  retries: 2\nsteps: []",
        ),
        ("defaults: {}\nsteps: []", "defaults.retries=2", "defaults: {retries: 2}\nsteps: []"),
        (
            '{\n  "steps": []\n}',
            "defaults.timeout=1m",
            '{\n  "defaults": {"timeout": "1m"},\n  "steps": []\n}',
        ),
        (
            '[{"run": "x"}]\n',
            "defaults.retries=2",
            '{"defaults": {"retries": 2}, "steps": [{"run": "x"}]}\n',
        ),
    ],
)
def test_only_the_one_value_changes(before, assignment, after):
    assert edit(PlanText("p", before), [assignment]).text == after


@pytest.mark.parametrize(
    ("text", "assignment", "said"),
    [
        ("- id: each\n", "eahc.retries=1", "did you mean 'each'"),
        ("- make\n", "step_1.retries=1", "written as a string"),
        ("- id: a\n", "retries", "not PATH=VALUE"),
        ("- [", "a.retries=1", "not valid YAML"),
        ("- &a {id: a, retries: 1}\n- {<<: *a, id: b}", "a.retries=2", "anchor"),
        ("- &a {run: x}\n- *a", "step_1.retries=2", "anchor"),
        ("- {id: a, retries: &n 1}\n- {retries: *n}", "a.retries=2", "anchor"),
    ],
)
def test_an_edit_that_cannot_be_made_is_refused(text, assignment, said):
    with pytest.raises(UsageError, match=said):
        edit(PlanText("p", text), [assignment])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_the_file_keeps_its_encoding_and_mode(tmp_path, encoding):
    path = tmp_path / "p.yml"
    path.write_bytes("\ufeffold é".encode(encoding))
    path.chmod(0o640)
    save(path, "new é")
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (
        "\ufeffnew é".encode(encoding),
        0o640,
    )
    with pytest.raises(UsageError, match="cannot write"):
        save(tmp_path / "absent/p.yml", "")
