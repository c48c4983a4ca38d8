"""No prompt that has a recorded answer is paid for again."""

import asyncio
import itertools
import json
import os
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ci_parallel import run_plan
from ci_parallel.features.resume import carried as reusable
from tests.support.project import wait_until
from tests.support.server import completion, echo, never, status

HERE = ["--resume", "ci-parallel-results"]


def plan_of(server, *steps, **runner):
    return {
        "runners": {"ai": {"type": "openai", "url": server.url, "model": "m", **runner}},
        "steps": steps,
    }


def loop(items, **keys):
    return {"id": "each", "for_each": list(items), "prompt": "{{ item }}", **keys}


def sent(server):
    prompts, server.seen = sorted(seen.prompt for seen in server.seen), []
    return prompts


@pytest.fixture
def counting(serve):
    """Answers every prompt with a new number."""
    numbers = itertools.count()
    return serve(lambda seen: completion(str(next(numbers))))


@pytest.mark.parametrize("narrower", [["a"], []])
def test_a_narrower_run_keeps_the_answers_that_it_did_not_use(project, serve, narrower):
    server = serve(echo)
    for items in ("abc", narrower, narrower, "abc"):
        assert project.run(plan_of(server, loop(items)), *HERE).code == 0
    assert sent(server) == list("abc")


def test_a_mistyped_resume_keeps_the_output_directorys_answers(project, serve):
    server = serve(echo)
    project.run(plan_of(server, loop("ab")))
    project.run(plan_of(server, loop("c")), "--resume", "mistyped")
    project.run(plan_of(server, loop("abc")), *HERE)
    assert sent(server) == list("abc")


@pytest.mark.parametrize("other", [[{"run": "true"}], [{"run": "false"}], [loop("c")]])
def test_a_run_without_resume_carries_the_answers_on(project, serve, other):
    server = serve(echo)
    project.run(plan_of(server, loop("ab")))
    for _ in range(2):
        project.run(plan_of(server, *other))
    sent(server)
    assert project.run(plan_of(server, loop("ab")), *HERE).results["reused_count"] == 2
    assert sent(server) == []


def test_a_run_without_resume_reuses_nothing_and_says_that_it_could_have(project, counting):
    assert "would have reused" not in project.run(plan_of(counting, loop("ab"))).stderr
    fresh = project.run(plan_of(counting, loop("bc")))
    assert sent(counting) == list("abbc")
    assert "`--resume ci-parallel-results` would have reused 1 stored answer" in fresh.stderr
    resumed = project.run(plan_of(counting, loop("bc")), *HERE)
    assert resumed["each"]["output"] == fresh["each"]["output"]


def test_of_commands_it_carries_on_only_those_with_reuse(project):
    plan = [{"id": "kept", "run": "echo 1", "reuse": True}, {"run": "echo 2"}]
    project.run(plan)
    carried = project.run([{"run": "true"}]).directory / "carried.jsonl"
    assert [json.loads(line)["key"] for line in carried.read_text().splitlines()] == ["kept"]
    assert project.run(plan, *HERE)["kept"]["reused"]


@pytest.mark.parametrize("keys", [{"reuse": True}, {"worktree": True}])
def test_a_failure_ends_the_older_pass_of_a_command(project, keys):
    broken = project / "../broken"
    plan = [{"for_each": ["a"], "run": f"test ! -e {broken}", **keys}]
    project.commit()
    assert project.run(plan).code == 0
    broken.touch()
    assert [project.run(plan, *options).code for options in ((), HERE, HERE)] == [1, 1, 1]


def test_an_answer_is_dropped_once_it_has_been_unused_for_30_days(project, serve):
    server = serve(echo)
    log = project.run(plan_of(server, loop("ab"))).directory / "turn-log.jsonl"
    lines = [
        {**json.loads(line), "at": "2001-01-01T00:00:00.000Z"}
        for line in log.read_text().splitlines()
    ]
    log.write_text("".join(json.dumps(line) + "\n" for line in lines))
    for items in ("a", "", "ab"):
        project.run(plan_of(server, loop(items)), *HERE)
    assert sent(server) == list("abb")


def test_past_the_size_limit_the_least_recently_used_answers_go(project, serve, monkeypatch):
    server = serve(lambda seen: completion("x" * 10_000))
    monkeypatch.chdir(project.path)
    monkeypatch.setattr(reusable, "MOST_KEPT_BYTES", 25_000)
    for items in ("a", "b", "c", "", "abc"):
        asyncio.run(
            run_plan(
                project.write("plan.yml", plan_of(server, loop(items))),
                resume="ci-parallel-results",
            )
        )
    assert sent(server) == list("aabc")


def test_jobs_that_always_run_again_do_not_pile_up(project, counting):
    for _ in range(4):
        ran = project.run(plan_of(counting, loop("a", reuse=False)), *HERE)
    assert "1 stored answer\n" in ran.stderr


def test_a_secret_in_a_steps_id_or_item_does_not_lose_its_answer(project, counting):
    gate = {"run": "[ ! -e fail ]"}
    plan = plan_of(counting, gate, loop(["tests"], id="write-tests"), api_key_env="KEY")
    project.env["KEY"] = "test"
    project.run(plan)
    (project / "fail").touch()
    project.run(plan, *HERE)
    (project / "fail").unlink()
    assert project.run(plan, *HERE).code == 0
    assert sent(counting) == ["tests"]


