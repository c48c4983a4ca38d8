import pytest

from ci_parallel.core.errors import StepError
from tests.support.virtual import items_from, read_items, simulate

ROWS = [{"name": "Zoë", "price": "1,50"}, {"name": "b c", "price": "007"}]


def read(tmp_path, name, content):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return items_from(tmp_path, "file", name)


@pytest.mark.parametrize(
    "text",
    [
        'name,price\nZoë,"1,50"\nb c,007',
        'name, price\r\n\r\nZoë, "1,50"\r\n,\r\nb c , 007\r\n',
        "name;price\nZoë;1,50\nb c;007\n",
        "name\tprice\nZoë\t1,50\nb c\t007\n",
        '"name";"price"\r"Zoë";"1,50"\r"b c";"007"\r',
        "sep=;\nname;price\nZoë;1,50\nb c;007\n",
        'Price list\n\nname,price\nZoë,"1,50"\nb c,007\n',
        "Prices, May;;\n;;\nname;price;\nZoë;1,50;\nb c;007;\n",
        ',name,price\n,Zoë,"1,50"\n,b c,007\n',
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_table_as_people_save_it(tmp_path, text, encoding):
    assert read(tmp_path, "t.csv", text.encode(encoding)) == ROWS


@pytest.mark.parametrize(
    ("name", "content", "items"),
    [
        ("t.TSV", "a,b\tc\n1,2\t3\n", [{"a,b": "1,2", "c": "3"}]),
        ("t.csv", "url\nhttp://a/;b\nhttp://c\n", [{"url": "http://a/;b"}, {"url": "http://c"}]),
        ("t.csv", 'a,b\n"x\r\ny",\n', [{"a": "x\ny", "b": ""}]),
        ("t.csv", "a,b\n", []),
        ("t.csv", "a|b\n1|2\n", [{"a": "1", "b": "2"}]),
        ("t.csv", "a,b\nx,2\nTotal,2\n", [{"a": "x", "b": "2"}, {"a": "Total", "b": "2"}]),
        ("t.ndjson", "1\n[2]\n", [1, [2]]),
        ("t.txt", "\ufeffa b \r\n\r\n  \n3\x0c4\rc", ["a b", "3\x0c4", "c"]),
        ("t.json", '\ufeff[1, {"a": null}]', [1, {"a": None}]),
        ("t.jsonl", '{"a": "\u2028"}\r\n\r\n2\n', [{"a": "\u2028"}, 2]),
        ("t.yml", "- NO\n- {v: 3.10, n: 3}\n", ["NO", {"v": "3.10", "n": 3}]),
        ("t.yaml", "# none\n", []),
    ],
)
def test_other_files(tmp_path, name, content, items):
    assert read(tmp_path, name, content) == items


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("t.csv", "a,b;c\n1,2;3\n", "commas or by semicolons"),
        ("t.csv", "a,b\n1,2\n1,2,3\n", "line 3 has 3 cells"),
        ("t.csv", "a;b\n1;2\n3;4\nTotal: 2\n", "line 4 has 1 cells"),
        ("t.csv", "a,b\n1,2\na,b\n", "line 3 repeats the header"),
        ("t.csv", "a,a\n1,2\n", "'a' twice"),
        ("t.csv", "a,,b\n1,2,3\n", "no name"),
        ("t.csv", 'a,b\n"1,2\n', "quotes on line 2"),
        ("t.csv", "Title\n\nurl\nx\n", "could be a title"),
        ("t.csv", "a,b\nZoë,1\n".encode("cp1252"), "line 2 is not UTF-8"),
        ("t.txt", b"\0" * 9, "not a text file"),
        ("t.csv", "name,price\nsome\0thing,1\n", "line 2 has a NUL"),
        ("t.csv", "```csv\na,b\n1,2\n```\n", "code fence"),
        ("t.csv", "```csv\nurl\nx\n```\n", "code fence"),
        ("t.jsonl", '1\n{"a": NaN}\n', "line 2: NaN"),
        ("t.json", "[\nNaN]", "t.json: NaN"),
        ("t.xlsx", b"PK", "save it as CSV"),
        ("t.json", "{}\n{}", "must end in .jsonl"),
        ("t.json", '{"items": []}', "not a list"),
        ("t.jsonl", "1\n\n{", "line 3"),
        ("t.csv", "\n", "it is empty"),
        ("t.csv", "ask\nhello\nwell, hi\nyes, you\n", "line 3 could be a header"),
        ("t.json", "", "it is empty"),
        ("t.json", "```json\n[]\n```", "code fence"),
        ("t.json", "// note\n[]", "no comments"),
        ("t.json", "[1, ]", "last comma"),
        ("t.jsonl", "[\n1\n]", "must end in .json"),
        ("t.yml", "- a:\xa01", "no-break space"),
        ("t.yml", "```yaml\n- a\n```", "code fence"),
        ("t.yml", "- a\n\t- b", "line 2"),
    ],
)
def test_a_doubtful_file_is_refused_with_its_cause(tmp_path, name, content, said):
    with pytest.raises(StepError, match=said):
        read(tmp_path, name, content)


