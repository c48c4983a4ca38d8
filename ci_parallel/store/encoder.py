"""Turns records into the bytes that are stored: with secrets masked and long strings clipped."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import cast

from ci_parallel.core.bounds import MAX_INLINE_BYTES
from ci_parallel.core.errors import StepError
from ci_parallel.core.keys import is_in_round
from ci_parallel.core.merging import LEFT_OUT
from ci_parallel.core.results import Kind, Result
from ci_parallel.core.text import StoredText, Text, chunks_of, to_bytes
from ci_parallel.core.values import Json, dumps
from ci_parallel.store.field_types import Treatment, treatments_of
from ci_parallel.system.logs import Logs
from ci_parallel.system.redaction import LateSecrets, Secrets
from ci_parallel.system.substrings import CUT

KEPT_AT_EACH_END = 128 * 1024
# These fields hold excerpts, which may have been cut in the middle of a secret.
_MAY_BE_CUT = frozenset({"about", "command", "details", "label", "message"})


def elided(head: str, left_out: int, tail: str, unit: str = "bytes") -> str:
    return f"{head}\n[… {left_out:,} {unit}{LEFT_OUT}\n{tail}"


class RecordEncoder:
    def __init__(self, secrets: Secrets, logs: Logs) -> None:
        self.secrets = secrets
        self.logs = logs
        # The secrets that became known during the run. This is set only at its end.
        self.late: LateSecrets | None = None
        # Maps a secret's description to the keys of the answers that resume loses to its mask.
        self._masked_answers: dict[str, dict[str, None]] = {}
        # The answers that only a log holds whole, by key.
        self._long_answers: dict[str, StoredText] = {}

    def may_change(self, line: bytes) -> bool:
        """Whether masking or clipping could change the line. This spares most records `_clean`."""
        is_cut = self.late is not None and CUT in line
        return is_cut or len(line) > MAX_INLINE_BYTES or self.secrets.may_be_in(line)

    def encode(self, record: Mapping[str, object], record_type: type) -> bytes:
        """Masks and clips the record in place, so the caller can see if it lost its fingerprint."""
        line = dumps(record)
        if not self.may_change(line):
            return line
        fields = cast(dict[str, Json], record)
        self._clean(fields, record_type, fields)
        return dumps(record)

    def _clean(
        self, fields: dict[str, Json], record_type: type, record: dict[str, Json]
    ) -> list[str]:
        """Masks and clips `fields`, which is `record` or within it. Returns the changed names."""
        treatments, changed = treatments_of(record_type), []
        for name, value in list(fields.items()):
            treatment = treatments.get(name, Treatment.ANSWER)
            if isinstance(treatment, type) and isinstance(value, dict | list):
                within = value if isinstance(value, list) else [value]
                if sum(len(self._clean(inner, treatment, record)) for inner in within):
                    changed.append(name)
            elif treatment is not Treatment.SAFE:
                redacted = self.secrets.redact_data(value)
                if self.late and treatment is Treatment.CONTEXT and name in _MAY_BE_CUT:
                    redacted = _each_text(redacted, self.late.redact_cuts)
                fields[name] = clipped = self._clip_data(redacted)
                if clipped != redacted:
                    record["truncated"] = True
                if clipped != value:
                    changed.append(name)
                if treatment is not Treatment.CONTEXT and clipped != value:
                    if redacted != value and "key" in record and _is_wanted_by_resume(record):
                        sources = self.secrets.sources_in(_texts_in(value))
                        self._note_masked(record["key"], sources or {"a secret"})
                    record.pop("fingerprint", None)
                    if redacted != value:
                        record["redacted"] = True
        if changed and "altered" in treatments:
            fields["altered"] = list(dict.fromkeys([*fields.get("altered", ()), *changed]))
        return changed

    def masked_answers(self) -> dict[str, list[str]]:
        """Lists, for each secret, the answers that cannot be reused because they hold it."""
        for key, text in self._long_answers.items():
            with suppress(StepError):
                self._note_masked(key, self.secrets.sources_in(chunks_of(text)))
        return {source: list(keys) for source, keys in self._masked_answers.items()}

    def _note_masked(self, key: str, sources: set[str]) -> None:
        for source in sorted(sources):
            self._masked_answers.setdefault(source, {})[key] = None

    def encode_data(self, value: Json) -> bytes:
        line = dumps(value)
        if len(line) <= MAX_INLINE_BYTES and not self.secrets.may_be_in(line):
            return line
        return dumps(self._clip_data(self.secrets.redact_data(value)))

    def holds_secret(self, value: Json) -> bool:
        return self.secrets.may_be_in(dumps(value)) and self.secrets.redact_data(value) != value

    def read(self, text: Text) -> str:
        """Returns the text whole if it is short enough to store, and otherwise its two ends."""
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
        """Puts a response that no record can hold exactly into a log, and returns its digest."""
        text = result.last_attempt.response if result.last_attempt else None
        if result.last_attempt is None or text is None or isinstance(text, str):
            return None
        digest = hashlib.sha256()
        try:
            if text.size <= MAX_INLINE_BYTES and _is_utf8(text.slice(0, text.size)):
                return None
            for chunk in chunks_of(text):
                digest.update(chunk)
            if result.kind is not Kind.RUN and result.last_attempt.reuse.fingerprint:
                self._long_answers[result.key] = text
            if not result.last_attempt.log.file:
                self.logs.write(result.key, chunks_of(text), self.secrets)
        except StepError:  # no log will match this, so the job will not be reused
            return "lost"
        return digest.hexdigest()

    def _clip_data(self, value: Json) -> Json:
        if isinstance(value, dict):
            return {name: self._clip_data(inner) for name, inner in value.items()}
        if isinstance(value, list):
            return [self._clip_data(inner) for inner in value]
        if isinstance(value, str) and len(value) > MAX_INLINE_BYTES:
            kept = KEPT_AT_EACH_END
            return elided(value[:kept], len(value) - 2 * kept, value[-kept:], "characters")
        return value


def _is_wanted_by_resume(record: Mapping[str, Json]) -> bool:
    """Whether masking the record costs an answer that the user should be warned about.

    A plain command costs nothing to run again, but a step's rounds are reused only whole.
    """
    if "fingerprint" in record:
        return record.get("kind") != Kind.RUN or "reuse" in record or "changes" in record
    return record.get("event") == "step_completed" and is_in_round(record["key"])


def _texts_in(value: Json) -> Iterator[bytes]:
    if isinstance(value, dict | list | tuple):
        for inner in value.items() if isinstance(value, dict) else value:
            yield from _texts_in(inner)
    else:
        yield to_bytes(str(value))


def _each_text(value: Json, change: Callable[[str], str]) -> Json:
    return list(map(change, value)) if isinstance(value, list) else change(value)


def _is_utf8(data: bytes) -> bool:
    try:
        data.decode()
    except UnicodeDecodeError:
        return False
    return True
