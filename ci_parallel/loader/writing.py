"""Writes a plan back as YAML: with one value changed for `set`, or in full for `materialize`."""

import codecs
import json
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml

from ci_parallel.core.errors import UsageError
from ci_parallel.core.structs import replace
from ci_parallel.core.values import Json, to_text
from ci_parallel.loader.diagnostics import LINE_BREAK, Diagnostics, SourceFile, Span
from ci_parallel.loader.document import (
    Map,
    Parsed,
    Seq,
    UnreadableError,
    bare,
    parse_yaml,
    resolve_scalar,
)
from ci_parallel.loader.format import ALIASES, PLAN, canonical
from ci_parallel.loader.load import PlanText, as_mapping
from ci_parallel.loader.settings import (
    DEFAULTS_PATH,
    RUNNERS_KEY,
    Assignment,
    Override,
    no_such_step,
    parse_assignment,
)
from ci_parallel.loader.steps import id_of
from ci_parallel.system.files import atomic_write, reason

_SAFE_UNQUOTED = re.compile(r"[\w./%+-]+(?: [\w./%+=$-]+)*")

_TAG = "tag:yaml.org,2002:"
_OTHER_LINE_BREAKS = re.compile("[\x85\u2028\u2029]")


# `set`: changes one value in a plan's text, and leaves every other character as it was.


def edit(source: PlanText, assignments: Sequence[str]) -> PlanText:
    """Returns the plan with the assignments made. Raises PlanError.

    The result is not checked: the caller loads it to learn whether it is a valid plan.
    """
    text = source.text
    for assignment in assignments:
        diagnostics = Diagnostics()
        override = parse_assignment(Assignment(assignment, assignment), diagnostics)
        diagnostics.raise_any()
        assert override
        text = _Editor(SourceFile(source.name, text), override).edited()
    return replace(source, text=text)


def save(path: Path, text: str) -> None:
    """Writes the text in the encoding that the file already has."""
    try:
        old = path.read_bytes()
        encoding = json.detect_encoding(old)
        if old.startswith(codecs.BOM_UTF16_BE):
            encoding, text = "utf-16-be", "\ufeff" + text
        with atomic_write(path) as file:
            file.write(text.encode(encoding, errors="replace"))
    except OSError as error:
        raise UsageError(f"cannot write {path}: {reason(error)}") from None


def _parse(source_file: SourceFile) -> Parsed:
    diagnostics = Diagnostics()
    try:
        return parse_yaml(source_file, diagnostics)
    except UnreadableError:
        raise diagnostics.error() from None


