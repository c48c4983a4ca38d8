"""Sizes as people write them."""

import re

from ci_parallel.core.errors import UsageError

_SIZE = re.compile(r"([0-9]{1,9}(?:\.[0-9]+)?) ?([KMGT])(?:i?B)?", re.IGNORECASE)


def parse_size(text: str, name: str) -> int:
    """A unit is required, since a bare number could mean any. Raises UsageError."""
    if not (found := _SIZE.fullmatch(text.strip())):
        raise UsageError(f"{name} must be a size such as 500M or 2G, not '{text}'")
    return int(float(found[1]) * 1024 ** ("KMGT".index(found[2].upper()) + 1))
