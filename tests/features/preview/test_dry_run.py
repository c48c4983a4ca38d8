"""What `--dry-run` finds beyond the order: template errors, and the prompts and their cost."""

import re

import pytest

from tests.support.server import echo, status

RESUME = ("--resume", "ci-parallel-results")
EACH = {"id": "each", "for_each": ["a", "b", "c"], "prompt": "Say {{ item }}"}


@pytest.fixture
def server(serve):
    return serve(echo)


@pytest.fixture
def plan_for(server):
    def plan(*steps, **settings):
        runner = {"type": "openai", "url": server.url, "model": "m", **settings}
        return {"runners": {"ai": runner}, "steps": list(steps or [EACH])}

    return plan


@pytest.fixture
def dry(project):
    return lambda plan, *options, **more: project.run(plan, "--dry-run", *options, **more)


def test_nothing_is_sent_run_or_written(project, server, dry, plan_for):
    steps = [{**EACH, "save_to": "{{ item }}.txt"}, {"run": "touch ran"}, {"http": server.url}]
    assert dry(plan_for(*steps)).code == 0
    assert (server.seen, [path.name for path in project.path.iterdir()]) == ([], ["plan.yml"])


def test_the_first_prompt_is_shown(dry, plan_for):
    shown = "The first prompt, each[0]:\n  | system: Be brief.\n  | Say a\n"
    assert shown in dry(plan_for({**EACH, "system": "Be brief."})).stdout


def test_a_secret_in_the_first_prompt_is_named(dry, plan_for):
    ran = dry(plan_for({"prompt": "Use {{ env.A_TOKEN }}"}), env={"A_TOKEN": "hunter2hunter2"})
    assert "  | Use {{ env.A_TOKEN }}\n" in ran.stdout


def test_the_tokens_and_the_cost_are_estimated_and_the_method_is_stated(dry, plan_for):
    ran = dry(plan_for({**EACH, "max_tokens": 100}, price={"input": 1000, "output": 10_000}))
    assert "3 prompts to send, 0 reused" in ran.stdout
    pattern = r"ai: 3 prompts; about (\d+) tokens in, at most 300 out; about \$(\S+) .* \$(\S+) in"
    tokens, least, most = map(float, re.search(pattern, ran.stdout).groups())
    assert (least, most) == pytest.approx((tokens / 1000, tokens / 1000 + 3))
    assert "with no tokenizer" in ran.stdout


@pytest.mark.parametrize(
    ("settings", "advice"),
    [({}, "set `price`"), ({"price": {"input": 1, "output": 1}}, "set `max_tokens`")],
)
def test_it_says_what_a_full_estimate_needs(dry, plan_for, settings, advice):
    assert advice in dry(plan_for(**settings)).stdout


def test_anthropics_default_cap_bounds_the_output(dry, plan_for):
    assert "at most 24,576 out" in dry(plan_for(type="anthropic")).stdout


def test_an_agents_prompts_are_only_counted(dry):
    ran = dry({"runners": {"agent": {"type": "codex"}}, "steps": [EACH]})
    assert "agent: 3 prompts; an agent's tokens cannot be estimated" in ran.stdout


def test_an_item_that_its_condition_skips_is_not_counted(dry, plan_for):
    assert "2 prompts to send" in dry(plan_for({**EACH, "if": "item != 'b'"})).stdout


def test_a_shard_counts_only_its_own_items(dry, plan_for):
    assert "1 prompt to send" in dry(plan_for({**EACH, "shard": True}), "--shard", "2/2").stdout


def test_a_prompt_that_needs_an_earlier_answer_is_named_and_not_counted(dry, plan_for):
    ran = dry(plan_for(EACH, {"id": "judge", "prompt": "{{ step.each.response }}"}))
    assert "3 prompts to send" in ran.stdout
    assert re.search("not counted, since .*judge", ran.stdout)


def test_the_count_after_a_resume_is_exact(project, server, dry, plan_for):
    inner = [
        {"id": "first", "prompt": "{{ item }}"},
        {"prompt": "Check {{ step.first.response }}"},
    ]
    plan = plan_for(
        {"for_each": {"range": 12}, "failure_mode": "continue_on_error", "steps": inner}
    )
    server.handler = lambda seen: status(400) if re.match("Check.*1", seen.prompt) else echo(seen)
    project.run(plan)
    server.handler, server.seen = echo, []
    assert "3 prompts to send, 21 reused" in dry(plan, *RESUME).stdout
    assert (project.run(plan, *RESUME).results["reused_count"], len(server.seen)) == (21, 3)


def test_it_leaves_the_directory_to_resume_as_it_was(project, dry, plan_for):
    directory = project.run(plan_for()).directory

    def contents():
        return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}

    before = contents()
    dry(plan_for(), *RESUME)
    assert contents() == before


BROKEN = {"id": "each", "for_each": [{"n": 1}, {"m": 2}, {"n": 3}, {}]}


@pytest.mark.parametrize("job", [{"prompt": "{{ item.n }}"}, {"run": "echo {{ item.n }}"}])
def test_every_items_template_error_is_reported(dry, plan_for, job):
    ran = dry(plan_for({**BROKEN, **job}))
    assert (ran.code, re.findall(r"each\[\d\]", ran.stderr)) == (2, ["each[1]", "each[3]"])


@pytest.mark.parametrize(("tolerate", "code"), [(2, 0), (1, 2)])
def test_errors_that_would_be_tolerated_do_not_fail_it(dry, plan_for, tolerate, code):
    ran = dry(plan_for({**BROKEN, "prompt": "{{ item.n }}", "tolerate": tolerate}))
    assert (ran.code, "each[1]" in ran.stdout + ran.stderr) == (code, True)


@pytest.mark.parametrize(
    ("step", "notice"),
    [
        ({"prompt": "{{ 'notes.md' | read }}"}, "there is no file"),
        ({"for_each": {"file": "rows.csv"}, "prompt": "{{ item }}"}, "there is no file"),
        ({"prompt": "{{ env.TOPIC }}"}, "env.TOPIC is not set"),
    ],
)
def test_a_missing_file_or_variable_is_only_a_notice(dry, plan_for, step, notice):
    ran = dry(plan_for(step))
    assert (ran.code, notice in ran.stdout) == (0, True), ran


def test_it_needs_no_key(dry, plan_for):
    ran = dry(plan_for(api_key_env="THE_KEY"))
    assert "env.THE_KEY is not set" in ran.stdout
    assert "3 prompts to send" in ran.stdout


def test_the_items_of_a_diff_are_counted(project, dry, plan_for):
    texts = project.commit_an_awkward_change()
    step = {"for_each": {"diff": "origin/main"}, "prompt": "{{ item.patch }}"}
    assert f"{len(texts)} prompts to send" in dry(plan_for(step)).stdout


def test_a_step_with_a_worktree_makes_none(project, dry, plan_for):
    project.commit()
    ran = dry(plan_for({**EACH, "worktree": True}, {"apply": "each"}))
    assert (ran.code, "3 prompts to send" in ran.stdout) == (0, True), ran
    assert len(project.git("worktree", "list").splitlines()) == 1
