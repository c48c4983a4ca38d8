"""A model for the real agent CLIs: `python -m tests.support.scripted_model COMMAND…`.

Runs the command with an empty HOME, and with Claude Code, Codex and Gemini CLI pointed at a
loopback server. That server obeys the prompts that `scripted_agents.script` writes.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path
from uuid import uuid4

from aiohttp import web

from tests.support.project import clean_environment
from tests.support.scripted_agents import INPUT_TOKENS, OUTPUT_TOKENS
from tests.support.server import Server, status

_USAGE = {"input_tokens": INPUT_TOKENS, "output_tokens": OUTPUT_TOKENS}
_NO_QUOTA = "You exceeded your current quota, please check your plan and billing details."


def _stream(*events):
    lines = [
        (f"event: {event['type']}\n" if "type" in event else "") + f"data: {json.dumps(event)}\n\n"
        for event in events
    ]
    return web.Response(text="".join(lines), content_type="text/event-stream")


class Messages:
    """Anthropic's API, for Claude Code."""

    no_quota = (400, {"type": "invalid_request_error", "message": "Your credit balance is too low"})

    def __init__(self, body):
        self.body = body

    def turns(self):
        for message in self.body["messages"]:
            content = message["content"]
            for block in [{"text": content}] if isinstance(content, str) else content:
                is_result = block.get("type") == "tool_result"
                yield "result" if is_result else message["role"], block.get("text", "")

    def run(self, command):
        return self._call("Bash", {"command": command})

    def say(self, text):
        if any(tool["name"] == "StructuredOutput" for tool in self.body.get("tools", [])):
            return self._call("StructuredOutput", json.loads(text))
        return self._reply({"type": "text", "text": ""}, {"type": "text_delta", "text": text})

    def stop(self, is_refusal):
        delta = {"type": "text_delta", "text": "half"}
        reason = "refusal" if is_refusal else "max_tokens"
        return self._reply({"type": "text", "text": ""}, delta, reason)

    def _call(self, name, arguments):
        block = {"type": "tool_use", "id": f"toolu_{uuid4().hex}", "name": name, "input": {}}
        delta = {"type": "input_json_delta", "partial_json": json.dumps(arguments)}
        return self._reply(block, delta, "tool_use")

    def _reply(self, block, delta, stop_reason="end_turn"):
        message = {"id": f"msg_{uuid4().hex}", "model": self.body["model"], "usage": _USAGE}
        return _stream(
            {"type": "message_start", "message": {**message, "role": "assistant", "content": []}},
            {"type": "content_block_start", "index": 0, "content_block": block},
            {"type": "content_block_delta", "index": 0, "delta": delta},
            {"type": "content_block_stop", "index": 0},
            {"type": "message_delta", "delta": {"stop_reason": stop_reason}, "usage": _USAGE},
            {"type": "message_stop"},
        )


class Responses:
    """OpenAI's API, for Codex."""

    no_quota = (
        429,
        {
            "type": "insufficient_quota",
            "code": "insufficient_quota",
            "message": _NO_QUOTA,
        },
    )

    def __init__(self, body):
        self.body = body

    def turns(self):
        for item in self.body["input"]:
            if item.get("type") == "function_call_output":
                yield "result", ""
            for part in item.get("content") or []:
                yield item.get("role"), part.get("text", "")

    def run(self, command):
        arguments = json.dumps({"cmd": command, "yield_time_ms": 30_000})
        call = {"name": "exec_command", "call_id": uuid4().hex, "arguments": arguments}
        return self._reply({"type": "function_call", **call})

    def say(self, text):
        content = [{"type": "output_text", "text": text}]
        return self._reply({"type": "message", "role": "assistant", "content": content})

    def stop(self, is_refusal):
        details = {"reason": "content_filter" if is_refusal else "max_output_tokens"}
        response = {"id": uuid4().hex, "incomplete_details": details}
        return _stream({"type": "response.incomplete", "response": response})

    def _reply(self, item):
        usage = {**_USAGE, "total_tokens": INPUT_TOKENS + OUTPUT_TOKENS}
        return _stream(
            {"type": "response.output_item.done", "item": item},
            {"type": "response.completed", "response": {"id": uuid4().hex, "usage": usage}},
        )


