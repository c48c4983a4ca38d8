"""Parses YAML into a tree that remembers the position of each key and value.

The tree is built from the parser's events, because PyYAML's own loaders drop duplicate keys, turn
`NO` into false, and recurse without a bound.
"""

import json
import re
from typing import Any, TypeAlias

import yaml
from msgspec import Struct

from ci_parallel.core.bounds import MAX_DATA_NESTING, MAX_PLAN_NODES
from ci_parallel.core.structs import replace
from ci_parallel.core.values import Json, as_typed
from ci_parallel.loader.diagnostics import Diagnostics, SourceFile, Span

_WORDS = {
    **dict.fromkeys(("true", "True", "TRUE"), True),
    **dict.fromkeys(("false", "False", "FALSE"), False),
    **dict.fromkeys(("", "~", "null", "Null", "NULL"), None),
}
_INTEGER = re.compile(r"[-+]?(?:0|[1-9][0-9]{0,99})")
_FLOAT = re.compile(
    r"[-+]?(?:(?:0|[1-9][0-9]{0,99})(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]{1,2})?"
)

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_SURROGATE_PAIR = re.compile(r"\\\\|\\u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w")
# A long string counts as several nodes, or its aliases could fill memory unnoticed.
_CHARACTERS_PER_NODE = 64
_TOO_DEEP = f"the nesting is more than {MAX_DATA_NESTING} levels deep"
_QUOTE_IT = 'put the whole value in quotes, as in "{{ item }}", or use a | block'


class Map(dict[str, Any]):
    """A mapping that remembers where each of its keys and values was written."""

    def __init__(self, span: Span) -> None:
        self.span = span
        self.spans: dict[str, Span] = {}
        # This also holds the keys whose values were rejected.
        self.key_spans: dict[str, Span] = {}
        # A key that seems to be missing may only have been misspelt, which has been reported.
        self.has_unknown_keys = False

    def put(self, key: str, value: Any, span: Span, key_span: Span | None = None) -> None:
        self[key] = value
        self.spans[key] = span
        self.key_spans[key] = key_span or span

    def take(self, other: "Map", key: str) -> None:
        """Copies one entry of another mapping, with its positions."""
        self.put(key, other[key], other.spans[key], other.key_spans[key])

    def was_given(self, key: str) -> bool:
        """Whether the key was written, even if its value was rejected."""
        return key in self.key_spans

    def place_of(self, key: str, main_key: str) -> tuple["Map", str]:
        """Returns the mapping and the key that hold the main value of `key`.

        Some keys take either a value or a mapping, as in `rounds: 3` and `rounds: {max: 3}`.
        """
        value = self.get(key)
        return (value, main_key) if isinstance(value, Map) else (self, key)

    def entries(self, key: str) -> list[tuple[Any, Span]]:
        """Returns the values, with their spans, of a key that takes one value or a list."""
        value = self.get(key)
        if isinstance(value, Seq):
            return list(zip(value, value.spans, strict=True))
        return [] if value is None else [(value, self.spans[key])]


class Seq(list[Any]):
    """A list that remembers where each of its values was written."""

    def __init__(self, span: Span) -> None:
        self.span = span
        self.spans: list[Span] = []

    def put(self, value: Any, span: Span) -> None:
        self.append(value)
        self.spans.append(span)


# A `str` in a Map and an `int` in a Seq. A type checker cannot tie the key's type to the parent's.
Key: TypeAlias = Any


def is_template(value: Json) -> bool:
    return isinstance(value, str) and "{{" in value


def resolve_scalar(text: str) -> Json:
    """Reads an unquoted scalar as YAML 1.2 does: `NO`, `on`, `0755` and `12:30` are strings."""
    if text in _WORDS:
        return _WORDS[text]
    if text[0] not in "+-.0123456789":
        return text
    if _INTEGER.fullmatch(text):
        return int(text)
    return float(text) if _FLOAT.fullmatch(text) else text


def retyped(value: Any, span: Span, scalars: str) -> Any:
    """Returns a copy in which unquoted scalars have the types that `Field.scalars` asks for."""
    if isinstance(value, Map):
        mapping = Map(value.span)
        for key, inner in value.items():
            where = value.spans[key]
            mapping.put(key, retyped(inner, where, scalars), where, value.key_spans[key])
        return mapping
    if isinstance(value, Seq):
        sequence = Seq(value.span)
        for inner, where in zip(value, value.spans, strict=True):
            sequence.put(retyped(inner, where, scalars), where)
        return sequence
    if span.written is None or scalars == "json":
        return value
    return span.written if scalars == "text" else as_typed(span.written)


