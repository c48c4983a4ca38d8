import json

import pytest

from tests.support.server import completion, echo, events, in_turn, never, status

SCHEMA = {
    "type": "object",
    "required": ["n"],
    "properties": {"n": {"type": "integer", "minimum": 1}, "note": {"type": "string"}},
}
USAGE = {"input_tokens": 7, "output_tokens": 3, "cost_usd": None}


def plan_for(server, *steps, kind="openai", **settings):
    runner = {"type": kind, "url": server.url + "/v1", "model": "m", **settings}
    return {"runners": {"ai": runner}, "steps": list(steps or [{"prompt": "hi"}])}


def chunk(text, finish=None):
    return {"choices": [{"delta": {"content": text}, "finish_reason": finish}]}


def message(text, stop="end_turn"):
    content = [{"type": "thinking", "thinking": "hm"}, {"type": "text", "text": text}]
    return {
        "content": content,
        "stop_reason": stop,
        "usage": {"input_tokens": 2, "cache_read_input_tokens": 5, "output_tokens": 3},
    }


def message_events(stop):
    return events(
        {"type": "message_start", "message": {"usage": {"input_tokens": 7, "output_tokens": 1}}},
        {"type": "content_block_start", "content_block": {"type": "text", "text": ""}},
        {"type": "content_block_delta", "delta": {"type": "text_delta", "text": "héllo"}},
        {"type": "something_new"},
        *(
            [
                {
                    "type": "message_delta",
                    "delta": {"stop_reason": stop},
                    "usage": {"output_tokens": 3, "input_tokens": None},
                }
            ]
            if stop
            else []
        ),
    )


def test_only_what_was_set_is_sent_and_an_item_is_one_exact_message(project, serve):
    server, item = serve(echo), "hi\nrole: system {{ env.HOME }}"
    full = {"prompt": "b", "system": "s", "model": "big", "max_tokens": 9, "temperature": 0}
    plan = plan_for(
        server,
        {"for_each": {"file": str(project.write("items.json", [item]))}, "prompt": "{{ item }}"},
        full,
        api_key_env="KEY",
        price={"input": 1, "output": 10},
    )
    ran = project.run(plan, env={"KEY": "sk-test"})
    messages = [{"role": "system", "content": "s"}, {"role": "user", "content": "b"}]
    assert [seen.json for seen in server.seen] == [
        {"model": "m", "messages": [{"role": "user", "content": item}]},
        {"model": "big", "messages": messages, "max_tokens": 9, "temperature": 0},
    ]
    assert (server.paths[0], server.seen[0].headers["authorization"]) == (
        "/v1/chat/completions",
        "Bearer sk-test",
    )
    assert ran["step_1"]["usage"] == ran["step_2"]["usage"] == {**USAGE, "cost_usd": 0.000037}
    assert ran.results["usage"] == {"input_tokens": 14, "output_tokens": 6, "cost_usd": 0.000074}


def test_settings_take_templates(project, serve):
    server = serve(events(chunk("a", "stop")))
    plan = plan_for(
        server,
        url="{{ env.URL }}/v1/?api-version=1",
        stream="{{ env.STREAM }}",
        params={"seed": "{{ 1 + 1 }}"},
        headers={"X-A": "{{ env.STREAM }}"},
    )
    assert project.run(plan, env={"URL": server.url, "STREAM": "true"}).only["response"] == "a"
    (seen,) = server.seen
    assert (seen.target, seen.json["seed"], seen.json["stream"], seen.headers["x-a"]) == (
        "/v1/chat/completions?api-version=1",
        2,
        True,
        "true",
    )
    ran = project.run(plan, env={"URL": server.url, "STREAM": "maybe"})
    assert (ran.code, "'stream' must be true or false" in ran.stderr) == (2, True)