class Gemini:
    no_quota = (429, {"status": "RESOURCE_EXHAUSTED", "message": _NO_QUOTA})

    def __init__(self, body):
        self.body = body

    def turns(self):
        for content in self.body["contents"]:
            for part in content["parts"]:
                is_result = "functionResponse" in part
                yield "result" if is_result else content["role"], part.get("text", "")

    def run(self, command):
        call = {"name": "run_shell_command", "args": {"command": command}}
        return self._reply({"functionCall": call})

    def say(self, text):
        return self._reply({"text": text})

    def stop(self, is_refusal):
        return self._reply({"text": "half"}, "SAFETY" if is_refusal else "MAX_TOKENS")

    def _reply(self, part, reason="STOP"):
        candidate = {"content": {"role": "model", "parts": [part]}, "finishReason": reason}
        usage = {"promptTokenCount": INPUT_TOKENS, "candidatesTokenCount": OUTPUT_TOKENS}
        usage["totalTokenCount"] = INPUT_TOKENS + OUTPUT_TOKENS
        return _stream({"candidates": [candidate], "usageMetadata": usage})


_APIS = {"/messages": Messages, "/responses": Responses, ":streamGenerateContent": Gemini}


def _obey(api, turns):
    """Each tool result since the latest script is one of its commands done."""
    script, done = "", 0
    for role, text in turns:
        if role == "user" and re.search(r"^@@[A-Z]", text, re.MULTILINE):
            script, done = text, 0
        done += role == "result"

    def arguments(word):
        return re.findall(rf"^@@{word} ?(.*)$", script, re.MULTILINE)

    if failure := arguments("STATUS"):
        is_quota = failure == ["quota"]
        code, error = api.no_quota if is_quota else (int(failure[0]), {"message": "scripted"})
        return web.json_response({"type": "error", "error": {"code": code, **error}}, status=code)
    if remaining := arguments("RUN")[done:]:
        return api.run(remaining[0])
    if arguments("TRUNC") or arguments("REFUSE"):
        return api.stop(is_refusal=bool(arguments("REFUSE")))
    if arguments("HISTORY"):
        prompts = " ".join(text for role, text in turns if role == "user")
        return api.say(" ".join(["seen:", *re.findall(r"MARK-\w+", prompts)]))
    return api.say(next(iter(arguments("SAY")), "ok"))


def _settings(home, url):
    """Writes the CLIs' configuration files, and returns their variables."""
    provider = {"name": "scripted", "base_url": f"{url}/v1", "env_key": "OPENAI_API_KEY"}
    files = {
        ".codex/config.toml": 'model_provider = "scripted"\n[model_providers.scripted]\n'
        + "".join(f'{name} = "{value}"\n' for name, value in provider.items()),
        ".gemini/settings.json": json.dumps(
            {
                "privacy": {"usageStatisticsEnabled": False},
                "security": {"auth": {"selectedType": "gemini-api-key"}},
            }
        ),
    }
    for name, text in files.items():
        (home / name).parent.mkdir()
        (home / name).write_text(text)
    (home / "tmp").mkdir()
    return {
        "HOME": str(home),
        "TMPDIR": str(home / "tmp"),
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        **dict.fromkeys(("ANTHROPIC_BASE_URL", "GOOGLE_GEMINI_BASE_URL"), url),
        **{f"{name}_API_KEY": "not-a-real-key" for name in ("ANTHROPIC", "OPENAI", "GEMINI")},
    }


def main(command):
    def answer(seen):
        kind = next((kind for end, kind in _APIS.items() if seen.path.endswith(end)), None)
        if kind is None:
            return status(404)
        api = kind(seen.json)
        turns = list(api.turns())
        with log.open("a") as file:
            print(json.dumps({"turns": turns}), file=file)
        return _obey(api, turns)

    # Not under /tmp, where Codex does not install the helpers of its sandbox.
    with (
        tempfile.TemporaryDirectory(prefix="scripted-model-", dir=Path.home()) as home,
        closing(Server(answer)) as server,
    ):
        log = Path(home, "requests.jsonl")
        log.touch()
        env = clean_environment() | _settings(Path(home), server.url)
        env |= {"SCRIPTED_MODEL_URL": server.url, "SCRIPTED_MODEL_LOG": str(log)}
        env["SKIP_IS_FAILURE"] = os.environ.get("SKIP_IS_FAILURE", "")
        return subprocess.run(command, env=env).returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]) if sys.argv[1:] else __doc__)
