"""`each` and `all`."""

import os
import shlex
import signal
import subprocess

import pytest

from tests.support.project import COMMAND, is_alive

NAMES = [b"a b", b'it\'s "so"', b"-n", b" $(touch x) ", b"caf\xe9", b"{} {{ 1 }}", b"a\\b*\r"]


@pytest.fixture
def sh(project):
    """Runs a pipeline in which `ours` is our command."""

    def sh(script, stdin=b""):
        command = ["bash", "-c", f'ours() {{ {" ".join(COMMAND)} "$@"; }}; {script}']
        options = {"cwd": project.path, "env": project.env, "timeout": 60}
        done = subprocess.run(command, input=stdin, capture_output=True, **options)
        assert b"Traceback" not in done.stderr, done.stderr.decode()
        return done

    return sh


@pytest.fixture
def ours(project):
    """Runs a command line that needs no more of a shell than its quotes."""
    return lambda line, stdin=b"": project.cli(*shlex.split(line), stdin=stdin)


@pytest.mark.parametrize("command", ["printf '<%s>'", "\"printf '<%s>' {}\""])
@pytest.mark.parametrize(("option", "end"), [("", b"\n"), ("-0", b"\0")])
def test_any_name_arrives_as_in_a_serial_loop(sh, command, option, end):
    stdin = end.join([*NAMES, b"two\nlines", b""])
    delimiter = "-d ''" * bool(option)
    serial = sh(
        f"""LC_ALL=C; while IFS= read -r {delimiter} name; do printf '<%s>' "$name"; done""", stdin
    )
    assert sh(f"ours each {option} {command}", stdin).stdout == serial.stdout != b""


def test_binary_output_is_the_same_bytes_in_input_order(project, sh):
    contents = [bytes(range(256)) * 999, b"", b"\r\n", b"no end", b"a\n\n", b"hunter2hunter2\n"]
    for number, content in enumerate(contents):
        project.write(str(number), content)
    done = sh("seq 0 5 | A_TOKEN=hunter2hunter2 ours each -j6 'sleep 0.$((5 - {})); cat {}'")
    assert (done.stdout, done.stderr) == (b"".join(contents), b"")


@pytest.mark.parametrize(
    ("command", "printed"),
    [
        ("echo {}.c -o {}", b"a.c -o a\n"),
        ("-- echo -j {{.Name}} '$HOME'", b"-j {{.Name}} $HOME a\n"),
        ("""'echo "{{x}}"'""", b"{{x}} a\n"),
        ("echo '${{ x }}' '{{}}' {}", b"${{ x }} {} a\n"),
        ("echo 3.10 true '~' ''", b"3.10 true ~  a\n"),
        ("'cat; echo'", b"a\n"),
    ],
)
def test_only_the_placeholder_is_replaced(ours, command, printed):
    assert ours(f"each {command}", b"\na").stdout.encode() == printed


def test_the_first_job_starts_and_is_printed_before_stdin_ends(project):
    process = project.start("each", "echo", bufsize=0)
    for word in (b"one\n", b"two\n"):
        process.stdin.write(word)
        assert process.stdout.readline() == word
    assert project.finish(process).code == 0


@pytest.mark.slow
def test_more_items_than_one_read_holds_keep_their_order(sh):
    stdin = b"".join(b"%0200d\n" % number for number in range(1200))
    assert sh("ours each echo", stdin).stdout == stdin


def test_no_items_is_no_failure(sh):
    done = sh("ours each false")
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")


def test_head_ends_it_and_leaves_nothing_running(project, sh):
    job = "echo $$ >> pids; echo {}; test $CI_PARALLEL_SLOT = 0 -a {} = 1 || sleep 100"
    done = sh(f"seq 100000000 | ours each -j4 '{job}' | head -1; exit ${{PIPESTATUS[1]}}")
    assert (done.returncode, done.stdout, done.stderr) == (141, b"1\n", b"")
    assert not any(map(is_alive, project.pids()))


