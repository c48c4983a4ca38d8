import asyncio
import ssl
import time
from email.utils import formatdate

import pytest
import trustme
from aiohttp import web

from ci_parallel.system.http import retry_after
from ci_parallel.system.proxies import proxy_for
from tests.support.server import hang_up, in_turn, never, status


def gate(size):
    """Answers only once so many requests are in flight, the latest first."""
    waiting = []

    async def handler(seen):
        waiting.append(turn := asyncio.Event())
        if len(waiting) == size:
            await asyncio.sleep(0.05)  # time for one too many to show up
            while waiting:
                waiting.pop().set()
        await turn.wait()
        return seen.path

    return handler


@pytest.mark.parametrize(("jobs", "limit"), [(40, 8), (150, 150)])
def test_the_server_sees_exactly_the_limit(project, serve, jobs, limit):
    server = serve(gate(limit))
    plan = [
        {"for_each": {"range": jobs}, "max_parallel": limit, "http": server.url + "/{{ item }}"}
    ]
    ran = project.run(plan, "--max-parallel-ceiling", 150)
    assert (server.peak, ran.only["output"]) == (limit, [f"/{n}" for n in range(jobs)])


def test_what_is_sent_and_what_comes_back(project, httpserver):
    body = {"n": 3, "text": "a b&c", "list": [1]}
    httpserver.expect_request(
        "/files/a b&c",
        "POST",
        query_string="q=a%20b%26c&tag=1&tag=2",
        json=body,
        headers={"X-Item": "a b&c", "Authorization": "Basic abc"},
    ).respond_with_json({"ok": True}, status=201, headers={"X-Next": "/next"})
    httpserver.expect_request("/next", "PUT", data="201").respond_with_data(
        "é".encode("latin-1"), 404, content_type="text/plain; charset=latin-1"
    )
    ran = project.run(f"""
        - id: a
          for_each: [a b&c]
          http:
            url: "{httpserver.url_for("/files/")}{{{{ item }}}}"
            query: {{q: "{{{{ item }}}}", tag: [1, 2]}}
            headers: {{X-Item: "{{{{ item }}}}", Authorization: Basic abc}}
            json: {{n: "{{{{ 1 + 2 }}}}", text: "{{{{ item }}}}", list: [1]}}
        - id: b
          http:
            url: "{httpserver.url_for("/")[:-1]}{{{{ step.a.results.0.headers.x-next }}}}"
            method: put
            body: "{{{{ step.a.results.0.status_code }}}}"
            expect_status: [3xx, 404]
    """)
    httpserver.check()
    assert (ran["a"]["output"], ran["b"]["response"], ran["b"]["status_code"]) == (
        [{"ok": True}],
        "é",
        404,
    )
    assert "headers" not in ran["b"]
    assert "Basic abc" not in (ran.folder / "turn-log.jsonl").read_text()


def test_only_safe_methods_and_passing_faults_are_retried(project, serve):
    flaky, posted, missing = (
        serve(in_turn(status(503), status(408), "ok")),
        serve(in_turn(status(503))),
        serve(in_turn(status(401, "who?"))),
    )
    jobs = [{"http": flaky.url}, {"http": {"url": posted.url, "json": None}}, {"http": missing.url}]
    ran = project.run([{"failure_mode": "continue_on_error", "parallel": jobs}])
    assert [step["attempts"] for step in ran.only["steps"].values()] == [3, 1, 1]
    assert ran.results["failures"][1] == {
        "key": "step_1/step_3",
        "code": "HTTP_STATUS",
        "message": f"GET {missing.url} answered 401: who?",
        "tolerated": False,
    }
    assert posted.seen[0].body == b"null"


def test_each_fault_reads_differently(project, serve, closed_port):
    def garbage(seen):
        seen.request.transport.write(b"not http\r\n\r\n")
        return never(seen)

    async def half(seen):
        response = web.StreamResponse(headers={"content-length": "9"})
        await response.prepare(seen.request)
        await response.write(b"half")
        await asyncio.sleep(0.1)
        return hang_up(seen)

    plain = serve(in_turn("ok"))
    cases = {
        "connection refused by": f"http://127.0.0.1:{closed_port}",
        "TLS with": plain.url.replace("http", "https"),
        "broke before the reply": serve(hang_up).url,
        "was complete": serve(half).url,
        "valid HTTP": serve(garbage).url,
        "more than 10 times": serve(in_turn(status(302, location="/"))).url,
        "non-HTTP URL": serve(in_turn(status(302, location="file:///x"))).url,
        "is not valid": "http://127.0.0.1:99999",
        "does not start with http": "{{ 'example' }}",
        "line break": {"url": plain.url, "headers": {"a": "{{ 'b\\r\\nc: d' }}"}},
        "not a valid header name": {"url": plain.url, "headers": {"a b": "c"}},
        "not an HTTP method": {"url": plain.url, "method": "{{ 'GET /' }}"},
    }
    jobs = [
        *({"http": http} for http in cases.values()),
        {"http": serve(never).url, "timeout": 0.2},
    ]
    ran = project.run([{"failure_mode": "continue_on_error", "retries": 0, "parallel": jobs}])
    for said, failure in zip(
        [*cases, "timed out after 200ms"], ran.results["failures"], strict=True
    ):
        assert said in failure["message"]
    assert not plain.seen


