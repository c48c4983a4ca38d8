"""The action's inputs, which arrive as strings in `INPUT_*` variables."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from ci_parallel.core.bounds import DEFAULT_CEILING
from ci_parallel.core.errors import StepError, UsageError
from ci_parallel.core.values import Json, parse_json
from ci_parallel.github.commands import ACTION_INPUTS
from ci_parallel.loader.command_plans import (
    all_step,
    as_data,
    check_whole_commands,
    plan_of,
    script_lines,
)
from ci_parallel.loader.diagnostics import Diagnostics, SourceFile
from ci_parallel.loader.document import Map, UnreadableError, bare, parse_yaml, retyped
from ci_parallel.loader.load import DEFAULT_PLANS, PlanText, default_plan, read_plan
from ci_parallel.loader.settings import Assignment, Options, parse_inputs
from ci_parallel.system.tree import GlobPart, find_paths
from ci_parallel.templates.template import TemplateSyntaxError, parse_template

_LOOKS_LIKE_YAML = re.compile(r"\n|^[\[{]|^- |: ")
_IS_ASSIGNMENT = re.compile(r"[\w.-]+=")
_SETS_SHELL = re.compile(r"[\w.-]+\.shell=(.*)")
_IS_POSIX_SHELL = re.compile(r"""["']?(\S*/)?(ba|da|a)?sh\b""")
_BANNED_IN_NAMES = re.compile(r'["\\/:<>|*?\r\n]')
_FLAGS = {"true": True, "false": False}


