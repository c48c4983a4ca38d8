"""What docs/runners.md states."""

import json

import pytest
from aiohttp import web

from ci_parallel import UsageError
from tests.support.server import completion, echo, in_turn, status
from tests.support.virtual import simulate

HI = {"prompt": "hi"}
CARD = {"url": "/rpc", "protocolVersion": "0.3.0"}
MESSAGE = {"content": [{"type": "text", "text": "a"}], "stop_reason": "end_turn"}


def model(server, **settings):
    return {"type": "openai", "url": server.url, "model": "m", **settings}


def says(word):
    return {"type": "command", "command": ["echo", word]}


def task(state, **more):
    return {"result": {"kind": "task", "id": "t", "status": {"state": state}, **more}}


def a2a(server, **settings):
    return {"type": "a2a", "url": server.url, **settings}


def test_a_prompt_uses_its_own_runner_and_else_the_default(run):
    plan = {
        "runners": {"one": says("one"), "two": says("two")},
        "defaults": {"runner": "two"},
        "steps": [{**HI, "runner": "one"}, HI],
    }
    assert [step["response"] for step in run(plan)["steps"].values()] == ["one", "two"]


def test_a_prompt_uses_the_only_prompt_runner_of_the_nearest_plan(project, run):
    project.write(".github/ci-parallel.yml", {"runners": {"far": says("profile")}})
    inner = {"runners": {"near": says("inner")}, "steps": [{"id": "a", **HI}]}
    plan = {
        "runners": {"own": says("outer"), "web": {"type": "http"}},
        "steps": [HI, {"plan": inner}],
    }
    outer, sub_plan = run(plan)["steps"].values()
    assert [outer["response"], sub_plan["steps"]["a"]["response"]] == ["outer", "inner"]


def test_a_prompt_must_choose_between_two_runners(run):
    with pytest.raises(UsageError, match="runner"):
        run({"runners": {"one": says("one"), "two": says("two")}, "steps": [HI]})


def test_a_prompt_file_is_beside_the_plan_or_else_in_the_workspace(project, run_step):
    for name in ("both.md", "lib/both.md", "only.md"):
        project.write(name, f"from {name}")
    project.write("lib/sub.yml", [{"prompt": {"file": name}} for name in ("both.md", "only.md")])
    steps = run_step({"plan": "lib/sub.yml"}, {"type": "command", "command": ["cat"]})["steps"]
    assert [step["response"] for step in steps.values()] == ["from lib/both.md", "from only.md"]


@pytest.mark.parametrize("kind", ["openai", "anthropic"])
def test_there_is_no_default_model(run_step, serve, kind):
    with pytest.raises(UsageError, match="model"):
        run_step(HI, {"type": kind, "url": serve(echo).url})


@pytest.mark.parametrize("setting", [{"model": "m"}, {"max_tokens": 5}, {"temperature": 0}])
def test_only_the_model_apis_take_model_settings(run_step, setting):
    with pytest.raises(UsageError, match=next(iter(setting))):
        run_step({**HI, **setting}, says("a"))


def test_a_runners_setting_may_use_inputs(run, serve):
    server = serve(echo)
    runners = {"ai": model(server, model="{{ inputs.name }}")}
    run({"inputs": {"name": {"default": "big"}}, "runners": runners, "steps": [HI]})
    assert server.seen[0].json["model"] == "big"


def test_a_runners_max_parallel_takes_no_template_over_env(run_step):
    with pytest.raises(UsageError, match="max_parallel"):
        run_step(HI, {**says("a"), "max_parallel": "{{ env.N }}"}, env={"N": "2"})


def test_anthropic_is_sent_the_steps_own_settings(run_step, serve):
    server = serve(in_turn(MESSAGE))
    settings = {"model": "big", "max_tokens": 9, "temperature": 0}
    run_step({**HI, **settings}, model(server, type="anthropic"))
    assert server.seen[0].json.items() >= settings.items()


def test_without_a_key_no_authorization_is_sent(run_step, serve):
    server = serve(echo)
    run_step(HI, model(server))
    assert "authorization" not in server.seen[0].headers


@pytest.mark.parametrize(("cap", "streams"), [(16_384, False), (16_385, True)])
def test_a_steps_cap_above_16_384_turns_streaming_on(run_step, serve, cap, streams):
    server = serve(echo)
    run_step({**HI, "max_tokens": cap}, model(server))
    assert server.seen[0].json.get("stream", False) is streams


def test_a_408_from_a_model_is_retried(run_step, serve):
    assert run_step(HI, model(serve(in_turn(status(408), echo))))["attempts"] == 2


def test_a_root_that_was_wrapped_is_restored_in_the_response(run_step, serve):
    def wrapped(seen):
        (name,) = seen.json["response_format"]["json_schema"]["schema"]["properties"]
        return completion(json.dumps({name: [1]}))

    schema = {"type": "array", "items": {"type": "integer"}}
    assert run_step({**HI, "output_schema": schema}, model(serve(wrapped)))["response"] == "[1]"


def test_a_conversation_is_continued_only_with_the_same_runner(run, serve):
    server = serve(echo)
    steps = [
        {"prompt": "first", "runner": "one"},
        {"prompt": "aside", "runner": "two"},
        {"prompt": "second", "runner": "one", "resume": True},
    ]
    run({"runners": {"one": model(server), "two": model(server)}, "steps": steps})
    assert [turn["content"] for turn in server.seen[2].json["messages"]] == [
        "first",
        "re: first",
        "second",
    ]


