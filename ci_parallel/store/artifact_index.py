"""`artifacts.jsonl`: which files under `artifacts/` are ours, with what an upload would lose."""

import json
import posixpath
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ci_parallel.core.errors import UsageError
from ci_parallel.core.values import Json, listing

ARTIFACTS = "artifacts"
ARTIFACT_INDEX = "artifacts.jsonl"
_VERSION = 1


class Artifact(NamedTuple):
    # Relative to the workspace, and to `artifacts/`.
    path: str
    mode: int
    sha256: str


def add_to_index(directory: Path, artifact: Artifact) -> None:
    """A later line for a path replaces an earlier one. Raises OSError."""
    _append(directory, artifact._asdict())


def add_warning(directory: Path, message: str) -> None:
    """About files that are not here, for `merge` to repeat. Raises OSError."""
    _append(directory, {"warning": message})


def read_index(directory: Path) -> dict[str, Artifact]:
    artifacts = {}
    for line in _lines_of(directory):
        with suppress(ValueError, TypeError, KeyError, AttributeError):
            path, names = line["path"], set(line["path"].split("/"))
            if path == posixpath.normpath(path) and not names & {"", ".", "..", ".git"}:
                artifacts[path] = Artifact(path, int(line["mode"]) & 0o777, line["sha256"])
    return artifacts


def read_warnings(directory: Path) -> list[str]:
    return [str(line["warning"]) for line in _lines_of(directory) if "warning" in line]


def _append(directory: Path, fields: Mapping[str, object]) -> None:
    with (directory / ARTIFACT_INDEX).open("a") as index:
        index.write(json.dumps({"version": _VERSION, **fields}) + "\n")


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
    """From each shard's directory, by its name, to each artifact's file. Raises UsageError."""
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
    return {one: shards[shard] / ARTIFACTS / path for path, (shard, one) in firsts.items()}
