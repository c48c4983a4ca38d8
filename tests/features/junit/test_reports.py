"""The shapes of report that tools write, and the items that their cases belong to."""

import pytest

from ci_parallel.core.results import Item
from ci_parallel.features.junit import parsing
from ci_parallel.features.junit.locating import locate


def parsed(text):
    return parsing.parse_report(text if isinstance(text, bytes) else text.encode(), lambda: None)


def cases(text):
    return [entry.case for entry in parsed(text)]


def located(text, values, root="/work"):
    return locate(parsed(text), Item(0, values, weights=[1] * len(values)), root, root)


@pytest.mark.parametrize(
    ("attributes", "values", "position"),
    [
        # pytest: plain, with a root in a subdirectory, by directory, and after an import error.
        ('classname="tests.test_a.TestB"', ["tests/test_ab.py", "tests/test_a.py"], 1),
        ('classname="tests.test_a"', ["api/tests/test_a.py", "api/other/test_a.py"], 0),
        ('classname="tests.unit.test_a"', ["tests/e2e", "tests/unit/"], 1),
        ('classname="" name="tests.test_a"', ["tests/test_b.py", "./tests/test_a.py"], 1),
        ('classname="tests.test_a"', ["one/tests/test_a.py", "two/tests/test_a.py"], None),
        # jest-junit, with and without `addFileAttribute`.
        ('classname="adds" file="/work/src/a.test.ts"', ["src/a.test.js", "src/a.test.ts"], 1),
        ('classname="sum adds"', ["src/sum.test.js", 7], None),
        # gotestsum.
        ('classname="example.com/m/pkg/db"', ["./pkg", "./pkg/db"], 1),
        # Surefire.
        ('classname="org.x.ATest$Inner"', ["BTest", "src/test/java/org/x/ATest.java"], 1),
        ('classname="org.x.ATest"', ["org.x.BTest", "ATest"], 1),
    ],
)
def test_a_case_is_matched_with_its_item(attributes, values, position):
    (case,) = located(f"<testsuite><testcase {attributes}/></testsuite>", values).cases
    assert case.item == position


@pytest.mark.parametrize("attribute", ["name", "file"])
def test_a_suite_may_name_the_file(attribute):
    suite = f'<testsuite {attribute}="b.js"><testcase classname="x" time="2"/></testsuite>'
    assert located(f"<testsuites>{suite}</testsuites>", ["a.js", "b.js"]).item_ms == (0, 2000)


def test_the_time_of_unmatched_cases_goes_to_the_items_without_cases():
    text = '<testsuite><testcase file="a" time="1"/><testcase name="?" time="4"/></testsuite>'
    assert located(text, ["a", "b", "c"]).item_ms == (1000, 2000, 2000)


@pytest.mark.parametrize(
    ("time", "milliseconds"),
    [("0,5", 500), ("1,234.5", 1_234_500), ("nan", 0), ("-1", 0), ("1e99", 0), ("", 0)],
)
def test_times(time, milliseconds):
    (case,) = cases(f'<testsuites><testcase name="a" time="{time}"/></testsuites>')
    assert case.duration_ms == milliseconds


@pytest.mark.parametrize(
    ("text", "has_failure"),
    [
        ('<testsuite failures="1"><testcase name="a"/></testsuite>', True),
        ('<testsuite><testcase name="a"/><error message="no database"/></testsuite>', True),
        (f"<testsuite><testcase>{'<rerunError/>' * 50}<error/></testcase></testsuite>", True),
        ('<testsuite failures="1"><testcase><flakyFailure/></testcase></testsuite>', False),
        ("<testsuite><testcase><skipped/></testcase></testsuite>", False),
    ],
)
def test_what_counts_as_a_failure(text, has_failure):
    assert any(case.failure for case in cases(text)) is has_failure


def test_a_failed_test_whose_teardown_fails_too_is_one_case():
    twice = '<testcase name="a"><failure/></testcase><testcase name="a"><error/></testcase>'
    (case,) = cases(f"<testsuite>{twice}</testsuite>")
    assert [part.tag for part in case.parts] == ["failure", "error"]


@pytest.mark.parametrize(
    "data",
    [
        b'<testsuite><testcase name="\x1b[31mc\0af&#27;[0m&#1;&#xe9;#x1B[0m"/></testsuite>',
        '<testsuite><testcase name="café"/></testsuite>'.encode("utf-16"),
        b'<?xml version="1.0" encoding="latin1"?><testsuite><testcase name="caf\xe9"/></testsuite>',
    ],
)
def test_encodings_and_control_characters(data):
    assert cases(data)[0].name == "café"


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("", "it is empty"),
        ("<testsuite><testcase", "not valid XML"),
        ("<html/>", "neither <testsuites> nor"),
        ('<!DOCTYPE a [<!ENTITY b "c">]><testsuite>&b;</testsuite>', "DOCTYPE"),
        ("<testsuite>" * 200, "nested more than"),
        ("<testsuite>" + '<testcase line="1"/>' * 4 + "</testsuite>", "more than 3 test cases"),
    ],
)
def test_what_is_no_report_is_rejected(text, why, monkeypatch):
    monkeypatch.setattr(parsing, "MOST_CASES", 3)
    with pytest.raises(ValueError, match=why):
        parsed(text)
