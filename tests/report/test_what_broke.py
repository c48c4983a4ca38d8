"""What every report says of a failure: which work it was, and why."""

import json
import re
import sys

import pytest

from tests.support.github import Step
from tests.support.project import ROOT, wait_until

LOOP = {"id": "tests", "for_each": ["a.py", "b.py"], "failure_mode": "continue_on_error"}


def act(project, plan):
    return Step(project, {"plan": plan, "upload-artifact": "false"})


def timeline(project, form="text"):
    text = project.cli("log", "ci-parallel-results", "--format", form).stdout
    return json.loads(text) if form == "json" else text


@pytest.mark.parametrize(
    ("step", "label"),
    [
        ({**LOOP, "run": "exit {{ loop.index }}"}, "tests[1] (b.py)"),
        ({**LOOP, "name": "Lint", "run": "exit {{ loop.index }}"}, "tests[1] (b.py: Lint)"),
        (
            {**LOOP, "name": "Lint {{ item }}", "run": "exit {{ loop.index }}"},
            "tests[1] (Lint b.py)",
        ),
        (
            {**LOOP, "steps": [{"id": "lint", "run": "exit {{ loop.index }}"}]},
            "tests[1]/lint (b.py)",
        ),
        ({"parallel": [{"run": "true"}, {"run": "# Why\nexit 1\ntrue"}]}, "step_1/step_2 (exit 1)"),
        ({"run": ["test", "a", "=", "b"]}, "step_1 (test a = b)"),
    ],
)
def test_each_report_names_the_work(project, step, label):
    done = act(project, [step])
    directory = done.ran.directory
    assert done.ran.results["failures"][0]["label"] == label
    assert f"{label} failed" in done.ran.results["error"]["message"]
    assert (f"failed    {label}" in done.log, f"`{label}`" in done.summary) == (True, True)
    assert f"title={label.replace(':', '%3A')}::" in done.log
    assert f"· {label.replace(':', ',')} :crit" in done.summary
    assert label in project.cli("log", directory).stdout
    assert label in (directory / "timeline.html").read_text()


def test_a_merge_names_the_work_as_its_shards_did(project):
    plan = [{**LOOP, "shard": True, "steps": [{"run": "exit 1"}]}]
    project.run(plan, "--shard", "1/1", "--output-dir", "one")
    failure = project.cli("merge", "plan.yml", "one").results["failures"][0]
    assert failure["label"] == "tests[0]/step_1 (a.py: exit 1)"


def test_a_command_in_a_label_is_cut_between_words(project):
    ran = project.run([{"run": f"false --token {'known-only-to-github' * 3}"}])
    assert ran.results["failures"][0]["label"] == "step_1 (false --token …)"


def test_a_label_never_holds_half_a_secret(project):
    plan = [{"for_each": "{{ ['x' * 55 ~ env.A_TOKEN] }}", "run": "exit 1"}]
    ran = project.run(plan, env={"A_TOKEN": "hunter2hunter2"})
    files = "".join(path.read_text() for path in ran.directory.glob("*.json*"))
    assert "hunt" not in ran.stderr + files + timeline(project)


@pytest.mark.parametrize(
    ("script", "said"),
    [
        ("echo a warning >&2; echo '=== 1 failed ==='", "1 failed"),
        (r"printf 'real error\n50%%\r\033[2K\n'", "real error"),
        ("echo working; sleep 0.1; echo no such file >&2", "no such file"),
        (r"printf '\033[31mbroken\033[0m\n----\n::endgroup::\n'; sleep 0.1; echo >&2", "broken"),
    ],
)
def test_the_headline_is_what_was_printed_last(project, script, said):
    assert (
        project.run([{"run": f"{script}; exit 1"}]).error
        == f"EXIT_CODE: exited with code 1: {said}"
    )


@pytest.mark.skipif(sys.platform != "linux", reason="needs epoll")
def test_the_log_has_a_quick_jobs_streams_in_the_order_printed(project):
    ran = project.run([{"id": "a", "for_each": {"range": 50}, "run": "echo 1 >&2; echo 2"}])
    assert {path.read_text() for path in ran.directory.glob("logs/*")} == {"1\n2\n"}