@pytest.mark.parametrize("env", [{}, {"KEY": " "}])
def test_a_missing_key_is_found_before_anything_runs(project, serve, env):
    plan = plan_for(serve(echo), {"run": "touch ran"}, {"prompt": "hi"}, api_key_env="KEY")
    for whole in (plan, [{"plan": plan}]):
        ran = project.run(whole, env=env)
        assert (ran.code, "KEY, is not set" in ran.stderr, (project / "ran").exists()) == (
            2,
            True,
            False,
        )


def test_a_429_is_waited_out(project, serve):
    server = serve(in_turn(status(429, retry_after=1), echo))
    assert project.run(plan_for(server)).only["attempts"] == 2
    assert server.seen[1].at - server.seen[0].at >= 1


def test_an_exhausted_quota_stops_the_runner(project, serve):
    server = serve(
        in_turn(status(429, {"error": {"type": "insufficient_quota", "message": "Pay up"}}))
    )
    ran = project.run(
        plan_for(
            server,
            {
                "for_each": {"range": 200},
                "tolerate": "all",
                "failure_mode": "continue_on_error",
                "prompt": "hi",
            },
        )
    )
    assert (ran.code, ran.results["error"]["code"], len(server.seen) <= 4) == (1, "QUOTA", True)


def test_the_cap_goes_under_the_name_that_the_server_takes(project, serve):
    refusal = {"error": {"code": "unsupported_parameter", "param": "max_tokens", "message": "no"}}
    server = serve(lambda seen: status(400, refusal) if "max_tokens" in seen.json else echo(seen))
    ran = project.run(
        plan_for(
            server,
            {"for_each": [1, 2], "max_parallel": 1, "retries": 0, "prompt": "hi", "max_tokens": 5},
        )
    )
    assert (ran.code, [seen.json.get("max_completion_tokens") for seen in server.seen]) == (
        0,
        [None, 5, 5],
    )


def outcomes(project, serve, cases, **settings):
    """One runner for each answer, since some answers put a runner out of action."""
    servers = [serve(in_turn(answer)) for answer, _ in cases]
    runners = {
        f"r{n}": {"url": server.url, "model": "m", **settings} for n, server in enumerate(servers)
    }
    jobs = [{"runner": name, "prompt": "hi"} for name in runners]
    ran = project.run(
        {
            "runners": runners,
            "steps": [
                {
                    "parallel": jobs,
                    "retries": 1,
                    "max_parallel": 32,
                    "failure_mode": "continue_on_error",
                }
            ],
        }
    )
    results = list(ran.only["steps"].values())
    got = [
        (one["error"]["code"] if one["error"] else one["response"], one["attempts"])
        for one in results
    ]
    assert got == [expected for _, expected in cases]
    return results


def test_what_each_chat_completion_comes_to(project, serve):
    results = outcomes(
        project,
        serve,
        [
            (completion("par", "length"), ("TRUNCATED", 1)),
            (
                {
                    **completion("a"),
                    "usage": {
                        "prompt_tokens": 7,
                        "completion_tokens": 1,
                        "total_tokens": 10,
                        "cost": 0.5,
                    },
                },
                ("a", 1),
            ),
            (completion("", "length"), ("TRUNCATED", 1)),
            (completion(None, refusal="no"), ("REFUSED", 1)),
            (completion("", "content_filter"), ("REFUSED", 1)),
            (completion(None, "tool_calls"), ("BAD_REPLY", 1)),
            (completion(None), ("BAD_REPLY", 2)),
            (completion([{"type": "text", "text": "a"}]), ("a", 1)),
            ({"error": {"code": 502, "message": "down"}}, ("HTTP_STATUS", 2)),
            ({"error": {"code": 402}}, ("QUOTA", 1)),
            ({"error": "odd"}, ("HTTP_STATUS", 2)),
            ({"choices": []}, ("BAD_REPLY", 2)),
            ("<html>", ("BAD_REPLY", 2)),
            (status(401), ("AUTH", 1)),
            (status(400, [{"error": {"message": "API key not valid"}}]), ("AUTH", 1)),
            (status(400, {"error": {"code": "content_filter", "message": "x"}}), ("REFUSED", 1)),
            (status(400, "bad"), ("HTTP_STATUS", 1)),
            (status(500, x_should_retry="false"), ("HTTP_STATUS", 1)),
            (events(chunk("un"), chunk("asked", "stop")), ("unasked", 1)),
        ],
        type="openai",
    )
    assert (results[0]["response"], results[0]["usage"], results[1]["usage"]) == (
        "par",
        USAGE,
        {**USAGE, "cost_usd": 0.5},
    )


