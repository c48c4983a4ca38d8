"""Strings as steps, `min_items`, `max_parallel: auto`, and the stdin source."""

import os

import pytest

from ci_parallel import UsageError
from ci_parallel.system.process.resources import usable_cpus
from tests.support.virtual import load, simulate


def test_a_string_is_a_run_step_that_is_named_after_it(project):
    ran = project.run("- echo a\n- true\n- parallel: ['echo {{ 1 + 1 }}']")
    assert (ran["step_1"]["name"], ran["step_3"]["output"]) == ("echo a", {"step_1": "2"})


def test_set_reaches_a_string(project):
    assert project.run("['false']", "--set", "step_1.tolerate=1").code == 0


def test_a_command_with_a_colon_gets_a_hint():
    with pytest.raises(UsageError, match="needs quotes"):
        load("- echo note: done")


@pytest.mark.parametrize(("least", "status"), [(3, "completed"), (4, "failed")])
def test_min_items_counts_before_batches(least, status):
    run = simulate(
        f"[{{for_each: [1, 2, 3], batch: 2, min_items: {least}, tolerate: all, run: 1}}]"
    )
    assert run.status == status
    assert status == "completed" or run.failures == [("step_1", "ITEMS_ERROR", False)]


def test_min_items_counts_the_items_of_all_shards(project):
    plan = [{"for_each": [1], "min_items": 1, "shard": True, "run": "true"}]
    assert project.run(plan, "--shard", "2/2").code == 0


def test_auto_is_the_usable_cpus_up_to_the_ceiling(monkeypatch):
    monkeypatch.setattr("ci_parallel.loader.checker.usable_cpus", lambda: 64)
    assert load("[{for_each: [1], max_parallel: auto, run: a}]").plan.max_jobs == 32


def test_run_takes_it_from_j(project):
    ran = project.run("['true']", "-j", "auto")
    assert ran.events[0]["settings"]["run_limit"] == min(usable_cpus(), 32)


V1 = "sys/fs/cgroup/cpu/cpu.cfs_"


@pytest.mark.parametrize(
    ("cgroup", "files", "count"),
    [
        ("", {}, 16),
        ("0::/", {"sys/fs/cgroup/cpu.max": "max 100000"}, 16),
        ("0::/", {"sys/fs/cgroup/cpu.max": "250000 100000"}, 3),
        ("0::/a/b", {"sys/fs/cgroup/a/cpu.max": "50000 100000"}, 1),
        ("4:cpu,cpuacct:/docker/1", {f"{V1}quota_us": "200000", f"{V1}period_us": "100000"}, 2),
        ("4:cpu,cpuacct:/", {f"{V1}quota_us": "-1", f"{V1}period_us": "100000"}, 16),
    ],
)
def test_a_cgroups_quota_counts(project, monkeypatch, cgroup, files, count):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(16), raising=False)
    for name, text in {"proc/self/cgroup": cgroup, **files}.items():
        project.write(name, text)
    assert usable_cpus(project.path) == count


STDIN = {"for_each": {"stdin": "lines"}, "run": "echo {{ item }}"}


@pytest.mark.parametrize(
    ("keys", "output"),
    [
        ({"run": "echo {{ loop.total }}"}, ["3"] * 3),
        ({"batch": 2}, ["a b", "c"]),
        ({"tolerate": "34%", "run": "test {{ item }} != a"}, None),
    ],
)
def test_a_loop_that_needs_all_of_stdin_waits_for_it(project, keys, output):
    ran = project.run([{**STDIN, **keys}], stdin=b"a\nb\nc")
    assert (ran.code, output and ran.only["output"]) == (0, output)


def test_only_one_loop_reads_stdin(project):
    assert "read already" in project.run([STDIN, STDIN], stdin=b"a\n").error


def test_a_dry_run_does_not_read_it(project):
    assert "does not read stdin" in project.run([STDIN], "--dry-run").stdout


def test_it_is_no_axis():
    with pytest.raises(UsageError, match="cannot be an axis"):
        load("[{for_each: {matrix: {a: {stdin: lines}}}, run: a}]")


def test_merge_has_every_item_of_a_loop_that_started_early(project):
    plan = [{"id": "a", **STDIN}, {"for_each": [1], "shard": True, "run": "true"}]
    project.run(plan, "--shard", "1/1", "--output-dir", "shard", stdin=b"a\nb")
    assert project.cli("merge", "plan.yml", "shard")["a"]["output"] == ["a", "b"]


@pytest.mark.parametrize("key", ["live: true", "idle_timeout: 1", "stop_grace: 1"])
def test_a_key_for_processes_is_rejected_on_a_model_api_but_may_be_inherited(key):
    runners = "runners: {ai: {type: openai, url: 'http://a', model: m}}"
    assert load(f"{{{runners}, defaults: {{{key}}}, steps: [{{prompt: a}}]}}")
    with pytest.raises(UsageError, match="starts none"):
        load(f"{{{runners}, steps: [{{prompt: a, {key}}}]}}")


def test_live_and_quiet_exclude_each_other():
    with pytest.raises(UsageError, match="both"):
        load("[{run: a, live: true, quiet: true}]")


@pytest.mark.parametrize("name", ["-", "/dev/stdin"])
def test_stdin_cannot_hold_both_the_plan_and_the_items(project, name):
    ran = project.cli("run", name, stdin=b"[{for_each: {stdin: lines}, run: a}]")
    assert (ran.code, "stdin holds the plan" in ran.stderr) == (2, True)
