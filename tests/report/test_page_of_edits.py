"""The page of runs with rounds, patches, replies and odd items, in a real browser."""

import re
import shutil
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest

from tests.report.test_page import click, labels, page_of, title
from tests.support.browser import PHONE, chromium, opened, serious_violations
from tests.support.github import Step
from tests.support.project import wait_until
from tests.support.server import completion, in_turn, status

pytestmark = pytest.mark.browser


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


def statuses(page):
    return [row.get_attribute("aria-label") for row in page.locator(".row").all()]


def test_a_resumed_run_has_its_own_times(browser, project):
    project.commit()
    steps = [{"id": "edit", "run": "echo > {{ item }}"}]
    plan = [{"id": "fix", "for_each": ["a", "b"], "worktree": True, "steps": steps}]
    log = project.run(plan).directory / "turn-log.jsonl"
    log.write_text(re.sub(r'"\d{4}(-\d\d-\d\dT)', r'"2020\1', log.read_text()))
    ran = project.run(plan, "--resume", "ci-parallel-results")
    with opened(browser, page_of(project)) as page:
        assert (
            page.inner_text("#figures").split(" · ")[0]
            == re.search(r"(in \S+); 2 jobs", ran.stderr)[1]
        )
        assert (page.evaluate("run.seconds") < 60, "queued" in click(page, "fix[1]")) == (
            True,
            False,
        )
        assert statuses(page)[0].endswith("completed, reused")


@pytest.mark.parametrize("body", [{"run": "echo > x"}, {"steps": [{"run": "echo > x"}]}])
@pytest.mark.parametrize(
    ("keys", "why"),
    [
        ({"worktree": {"allow": "y"}}, "PATCH_REFUSED"),
        ({"worktree": {"require_changes": True}, "working_directory": "ignored"}, "NO_CHANGES"),
        ({"rounds": {"max": 2, "until": "round.index == 1"}}, "UNTIL_NOT_MET"),
    ],
)
def test_a_rejected_round_says_why(browser, project, body, keys, why):
    project.write(".gitignore", "ignored/x")
    project.write("ignored/keep", "")
    project.commit()
    ran = project.run([{"id": "fix", "rounds": 2, **body, **keys}])
    rejected = next(event for event in ran.events if event["event"] == "round_rejected")
    assert (rejected["key"], rejected["error"]["code"]) == ("fix@0", why)
    assert f"rejected  fix@0: {rejected['error']['message'][:15]}" in ran.stderr
    assert re.search(r"fix@0 .*\| rejected", project.cli("log", "ci-parallel-results").stdout)
    with opened(browser, page_of(project)) as page:
        page.select_option("#only", "rejected")
        assert (title(page), f"Rejected\n{why}" in page.inner_text("#details")) == ("fix@0", True)
        assert serious_violations(page) == []


def test_the_header_has_the_logs_figures_and_the_filters_agree(browser, project, serve):
    free = {"type": "openai", "url": serve(lambda seen: completion("ok")).url, "model": "m"}
    steps = [{"runner": name, "prompt": "hi", "resume": False} for name in ("free", "priced")]
    steps += [{"for_each": [1, 2, 3], "rounds": 2, "run": "exit 1", "tolerate": "all"}]
    plan = {
        "runners": {"free": free, "priced": {**free, "price": {"input": 1e3, "output": 0}}},
        "steps": steps,
    }
    project.run(plan)
    figures = re.search(
        r"completed (in .*)\nresults", project.run(plan, "--resume", "ci-parallel-results").stderr
    )[1]
    assert re.search(
        r"3 failed \(3 tolerated\); 2 reused;.*what has no price \(in this run: nothing", figures
    )
    with opened(browser, page_of(project)) as page:
        assert page.inner_text("#figures").startswith(figures.replace("; ", " · "))
        for name, count in {"completed": 2, "failed": 3, "tolerated": 3, "reused": 2}.items():
            page.select_option("#only", name)
            assert page.inner_text("#shown").startswith(f"{count} of 5 jobs")


@pytest.mark.parametrize("tolerate", [0, 1])
def test_each_patch_has_a_row_and_only_an_earlier_check_was_tried_again(browser, project, tolerate):
    project.commit()
    fix = {"id": "fix", "for_each": list("abcd"), "worktree": True, "run": "echo > {{ item }}"}
    project.run(
        [fix, {"id": "all", "apply": {"from": "fix", "check": "test ! -e d"}, "tolerate": tolerate}]
    )
    with opened(browser, page_of(project)) as page:
        page.fill("#search", "all[")
        fates = [label.rpartition(", ")[2] for label in statuses(page)]
        assert fates == ["applied" if tolerate else "skipped"] * 3 + ["left out"]
        page.fill("#search", "all@")
        assert "superseded" not in statuses(page)[-1]


def test_a_killed_runs_jobs_in_flight(browser, project, serve):
    busy = serve(lambda seen: status(503, Retry_After=100))
    jobs = [{"id": "a", "run": "echo one\nsleep 600"}, {"id": "c", "http": busy.url}]
    jobs += [{"id": "b", "run": "echo first try; exit 1", "retries": 1}]
    process = project.launch([{"parallel": jobs}])
    log = project / "ci-parallel-results/turn-log.jsonl"
    wait_until(lambda: log.exists() and log.read_text().count("step_retrying") == 2)
    project.close()
    assert process.returncode == -9
    # The kill may have come after the second attempt.
    lines = log.read_text().splitlines(keepends=True)
    log.write_text("".join(line for line in lines if "step_failed" not in line))
    project.write("ci-parallel-results/logs/step_1.b.log", "first try\n")
    (project / "ci-parallel-results/heartbeat.json").unlink(missing_ok=True)
    with opened(browser, page_of(project)) as page:
        details = click(page, "step_1/a")
        assert ("queued" in details, "echo one\nsleep 600" in details) == (False, True)
        assert "waiting to retry" in click(page, "step_1/b")
        assert page.locator("#details .output").all_text_contents() == ["first try\n"]
        assert page.locator("#details details .output").count() == 1


