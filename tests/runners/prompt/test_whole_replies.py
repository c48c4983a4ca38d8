"""Only a normal ending with some text, to a prompt that was read whole, completes a job."""

import json

import pytest

from tests.support.server import completion, events, in_turn

ENGLISH = "The quick brown fox jumps over the lazy dog, and then it rests. " * 300


def chat(text, reason="stop", usage=None):
    return completion(text, reason) | ({"usage": usage} if usage else {})


def chat_stream(text, reason="stop", usage=None):
    pieces = [{"choices": [{"delta": {"content": piece}}]} for piece in (text[:3], text[3:])]
    return events(*pieces, {"choices": [{"finish_reason": reason}], "usage": usage}, "[DONE]")


def message(text, reason="end_turn", usage=None):
    return {"content": [{"type": "text", "text": text}], "stop_reason": reason, "usage": usage}


def message_stream(text, reason="end_turn", usage=None):
    return events(
        {"type": "content_block_delta", "delta": {"type": "text_delta", "text": text}},
        {"type": "message_delta", "delta": {"stop_reason": reason}, "usage": usage},
    )


def response(text, reason="completed", usage=None):
    output = [{"type": "message", "content": [{"type": "output_text", "text": text}]}]
    return {"status": reason, "output": output, "usage": usage}


def response_stream(*arguments, **keys):
    return events({"type": "response.completed", "response": response(*arguments, **keys)})


KINDS = {
    chat: "openai",
    chat_stream: "openai",
    message: "anthropic",
    message_stream: "anthropic",
    response: "openai-responses",
    response_stream: "openai-responses",
}
every_api = pytest.mark.parametrize("api", KINDS, ids=lambda api: api.__name__)


@pytest.fixture
def ask(project, serve):
    def run(reply, api=chat, settings=None, **keys):
        runner = {"type": KINDS[api], "url": serve(in_turn(reply)).url, "model": "m"}
        runner |= {"stream": "stream" in api.__name__, **(settings or {})}
        step = {"prompt": "hi", "retries": 0, **keys}
        return project.run({"runners": {"ai": runner}, "steps": [step]}).only

    return run


def code_of(result):
    return result["error"]["code"] if result["error"] else None


@every_api
@pytest.mark.parametrize("reply", [("half", "OTHER"), ("",), ("<think>a</think>\n ",)])
def test_a_bad_reply_replaces_no_file(project, ask, api, reply):
    saved = project.write("saved", "old")
    assert code_of(ask(api(*reply), api, save_to="saved")) == "BAD_REPLY"
    assert saved.read_text() == "old"


@pytest.mark.parametrize("api", [chat, message, response])
def test_a_reply_without_a_finish_reason_needs_the_setting(ask, api):
    assert "add `finish_reasons: [none]`" in ask(api("a", None), api)["error"]["message"]
    assert ask(api("a", None), api, {"finish_reasons": ["none"]})["response"] == "a"


def test_the_setting_cannot_accept_a_reply_that_was_cut_off(ask):
    assert code_of(ask(chat("a", "length"), settings={"finish_reasons": ["length"]})) == "TRUNCATED"


def test_a_gateways_stop_does_not_hide_an_unknown_ending(ask):
    reply = chat("a")
    reply["choices"][0]["native_finish_reason"] = "OTHER"
    assert code_of(ask(reply)) == "BAD_REPLY"
    chunks = [{"delta": {"content": "a"}, "finish_reason": reason} for reason in ("OTHER", "stop")]
    stream = events(*({"choices": [chunk]} for chunk in chunks))
    assert code_of(ask(stream, chat_stream)) == "BAD_REPLY"


@every_api
def test_a_leading_think_block_is_not_part_of_the_response(ask, api):
    result = ask(api('\n<think>\n{"n": 0}</think>\n\n  {"n": 1}'), api)
    assert (result["response"], result["output"]) == ('  {"n": 1}', {"n": 1})


def test_thinking_is_left_out_before_the_schema_is_checked(ask):
    schema = {"type": "object", "required": ["n"]}
    assert ask(chat('<think>{"n": 0}</think>{"n": 1}'), output_schema=schema)["output"] == {"n": 1}


def test_a_think_tag_within_the_text_stays(ask):
    text = "Write <think>a</think> first."
    assert ask(chat(text))["response"] == text


def test_thinking_without_an_end_is_no_reply_and_is_kept_in_the_result(ask):
    result = ask(chat("<think>so far"))
    assert (code_of(result), result["response"]) == ("BAD_REPLY", "<think>so far")


