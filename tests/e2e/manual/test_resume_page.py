"""What docs/skipping-work.md states about resume."""

import pytest

from tests.support.server import echo, in_turn

HERE = "ci-parallel-results"
COMMAND = {"run": "true", "reuse": True}


def model(server, **settings):
    return {"type": "openai", "url": server.url, "model": "m", **settings}


def agent(script):
    return {"type": "command", "command": ["sh", "-c", f"{script}; cat"]}


def test_an_anthropic_prompt_is_reused_on_another_commit(project, run_step, serve):
    reply = {"content": [{"type": "text", "text": "a"}], "stop_reason": "end_turn"}
    runner = model(serve(in_turn(reply)), type="anthropic")
    for _ in range(2):
        project.commit()
        result = run_step({"prompt": "hi"}, runner, resume=HERE)
    assert result["reused"]


@pytest.mark.parametrize("change", [{"model": "other"}, {"params": {"seed": 1}}])
def test_a_prompt_is_sent_again_if_its_runner_changes(run_step, serve, change):
    server = serve(echo)
    for settings in ({}, change):
        run_step({"prompt": "hi"}, model(server, **settings), resume=HERE)
    assert len(server.seen) == 2


def test_a_prompt_is_sent_again_to_another_server(run_step, serve):
    run_step({"prompt": "hi"}, model(serve(echo)))
    assert "reused" not in run_step({"prompt": "hi"}, model(serve(echo)), resume=HERE)


def test_a_request_is_not_reused_unless_asked(run_step, serve):
    url = serve(in_turn("ok")).url
    run_step({"http": url, "reuse": True})
    assert "reused" not in run_step({"http": url}, resume=HERE)


def test_an_a2a_prompt_is_not_reused_unless_asked(run_step, serve):
    card = {"url": "/rpc", "protocolVersion": "0.3.0"}
    answer = {"result": {"kind": "message", "parts": [{"text": "a"}]}}
    runner = {"type": "a2a", "url": serve(lambda seen: answer if seen.body else card).url}
    assert run_step({"prompt": "hi", "reuse": True}, runner)["status"] == "completed"
    assert "reused" not in run_step({"prompt": "hi"}, runner, resume=HERE)


def test_an_agents_cli_is_not_reused_unless_asked(run_step):
    run_step({"prompt": "hi", "reuse": True}, agent("true"))
    assert "reused" not in run_step({"prompt": "hi"}, agent("true"), resume=HERE)


def test_a_tolerated_failure_is_not_reused(run_step):
    step = {"run": "exit 1", "reuse": True, "tolerate": 1}
    run_step(step)
    assert "reused" not in run_step(step, resume=HERE)


def test_a_reused_job_hands_on_its_outputs(run):
    step = {"id": "a", "run": 'echo n=7 >> "$GITHUB_OUTPUT"', "reuse": True}
    plan = {"steps": [step], "outputs": {"n": "{{ step.a.outputs.n }}"}}
    run(plan)
    results = run(plan, resume=HERE)
    assert results["steps"]["a"]["reused"]
    assert results["outputs"] == {"n": "7"}


def test_a_reused_jobs_usage_counts_in_the_totals(run, serve):
    server = serve(echo)
    plan = {"runners": {"ai": model(server)}, "steps": [{"prompt": "hi"}]}
    run(plan)
    assert run(plan, resume=HERE)["usage"]["input_tokens"] == 7
    assert len(server.seen) == 1


def test_an_agent_that_changes_only_ignored_files_is_reused(project, run_step):
    project.write(".gitignore", "cache")
    project.commit()
    for _ in range(2):
        result = run_step({"prompt": "hi", "reuse": True}, agent("echo a >> cache"), resume=HERE)
    assert result["reused"]


def test_an_agent_is_not_reused_if_another_job_changed_a_file_meanwhile(project, run):
    reader = agent("touch ../began; until [ -e new ]; do sleep 0.01; done")
    writer = {"run": "until [ -e ../began ]; do sleep 0.01; done; touch new"}
    step = {"id": "p", "parallel": [{"id": "a", "prompt": "hi", "reuse": True}, writer]}
    plan = {"runners": {"ai": reader}, "steps": [step]}
    run(plan)
    assert "reused" not in run(plan, resume=HERE)["steps"]["p"]["steps"]["a"]


def test_a_command_with_binary_output_and_stderr_runs_again(run_step):
    step = {"run": "printf '\\377'; echo oops >&2", "reuse": True}
    run_step(step)
    assert "reused" not in run_step(step, resume=HERE)


def test_resuming_into_another_directory_leaves_the_first_as_it_was(project, run):
    def files():
        return {path: path.read_bytes() for path in (project / HERE).glob("*.json*")}

    run([COMMAND])
    before = files()
    run([COMMAND], resume=HERE, output_dir="other")
    assert files() == before
