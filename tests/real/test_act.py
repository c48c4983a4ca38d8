"""The two actions, under act with Docker."""

import asyncio
import base64
import json
import os
import re
import shutil
import subprocess
import uuid
import zipfile
from pathlib import Path

import pytest

from tests.support import migration, suites
from tests.support.browser import chromium, opened, serious_violations
from tests.support.documents import workflows
from tests.support.project import ROOT, wait_until
from tests.support.pull_request import PullRequest, finding, reviewing
from tests.support.server import in_turn, status

pytestmark = [
    pytest.mark.act,
    pytest.mark.skipif(
        not (shutil.which("act") and "ACT_ARTIFACTS" in os.environ),
        reason="needs Docker, and act set up to keep its artifacts in ACT_ARTIFACTS",
    ),
]
HERE = Path(__file__).parent
ACTION = [
    "action.yml",
    "Dockerfile",
    ".dockerignore",
    "pyproject.toml",
    "constraints.txt",
    "README.md",
]


class Act:
    def __init__(self, project, workflow, *options, event="push", **env):
        for name in ACTION:
            shutil.copy(ROOT / name, project.path)
        for name in ("ci_parallel", "host"):
            ignored = shutil.ignore_patterns("__pycache__")
            shutil.copytree(ROOT / name, project / name, ignore=ignored, dirs_exist_ok=True)
        if event == "push":
            project.commit()
        run_id = str(uuid.uuid4().int % 10**9)
        variables = [
            f"--env={name}={value}" for name, value in {**env, "GITHUB_RUN_ID": run_id}.items()
        ]
        command = ["act", event, "-W", HERE / "workflows" / workflow, *variables, *options]
        with (project.path.parent / "act.log").open("w+") as log:
            done = subprocess.run(command, cwd=project.path, stdout=log, stderr=log, timeout=400)
            log.seek(0)
            self.code, self.log = done.returncode, log.read()
        self.artifacts = sorted(Path(os.environ["ACT_ARTIFACTS"], run_id).glob("*/*.zip"))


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
    workflow = workflows()["README.md-2"].replace("OWNER/ci-parallel@v2", "./")
    (tmp_path / "readme.yml").write_text(workflow.replace("https://api.openai.com/v1", model.url))
    options = [
        f"--eventpath={env['GITHUB_EVENT_PATH']}",
        "--secret=MODEL_KEY=the-key",
        f"--secret=GITHUB_TOKEN={env['GITHUB_TOKEN']}",
        *(f"--env={name}={env[name]}" for name in ("GITHUB_API_URL", "GITHUB_REPOSITORY")),
    ]
    act = Act(project, tmp_path / "readme.yml", *options, event="pull_request")
    assert act.code == 0, act.log
    assert sorted(seen.prompt.splitlines()[-1] for seen in model.seen) == expected
    assert request.places == [("new-name.txt", 21)]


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
    statuses = []
    for path in act.artifacts:
        with zipfile.ZipFile(path) as archive:
            statuses.append(json.loads(archive.read("results.json"))["status"])
            assert (
                json.loads(archive.read("turn-log.jsonl").splitlines()[-1])["event"]
                == "run_finished"
            )
    assert sorted(statuses) == ["completed", "completed", "failed", "failed"]


def test_the_page_in_an_artifact_shows_the_failure_and_links_its_log(project):
    project.write("plan.yml", [{"id": "t", "for_each": ["a.py"], "run": "echo 1 failed; exit 1"}])
    (artifact,) = Act(project, "plain.yml").artifacts
    shutil.unpack_archive(artifact, project / "unpacked")
    with chromium() as browser, opened(browser, project / "unpacked/timeline.html") as page:
        shown = [page.inner_text(f"#details {part}").strip() for part in ("h2", ".output")]
        assert (shown, serious_violations(page)) == (["t[0] (a.py)", "1 failed"], [])
        link = page.locator("#details a").evaluate("(link) => link.href")
        assert link == (project / "unpacked/logs/t.0.log").as_uri()
    assert (project / "unpacked/logs/t.0.log").read_text() == "1 failed\n"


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
    workflow = (HERE / "workflows/plain.yml").read_text().replace("uses: ./", "uses: ./released")
    act = Act(project, project.write("../released.yml", workflow))
    assert (act.code, "ci-parallel, version" in act.log, "docker build" in act.log) == (
        0,
        True,
        False,
    ), act.log


def host_options():
    """What the host action needs here: its wheels, and a stand-in for the action that it uses."""
    (pinned,) = re.findall(r"actions/upload-artifact@\w+", (ROOT / "host/action.yml").read_text())
    options = [f"--local-repository={pinned}={HERE / 'stand-ins/upload-artifact'}"]
    if wheels := os.environ.get("WHEEL_DIRECTORY"):
        options += ["--env=PIP_NO_INDEX=1", f"--env=PIP_FIND_LINKS={wheels}"]
    return options


@pytest.mark.parametrize(("test", "code"), [("true", 0), ("false", 1)])
def test_the_readmes_first_workflow(project, tmp_path, test, code):
    (kept := tmp_path / "kept").mkdir()
    project.write(
        "Makefile", f"lint types:\n\t@echo $@ is clean\ntest:\n\t@sleep 1; {test}\n".encode()
    )
    text = workflows()["README.md-1"].replace("OWNER/ci-parallel/host@v2", "./host")
    # The stand-in for GitHub's Ubuntu has no make.
    workflow = project.write("../readme.yml", text.replace("ubuntu-latest", "self-hosted"))
    act = Act(project, workflow, *host_options(), STAND_IN_ARTIFACTS=kept)
    assert (act.code, "lint is clean" in act.log, "types is clean" in act.log) == (
        code,
        True,
        True,
    ), act.log
    (results,) = kept.glob("*/results.json")
    assert json.loads(results.read_text())["counts"]["completed"] == 3 - code


