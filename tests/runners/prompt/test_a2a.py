import json
from urllib.request import ProxyHandler, Request, build_opener

import pytest

from tests.support.server import hang_up, in_turn, never, status

pytestmark = pytest.mark.filterwarnings("ignore")  # the SDK's own


@pytest.fixture(params=["1.0", "0.3"])
def agent(request):
    from tests.support.agent import Agent  # the SDK takes a second to import

    agent = Agent(request.param)
    yield agent
    agent.close()


def plan_for(url, *steps, **settings):
    return {"runners": {"agent": {"type": "a2a", "url": url, **settings}}, "steps": list(steps)}


def state_on_server(agent, text):
    (task_id,) = [task_id for heard, _, task_id in agent.heard if heard == text]
    body = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "GetTask", "params": {"id": task_id}})
    request = Request(
        f"{agent.url}/rpc",
        body.encode(),
        {"A2A-Version": "1.0", "Content-Type": "application/json"},
    )
    with build_opener(ProxyHandler({})).open(request) as answer:
        return json.load(answer)["result"]["status"]["state"]


def test_each_way_that_a_task_ends(project, agent):
    step = {
        "for_each": ["hi", "direct", "fail", "reject", "ask", "hang"],
        "max_parallel": 6,
        "tolerate": "all",
        "timeout": 3,
        "prompt": "{{ item }}",
    }
    values = project.run(plan_for(agent.url, step)).only["output"]
    assert values[:3] == [
        "echo: hi",
        "at once",
        {"error": "the agent's task ended as failed: because", "error_type": "AGENT_FAILED"},
    ]
    assert [value["error_type"] for value in values[3:]] == ["REFUSED", "AGENT_FAILED", "TIMEOUT"]
    assert (state_on_server(agent, "hang"), len(agent.heard)) == ("TASK_STATE_CANCELED", 6)


def test_fail_fast_cancels_the_task_on_the_server(project, agent):
    ran = project.run(plan_for(agent.url, {"for_each": ["hang", "fail"], "prompt": "{{ item }}"}))
    assert (ran.only["results"][0]["status"], state_on_server(agent, "hang")) == (
        "cancelled",
        "TASK_STATE_CANCELED",
    )


def test_a_conversation_continues_in_its_context_and_a_fork_is_told_the_history(project, agent):
    steps = [
        {"prompt": "one"},
        {"id": "fork", "async": True, "prompt": "aside"},
        {"prompt": "two", "resume": True, "depends_on": "fork"},
    ]
    assert project.run(plan_for(agent.url, *steps)).code == 0
    one, fork, two = agent.heard
    assert (two[:2], fork[1] != one[1], "echo: one" in fork[0]) == (("two", one[1]), True, True)


def card(url="/rpc"):
    return {"url": url, "protocolVersion": "0.3.0"}


def task(state, **more):
    return {"result": {"kind": "task", "id": "t", "status": {"state": state}, **more}}


@pytest.mark.parametrize("answer", [hang_up, status(500), never])
def test_a_send_whose_fate_is_unknown_is_never_repeated(project, serve, answer):
    server = serve(in_turn(card(), answer))
    ran = project.run(plan_for(server.url, {"prompt": "hi", "retries": 3, "timeout": 1}))
    assert (ran.code, server.paths.count("/rpc")) == (1, 1)


def test_a_send_that_was_turned_away_and_a_failed_poll_are_repeated(project, serve):
    done = task("completed", artifacts=[{"parts": [{"data": {"n": [3.0, 1.5]}}]}])
    server = serve(in_turn(status(404), card(), status(429), task("working"), status(502), done))
    ran = project.run(
        plan_for(server.url, {"prompt": "hi", "retries": 1, "output_schema": {"type": "object"}})
    )
    assert ran.only["response"] == '{"n": [3, 1.5]}'
    assert [seen.json["method"] for seen in server.seen[2:]] == ["message/send"] * 2 + [
        "tasks/get"
    ] * 2


