import json
import shutil

import pytest

from tests.support.documents import timeless
from tests.support.github import Step
from tests.support.server import echo

PLAN = """
    inputs: {size: {default: 6}, bad: {default: []}, tolerate: {default: 0}}
    steps:
      - {id: list, run: "echo before >> ran; echo V=7 >> $GITHUB_ENV; seq ${SIZE:-{{ inputs.size }}}"}
      - id: each
        for_each: "{{ step.list.lines | map('int') }}"
        shard: true
        run: "echo {{ item }}; [ {{ item in inputs.bad }} = false ]"
      - {id: after, run: "echo after >> ran; echo $V {{ step.each.completed | length }}"}
      - {id: tidy, if: always(), run: echo tidy >> ran}
    outputs: {total: "{{ step.after.response }}"}
"""


def shards(project, plan, total, *arguments, **options):
    return [
        project.run(
            plan, "--shard", f"{n}/{total}", "--output-dir", f"shards/{n}", *arguments, **options
        )
        for n in range(1, total + 1)
    ]


def merge(project, *arguments, **options):
    return project.cli("merge", "plan.yml", *arguments, **options)


@pytest.mark.slow
def test_a_thousand_items_in_three_shards_merge_to_the_results_of_one_run(project):
    options = ["--input", "size=1000", "--input", "bad=[2, 3, 902]", "--set", "each.tolerate=3"]
    parts = shards(project, PLAN, 3, *options)
    assert [one["index"] for one in parts[1]["each"]["results"]] == list(range(1, 1000, 3))
    assert [(part.code, part["after"]["status"], part.results["outputs"]) for part in parts] == [
        (0, "skipped", {"total": None})
    ] * 3
    merged = merge(project, "shards", *options, "--max-parallel", 2)
    assert (project / "ran").read_text().split() == ["before", "tidy"] * 3 + ["after", "tidy"]
    whole = project.run(PLAN, *options, "--output-dir", "whole")
    assert (merged.results["outputs"], timeless(merged.results)) == (
        {"total": "7 997"},
        timeless(whole.results),
    )
    assert sorted((one["event"], one.get("key", "")) for one in merged.events) == sorted(
        (one["event"], one.get("key", "")) for one in whole.events
    )
    assert (merged.directory / "logs/each.500.log").read_text() == "501\n"


def test_tolerate_counts_over_all_shards(project):
    options = ["--input", "bad=[1, 2]", "--set", "each.tolerate=1"]
    assert [part.code for part in shards(project, PLAN, 2, *options)] == [0, 0]
    merged = merge(project, "shards/1", "shards/2", *options)
    assert (merged.code, merged["after"]["status"], merged.results["counts"]["cancelled"]) == (
        1,
        "skipped",
        0,
    )
    assert [failure["tolerated"] for failure in merged.results["failures"]] == [False, False]


def test_items_that_a_shard_never_finished_fail_the_merge(project):
    shards(project, PLAN, 2, "--set", "each.tolerate=all")
    log = project / "shards/2/turn-log.jsonl"
    log.write_text("".join(log.read_text().splitlines(keepends=True)[:7]))
    merged = merge(project, "shards", "--set", "each.tolerate=all")
    assert (merged.code, merged.results["counts"]["cancelled"], merged["after"]["status"]) == (
        1,
        3,
        "skipped",
    )
    assert merged["each"]["results"][1]["error"]["message"] == "shard 2 never finished it"


def test_a_step_that_failed_in_one_shard_fails_the_merge_and_loses_no_item(project):
    shards(project, PLAN, 2)
    project.run(PLAN, "--shard", "2/2", "--output-dir", "shards/2", env={"SIZE": "bad"})
    merged = merge(project, "shards")
    assert (merged.code, merged["list"]["status"], merged["each"]["output"][0]) == (
        1,
        "failed",
        "1",
    )


def test_groups_joins_conversations_and_long_texts_survive(project, serve):
    server = serve(echo)
    plan = f"""
        runners: {{ai: {{type: openai, url: "{server.url}", model: m}}}}
        steps:
          - {{id: talk, prompt: first}}
          - {{id: a, async: true, run: exit 1}}
          - {{id: j, action: join, depends_on: a, tolerate: 1}}
          - {{id: long, run: seq 300000}}
          - id: g
            steps:
              - id: each
                for_each: [1, 2, 3]
                shard: true
                steps: [{{id: p, tolerate: 1, parallel: [{{run: exit 1}}, {{if: never, run: x}}]}}, {{prompt: "{{{{ item }}}}"}}]
              - {{id: inner, run: "echo {{{{ step.each.output }}}} {{{{ step.long.lines | length }}}}"}}
          - {{id: more, prompt: second, resume: true}}
    """
    shards(project, plan, 2)
    merged = merge(project, "shards")
    assert (merged["g"]["response"], len(server.seen[-1].json["messages"])) == (
        "re: 1 re: 2 re: 3 300000",
        3,
    )
    whole = project.run(plan, "--output-dir", "whole").results
    # Both shards sent the prompt before the loop.
    assert merged.results["usage"]["input_tokens"] == whole["usage"]["input_tokens"] + 7
    assert timeless(merged.results | {"usage": whole["usage"]}) == timeless(whole)


