import json

import pytest

from ci_parallel.core.bounds import MAX_ITEMS
from ci_parallel.loader.settings import Assignment
from tests.support.virtual import simulate

OBJECT = "{type: object, required: [n], properties: {n: {type: integer}}}"


def test_each_kind_of_group_merges_in_its_own_way():
    run = simulate("""
        - {id: p, tolerate: 1, parallel: [{id: z, run: 2 say last}, {id: a, run: '1 say [1]'}, {id: f, run: 1 fail}]}
        - {id: l, for_each: [x, y], run: '1 say {{ item }}{{ loop.index }}of{{ loop.total }}'}
        - {id: s, steps: [{run: 1 say one}, {run: '1 say [2]'}]}
        - {id: skipped, steps: [{run: 1 say one}, {if: never, run: 1}]}
        - {id: empty, for_each: [], run: 1}
    """)
    assert list(run.output("p")) == ["z", "a", "f"]
    assert run.response("p") == "[z]:\nlast\n\n[a]:\n[1]\n\n[f]:\nit broke"
    assert (run.output("l"), run.response("l")) == (
        ["x0of2", "y1of2"],
        "[0]:\nx0of2\n\n[1]:\ny1of2",
    )
    assert (run.output("s"), run.response("s")) == ([2], "[2]")
    assert (run.output("skipped"), run.response("skipped")) == (None, None)
    assert (run.output("empty"), run["empty"].status) == ([], "completed")


def test_a_groups_schema_makes_its_response_json_and_checks_it():
    plan = f"[{{id: p, output_schema: {{properties: {{a: {OBJECT}}}}}, tolerate: 1, parallel: [{{id: a, run: '%s'}}]}}]"
    assert json.loads(simulate(plan % '1 say {"n": 1}').response("p")) == {"a": {"n": 1}}
    assert simulate(plan % "1 say {}").failures == [("p", "SCHEMA_MISMATCH", False)]
    assert simulate(plan % "1 fail").status == "completed"


@pytest.mark.parametrize(("said", "output"), [("7", 7), ("seven", None), ("7.5", None)])
def test_a_schema_on_a_job_or_a_list_parses_any_json(said, output):
    for body in (f"run: 1 say {said}", f"steps: [{{run: 1 say {said}}}]"):
        run = simulate(f"[{{id: a, output_schema: {{type: integer}}, {body}}}]")
        assert (run.output("a"), run.status) == (output, "completed" if output else "failed")


def test_what_templates_see_of_results():
    run = simulate("""
        steps:
          - {id: unit-tests, run: '1 say {"items": [4, 5], "status": "mine"}'}
          - {id: none, if: never, run: 1}
          - {id: l, for_each: [ok, fail], tolerate: 1, steps: [{id: in, run: '1 {{ item }}'}]}
        outputs:
          hyphen: "{{ steps.unit-tests.output.items.1 }}"
          short: "{{ step.unit-tests.items | sum }}"
          field: "{{ step.unit-tests.status }}"
          lines: "{{ step.l.lines }}"
          fallback: "{{ step.none.response | default('-') }}{{ step.none.x.y | default('-') }}"
          broken-items: "{{ step.l.failed | map(attribute='item') }}"
          passed: "{{ step.l.completed | length }} {{ step.l.results.0.in.response }} {{ step.l.results[1].error.code }}"
          whole: "{{ step.l.completed }}"
          all: "{{ step | list }} {{ step.l.results.0.steps | tojson | fromjson | list }}"
    """)
    outputs = run.outcome.outputs
    (whole,) = outputs.pop("whole")
    assert (whole["index"], whole["item"], whole["steps"]["in"]["exit_code"], "lines" in whole) == (
        0,
        "ok",
        None,
        False,
    )
    assert outputs == {
        "hyphen": 5,
        "short": 9,
        "field": "completed",
        "lines": ["[0]:", "l[0]/in", "[1]:", "l[1]/in (fail) failed: it broke"],
        "fallback": "--",
        "broken-items": ["fail"],
        "passed": "1 l[0]/in STEP_FAILED",
        "all": '["unit-tests", "none", "l"] ["in"]',
    }


def test_an_output_that_cannot_be_computed():
    plan = "{steps: [{id: a, %s}], outputs: {x: '{{ step.a.n }}', y: 1}}"
    passed, failed, tolerated = (
        simulate(plan % step) for step in ("run: 1", "run: 1 fail", "run: 1 fail, tolerate: 1")
    )
    assert passed.outcome.error.code == "TEMPLATE_ERROR"
    assert (failed.outcome.error.code, failed.outcome.outputs) == ("EXIT_CODE", {"x": None, "y": 1})
    assert (tolerated.status, tolerated.outcome.outputs["x"]) == ("completed", None)


