"""The parts of a known secret that give it away when they are printed alone."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from urllib.parse import unquote

from ci_parallel.core.text import to_bytes
from ci_parallel.core.values import Json
from ci_parallel.system.secret_names import looks_random, looks_secret
from ci_parallel.system.secret_shapes import shapes_in

_PATH_AND_QUERY = re.compile(r"://[^/?#\s]*+([^\s\"']+)")
# An `=` at the end of a piece is the padding of base64.
_NAMED_PIECE = re.compile(r"(?:([\w.-]+)=(?=[^=]))?(.*)")


def parts_of(secret: str) -> Iterator[str]:
    """A host, a user or a region is left out, since ordinary text has those too."""
    if secret.startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            yield from _values_in(json.loads(secret), "")
            return
    if "://" in secret or "=" in secret.rstrip("="):
        for part in (*shapes_in(to_bytes(secret), is_variable=True), *_pieces_of_urls(secret)):
            yield from (part, unquote(part))


def _pieces_of_urls(text: str) -> Iterator[str]:
    for path_and_query in _PATH_AND_QUERY.findall(text):
        for piece in re.split(r"[/?&#;]", path_and_query):
            name, value = _NAMED_PIECE.findall(piece)[0]
            if looks_random(value) or looks_secret(name, value):
                yield value


def _values_in(data: Json, name: str) -> Iterator[str]:
    if isinstance(data, dict):
        for key, value in data.items():
            yield from _values_in(value, key)
    elif isinstance(data, list):
        for value in data:
            yield from _values_in(value, name)
    elif isinstance(data, str):
        if looks_secret(name, data) or ("://" not in data and looks_random(data)):
            yield data
        else:
            yield from parts_of(data)
