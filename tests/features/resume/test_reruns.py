"""What "Re-run failed jobs" reuses, with each attempt on a machine of its own."""

import asyncio
import shutil
import tempfile
from contextlib import closing
from pathlib import Path
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ci_parallel.core.events import Notice
from ci_parallel.core.results import Item, Status
from ci_parallel.features.shards.division import Shard
from ci_parallel.features.shards.timings import read_timings
from ci_parallel.loader.load import read_plan
from ci_parallel.loader.settings import Options
from ci_parallel.run.context import open_context
from ci_parallel.run.execution import Run
from ci_parallel.run.request import RunRequest
from ci_parallel.system.redaction import Secrets
from ci_parallel.system.signals import Interruption
from tests.support.documents import timeless
from tests.support.project import Project, Ran
from tests.support.server import echo

# Notes that it ran, leaves what test runners leave, and fails if the workflow says so.
CHECK = """
mkdir -p reports __pycache__
cases= failure=
for name in "$@"; do
  echo "$name" >> "$CONTROL/ran"
  echo "checked $name"; echo "a warning" >&2
  echo "$$" > "__pycache__/$name.pyc"; echo "$$" > "reports/$name.txt"
  cases="$cases<testcase classname='suite' name='$name' time='0.5'/>"
  if [ -e "$CONTROL/fails-$name" ]; then failure=1; fi
done
[ -z "$REPORT" ] || echo "<testsuite>$cases</testsuite>" > "$REPORT"
[ -z "$failure" ]
"""
CHECK_ITEM = "sh check.sh {{ item }}"


def loop(**keys):
    step = {"id": "t", "for_each": ["a", "b", "c"], "shard": True, "max_parallel": 1}
    body = {} if keys.keys() & {"steps", "prompt"} else {"run": CHECK_ITEM}
    return step | {"failure_mode": "continue_on_error"} | body | keys


class Workflow:
    def __init__(self, project, plan):
        self.root = project.path.parent
        self.origin, self.control = project, self.root / "control"
        self.control.mkdir()
        project.write("check.sh", CHECK)
        project.write("plan.yml", plan)
        project.commit()
        self.machines = 0
        # The output directories of each shard's attempts.
        self.outputs = {}

    def machine(self):
        """A fresh checkout at a new path, after an install that is not reproducible."""
        self.machines += 1
        home = self.root / f"machine-{self.machines}"
        shutil.copytree(self.origin.path, home / "work")
        machine = Project(home / "work")
        machine.git("update-index", "--refresh")
        machine.write("app.egg-info/PKG-INFO", f"Version: 1.dev{self.machines}")
        machine.write("app/__pycache__/app.pyc", f"{self.machines}")
        machine.env |= {
            "HOME": str(self.root),
            "CONTROL": str(self.control),
            "RUNNER_NAME": home.name,
            "RUNNER_TEMP": str(home / "tmp"),
            "GITHUB_OUTPUT": str(home / "tmp" / f"output-{self.machines}"),
            "ImageVersion": f"2027.{self.machines}",
            "PATH": f"{home}/tmp/bin:{machine.env['PATH']}",
        }
        return machine

    def attempt(self, failing=(), shard=(1, 1), machine=None, is_rerun=True):
        """Runs a shard's next attempt. Its `ran` lists the names that were checked."""
        for file in self.control.iterdir():
            file.unlink()
        for name in ("ran", *(f"fails-{name}" for name in failing)):
            (self.control / name).touch()
        machine, earlier = machine or self.machine(), self.outputs.setdefault(shard, [])
        if earlier:
            shutil.copytree(earlier[-1], machine / "previous")
        request = RunRequest(
            source=read_plan("plan.yml", machine.path),
            options=Options(),
            workspace=machine.path,
            environ=machine.env | {"GITHUB_RUN_ATTEMPT": str(len(earlier) + 1)},
            resume=Path("previous") if earlier else None,
            is_rerun=is_rerun and bool(earlier),
            shard=shard and Shard(*shard),
            owns_process=False,
        )
        events = []
        status = asyncio.run(execute(request, events.append))
        notices = "\n".join(event.message for event in events if isinstance(event, Notice))
        ran = Ran(int(status is not Status.COMPLETED), b"", notices.encode(), request.output_path)
        ran.ran = sorted((self.control / "ran").read_text().split())
        earlier.append(ran.directory)
        return ran

    def merge(self):
        return self.machine().cli(
            "merge", "plan.yml", *(dirs[-1] for dirs in self.outputs.values())
        )


