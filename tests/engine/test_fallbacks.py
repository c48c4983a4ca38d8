import pytest

from ci_parallel import UsageError
from tests.support.virtual import simulate


def plan_with(first, second="1", *, items=1, settings="", step="", top=""):
    return f"""
        runners:
          a: {{type: openai, url: "http://a", model: "{first}"{settings}}}
          b: {{type: openai, url: "http://b", model: "{second}"}}
        {top}
        steps:
          - id: each
            for_each: {{range: {items}}}
            failure_mode: continue_on_error
            runner: [a, b]
            prompt: ask
            {step}
    """


def runners_of(run):
    return [attempt.runner for attempt in run.attempts]


def test_the_second_runner_is_not_asked_while_the_first_answers():
    assert runners_of(simulate(plan_with("1", items=3))) == ["a"] * 3


@pytest.mark.parametrize("script", ["1 fail CONNECTION", "1 fail QUOTA", "1 fail START_FAILED"])
def test_an_outage_falls_back(script):
    run = simulate(plan_with(script))
    assert (run.status, runners_of(run)) == ("completed", ["a", "b"])


@pytest.mark.parametrize("code", ["AUTH", "REFUSED", "BAD_REPLY", "TRUNCATED", "HTTP_STATUS"])
def test_a_fault_of_the_key_or_the_request_does_not_fall_back(code):
    run = simulate(plan_with(f"1 fail {code}"))
    assert (run["each[0]"].error.code, runners_of(run)) == (code, ["a"])


def test_each_runner_gets_its_own_timeout():
    run = simulate(plan_with("100", "9", step="timeout: 10"))
    assert (run.status, run.seconds) == ("completed", 19)


def test_a_throttle_falls_back_only_after_its_retries():
    run = simulate(plan_with("1 429 5", step="retries: 2"))
    assert runners_of(run) == ["a", "a", "a", "b"]


def test_a_throttle_that_asks_for_hours_falls_back_at_once():
    run = simulate(plan_with("1 429 7200", step="retries: 2"))
    assert (runners_of(run), run.seconds) == (["a", "b"], 2)


def test_the_last_runners_error_is_the_jobs():
    run = simulate(plan_with("1 fail QUOTA", "1 fail CONNECTION"))
    assert run["each[0]"].error.code == "CONNECTION"


def test_the_last_runner_is_never_skipped():
    run = simulate(plan_with("1 fail CONNECTION", "1 fail CONNECTION", items=30))
    assert runners_of(run).count("b") == 30


@pytest.mark.parametrize("limit", [1, 4, 16])
def test_a_runner_that_is_down_is_skipped(limit):
    plan = plan_with("0.01 down-until 999", "0.1", items=200, step="retries: 3")
    run = simulate(plan.replace("prompt: ask", f"prompt: ask\n            max_parallel: {limit}"))
    assert (run.status, runners_of(run).count("b")) == ("completed", 200)
    assert runners_of(run).count("a") <= 20


def test_a_skipped_runner_is_probed_every_30_seconds_and_used_again_once_it_answers():
    run = simulate(plan_with("0 down-until 50", items=100, top="defaults: {max_parallel: 1}"))
    starts = [attempt.start for attempt in run.attempts if attempt.runner == "a"]
    assert starts[:8] == [0, 1, 2, 3, 4, 34, 64, 64]
    assert runners_of(run)[-30:] == ["a"] * 30


def test_the_limit_of_a_skipped_runner_holds_nothing_up():
    settings = ", requests_per_minute: 6"
    run = simulate(plan_with("0 fail QUOTA", items=8, settings=settings))
    assert (run.status, run.seconds) == ("completed", 2)


def test_a_budget_covers_both_runners():
    top = "defaults: {max_parallel: 1}\n        budget: {tokens: 40}"
    run = simulate(plan_with("1 fail CONNECTION", items=9, top=top))
    assert (run.outcome.error.code, runners_of(run)) == ("BUDGET_EXCEEDED", ["a", "b"] * 2)


def test_a_signal_stops_the_falling_back():
    run = simulate(plan_with("5 fail CONNECTION"), signals=[2])
    assert (run.status, runners_of(run)) == ("cancelled", ["a"])


def test_only_prompts_fall_back():
    plan = """
        runners: {a: {type: http}, b: {type: http}}
        steps: [{http: "http://a", runner: [a, b]}]
    """
    with pytest.raises(UsageError, match="only prompts fall back"):
        simulate(plan)
