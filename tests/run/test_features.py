"""A feature can be removed by deleting its folder and its entries in run/features.py."""

import re
import shutil

import pytest

from tests.support.project import ROOT

# What is cut from run/features.py, besides the imports.
ENTRIES = {
    "cache": [
        r"add_cache(?=\])",
        r"        if any\(job\.cache .*\n.*\n",
        r"(?s)    def _add_cache.*?\n\n",
    ],
    "review": [
        r', "findings": build_findings',
        r"run_after_failure, ",
        r'"diff": build_diff',
        r'"findings": FINDINGS_SCHEMA',
        r"DiffSource: DiffReader\(services\)",
        r"Kind\.FINDINGS: FindingsRunner\(.*\)",
        r"check_review_token(?=\])",
    ],
}
PLAN = """
    - {id: edit, for_each: {glob: "*.txt"}, worktree: true, run: "echo new >> {{ item }}"}
    - {id: land, apply: edit}
    - {id: read, run: cat a.txt, artifacts: a.txt}
"""


@pytest.mark.parametrize("feature", ENTRIES)
def test_the_package_runs_plans_without_it(project, tmp_path, feature):
    package = tmp_path / "copy/ci_parallel"
    shutil.copytree(ROOT / "ci_parallel", package)
    shutil.rmtree(package / "features" / feature)
    table = package / "run/features.py"
    text = re.sub(rf"from ci_parallel\.features\.{feature}\..*\n", "", table.read_text())
    for entry in ENTRIES[feature]:
        text, count = re.subn(entry, "", text)
        assert count == 1, entry
    table.write_text(text)

    project.write("a.txt", "old\n")
    project.commit()
    # The copy must not count towards the package's coverage.
    project.env = {name: value for name, value in project.env.items() if "COVERAGE" not in name}
    env = {"PYTHONPATH": str(package.parent)}
    assert project.run(PLAN, "--dry-run", env=env).code == 0
    ran = project.run(PLAN, env={**env, "PYTHONVERBOSE": "1"})
    assert (ran.code, ran["read"]["response"]) == (0, "old\nnew")
    assert str(table) in ran.stderr
