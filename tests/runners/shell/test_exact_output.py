"""What a command prints, and what it leaves running, reaches the right place unchanged."""

import os
import sys

import pytest

only_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs setsid and 8-bit names")
LATIN_1 = os.fsdecode(b"caf\xe9.txt")


@pytest.mark.parametrize(
    "printed",
    [b"", b"\n", b"a", b"a\n", b"a\r\n", b"a\n\n", b"\xff\n", b"a" * 70_000 + b"\r\n"],
    ids=lambda data: repr(data[-4:]),
)
def test_save_to_and_file_hold_stdout_byte_for_byte(project, printed):
    project.write("given", printed)
    project.run(
        [
            {"id": "a", "run": "cat given", "save_to": "saved"},
            {"id": "b", "steps": [{"run": "cat given"}], "save_to": "saved-by-list"},
            {"run": "cp {{ step.a.file }} copied; cp {{ step.b.file }} copied-from-list"},
        ]
    )
    assert {
        (project / name).read_bytes()
        for name in ("saved", "saved-by-list", "copied", "copied-from-list")
    } == {printed}


def test_a_saved_diff_applies(project):
    project.write("code", "1\n")
    project.commit()
    project.write("code", "2\n")
    assert (
        project.run(
            [{"run": "git diff", "save_to": "x.patch"}, {"run": "git apply -R x.patch"}]
        ).code
        == 0
    )


@only_linux
@pytest.mark.parametrize(
    "name", ["step.a.lines[0]", "step.a.response", "step.a.outputs.name", "env.NAME"]
)
def test_a_name_that_is_not_utf8_survives(project, name):
    project.write(f"in/{LATIN_1}", "found")
    listing = 'ls in; echo "name=$(ls in)" >> $GITHUB_OUTPUT; echo "NAME=$(ls in)" >> $GITHUB_ENV'
    ran = project.run([{"id": "a", "run": listing}, {"id": "b", "run": f"cat in/{{{{ {name} }}}}"}])
    assert (ran["a"]["response"], ran["b"]["response"]) == ("caf\ufffd.txt", "found")


def test_bytes_that_are_not_utf8_reach_stdin_unchanged(project):
    project.run(
        [
            {"id": "a", "run": r"printf '\351'"},
            {"run": "cat > got", "stdin": "{{ step.a.response }}"},
        ]
    )
    assert (project / "got").read_bytes() == b"\xe9"


def test_lines_splits_at_nuls_if_the_output_ends_in_one(project):
    ran = project.run(
        {
            "steps": [{"id": "a", "run": r"printf 'one\ntwo\0 \0'"}],
            "outputs": {"names": "{{ step.a.lines }}"},
        }
    )
    assert ran.results["outputs"]["names"] == ["one\ntwo", " "]


LATE = {
    "id": "start",
    "run": "(until [ -e go ]; do sleep 0.01; done; echo address in use >&2; touch said) &",
}
WAIT = "touch go; until [ -e said ]; do sleep 0.01; done"


def test_late_output_of_a_background_process_gets_a_notice(project):
    said = project.run([LATE, {"run": WAIT}]).stderr
    assert "background processes of start printed after the job had ended" in said
    assert "address in use" not in said


def test_late_output_is_shown_if_the_run_fails(project):
    assert "| address in use" in project.run([LATE, {"run": f"{WAIT}; exit 1"}]).stderr


def test_a_background_process_that_is_stopped_at_the_end_gets_a_notice(project):
    assert "background processes of start were still running" in project.run([LATE]).stderr


@only_linux
@pytest.mark.parametrize(
    "write", ['echo k=a >> "$GITHUB_OUTPUT"', "echo k=a >&3"], ids=["by path", "by descriptor"]
)
def test_a_late_write_by_an_escaped_process_reaches_no_other_job(project, write):
    opened = '3>> "$GITHUB_OUTPUT"' if "&3" in write else ""
    project.write(
        "late.sh", f"touch ready; until [ -e go ]; do sleep 0.01; done; {write}; touch said"
    )
    escape = f"setsid sh late.sh >/dev/null 2>&1 {opened} & until [ -e ready ]; do sleep 0.01; done"
    assert project.run([{"run": escape}, {"id": "b", "run": WAIT}])["b"]["outputs"] == {}