def test_two_at_once_in_one_directory_leave_nothing_behind(project, sh):
    job = "mkfifo ../{}.fifo 2>/dev/null || true"
    meet = f"echo 1 | ours each '{job}; echo hello > ../1.fifo' & echo 1 | ours each '{job}; cat ../1.fifo'"
    assert sh(f"{meet}; wait").stdout == b"hello\n"
    assert (os.listdir(project.path), os.listdir(project.env["TMPDIR"])) == ([], [])


def test_every_job_runs_and_its_stderr_is_printed_in_its_turn(sh):
    done = sh("ours each -j1 'echo {}; echo says {} $A_KEY >&2; test {} != b'", b"a\nb\nc\n")
    assert (done.returncode, done.stdout) == (1, b"a\nb\nc\n")
    lines = done.stderr.decode().splitlines()
    assert [line[:21] for line in lines[:4]] == [
        "says a",
        "says b",
        "failed    each[1] (b)",
        "says c",
    ]
    assert lines[4:] == ["failed    3 jobs: 2 completed, 1 failed"]


def test_a_failed_jobs_stderr_is_masked(sh):
    assert b"hunter2" not in sh("A_TOKEN=hunter2hunter2 ours all 'echo $A_TOKEN >&2; false'").stderr


def test_fail_fast_does_not_wait_for_stdin_to_end(project):
    process = project.start("each", "--fail-fast", "false", bufsize=0)
    process.stdin.write(b"a\n")
    assert process.wait(30) == project.finish(process).code == 1


def test_a_signal_does_not_either(project):
    process = project.start("each", "echo", bufsize=0)
    process.stdin.write(b"a\n")
    process.stdout.readline()
    process.send_signal(signal.SIGTERM)
    assert process.wait(30) == project.finish(process).code == 143


def test_a_retry_prints_only_its_own_stdout_and_is_named_as_flaky(sh):
    done = sh("ours all --retries 1 'echo try; test -e once || { touch once; false; }'")
    assert (done.returncode, done.stdout) == (0, b"try\n")
    assert done.stderr == b"flaky     1 job passed only on a retry: all/1\n"


def test_timeout(sh):
    assert b"timed out after 100ms" in sh("ours all --timeout 0.1 'sleep 100'").stderr


def test_all_runs_them_at_once_and_prints_in_order(sh):
    scripts = " ".join(
        f"'touch {n}; until test -e 6; do sleep 0.01; done; echo {n}'" for n in range(7)
    )
    assert sh(f"ours all {scripts}").stdout.split() == [b"%d" % n for n in range(7)]


def test_a_glob_and_a_file(project, sh):
    project.write("a.txt", "x\ny\n")
    assert (
        sh("ours each --glob '*.txt' echo; ours each --file a.txt echo").stdout == b"a.txt\nx\ny\n"
    )


@pytest.mark.parametrize(
    ("arguments", "code", "said"),
    [
        ("each --glob '*.c' echo", 1, "matches nothing"),
        ("each --file gone echo", 1, "cannot read items from gone"),
        ("each no-such-tool", 1, "not on PATH"),
        ("each -0 --file a echo", 2, "only one of"),
        ("each -j many echo", 2, "-j must be"),
        ("each --timeout soon echo", 2, "--timeout must be"),
        ("each echo \udcff", 2, "not UTF-8"),
        ("all true ''", 2, "empty"),
    ],
)
def test_what_goes_wrong_is_said(ours, arguments, code, said):
    ran = ours(arguments, b"a\n")
    assert (ran.code, said in ran.stderr) == (code, True), ran


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
@pytest.mark.parametrize(
    ("argument", "said"), [("--help", "No space left"), ("echo", "cannot write to stdout")]
)
def test_a_full_disk_for_stdout_is_said(sh, argument, said):
    done = sh(f"ours each {argument} > /dev/full", b"a\n")
    assert (done.returncode, said in done.stderr.decode()) == (1, True), done.stderr


