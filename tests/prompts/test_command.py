import json
import sys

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