def test_an_answer_that_holds_a_new_secret_is_not_written_again(project, serve):
    server = serve(echo)
    project.run(plan_of(server, loop(["hunter2222"])))
    ran = project.run(plan_of(server, loop([])), *HERE, env={"MY_TOKEN": "hunter2222"})
    assert not [path for path in ran.directory.glob("*.json*") if "hunter2222" in path.read_text()]


def two_prompts(items, **keys):
    steps = [
        {"run": "[ ! -e fail-{{ item }} ]"},
        {"id": "same", "prompt": "pick"},
        {"prompt": "{{ item }} {{ step.same.response }}"},
    ]
    return {
        "id": "each",
        "for_each": list(items),
        "max_parallel": 1,
        "tolerate": "all",
        "steps": steps,
        **keys,
    }


@pytest.mark.parametrize("items", ["ab", "abcdefghij"])
def test_an_item_that_had_failed_does_not_take_its_neighbours_answer(project, counting, items):
    (project / "fail-a").touch()
    first = project.run(plan_of(counting, two_prompts(items)))
    (project / "fail-a").unlink()
    sent(counting)
    second = project.run(plan_of(counting, two_prompts(items)), *HERE)
    assert second["each"]["output"][1:] == first["each"]["output"][1:]
    assert len(sent(counting)) == 2


@pytest.mark.parametrize(("items", "paid"), [("xabc", 2), ("cba", 0), ("bc", 0)])
def test_answers_follow_their_items_when_the_list_changes(project, counting, items, paid):
    project.run(plan_of(counting, two_prompts("abc")))
    sent(counting)
    project.run(plan_of(counting, two_prompts(items)), *HERE)
    assert len(sent(counting)) == paid


def test_equal_items_keep_their_own_answers(project, counting):
    step = loop("xxx", max_parallel=1)
    first = project.run(plan_of(counting, {**step, "if": "loop.index > 0"}))
    assert project.run(plan_of(counting, step), *HERE)["each"]["output"] == [
        "2",
        *first["each"]["output"][1:],
    ]


def test_a_step_does_not_take_the_answer_of_a_later_one_with_the_same_prompt(project, counting):
    later = {"id": "b", "prompt": "pick"}
    project.run(plan_of(counting, later))
    ran = project.run(plan_of(counting, {"id": "a", "prompt": "pick"}, later), *HERE)
    assert (ran["a"]["response"], ran["b"]["response"]) == ("1", "0")


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ([loop("ab", prompt="{{ loop.index }}")], [loop("ba", prompt="{{ loop.index }}")]),
        ([loop("ab", prompt="pick")], [loop("cd", prompt="pick")]),
        ([loop("ab")], [loop("ab", id="renamed")]),
        ([{"run": "true"}, {"prompt": "a"}, {"prompt": "b"}], [{"prompt": "a"}, {"prompt": "b"}]),
    ],
    ids=["reordered", "other items", "renamed step", "default ids shifted"],
)
def test_an_answer_whose_job_has_gone_serves_another(project, counting, before, after):
    project.run(plan_of(counting, *before))
    sent(counting)
    project.run(plan_of(counting, *after), *HERE)
    assert sent(counting) == []


def test_answers_survive_a_job_that_removes_the_output_directory(project, serve):
    server = serve(echo)
    project.run(plan_of(server, loop("a")))
    project.run(plan_of(server, loop("b"), {"run": "rm -r ci-parallel-results"}), *HERE)
    project.run(plan_of(server, loop("ab")), *HERE)
    assert sent(server) == list("ab")


RUNS = st.lists(
    st.tuples(
        st.lists(st.sampled_from("abcde"), unique=True),
        st.sampled_from(["whole", "shard 1", "shard 2", "failed", "killed", "invalid"]),
    ),
    min_size=3,
    max_size=5,
)


@settings(max_examples=settings.default.max_examples // 10)
@given(runs=RUNS)
def test_in_any_sequence_of_runs_no_answered_prompt_is_sent_again(project, serve, runs):
    directory = project / "ci-parallel-results"
    shutil.rmtree(directory, ignore_errors=True)
    numbers, answered = itertools.count(), {}

    def model(seen):
        if seen.prompt != "pick" and seen.prompt[0] == items[-1] and how in ("failed", "killed"):
            return never(seen) if how == "killed" else status(400)
        return completion(str(next(numbers)))

    server = serve(model)
    for items, how in runs:
        step = two_prompts(items, shard=True, tolerate="no" if how == "invalid" else 0)
        options = ["--shard", f"{how[-1]}/2"] if how.startswith("shard") else []
        if how == "killed":
            process = project.launch(plan_of(server, step), *HERE)
            wait_until(
                lambda process=process, last=items[-1:]: (
                    process.poll() is not None
                    or (server.in_flight and [server.seen[-1].prompt[0]] == last)
                )
            )
            process.kill()
            project.finish(process)
        else:
            project.run(plan_of(server, step), *HERE, *options)
        assert not answered.keys() & set(sent(server)) - {"pick"}
        lines = (
            (directory / "turn-log.jsonl").read_text().splitlines()
            if os.path.exists(directory)
            else []
        )
        ends = [
            one
            for one in map(json.loads, lines)
            if one["event"] == "step_completed" and one["kind"] == "prompt"
        ]
        for end in ends:
            assert (
                answered.setdefault(end["request"]["prompt"], end["response"]) == end["response"]
                or end["step_id"] == "same"
            )
