"""An item starts from the patches of the items that it is after."""

import pytest

from tests.support.repository import codes_of, landing, texts_in

HERE = ["--resume", "ci-parallel-results"]


def ordered(*items, **keys):
    """Each item is its name, the names that it is after, and its script."""
    listed = [{"name": name, "after": list(after), "do": script} for name, after, script in items]
    loop = {"id": "edit", "for_each": listed, "key": "{{ item.name }}", "after": "{{ item.after }}"}
    return {**loop, **(keys or {"worktree": True, "run": "eval {{ item.do }}"})}


DIAMOND = (
    ("d", "bc", "perl -pi -e s/3/three/ a.txt; cp a.txt seen"),
    ("b", "a", "perl -pi -e s/1/one/ a.txt"),
    ("c", "a", "perl -pi -e s/5/five/ a.txt"),
    ("a", "", "seq 5 > a.txt"),
    ("e", "", "cp a.txt apart"),
)
MERGED = "one\n2\nthree\n4\nfive\n"
INNER = {"steps": [{"id": "inner", "worktree": True, "run": "eval {{ item.do }}"}]}


@pytest.mark.parametrize("keys", [{}, INNER], ids=["the item", "a step within it"])
def test_edits_build_on_each_other_and_are_applied_in_that_order(repo, keys):
    plan = [ordered(*DIAMOND, **keys), landing(commit="{{ item.name }}")]
    ran = repo.run(plan)
    assert ran.code == 0, ran
    assert [(repo / name).read_text() for name in ("a.txt", "seen", "apart")] == [
        MERGED,
        MERGED,
        "a\n",
    ]
    assert repo.git("log", "--reverse", "--format=%s").split() == ["work", *"abcde"]
    assert (repo.run(plan, *HERE).results["reused_count"], (repo / "a.txt").read_text()) == (
        5,
        MERGED,
    )


def test_a_patch_holds_only_the_items_own_changes(repo):
    plan = [ordered(("a", "", "touch x"), ("b", "a", "true"), ("c", "b", "cp x y"))]
    assert [item["changes"]["files"] for item in repo.run(plan).only["results"]] == [
        ["x"],
        [],
        ["y"],
    ]


def test_a_patch_is_left_out_with_the_one_that_it_was_made_on(repo):
    loop = ordered(("a", "", "touch bad"), ("b", "a", "touch x"), ("c", "", "touch y"))
    ran = repo.run([loop, landing("all", check="test ! -e bad")])
    assert codes_of(ran["land"]) == ["CHECK_FAILED", "CONFLICT", "completed"]
    assert (
        ran["land"]["results"][1]["error"]["message"]
        == "it was made on top of edit[0], which is left out"
    )
    assert not (repo / "x").exists()


def test_picking_a_patch_brings_those_that_it_was_made_on(repo):
    ran = repo.run([ordered(*DIAMOND), {"id": "land", "apply": "{{ step.edit.results[1] }}"}])
    assert (ran.code, (repo / "a.txt").read_text()) == (0, "one\n2\n3\n4\n5\n")


def test_an_item_fails_if_what_it_is_after_conflicts_until_those_are_ordered(repo):
    first, last = ("a", "", "echo 1 > a.txt"), ("c", "ab", "true")
    ran = repo.run([ordered(first, ("b", "", "echo 2 > a.txt"), last)])
    assert "items that it is after: edit[1] conflicts with edit[0] in a.txt" in ran.error
    assert ran.error.endswith("make one of those items come `after` the other")
    assert repo.run([ordered(first, ("b", "a", "echo 2 > a.txt"), last)]).code == 0


def test_an_item_runs_again_if_what_it_is_after_gives_another_patch(repo):
    repo.write(".gitignore", "plan.yml")
    for text in "12":
        repo.run([ordered(("a", "", f"echo {text} > x"), ("b", "a", "cp x y")), landing()], *HERE)
        assert (repo / "y").read_text() == f"{text}\n"
        repo.git("clean", "-fq", "x", "y")


def test_stored_patches_keep_their_order_on_a_new_checkout_and_in_merge(repo):
    outer = {"id": "edit", "for_each": [1], "shard": True, "steps": [ordered(*DIAMOND)]}
    repo.run([outer, landing()], "--shard", "1/1", "--output-dir", "shards/1")
    for command in (["merge", "plan.yml", "shards"], ["run", "plan.yml", "--resume", "shards"]):
        repo.git("checkout", "--", ".")
        repo.git("clean", "-fq", "seen", "apart")
        assert (repo.cli(*command).code, texts_in(repo.path)["a.txt"]) == (0, MERGED)
