"""A rule that aborts on what a job printed holds even if that job failed."""

import pytest

from tests.support.virtual import simulate

CRITICAL = '1 says-and-fails {"level": "CRITICAL"}'
ON_TEXT = ["contains: CRITICAL", "matches: 'CRIT\\w+'", "if: \"'CRITICAL' in result.response\""]


def error_code(plan):
    error = simulate(plan).outcome.error
    return error and error.code


@pytest.mark.parametrize(
    "test",
    [
        *ON_TEXT,
        "field: scan.level, equals: CRITICAL",
        "if: result.output.scan.level | default('') == 'CRITICAL'",
    ],
)
def test_a_join_sees_the_output_of_its_failed_branch(test):
    plan = f"""
        - {{id: scan, async: true, run: '{CRITICAL}'}}
        - action: join
          depends_on: scan
          failure_mode: continue_on_error
          on_result: [{{{test}, action: abort_pipeline}}, {{always: true, action: continue}}]
    """
    assert error_code(plan) == "ABORTED"


@pytest.mark.parametrize("test", ON_TEXT)
@pytest.mark.parametrize(
    "step",
    [
        f"run: '{CRITICAL}', tolerate: 1",
        f"for_each: [1], run: '{CRITICAL}', tolerate: all",
        f"parallel: [{{run: '{CRITICAL}'}}], tolerate: all",
        f"parallel: [{{parallel: [{{run: '{CRITICAL}', tolerate: 1}}]}}]",
        f"for_each: [1], steps: [{{run: '{CRITICAL}'}}], tolerate: all",
    ],
)
def test_tolerating_the_failure_does_not_hide_its_output(step, test):
    assert error_code(f"[{{{step}, on_result: [{{{test}, action: abort_pipeline}}]}}]") == "ABORTED"


def test_a_list_sees_a_failed_step_that_is_not_its_last():
    plan = f"[{{steps: [{{run: '{CRITICAL}', tolerate: 1}}, {{run: 1}}], on_result: [{{contains: CRITICAL, action: abort_pipeline}}]}}]"
    assert error_code(plan) == "ABORTED"


@pytest.mark.parametrize(
    "rules",
    [
        "{always: true, action: abort_pipeline}",
        "{if: result.status == 'failed', action: abort_pipeline}",
        "{contains: other, action: abort_pipeline}",
        "{if: result.output.absent == 1, action: abort_pipeline}",
        "{contains: level, action: continue}, {contains: CRITICAL, action: abort_pipeline}",
    ],
)
def test_other_rules_leave_a_tolerated_failure_alone(rules):
    assert error_code(f"[{{run: '{CRITICAL}', tolerate: 1, on_result: [{rules}]}}]") is None


def test_a_continue_rule_does_not_accept_a_failed_job():
    assert (
        error_code(
            f"[{{run: '{CRITICAL}', on_result: [{{contains: CRITICAL, action: continue}}]}}]"
        )
        == "EXIT_CODE"
    )


def test_an_error_in_the_message_does_not_turn_the_abort_into_a_tolerated_failure():
    rule = "{contains: x, action: abort_pipeline, message: '{{ result.output.absent }}'}"
    assert error_code(f"[{{run: 1 say x, tolerate: 1, on_result: [{rule}]}}]") == "ABORTED"
