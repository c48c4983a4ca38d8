import pytest

from ci_parallel.loader.diagnostics import PlanError
from tests.support.virtual import load, read_items


@pytest.mark.parametrize(
    ("plan", "said"),
    [
        ("[{run: x, for_each: ['${{ x }}']}]", "1:23: only a workflow evaluates"),
        ("[{run: x, for_each: [{a: ['${{ x }}']}]}]", "only a workflow evaluates"),
        ("[{run: x, for_each: {matrix: {os: [a, '${{ x }}']}}}]", "only a workflow evaluates"),
        (
            "[{run: x, for_each: {matrix: {include: [{os: '${{ x }}'}]}}}]",
            "only a workflow evaluates",
        ),
        ("{inputs: {a: {default: '${{ x }}'}}, steps: [{run: x}]}", "only a workflow evaluates"),
        ("[{run: x, output_schema: {name: string}}]", "'name' is not a keyword"),
        (
            "[{run: x, output_schema: {file: s.json, type: object}}]",
            "only if `file` is its one key",
        ),
    ],
)
def test_text_that_would_be_taken_as_written_is_an_error(plan, said):
    with pytest.raises(PlanError, match=said):
        load(plan)


def test_values_that_are_clearly_meant_get_no_notice():
    assert load("[{run: x, for_each: [null, '~', '', false, {a: {b: 1}}]}]").notices == []


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ("[{flag: False}]", 'the string "False", not false'),
        ("{matrix: {os: [~]}}", 'the string "~", not null'),
    ],
)
def test_a_value_that_is_taken_as_written_gets_a_notice(source, said):
    (notice,) = load(f"[{{run: x, for_each: {source}}}]").notices
    assert said in notice.message


@pytest.mark.parametrize("written", ["", "~"])
def test_an_item_file_keeps_a_null_like_value_as_a_string_and_says_so(tmp_path, written):
    (tmp_path / "i.yml").write_text(f"- note: null\n- note: {written}\n")
    items = read_items(tmp_path, {"file": "i.yml"})
    assert items.values == [{"note": None}, {"note": written}]
    assert items.notice.startswith("i.yml:2:")
    assert f'is the string "{written}", not null' in items.notice
