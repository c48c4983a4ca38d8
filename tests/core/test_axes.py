"""`by_axis` and the table of a matrix."""

import pytest

from tests.support.github import Step
from tests.support.server import completion

MATRIX = {"model": ["small", "large"], "case": {"range": 20}, "os": ["linux"]}
CASES = {
    "id": "cases",
    "for_each": {"matrix": MATRIX},
    "tolerate": "all",
    "runner": "{{ item.model }}",
    "prompt": "{{ item.case }}",
    "assert": "result.response == 'right'",
}


@pytest.fixture
def plan(serve):
    def answer(seen):
        return completion(
            "wrong" if seen.json["model"] == "s" and int(seen.prompt) % 2 else "right"
        )

    url = serve(answer).url
    runners = {
        "small": {"type": "openai", "url": url, "model": "s"},
        "large": {"type": "openai", "url": url, "model": "l", "price": {"input": 1e3, "output": 0}},
    }
    return lambda *steps: {"runners": runners, "steps": list(steps)}


def figures(loop, axis, *names):
    return {value: tuple(map(row.get, names)) for value, row in loop["by_axis"][axis].items()}


def test_each_value_of_a_short_axis_has_its_figures_and_a_gate_reads_them(project, plan):
    gates = [
        {"id": name, "assert": f"step.cases.by_axis.model.{name}.pass_rate >= 0.8"}
        for name in ("large", "small")
    ]
    ran = project.run(plan(CASES, *gates))
    assert (ran["large"]["status"], ran["small"]["status"]) == ("completed", "failed")
    assert list(ran["cases"]["by_axis"]) == ["model", "os"]
    assert figures(ran["cases"], "model", "passed", "total", "tokens", "cost_usd") == {
        "small": (10, 20, 200, None),
        "large": (20, 20, 200, 0.14),
    }
    assert figures(ran["cases"], "os", "cost_usd") == {"linux": (None,)}
    rows = [line.split() for line in ran.stderr.splitlines() if "% (" in line]
    assert [(row[1], row[2], row[-1]) for row in rows] == [
        ("small", "50%", "tokens"),
        ("large", "100%", "$0.1400"),
    ]


def test_the_summary_has_the_table(project, plan):
    summary = Step(project, {"plan": plan(CASES)}).summary
    assert "| `model` | `small` | 50% (10 of 20) |" in summary
    assert "`linux`" not in summary.partition("by axis")[2].partition("| Step |")[0]


def test_a_merge_and_a_resumed_run_give_the_figures_of_the_whole(project, plan):
    project.write("plan.yml", plan({**CASES, "shard": True}))
    for number in (1, 2):
        project.cli("run", "plan.yml", "--shard", f"{number}/2", "--output-dir", f"shards/{number}")
    merged = project.cli("merge", "plan.yml", "shards").only
    assert figures(merged, "model", "pass_rate") == {"small": (0.5,), "large": (1,)}
    assert project.cli("run", "plan.yml", "--resume", "shards").only["by_axis"] == merged["by_axis"]


def test_a_cancelled_item_has_not_passed_and_a_skipped_one_does_not_count(project):
    loop = {
        "for_each": {"matrix": {"python": ["3.10", "3.11", "3.12"], "n": [1, 2]}},
        "max_parallel": 1,
        "if": "item.python != '3.10'",
        "steps": ["sleep 0.1", "test {{ item.n }} = 1"],
    }
    ran = project.run([loop])
    assert figures(ran.only, "python", "passed", "cancelled", "pass_rate") == {
        "3.10": (0, 0, None),
        "3.11": (1, 0, 0.5),
        "3.12": (0, 2, 0),
    }
    assert ran.only["by_axis"]["python"]["3.11"]["median_ms"] >= 100
    assert "0% (0 of 2), 2 cancelled" in ran.stderr


def test_an_item_with_a_tolerated_failure_within_it_has_not_passed(project):
    steps = [{"run": "test {{ item.x }} = a", "tolerate": "all"}]
    ran = project.run([{"id": "m", "for_each": {"matrix": {"x": ["a", "b"]}}, "steps": steps}])
    assert figures(ran["m"], "x", "pass_rate") == {"a": (1,), "b": (0,)}


def test_a_mapping_is_known_by_its_name_and_include_alone_has_axes(project):
    rows = [{"db": {"name": "pg", "port": 1}}, {"db": {"name": "my", "port": 2}, "tag": ["a"]}]
    ran = project.run([{"for_each": {"matrix": {"include": rows}}, "run": "true"}])
    names = {axis: list(values) for axis, values in ran.only["by_axis"].items()}
    assert names == {"db": ["pg", "my"], "tag": ['["a"]']}


def test_a_secret_among_the_values_is_masked(project):
    loop = {"for_each": {"matrix": {"key": "{{ [env.API_TOKEN, 'b'] }}"}}, "run": "true"}
    ran = project.run([loop], env={"API_TOKEN": "Zk8vq2Lw9xTb4RmA"})
    assert (list(ran.only["by_axis"]["key"]), "Zk8vq2" in ran.stderr) == (["***", "b"], False)


def test_only_a_matrix_has_it(project):
    ran = project.run([{"id": "a", "for_each": [1], "run": "true"}, {"assert": "step.a.by_axis"}])
    assert (ran.code, "has no 'by_axis'" in ran.stderr) == (2, True)
