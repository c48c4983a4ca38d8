"""`artifacts`, in one run and through a merge."""

import asyncio
import os
import shutil
import signal
from contextlib import closing
from types import SimpleNamespace

import pytest

from ci_parallel import UsageError
from ci_parallel.store.directory import OutputDirectory
from tests.support.caching import state_of
from tests.support.project import wait_until
from tests.support.virtual import load, simulate

SHARDED = {
    "id": "a",
    "for_each": [1, 2],
    "shard": True,
    "run": "mkdir -p out; echo {{ item }} > out/.{{ item }}; chmod 755 out/.{{ item }}",
    "artifacts": "out/.{{ item }}",
}


def kept(ran):
    files = state_of(ran.directory / "artifacts").items()
    return {path: content for path, (_, content) in files if content is not None}


def run_shards(project, plan, **env):
    for number in (1, 2):
        options = ["--shard", f"{number}/2", "--output-dir", f"shards/{number}"]
        project.run(plan, *options, env=env)
        shutil.rmtree(project / "out", ignore_errors=True)


@pytest.mark.parametrize("end", ["true", "false", "sleep 60"])
def test_they_are_copied_however_the_step_ends_and_before_the_next_starts(project, end):
    step = {"run": f"mkdir -p r/d; echo 1 | tee r/d/.a r/b.tmp; {end}", "timeout": 1}
    ran = project.run(
        [step | {"artifacts": ["r", "!**/*.tmp"]}, {"if": "always()", "run": "rm -r r"}]
    )
    assert kept(ran) == {"r/d/.a": b"1\n"}


def test_they_are_copied_after_a_signal(project):
    process = project.launch([{"run": "echo 1 > a; touch started; sleep 60", "artifacts": "a"}])
    wait_until((project / "started").exists)
    process.send_signal(signal.SIGTERM)
    assert kept(project.finish(process)) == {"a": b"1\n"}


def test_a_group_and_a_worktree_have_them_too(project):
    project.commit()
    plan = [
        {"steps": [{"run": "echo 1 > a"}], "artifacts": "a"},
        {"run": "echo 2 > b", "worktree": True, "artifacts": "b"},
        {"if": "false", "run": "true", "artifacts": "plan.yml"},
    ]
    assert kept(project.run(plan)) == {"a": b"1\n", "b": b"2\n"}


def test_a_slow_copy_holds_up_later_steps_but_not_fail_fast():
    def watch(key, root, patterns):
        return lambda is_beside: asyncio.ensure_future(asyncio.sleep(5))

    plan = "[{parallel: [{run: 1 fail, artifacts: a}, {run: 9}]}, {if: always(), run: 1}]"
    run = simulate(plan, given={"artifacts": SimpleNamespace(watch=watch)})
    assert [(one.start, one.end) for one in run.attempts] == [(0, 1), (0, 1), (6, 7)]


def test_secrets_are_masked_and_a_binary_with_one_is_left_out(project):
    script = r"""
        mkdir r; echo "is $A_TOKEN" > r/text; echo 'hunter2&amp;hunter2' > r/xml
        printf '\0%s' "$A_TOKEN" > r/bad; printf '\0fine' > r/good
    """
    ran = project.run([{"run": script, "artifacts": "r"}], env={"A_TOKEN": "hunter2&hunter2"})
    assert kept(ran) == {"r/text": b"is ***\n", "r/xml": b"***\n", "r/good": b"\0fine"}
    assert "r/bad is left out, since it is binary and holds a secret" in ran.stderr


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "utf-32"])
def test_a_wide_text_with_a_secret_is_left_out(project, encoding):
    project.write("wide", "is hunter2hunter2".encode(encoding))
    ran = project.run([{"run": "true", "artifacts": "wide"}], env={"A_TOKEN": "hunter2hunter2"})
    assert (kept(ran), "wide is left out" in ran.stderr) == ({}, True)


def test_a_link_that_leads_outside_and_a_pattern_without_a_file_get_warnings(project):
    project.write("../private", "x")
    ran = project.run([{"run": "ln -s ../private a", "artifacts": ["a", "none/*"]}])
    assert (ran.code, kept(ran)) == (0, {})
    assert "'none/*' matches no file, a is left out, since it is outside" in ran.stderr


def test_a_path_outside_the_workspace_is_refused():
    with pytest.raises(UsageError, match="outside the workspace"):
        load("[{run: a, artifacts: ../a}]")


def test_the_next_run_removes_them_and_nothing_else(project):
    project.run([{"run": "mkdir d; touch d/a", "artifacts": "d"}])
    project.write("ci-parallel-results/artifacts/mine", "")
    assert os.listdir(project.run([{"run": "true"}]).directory / "artifacts") == ["mine"]


def test_a_copy_that_cannot_be_written_fails_the_run(project):
    ran = project.run([{"run": "touch a ci-parallel-results/artifacts", "artifacts": "a"}])
    assert (ran.code, ran.results["error"]["code"]) == (1, "OUTPUT_ERROR")


