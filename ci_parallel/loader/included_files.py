"""Files that a plan names and that are read with it: sub-plans, prompts and schemas."""

import os
from pathlib import Path

from ci_parallel.core.bounds import MAX_PLAN_BYTES
from ci_parallel.loader.context import Place
from ci_parallel.loader.diagnostics import Origin
from ci_parallel.system.files import read_text_file


def read_included(name: str, place: Place) -> Origin:
    """From beside the plan, or else from the workspace. Raises OSError or ValueError."""
    beside_plan = place.folder / name
    path = beside_plan if os.path.exists(beside_plan) else place.load.workspace / name
    shown = os.path.relpath(path, place.load.workspace)
    place.load.included[path] = origin = Origin(shown, read_text_file(path, MAX_PLAN_BYTES))
    return origin


def has_changed(path: Path, origin: Origin) -> bool:
    """A file that is gone, as after a clean-up, has no newer version that was meant to be used."""
    try:
        return path.is_file() and read_text_file(path, MAX_PLAN_BYTES) != origin.text
    except (OSError, ValueError):
        return True
