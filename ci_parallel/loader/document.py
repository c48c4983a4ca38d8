"""YAML text to a tree with positions.

Built from the parser's events, because PyYAML's own loaders drop duplicate keys, turn `NO` into
false, and recurse without a bound.
"""

import json
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import yaml

from ci_parallel.core.bounds import MAX_DATA_NESTING, MAX_PLAN_NODES
from ci_parallel.loader.diagnostics import Origin, Problems, Spot
from ci_parallel.loader.tree import Container, Map, Seq, resolve_scalar

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_SURROGATE_PAIR = re.compile(r"\\\\|\\u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w")
# A long text counts as several nodes, or its aliases could fill memory unnoticed.
_CHARACTERS_PER_NODE = 64
_TOO_DEEP = f"the nesting is more than {MAX_DATA_NESTING} levels deep"
_QUOTE_IT = 'put the whole value in quotes, as in "{{ item }}", or use a | block'


class Parsed(NamedTuple):
    value: Any
    spot: Spot
    nodes: int = 1
    height: int = 0


class UnreadableError(Exception):
    """The problem has been noted, and there is no tree to go on with."""


@dataclass
class _Open:
    container: Container
    anchor: str | None
    nodes_before: int
    height: int = 0
    key: Parsed | None = None
    is_template: bool = False


def parse_yaml(origin: Origin, problems: Problems, most_nodes: int = MAX_PLAN_NODES) -> Parsed:
    """Raises UnreadableError."""
    builder = _Builder(origin, problems, most_nodes)
    try:
        for event in yaml.parse(_as_yaml(origin.text), Loader=_LOADER):
            builder.take(event)
    except yaml.YAMLError as error:
        spot, message, mend = _explain(error, origin)
        if spot.line != builder.unquoted_template_line:
            problems.add(spot, message, mend)
        raise UnreadableError from None
    return builder.root or Parsed(None, Spot(origin))


def _as_yaml(text: str) -> str:
    """JSON spells an emoji as two escapes, which YAML refuses."""

    def joined(pair: re.Match[str]) -> str:
        return pair[0] if len(pair[0]) == 2 else json.loads(f'"{pair[0]}"')

    if _SURROGATE_PAIR.search(text) and text.lstrip()[:1] in "[{":
        try:
            json.loads(text)
        except (ValueError, RecursionError):
            pass
        else:
            text = _SURROGATE_PAIR.sub(joined, text)
    return text.encode(errors="replace").decode()