def test_the_host_action(project, tmp_path):
    (kept := tmp_path / "kept").mkdir()
    act = Act(project, "host.yml", *host_options(), STAND_IN_ARTIFACTS=kept)
    assert (act.code, 'saw {"a":"tool 3.10"} EXIT_CODE on' in act.log) == (0, True), act.log
    assert not shutil.which("uv") or "Installed ci-parallel with uv" in act.log
    assert sorted(
        json.loads(path.read_text())["status"] for path in kept.glob("*/results.json")
    ) == ["completed", "failed"]


def test_the_host_action_migrates_twelve_files(project, tmp_path):
    migration.prepare(project)
    project.write("plan.yml", migration.steps({"run": migration.AGENT}))
    (kept := tmp_path / "kept").mkdir()
    act = Act(project, "migrate.yml", *host_options(), KEPT=kept)
    assert act.code == 0, act.log
    assert migration.actual_files(kept) == migration.expected_files()
    assert "ci-parallel-results" not in (kept / "status").read_text()


def run_example(project, name):
    """On this machine, whose npm and Python tools it needs. Gives its artifacts."""
    # At the same path in each run, since the variable that holds it is in the key of a cached job.
    artifacts, cache = project.path.parent / "artifacts", project.path.parent / "cache"
    shutil.rmtree(artifacts, ignore_errors=True)
    artifacts.mkdir()
    cache.mkdir(exist_ok=True)
    text = (ROOT / "examples/workflows" / name).read_text()
    path = project.write("../example.yml", text.replace("OWNER/ci-parallel/host@v2", "./host"))
    options = [
        "--platform=ubuntu-latest=-self-hosted",
        f"--local-repository=actions/cache@v5={HERE / 'stand-ins/cache'}",
        f"--local-repository=actions/download-artifact@v8={HERE / 'stand-ins/download-artifact'}",
    ]
    kept = {"STAND_IN_ARTIFACTS": artifacts, "STAND_IN_CACHE": cache}
    act = Act(project, path, *host_options(), *options, **kept)
    assert act.code == 0, act.log
    return artifacts


def test_the_monorepos_workflow_runs_only_what_a_commit_affects(project):
    suites.write_monorepo(project)
    run_example(project, "monorepo.yml")
    project.write("packages/site/src/site.js", "changed")
    (results,) = run_example(project, "monorepo.yml").glob("*/results.json")
    assert json.loads(results.read_text())["cached_count"] == 4


def test_the_timed_shards_workflow_gives_the_slowest_test_a_shard_of_its_own(project):
    suites.write_test_suite(project)
    run_example(project, "timed-shards.yml")
    artifacts = run_example(project, "timed-shards.yml")
    shards = [json.loads(path.read_text()) for path in artifacts.glob("*-shard-*/results.json")]
    items = [[one["item"] for one in shard["steps"]["tests"]["results"]] for shard in shards]
    (report,) = artifacts.glob("*/artifacts/junit.xml")
    assert (["tests/test_a.py"] in items, report.read_text().count("<testcase")) == (True, 4)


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


def test_the_artifacts_of_a_matrix_merge(project):
    project.write(
        "plan.yml",
        """
        - {id: each, for_each: {range: 10}, shard: true, run: "echo {{ item * 2 }}"}
        - {id: total, run: "echo {{ step.each.output | map('int') | sum }}"}
    """,
    )
    act = Act(project, "shards.yml")
    assert act.code == 0, act.log
    for path in act.artifacts:
        shutil.unpack_archive(path, project / "shards" / path.stem)
    ran = project.cli("merge", "plan.yml", "shards")
    assert (ran["each"]["output"], ran["total"]["response"]) == (
        [str(2 * n) for n in range(10)],
        "90",
    )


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
    linted = subprocess.run(["actionlint", "-oneline", *paths], capture_output=True, text=True)
    assert linted.returncode == 0, linted.stdout


def test_no_secret_of_the_workflow_is_in_an_artifact(project, tmp_path):
    # Neither their names nor their shapes give them away.
    names = ("OF_WORKFLOW", "OF_JOB", "OF_STEP", "IN_INPUTS", "IN_SCRIPT")
    secrets = dict(zip(names, ("quokka", "wombat", "numbat-7", "echidna", "potoroo"), strict=True))
    workflow = project.write(
        ".github/workflows/ci.yml", (HERE / "workflows/secrets.yml").read_text()
    )
    (kept := tmp_path / "kept").mkdir()
    options = [f"--secret={name}={value}" for name, value in secrets.items()]
    act = Act(project, workflow, *host_options(), *options, STAND_IN_ARTIFACTS=kept)
    assert act.code == 0, act.log
    (archive,) = act.artifacts
    shutil.unpack_archive(archive, kept / "container")
    container, host = sorted(kept.iterdir(), key=lambda path: path.name != "container")

    texts = [path.read_text() for path in kept.rglob("*") if path.is_file()]
    forms = [*secrets.values(), base64.b64encode(b"numbat-7\n").decode()]
    assert [form for form in forms if any(form in text for text in texts)] == []
    assert (container / "artifacts/kept.txt").read_text() == "*** db://***/app *** *** ***\n"
    assert (host / "logs/all.1.log").read_text() == "*** db://***/app *** ***\n"
    for log in (container / "logs/plain.log", host / "logs/all.2.log"):
        assert log.read_text() == "postgres is postgres\n"
