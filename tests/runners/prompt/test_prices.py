"""Prompt caching, what it costs, and what a run says that it has spent."""

import json

import pytest

from tests.support.fake_agents import Agent, answer, claude_result
from tests.support.github import Step
from tests.support.server import completion, echo, status

LONG = "Follow the style guide. " * 100
CACHED = [{"type": "text", "text": LONG, "cache_control": {"type": "ephemeral"}}]
PRICE = {"input": 10, "cached_input": 1, "output": 100}
RESUME = ("--resume", "ci-parallel-results")


def message(**usage):
    return {"content": [{"type": "text", "text": "a"}], "stop_reason": "end_turn", "usage": usage}


def plan_for(server, step, kind="openai", **settings):
    runner = {"type": kind, "url": server.url, "model": "m", **settings}
    return {"runners": {"ai": runner}, "steps": [{"prompt": "hi", **step}]}


def loop(items, **keys):
    return {"for_each": items, "max_parallel": 1, "prompt": "{{ item }}", **keys}


@pytest.mark.parametrize(
    ("step", "sent"),
    [
        (loop([1, 2], system=LONG), [CACHED, CACHED]),
        (loop([1, 2], system="Be brief."), ["Be brief."] * 2),
        (loop([1], system=LONG), [LONG]),
        ({"system": LONG}, [LONG]),
        (loop([1, 2], system=LONG + "{{ item }}"), [LONG + "1", LONG + "2"]),
        (loop([1, 2], system=LONG + "{{ '' if item else '!' }}"), [LONG, CACHED]),
    ],
)
def test_only_a_long_system_that_items_share_is_marked_for_caching(project, serve, step, sent):
    server = serve(lambda seen: message())
    project.run(plan_for(server, step, "anthropic"))
    assert [seen.json["system"] for seen in server.seen] == sent


def test_a_gateway_that_rejects_the_mark_is_sent_plain_text(project, serve):
    rejection = {"error": {"message": "unknown field cache_control"}}
    server = serve(
        lambda seen: message() if seen.json["system"] == LONG else status(400, rejection)
    )
    ran = project.run(plan_for(server, loop([1, 2], system=LONG), "anthropic"))
    assert (ran.code, [seen.json["system"] for seen in server.seen]) == (0, [CACHED, LONG, LONG])


CHAT = completion("a") | {
    "usage": {
        "prompt_tokens": 1000,
        "completion_tokens": 10,
        "prompt_tokens_details": {"cached_tokens": 800},
    }
}
RESPONSE = {
    "status": "completed",
    "output": [{"type": "message", "content": [{"type": "output_text", "text": "a"}]}],
    "usage": {
        "input_tokens": 1000,
        "output_tokens": 10,
        "input_tokens_details": {"cached_tokens": 800},
    },
}
READ = message(input_tokens=200, cache_read_input_tokens=800, output_tokens=10)
WRITTEN = message(input_tokens=200, cache_creation_input_tokens=800, output_tokens=10)
FOR_AN_HOUR = message(**WRITTEN["usage"], cache_creation={"ephemeral_1h_input_tokens": 400})
FOR_TWELVE_HOURS = {
    "cache_write_tokens": 800,
    "cache_write_tokens_details": {"ttl_12h_tokens": 400},
}


def with_details(reply, **details):
    name = next(name for name in reply["usage"] if name.endswith("_details"))
    return reply | {"usage": reply["usage"] | {name: details}}


@pytest.mark.parametrize(
    ("kind", "reply", "price", "usd"),
    [
        ("openai", CHAT, PRICE, 0.0038),
        ("openai-responses", RESPONSE, PRICE, 0.0038),
        ("anthropic", READ, PRICE, 0.0038),
        ("anthropic", WRITTEN, PRICE, 0.013),
        ("anthropic", READ, {"input": 10, "output": 100}, 0.011),
        ("anthropic", WRITTEN, {"input": 10, "output": 100}, 0.013),
        ("anthropic", FOR_AN_HOUR, PRICE, 0.016),
        ("openai", with_details(CHAT, cached_tokens=400, cache_write_tokens=400), PRICE, 0.0084),
        ("openai-responses", with_details(RESPONSE, cache_write_tokens=800), PRICE, 0.013),
        ("openai-responses", with_details(RESPONSE, **FOR_TWELVE_HOURS), PRICE, 0.018),
    ],
)
def test_cached_input_has_its_own_price(project, serve, kind, reply, price, usd):
    ran = project.run(plan_for(serve(lambda seen: reply), {}, kind, price=price))
    assert ran.only["usage"] == {"input_tokens": 1000, "output_tokens": 10, "cost_usd": usd}


@pytest.mark.parametrize(
    ("kind", "counts", "usd"),
    [
        (
            "codex",
            {"input_tokens": 1000, "output_tokens": 10, "cache_write_input_tokens": 800},
            0.013,
        ),
        (
            "claude-code",
            {
                "inputTokens": 200,
                "outputTokens": 10,
                "cacheCreationInputTokens": 800,
                "cacheCreationEphemeral1hInputTokens": 400,
            },
            0.016,
        ),
    ],
)
def test_an_agent_pays_for_writing_to_the_cache(project, kind, counts, usd):
    endings = {
        "codex": {"type": "turn.completed", "usage": counts},
        "claude-code": claude_result(model_usage_since_last_result={"m": counts}),
    }
    ran = Agent(project).run(kind, turns=[[*answer(kind)[:-1], endings[kind]]], price=PRICE)
    assert ran.only["usage"]["cost_usd"] == usd


