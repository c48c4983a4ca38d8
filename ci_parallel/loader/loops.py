"""`for_each`: where the items come from, and which keys belong to the loop."""

from ci_parallel.core.bounds import MAX_ITEMS
from ci_parallel.core.plan import Data, Source
from ci_parallel.core.templates.expressions import KEYWORDS
from ci_parallel.core.templates.template import Template
from ci_parallel.loader.context import Place
from ci_parallel.loader.format import SOURCE
from ci_parallel.loader.literals import check_literal
from ci_parallel.loader.references import PLAN_NAMES, STATUS_FUNCTIONS
from ci_parallel.loader.tree import Map, Seq, bare

_RESERVED = PLAN_NAMES | STATUS_FUNCTIONS | KEYWORDS | {"step", "steps", "loop"}
_NO_ITEMS = Source("list", [])


def variable_of(section: Map, place: Place) -> str:
    name: str = section.get("as", "item")
    if name in _RESERVED:
        message = f"'{name}' already means something in templates"
        place.problems.add(section.spots["as"], message, "choose another name for the item")
    return name


def build_source(section: Map, place: Place) -> Source:
    if "for_each" not in section:
        return _NO_ITEMS
    given, spot = section["for_each"], section.spots["for_each"]
    if isinstance(given, Map):
        return _named_source(given, place)
    if isinstance(given, Seq):
        check_literal(given, spot, place)
        return Source("list", bare(given))

    section["for_each"] = given.strip()
    template = place.reader().template(section, "for_each")
    if (
        any(isinstance(part, str) for part in template.parts)
        or len(template.parts) > 1
        or not given.strip()
    ):
        mend = (
            'write a list, one expression such as "{{ step.ID.lines }}", or {glob: …} or {file: …}'
        )
        place.problems.add(spot, "for_each needs a list, and this is a text", mend)
    return Source("list", template)


def _named_source(given: Map, place: Place) -> Source:
    if len(given.key_spots) != 1 or not given:
        if len(given.key_spots) > 1 or (not given.has_unknown_keys and not given.key_spots):
            mend = f"give it one of: {', '.join(SOURCE.fields)}"
            place.problems.add(given.spot, "for_each has exactly one source", mend)
        return _NO_ITEMS
    ((kind, value),) = given.items()
    reader = place.reader()
    if kind == "glob":
        return Source("glob", _glob_parts(reader.template(given, kind)))
    if kind == "matrix":
        for name, axis in value.items():
            if isinstance(axis, Seq):
                check_literal(axis, value.spots[name], place)
        axes = {
            name: bare(axis) if isinstance(axis, Seq) else reader.data(value, name)
            for name, axis in value.items()
        }
        return Source("matrix", axes)
    if kind == "range" and not isinstance(value, str) and value > MAX_ITEMS:
        message = f"{int(value):,} items are past the limit of {MAX_ITEMS:,} in one run"
        place.problems.add(given.spots[kind], message, "let each job handle a part of the range")
    return Source(kind, reader.data(given, kind))  # type: ignore[arg-type]


def _glob_parts(template: Template) -> Data:
    """Values are kept apart from the text around them, since one may be a path such as `[id]`."""
    return [
        part if isinstance(part, str) else {"value": Template(template.source, (part,))}
        for part in template.parts
    ]
