"""Agents that version 1 passed although their CLI kept them from their work."""

import json

import pytest

from ci_parallel.runners.agents.reports import writes_a_file
from tests.support.fake_agents import CODEX_INIT, Agent, answer, claude_result, codex_item, saved

KINDS = ("claude-code", "codex", "gemini-cli")
NO_SANDBOX = "bwrap: setting up uid map: Permission denied"
# By what the agent tries, the name of each CLI's tool.
TOOLS = {
    "claude-code": {"read": "Read", "run": "Bash", "edit": "Write"},
    "gemini-cli": {"read": "read_file", "run": "run_shell_command", "edit": "write_file"},
}
CODEX_OUTPUTS = {
    "read": "Process exited with code 0\nRead-only file system",
    "run": "Process exited with code 1\nRead-only file system",
    "edit": "patch rejected: writing is blocked by read-only sandbox",
}


def save_codex_outputs(project, *outputs):
    records = [{"payload": {"type": "function_call_output", "output": text}} for text in outputs]
    saved(project, ".codex/sessions/2026/01/02/rollout-0-s1.jsonl", *records)


def turn_with(project, kind, actions):
    """A turn in which the CLI denies all but reading."""
    if kind == "codex":
        save_codex_outputs(project, *(CODEX_OUTPUTS[action] for action in actions))
        return answer(kind)
    tools = [TOOLS[kind][action] for action in actions]
    denied = [tool for tool in tools if tool != TOOLS[kind]["read"]]
    if kind == "claude-code":
        calls = [{"type": "tool_use", "name": tool, "input": {}} for tool in tools]
        reply = {"type": "assistant", "message": {"id": "0", "usage": {}, "content": calls}}
        return [reply, claude_result(permission_denials=[{"tool_name": tool} for tool in denied])]
    error = {"type": "tool_not_registered"}
    return [
        *(
            {"type": "tool_use", "tool_id": tool, "tool_name": tool, "parameters": {}}
            for tool in tools
        ),
        *({"type": "tool_result", "tool_id": tool, "error": error} for tool in denied),
        *answer(kind),
    ]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("actions", [["run"], ["read", "edit"]])
def test_a_read_only_agent_that_must_write_needs_edit(project, kind, actions):
    agent = Agent(project)
    ran = agent.run(kind, turns=[turn_with(project, kind, actions)])
    assert (ran.only["error"]["code"], ran.only["response"]) == ("AGENT_FAILED", "hi")
    assert "set `edit: true` on the runner" in ran.error
    assert agent.run(kind, turns=[turn_with(project, kind, ["read"])], edit=True).code == 0


@pytest.mark.parametrize("kind", KINDS)
def test_an_agent_that_gets_on_without_a_denied_command_passes_with_a_warning(project, kind):
    ran = Agent(project).run(kind, turns=[turn_with(project, kind, ["run", "read"])])
    assert (ran.code, "'ai' was denied 1 tool call" in ran.stderr) == (0, True)


def turn_that_reads_and_is_denied(project, kind, command):
    turn = turn_with(project, kind, ["read", "run"])
    if kind == "codex":
        call = {"type": "function_call", "call_id": "b", "arguments": json.dumps({"cmd": command})}
        outputs = [
            {"type": "function_call_output", "call_id": call_id, "output": CODEX_OUTPUTS[action]}
            for call_id, action in (("a", "read"), ("b", "run"))
        ]
        records = [{"payload": payload} for payload in (call, *outputs)]
        saved(project, ".codex/sessions/2026/01/02/rollout-0-s1.jsonl", *records)
    elif kind == "claude-code":
        turn[-1]["permission_denials"][0]["tool_input"] = {"command": command}
    else:
        turn[1]["parameters"] = {"command": command}
    return turn


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("command", "code"), [("echo new > page", 1), ("pytest 2>&1", 0)])
def test_a_denied_command_fails_a_read_only_agent_if_it_writes(project, kind, command, code):
    ran = Agent(project).run(kind, turns=[turn_that_reads_and_is_denied(project, kind, command)])
    assert (ran.code, "set `edit: true`" in ran.stderr) == (code, bool(code))


@pytest.mark.parametrize(
    ("command", "writes"),
    [
        ("cat >>'a b' <<EOF", True),
        ("cd src && sed -i 's/a/b/' x.py", True),
        ("perl -pi -e 's/a/b/' x", True),
        ("echo a | tee x", True),
        ("git apply fix.patch", True),
        ("rm old.py", True),
        ("awk '$1 > 3' x", False),
        ('grep -rn "a -> b; rm x" .', False),
        ("make test 2>/dev/null >&2", False),
        ("git diff > /tmp/diff", False),
        ("sed -n 1,9p x", False),
        ("git log -p -- rm.py", False),
    ],
)
def test_which_commands_write(command, writes):
    assert writes_a_file(command) is writes


def test_codex_without_its_sandbox_needs_args(project):
    agent = Agent(project)
    save_codex_outputs(project, f"Process exited with code 1\nOutput:\n{NO_SANDBOX}\n")
    ran = agent.run("codex")
    assert f"its sandbox cannot start: {NO_SANDBOX}" in ran.error
    assert "`args: [--sandbox, danger-full-access]`" in ran.error
    save_codex_outputs(project, "Process exited with code 0")
    assert agent.run("codex", args=["--sandbox", "danger-full-access"]).code == 0


def test_a_command_that_prints_the_sandboxs_words_is_no_failure(project):
    command = codex_item(
        type="command_execution", command="cat log", aggregated_output=NO_SANDBOX, exit_code=0
    )
    save_codex_outputs(project, NO_SANDBOX)
    assert Agent(project).run("codex", turns=[[CODEX_INIT, command, *answer("codex")]]).code == 0


def test_a_hook_that_keeps_the_prompt_from_gemini_must_go(project):
    agent, step = Agent(project), {"prompt": "Ask @someone."}
    typed = "<hook_context>Hello</hook_context>\n\n/ci-parallel-prompt-a"
    turn = [{"type": "message", "role": "user", "content": typed}, "exec sleep 600"]
    assert "Remove any SessionStart hook" in agent.run("gemini-cli", step, turns=[turn]).error
    assert agent.run("gemini-cli", step).code == 0
