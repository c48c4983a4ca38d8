"""The `findings` step: what it gathers, its verdict, and where it shows them."""

import json
import os
from pathlib import Path

import pytest
from jsonschema import validators

from tests.support.github import Step
from tests.support.project import Project
from tests.support.pull_request import finding


def says(*findings, then="true"):
    return f"cat <<'END'\n{json.dumps({'findings': findings}, indent=1)}\nEND\n{then}"


def plan_of(source, **keys):
    return [{"id": "lint", **source}, {"id": "all", "findings": {"from": "lint", **keys}}]


def places_of(ran):
    return [(one["path"], one["line"]) for one in ran["all"]["output"]]


def not_reviewed(ran):
    return {one["path"]: one["reason"] for one in ran["all"]["not_reviewed"]}


def test_they_are_sorted_and_a_duplicate_keeps_the_higher_severity(project):
    first = says(finding(10, path="b"), finding(9, path="b"), finding(1, "A  bug.", path="a"))
    second = says(finding(1, "a bug", "error", path="./a"))
    ran = project.run(plan_of({"parallel": [{"run": first}, {"run": second}]}))
    assert places_of(ran) == [("a", 1), ("b", 9), ("b", 10)]
    assert ran["all"]["output"][0] == {
        **finding(1, "a bug", "error", path="a"),
        "end_line": None,
        "suggestion": None,
    }


@pytest.mark.parametrize(
    "item", ["src/a.py", {"path": "src/a.py"}, {"file": "src/a.py", "rule": "x"}]
)
@pytest.mark.parametrize("named", [{}, {"path": "b/src/a.py"}], ids=str)
def test_the_path_defaults_to_the_items(project, item, named):
    project.write("src/a.py", "")
    ran = project.run(plan_of({"for_each": [item], "run": says(finding(1, **named))}))
    assert places_of(ran) == [("src/a.py", 1)]


def test_a_linter_may_give_an_absolute_path(project):
    path = project.write("a.py", "")
    assert places_of(project.run(plan_of({"run": says(finding(1, path=str(path)))}))) == [
        ("a.py", 1)
    ]


def test_a_linter_that_exits_with_1_keeps_its_findings(project):
    ran = project.run(plan_of({"run": says(finding(1, path="a"), then="exit 1")}))
    assert (ran.code, places_of(ran)) == (1, [("a", 1)])


@pytest.mark.parametrize(
    ("script", "code"),
    [
        (says(finding(1), then="exit 1"), 0),
        (says(finding(1), then="exit 2"), 1),
        (says(then="exit 1"), 1),
    ],
)
def test_only_exit_1_with_findings_is_a_linters_review(project, script, code):
    assert project.run(plan_of({"run": script, "tolerate": "all"}, fail_on="error")).code == code


def test_a_finding_that_cannot_be_read_hides_no_other(project):
    ran = project.run(plan_of({"run": says(finding(0), finding(6, path="a"))}))
    assert (places_of(ran), list(not_reviewed(ran))) == ([("a", 6)], ["lint"])


@pytest.mark.parametrize("script", [says(finding(1, severity="info")), f"echo hm; {says()}"])
def test_output_that_cannot_be_read_fails_beside_a_good_review(project, script):
    ran = project.run(plan_of({"parallel": [{"run": says()}, {"run": script}]}, fail_on="error"))
    assert ran.error.startswith("FINDINGS: lint/step_2 was not reviewed")


@pytest.mark.parametrize(
    ("batch", "named", "paths"),
    [(1, {}, ["x/a", "x/b", "x/c"]), (2, {}, [None, "x/c"]), (3, {"path": "b"}, ["x/b"])],
)
def test_the_path_in_a_batch(project, batch, named, paths):
    source = {"for_each": [{"path": f"x/{name}"} for name in "abc"], "batch": batch}
    ran = project.run(plan_of({**source, "run": says(finding(1, **named))}))
    assert [path for path, _ in places_of(ran)] == paths


