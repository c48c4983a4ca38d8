import itertools
import json

import pytest

from ci_parallel.system.git.status import repository_of
from tests.support.project import wait_until
from tests.support.server import completion, echo, in_turn, never, status

HERE = ["--resume", "ci-parallel-results"]


def prompts(server, step, **top):
    return {
        "runners": {"ai": {"type": "openai", "url": server.url, "model": "m"}},
        "steps": [step],
        **top,
    }


def commands(items, **options):
    return [
        {"for_each": items, "max_parallel": 1, "run": "echo {{ item }} | tee -a ran", **options}
    ]


def what_ran(project):
    ran = (project / "ran").read_text().split() if (project / "ran").exists() else []
    (project / "ran").unlink(missing_ok=True)
    return ran


@pytest.mark.slow
def test_a_stopped_run_of_prompts_pays_only_for_the_rest(project, serve):
    server = serve(lambda seen: never(seen) if int(seen.prompt) >= 600 else echo(seen))
    step = {"for_each": {"range": 1000}, "prompt": "{{ item }}"}
    process = project.launch(prompts(server, step))
    wait_until(lambda: len(server.seen) == 604)
    process.terminate()
    assert project.finish(process).results["counts"]["completed"] == 600

    server.handler, server.seen = echo, []
    resumed = project.run(prompts(server, step, budget={"tokens": 4000}), *HERE)
    assert sorted(int(seen.prompt) for seen in server.seen) == list(range(600, 1000))
    assert [one.get("reused", False) for one in resumed.only["results"]] == [True] * 600 + [
        False
    ] * 400
    unbroken = project.run(prompts(server, step), "--output-dir", "unbroken")
    assert [resumed.only[field] for field in ("output", "response", "usage")] == [
        unbroken.only[field] for field in ("output", "response", "usage")
    ]


def test_a_spent_budget_still_reuses_and_the_next_run_goes_on(project, serve):
    server = serve(echo)
    project.run(prompts(server, {"for_each": ["d"], "prompt": "{{ item }}"}))
    plan = prompts(
        server,
        {"for_each": list("abcd"), "max_parallel": 1, "prompt": "{{ item }}"},
        budget={"tokens": 20},
    )
    assert [one["status"] for one in project.run(plan, *HERE).only["results"]] == [
        "completed",
        "completed",
        "failed",
        "completed",
    ]
    assert (project.run(plan, *HERE).code, [seen.prompt for seen in server.seen]) == (
        0,
        list("dabc"),
    )


def test_equal_prompts_keep_their_own_answers_and_conversations_go_on(project, serve):
    numbers = itertools.count()
    server = serve(lambda seen: completion(str(next(numbers))))
    plan = prompts(server, {"id": "same", "for_each": [1, 2, 3], "prompt": "roll"})
    plan["steps"] += [{"prompt": "first"}, {"prompt": "second", "resume": True, "reuse": False}]
    first = project.run(plan)
    project.commit()
    assert project.run(plan, *HERE)["same"]["output"] == first["same"]["output"]
    assert [one["content"] for one in server.seen[5].json["messages"]] == ["first", "3", "second"]
    plan["steps"][0]["output_schema"] = {"type": "integer"}
    project.run(plan, *HERE)
    assert [seen.prompt for seen in server.seen[6:]] == ["roll"] * 3 + ["second"]


def test_commands_are_matched_by_what_they_are_and_only_if_asked(project):
    assert "starting afresh" in project.run(commands(["a", "b"], reuse=True), *HERE).stderr
    assert what_ran(project) == ["a", "b"]
    ran = project.run(commands(["NEW", "a", "b"], reuse=True), *HERE)
    assert (
        what_ran(project),
        ran.only["output"],
        (ran.directory / "logs/step_1.2.log").read_text(),
    ) == (["NEW"], ["NEW", "a", "b"], "b\n")
    ran = project.run(commands(["NEW", "a", "b"]), *HERE)
    assert (what_ran(project), "`reuse: true` would have saved 3 jobs" in ran.stderr) == (
        ["NEW", "a", "b"],
        True,
    )


def test_an_old_pass_never_stands_for_new_code(project):
    def runs_again(**options):
        project.run(commands(["a"], reuse=True, **options), *HERE)
        return bool(what_ran(project))

    project.write(".gitignore", "plan.yml")
    project.write("code", "1")
    project.commit()
    assert (runs_again(), runs_again()) == (True, False)
    project.write("code", "1")
    assert not runs_again()
    project.write("code", "2")
    assert (runs_again(), runs_again()) == (True, False)
    project.commit()
    assert (runs_again(), runs_again(env={"A": 1}), runs_again(run="echo b | tee -a ran")) == (
        True,
        True,
        True,
    )
    (project / ".git/HEAD").write_text("broken")
    assert (runs_again(), runs_again()) == (True, True)


