import json
import os

import pytest

from tests.support.project import is_alive
from tests.support.server import never

ITEMS = ["a b", "$(touch x)", "'; touch x; '", "-n", "*", "", "line\nbreak"]


def test_items_reach_the_shell_unchanged(project):
    forms = ["{{ item }}", '"{{ item }}"', "'{{ item }}'"]
    ran = project.run([{"for_each": ITEMS, "run": f"printf '%s' {form}"} for form in forms])
    assert [step["output"] for step in ran.results["steps"].values()] == [ITEMS] * 3
    assert not (project / "x").exists()


@pytest.mark.slow
def test_a_value_of_any_size_and_a_list_of_any_length(project):
    ran = project.run("""
        - {id: big, run: "head -c 300000 /dev/zero | tr '\\\\0' \\"'\\""}
        - {id: size, run: "printf %s {{ step.big.response }} | wc -c"}
        - {id: count, shell: sh, run: "set -- {{ range(25000) }}; echo $# $1"}
        - {id: argv, run: [echo, "{{ step.big.response }}"]}
    """)
    assert (ran["size"]["response"].strip(), ran["count"]["response"]) == ("300000", "25000 0")
    assert ran["argv"]["status"] == "completed" or "too large for the system" in ran.error


def test_what_a_job_leaves(project):
    ran = project.run("""
        - id: a
          name: Count {{ 1 + 1 }}
          run: printf '{"n":1}\\n\\n'; echo oops >&2; exit 3
          tolerate: 1
        - {id: quiet, run: "true"}
    """)
    result = ran["a"]
    assert (ran.code, result["response"], result["output"], result["stderr"]) == (
        0,
        '{"n":1}\n',
        {"n": 1},
        "oops",
    )
    assert (result["exit_code"], result["name"], ran.error) == (
        3,
        "Count 2",
        "EXIT_CODE: exited with code 3: oops",
    )
    assert [path.name for path in (ran.directory / "logs").iterdir()] == ["a.log"]
    assert sorted((ran.directory / result["log_file"]).read_text().split()) == ["oops", '{"n":1}']


def test_argv_stdin_and_files(project):
    project.write("page.txt", "{{ not expanded }}")
    ran = project.run("""
        - {id: argv, run: [printf, "%s|", "$HOME", "{{ ['a b', 1] }}", 3.10]}
        - {id: empty, run: cat}
        - {id: stdin, run: [cat], stdin: "{{ 'page.txt' | read }}"}
        - {id: binary, run: printf 'a\\377\\n', save_to: "out/{{ 'a/b.md' | stem }}.bin"}
        - {id: file, run: "cmp {{ step.binary.file }} out/b.bin && cat {{ step.argv.file }}"}
        - {for_each: [x, y], run: "echo {{ item }}", save_to: "out/{{ item }}"}
        - {parallel: [{id: a, run: echo 1}], save_to: merged.txt}
    """)
    responses = [ran[step]["response"] for step in ("argv", "empty", "stdin", "file")]
    assert responses == ["$HOME|a b|1|3.10|", "", "{{ not expanded }}", "$HOME|a b|1|3.10|"]
    assert [(project / name).read_bytes() for name in ("out/b.bin", "out/y", "merged.txt")] == [
        b"a\xff\n",
        b"y\n",
        b"[a]:\n1",
    ]


def test_steps_pasted_from_a_workflow(project):
    project.write("sub/here", "")
    project.write("other/there", "")
    ran = project.run("""
        defaults: {working-directory: other}
        steps:
          - name: Build
            id: build
            shell: bash
            working-directory: sub
            timeout-minutes: 1
            continue-on-error: true
            env: {VERSION: 3.10, EMPTY: }
            run: |
              echo "$VERSION-$EMPTY-$(ls)"
              false | true
              echo unreachable
          - {id: default, run: "true | true; ls"}
          - {id: python, shell: python, run: "print({1: 2})"}
          - {id: custom, shell: "cat {0}", run: "-text"}
    """)
    assert [step["response"] for step in ran.results["steps"].values()] == [
        "3.10--here",
        "there",
        "{1: 2}",
        "-text",
    ]
    assert (ran.code, ran["build"]["status"]) == (0, "failed")