def test_two_async_prompts_may_not_continue_one_conversation_at_once(run):
    branches = [{"id": name, "async": True, "resume": True, **HI} for name in "ab"]
    steps = [HI, *branches, {"action": "join", "depends_on": ["a", "b"]}]
    with pytest.raises(UsageError, match="conversation"):
        run({"runners": {"ai": says("a")}, "steps": steps})


def test_an_a2a_task_is_sent_without_waiting(run_step, serve):
    server = serve(in_turn(CARD, task("completed")))
    run_step(HI, a2a(server))
    assert server.seen[1].json["params"]["configuration"]["blocking"] is False


def test_an_a2a_task_that_asks_for_input_is_cancelled(run_step, serve):
    server = serve(in_turn(CARD, task("input-required"), task("canceled")))
    run_step(HI, a2a(server))
    assert server.seen[-1].json["method"] == "tasks/cancel"


def test_an_a2a_message_is_sent_again_once_its_task_is_cancelled(run_step, serve):
    def agent(seen):
        if not seen.body:
            return CARD
        return task("canceled" if seen.json["method"] == "tasks/cancel" else "working")

    server = serve(agent)
    run_step({**HI, "timeout": 0.5, "retries": 1}, a2a(server))
    methods = [seen.json["method"] for seen in server.seen if seen.body]
    assert [one for one in methods if one != "tasks/get"] == ["message/send", "tasks/cancel"] * 2


def test_a2a_reports_no_usage(run_step, serve):
    result = run_step(HI, a2a(serve(in_turn(CARD, task("completed")))))
    assert not any((result["usage"] or {}).values())


def test_an_a2a_403_stops_the_runner_if_the_key_was_not_sent(run_step, serve):
    home = serve(in_turn({**CARD, "url": serve(in_turn(status(403))).url}))
    result = run_step(HI, a2a(home, api_key_env="KEY"), env={"KEY": "made-up"})
    assert result["error"]["code"] == "AUTH"


def test_a_link_in_an_a2a_answer_is_not_downloaded(run_step, serve):
    files = serve(in_turn("contents"))
    done = task("completed", artifacts=[{"parts": [{"kind": "file", "file": {"uri": files.url}}]}])
    assert run_step(HI, a2a(serve(in_turn(CARD, done))))["response"] == files.url
    assert files.seen == []


def test_per_host_spaces_each_hosts_requests_apart_from_the_others(run, serve):
    # The second host's failure ends the loop, in which the first host's next item still waits.
    one, two = serve(in_turn("ok")), serve(in_turn(status(400)))
    step = {
        "for_each": [one.url, one.url, two.url],
        "max_parallel": 1,
        "runner": "web",
        "http": "{{ item }}",
    }
    runners = {"web": {"type": "http", "per_host": {"requests_per_minute": 1}}}
    run({"runners": runners, "timeout": 20, "steps": [step]})
    assert [len(one.seen), len(two.seen)] == [1, 1]


def test_a_429_pauses_only_its_own_host(run, serve):
    busy, other = serve(in_turn(status(429, retry_after=60))), serve(in_turn(status(400)))
    step = {"for_each": [busy.url, busy.url, other.url], "http": "{{ item }}", "retries": 0}
    run({"timeout": 20, "steps": [{**step, "max_parallel": 1, "tolerate": 1}]})
    assert [len(busy.seen), len(other.seen)] == [1, 1]


def test_a_rejected_key_leaves_other_runners_jobs_alone():
    run = simulate("""
        runners: {one: {type: command, command: [x]}, two: {type: command, command: [x]}}
        steps:
          - id: p
            failure_mode: continue_on_error
            parallel: [{id: a, runner: one, prompt: 1 fail AUTH}, {id: b, runner: two, prompt: 5}]
    """)
    assert run.statuses["p/b"] == "completed"


def test_a_budget_in_usd_needs_a_price(run, serve):
    with pytest.raises(UsageError, match="price"):
        run({"runners": {"ai": model(serve(echo))}, "budget": {"usd": 1}, "steps": [HI]})


def test_claudes_own_cost_counts_against_a_budget_in_usd(run):
    runner = {**says(json.dumps({"result": "a", "total_cost_usd": 2})), "format": "claude"}
    results = run({"runners": {"ai": runner}, "budget": {"usd": 1}, "steps": [HI, HI]})
    assert results["error"]["code"] == "BUDGET_EXCEEDED"


@pytest.mark.parametrize(
    ("reported", "field", "most"),
    [("prompt_tokens", "input_tokens", 10**10), ("cost", "cost_usd", 10**6)],
)
def test_the_largest_figure_that_counts_for_one_call(run_step, serve, reported, field, most):
    server = serve(lambda seen: {**completion("a"), "usage": {reported: int(seen.prompt)}})
    loop = run_step({"for_each": [most, most + 1], "prompt": "{{ item }}"}, model(server))
    assert [one["usage"][field] for one in loop["results"]] == [most, None]


def test_a_brotli_reply_is_a_bad_reply(run_step, serve):
    server = serve(lambda seen: web.Response(body=b"x", headers={"content-encoding": "br"}))
    assert run_step({"http": server.url, "retries": 0})["error"]["code"] == "BAD_REPLY"


def test_a_reply_may_have_1000_headers(run_step, serve):
    # The server adds Content-Type, Content-Length, Date and Server.
    server = serve(lambda seen: status(200, "ok", **{f"x{n}": "a" for n in range(996)}))
    assert run_step({"http": server.url, "retries": 0})["status"] == "completed"


def test_a_models_requests_go_through_the_proxy(run_step, serve):
    direct, proxy = serve(echo), serve(in_turn(completion("by proxy")))
    assert run_step(HI, model(direct), env={"ALL_PROXY": proxy.url})["response"] == "by proxy"
