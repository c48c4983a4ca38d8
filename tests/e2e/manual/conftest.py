import asyncio
import os

import pytest

from ci_parallel import run_plan


@pytest.fixture
def run(project, monkeypatch):
    """Runs a plan in this process, which saves the command's start-up, and returns its results."""
    monkeypatch.chdir(project.path)
    for name in os.environ.keys() - project.env.keys() - {"PYTEST_CURRENT_TEST"}:
        monkeypatch.delenv(name)

    def run(plan, env=None, loop=None, **options):
        for name, value in {"HOME": str(project.path), **(env or {})}.items():
            monkeypatch.setenv(name, value)
        with asyncio.Runner(loop_factory=loop and (lambda: loop)) as runner:
            return runner.run(run_plan(project.write("plan.yml", plan), **options))

    return run


@pytest.fixture
def run_step(run):
    """Runs a plan of one step, with a runner if one is given, and returns the step's result."""

    def run_step(step, runner=None, **options):
        plan = {"steps": [{**step, "id": "a"}]}
        if runner:
            plan.update(runners={"it": runner}, defaults={"runner": "it"})
        return run(plan, **options)["steps"]["a"]

    return run_step


@pytest.fixture
def turn_log(run):
    """Runs a plan, and returns the lines of its turn log, or those of one event."""

    def turn_log(plan, event=None, **options):
        lines = []
        run(plan, on_event=lines.append, **options)
        return [line for line in lines if event in (None, line["event"])]

    return turn_log
