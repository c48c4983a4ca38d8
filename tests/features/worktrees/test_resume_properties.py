"""However a run is interrupted, resuming it ends as the run would have ended by itself.

Every job and every call of git passes a counter, which interrupts the run at a chosen count.
"""

import itertools
import shutil
import zlib

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tests.support.project import Project
from tests.support.repository import texts_in
from tests.support.server import completion

HERE = ["--resume", "ci-parallel-results"]
GIT = shutil.which("git")
# `$1` is ci-parallel's process. After `fail`, all that follows fails too, as on a full disk.
TICK = """#!/bin/sh
echo >> "$TICKS"
read -r at how < "$TICKS.stop" || exit 0
count=$(wc -l < "$TICKS")
[ "$count" -ge "$at" ] || exit 0
case $how in
  KILL) kill -KILL "$1"; exit 1 ;;
  TERM) [ "$count" -gt "$at" ] || kill -TERM "$1" ;;
  fail) exit 1 ;;
esac
"""
EDITS = {
    "own": "echo $NAME >> $STAGE/$NAME",
    "new": "echo $NAME >> $STAGE/new-$NAME",
    "both": "echo $NAME >> $STAGE/$NAME; echo $NAME >> $STAGE/new-$NAME",
    "removal": "rm -f $STAGE/$NAME",
    "shared": "echo $NAME >> $STAGE/shared",
    "breaking": "touch $STAGE/broken",
    "none": "true",
}
# In the order of their names: a file that is reverted and then edited passes for a formatted one.
LATER_STEPS = {
    "formatter": "for file in STAGE/*; do tr a-z A-Z < $file > ../formatted; cat ../formatted > $file; done",
    "report": "echo done > STAGE-report",
    "revert": f"{GIT} checkout -q -- STAGE",
}


def job(script, **keys):
    return {"run": f"tick $PPID\n{script}\ntick $PPID", **keys}


def sometimes(draw, value):
    return value if draw(st.booleans()) else type(value)()


@st.composite
def worktree_loops(draw, stage):
    names = list("abc"[: draw(st.integers(1, 3))])
    items = [
        {
            "name": name,
            "edit": EDITS[draw(st.sampled_from(sorted(EDITS)))],
            "passes_in": draw(st.sampled_from([0, 0, 0, 1, 9])),
            "says": draw(st.sampled_from(["fine"] * 4 + ["CRITICAL"])),
            "after": draw(st.lists(st.sampled_from(names[:at]), unique=True)) if at else [],
        }
        for at, name in enumerate(names)
    ]
    has_rounds = draw(st.booleans())
    verdict = (
        "test {{ round.index }} -ge {{ item.passes_in }}"
        if has_rounds
        else "test {{ item.passes_in }} != 9"
    )
    work = job(f"eval {{{{ item.edit }}}}\necho {{{{ item.says }}}}\n{verdict}")
    question = {
        "prompt": f"{stage} {{{{ item.name }}}} {{{{ round.feedback }}}}"
        if has_rounds
        else f"{stage} {{{{ item.name }}}}"
    }
    bodies = [work, {"steps": [work]}, {"steps": [question, {"parallel": [work]}]}]
    loop = {
        "id": stage,
        "for_each": items,
        "env": {"STAGE": stage, "NAME": "{{ item.name }}"},
        "worktree": True,
        "max_parallel": 1,
        **draw(st.sampled_from(bodies)),
        **({"rounds": 2} if has_rounds else {}),
    }
    rule = {"on_result": [{"contains": "CRITICAL", "action": "abort_pipeline"}]}
    ordered = {"key": "{{ item.name }}", "after": "{{ item.after }}"}
    variants = [
        {},
        rule,
        {"first": 1},
        {"tolerate": "all", "max_parallel": 3},
        {"tolerate": "all", **ordered},
        ordered,
    ]
    return loop | draw(st.sampled_from(variants))