async def execute(request, listener):
    with open_context(request, Secrets()) as context, closing(Interruption()) as interruption:
        return (await Run(context, interruption, listeners=[listener]).execute()).status


def files_in(directory):
    files = (path for path in directory.rglob("*") if path.is_file())
    return {str(path.relative_to(directory)): path.read_text() for path in files}


def test_a_merge_has_the_logs_outputs_artifacts_and_times_of_reused_items(project):
    script = f'echo {{{{ item }}}} > .coverage.{{{{ loop.index }}}}; echo n=7 >> "$GITHUB_OUTPUT"; {CHECK_ITEM}'
    workflow = Workflow(
        project,
        [
            {
                "id": "setup",
                "run": 'sh check.sh setup; rm -r reports; echo "$PWD/bin" >> "$GITHUB_PATH"',
            },
            loop(run=script, artifacts=".coverage.{{ loop.index }}", max_parallel=3),
            {"id": "combine", "run": "cat .coverage.*"},
        ],
    )
    first = workflow.attempt(failing="b")
    second = workflow.attempt()
    assert (first.code, second.code, second.ran) == (1, 0, ["b", "setup"])
    assert "reused 2 of 2 items that passed in an earlier attempt" in second.stderr
    assert "reused 0 of 1 stored answer" in second.stderr  # only the set-up is left to count
    merged = workflow.merge()
    assert (merged.code, merged["combine"]["response"]) == (0, "a\nb\nc")
    before, after = first["t"]["results"][0], merged["t"]["results"][0]
    assert after == before | {"reused": True}
    assert after["outputs"] == {"n": "7"}
    assert "a warning" in (merged.directory / after["log_file"]).read_text()


def test_reused_batches_keep_their_test_cases_and_timings(project):
    report = "reports/{{ loop.index }}.xml"
    script = f"REPORT={report} {CHECK_ITEM}"
    step = loop(for_each=list("abcdefgh"), batch="auto", max_parallel=2, run=script, junit=report)
    workflow = Workflow(project, [step])
    workflow.attempt(shard=(2, 2))
    first = workflow.attempt(failing="a", shard=(1, 2))
    (failed,) = (batch["item"] for batch in first["t"]["results"] if batch["error"])
    for _ in range(2):
        assert workflow.attempt(failing="a", shard=(1, 2)).ran == sorted(failed)
    assert workflow.attempt(shard=(1, 2)).ran == sorted(failed)
    merged = workflow.merge()
    cases = ElementTree.parse(merged.directory / "junit.xml").iter("testcase")
    assert (merged.code, sorted(case.get("name") for case in cases)) == (0, list("abcdefgh"))
    assert merged.results["reused_count"] == 1
    timings, _ = read_timings(merged.directory, "")
    items = [Item(0, name) for name in "abcdefgh"]
    assert all(timings.of("t", [item]) for item in items)


def test_later_attempts_reuse_every_earlier_pass_even_after_one_that_ran_no_item(project):
    setup = {"run": '[ ! -e "$CONTROL/fails-setup" ]'}
    workflow = Workflow(project, [setup, loop(artifacts="reports/{{ item }}.txt")])
    assert workflow.attempt(failing="bc").ran == ["a", "b", "c"]
    assert workflow.attempt(failing="c").ran == ["b", "c"]
    assert workflow.attempt(failing=["setup"]).ran == []
    last = workflow.attempt()
    assert (last.code, last.ran) == (0, ["c"])
    assert files_in(workflow.merge().directory / "artifacts/reports").keys() == {
        "a.txt",
        "b.txt",
        "c.txt",
    }