def test_merge_puts_them_back_with_their_modes_before_later_steps(project):
    run_shards(project, [SHARDED, {"id": "b", "run": "test -x out/.1; cat out/.[12]"}])
    (project / "shards/1/artifacts/out/.1").chmod(0o644)  # as an upload does
    ran = project.cli("merge", "plan.yml", "shards")
    assert (ran["b"]["response"], kept(ran)) == ("1\n2", {"out/.1": b"1\n", "out/.2": b"2\n"})


def test_only_the_latest_attempts_count(project):
    plan = [SHARDED | {"run": "mkdir -p out; echo $GITHUB_RUN_ATTEMPT > out/.{{ item }}"}]
    run_shards(project, plan, GITHUB_RUN_ATTEMPT="1")
    project.run(
        plan, "--shard", "1/2", "--output-dir", "shards/again", env={"GITHUB_RUN_ATTEMPT": "2"}
    )
    assert kept(project.cli("merge", "plan.yml", "shards")) == {"out/.1": b"2\n", "out/.2": b"1\n"}


@pytest.mark.parametrize(("content", "code"), [("same", 0), ("{{ item }}", 2)])
def test_two_shards_may_have_one_path_only_with_the_same_content(project, content, code):
    run_shards(project, [SHARDED | {"run": f"echo {content} > x", "artifacts": "x"}])
    ran = project.cli("merge", "plan.yml", "shards")
    assert (ran.code, "x differs between shard 1" in ran.stderr) == (code, bool(code))


def test_a_file_that_the_upload_lost_is_an_error(project):
    run_shards(project, [SHARDED])
    (project / "shards/2/artifacts/out/.2").unlink()
    ran = project.cli("merge", "plan.yml", "shards")
    assert (ran.code, "is missing or has changed" in ran.stderr, (project / "out").exists()) == (
        2,
        True,
        False,
    )


@pytest.mark.parametrize(
    "damage",
    [
        lambda index: index.unlink(),
        lambda index: index.write_bytes(b""),
        lambda index: index.write_bytes(index.read_bytes()[:-15]),
    ],
    ids=["missing", "empty", "cut short"],
)
def test_a_damaged_index_is_an_error(project, damage):
    run_shards(project, [SHARDED])
    damage(project / "shards/2/artifacts.jsonl")
    ran = project.cli("merge", "plan.yml", "shards")
    assert (ran.code, "2/artifacts.jsonl is missing or has changed" in ran.stderr) == (2, True)


def test_a_file_that_is_left_out_takes_its_earlier_copy_with_it(project):
    scripts = ["mkdir out; echo old > out/k", r"printf 'new\0%s' $A_TOKEN > out/k"]
    steps = [{"run": script, "artifacts": "out/k"} for script in scripts]
    plan = [{"for_each": [1, 2], "shard": True, "steps": steps}]
    run_shards(project, plan, A_TOKEN="hunter2hunter2")
    assert project.cli("merge", "plan.yml", "shards").code == 0
    assert list(project.path.rglob("k")) == []


def test_merge_warns_of_the_files_in_which_secrets_are_masked(project):
    step = SHARDED | {"run": "mkdir out; echo hunter{{ item }}hunter2 > out/.{{ item }}"}
    run_shards(project, [step], A_TOKEN="hunter2hunter2")
    merged = project.cli("merge", "plan.yml", "shards")
    assert (merged.code, "out/.2 was stored with a secret masked" in merged.stderr) == (0, True)
    assert not (project / "out/.2").exists()


@pytest.mark.parametrize(("mode", "is_left"), [(0o755, True), (0o644, False)])
def test_merge_leaves_a_file_alone_that_has_the_right_content_and_mode(project, mode, is_left):
    run_shards(project, [SHARDED])
    (file := project.write("out/.1", b"1\n")).chmod(mode)
    before = file.stat().st_ino
    project.cli("merge", "plan.yml", "shards")
    assert (file.stat().st_ino == before, file.stat().st_mode & 0o777) == (is_left, 0o755)


def test_merge_writes_nothing_through_a_link_that_leads_outside(project):
    run_shards(project, [SHARDED])
    (project / "out").symlink_to(project.path.parent / "tmp")
    assert (project.cli("merge", "plan.yml", "shards").code, os.listdir(project / "out")) == (2, [])


def test_merge_puts_nothing_back_while_another_run_has_its_directory(project):
    run_shards(project, [SHARDED])
    with closing(OutputDirectory(project / "ci-parallel-results")):
        ran = project.cli("merge", "plan.yml", "shards")
    assert ("another run is using" in ran.stderr, (project / "out").exists()) == (True, False)


def test_merge_repeats_a_shards_warning(project):
    run_shards(project, [SHARDED | {"artifacts": "none"}])
    assert (
        "artifacts of a[1]: 'none' matches no file"
        in project.cli("merge", "plan.yml", "shards").stderr
    )