def test_of_two_attempts_the_later_counts(project):
    shards(project, PLAN, 2, env={"GITHUB_RUN_ATTEMPT": "1"})
    project.run(
        PLAN,
        "--shard",
        "1/2",
        "--output-dir",
        "shards/0",
        env={"GITHUB_RUN_ATTEMPT": "2", "SIZE": "bad"},
    )
    project.run("[{run: 'true'}]", "--output-dir", "shards/unrelated")
    project.write("plan.yml", PLAN)
    step = Step(
        project, {"plan": "plan.yml", "merge": "shards/[0-9]\nshards\n", "upload-artifact": "false"}
    )
    assert (step.code, "replaces the earlier attempt" in step.log) == (1, True)


def rerun_second(project, *arguments, **options):
    project.run(PLAN, "--shard", "2/2", "--output-dir", "shards/2", *arguments, **options)


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (lambda project: shutil.rmtree(project / "shards/2"), "shard 2/2 is missing"),
        (
            lambda project: shutil.copytree(project / "shards/2", project / "shards/3"),
            "shard 2 is there twice",
        ),
        (lambda project: rerun_second(project, "--shard", "2/3"), "is one of 3"),
        (lambda project: rerun_second(project, "--input", "tolerate=1"), "ran another plan"),
        (
            lambda project: rerun_second(project, env={"SIZE": "7"}),
            "another list of items for 'each'",
        ),
        (lambda project: (project.commit(), rerun_second(project)), "ran on the commit"),
        (lambda project: shutil.rmtree(project / "shards"), "holds no shard's output"),
        (
            lambda project: (
                shutil.move(project / "shards/2", project / "ci-parallel-results")
                and (project / "shards/2").symlink_to("../ci-parallel-results")
            ),
            "would replace",
        ),
        (
            lambda project: project.write(
                "shards/2/turn-log.jsonl",
                json.dumps({"event": "run_started", "version": 1, "shard": 1}),
            ),
            "damaged",
        ),
    ],
)
def test_shards_that_do_not_belong_together_are_refused(project, spoil, said):
    shards(project, PLAN, 2)
    spoil(project)
    ran = merge(project, *(sorted((project / "shards").glob("*")) or ["shards"]))
    assert (ran.code, said in ran.stderr) == (2, True), ran


def test_sharding_needs_a_marked_loop_and_excludes_merging(project):
    ran = project.run("[{for_each: [1], run: 'true'}]", "--shard", "1/2")
    assert (ran.code, "`shard: true`" in ran.stderr) == (2, True)
    assert (
        "different steps" in Step(project, {"plan": "plan.yml", "shard": "1/2", "merge": "."}).log
    )


def test_merge_warns_of_an_edit_that_no_shard_has_seen(project):
    project.write("code", "")
    project.write("plan.yml", [{"for_each": [1, 2], "shard": True, "run": "true"}])
    project.commit()
    project.write("code", "stamped")
    project.cli("run", "plan.yml", "--shard", "1/1", "--output-dir", "shards/1")
    for code, warns in {"": False, "stamped": False, "edited": True}.items():
        project.write("code", code)
        assert ("did not run with" in project.cli("merge", "plan.yml", "shards").stderr) == warns


def test_merge_warns_of_shards_that_ran_with_different_uncommitted_changes(project):
    project.write("code", "")
    project.write("plan.yml", [{"for_each": [1, 2], "shard": True, "run": "true"}])
    project.commit()
    for number in (1, 2):
        project.write("code", str(number))
        project.cli("run", "plan.yml", "--shard", f"{number}/2", "--output-dir", f"shards/{number}")
    assert (
        "ran with different uncommitted changes"
        in project.cli("merge", "plan.yml", "shards").stderr
    )


def test_resuming_a_merge_runs_a_job_again_whose_output_was_cut(project):
    loop = {
        "id": "a",
        "for_each": [1],
        "shard": True,
        "reuse": True,
        "run": "seq 400000; echo a >&2",
    }
    plan = [loop, {"id": "b", "run": "echo {{ step.a.results[0].lines | length }}"}]
    project.run(plan, "--shard", "1/1", "--output-dir", "shards/1")
    assert (
        "pass more than 1 MiB on in `artifacts`"
        in project.cli("merge", "plan.yml", "shards").stderr
    )
    assert project.run(plan, "--resume", "ci-parallel-results")["b"]["response"] == "400000"
