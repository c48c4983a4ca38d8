"""`junit` on a job: its verdict, what is shown, and `junit.xml`."""

import json
import shutil
import sys
from xml.etree import ElementTree

import pytest

from ci_parallel.core.results import Item
from ci_parallel.features.shards.timings import read_timings
from tests.support.github import Step

PASSES = '<testsuite><testcase classname="c" name="good" time="1"/></testsuite>'
FAILS = '<testsuite><testcase classname="c" name="bad"><failure/></testcase></testsuite>'
PYTEST = f"{sys.executable} -B -m pytest -q -p no:cacheprovider"
SUITE = [
    {
        "id": "a",
        "for_each": {"glob": "tests/test_*.py"},
        "shard": True,
        "batch": "auto",
        "env": {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        "run": PYTEST + " {{ item }} --junitxml=reports/{{ loop.index }}.xml",
        "junit": "reports/{{ loop.index }}.xml",
    }
]


@pytest.fixture(autouse=True)
def _reports(project):
    project.write("passes", PASSES)
    project.write("fails", FAILS)


def job(script, **keys):
    return [{"id": "a", "run": script, "junit": "out/r.xml", **keys}]


def cases(ran):
    """Each case's name, and the tag of its first element."""
    root = ElementTree.parse(ran.directory / "junit.xml")
    return [
        (case.get("name"), case[0].tag if len(case) else None) for case in root.iter("testcase")
    ]


def write_suite(project):
    project.write("tests/test_a.py", "def test_one(): pass\ndef test_two():\n    assert 1 == 2\n")
    project.write("tests/test_b.py", "def test_three(): pass\n")
    project.write("tests/test_c.py", "import time\ndef test_four(): time.sleep(0.3)\n")


def test_shards_of_a_pytest_suite_merge_into_one_report_with_times_for_each_file(project):
    write_suite(project)
    for number in (1, 2):
        options = ("--shard", f"{number}/2", "--output-dir", f"shards/{number}")
        project.run(SUITE, *options, "--max-parallel", 1)
    shutil.rmtree(project / "reports")
    step = Step(project, {"plan": "plan.yml", "merge": "shards"})
    assert cases(step.ran) == [
        ("test_one", None),
        ("test_two", "failure"),
        ("test_four", None),
        ("test_three", None),
    ]
    assert "| `tests.test_a.test_two` | `tests/test_a.py:3` | `assert 1 == 2` |" in step.summary
    assert "test      tests.test_a.test_two (tests/test_a.py:3): assert 1 == 2" in step.log
    assert step.commands("error") == [
        ("error", "title=tests.test_a.test_two,file=tests/test_a.py,line=3", "assert 1 == 2")
    ]
    assert json.loads(step.outputs["failed-items"]) == ["tests/test_a.py"]
    printed = project.cli("log", step.ran.directory, "--format", "junit").stdout
    assert printed.strip() == (step.ran.directory / "junit.xml").read_text()

    timings, _ = read_timings(step.ran.directory / "results.json", "")
    files = [Item(0, "tests/test_a.py"), Item(1, "tests/test_c.py")]
    first_batch = step.ran["a"]["results"][0]["item_ms"]
    quick, slow = timings.of("a", files)
    assert (slow - quick, first_batch[1] >= 300) == (first_batch[1] - first_batch[0], True)


@pytest.mark.parametrize(
    ("script", "error", "expected"),
    [
        ("true", "BAD_REPORT: it wrote no report at out/r.xml", [("a", "failure")]),
        ("echo '<' > out/r.xml", "BAD_REPORT: cannot read the report", [("a", "failure")]),
        ("mkfifo out/r.xml", "BAD_REPORT: it wrote no report", [("a", "failure")]),
        ("truncate -s 65M out/r.xml", "64 MiB in all", [("a", "failure")]),
        ("cp fails out/r.xml", "TESTS_FAILED: 1 of 1 test failed: c.bad", [("bad", "failure")]),
        ("cp fails out/r.xml; exit 3", "c.bad; exited with code 3", [("bad", "failure")]),
        ("exit 3", "EXIT_CODE: exited with code 3", [("a", "failure")]),
        ("cp passes out/r.xml; exit 3", "EXIT_CODE", [("good", None), ("a", "failure")]),
    ],
)
def test_a_failed_job_is_a_failure_in_the_report(project, script, error, expected):
    ran = project.run(job(script))
    assert (ran.code, error in ran.error, cases(ran)) == (1, True, expected)


def test_a_report_of_an_earlier_run_or_attempt_is_stale(project):
    ran = project.run(job("[ -e out/r.xml ] || { cp passes out/r.xml; false; }", retries=1))
    assert ("is stale" in ran.error, cases(ran)) == (True, [("a", "failure")])
    assert "is stale" in project.run(job("true")).error


def test_each_report_of_a_list_must_be_written(project):
    plan = job("cp passes out/r.xml; chmod 600 out/old.xml", junit=["out/r.xml", "out/old.xml"])
    project.write("out/old.xml", (project / "passes").read_text())
    assert "wrote no report at out/old.xml" in project.run(plan).error


@pytest.mark.parametrize("script", ["touch out/r.xml", "cp out/r.xml old; mv old out/r.xml"])
def test_an_old_report_that_is_touched_or_copied_is_stale(project, script):
    report = '<testsuite timestamp="2026-01-01T00:00:00"><testcase name="a"/></testsuite>'
    project.write("out/r.xml", report)
    assert "is stale" in project.run(job(script)).error
    assert project.run(job("sed -i s/2026/2027/ out/r.xml")).code == 0


@pytest.mark.parametrize(
    ("keys", "flaky"), [({"retries": 1}, [("a", "flakyFailure")]), ({"rounds": 2}, [])]
)
def test_only_the_last_attempt_or_round_counts(project, keys, flaky):
    script = "if [ -e out/r.xml ]; then cp passes out/r.xml; else cp fails out/r.xml; fi"
    ran = project.run(job(script, **keys))
    assert (ran.code, cases(ran)) == (0, [("good", None), *flaky])


@pytest.mark.parametrize("path", ["out/*.xml", "out"])
def test_a_glob_or_a_directory_takes_the_reports_that_the_job_wrote(project, path):
    project.write("out/old.xml", FAILS)
    ran = project.run(job("cp passes out/1.xml; cp passes out/2.xml; date > out/1.txt", junit=path))
    assert (ran.code, cases(ran)) == (0, [("good", None)] * 2)


def test_jobs_with_one_path_take_turns(project):
    keys = {"for_each": ["fails", "passes"], "failure_mode": "continue_on_error"}
    ran = project.run(job("cp {{ item }} out/r.xml; sleep 0.2", **keys), "--max-parallel", 2)
    assert cases(ran) == [("bad", "failure"), ("good", None)]
    assert "a[0] and a[1] have the same `junit`" in ran.stderr


def test_two_jobs_cannot_count_one_file(project):
    wait = "until [ -e {} ]; do sleep 0.01; done"
    first = {"run": f"{wait.format('began')}; cp passes r.xml", "junit": "r.xml"}
    second = {"run": f"touch began; {wait.format('r.xml')}; sleep 0.2", "junit": "*.xml"}
    ran = project.run([{"parallel": [first, second]}], "--max-parallel", 2)
    assert "has already taken r.xml" in ran.error


def test_a_tolerated_failure_does_not_hide_that_the_run_timed_out(project):
    steps = [*job("cp fails out/r.xml", tolerate=1), {"id": "b", "run": "sleep 30"}]
    ran = project.run({"timeout": "1s", "steps": steps})
    assert cases(ran)[-1] == ("the run", "error")


@pytest.mark.parametrize(
    ("keys", "mark"),
    [
        ({"reuse": True}, "reused"),
        ({"worktree": True}, "reused"),
        ({"cache": {"inputs": "passes", "outputs": []}}, "cached"),
    ],
)
def test_a_job_that_does_not_run_again_keeps_its_cases_and_times(project, keys, mark):
    plan = job("cp passes out/r.xml", for_each=["c", "d"], batch=2, **keys)
    project.write("plan.yml", plan)
    project.write(".gitignore", "out\n")
    project.commit()
    project.run(plan)
    shutil.rmtree(project / "out", ignore_errors=True)
    ran = project.run(plan, "--resume", "ci-parallel-results")
    assert (ran["a"]["results"][0][mark], cases(ran)) == (True, [("good", None)])
    assert read_timings(ran.directory, "")[0].of("a", [Item(0, "c")])[0] >= 1000


def test_a_result_that_was_stored_without_junit_is_not_reused(project):
    project.run([{"id": "a", "run": "mkdir -p out; cp fails out/r.xml", "reuse": True}])
    plan = job("mkdir -p out; cp fails out/r.xml", reuse=True)
    assert "TESTS_FAILED" in project.run(plan, "--resume", "ci-parallel-results").error


def test_secrets_are_masked_even_late_or_where_a_text_is_cut(project):
    early, late = "early-s3cr3t<value>", "late-9f8e7d6c5b4a39281706"
    escaped, filler = early.replace("<", "&lt;"), "x" * (16 * 1024 - 16)
    parts = "".join(f"<failure>{filler}{text}</failure>" for text in (escaped, late))
    case = f'<testcase name="{escaped}" classname="{late}">{parts}</testcase>'
    project.write("leaky", f"<testsuite>{case}</testsuite>")
    project.write("late", late)
    mask = {"run": 'echo "::add-mask::$(cat late)"'}
    ran = project.run([*job("cp leaky out/r.xml", tolerate=1), mask], env={"API_TOKEN": early})
    assert cases(ran)[0] == ("***", "failure")
    for path in filter(lambda path: path.is_file(), ran.directory.rglob("*")):
        assert not any(start in path.read_text() for start in (early[:9], late[:9])), path


def test_a_large_report_is_bounded(project):
    case = f"<testcase><failure message='{'m' * 2000}'>{'d ' * 20_000}</failure></testcase>"
    project.write("large", f"<testsuite>{case * 400}</testsuite>")
    step = Step(project, {"plan": job("cp large out/r.xml")})
    assert (len(cases(step.ran)), len(step.commands("error"))) == (400, 10)
    assert (step.ran.directory / "junit.xml").stat().st_size < 5_000_000
    assert "300 more are in `junit.xml`" in step.summary


def test_our_file_is_cleared_and_another_tools_is_left(project):
    ran = project.run(job("cp passes out/r.xml"))
    project.run(["true"])
    assert not (ran.directory / "junit.xml").exists()
    (ran.directory / "junit.xml").write_text(FAILS)
    assert "was not written by ci-parallel" in project.run(job("cp passes out/r.xml")).stderr
    assert (ran.directory / "junit.xml").read_text() == FAILS


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"runner": "pods"}, "`junit` is for a process on this machine"),
        ({"junit": "../r.xml"}, "it is outside the workspace"),
        ({"junit": []}, "'junit' is empty"),
    ],
)
def test_what_cannot_work_is_rejected(project, keys, message):
    runners = {"pods": {"type": "kubernetes", "image": "i"}} if "runner" in keys else {}
    project.write("plan.yml", {"runners": runners, "steps": job("true", **keys)})
    ran = project.cli("validate", "plan.yml")
    assert (ran.code, message in ran.stderr) == (2, True)


def test_a_template_cannot_choose_a_pod(project):
    runners = {"pods": {"type": "kubernetes", "image": "i"}}
    project.write("plan.yml", {"runners": runners, "steps": job("true", runner="{{ 'pods' }}")})
    assert "`junit` is for a process on" in project.cli("run", "plan.yml", "--dry-run").stderr


def test_a_dry_run_makes_no_directory(project):
    assert project.run(job("true"), "--dry-run").code == 0
    assert not (project / "out").exists()
