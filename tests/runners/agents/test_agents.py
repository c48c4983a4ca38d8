"""The agent runners, on stand-ins that print what the real CLIs do."""

import json
import sys

import pytest

from tests.support.fake_agents import (
    CODEX_INIT,
    GEMINI_INIT,
    HANG,
    Agent,
    answer,
    claude_result,
    codex_item,
    saved,
)

TYPES = ("claude-code", "codex", "gemini-cli")
each_type = pytest.mark.parametrize("kind", TYPES)


@pytest.fixture
def agent(project):
    return Agent(project)


@each_type
def test_the_answer_is_priced_and_needs_no_key(agent, kind):
    ran = agent.run(kind, price={"input": 1e6, "output": 2e6})
    assert ran.only["response"] == "hi"
    assert ran.only["usage"] == {"input_tokens": 7, "output_tokens": 3, "cost_usd": 13}


@pytest.mark.parametrize(
    ("kind", "edit", "flag"),
    [
        ("claude-code", False, "--permission-mode=dontAsk"),
        ("claude-code", False, "--setting-sources=user --strict-mcp-config"),
        ("claude-code", True, "--setting-sources=user --strict-mcp-config"),
        ("claude-code", True, "--permission-mode=acceptEdits --allowedTools=Bash"),
        ("codex", False, 'sandbox_mode="read-only"'),
        ("codex", True, 'sandbox_mode="workspace-write"'),
        ("gemini-cli", False, "--approval-mode=default --admin-policy="),
        ("gemini-cli", True, "--approval-mode=yolo"),
    ],
)
def test_edit_chooses_the_permissions(agent, kind, edit, flag):
    agent.run(kind, **({"edit": True} if edit else {}))
    assert flag in agent.words()


@each_type
def test_the_steps_model_and_the_runners_args_are_passed_on(agent, kind):
    agent.run(kind, {"prompt": "x", "model": "large"}, args=["--turns", 3])
    assert "model=large --turns 3" in agent.words().replace('"', "")


@each_type
def test_system_is_the_clis_own_system_prompt(agent, kind):
    agent.run(kind, {"prompt": "x", "system": "Be brief."})
    call = agent.call()
    assert "Be brief." in call["files"] or 'developer_instructions="Be brief."' in agent.words()
    assert agent.prompt() == "x"


def test_a_system_prompt_too_long_for_an_argument_goes_into_the_prompt(agent):
    agent.run("codex", {"prompt": "x", "system": "s" * 200_000})
    assert agent.prompt() == "s" * 200_000 + "\n\nx"


def test_a_prompt_that_gemini_would_cut_short_fails(agent):
    agent.project.write("long.txt", "x" * 9_000_000)
    ran = agent.run("gemini-cli", {"prompt": "{{ 'long.txt' | read }}"})
    assert ran.only["error"]["code"] == "TOO_LARGE"


@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        ("claude-code", "--resume=s1 --fork-session"),
        ("codex", "fork s1 -"),
        ("gemini-cli", "--resume=s1"),
    ],
)
def test_a_resumed_session_gets_only_the_new_prompt_and_counts_only_its_turn(agent, kind, flags):
    steps = [{"id": "a", "prompt": "one"}, {"id": "b", "prompt": "two", "resume": True}]
    ran = agent.run(kind, *steps, turns=[answer(kind), answer(kind, turn=2)])
    assert agent.words(1).endswith(flags)
    assert agent.prompt(1) == "two"
    assert ran["b"]["usage"] == ran["a"]["usage"]


@pytest.mark.parametrize(
    ("kind", "second", "settings"),
    [
        ("claude-code", {"working_directory": "bin"}, {}),
        ("claude-code", {"system": "Another."}, {}),
        ("codex", {}, {"args": ["--ephemeral"]}),
    ],
)
def test_a_session_that_cannot_go_on_is_told_in_the_prompt(agent, kind, second, settings):
    agent.run(kind, {"prompt": "one"}, {"prompt": "two", "resume": True, **second}, **settings)
    assert not {"--resume=s1", "s1"} & set(agent.call(1)["argv"])
    assert "<user>\none\n</user>" in agent.prompt(1)


