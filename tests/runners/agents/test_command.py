import json
import sys
from functools import partial

import pytest

CLAUDE = {
    "type": "result",
    "subtype": "success",
    "result": "hi",
    "total_cost_usd": 0.5,
    "usage": {"input_tokens": 2, "cache_read_input_tokens": 5, "output_tokens": 3},
}
ANSWER = {"type": "item.completed", "item": {"type": "agent_message", "text": "hi"}}
TURN = {"type": "turn.completed", "usage": {"input_tokens": 7, "output_tokens": 3}}
GEMINI = {
    "response": "hi",
    "stats": {"models": {"m": {"tokens": {"prompt": 7, "candidates": 1, "thoughts": 2}}}},
}


def test_what_each_tools_report_comes_to(project):
    cases = [
        ("claude", [CLAUDE], 0, "hi"),
        ("codex", [{"type": "error", "message": "reconnecting"}, ANSWER, TURN], 0, "hi"),
        ("gemini", [GEMINI], 0, "hi"),
        ("claude", [{"type": "system"}, {**CLAUDE, "structured_output": [1]}], 0, "[1]"),
        ("claude", [{**CLAUDE, "is_error": True}], 0, "AGENT_FAILED"),
        ("claude", [{**CLAUDE, "subtype": "error_max_turns"}], 1, "AGENT_FAILED"),
        ("claude", [{**CLAUDE, "is_error": True, "api_error_status": 401}], 1, "AUTH"),
        ("claude", ["plain text"], 0, "BAD_REPLY"),
        ("codex", [ANSWER], 0, "BAD_REPLY"),
        ("codex", [ANSWER, {"type": "turn.failed", "error": {"message": "x"}}], 0, "AGENT_FAILED"),
        ("gemini", [{"error": {"message": "x"}}], 0, "AGENT_FAILED"),
        ("gemini", [], 41, "AUTH"),
        ("text", ["hi"], 3, "EXIT_CODE"),
    ]
    runners = {
        f"r{n}": {
            "type": "command",
            "format": form,
            "command": [
                "sh",
                "-c",
                f"cat {project.write(f'{n}.out', chr(10).join(map(json.dumps, lines)))}; exit {code}",
            ],
        }
        for n, (form, lines, code, _) in enumerate(cases)
    }
    jobs = [{"runner": name, "prompt": "x"} for name in runners]
    ran = project.run(
        {"runners": runners, "steps": [{"parallel": jobs, "failure_mode": "continue_on_error"}]}
    )
    results = list(ran.only["steps"].values())
    assert [one["error"]["code"] if one["error"] else one["response"] for one in results] == [
        case[-1] for case in cases
    ]
    assert [tuple(one["usage"].values()) for one in results[:3]] == [
        (7, 3, 0.5),
        (7, 3, None),
        (7, 3, None),
    ]


def test_a_tool_that_cannot_fork_gets_the_history_and_only_it_gets_its_key(project):
    ran = project.run(
        """
        runners: {ai: {type: command, command: [sh, -c, 'echo "${#KEY}:"; cat'], api_key_env: KEY}}
        steps:
          - {prompt: one, system: Be brief.}
          - {prompt: two, resume: true}
          - {run: 'echo "${KEY-unset}"'}
          - {prompt: "::add-mask::one"}
        """,
        env={"KEY": "12345"},
    )
    history = "<user>\none\n</user>\n\n<assistant>\n5:\nBe brief.\n\none\n</assistant>"
    assert (ran["step_1"]["response"], history in ran["step_2"]["response"]) == (
        "5:\nBe brief.\n\none",
        True,
    )
    assert ran["step_3"]["response"] == "unset"


def test_claude_forks_its_own_sessions(project):
    project.write(
        "claude.py",
        """
        import json, sys
        said = sys.stdin.read()
        print(json.dumps({"result": json.dumps([said, *sys.argv[1:]]), "session_id": "id-" + said}))
    """,
    )
    runners = {
        "ai": {"type": "command", "format": "claude", "command": [sys.executable, "claude.py"]}
    }
    steps = [
        {"prompt": "one"},
        {"id": "fork", "for_each": ["a"], "prompt": "{{ item }}", "resume": True},
        {"id": "next", "prompt": "two", "resume": True},
    ]
    ran = project.run({"runners": runners, "steps": steps})
    assert [*ran["fork"]["output"], ran["next"]["output"]] == [
        [text, "--resume", "id-one", "--fork-session"] for text in ("a", "two")
    ]