@pytest.mark.parametrize(
    ("kind", "reply", "field", "role", "part"),
    [
        ("openai", CHAT, "messages", "system", "text"),
        ("openai-responses", RESPONSE, "input", "developer", "input_text"),
    ],
)
def test_openai_caches_only_the_shared_system(project, serve, kind, reply, field, role, part):
    server = serve(lambda seen: reply)
    params = {"prompt_cache_options": {"ttl": "30m"}}
    project.run(plan_for(server, loop([1, 2], system=LONG), kind, model="gpt-5.6", params=params))
    first, second = (seen.json for seen in server.seen)
    marked = {"type": part, "text": LONG, "prompt_cache_breakpoint": {"mode": "explicit"}}
    assert first[field] == [{"role": role, "content": [marked]}, {"role": "user", "content": "1"}]
    assert first["prompt_cache_options"] == {"mode": "explicit", "ttl": "30m"}
    assert first["prompt_cache_key"] == second["prompt_cache_key"]
    assert "instructions" not in first


@pytest.mark.parametrize(
    ("model", "is_marked"),
    [
        ("openai/gpt-6-luna", True),
        ("gpt-5.10", True),
        ("gpt-5.5", False),
        ("gpt-35-turbo", False),
        ("llama3", False),
    ],
)
def test_only_models_that_need_a_breakpoint_get_one(project, serve, model, is_marked):
    server = serve(echo)
    project.run(plan_for(server, loop([1, 2], system=LONG), model=model))
    assert [b"prompt_cache" in seen.body for seen in server.seen] == [is_marked] * 2


@pytest.mark.parametrize(("kind", "reply"), [("openai", CHAT), ("openai-responses", RESPONSE)])
def test_a_gateway_that_rejects_the_breakpoint_is_sent_none(project, serve, kind, reply):
    rejection = {"error": {"message": "Unknown parameter: 'prompt_cache_options'"}}
    server = serve(lambda seen: status(400, rejection) if b"prompt_cache" in seen.body else reply)
    ran = project.run(plan_for(server, loop([1, 2], system=LONG), kind, model="gpt-6"))
    assert (ran.code, [LONG.encode() in seen.body for seen in server.seen]) == (0, [True] * 3)


def test_spent_leaves_out_what_was_reused(project, serve):
    server = serve(echo)
    project.run(plan_for(server, loop([1, 2]), price=PRICE))
    ran = project.run(plan_for(server, loop([1, 2, 3]), price=PRICE), *RESUME)
    assert ran.results["usage"] == {"input_tokens": 21, "output_tokens": 9, "cost_usd": 0.00111}
    assert ran.results["spent"] == {"input_tokens": 7, "output_tokens": 3, "cost_usd": 0.00037}
    assert (ran.results["reused_count"], "(in this run: " in ran.stderr) == (2, True)


def test_spent_counts_the_attempts_that_failed(project, serve):
    server = serve(lambda seen: completion("no JSON"))
    ran = project.run(plan_for(server, {"output_schema": {"type": "object"}}))
    assert (ran.code, ran.results["spent"]["input_tokens"]) == (1, 14)


def test_a_cost_that_is_partly_known_says_so(project, serve):
    plan = plan_for(serve(echo), {"runner": "ai"}, price=PRICE)
    plan["runners"]["other"] = {**plan["runners"]["ai"]}
    del plan["runners"]["other"]["price"]
    plan["steps"].append({"prompt": "hi", "runner": "other"})
    ran = project.run(plan)
    figures = {"input_tokens": 14, "output_tokens": 6, "cost_usd": 0.00037, "cost_is_partial": True}
    assert ran.results["usage"] == ran.results["spent"] == figures
    assert "plus what has no price" in ran.stderr


def test_the_action_has_both_as_outputs(project, serve):
    server = serve(echo)
    project.run(plan_for(server, loop([1, 2])))
    inputs = {"plan": plan_for(server, loop([1, 2, 3])), "resume": "ci-parallel-results"}
    outputs = Step(project, inputs).outputs
    assert (json.loads(outputs["spent"])["input_tokens"], outputs["reused-count"]) == (7, "2")


def test_set_reaches_a_runners_settings(project, serve):
    server = serve(echo)
    edits = ["runners.ai.model=small", "runners.ai.price={input: 1, output: 1}"]
    ran = project.run(plan_for(server, {}), *(f"--set={edit}" for edit in edits))
    assert (server.seen[0].json["model"], ran.only["usage"]["cost_usd"]) == ("small", 0.00001)


@pytest.mark.parametrize(
    ("edit", "problem"),
    [("runners.al.model=m", "runners.ai"), ("runners.ai.modle=m", "model")],
)
def test_set_names_the_runner_or_key_that_was_meant(project, serve, edit, problem):
    ran = project.run(plan_for(serve(echo), {}), "--set", edit)
    assert (ran.code, f"'{problem}'?" in ran.stderr) == (2, True), ran


@pytest.mark.parametrize("edit", ["runners.ai=3", "runners.ai.price.input=5"])
def test_set_takes_one_key_of_a_runner(project, serve, edit):
    ran = project.run(plan_for(serve(echo), {}), "--set", edit)
    assert (ran.code, "not runners.NAME.KEY=VALUE" in ran.stderr) == (2, True)


def test_the_set_command_edits_a_runner(project):
    text = "runners:\n  ai:\n    type: openai\n    url: http://a\n    model: big  # dear\nsteps: [{prompt: hi}]\n"
    path = project.write("plan.yml", text)
    project.cli("set", "plan.yml", "runners.ai.model=small")
    assert path.read_text() == text.replace("big", "small")
