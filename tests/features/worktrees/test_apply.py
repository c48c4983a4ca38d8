import asyncio
import os
import shutil
from pathlib import Path

import pytest

from ci_parallel import run_plan
from ci_parallel.system.git import writing
from tests.support.github import Step
from tests.support.repository import codes_of, edits, git_directory_of, landing, texts_in

UNTOUCHED = {"a.txt": "a\n", "b.txt": "b\n", "c.txt": "c\n"}
CONFLICTING = ("echo 1 > a.txt", "echo 2 > b.txt", "echo 3 > a.txt; echo 3 > c.txt")


def test_patches_are_left_uncommitted_in_the_workspace(repo):
    before = git_directory_of(repo)
    ran = repo.run(
        [
            edits("echo 1 > a.txt", "true", "rm b.txt; echo 2 > d.txt"),
            {"id": "land", "apply": "edit"},
        ]
    )
    assert texts_in(repo.path) == {"a.txt": "1\n", "c.txt": "c\n", "d.txt": "2\n"}
    assert ran["land"]["changes"] == {
        "files": ["a.txt", "b.txt", "d.txt"],
        "patch_file": "patches/land.patch",
    }
    added = {path.parent.name for path in git_directory_of(repo).keys() - before.keys()}
    assert (added, ran.results["counts"]["completed"]) == ({"pack"}, 3)
    assert before.items() <= git_directory_of(repo).items()


def test_edits_to_one_file_are_merged_three_way(repo):
    repo.write("a.txt", "1\n2\n3\n4\n")
    repo.run(
        [
            edits(
                "perl -pi -e s/1/one/ a.txt",
                "perl -pi -e s/3/three/ a.txt",
                "perl -pi -e s/1/one/ a.txt",
            ),
            landing(),
        ]
    )
    assert (repo / "a.txt").read_text() == "one\n2\nthree\n4\n"


def test_an_edit_follows_a_file_that_another_patch_renamed(repo):
    repo.write("a.txt", "1\n2\n3\n4\n")
    repo.run([edits("mv a.txt d.txt", "echo 5 >> a.txt"), landing()])
    assert texts_in(repo.path) == {"b.txt": "b\n", "c.txt": "c\n", "d.txt": "1\n2\n3\n4\n5\n"}


def test_of_two_that_conflict_the_later_one_is_left_out_whole(repo):
    ran = repo.run([edits(*CONFLICTING), landing("all")])
    assert ran.error == "CONFLICT: it conflicts with edit[0] (echo 1 > a.txt) in a.txt"
    assert (ran.code, texts_in(repo.path)) == (0, {"a.txt": "1\n", "b.txt": "2\n", "c.txt": "c\n"})


@pytest.mark.parametrize(
    "scripts",
    [
        ("echo 1 > a.txt", "rm a.txt"),
        ("echo 1 > new", "echo 2 > new"),
        ("echo 1 > new", "mkdir new; echo 2 > new/x"),
        (r"printf '\0 1' > a.txt", r"printf '\0 2' > a.txt"),
    ],
)
def test_every_kind_of_conflict_is_found(repo, scripts):
    assert codes_of(repo.run([edits(*scripts), landing("all")])["land"]) == [
        "completed",
        "CONFLICT",
    ]


def test_the_workspace_changes_only_if_the_step_completes(repo):
    ran = repo.run([edits(*CONFLICTING), landing()])
    assert (ran.code, codes_of(ran["land"])) == (1, ["skipped", "skipped", "CONFLICT"])
    assert texts_in(repo.path) == UNTOUCHED


def test_a_patch_can_conflict_with_a_later_change_to_the_workspace(repo):
    ran = repo.run([edits("echo 1 > a.txt"), {"run": "echo 2 > a.txt"}, landing()])
    assert "conflicts with changes that were made to the workspace meanwhile in a.txt" in ran.error
    assert (repo / "a.txt").read_text() == "2\n"


def test_a_file_that_changes_during_the_check_is_not_overwritten(repo):
    ran = repo.run(
        [edits("echo 1 > a.txt; echo 1 > b.txt"), landing(check=f"echo mine > {repo / 'b.txt'}")]
    )
    assert (ran.code, texts_in(repo.path)) == (1, {**UNTOUCHED, "b.txt": "mine\n"})


def test_of_two_that_break_the_check_together_the_later_one_is_left_out(repo):
    scripts = ("touch x", "touch bad", "touch fine", "touch y")
    check = "test ! -e bad && ! { test -e x && test -e y; }"
    ran = repo.run([edits(*scripts), landing("all", check=check)])
    assert codes_of(ran["land"]) == ["completed", "CHECK_FAILED", "completed", "CHECK_FAILED"]
    assert texts_in(repo.path).keys() - UNTOUCHED.keys() == {"x", "fine"}


