"""Stand-ins for the agent CLIs, which print what the real ones do."""

import json
import sys

# Records how it was called, and plays the next of `turns.json`: events, and lines of shell.
FAKE = """
import json, os, signal, subprocess, sys
from pathlib import Path

signal.signal(signal.SIGINT, signal.SIG_DFL)
here = Path(__file__).parent
number = len(list(here.glob("call-*")))
named = [word.partition("=")[2] for word in sys.argv] + [os.environ.get("GEMINI_SYSTEM_MD", "")]
files = [Path(name).read_text() for name in named if name.startswith("/")]
call = {"argv": sys.argv[1:], "env": dict(os.environ), "stdin": sys.stdin.read(), "files": files}
(here / f"call-{number}").write_text(json.dumps(call))
turns = json.loads((here / "turns.json").read_text())
for action in turns[min(number, len(turns) - 1)]:
    if isinstance(action, dict):
        print(json.dumps(action), flush=True)
    elif isinstance(action, int):
        sys.exit(action)
    else:
        subprocess.run(action, shell=True)
"""
HANG = "exec sleep 600"
GEMINI_INIT = {"type": "init", "session_id": "s1", "timestamp": "2026-01-02T00:00:00Z"}
CODEX_INIT = {"type": "thread.started", "thread_id": "s1"}


def claude_result(text="hi", **fields):
    usage = {"input_tokens": 7, "output_tokens": 3}
    result = {"type": "result", "result": text, "session_id": "s1", "total_cost_usd": 0.5}
    return {**result, "usage": usage, **fields}


def codex_item(**item):
    return {"type": "item.completed", "item": item}


def gemini_says(text):
    return {"type": "message", "role": "assistant", "content": text}


def answer(kind, text="hi", turn=1):
    """For 7 tokens in and 3 out. Some figures count from the start of the session."""
    if kind == "claude-code":
        content = [{"type": "text", "text": text}]
        reply = {"id": "m", "content": content, "usage": {"input_tokens": 7, "output_tokens": 1}}
        return [
            {"type": "assistant", "message": reply},
            claude_result(text, total_cost_usd=0.5 * turn),
        ]
    if kind == "codex":
        usage = {"input_tokens": 7 * turn, "output_tokens": 3 * turn}
        message = codex_item(type="agent_message", text=text)
        return [CODEX_INIT, message, {"type": "turn.completed", "usage": usage}]
    stats = {"input_tokens": 7, "output_tokens": 1, "total_tokens": 10}
    pieces = map(gemini_says, (text[: len(text) // 2], text[len(text) // 2 :]))
    return [GEMINI_INIT, *pieces, {"type": "result", "status": "success", "stats": stats}]


def saved(project, name, *records):
    project.write(name, "\n".join(["{broken token_usage", *map(json.dumps, records)]))


class Agent:
    def __init__(self, project):
        self.project = project
        project.write("bin/agent", f"#!{sys.executable} -S{FAKE}").chmod(0o755)

    def run(self, kind, *steps, turns=None, env=None, plan=(), **settings):
        self.project.write("bin/turns.json", turns or [answer(kind)])
        runner = {"type": kind, "executable": "bin/agent", "model": "m", **settings}
        plan = {"runners": {"ai": runner}, "steps": list(steps) or [{"prompt": "x"}], **dict(plan)}
        return self.project.run(plan, env=env)

    def call(self, number=0):
        return json.loads((self.project / f"bin/call-{number}").read_text())

    def prompt(self, number=0):
        call = self.call(number)
        is_event = "--input-format=stream-json" in call["argv"]
        return json.loads(call["stdin"])["message"]["content"] if is_event else call["stdin"]

    def words(self, number=0):
        return " ".join(self.call(number)["argv"])
