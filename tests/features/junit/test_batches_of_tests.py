"""The real pytest on batches: no file's verdict depends on its batch, and none goes unrun."""

import json

import pytest

from tests.features.junit.test_jobs import PYTEST, SUITE, cases
from tests.support.github import Step

PASSES, FAILS = "def test_good(): pass\n", "def test_bad(): assert 0\n"
EXITS = "import pytest\ndef test_first(): pass\ndef test_exit(): pytest.exit('bye', {})\n"
ONE_SLOT = {"max_parallel": 1}


def suite(project, files, options="", **keys):
    for name, text in files.items():
        project.write(f"tests/test_{name}.py", text)
    return [{**SUITE[0], "run": f"{SUITE[0]['run']} {options}", **keys}]


def paths(names):
    return [f"tests/test_{name}.py" for name in names]


def failed_items(step):
    return json.loads(step.outputs["failed-items"])


def shards(project, plan):
    options = (("--shard", f"{number}/2", "--output-dir", f"shards/{number}") for number in (1, 2))
    return [project.run(plan, *each) for each in options]


def merge(project):
    return Step(project, {"plan": "plan.yml", "merge": "shards"})


@pytest.mark.parametrize(
    ("second", "options", "retried", "not_run"),
    [("1 / 0\n", "", "abcd", "acd"), (FAILS, "-x", "bcd", "cd")],
)
def test_files_that_a_failed_batch_never_ran_are_named(project, second, options, retried, not_run):
    files = {"a": PASSES, "b": second, "c": FAILS, "d": PASSES}
    step = Step(project, {"plan": suite(project, files, options, **ONE_SLOT)})
    assert failed_items(step) == paths(retried)
    assert [name for name, tag in cases(step.ran) if tag == "skipped"] == paths(not_run)
    assert f"not run: {', '.join(paths(not_run))}; exited with" in step.log
    assert "a[0] (tests/test_a.py and 3 more)" in step.log


def test_a_file_that_was_stopped_halfway_is_retried(project):
    plan = suite(project, {"a": FAILS, "b": EXITS.format(2)}, **ONE_SLOT)
    assert failed_items(Step(project, {"plan": plan})) == paths("ab")


def test_all_files_are_retried_if_a_later_step_of_their_batch_never_ran(project):
    (loop,) = suite(project, {"a": FAILS, "b": PASSES}, **ONE_SLOT)
    loop["steps"] = [{"run": loop.pop("run"), "junit": loop.pop("junit")}, {"run": "true"}]
    assert failed_items(Step(project, {"plan": [loop]})) == paths("ab")


@pytest.mark.parametrize("keys", [ONE_SLOT, {"max_parallel": 3}, {"batch": 1}])
def test_files_without_tests_pass_with_one_warning_however_they_are_batched(project, keys):
    plan = suite(project, {"a": "", "b": PASSES, "c": FAILS}, "-k good", **keys)
    ran = project.run(plan, "--max-parallel", 3)
    assert (ran.code, cases(ran)) == (0, [("test_good", None)])
    assert ran.stderr.count("a ran no test of 2 items: tests/test_a.py, tests/test_c.py") == 1


@pytest.mark.parametrize(
    "script",
    [
        "exit 5",
        "echo '<' > r.xml; exit 5",
        "echo '<testsuite/>' > r.xml; exit 4",
        "cp full r.xml; exit 5",
        "pytest empty.py --junitxml=r.xml; pytest other.py",
        'bash -ec "$(echo pytest empty.py --junitxml=r.xml)"',
    ],
)
def test_only_code_5_with_an_empty_report_is_a_pass(project, script):
    project.write("full", '<testsuite><testcase name="good"/></testsuite>')
    ran = project.run([{"for_each": [1], "batch": "auto", "run": script, "junit": "r.xml"}])
    assert (ran.code, "exited with code" in ran.error) == (1, True)


@pytest.mark.parametrize(
    ("options", "code"), [("--collect-only", "BAD_REPORT"), ("-k x", "EXIT_CODE")]
)
def test_a_job_outside_a_batch_fails_without_a_case(project, options, code):
    project.write("test_a.py", PASSES)
    job = {"id": "a", "run": f"{PYTEST} {options} --junitxml=r.xml", "junit": "r.xml"}
    ran = project.run([{**job, "env": SUITE[0]["env"]}])
    assert (code in ran.error, cases(ran)) == (True, [("a", "failure")])


def test_a_loop_without_any_case_fails_in_the_run_or_else_in_the_merge(project):
    plan = suite(project, {"a": PASSES, "b": PASSES}, "--collect-only")
    ran = project.run(plan)
    assert (ran.code, cases(ran)) == (1, [("a", "failure")])
    assert [shard.code for shard in shards(project, plan)] == [0, 0]
    merged = merge(project)
    assert "no batch's report has a test case" in merged.ran.error
    assert (merged.outputs["failed-items"], cases(merged.ran)) == ("", [("a", "failure")])


