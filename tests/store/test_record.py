"""A result survives being stored, and no field is stored unredacted by oversight."""

import json
from typing import NotRequired

import pytest
from hypothesis import given
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from ci_parallel.core.attempts import (
    AttemptOutput,
    Export,
    HttpOutput,
    LeftOut,
    LogPart,
    ProcessOutput,
    Reuse,
    ReviewNotes,
    Usage,
)
from ci_parallel.core.errors import Code, Failure
from ci_parallel.core.events import StepEnded
from ci_parallel.core.results import (
    GROUP_KINDS,
    GroupDetails,
    Item,
    JobDetails,
    Kind,
    Result,
    Status,
    Stop,
    StopReason,
    Work,
)
from ci_parallel.store.encoder import RecordEncoder
from ci_parallel.store.field_types import Context, Safe
from ci_parallel.store.json_schema import TURN_LOG_SCHEMA
from ci_parallel.store.rebuilding import from_end_record
from ci_parallel.store.record import EndRecord, to_end_record
from ci_parallel.system.redaction import Secrets
from tests.support.server import completion, in_turn

TEXT = st.text(max_size=8)
DATA = st.recursive(
    st.none() | st.booleans() | st.integers() | TEXT,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(TEXT, inner, max_size=2),
    max_leaves=4,
)
PAIRS = st.dictionaries(TEXT, TEXT, max_size=2)
# Times are stored to the millisecond, and eighths of a second are exact in binary.
MOMENTS = st.integers(8, 2**34).map(lambda eighths: eighths / 8)
COUNTS = st.none() | st.integers(0, 999)
USAGES = st.none() | st.builds(
    Usage, COUNTS, COUNTS, st.none() | st.floats(0, 9), st.none(), st.none()
)
LEFT_OUT = st.none() | st.tuples(st.builds(LeftOut, TEXT, TEXT))
FAILURES = st.builds(Failure, st.sampled_from(Code), TEXT)
LINE = Draft202012Validator(TURN_LOG_SCHEMA)


def attempts(kind, usage):
    process = st.builds(
        lambda **fields: ProcessOutput(**fields),
        line_break=st.sampled_from(["", "\n", "\r\n"]),
        exit_code=COUNTS,
        stderr=st.none() | TEXT,
        outputs=PAIRS,
        export=st.none() | st.builds(Export, PAIRS, st.tuples(TEXT), TEXT),
    )
    of_kind = {
        Kind.RUN: {"process": process},
        Kind.HTTP: {"http": COUNTS.map(lambda code: HttpOutput(code, "a:1\nb:2", True))},
    }
    return st.builds(
        lambda **fields: AttemptOutput(usage=usage, **fields),
        response=st.none() | TEXT,
        given_output=st.tuples(DATA),
        duration_ms=st.integers(0, 999),
        review=st.none() | st.builds(ReviewNotes, LEFT_OUT.filter(bool), COUNTS, st.none() | TEXT),
        log=st.sampled_from([None, "logs/a.log"]).map(LogPart),
        reuse=st.builds(
            lambda **fields: Reuse(**fields),
            fingerprint=st.sampled_from([None, "f" * 32]),
            origin=st.sampled_from([None, "run:3"]),
        ),
        **of_kind.get(kind, {}),
    )


