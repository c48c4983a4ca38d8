"""Which program a job runs, what it inherits, and what is said if it cannot start."""

import os
import shutil
import sys

import pytest

# A job may have a directory or a PATH of its own.
each_route = pytest.mark.parametrize("route", ["plain", "directory", "path"])


def run_with_tools(project, route, **step):
    """With the directories `new` and `old` first on PATH."""
    path = f"{project / 'new'}:{project / 'old'}:{project.env['PATH']}"
    for name in ("new", "old", "sub"):
        (project / name).mkdir(exist_ok=True)
    if route == "path":
        return project.run([{**step, "env": {"PATH": path}}])
    where = {"working_directory": "sub"} if route == "directory" else {}
    return project.run([{**step, **where}], env={"PATH": path})


def write_tool_that_installs_a_newer_one(project, exit_code):
    project.write("newer", "#!/bin/sh\necho new").chmod(0o755)
    script = f"#!/bin/sh\necho old; cp ~/newer ~/new/tool; exit {exit_code}"
    project.write("old/tool", script).chmod(0o755)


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


def test_a_relative_entry_of_path_starts_at_the_jobs_directory(project):
    project.write("sub/bin/tool", "#!/bin/sh\necho found").chmod(0o755)
    ran = project.run(
        [{"run": ["tool"], "working_directory": "sub"}], env={"PATH": f"bin:{project.env['PATH']}"}
    )
    assert ran.only["response"] == "found"


@each_route
def test_each_item_searches_again(project, route):
    write_tool_that_installs_a_newer_one(project, 0)
    ran = run_with_tools(project, route, for_each=[1, 2], max_parallel=1, run=["tool"])
    assert ran.only["output"] == ["old", "new"]


@each_route
def test_each_attempt_searches_again(project, route):
    write_tool_that_installs_a_newer_one(project, 1)
    ran = run_with_tools(project, route, for_each=[1], retries=1, run=["tool"])
    assert ran.only["output"] == ["new"]


@each_route
def test_what_is_not_executable_is_passed_over(project, route):
    project.write("new/tool", "#!/bin/sh\necho new")
    project.write("old/tool", "#!/bin/sh\necho old").chmod(0o755)
    assert run_with_tools(project, route, run=["tool"]).only["response"] == "old"


@pytest.mark.parametrize("step", [{"run": ["absent"]}, {"run": ":", "working_directory": "absent"}])
def test_a_job_that_cannot_start_is_retried(project, step):
    ran = project.run([{**step, "retries": 1}])
    assert (ran.only["error"]["code"], ran.only["attempts"]) == ("START_FAILED", 2)


@each_route
@pytest.mark.parametrize(
    ("content", "mode", "said"),
    [
        (None, None, "it is not on PATH"),
        (b"#!/bin/sh\n", 0o644, "old/tool executable with `chmod +x`"),
        (b"echo hello\n", 0o755, "a script needs a first line such as #!/bin/sh"),
        (b"#! /no/shell -e\n", 0o755, "its #! line names '/no/shell', which is missing"),
        (b"#!/bin/sh\r\n", 0o755, "save it with Unix line endings"),
    ],
)
def test_why_a_program_cannot_start_is_said(project, route, content, mode, said):
    if content:
        project.write("old/tool", content).chmod(mode)
    ran = run_with_tools(project, route, run=["tool"])
    assert ran.error.startswith("START_FAILED: cannot start 'tool': ")
    assert said in ran.error


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux passes descriptors on")
@pytest.mark.parametrize("directory", [".", "sub"])
def test_a_job_has_the_descriptors_that_we_were_given_and_no_others(project, directory):
    project.write("sub/.keep", "")
    # The directory that is being listed takes the lowest free number.
    step = {"for_each": {"range": 8}, "run": ["ls", "/dev/fd"], "working_directory": directory}
    with open(os.devnull) as given:
        ran = project.run([step], pass_fds=[given.fileno()])
        expected = {"0", "1", "2", "3", str(given.fileno())}
    assert [set(listed.split()) for listed in ran.only["output"]] == [expected] * 8


@pytest.mark.skipif(sys.platform != "linux", reason="other systems name their locales otherwise")
@pytest.mark.parametrize(
    ("locale", "given"),
    [
        ({"LANG": ""}, "C.UTF-8"),
        ({"LANG": "C"}, "C.UTF-8"),
        ({"LANG": "xx_XX.UTF-8"}, "C.UTF-8"),
        ({"LANG": "C.UTF-8"}, "unset"),
        ({"LANG": "C.UTF-8", "LC_CTYPE": "C"}, "C.UTF-8"),
        ({"LANG": "", "LC_CTYPE": "C.utf8"}, "C.utf8"),
        ({"LC_ALL": "C"}, "unset"),
        ({"LC_ALL": "xx_XX.UTF-8"}, "unset"),
    ],
)
def test_without_a_locale_a_job_gets_lc_ctype_unless_lc_all_is_set(project, locale, given):
    # In a new interpreter, since Python does this as it starts.
    process = project.launch([{"run": "echo ${LC_CTYPE-unset}"}], env=locale)
    assert project.finish(process).only["response"] == given