def test_what_each_stream_comes_to(project, serve):
    usage = {"choices": [], "usage": {"prompt_tokens": 7, "completion_tokens": 3}}
    big = "x" * 2_000_000
    results = outcomes(
        project,
        serve,
        [
            (
                events(
                    {"choices": []},
                    {"choices": [{}]},
                    chunk("hé"),
                    chunk("llo", "stop"),
                    usage,
                    "[DONE]",
                ),
                ("héllo", 1),
            ),
            (events(chunk("a")), ("CONNECTION", 2)),
            (events(chunk("a"), "[DONE]"), ("CONNECTION", 2)),
            (events(chunk("a"), {"error": {"message": "x"}}, "[DONE]"), ("HTTP_STATUS", 2)),
            (completion("whole"), ("whole", 1)),
            (status(404), ("HTTP_STATUS", 1)),
        ],
        type="openai",
        stream=True,
    )
    assert results[0]["usage"] == USAGE
    ran = project.run(
        plan_for(
            serve(events(chunk(big, "stop"))),
            {"prompt": "hi", "max_tokens": 99999, "save_to": "big"},
        )
    )
    assert (ran.code, ran.only["truncated"], (project / "big").read_text() == big) == (
        0,
        True,
        True,
    )


def test_what_each_anthropic_message_comes_to(project, serve):
    limit = {
        "error": {
            "type": "rate_limit_error",
            "message": "x",
            "details": {"error_code": "enforced_spend_limit_reached"},
        }
    }
    results = outcomes(
        project,
        serve,
        [
            (message("a"), ("a", 1)),
            (message_events("end_turn"), ("héllo", 1)),
            (message_events(None), ("CONNECTION", 2)),
            (message("a", "max_tokens"), ("TRUNCATED", 1)),
            (message("a", "refusal"), ("REFUSED", 1)),
            (message("a", "schema_enforcement_failed"), ("BAD_REPLY", 2)),
            (events({"type": "error", "error": {"type": "overloaded_error"}}), ("HTTP_STATUS", 2)),
            (status(529), ("HTTP_STATUS", 2)),
            (status(429, limit), ("QUOTA", 1)),
            (status(400, "bad"), ("HTTP_STATUS", 1)),
        ],
        type="anthropic",
        stream=True,
    )
    assert results[0]["usage"] == results[1]["usage"] == USAGE


def test_what_anthropic_is_sent(project, serve):
    server = serve(in_turn(message('{"n": 1}')))
    steps = [
        {"prompt": "hi", "system": "s"},
        {"prompt": "hi", "output_schema": SCHEMA},
        {"prompt": "hi", "output_schema": {"type": "object"}},
    ]
    assert (
        project.run(
            plan_for(server, *steps, kind="anthropic", api_key_env="KEY"), env={"KEY": "k-1"}
        ).code
        == 0
    )
    plain, native, spelt_out = server.seen
    assert plain.json == {
        "model": "m",
        "max_tokens": 8192,
        "system": "s",
        "messages": [{"role": "user", "content": "hi"}],
    }
    assert (plain.path, plain.headers["x-api-key"], plain.headers["anthropic-version"]) == (
        "/v1/messages",
        "k-1",
        "2023-06-01",
    )
    assert native.json["output_config"]["format"]["schema"]["properties"]["n"] == {
        "type": "integer",
        "description": "(minimum: 1)",
    }
    assert ("output_config" in spelt_out.json, '{"type": "object"}' in spelt_out.prompt) == (
        False,
        True,
    )


