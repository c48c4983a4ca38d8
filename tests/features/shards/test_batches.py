"""`batch: auto`: how items are divided, and the merge's proof that each ran once."""

import json

import pytest

from ci_parallel.core.results import Item
from ci_parallel.features.shards.timings import Timings, read_timings, write_timings


def loop(items, **keys):
    return [{"id": "a", "for_each": items, "batch": "auto", "run": "echo {{ item }}", **keys}]


def batches(ran):
    return {result["index"]: result["item"] for result in ran["a"]["results"]}


def timings_of(**milliseconds):
    timings = Timings()
    for name, time in milliseconds.items():
        timings.add("a", Item(0, name), time)
    return timings


def shard(project, plan, place, slots, *arguments):
    options = ("--shard", place, "--max-parallel", slots, "--output-dir", f"shards/{place[0]}")
    return project.run(plan, *options, *arguments)


def merge(project):
    return project.cli("merge", "plan.yml", "shards")


@pytest.mark.parametrize(
    ("items", "keys", "expected"),
    [
        ("uvwxyz", {}, ["ux", "vy", "wz"]),
        ("uvwxyz", {"max_parallel": 2}, ["uwy", "vxz"]),
        ("uvw", {"lock": "database"}, ["uvw"]),
        ("uv", {}, ["u", "v"]),
        ("", {"min_items": 0}, []),
    ],
)
def test_there_is_a_batch_for_each_usable_slot_and_none_is_empty(project, items, keys, expected):
    ran = project.run(loop(list(items), **keys), "--max-parallel", 3)
    assert (ran.code, batches(ran)) == (0, dict(enumerate(map(list, expected))))


def test_a_batch_size_may_be_written_with_a_point(project):
    assert batches(project.run(loop([1, 2, 3], batch=2.0))) == {0: [1, 2], 1: [3]}


def test_a_sub_plans_limit_counts(project):
    project.write("inner.yml", {"defaults": {"max_parallel": 2}, "steps": loop([1, 2, 3, 4])})
    ran = project.run([{"id": "p", "plan": "inner.yml"}], "--max-parallel", 4)
    assert batches(ran["p"]["steps"]) == {0: [1, 3], 1: [2, 4]}


def test_files_are_balanced_by_timings_or_else_by_size(project):
    for name, size in {"u": 10, "v": 90, "w": 20, "x": 30}.items():
        project.write(name, "." * size)
    plan = loop(list("uvwx"), max_parallel=2)
    assert batches(project.run(plan)) == {0: ["u", "w", "x"], 1: ["v"]}
    write_timings(timings_of(u=900, v=10, w=10), project / "times.json")
    assert batches(project.run(plan, "--timings", "times.json")) == {0: ["u"], 1: ["v", "w", "x"]}