def test_a_patch_that_conflicted_only_with_a_broken_one_is_applied(repo):
    ran = repo.run(
        [edits("echo bad > a.txt", "echo good > a.txt"), landing("all", check="! grep bad a.txt")]
    )
    assert (codes_of(ran["land"]), (repo / "a.txt").read_text()) == (
        ["CHECK_FAILED", "completed"],
        "good\n",
    )


@pytest.mark.slow
def test_one_bad_patch_among_64_takes_at_most_16_checks(repo):
    loop = edits(for_each={"range": 64}, run="touch {{ item }}")
    ran = repo.run([loop, landing("all", check=f"echo >> {repo / '../checks'}; test ! -e 41")])
    assert [one["key"] for one in ran.results["failures"]] == ["land[41]"]
    assert len((repo / "../checks").read_text()) <= 16


def test_a_check_that_fails_with_no_patch_fails_the_step_whatever_it_tolerates(repo):
    ran = repo.run([edits("touch x"), landing("all", check="echo it was broken; false")])
    assert (ran.code, texts_in(repo.path)) == (1, UNTOUCHED)
    assert ran.error.startswith("CHECK_FAILED: even with no patch, `check` fails")
    assert "| it was broken" in ran.stderr


def test_patches_may_repair_a_check_that_failed_before(repo):
    assert repo.run([edits("touch x", "touch y"), landing(check="test -e x -a -e y")]).code == 0


@pytest.mark.parametrize("script", ["touch x; exit 1", "touch bad"])
def test_it_fails_if_something_failed_and_nothing_was_applied(repo, script):
    ran = repo.run([edits(script, "true", tolerate="all"), landing("all", check="test ! -e bad")])
    assert (ran.code, ran["land"]["error"]["message"]) == (
        1,
        "no patch was applied: edit[0] failed",
    )


def test_with_nothing_to_apply_it_completes_and_says_so(repo):
    ran = repo.run([edits("true"), landing()])
    assert (ran.code, "land has 0 patches to apply; edit[0] changed nothing" in ran.stderr) == (
        0,
        True,
    )


def test_the_check_gets_the_same_copies_and_links(repo):
    repo.write(".gitignore", ".env\n")
    repo.write(".env", "x")
    ran = repo.run([edits("touch x", worktree={"copy": ".env"}), landing(check="cat .env x")])
    assert ran.code == 0


def test_a_patch_is_not_applied_if_a_later_step_of_its_item_failed(repo):
    steps = [{"worktree": True, "run": "touch {{ item }}"}, {"assert": "item == 'x'"}]
    repo.run([{"id": "edit", "for_each": ["x", "y"], "tolerate": "all", "steps": steps}, landing()])
    assert texts_in(repo.path).keys() - UNTOUCHED.keys() == {"x"}


@pytest.mark.parametrize("kind", ["parallel", "steps", "join", "plan"])
def test_it_finds_the_worktree_steps_in_any_group(repo, kind):
    members = [{"id": name, "worktree": True, "run": f"touch {name}"} for name in "xy"]
    steps = {
        "join": [*members, {"id": "edit", "action": "join", "depends_on": ["x", "y"]}],
        "plan": [{"id": "edit", "plan": {"steps": members}}],
    }.get(kind, [{"id": "edit", kind: members}])
    assert repo.run([*steps, landing()])["land"]["changes"]["files"] == ["x", "y"]


@pytest.mark.parametrize(
    ("template", "files"),
    [("step.edit.completed[1]", ["y"]), ("step.edit.completed[::2]", ["x", "z"])],
)
def test_from_may_pick_results(repo, template, files):
    ran = repo.run(
        [edits("touch x", "touch y", "touch z"), {"id": "land", "apply": f"{{{{ {template} }}}}"}]
    )
    assert ran["land"]["changes"]["files"] == files


@pytest.mark.parametrize(
    ("template", "said"),
    [
        ("step.edit.results[0]", "edit[0], which is failed"),
        ("step.edit.response", "must give results"),
    ],
)
def test_from_must_pick_completed_results(repo, template, said):
    ran = repo.run(
        [edits("touch x; false", tolerate="all"), {"id": "land", "apply": f"{{{{ {template} }}}}"}]
    )
    assert (ran.code, said in ran["land"]["error"]["message"]) == (1, True)


