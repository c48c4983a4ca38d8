"""Workflow commands: writing ours, and making sure that nobody else's text becomes one."""

import re
from collections.abc import Container, Iterable, Iterator, Mapping

# The runner's string search passes over invisible characters, so they may stand anywhere in these.
_UNSEEN = r"[^\x20-\x7e\r\n]*"
_OLD_FORM = re.compile(rf"#{_UNSEEN}#{_UNSEEN}\[")
_NEW_FORM = re.compile(rf"(?:\A|(?<=[\r\n]))([^\x21-\x7e\r\n]*):{_UNSEEN}:")
ERRORS = frozenset({"error"})
OTHER_JOB_COMMANDS = frozenset({"warning", "notice", "debug", "add-matcher", "remove-matcher"})
JOB_COMMANDS = ERRORS | OTHER_JOB_COMMANDS
_COMMAND_LINE = re.compile(r"[ \t]*::([a-z-]+)(?: [^\r\n]*)?::", re.IGNORECASE | re.ASCII)
_GROUP_LINE = re.compile(r"^[ \t]*::\w+::")
_MASK_LINE = re.compile(r"^[ \t]*::add-mask::.*\n?", re.MULTILINE)
_LONGEST_LINE = 1024 * 1024
_LONGEST_MESSAGE = 4000


def command(name: str, message: str = "", **properties: str | int) -> str:
    listed = ",".join(
        f"{key}={_escape(str(value)).replace(':', '%3A').replace(',', '%2C')}"
        for key, value in properties.items()
    )
    # act splits a line at its last `::`.
    text = escape_commands(message[:_LONGEST_MESSAGE]).replace("::", ": :")
    return f"::{name}{' ' if listed else ''}{listed}::{_escape(text)}"


def mask_commands(secret: str, environ: Mapping[str, str]) -> bytes:
    """One for each line, as act needs. It would print a value with `::` in it, not mask it."""
    lines = [
        line
        for line in secret.splitlines()
        if line.strip() and not ("::" in line and "ACT" in environ)
    ]
    return "".join(f"::add-mask::{_escape(line)}\n" for line in lines).encode(errors="replace")


def escape_commands(text: str) -> str:
    """The text, changed just enough that no part of it is read as a command."""
    return _NEW_FORM.sub(r"\1: :", _OLD_FORM.sub("## [", text))


def escape_commands_in_json(line: bytes) -> bytes:
    """The same JSON value. A `#` can stand only within a string, where it may be escaped."""
    if b"#" not in line:
        return line
    return re.sub(rb"#(?=[^\x20-\x7e]*#)", rb"\\u0023", line)


def as_job_output(
    chunks: Iterable[bytes], obeyed: Container[str], *, only_commands: bool = False
) -> Iterator[bytes]:
    """A `run` job's log. Nothing that it prints is obeyed, but for the commands in `obeyed`."""
    held = b""
    for chunk in chunks:
        lines, newline, held = (held + chunk).rpartition(b"\n")
        if len(held) > _LONGEST_LINE:
            lines, held = lines + newline + held, b""
        elif not newline:
            continue
        text = _MASK_LINE.sub("", lines.decode(errors="replace") + "\n")
        if only_commands or ":" in text or "#" in text:
            text = "".join(_filtered(line, obeyed, only_commands) for line in text.split("\n")[:-1])
        yield text.encode()


def _filtered(line: str, obeyed: Container[str], only_commands: bool) -> str:
    if (found := _COMMAND_LINE.match(line)) and found[1].lower() in obeyed:
        first, carriage_return, rest = line.partition("\r")
        return _OLD_FORM.sub("## [", first) + carriage_return + escape_commands(rest) + "\n"
    if found and not only_commands and found[1].lower() in ("group", "endgroup"):
        # Groups do not nest, and the job's output is in one of ours.
        title = _GROUP_LINE.sub("", line)
        return f"▸ {escape_commands(title)}\n" if title.strip() else ""
    return "" if only_commands else escape_commands(line) + "\n"


def _escape(text: str) -> str:
    return text.replace("%", "%25").replace("\r", "%0D").replace("\n", "%0A")