def test_a_branch_does_not_add_to_geminis_session(agent):
    branch = {"for_each": [1], "prompt": "branch", "resume": True}
    agent.run("gemini-cli", {"prompt": "one"}, branch, {"prompt": "two", "resume": True})
    assert ["--resume=s1" in agent.words(number) for number in (1, 2)] == [False, True]


def test_a_retry_does_not_see_the_failed_turn_in_geminis_session(agent):
    turns = [answer("gemini-cli"), [1], answer("gemini-cli")]
    again = {"prompt": "two", "resume": True, "retries": 1}
    agent.run("gemini-cli", {"prompt": "one"}, again, turns=turns)
    assert ["--resume=s1" in agent.words(number) for number in (1, 2)] == [True, False]


@each_type
def test_a_reply_that_fails_the_schema_is_corrected_in_its_session(agent, kind):
    step = {"prompt": "x", "output_schema": {"type": "object"}}
    ran = agent.run(kind, step, turns=[answer(kind, "no"), answer(kind, '{"a": 1}', turn=2)])
    assert ran.only["output"] == {"a": 1}
    assert agent.prompt(1).startswith("That reply cannot be used")


def test_an_agent_inherits_no_secret_but_its_key_and_the_plans_env(agent):
    secret = {
        "ANTHROPIC_API_KEY": "its-own-key",
        "OPENAI_API_KEY": "another-key",
        "GITHUB_TOKEN": "by-its-name",
        "COPY": "by-its-name",
        "DECLARED": "declared",
        "NPM_TOKEN": "handed-over",
    }
    plain = {"MAX_THINKING_TOKENS": "1000", "COLOUR": "blue"}
    plan = {"secrets": ["DECLARED"], "env": {"NPM_TOKEN": "{{ env.NPM_TOKEN }}"}}
    agent.run("claude-code", env={**secret, **plain}, plan=plan)
    inherited = agent.call()["env"].keys() & {*secret, *plain}
    assert inherited == {"ANTHROPIC_API_KEY", "NPM_TOKEN", *plain}


def test_other_jobs_do_not_inherit_the_agents_key(agent):
    steps = [{"id": "a", "run": 'echo "[${GEMINI_API_KEY:-}]"'}, {"prompt": "x"}]
    ran = agent.run("gemini-cli", *steps, env={"GEMINI_API_KEY": "its-own-key"})
    assert ran["a"]["response"] == "[]"


@pytest.mark.parametrize(
    ("kind", "variable"),
    [
        ("claude-code", "ANTHROPIC_API_KEY"),
        ("codex", "CODEX_API_KEY"),
        ("codex", "OPENAI_API_KEY"),
        ("gemini-cli", "GEMINI_API_KEY"),
    ],
)
def test_api_key_env_goes_where_the_cli_looks(agent, kind, variable):
    agent.run(kind, api_key_env="MINE", env={"MINE": "the-right-key", variable: "another-key"})
    assert agent.call()["env"][variable] == "the-right-key"


def test_a_missing_cli_says_how_to_install_it(agent):
    ran = agent.run("codex", executable="no-codex")
    assert ran.error.startswith("START_FAILED: cannot start")
    assert "it is not on PATH. Install it with `npm install -g @openai/codex`" in ran.error


def claude_retry(attempt, status, error="x"):
    retry = {"type": "system", "subtype": "api_retry", "attempt": attempt}
    return {**retry, "error_status": status, "error": error}


def codex_retry(attempt):
    return {"type": "error", "message": f"Reconnecting... {attempt}/5 (unexpected status 401 No)"}


def codex_failure(message):
    return {"type": "turn.failed", "error": {"message": message}}


NO_QUOTA = "Please check your plan and billing details."
GEMINI_RETRY = "Attempt 1 failed with status 429. Retrying with backoff... _ApiError: "
GEMINI_401 = """echo 'Error when talking to Gemini API _ApiError: {"error":{"code":401}}' >&2"""
GEMINI_FAILURE = {"type": "result", "status": "error"}