def test_globs_are_sorted_and_know_braces(tmp_path):
    (tmp_path / "d").mkdir()
    for name in ("b.md", "a.txt", "d/c.md", "e.py"):
        (tmp_path / name).touch()
    assert items_from(tmp_path, "glob", "**/*.{md,txt}") == ["a.txt", "b.md", "d/c.md"]


def test_a_matrix_includes_and_excludes_as_githubs_does(tmp_path):
    matrix = {
        "os": ["a", "b"],
        "v": [1, {"n": 2, "m": 3}],
        "exclude": [{"os": "b", "v": {"n": 2}}],
        "include": [{"x": 1}, {"os": "a", "x": 2}, {"os": "c"}, {"os": "c", "v": 1}],
    }
    assert items_from(tmp_path, "matrix", matrix) == [
        {"os": "a", "v": 1, "x": 2},
        {"os": "a", "v": {"n": 2, "m": 3}, "x": 2},
        {"os": "b", "v": 1, "x": 1},
        {"os": "c"},
        {"os": "c", "v": 1},
    ]
    assert items_from(tmp_path, "matrix", {"include": [{"a": 1}, {"b": 2}]}) == [{"a": 1}, {"b": 2}]


@pytest.mark.parametrize(
    ("kind", "argument", "said"),
    [
        ("list", "{{ 'abc' }}", "needs a list"),
        ("file", "absent.txt", "no such file"),
        ("range", "{{ -1 }}", "whole number"),
        ("range", "{{ 10000000000 }}", "past the limit"),
        ("matrix", {name: list(range(100)) for name in "abcd"}, "past the limit"),
        ("matrix", {"a": "{{ 1 }}"}, "must be a list"),
        ("matrix", {"include": [1]}, "must be a mapping"),
        ("matrix", {"a": [1], "exclude": [{"b": 1}]}, "not in it"),
    ],
)
def test_a_source_that_gives_no_items(tmp_path, kind, argument, said):
    with pytest.raises(StepError, match=said):
        read_items(tmp_path, argument if kind == "list" else {kind: argument})


def test_sources_take_templates(tmp_path):
    (tmp_path / "x.txt").write_text("p\nq")
    run = simulate(
        """
        inputs: {n: {default: 2}, ext: {default: txt}}
        steps:
          - {id: a, for_each: {range: "{{ inputs.n }}"}, run: "1 say {{ item }}"}
          - {id: b, for_each: {glob: "*.{{ inputs.ext }}"}, steps: [{for_each: {file: "{{ item }}"}, run: "1 say {{ item }}"}]}
          - {id: c, for_each: {matrix: {n: "{{ step.a.output }}", v: [3.10]}}, run: "1 say {{ item.n }}-{{ item.v }}"}
        """,
        workspace=tmp_path,
    )
    assert [run.output(key) for key in "abc"] == [["0", "1"], [["p", "q"]], ["0-3.10", "1-3.10"]]