def test_the_response_of_a_skipped_step_is_an_error():
    run = simulate("[{id: a, if: never, run: 1}, {id: b, run: '1 {{ step.a.response }}'}]")
    assert "a has no response: it is skipped" in run["b"].error.message


def test_an_if_is_decided_per_item_only_if_it_names_the_item():
    run = simulate("""
        - {id: each, for_each: [1, 2, 3], as: n, if: n != 2, run: 1 say x}
        - {id: once, for_each: [1, 2], if: step.each.output | length > 5, run: 1}
        - {id: boom, run: 1 fail}
        - {id: tidy, for_each: [1, 2], if: always() and loop.index == 1, run: 1}
        - {id: tell, for_each: [1, 2], if: failure() and item == 1, run: 1}
    """)
    assert (run.output("each"), run["once"].status, run["once"].members) == (
        ["x", None, "x"],
        "skipped",
        (),
    )
    assert list(run.starts)[:2] == ["tell[0]", "tidy[1]"]


def test_batches():
    run = simulate("[{id: a, for_each: {range: 5}, batch: 2, run: '1 say {{ item | join }}'}]")
    assert run.output("a") == ["01", "23", "4"]


def test_the_limit_on_items_is_for_the_whole_run():
    step = f"{{for_each: {{range: {MAX_ITEMS // 2 + 1}}}, batch: {MAX_ITEMS}, run: 1}}"
    assert simulate(f"[{step}, {step}]").failures == [("step_2", "TOO_LARGE", False)]


def test_env_flows_inwards_and_keeps_its_types():
    run = simulate("""
        env: {A: 1, B: 3.10}
        steps: [{env: {B: "{{ env.B }}x"}, steps: [{env: {C: "{{ env.A + 1 }}"}, run: 1}]}]
    """)
    assert run.ends[0].request["env"] == {"A": 1, "B": "3.10x", "C": 2}


class TestSubPlans:
    @pytest.fixture
    def directory(self, tmp_path):
        (tmp_path / "lib").mkdir()
        (tmp_path / "lib/outer.yml").write_text("[{id: deep, plan: sub.yml, with: {verb: say}}]")
        (tmp_path / "lib/sub.yml").write_text("""
            inputs: {verb: , n: {default: 1}}
            steps: [{id: work, run: "{{ inputs.n }} {{ inputs.verb }}"}]
            outputs: {n: "{{ inputs.n }}"}
        """)
        return tmp_path

    def test_twelve_at_a_limit_of_ten(self, directory):
        run = simulate(
            "[{id: a, for_each: {range: 12}, max_parallel: 10, plan: lib/sub.yml, with: {verb: ok, n: '{{ item + 1 }}'}}]",
            workspace=directory,
        )
        assert (run.peak(), run.output("a")[11], run.response("a[0]")) == (
            10,
            {"n": 12},
            '{"n": 1}',
        )

    def test_all_their_failures_are_reported_together(self, directory):
        members = [
            f"{{id: {name}, plan: lib/sub.yml, with: {{verb: fail, n: {n}}}}}"
            for n, name in enumerate("xy", 1)
        ]
        run = simulate(
            f"[{{id: p, failure_mode: continue_on_error, parallel: [{', '.join(members)}]}}]",
            workspace=directory,
        )
        assert (
            "p/x/work" in run["p"].error.message,
            "p/y/work" in run["p"].error.message,
            run.seconds,
        ) == (True, True, 2)

    def test_paths_are_relative_to_the_file_and_set_reaches_inside(self, directory):
        assignments = [Assignment("a.deep.work.run=7", "--set")]
        run = simulate(
            "[{id: a, plan: lib/outer.yml}, {id: b, plan: lib/outer.yml}]",
            workspace=directory,
            assignments=assignments,
        )
        assert run.starts == {"a/deep/work": 0, "b/deep/work": 7}

    def test_defaults_and_runners_are_inherited_unless_set(self):
        run = simulate("""
            runners: {ai: {type: openai, url: 'http://x', model: m}}
            defaults: {retries: 1, max_parallel: 8}
            steps:
              - id: a
                plan:
                  defaults: {max_parallel: 2}
                  steps: [{id: l, for_each: {range: 6}, max_parallel: 6, prompt: 1 fail / 1}]
        """)
        assert (run.status, run.peak()) == ("completed", 2)

    def test_a_sub_plans_own_budget_and_timeout_hold(self):
        run = simulate("""
            runners: {ai: {type: openai, url: 'http://x', model: m}}
            defaults: {failure_mode: continue_on_error}
            steps:
              - parallel:
                  - {id: a, plan: {budget: {tokens: 1}, steps: [{prompt: 1}, {id: more, prompt: 1}]}}
                  - {id: b, plan: {timeout: 2, steps: [{run: 9}]}}
        """)
        assert [code for _, code, _ in run.failures] == ["BUDGET_EXCEEDED", "TIMEOUT"]
