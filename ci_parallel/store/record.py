"""A result as the JSON that is stored: long texts cut down, and secrets masked."""

import hashlib

from ci_parallel.core.bounds import MAX_INLINE_BYTES
from ci_parallel.core.errors import Failure, StepError
from ci_parallel.core.results import Kind, Result, Status
from ci_parallel.core.text import StoredText, Text, chunks_of
from ci_parallel.core.times import format_moment
from ci_parallel.core.values import Json
from ci_parallel.system.jsonio import dumps
from ci_parallel.system.logs import Logs, log_name
from ci_parallel.system.redaction import Secrets

Record = dict[str, Json]

KEPT_AT_EACH_END = 128 * 1024

# What a later run or a later step would be given.
_ANSWER = ("response", "output", "stderr", "outputs", "exports", "kept_headers")
# The other fields hold only our own words, which a short mask must not mangle.
_FREE_TEXT = (*_ANSWER, "name", "item", "request", "reason", "settings")


def elided(head: str, left_out: int, tail: str) -> str:
    return f"{head}\n[… {left_out:,} bytes left out …]\n{tail}"


def error_record(error: Failure | None) -> Record | None:
    return {"code": error.code.value, "message": error.message} if error else None


class RecordEncoder:
    def __init__(self, secrets: Secrets, logs: Logs) -> None:
        self.secrets = secrets
        self.logs = logs

    def fields(self, result: Result) -> Record:
        """All but the members, and what is merged from them."""
        error, usage = result.error, result.usage
        record: Record = {
            "key": result.key,
            "step_id": result.step_id,
            "kind": result.kind,
            "status": result.status,
            "attempts": result.attempts,
            "launched_at": format_moment(result.launched_at),
            "completed_at": format_moment(result.completed_at),
            "error": error_record(error),
            "usage": usage and usage._asdict(),
        }
        if result.item:
            record["index"], record["item"] = result.item
        if result.name is not None:
            record["name"] = result.name
        if result.status is Status.FAILED:
            record["tolerated"] = result.tolerated
        elif result.stop:
            record["cancelled_by"], record["reason"] = result.stop.by, result.stop.reason.value
        elif result.skip_reason:
            record["reason"] = result.skip_reason
        if result.last_attempt or result.is_job:
            self._add_attempt(record, result)
        return record

    def encode(self, record: Record) -> bytes:
        """Changes the record to match. One that lost a part of its answer is not for reuse."""
        line = dumps(record)
        if len(line) <= MAX_INLINE_BYTES and not self.secrets.may_be_in(line):
            return line
        for name in record.keys() & _FREE_TEXT:
            redacted = self.secrets.redact_data(record[name])
            clipped = self._clip_data(redacted)
            if clipped != redacted:
                record["truncated"] = True
            if name in _ANSWER and clipped != record[name]:
                record.pop("fingerprint", None)
                if redacted != record[name]:
                    record["redacted"] = True
            record[name] = clipped
        if record.get("error"):
            record["error"] = {
                **record["error"],
                "message": self.secrets.redact(record["error"]["message"]),
            }
        return dumps(record)

    def encode_data(self, value: Json) -> bytes:
        line = dumps(value)
        if len(line) <= MAX_INLINE_BYTES and not self.secrets.may_be_in(line):
            return line
        return dumps(self._clip_data(self.secrets.redact_data(value)))

    def read(self, text: Text) -> str:
        """A text whole if it is short enough to be stored so, else its two ends."""
        if isinstance(text, str):
            return text
        try:
            return text.read() if text.size <= MAX_INLINE_BYTES else self._ends_of(text)
        except StepError as error:
            return f"[{error}]"

    def _ends_of(self, text: StoredText) -> str:
        kept, margin = KEPT_AT_EACH_END, self.secrets.longest
        head = self.secrets.redact_part(text.slice(0, kept + margin), 0, kept)
        ending = text.slice(max(0, text.size - kept - margin), text.size)
        tail = self.secrets.redact_part(ending, len(ending) - kept, len(ending))
        return elided(
            head.decode(errors="ignore"), text.size - 2 * kept, tail.decode(errors="ignore")
        )

    def keep_whole(self, result: Result) -> str | None:
        """Make sure that a response that the record cannot hold exactly is in a log; its digest."""
        text = result.last_attempt.response if result.last_attempt else None
        if result.last_attempt is None or text is None or isinstance(text, str):
            return None
        digest = hashlib.sha256()
        try:
            if text.size <= MAX_INLINE_BYTES and _is_utf8(text.slice(0, text.size)):
                return None
            for chunk in chunks_of(text):
                digest.update(chunk)
            if not result.last_attempt.log_file:
                self.logs.write(result.key, chunks_of(text), self.secrets)
        except StepError:  # no log will match this, so the job will not be reused
            return "lost"
        return digest.hexdigest()

    def _add_attempt(self, record: Record, result: Result) -> None:
        attempt, kind = result.last_attempt, result.kind
        response = attempt.response if attempt else None
        record["response"] = (
            response if response is None or type(response) is str else self._text(record, response)
        )
        record["output"] = attempt.output if attempt else None
        if kind is Kind.RUN:
            stderr = attempt.stderr if attempt else None
            record["exit_code"] = attempt and attempt.exit_code
            record["stderr"] = None if stderr is None else self._text(record, stderr)
            record["outputs"] = (attempt and attempt.outputs) or {}
        elif kind is Kind.HTTP:
            record["status_code"] = attempt and attempt.status_code
        if attempt:
            if attempt.log_file:
                record["log_file"] = attempt.log_file
            if attempt.reused_from:
                record["reused"] = True

    def _text(self, record: Record, text: Text) -> str:
        if is_long(text):
            record["truncated"], record["log_file"] = True, log_name(record["key"])
        return self.read(text)

    def _clip_data(self, value: Json) -> Json:
        if isinstance(value, dict):
            return {name: self._clip_data(inner) for name, inner in value.items()}
        if isinstance(value, list):
            return [self._clip_data(inner) for inner in value]
        if isinstance(value, str) and len(value) > MAX_INLINE_BYTES:
            kept = KEPT_AT_EACH_END
            return elided(value[:kept], len(value) - 2 * kept, value[-kept:])
        return value


def _is_utf8(data: bytes) -> bool:
    try:
        data.decode()
    except UnicodeDecodeError:
        return False
    return True


def is_long(text: Text | None) -> bool:
    return text is not None and not isinstance(text, str) and text.size > MAX_INLINE_BYTES