def run_tool(project, form, stdout="", stderr="", code=0, **step):
    project.write("stdout", stdout)
    project.write("stderr", stderr)
    command = ["sh", "-c", f"cat stdout; cat stderr >&2; exit {code}"]
    runners = {"ai": {"type": "command", "format": form, "command": command}}
    return project.run({"runners": runners, "steps": [{"prompt": "x", **step}]})


# These three follow what Claude Code 2.1.358, Codex 0.177.3 and Gemini CLI 0.72.0 print.
def claude_error(message, **fields):
    report = {**CLAUDE, "is_error": True, "stop_reason": "stop_sequence", "result": message}
    return {"form": "claude", "stdout": {**report, **fields}, "code": 1}


def codex_error(message):
    events = [
        {"type": "turn.started"},
        {"type": "error", "message": message},
        {"type": "turn.failed", "error": {"message": message}},
    ]
    return {"form": "codex", "stdout": "\n".join(map(json.dumps, events)), "code": 1}


def gemini_error(message, status):
    trace = (
        f"YOLO mode is enabled.\n    at async Turn.run (chunk.js:1:2) {{\n  status: {status}\n}}\n"
    )
    report = {"session_id": "s", "error": {"type": "Error", "message": message, "code": status}}
    return {"form": "gemini", "stderr": trace + json.dumps(report, indent=2), "code": status % 256}


@pytest.mark.parametrize(
    ("printed", "message", "code"),
    [
        (partial(claude_error, api_error_status=401), "Failed to authenticate.", "AUTH"),
        (partial(claude_error, api_error="no_credential"), "Not logged in", "AUTH"),
        (partial(claude_error, api_error_status=400), "Credit balance is too low", "QUOTA"),
        (partial(claude_error, api_error_status=403), "API Error: 403", "AGENT_FAILED"),
        (partial(claude_error, stop_reason="refusal"), "safeguards flagged this", "REFUSED"),
        (partial(claude_error, api_error="max_output_tokens"), "response exceeded", "TRUNCATED"),
        (codex_error, "unexpected status 401 Unauthorized: no", "AUTH"),
        (codex_error, "Quota exceeded. Check your plan and billing details.", "QUOTA"),
        (codex_error, "unexpected status 403 Forbidden: no", "AGENT_FAILED"),
        (codex_error, "exceeded retry limit, last status: 429 Too Many Requests", "AGENT_FAILED"),
        (codex_error, "Disk quota exceeded", "AGENT_FAILED"),
        (partial(gemini_error, status=401), "who are you?", "AUTH"),
        (partial(gemini_error, status=400), "API key not valid.", "AUTH"),
        (partial(gemini_error, status=429), "You have exhausted your daily quota", "QUOTA"),
        (partial(gemini_error, status=429), "please check your plan and billing details.", "QUOTA"),
        (partial(gemini_error, status=403), "not this model", "AGENT_FAILED"),
    ],
)
def test_a_tools_error_gets_its_code_and_keeps_the_tools_words(project, printed, message, code):
    error = run_tool(project, **printed(message)).error
    assert error.startswith(f"{code}: ")
    assert error.endswith(message)


def test_a_crash_of_gemini_shows_its_last_line(project):
    ran = run_tool(project, "gemini", stderr="{\nout of memory\n", code=134)
    assert ran.error == "EXIT_CODE: exited with code 134: out of memory"


