"""What a command prints, and what it leaves running, reaches the right place unchanged."""

import os
import shutil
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


@pytest.mark.parametrize(
    ("name", "step"), [("tool", {"run": ["tool"]}), ("bash", {"run": "echo old"})]
)
def test_a_program_that_a_step_installs_earlier_on_path_is_the_one_that_runs(project, name, step):
    project.write("old/tool", "#!/bin/sh\necho old").chmod(0o755)
    project.write("new/program", "#!/bin/sh\necho new").chmod(0o755)
    install = {"run": [shutil.which("mv"), "new/program", f"new/{name}"]}
    path = f"{project / 'new'}:{project / 'old'}:{project.env['PATH']}"
    ran = project.run([{"id": "a", **step}, install, {"id": "b", **step}], env={"PATH": path})
    assert (ran["a"]["response"], ran["b"]["response"]) == ("old", "new")


def test_the_items_of_a_loop_share_one_search_and_the_next_loop_searches_again(project):
    install = "echo 'echo new' >> new/tool; chmod +x new/tool"
    project.write("old/tool", f"#!/bin/sh\necho old; {install}").chmod(0o755)
    project.write("new/tool", "#!/bin/sh\n")
    loop = {"for_each": [1, 2], "max_parallel": 1, "run": ["tool"]}
    path = f"{project / 'new'}:{project / 'old'}:{project.env['PATH']}"
    ran = project.run([{"id": "a", **loop}, {"id": "b", **loop}], env={"PATH": path})
    assert [one["response"] for one in ran["a"]["results"]] == ["old", "old"]
    assert ran["b"]["results"][0]["response"] == "new\nnew"


def test_an_item_finds_a_program_that_was_missing_for_an_earlier_item(project):
    project.write("tool", "#!/bin/sh\necho found").chmod(0o755)
    project.write("bin/.keep", "")
    commands = [["tool"], [shutil.which("mv"), "tool", "bin"], ["tool"]]
    loop = {
        "id": "a",
        "for_each": commands,
        "max_parallel": 1,
        "tolerate": 1,
        "run": ["{{ item }}"],
    }
    ran = project.run([loop], env={"PATH": f"{project / 'bin'}:{project.env['PATH']}"})
    first, _, last = ran["a"]["results"]
    assert (first["status"], last["response"]) == ("failed", "found")


def test_a_relative_entry_of_path_starts_at_the_jobs_directory(project):
    project.write("sub/bin/tool", "#!/bin/sh\necho found").chmod(0o755)
    ran = project.run(
        [{"run": ["tool"], "working_directory": "sub"}], env={"PATH": f"bin:{project.env['PATH']}"}
    )
    assert ran.only["response"] == "found"
