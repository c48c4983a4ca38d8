"""`output_schema`: written in the plan, or in a file of its own."""

from ci_parallel.core.findings import FINDINGS_SCHEMA
from ci_parallel.core.schemas.output import OutputSchema
from ci_parallel.core.values import Json, describe
from ci_parallel.loader.context import BuildContext
from ci_parallel.loader.diagnostics import Span
from ci_parallel.loader.document import UnreadableError, parse_yaml
from ci_parallel.loader.included_files import read_included
from ci_parallel.loader.tree import Map, bare
from ci_parallel.system.files import reason


def build_schema(section: Map, context: BuildContext) -> OutputSchema | None:
    """A schema from a file is written into `section`, for `materialize`. A bad one is removed."""
    if "output_schema" not in section:
        return None
    given, span = section["output_schema"], section.key_spans["output_schema"]
    if given == "findings":
        return OutputSchema(FINDINGS_SCHEMA)
    document = _read_file(given, context) if _names_a_file(given) else given
    schema = None if document is None else _compile(document, span, context)
    if document is None or schema is None:
        del section["output_schema"]
        return None
    section["output_schema"] = document
    _report_mistakes(schema, document, span, context)
    return schema


def _compile(document: Map, span: Span, context: BuildContext) -> OutputSchema | None:
    try:
        return OutputSchema(bare(document))
    except ValueError as error:
        hint = "write a JSON Schema that is whole in itself, as in {type: object, required: [name]}"
        context.diagnostics.add(span, f"not a valid JSON Schema: {error}", hint)
        return None


def _names_a_file(given: Map) -> bool:
    return given.keys() == {"file"} and isinstance(given["file"], str)


def _read_file(given: Map, context: BuildContext) -> Map | None:
    name, span = given["file"], given.spans["file"]
    if "{{" in name:
        hint = "name one file, so that it can be checked before anything runs"
        context.diagnostics.add(span, "a schema's file is a fixed path", hint)
        return None
    try:
        parsed = parse_yaml(read_included(name, "output_schema", context), context.diagnostics)
        if not isinstance(parsed.value, Map):
            raise ValueError(f"it holds {describe(parsed.value)}, not a mapping")
    except UnreadableError:
        return None
    except (OSError, ValueError) as error:
        hint = "give the path of a JSON or YAML file, relative to the plan or to the workspace"
        context.diagnostics.add(
            span, f"cannot read the schema file '{name}': {reason(error)}", hint
        )
        return None
    return parsed.value


def _report_mistakes(schema: OutputSchema, written: Map, span: Span, context: BuildContext) -> None:
    from ci_parallel.core.schemas.mistakes import find_mistakes

    for location, message, hint in find_mistakes(schema.document):
        parent: Json = written
        for step in location[:-1]:
            parent = parent[step]
        context.diagnostics.add(parent.key_spans[location[-1]] if location else span, message, hint)
