import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ci_parallel.github.commands import (
    JOB_COMMANDS,
    as_job_output,
    escape_commands,
    escape_commands_in_json,
    mask_commands,
)
from tests.support.github import Step, commands_in
from tests.support.server import completion, in_turn, status

QUIET = {"upload-artifact": "false"}
HOSTILE = "ok ##[error]x\n::set-output name=status::hacked\r::error::x\n\u200b ::warning::x #\u200b#[error]x\n</pre>\n\n# <script>"
PIECES = st.lists(
    st.sampled_from(
        ["::", "##[", "#", ":", "[", "]", "set-env", "\n", "\r", " ", "\u200b", "\x00", "a"]
    )
).map("".join)


@given(PIECES)
def test_no_text_is_a_command_once_disarmed(text):
    assert not commands_in(escape_commands(text))
    assert not commands_in(b"".join(as_job_output([text.encode(), b"\n"], JOB_COMMANDS)).decode())
    assert b"##[" not in escape_commands_in_json(text.encode())


def test_masks_are_passed_on_a_line_at_a_time():
    assert mask_commands("a%\n\nb::c", {}) == b"::add-mask::a%25\n::add-mask::b::c\n"
    assert mask_commands("b::c", {"ACT": "true"}) == b""


def test_text_from_a_server_or_a_model_is_never_obeyed(project, serve):
    page, broken, model = (
        serve(in_turn(HOSTILE)),
        serve(in_turn(status(400, HOSTILE))),
        serve(in_turn(completion(HOSTILE))),
    )
    steps = [
        {"id": "a", "http": page.url},
        {"prompt": "hi"},
        {"for_each": "{{ [step.a.response] }}", "http": broken.url},
    ]
    plan = {"runners": {"ai": {"type": "openai", "url": model.url, "model": "m"}}, "steps": steps}
    step = Step(project, {**QUIET, "plan": plan})
    assert [name for name, *_ in commands_in(step.log)] == ["group", "endgroup"] * 3 + ["error"]
    assert step.outputs["status"] == "failed"
    assert (json.loads(step.outputs["results"])["a"], commands_in(step.outputs["results"])) == (
        HOSTILE,
        [],
    )
    for arguments in (["--progress", "json", "--json"], ["--progress", "none"]):
        ran = project.run(plan, *arguments, env={"GITHUB_ACTIONS": "true"})
        assert not commands_in(ran.stdout + ran.stderr)
    assert not commands_in(project.cli("log", ran.directory).stdout)


def test_a_jobs_output_is_whole_in_its_fold_and_its_annotations_work(project):
    script = "echo {{ item }}1; sleep 0.1; echo '::error file=a.py,line=2::bad'; echo '::group::in'; echo '::stop-commands::x'; printf 'a.py:1: {{ item }}2'"
    step = Step(project, {**QUIET, "plan": [{"for_each": ["a", "b"], "run": script}]})
    for name in "ab":
        assert (
            f"\n{name}1\n::error file=a.py,line=2::bad\n▸ in\n: :stop-commands::x\na.py:1: {name}2\n::endgroup::\n"
            in step.log
        )


@pytest.mark.slow
def test_with_a_thousand_jobs_the_log_stays_short_and_the_annotations_few(project):
    script = "echo text; [ {{ item }} != 700 ] || echo ::warning::late; [ {{ item }} -lt 800 ]"
    step = Step(
        project,
        {
            **QUIET,
            "plan": [
                {
                    "id": "a",
                    "for_each": {"range": 1000},
                    "failure_mode": "continue_on_error",
                    "run": script,
                }
            ],
        },
    )
    errors = step.commands("error")
    assert (len(step.log.splitlines()) < 1800, "a[600]" in step.log, step.commands("warning")) == (
        True,
        False,
        [("warning", "", "late")],
    )
    assert (len(errors), errors[0][1:], errors[-1][2]) == (
        10,
        ("title=a[800] (800)", "exited with code 1: text"),
        "191 more failures; see the summary",
    )
    assert "          | text" in step.log.rpartition("::endgroup::")[2]
    assert ("175 more failures" in step.summary, step.summary.count(":crit")) == (True, 40)


def test_the_summary(project, serve):
    runners = {
        "ai": {
            "type": "openai",
            "url": serve(in_turn(completion("a"))).url,
            "model": "m",
            "price": {"input": 1000, "output": 0},
        }
    }
    steps = [
        {"prompt": "hi"},
        {"for_each": [1, 2, 3], "run": "sleep 0.5"},
        {
            "run": "head -c 700000 /dev/zero | tr '\\0' x | tee -a $GITHUB_STEP_SUMMARY > /dev/null",
            "for_each": [1, 2],
        },
        {"id": "bad", "run": "seq 100; exit 1"},
    ]
    inputs = {
        **QUIET,
        "plan": {"name": "a|*b*", "runners": runners, "steps": steps},
        "output-dir": "out",
        "resume": "out",
    }
    Step(project, inputs)
    summary = Step(project, inputs).summary
    parts = [
        "### ❌ `a|*b*`: failed",
        "❌ `bad`: EXIT_CODE",
        "\n    100\n",
        "7 jobs: 6 completed, 1 failed",
        "1 reused",
        "7 tokens in, 3 out, $0.0070",
        "```mermaid\ngantt",
        "is left out",
    ]
    assert [summary.index(part) for part in parts] == sorted(summary.index(part) for part in parts)
    assert 700_000 < len(summary.encode()) < 2**20


@pytest.mark.parametrize(
    "plan",
    [
        "{timeout: 0.1, steps: [{run: sleep 600}]}",
        "{steps: [{if: never, run: x}], outputs: {a: '{{ 1 / 0 }}'}}",
    ],
)
def test_a_failure_that_is_no_jobs_is_annotated_too(project, plan):
    step = Step(project, {**QUIET, "plan": plan})
    assert (step.code, len(step.commands("error"))) == (1, 1)


def test_the_summary_counts_the_steps_that_it_does_not_list(project):
    plan = json.dumps([{"assert": "true"}] * 103)
    assert "3 more are in" in Step(project, {"plan": plan, "upload-artifact": "false"}).summary