def test_merge_warns_of_content_that_it_replaces(project):
    run_shards(project, [SHARDED])
    project.write("out/.1", "other")
    assert "replaced other content in out/.1" in project.cli("merge", "plan.yml", "shards").stderr


def test_merge_does_not_replace_a_file_with_its_masked_copy(project):
    project.env["A_TOKEN"] = "hunter2hunter2"
    original = project.write("x", "hunter2hunter2")
    run_shards(project, [SHARDED | {"artifacts": "x"}])
    assert (project.cli("merge", "plan.yml", "shards").code, original.read_text()) == (
        0,
        "hunter2hunter2",
    )


def test_an_item_in_two_shards_is_reported_before_its_artifact_is(project):
    plan = [SHARDED | {"run": "echo $$ > x{{ item }}", "artifacts": "x{{ item }}"}]
    project.run([SHARDED | {"run": "sleep 0.$((2 * {{ item }} - 2))"}], "--output-dir", "timed")
    run_shards(project, plan)
    project.run(plan, "--shard", "1/2", "--output-dir", "shards/1", "--timings", "timed")
    assert (
        "several had a[1] (2, shards 1 and 2)" in project.cli("merge", "plan.yml", "shards").stderr
    )


def test_a_resumed_run_makes_them_again(project):
    plan = [{"reuse": True, "steps": [{"run": "echo 1 > a", "artifacts": "a"}]}]
    project.run(plan)
    (project / "a").unlink()
    assert kept(project.run(plan, "--resume", "ci-parallel-results")) == {"a": b"1\n"}


def test_a_reused_worktree_says_so_if_its_artifacts_are_gone(project):
    project.commit()
    plan = [{"run": "touch a", "worktree": True, "artifacts": "a"}]
    (project.run(plan).directory / "artifacts/a").unlink()
    ran = project.run(plan, "--resume", "ci-parallel-results")
    assert "is reused, and no artifacts were stored with it" in ran.stderr


@pytest.mark.parametrize(
    "keys",
    [
        {"artifacts": "out/report", "max_parallel": 1},
        {"artifacts": "out", "max_parallel": 1},
        {"artifacts": "out/*", "max_parallel": 1, "worktree": True},
    ],
)
def test_the_second_item_with_other_content_fails_and_names_the_first(project, keys):
    project.commit()
    script = "mkdir -p out; sleep 0.02; echo {{ item }} > out/report"
    plan = [{"id": "s", "for_each": ["a", "b"], "run": script, **keys}]
    for _ in range(2):
        ran = project.run(plan, "--resume", "ci-parallel-results")
        assert ran.error.startswith("OUTPUT_ERROR: artifacts: s[0]")
        assert "has already kept other content as out/report" in ran.error
        assert (ran.directory / "artifacts/out/report").read_text() == "a\n"


def test_so_does_one_that_wrote_the_file_at_the_same_time(project):
    script = "echo {{ item }} > out; touch {{ item }}; until [ -e a -a -e b ]; do sleep 0.01; done"
    ran = project.run([{"for_each": ["a", "b"], "run": script, "artifacts": "out"}])
    assert (ran.code, "was writing out at the same time" in ran.error) == (1, True)


@pytest.mark.parametrize(
    ("script", "glob"),
    [
        ("echo same > r/0", "r/0"),
        ("echo {{ item }} >> r/0", "r/0"),
        ("echo new > r/{{ item }}", "r/*"),
        ("true", "r/0"),
    ],
    ids=["the same content", "appended", "left by an earlier run", "not written"],
)
def test_items_may_share_a_file_if_nothing_is_lost(project, script, glob):
    for name in "012":
        project.write(f"r/{name}", "old\n")
    ran = project.run(
        [{"for_each": [0, 1, 2], "max_parallel": 1, "run": script, "artifacts": glob}]
    )
    assert (ran.code, (ran.directory / "artifacts/r/0").read_text()) == (
        0,
        (project / "r/0").read_text(),
    )


def test_a_reused_worktree_step_has_its_artifacts(project):
    project.write(".gitignore", "dist\nplan.yml")
    project.commit()
    build = {
        "run": "mkdir dist; echo {{ item }} > dist/{{ item }}; chmod +x dist/*",
        "artifacts": "dist",
    }
    project.run([{"for_each": ["a", "b"], "worktree": True, "steps": [build]}])
    project.run([{"run": "true"}])
    for _ in range(2):
        ran = project.run(
            [{"for_each": ["b", "a"], "worktree": True, "steps": [build]}],
            "--resume",
            "ci-parallel-results",
        )
        kept = {
            path.name: (path.read_text(), os.access(path, os.X_OK))
            for path in ran.directory.glob("artifacts/dist/*")
        }
        assert (ran.results["reused_count"], kept) == (2, {"a": ("a\n", True), "b": ("b\n", True)})