def bare(value: Any) -> Json:
    """Returns the value as plain JSON, without the positions."""
    if isinstance(value, dict):
        return {key: bare(inner) for key, inner in value.items()}
    return [bare(inner) for inner in value] if isinstance(value, list) else value


class Parsed(Struct, frozen=True):
    """A YAML value, with its size and its depth once aliases are written out."""

    value: Any
    span: Span
    nodes: int = 1
    height: int = 0


class UnreadableError(Exception):
    """The text gave no tree. The reason has been added to the diagnostics."""


class _OpenContainer(Struct, eq=False):
    """A mapping or a list whose end the parser has not reached."""

    container: Map | Seq
    anchor: str | None
    nodes_before: int
    height: int = 0
    key: Parsed | None = None
    is_template: bool = False


def parse_yaml(
    source_file: SourceFile, diagnostics: Diagnostics, most_nodes: int = MAX_PLAN_NODES
) -> Parsed:
    """Parses one document, and reports its mistakes. Raises UnreadableError."""
    builder = _TreeBuilder(source_file, diagnostics, most_nodes)
    try:
        for event in yaml.parse(_with_surrogates_joined(source_file.text), Loader=_LOADER):
            builder.take(event)
    except yaml.YAMLError as error:
        span, message, hint = _explain(error, source_file)
        if span.line != builder.unquoted_template_line:
            diagnostics.add(span, message, hint)
        raise UnreadableError from None
    return builder.root or Parsed(None, Span(source_file))


def _with_surrogates_joined(text: str) -> str:
    """JSON spells an emoji as two escapes, which YAML rejects, so each pair is decoded first."""

    def joined(pair: re.Match[str]) -> str:
        return pair[0] if len(pair[0]) == 2 else json.loads(f'"{pair[0]}"')

    if "\\u" in text and text.lstrip()[:1] in "[{":
        try:
            json.loads(text)
        except (ValueError, RecursionError):
            pass
        else:
            text = _SURROGATE_PAIR.sub(joined, text)
    return text.encode(errors="replace").decode()


class _TreeBuilder:
    def __init__(self, source_file: SourceFile, diagnostics: Diagnostics, most_nodes: int) -> None:
        self.root: Parsed | None = None
        self.unquoted_template_line: int | None = None
        self._source_file = source_file
        self._diagnostics = diagnostics
        self._most_nodes = most_nodes
        self._nodes = 0
        self._open: list[_OpenContainer] = []
        self._anchors: dict[str, Parsed] = {}

    def take(self, event: Any) -> None:
        start, end = event.start_mark, event.end_mark
        span = Span(self._source_file, start.line, start.column, end.line, end.column)
        if getattr(event, "tag", None) not in (None, "tag:yaml.org,2002:str"):
            hint = "put the value in quotes; in an `if`, write `not` instead of `!`"
            self._diagnostics.add(span, "YAML reads a value that starts with '!' as a tag", hint)
            raise UnreadableError
        if isinstance(event, yaml.ScalarEvent):
            self._scalar(event, span)
        elif isinstance(event, yaml.AliasEvent):
            self._alias(event.anchor or "", span)
        elif isinstance(event, yaml.CollectionStartEvent):
            container = Map(span) if isinstance(event, yaml.MappingStartEvent) else Seq(span)
            self._open.append(_OpenContainer(container, event.anchor, self._nodes))
            self._count(1, 0, span)
        elif isinstance(event, yaml.CollectionEndEvent):
            self._close(span)

    def _scalar(self, event: yaml.ScalarEvent, span: Span) -> None:
        nodes = 1 + len(event.value) // _CHARACTERS_PER_NODE
        self._count(nodes, 0, span)
        value = event.value if event.style or event.tag else resolve_scalar(event.value)
        if not event.style and re.match(r"[\w-]+:\xa0", event.value):
            self._diagnostics.add(
                span, "a no-break space follows this ':'", "use an ordinary space"
            )
        if not isinstance(value, str):
            span = replace(span, written=event.value)
        self._add(Parsed(value, span, nodes), event.anchor)

    def _alias(self, anchor: str, span: Span) -> None:
        if anchor not in self._anchors:
            hint = f"define &{anchor} first, or put the value in quotes if the * is a part of it"
            raise self._give_up(span, f"*{anchor} names no anchor that has been completed", hint)
        parsed = self._anchors[anchor]
        self._count(parsed.nodes, parsed.height, span)
        self._add(replace(parsed, span=replace(span, written=parsed.span.written)), None)

    def _close(self, end: Span) -> None:
        top = self._open.pop()
        value: Any = top.container
        span = value.span = replace(value.span, end_line=end.end_line, end_column=end.end_column)
        if top.is_template:
            self.unquoted_template_line = span.line
            self._diagnostics.add(
                span, "YAML reads a value that starts with '{{' as a mapping", _QUOTE_IT
            )
            value = self._source_file.lines[span.line][span.column : span.end_column]
        elif isinstance(value, Map) and "<<" in value:
            self._merge(value)
        self._add(Parsed(value, span, self._nodes - top.nodes_before, top.height + 1), top.anchor)

    def _merge(self, mapping: Map) -> None:
        merged, span = mapping.pop("<<"), mapping.key_spans.pop("<<")
        for other in merged if isinstance(merged, Seq) else [merged]:
            if not isinstance(other, Map):
                self._diagnostics.add(
                    span, "'<<' merges only mappings", "give it an alias of a mapping"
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
                    parsed.span, "a second YAML document", "remove the '---' above it"
                )
            if parsed.value is not None:
                self.root = parsed
            return
        top = self._open[-1]
        top.height = max(top.height, parsed.height)
        if isinstance(top.container, Seq):
            top.container.put(parsed.value, parsed.span)
        elif top.key is None:
            top.key = parsed
        else:
            key, top.key = top.key, None
            self._put(top, top.container, key, parsed)

    def _put(self, top: _OpenContainer, mapping: Map, key: Parsed, parsed: Parsed) -> None:
        if isinstance(key.value, Map | Seq):
            start = mapping.span
            top.is_template = self._source_file.lines[start.line].startswith("{{", start.column)
            if not top.is_template:
                self._diagnostics.add(key.span, "a key must be a string", "put it in quotes")
            return
        name = key.value if key.span.written is None else key.span.written
        if name in mapping:
            first = mapping.key_spans[name]
            message = f"'{name}' is given twice, on lines {first.line + 1} and {key.span.line + 1}"
            hint = "remove one, or start a new step with '- ' if the second begins one"
            self._diagnostics.add(key.span, message, hint)
        else:
            mapping.put(name, parsed.value, parsed.span, key.span)

    def _count(self, nodes: int, height: int, span: Span) -> None:
        self._nodes += nodes
        if self._nodes > self._most_nodes:
            message = f"with its aliases written out, this is more than {self._most_nodes:,} nodes"
            raise self._give_up(span, message, "use fewer aliases, or move data to a for_each file")
        if len(self._open) + height > MAX_DATA_NESTING:
            raise self._give_up(span, _TOO_DEEP, "flatten it")

    def _give_up(self, span: Span, message: str, hint: str) -> UnreadableError:
        self._diagnostics.add(span, message, hint)
        return UnreadableError()


