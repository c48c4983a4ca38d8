"""Item files with the bytes that pandas, R, PowerShell and Excel write."""

import pytest

from ci_parallel.features.items.files import read_items

BOTH = [{"name": "Café", "n": "1"}, {"name": "b", "n": "2"}]
NAMES = [{"name": "Café"}, {"name": "b"}]
TYPE = "#TYPE Selected.System.Management.Automation.PSCustomObject\r\n"
BY_COLUMN = '{"name":{"0":"Caf\\u00e9","1":"b"},"n":{"0":1,"1":2}}'


def read(tmp_path, name, text, encoding="utf-8"):
    (tmp_path / name).write_bytes(text.encode(encoding))
    return read_items(tmp_path / name, name).values


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text", "items"),
    [
        ("to_csv.csv", ",name,n\n0,Café,1\n1,b,2\n", BOTH),
        ("to_json.jsonl", '{"name":"Caf\\u00e9"}\n{"name":"b"}\n', NAMES),
        ("write.csv", '"","name","n"\n"1","Café",1\n"2","b",2\n', BOTH),
        ("write.csv2.csv", '"";"name";"n"\n"1";"Café";1\n"2";"b";2\n', BOTH),
        ("write.table.csv", '"name"\n"Café"\n"b"\n', NAMES),
        ("export.csv", f'{TYPE}"name","n"\r\n"Café","1"\r\n"b","2"\r\n', BOTH),
        ("export.csv", f'{TYPE}"name"\r\n"Café"\r\n"b"\r\n', NAMES),
        ("excel.csv", "name;n;\r\nCafé;1;\r\nb;2;\r\n;;\r\n", BOTH),
        ("commas.csv", 'sep=;\n"n"\n1,5\n2,5\n', [{"n": "1,5"}, {"n": "2,5"}]),
        ("title.csv", "Sales\n\nname,2024\na,1\n", [{"name": "a", "2024": "1"}]),
        ("words.txt", '"a" "b"\n"c" "d"\n', ['"a" "b"', '"c" "d"']),
    ],
)
def test_it_reads_like_a_clean_file(tmp_path, name, text, items, encoding):
    assert read(tmp_path, name, text, encoding) == items


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("t.json", BY_COLUMN, "by column, as pandas"),
        ("t.jsonl", BY_COLUMN, "by column, as pandas"),
        ("t.json", '{"name":"a"}\n{"name":"b"}\n', "must end in .jsonl"),
        ("t.json", '{\r\n  "name": "the only one"\r\n}', "ConvertTo-Json"),
        ("t.txt", '"name" "n"\n"1" "a" 1\n"2" "b" 2\n', "separated by spaces"),
        ("t.txt", '"name"\n"1" "a"\n"2" "b"\n', "separated by spaces"),
        ("t.csv", '"name" "n"\n"a" 1\n"b" 2\n', "separated by spaces"),
        ("t.tsv", '"name"\t"n"\n"1"\t"a"\t1\n"2"\t"b"\t2\n', "write.table"),
        ("t.tsv", '"name"\n"1"\t"a"\n"2"\t"b"\n', "row names"),
        ("t.tsv", "mpg\nMazda\t21\nFiat\t32.4\n", "row names"),
        ("t.csv", '"n"\n1,5\n2,5\n', "decimal commas"),
        ("t.csv", '"name","n"\n"say \\"hi\\"",1\n', "not as"),
        ("t.txt", "\r\nname\r\n----\r\na\r\nb\r\n\r\n", "PowerShell"),
        ("t.csv", "\nname n\n---- -\na    1\n", "PowerShell"),
        ("t.txt", "a\r\nb\r\nc\0\r\0\n\0d\0\r\0\n\0", "line 3 has a NUL.*UTF-16 appended"),
        ("t.txt", ".\0./a\0./b\0", "line 1 has NUL characters between"),
        ("t.csv", "name,n\na,1.5\nb,2\nTotal,3.5\n", "line 4 holds the totals"),
    ],
)
def test_the_error_names_the_cause(tmp_path, name, text, cause):
    with pytest.raises(ValueError, match=cause):
        read(tmp_path, name, text)


def test_a_row_that_is_only_named_total_is_an_item(tmp_path):
    items = read(tmp_path, "t.csv", "firm,sites\nShell,4\nBP,2\nTotal,3\n")
    assert items[-1] == {"firm": "Total", "sites": "3"}


def test_one_list_in_json_lines_gets_a_notice(tmp_path):
    (tmp_path / "t.jsonl").write_text('[{"name":"a"},{"name":"b"}]')
    items = read_items(tmp_path / "t.jsonl", "t.jsonl")
    assert (len(items.values), "end the name in .json" in items.notice) == (1, True)
