"""What the reader does with each kind of line, and what it adds to those of older releases."""

import json

import pytest

from ci_parallel.core.errors import UsageError
from ci_parallel.store.reading import MalformedRecordError, read_records, read_turn_log
from ci_parallel.store.record import EndRecord

AT = "2026-01-01T00:00:01.250Z"
END = {
    "at": AT,
    "event": "step_completed",
    "key": "a",
    "step_id": "a",
    "kind": "run",
    "status": "completed",
    "attempts": 1,
    "ready_at": None,
    "launched_at": "2026-01-01T00:00:00.000Z",
    "completed_at": AT,
    "error": None,
    "usage": None,
    "concurrent_group": None,
}
CURRENT = END | {"duration_ms": 7, "response": "hi", "line_break": "\n"}


@pytest.fixture
def log_of(tmp_path):
    def write(*lines):
        path = tmp_path / "turn-log.jsonl"
        path.write_bytes(
            b"\n".join(
                line if isinstance(line, bytes) else json.dumps(line).encode() for line in lines
            )
        )
        return path

    return write


@pytest.mark.parametrize(
    "line",
    [
        b"",
        b"\0\0",
        b'{"event":"step_comp',
        b'{"event":"\xff"}',
        b'{"a":' * 100_000,
        [],
        {"a": 1},
        {"at": AT, "event": "later"},
    ],
    ids=["empty", "zeros", "cut short", "not UTF-8", "deep", "a list", "no event", "a later event"],
)
def test_a_line_that_is_no_known_event_is_skipped(log_of, line):
    assert list(read_turn_log(log_of(line, CURRENT, line))) == [CURRENT]


def test_a_field_of_a_later_release_is_ignored(log_of):
    assert list(read_turn_log(log_of(CURRENT | {"steps": 3}))) == [CURRENT]


@pytest.mark.parametrize(
    "damage", [{"attempts": -1}, {"key": 1}, {"step_id": None}, {"at": "noon"}, {"error": {}}]
)
def test_a_malformed_line_is_an_error_or_costs_only_itself(log_of, damage):
    path = log_of(CURRENT | damage, CURRENT)
    with pytest.raises(MalformedRecordError):
        list(read_turn_log(path))
    assert list(read_turn_log(path, skip_malformed=True)) == [CURRENT]
    assert list(read_records(path, EndRecord)) == [CURRENT]


def test_a_newer_format_is_never_skipped(log_of):
    with pytest.raises(UsageError, match="is in format 2"):
        list(read_turn_log(log_of({"event": "run_started", "version": 2}), skip_malformed=True))


@pytest.mark.parametrize(
    ("old", "added"),
    [
        (END, {"duration_ms": 1250}),
        (
            END | {"step_id": "step_1", "request": {"run": "make"}},
            {"duration_ms": 1250, "first_line": "make"},
        ),
        (END | {"response": "hi"}, {"duration_ms": 1250, "line_break": "\r\n"}),
        (CURRENT | {"redacted": True, "stderr": "a ***"}, {"altered": ["stderr"]}),
        (CURRENT | {"response": "***"}, {}),
    ],
)
def test_an_older_record_gets_the_fields_that_it_lacks(log_of, tmp_path, old, added):
    (tmp_path / "logs").mkdir()
    (tmp_path / "logs/a.log").write_bytes(b"warning\nhi\r\n")
    assert list(read_turn_log(log_of(old))) == [old | added]