@pytest.mark.parametrize(("option", "limit"), [("-j100", 100), ("-P 0", 256), ("", "auto")])
def test_the_limit(ours, option, limit):
    assert f"max_parallel: {limit}\n" in ours(f"each {option} --print-plan true").stdout
    assert ours(f"each {option} true", b"a").code == 0


def test_the_printed_plan_runs_the_same(project):
    project.write("plan.yml", project.cli("each", "--print-plan", "echo", "<{}>").stdout)
    ran = project.cli("run", "plan.yml", stdin=b"a\nb\n")
    kept = project.cli("each", "--output-dir", "kept", "echo", "<{}>", stdin=b"a\nb\n")
    assert ran["each"]["output"] == kept["each"]["output"] == ["<a>", "<b>"]


def test_no_profile_is_read_and_the_workflows_files_are_inherited(project, sh):
    project.write(".github/ci-parallel.yml", "broken: true")
    sh("GITHUB_OUTPUT=outputs ours all 'echo a=1 >> $GITHUB_OUTPUT'")
    assert (project / "outputs").read_text() == "a=1\n"


@pytest.mark.parametrize(
    ("command", "said"),
    [
        ("'cat # show'", "write {} where"),
        ("'wc -l;'", "write {} where"),
        ("'echo a && '", "write {} where"),
        ("echo ::: a b", "give the items on stdin"),
        ("convert {} {.}.png", "only placeholder"),
        ("echo {1}", "has no {1}; write {}"),
        ("cp {} out_{1/.}.txt", "has no {1/.}"),
        ("'echo \"{2}\"'", "has no {2}"),
        ("'echo {/}'", "only placeholder"),
        ("'echo {{ item }}'", "written {} here"),
        ("echo {{ item }}", "the item is written {} here"),
        ("sh -c 'echo {}'", "would run the item as code"),
        ("/bin/bash -ec 'echo {}'", "would run the item as code"),
    ],
)
def test_a_command_that_would_not_get_its_item_as_data_is_refused(ours, command, said):
    ran = ours(f"each {command}", b"a\n")
    assert (ran.code, ran.stdout, said in ran.stderr) == (2, "", True)


@pytest.mark.parametrize(
    ("command", "printed"),
    [
        ("""'echo $# "#" a#b \\;'""", b"0 # a#b ; echo a\n"),
        ("echo '[0-9]{3} a{2} \\d{1} ${1} @{1}'", b"[0-9]{3} a{2} \\d{1} ${1} @{1} echo a\n"),
        ("echo '{0} {1}'", b"{0} {1} echo a\n"),
        ("sh -c {}", b"a\n"),
        ("""sh -c 'echo "$1"' sh {}""", b"echo a\n"),
    ],
)
def test_a_command_that_only_looks_so_runs(ours, command, printed):
    assert ours(f"each {command}", b"echo a\n").stdout.encode() == printed


def test_output_that_comes_after_its_jobs_end_is_not_lost_in_silence(sh):
    done = sh(
        "ours all '(sleep 0.2; echo late; touch printed) &' 'until test -e printed; do sleep 0.1; done'"
    )
    assert b"end the script with `wait`" in done.stderr


@pytest.mark.parametrize(
    ("script", "code"),
    [
        *(
            (one, 2)
            for one in ("cd web", "set -o pipefail", 'export A="a;b"', "A=$(date -u)", ". x")
        ),
        *((one, 0) for one in ("cd . && true", "set -e; true", "A=1 true", "./x")),
    ],
)
def test_a_script_that_only_prepares_the_next_is_rejected(project, script, code):
    project.write("x", "#!/bin/sh").chmod(0o755)
    assert project.cli("all", script, "true").code == code


def test_a_passing_jobs_stderr_follows_its_stdout_and_is_masked(sh):
    first = "until test -e second; do sleep 0.01; done; echo 1; echo warns $A_TOKEN >&2"
    done = sh(f"A_TOKEN=s3cr3t-Value-91 ours all '{first}' 'echo 2; touch second' 2>&1")
    assert (done.returncode, done.stdout) == (0, b"1\nwarns ***\n2\n")
