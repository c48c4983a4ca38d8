"""No finished worktree step runs again, and no patch is applied twice."""

import shutil
import time

import pytest

from ci_parallel.features.worktrees.history import read_applies
from tests.support.project import Project, wait_until
from tests.support.repository import codes_of, edits, landing, texts_in
from tests.support.server import completion, echo

HERE = ["--resume", "ci-parallel-results"]


@pytest.fixture
def ran_items(repo):
    """Gives the items that have run since it was last called."""
    repo.env["RAN"] = str(path := repo.path.parent / "ran")

    def read():
        items = sorted(path.read_text().split()) if path.exists() else []
        path.unlink(missing_ok=True)
        return "".join(items)

    return read


def appending(items="abc", **keys):
    script = "echo {{ item }} >> $RAN; echo more >> {{ item }}.txt"
    return edits(*items, **{"run": script, **keys})


def reset(repo):
    repo.git("checkout", "--", ".")


def clone_of(repo, name):
    shutil.copytree(repo.path, repo.path.parent / name)
    clone = Project(repo.path.parent / name)
    clone.env.update(repo.env)
    return clone


# b passes in its second round, c never does, e conflicts with d, and f breaks the check.
MIXED = [
    {
        "id": "edit",
        "for_each": list("abcdef"),
        "shard": True,
        "worktree": True,
        "rounds": 2,
        "tolerate": "all",
        "max_parallel": 1,
        "steps": [
            {
                "run": "echo {{ item }} >> $RAN; echo {{ item }} >> {{ item | replace('e', 'd') }}.txt"
            },
            {"run": 'test {{ item }} != "$HANGS" || sleep 600'},
            {"run": "test {{ item }} != c -a {{ item ~ round.index }} != b0"},
        ],
    },
    landing("all", check="test ! -e f.txt"),
]
FINAL = {"a.txt": "a\na\n", "b.txt": "b\nb\nb\n", "c.txt": "c\n", "d.txt": "d\n"}
FATES = ["completed", "completed", "completed", "CONFLICT", "CHECK_FAILED"]


def test_killed_half_way_and_resumed(repo, ran_items):
    process = repo.launch(MIXED, env={"HANGS": "d"})
    log = repo / "ci-parallel-results/turn-log.jsonl"
    wait_until(
        lambda: (
            log.exists()
            and "edit[3]@0/step_2"
            in log.read_text().partition("edit[3]@0/step_1")[2].partition("step_completed")[2]
        )
    )
    process.kill()
    repo.finish(process)
    assert ran_items() == "abbccd"

    ran = repo.run(MIXED, *HERE)
    assert (ran_items(), codes_of(ran["land"]), texts_in(repo.path)) == ("ccdef", FATES, FINAL)
    assert ran["edit"]["results"][1]["rounds"] == 2


def test_three_shards_and_a_merge_give_the_same_files(repo, ran_items):
    repo.write("plan.yml", MIXED)
    for number in (1, 2, 3):
        clone = clone_of(repo, f"machine-{number}")
        assert clone.cli("run", "plan.yml", "--shard", f"{number}/3").code == 0
        shutil.move(clone / "ci-parallel-results", repo.path.parent / f"shards/{number}")
        shutil.rmtree(clone.path)
    ran_items()
    ran = repo.cli("merge", "plan.yml", "../shards")
    assert (ran_items(), codes_of(ran["land"]), texts_in(repo.path)) == ("", FATES, FINAL)
    assert (
        "+b\n" in (ran.directory / ran["edit"]["results"][1]["changes"]["patch_file"]).read_text()
    )


def test_merge_rejects_a_patch_that_was_altered(repo, ran_items):
    repo.run([appending(shard=True), landing("all")], "--shard", "1/1", "--output-dir", "shards/1")
    repo.write("shards/1/patches/edit.1.patch", "other")
    ran = repo.cli("merge", "plan.yml", "shards")
    assert "patches/edit.1.patch is missing or has been altered" in ran.error
    assert (ran.code, (repo / "a.txt").read_text()) == (1, "a\n")


@pytest.mark.slow
@pytest.mark.parametrize("commit", [{}, {"commit": "Fix {{ item }}"}])
def test_running_again_after_its_own_apply_applies_nothing_twice(repo, ran_items, commit):
    plan = [MIXED[0], landing("all", check="test ! -e f.txt", **commit)]
    repo.run(plan, *HERE)
    history = repo.git("log")
    for _ in range(2):
        ran_items()
        ran = repo.run(plan, *HERE)
        assert (ran_items(), codes_of(ran["land"]), texts_in(repo.path)) == ("cc", FATES, FINAL)
        assert (
            ran["land"]["results"][3]["error"]["message"]
            == "it conflicts with edit[3] (d) in d.txt"
        )
    assert repo.git("log") == history