@st.composite
def stages(draw, stage):
    judged = {
        "id": f"{stage}-judged",
        "for_each": [f"{stage} {draw(st.integers(0, 9))}", stage],
        "prompt": "{{ item }}",
        "assert": "result.response == 'good'",
        "tolerate": draw(st.sampled_from([0, "all"])),
        "max_parallel": 1,
    }
    apply = {
        "from": stage,
        **sometimes(draw, {"check": job(f"test ! -e {stage}/broken")["run"]}),
        **sometimes(draw, {"commit": "Edit {{ item.name }}"}),
    }
    changes = f"step.{stage}_land.changes"
    seen = f"echo {{{{ {changes}.files }}}}; echo {{{{ {changes}.patch | default('') }}}}; grep -ric '' {stage} | sort"
    later = draw(st.lists(st.sampled_from(sorted(LATER_STEPS)), unique=True, max_size=2))
    return [
        *([judged] if draw(st.integers(0, 3)) == 0 else []),
        draw(worktree_loops(stage)),
        *sometimes(draw, [{"assert": f"'CRITICAL' not in step.{stage}.response"}]),
        *sometimes(draw, [job(f"echo notes > {stage}-notes")]),
        {
            "id": f"{stage}_land",
            "apply": apply,
            "tolerate": draw(st.sampled_from([0, "all", "all"])),
        },
        job(seen),
        *(job(LATER_STEPS[name].replace("STAGE", stage)) for name in sorted(later)),
        *(
            [{"assert": f"step.{stage}_land.failed | length == 0"}]
            if draw(st.integers(0, 3)) == 0
            else []
        ),
    ]


@st.composite
def plans(draw):
    return [
        step for stage in ["one", "two"][: draw(st.integers(1, 2))] for step in draw(stages(stage))
    ]


def summary_of(result):
    """A resumed race starts only its winners, so its other members are left out."""
    members = result.get("results") or list(result.get("steps", {}).values())
    if winners := result.get("winners"):
        return [summary_of(member) for member in members if member["key"] in winners]
    fields = {name: result.get(name) for name in ("key", "status", "rounds", "tolerated")}
    if result["status"] == "completed":
        fields["files"] = result.get("changes", {}).get("files")
        fields["response"] = None if members else result.get("response")
    return [fields, *map(summary_of, members)]


class Trial:
    """A repository of its own, in which the plan is run and resumed."""

    def __init__(self, directory, plan):
        (directory / "work").mkdir(parents=True)
        self.project = project = Project(directory / "work")
        for stage, name in itertools.product(["one", "two"], [*"abc", "shared"]):
            project.write(f"{stage}/{name}", "old\n")
        project.commit()
        project.write("one/a", "uncommitted\n")
        project.write("plan.yml", plan)
        project.write("../bin/tick", TICK).chmod(0o755)
        project.write("../bin/git", f'#!/bin/sh\ntick $PPID || exit 128\nexec {GIT} "$@"').chmod(
            0o755
        )
        self.ticks = project.write("../ticks", "")
        self.env = {"PATH": f"{directory}/bin:{project.env['PATH']}", "TICKS": self.ticks}

    def run(self, stop=""):
        self.project.write("../ticks.stop", stop)
        self.ticks.write_text("")
        return self.project.cli("run", "plan.yml", *HERE, env=self.env)

    def ending(self):
        ran, project = self.run(), self.project
        return {
            "exit code": ran.code,
            "steps": list(map(summary_of, ran.results["steps"].values())),
            "files": texts_in(project.path),
            "commits": project.git("log", "--format=%s", "--name-status"),
            "status": project.git("status", "--short"),
        }


STOPS = st.lists(
    st.tuples(st.floats(0, 1), st.sampled_from(["KILL", "KILL", "TERM", "fail"])),
    min_size=1,
    max_size=2,
)


@pytest.mark.slow
# An example takes seconds, so a failing one is not shrunk.
@settings(max_examples=settings.default.max_examples // 4, phases=[Phase.generate])
@given(steps=plans(), stops=STOPS)
def test_a_resumed_run_ends_like_one_that_was_never_interrupted(
    serve, tmp_path_factory, steps, stops
):
    server = serve(
        lambda seen: completion("good" if zlib.crc32(seen.prompt.encode()) % 3 else "bad")
    )
    plan = {"runners": {"ai": {"type": "openai", "url": server.url, "model": "m"}}, "steps": steps}
    directory = tmp_path_factory.mktemp("trials").resolve()
    unbroken, broken = Trial(directory / "unbroken", plan), Trial(directory / "broken", plan)
    expected = unbroken.ending()
    ticks = len(unbroken.ticks.read_text())

    for share, how in stops:
        broken.run(f"{1 + int(share * ticks)} {how}\n")
    assert broken.ending() == expected

    # A model that would now agree to everything must not turn a red run green.
    server.handler, server.seen = lambda seen: completion("good"), []
    assert unbroken.ending() == expected
    assert server.seen == []
    shutil.rmtree(directory)