def test_each_job_has_its_own_outputs(project):
    ran = project.run("""
        - id: each
          for_each: {range: 64}
          max_parallel: 32
          run: |
            test -f "$GITHUB_OUTPUT"
            [ {{ item }} -lt 8 ] || printf 'n=%s\\ntext<<END\\na\\n\\nb\\nEND\\n' {{ item }} >> "$GITHUB_OUTPUT"
        - {id: one, run: 'echo n=1 >> "$GITHUB_OUTPUT"; rm "$GITHUB_PATH"'}
        - {id: read, run: "echo {{ step.one.outputs.n }}"}
    """)
    expected = [{"n": str(n), "text": "a\n\nb"} if n >= 8 else {} for n in range(64)]
    assert [result["outputs"] for result in ran["each"]["results"]] == expected
    assert ran["read"]["response"] == "1"


def test_env_and_path_reach_the_steps_that_wait(project):
    project.write("bin/tool", "#!/bin/sh\necho tool").chmod(0o755)
    ran = project.run("""
        - id: setup
          async: true
          for_each: [0.2, 0]
          run: sleep {{ item }}; echo "V={{ item }}" >> "$GITHUB_ENV"; echo "$PWD/bin" >> "$GITHUB_PATH"
        - {id: beside, run: "sleep 0.4"}
        - {id: unaware, run: 'echo "${V-unset}"'}
        - {id: aware, depends_on: setup, run: 'echo "$V {{ env.V }} $(tool)"'}
        - {id: own, env: {V: mine}, run: [sh, -c, 'echo $V; tool']}
    """)
    assert [ran[step]["response"] for step in ("unaware", "aware", "own")] == [
        "unset",
        "0 0 tool",
        "mine\ntool",
    ]


def test_each_way_to_fail_is_named(project):
    cases = {
        "killed by SIGABRT": {"run": "ulimit -c 0; kill -ABRT $$"},
        "cannot start 'no-such-shell': it is not on PATH": {
            "shell": "no-such-shell {0}",
            "run": "x",
        },
        "absent does not exist": {"working_directory": "absent", "run": "true"},
        "cannot start './plan.yml': permission denied": {"run": ["./plan.yml"]},
        "no program": {"run": ["{{ [] }}"]},
        "NUL": {"run": "echo {{ '\\x00' }}"},
        "env A: a value holds a NUL": {"env": {"A": "\0"}, "run": "true"},
        "line 1 is neither": {"run": 'echo oops >> "$GITHUB_OUTPUT"'},
        "the response is not JSON": {"run": "echo hello", "output_schema": {"type": "object"}},
        "timed out after 200ms": {"run": "sleep 60", "timeout": "200ms"},
        "cannot read 'absent'": {"run": "echo {{ 'absent' | read }}"},
        "cannot write 'plan.yml/x'": {"run": "true", "save_to": "plan.yml/x"},
    }
    ran = project.run([{"failure_mode": "continue_on_error", "parallel": list(cases.values())}])
    for said, failure in zip(cases, ran.results["failures"], strict=True):
        assert said in failure["message"]
    assert (ran.code, ran.only["steps"]["step_1"]["exit_code"]) == (1, 134)


def test_a_retry_starts_clean_and_the_log_has_every_attempt(project):
    ran = project.run("""
        - retries: 2
          run: |
            if [ ! -e pids ]; then sleep 60 >/dev/null 2>&1 & echo $! > pids; echo first; exit 1; fi
            ! kill -0 "$(cat pids)" 2>/dev/null && echo second
    """)
    assert (ran.only["attempts"], ran.only["response"]) == (2, "second")
    assert (ran.directory / "logs/step_1.log").read_text().split("--- next attempt ---") == [
        "first\n\n",
        "\nsecond\n",
    ]
    assert [event["attempt"] for event in ran.events if event["event"] == "step_retrying"] == [1]


