import asyncio
import gzip
import shutil
import ssl
import subprocess
import sys
import time
import zlib
from email.utils import formatdate

import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st

from ci_parallel.core.errors import StepError, TemplateError
from ci_parallel.system.http.messages import retry_after
from ci_parallel.system.http.transport import Decompressor, proxy_for
from ci_parallel.templates.template import parse_template, render_url
from tests.support.server import hang_up, in_turn, never, status, tls_for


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
    assert "Basic abc" not in (ran.directory / "turn-log.jsonl").read_text()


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
        "label": f"step_1/step_3 ({missing.url})",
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
    tls = tls_for("127.0.0.1", project / "ca.pem")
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


TARGETS = {
    "/a?type=text%2Fcsv&b=%7e%3A%40": "/a?type=text%2Fcsv&b=%7e%3A%40",
    "/%41%2f%3a;v=1//b?a+b=c/d?": "/%41%2f%3a;v=1//b?a+b=c/d?",
    '/é b?q=é "|%2F': "/%C3%A9%20b?q=%C3%A9%20%22%7C%2F",
    "/100%?%zz#part": "/100%25?%25zz",
    "/a/./b/../.c/..?p=/../": "/a/?p=/../",
    "?a=%2F": "/?a=%2F",
}


def test_a_url_is_sent_as_written_except_what_cannot_be_sent_raw(project, serve):
    server = serve(in_turn("ok"))
    project.run([{"http": server.url + target} for target in TARGETS])
    assert [seen.target for seen in server.seen] == list(TARGETS.values())


def test_a_redirects_url_is_sent_as_written(project, serve):
    locations = iter(TARGETS)
    server = serve(in_turn("ok"))
    first = serve(lambda seen: status(302, location=server.url + next(locations)))
    project.run([{"http": first.url}] * len(TARGETS))
    assert [seen.target for seen in server.seen] == list(TARGETS.values())


def test_a_relative_redirect_keeps_the_escapes_of_both_urls(project, serve):
    server = serve(in_turn(status(302, location="c?sig=%2F"), "ok"))
    project.run([{"http": server.url + "/a%3A/b"}])
    assert server.seen[1].target == "/a%3A/c?sig=%2F"


def test_a_user_and_password_in_the_url_become_basic_auth(project, serve):
    server = serve(in_turn("ok"))
    project.run([{"http": server.url.replace("//", "//a:b%40@")}])
    assert server.seen[0].headers["authorization"] == "Basic YTpiQA=="


@pytest.mark.parametrize(
    ("path", "item"),
    [
        ("/users/{{ item }}/x", "."),
        ("/users/{{ item }}?a", "./"),
        ("/users/.{{ item }}/x", "."),
        ("/users/{{ item }}{{ item }}", "."),
        ("/users/{{ item }}.{{ item }}/x", ""),
    ],
)
def test_a_value_cannot_make_a_dot_segment(path, item):
    with pytest.raises(TemplateError, match="a value in a URL's path"):
        render_url(parse_template("http://h" + path), {"item": item})


@pytest.mark.parametrize(
    ("path", "item"),
    [
        ("/{{ item }}", "./a.txt"),
        ("/a{{ item }}b", "."),
        ("/?a={{ item }}", ".."),
        ("/../{{ item }}", ""),
    ],
)
def test_harmless_dots_in_a_url_are_kept(path, item):
    url = render_url(parse_template("http://h" + path), {"item": item})
    assert url == "http://h" + path.replace("{{ item }}", item)


