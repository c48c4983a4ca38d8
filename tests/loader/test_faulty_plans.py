"""Each plan in faulty/ stands beside what is said about it. UPDATE_EXPECTED=1 rewrites the latter."""

import os
from pathlib import Path

import pytest

from ci_parallel import UsageError
from ci_parallel.loader.load import read_plan
from ci_parallel.loader.settings import Options
from ci_parallel.run.features import load
from ci_parallel.run.request import RunRequest

DIRECTORY = Path(__file__).parent / "faulty"


@pytest.mark.parametrize("name", sorted(path.stem for path in DIRECTORY.glob("*.yml")))
def test_what_is_said(name):
    with pytest.raises(UsageError) as rejection:
        load(
            RunRequest(
                source=read_plan(f"{name}.yml", DIRECTORY),
                options=Options(),
                workspace=DIRECTORY,
                environ={},
            )
        )
    expected = DIRECTORY / f"{name}.out"
    if os.environ.get("UPDATE_EXPECTED"):
        expected.write_text(f"{rejection.value}\n", "utf-8")
    assert f"{rejection.value}\n" == expected.read_text("utf-8")
