"""What is past a limit is rejected, and the short cuts for large runs change no result."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ci_parallel.core import values
from ci_parallel.core.bounds import MAX_ITEMS, MAX_TEXT_BYTES, MAX_VALUES, MIB
from ci_parallel.core.errors import StepError
from ci_parallel.core.globs import PathPatterns
from ci_parallel.features.review.diffs import _offsets_of
from ci_parallel.system.tree import Tree
from tests.support.caching import executed, job
from tests.support.server import status

MANY = MAX_VALUES + 1
LONG_JSON = ["a" * 1000] * 5000


@pytest.mark.parametrize(
    ("name", "start", "unit", "count", "units"),
    [
        ("items.txt", b"", b"a\n", MANY, "lines"),
        ("items.txt", b"", b"a\r", MANY, "lines"),
        ("items.json", b"[", b"0,", MANY, "keys and values"),
        ("items.jsonl", b"", b"[0,0,0,0,0,0]\n", MAX_ITEMS, "keys and values"),
        ("items.jsonl", b"", b"0\n", MAX_ITEMS + 1, "items"),
        ("items.csv", b"", b"a,", MANY, "cells"),
        ("items.csv", b"name\n", b"a\n", 2 * MAX_ITEMS, "rows"),
    ],
)
def test_an_item_file_past_a_limit_is_rejected(project, name, start, unit, count, units):
    project.write(name, start + unit * count)
    error = project.run([{"for_each": {"file": name}, "run": "true"}]).error
    assert error.startswith(f"TOO_LARGE: cannot read items from {name}")
    assert f",000 {units}, which is the limit" in error


@pytest.mark.parametrize(
    ("expression", "unit"),
    [("lines", b"a\n"), ("lines", b"a\0"), ("response | fromjson", b"[0],")],
)
def test_a_template_cannot_make_too_many_values(project, expression, unit):
    project.write("data", unit * (MANY + 1))
    loop = {"for_each": f"{{{{ step.a.{expression} }}}}", "run": "true"}
    assert "more than 5,000,000" in project.run([{"id": "a", "run": "cat data"}, loop]).error


def test_a_reply_with_too_many_values_fails_only_the_step_that_reads_it(project, serve):
    server = serve(lambda seen: status(200, "[" + "0," * MANY + "0]"))
    loop = {"for_each": "{{ step.a.output }}", "run": "true"}
    ran = project.run([{"id": "a", "http": server.url}, loop])
    assert ran["a"]["status"] == "completed"
    assert ran.error.startswith("TOO_LARGE")


def test_output_that_is_too_long_to_read_is_not_null(project):
    source = {"id": "a", "run": f"echo [; head -c {MAX_TEXT_BYTES} /dev/zero; echo ]"}
    ran = project.run([source, {"run": "true", "if": "step.a.output is none"}])
    assert "past the 64 MiB that can be read whole" in ran.error


def test_marks_within_strings_are_not_counted(monkeypatch):
    monkeypatch.setattr(values, "MAX_VALUES", 4)
    values.check_json_size(json.dumps(['a,b:"[{,\\', ",,,,,", 3, 4]))
    values.check_table_size('a,b\n"1,2,"",3\n",4\n', ",")
    with pytest.raises(StepError):
        values.check_json_size(json.dumps(["\\", 2, 3, 4, 5]))
    with pytest.raises(StepError):
        values.check_table_size('a,b\n"1",2\n3,4', ",")


def test_nested_rounds_whose_counts_are_templates_are_rejected_too(project):
    step = {"run": "true", "rounds": "{{ 100 }}"}
    for count in ("{{ 11 }}", "{{ 10 }}"):
        step = {"steps": [step], "rounds": count}
    assert "could run a step 11,000 times" in project.run([step]).error


@pytest.mark.parametrize(
    ("text", "expected"),
    [(json.dumps(LONG_JSON), "5000"), (f"[a] {'a' * 5 * MIB} [b]", "0")],
    ids=["json", "log"],
)
def test_templates_read_long_output_also_when_it_is_reused(project, text, expected):
    project.write("data", text)
    count = {"id": "b", "run": "echo {{ (step.a.output or []) | length }}"}
    plan = [{"id": "a", "run": "cat data", "reuse": True}, count]
    assert project.run(plan)["b"]["response"] == expected
    ran = project.run(plan, "--resume", "ci-parallel-results")
    assert (ran["a"]["reused"], ran["b"]["response"]) == (True, expected)


@pytest.mark.parametrize("offset", [MIB - 4, MIB - 3, MIB - 1, MIB])
def test_a_marker_at_the_edge_of_a_chunk_is_found_once(tmp_path, offset):
    (tmp_path / "diff").write_bytes(b" " * offset + b"diff" + b" " * 10)
    with (tmp_path / "diff").open("rb") as file:
        assert list(_offsets_of(b"diff", file)) == [offset]


NAMES = ["a", "ab", "b.x", "[a]", ".a"]
GLOB_NAMES = [*NAMES, "*", "**", "a*", "*.x", "?b", "[ab]*", "[!a].x", "{a,b}*"]


@pytest.fixture(scope="module")
def deep_tree(tmp_path_factory):
    root = tmp_path_factory.mktemp("tree")
    for path in (root / a / b / c for a in NAMES for b in NAMES for c in NAMES):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    return root


@given(st.lists(st.lists(st.sampled_from(GLOB_NAMES), min_size=1, max_size=3), min_size=1))
def test_a_search_finds_what_a_test_of_every_path_would(deep_tree, globs):
    patterns = PathPatterns(["/".join(names) for names in globs])
    paths = sorted(str(path.relative_to(deep_tree)) for path in deep_tree.rglob("*"))
    covered = {glob: set(filter(glob.covers, paths)) for glob in patterns.globs}
    found = Tree(deep_tree, [], lambda: None).find(patterns, follows_links=True)
    assert {file.path for file in found} - {""} == set().union(*covered.values())
    for glob, own in covered.items():
        assert all(literal in path for literal in glob.literals for path in own)


@pytest.mark.parametrize("outputs", ["out/{{ item }}*", "out/*{{ item }}.txt", "**/*{{ item }}.*"])
def test_two_wildcards_that_cover_one_file_are_rejected(project, outputs):
    project.write("src/a", "1")
    step = job("mkdir -p out; echo > out/{{ item }}.txt", outputs=outputs, for_each=[1, 2, 11])
    error = project.run([{**step, "max_parallel": 1}]).error
    assert "out/11.txt is also an output of a[0]" in error


def test_a_change_reaches_the_last_of_many_cached_steps(project):
    plan = [job("true", f"{name}.in", [], id=name) for name in "abcde"]
    plan[1]["if"] = False
    plan[3]["async"] = True
    plan.append({"action": "join", "depends_on": ["d"]})
    for name in "abcde":
        project.write(f"{name}.in", "1")
    project.run(plan)
    for changed, misses in {"a": "acde", "b": "cde", "c": "cde", "d": "d"}.items():
        project.write(f"{changed}.in", "2")
        assert executed(project.run(plan)) == list(misses)


def test_variables_arrive_in_plan_order_along_many_chains(project):
    def export(name, value, *after):
        step = {"id": name, "run": f"echo $V; echo V={value} >> $GITHUB_ENV"}
        return {**step, "depends_on": list(after)} if after else step

    firsts = [export(f"a{number}", number) for number in range(70)]
    seconds = [export(f"b{number}", f"b{number}", f"a{number}") for number in range(70)]
    ran = project.run([{"parallel": [*firsts, *seconds, export("c", "", "b3", "a69", "b2")]}])
    responses = {name: step["response"] for name, step in ran.only["steps"].items()}
    assert [responses[f"b{number}"] for number in range(70)] == list(map(str, range(70)))
    assert responses["c"] == "b3"


def reports(project, last):
    """A loop in a directory that is large from the start. Its last item also runs `last`."""
    for number in range(101):
        project.write(f"r/old{number}.xml", "old")
    script = f"echo {{{{ item }}}} > r/{{{{ item }}}}.xml; [ {{{{ item }}}} != 3 ] || {last}"
    loop = {"id": "a", "for_each": {"range": 4}, "max_parallel": 1, "run": script}
    return {**loop, "artifacts": "r/*.xml"}


def test_a_large_directory_is_kept_as_it_is_when_the_loop_ends(project):
    ran = project.run([reports(project, "echo more >> r/0.xml"), {"run": "rm -r r"}])
    kept = {path.name: path.read_text() for path in (ran.directory / "artifacts/r").iterdir()}
    assert (ran.code, len(kept), kept["0.xml"], kept["3.xml"]) == (0, 105, "0\nmore\n", "3\n")
    assert "matches no file" not in ran.stderr


def test_a_file_that_is_replaced_in_a_large_directory_fails_the_run(project):
    ran = project.run([reports(project, "echo other > r/1.xml"), {"id": "b", "run": "true"}])
    assert ran.error.startswith("OUTPUT_ERROR: artifacts: a[1] has already kept other content")
    assert ran["b"]["status"] == "skipped"
    assert (ran.directory / "artifacts/r/1.xml").read_text() == "1\n"


def test_a_new_file_in_a_large_directory_is_kept_before_the_next_item_removes_it(project):
    ran = project.run([reports(project, "rm r/2.xml")])
    assert (ran.directory / "artifacts/r/2.xml").read_text() == "2\n"
