"""Reads the prompts and the schemas that a plan keeps in files, and notices when they change."""

import os
from functools import partial
from pathlib import Path

from ci_parallel.core.bounds import MAX_PLAN_BYTES
from ci_parallel.core.errors import Code, StepError, with_hint
from ci_parallel.core.schemas.output import OutputSchema
from ci_parallel.core.values import Json, describe
from ci_parallel.loader.context import BuildContext
from ci_parallel.loader.diagnostics import SourceFile, Span
from ci_parallel.loader.document import Map, UnreadableError, bare, parse_yaml
from ci_parallel.system.files import read_text_file, reason


def read_included(name: str, key: str, context: BuildContext) -> SourceFile:
    """Reads the file that `key` names, from beside the plan or else from the workspace.

    Raises OSError or ValueError.
    """
    workspace, beside_plan = context.state.workspace, context.directory / name
    path = beside_plan if os.path.exists(beside_plan) else workspace / name
    source_file = SourceFile(os.path.relpath(path, workspace), read_text_file(path, MAX_PLAN_BYTES))
    context.reads.file_checks.append(partial(_check_unchanged, path, source_file, key))
    return source_file


def has_changed(path: Path, source_file: SourceFile) -> bool:
    """Whether the file differs from what was read.

    A file that is gone, as after a clean-up, counts as unchanged: it has no newer version that was
    meant to be used.
    """
    try:
        # A worktree may have the same file with other line endings.
        return path.is_file() and (
            read_text_file(path, MAX_PLAN_BYTES).splitlines() != source_file.text.splitlines()
        )
    except (OSError, ValueError):
        return True


def _check_unchanged(path: Path, source_file: SourceFile, key: str, root: Path) -> None:
    """Raises StepError if the file, or its copy in the worktree at `root`, has changed."""
    name = source_file.name
    copies = {path} if name.startswith("../") else {path, root / name}
    if not any(has_changed(copy, source_file) for copy in copies):
        return
    hint = f'to read it when the step starts, write `{key}: "{{{{ {name!r} | read }}}}"`'
    if key == "output_schema":
        hint = "a schema cannot be read later, so write it before the run"
    message = f"{name} has changed, but the file of `{key}` is read at the start of the run"
    raise StepError(Code.START_FAILED, with_hint(message, hint))


def build_schema(section: Map, context: BuildContext) -> OutputSchema | None:
    """Loads `output_schema`, which is a schema, a file or the name of a built-in schema.

    A schema from a file is written into `section` for `materialize`, and a bad one is removed.
    """
    if "output_schema" not in section:
        return None
    written, span = section["output_schema"], section.key_spans["output_schema"]
    if isinstance(written, str):
        return OutputSchema(context.state.builders.schemas[written])
    document = _read_file(written, context) if _names_a_file(written) else written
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


def _names_a_file(written: Map) -> bool:
    return written.keys() == {"file"} and isinstance(written["file"], str)


def _read_file(reference: Map, context: BuildContext) -> Map | None:
    name, span = reference["file"], reference.spans["file"]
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