def test_a_private_authority(project, serve):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(project / "ca.pem")
    plan = [{"http": serve(in_turn("ok"), tls=tls).url}]
    refused = project.run(plan)
    assert ("set SSL_CERT_FILE" in refused.error, refused.only["attempts"]) == (True, 1)
    assert project.run(plan, env={"SSL_CERT_FILE": "ca.pem"}).only["response"] == "ok"
    assert "cannot be used" in project.run(plan, env={"SSL_CERT_FILE": "absent.pem"}).error


def test_no_credential_or_cookie_goes_where_it_should_not(project, serve):
    other = serve(in_turn("ok"))
    routes = {
        "/api/here": status(307, location="/api/away", set_cookie="a=b"),
        "/api/away": status(303, location=other.url + "/landed"),
    }
    home = serve(lambda seen: routes.get(seen.path, "ok"))
    project.write(".netrc", "machine 127.0.0.1 login a password b")
    ran = project.run(
        f"""
        runners: {{api: {{type: http, url: "{home.url}/api/", api_key_env: KEY, headers: {{X-Team: a}}}}}}
        defaults: {{runner: api}}
        steps:
          - http: {{url: here, json: 1, headers: {{X-Custom: mine}}}}
          - http: /again
          - http: {other.url}/direct
        """,
        env={"KEY": "the-key\n"},
    )
    assert (ran.code, [seen.method for seen in home.seen + other.seen]) == (
        0,
        ["POST", "POST", "GET", "GET", "GET"],
    )
    assert all(
        seen.headers["authorization"] == "Bearer the-key" and "cookie" not in seen.headers
        for seen in home.seen
    )
    assert not any(
        seen.headers.keys() & {"authorization", "x-team", "x-custom"} for seen in other.seen
    )


def test_a_redirect_is_not_followed_if_it_is_expected_or_forbidden(project, serve):
    server = serve(in_turn(status(301, location="/new")))
    ran = project.run(
        [
            {"http": {"url": server.url, "expect_status": 301}},
            {"http": {"url": server.url, "follow_redirects": False}},
        ]
    )
    assert (server.paths, ran["step_1"]["status"], ran["step_2"]["status"]) == (
        ["/", "/"],
        "completed",
        "failed",
    )


def test_a_runners_rejected_key_is_never_tolerated(project, serve):
    server = serve(in_turn(status(401)))
    runners = {"api": {"type": "http", "url": server.url, "api_key_env": "KEY"}}
    step = {
        "for_each": {"range": 50},
        "max_parallel": 1,
        "tolerate": "all",
        "runner": "api",
        "http": "/",
    }
    ran = project.run({"runners": runners, "steps": [step]}, env={"KEY": "wrong"})
    assert (ran.results["error"]["code"], len(server.seen)) == ("AUTH", 1)


def test_a_full_host_does_not_hold_up_the_items_of_another(project, serve):
    async def after_the_other(seen):
        while len(quick.seen) < 3:
            await asyncio.sleep(0.01)
        return "ok"

    slow, quick = serve(after_the_other), serve(in_turn("ok"))
    runners = {"web": {"type": "http", "per_host": {"max_parallel": 2}}}
    step = {
        "for_each": [slow.url] * 9 + [quick.url] * 3,
        "runner": "web",
        "http": "{{ item }}",
        "timeout": 20,
    }
    assert (project.run({"runners": runners, "steps": [step]}).code, slow.peak) == (0, 2)


def test_proxies(project, serve, closed_port):
    proxy, direct = (
        serve(lambda seen: status(407) if seen.method == "CONNECT" else "by proxy"),
        serve(in_turn("direct")),
    )
    env = {
        "HTTP_PROXY": proxy.url,
        "https_proxy": proxy.url,
        "NO_PROXY": f"127.0.0.1:{direct.port}",
    }
    urls = [f"http://127.0.0.1:{closed_port}/x", direct.url, f"https://127.0.0.1:{closed_port}"]
    plan = [{"for_each": urls, "http": "{{ item }}", "tolerate": "all", "retries": 0}]
    ran = project.run(plan, env=env)
    assert (ran.only["output"][:2], "the proxy answered 407" in ran.error) == (
        ["by proxy", "direct"],
        True,
    )
    assert (
        "refused by the proxy"
        in project.run(plan, env={"ALL_PROXY": f"127.0.0.1:{closed_port}"}).error
    )


@pytest.mark.parametrize(
    ("no_proxy", "host", "exempt"),
    [
        ("*", "a.test", True),
        ("x, .a.test", "b.a.test", True),
        ("*.a.test", "b.a.test", True),
        ("a.test", "ba.test", False),
        ("127.0.0.0/8", "127.1.2.3", True),
    ],
)
def test_no_proxy(no_proxy, host, exempt):
    assert (
        proxy_for("http", host, 80, {"http_proxy": "p:1", "no_proxy": no_proxy}) is None
    ) == exempt


def test_the_forms_of_retry_after():
    assert (
        retry_after({"retry-after": "1.5"})
        == retry_after({"retry-after-ms": "1500", "retry-after": "9"})
        == 1.5
    )
    assert retry_after({"retry-after": formatdate(time.time() + 3600)}) == pytest.approx(
        3600, abs=60
    )
    assert retry_after({"retry-after": "soon"}) is None
