"""The rolling deploy, the check of pages, and the tests against a background server."""

import asyncio
import shutil
import signal
import socket
import sys

import pytest

from tests.support.project import ROOT, wait_until
from tests.support.server import status

HOSTS = [f"web-{number}" for number in range(1, 11)]
# The sixth host does `trouble` once the two before it are under way. Those finish only after it.
DEPLOY = """
    #!/bin/sh
    echo half > state/$1
    case $1 in
      web-5|web-7) until test -e troubled; do sleep 0.01; done; sleep 0.5; $AFTERWARDS ;;
      web-6) until test -e state/web-7; do sleep 0.01; done; touch troubled; $TROUBLE ;;
    esac
    echo new > state/$1
"""


@pytest.fixture(autouse=True)
def _examples(project):
    shutil.copytree(ROOT / "examples", project / "examples")


@pytest.fixture
def deploy(project):
    project.write("hosts.txt", "\n".join(HOSTS[1:]))
    project.write("deploy", DEPLOY).chmod(0o755)
    project.write("rollback", '#!/bin/sh\necho "$(cat state/$1), rolled back" > state/$1').chmod(
        0o755
    )
    (project / "state").mkdir()

    def start(trouble, afterwards="true", timeout="30m"):
        plan = (project / "examples/rolling-deploy.yml").read_text() + f"timeout: {timeout}"
        return project.launch(plan, env={"TROUBLE": trouble, "AFTERWARDS": afterwards})

    return start


def states_of(project):
    files = [project / "state" / host for host in HOSTS]
    return [file.read_text().strip() if file.exists() else "untouched" for file in files]


def test_a_deploy_that_passes_rolls_nothing_back(project, deploy):
    assert project.finish(deploy("true")).code == 0
    assert states_of(project) == ["new"] * 10


def test_after_a_failure_the_running_hosts_finish_and_those_that_started_are_rolled_back(
    project, deploy
):
    assert project.finish(deploy("exit 1")).code == 1
    done, half = "new, rolled back", "half, rolled back"
    assert states_of(project) == [done] * 5 + [half, done] + ["untouched"] * 3


@pytest.mark.parametrize(("timeout", "code"), [("30m", 143), ("4s", 1)])
def test_after_a_signal_or_the_timeout_those_that_started_are_rolled_back(
    project, deploy, timeout, code
):
    process = deploy("sleep 100", "sleep 100", timeout)
    wait_until((project / "troubled").exists)
    if code == 143:
        process.send_signal(signal.SIGTERM)
    assert project.finish(process).code == code
    expected = ["new, rolled back"] * 4 + ["half, rolled back"] * 3 + ["untouched"] * 3
    assert states_of(project) == expected


def test_pages_with_the_wrong_status_text_or_latency_are_named(project, serve):
    async def site(seen):
        await asyncio.sleep(0.3 * (seen.path == "/slow"))
        return status(404) if seen.path in ("/gone", "/lost") else "ok"

    rows = "/lost,200,,2000\n/other,200,Welcome,2000\n/slow,200,ok,100\n"
    project.write("pages.csv", (project / "examples/pages.csv").read_text() + rows)
    inputs = ["--input", f"site={serve(site).url}", "--input", "pages=pages.csv"]
    ran = project.cli("run", "examples/check-pages.yml", *inputs)
    assert (ran.code, ran.results["outputs"]) == (1, {"broken": ["/lost", "/other", "/slow"]})


def test_the_tests_reach_the_server_and_it_is_stopped_afterwards(project):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    fetch = "urllib.request.urlopen(os.environ['SITE'] + '/pages.csv').read()"
    project.write(
        "tests/test_site.py", f"import os, urllib.request\ndef test_it(): assert b'path' in {fetch}"
    )
    project.write("bin/pytest", f'#!/bin/sh\nexec {sys.executable} -m pytest "$@"').chmod(0o755)
    env = {"PATH": f"{project / 'bin'}:{project.env['PATH']}"}
    ran = project.cli("run", "examples/server-and-tests.yml", "--input", f"port={port}", env=env)
    assert (ran.code, "1 passed" in ran["tests"]["response"]) == (0, True), ran
    with socket.socket() as client:
        assert client.connect_ex(("127.0.0.1", port)) != 0


def test_sharded_tests_fail_if_there_are_none(project):
    assert project.cli("run", "examples/sharded-tests.yml").error.startswith("ITEMS_ERROR")