@pytest.mark.slow
def test_later_steps_get_the_true_whole_value(project, serve):
    big, page = (
        serve(in_turn(completion("x" * 2_000_000))),
        serve(in_turn(status(200, "a", etag="7"))),
    )
    plan = prompts(big, {"id": "big", "prompt": "hi"})
    plan["steps"] += [
        {"id": "secret", "reuse": True, "run": "echo secret >> ran; echo $MY_TOKEN"},
        {"id": "long", "reuse": True, "run": "echo long >> ran; seq 300000"},
        {"id": "mixed", "reuse": True, "run": "echo mixed >> ran; seq 300000; echo a >&2"},
        {
            "id": "binary",
            "reuse": True,
            "run": "echo binary >> ran; printf '\\377'; echo V=1 >> $GITHUB_ENV",
            "save_to": "binary",
        },
        {"id": "page", "reuse": True, "http": page.url},
        {
            "id": "all",
            "run": "echo $V {{ step.page.headers.etag }} {{ [step.big, step.secret, step.long, step.mixed] | map(attribute='response') | map('length') }}",
        },
    ]
    expected = project.run(plan, env={"MY_TOKEN": "0123456789"})["all"]["response"]
    for _ in range(2):
        what_ran(project)
        (project / "binary").unlink()
        assert (
            project.run(plan, *HERE, env={"MY_TOKEN": "0123456789"})["all"]["response"]
            == expected
            == "1 7 2000000 10 1988894 1988894"
        )
        assert (
            what_ran(project),
            len(big.seen),
            len(page.seen),
            (project / "binary").read_bytes(),
        ) == (["secret", "mixed"], 1, 1, b"\xff")


def test_being_killed_again_loses_nothing(project):
    plan = [
        {"run": "[ ! -e hang ] || { echo $$ > pids; sleep 600; }"},
        *commands(["a", "b"], reuse=True, save_to="out/{{ item }}"),
    ]
    project.run(plan)
    (project / "out/a").unlink()
    (project / "hang").touch()
    process = project.launch(plan, *HERE)
    project.pids()
    process.kill()
    project.finish(process)
    (project / "hang").unlink()
    ran = project.run(plan, *HERE, "--output-dir", "elsewhere")
    assert (ran.code, what_ran(project), (project / "out/a").read_text()) == (0, ["a", "b"], "a\n")


@pytest.mark.parametrize(("where", "said"), [("plan.yml", "is a file"), ("newer", "upgrade it")])
def test_what_cannot_be_resumed(project, where, said):
    project.write("newer/turn-log.jsonl", json.dumps({"event": "run_started", "version": 2}))
    ran = project.run(commands(["a"]), "--resume", where, "--output-dir", "newer")
    assert (
        ran.code,
        said in ran.stderr,
        what_ran(project),
        (project / "newer/turn-log.jsonl").stat().st_size > 0,
    ) == (2, True, [], True)


def test_a_reused_result_is_as_it_was(project):
    project.write("big", "x" * 1_100_000)
    plan = [
        {
            "id": "a",
            "run": "[ -e tried ] || { touch tried; exit 1; }; wc -c",
            "stdin": "{{ 'big' | read }}",
            "output_schema": {"type": "integer"},
            "retries": 1,
            "reuse": True,
        }
    ]
    first = project.run(plan)["a"]
    assert (first["output"], first["attempts"]) == (1_100_000, 2)
    for _ in range(2):
        assert project.run(plan, *HERE)["a"] == {**first, "reused": True}


def test_a_reused_job_takes_no_time_in_the_timeline(project):
    project.run([{"run": "sleep 0.2", "reuse": True}])
    ran = project.run([{"run": "sleep 0.2", "reuse": True}], *HERE)
    (job,) = json.loads(project.cli("log", ran.directory, "--format", "json").stdout)["jobs"]
    assert job["start"] == job["end"]


