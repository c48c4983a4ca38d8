"""Each folder in stored/ was left by a release. Every later one must open it whole."""

import json
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator

from ci_parallel.report.json_schema import RESULTS_SCHEMA
from tests.support.server import in_turn, status

STORED = Path(__file__).parent / "stored"


@pytest.mark.parametrize("name", sorted(path.name for path in STORED.glob("version-*")))
def test_it_is_read_and_resumed(project, serve, name):
    stored = json.loads((STORED / name / "results.json").read_text())
    Draft202012Validator(RESULTS_SCHEMA).validate(stored)
    assert "4 jobs: 4 completed" in project.cli("log", STORED / name).stdout

    proxy = serve(in_turn(status(400)))
    ran = project.cli(
        "run", STORED / "plan.yml", "--resume", STORED / name, env={"HTTP_PROXY": proxy.url}
    )
    assert proxy.seen == []
    for step_id, result in stored["steps"].items():
        assert (ran[step_id]["response"], ran[step_id]["output"]) == (
            result["response"],
            result["output"],
        )
