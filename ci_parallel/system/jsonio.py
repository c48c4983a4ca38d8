"""JSON as bytes, always valid UTF-8, on one line."""

import json
from collections.abc import Callable

from ci_parallel.core.text import to_utf8
from ci_parallel.core.values import Json

_encoder = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), check_circular=False)


def _portable_dumps(value: Json) -> bytes:
    # A surrogate has no UTF-8 form, and strict readers reject its escape too.
    return to_utf8(_encoder.encode(value))


def _fastest_dumps() -> Callable[[Json], bytes]:
    try:
        import orjson
    except ImportError:
        return _portable_dumps

    def fast_dumps(value: Json) -> bytes:
        try:
            return orjson.dumps(value)
        except TypeError:  # a lone surrogate, or an integer past 64 bits
            return _portable_dumps(value)

    return fast_dumps


dumps = _fastest_dumps()