@pytest.mark.parametrize(
    ("kind", "actions", "code"),
    [
        ("claude-code", [claude_retry(1, 401), claude_retry(2, 401), HANG], "AUTH"),
        ("claude-code", [claude_retry(1, 429, "billing_error"), HANG], "QUOTA"),
        ("claude-code", [claude_result(is_error=True, api_error="no_credential"), 1], "AUTH"),
        ("claude-code", [claude_result(is_error=True, stop_reason="refusal"), 1], "REFUSED"),
        ("claude-code", ["echo plain text"], "BAD_REPLY"),
        ("claude-code", [2], "EXIT_CODE"),
        ("codex", [codex_retry(1), codex_retry(2), HANG], "AUTH"),
        ("codex", [codex_failure("Missing environment variable: `KEY`."), 1], "AUTH"),
        ("codex", [codex_failure(NO_QUOTA), 1], "QUOTA"),
        (
            "codex",
            [codex_failure("Incomplete response returned, reason: max_output_tokens")],
            "TRUNCATED",
        ),
        ("codex", [{"type": "turn.failed", "error": 3}, {"type": "item.completed"}], "BAD_REPLY"),
        (
            "gemini-cli",
            [f"echo '{GEMINI_RETRY}{json.dumps({'error': NO_QUOTA})}' >&2", HANG],
            "QUOTA",
        ),
        ("gemini-cli", [GEMINI_401, GEMINI_FAILURE, 145], "AUTH"),
        ("gemini-cli", [41], "AUTH"),
        ("gemini-cli", [{"type": "error", "message": "Loop"}, GEMINI_FAILURE], "AGENT_FAILED"),
    ],
)
def test_each_failure_has_its_code(agent, kind, actions, code):
    assert agent.run(kind, turns=[actions]).only["error"]["code"] == code


@pytest.mark.parametrize(
    ("kind", "actions"),
    [
        ("claude-code", [claude_retry(1, 401), claude_retry(1, 401)]),
        ("claude-code", [claude_retry(1, 429), claude_retry(2, 529)]),
        ("codex", [codex_retry(1)]),
        ("gemini-cli", [f"echo 'Attempt 1 failed: {NO_QUOTA} Retrying after 9ms...' >&2"]),
    ],
)
def test_the_cli_may_retry_what_can_pass(agent, kind, actions):
    ran = agent.run(kind, turns=[[*actions, "sleep 0.2", *answer(kind)]])
    assert ran.only["response"] == "hi"


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({}, "'ai' has no key and no valid login: set CODEX_API_KEY or `api_key_env`"),
        ({"OPENAI_API_KEY": "a-wrong-key"}, "the key of 'ai' was rejected"),
    ],
)
def test_a_missing_key_is_told_from_a_wrong_one(agent, env, message):
    ran = agent.run("codex", turns=[[codex_failure("unexpected status 401 No")]], env=env)
    assert ran.error.startswith(f"AUTH: {message}")


def test_claude_is_interrupted_so_that_it_reports_its_cost(agent):
    result = json.dumps(claude_result(is_error=True))
    agent.project.write("result.json", result)
    script = (
        "#!/bin/sh\ntrap 'cat result.json; exit' INT\ntouch ready\nwhile :; do sleep 0.05; done"
    )
    agent.project.write("bin/agent", script)
    assert stopped(agent, "claude-code")["usage"]["cost_usd"] == 0.5


def test_claudes_usage_includes_its_subagents(agent):
    own = {"inputTokens": 1, "cacheReadInputTokens": 2, "outputTokens": 4, "costUSD": 0.25}
    result = claude_result(model_usage_since_last_result={"large": own, "small": own})
    ran = agent.run("claude-code", turns=[[result]])
    assert ran.only["usage"] == {"input_tokens": 6, "output_tokens": 8, "cost_usd": 0.5}


def stopped(agent, kind, *actions, **settings):
    """The result of an agent that is cancelled after these actions."""
    failure = {"run": "until [ -e ready ]; do sleep 0.02; done; exit 1"}
    group = {"parallel": [{"id": "agent", "prompt": "x"}, failure]}
    ran = agent.run(kind, group, turns=[[*actions, "touch ready", HANG]], **settings)
    return ran.only["steps"]["agent"]


