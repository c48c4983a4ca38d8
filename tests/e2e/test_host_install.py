"""The host action's launcher and installer, with one dependency in a directory of wheels."""

import io
import json
import shutil
import signal
import subprocess
import zipfile

import pytest

from tests.support.project import ROOT, is_alive, wait_until

WHEEL = "needed-1-py3-none-any.whl"
RECORDING_UV = """
    #!/usr/bin/env python3
    import json, os, sys
    json.dump({**os.environ, "argv": sys.argv}, open(os.environ["HOME"] + "/uv.json", "w"))
    sys.exit(int(os.environ.get("UV_EXITS", 0)))
"""
# Takes the package's place behind the launcher.
RECORDING_MAIN = """
    import json, os, signal, sys, time
    json.dump({**os.environ, "argv": sys.argv[1:]}, open("main.json", "w"))
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, frame: sys.exit(40 + number))
    print(os.getpid(), file=open("pids", "w"), flush=True)
    time.sleep(int(os.environ.get("SLEEP", 0)))
    print("x" * 1_000_000)
    sys.exit(3)
"""
NODE = shutil.which("node")


def wheel():
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        archive.writestr("needed.py", "")
        archive.writestr(
            "needed-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: needed\nVersion: 1\n"
        )
        archive.writestr("needed-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        archive.writestr("needed-1.dist-info/RECORD", "")
    return data.getvalue()


@pytest.fixture
def action(project):
    shutil.copytree(ROOT / "host", project / "action/host")
    project.write("action/ci_parallel/__init__.py", "")
    project.write("action/constraints.txt", "needed==1")
    project.write("bin/uv", RECORDING_UV).chmod(0o755)
    project.env["PATH"] = f"{project / 'bin'}:{project.env['PATH']}"


@pytest.fixture
def install(project, action):
    def run(**env):
        command = ["bash", "action/host/install.sh", project / "environment"]
        env = project.env | env
        return subprocess.run(command, cwd=project.path, env=env, capture_output=True, text=True)

    return run


def can_import(project, names):
    python = project / "environment/bin/python"
    return subprocess.run([python, "-I", "-c", f"import {names}"]).returncode == 0


def test_a_uv_that_is_there_gets_pips_index_and_certificates(project, install):
    settings = (
        "[global]\nindex-url = http://a.invalid\ncert = /ca.pem\n[install]\nfind-links =\n /x\n /y"
    )
    env = {"PIP_CONFIG_FILE": str(project.write("pip.conf", settings)), "PIP_NO_INDEX": "1"}
    assert "with uv" in install(**env, PIP_INDEX_URL="http://b.invalid").stdout
    seen = json.loads((project / "uv.json").read_text())
    assert (seen["UV_INDEX_URL"], seen["SSL_CERT_FILE"]) == ("http://b.invalid", "/ca.pem")
    assert (seen["UV_FIND_LINKS"], seen["argv"][-1]) == ("/x,/y", "--no-index")
    assert can_import(project, "ci_parallel")


def test_uvs_own_settings_win(project, install):
    install(PIP_INDEX_URL="http://a.invalid", UV_INDEX_URL="http://b.invalid")
    assert json.loads((project / "uv.json").read_text())["UV_INDEX_URL"] == "http://b.invalid"


def test_a_second_use_installs_nothing(project, install):
    assert ("Installed" in install().stdout, install().stdout) == (True, "")


@pytest.mark.slow
def test_if_uv_fails_pip_installs_from_where_the_user_says(project, install):
    project.write(f"wheels/{WHEEL}", wheel())
    done = install(UV_EXITS="1", PIP_NO_INDEX="1", PIP_FIND_LINKS=str(project / "wheels"))
    assert ("with pip" in done.stdout, can_import(project, "ci_parallel, needed")) == (True, True)


@pytest.mark.slow
def test_if_pip_fails_too_the_step_fails_and_says_so(project, install):
    done = install(UV_EXITS="1", PIP_NO_INDEX="1")
    assert (done.returncode, "::error::" in done.stderr) == (1, True)
    assert not (project / "environment/installed").exists()


def test_only_wheels_are_installed(project, install):
    install()
    assert "--only-binary :all:" in " ".join(json.loads((project / "uv.json").read_text())["argv"])


def test_the_next_python_is_tried_where_the_jobs_own_has_no_wheels(project, install):
    script = (
        '#!/bin/sh\ncase $2 in -c) echo "PyPy 3.11 on x86_64" ;; *) echo >> tries; exit 1 ;; esac'
    )
    for name in ("python3", "python3.11"):
        project.write(f"bin/{name}", script).chmod(0o755)
    project.write("bin/uv", "#!/bin/sh")
    done = install()
    assert (done.returncode, "::error::" in done.stderr) == (0, False)
    assert "could not be installed for PyPy 3.11" in done.stderr
    assert ((project / "tries").read_text(), can_import(project, "ci_parallel")) == ("\n", True)


@pytest.fixture
def launch(project, action):
    if not NODE:
        pytest.skip("needs node")
    project.write("action/ci_parallel/__main__.py", RECORDING_MAIN)

    def start(*options, **env):
        process = subprocess.Popen(
            [NODE, *options, "action/host/main.js"],
            cwd=project.path,
            env=project.env | {"RUNNER_TEMP": str(project.path)} | env,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        project.started.append(process)
        return process

    return start


def skip_without_execve():
    if subprocess.run([NODE, "-e", "process.exit(process.execve ? 0 : 1)"]).returncode:
        pytest.skip("needs node 22.15 or later")


@pytest.fixture(params=["execve", "child"])
def node_options(request, project, launch):
    """Makes the launcher start Python in each of its two ways."""
    if request.param == "execve":
        skip_without_execve()
        return []
    return ["--require", project.write("old-node.cjs", "delete process.execve")]


def test_python_gets_the_tokens_and_inputs_and_the_installer_does_not(
    project, launch, node_options
):
    private = {
        "ACTIONS_RUNTIME_TOKEN": "the-token",
        "ACTIONS_RESULTS_URL": "http://results.invalid",
        "ACTIONS_ID_TOKEN_REQUEST_TOKEN": "the-id-token",
        "INPUT_MAX-PARALLEL": "3",
        "INPUT_PLAN": "- run: echo é\n- run: 'true'",
    }
    process = launch(*node_options, **private, PIP_INDEX_URL="http://index.invalid")
    stdout, stderr = process.communicate()
    assert (process.returncode, stdout.count("x"), stderr) == (3, 1_000_000, "")
    main, uv = (json.loads((project / f"{name}.json").read_text()) for name in ("main", "uv"))
    assert main["argv"] == ["action", "--host"]
    assert {name: main.get(name) for name in private} == private
    assert (uv.keys() & private.keys(), uv["UV_INDEX_URL"]) == (set(), "http://index.invalid")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_cancel_reaches_python_which_decides_the_exit_code(project, launch, node_options, number):
    process = launch(*node_options, SLEEP="600")
    project.pids()
    process.send_signal(number)
    process.communicate(timeout=30)
    assert process.returncode == 40 + number


def test_python_takes_the_launchers_place_so_that_a_kill_leaves_nothing(project, launch):
    skip_without_execve()
    process = launch(SLEEP="600")
    assert project.pids() == [process.pid]


def test_a_cancel_ends_the_installer_and_starts_no_plan(project, launch):
    project.write("bin/uv", '#!/bin/sh\necho $$ $PPID > "$HOME/pids"; exec sleep 600')
    process = launch()
    pids = project.pids(count=2)
    process.send_signal(signal.SIGINT)
    process.communicate(timeout=30)
    wait_until(lambda: not any(map(is_alive, pids)))
    assert (process.returncode, (project / "main.json").exists()) == (130, False)


@pytest.mark.parametrize(
    ("programs", "reason"),
    [([], "it needs bash on the path"), (["bash", "dirname"], "needs Python 3.11 or later")],
)
def test_a_missing_program_is_an_error_that_names_it(project, launch, programs, reason):
    for name in programs:
        (project / "bin" / name).symlink_to(shutil.which(name))
    process = launch(PATH=str(project / "bin"))
    (line,) = process.communicate()[1].splitlines()
    assert (process.returncode, line.startswith("::error::"), reason in line) == (1, True, True)