class _Builder:
    def __init__(self, origin: Origin, problems: Problems, most_nodes: int) -> None:
        self.root: Parsed | None = None
        self.unquoted_template_line: int | None = None
        self._origin = origin
        self._problems = problems
        self._most_nodes = most_nodes
        self._nodes = 0
        self._open: list[_Open] = []
        self._anchors: dict[str, Parsed] = {}

    def take(self, event: Any) -> None:
        start, end = event.start_mark, event.end_mark
        spot = Spot(self._origin, start.line, start.column, end.line, end.column)
        if getattr(event, "tag", None) not in (None, "tag:yaml.org,2002:str"):
            mend = "put the value in quotes; in an `if`, write `not` instead of `!`"
            self._problems.add(spot, "YAML reads a value that starts with '!' as a tag", mend)
            raise UnreadableError
        if isinstance(event, yaml.ScalarEvent):
            self._scalar(event, spot)
        elif isinstance(event, yaml.AliasEvent):
            self._alias(event.anchor or "", spot)
        elif isinstance(event, yaml.CollectionStartEvent):
            container = Map(spot) if isinstance(event, yaml.MappingStartEvent) else Seq(spot)
            self._open.append(_Open(container, event.anchor, self._nodes))
            self._count(1, 0, spot)
        elif isinstance(event, yaml.CollectionEndEvent):
            self._close(spot)

    def _scalar(self, event: yaml.ScalarEvent, spot: Spot) -> None:
        nodes = 1 + len(event.value) // _CHARACTERS_PER_NODE
        self._count(nodes, 0, spot)
        value = event.value if event.style or event.tag else resolve_scalar(event.value)
        if not event.style and re.match(r"[\w-]+:\xa0", event.value):
            self._problems.add(spot, "a no-break space follows this ':'", "use an ordinary space")
        if not isinstance(value, str):
            spot = spot._replace(written=event.value)
        self._add(Parsed(value, spot, nodes), event.anchor)

    def _alias(self, anchor: str, spot: Spot) -> None:
        if anchor not in self._anchors:
            mend = f"define &{anchor} first, or put the value in quotes if the * is a part of it"
            raise self._give_up(spot, f"*{anchor} names no anchor that has been completed", mend)
        parsed = self._anchors[anchor]
        self._count(parsed.nodes, parsed.height, spot)
        self._add(parsed._replace(spot=spot._replace(written=parsed.spot.written)), None)

    def _close(self, end: Spot) -> None:
        top = self._open.pop()
        value: Any = top.container
        spot = value.spot = value.spot._replace(end_line=end.end_line, end_column=end.end_column)
        if top.is_template:
            self.unquoted_template_line = spot.line
            self._problems.add(
                spot, "YAML reads a value that starts with '{{' as a mapping", _QUOTE_IT
            )
            value = self._origin.lines[spot.line][spot.column : spot.end_column]
        elif isinstance(value, Map) and "<<" in value:
            self._merge(value)
        self._add(Parsed(value, spot, self._nodes - top.nodes_before, top.height + 1), top.anchor)

    def _merge(self, mapping: Map) -> None:
        merged, spot = mapping.pop("<<"), mapping.key_spots.pop("<<")
        for other in merged if isinstance(merged, Seq) else [merged]:
            if not isinstance(other, Map):
                self._problems.add(
                    spot, "'<<' merges only mappings", "give it an alias of a mapping"
                )
                continue
            for key in other:
                if key not in mapping:
                    mapping.take(other, key)

    def _add(self, parsed: Parsed, anchor: str | None) -> None:
        if anchor:
            self._anchors[anchor] = parsed
        if not self._open:
            if self.root and self.root.value is not None and parsed.value is not None:
                raise self._give_up(
                    parsed.spot, "a second YAML document", "remove the '---' above it"
                )
            if parsed.value is not None:
                self.root = parsed
            return
        top = self._open[-1]
        top.height = max(top.height, parsed.height)
        if isinstance(top.container, Seq):
            top.container.put(parsed.value, parsed.spot)
        elif top.key is None:
            top.key = parsed
        else:
            key, top.key = top.key, None
            self._put(top, top.container, key, parsed)

    def _put(self, top: _Open, mapping: Map, key: Parsed, parsed: Parsed) -> None:
        if isinstance(key.value, Map | Seq):
            start = mapping.spot
            top.is_template = self._origin.lines[start.line].startswith("{{", start.column)
            if not top.is_template:
                self._problems.add(key.spot, "a key must be a text", "put it in quotes")
            return
        name = key.value if key.spot.written is None else key.spot.written
        if name in mapping:
            first = mapping.key_spots[name]
            message = f"'{name}' is given twice, on lines {first.line + 1} and {key.spot.line + 1}"
            mend = "remove one, or start a new step with '- ' if the second begins one"
            self._problems.add(key.spot, message, mend)
        else:
            mapping.put(name, parsed.value, parsed.spot, key.spot)

    def _count(self, nodes: int, height: int, spot: Spot) -> None:
        self._nodes += nodes
        if self._nodes > self._most_nodes:
            message = f"with its aliases written out, this is more than {self._most_nodes:,} nodes"
            raise self._give_up(spot, message, "use fewer aliases, or move data to a for_each file")
        if len(self._open) + height > MAX_DATA_NESTING:
            raise self._give_up(spot, _TOO_DEEP, "flatten it")

    def _give_up(self, spot: Spot, message: str, mend: str) -> UnreadableError:
        self._problems.add(spot, message, mend)
        return UnreadableError()


def _explain(error: yaml.YAMLError, origin: Origin) -> tuple[Spot, str, str]:
    mark = getattr(error, "problem_mark", None)
    if mark is None:
        found = re.search("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x84\x86-\x9f\ufffe\uffff]", origin.text)
        before = origin.text[: found.start()] if found else ""
        spot = Spot(origin, before.count("\n"), len(before.rpartition("\n")[2]))
        return (
            spot,
            "YAML does not allow control characters",
            "remove it, or escape it in double quotes",
        )

    number = min(mark.line, len(origin.lines) - 1)
    spot, line = Spot(origin, number, mark.column), origin.lines[number]
    problem, context = getattr(error, "problem", ""), getattr(error, "context", "") or ""
    message = f"not valid YAML: {problem}"
    indent = line[: len(line) - len(line.lstrip())]
    if "nesting" in problem:  # libyaml's own guard, where it looks ahead past ours
        return spot, _TOO_DEEP, "flatten it"
    if "\t" in indent or line[mark.column :].startswith("\t"):
        return (
            spot._replace(column=line.index("\t")),
            "YAML does not allow a tab here",
            "use spaces",
        )
    if "\xa0" in indent or ":\xa0" in "".join(origin.lines[max(0, number - 1) : number + 1]):
        return spot, "there are no-break spaces here, or on the line above", "use ordinary spaces"
    if line.lstrip().startswith("```"):
        return spot, "this is a Markdown code fence", "remove it, and the one that closes it"
    if re.search(r"(^\s*|[:\-\[,]\s*)\$?\{\{", line) or ("flow" in context and "{{" in line):
        return spot, "YAML cannot read '{{' here without quotes", _QUOTE_IT
    if re.search(r"\b(if|condition):\s*!", line):
        return spot, message, "in an `if`, write `not` instead of `!`"
    if "mapping values are not allowed" in problem:
        return (
            spot,
            message,
            "check the indentation; a value that holds ': ' needs quotes or a | block",
        )
    opened = getattr(error, "context_mark", None)
    if opened and ("flow" in context or "quoted" in context):
        return spot, message, f"check the quotes and brackets that open on line {opened.line + 1}"
    return spot, message, "check the indentation and the quotes, here and on the line above"