def test_on_a_fresh_checkout_the_stored_patches_are_applied_again(repo, ran_items):
    repo.run([appending(), landing()])
    ran_items(), reset(repo)
    ran = repo.run([appending(), landing()], *HERE)
    assert (ran_items(), (repo / "b.txt").read_text()) == ("", "b\nmore\n")
    assert [one["reused"] for one in ran["edit"]["results"]] == [True] * 3


def test_a_step_is_reused_wherever_its_item_has_moved(repo, ran_items):
    repo.write(".gitignore", "plan.yml")
    repo.run([appending("ab")])
    ran_items()
    ran = repo.run([appending("cba")], *HERE)
    assert ran_items() == "c"
    assert [one["changes"]["files"] for one in ran.only["results"]] == [
        ["c.txt"],
        ["b.txt"],
        ["a.txt"],
    ]


@pytest.mark.parametrize(
    ("keys", "file", "given"),
    [
        ({"reuse": False}, None, "1"),
        ({"worktree": {"deny": "x"}}, None, "1"),
        ({"assert": "true"}, None, "1"),
        ({}, "c.txt", "1"),
        ({}, "untracked.txt", "1"),
        ({}, None, "2"),
    ],
    ids=["reuse: false", "worktree", "assert", "a file", "a new file", "an input"],
)
def test_what_makes_it_run_again(repo, ran_items, keys, file, given):
    repo.write(".gitignore", "plan.yml")

    def run(given, **keys):
        step = appending("a", env={"N": "{{ inputs.n }}"}, **keys)
        repo.run({"inputs": {"n": {"default": given}}, "steps": [step]}, *HERE)
        return ran_items()

    assert (run("1"), run("1")) == ("a", "")
    if file:
        repo.write(file, "other")
    assert run(given, **keys) == "a"


def test_what_an_earlier_step_gave_it_counts(repo, ran_items):
    plan = [{"id": "rule", "run": "echo $RULE"}, appending("a", stdin="{{ step.rule.response }}")]
    for rule, expected in (("x", "a"), ("x", ""), ("y", "a")):
        repo.run(plan, *HERE, env={"RULE": rule})
        assert ran_items() == expected


def test_a_command_within_is_never_reused_singly(repo, ran_items):
    steps = [
        {"run": "echo a >> $RAN; touch x", "reuse": True},
        {"run": 'test -e x -a -n "$PASSES"'},
    ]
    repo.run([{"worktree": True, "steps": steps}])
    assert repo.run([{"worktree": True, "steps": steps}], *HERE, env={"PASSES": "1"}).code == 0
    assert ran_items() == "aa"


def test_a_models_answer_within_a_failed_step_is_reused(repo, serve):
    server = serve(echo)
    steps = [{"prompt": "write", "save_to": "x"}, {"run": 'test -n "$PASSES"'}]
    plan = {
        "runners": {"ai": {"type": "openai", "url": server.url, "model": "m"}},
        "steps": [{"worktree": True, "steps": steps}],
    }
    repo.run(plan)
    ran = repo.run(plan, *HERE, env={"PASSES": "1"})
    assert (len(server.seen), ran.only["changes"]["files"]) == (1, ["x"])


def test_a_reused_step_hands_on_its_results_and_its_usage(repo, serve):
    server = serve(lambda seen: completion('{"n": 1}'))
    edit = {
        "id": "edit",
        "worktree": True,
        "steps": [{"id": "ask", "prompt": "write", "save_to": "x"}],
    }
    show = {
        "id": "show",
        "run": "echo {{ step.edit.ask.n }} {{ step.edit.changes.patch | length }}",
    }
    plan = {
        "runners": {"ai": {"type": "openai", "url": server.url, "model": "m"}},
        "steps": [edit, show],
    }
    first = repo.run(plan).results
    for _ in range(2):
        again = repo.run(plan, *HERE).results
        assert (again["steps"]["show"]["response"], again["usage"]) == (
            first["steps"]["show"]["response"],
            first["usage"],
        )
    assert len(server.seen) == 1


def test_a_race_counts_its_stored_winner_before_it_starts_anyone(repo, ran_items):
    script = "echo {{ item }} >> $RAN; test {{ item }} = c || sleep 600; touch won"
    plan = [edits("a", "b", "c", first=1, run=script)]
    repo.run(plan)
    ran_items()
    ran = repo.run(plan, *HERE)
    assert (ran.code, ran_items(), ran.only["winners"]) == (0, "", ["edit[2]"])


def test_a_race_is_open_to_all_if_its_winner_cannot_be_reused(repo, ran_items):
    plan = [edits("a", "b", first=1, run='test {{ item }} = "$WINS" || sleep 600; touch won')]
    repo.run(plan, env={"WINS": "a"})
    repo.write("c.txt", "other")
    assert repo.run(plan, *HERE, env={"WINS": "b"}).only["winners"] == ["edit[1]"]