@pytest.mark.parametrize(
    ("change", "keys", "reason"),
    [
        (lambda project: project.commit(), {"reuse": True}, "made on another commit"),
        (
            lambda project: project.write("code", "2"),
            {"reuse": True},
            "made with other changes to tracked files",
        ),
        (
            lambda project: project.write(".git/HEAD", "broken"),
            {"reuse": True},
            "git cannot tell which code is checked out (fatal:",
        ),
        (lambda project: None, {}, "the step does not set `reuse`"),
        (lambda project: None, {"reuse": False}, "the step has `reuse: false`"),
        (
            lambda project: None,
            {"reuse": True, "run": "true"},
            "no job of this run made the same request",
        ),
    ],
)
def test_it_says_why_answers_were_not_reused(project, change, keys, reason):
    project.write(".gitignore", "plan.yml\nran")
    project.write("code", "1")
    project.commit()
    project.run(commands(["a", "b"], reuse=True))
    change(project)
    said = project.run(commands(["a", "b"], **keys), *HERE).stderr
    assert "reused 0 of 2 stored answers" in said
    assert f"2 not reused: {reason}" in said


@pytest.mark.parametrize(
    "keys", [{"working_directory": "sub"}, {"env": {"A": "1"}}], ids=["directory", "env"]
)
def test_a_command_in_other_surroundings_is_not_reused(project, keys):
    (project / "sub").mkdir()
    project.run([{"id": "a", "run": "pwd", "reuse": True}])
    assert (
        "reused" not in project.run([{"id": "a", "run": "pwd", "reuse": True, **keys}], *HERE)["a"]
    )


def test_a_command_is_not_reused_after_another_github_path(project):
    def plan(directory):
        return [
            {"run": f'echo {directory} >> "$GITHUB_PATH"'},
            {"id": "a", "run": "true", "reuse": True},
        ]

    project.run(plan("/one"))
    assert "reused" not in project.run(plan("/two"), *HERE)["a"]


@pytest.mark.parametrize(
    "other",
    [{"headers": {"authorization": "two"}}, {"expect_status": 200}, {"follow_redirects": False}],
)
def test_what_the_log_leaves_out_of_a_request_still_tells_it_apart(project, serve, other):
    server = serve(in_turn("ok"))
    request = {"url": server.url, "headers": {"authorization": "one"}}
    for keys in ({}, {}, other):
        project.run([{"http": {**request, **keys}, "reuse": True}], *HERE)
    assert len(server.seen) == 2


def test_a_runners_limits_price_and_key_change_no_match(project, serve):
    server = serve(echo)
    plan = prompts(server, {"prompt": "hi"})
    project.run(plan)
    plan["runners"]["ai"].update(
        max_parallel=2, requests_per_minute=60, price={"input": 1, "output": 1}, api_key_env="KEY"
    )
    project.run(plan, *HERE, env={"KEY": "another-key"})
    assert len(server.seen) == 1


def test_a_request_whose_headers_were_not_kept_is_sent_again(project, serve):
    server = serve(in_turn("ok"))
    for reuse in (False, True, True):
        project.run([{"http": server.url, "reuse": reuse}], *HERE)
    assert len(server.seen) == 2


def test_a_job_that_is_given_a_file_runs_again(project):
    plan = [
        {"id": "a", "run": "echo 1", "reuse": True},
        {"id": "b", "run": "cat {{ step.a.file }}", "reuse": True},
    ]
    project.run(plan)
    ran = project.run(plan, *HERE)
    assert ["reused" in ran[step] for step in "ab"] == [True, False]


def test_outside_git_a_command_is_reused_only_in_the_same_directory(project, tmp_path):
    project.run([{"id": "a", "run": "true", "reuse": True}])
    project.path = project.path.rename(tmp_path / "moved")
    assert "reused" not in project.cli("run", "plan.yml", *HERE)["a"]


def agent(script, **keys):
    runner = {"type": "command", "command": ["sh", "-c", f"echo asked >> ../ran; {script}; cat"]}
    return {
        "runners": {"agent": runner},
        "steps": [
            {"for_each": [1, 2], "prompt": "{{ item }}", "save_to": "out/{{ item }}", **keys}
        ],
    }


def agent_runs(project):
    return len((project.path.parent / "ran").read_text().split())


@pytest.mark.parametrize("in_git", [True, False])
@pytest.mark.parametrize("edit", ["echo more >> code", "touch new", "rm -f code"])
def test_an_agent_that_edited_files_is_not_reused(project, edit, in_git):
    for _ in range(2):
        project.write("code", "1")
        (project / "new").unlink(missing_ok=True)
        if in_git and not (project / ".git").exists():
            project.commit()
        ran = project.run(agent(edit, reuse=True, for_each=[1]), *HERE)
    assert agent_runs(project) == 2
    assert "will not be reused" in ran.stderr


@pytest.mark.parametrize("in_git", [True, False])
def test_an_agent_that_only_read_is_reused(project, in_git):
    if in_git:
        project.commit()
    for _ in range(2):
        project.run(agent("true", reuse=True), *HERE)
    assert agent_runs(project) == 2