def test_a_mismatch_is_asked_about_once_and_both_attempts_count(project, serve):
    mended = serve(in_turn(completion('{"n": 0}'), completion('Sure:\n```json\n{"n": 2}\n```')))
    ran = project.run(plan_for(mended, {"prompt": "hi", "output_schema": SCHEMA, "retries": 0}))
    assert (ran.only["output"], ran.only["attempts"], ran.only["usage"]["input_tokens"]) == (
        {"n": 2},
        2,
        14,
    )
    assert [one["role"] for one in mended.seen[1].json["messages"]] == ["user", "assistant", "user"]
    assert "0 is less than the minimum of 1" in mended.seen[1].prompt

    stubborn = serve(in_turn(completion("no")))
    ran = project.run(plan_for(stubborn, {"prompt": "hi", "output_schema": SCHEMA}))
    assert (ran.only["error"]["code"], ran.only["response"], len(stubborn.seen)) == (
        "SCHEMA_MISMATCH",
        "no",
        2,
    )


def test_what_was_adapted_is_undone_and_a_server_without_schemas_is_told_in_words(project, serve):
    server = serve(
        in_turn(
            completion('{"n": 1, "note": null}'),
            status(400, "response_format is unknown"),
            completion('{"n": 1}'),
        )
    )
    ran = project.run(
        plan_for(
            server,
            {"for_each": [1, 2, 3], "max_parallel": 1, "prompt": "hi", "output_schema": SCHEMA},
        )
    )
    assert (
        [json.loads(one["response"]) for one in ran.only["results"]]
        == ran.only["output"]
        == [{"n": 1}] * 3
    )
    assert server.seen[0].json["response_format"]["json_schema"]["strict"] is True
    assert ["JSON Schema" in seen.prompt for seen in server.seen] == [False, False, True, True]


def test_a_cancel_closes_the_stream(project, serve):
    server = serve(never)
    ran = project.run(plan_for(server, {"prompt": "hi", "timeout": 1, "retries": 0}, stream=True))
    assert (ran.only["error"]["code"], server.dropped) == ("TIMEOUT", 1)


def test_conversations_continue_fork_and_stay_apart(project, serve):
    server = serve(echo)
    ran = project.run(
        plan_for(
            server,
            {"prompt": "first", "system": "s"},
            {"id": "a", "async": True, "prompt": "a"},
            {"id": "b", "async": True, "prompt": "b"},
            {"id": "c", "async": True, "prompt": "c", "resume": False},
            {"action": "join", "depends_on": ["a", "b", "c"]},
            {
                "for_each": ["x", "y"],
                "max_parallel": 1,
                "steps": [
                    {"prompt": "{{ item }}", "resume": True},
                    {"prompt": "{{ item }}2", "resume": True},
                ],
            },
            {"id": "d", "async": True, "prompt": "d", "resume": True},
            {"prompt": "second", "resume": True, "depends_on": "d"},
            {"prompt": "fresh"},
            {"prompt": "last", "resume": True},
        )
    )
    heard = {
        seen.prompt: [one["content"] for one in seen.json["messages"][:-1]] for seen in server.seen
    }
    first = ["s", "first", "re: first"]
    assert (ran.code, heard) == (
        0,
        {
            "first": ["s"],
            **dict.fromkeys("abxyd", first),
            "c": [],
            "x2": [*first, "x", "re: x"],
            "y2": [*first, "y", "re: y"],
            "second": [*first, "d", "re: d"],
            "fresh": [],
            "last": ["fresh", "re: fresh"],
        },
    )


def answered(project, serve, *answers, step=(), **settings):
    plan = plan_for(
        serve(in_turn(*answers)), {"prompt": "hi", "retries": 0, **dict(step)}, **settings
    )
    return project.run(plan)


def waits_in(ran):
    return [event["delay"] for event in ran.events if event["event"] == "step_retrying"]