@pytest.mark.parametrize(
    "change",
    [
        lambda machine: machine.write("check.sh", CHECK + "# edited"),
        lambda machine: machine.write("generated.py", "other code"),
        lambda machine: machine.git("commit", "--allow-empty", "-m", "later"),
        lambda machine: machine.env.update(PYTHONPATH="elsewhere"),
        lambda machine: machine.env.update(GITHUB_RUN_ID="another"),
    ],
)
def test_no_pass_is_reused_for_other_code(project, change):
    workflow = Workflow(project, [loop()])
    workflow.attempt(failing="b")
    change(machine := workflow.machine())
    second = workflow.attempt(machine=machine)
    assert second.ran == ["a", "b", "c"]
    assert "reused 0 of 2 items" in second.stderr


@pytest.mark.parametrize(
    "plan",
    [
        [{"run": "echo $GITHUB_RUN_ATTEMPT > generated.py"}, loop()],
        [
            {"id": "s", "run": "echo $GITHUB_RUN_ATTEMPT"},
            loop(steps=[CHECK_ITEM, "echo {{ step.s.response }}"]),
        ],
        [loop(run=f"echo $GITHUB_RUN_ATTEMPT; {CHECK_ITEM}")],
        [loop(reuse=False)],
        {"defaults": {"reuse": False}, "steps": [loop()]},
        [loop(steps=[CHECK_ITEM, {"run": "true", "reuse": False}])],
        [loop(steps=[CHECK_ITEM, {"run": "exit 1", "tolerate": 1}])],
        [loop(steps=[{"run": CHECK_ITEM, "save_to": "out/{{ item }}"}])],
        [
            loop(
                steps=[
                    CHECK_ITEM,
                    {"run": "true", "cache": {"inputs": ["check.sh"], "outputs": []}},
                ]
            )
        ],
        [loop(shard=False), loop(id="u", run="true")],
        [{"steps": [loop()], "artifacts": "reports/*"}],
        [loop(run=f"echo {{{{ item }}}} >> all.txt; {CHECK_ITEM}", artifacts="all.txt")],
    ],
)
def test_items_that_a_stored_pass_cannot_stand_for_run_again(project, plan):
    workflow = Workflow(project, plan)
    workflow.attempt(failing="b")
    assert workflow.attempt().ran == ["a", "b", "c"]


def test_a_job_with_reuse_matches_on_another_machine(project):
    setup = 'echo "$RUNNER_TEMP/tools" >> "$GITHUB_PATH"'
    build = {"run": "sh check.sh build", "reuse": True, "artifacts": "reports/*"}
    workflow = Workflow(project, [setup, build, "cat reports/build.txt", "sh check.sh test"])
    workflow.attempt(failing=["test"], shard=None)
    second = workflow.attempt(shard=None)
    assert (second.code, second.ran) == (0, ["test"])


def test_an_item_loses_its_pass_when_it_fails(project):
    workflow = Workflow(project, [loop()])
    workflow.attempt(failing="b")
    (machine := workflow.machine()).env["SEED"] = "7"
    workflow.attempt(failing="a", machine=machine)
    assert workflow.attempt().ran == ["a", "b"]


def test_a_resumed_merge_does_not_count_what_it_takes_from_the_shards(project):
    workflow = Workflow(project, [loop()])
    shard, first = workflow.attempt(), workflow.merge()
    again = workflow.machine().cli(
        "merge", "plan.yml", shard.directory, "--resume", first.directory
    )
    assert (again.code, "not reused" in again.stderr, "reused 0" in again.stderr) == (
        0,
        False,
        False,
    )


def test_a_plain_resume_reuses_no_item(project):
    workflow = Workflow(project, [loop()])
    workflow.attempt(failing="b")
    assert workflow.attempt(is_rerun=False).ran == ["a", "b", "c"]


@pytest.mark.parametrize(("later", "ran"), [([], ["b"]), (["cat reports/a.txt"], ["a", "b", "c"])])
def test_without_a_shard_items_run_again_if_a_step_may_need_their_files(project, later, ran):
    workflow = Workflow(project, [loop(), *later])
    workflow.attempt(failing="b", shard=None)
    second = workflow.attempt(shard=None)
    assert (second.code, second.ran) == (0, ran)


