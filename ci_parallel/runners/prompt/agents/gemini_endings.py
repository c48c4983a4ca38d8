"""Why Gemini CLI's model stopped. Only its telemetry says, so that is sent to a file of ours."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress

from ci_parallel.core.values import Json, to_text
from ci_parallel.runners.prompt.agent_reports import UNREADABLE
from ci_parallel.system.scratch import Scratch

_FILE = b"GEMINI_TELEMETRY_OUTFILE"
_OUR_SUFFIX = ".ci-parallel-telemetry"


def telemetry_variables(env: Mapping[bytes, bytes], scratch: Scratch) -> dict[str, str]:
    """None if the user has turned the telemetry on for a collector of their own."""
    if env.get(b"GEMINI_TELEMETRY_ENABLED") in (b"true", b"1"):
        return {}
    return {
        "GEMINI_TELEMETRY_ENABLED": "true",
        "GEMINI_TELEMETRY_TARGET": "local",
        "GEMINI_TELEMETRY_LOG_PROMPTS": "false",
        _FILE.decode(): scratch.write(b"", _OUR_SUFFIX),
    }


def take_finish_reason(env: Mapping[bytes, bytes], session: str | None) -> str:
    """That of the agent's last reply, or nothing. Removes the file."""
    path, reason = os.fsdecode(env.get(_FILE, b"")), ""
    if not path.endswith(_OUR_SUFFIX):
        return reason
    with suppress(OSError):
        for reply in _replies_in(path):
            # Subagents, and the calls that route a prompt or check for loops, have other roles.
            if reply.get("role", "main") == "main" and session in (None, reply.get("session.id")):
                reason = to_text((reply.get("finish_reasons") or [""])[-1])
        os.unlink(path)
    return reason


def _replies_in(path: str) -> Iterator[dict[str, Json]]:
    """The file has one indented JSON object after another."""
    lines: list[bytes] = []
    with open(path, "rb") as file:
        for line in file:
            lines.append(line)
            if line.rstrip() == b"}":
                text, lines = b"".join(lines), []
                with suppress(*UNREADABLE):
                    if b'"gemini_cli.api_response"' in text:
                        yield dict(json.loads(text)["attributes"])