def test_after_a_failure_at_limit_1_nothing_more_starts(project):
    ran = project.run(
        "[{id: p, max_parallel: 1, parallel: [{id: a, run: exit 1}, {id: b, run: touch late}]}]"
    )
    cancelled = next(event for event in ran.events if event["event"] == "step_cancelled")
    assert (ran.code, (project / "late").exists()) == (1, False)
    assert [
        cancelled[name]
        for name in ("key", "cancelled_by", "reason", "launched_at", "concurrent_group")
    ] == ["p/b", "p/a", "fail_fast", None, "p"]


def test_a_failure_ends_processes_and_requests_in_flight(project, serve):
    async def hang(seen):
        (project / "asked").touch()
        await never(seen)

    server = serve(hang)
    ran = project.run(f"""
        - parallel:
            - run: echo so far; sleep 600 & echo $! $$ > pids; wait
            - {{http: "{server.url}", timeout: 10m}}
            - run: until [ -s pids ] && [ -e asked ]; do sleep 0.01; done; exit 1
    """)
    assert [step["status"] for step in ran.only["steps"].values()] == [
        "cancelled",
        "cancelled",
        "failed",
    ]
    assert (any(map(is_alive, project.pids())), server.dropped) == (False, 1)
    assert ran.only["steps"]["step_1"]["response"] == "so far"


@pytest.mark.parametrize("limit", [4, 1])
def test_real_jobs_overlap_or_run_in_order(project, limit):
    ran = project.run(f"[{{for_each: [1, 2, 3, 4], max_parallel: {limit}, run: sleep 0.4}}]")
    spans = [(result["launched_at"], result["completed_at"]) for result in ran.only["results"]]
    moments = [moment for span in spans for moment in span]
    assert moments == sorted(moments) if limit == 1 else max(moments[::2]) < min(moments[1::2])


def test_the_github_context(project):
    event = project.write("event.json", {"pull_request": {"title": "$(touch x)"}})
    env = {"GITHUB_EVENT_PATH": str(event), "GITHUB_REF_NAME": "main"}
    ran = project.run(
        "[{run: 'echo {{ [github.event.pull_request.title, github.ref_name, run.id] | tojson }}'}]",
        env=env,
    )
    assert json.loads(ran.only["response"]) == ["$(touch x)", "main", ran.results["run_id"]]


def test_a_bash_that_a_step_installs_runs_the_later_steps(project):
    install = "printf '#!/bin/sh\\necho newer' > bin/bash; chmod +x bin/bash"
    (project / "bin").mkdir()
    loop = {"for_each": [1, 2], "run": "echo usual"}
    path = f"{project.path}/bin:{os.environ['PATH']}"
    steps = [{"id": "before", **loop}, {"run": install}, {"id": "after", **loop}]
    ran = project.run([{**step, "env": {"PATH": path}} for step in steps])
    assert (ran["before"]["output"], ran["after"]["output"]) == (["usual"] * 2, ["newer"] * 2)


def test_among_many_jobs_each_has_only_its_own_outputs(project):
    script = 'if (( {{ item }} % 7 == 0 )); then echo n={{ item }} >> "$GITHUB_OUTPUT"; fi'
    ran = project.run([{"id": "a", "for_each": {"range": 100}, "max_parallel": 4, "run": script}])
    outputs = [one["outputs"] for one in ran["a"]["results"]]
    assert outputs == [{} if n % 7 else {"n": str(n)} for n in range(100)]


def test_the_default_shell_calls_itself_bash_and_has_no_arguments(project):
    ran = project.run([{"id": "a", "run": 'echo "$0 $#"; no-such-program'}])
    assert (ran["a"]["response"], ran["a"]["stderr"][:6]) == ("bash 0", "bash: ")
