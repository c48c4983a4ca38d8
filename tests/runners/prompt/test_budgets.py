"""What real runners reserve and are charged. The scheduling is in the engine's tests."""

import json

import pytest

from tests.support.server import completion, echo, in_turn, status

PRICE = {"input": 1000, "output": 1000}
MANY = {"id": "a", "for_each": {"range": 32}, "max_parallel": 32, "prompt": "Item {{ item }}"}


def plan_for(server, budget, *steps):
    runner = {"type": "openai", "url": server.url, "model": "m", "price": PRICE}
    return {"runners": {"ai": runner}, "budget": budget, "steps": list(steps)}


@pytest.mark.parametrize("keys", [{}, {"max_tokens": 3}])
def test_32_calls_at_once_pass_a_budget_by_one_call(project, serve, keys):
    server = serve(echo)
    ran = project.run(plan_for(server, {"usd": 0.015}, MANY | keys))
    assert (len(server.seen), ran.results["spent"]["cost_usd"]) == (2, 0.02)
    assert "the prompts used 0.02 USD, which is more than the budget of 0.015 USD" in ran.stderr


@pytest.mark.parametrize("budget", [{"usd": 0.3}, {"tokens": 300}])
@pytest.mark.parametrize("usage", [None, {"prompt_tokens": 0, "completion_tokens": 0}])
def test_usage_that_is_not_reported_counts_as_its_estimate(project, serve, budget, usage):
    server = serve(in_turn(completion("word " * 100) | {"usage": usage}))
    ran = project.run(plan_for(server, budget, MANY))
    assert (len(server.seen), ran.results["error"]["code"]) == (3, "BUDGET_EXCEEDED")
    assert ran.stderr.count("the budget counts estimates, since 'ai' does not report usage") == 1


def test_a_rejected_request_costs_nothing(project, serve):
    server = serve(in_turn(status(400, "no")))
    assert project.run(plan_for(server, {"tokens": 1}, MANY | {"tolerate": "all"})).code == 0


@pytest.mark.parametrize(("budget", "runs"), [({"usd": 1.2}, 3), ({"tokens": 1}, 1)])
def test_an_agent_that_reports_only_a_cost(project, budget, runs):
    project.write(
        "../report", json.dumps({"type": "result", "result": "hi", "total_cost_usd": 0.5})
    )
    command = ["sh", "-c", "echo >> ../runs; cat ../report"]
    runner = {"type": "command", "format": "claude", "command": command}
    ran = project.run({"runners": {"agent": runner}, "budget": budget, "steps": [MANY]})
    assert (ran.code, len((project / "../runs").read_text())) == (1, runs)
    assert ("counts estimates" in ran.stderr) == ("tokens" in budget)


@pytest.mark.parametrize(("tokens", "code"), [(40, 1), (41, 0)])
def test_merge_gets_what_the_shards_have_left_and_a_resumed_one_all(project, serve, tokens, code):
    loop = MANY | {"for_each": {"range": 4}, "shard": True}
    plan = plan_for(serve(echo), {"tokens": tokens}, loop, {"prompt": "Sum up"})
    for number in (1, 2):
        options = ["--shard", f"{number}/2", "--output-dir", f"shards/{number}"]
        assert project.run(plan, *options).code == 0
    assert project.cli("merge", "plan.yml", "shards").code == code
    assert project.cli("merge", "plan.yml", "shards", "--resume", "ci-parallel-results").code == 0
