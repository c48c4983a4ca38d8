"""A string is never silently taken for a boolean or a number, nor a missing name for false."""

import pytest

from ci_parallel.core.errors import TemplateError
from ci_parallel.templates.expressions import parse_expression

NAMES = {
    "off": "false",
    "on": "true",
    "flag": True,
    "count": "10",
    "versions": [3.9, "3.10"],
    "rows": [{"enabled": "true", "size": "1"}, {"enabled": "False", "size": "2"}],
    "reply": {},
}


def holds(source):
    return parse_expression(source).holds(NAMES)


@pytest.mark.parametrize("text", ["false", "False", " FALSE\n", "0", "no", "off", "null", "[]"])
def test_a_condition_that_spells_false(text):
    with pytest.raises(TemplateError, match="would count as true"):
        parse_expression("value").holds({"value": text})


@pytest.mark.parametrize(
    ("source", "said"),
    [
        *(
            (source, "would count as true")
            for source in (
                "not off",
                "off and true",
                "true and off",
                "off or false",
                "(off or false) and true",
                "1 if off else 2",
                "rows | selectattr('enabled')",
                "rows | rejectattr('enabled')",
                "[on, off] | select",
            )
        ),
        *(
            (source, "never equals a boolean")
            for source in (
                "flag == 'true'",
                "flag != 'False'",
                "true == on",
                "on is true",
                "off is not false",
                "on is sameas true",
                "flag in ['yes', 'true']",
                "rows | selectattr('enabled', '==', true)",
            )
        ),
        *(
            (source, "never equals a number")
            for source in (
                "count == 0",
                "count != 10",
                "'10.0' == 10",
                "versions[1] == 3.10",
                "count not in [1, 2]",
                "count in range(20)",
                "10 in {'10': 1}",
                "rows | selectattr('size', 'in', [1])",
            )
        ),
        ("count > 9", "convert the string"),
        ("1 < 2 < count", "convert the string"),
        ("count > '9'", "ordered by their characters"),
        *(
            (source, "is not a number")
            for source in (
                "'1,204' | int",
                "'' | int",
                "null | int",
                "[] | float",
                "'85%' | float",
                "'inf' | int",
                "['1', 'x'] | map('int')",
            )
        ),
        *(
            (source, "'ok' is not defined")
            for source in (
                "reply.ok is not false",
                "reply.ok is string",
                "reply.ok is not mapping",
                "1 is sameas reply.ok",
                "reply.ok not in []",
                "reply.ok | items",
                "[reply] | rejectattr('ok', 'false')",
            )
        ),
    ],
)
def test_a_mistake_is_an_error(source, said):
    with pytest.raises(TemplateError, match=said):
        holds(source)


@pytest.mark.parametrize(
    "source",
    [
        "on",
        "off == 'false'",
        "not (off | fromjson)",
        "('0' or 'none') == '0'",
        "['0', '', 'no'] | select == ['0', 'no']",
        "versions | select('==', '3.10') == ['3.10']",
        "versions[1] != 3.9",
        "'main' != 1",
        "false not in [true, 'true']",
        "'a' < 'b' and '1' < '2' and 1 < 2 <= 2",
        "'b' in 'abc' and 'x' not in {'a': 1}",
        "count | int > 9",
        "' 12\n' | int == 12 and '1.9' | int == 1 and 'ff' | int(base=16) == 255",
        "'x' | int(0) == 0 and 'x' | float(default=1.5) == 1.5 and 'x' | int(null) is none",
        "reply.ok is undefined and reply.ok is not defined",
        "reply.ok | default(true) is true",
        "not (reply.ok is defined and reply.ok is true)",
        "[reply] | selectattr('ok', 'defined') == []",
        "(1 if false) | default(2) == 2",
    ],
)
def test_what_is_meant_still_holds(source):
    assert holds(source)
