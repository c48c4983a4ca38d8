"""The keys that may be templates or files."""

import pytest

from tests.support.server import completion, echo, status
from tests.support.virtual import simulate

RUNNERS = """
runners:
  a: {type: openai, url: 'http://x', model: m}
  b: {type: openai, url: 'http://y', model: m}
  web: {type: http, url: 'http://z'}
"""


def asking(server, *steps):
    return {"runners": {"ai": {"type": "openai", "url": server.url, "model": "m"}}, "steps": steps}


@pytest.mark.parametrize("body", ["prompt: '1'", "steps: [{prompt: '1'}, {run: '0'}]"])
def test_a_template_names_the_runner(body):
    run = simulate(RUNNERS + f"steps: [{{for_each: [b, a], runner: '{{{{ item }}}}', {body}}}]")
    assert [one.runner for one in run.attempts if one.runner] == ["b", "a"]


@pytest.mark.parametrize(
    ("name", "message"),
    [("c", "there is no runner 'c'"), ("web", "the runner 'web' takes `http` steps, not `prompt`")],
)
def test_a_template_that_names_no_fitting_runner_fails_its_job(name, message):
    run = simulate(
        RUNNERS + f"steps: [{{id: x, for_each: [{name}], runner: '{{{{ item }}}}', prompt: '1'}}]"
    )
    assert (run["x[0]"].error.code, message in run["x[0]"].error.message) == (
        "TEMPLATE_ERROR",
        True,
    )


def test_a_later_round_can_use_another_runner():
    run = simulate(
        RUNNERS
        + "steps: [{rounds: 2, runner: \"{{ 'b' if round.index else 'a' }}\", prompt: 1 fail}]"
    )
    assert [one.runner for one in run.attempts][-1] == "b"


@pytest.mark.parametrize(
    ("value", "code", "seconds"),
    [
        (2, "TIMEOUT", 2),
        ("1m", "TIMEOUT", 60),
        ("soon", "TEMPLATE_ERROR", 0),
        (0, "TEMPLATE_ERROR", 0),
    ],
)
def test_a_template_gives_the_timeout(value, code, seconds):
    run = simulate(f"[{{id: x, for_each: [{value}], timeout: '{{{{ item }}}}', run: '600'}}]")
    assert (run["x[0]"].error.code, run.seconds) == (code, seconds)


def test_templates_give_a_models_numbers(project, serve):
    server = serve(echo)
    step = {
        "for_each": [["0.5", "20"], [0, 30], ["hot", 1], [1, 0]],
        "tolerate": "all",
        "max_parallel": 1,
        "prompt": "hi",
        "temperature": "{{ item[0] }}",
        "max_tokens": "{{ item[1] }}",
    }
    ran = project.run(asking(server, step))
    assert [(seen.json["temperature"], seen.json["max_tokens"]) for seen in server.seen] == [
        (0.5, 20),
        (0, 30),
    ]
    assert [one["code"] for one in ran.results["failures"]] == ["TEMPLATE_ERROR"] * 2


def test_a_cell_of_a_table_gives_the_expected_status(project, serve):
    server = serve(lambda seen: status(int(seen.path[1:]), location="/200"))
    project.write("urls.csv", "path,status\n404,404\n301,3xx\n200,404\n")
    http = {"url": server.url + "/{{ item.path }}", "expect_status": "{{ item.status }}"}
    ran = project.run([{"for_each": {"file": "urls.csv"}, "tolerate": "all", "http": http}])
    assert [(one["status_code"], one["status"]) for one in ran.only["results"]] == [
        (404, "completed"),
        (301, "completed"),
        (200, "failed"),
    ]


def test_a_template_names_the_prompt_file_which_is_a_template_itself(project, serve):
    server = serve(echo)
    project.write("prompts/short.md", "Short: {{ item }}")
    project.write("system.md", "You are {{ item }}")
    step = {
        "for_each": ["short", "missing"],
        "tolerate": "all",
        "prompt": {"file": "prompts/{{ item }}.md"},
        "system": {"file": "system.md"},
    }
    ran = project.run(asking(server, step))
    assert [one["content"] for one in server.seen[0].json["messages"]] == [
        "You are short",
        "Short: short",
    ]
    assert ran.error.startswith("TEMPLATE_ERROR: cannot read 'prompts/missing.md'")


def test_a_prompt_file_with_a_broken_template_fails_its_job(project, serve):
    project.write("a.md", "{{ 1 +")
    ran = project.run(asking(serve(echo), {"for_each": ["a.md"], "prompt": {"file": "{{ item }}"}}))
    assert ran.error.startswith("TEMPLATE_ERROR")


def test_a_matrix_axis_may_be_any_source(project):
    project.write("cases.csv", "name\nx\ny\n")
    project.write("p/1.md", "")
    matrix = {"case": {"file": "cases.csv"}, "prompt": {"glob": "p/*"}, "n": {"range": 2}}
    ran = project.run(
        [
            {
                "for_each": {"matrix": matrix},
                "run": "echo {{ item.case.name }} {{ item.prompt }} {{ item.n }}",
            }
        ]
    )
    assert ran.only["output"] == ["x p/1.md 0", "x p/1.md 1", "y p/1.md 0", "y p/1.md 1"]


def test_with_retries_a_stored_answer_that_fails_a_new_assertion_is_asked_again(project, serve):
    server = serve(lambda seen: completion(str(len(server.seen))))
    project.run(asking(server, {"prompt": "count"}))
    ran = project.run(
        asking(server, {"prompt": "count", "assert": "result.response == '2'", "retries": 1}),
        "--resume",
        "ci-parallel-results",
    )
    assert (ran.code, ran.only["attempts"]) == (0, 1)


@pytest.mark.parametrize("in_list", [True, False])
def test_a_conversation_goes_on_from_a_failed_round(project, serve, in_list):
    server = serve(lambda seen: completion(f"try {len(server.seen)}"))
    ask = {
        "prompt": "Go.{{ round.feedback }}",
        "resume": True,
        "assert": "result.response == 'try 2'",
    }
    ran = project.run(asking(server, {"rounds": 2, **({"steps": [ask]} if in_list else ask)}))
    first, reply, second = (one["content"] for one in server.seen[1].json["messages"])
    assert (ran.code, first, reply, "result.response is 'try 1'" in second) == (
        0,
        "Go.",
        "try 1",
        True,
    )


def test_feedback_has_the_masked_end_of_the_output(project, serve):
    server = serve(echo)
    steps = [{"prompt": "Go.{{ round.feedback }}"}, {"run": "seq 9999; echo $API_TOKEN; exit 1"}]
    project.run(asking(server, {"rounds": 2, "steps": steps}), env={"API_TOKEN": "very-private"})
    output = server.seen[1].prompt.partition("ended with:\n")[2]
    assert (len(output), output[-9:]) == (8000, "\n9999\n***")


def test_resumed_rounds_pay_for_no_prompt_twice(project, serve):
    server = serve(lambda seen: completion(str(len(server.seen))))
    plan = asking(
        server, {"rounds": {"max": 5, "until": "result.response == '3'"}, "prompt": "Count"}
    )
    for _ in range(2):
        assert project.run(plan, "--resume", "ci-parallel-results").only["rounds"] == 3
    assert len(server.seen) == 3
