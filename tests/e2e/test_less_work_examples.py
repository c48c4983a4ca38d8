"""The monorepo, and the test suite over shards."""

import shutil

import pytest
from junitparser import JUnitXml

from tests.support import suites
from tests.support.caching import executed
from tests.support.server import in_turn


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("npm"), reason="needs npm")
def test_the_monorepo_builds_and_tests_what_a_change_affects(project):
    suites.write_monorepo(project)
    project.commit()
    assert project.cli("run", "examples/monorepo.yml").code == 0
    project.write("packages/core/src/core.js", "changed")
    jobs = [f"packages[{at}]/{name}" for at in (0, 1) for name in ("build", "test")]
    assert executed(project.cli("run", "examples/monorepo.yml")) == jobs
    assert (project / "packages/app/dist/core.js").read_text() == "changed"


@pytest.mark.slow
def test_the_merge_has_one_report_of_every_case_also_if_a_test_fails(project, serve):
    server = serve(lambda seen: "fail" if seen.path == "/test_a1" else "pass")
    ran = run_in_shards(project, server, "examples/sharded-tests.yml")
    report = JUnitXml.fromfile(str(ran.directory / "junit.xml"))
    assert sorted(case.name for suite in report for case in suite) == suites.CASES
    assert (ran.code, report.failures, "test_a1" in ran.stderr) == (1, 1, True)


@pytest.mark.slow
def test_the_coverage_recipe_combines_all_shards(project, serve):
    project.write("plan.yml", suites.coverage_recipe())
    ran = run_in_shards(project, serve(in_turn("pass")), "plan.yml")
    assert ran.code == 0, ran
    assert ran["coverage"]["response"].endswith("100%")


def run_in_shards(project, server, plan):
    suites.write_test_suite(project, server.url)
    project.env = {name: value for name, value in project.env.items() if "COVERAGE" not in name}
    project.env["PATH"] = f"{project / 'bin'}:{project.env['PATH']}"
    for number in (1, 2):
        options = ["--shard", f"{number}/2", "--output-dir", f"shards/{number}"]
        project.cli("run", plan, *options, "--set", "tests.max_parallel=2")
        # The merge runs on a machine that has none of the shards' files.
        shutil.rmtree(project / "reports")
        for path in project.path.glob(".coverage.*"):
            path.unlink()
    return project.cli("merge", plan, "shards")
