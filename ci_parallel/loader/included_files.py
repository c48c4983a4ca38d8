"""Files that a plan names and that are read with it: sub-plans, prompts and schemas."""

import os
from pathlib import Path

from ci_parallel.core.bounds import MAX_PLAN_BYTES
from ci_parallel.loader.context import BuildContext
from ci_parallel.loader.diagnostics import SourceFile
from ci_parallel.system.files import read_text_file


def read_included(name: str, context: BuildContext) -> SourceFile:
    """From beside the plan, or else from the workspace. Raises OSError or ValueError."""
    beside_plan = context.directory / name
    path = beside_plan if os.path.exists(beside_plan) else context.state.workspace / name
    shown = os.path.relpath(path, context.state.workspace)
    context.state.included[path] = source_file = SourceFile(
        shown, read_text_file(path, MAX_PLAN_BYTES)
    )
    return source_file


def has_changed(path: Path, source_file: SourceFile) -> bool:
    """A file that is gone, as after a clean-up, has no newer version that was meant to be used."""
    try:
        return path.is_file() and read_text_file(path, MAX_PLAN_BYTES) != source_file.text
    except (OSError, ValueError):
        return True
