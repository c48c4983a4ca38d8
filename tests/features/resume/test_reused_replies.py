"""A reply is paid for once, whatever an assertion, a round or a new `max_tokens` makes of it."""

import itertools

import pytest

from tests.support.server import completion, echo, in_turn

HERE = ["--resume", "ci-parallel-results"]


def plan_of(server, *steps, **runner):
    ai = {"type": "openai", "url": server.url, "model": "m", **runner}
    return {"runners": {"ai": ai}, "steps": steps}


def test_resuming_does_not_ask_a_noisy_judge_until_it_agrees(project, serve):
    verdicts = itertools.cycle(["yes", "no"])
    server = serve(lambda seen: completion(next(verdicts)))
    step = {"for_each": {"range": 8}, "prompt": "{{ item }}", "assert": "result.response == 'yes'"}
    plan = plan_of(server, {**step, "tolerate": "25%", "failure_mode": "continue_on_error"})
    for _ in range(4):
        ran = project.run(plan, *HERE)
        assert (ran.code, ran.results["counts"]["failed"], len(server.seen)) == (1, 4, 8)


@pytest.mark.parametrize("first", ["result.response == 'other'", "result.response | int > 0"])
def test_mending_an_assertion_costs_nothing(project, serve, first):
    server = serve(echo)
    codes = [
        project.run(plan_of(server, {"prompt": "hi", "assert": check}), *HERE).code
        for check in (first, "'hi' in result.response")
    ]
    assert (codes, len(server.seen)) == ([1, 0], 1)


@pytest.mark.parametrize(("retries", "calls"), [(0, 1), (1, 4)])
def test_a_step_with_retries_asks_again(project, serve, retries, calls):
    server = serve(echo)
    for _ in range(2):
        project.run(plan_of(server, {"prompt": "hi", "assert": "false", "retries": retries}), *HERE)
    assert len(server.seen) == calls


def test_the_rounds_that_an_assertion_rejected_are_reused(project, serve):
    server = serve(in_turn(completion("bad"), completion("good")))
    step = {
        "prompt": "write {{ round.feedback }}",
        "rounds": 3,
        "assert": "result.response == 'good'",
    }
    for _ in range(3):
        ran = project.run(plan_of(server, step), *HERE)
        assert (ran.code, ran.only["rounds"], len(server.seen)) == (0, 2, 2)


def repairing(test, question="write"):
    ask = {"prompt": question + " {{ round.feedback }}", "resume": True, "save_to": "answer"}
    return {"rounds": 3, "steps": [ask, {"run": test}]}


def test_times_and_temporary_paths_in_the_feedback_cost_nothing(project, serve):
    server = serve(in_turn(completion("bad"), completion("worse"), completion("good")))
    test = 'echo "failed in 0.$RANDOM s, see $(mktemp -u)"; grep -q good answer'
    for _ in range(3):
        ran = project.run(plan_of(server, repairing(test)), *HERE)
        assert (ran.code, ran.only["rounds"], len(server.seen)) == (0, 3, 3)


@pytest.mark.parametrize(
    ("step", "calls"),
    [
        (repairing("echo no such table; false", "write 1"), 2),
        (repairing("echo syntax error; false", "write 2"), 3),
    ],
    ids=["other feedback", "another number in the question"],
)
def test_a_round_that_is_asked_something_else_is_sent(project, serve, step, calls):
    server = serve(echo)
    project.run(plan_of(server, repairing("echo syntax error; false", "write 1")))
    project.run(plan_of(server, step), *HERE)
    assert len(server.seen) == 3 + calls


def cut_off_below(tokens):
    """Replies to `long` need so many tokens. The others take three."""

    def model(seen):
        cap = next((seen.json[name] for name in seen.json if name.startswith("max_")), tokens)
        return completion(
            seen.prompt, "length" if seen.prompt == "long" and cap < tokens else "stop"
        )

    return model


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"max_tokens": 10}, {"max_tokens": 100}),
        ({"max_tokens": 10}, {}),
        ({"params": {"max_tokens": 10}}, {"params": {"max_tokens": 100}}),
        ({"params": {"max_tokens": 10}}, {"max_tokens": 100}),
    ],
)
def test_after_max_tokens_is_raised_only_the_cut_off_replies_are_asked_for(
    project, serve, before, after
):
    server = serve(cut_off_below(50))
    step = {
        "for_each": ["a", "long", "b"],
        "prompt": "{{ item }}",
        "failure_mode": "continue_on_error",
    }

    def run(settings):
        runner = {name: settings[name] for name in settings.keys() & {"params"}}
        own = {name: settings[name] for name in settings.keys() & {"max_tokens"}}
        server.seen.clear()
        return project.run(plan_of(server, {**step, **own}, **runner), *HERE).code, len(server.seen)

    assert [run(before), run(after), run(after)] == [(1, 3), (0, 1), (0, 0)]


@pytest.mark.parametrize(("cap", "calls"), [(3, 1), (2, 2)])
def test_under_a_lower_max_tokens_a_reply_is_reused_if_it_fits(project, serve, cap, calls):
    server = serve(echo)
    project.run(plan_of(server, {"prompt": "hi"}))
    project.run(plan_of(server, {"prompt": "hi", "max_tokens": cap}), *HERE)
    assert len(server.seen) == calls
