"""Neither an accident nor a hostile value can fill the memory or hold up the event loop."""

import time

import pytest

from ci_parallel.core.errors import TemplateError
from ci_parallel.templates import filters
from ci_parallel.templates.expressions import parse_expression

NAMES = {"big": "ab " * 400_000, "rows": [{"n": n} for n in range(100_000)]}


def evaluate(source):
    return parse_expression(source).evaluate(NAMES)


@pytest.mark.parametrize(
    "source",
    [
        "((9 ** 1000) ** 1000) ** 1000",
        "(9 ** 1000) ** 10",
        "9 ** 15000 * 9 ** 15000",
        "10**10 * 'a'",
        "(1, 2) * 10**9",
        "'a'.encode() * 10**10",
        "[[0] * 10**5] * 10**5",
        "[big] * 10**4",
        "[{'a': big}] * 10**4",
        "[range(10**5)] * 10**5",
        "'a'.ljust(10**9)",
        "'a'.rjust(10**9, '-')",
        "'a'.center(10**9)",
        "'a'.zfill(10**9)",
        "('a' | attr('zfill'))(10**9)",
        "'a' | center(width=10**9)",
        "'%1000000000s' % 'a'",
        "'%.1000000000f' % 1",
        "'%*s' % (10**9, 'a')",
        "'%1000000000s' | format('a')",
        "('%(a)s' * 10**4) % {'a': big}",
        "'{:1000000000}'.format('a')",
        "'{:{}}'.format('a', 10**9)",
        "'{a:>1000000000}'.format_map({'a': 1})",
        "('{0}' * 10**4).format(big)",
        "'a\\nb' | indent(10**9)",
        "('a\\n' * 10**4) | indent(big)",
        "big | replace('a', big)",
        "big | replace(old='', new=big)",
        "big.replace('a', big)",
        "range(10**4) | join(big)",
        "big.join(range(10**4))",
        " ~ ".join(["big"] * 100),
        "[1] | slice(10**9)",
        "rows | map(attribute='x', default=big) | join",
        "rows | map(attribute='x', default=big)",
        "([0] * 10**4) | map('default', big, true)",
        "range(10**9)",
        "range(10**30)",
        "range(10**5) | map('center', 10**6)",
        "'\\\\'" + " | tojson" * 40,
    ],
    ids=lambda source: source[:40],
)
def test_a_huge_value_is_an_error(source, monkeypatch):
    monkeypatch.setattr(
        time, "thread_time", lambda: 0.0
    )  # else a slow machine runs out of time first
    with pytest.raises(TemplateError, match="too large"):
        evaluate(source)


@pytest.mark.parametrize(
    "source",
    [
        "range(10**4) | select('in', rows[:10**4] + [big])",
        "([[0] * 100] * 10**4) | sum(start=[])",
        "('a' * 10**7) | wordwrap",
        "('(' * 10**5) | urlize",
        "('<a>' * 10**6) | striptags",
    ],
)
def test_slow_work_is_an_error(source, monkeypatch):
    monkeypatch.setattr(filters, "SECONDS", 0.2)
    monkeypatch.setattr(filters, "SECONDS_PER_ELEMENT", 0)
    with pytest.raises(TemplateError, match="takes too long"):
        evaluate(source)


@pytest.mark.parametrize(
    ("source", "value"),
    [
        ("2 ** 1024 % 7", 2),
        ("1 ** 1000000 + 2 ** -1", 1.5),
        ("'7'.zfill(3) ~ 'a'.ljust(2, '.') ~ 'b' | center(3)", "007a. b "),
        ("'%03d %-3s|%*d %.1f%%' % (7, 'a', 2, 1, 0.25)", "007 a  | 1 0.2%"),
        ("'{0:>3}{n:03d}{0[0]}'.format('ab', n=7)", " ab007a"),
        ("'a\\nb' | indent(2, first=true)", "  a\n  b"),
        ("'a b c' | wordwrap(3)", "a b\nc"),
        ("'<b>a</b>' | striptags | title", "A"),
        ("range(3) | batch(2, 0)", [[0, 1], [2, 0]]),
        ("range(3) | batch(10**9)", [[0, 1, 2]]),
        ("range(3) | slice(2)", [[0, 1], [2]]),
        ("[[1], [2]] | sum(start=[])", [1, 2]),
        ("'a/b/c'.rsplit('/', 1)", ["a/b", "c"]),
        ("big | replace('a', big, 1) | length", 2_399_999),
        ("big.split() | unique", ["ab"]),
        ("rows | map(attribute='n') | select('odd') | map('string') | join(',') | length", 294_444),
    ],
)
def test_ordinary_work_is_done(source, value):
    assert evaluate(source) == value


def test_each_evaluation_has_its_own_allowance():
    assert [evaluate("('a' * 5 * 10**7) | length") for _ in range(2)] == [5 * 10**7] * 2


def test_the_job_fails_with_a_template_error(project):
    ran = project.run("- run: echo {{ 'a'.ljust(10**9) }}")
    assert ran.error.startswith("TEMPLATE_ERROR: {{ 'a'.ljust(10**9) }}: the result is too large")


def test_a_range_may_have_100_000_numbers():
    assert evaluate("range(100000) | length") == 100_000