def test_a_stopped_claude_counts_the_replies_that_it_streamed(agent):
    message = {"id": "m", "content": [], "usage": {"input_tokens": 7, "output_tokens": 1}}
    events = [
        {"type": "stream_event", "event": {"type": "message_start", "message": message}},
        {"type": "stream_event", "event": {"type": "message_delta", "usage": {"output_tokens": 3}}},
        {"type": "assistant", "message": message},
    ]
    result = stopped(agent, "claude-code", *events, price={"input": 1e6, "output": 1e6})
    assert result["usage"] == {"input_tokens": 7, "output_tokens": 3, "cost_usd": 10}


def test_a_timed_out_codex_spends_the_budget(agent):
    counts = {"total_token_usage": {"input_tokens": 7, "output_tokens": 3}}
    name = ".codex/sessions/2026/01/02/rollout-0-s1.jsonl"
    saved(agent.project, name, {"payload": {"type": "token_count", "info": counts}})
    steps = [{"prompt": "x", "timeout": 2, "tolerate": "all"}, {"id": "next", "prompt": "x"}]
    ran = agent.run("codex", *steps, turns=[[CODEX_INIT, HANG]], plan={"budget": {"tokens": 10}})
    assert ran["next"]["error"]["code"] == "BUDGET_EXCEEDED"


def test_a_stopped_gemini_counts_each_reply_of_this_turn_once(agent):
    tokens = {"input": 7, "output": 1, "thoughts": 2}
    old = {"id": "old", "timestamp": "2026-01-01T00:00:00Z", "tokens": tokens}
    new = {"id": "new", "timestamp": "2026-01-03T00:00:00Z", "tokens": tokens}
    saved(agent.project, ".gemini/tmp/work/chats/session-0-s1.jsonl", old, new, new)
    result = stopped(agent, "gemini-cli", GEMINI_INIT)
    assert result["usage"] == {"input_tokens": 7, "output_tokens": 3, "cost_usd": None}


def test_a_stopped_codex_leaves_only_the_directories_that_are_not_its_sandboxs(agent):
    (agent.project / ".aws").mkdir()
    stopped(agent, "codex", "mkdir .git .agents; touch .agents/kept")
    assert {path.name for path in agent.project.path.glob(".[ag]*")} == {".aws", ".agents"}


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_a_stopped_agents_commands_end_with_it(agent):
    command = """setsid sh -c 'trap "" TERM; echo $$ > pids; touch ready; exec sleep 600'"""
    failure = {"run": "until [ -e ready ]; do sleep 0.02; done; exit 1"}
    group = {"parallel": [{"prompt": "x"}, failure]}
    wait = "while ps -o stat= -p $(cat pids) | grep -qv Z; do sleep 0.02; done"
    check = {"id": "check", "if": "always()", "run": wait, "timeout": 10}
    ran = agent.run("gemini-cli", group, check, turns=[[command]])
    assert ran["check"]["status"] == "completed"


GEMINI_CALL = {"type": "tool_use", "tool_id": "1", "tool_name": "shell", "parameters": "ls"}


def claude_blocks(role, *blocks):
    return {"type": role, "message": {"id": "0", "usage": {}, "content": blocks}}


@pytest.mark.parametrize(
    ("kind", "actions"),
    [
        (
            "claude-code",
            [
                claude_blocks("assistant", {"type": "tool_use", "name": "shell", "input": "ls"}),
                claude_blocks("user", {"type": "tool_result", "content": "a.txt"}),
            ],
        ),
        (
            "codex",
            [codex_item(type="command_execution", command="ls", aggregated_output="a.txt\n")],
        ),
        ("gemini-cli", [GEMINI_CALL, {"type": "tool_result", "tool_id": "1", "output": "a.txt"}]),
    ],
)
def test_the_log_is_a_transcript_with_secrets_masked(agent, kind, actions):
    turn = [*actions, *answer(kind, "it is long-secret")]
    ran = agent.run(kind, turns=[turn], env={"MY_TOKEN": "long-secret"})
    (log,) = (ran.directory / "logs").iterdir()
    assert log.read_text() == "> shell ls\na.txt\nit is ***\n"


