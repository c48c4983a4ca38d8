import asyncio

from tests.support.server import hang_up, in_turn, never, status

POLL = {
    "url": "/jobs/{{ submitted.output.id }}",
    "until": "reply.output.state == 'done'",
    "every": "10ms",
}
CANCEL = {"url": "/jobs/{{ submitted.id }}", "method": "DELETE"}


def test_submit_then_wait(project, serve):
    answers = [
        status(202, {"id": 7}, location="/jobs/7"),
        {"state": "running"},
        status(502),
        hang_up,
        hang_up,
        {"state": "done"},
    ]
    server = serve(in_turn(*answers))
    poll = {**POLL, "url": "{{ submitted.headers.location }}"}
    ran = project.run(
        [
            {
                "http": {
                    "url": server.url + "/jobs",
                    "json": {},
                    "headers": {"x-a": "b"},
                    "poll": poll,
                    "cancel": CANCEL,
                }
            }
        ]
    )
    assert (ran.only["output"], ran.only["attempts"]) == ({"state": "done"}, 1)
    assert [(seen.method, seen.path, seen.headers["x-a"]) for seen in server.seen] == [
        ("POST", "/jobs", "b")
    ] + [("GET", "/jobs/7", "b")] * 5


def test_waiting_until_a_deployment_is_ready(project, serve, closed_port):
    server = serve(in_turn(status(503), status(404), "up"))
    jobs = [
        {"http": {"url": url, "poll": {"every": "10ms"}}, "timeout": seconds}
        for url, seconds in ((server.url, 30), (f"http://127.0.0.1:{closed_port}", 0.5))
    ]
    ran = project.run(jobs)
    assert (ran["step_1"]["response"], ran["step_2"]["attempts"]) == ("up", 1)
    assert "timed out after 500ms, still waiting: connection refused" in ran.error


def test_every_job_in_flight_is_cancelled_when_a_sibling_fails(project, serve):
    async def service(seen):
        if seen.method == "POST":
            if sum(one.method == "POST" for one in server.seen) == 4:
                (project / "submitted").touch()
                await asyncio.sleep(0.5)  # stopped before it learns its id
            return {"id": seen.json}
        return {"state": "running"}

    server = serve(service)
    job = {
        "for_each": {"range": 9},
        "runner": "jobs",
        "http": {"url": "/jobs", "json": "{{ item }}", "poll": POLL, "cancel": CANCEL},
    }
    sibling = {"run": "until [ -e submitted ]; do sleep 0.01; done; exit 1"}
    runners = {"jobs": {"type": "http", "url": server.url + "/v1", "max_parallel": 4}}
    ran = project.run(
        {"runners": runners, "steps": [{"parallel": [job, sibling]}]}, "--max-parallel", 8
    )
    assert sorted(seen.path for seen in server.seen if seen.method == "DELETE") == [
        f"/v1/jobs/{n}" for n in range(4)
    ]
    assert ran.results["counts"] == {"completed": 0, "failed": 1, "cancelled": 9, "skipped": 0}


def test_a_timeout_or_a_broken_poll_cancels_too_and_a_refused_cancel_is_a_warning(project, serve):
    hung = serve(lambda seen: never(seen) if seen.path == "/" else status(500))
    lost = serve(in_turn({"id": 1}, status(403, "no"), "cancelled"))
    refused = serve(in_turn(status(400)))
    jobs = [
        {
            "http": {"url": hung.url, "method": "POST", "cancel": {"url": hung.url + "/stop"}},
            "timeout": 1,
        },
        *(
            {"http": {"url": server.url, "json": {}, "poll": POLL, "cancel": CANCEL}}
            for server in (lost, refused)
        ),
    ]
    ran = project.run([{"failure_mode": "continue_on_error", "parallel": jobs}])
    assert [failure["code"] for failure in ran.results["failures"]] == [
        "TIMEOUT",
        "HTTP_STATUS",
        "HTTP_STATUS",
    ]
    assert (hung.paths, lost.seen[-1].method, len(refused.seen)) == (["/", "/stop"], "DELETE", 1)
    assert f"GET {lost.url}/jobs/1 answered 403" in ran.results["failures"][1]["message"]
    assert "step_1/step_1: its remote work could not be cancelled" in ran.stderr
