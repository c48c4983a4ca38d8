"""Writes the values of a CLI's TOML settings."""

import json

from ci_parallel.core.text import to_utf8


def as_toml(value: str | bool) -> str:
    value = to_utf8(value).decode() if isinstance(value, str) else value
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
