"""Where Python imports the repository's own code from, as after `pip install -e .`.

Those paths are absolute, so tests in a worktree would pass on the workspace's unchanged code.
"""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote, urlsplit

from ci_parallel.core.errors import StepError
from ci_parallel.system.repository.commands import Git

# It imports nothing that a file in the workspace could stand in for.
_PRINT_PATH = "import sys; print(*sys.path, sep='\\n')"


async def import_paths(git: Git, root: Path) -> list[str]:
    """For the Python on PATH, relative to the top of the repository."""
    try:
        _, printed, _ = await git.execute(["python3", "-c", _PRINT_PATH])
    except StepError:  # there is no Python
        return []
    listed = [Path(line).resolve() for line in os.fsdecode(printed).splitlines() if line]
    own = [path for path in listed if path.is_relative_to(root) and not _holds_packages(path)]
    # For a flat layout, setuptools installs an import hook and no path.
    hooked = [
        project
        for project in _editable_projects(listed)
        if project.is_relative_to(root) and not any(path.is_relative_to(project) for path in own)
    ]
    return [os.path.relpath(path, root) for path in dict.fromkeys([*own, *hooked])]


def _holds_packages(path: Path) -> bool:
    """A virtual environment is often inside the repository."""
    return path.name in ("site-packages", "dist-packages")


def _editable_projects(directories: Sequence[Path]) -> Iterator[Path]:
    for directory in directories:
        for file in directory.glob("*.dist-info/direct_url.json"):
            with suppress(OSError, ValueError, KeyError, TypeError):
                origin = json.loads(file.read_bytes())
                if origin["dir_info"]["editable"]:
                    yield Path(unquote(urlsplit(origin["url"]).path)).resolve()
