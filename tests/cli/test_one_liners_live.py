"""`each` and `all`: the terminal's view, `--live`, `-n` and `{{}}`."""

import os
import pty
import re
from contextlib import suppress

import pytest

WAIT = "until [ -e go ]; do sleep 0.02; done"


def at_terminal(project, arguments, is_ready, *, pipes_stdout):
    """Lets the jobs end once the screen is ready. A test would hang if it never were."""
    ours, theirs = pty.openpty()
    streams = {"stderr": theirs} if pipes_stdout else {"stderr": theirs, "stdout": theirs}
    process = project.start(
        *arguments, env={"TERM": "xterm", "API_TOKEN": "s3cr3t-v4lue"}, **streams
    )
    os.close(theirs)
    screen = b""
    with open(ours, "rb", buffering=0) as terminal, suppress(OSError):
        while chunk := terminal.read(4096):
            screen += chunk
            if is_ready(screen.decode(errors="replace")):
                (project / "go").touch()
    return project.finish(process), screen.decode()


def left_on(screen):
    """What the terminal shows in the end. The view is erased from its first line down."""
    return re.sub(r"\x1b\[J(?:  [^\x1b]*\r(?:\x1b\[A)*(?=\x1b\[J))?", "", screen).replace(
        "\r\n", "\n"
    )


@pytest.mark.parametrize("pipes_stdout", [True, False])
def test_all_shows_each_commands_last_line_and_stdout_has_only_their_bytes(project, pipes_stdout):
    scripts = [f"seq 3; {WAIT}", f"echo $API_TOKEN {'x' * 200} >&2; {WAIT}; echo done"]
    ran, screen = at_terminal(
        project,
        ["all", *scripts, "--timeout=20s"],
        lambda screen: re.search(r"seq 3.*s  3\r\n  echo.*s  \*\*\* x+…", screen),
        pipes_stdout=pipes_stdout,
    )
    stdout, stderr = "1\n2\n3\ndone\n", f"*** {'x' * 200}\n"
    assert (ran.code, ran.stdout) == (0, stdout * pipes_stdout)
    assert left_on(screen) == stdout * (not pipes_stdout) + stderr


def test_live_prints_tagged_lines_before_their_jobs_end(project):
    process = project.start(
        "each", "--live", "-j2", f"echo out; echo err >&2; {WAIT}; test {{}} = a"
    )
    process.stdin.write(b"a\nb\n")
    process.stdin.flush()
    assert sorted(process.stdout.readline() for _ in "ab") == [b"a | out\n", b"b | out\n"]
    project.write("go", "")
    ran = project.finish(process)
    assert (ran.code, ran.stdout, sorted(ran.stderr.splitlines()[:2])) == (
        1,
        "",
        ["a | err", "b | err"],
    )
    assert ran.stderr.count("failed    each[1]") == 1


@pytest.mark.parametrize(
    ("arguments", "stdout"),
    [
        (["-n2", "printf", "<%s>"], "<a><b c><d>"),
        (["-n", "2", "echo", "{}", "end"], "a b c end\nd end\n"),
        (["-n2", "set -- {}; echo $#"], "2\n1\n"),
        (["-n1", "echo", "x{}"], "xa\nxb c\nxd\n"),
        (["-n3", "echo", "{{}}"], "{} a b c d\n"),
        (["echo '{\"k\": {{}}}' {}"], '{"k": {}} a\n{"k": {}} b c\n{"k": {}} d\n'),
    ],
)
def test_several_items_and_literal_braces(project, arguments, stdout):
    assert project.cli("each", *arguments, stdin=b"a\nb c\nd\n").stdout == stdout


@pytest.mark.parametrize("command", [["echo", "x{}"], ['echo "a {} b"']])
def test_several_items_do_not_fit_within_a_word(project, command):
    ran = project.cli("each", "-n2", *command, stdin=b"a\n")
    assert (ran.code, "must be a word of its own" in ran.stderr) == (2, True)
