"""The default shell has pipefail wherever a script runs."""

import shutil
import subprocess

import pytest

from ci_parallel.runners.shell.invocation import portable_shell
from ci_parallel.templates.shell_syntax import has_pipeline
from tests.support.github import Step

WAY_BACK = "bash -e {0}"


@pytest.mark.parametrize(
    "script",
    ["false | tee log", 'n="$(false | wc -l)"', "false | cat # " + "long " * 6000],
    ids=["plain", "substitution", "from a file"],
)
def test_a_plan(project, script):
    ran = project.run([{"run": script}])
    assert (ran.code, f"`shell: {WAY_BACK}`" in ran.error) == (1, True)
    assert project.run([{"run": script, "shell": WAY_BACK}]).code == 0


def test_the_error_of_a_loop_has_the_hint_once(project):
    loop = {"for_each": [1, 2], "failure_mode": "continue_on_error", "run": "false | cat"}
    assert project.run([loop]).results["error"]["message"].count("hint: ") == 1


def test_sigpipe_is_explained(project):
    ran = project.run(["yes | head -1"])
    assert (ran.only["exit_code"], "141 is SIGPIPE" in ran.error) == (141, True)
    assert project.run(["set +o pipefail; yes | head -1"]).code == 0


@pytest.mark.parametrize("command", [["all"], ["each"]])
def test_a_one_liner(project, command):
    ran = project.cli(*command, "false | cat", stdin=b"-\n")
    assert (ran.code, "`set +o pipefail`" in ran.stderr) == (1, True)
    assert project.cli(*command, "set +o pipefail; false | cat", stdin=b"-\n").code == 0


def test_the_action(project):
    inputs = {"run": "false | cat", "upload-artifact": "false"}
    step = Step(project, inputs)
    assert (step.code, "`set +o pipefail`" in step.log) == (1, True)
    assert Step(project, {**inputs, "run": "set +o pipefail; false | cat"}).code == 0
    assert Step(project, {**inputs, "set": f"defaults.shell={WAY_BACK}"}).code == 0


def test_the_check_of_an_apply(project):
    project.commit()
    edit = {"id": "edit", "worktree": True, "run": "touch new"}
    ran = project.run([edit, {"apply": {"from": "edit", "check": "test ! -e new | cat"}}])
    assert (ran.code, (project / "new").exists()) == (1, False)


@pytest.mark.parametrize(
    "step",
    [
        "false || exit 3",
        "set -o pipefail; false | cat",
        {"run": "false | cat", "shell": "bash"},
        {"run": ["false", "|"]},
    ],
)
def test_other_failures_get_no_hint(project, step):
    assert "hint" not in project.run([step]).error


def test_the_hint_is_not_fed_back_to_the_next_round(project):
    script = "echo {{ round.feedback }} > feedback; false | cat"
    project.run([{"id": "a", "run": script, "rounds": 2}])
    assert (project / "feedback").read_text().endswith("a: exited with code 1\n")


def path_with_only_sh(project, *, has_pipefail):
    """Its `sh` is a real shell, and one that lacks the option is played by a guard before it."""
    bash = shutil.which("bash")
    guard = "" if has_pipefail else """set() { return 2; }; export -f set"""
    project.write("bin/sh", f'#!{bash}\n{guard}\nexec {bash} "$@"\n').chmod(0o755)
    return {"PATH": str(project / "bin")}


def test_the_shell_of_a_pod_prefers_bash(project):
    script = "[[ -n $BASH ]]; (exit 3) | true"
    path = str(project.write("script", script))
    command = [word.replace("{0}", path) for word in portable_shell(script)]
    assert subprocess.run(command).returncode == 3


def test_without_bash_sh_gets_pipefail(project):
    env = path_with_only_sh(project, has_pipefail=True)
    assert project.run(["true | true"], env=env).code == 0
    assert project.run(["(exit 3) | true"], env=env).only["exit_code"] == 3


def test_a_pipeline_does_not_run_in_an_sh_without_pipefail(project):
    env = path_with_only_sh(project, has_pipefail=False)
    script = ": > ran; false | true"
    ran = project.run([script], env=env)
    assert (ran.code, "set `shell: sh`" in ran.error, (project / "ran").exists()) == (
        1,
        True,
        False,
    )
    assert project.run([{"run": script, "shell": "sh"}], env=env).code == 0
    assert project.run(["false || echo '|'"], env=env).only["response"] == "|"


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("a | b", True),
        ("a |& b", True),
        ("x=`a | b`", True),
        ("cat <<E\n$(a | b)\nE", True),
        ("case x in a|b) c | d;; esac", True),
        ("case x in a) c;; esac | d", True),
        ("a || b", False),
        ("echo 'a | b' \"|\" \\| # c | d", False),
        ("cat <<E\na | b\nE", False),
        ("case x in\n a|b) c;;\n (d|e) f;;\nesac", False),
        ("echo $((1 | 2)) >| file; [[ a =~ b|c ]]", False),
    ],
)
def test_what_counts_as_a_pipeline(script, expected):
    assert has_pipeline(script) == expected
