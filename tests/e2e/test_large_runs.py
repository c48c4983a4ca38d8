"""A run of any size can be stopped, and what it stores stays whole."""

import json
import os
import signal

import pytest

from tests.support.documents import timeless
from tests.support.github import Step
from tests.support.project import wait_until
from tests.support.server import completion

SLEEPER = "echo $$ >> pids; exec sleep 600"
TIDY = {"id": "tidy", "if": "always()", "run": "touch tidied"}


def interrupted(project, step, *arguments):
    (project / "pids").unlink(missing_ok=True)
    process = project.launch([{"id": "each", "max_parallel": 2, **step}, TIDY], *arguments)
    project.pids(count=2)
    process.send_signal(signal.SIGINT)
    return project.finish(process)


@pytest.mark.slow
@pytest.mark.parametrize(
    "body", [{"run": SLEEPER}, {"steps": [{"run": SLEEPER}, {"parallel": [{"run": "x"}]}]}]
)
def test_items_cancelled_together_are_stored_as_those_cancelled_singly(project, body):
    def stored(count):
        ran = interrupted(project, {"for_each": [{"n": n} for n in range(count)], **body})
        lines = [
            one
            for one in ran.events
            if (one.get("key") or one.get("parent") or "").startswith("each[50]")
        ]
        assert [one["seq"] for one in ran.events] == list(range(1, len(ran.events) + 1))
        loop = ran["each"]
        assert len(loop["results"]) == len(loop["output"]) == count
        return timeless(
            [loop["results"][50], loop["output"][50], [{**one, "seq": 0, "at": 0} for one in lines]]
        )

    assert stored(500) == stored(60)


@pytest.mark.slow
def test_past_100_000_unstarted_items_they_are_stored_as_a_range(project):
    ran = interrupted(project, {"for_each": {"range": 200_000}, "run": SLEEPER})
    assert (project / "tidied").exists()
    assert ran.results["counts"]["cancelled"] == 200_000
    assert len(ran["each"]["results"]) == len(ran["each"]["output"]) == 2
    expected = {
        "parent": "each",
        "first_index": 2,
        "last_index": 199_999,
        "stride": 1,
        "count": 199_998,
        "reason": "signal",
    }
    (line,) = [one for one in ran.events if one["event"] == "items_cancelled"]
    assert line.items() >= ran["each"]["unstarted"].items() >= expected.items()
    assert "each[2] to each[199999], 199,998 items" in ran.stderr
    assert "200,000 cancelled" in project.cli("log", ran.directory).stdout


def test_the_actions_summary_counts_unstarted_items(project):
    plan = [{"id": "each", "for_each": {"range": 200_000}, "run": "exit 1"}]
    step = Step(project, {"plan": plan, "upload-artifact": "false"})
    assert "| 200,000 |" in step.summary


@pytest.mark.slow
@pytest.mark.parametrize(
    "body",
    [
        {"if": "item < 0", "run": "x"},
        {"tolerate": "all", "run": "echo {{ item.absent }}"},
        {"steps": [{"if": "never", "run": "x"}]},
    ],
    ids=["skipped", "failing to start", "empty groups"],
)
def test_items_that_end_at_once_do_not_keep_a_signal_out(project, body):
    process = project.launch(
        [{"id": "each", "for_each": {"range": 1_000_000}, **body}], "--progress", "none"
    )
    log = project / "ci-parallel-results/turn-log.jsonl"
    wait_until(lambda: log.exists() and b'"index":' in log.read_bytes())
    process.terminate()
    assert project.finish(process).results["counts"]["cancelled"] > 500_000


def test_an_item_file_that_never_ends_does_not_keep_the_timeout_out(project):
    os.mkfifo(project / "items")
    ran = project.run({"timeout": 0.2, "steps": [{"for_each": {"file": "items"}, "run": "x"}]})
    assert ran.results["error"]["code"] == "TIMEOUT"


def test_read_rejects_a_pipe(project):
    os.mkfifo(project / "pipe")
    assert "not a regular file" in project.run([{"run": "echo {{ 'pipe' | read }}"}]).error


@pytest.mark.slow
def test_replies_that_were_moved_to_disk_are_whole_for_templates_and_resume(project, serve):
    # Each reply has 180 KB of escapes, so the last quarter is past the 16 MiB kept in memory.
    server = serve(
        lambda seen: completion(json.dumps({"n": int(seen.prompt), "text": "é" * 30_000}))
    )
    plan = {
        "runners": {"ai": {"type": "openai", "url": server.url, "model": "m"}},
        "steps": [
            {
                "id": "each",
                "for_each": {"range": 120},
                "prompt": "{{ item }}",
                "output_schema": {"type": "object"},
            }
        ],
        "outputs": {
            "sum": "{{ step.each.output | sum(attribute='n') }}",
            "last": "{{ step.each.results[-1].response | length }}",
        },
    }
    for _ in range(2):
        ran = project.run(plan, "--resume", "ci-parallel-results")
        assert ran.results["outputs"] == {
            "sum": sum(range(120)),
            "last": len(ran["each"]["results"][-1]["response"]),
        }
        assert ran["each"]["output"][-1] == {"n": 119, "text": "é" * 30_000}
    assert len(server.seen) == 120
