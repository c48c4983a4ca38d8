"""Tells the names that lead into git's own directory."""

import re

# HFS+ leaves these out when it compares names.
_INVISIBLE = re.compile("[\u200c-\u200f\u202a-\u202e\u206a-\u206f\ufeff]")


def is_git_directory(name: str) -> bool:
    """In any case, as on macOS. On every system, since git will not track such a name on any."""
    return (name if name.isascii() else _INVISIBLE.sub("", name)).lower() == ".git"
