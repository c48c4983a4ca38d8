"""`output_schema`: written in the plan, or in a file of its own."""

from ci_parallel.core.schemas.output import OutputSchema
from ci_parallel.core.values import describe
from ci_parallel.loader.context import Place
from ci_parallel.loader.diagnostics import Spot
from ci_parallel.loader.document import UnreadableError, parse_yaml
from ci_parallel.loader.included_files import read_included
from ci_parallel.loader.tree import Map, bare
from ci_parallel.system.files import reason


def build_schema(section: Map, place: Place) -> OutputSchema | None:
    """A schema from a file is written into `section`, for `materialize`. A bad one is removed."""
    if "output_schema" not in section:
        return None
    given, spot = section["output_schema"], section.key_spots["output_schema"]
    document = _read_file(given, place) if _names_a_file(given) else given
    schema = None if document is None else _compile(document, spot, place)
    if schema is None:
        del section["output_schema"]
        return None
    section["output_schema"] = document
    _warn_if_it_checks_nothing(schema, spot, place)
    return schema


def _compile(document: Map, spot: Spot, place: Place) -> OutputSchema | None:
    try:
        return OutputSchema(bare(document))
    except ValueError as error:
        mend = "write a JSON Schema that is whole in itself, as in {type: object, required: [name]}"
        place.problems.add(spot, f"not a valid JSON Schema: {error}", mend)
        return None


def _names_a_file(given: Map) -> bool:
    return given.keys() == {"file"} and isinstance(given["file"], str)


def _read_file(given: Map, place: Place) -> Map | None:
    name, spot = given["file"], given.spots["file"]
    if "{{" in name:
        mend = "name one file, so that it can be checked before anything runs"
        place.problems.add(spot, "a schema's file is a fixed path", mend)
        return None
    try:
        parsed = parse_yaml(read_included(name, place), place.problems)
        if not isinstance(parsed.value, Map):
            raise ValueError(f"it holds {describe(parsed.value)}, not a mapping")
    except UnreadableError:
        return None
    except (OSError, ValueError) as error:
        mend = "give the path of a JSON or YAML file, relative to the plan or to the workspace"
        place.problems.add(spot, f"cannot read the schema file '{name}': {reason(error)}", mend)
        return None
    return parsed.value


def _warn_if_it_checks_nothing(schema: OutputSchema, spot: Spot, place: Place) -> None:
    if schema.document and not schema.has_known_keyword:
        place.load.warn(
            spot,
            "this output_schema has no JSON Schema keyword, so it accepts any JSON; describe "
            "fields as in {type: object, properties: {name: {type: string}}, required: [name]}",
        )
    elif isinstance(schema.document.get("file"), str):
        place.load.warn(spot, "`file` is read only if it is the output_schema's only key")