def test_an_item_with_several_steps_is_reused_only_whole(project):
    steps = [
        "sh check.sh build-{{ item }}",
        {
            "for_each": {"glob": "reports/build-{{ item }}.*"},
            "as": "file",
            "run": "test -s {{ file }}",
        },
        CHECK_ITEM,
    ]
    workflow = Workflow(project, [loop(steps=steps)])
    workflow.attempt(failing="b")
    second = workflow.attempt()
    assert (second.code, second.ran, second.results["reused_count"]) == (0, ["b", "build-b"], 6)
    assert workflow.merge().code == 0


def test_an_item_with_rounds_is_reused_with_them(project):
    workflow = Workflow(project, [loop(rounds={"max": 2, "until": "round.index == 1"})])
    workflow.attempt(failing="b")
    assert workflow.attempt().ran == ["b", "b"]
    assert [item["rounds"] for item in workflow.merge()["t"]["results"]] == [2, 2, 2]


def test_the_files_of_a_loop_beside_it_do_not_count(project):
    loops = [loop(), loop(id="u", for_each=["d", "e"])]
    workflow = Workflow(
        project, [{"parallel": loops, "max_parallel": 1, "failure_mode": "continue_on_error"}]
    )
    workflow.attempt(failing="e")
    assert workflow.attempt().ran == ["e"]


def test_a_reused_item_writes_its_save_to_file_and_sends_no_prompt(project, serve):
    server = serve(echo)
    runners = {"ai": {"type": "openai", "url": server.url, "model": "m"}}
    step = loop(steps=[CHECK_ITEM, {"prompt": "{{ item }}"}], save_to="out/{{ item }}")
    workflow = Workflow(project, {"runners": runners, "steps": [step]})
    workflow.attempt(failing="b")
    second = workflow.attempt(machine=(machine := workflow.machine()))
    assert (second.ran, len(server.seen)) == (["b"], 3)
    assert files_in(machine / "out").keys() == {"a", "b", "c"}


@pytest.mark.parametrize("lost", ["artifacts/reports/a.txt", "logs/t.0.log"])
def test_an_item_runs_again_if_a_file_of_it_is_lost(project, lost):
    workflow = Workflow(project, [loop(artifacts="reports/{{ item }}.txt")])
    (workflow.attempt(failing="b").directory / lost).unlink()
    assert workflow.attempt().ran == ["a", "b"]


def test_a_wildcard_brings_back_only_an_items_own_files(project):
    workflow = Workflow(project, [loop(artifacts="reports/*")])
    first = files_in(workflow.attempt(failing="b").directory / "artifacts/reports")
    second = workflow.attempt()
    assert (second.code, second.ran) == (0, ["b"])
    files = files_in(second.directory / "artifacts/reports")
    assert [files[name] == first[name] for name in sorted(first)] == [True, False, True]


def test_what_a_failed_item_wrote_never_comes_back_with_another(project):
    script = """
        if [ {{ item }} = b ]; then
          sh check.sh b || { touch reports/b.failed "$CONTROL/b-ended"; exit 1; }
          touch "$CONTROL/b-ended"
        else
          until [ -e "$CONTROL/b-ended" ]; do sleep 0.01; done; sh check.sh a
        fi
    """
    step = loop(for_each=["a", "b"], run=script, artifacts="reports/*", max_parallel=2)
    workflow = Workflow(project, [step])
    workflow.attempt(failing="b")
    second = workflow.attempt()
    assert files_in(second.directory / "artifacts/reports").keys() == {"a.txt", "b.txt"}
    assert "not t[0]: its artifacts cannot come back" in second.stderr


def test_an_item_that_printed_a_secret_runs_again(project):
    script = f'[ {{{{ item }}}} != a ] || echo "$API_TOKEN"; {CHECK_ITEM}'
    workflow = Workflow(project, [loop(run=script)])
    for failing, ran in (("b", ["a", "b", "c"]), ("", ["a", "b"])):
        machine = workflow.machine()
        machine.env["API_TOKEN"] = f"secret-value-{workflow.machines}-9f3a7c"
        assert workflow.attempt(failing, machine=machine).ran == ran


