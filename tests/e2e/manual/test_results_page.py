"""What docs/results.md states."""

import json
import re

import pytest

from tests.support.server import completion, echo, in_turn, status

MIB = 2**20
FAILS = {"run": "exit 1"}
PASSES = {"run": "true"}


def test_a_nested_jobs_log_is_named_after_its_key(run_step):
    loop = run_step({"for_each": [1], "steps": [{"id": "diff", "run": "echo hi"}]})
    job = loop["results"][0]["steps"]["diff"]
    assert (job["key"], job["log_file"]) == ("a[0]/diff", "logs/a.0.diff.log")


def test_the_command_writes_no_timeline(project):
    names = {path.name for path in project.run([{"run": "echo hi"}]).directory.iterdir()}
    assert names == {"results.json", "turn-log.jsonl", "logs", ".gitignore"}


def test_both_formats_are_version_1(run):
    lines = []
    assert run([PASSES], on_event=lines.append)["version"] == lines[0]["version"] == 1


def test_each_run_has_its_own_id(run):
    assert run([PASSES])["run_id"] != run([PASSES])["run_id"]


def test_a_run_whose_failures_are_tolerated_has_no_error(run):
    assert run([{**FAILS, "tolerate": 1}])["error"] is None


def test_the_runs_error_is_that_of_the_first_top_level_step_that_failed(run):
    results = run([FAILS, {"if": "always()", "run": ["./absent"]}])
    assert results["error"]["code"] == "EXIT_CODE"


def test_a_cause_that_is_never_tolerated_wins_over_an_earlier_failure(run):
    rules = [{"always": True, "action": "abort_pipeline"}]
    assert (
        run([FAILS, {**PASSES, "if": "always()", "on_result": rules}])["error"]["code"] == "ABORTED"
    )


def test_failures_are_in_plan_order_and_not_in_order_of_time(run):
    late = {"id": "late", "run": "until [ -e done ]; do sleep 0.01; done; exit 1"}
    early = {"id": "early", "steps": [FAILS, {"if": "always()", "run": "touch done"}]}
    results = run([{"id": "p", "failure_mode": "continue_on_error", "parallel": [late, early]}])
    assert [failure["key"] for failure in results["failures"]] == ["p/late", "p/early/step_1"]


def test_times_are_utc_with_milliseconds_in_any_time_zone(project):
    ran = project.run([{"run": "date -u +%Y-%m-%dT%H:%M:%S"}], env={"TZ": "XXX-9"})
    launched, now, completed = (
        ran.only[name] for name in ("launched_at", "response", "completed_at")
    )
    assert re.fullmatch(r"[-\d]{10}T[:\d]{8}\.\d{3}Z", launched)
    assert launched[:13] <= now[:13] <= completed[:13]


@pytest.mark.parametrize("printed", ["7", "true", '"a"', "{broken"])
def test_without_a_schema_only_an_object_or_an_array_is_parsed(run_step, printed):
    assert run_step({"run": ["echo", printed]})["output"] is None


def test_a_loops_members_have_their_index_and_item(run_step):
    members = run_step({"for_each": ["x", {"n": 1}], **PASSES})["results"]
    assert [(one["index"], one["item"]) for one in members] == [(0, "x"), (1, {"n": 1})]


@pytest.mark.parametrize("field", ["step_id", "kind", "name", "log_file", "tolerated"])
def test_a_field_of_the_files_is_not_in_templates(run, field):
    step = {"id": "a", "name": "A", "run": "echo hi; exit 1", "tolerate": 1}
    results = run(
        {"steps": [step], "outputs": {"seen": f"{{{{ step.a.{field} | default('no') }}}}"}}
    )
    assert field in results["steps"]["a"]
    assert results["outputs"]["seen"] == "no"


def test_the_fields_of_templates_are_not_in_the_files(run_step):
    loop = run_step({"for_each": [1], "run": "echo hi"})
    assert not {"lines", "file", "completed", "failed"} & {*loop, *loop["results"][0]}


def test_a_result_in_which_a_secret_was_masked_is_marked(run_step):
    assert run_step({"run": "echo $A_TOKEN"}, env={"A_TOKEN": "0123456789"})["redacted"] is True


@pytest.mark.parametrize(("size", "is_cut"), [(MIB, False), (MIB + 1, True)])
def test_a_response_is_cut_only_above_1_mib(run_step, size, is_cut):
    result = run_step({"run": f"head -c {size} /dev/zero | tr '\\0' x"})
    assert result.get("truncated", False) is is_cut


def test_header_names_are_lower_case_in_templates(run, serve):
    step = {"id": "a", "http": serve(in_turn(status(200, X_Request_ID="7"))).url}
    results = run({"steps": [step], "outputs": {"names": "{{ step.a.headers | list }}"}})
    assert "x-request-id" in results["outputs"]["names"]


def test_file_holds_the_body_of_an_http_reply(run, serve):
    steps = [
        {"id": "a", "http": serve(in_turn("body")).url},
        {"id": "b", "run": "cat {{ step.a.file }}"},
    ]
    assert run(steps)["steps"]["b"]["response"] == "body"


def test_bytes_that_are_not_utf8_are_replaced_in_a_prompt(run, serve):
    server = serve(echo)
    steps = [{"id": "a", "run": "printf 'a\\377'"}, {"prompt": "{{ step.a.response }}"}]
    run({"runners": {"ai": {"type": "openai", "url": server.url, "model": "m"}}, "steps": steps})
    assert server.seen[0].prompt == "a\ufffd"