def test_a_card_cannot_send_the_key_elsewhere(project, serve):
    other = serve(in_turn(status(401)))
    interface = {
        "url": other.url,
        "protocolBinding": "JSONRPC",
        "protocolVersion": "1.0",
        "tenant": "team",
    }
    home = serve(in_turn({"supportedInterfaces": [interface]}))
    ran = project.run(
        plan_for(home.url, {"prompt": "hi"}, api_key_env="KEY", headers={"x-key": "b"}),
        env={"KEY": "key-a"},
    )
    assert (
        home.seen[0].headers["authorization"],
        other.seen[0].headers.keys() & {"authorization", "x-key"},
    ) == ("Bearer key-a", set())
    assert (other.seen[0].json["params"]["tenant"], "no key was sent there" in ran.error) == (
        "team",
        True,
    )


def test_what_is_not_an_agent(project, serve):
    cases = {
        "no agent card": [status(404)],
        "no JSON-RPC interface": [{"url": "/", "preferredTransport": "GRPC"}],
        "not JSON": ["<html>"],
        "does not answer as an A2A agent": [card(), {"result": {}}],
        "error -32603: boom": [card(), {"error": {"code": -32603, "message": "boom"}}],
        "error -32001": [card(), task("working"), {"error": {"code": -32001}}],
    }
    runners = {
        f"r{n}": {"type": "a2a", "url": serve(in_turn(*answers)).url}
        for n, answers in enumerate(cases.values())
    }
    ran = project.run(
        {
            "runners": runners,
            "steps": [{"prompt": "hi", "runner": name, "tolerate": 1} for name in runners],
        }
    )
    for said, failure in zip(cases, ran.results["failures"], strict=True):
        assert said in failure["message"]


def answered_with(project, serve, *parts):
    server = serve(in_turn(card(), task("completed", artifacts=[{"parts": parts}])))
    return project.run(plan_for(server.url, {"prompt": "hi"})).only


@pytest.mark.parametrize(
    ("parts", "response"),
    [
        ([{"raw": "aMOpbGxv"}], "héllo"),
        ([{"kind": "file", "file": {"bytes": "aGk="}}], "hi"),
        ([{"raw": "aMM"}, {"raw": "qQ"}], "hé"),
        ([{"kind": "file", "file": {"uri": "urn:report"}}], "urn:report"),
        ([{"text": "See:"}, {"url": "urn:a"}, {"url": "urn:b"}], "See:\nurn:a\nurn:b"),
        ([{"raw": "iVBORw==", "mediaType": "image/png"}], "data:image/png;base64,iVBORw=="),
        ([{"text": "\ud83d"}, {"text": "\ude00"}], "😀"),
    ],
)
def test_the_response_has_every_part(project, serve, parts, response):
    assert answered_with(project, serve, *parts)["response"] == response


@pytest.mark.parametrize("part", [{"hologram": 1}, {"kind": "file", "file": {}}, {"raw": "a"}])
def test_an_answer_that_cannot_be_read_fails(project, serve, part):
    assert answered_with(project, serve, part)["error"]["code"] == "BAD_REPLY"


@pytest.mark.parametrize(
    ("given", "requested"),
    [
        ("/card.json?sig=a%2Fb", "/card.json?sig=a%2Fb"),
        ("/?sig=a%2F/", "/.well-known/agent-card.json?sig=a%2F/"),
    ],
)
def test_the_queries_of_the_card_and_its_endpoint_are_sent_as_written(
    project, serve, given, requested
):
    server = serve(in_turn(card("/rpc?sig=%3A"), task("completed")))
    project.run(plan_for(server.url + given, {"prompt": "hi"}))
    assert [seen.target for seen in server.seen] == [requested, "/rpc?sig=%3A"]


@pytest.mark.parametrize(
    ("answers", "code"), [([status(403)], "AUTH"), ([card(), status(403)], "HTTP_STATUS")]
)
def test_a_403_stops_the_runner_only_if_it_is_for_the_card(project, serve, answers, code):
    ran = project.run(plan_for(serve(in_turn(*answers)).url, {"prompt": "hi"}))
    assert ran.only["error"]["code"] == code
