"""Reads files such as `.env`, whose secrets a job can print though they are in no variable."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from ci_parallel.core.bounds import MIB
from ci_parallel.system.files import read_bounded
from ci_parallel.system.redaction import Secrets

# As deep as `apps/web/.env`. Every run pays for the search, so it is kept small.
_DEEPEST = 2
_MOST_DIRECTORIES = 500
_NAME = re.compile(r"(?!.*(example|sample|template|dist$))(\.envrc|\.env\..+|.*\.env)")
_ASSIGNMENT = re.compile(
    r"^[ \t]*(?:export[ \t]+)?([\w.-]+)[ \t]*=[ \t]*"
    r"""(?:'([^']*)'|"((?:[^"\\]|\\[\s\S])*+)"|(.*))""",
    re.MULTILINE,
)
_COMMENT = re.compile(r"\s#.*")
_ESCAPE = re.compile(r'\\([n"\\$`])')


def add_env_files(workspace: Path, secrets: Secrets) -> None:
    """Blocks."""
    directories = [(str(workspace), 0)]
    for directory, depth in islice(directories, _MOST_DIRECTORIES):
        with suppress(OSError), os.scandir(directory) as entries:
            for entry in entries:
                if not entry.is_dir(follow_symlinks=False):
                    add_env_file(entry.path, secrets)
                elif depth < _DEEPEST and entry.name not in (".git", "node_modules"):
                    directories.append((entry.path, depth + 1))


def add_env_file(path: str, secrets: Secrets) -> None:
    """Passes over any other file, and over a named pipe, which would wait for its writer."""
    name = path.rpartition("/")[2]
    if ".env" in name and _NAME.fullmatch(name) and os.path.isfile(path):
        with suppress(OSError, ValueError):
            text = read_bounded(Path(path), MIB).decode("utf-8-sig", errors="surrogateescape")
            secrets.add_from_file(name, _assignments_in(text))


def _assignments_in(text: str) -> Iterator[tuple[str, str]]:
    for name, single_quoted, double_quoted, bare in _ASSIGNMENT.findall(text):
        unescaped = _ESCAPE.sub(lambda escape: escape[1].replace("n", "\n"), double_quoted)
        expanded = unescaped or _COMMENT.sub("", bare)
        # A value such as `$OTHER` only says where the secret comes from.
        yield name, single_quoted or ("" if expanded.startswith("$") else expanded)