def test_usage_that_is_not_reported_is_null(run_step, serve):
    server = serve(in_turn({"choices": completion("a")["choices"]}))
    result = run_step({"prompt": "hi"}, {"type": "openai", "url": server.url, "model": "m"})
    assert result["usage"] == {"input_tokens": None, "output_tokens": None, "cost_usd": None}


def test_a_loops_response_leaves_out_skipped_items(run_step):
    loop = run_step({"for_each": ["x", "y"], "if": "item == 'y'", "run": "echo {{ item }}"})
    assert loop["response"] == "[1]:\ny"


def test_run_started_names_the_commit(project, turn_log):
    project.commit()
    assert turn_log([PASSES])[0]["commit"] == (project / ".git/refs/heads/main").read_text().strip()


def test_run_started_has_the_settings_with_their_origins(turn_log):
    settings = turn_log({"defaults": {"max_parallel": 2}, "steps": [PASSES]})[0]["settings"]
    assert settings["max_parallel"]["value"] == 2
    assert settings["failure_mode"]["from"] == "built in"


def test_steps_planned_has_the_members_keys_and_their_parent(turn_log):
    line = turn_log([{"id": "a", "for_each": [1, 2], **PASSES}], "steps_planned")[-1]
    assert (line["parent"], line["keys"]) == ("a", ["a[0]", "a[1]"])


def test_step_started_has_the_index_and_item_of_a_group_in_a_loop(turn_log):
    lines = turn_log([{"id": "a", "for_each": ["x"], "steps": [PASSES]}], "step_started")
    (line,) = [line for line in lines if line["key"] == "a[0]"]
    assert (line["index"], line["item"]) == (0, "x")


def test_step_retrying_has_the_error(turn_log, serve):
    plan = [{"http": serve(in_turn(status(429, retry_after=0), "ok")).url}]
    assert turn_log(plan, "step_retrying")[0]["error"]["code"] == "HTTP_STATUS"


def test_only_a_jobs_last_line_has_a_request(turn_log):
    job, group = turn_log([{"steps": [{"run": "echo hi"}]}], "step_completed")
    assert "echo hi" in json.dumps(job["request"])
    assert "request" not in group


def test_run_finished_repeats_the_verdict(run):
    lines = []
    results = run([FAILS, PASSES], on_event=lines.append)
    for field in ("status", "error", "counts", "usage"):
        assert lines[-1][field] == results[field]


def test_async_steps_share_a_concurrent_group_if_launched_from_one_point(turn_log):
    a, b, c = ({"id": name, "async": True, **PASSES} for name in "abc")
    plan = [a, b, {"id": "middle", **PASSES}, c, {"action": "join", "depends_on": list("abc")}]
    groups = {line["key"]: line["concurrent_group"] for line in turn_log(plan, "step_completed")}
    assert groups["a"] == groups["b"] != groups["c"]
    assert groups["middle"] is None


def test_a_members_line_says_tolerated_as_things_stood_then(turn_log):
    plan = [{"for_each": [1, 2], "max_parallel": 1, "tolerate": 1, **FAILS}]
    first, second, loop = turn_log(plan, "step_failed")
    assert [line.get("tolerated", False) for line in (first, second)] == [True, False]
    assert not loop.get("tolerated_members")


def test_a_groups_line_lists_its_tolerated_members(turn_log):
    plan = [{"id": "a", "for_each": [0, 1], "tolerate": 1, "run": "exit {{ item }}"}]
    assert turn_log(plan, "step_completed")[-1]["tolerated_members"] == ["a[1]"]


def test_the_timeline_page_loads_nothing_from_the_network(project, run):
    run([PASSES])
    page = project.cli("log", "ci-parallel-results", "--format", "html").stdout
    assert "</html>" in page
    assert not re.search(r"\b(src|href)=[\"']?(https?:)?//|@import|url\([\"']?http|fetch\(", page)


@pytest.mark.slow
def test_the_timeline_lists_10_000_jobs_that_never_started(project, run):
    run([{"for_each": {"range": 10_010}, "max_parallel": 1, **FAILS}])
    timeline = json.loads(project.cli("log", "ci-parallel-results", "--format", "json").stdout)
    assert len(timeline["jobs"]) == 1 + 10_000
    assert timeline["counts"]["cancelled"] == 10_009


@pytest.mark.parametrize(
    ("step", "code"),
    [
        ({"run": ["./absent"]}, "START_FAILED"),
        ({**PASSES, "working_directory": "absent"}, "START_FAILED"),
        ({"for_each": {"file": "absent.txt"}, **PASSES}, "ITEMS_ERROR"),
        ({"run": 'echo broken >> "$GITHUB_OUTPUT"'}, "OUTPUT_ERROR"),
        ({**PASSES, "save_to": "plan.yml/x"}, "OUTPUT_ERROR"),
        ({"parallel": [FAILS]}, "STEP_FAILED"),
    ],
)
def test_each_cause_has_its_code(run_step, step, code):
    assert run_step(step)["error"]["code"] == code


@pytest.mark.parametrize("cause", ["closed port", "TLS"])
def test_a_connection_that_cannot_be_made_has_its_code(run_step, serve, closed_port, cause):
    url = f"https://127.0.0.1:{serve(echo).port if cause == 'TLS' else closed_port}"
    assert run_step({"http": url, "retries": 0})["error"]["code"] == "CONNECTION"


def test_only_an_output_directory_that_the_run_creates_ignores_itself(project):
    project.write("plan.yml", [{"run": "true"}])
    project.commit()
    (project / "given").mkdir()
    for directory in ("made/by/us", "given"):
        project.cli("run", "plan.yml", "--output-dir", directory)
    assert project.git("status", "--short") == "?? given/\n"