def test_each_file_of_a_failed_batch_is_named(project):
    source = {"for_each": [{"path": "a"}, {"path": "b"}], "batch": 2, "run": "false"}
    assert list(not_reviewed(project.run(plan_of(source)))) == ["a", "b"]


def test_findings_without_a_path_are_no_duplicates_of_another_jobs(project):
    ran = project.run(plan_of({"for_each": [1, 2], "run": says(finding(1))}))
    assert places_of(ran) == [(None, 1)] * 2


@pytest.mark.parametrize("group", ["steps", "parallel"])
def test_a_file_that_one_step_skips_and_another_reviews_is_reviewed(project, group):
    members = [{"if": f"item.path == '{name}'", "run": says()} for name in "ab"]
    source = {"for_each": [{"path": name} for name in "abc"], group: members}
    assert not_reviewed(project.run(plan_of(source))) == {"c": "skipped"}


def test_the_sarif_of_a_mock_run_is_not_successful(project):
    project.run(plan_of({"run": says()}, sarif="out.sarif"), "--mock")
    (run,) = json.loads((project / "out.sarif").read_text())["runs"]
    assert run["invocations"][0]["executionSuccessful"] is False


def test_in_a_list_the_last_steps_findings_hide_no_earlier_ones(project):
    steps = [{"run": says(finding(1, severity="error"))}, {"run": says()}]
    ran = project.run(plan_of({"for_each": [{"path": "a"}], "steps": steps}, fail_on="error"))
    assert (ran.code, places_of(ran)) == (1, [("a", 1)])


def test_in_a_list_the_steps_that_only_prepare_do_not_count(project):
    steps = [{"run": "echo ready"}, {"run": says(finding(1))}, {"run": "echo done"}]
    ran = project.run(plan_of({"for_each": [{"path": "a"}], "steps": steps}, fail_on="error"))
    assert (ran.code, places_of(ran), not_reviewed(ran)) == (0, [("a", 1)], {})


@pytest.mark.parametrize(
    ("fail_on", "severity", "code"),
    [
        ("error", "warning", 0),
        ("error", "error", 1),
        ("warning", "error", 1),
        ("warning", "note", 0),
        ("note", "note", 1),
    ],
)
def test_fail_on(project, fail_on, severity, code):
    ran = project.run(
        plan_of({"run": says(finding(1, severity=severity))}, fail_on=fail_on, sarif="out.sarif")
    )
    assert (ran.code, (project / "out.sarif").exists(), len(ran["all"]["output"])) == (
        code,
        True,
        1,
    )
    assert not code or ran.error == f"FINDINGS: 1 {severity}, and `fail_on` is {fail_on}"


@pytest.mark.parametrize(
    "script",
    [
        "echo all is well",
        'echo \'{"findings": [{"line": 1}]}\'',
        "echo '{\"findings\": null}'",
        "false",
    ],
)
def test_output_that_is_no_review_does_not_pass_for_a_clean_one(project, script):
    ran = project.run(plan_of({"for_each": [1], "run": script, "tolerate": "all"}, fail_on="error"))
    assert (ran.code, ran["all"]["error"]["message"][:20]) == (1, "nothing was reviewed")


def test_no_items_is_a_clean_review(project):
    ran = project.run(plan_of({"for_each": [], "run": "false"}, fail_on="note"))
    assert (ran.code, ran["all"]["output"]) == (0, [])


def test_a_loop_that_got_no_items_is_not(project):
    source = {"for_each": {"file": "missing.txt"}, "run": "false"}
    ran = project.run(plan_of(source, fail_on="error"))
    assert (ran["all"]["error"]["code"], list(not_reviewed(ran))) == ("FINDINGS", ["lint"])


