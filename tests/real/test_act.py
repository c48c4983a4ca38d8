"""The two actions, under act with Docker."""

import asyncio
import base64
import json
import os
import re
import shutil
import signal
import subprocess
import uuid

import pytest

from tests.support import migration
from tests.support.act import NEEDS_ACT, WORKFLOWS, Act
from tests.support.browser import chromium, opened, serious_violations
from tests.support.documents import workflows
from tests.support.project import ROOT, is_alive, wait_until
from tests.support.pull_request import PullRequest, finding, reviewing
from tests.support.server import in_turn, status

pytestmark = NEEDS_ACT


def test_a_plan_fans_out_and_a_later_job_builds_its_matrix_from_the_result(project, serve):
    async def measure(seen):
        while server.peak < 4:
            await asyncio.sleep(0.01)
        await asyncio.sleep(0.1)
        return {"name": seen.path, "size": len(seen.body)}

    server = serve(measure)
    for size in range(1, 7):
        project.write(f"data/{size}.txt", "x" * size)
    act = Act(project, "fan-out.yml", SERVICE=server.url)
    assert act.code == 0, act.log
    assert (server.peak, [f"checked /data/{size}.txt" in act.log for size in range(1, 7)]) == (
        4,
        [True] * 6,
    )


def test_the_readmes_workflow_reviews_an_awkward_change(project, serve, tmp_path):
    model = serve(reviewing({"new-name.txt": [finding(21, "a bug\n::error::forged")]}))
    expected = project.commit_an_awkward_change()
    request = PullRequest(project, base="origin/main")
    env = request.environment(serve(request).url)
    workflow = workflows()["README.md-4"].replace("OWNER/ci-parallel@v2", "./")
    (tmp_path / "readme.yml").write_text(workflow)
    options = [
        f"--eventpath={env['GITHUB_EVENT_PATH']}",
        "--secret=OPENAI_API_KEY=the-key",
        f"--env=OPENAI_BASE_URL={model.url}",
        f"--secret=GITHUB_TOKEN={env['GITHUB_TOKEN']}",
        *(f"--env={name}={env[name]}" for name in ("GITHUB_API_URL", "GITHUB_REPOSITORY")),
    ]
    act = Act(project, tmp_path / "readme.yml", *options, event="pull_request")
    assert act.code == 0, act.log
    assert sorted(seen.prompt.splitlines()[-1] for seen in model.seen) == expected
    assert request.places == [("new-name.txt", 21)]
    (artifact,) = act.artifacts
    with chromium() as browser, opened(browser, artifact / "timeline.html") as page:
        assert re.search(r"completed · [\d,]+ tokens in", page.inner_text("#figures"))
        page.locator(".row").last.click()
        assert "warning new-name.txt:21: a bug" in page.inner_text("#details")
        page.fill("#search", "new-name.txt")
        link = page.locator("#details a").get_attribute("href")
        assert (
            "one more" in page.inner_text("#details"),
            "a bug" in (artifact / link).read_text(),
        ) == (True, True)


def test_three_commands_need_only_run_and_a_live_line_comes_before_its_job_ends(project, serve):
    log = project.path.parent / "act.log"
    server = serve(lambda seen: status(200 if "| first-1" in log.read_text() else 503))
    act = Act(project, "everyday.yml", SERVICE=server.url)
    assert (act.code, set(re.findall(r"\| said-(\d)", act.log))) == (0, set("123")), act.log


def test_failures_hostile_replies_and_artifacts(project, serve):
    server = serve(in_turn("ok ##[error]x\n::set-output name=status::hacked\n::error::forged"))
    act = Act(project, "failing.yml", SERVICE=server.url)
    assert (act.code, act.log.count('saw completed failure ["a[0]","a[1]"]')) == (1, 2), act.log
    # act writes what it obeys after a symbol, and what a step merely prints after a bar.
    obeyed = re.findall(r"^\[[^]]*\] +[^|\s]+ +(::.*)", act.log, re.MULTILINE)
    assert "::set-output:: status=completed" in obeyed
    assert not [line for line in obeyed if "status=hacked" in line or line.startswith("::error::")]
    assert "##[error]x" not in act.log
    for path in act.artifacts:
        last_line = (path / "turn-log.jsonl").read_text().splitlines()[-1]
        assert json.loads(last_line)["event"] == "run_finished"
    statuses = [results["status"] for results in act.results]
    assert sorted(statuses) == ["completed", "completed", "failed", "failed"]


