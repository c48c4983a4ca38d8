import pytest

from tests.support.server import echo, status


@pytest.fixture
def up(serve):
    return serve(echo)


def plan_for(first, second, *steps, **top):
    price = {"input": 1, "output": 10}
    runners = {
        name: {"type": "openai", "url": server.url, "model": name, "price": price}
        for name, server in (("a", first), ("b", second))
    }
    return {"runners": runners, "defaults": {"runner": ["a", "b"]}, "steps": list(steps), **top}


def each(count):
    return {"for_each": {"range": count}, "max_parallel": 8, "prompt": "{{ item }}"}


def test_200_items_complete_on_the_second_runner_with_few_wasted_calls(project, serve, up):
    down = serve(lambda seen: status(503))
    ran = project.run(plan_for(down, up, each(200)))
    assert (ran.code, len(up.seen)) == (0, 200), ran
    assert len(down.seen) <= 20
    assert {result["runner"] for result in ran.only["results"]} == {"b"}
    assert "the runner 'a' is skipped for now" in ran.stderr


def test_the_result_and_the_log_say_who_answered(project, serve, up):
    ran = project.run(plan_for(serve(lambda seen: status(402)), up, {"prompt": "hi"}))
    assert (ran.only["runner"], up.seen[0].json["model"]) == ("b", "b")
    assert ("falling back to 'b'" in ran.stderr, "by 'b'" in ran.stderr) == (True, True)


def test_a_rejected_key_fails_the_run(project, serve, up):
    ran = project.run(plan_for(serve(lambda seen: status(401)), up, {"prompt": "hi"}))
    assert (ran.results["error"]["code"], up.seen) == ("AUTH", [])


def test_a_missing_key_of_the_second_runner_is_found_before_anything_runs(project, up):
    plan = plan_for(up, up, {"prompt": "hi"})
    plan["runners"]["b"]["api_key_env"] = "SECOND_KEY"
    ran = project.run(plan)
    assert (ran.code, "SECOND_KEY" in ran.stderr, up.seen) == (2, True, [])


def test_a_budget_in_dollars_needs_a_price_for_every_runner_of_the_list(project, up):
    plan = plan_for(up, up, {"prompt": "hi"}, budget={"usd": 1})
    del plan["runners"]["b"]["price"]
    ran = project.run(plan)
    assert (ran.code, "price" in ran.stderr) == (2, True)


def test_a_budget_stops_the_second_runner_too(project, serve, up):
    plan = plan_for(serve(lambda seen: status(402)), up, each(200), budget={"usd": 0.001})
    ran = project.run(plan)
    assert ran.results["error"]["code"] == "BUDGET_EXCEEDED"
    assert 28 <= len(up.seen) < 28 + 8


def test_resume_reuses_the_second_runners_answers_when_the_first_is_back(project, serve, up):
    first = serve(lambda seen: status(402))
    project.run(plan_for(first, up, each(3)))
    first.handler, first.seen, up.seen = echo, [], []
    ran = project.run(plan_for(first, up, each(3)), "--resume", "ci-parallel-results")
    assert (first.seen, up.seen, ran.results["reused_count"]) == ([], [], 3)
    assert {result["runner"] for result in ran.only["results"]} == {"b"}


def test_a_conversation_goes_on_with_the_second_runner(project, serve, up):
    first = serve(lambda seen: echo(seen) if seen.prompt == "one" else status(402))
    steps = [{"prompt": text, "resume": True} for text in ("one", "two", "three")]
    assert project.run(plan_for(first, up, *steps)).code == 0
    said = [message["content"] for message in up.seen[-1].json["messages"]]
    assert said == ["one", "re: one", "two", "re: two", "three"]
