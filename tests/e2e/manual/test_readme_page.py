"""The command and the limits that the manual states. Other tests go past each limit; these go exactly up to it."""

import subprocess
import sysconfig
from pathlib import Path

import pytest

from ci_parallel import UsageError
from tests.support.virtual import simulate


def nested(groups):
    steps = [{"run": "true"}]
    for _ in range(groups):
        steps = [{"steps": steps}]
    return steps


def test_installing_gives_the_ci_parallel_command(project):
    project.write("plan.yml", [{"run": "exit 3"}])
    command = [Path(sysconfig.get_path("scripts"), "ci-parallel"), "run", "plan.yml"]
    ran = subprocess.run(command, cwd=project.path, env=project.env, capture_output=True)
    assert ran.returncode == 1
    assert (project / "ci-parallel-results/results.json").exists()


def test_32_jobs_run_at_once_without_a_ceiling():
    assert simulate("[{for_each: {range: 40}, max_parallel: 32, run: 1}]").peak() == 32


def test_a_limit_of_1024_is_accepted_with_a_ceiling(project):
    project.write("plan.yml", [{"for_each": [1], "max_parallel": 1024, "run": "true"}])
    assert project.cli("validate", "plan.yml", "--max-parallel-ceiling", 1024).code == 0


def test_a_plan_may_be_5_mib(run):
    assert run(b"[{run: 'true'}]\n".ljust(5 * 2**20, b"#"))["status"] == "completed"


def test_groups_may_nest_16_deep(run):
    assert run(nested(16))["status"] == "completed"


def test_groups_may_not_nest_17_deep(run):
    with pytest.raises(UsageError, match="16"):
        run(nested(17))
