"""Replies that version 1 accepted: with an unknown ending, with no text, or to half a prompt."""

import pytest

from tests.support.server import completion, echo, in_turn

RESUME = ("--resume", "ci-parallel-results")
LONG = "word " * 4000


def plan_for(server, *steps, **settings):
    runner = {"type": "openai", "url": server.url, "model": "m", **settings}
    return {"runners": {"ai": runner}, "steps": list(steps)}


def test_an_unknown_ending_can_be_named_and_no_answer_is_paid_for_again(project, serve):
    server = serve(in_turn(completion("a"), completion("b", "done")))
    steps = [{"prompt": "first"}, {"prompt": "second"}]
    assert (
        "add `finish_reasons: [done]` to the runner" in project.run(plan_for(server, *steps)).error
    )
    ran = project.run(plan_for(server, *steps, finish_reasons=["done"]), *RESUME)
    assert (ran.code, [seen.prompt for seen in server.seen]) == (0, ["first", "second", "second"])


def test_a_prompt_that_may_have_nothing_to_say_asks_for_a_word(project, serve):
    server = serve(lambda seen: completion("NONE" * ("NONE" in seen.prompt)))
    ran = project.run(plan_for(server, {"prompt": "List the bugs.", "retries": 0}))
    assert "ask for a word such as NONE" in ran.error
    assert project.run(plan_for(server, {"prompt": "List the bugs, or say NONE."})).code == 0


def test_a_prompt_that_is_too_long_for_the_server_needs_a_larger_context(project, serve):
    replies = [completion("a") | {"usage": {"prompt_tokens": tokens}} for tokens in (256, 4010)]
    plan = plan_for(serve(in_turn(*replies)), {"prompt": LONG})
    assert "raise the server's context length" in project.run(plan).error
    assert project.run(plan).code == 0


def test_a_budget_that_usage_was_never_counted_in_can_be_raised(project, serve):
    server = serve(in_turn({"choices": completion("a")["choices"]}))
    plan = plan_for(server, {"prompt": LONG}, {"prompt": "hi"})
    ran = project.run(plan | {"budget": {"tokens": 1000}})
    assert (ran.code, "the budget counts estimates" in ran.stderr) == (1, True)
    assert project.run(plan | {"budget": {"tokens": 10_000}}).code == 0


def store_as_version_1_did(project, plan, old, new):
    assert project.run(plan).code == 0
    log = project / "ci-parallel-results/turn-log.jsonl"
    assert old in log.read_text()
    log.write_text(log.read_text().replace(old, new))


@pytest.mark.parametrize(
    ("old", "new"),
    [('"ANSWER"', '""'), ('"ANSWER"', '"<think>a</think>"'), ('tokens":4010', 'tokens":256')],
)
def test_a_stored_answer_that_is_unusable_is_asked_for_again_once(project, serve, old, new):
    server = serve(in_turn(completion("ANSWER") | {"usage": {"prompt_tokens": 4010}}))
    plan = plan_for(server, {"prompt": LONG, "retries": 0, "save_to": "saved"})
    store_as_version_1_did(project, plan, old, new)
    assert "1 prompt to send, 0 reused" in project.run(plan, *RESUME, "--dry-run").stdout
    for _ in range(2):
        ran = project.run(plan, *RESUME)
        assert (ran.only["response"], ran.only["attempts"], len(server.seen)) == ("ANSWER", 1, 2)


def test_a_stored_answer_loses_its_thinking_without_a_call(project, serve):
    server = serve(echo)
    plan = plan_for(server, {"prompt": "hi", "save_to": "saved"})
    store_as_version_1_did(project, plan, '"re: hi"', '"<think>a</think>\\n[1]"')
    (project / "saved").unlink()
    ran = project.run(plan, *RESUME)
    assert (ran.only["output"], (project / "saved").read_text().strip()) == ([1], "[1]")
    assert len(server.seen) == 1