def _steps_in(parent: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yields every step that is written within `parent`, with its path for --set."""
    for key in ("steps", "parallel") if isinstance(parent, Map) else ():
        for position, step in enumerate(parent[key] if isinstance(parent.get(key), Seq) else ()):
            inner = (*path, id_of(step, position))
            yield inner, step
            if isinstance(step, Map):
                yield from _steps_in(step, inner)
                yield from _steps_in(step.get("plan"), inner)


def _target(plan: Any, path: tuple[str, ...]) -> Any:
    return plan.get("defaults") if path == DEFAULTS_PATH else _places_in(plan).get(path)


def _places_in(plan: object) -> dict[tuple[str, ...], Any]:
    """Returns the runners and the steps that `set` can edit, by path."""
    runners = plan.get(RUNNERS_KEY) if isinstance(plan, Map) else None
    named = runners.items() if isinstance(runners, Map) else ()
    return {(RUNNERS_KEY, name): runner for name, runner in named} | dict(_steps_in(plan))


class _Editor:
    """Makes one assignment in a plan's text."""

    def __init__(self, source_file: SourceFile, override: Override) -> None:
        self._source_file = source_file
        self._text = source_file.text
        self._override = override
        self._line_starts = [
            0,
            *(line_end.end() for line_end in LINE_BREAK.finditer(self._text)),
            len(self._text),
        ]
        self._newline = "\r\n" if "\r\n" in self._text else "\n"
        self._is_json = self._text.lstrip().startswith(("{", "["))

    def edited(self) -> str:
        override, parsed = self._override, _parse(self._source_file)
        plan = as_mapping(parsed)
        target = _target(plan, override.path) if isinstance(plan, Map) else None
        if isinstance(target, Map):
            text = self._set_in(target)
        elif override.path == DEFAULTS_PATH and isinstance(plan, Map) and target is None:
            text = self._add_defaults(parsed, plan)
        elif isinstance(target, str | bool):
            message = "this step is written as a string, which has no keys"
            hint = "put `run: ` before it, or use --set when you run it"
            raise Diagnostics().fatal(override.value.span, message, hint)
        else:
            known = _places_in(plan)
            raise Diagnostics().fatal(override.value.span, *no_such_step(override.path, known))
        self._check_nothing_else_changed(plan, text)
        return text

    def _set_in(self, target: Map) -> str:
        key = self._override.key
        own = [name for name in target if target.span.contains(target.key_spans[name])]
        written = next((name for name in own if canonical(name) == canonical(key)), None)
        if written is None:
            return self._insert(target, own, key, self._value())
        key_span, span = target.key_spans[written], target.spans[written]
        start, end = self._offsets_of(span)
        if start == end or span.line > key_span.line:
            start = self._text.index(":", self._offsets_of(key_span)[1]) + 1
            text = f"{self._text[:start]} {self._value()}{self._text[max(start, end) :]}"
        else:
            text = self._text[:start] + self._value() + self._text[end:]
        if not _takes_same_values(written, key) or self._override.text == "0":
            start, end = self._offsets_of(key_span)
            text = text[:start] + self._quoted(key) + text[end:]
        return text

    def _insert(self, target: Map, own: list[str], key: str, value: str) -> str:
        """Adds an entry in the mapping's own style. `own` are its keys that no `<<` merged in."""
        entry = f"{self._quoted(key)}: {value}"
        opening = self._offset(target.span.line, target.span.column)
        if not own:
            offset = (
                self._text.index("{", opening) + 1
                if not target
                else self._offsets_of(target.span)[1]
            )
            entry = entry if not target else f"{self._newline}{' ' * target.span.column}{entry}"
            return self._text[:offset] + entry + self._text[offset:]
        first = target.key_spans[own[0]]
        offset, indent = self._offset(first.line, first.column), self._newline + " " * first.column
        if "{" in self._text[opening:offset]:
            gap = " " if first.line == target.span.line else indent
            return f"{self._text[:offset]}{entry},{gap}{self._text[offset:]}"
        one_liners = [
            name for name in own if target.spans[name].end_line == target.key_spans[name].line
        ]
        if not one_liners:
            return self._text[:offset] + entry + indent + self._text[offset:]
        line = target.key_spans[one_liners[-1]].line
        offset = self._offset(line, len(self._source_file.lines[line]))
        return self._text[:offset] + indent + entry + self._text[offset:]

    def _add_defaults(self, parsed: Parsed, plan: Map) -> str:
        entry, newline = f"{self._quoted(self._override.key)}: {self._value()}", self._newline
        start, end = self._offsets_of(parsed.span)
        before, after = self._text[:start], self._text[start:]
        if self._is_json and isinstance(parsed.value, Seq):
            steps, rest = self._text[start:end], self._text[end:]
            return f'{before}{{"defaults": {{{entry}}}, "steps": {steps}}}{rest}'
        if self._is_json:
            return self._insert(plan, list(plan), "defaults", f"{{{entry}}}")
        if isinstance(parsed.value, Seq):
            offset = self._line_starts[parsed.span.line]
            lines = ["defaults:", f"  {entry}", "steps:", self._text[offset:]]
            return self._text[:offset] + newline.join(lines)
        if "defaults" in plan:
            line = plan.key_spans["defaults"].line
            offset = self._offset(line, len(self._source_file.lines[line]))
            return f"{self._text[:offset]}{newline}  {entry}{self._text[offset:]}"
        indent = newline + " " * parsed.span.column
        return f"{before}defaults:{indent}  {entry}{indent}{after}"

    def _check_nothing_else_changed(self, plan: Map, text: str) -> None:
        """Raises PlanError unless the new text differs in just the one value.

        An anchor could carry the edit to other steps, and an unusual layout could mislead us.
        """
        override = self._override

        def without_the_key(node: Any, target: Any) -> Any:
            if isinstance(node, Map):
                kept = [
                    key
                    for key in node
                    if node is not target or canonical(key) != canonical(override.key)
                ]
                return {key: without_the_key(node[key], target) for key in kept}
            return (
                [without_the_key(inner, target) for inner in node]
                if isinstance(node, Seq)
                else node
            )

        try:
            new = as_mapping(parse_yaml(SourceFile("", text), Diagnostics()))
            target = _target(new, override.path)
            is_set = bare(override.value.value) in [
                bare(target[key]) for key in target if canonical(key) == canonical(override.key)
            ]
            old_rest, new_rest = (
                without_the_key(plan, _target(plan, override.path)),
                without_the_key(new, target),
            )
            for rest in (old_rest, new_rest):
                rest["defaults"] = rest.get("defaults") or None
            is_shared = sum(step is target for _, step in _steps_in(new)) > 1
            if is_set and old_rest == new_rest and not is_shared:
                return
        except (UnreadableError, TypeError, AttributeError):
            pass
        message = "this edit would change more than the one value, as where an anchor is shared"
        raise Diagnostics().fatal(
            override.value.span, message, "edit the file by hand, or use --set when you run it"
        )

    def _value(self) -> str:
        value, text = self._override.value.value, self._override.text
        if isinstance(value, str):
            is_plain = (
                _SAFE_UNQUOTED.fullmatch(text) and text != "-" and not text.startswith(("- ", "%"))
            )
            return text if is_plain and not self._is_json else json.dumps(value, ensure_ascii=False)
        return json.dumps(bare(value), ensure_ascii=False) if self._is_json else text or "null"

    def _quoted(self, key: str) -> str:
        return json.dumps(key) if self._is_json else key

    def _offset(self, line: int, column: int) -> int:
        return min(self._line_starts[line] + column, len(self._text))

    def _offsets_of(self, span: Span) -> tuple[int, int]:
        """Returns where a value starts and ends in the text.

        YAML ends a block value at the start of whatever follows, so comments are trimmed off.
        """
        start, end = (
            self._offset(span.line, span.column),
            self._offset(span.end_line, span.end_column),
        )
        lines = self._text[start:end].rstrip().splitlines(keepends=True)
        is_block_text = self._text[start : start + 1] in ("|", ">")
        while len(lines) > 1 and not is_block_text and lines[-1].lstrip()[:1] in ("#", ""):
            lines.pop()
        return start, start + len("".join(lines).rstrip())


def _takes_same_values(written: str, assigned: str) -> bool:
    aliases = [ALIASES.get(key.replace("-", "_")) for key in (written, assigned)]
    return aliases[0] == aliases[1] or not any(alias and alias.field for alias in aliases)


# `materialize` writes the effective plan as YAML that reads back as the same values.


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, False)

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        """A string is quoted if we, or a YAML 1.1 reader, would take it for something else."""
        if kind is yaml.ScalarNode and implicit[0] and isinstance(resolve_scalar(value), float):
            return f"{_TAG}float"
        return super().resolve(kind, value, implicit)

    def represent_text(self, text: str) -> yaml.ScalarNode:
        style = '"' if _OTHER_LINE_BREAKS.search(text) else "|" if "\n" in text else None
        return self.represent_scalar(f"{_TAG}str", text, style)

    def represent_number(self, number: float) -> yaml.ScalarNode:
        return self.represent_scalar(f"{_TAG}float", to_text(number))


_Dumper.add_representer(str, _Dumper.represent_text)
_Dumper.add_representer(float, _Dumper.represent_number)


def as_yaml(document: dict[str, Json]) -> str:
    plan = _tidied({**bare(document), "version": 1})
    return yaml.dump(plan, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1 << 30)


def _tidied(plan: dict[str, Json]) -> dict[str, Json]:
    """Puts the top-level keys in the order of the reference, and each step's id first."""
    return {
        key: _steps(plan[key]) if key == "steps" else plan[key]
        for key in PLAN.fields
        if key in plan
    }


def _steps(steps: list[dict[str, Json]]) -> list[dict[str, Json]]:
    nested: dict[str, Callable[[Json], Json]] = {
        "steps": _steps,
        "parallel": _steps,
        "plan": _tidied,
    }
    return [
        {
            "id": step["id"],
            **{key: nested[key](value) if key in nested else value for key, value in step.items()},
        }
        for step in steps
    ]
