"""Runs whole commands, taking turns, and keeps the median of each."""

import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

COMMAND = str(Path(sys.executable).with_name("ci-parallel"))
PEERS = [sys.executable, str(Path(__file__).with_name("peers.py"))]


class Sample(NamedTuple):
    seconds: float
    megabytes: float
    # The CPU time of the process and its children.
    cpu_seconds: float


class Bench(NamedTuple):
    directory: Path
    url: str
    rounds: int

    def ours(self, name: str, plan: Any, command: str = "run") -> list[str]:
        (self.directory / f"{name}.json").write_text(json.dumps(plan))
        return [COMMAND, command, f"{name}.json"]

    def as_action(self, name: str, plan: Any) -> list[str]:
        """The command that runs a plan as the action, with all its files but no upload."""
        self.ours(name, plan)
        settings = {
            "INPUT_PLAN": f"{name}.json",
            "INPUT_OUTPUT_DIR": "ci-parallel-results",
            "INPUT_UPLOAD_ARTIFACT": "false",
            "GITHUB_ACTIONS": "true",
            "GITHUB_OUTPUT": "ci-parallel-results/outputs",
            "GITHUB_STEP_SUMMARY": "ci-parallel-results/summary",
        }
        return ["env", *(f"{key}={value}" for key, value in settings.items()), COMMAND, "action"]

    def once(
        self, command: list[str], expected: int = 0, interrupt_at: Path | None = None
    ) -> Sample:
        """With `interrupt_at`, sends SIGINT once that file exists, and counts from then."""
        # The same few variables for everybody, and none that names a proxy or a workflow's files.
        env = {
            name: os.environ[name]
            for name in ("PATH", "HOME", "LD_LIBRARY_PATH")
            if name in os.environ
        }
        # Otherwise Python would set LC_CTYPE, and only its children would load a locale.
        env["LC_ALL"] = "C"
        # Clearing away the last run is no part of this one.
        subprocess.run(["rm", "-rf", "ci-parallel-results"], cwd=self.directory, check=True)
        with (self.directory / "printed").open("wb") as printed:
            start = time.perf_counter()
            process = subprocess.Popen(
                command,
                cwd=self.directory,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=printed,
                stderr=printed,
            )
            if interrupt_at:
                while not interrupt_at.exists():
                    time.sleep(0.01)
                interrupt_at.touch()
                start = time.perf_counter()
                process.send_signal(signal.SIGINT)
            _, status, usage = os.wait4(process.pid, 0)
            seconds = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode != expected:
            sys.exit(
                f"{command} exited with {process.returncode}:\n"
                + (self.directory / "printed").read_text()[-2000:]
            )
        megabytes = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)
        return Sample(seconds, megabytes, usage.ru_utime + usage.ru_stime)

    def race(self, *commands: list[str], factor: int = 1) -> list[Sample]:
        rounds = [[self.once(command) for command in commands] for _ in range(self.rounds * factor)]
        return [
            Sample(*map(statistics.median, zip(*samples, strict=True)))
            for samples in zip(*rounds, strict=True)
        ]

    def median_of(
        self, command: list[str], figure: Callable[[Any], float], expected: int = 0
    ) -> float:
        """A figure that is read from the run's own results."""
        figures = []
        for _ in range(self.rounds):
            self.once(command, expected)
            figures.append(
                figure(
                    json.loads((self.directory / "ci-parallel-results/results.json").read_bytes())
                )
            )
        return statistics.median(figures)


@contextmanager
def started_bench(rounds: int) -> Iterator[Bench]:
    server = [sys.executable, str(Path(__file__).with_name("server.py"))]
    with (
        tempfile.TemporaryDirectory() as directory,
        subprocess.Popen(server, stdout=subprocess.PIPE) as process,
    ):
        try:
            port = int(process.stdout.readline())
            yield Bench(Path(directory), f"http://127.0.0.1:{port}", rounds)
        finally:
            process.terminate()


class Row(NamedTuple):
    what: str
    figure: str
    ratio: float | None = None
    # The upper limit on `ratio`, or on `amount` if there is no ratio.
    most: float | None = None
    amount: float = 0

    def __str__(self) -> str:
        ratio = "" if self.ratio is None else f"{self.ratio:.2f}"
        verdict = (
            ""
            if self.most is None
            else f"{self.most:g}: {'met' if (self.ratio or self.amount) <= self.most else 'MISSED'}"
        )
        return f"| {self.what} | {self.figure} | {ratio} | {verdict} |"


def against(what: str, seconds: float, base: float, most: float | None = None) -> Row:
    return Row(what, f"{seconds:.3g} s", seconds / base, most)
