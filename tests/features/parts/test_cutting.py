"""Where a text is cut."""

import re
from statistics import mean

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ci_parallel.features.parts.cutting import cut
from tests.support.documents import PAGES

WORDS = st.text("abc é", min_size=1, max_size=60).map(lambda text: f"w{text}w")
LINES = st.lists(WORDS, min_size=1, max_size=6)


def indented(text, first, rest):
    return first + text.replace("\n", f"\n{rest}")


FENCES = st.builds(
    lambda mark, lines: "\n".join([f"{mark}sh", "# FENCE", "", *lines, "", "- END", mark]),
    st.sampled_from(["```", "~~~~"]),
    LINES,
)
TABLES = LINES.map(lambda rows: "\n".join(["| TABLE | b |", "|---|---|", *rows, "| END | d |"]))
WHOLE = FENCES | TABLES
BLOCKS = st.one_of(
    WHOLE,
    LINES.map("\n".join),
    st.builds("{} {}".format, st.sampled_from(["#", "##", "####"]), WORDS),
    LINES.map(lambda items: "\n".join(f"- {item}" for item in items)),
    WHOLE.map(lambda block: indented(f"item\n\n{block}", "1. ", "   ")),
    WHOLE.map(lambda block: indented(block, "> ", "> ")),
    WHOLE.map(lambda block: "!!! note\n\n" + indented(block, "    ", "    ")),
    FENCES.map("<details>\n<summary>More</summary>\n{}\n</details>".format),
    FENCES.map(lambda block: indented(f"<Tab>\nRun:\n{block}\n</Tab>", "- ", "  ")),
    LINES.map("\n\n".join).map("<div>\n<pre><code>FRONT\n\n{}\nEND</code></pre>".format),
    LINES.map("\n\n".join).map("<table><tr><td>TABLE\n\n{}\n\n</td>END</tr></table>".format),
    LINES.map("\n\n".join).map("<script>FRONT\n{}\nEND</script>".format),
    st.just("[link]: https://example.com"),
)
DOCUMENTS = st.builds(
    lambda start, blocks, gap, end, ending: (start + gap.join(blocks) + end).replace("\n", ending),
    st.sampled_from(
        ["", "\n", "\ufeff", "---\nFRONT: 1\n\n# x\n" + "k: v\n" * 30 + "END: 1\n---\n"]
    ),
    st.lists(BLOCKS, max_size=12),
    st.sampled_from(["\n\n", "\n \n\n"]),
    st.sampled_from(["", "\n", "\n\n "]),
    st.sampled_from(["\n", "\r\n", "\r"]),
)
ANY_TEXT = st.text(st.sampled_from("ab #`|->\t\r\n\n\f\0\u2028\ufeff"), max_size=400)
LIMITS = st.integers(5, 300)


def joined(parts, joints):
    text = "".join(map("".join, zip(joints.separators, [*parts, ""], strict=True)))
    return text.replace("\n", "\r\n") if joints.has_crlf else text


def parts_of(text, most=100, *, is_markdown=True):
    return cut(text, most, is_markdown=is_markdown)[0]


@given(DOCUMENTS | ANY_TEXT, LIMITS, st.booleans())
def test_the_parts_give_the_text_again_and_none_is_blank(text, most, is_markdown):
    parts, joints = cut(text, most, is_markdown=is_markdown)
    assert joined(parts, joints) == text
    assert all(part and part == part.rstrip().lstrip("\r\n") for part in parts)
    assert not "".join(joints.separators).removeprefix("\ufeff").strip()


@given(DOCUMENTS, LIMITS)
def test_no_fence_table_or_front_matter_is_cut_and_only_those_are_too_long(text, most):
    for part in parts_of(text, most):
        starts = len(re.findall("FENCE|TABLE|FRONT", part))
        assert starts == part.count("END")
        assert len(re.findall("```|~~~~", part)) == 2 * part.count("FENCE")
        assert len(part) <= most or starts == 1 or not re.search("[\r\n]", part)


@given(ANY_TEXT, LIMITS)
def test_other_text_is_too_long_only_in_a_single_line(text, most):
    for part in parts_of(text, most, is_markdown=False):
        assert len(part) <= most or not re.search("[\r\n]", part)


def test_a_block_that_fits_is_never_cut_and_a_heading_stays_with_it():
    sections = [f"## {name}\n\n{name * 30}\n{name * 30}" for name in "abcdefgh"]
    assert parts_of("\n\n".join(sections)) == sections


def test_a_fence_that_is_too_long_is_a_part_of_its_own():
    fence = "```\n" + "code\n\n" * 50 + "```"
    assert parts_of(f"a\n\nb\n\n{fence}\n\nc\n\nd\n") == ["a\n\nb", fence, "c\n\nd"]


def test_an_element_that_is_never_closed_does_not_keep_the_rest_whole():
    assert max(map(len, parts_of("<table>\n\n" + "some text\n\n" * 50))) <= 100


def test_a_long_list_is_cut_between_items():
    parts = parts_of("".join(f"- item {number}\n  goes on\n" for number in range(40)))
    assert all(part.startswith("- item") and part.endswith("goes on") for part in parts)
    assert 25 <= min(map(len, parts)) <= max(map(len, parts)) <= 100


def test_a_long_paragraph_is_cut_between_lines():
    assert parts_of(f"{'a' * 60}\n{'b' * 60}\n{'c' * 160}") == ["a" * 60, "b" * 60, "c" * 160]


@pytest.mark.parametrize("most", [2000, 8000])
def test_a_new_paragraph_in_the_manual_changes_few_parts(most):
    paragraph, changed = "A new paragraph, of the usual length. " * 11, []
    for text in (page.read_text("utf-8") for page in PAGES):
        before = set(parts_of(text, most))
        places = [match.end() for match in re.finditer(r"\.\n\n(?=[A-Z#])", text)]
        for place in places:
            after = parts_of(f"{text[:place]}{paragraph}\n\n{text[place:]}", most)
            changed.append(len(set(after) - before))
    assert len(changed) > 30
    assert 1 <= mean(changed) <= 1.5
