import pytest

from tests.support.server import events

USAGE = {"input_tokens": 7, "output_tokens": 3}


def said(text, **more):
    return {"type": "message", "content": [{"type": "output_text", "text": text}], **more}


def response(*output, status="completed", **more):
    return {"status": status, "output": list(output), "usage": USAGE, "error": None, **more}


def plan_for(server, *steps, **settings):
    runner = {"type": "openai-responses", "url": server.url + "/v1", "model": "m", **settings}
    return {"runners": {"ai": runner}, "steps": list(steps or [{"prompt": "hi", "retries": 0}])}


def test_only_what_was_set_is_sent_and_nothing_is_stored(project, serve):
    server = serve(lambda seen: response(said("a")))
    full = {"prompt": "b", "system": "s", "max_tokens": 9, "temperature": 0}
    project.run(plan_for(server, {"prompt": "b"}, full, api_key_env="KEY"), env={"KEY": "sk-test"})
    least = {"model": "m", "store": False, "input": [{"role": "user", "content": "b"}]}
    assert [seen.json for seen in server.seen] == [
        least,
        {**least, "instructions": "s", "max_output_tokens": 9, "temperature": 0},
    ]
    assert server.paths[0] == "/v1/responses"
    assert server.seen[0].headers["authorization"] == "Bearer sk-test"


def test_the_answer_leaves_out_reasoning_and_commentary(project, serve):
    output = [{"type": "reasoning", "summary": []}, said("Let me see.", phase="commentary")]
    ran = project.run(plan_for(serve(lambda seen: response(*output, said("a"), said("b")))))
    assert (ran.only["response"], ran.only["usage"]) == ("ab", {**USAGE, "cost_usd": None})


def test_a_schema_is_asked_for_natively(project, serve):
    server = serve(lambda seen: response(said('{"n": 1}')))
    schema = {"type": "object", "required": ["n"], "properties": {"n": {"type": "integer"}}}
    step = {"prompt": "hi", "output_schema": schema}
    ran = project.run(plan_for(server, step, params={"text": {"verbosity": "low"}}))
    asked = {"type": "json_schema", "name": "output", "strict": True}
    asked["schema"] = {**schema, "additionalProperties": False}
    assert server.seen[0].json["text"] == {"verbosity": "low", "format": asked}
    assert ran.only["output"] == {"n": 1}


def test_a_conversation_is_sent_whole(project, serve):
    server = serve(lambda seen: response(said("a")))
    project.run(plan_for(server, {"prompt": "one"}, {"prompt": "two", "resume": True}))
    assert [one["content"] for one in server.seen[1].json["input"]] == ["one", "a", "two"]


def incomplete(reason):
    return response(said("a"), status="incomplete", incomplete_details={"reason": reason})


ENDINGS = [
    (incomplete("max_output_tokens"), "TRUNCATED"),
    (response(said("a"), max_output_tokens=3), "TRUNCATED"),
    (incomplete("content_filter"), "REFUSED"),
    (incomplete("something_new"), "BAD_REPLY"),
    (response({"type": "message", "content": [{"type": "refusal", "refusal": "no"}]}), "REFUSED"),
    (response(status="failed", error={"code": "server_error", "message": "oops"}), "HTTP_STATUS"),
    (response({"type": "function_call"}), "BAD_REPLY"),
]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("body", "code"), ENDINGS)
def test_a_response_that_is_not_whole_fails(project, serve, body, code, stream):
    streamed = events({"type": f"response.{body['status']}", "response": body})
    ran = project.run(plan_for(serve(streamed if stream else lambda seen: body), stream=stream))
    assert ran.only["error"]["code"] == code


DELTA = {"type": "response.output_text.delta", "delta": "hé"}


def test_a_stream_gives_the_text_and_usage_of_its_last_event(project, serve):
    last = {"type": "response.completed", "response": response(said("héllo"))}
    ran = project.run(plan_for(serve(events(DELTA, last)), stream=True))
    assert (ran.only["response"], ran.only["usage"]["output_tokens"]) == ("héllo", 3)


@pytest.mark.parametrize("rest", [[], [{"type": "error", "code": "server_error", "message": "x"}]])
def test_a_stream_with_no_proper_end_fails(project, serve, rest):
    assert project.run(plan_for(serve(events(DELTA, *rest)), stream=True)).code == 1


def test_a_streamed_failure_shows_only_its_message(project, serve):
    failed = response(status="failed", error={"code": "server_error", "message": "oops"})
    server = serve(events({"type": "response.failed", "response": failed}))
    assert project.run(plan_for(server, stream=True)).error.endswith("reported an error: oops")
