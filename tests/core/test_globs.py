import pytest

from ci_parallel.core.errors import StepError
from ci_parallel.core.globs import PathPatterns, escape, expand_braces


@pytest.mark.parametrize(
    ("pattern", "expanded"),
    [
        ("a{,.b}", {"a", "a.b"}),
        ("{1..3}", {"{1..3}"}),
        ("${a,b}", {"$a", "$b"}),
        ("\\{a,b\\}", {"\\a", "\\b\\"}),
    ],
)
def test_only_braces_with_commas_are_special(pattern, expanded):
    assert expand_braces(pattern) == expanded


@pytest.mark.parametrize(
    "pattern", ["{a,b}" * 16 + "x" * 100_000, "{a," * 3000 + "}" * 3000], ids=["large", "deep"]
)
def test_braces_past_a_limit_are_rejected(pattern):
    with pytest.raises(StepError, match="too many patterns"):
        expand_braces(pattern)


@pytest.mark.parametrize(
    ("pattern", "path", "is_covered"),
    [
        ("a\\*", "a\\b", True),
        ("@(a|b)*", "a", False),
        ("[^a]", "b", True),
        ("[[:digit:]]", "1", True),
        ("*/[id]/*", ".app/[id]/.a\nb", True),
        (escape("[id]") + "*", "i", False),
        (escape("*") + "?", "ab", False),
        (escape("*", keeps_stars=True), "ab", True),
        # With backtracking, these would not end.
        ("*a" * 30 + "b", "a" * 200, False),
        ("**/a/" * 30 + "b", "a/" * 100 + "c", False),
    ],
)
def test_what_a_pattern_covers(pattern, path, is_covered):
    assert PathPatterns([pattern]).covers(path) == is_covered


def test_a_filter_matches_its_own_spelling_with_braces():
    assert PathPatterns.as_filter(["{a,b}"]).covers("{a,b}/c")
    others = PathPatterns.as_filter(["!{a,b}"])
    assert list(filter(others.covers, ["a", "{a,b}", "c"])) == ["c"]