def test_what_later_steps_wrote_does_not_hide_the_apply(repo, ran_items):
    later = [{"run": "sort -o a.txt -r a.txt", "save_to": "report.md"}, {"run": "false"}]
    for expected in ("ab", "", ""):
        repo.run([appending("ab"), landing(), *later], *HERE)
        assert (ran_items(), (repo / "a.txt").read_text()) == (expected, "more\na\n")


@pytest.mark.parametrize("commit", [{}, {"commit": "Edit"}])
def test_mending_a_later_failure_makes_no_applied_patch_again(repo, ran_items, commit):
    plan = [appending(), landing(**commit), {"run": "sort -ro a.txt a.txt; test -e mended"}]
    assert (repo.run(plan).code, ran_items()) == (1, "abc")
    for name in ("mended", "notes"):
        repo.write(name, "")
        ran = repo.run(plan, *HERE)
        assert (ran.code, ran_items(), (repo / "b.txt").read_text()) == (0, "", "b\nmore\n")
        assert ran["land"]["changes"]["files"] == ["a.txt", "b.txt", "c.txt"]
        assert "are reused, since their patches are still applied" in ran.stderr


def test_only_an_item_whose_applied_files_were_changed_runs_again(repo, ran_items):
    plan = [appending(), landing()]
    repo.run(plan)
    ran_items()
    repo.git("checkout", "a.txt")
    repo.write("b.txt", "new\n")
    for expected in ("ab", ""):
        assert (repo.run(plan, *HERE).code, ran_items()) == (0, expected)
        assert texts_in(repo.path) == {
            "a.txt": "a\nmore\n",
            "b.txt": "new\nmore\n",
            "c.txt": "c\nmore\n",
        }


def test_the_check_runs_on_what_has_changed_beside_the_applied_patches(repo, ran_items):
    plan = [appending("a"), landing(check="test ! -e bad")]
    repo.run(plan)
    repo.write("bad", "")
    assert (repo.run(plan, *HERE).code, ran_items()) == (1, "a")


@pytest.mark.parametrize("is_tracked", [False, True])
def test_correcting_another_step_of_the_plan_costs_nothing(repo, ran_items, is_tracked):
    for check, code, expected in (("pytets", 1, "ab"), ("false", 1, ""), ("true", 0, "")):
        repo.write("plan.yml", [appending("ab"), landing(check=check)])
        if is_tracked:
            repo.commit()
        assert (repo.cli("run", "plan.yml", *HERE).code, ran_items()) == (code, expected)


def test_mending_the_file_of_a_failed_item_costs_only_that_item(repo, ran_items):
    script = "echo {{ item }} >> $RAN; grep -v wrong {{ item }}.txt; echo more >> {{ item }}.txt"
    loop = appending(
        run=script, worktree={"allow": "{{ item }}.txt"}, failure_mode="continue_on_error"
    )
    repo.write("b.txt", "wrong\n")
    assert (repo.run([loop, landing()]).code, ran_items()) == (1, "abc")
    repo.write("b.txt", "right\n")
    assert (repo.run([loop, landing()], *HERE).code, ran_items()) == (0, "b")


def test_the_runs_own_log_in_the_workspace_costs_nothing(repo, ran_items):
    plan = [appending("a"), {"run": "false"}, landing()]
    for name, expected in (("run.log", "a"), ("run.log", ""), ("again.log", "")):
        with (repo / name).open("w") as log:
            repo.run(plan, *HERE, stdout=log, stderr=log)
        assert ran_items() == expected


def test_a_patch_that_could_not_be_stored_is_not_applied_twice(repo, ran_items):
    repo.write("a.txt", "very-private\n")
    for _ in range(2):
        repo.run([appending("a"), landing()], *HERE, env={"API_TOKEN": "very-private"})
        assert (repo / "a.txt").read_text() == "very-private\nmore\n"


@pytest.mark.slow
@pytest.mark.parametrize("commit", [{}, {"commit": "Edit"}])
def test_killed_while_it_writes_the_files_a_resumed_run_finishes_them(repo, ran_items, commit):
    names = [f"s/{number}" for number in range(1000, 2500)]
    for name in names:
        repo.write(name, f"{name}\n")
    repo.commit()
    script = 'echo {{ item }} >> $RAN; for name in s/*; do echo {{ item }} >> "$name"; done'
    plan = [edits("x", run=script), landing(**commit)]
    process = repo.launch(plan)
    wait_until(lambda: any("x" in (repo / name).read_text() for name in names[::100]))
    process.kill()
    repo.finish(process)
    assert (repo.run(plan, *HERE).code, ran_items()) == (0, "x")
    assert texts_in(repo / "s") == {name[2:]: f"{name}\nx\n" for name in names}
    assert repo.git("log", "--format=%s").count("Edit") == len(commit)
    assert bool(repo.git("status", "-s", "-uno")) == (not commit)