def test_failed_cancelled_and_skipped_items_are_not_reviewed(project):
    source = {
        "for_each": [{"path": name} for name in "abcd"],
        "max_parallel": 1,
        "if": "item.path != 'a'",
        "run": says(finding(1), then="test {{ item.path }} = b || exit 2"),
    }
    ran = project.run(plan_of(source))
    reasons = {path: reason.split(":")[0] for path, reason in not_reviewed(ran).items()}
    assert reasons == {"a": "skipped", "c": "failed", "d": "cancelled"}


def test_it_is_skipped_if_its_source_never_ran(project):
    ran = project.run([{"run": "false"}, *plan_of({"run": says()})])
    assert ran["all"]["status"] in ("skipped", "cancelled")


def test_the_short_form_and_a_later_step(project):
    steps = [
        {"id": "lint", "run": says(finding(3, path="a"))},
        {"id": "all", "findings": "lint"},
        {"id": "after", "run": "echo {{ step.all.output[0].line }}"},
    ]
    assert project.run(steps)["after"]["response"] == "3"


def test_the_log_the_annotations_and_the_summary_have_the_most_severe_first(project):
    findings = (
        finding(1, "minor", "note", path="a"),
        finding(2, "x\n::error::y | z", "error", path="b,c", end_line=4),
    )
    step = Step(
        project,
        {
            "plan": json.dumps(plan_of({"run": says(*findings)}), indent=1),
            "upload-artifact": "false",
        },
    )
    assert [one[:2] for one in step.commands("error", "notice") if "file=" in one[1]] == [
        ("error", "file=b%2Cc,line=2,endLine=4"),
        ("notice", "file=a,line=1,endLine=1"),
    ]
    assert len(step.commands("error")) == 1
    assert (
        "| error | `b,c:2-4` | `x ::error::y \\| z` |\n| note | `a:1` | `minor` |" in step.summary
    )


def test_a_merge_reports_the_findings_of_all_shards(project):
    project.write(
        "plan.yml",
        plan_of(
            {"for_each": [{"path": "a"}, {"path": "b"}], "shard": True, "run": says(finding(1))}
        ),
    )
    for number in (1, 2):
        project.cli("run", "plan.yml", "--shard", f"{number}/2", "--output-dir", f"shards/{number}")
    assert places_of(project.cli("merge", "plan.yml", "shards")) == [("a", 1), ("b", 1)]


def awkward_sarif(project):
    findings = [
        finding(1, "use {0}", "error", path="café 1%.py", end_line=2, suggestion="x = 1"),
        finding(5, " ", "note"),
    ]
    source = {
        "parallel": [{"run": says(*findings)}, {"id": "broken", "run": "false"}],
        "failure_mode": "continue_on_error",
    }
    project.run(plan_of(source, sarif="out/review.sarif"))
    return json.loads((project / "out/review.sarif").read_text())


def test_sarif_has_each_finding_and_says_what_was_not_reviewed(project):
    (run,) = awkward_sarif(project)["runs"]
    result = run["results"][1]
    assert (result["level"], result["message"]["text"]) == ("error", "use {{0}}")
    assert result["locations"][0]["physicalLocation"] == {
        "artifactLocation": {"uri": "caf%C3%A9%201%25.py"},
        "region": {"startLine": 1, "endLine": 2},
    }
    assert (len(run["results"]), run["invocations"][0]["executionSuccessful"]) == (2, False)


@pytest.mark.sarif
@pytest.mark.skipif(
    "SARIF_SCHEMA" not in os.environ, reason="needs the schema's path in SARIF_SCHEMA"
)
def test_sarif_passes_the_official_schema(project):
    schema = json.loads(Path(os.environ["SARIF_SCHEMA"]).read_text("utf-8-sig"))
    validator = validators.validator_for(schema)(schema)
    sarif = awkward_sarif(project)
    assert [error.message for error in validator.iter_errors(sarif)] == []
    sarif["runs"][0]["results"][0]["level"] = "fatal"
    assert not validator.is_valid(sarif)


TWO_PASSES = {
    "for_each": [{"path": name} for name in "abc"],
    "failure_mode": "continue_on_error",
    "steps": [
        {"id": "find", "run": says(finding(1), finding(2), then="test {{ item.path }} != b")},
        {"id": "verify", "if": "item.path != 'c'", "run": says(finding(2))},
    ],
}


