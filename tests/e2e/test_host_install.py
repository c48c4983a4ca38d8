"""The host action's installer, with one dependency in a directory of wheels."""

import io
import json
import shutil
import subprocess
import zipfile

import pytest

from ci_parallel.system.process.command_files import parse_pairs
from tests.support.project import ROOT

WHEEL = "needed-1-py3-none-any.whl"
RECORDING_UV = """
    #!/usr/bin/env python3
    import json, os, sys
    json.dump({**os.environ, "argv": sys.argv}, open(os.environ["HOME"] + "/uv.json", "w"))
    sys.exit(int(os.environ.get("UV_EXITS", 0)))
"""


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
def install(project):
    shutil.copytree(ROOT / "host", project / "action/host")
    project.write("action/ci_parallel/__init__.py", "")
    project.write("action/constraints.txt", "needed==1")
    project.write("bin/uv", RECORDING_UV).chmod(0o755)

    def run(**env):
        env = project.env | env | {"RUNNER_TEMP": str(project.path), "GITHUB_OUTPUT": "output"}
        env["PATH"] = f"{project / 'bin'}:{env['PATH']}"
        command = ["bash", "action/host/install.sh"]
        return subprocess.run(command, cwd=project.path, env=env, capture_output=True, text=True)

    return run


def can_import(project, names):
    python = parse_pairs((project / "output").read_text())["python"]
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
    assert (done.returncode, "::error::" in done.stderr, (project / "output").exists()) == (
        1,
        True,
        False,
    )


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