def _explain(error: yaml.YAMLError, source_file: SourceFile) -> tuple[Span, str, str]:
    """Returns the place, the message and the hint for a syntax error."""
    mark = getattr(error, "problem_mark", None)
    if mark is None:
        control = re.search(
            "[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x84\x86-\x9f\ufffe\uffff]", source_file.text
        )
        before = source_file.text[: control.start()] if control else ""
        span = Span(source_file, before.count("\n"), len(before.rpartition("\n")[2]))
        return (
            span,
            "YAML does not allow control characters",
            "remove it, or escape it in double quotes",
        )

    number = min(mark.line, len(source_file.lines) - 1)
    span, line = Span(source_file, number, mark.column), source_file.lines[number]
    problem, context = getattr(error, "problem", ""), getattr(error, "context", "") or ""
    message = f"not valid YAML: {problem}"
    indent = line[: len(line) - len(line.lstrip())]
    if "nesting" in problem:  # libyaml's own nesting limit, which it may reach before ours
        return span, _TOO_DEEP, "flatten it"
    if "\t" in indent or line[mark.column :].startswith("\t"):
        return (
            replace(span, column=line.index("\t")),
            "YAML does not allow a tab here",
            "use spaces",
        )
    if "\xa0" in indent or ":\xa0" in "".join(source_file.lines[max(0, number - 1) : number + 1]):
        return span, "there are no-break spaces here, or on the line above", "use ordinary spaces"
    if line.lstrip().startswith("```"):
        return span, "this is a Markdown code fence", "remove it, and the one that closes it"
    if re.search(r"(^\s*|[:\-\[,]\s*)\$?\{\{", line) or ("flow" in context and "{{" in line):
        return span, "YAML cannot read '{{' here without quotes", _QUOTE_IT
    if re.search(r"\b(if|condition):\s*!", line):
        return span, message, "in an `if`, write `not` instead of `!`"
    if "mapping values are not allowed" in problem:
        return (
            span,
            message,
            "check the indentation; a value that holds ': ' needs quotes or a | block",
        )
    opened = getattr(error, "context_mark", None)
    if opened and ("flow" in context or "quoted" in context):
        return span, message, f"check the quotes and brackets that open on line {opened.line + 1}"
    return span, message, "check the indentation and the quotes, here and on the line above"