def test_a_dotted_path_takes_only_that_step_and_an_item_without_it_is_not_reviewed(project):
    ran = project.run(plan_of(TWO_PASSES, **{"from": "lint.verify", "fail_on": "error"}))
    assert places_of(ran) == [("a", 2)]
    assert {path: reason[:7] for path, reason in not_reviewed(ran).items()} == {
        "b": "failed:",
        "c": "skipped",
    }
    assert ran["all"]["error"]["message"].startswith("b was not reviewed")


def test_a_list_of_sources_of_which_one_is_skipped(project):
    steps = [{"id": name, "run": says(finding(1, path=name))} for name in "abc"]
    steps[2]["if"] = "false"
    ran = project.run([*steps, {"id": "all", "findings": ["a", "b", "c"]}])
    assert (places_of(ran), not_reviewed(ran)) == ([("a", 1), ("b", 1)], {"c": "skipped"})


@pytest.mark.parametrize(
    ("source", "message"),
    [("lint.verfy", "'lint' has no step 'verfy'"), ("lint.find.x", "write `lint.find`")],
)
def test_a_path_that_leads_nowhere_is_a_mistake_in_the_plan(project, source, message):
    ran = project.run(plan_of(TWO_PASSES, **{"from": source}))
    assert (ran.code, message in ran.stderr) == (2, True)


@pytest.mark.parametrize(
    ("first", "own", "reason"),
    [("exit 1", "true", "step_1 failed"), ("true", "false", "lint did not run")],
)
def test_a_skipped_one_says_why(project, first, own, reason):
    ran = project.run([first, *plan_of({"if": own, "run": says()})])
    assert ran["all"]["reason"] == reason


@pytest.mark.parametrize(("source", "code"), [("for_each", 1), ("parallel", 0)])
def test_a_file_that_lost_a_race_fails_unless_the_winner_reviewed_it(project, source, code):
    slow = f"sleep {{{{ item.wait }}}}; {says()}"
    items = [{"path": "a", "wait": 0}, {"path": "b", "wait": 30}]
    race = {"for_each": items, "first": 1, "run": slow}
    if source == "parallel":
        race = {"for_each": items[1:], "steps": [{"parallel": [says(), slow], "first": 1}]}
    assert project.run(plan_of(race, fail_on="error")).code == code


def test_sarif_is_successful_after_a_tolerated_failure_and_each_step_has_its_category(project):
    source = {"for_each": [1, 0], "tolerate": 1, "run": says(then="exit {{ item * 2 }}")}
    other = {"findings": {"from": "lint", "sarif": "b.sarif"}}
    assert project.run([*plan_of(source, sarif="a.sarif"), other]).code == 0
    runs = [json.loads((project / f"{name}.sarif").read_text())["runs"][0] for name in "ab"]
    assert [run["invocations"][0]["executionSuccessful"] for run in runs] == [True, True]
    assert [run["automationDetails"]["id"] for run in runs] == [
        "ci-parallel/all/",
        "ci-parallel/step_3/",
    ]


def test_an_annotation_has_the_path_within_the_repository(project):
    (project / "app/src").mkdir(parents=True)
    Project(project / "app").commit()
    plan = json.dumps(plan_of({"run": says(finding(1, path="a.py"))}), indent=1)
    step = Step(project, {"plan": plan, "working-directory": "app/src"})
    assert "::warning file=src/a.py,line=1," in step.log


def test_the_summary_stands_above_the_findings(project):
    plan = plan_of({"run": says(finding(1, path="a"))}, summary="Found {{ findings | length }}")
    step = Step(project, {"plan": json.dumps(plan, indent=1)})
    assert step.log.index("summary   Found 1") < step.log.index("warning   a:1")
    assert step.summary.index("    Found 1") < step.summary.index("| warning |")
