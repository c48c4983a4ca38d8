"""The monorepo, and the test suite over shards."""

import shutil
import sys
from pathlib import Path

import pytest
from junitparser import JUnitXml

from tests.support import suites
from tests.support.caching import executed


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("npm"), reason="needs npm")
def test_the_monorepo_builds_and_tests_what_a_change_affects(project):
    suites.write_monorepo(project)
    assert project.cli("run", "examples/monorepo.yml").code == 0
    project.write("packages/core/src/core.js", "changed")
    jobs = [f"packages[{at}]/{name}" for at in (0, 1) for name in ("build", "test")]
    assert executed(project.cli("run", "examples/monorepo.yml")) == ["find", *jobs]
    assert (project / "packages/app/dist/core.js").read_text() == "changed"


@pytest.mark.slow
def test_the_merge_has_one_report_and_all_the_coverage_also_if_a_test_fails(project):
    suites.write_test_suite(project)
    project.write("tests/test_a.py", "import library\ndef test_a(): assert not library.a()")
    project.env = {name: one for name, one in project.env.items() if "COVERAGE" not in name}
    project.env["PATH"] = f"{Path(sys.executable).parent}:{project.env['PATH']}"
    for number in (1, 2):
        options = ["--shard", f"{number}/2", "--output-dir", f"shards/{number}"]
        project.cli("run", "examples/timed-tests.yml", *options)
        shutil.rmtree(project / "reports")
    ran = project.cli("merge", "examples/timed-tests.yml", "shards")
    report = JUnitXml.fromfile(str(ran.directory / "artifacts/junit.xml"))
    assert (ran.code, report.tests, report.failures) == (1, 4, 1)
    assert ran["report"]["response"].endswith("100%")