def test_no_error_advises_tolerate_and_no_headline_ends_on_a_colon(project):
    done = act(project, [{**LOOP, "run": "exit 1"}])
    assert "`tolerate`" not in done.log + json.dumps(done.outputs)
    assert "    tests failed: 2 of 2 items failed\n" in done.summary


def test_a_tolerated_failure_looks_different_everywhere(project):
    done = act(project, [{"id": "a", "run": "echo no; exit 1", "tolerate": 1}])
    assert ("::group::tolerated a" in done.log, "❌" in done.summary, ":crit" in done.summary) == (
        True,
        False,
        False,
    )
    assert re.search(r"\| tolerated ", project.cli("log", done.ran.directory).stdout)


def test_a_failure_that_was_tolerated_only_at_first_is_a_failure(project):
    project.run([{**LOOP, "run": "exit 1", "tolerate": 1}])
    assert [job["tolerated"] for job in timeline(project, "json")["jobs"]] == [False, False]


def test_a_jobs_own_group_is_a_heading(project):
    done = act(project, [{"run": "echo ::group::Build; echo a; echo ::endgroup::"}])
    assert "\n▸ Build\na\n::endgroup::\n" in done.log


def test_300_passing_urls_make_a_short_log(project, serve):
    url = serve(lambda seen: "ok").url
    plan = [{"for_each": {"range": 300}, "http": url + "/{{ item }}"}]
    assert len(project.run(plan).stderr.splitlines()) < 50
    assert len(project.run(plan, "--progress", "plain").stderr.splitlines()) > 600


@pytest.mark.parametrize(
    ("plan", "row"),
    [
        (
            [{"id": "a", "for_each": {"file": "none"}, "run": "true"}],
            r"a \|.*\| failed .*cannot read",
        ),
        (
            [{"id": "a", "parallel": ["true"], "output_schema": {"type": "array"}}],
            r"a +\|.*\| failed",
        ),
        ([{"id": "a", "run": "true", "rounds": {"max": 1, "until": "false"}}], r"a +\|.*\| failed"),
        (["false", {"id": "a", "for_each": [1], "run": "true"}], r"a +\|.*\| skipped"),
        ({"timeout": 0.1, "steps": ["sleep 9"]}, r"the run +\|.*\| failed .*timed out"),
    ],
)
def test_what_fails_or_is_skipped_as_a_whole_has_a_row(project, plan, row):
    project.run(plan)
    assert re.search(f"(?m)^  {row}", timeline(project))


def test_a_job_that_waits_to_retry_takes_no_lane(project):
    script = "test {{ item }} != 0 || test -e once || { touch once; exit 1; }; sleep 0.3"
    project.run(
        [
            {
                "id": "g",
                "parallel": [{"run": script.replace("{{ item }}", n), "retries": 1} for n in "012"],
            }
        ],
        "--set",
        "g.max_parallel=3",
        "-j1",
    )
    assert timeline(project, "json")["lanes"] == 1


def test_a_killed_run_has_every_job_and_tells_of_the_one_that_hung(project):
    loop = {**LOOP, "max_parallel": 1, "run": "echo Password:; sleep 600"}
    project.launch([loop, {"run": "make deploy"}, {"id": "more", "for_each": [1], "run": "true"}])
    heartbeat = project / "ci-parallel-results/heartbeat.json"
    wait_until(lambda: heartbeat.exists() and heartbeat.read_text())
    project.close()
    text = timeline(project)
    assert "3 jobs: 1 unfinished, 2 unstarted" in text
    assert re.search(r"tests\[0\] \(a.py\) .* unfinished at least (9\d\dms|[\d.]+s)", text)
    for label in (r"tests\[1\] \(b.py\)", r"step_2 \(make deploy\)", "more"):
        assert re.search(rf"{label} .* unstarted", text)
    assert (
        "runs echo Password:; sleep 600\n  | Password:\n  log ci-parallel-results/logs/tests.0.log"
        in text
    )


def test_a_run_that_ends_leaves_no_heartbeat_and_git_status_stays_clean(project):
    project.write(
        "plan.yml",
        [{"run": "until test -e ci-parallel-results/heartbeat.json; do sleep 0.1; done"}],
    )
    project.commit()
    ran = project.cli("run", "plan.yml")
    assert ((ran.directory / "heartbeat.json").exists(), project.git("status", "-s")) == (False, "")


