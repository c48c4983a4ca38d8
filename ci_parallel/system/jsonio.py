"""JSON as bytes, always valid UTF-8, on one line."""

import json
import re

import msgspec

from ci_parallel.core.text import to_utf8
from ci_parallel.core.values import Json

_STRING_OR_EXPONENT = re.compile(rb'("(?:[^"\\]++|\\.)*+")|e(?=[0-9])')


def dumps(value: Json) -> bytes:
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:
        # A surrogate has no UTF-8 form, and strict readers reject its escape too.
        return to_utf8(json.dumps(value, ensure_ascii=False, separators=(",", ":")))


def dumps_for_fingerprint(value: Json) -> bytes:
    """Stored fingerprints were made with a sign in each exponent: `1e+16`, and not `1e16`."""
    return _STRING_OR_EXPONENT.sub(lambda match: match[1] or b"e+", dumps(value))
