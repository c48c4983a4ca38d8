import asyncio

import pytest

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


def polled(project, server, until, **http):
    poll = {"url": "/job", "until": until, "every": "10ms"}
    return project.run([{"http": {"url": server.url, "json": {}, "poll": poll, **http}}])


@pytest.mark.parametrize(
    ("until", "http", "outcome"),
    [
        ("reply.output.status != 'running'", {}, "failed"),
        ("reply.status_code == 404", {}, "completed"),
        ("reply['status_code'] != 202", {}, "completed"),
        ("reply.status_code != 202", {"expect_status": "2xx"}, "failed"),
        ("reply.output.status != 'running'", {"expect_status": [200, 404]}, "completed"),
    ],
)
def test_the_last_status_must_be_expected_unless_until_judges_it(
    project, serve, until, http, outcome
):
    ran = polled(project, serve(in_turn({}, status(404, {"status": "404"}))), until, **http)
    assert ran.only["status"] == outcome
    assert outcome == "completed" or ran.error.startswith("HTTP_STATUS: GET")


def test_an_unexpected_status_is_waited_out_while_until_is_false(project, serve):
    server = serve(in_turn({}, status(404, "not yet"), "ready"))
    assert polled(project, server, "reply.response == 'ready'").only["response"] == "ready"


@pytest.mark.parametrize("code", [202, 429, 503])
def test_polling_obeys_retry_after(project, serve, code):
    server = serve(in_turn(status(code, retry_after=3600), "up"))
    http = {"url": server.url, "expect_status": 200, "poll": {"every": "10ms"}}
    assert project.run([{"http": http, "timeout": 1}]).only["error"]["code"] == "TIMEOUT"
    assert len(server.seen) == 1


def poll_and_then_cancel(project, home, target):
    """The poll's reply has no `state`, so the job fails and is cancelled."""
    http = {
        "url": "/jobs",
        "json": {},
        "headers": {"x-own": "c"},
        "poll": {**POLL, "url": "{{ submitted.output.at }}"},
        "cancel": {"url": "{{ submitted.output.at }}"},
    }
    home.handler = in_turn({"at": target}, {})
    runner = {"type": "http", "url": home.url, "api_key_env": "KEY", "headers": {"x-team": "b"}}
    plan = {"runners": {"api": runner}, "steps": [{"runner": "api", "http": http}]}
    project.run(plan, env={"KEY": "the-key"})


def credentials_in(requests):
    names = {"authorization", "x-team", "x-own"}
    return [(seen.method, len(names & seen.headers.keys())) for seen in requests]


def test_poll_and_cancel_carry_credentials_to_the_same_origin(project, serve):
    home = serve(None)
    poll_and_then_cancel(project, home, "/jobs/1")
    assert credentials_in(home.seen[1:]) == [("GET", 3), ("POST", 3)]


def test_poll_and_cancel_carry_no_credentials_to_another_origin(project, serve):
    other = serve(in_turn({}))
    poll_and_then_cancel(project, serve(None), other.url)
    assert credentials_in(other.seen) == [("GET", 0), ("POST", 0)]


def test_poll_and_cancel_urls_are_sent_as_written(project, serve):
    home = serve(None)
    poll_and_then_cancel(project, home, "/jobs/a%3Ab?sig=c%2Fd")
    assert [seen.target for seen in home.seen[1:]] == ["/jobs/a%3Ab?sig=c%2Fd"] * 2


def test_a_polled_get_keeps_its_body(project, serve):
    server = serve(in_turn(status(404), "ready"))
    request = {"url": server.url, "method": "GET", "json": {"q": 1}, "poll": {"every": "1ms"}}
    project.run([{"http": request}])
    assert [seen.json for seen in server.seen] == [{"q": 1}] * 2