def test_its_result_is_like_a_loops(repo):
    show = "echo {{ step.land.completed | map(attribute='index') | join }} {{ step.land.failed[0].error.code }} {{ step.land.changes.files }}"
    ran = repo.run([edits(*CONFLICTING), landing("all"), {"id": "show", "run": show}])
    assert ran["show"]["response"] == "01 CONFLICT a.txt b.txt"


def test_a_false_assertion_on_it_leaves_the_workspace_as_it_was(repo):
    step = {**landing("all"), "assert": "result.failed | length == 0"}
    ran = repo.run([edits(*CONFLICTING), step])
    assert (ran["land"]["error"]["code"], texts_in(repo.path)) == ("ASSERTION_FAILED", UNTOUCHED)


def test_commit_makes_one_for_each_patch_and_leaves_other_work_uncommitted(repo):
    repo.write("c.txt", "mine\n")
    repo.git("config", "user.name", "The user")
    repo.git("config", "user.email", "user@example.com")
    loop = edits("a", "b", run="echo new > {{ name }}.txt", **{"as": "name"})
    repo.run([loop, landing(commit="Fix {{ name }} ({{ loop.index }})")])
    assert repo.git("log", "-2", "--format=%s by %an", "--name-only").split() == (
        [
            "Fix",
            "b",
            "(1)",
            "by",
            "The",
            "user",
            "b.txt",
            "Fix",
            "a",
            "(0)",
            "by",
            "The",
            "user",
            "a.txt",
        ]
    )
    assert repo.git("status", "--short", "-uno") == " M c.txt\n"
    repo.git("fsck", "--strict")


def test_a_timeout_during_the_check_changes_nothing(repo):
    ran = repo.run([edits("touch x"), {**landing("all", check="sleep 600"), "timeout": 1}])
    assert (ran["land"]["error"]["code"], texts_in(repo.path)) == ("TIMEOUT", UNTOUCHED)


def test_a_timeout_while_the_files_are_written_is_too_late(repo):
    slow = f'case "$*" in *"checkout-index -z"*) sleep 2.1;; esac; exec {shutil.which("git")} "$@"'
    repo.write("../bin/git", f"#!/bin/sh\n{slow}").chmod(0o755)
    plan = [edits("touch x"), {**landing(), "timeout": 2}, {"id": "next", "run": "test -e x"}]
    ran = repo.run(plan, env={"PATH": f"{repo / '../bin'}:{repo.env['PATH']}"})
    assert (ran.code, ran["next"]["status"]) == (0, "completed")


def test_a_file_that_cannot_be_copied_from_another_file_system_stays(tmp_path, monkeypatch):
    def fail(*arguments, **options):
        raise OSError

    (tmp_path / "new").write_text("new")
    (tmp_path / "target").write_text("old")
    monkeypatch.setattr(Path, "replace", fail)
    monkeypatch.setattr(shutil, "copyfileobj", fail)
    with pytest.raises(OSError):  # noqa: PT011
        writing._move(tmp_path / "new", tmp_path / "target")
    assert texts_in(tmp_path) == {"new": "new", "target": "old"}


def test_a_copy_has_the_mode_and_the_time_of_its_original(tmp_path):
    original, copy = tmp_path / "original", tmp_path / "copy"
    original.write_text("text")
    original.chmod(0o750)
    os.utime(original, (1000, 1000))
    writing._copy(original, copy)
    assert (copy.read_text(), copy.stat().st_mode & 0o777, copy.stat().st_mtime) == (
        "text",
        0o750,
        1000,
    )


def test_two_applies_at_once_both_land(repo):
    branches = [{"steps": [edits(f"touch {name}"), landing(check="sleep 0.2")]} for name in "xy"]
    assert repo.run([{"parallel": branches}]).code == 0
    assert texts_in(repo.path).keys() - UNTOUCHED.keys() == {"x", "y"}


REPORTED = [
    edits(
        "a", "b", "c", "d",
        run="echo {{ item }} > {{ item | replace('d', 'a') }}.txt; test {{ item ~ round.index }} != b0 -a {{ item }} != c",
        rounds=2, tolerate="all",
    ),
    landing("all"),
]  # fmt: skip


def test_the_log_shows_rounds_files_and_what_was_left_out(repo):
    repo.run([{"run": "echo > a.txt; echo > b.txt"}])
    log = repo.run(REPORTED).stderr
    for line in (
        "failed    edit[1]@0 (b) in ",
        " after 2 rounds; changed b.txt\n",
        "land has 3 patches to apply; edit[2] failed\n",
        "completed land[1] (b: edit[1]): changed b.txt\n",
        "tolerated land[2] (d: edit[3]): it conflicts with edit[0] (a) in a.txt\n",
        "4 jobs: 3 completed, 1 failed (1 tolerated); 1 patch left out\n",
    ):
        assert line in log


