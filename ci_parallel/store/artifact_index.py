"""`artifacts.jsonl` lists the files that a run put under `artifacts/`.

It also keeps what an upload would lose, such as their modes.
"""

import hashlib
import json
import posixpath
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ci_parallel.core.errors import UsageError
from ci_parallel.core.globs import is_git_directory
from ci_parallel.core.values import Json, listing
from ci_parallel.system.files import sha256_of

ARTIFACTS = "artifacts"
ARTIFACT_INDEX = "artifacts.jsonl"
_VERSION = 1
_LEFT_OUT = re.compile(r"(?:: |, )([^:,]+) is left out, since ([^,;]+)")


class Artifact(NamedTuple):
    # Relative to the workspace, and to `artifacts/`.
    path: str
    mode: int
    sha256: str
    masked: bool = False
    # The step's key, if the file is from a worktree, which is gone when a resumed run reuses it.
    key: str | None = None


class Claim(NamedTuple):
    """A file that a step's `artifacts` matched, which a reused job has to bring back."""

    # Its digest when the step ended. It is empty if the file was not stored as it was.
    sha256: str
    # Whether it changed while the step ran. Another step that ran then may have written it.
    is_written: bool


class KeptFile(NamedTuple):
    """An artifact of a stored answer."""

    path: str
    sha256: str
    mode: int
    # None if the answer lacks the content. The file must then be in the workspace already.
    source: Path | None


class IndexWriter:
    """Appends to the index, from any thread. Its methods raise OSError."""

    def __init__(self, directory: Path) -> None:
        self._path = directory / ARTIFACT_INDEX
        self._lock = threading.Lock()
        self._written = hashlib.sha256()
        # The digest of the index, for the turn log. It is None until a line is written.
        self.sha256: str | None = None

    def add(self, artifact: Artifact) -> None:
        """A later line for a path replaces an earlier one."""
        fields = artifact._asdict()
        self._append({name: value for name, value in fields.items() if value is not None})

    def leave_out(self, path: str, why: str) -> None:
        self._append({"removed": path, "why": why})

    def claim(self, key: str, claims: Mapping[str, Claim]) -> None:
        """Records which files are a step's own. A later line for the step adds to this one."""
        self._append({"step": key, "files": [[path, *claim] for path, claim in claims.items()]})

    def mask(self, redact: Callable[[str], str]) -> None:
        """Writes the index again, with the secrets in its paths and messages masked."""
        lines = list(_lines_of(self._path.parent))
        self._path.unlink(missing_ok=True)
        self._written = hashlib.sha256()
        for line in lines:
            if "files" in line:
                line["files"] = [[redact(path), *claim] for path, *claim in line["files"]]
            texts = line.keys() & {"path", "removed", "why", "warning"}
            self._append(line | {name: redact(line[name]) for name in texts})

    def warn(self, message: str) -> None:
        """Stores a warning about files that were not kept, which `merge` repeats."""
        self._append({"warning": message})

    def _append(self, fields: Mapping[str, object]) -> None:
        line = json.dumps({"version": _VERSION, **fields}).encode() + b"\n"
        with self._lock, self._path.open("ab") as index:
            index.write(line)
            self._written.update(line)
            self.sha256 = self._written.hexdigest()


def check_unchanged(file: Path, sha256: str) -> None:
    """Raises UsageError unless a shard's file still has this digest."""
    if sha256_of(file) != sha256:
        raise UsageError(
            f"{file} is missing or has changed; upload all of a shard's directory, hidden files too"
        )


def is_artifact_path(path: str) -> bool:
    """Whether a stored path stays within the workspace, and out of `.git`."""
    names = set(path.split("/"))
    is_within = path == posixpath.normpath(path) and not names & {"", ".", ".."}
    return is_within and not any(map(is_git_directory, names))


def read_index(directory: Path) -> dict[str, Artifact]:
    artifacts: dict[str, Artifact] = {}
    for line in _lines_of(directory):
        with suppress(ValueError, TypeError, KeyError, AttributeError):
            if "removed" in line:
                artifacts.pop(line["removed"], None)
                continue
            if is_artifact_path(path := line["path"]):
                mode, masked = int(line["mode"]) & 0o777, bool(line.get("masked"))
                artifacts[path] = Artifact(path, mode, line["sha256"], masked, line.get("key"))
    return artifacts


def read_claims(directory: Path) -> dict[str, dict[str, Claim]]:
    """Returns the files of each step that has `artifacts`, by the step's key and then by path."""
    claims: dict[str, dict[str, Claim]] = {}
    for line in _lines_of(directory):
        with suppress(ValueError, TypeError, KeyError):
            files = {str(path): Claim(*claim) for path, *claim in line["files"]}
            claims.setdefault(str(line["step"]), {}).update(files)
    return claims


def read_left_out(directory: Path) -> dict[str, str]:
    """Maps the path of each file that `artifacts` names, but that was not kept, to the reason."""
    left_out: dict[str, str] = {}
    for line in _lines_of(directory):
        left_out.pop(str(line.get("path")), None)
        if "why" in line:
            left_out[str(line["removed"])] = str(line["why"])
        # Version 1 said so only in a warning.
        elif match := _LEFT_OUT.search(str(line.get("warning"))):
            left_out.setdefault(match[1], match[2])
    return left_out


def read_warnings(directory: Path) -> list[str]:
    return [str(line["warning"]) for line in _lines_of(directory) if "warning" in line]


def _lines_of(directory: Path) -> Iterator[dict[str, Json]]:
    """Skips damaged lines. Raises UsageError for one of a later release."""
    index = directory / ARTIFACT_INDEX
    with suppress(OSError), index.open("rb") as lines:
        for line in lines:
            with suppress(ValueError, TypeError, KeyError):
                if (fields := json.loads(line))["version"] != _VERSION:
                    raise UsageError(f"{index} is from a later ci-parallel; upgrade this one")
                yield fields


def artifacts_of(shards: Mapping[str, Path]) -> dict[Artifact, Path]:
    """Finds each artifact's file in the shards' directories, given by name. Raises UsageError."""
    firsts: dict[str, tuple[str, Artifact]] = {}
    conflicts = []
    for shard, directory in shards.items():
        for path, artifact in read_index(directory).items():
            other, theirs = firsts.setdefault(path, (shard, artifact))
            if theirs.sha256 != artifact.sha256:
                conflicts.append(f"{path} differs between {other} and {shard}")
    if conflicts:
        raise UsageError(
            f"the artifact {listing(conflicts, most=3)}; "
            "put the item or {{ run.shard.number }} into the file's name"
        )
    return {
        artifact: shards[shard] / ARTIFACTS / path for path, (shard, artifact) in firsts.items()
    }
