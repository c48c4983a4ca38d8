"""The answers of earlier runs that `--resume` may use, and how they are kept safe meanwhile."""

import base64
import json
from collections.abc import Iterator
from pathlib import Path

from ci_parallel.core.bounds import MAX_TEXT_BYTES
from ci_parallel.core.results import Reply
from ci_parallel.report.folder import CARRIED, TURN_LOG
from ci_parallel.report.records import Record
from ci_parallel.report.stored import read_lines, reply_from, whole_response
from ci_parallel.system.disk import replacing
from ci_parallel.system.jsonio import dumps
from ci_parallel.system.redaction import Secrets
from ci_parallel.system.scratch import Scratch


class Reusable:
    def __init__(self, folder: Path, scratch: Scratch) -> None:
        """Reads everything now, because the folder may be the one that this run replaces."""
        self._scratch = scratch
        # By fingerprint, then by where the answer was first given: its job's key and its line.
        self._answers: dict[str, dict[str, tuple[str, bytes]]] = {}
        for record in _records_in(folder):
            answers = self._answers.setdefault(record["fingerprint"], {})
            answers[record["reused_from"]] = (record["key"], dumps(record))

    def __len__(self) -> int:
        return sum(map(len, self._answers.values()))

    def __contains__(self, fingerprint: str) -> bool:
        return bool(self._answers.get(fingerprint))

    def take(self, fingerprint: str, key: str) -> Reply | None:
        answers = self._answers[fingerprint]
        # Among equal jobs, each gets the answer that it had.
        origin = next((origin for origin, (owner, _) in answers.items() if owner == key), None)
        record = json.loads(answers.pop(origin or next(iter(answers)))[1])
        if record["kind"] == "http" and "kept_headers" not in record:
            return None
        if "response_base64" in record:
            return reply_from(
                record, self._scratch.text_of(base64.b64decode(record["response_base64"]))
            )
        return reply_from(record, record["response"])

    def carry_into(self, folder: Path, secrets: Secrets) -> None:
        """Put every answer on disk before the old turn log goes, so that a kill loses none."""
        with replacing(folder / CARRIED) as file:
            for answers in self._answers.values():
                file.writelines(
                    line + b"\n" for _, line in answers.values() if not secrets.may_be_in(line)
                )


def _records_in(folder: Path) -> Iterator[Record]:
    run_id = ""
    for path in (folder / CARRIED, folder / TURN_LOG):
        for record in read_lines(path) if path.exists() else ():
            run_id = record.get("run_id", run_id)
            if not all(
                isinstance(record.get(name), str)
                for name in ("fingerprint", "key", "kind", "response")
            ):
                continue
            record.setdefault("reused_from", f"{run_id}:{record.get('seq')}")
            record.pop("request", None)
            if "response_sha256" in record and "response_base64" not in record:
                text = whole_response(record, folder)
                if text is None or text.size > MAX_TEXT_BYTES:
                    continue
                record["response"] = ""
                record["response_base64"] = base64.b64encode(text.slice(0, text.size)).decode()
            yield record