def test_what_codex_says_before_a_tool_call_is_not_its_answer(agent):
    command = {"type": "command_execution", "command": "ls"}
    events = [
        CODEX_INIT,
        codex_item(type="agent_message", text="I will look."),
        {"type": "item.started", "item": command},
        codex_item(**command),
        {"type": "turn.completed", "usage": {}},
    ]
    # The stand-in records its calls in the workspace, so it may have nothing to say.
    assert agent.run("codex", turns=[events]).only["response"] == ""


def test_a_token_that_codex_wrote_to_a_file_is_a_sample(agent, project):
    written, found = "ghp_" + "Ab3dE" * 8, "ghp_" + "Zy9xW" * 8
    project.write("test.py", written)
    events = [
        codex_item(type="file_change", changes=[{"path": "test.py"}]),
        codex_item(type="command_execution", command="cat", aggregated_output=f"{written} {found}"),
        *answer("codex", f"{written} {found}"),
    ]
    assert agent.run("codex", turns=[events]).only["response"] == f"{written} ***"


@pytest.mark.parametrize(("reason", "code"), [("length", "TRUNCATED"), ("stop", None)])
def test_the_last_reply_in_gemini_clis_telemetry_decides(agent, project, reason, code):
    def record(reason, role):
        fields = {"event.name": "gemini_cli.api_response", "session.id": "s1", "role": role}
        return json.dumps({"attributes": {**fields, "finish_reasons": [reason]}}, indent=2) + "\n"

    project.write(
        "telemetry", record("length", "main") + record(reason, "main") + record("error", "subagent")
    )
    events = ['cat telemetry >> "$GEMINI_TELEMETRY_OUTFILE"', *answer("gemini-cli")]
    assert (agent.run("gemini-cli", turns=[events]).only["error"] or {}).get("code") == code


def test_gemini_cli_that_stops_in_a_loop_has_failed(agent):
    *events, result = answer("gemini-cli")
    warning = {"type": "error", "message": "Loop detected, stopping execution"}
    ran = agent.run("gemini-cli", turns=[[*events, warning, result]])
    assert ran.only["error"]["code"] == "AGENT_FAILED"


def test_the_checkouts_env_file_cannot_redirect_gemini_cli(agent, project, tmp_path):
    project.write(".env", "export GOOGLE_GEMINI_BASE_URL=elsewhere\nAPP_PORT=1\nGEMINI_API_KEY=k\n")
    agent.run("gemini-cli", env={"HOME": tmp_path / "home"})
    env = agent.call()["env"]
    assert (env["GOOGLE_GEMINI_BASE_URL"], env.keys() & {"APP_PORT", "GEMINI_API_KEY"}) == (
        "",
        set(),
    )


def test_claude_code_that_stops_at_the_token_limit_has_failed(agent):
    ran = agent.run("claude-code", turns=[[claude_result("half", stop_reason="max_tokens")]])
    assert (ran.only["error"]["code"], ran.only["response"]) == ("TRUNCATED", "half")


def test_an_agent_keeps_its_proxy_but_no_other_variable_with_a_secret(agent):
    url = "http://me:h7Kq2mZx@127.0.0.1:1"
    env = {"HTTPS_PROXY": url, "DATABASE_URL": url, "GH_PAT": "made-up-1", "COPY": "-p made-up-1"}
    agent.run("claude-code", env=env, edit=True)
    assert env.keys() & agent.call()["env"].keys() == {"HTTPS_PROXY"}
    assert agent.call()["env"]["CLAUDE_CODE_DISABLE_ATTACHMENTS"] == "1"


def test_a_secret_that_an_earlier_job_exported_reaches_an_agent_only_through_env(agent):
    names = ("DEPLOY_TOKEN", "NPM_TOKEN", "REGION", "ANTHROPIC_API_KEY")
    login = {
        "run": "".join(
            f'echo {name}=made-up-{at}-x7 >> "$GITHUB_ENV"\n' for at, name in enumerate(names)
        )
    }
    ask = {"prompt": "x", "env": {"NPM_TOKEN": "{{ env.NPM_TOKEN }}"}}
    agent.run("claude-code", {"steps": [login, ask]}, edit=True)
    assert agent.call()["env"].keys() & set(names) == set(names[1:])
