import pytest

from tests.support.virtual import simulate


@pytest.mark.parametrize(
    ("script", "flaky"),
    [("1", ()), ("1 fail / 1", ("a",)), ("1 fail", ()), ("1 429 / 1", ()), ("1 free / 1", ())],
)
def test_only_a_pass_after_a_failure_is_flaky(script, flaky):
    assert simulate(f"[{{id: a, retries: 2, run: {script}}}]").outcome.flaky == flaky


def test_a_later_round_is_not():
    run = simulate("[{rounds: 2, run: \"1 {{ 'ok' if round.index else 'fail' }}\"}]")
    assert (run.status, run.outcome.flaky) == ("completed", ())


@pytest.mark.parametrize(
    ("script", "value"), [("1", False), ("1 fail / 1", True), ("""'1 say {"flaky": 7}'""", False)]
)
def test_a_template_reads_it_whatever_the_output_has(script, value):
    plan = f"{{steps: [{{id: a, retries: 1, run: {script}}}], outputs: {{it: '{{{{ step.a.flaky }}}}'}}}}"
    assert simulate(plan).outcome.outputs == {"it": value}
