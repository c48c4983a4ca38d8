import asyncio
import json
import re

import pytest

from ci_parallel.core.events import RunStarted, StepsPlanned, StepStarted
from ci_parallel.core.results import Work
from ci_parallel.report.console import Console
from ci_parallel.report.writer import BackgroundWriter
from ci_parallel.store.encoder import RecordEncoder
from ci_parallel.system.logs import Logs
from ci_parallel.system.redaction import Secrets
from tests.support.project import wait_until
from tests.support.virtual import NOWHERE, on_virtual_time

PLAN = """
    - {id: first, run: "echo '</script><img src=x onerror=alert(1)>'; [ -e again ] || ! touch again", retries: 1}
    - {id: each, for_each: [0.9, 0.1, 0.1, 0.1], max_parallel: 2, tolerate: 1, run: "sleep {{ item }}; [ {{ loop.index }} != 1 ]"}
    - {id: last, run: "echo '<b>bold</b>'; exit 1"}
    - {id: never, run: x}
"""


def test_the_timeline_as_data_and_as_text(project):
    directory = project.run(PLAN).directory
    timeline = json.loads(project.cli("log", directory, "--format", "json").stdout)
    jobs = {job["key"]: job for job in timeline["jobs"]}
    assert (timeline["critical_path"], timeline["lanes"], len(jobs["first"]["retries"])) == (
        ["first", "each[0]", "last"],
        2,
        1,
    )
    assert [jobs[f"each[{index}]"]["lane"] for index in range(4)] == [0, 1, 1, 1]
    assert jobs["each[3]"]["ready"] == jobs["each[0]"]["ready"] < jobs["each[3]"]["start"]
    text = project.cli("log", directory / "turn-log.jsonl").stdout
    for line in (
        r"\* first +\|█+·+█+ +\| completed .*2 attempts",
        r"  each\[3\] \(0.1\) \| +·+█+ +\| completed .*queued",
        r"  never +\| +\| skipped +last failed",
        "tolerated",
    ):
        assert re.search(line, text)


@pytest.mark.parametrize(
    ("content", "said"),
    [(None, "there is no turn-log"), ("", "is empty"), ('{"event": "x"}', "not written by")],
)
def test_what_is_no_run(project, content, said):
    if content is not None:
        project.write("turn-log.jsonl", content)
    ran = project.cli("log", ".")
    assert (ran.code, said in ran.stderr) == (2, True)


def test_the_heartbeat_names_what_still_runs():
    written = []
    writer = BackgroundWriter(written.append)

    async def main():
        console = Console(writer, RecordEncoder(Secrets(), Logs(NOWHERE, None)), abridges=True)
        setting = {"value": 1, "from": "built in"}
        console(
            RunStarted(100, "1", "plan", {"max_parallel": setting, "failure_mode": setting}, {})
        )
        console(StepsPlanned(100, "", "plan", ["slow"], 1, False))
        console(StepStarted(100, "slow", "slow", "run", Work(), None, False))
        await asyncio.sleep(61)

    on_virtual_time(main())
    writer.close()
    wait_until(lambda: writer.is_flushed)
    assert b"".join(written).decode().splitlines()[-2:] == [
        f"progress  0 of 1 jobs ended; running: slow for {time}" for time in ("30s", "1m")
    ]