@pytest.mark.parametrize(
    ("reason", "code"),
    [
        ("content_filter: RECITATION", "REFUSED"),
        ("SAFETY", "REFUSED"),
        ("guardrail_intervened", "REFUSED"),
        ("MAX_TOKENS", "TRUNCATED"),
        ("model_length", "TRUNCATED"),
        ("network_error", "BAD_REPLY"),
        ("MALFORMED_FUNCTION_CALL", "BAD_REPLY"),
    ],
)
def test_an_ending_that_speaks_of_trouble_fails(project, serve, reason, code):
    assert answered(project, serve, completion("half", reason)).only["error"]["code"] == code


@pytest.mark.parametrize(
    "answer",
    [
        {"choices": [{"finish_reason": "content_filter: PROHIBITED_CONTENT"}]},
        {"choices": [{**completion("half")["choices"][0], "native_finish_reason": "RECITATION"}]},
        events(chunk("half", "content_filter"), chunk("", "stop")),
    ],
    ids=["no message", "native reason", "later stop"],
)
def test_a_filtered_reply_is_refused_in_any_shape(project, serve, answer):
    assert answered(project, serve, answer).only["error"]["code"] == "REFUSED"


def test_a_refusal_keeps_its_text_and_usage(project, serve):
    result = answered(project, serve, completion("half", "content_filter: OTHER")).only
    assert result["response"] == "half"
    assert result["usage"] == USAGE


def text_delta(text):
    return {"type": "content_block_delta", "delta": {"type": "text_delta", "text": text}}


@pytest.mark.parametrize(
    ("kind", "piece", "end"),
    [
        ("openai", chunk, chunk("", "stop")),
        ("anthropic", text_delta, {"type": "message_delta", "delta": {"stop_reason": "end_turn"}}),
    ],
)
def test_a_surrogate_pair_split_over_two_chunks_is_one_character(project, serve, kind, piece, end):
    stream = events(piece("a\ud83d"), piece("\ude00b"), end)
    assert answered(project, serve, stream, kind=kind, stream=True).only["response"] == "a😀b"


@pytest.mark.parametrize(
    "figure", ["1e308", "1e999", "-3", "true", "NaN", "9" * 5000], ids=lambda one: one[:5]
)
@pytest.mark.parametrize("kind", ["openai", "anthropic"])
def test_impossible_usage_is_unknown(project, serve, kind, figure):
    names = ["prompt_tokens", "completion_tokens", "cost", "input_tokens", "output_tokens"]
    usage = {**dict.fromkeys(names, "?"), "cache_read_input_tokens": 5}
    reply = {**completion("a"), **message("a"), "usage": usage}
    body = json.dumps(reply).replace('"?"', figure)
    result = answered(project, serve, body, kind=kind, price={"input": 1, "output": 1}).only
    assert result["response"] == "a"
    assert set(result["usage"].values()) == {None}


@pytest.mark.parametrize(("kind", "reply"), [("openai", completion), ("anthropic", message)])
def test_usage_that_is_no_mapping_does_not_lose_the_answer(project, serve, kind, reply):
    assert (
        answered(project, serve, {**reply("a"), "usage": "n/a"}, kind=kind).only["response"] == "a"
    )


def google_error(code, *details):
    return status(code, [{"error": {"code": code, "message": "no", "details": details}}])


def quota_failure(quota_id):
    return {
        "@type": "type.googleapis.com/google.rpc.QuotaFailure",
        "violations": [{"quotaId": quota_id}],
    }


RETRY_INFO = {"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": "0.7s"}


@pytest.mark.parametrize(
    "answer",
    [
        status(402, {"error": {"message": "too much in flight"}}, retry_after=0.7),
        google_error(429, quota_failure("GenerateRequestsPerMinutePerProjectPerModel"), RETRY_INFO),
        status(503, retry_after=0.7),
        status(409, retry_after=0.7),
    ],
    ids=lambda answer: str(answer.status),
)
def test_the_wait_that_a_provider_asks_for_is_obeyed(project, serve, answer):
    ran = answered(project, serve, answer, echo, step={"retries": 1})
    assert ran.only["response"] == "re: hi"
    assert waits_in(ran) == [0.7]