def test_a_page_takes_in_no_file_from_outside_the_directory(project):
    log = project.run([{"id": "a", "run": "echo a; exit 1"}]).directory / "turn-log.jsonl"
    project.write("private", "not for the page")
    log.write_text(log.read_text().replace("logs/a.log", "../private"))
    assert "not for the page" not in timeline(project, "html")


@pytest.mark.parametrize("form", ["text", "json", "html", "junit"])
@pytest.mark.parametrize("name", ["completed", "commands", "killed"])
def test_the_first_releases_runs_open(project, name, form):
    directory = ROOT / "tests/store/stored/version-1" / name
    lines = (directory / "turn-log.jsonl").read_text().splitlines()
    step_id = next(json.loads(line)["step_id"] for line in lines if '"step_completed"' in line)
    ran = project.cli("log", directory, "--format", form)
    assert (ran.code, step_id in ran.stdout) == (0, True)


def test_a_secret_with_colour_codes_in_it_is_in_no_timeline(project):
    project.run(
        [r"printf '%s\033[1m%s\n' $A $A; exit 1"], env={"A": "hunter2", "A_TOKEN": "hunter2hunter2"}
    )
    assert not [form for form in ("text", "html", "junit") if "hunter2" in timeline(project, form)]


def test_a_timeout_names_the_job_that_hung_and_is_not_hidden_by_a_clean_up(project):
    steps = [
        {"id": "hang", "run": "echo waiting for $0; sleep 60"},
        {"if": "always()", "run": "exit 3"},
    ]
    done = act(project, {"timeout": 1, "steps": steps})
    text = project.cli("log", done.ran.directory).stdout
    assert done.commands("error")[0][2] == "timed out after 1s, while running hang"
    assert all(
        "waiting for bash" in one
        for one in (done.summary, text, done.log.rpartition("::endgroup::")[2])
    )
    assert re.search(r"the run .*\| failed", text)


def test_a_merge_names_a_killed_shard_and_its_item_beside_another_failure(project):
    plan = [{**LOOP, "shard": True, "run": "test {{ item }} = b.py; touch started; sleep 60"}]
    project.run(plan, "--shard", "1/2", "--output-dir", "shards/1")
    project.launch(plan, "--shard", "2/2", "--output-dir", "shards/2")
    wait_until((project / "started").exists)
    project.close()
    ran = project.cli("merge", "plan.yml", "shards")
    assert re.match(
        r"shard 2 .*never finished.*tests\[0\] \(a.py\)", ran.results["error"]["message"], re.DOTALL
    )
    assert "cancelled tests[1] (b.py)" in ran.stderr


def test_a_failure_that_a_join_accepts_is_tolerated(project):
    rule = {"always": True, "action": "continue"}
    join = {
        "action": "join",
        "depends_on": "a",
        "failure_mode": "continue_on_error",
        "on_result": [rule],
    }
    project.run([{"id": "a", "run": "false", "async": True}, join])
    assert "1 failed (1 tolerated)" in timeline(project)


def test_a_job_whose_until_is_never_met_counts_as_failed(project):
    ran = project.run([{"run": "true", "rounds": {"max": 2, "until": "false"}}])
    assert timeline(project, "json")["counts"] == {"failed": ran.results["counts"]["failed"]}


@pytest.mark.parametrize(
    ("step", "label"),
    [
        (
            {
                "for_each": ["mac"],
                "as": "os",
                "steps": [{"id": "t", "for_each": ["e2e"], "run": "false"}],
            },
            "step_1[0]/t[0] (mac: e2e)",
        ),
        (
            {"for_each": ["deep/" * 20 + "Button.tsx"], "run": "false"},
            f"step_1[0] ({'deep/' * 4}…{'deep/' * 6}Button.tsx)",
        ),
        ({"for_each": ["a\u202eb"], "run": "false"}, "step_1[0] (ab)"),
        ({"run": "false http://bob:word@host/x"}, "step_1 (false http://host/x)"),
    ],
)
def test_what_a_label_keeps(project, step, label):
    assert project.run([step]).results["failures"][0]["label"] == label


def test_a_long_line_keeps_its_end(project):
    ran = project.run([{"run": "printf %0900d 0; echo ' CAUSE'; echo done; exit 1", "quiet": True}])
    assert all(re.search(r"\| 0+ … 0+ CAUSE", text) for text in (ran.stderr, timeline(project)))
