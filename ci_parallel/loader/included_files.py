"""Files that a plan names and that are read with it: sub-plans, prompts and schemas."""

import os
from functools import partial
from pathlib import Path

from ci_parallel.core.bounds import MAX_PLAN_BYTES
from ci_parallel.core.errors import Code, StepError
from ci_parallel.core.hints import with_hint
from ci_parallel.loader.context import BuildContext
from ci_parallel.loader.diagnostics import SourceFile
from ci_parallel.system.files import read_text_file


def read_included(name: str, key: str, context: BuildContext) -> SourceFile:
    """The file of a `key`, from beside the plan or else from the workspace.

    Raises OSError or ValueError.
    """
    workspace, beside_plan = context.state.workspace, context.directory / name
    path = beside_plan if os.path.exists(beside_plan) else workspace / name
    source_file = SourceFile(os.path.relpath(path, workspace), read_text_file(path, MAX_PLAN_BYTES))
    context.state.file_checks.append(partial(_check_unchanged, path, source_file, key))
    return source_file


def has_changed(path: Path, source_file: SourceFile) -> bool:
    """A file that is gone, as after a clean-up, has no newer version that was meant to be used."""
    try:
        # A worktree may have the same file with other line endings.
        return path.is_file() and (
            read_text_file(path, MAX_PLAN_BYTES).splitlines() != source_file.text.splitlines()
        )
    except (OSError, ValueError):
        return True


def _check_unchanged(path: Path, source_file: SourceFile, key: str, root: Path) -> None:
    """In a worktree, an earlier step would have written to the copy beneath `root`."""
    name = source_file.name
    copies = {path} if name.startswith("../") else {path, root / name}
    if not any(has_changed(copy, source_file) for copy in copies):
        return
    hint = f'to read it when the step starts, write `{key}: "{{{{ {name!r} | read }}}}"`'
    if key == "output_schema":
        hint = "a schema cannot be read later, so write it before the run"
    message = f"{name} has changed, but the file of `{key}` is read at the start of the run"
    raise StepError(Code.START_FAILED, with_hint(message, hint))
