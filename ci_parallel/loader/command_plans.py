"""Writes the plans that `each`, `all` and the actions' `run` input stand for."""

import json
import os
import re
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from itertools import pairwise

from ci_parallel.core.errors import UsageError
from ci_parallel.core.text import to_utf8
from ci_parallel.core.values import Json
from ci_parallel.loader.load import PlanText
from ci_parallel.loader.writing import as_yaml
from ci_parallel.templates.scripts import SCRIPT_OPTION

_ITEM = "{{ item }}"
_LITERAL_BRACES = "{{}}"
_PLACEHOLDER_OR_BRACES = re.compile(r"\{\{\}\}|\{\}|\{\{(?!\})")
_PLAIN_WORD = re.compile(r"[\w./+:@,-]+")
_QUOTED = re.compile(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*["]""", re.DOTALL)
_COMMENT = re.compile(r"(?<![^\s;])#[^\n]*\Z")
_SHELLS = ("sh", "bash", "dash", "ksh", "zsh")
_SUBSTITUTION = re.compile(r"\$\([^()]*\)")
# A command whose only effect is on the commands after it in the same shell.
_ONLY_PREPARES = re.compile(r"(cd|pushd|export|unset|set|shopt|source|\.) [^;&|\n]*|\w+=\S*")
# Placeholders of other tools, which would reach the command unchanged, and a hint for each.
_FOREIGN_PLACEHOLDERS = {
    re.compile(r"\A::::?\+?\Z"): "give the items on stdin, as in: printf '%s\\n' a b | …",
    re.compile(r"(?<![{$])\{(\.|//?|/\.|#|%)\}"): (
        """{} is the only placeholder; in a script, write as in: 'f={}; echo "${f%.*}"'"""
    ),
    re.compile(r"\{\{ *item *\}\}"): "the item is written {} here",
}
# GNU parallel's `{1}` and `{2/}`, but not `${1}`, `HEAD@{1}` or a count, as in `[0-9]{3}`.
_NUMBERED = re.compile(r"""(?<![{$@\])])(?<!\\.)\{1[/.]{0,2}\}|(?<![^\s'"/=])\{[2-9][/.]{0,2}\}""")


def each_step(command: Sequence[str], source: Json, batch: int | None = None) -> dict[str, Json]:
    """Returns the loop that runs `command`, in which `{}` stands for the item.

    `command` is a program and its arguments, or one script. Raises UsageError.
    """
    _reject_foreign_syntax(command)
    words = [_as_template(word, takes_item=True) for word in command]
    appended = [] if any(map(_has_placeholder, command)) else [_ITEM]
    is_script = len(command) == 1 and not _PLAIN_WORD.fullmatch(command[0])
    code = _QUOTED.sub("text", command[0]).rstrip()
    if is_script and appended and (_COMMENT.search(code) or code.endswith(tuple(";&|("))):
        raise UsageError("the item cannot be appended to this script; write {} where it belongs")
    run = " ".join([words[0].rstrip(), *appended]) if is_script else [*words, *appended]
    if not batch or batch == 1:
        return {"id": "each", "for_each": source, "run": run}
    unquoted = _QUOTED.sub(lambda match: match[0].replace(" ", "_"), command[0])
    parts = re.split(r"[\s;|&()]", unquoted) if is_script else command
    if any(_has_placeholder(word) and word != "{}" for word in parts):
        raise UsageError("with -n, {} stands for several words, so it must be a word of its own")
    return {"id": "each", "for_each": source, "batch": batch, "run": run}


def _has_placeholder(word: str) -> bool:
    return "{}" in word.replace(_LITERAL_BRACES, "")


def _reject_foreign_syntax(command: Sequence[str]) -> None:
    for pattern, hint in _FOREIGN_PLACEHOLDERS.items():
        for match in filter(None, map(pattern.search, [*command, " ".join(command)])):
            raise UsageError(f"`each` has no {match[0]}; {hint}")
    line = " ".join(command)
    # Beside `{0}` it belongs to a format string of the command's own.
    if "{0}" not in line and (numbered := _NUMBERED.search(line)):
        raise UsageError(
            f"`each` has no {numbered[0]}; write {{}}, which stands for the whole item"
        )
    for before, word in pairwise(command) if os.path.basename(command[0]) in _SHELLS else ():
        if SCRIPT_OPTION.fullmatch(before) and _has_placeholder(word) and word != "{}":
            raise UsageError(
                f"{command[0]} would run the item as code; leave out `{command[0]} {before}`, "
                "and give the script as one quoted word"
            )


def all_step(scripts: Sequence[str]) -> dict[str, Json]:
    """Returns the group that runs the scripts in parallel. Raises UsageError."""
    for script in map(str.strip, scripts[:-1]):
        if _ONLY_PREPARES.fullmatch(_SUBSTITUTION.sub("text", _QUOTED.sub("text", script))):
            raise UsageError(
                f"`{script}` would have no effect, since each command has a shell of its own; "
                f"write `{script} && COMMAND` for each command that needs it"
            )
    members = [
        {"id": str(number), "name": text.strip().partition("\n")[0], "run": text}
        for number, text in enumerate((_as_template(script) for script in scripts), 1)
    ]
    return {"id": "all", "parallel": members}


def script_lines(text: str) -> Iterator[str]:
    """Splits a script into lines. As in a shell, a backslash continues any line but a comment."""
    start = ""
    for line in text.replace("\r\n", "\n").split("\n"):
        code = _QUOTED.sub("text", start + line)
        if code.endswith("\\") and not _COMMENT.search(code):
            start += f"{line}\n"
        else:
            yield start + line
            start = ""
    yield start


def check_whole_commands(lines: Sequence[str], search_path: str | None) -> None:
    """Raises UsageError for a line that is only a part of a command.

    Each line runs alone, so a line between `if …; then` and `fi` would run unconditionally.
    """
    shell = shutil.which("bash", path=search_path) or shutil.which("sh", path=search_path)
    for line in lines if shell and len(lines) > 1 else ():
        # `-n` only parses. It accepts a here-document that has no end, but with a warning.
        parsed = subprocess.run(
            [str(shell), "-n"], input=to_utf8(line), capture_output=True, env={}, check=False
        )
        if parsed.returncode or parsed.stderr:
            raise UsageError(
                f"in the input `run`, `{line}` is not a whole command, and each line runs in a "
                "shell of its own; write the command on one line, end each of its lines but the "
                "last with a backslash, or move it to a script"
            )


def as_data(items: list[Json]) -> Json:
    """Returns a `for_each` of these items, in which braces are not taken for a template."""
    text = json.dumps(items)
    if "{{" not in text:
        return items
    literal = json.dumps(text.replace("{{", "\\u007b\\u007b"))
    return f"{{{{ {literal} | fromjson }}}}"


def plan_of(name: str, step: dict[str, Json], defaults: dict[str, Json]) -> PlanText:
    plan = {**({"defaults": defaults} if defaults else {}), "steps": [step]}
    return PlanText(name, as_yaml(plan))


def _as_template(text: str, *, takes_item: bool = False) -> str:
    """Escapes the braces in a command, which are meant for the shell or the program."""

    def replacement(match: re.Match[str]) -> str:
        return {"{}": _ITEM, _LITERAL_BRACES: "{}"}.get(match[0], "{{ '{{' }}")

    pattern = _PLACEHOLDER_OR_BRACES if takes_item else re.compile(r"\{\{")
    return pattern.sub(replacement, text).replace("${{", "{{ '$' }}{{")