class ActionInputs:
    """Parses the action's inputs on demand. A method raises UsageError if its input is invalid."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._environ = environ
        # A shell cannot pass on a name with a hyphen, so underscores are taken too.
        self._raw = {
            name: environ.get(f"INPUT_{name.upper().replace('-', '_')}")
            or environ.get(f"INPUT_{name.upper()}", "")
            for name in ACTION_INPUTS
        }

    def text(self, name: str) -> str:
        return self._raw[name].strip()

    def lines(self, name: str) -> list[str]:
        return _without_comments(self._raw[name].splitlines())

    def plan(self, workspace: Path) -> PlanText:
        text = self.text("plan")
        if text and (self.text("run") or self.text("for-each")):
            raise UsageError(
                "the inputs `run` and `for-each` stand for a plan; give them or `plan`"
            )
        if self.text("run"):
            step = self._step()
            return plan_of("<run>", step, self._defaults_for(step))
        if self.text("for-each"):
            raise UsageError("the input `for-each` has no script; give `run` one")
        text = text or default_plan(workspace) or ""
        if not text:
            raise UsageError(
                f"the input `plan` is empty, and there is no {DEFAULT_PLANS[0]}; give it the path "
                "of a plan file or the plan itself, or give `run` one command on each line"
            )
        if _LOOKS_LIKE_YAML.search(text) and not os.path.isfile(workspace / text):
            return PlanText("<inline plan>", self._raw["plan"])
        return read_plan(text, workspace)

    def _step(self) -> Json:
        """The step that the inputs `run` and `for-each` stand for."""
        commands = _without_comments(script_lines(self._raw["run"]))
        reads_item = _reads_item("\n".join(commands))
        # An empty `for-each` looks like none at all, so the script must tell.
        if self.text("for-each") or reads_item:
            if "{}" in self.text("run") and not reads_item:
                raise UsageError("in the input `run`, the item is written {{ item }}, not {}")
            step = {"id": "each", "for_each": as_data(self._items()), "run": self._raw["run"]}
            if not self.text("for-each"):
                # A mistyped `${{ }}` is empty too. A deliberately empty list is written `[]`.
                step |= {"name": "the input for-each is empty or missing", "min_items": 1}
            return step
        if not commands:
            raise UsageError("the input `run` has only comments")
        if self._runs_in_a_shell():
            check_whole_commands(commands, self._environ.get("PATH"))
        return all_step(commands)

    def _runs_in_a_shell(self) -> bool:
        """False if `set` names an interpreter such as python, whose lines bash cannot check."""
        shells = [match[1] for line in self.lines("set") if (match := _SETS_SHELL.match(line))]
        return all(_IS_POSIX_SHELL.match(shell) for shell in shells)

    def _items(self) -> list[Json]:
        text = self.text("for-each")
        # A path such as `[id].tsx` is not a list, but a truncated list must fail as one.
        if not (text.startswith(('["', "[{")) or (text.startswith("[") and text.endswith("]"))):
            return [line.strip() for line in text.split("\n") if line.strip()]
        try:
            return list(parse_json(text))
        except ValueError as error:
            raise UsageError(
                f"the input `for-each` is not a JSON list: {error}; "
                'write ["a", "b"], or one item on each line'
            ) from None

    def _defaults_for(self, step: Mapping[str, Json]) -> dict[str, Json]:
        """By default all the commands of `run` run at once and to the end, as under `all`."""
        defaults: dict[str, Json] = {"failure-mode": "continue_on_error"}
        if "parallel" in step:
            defaults["max-parallel"] = min(len(step["parallel"]), DEFAULT_CEILING)
        return {
            name.replace("-", "_"): value for name, value in defaults.items() if not self.text(name)
        }

    @property
    def options(self) -> Options:
        ceiling = self.text("max-parallel-ceiling")
        return Options(
            inputs=self._plan_inputs(),
            assignments=[
                Assignment(line, f"the action's input set ({line})") for line in self.lines("set")
            ],
            action_inputs={
                name: text for name in ("max-parallel", "failure-mode") if (text := self.text(name))
            },
            ceiling=Assignment(ceiling, "the action's input max-parallel-ceiling")
            if ceiling
            else None,
            profile=self.text("profile") or None,
        )

    def choice(self, name: str, options: Sequence[str]) -> str:
        """An input that must be one of `options`. The first option is the default."""
        text = self.text(name) or options[0]
        if text not in options:
            raise UsageError(
                f"the input `{name}` must be one of {', '.join(options)}, not '{text}'"
            )
        return text

    def flag(self, name: str, *, default: bool) -> bool:
        text = self.text(name)
        if text and text.lower() not in _FLAGS:
            raise UsageError(f"the input `{name}` must be true or false, not '{text}'")
        return _FLAGS.get(text.lower(), default)

    @property
    def retention_days(self) -> int | None:
        text = self.text("retention-days") or "0"
        if not re.fullmatch("[0-9]{1,4}", text):
            raise UsageError(
                f"the input `retention-days` must be a whole number of days, not '{text}'"
            )
        return int(text) or None

    @property
    def artifact_name(self) -> str:
        name = self.text("artifact-name")
        if banned := _BANNED_IN_NAMES.search(name):
            raise UsageError(f"the input `artifact-name` may not hold {banned[0]!r}")
        return name

    def is_true(self, name: str) -> bool:
        """For an input that is either a flag or a path."""
        return _FLAGS.get(self.text(name).lower(), False)

    def paths(self, name: str) -> str:
        """The text of such an input, or nothing if it is a flag."""
        return "" if self.text(name).lower() in _FLAGS else self.text(name)

    def merge_directories(self, workspace: Path) -> list[Path]:
        """The directories that `merge` matches, without those that lie within another."""
        directories: set[Path] = set()
        for pattern in self.lines("merge") if self.paths("merge") else ():
            try:
                names = find_paths(workspace, [GlobPart(pattern, is_value=True)])
            except StepError as error:
                raise UsageError(f"the input `merge`: {error}") from None
            paths = [workspace / name for name in names]
            if not any(path.is_dir() for path in paths):
                raise UsageError(
                    f"the input `merge`: no directory matches '{pattern}'; "
                    "write `merge: true` to have the shards' artifacts downloaded"
                )
            directories.update(path for path in paths if path.is_dir())
        return sorted(
            directory
            for directory in directories
            if not directories.intersection(directory.parents)
        )

    def _plan_inputs(self) -> dict[str, Json]:
        lines = self.lines("inputs")
        if not lines or _IS_ASSIGNMENT.match(lines[0]):
            return parse_inputs(lines)
        diagnostics = Diagnostics()
        try:
            parsed = parse_yaml(
                SourceFile("the action's input inputs", self._raw["inputs"]), diagnostics
            )
        except UnreadableError:
            raise diagnostics.error() from None
        value, span = parsed.value, parsed.span
        if not isinstance(value, Map):
            diagnostics.add(
                span,
                "this is not a mapping",
                "write `name: value` or `name=value`, one on each line",
            )
        diagnostics.raise_any()
        return dict(bare(retyped(value, span, "typed")))


def _without_comments(lines: Iterable[str]) -> list[str]:
    return [line for line in map(str.strip, lines) if line and not line.startswith("#")]


def _reads_item(script: str) -> bool:
    try:
        return any(
            expression.reads("item", "loop") for expression in parse_template(script).expressions
        )
    except TemplateSyntaxError as error:
        # The loader reports an error about the item. Other braces belong to the command.
        return bool(re.search(r"(?<![\w.])(item|loop)\b", error.snippet))