def comparable(value):
    if isinstance(value, dict):
        return {key: comparable(value[key]) for key in value.keys() - {"reused", "reused_count"}}
    return list(map(comparable, value)) if isinstance(value, list) else value


KEEP = "mkdir -p out; echo {{ item }} > out/{{ item }}"
BODIES = [
    {},
    {"run": f"{KEEP}; {CHECK_ITEM}", "artifacts": "out/{{ item }}"},
    {"steps": [KEEP, "cat out/{{ item }}", CHECK_ITEM], "artifacts": "out/{{ item }}"},
    {"steps": [{"run": KEEP, "artifacts": "out/{{ item }}", "reuse": True}, CHECK_ITEM]},
    {"steps": [{"parallel": [CHECK_ITEM, {"if": "item == 'a'", "run": "echo only a"}]}]},
]


@settings(max_examples=12)
@given(
    body=st.sampled_from(BODIES),
    total=st.integers(1, 2),
    slots=st.integers(1, 3),
    failure_mode=st.sampled_from(["fail_fast", "continue_on_error"]),
    failures=st.lists(st.sets(st.sampled_from("abcde"), min_size=1), min_size=1, max_size=2),
)
def test_a_rerun_runs_what_has_not_passed_and_merges_like_a_clean_run(
    body, total, slots, failure_mode, failures
):
    step = loop(for_each=list("abcde"), max_parallel=slots, failure_mode=failure_mode, **body)
    plan = [{"id": "setup", "run": "echo ready"}, step, "cat out/* || true"]
    with tempfile.TemporaryDirectory() as directory:
        (root := Path(directory).resolve() / "origin").mkdir()
        workflow = Workflow(Project(root), plan)
        shards = [(number + 1, total) for number in range(total)]
        for shard in shards:
            left = set("abcde"[shard[0] - 1 :: total])
            for failing in (*failures, ()):
                ran = workflow.attempt(failing, shard)
                assert set(ran.ran) <= left
                if not failing:
                    assert ran.ran == sorted(left)
                left -= {
                    item["item"] for item in ran["t"]["results"] if item["status"] == "completed"
                }
        merged = workflow.merge()
        workflow.outputs.clear()
        for shard in shards:
            workflow.attempt(shard=shard)
        clean = workflow.merge()
        assert (merged.code, clean.code) == (0, 0)
        assert comparable(timeless(merged.results)) == comparable(timeless(clean.results))
        assert files_in(merged.directory / "artifacts") == files_in(clean.directory / "artifacts")
        assert (
            files_in(merged.directory / "logs").keys() == files_in(clean.directory / "logs").keys()
        )


@pytest.mark.parametrize(
    ("value", "ran"), [("same", ["b"]), ("$GITHUB_RUN_ATTEMPT", ["a", "b", "c"])]
)
@pytest.mark.parametrize("is_saved", [False, True])
def test_the_ignored_files_that_a_set_up_step_makes_count(project, is_saved, value, ran):
    project.write(".gitignore", "out\nreports\n")
    script = f"ls reports; REPORT=reports/{{{{ loop.index }}}}.xml {CHECK_ITEM}"
    if is_saved:
        plan = [{"run": f"echo {value}", "save_to": "out/v"}, loop(run=script)]
    else:
        setup = f"mkdir out; echo {value} | tee out/a out/b out/c"
        plan = [setup, loop(run=script)]
    plan[1]["run"] = f"mkdir -p reports; {plan[1]['run']}"
    workflow = Workflow(project, plan)
    workflow.attempt(failing="b")
    assert workflow.attempt().ran == ran


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda machine: machine.write("check.sh", CHECK + "#"), "other changes to tracked files"),
        (lambda machine: machine.git("commit", "--allow-empty", "-m", "later"), "another commit"),
        (lambda machine: machine.env.update(SEED="7"), "an environment variable or a file differs"),
    ],
)
def test_the_notice_says_why_items_ran_again(project, change, reason):
    workflow = Workflow(project, [loop()])
    workflow.attempt(failing="b")
    change(machine := workflow.machine())
    notices = workflow.attempt(machine=machine).stderr.splitlines()
    assert reason in next(line for line in notices if line.startswith("not t[0]"))