def test_one_shard_may_have_no_case(project):
    shards(project, suite(project, {"a": "", "b": PASSES}))
    merged = merge(project)
    assert (failed_items(merged), cases(merged.ran)) == ([], [("test_good", None)])
    assert "a ran no test of 1 item: tests/test_a.py" in merged.log


def test_the_test_that_stopped_pytest_is_no_pass(project):
    ran = project.run(suite(project, {"a": EXITS.format(0), "b": FAILS}, **ONE_SLOT))
    assert cases(ran) == [("test_first", None)]
    assert "a ran no test of 1 item: tests/test_b.py" in ran.stderr


def test_cases_that_name_no_item_bring_no_warning(project):
    script = "echo '<testsuite><testcase name=\"good\"/></testsuite>' > r.xml"
    ran = project.run([{"for_each": ["u", "v"], "batch": 2, "run": script, "junit": "r.xml"}])
    assert (ran.code, "no test" in ran.stderr) == (0, False)


@pytest.mark.parametrize("keys", [ONE_SLOT, {"batch": None, **ONE_SLOT}])
def test_the_merge_names_the_files_of_a_killed_shard(project, keys):
    kills = "import os\ndef test_kill(): os.kill(int(os.environ['RUN_PID']), 9)\n"
    (loop,) = suite(project, {"a": PASSES, "b": kills, "c": PASSES, "d": PASSES}, **keys)
    loop["run"] = f"RUN_PID=$PPID {loop['run']}"
    plan = [{key: value for key, value in loop.items() if value}]
    assert [shard.code for shard in shards(project, plan)] == [0, -9]
    merged = merge(project)
    assert failed_items(merged) == paths("bd")
    assert [name for name, tag in cases(merged.ran) if tag == "skipped"] == paths("bd")
    assert f"shard 2 never finished these items of 'a': {', '.join(paths('bd'))}" in merged.log


@pytest.mark.parametrize(
    ("failure", "expected"),
    [
        ("assert 0", [("test_flaky", "flakyFailure")]),
        ("os._exit(0)", [("test_flaky", None), ("tests/test_a.py", "flakyFailure")]),
    ],
)
def test_a_flaky_job_has_a_flaky_failure(project, failure, expected):
    text = f"import os\ndef test_flaky():\n if not os.path.exists('m'): os.mkdir('m'); {failure}\n"
    ran = project.run(suite(project, {"a": text}, retries=1))
    assert (ran.code, cases(ran)) == (0, expected)


def test_a_test_that_fails_again_has_a_rerun_failure_for_each_earlier_attempt(project):
    ran = project.run(suite(project, {"a": FAILS}, retries=2))
    assert (ran.directory / "junit.xml").read_text().count("<rerunFailure") == 2


def test_the_hint_allows_that_the_command_ended_early(project):
    ran = project.run(suite(project, {"a": "import os\nos._exit(0)\n"}))
    assert "the command ended before it wrote one" in ran.error


def test_an_inherited_test_belongs_to_the_file_that_ran_it(project):
    base = "class TestA:\n    v = 1\n    def test_i(self): assert self.v\n"
    heir = f"import test_a\nclass TestB(test_a.TestA): v = 0\n{PASSES}"
    plan = suite(project, {"a": base, "b": heir}, "-o junit_family=xunit1", **ONE_SLOT)
    assert failed_items(Step(project, {"plan": plan})) == paths("b")


@pytest.mark.parametrize(
    ("rest", "code"), [("\ntrue\n", 1), ("&& true", 1), ("\\\n -q\n# end\n", 0)]
)
def test_no_tests_is_no_pass_if_it_kept_a_later_command_from_running(project, rest, code):
    assert project.run(suite(project, {"a": PASSES, "b": ""}, rest)).code == code


def test_there_is_no_list_of_failed_items_if_a_loop_never_started(project):
    plan = [{"for_each": [name], "run": "false"} for name in "ab"]
    assert Step(project, {"plan": plan}).outputs["failed-items"] == ""
    plan[1]["if"] = "false"
    assert failed_items(Step(project, {"plan": plan[::-1]})) == ["a"]


def test_a_file_that_is_skipped_as_a_whole_passes_in_a_batch_of_its_own(project):
    skipped = "import pytest\npytest.importorskip('no_such_module')\n"
    ran = project.run(suite(project, {"a": PASSES, "b": skipped}))
    assert (ran.code, ran.results["counts"]["completed"]) == (0, 2)
    ran = project.run(suite(project, {"a": skipped, "b": skipped}))
    assert "no batch's report has a test case to run" in ran.error
