"""A stored or shown request names the variables that it reads, and the true one is sent."""

import pytest

from tests.support.server import completion, in_turn, status

# Nothing about it looks like a secret, so no mask hides it.
VALUE = "plain words/here"
NAMED = "{{ env.WHERE }}"


def assert_nowhere(project, ran):
    files = [path.read_text() for path in ran.directory.rglob("*") if path.is_file()]
    pages = [project.cli("log", ran.directory, "--format", form) for form in ("html", "junit")]
    texts = [ran.stderr, *files, *(page.stdout for page in pages)]
    assert not [text for text in texts if "words/here" in text or "words%2Fhere" in text]


def requests_of(ran):
    return [event["request"] for event in ran.events if event.get("request")]


def test_a_command(project):
    steps = [
        {"run": f"echo {NAMED} {{{{ 1 + 1 }}}} > a; cat > b", "stdin": "{{ env.WHERE | upper }}"},
        {"run": ["sh", "-c", 'echo "$0" > c', NAMED]},
        {
            "plan": {"inputs": {"to": None}, "steps": ["echo {{ inputs.to }} > d"]},
            "with": {"to": NAMED},
        },
    ]
    ran = project.run(steps, env={"WHERE": VALUE})
    written = [(project / name).read_text().strip() for name in "abcd"]
    assert written == [f"{VALUE} 2", VALUE.upper(), VALUE, VALUE]
    assert requests_of(ran) == [
        {"run": f"echo {NAMED} 2 > a; cat > b", "stdin": "{{ env.WHERE | upper }}"},
        {"run": ["sh", "-c", 'echo "$0" > c', NAMED]},
        {"run": "echo {{ inputs.to }} > d"},
    ]
    assert_nowhere(project, ran)


def test_an_http_request_and_its_errors(project, serve):
    server = serve(in_turn(status(404)))
    parts = {"query": {"q": NAMED}, "headers": {"X-To": NAMED}, "json": {"to": [NAMED]}}
    steps = [
        {"http": {"url": "{{ env.HOOK }}", **parts}},
        {"http": {"url": "/a", "body": NAMED}, "runner": "api"},
        {"http": NAMED},
    ]
    plan = {
        "runners": {"api": {"type": "http", "url": "{{ env.HOOK }}"}},
        "defaults": {"failure_mode": "continue_on_error", "max_parallel": 1},
        "steps": [{"parallel": steps}],
    }
    ran = project.run(plan, env={"WHERE": VALUE, "HOOK": f"{server.url}/words/here"})
    first, second = server.seen
    assert (first.query["q"], first.headers["x-to"], first.json) == (VALUE, VALUE, {"to": [VALUE]})
    assert (second.path, second.body) == ("/words/here/a", VALUE.encode())
    assert ran.error == f"HTTP_STATUS: POST {{{{ env.HOOK }}}}?q={NAMED} answered 404"
    assert_nowhere(project, ran)


@pytest.fixture
def conversation(serve):
    server = serve(lambda seen: completion("ok"))
    steps = [{"prompt": f"At {NAMED}", "system": NAMED}, {"prompt": "Go on", "resume": True}]
    runners = {"ai": {"type": "openai", "url": server.url, "model": "m"}}
    return server, {"runners": runners, "steps": steps}


def test_a_prompt_and_the_history_of_the_next(project, conversation):
    server, plan = conversation
    ran = project.run(plan, env={"WHERE": VALUE})
    sent = [message["content"] for message in server.seen[1].json["messages"]]
    assert sent == [VALUE, f"At {VALUE}", "ok", "Go on"]
    assert_nowhere(project, ran)
    assert_nowhere(project, project.run(plan, "--mock", env={"WHERE": VALUE}))
    assert f"At {NAMED}" in project.run(plan, "--dry-run", env={"WHERE": "new"}).stdout


def test_an_answer_is_reused_only_for_the_same_value(project, conversation):
    server, plan = conversation
    for value, calls in [(VALUE, 2), (VALUE, 2), ("other", 4)]:
        ran = project.run(plan, "--resume", "ci-parallel-results", env={"WHERE": value})
        assert len(server.seen) == calls
        assert_nowhere(project, ran)


def test_a_cached_command_runs_again_for_another_value(project):
    project.write("input", "")
    plan = [
        {
            "run": f"echo {NAMED} >> ran",
            "cache": {"inputs": "input", "outputs": [], "env": ["!WHERE"]},
        }
    ]
    for value in (VALUE, VALUE, "other"):
        assert_nowhere(project, project.run(plan, env={"WHERE": value}))
    assert (project / "ran").read_text() == f"{VALUE}\nother\n"