@pytest.mark.parametrize("figure", ["true", "NaN", "1e308"])
@pytest.mark.parametrize("form", ["claude", "codex", "gemini"])
def test_a_tools_impossible_usage_is_unknown(project, form, figure):
    counts = {"input_tokens": "?", "output_tokens": "?"}
    tokens = {"prompt": "?", "candidates": "?", "thoughts": 2}
    lines = {
        "claude": [{**CLAUDE, "total_cost_usd": "?", "usage": counts}],
        "codex": [{"type": "turn.started"}, ANSWER, {**TURN, "usage": counts}],
        "gemini": [{**GEMINI, "stats": {"models": {"m": {"tokens": tokens}}}}],
    }[form]
    result = run_tool(project, form, "\n".join(map(json.dumps, lines)).replace('"?"', figure)).only
    assert result["response"] == "hi"
    assert set(result["usage"].values()) == {None}


def costs_of_turns(project, steps, *flags):
    """Each call costs $0.005. The session's id says how many calls it has had."""
    project.write(
        "claude.py",
        """
        import json, os, sys
        flags, turns = sys.argv[1:], 1
        if "--resume" in flags:
            turns += int(flags[flags.index("--resume") + 1].split("-")[0])
        session = f"{turns}-{os.getpid()}"
        if "--continue" in flags:
            with open("turns", "a") as file:
                session, turns = "same", file.write("x") and file.tell()
        priced = 1 if "--counts-anew" in flags else turns
        print(json.dumps({
            "result": "ok", "session_id": session, "total_cost_usd": 0.005 * priced,
            "usage": {"output_tokens": 50}, "modelUsage": {"m": {"outputTokens": 50 * priced}},
        }))
        """,
    )
    command = [sys.executable, "claude.py", *flags]
    runners = {"ai": {"type": "command", "format": "claude", "command": command}}
    results = project.run({"runners": runners, "steps": steps}).results["steps"]
    return [result["usage"]["cost_usd"] for result in results.values()]


@pytest.mark.parametrize("flags", [[], ["--continue"], ["--counts-anew"]])
def test_each_turn_of_a_claude_session_costs_only_its_own_share(project, flags):
    assert costs_of_turns(project, [{"prompt": "x", "resume": True}] * 3, *flags) == [0.005] * 3


def test_forks_of_a_claude_session_do_not_pay_for_its_start_again(project):
    steps = [{"prompt": "x"}, {"for_each": [1, 2, 3], "prompt": "x", "resume": True}]
    assert costs_of_turns(project, steps) == [0.005, 0.015]


def test_a_key_whose_name_comes_late_is_withheld_once_its_runner_is_set_up(project):
    ran = project.run(
        """
        runners:
          ai: {type: command, command: [printenv, LATE], api_key_env: "{{ env.NAME }}"}
        steps:
          - {run: 'echo NAME=LATE >> "$GITHUB_ENV"'}
          - {prompt: x}
          - {run: 'echo "${LATE-unset}"'}
        """,
        env={"LATE": "12345"},
    )
    assert (ran["step_2"]["status"], ran["step_3"]["response"]) == ("completed", "unset")


def test_a_tool_does_not_get_another_runners_key(project):
    ran = project.run(
        """
        runners:
          ai: {type: command, command: [sh, -c, 'echo "${OTHER-unset}"']}
          other: {type: command, command: [cat], api_key_env: OTHER}
        steps: [{prompt: x, runner: ai}, {prompt: x, runner: other}]
        """,
        env={"OTHER": "12345"},
    )
    assert ran["step_1"]["response"] == "unset"


@pytest.mark.parametrize("flag", ["-c", "-ec"])
def test_claude_behind_a_shell_gets_the_history(project, flag):
    project.write("report.json", {"result": "ok", "session_id": "1"})
    command = ["sh", flag, "cat > asked; cat report.json"]
    runners = {"ai": {"type": "command", "format": "claude", "command": command}}
    steps = [{"prompt": "the first"}, {"prompt": "the second", "resume": True}]
    project.run({"runners": runners, "steps": steps})
    assert "the first" in (project / "asked").read_text()


def test_the_log_has_every_attempt(project):
    command = ["sh", "-c", "test -e tried && echo second || { touch tried; echo first; false; }"]
    step = {"prompt": "x", "retries": 1}
    ran = project.run({"runners": {"ai": {"type": "command", "command": command}}, "steps": [step]})
    lines = (ran.directory / ran.only["log_file"]).read_text().splitlines()
    assert (lines[0], lines[-1], ran.only["response"]) == ("first", "second", "second")
