import asyncio

import pytest

from ci_parallel import run_plan
from tests.support.github import Step
from tests.support.server import echo

RESUME = ("--resume", "ci-parallel-results")
EACH = {"id": "each", "for_each": ["a", "b"], "prompt": "{{ item }}"}


@pytest.fixture
def server(serve):
    return serve(echo)


def plan_for(server, *steps, **settings):
    runner = {"type": "openai", "url": server.url, "model": "m", **settings}
    return {"runners": {"ai": runner}, "steps": list(steps or [EACH])}


def test_no_prompt_is_sent_and_other_jobs_run(project, server):
    server.handler = lambda seen: "ok"
    echoed = {"id": "echo", "run": "echo {{ step.each.output[0] }}"}
    ran = project.run(plan_for(server, EACH, echoed, {"http": server.url}), "--mock")
    assert (ran["echo"]["response"], [seen.method for seen in server.seen]) == (
        "A mock answer.",
        ["GET"],
    )


@pytest.mark.parametrize("kind", ["claude-code", "codex", "gemini-cli"])
def test_no_agent_is_started(project, kind):
    plan = {"runners": {"a": {"type": kind, "executable": "not-there"}}, "steps": [EACH]}
    assert project.run(plan, "--mock").code == 0


def test_neither_a_key_nor_a_runners_variables_are_needed_but_they_are_named(project, server):
    plan = plan_for(server, url="{{ env.URL }}", model="{{ env.MODEL }}", api_key_env="THE_KEY")
    ran = project.run(plan, "--mock")
    assert ran.code == 0, ran
    assert all(f"env.{name} is not set" in ran.stderr for name in ("URL", "MODEL", "THE_KEY"))


def test_each_prompt_is_filled_in(project, server):
    ran = project.run(plan_for(server, {**EACH, "prompt": "{{ item.nothing }}"}), "--mock")
    assert ran.error.startswith("TEMPLATE_ERROR")


def test_the_answer_fits_the_schema(project, server):
    schema = {"required": ["score"], "properties": {"score": {"type": "integer", "minimum": 1}}}
    ran = project.run(plan_for(server, {"prompt": "hi", "output_schema": schema}), "--mock")
    assert (ran.only["output"], ran.only["response"]) == ({"score": 1}, '{"score": 1}')


def test_a_rate_limit_and_a_budget_hold_nothing_up(project, server):
    plan = plan_for(server, {**EACH, "for_each": {"range": 9}}, requests_per_minute=1)
    assert project.run({**plan, "budget": {"tokens": 1}}, "--mock").code == 0


def test_the_log_and_the_results_say_that_it_was_a_mock_run(project, server):
    ran = project.run(plan_for(server), "--mock")
    assert (ran.results["mock"], ran.events[0]["mock"], "a mock run" in ran.stderr) == (True,) * 3


def test_a_real_run_does_not_say_so(project, server):
    assert "mock" not in project.run(plan_for(server)).results


def test_a_real_run_reuses_nothing_of_it(project, server):
    plan = plan_for(server, EACH, {"run": "echo once >> ran", "reuse": True})
    project.run(plan, "--mock")
    ran = project.run(plan, *RESUME)
    assert (len(server.seen), ran.results["reused_count"]) == (2, 0)


@pytest.mark.parametrize("options", [(), RESUME])
def test_it_drops_nothing_that_was_paid_for(project, server, options):
    project.run(plan_for(server))
    for _ in range(2):
        project.run(plan_for(server), "--mock", *options)
    ran = project.run(plan_for(server), *RESUME)
    assert (len(server.seen), ran["each"]["output"]) == (2, ["re: a", "re: b"])


def test_save_to_overwrites_no_file(project, server):
    project.write("a.txt", "paid for")
    ran = project.run(plan_for(server, {**EACH, "save_to": "{{ item }}.txt"}), "--mock")
    saved = [(project / name).read_text() for name in ("a.txt", "b.txt")]
    assert (saved, "overwrites no file" in ran.stderr) == (["paid for", "A mock answer."], True)


def test_the_files_that_it_makes_are_named(project, server):
    ran = project.run(plan_for(server, {**EACH, "save_to": "{{ item }}.txt"}), "--mock")
    assert "hold placeholders: a.txt, b.txt" in ran.stderr


def test_a_command_overwrites_its_file_so_that_the_next_step_reads_new_data(project, server):
    project.write("packages", "stale")
    steps = [
        {"prompt": "hi"},
        {"run": "echo pytest-mock", "save_to": "packages"},
        {"id": "read", "run": "cat packages"},
    ]
    ran = project.run(plan_for(server, *steps), "--mock")
    assert (ran["read"]["response"], "placeholder" in ran.stderr) == ("pytest-mock", False)


@pytest.mark.parametrize(
    "step",
    [
        {"run": "echo {{ step.text.response }} | tr a-z A-Z"},
        {"run": "echo {{ step.data.output.title }}"},
        {"steps": [{"run": "true"}, {"prompt": "count", "output_schema": {"type": "integer"}}]},
    ],
)
def test_a_placeholder_that_another_step_passes_on_overwrites_no_file(project, server, step):
    project.write("page", "paid for")
    schema = {"type": "object", "required": ["title"], "properties": {"title": {"type": "string"}}}
    prompts = [
        {"id": "text", "prompt": "a"},
        {"id": "data", "prompt": "b", "output_schema": schema},
    ]
    ran = project.run(plan_for(server, *prompts, {**step, "save_to": "page"}), "--mock")
    assert (ran.code, (project / "page").read_text()) == (0, "paid for")


def test_the_timeline_says_that_it_was_a_mock_run(project, server):
    directory = project.run(plan_for(server), "--mock").directory
    assert "a mock run" in project.cli("log", directory).stdout


def test_no_patch_is_applied(project):
    project.write("a.txt", "old\n")
    project.commit()
    plan = [{"id": "edit", "worktree": True, "run": "echo new > a.txt"}, {"apply": "edit"}]
    ran = project.run(plan, "--mock")
    assert (ran.code, (project / "a.txt").read_text()) == (0, "old\n")
    assert "changes no file, since this is a mock run" in ran.stderr


def test_a_placeholder_need_not_change_a_file(project, server):
    project.commit()
    step = {"worktree": {"require_changes": True}, "prompt": "Fix it."}
    assert project.run(plan_for(server, step), "--mock").code == 0


@pytest.mark.parametrize(
    ("first", "second", "merge", "code"),
    [(1, 1, 1, 0), (1, 0, 0, 2), (1, 0, 1, 2), (1, 1, 0, 2), (0, 0, 1, 2)],
)
def test_merge_rejects_a_mix_of_mock_and_real(project, server, first, second, merge, code):
    plan = plan_for(server, {**EACH, "shard": True})
    for number, is_mock in ((1, first), (2, second)):
        options = ["--shard", f"{number}/2", "--output-dir", f"s{number}", *["--mock"] * is_mock]
        project.run(plan, *options)
    ran = project.cli("merge", "plan.yml", "s1", "s2", *["--mock"] * merge)
    assert (ran.code, "give --mock to all" in ran.stderr) == (code, bool(code)), ran


def test_the_action_takes_it_as_an_input(project, server):
    step = Step(project, {"plan": plan_for(server), "mock": "true"})
    assert (step.code, server.seen, "mock run" in step.summary) == (0, [], True)


def test_the_library_takes_it_as_an_argument(project, server, monkeypatch):
    monkeypatch.chdir(project.path)
    results = asyncio.run(run_plan(project.write("plan.yml", plan_for(server)), mock=True))
    assert (results["mock"], server.seen) == (True, [])