def fetched(project, serve, body, **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    server = serve(lambda seen: web.Response(body=body, headers=headers))
    return project.run([{"http": server.url, "retries": 0}])


TEXT = " ".join(map(str, range(300)))
GZIPPED = gzip.compress(TEXT.encode())


@pytest.mark.parametrize(
    ("encoding", "body"),
    [
        ("gzip", GZIPPED),
        ("GZIP", gzip.compress(TEXT[:9].encode()) + gzip.compress(TEXT[9:].encode())),
        ("deflate", zlib.compress(TEXT.encode())),
        ("deflate", zlib.compress(TEXT.encode(), wbits=-15)),
        ("utf-8", TEXT.encode()),
    ],
    ids=["gzip", "two members", "deflate", "raw deflate", "no compression"],
)
def test_a_compressed_reply_is_decoded(project, serve, encoding, body):
    assert fetched(project, serve, body, content_encoding=encoding).only["response"] == TEXT


@pytest.mark.parametrize(
    ("encoding", "body"),
    [
        ("gzip", GZIPPED[: len(GZIPPED) // 2]),
        ("gzip", GZIPPED[:-1]),
        ("gzip", GZIPPED + GZIPPED[:20]),
        ("gzip", b"not gzip"),
        ("deflate", zlib.compress(TEXT.encode())[:99]),
    ],
    ids=["half", "no trailer", "half a second member", "corrupt", "half a deflate"],
)
def test_a_broken_compressed_reply_fails(project, serve, encoding, body):
    ran = fetched(project, serve, body, content_encoding=encoding)
    assert ran.error.startswith(f"CONNECTION: the {encoding} reply of")


@given(st.lists(st.binary(), min_size=1, max_size=3), st.integers(1, 40))
def test_gzip_is_decoded_wherever_its_chunks_are_cut(members, size):
    body, decoder = b"".join(map(gzip.compress, members)), Decompressor("gzip", "")
    chunks = [decoder.feed(body[at : at + size], float("inf")) for at in range(0, len(body), size)]
    decoder.finish()
    assert b"".join(chunks) == b"".join(members)


def test_decoding_stops_just_past_the_limit():
    assert len(Decompressor("gzip", "").feed(gzip.compress(bytes(10**6)), 100)) == 101


def test_zstd_is_decoded_where_python_has_it():
    frame, decoder = bytes.fromhex("28b52ffd20021100006869"), Decompressor("zstd", "")
    if sys.version_info >= (3, 14):
        assert decoder.feed(frame, 100) == b"hi"
    else:
        with pytest.raises(StepError, match="Content-Encoding: zstd"):
            decoder.feed(frame, 100)


def test_an_encoding_that_cannot_be_decoded_is_named(project, serve):
    assert "Content-Encoding: br" in fetched(project, serve, b"x", content_encoding="br").error


def test_an_empty_reply_needs_no_decoding(project, serve):
    assert fetched(project, serve, b"", content_encoding="br").only["response"] == ""


def test_many_response_headers_are_accepted(project, serve):
    assert (
        fetched(project, serve, b"ok", **{f"x{n}": "a" for n in range(140)}).only["response"]
        == "ok"
    )


def test_the_limit_on_response_headers_is_named(project, serve):
    ran = fetched(project, serve, b"ok", **{f"x{n}": "a" for n in range(1001)})
    assert "more than 1,000 headers" in ran.error


@pytest.mark.parametrize(
    ("charset", "encoding", "text"),
    [
        ("utf-16le", "utf-16-le", "hello"),
        ("utf-16le", "utf-16", "hello"),
        ("UTF-16", "utf-16-be", "hello"),
        ("utf-32be", "utf-32-be", "hello"),
        ("iso-2022-jp", "iso-2022-jp", "日本"),
        ("utf-16", "ascii", "mislabelled!"),
    ],
)
def test_a_reply_is_decoded_by_its_charset(project, serve, charset, encoding, text):
    ran = fetched(
        project, serve, text.encode(encoding), content_type=f"text/plain; charset={charset}"
    )
    assert ran.only["response"] == text


def test_retry_after_is_obeyed_on_a_503(project, serve):
    ran = project.run([{"http": serve(in_turn(status(503, retry_after=0.7), "ok")).url}])
    assert [event["delay"] for event in ran.events if event["event"] == "step_retrying"] == [0.7]


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_a_ca_made_by_plain_openssl_is_trusted(project, serve):
    project.write("names", "subjectAltName=IP:127.0.0.1")
    new_key = "-newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes"
    for command in (
        f"req -x509 {new_key} -subj /CN=ca -keyout ca.key -out ca.pem",
        f"req {new_key} -subj /CN=server -keyout server.key -out server.csr",
        "x509 -req -in server.csr -CA ca.pem -CAkey ca.key -set_serial 1 -extfile names -out server.pem",
    ):
        subprocess.run(
            ["openssl", *command.split()], cwd=project.path, check=True, capture_output=True
        )
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(project / "server.pem", project / "server.key")
    ran = project.run(
        [{"http": serve(in_turn("ok"), tls=tls).url}], env={"SSL_CERT_FILE": "ca.pem"}
    )
    assert ran.only["response"] == "ok"


def test_a_certificate_for_another_name_gets_no_hint_to_trust_its_ca(project, serve):
    tls = tls_for("other.test", project / "ca.pem")
    ran = project.run(
        [{"http": serve(in_turn("ok"), tls=tls).url}], env={"SSL_CERT_FILE": "ca.pem"}
    )
    assert ran.error.endswith("certificate is not valid for '127.0.0.1'.")


def test_a_socks_proxy_is_a_clear_error(project, serve):
    server = serve(in_turn("ok"))
    ran = project.run(
        [{"http": server.url}], env={"ALL_PROXY": f"socks5://127.0.0.1:{server.port}"}
    )
    assert "ALL_PROXY names a socks5:// proxy, which is not supported" in ran.error


def test_a_socks_proxy_does_not_matter_to_an_exempt_host():
    assert (
        proxy_for("http", "a.test", 80, {"ALL_PROXY": "socks5://p", "NO_PROXY": "a.test"}) is None
    )


def test_a_redirect_to_another_origin_keeps_the_harmless_headers(project, serve):
    other = serve(in_turn("ok"))
    headers = dict.fromkeys(
        ["accept", "accept-language", "content-type", "range", "user-agent"], "a"
    )
    project.run(
        [{"http": {"url": serve(in_turn(status(307, location=other.url))).url, "headers": headers}}]
    )
    assert headers.items() <= other.seen[0].headers.items()