def test_the_page_in_an_artifact_shows_the_failure_and_links_its_log(project):
    project.write("plan.yml", [{"id": "t", "for_each": ["a.py"], "run": "echo 1 failed; exit 1"}])
    (artifact,) = Act(project, "plain.yml").artifacts
    with chromium() as browser, opened(browser, artifact / "timeline.html") as page:
        shown = [page.inner_text(f"#details {part}").strip() for part in ("h2", ".output")]
        assert (shown, serious_violations(page)) == (["t[0] (a.py)", "1 failed"], [])
        link = page.locator("#details a").evaluate("(link) => link.href")
        assert link == (artifact / "logs/t.0.log").as_uri()
    assert (artifact / "logs/t.0.log").read_text() == "1 failed\n"


def test_a_released_tree_runs_its_image_and_builds_nothing(project):
    for name in ("scripts/release", "action.yml", "ci_parallel/__init__.py"):
        (project / name).parent.mkdir(exist_ok=True)
        shutil.copy(ROOT / name, project / name)
    project.write(".gitconfig", "[user]\nname = test\nemail = test@example.com")
    project.commit()
    # An image has a digest only once it is pushed, so a local tag stands in.
    tag = ["scripts/release", "tag", "ci-parallel:test"]
    subprocess.run(tag, cwd=project.path, env=project.env, check=True)
    project.git("clone", "-q", "--branch=v2", ".", "released")
    shutil.rmtree(project / "released/.git")
    project.write("plan.yml", [{"run": "ci-parallel --version"}])
    workflow = (WORKFLOWS / "plain.yml").read_text().replace("uses: ./", "uses: ./released")
    act = Act(project, project.write("../released.yml", workflow))
    assert (act.code, "ci-parallel, version" in act.log, "docker build" in act.log) == (
        0,
        True,
        False,
    ), act.log


@pytest.mark.parametrize(("test", "code"), [("true", 0), ("false", 1)])
def test_the_readmes_first_workflow(project, test, code):
    project.write(
        "Makefile", f"lint types:\n\t@echo $@ is clean\ntest:\n\t@sleep 1; {test}\n".encode()
    )
    text = workflows()["README.md-1"].replace("OWNER/ci-parallel/host@v2", "./host")
    # The stand-in for GitHub's Ubuntu has no make.
    workflow = project.write("../readme.yml", text.replace("ubuntu-latest", "self-hosted"))
    act = Act(project, workflow)
    assert (act.code, "lint is clean" in act.log, "types is clean" in act.log) == (
        code,
        True,
        True,
    ), act.log
    (results,) = act.results
    assert results["counts"]["completed"] == 3 - code


def test_the_host_action(project):
    act = Act(project, "host.yml")
    assert (act.code, 'saw {"a":"tool 3.10"} EXIT_CODE on' in act.log) == (0, True), act.log
    assert not shutil.which("uv") or "Installed ci-parallel with uv" in act.log
    assert sorted(results["status"] for results in act.results) == ["completed", "failed"]


def test_the_service_token_reaches_neither_the_installer_nor_a_job(project, serve):
    server = serve(in_turn("ok"))
    act = Act(project, "tokens.yml", SERVICE=server.url)
    assert (act.code, len(act.artifacts)) == (0, 2), act.log
    variables = {seen.path: seen.body.decode() for seen in server.seen}
    assert variables.keys() == {"/step", "/installer", "/host-job", "/container-job"}
    # Each step has a token of its own, and all start with the same header.
    (header,) = re.findall(r"^ACTIONS_RUNTIME_TOKEN=([^.]+)", variables["/step"], re.MULTILINE)
    assert [path for path, text in variables.items() if header in text] == ["/step"]
    assert not re.findall(r"^(?:ACTIONS|INPUT)_.*", variables["/installer"], re.MULTILINE)


def described(pid, column):
    command = ["ps", "-o", f"{column}=", "-p", str(pid)]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


def test_after_a_cancel_the_host_action_leaves_its_results_and_its_artifact(project, serve):
    pids = []

    # act cancels with SIGKILL, so the test does what GitHub does: it interrupts the entry process.
    def interrupt(seen):
        pids.append(int(seen.path.removeprefix("/")))
        while described(parent := int(described(pids[-1], "ppid")), "comm") != "act":
            pids.append(parent)
        os.kill(pids[-1], signal.SIGINT)
        return "ok"

    act = Act(project, "cancel.yml", SERVICE=serve(interrupt).url)
    assert (act.code, "saw cancelled" in act.log) == (1, True), act.log
    (results,) = act.results
    assert (results["counts"]["completed"], results["counts"]["cancelled"]) == (1, 1)
    assert [pid for pid in pids if is_alive(pid)] == []