def test_an_empty_reply_is_asked_for_again(ask):
    assert ask(in_turn(chat(""), chat("a")), retries=1)["response"] == "a"


@pytest.mark.parametrize(
    ("form", "printed", "outcome"),
    [
        ("text", "", "BAD_REPLY"),
        ("text", "<think>a</think>b", "b"),
        ("gemini", {"response": ""}, "BAD_REPLY"),
        ("claude", {"result": "a", "stop_reason": "max_tokens"}, "TRUNCATED"),
        ("claude", {"result": "a", "stop_reason": "refusal"}, "REFUSED"),
        ("claude", {"result": "a", "stop_reason": "odd"}, "AGENT_FAILED"),
        ("claude", {"result": "", "stop_reason": "tool_use", "structured_output": [1]}, "[1]"),
    ],
)
def test_a_command(project, form, printed, outcome):
    project.write("printed", printed)
    runner = {"type": "command", "format": form, "command": ["cat", "printed"]}
    result = project.run({"runners": {"agent": runner}, "steps": [{"prompt": "hi"}]}).only
    assert (code_of(result) or result["response"]) == outcome


@pytest.mark.parametrize(("text", "outcome"), [(None, "BAD_REPLY"), ("<think>a</think>b", "b")])
def test_an_a2a_agent(project, serve, text, outcome):
    artifacts = [{"parts": [{"kind": "text", "text": text}]}] if text else []
    task = {"id": "1", "status": {"state": "completed"}, "artifacts": artifacts}
    runner = {"type": "a2a", "url": serve(in_turn({"url": "/rpc"}, {"result": task})).url}
    result = project.run({"runners": {"agent": runner}, "steps": [{"prompt": "hi"}]}).only
    assert (code_of(result) or result["response"]) == outcome


def counted(tokens, **more):
    return {"prompt_tokens": tokens, "input_tokens": tokens, **more}


@every_api
def test_a_prompt_that_the_server_has_cut_is_truncated(ask, api):
    result = ask(api("a", usage=counted(256)), api, prompt=ENGLISH)
    assert (code_of(result), result["usage"]["input_tokens"]) == ("TRUNCATED", 256)
    assert "read only 256 tokens of a prompt that has at least 3,900" in result["error"]["message"]


@pytest.mark.parametrize(
    ("usage", "code"),
    [
        (counted(0), None),
        (counted(1), None),
        (counted(3000), None),
        (counted(1000), "TRUNCATED"),
        (counted(2048), "TRUNCATED"),
        (counted(256, prompt_tokens_details={"cached_tokens": 255}), "TRUNCATED"),
        (counted(256, prompt_tokens_details={"cached_tokens": 4000}), None),
        (counted(256, cache_read_input_tokens=4000), None),
    ],
)
def test_which_counts_are_too_low(ask, usage, code):
    assert code_of(ask(chat("a", usage=usage), prompt=ENGLISH)) == code


def test_a_server_may_shorten_a_prompt_if_it_is_asked_to(ask):
    settings = {"params": {"truncation": "auto"}}
    assert code_of(ask(chat("a", usage=counted(256)), settings=settings, prompt=ENGLISH)) is None


# Each has no more than the fewest tokens that a tokenizer is known to make of it.
@pytest.mark.parametrize(
    ("piece", "tokens"),
    [
        ("我们今天下午在公司讨论这个问题的解决方案。", 8),
        ("ありがとうございました。よろしくお願いいたします。", 5),
        ("안녕하세요 오늘 날씨가 좋습니다 ", 5),
        ("Правительство рассматривает предложение ", 3),
        ("भारत सरकार ने आज घोषणा की ", 6),
        ("ประเทศไทยมีประชากรมาก", 4),
        ("=" * 79 + "\n" + " " * 80, 2),
        ("─" * 64, 4),
        (json.dumps([0] * 10), 10),
    ],
)
def test_text_that_tokenizers_pack_tightly_is_safe(project, ask, piece, tokens):
    project.write("text", (piece * 201).encode())
    reply = chat("a", usage=counted(tokens * 201))
    assert code_of(ask(reply, prompt="{{ 'text' | read }}")) is None


@pytest.mark.parametrize("keys", [{}, {"output_schema": {"type": "object"}}])
def test_thinking_without_an_end_is_named_and_not_sent_again(project, serve, keys):
    runner = {"type": "openai", "url": serve(in_turn(chat("<think>a"))).url, "model": "m"}
    steps = [{"prompt": "hi", **keys}]
    result = project.run({"runners": {"ai": runner | {"stream": False}}, "steps": steps}).only
    assert "stopped inside its <think> block" in result["error"]["message"]
    assert result["attempts"] == 1