def test_a_gate_sees_the_response_of_a_reused_group(repo):
    plan = [
        {"id": "w", "for_each": ["a"], "worktree": True, "steps": [{"steps": ["echo CRITICAL"]}]},
        {"assert": "'CRITICAL' not in step.w.response"},
    ]
    for _ in range(3):
        ran = repo.run(plan, *HERE)
        assert (ran.code, ran["w"]["response"]) == (1, "[0]:\nCRITICAL")
    assert ran["w"]["results"][0]["reused"]


@pytest.mark.parametrize("lock", ["index.lock", "refs/heads/main.lock"])
def test_an_apply_that_failed_is_made_on_resume(repo, ran_items, lock):
    plan = [appending("ab"), landing(commit="Edit {{ item }}")]
    stale = repo.write(f".git/{lock}", "")
    assert (repo.run(plan).code, ran_items()) == (1, "ab")
    stale.unlink()
    assert (repo.run(plan, *HERE).code, ran_items()) == (0, "")
    assert (repo / "b.txt").read_text() == "b\nmore\n"
    assert repo.git("log", "--format=%s") == "Edit b\nEdit a\nwork\n"


@pytest.mark.parametrize("undo", ["git checkout .", "git checkout a.txt", "git stash -q"])
def test_what_a_later_step_undid_is_applied_again(repo, ran_items, undo):
    repo.write("a.txt", "uncommitted\n")
    repo.git("config", "user.name", "test")
    repo.git("config", "user.email", "test@example.com")
    plan = [appending("ab"), landing(), {"id": "seen", "run": "cat a.txt b.txt"}, {"run": undo}]
    for expected in ("ab", "", ""):
        ran = repo.run(plan, *HERE)
        assert (ran["seen"]["response"], ran_items()) == ("uncommitted\nmore\nb\nmore", expected)


def test_a_resumed_apply_has_the_changes_that_it_made_before(repo, ran_items):
    plan = [appending("ab"), landing(), {"id": "seen", "run": "echo {{ step.land.changes.patch }}"}]
    first, again = repo.run(plan).results["steps"], repo.run(plan, *HERE)
    assert again["land"]["changes"] == first["land"]["changes"]
    assert "+more" in again["seen"]["response"] == first["seen"]["response"]


def test_a_step_between_the_edits_and_the_apply_does_not_hide_either(repo, ran_items):
    plan = [appending("a"), {"run": "echo $RANDOM$RANDOM > notes"}, landing()]
    for expected in ("a", "", ""):
        repo.run(plan, *HERE)
        assert (ran_items(), (repo / "a.txt").read_text()) == (expected, "a\nmore\n")


def test_a_step_is_not_reused_from_before_a_change_that_an_earlier_step_now_makes(repo):
    plan = [
        edits("echo 1 > a.txt"),
        {"run": "echo $CODE > code"},
        {"worktree": True, "run": "exit $(cat code)"},
        landing(),
    ]
    assert [repo.run(plan, *HERE, env={"CODE": code}).code for code in "011"] == [0, 1, 1]


def killed_after(repo, steps):
    plan = [*steps, {"run": "[ -e ../killed ] || { touch ../killed; kill -KILL $PPID; }"}]
    assert repo.run(plan).code == -9
    return plan


def test_what_later_steps_wrote_before_a_kill_does_not_hide_the_apply(repo, ran_items):
    plan = killed_after(repo, [appending("a"), landing(), {"run": "date > report; rm -f c.txt"}])
    assert (repo.run(plan, *HERE).code, ran_items()) == (0, "a")
    assert (repo / "a.txt").read_text() == "a\nmore\n"


@pytest.mark.parametrize("change", ["write", "remove"])
def test_a_change_after_the_kill_is_not_taken_for_the_runs(repo, ran_items, change):
    plan = killed_after(repo, [appending("a"), landing()])
    killed_at = max(change.killed_at for change in read_applies(repo / "ci-parallel-results"))
    wait_until(lambda: time.time() > killed_at + 0.05)
    repo.write("a.txt", "mine") if change == "write" else (repo / "a.txt").unlink()
    assert (repo.run(plan, *HERE).code, ran_items()) == (0, "aa")


def test_an_unapplied_patch_outlasts_a_run_without_resume(repo, ran_items):
    plan = [appending("a"), {"run": "test -e ../go"}, landing()]
    repo.run(plan)
    repo.run([{"run": "true"}])
    repo.write("../go", "")
    assert (repo.run(plan, *HERE).code, ran_items()) == (0, "a")
    repo.run([{"run": "true"}])
    assert (repo.run(plan, *HERE).code, ran_items()) == (0, "")
    assert (repo / "a.txt").read_text() == "a\nmore\n"