def test_the_host_action_migrates_twelve_files(project, tmp_path):
    migration.prepare(project)
    project.write("plan.yml", migration.steps({"run": migration.AGENT}))
    (kept := tmp_path / "kept").mkdir()
    act = Act(project, "migrate.yml", KEPT=kept)
    assert act.code == 0, act.log
    assert migration.actual_files(kept) == migration.expected_files()
    assert "ci-parallel-results" not in (kept / "status").read_text()


def test_the_container_applies_and_commits_in_another_users_checkout(project):
    migration.prepare(project)
    steps = migration.steps({"run": migration.AGENT})
    steps[1]["apply"]["commit"] = "Migrate {{ item }}"
    project.write("plan.yml", steps)
    subprocess.run(["chown", "-R", "1001:1001", project.path], check=True)
    mount = ["--network", "none", "-v", f"{project.path}:/w", "-w", "/w"]
    variables = ["-e", "INPUT_PLAN=plan.yml", "-e", "GITHUB_WORKSPACE=/w"]
    subprocess.run(["docker", "run", "--rm", *mount, *variables, "ci-parallel:test"], check=True)
    assert migration.actual_files(project.path) == migration.expected_files()
    assert [path for path in project.path.rglob("*") if path.lstat().st_uid != 1001] == []


@pytest.mark.parametrize(("name", "code"), [("INT", 130), ("TERM", 143)])
def test_a_signal_to_the_container(project, name, code):
    project.write(
        "plan.yml",
        "[{for_each: [1, 2, 3, 4], max_parallel: 2, run: 'echo $PPID >> pids; sleep 600'}]",
    )
    container = f"ci-parallel-test-{uuid.uuid4().hex}"
    options = [
        "--rm",
        "--name",
        container,
        "--network",
        "none",
        "-v",
        f"{project.path}:/w",
        "-w",
        "/w",
        "-e",
        "INPUT_PLAN=plan.yml",
    ]
    process = subprocess.Popen(
        ["docker", "run", *options, "ci-parallel:test"], stderr=subprocess.PIPE
    )
    project.started.append(process)
    assert project.pids(count=2) == [1, 1]
    subprocess.run(["docker", "kill", "--signal", name, container], check=True, capture_output=True)
    assert project.finish(process).code == code
    (results,) = wait_until(lambda: list(project.path.rglob("results.json")))
    assert json.loads(results.read_text())["counts"]["cancelled"] == 4


def test_actionlint_accepts_every_workflow(project):
    if not shutil.which("actionlint"):
        pytest.skip("needs actionlint")
    paths = [
        project.write(f"{number}.yml", text) for number, text in enumerate(workflows().values())
    ]
    # In the repository, it also checks the inputs of our actions and of the reusable workflow.
    paths += ROOT.glob(".github/workflows/*.yml")
    linted = subprocess.run(["actionlint", "-oneline", *paths], capture_output=True, text=True)
    assert linted.returncode == 0, linted.stdout


def test_no_secret_of_the_workflow_is_in_an_artifact(project):
    # Neither their names nor their shapes give them away.
    names = ("OF_WORKFLOW", "OF_JOB", "OF_STEP", "IN_INPUTS", "IN_SCRIPT")
    secrets = dict(zip(names, ("quokka", "wombat", "numbat-7", "echidna", "potoroo"), strict=True))
    workflow = project.write(".github/workflows/ci.yml", (WORKFLOWS / "secrets.yml").read_text())
    options = [f"--secret={name}={value}" for name, value in secrets.items()]
    act = Act(project, workflow, *options)
    assert act.code == 0, act.log
    container, host = act.artifacts

    texts = [path.read_text() for path in container.parent.rglob("*") if path.is_file()]
    forms = [*secrets.values(), base64.b64encode(b"numbat-7\n").decode()]
    assert [form for form in forms if any(form in text for text in texts)] == []
    assert (container / "artifacts/kept.txt").read_text() == "*** db://***/app *** *** ***\n"
    assert (host / "logs/all.1.log").read_text() == "*** db://***/app *** ***\n"
    for log in (container / "logs/plain.log", host / "logs/all.2.log"):
        assert log.read_text() == "postgres is postgres\n"