@pytest.mark.parametrize(
    ("answer", "code"),
    [
        (status(402), "QUOTA"),
        (status(403, {"error": {"message": "Key limit exceeded (total limit)"}}), "QUOTA"),
        (
            google_error(
                429, quota_failure("GenerateRequestsPerDayPerProjectPerModel"), RETRY_INFO
            ),
            "QUOTA",
        ),
        (google_error(400, {"reason": "API_KEY_INVALID"}), "AUTH"),
        (status(403, {"error": {"message": "Invalid API key"}}), "AUTH"),
    ],
)
def test_a_spent_quota_or_a_bad_key_is_never_tolerated(project, serve, answer, code):
    assert answered(project, serve, answer, step={"tolerate": 1}).results["error"]["code"] == code


@pytest.mark.parametrize(
    ("said", "code"),
    [
        ("Blocked by a guardrail: insufficient_quota", "REFUSED"),
        ("No access to this model", "HTTP_STATUS"),
    ],
)
def test_a_403_fails_only_its_own_job(project, serve, said, code):
    step = {"for_each": [1, 2], "max_parallel": 1, "tolerate": 1}
    ran = answered(project, serve, status(403, {"error": {"message": said}}), echo, step=step)
    assert ran.code == 0
    assert [failure["code"] for failure in ran.results["failures"]] == [code]


@pytest.mark.parametrize(
    "answer",
    [status(400, "output_config.format: not supported"), message("{", "schema_enforcement_failed")],
    ids=["rejected", "not enforced"],
)
def test_anthropic_falls_back_to_the_prompt_and_keeps_its_effort(project, serve, answer):
    server = serve(in_turn(answer, message('{"n": 1}')))
    step = {"prompt": "hi", "output_schema": SCHEMA, "retries": 0}
    params = {"output_config": {"effort": "low"}}
    assert project.run(plan_for(server, step, kind="anthropic", params=params)).only["output"] == {
        "n": 1
    }
    assert server.seen[1].json["output_config"] == {"effort": "low"}
    assert "JSON Schema" in server.seen[1].prompt


def test_the_fallback_is_tried_only_once(project, serve):
    ran = answered(project, serve, status(400, "bad schema"), step={"output_schema": SCHEMA})
    assert ran.only["attempts"] == 2


@pytest.mark.parametrize(
    ("settings", "streams"),
    [
        ({"params": {"max_tokens": 64000}}, True),
        ({"params": {"max_completion_tokens": 16385}}, True),
        ({"params": {"max_tokens": 16384}}, False),
        ({"params": {"max_tokens": 64000}, "stream": False}, False),
        ({"params": {"max_tokens": 64000, "stream": False}}, False),
    ],
)
def test_a_high_cap_in_params_turns_streaming_on(project, serve, settings, streams):
    server = serve(echo)
    project.run(plan_for(server, **settings))
    assert server.seen[0].json.get("stream", False) is streams


def test_an_ambiguous_reply_is_asked_about_again(project, serve):
    replies = (
        completion('Like {"n": 1, "note": "an example"}. Mine: {"n": 2}'),
        completion('{"n": 2}'),
    )
    assert answered(project, serve, *replies, step={"output_schema": SCHEMA}).only["output"] == {
        "n": 2
    }


def test_a_runners_query_is_sent_as_written(project, serve):
    server = serve(echo)
    project.run(plan_for(server, url=server.url + "/a%3Ab?sig=a%2Fb"))
    assert server.seen[0].target == "/a%3Ab/chat/completions?sig=a%2Fb"


def test_headers_can_replace_the_anthropic_version(project, serve):
    server = serve(in_turn(message("a")))
    project.run(plan_for(server, kind="anthropic", headers={"Anthropic-Version": "2026-10-21"}))
    assert server.seen[0].headers["anthropic-version"] == "2026-10-21"


def test_cached_input_is_priced_like_any_other(project, serve):
    ran = answered(
        project, serve, message("a"), kind="anthropic", price={"input": 1e6, "output": 0}
    )
    assert ran.only["usage"]["cost_usd"] == 7
