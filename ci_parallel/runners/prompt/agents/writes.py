"""Tells a shell command that is plainly meant to change a file."""

import re

_QUOTED = re.compile(r"'[^']*'" + r'|"(?:[^"\\]|\\.)*+"')
_WRITES = re.compile(
    # Output that goes to another stream, or to a temporary file, changes nothing that matters.
    r">>?+[ \t]*+(?![&>(=]|/dev/|/tmp/)"
    r"|(?:^|[\n;|&(])[ \t]*(?:(?:tee|touch|cp|mv|rm|patch|apply_patch)\b(?![^\n;|&]* /tmp/)"
    r"|(?:sed|perl)[ \t]+(?:-\w+[ \t]+)*-(?:[Eprn]*i|-in-place)|git[ \t]+(?:apply|mv|rm)\b)"
)


def writes_a_file(command: str) -> bool:
    """What a program writes by itself cannot be told from here."""
    return bool(_WRITES.search(_QUOTED.sub("''", command)))