LOOP = [
    {
        "id": "t",
        "for_each": {"range": 60},
        "max_parallel": 1,
        "run": "test {{ item }} != 3",
        "tolerate": 1,
    }
]


def test_the_address_opens_on_the_job_that_was_selected(browser, project):
    project.run(LOOP)
    with (
        opened(browser, page_of(project)) as page,
        opened(browser, page_of(project), PHONE) as other,
    ):
        click(page, "t[41]")
        other.goto("about:blank")
        other.goto(page.url)
        assert (title(other), other.locator("#details h2").bounding_box()["y"] < 844) == (
            "t[41] (41)",
            True,
        )
        page.goto(page.url.replace("41", "7"))
        page.locator("#details h2", has_text="t[7] (7)").wait_for()


def test_the_details_follow_a_search_a_filter_and_a_tap(browser, project):
    project.run(LOOP)
    with opened(browser, page_of(project), PHONE) as page:
        page.select_option("#only", "failed")
        assert title(page) == "t[3] (3)"
        page.fill("#search", "t[20]")
        assert page.inner_text("#details") == "No job matches."
        page.select_option("#only", "completed")
        assert title(page) == "t[20] (20)"
        left, top, length, _ = page.evaluate(
            "chart.boxOf(chart.bars.find((bar) => bar.row.key === 't[50]'))"
        )
        page.click("#lanes", position={"x": left + length / 2, "y": top + 3})
        assert (title(page), page.locator("#details h2").bounding_box()["y"] < 844) == (
            "t[50] (50)",
            True,
        )


def test_an_item_is_named_by_what_sets_it_apart(browser, project):
    files = [{"patch": "x" * 99, "path": f"src/{number}.py"} for number in range(30)]
    matrix = {"image": ["registry.example.com/" + "x" * 80], "file": files, "os": ["linux", "mac"]}
    ran = project.run(
        [{"id": "m", "for_each": {"matrix": matrix}, "if": "loop.index != 59", "run": "true"}]
    )
    assert "m[58] (src/29.py, linux)" in ran.stderr
    with opened(browser, page_of(project)) as page:
        page.fill("#search", "m[5 src/29")
        assert sorted(labels(page)) == ["m[58] (src/29.py, linux)", "m[59] (src/29.py, mac)"]


def test_a_broken_link_takes_a_line_and_shows_no_markup(browser, project, serve):
    server = serve(lambda seen: status(404, "<!DOCTYPE html>\n<html>" + "<p>Not here</p>\n" * 50))
    plan = [
        {
            "for_each": {"range": 16},
            "failure_mode": "continue_on_error",
            "http": server.url + "/{{ item }}",
        }
    ]
    ran, step = project.run(plan), Step(project, {"plan": "plan.yml", "output-dir": "other"})
    assert re.findall("<p>|<html|DOCTYPE", ran.stderr + step.log + step.summary) == []
    assert len(ran.stderr.partition("\n\n")[2].partition("\n\n")[0].splitlines()) == 16
    with opened(browser, page_of(project)) as page:
        assert "<" not in page.locator("#details pre").first.inner_text()


@pytest.mark.skipif(not shutil.which("npm"), reason="needs npm")
@pytest.mark.parametrize(
    ("script", "said"), [("test", "1 test failed"), ("nope", 'npm error Missing script: "nope"')]
)
def test_a_failed_npm_script_is_headed_by_its_own_words(browser, project, script, said):
    project.write("package.json", {"workspaces": ["a"]})
    project.write("a/package.json", {"scripts": {"test": "echo 1 test failed; exit 1"}})
    project.write(".npmrc", "update-notifier=false")
    project.run([f"npm run {script} -w a" if script == "test" else f"npm run {script}"])
    with opened(browser, page_of(project)) as page:
        assert (
            page.locator("#details pre").first.inner_text()
            == f"EXIT_CODE: exited with code 1: {said}"
        )


@pytest.mark.skipif(not shutil.which("node"), reason="needs node")
def test_an_uncaught_error_in_node_heads_its_job(project):
    ran = project.run(["""node -e 'require("assert").ok(false, "sums differ")' """])
    assert ran.only["error"]["message"].endswith("AssertionError [ERR_ASSERTION]: sums differ")


def test_every_reply_is_in_a_log_that_a_served_page_reaches(browser, project, serve):
    long = '{"a": "' + "long " * 100_000 + 'end"}'
    project.env["OLLAMA_HOST"] = serve(in_turn(completion("not JSON at all"), completion(long))).url
    project.run(
        [{"id": "ask", "model": "ollama/m", "prompt": "hi", "output_schema": {"type": "object"}}]
    )
    (project / "site").mkdir()
    with (project / "site/page.html").open("wb") as file:
        project.finish(project.start("log", "ci-parallel-results", "--format", "html", stdout=file))
    handler = partial(SimpleHTTPRequestHandler, directory=project.path)
    with (
        ThreadingHTTPServer(("127.0.0.1", 0), handler) as server,
        opened(browser, project / "site/page.html") as page,
    ):
        Thread(target=server.serve_forever, daemon=True).start()
        page.goto(f"http://127.0.0.1:{server.server_port}/site/page.html")
        assert "not JSON at all" in page.text_content("#details details")
        log = page.request.get(page.locator("#details a").evaluate("(link) => link.href")).text()
        server.shutdown()
    assert (log.startswith("not JSON at all"), long in log) == (True, True)