@st.composite
def ends(draw):
    kinds = st.sampled_from(sorted(set(Kind) - GROUP_KINDS)) | st.sampled_from(sorted(GROUP_KINDS))
    kind, status, usage = draw(kinds), draw(st.sampled_from(Status)), draw(USAGES)
    is_job = kind not in GROUP_KINDS
    of_status = {
        Status.FAILED: {"error": FAILURES, "tolerated": st.booleans()},
        Status.CANCELLED: {
            "error": FAILURES,
            "stop": st.builds(Stop, st.sampled_from(StopReason), TEXT, st.just(False)),
        },
        Status.SKIPPED: {"skip_reason": st.text(min_size=1, max_size=8)},
    }
    of_group = {"has_own_error": st.booleans()}
    structured = st.just(False) if is_job else st.booleans()
    fields = {
        "completed_at": MOMENTS,
        "launched_at": st.none() | MOMENTS,
        "ready_at": st.none() | MOMENTS,
        "attempts": st.integers(1, 9),
        "work": (st.none() | TEXT).map(Work),
        "job": st.builds(JobDetails, st.none() | TEXT, st.booleans()),
        "group": st.builds(
            lambda **fields: GroupDetails(**fields), structured=structured, left_out=LEFT_OUT
        ),
        "item": st.builds(Item, st.integers(0, 9), DATA),
        **of_status.get(status, {}),
        **({"last_attempt": attempts(kind, usage)} if is_job else of_group),
    }
    result = Result("a", "a", kind, status, usage=usage, **draw(st.fixed_dictionaries(fields)))
    request = draw(st.dictionaries(TEXT, DATA, max_size=2)) if is_job else None
    return StepEnded(draw(MOMENTS), result, draw(st.none() | TEXT), request, False)


def stored(record, record_type=EndRecord, secret=""):
    secrets = Secrets()
    secrets.add(secret)
    return json.loads(RecordEncoder(secrets, None).encode(record, record_type))


@given(ends())
def test_a_result_is_read_back_as_it_was(event):
    record = stored(to_end_record(event, str))
    assert from_end_record(record, record.get("response")) == event


@given(ends())
def test_a_record_fits_its_type_and_the_published_schema(event):
    record = stored(to_end_record(event, str))
    LINE.validate({"seq": 1, **record})
    assert record.keys() <= EndRecord.__annotations__.keys()


class LaterRecord(EndRecord):
    plain: NotRequired[str]
    safe_within: NotRequired[dict[Safe[str], str]]
    context: NotRequired[Context[str]]
    safe: NotRequired[Safe[str]]


@pytest.mark.parametrize("field", ["plain", "safe_within", "never_declared"])
def test_a_new_field_is_redacted_by_default_and_its_answer_is_not_reused(field):
    record = stored({"fingerprint": "f", field: "a hunter2"}, LaterRecord, "hunter2")
    assert record == {field: "a ***", "redacted": True, "altered": [field]}


def test_a_secret_in_a_context_field_leaves_the_answer_reusable():
    record = stored({"fingerprint": "f", "context": "a hunter2"}, LaterRecord, "hunter2")
    assert record == {"fingerprint": "f", "context": "a ***", "altered": ["context"]}


def test_a_short_mask_does_not_mangle_safe_fields():
    given = {"safe": "TIME", "error": {"code": "TIMEOUT", "message": "TIME is up"}}
    assert stored(given, LaterRecord, "TIME") == {
        "safe": "TIME",
        "error": {"code": "TIMEOUT", "message": "*** is up"},
        "altered": ["error"],
    }


def long_answer_plan(server):
    return {
        "runners": {"ai": {"type": "openai", "url": server.url, "model": "m"}},
        "steps": [{"prompt": "hi"}],
    }


def test_a_long_carried_answer_stays_whole_over_several_runs(project, serve):
    server = serve(in_turn(completion("x" * 2_000_000)))
    project.run(long_answer_plan(server))
    for plan in ([{"run": "true"}], [{"run": "true"}], long_answer_plan(server)):
        ran = project.run(plan, "--resume", "ci-parallel-results")
    assert (ran.only["reused"], len(server.seen)) == (True, 1)


def test_a_long_answer_that_holds_a_new_secret_is_not_carried_on(project, serve):
    project.run(long_answer_plan(serve(in_turn(completion("x" * 2_000_000 + "hunter2")))))
    plan = {"secrets": ["WORD"], "steps": [{"run": "true"}]}
    ran = project.run(plan, "--resume", "ci-parallel-results", env={"WORD": "hunter2"})
    assert not (ran.directory / "carried.jsonl").exists()