def test_an_empty_dot_git_is_no_reason_to_work_again(project):
    (project / ".git").mkdir()
    for _ in range(2):
        project.run(commands([1], reuse=True), *HERE)
    assert (project / "ran").read_text() == "1\n"


def test_an_empty_dot_git_does_not_hide_the_repository_above_it(project):
    project.write("code", "1")
    project.commit()
    (project / "sub/.git").mkdir(parents=True)
    assert repository_of(project / "sub", project.env) == project.path


def test_reuse_is_not_advised_for_an_agent_that_edits(project):
    for _ in range(2):
        ran = project.run(agent("[ ! -e ../edit ] || touch new", for_each=[1]), *HERE)
        (project.path.parent / "edit").touch()
    assert "would have saved" not in ran.stderr


@pytest.mark.parametrize(
    "change",
    ["git checkout -q {{ inputs.version }}", "git show {{ inputs.version }}:t.sh > t.sh"],
    ids=["switches the branch", "edits a tracked file"],
)
def test_what_an_earlier_step_does_to_the_checkout_counts(project, change):
    project.write("t.sh", "exit 1")
    project.commit()
    project.git("branch", "bad")
    project.write("t.sh", "exit 0")
    project.commit()
    plan = {
        "inputs": {"version": {}},
        "steps": [{"run": change}, {"id": "test", "run": "sh t.sh", "reuse": True}],
    }
    assert project.run(plan, *HERE, "--input", "version=main").code == 0
    assert project.run(plan, *HERE, "--input", "version=main")["test"]["reused"]
    assert project.run(plan, *HERE, "--input", "version=bad")["test"]["exit_code"] == 1


@pytest.mark.parametrize(
    "steps",
    [
        [{"run": "echo exit {{ inputs.code }}", "save_to": "t.sh"}],
        [{"run": "echo exit {{ inputs.code }} > t.sh", "reuse": True}],
        [{"run": "echo true", "save_to": "t.sh"}, {"run": "echo exit {{ inputs.code }} > t.sh"}],
    ],
    ids=["by save_to", "by a reusable job", "after a save_to"],
)
def test_any_earlier_change_to_a_tracked_file_counts(project, steps):
    project.write("t.sh", "old")
    project.commit()
    test = {"id": "test", "run": "sh t.sh", "reuse": True}
    for code in (0, 3):
        project.git("checkout", "--", ".")
        plan = {"inputs": {"code": {"default": code}}, "steps": [*steps, test]}
        assert project.run(plan, *HERE)["test"]["exit_code"] == code


def test_what_a_loop_saves_does_not_prevent_reuse_within_it(project):
    for name in "abc":
        project.write(f"out [{name}].txt", "old")
    project.commit()

    def run(items):
        project.git("checkout", "--", ".")
        reusable = {"run": "echo {{ item }}", "reuse": True, "save_to": "out [{{ item }}].txt"}
        loop = {"for_each": items, "max_parallel": 1, "steps": [{"run": "true"}, reusable]}
        return project.run([loop], *HERE)

    run(["a", "b", "c"])
    assert "reused 3 of 6 stored answers" in run(["c", "b", "a"]).stderr


def test_a_further_edit_in_a_changed_submodule_counts(project):
    project.write("module/t.sh", "true")
    for arguments in (["init", "-q"], ["add", "t.sh"], ["commit", "-qm", "work"]):
        project.git("-C", "module", *arguments)
    project.commit()
    for code in (0, 2):
        project.write("module/t.sh", f"exit {code}")
        ran = project.run([{"run": "sh module/t.sh", "reuse": True}], *HERE)
        assert ran.only["exit_code"] == code


def test_a_directory_of_shards_can_be_resumed(project):
    plan = [{"for_each": [1, 2], "shard": True, "run": "echo {{ item }}", "reuse": True}]
    for number in (1, 2):
        project.run(plan, "--shard", f"{number}/2", "--output-dir", f"shards/{number}")
    assert "reused 2 of 2 stored answers" in project.run(plan, "--resume", "shards").stderr


def test_shards_are_found_beside_another_run(project):
    plan = [{"for_each": [1, 2], "shard": True, "run": "echo {{ item }}", "reuse": True}]
    for number in (1, 2):
        project.run(plan, "--shard", f"{number}/2", "--output-dir", f"shards/{number}")
    project.write("other.yml", [{"run": "true"}])
    project.cli("run", "other.yml", "--output-dir", "shards")
    assert project.cli("merge", "plan.yml", "shards").only["output"] == ["1", "2"]
    assert "reused 2 of 3 stored answers" in project.run(plan, "--resume", "shards").stderr
