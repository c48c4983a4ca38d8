"""Item files that other programs write, and that would read as the wrong items."""

import pytest

CSV = '"","name"\n"1","a"\n"2","b"\n'


@pytest.mark.parametrize(
    ("name", "before", "step", "after"),
    [
        ("t.csv", '"name"\n"1","a"\n"2","b"\n', "use write.csv", CSV),
        ("t.csv", "\nname\n----\na\nb\n", "Export-Csv", '"name"\n"a"\n"b"\n'),
        ("t.csv", "n\n1,5\n2,5\n", "sep=;", "sep=;\nn\n1,5\n2,5\n"),
        ("t.csv", "name,n\na,1\nb,2\nTotal,3\n", "remove it", "name,n\na,1\nb,2\n"),
        ("t.csv", "url,\na,check\nb,\n", "name every column", "url,note\na,check\nb,\n"),
        ("t.csv", "Report,2026\n,\nid,a\n1,2\n3,4\n", "remove the title", "id,a\n1,2\n3,4\n"),
        ("t.jsonl", '{"n":{"0":1,"1":2}}', "lines=True", '{"n":1}\n{"n":2}\n'),
    ],
)
def test_the_error_says_how_to_write_the_file(project, name, before, step, after):
    plan = [{"for_each": {"file": name}, "run": "true"}]
    project.write(name, before.encode())
    ran = project.run(plan)
    assert (ran.code > 0, step in ran.stderr) == (True, True), ran
    project.write(name, after)
    ran = project.run(plan)
    assert (ran.code, len(ran.only["results"])) == (0, 2)