def test_the_summary_and_the_timeline_show_them_too(repo):
    repo.run([{"run": "echo > a.txt; echo > b.txt"}])
    repo.write("plan.yml", REPORTED)
    step = Step(
        repo, {"plan": "plan.yml", "upload-artifact": "false", "output-dir": "ci-parallel-results"}
    )
    assert "| `edit[1] (b)` | 2 | `b.txt` | ✅ applied |" in step.summary
    assert "left out: `it conflicts with edit[0] (a) in a.txt` |" in step.summary
    assert repo.cli("log", "ci-parallel-results").stdout.splitlines()[-4:] == [
        "edit[0] (a): 1 round; changed a.txt; applied",
        "edit[1] (b): 2 rounds; changed b.txt; applied",
        "edit[2] (c): 2 rounds; changed nothing; left out: exited with code 1",
        "edit[3] (d): 1 round; changed a.txt; left out: it conflicts with edit[0] (a) in a.txt",
    ]


def test_a_dry_run_describes_it_and_makes_no_worktree(repo):
    ran = repo.run(REPORTED, "--dry-run")
    assert (
        "in a worktree; up to 2 rounds" in ran.stdout.replace(",", ";"),
        "from edit" in ran.stdout,
    ) == (True, True)
    assert not (repo / "ci-parallel-results").exists()


@pytest.mark.parametrize(
    ("script", "named"),
    [
        ("echo '!my.log' >> .gitignore; echo agent > d/my.log", "d/my.log"),
        ("rm -r d; ln -s a.txt d", "d/my.log"),
        (": > .gitignore; mkdir d/my.log; touch d/my.log/x", "d/my.log"),
    ],
)
def test_a_patch_never_replaces_an_ignored_file(repo, script, named):
    repo.write(".gitignore", "*.log\n")
    repo.write("d/x", "x")
    repo.write("d/my.log", "precious")
    ran = repo.run([edits(script), landing()])
    assert ran.error == f"CONFLICT: it would replace {named}, which git ignores"
    assert (repo / "d/my.log").read_text() == "precious"


def test_a_changed_file_keeps_its_permissions(repo):
    for name in "ab":
        (repo / f"{name}.txt").chmod(0o600)
    repo.run([edits("echo 1 > a.txt; chmod +x b.txt"), landing()])
    assert [(repo / f"{name}.txt").stat().st_mode & 0o777 for name in "ab"] == [0o600, 0o700]


@pytest.mark.parametrize("lock", ["index.lock", "refs/heads/main.lock"])
def test_a_commit_that_cannot_be_made_changes_nothing(repo, lock):
    repo.write(f".git/{lock}", "")
    ran = repo.run([edits("echo 1 > a.txt", "touch new"), landing(commit="Edit")])
    assert (ran["land"]["error"]["code"], texts_in(repo.path)) == ("GIT_ERROR", UNTOUCHED)
    assert (repo.git("log", "--format=%s"), repo.git("status", "-s", "-uno")) == ("work\n", "")


def test_a_file_that_cannot_be_written_undoes_the_rest(repo, monkeypatch):
    replace = Path.replace

    def replace_all_but_one(source, target):
        if Path(target).name == "z":
            shutil.rmtree(source.parent)
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", replace_all_but_one)
    monkeypatch.chdir(repo.path)
    plan = [
        edits("rm c.txt; echo 1 > a.txt; touch new; touch z; chmod +x z"),
        landing(commit="Edit"),
    ]
    results = asyncio.run(run_plan(repo.write("plan.yml", plan)))
    assert (results["error"]["code"], texts_in(repo.path)) == ("GIT_ERROR", UNTOUCHED)
    assert (repo.git("log", "--format=%s"), repo.git("status", "-s", "-uno")) == ("work\n", "")


def test_nothing_is_committed_during_a_merge(repo):
    repo.git("checkout", "-qb", "other")
    repo.write("c.txt", "theirs\n")
    repo.git("commit", "-qam", "theirs")
    repo.git("checkout", "-q", "main")
    repo.git("merge", "--no-ff", "--no-commit", "other")
    ran = repo.run([edits("echo 1 > a.txt"), landing(commit="Edit")])
    assert ran.error == "GIT_ERROR: cannot commit during a merge; finish or abort it first"


def test_a_list_that_failed_at_its_review_gives_no_patch(repo):
    steps = [{"worktree": True, "run": "touch x"}, {"run": "false"}]
    repo.run([{"id": "edit", "steps": steps}, {**landing("all"), "if": "always()"}])
    assert texts_in(repo.path) == UNTOUCHED