def test_a_batch_shares_its_time_out_in_the_expected_proportions(project):
    project.write("small", ".")
    project.write("large", "...")
    ran = project.run(loop(["small", "large"], max_parallel=1, run="sleep 0.1"))
    total = ran["a"]["results"][0]["duration_ms"]
    for source in (ran.directory, ran.directory / "results.json"):
        timings, _ = read_timings(source, "")
        assert timings.of("a", [Item(0, "small"), Item(1, "large")]) == [total // 4, total * 3 // 4]


def test_no_command_line_is_too_long(project):
    items = [f"{number:0200}" for number in range(1500)]
    ran = project.run(loop(items, max_parallel=2, run='sh -c "true $(echo {{ item }})"'))
    assert (ran.code, len(batches(ran))) == (0, 4)
    assert sorted(item for batch in batches(ran).values() for item in batch) == items


def test_a_failed_batch_lets_the_others_finish(project):
    script = "if [ {{ item }} = u ]; then touch f; exit 1; fi; until [ -e f ]; do :; done; sleep .2"
    ran = project.run(loop(["u", "v"], max_parallel=2, run=script))
    assert [result["status"] for result in ran["a"]["results"]] == ["failed", "completed"]


def test_shards_with_different_slots_have_different_indexes_and_merge(project):
    plan = loop(list("stuvwxyz"), shard=True, run="echo {{ loop.index }}")
    assert list(batches(shard(project, plan, "1/2", 1))) == [0]
    assert list(batches(shard(project, plan, "2/2", 3))) == [1, 3, 5]
    merged = merge(project)
    assert (merged.code, merged["a"]["output"]) == (0, list("0135"))
    assert batches(merged) == {0: list("suwy"), 1: ["t", "z"], 3: ["v"], 5: ["x"]}
    assert read_timings(merged.directory, "")[0].of("a", [Item(0, "z")])


def test_an_empty_share_runs_nothing_and_min_items_counts_all_items(project):
    plan = loop(["u"], shard=True, min_items=1)
    shard(project, plan, "1/2", 2)
    empty = shard(project, plan, "2/2", 2)
    assert (empty.code, batches(empty)) == (0, {})
    assert batches(merge(project)) == {0: ["u"]}


def test_merge_names_the_items_that_were_not_in_exactly_one_batch(project):
    plan = loop(list("uvwx"), shard=True)
    write_timings(timings_of(u=1, v=1, w=1, x=9), project / "times.json")
    shard(project, plan, "1/2", 2, "--timings", "times.json")
    shard(project, plan, "2/2", 2)
    merged = merge(project)
    assert merged.code == 2
    assert "no shard had u, w; several had x (shards 1 and 2)" in merged.stderr


@pytest.mark.parametrize("last_event", ["run_started", "step_started"])
def test_a_killed_shard_fails_the_merge(project, last_event):
    plan = loop(list("uvwx"), shard=True)
    shard(project, plan, "1/2", 2)
    killed = shard(project, plan, "2/2", 2)
    events = killed.events
    end = max(index for index, event in enumerate(events) if event["event"] == last_event)
    lines = [f"{json.dumps(event)}\n" for event in events[: end + 1]]
    (killed.directory / "turn-log.jsonl").write_text("".join(lines))
    merged = merge(project)
    assert (merged.code, "shard 2 (" in merged.results["error"]["message"]) == (1, True)
    cancelled = [result for result in merged["a"]["results"] if result["status"] == "cancelled"]
    assert [item for result in cancelled for item in result["item"]] == ["v", "x"]


@pytest.mark.parametrize(
    ("second", "difference"),
    [
        ("uvw", "3 items against 2, and only one of them had w"),
        ("vu", "as many items, but other ones or in another order"),
    ],
)
def test_merge_says_how_the_lists_differ_and_what_to_do(project, second, difference):
    for place, items in (("1/2", "uv"), ("2/2", second)):
        project.write("items.json", list(items))
        shard(project, loop({"file": "items.json"}, shard=True), place, 1)
    assert f"{difference}. Give every shard the same files" in merge(project).stderr


@pytest.mark.parametrize("keys", [{"tolerate": "10%"}, {"tolerate": 1}, {"first": 1}, {"key": "k"}])
def test_keys_whose_meaning_would_depend_on_the_machine_are_rejected(project, keys):
    ran = project.run(loop([1, 2], **keys))
    assert (ran.code, "each machine makes other batches" in ran.stderr) == (2, True)


def test_all_failures_may_be_tolerated(project):
    assert project.run(loop([1, 2], tolerate="all", run="false")).code == 0


def test_a_dry_run_and_materialize_keep_it(project):
    ran = project.run(loop([1, 2, 3], shard=True), "--dry-run", "--shard", "1/2")
    assert "3 items (2 in this shard) in a batch for each slot" in ran.stdout
    assert "batch: auto" in project.cli("materialize", "plan.yml").stdout


def test_a_timings_file_keeps_the_older_times_of_items_that_did_not_run(tmp_path):
    timings, path = timings_of(u=5), tmp_path / "times.json"
    timings.fill_from(timings_of(u=70, v=9))
    write_timings(timings, path)
    assert read_timings(path, "")[0].of("a", [Item(0, "u"), Item(1, "v")]) == [5, 9]

    write_timings(Timings(), path)
    assert read_timings(path, "")[1].message.startswith("there are no timings")
    path.write_text('{"version":2,"loops":{}}')
    assert read_timings(path, "")[1].is_warning
