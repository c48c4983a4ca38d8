"""Masks, in what a run has already written, the secrets that became known only afterwards.

The functions that rewrite files block, and may raise OSError.
"""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from ci_parallel.core.text import to_bytes
from ci_parallel.store.artifact_index import ARTIFACTS, IndexWriter, read_index
from ci_parallel.store.encoder import RecordEncoder
from ci_parallel.store.log_records import RECORD_TYPES
from ci_parallel.store.turn_log import numbered
from ci_parallel.system.files import atomic_write
from ci_parallel.system.redaction import Secrets, redacted

_CHUNK_BYTES = 1024 * 1024


def holds_secret(path: Path, secrets: Secrets) -> bool:
    return secrets.occur_in(_chunks(path))


def mask_text_file(path: Path, secrets: Secrets) -> None:
    if holds_secret(path, secrets):
        with atomic_write(path) as file:
            file.writelines(redacted(_chunks(path), secrets))


def masked_log_line(line: bytes, encoder: RecordEncoder) -> bytes:
    """Encodes a line of the turn log again, with the secrets that are known now.

    The encoder drops the fingerprint of an answer that it masks, so that answer is not reused.
    """
    if not encoder.may_change(line):
        return line
    # This run wrote the line, so it is neither upgraded nor validated: only its secrets change.
    record = msgspec.json.decode(line)
    seq = record.pop("seq")
    return numbered(seq, encoder.encode(record, RECORD_TYPES[record["event"]])) + b"\n"


def rewrite_lines(path: Path, change: Callable[[bytes], bytes]) -> None:
    with suppress(FileNotFoundError), path.open("rb") as lines, atomic_write(path) as file:
        file.writelines(map(change, lines))


def mask_artifacts(directory: Path, index: IndexWriter, secrets: Secrets) -> list[str]:
    """Masks the artifacts, removes those that cannot be masked, and returns the reasons."""
    removed = []
    for artifact in read_index(directory).values():
        path = directory / ARTIFACTS / artifact.path
        if secrets.occur_in([to_bytes(artifact.path)]):
            why = "its name holds a secret"
        elif not path.exists() or not holds_secret(path, secrets):
            continue
        elif any(b"\0" in chunk for chunk in _chunks(path)):
            why = "it is binary and holds a secret"
        else:
            mask_text_file(path, secrets)
            with path.open("rb") as file:
                sha256 = hashlib.file_digest(file, "sha256").hexdigest()
            index.add(artifact._replace(sha256=sha256, masked=True))
            continue
        path.unlink(missing_ok=True)
        index.leave_out(artifact.path, why)
        removed.append(f"the artifact {artifact.path} is left out, since {why}")
    index.mask(secrets.redact)
    return removed


def _chunks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            yield chunk
