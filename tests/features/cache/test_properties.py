"""Whatever is edited between runs, a workspace with the cache ends up as one without `cache`."""

import tempfile
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.support.caching import INCREMENTAL, executed, job, state_of
from tests.support.project import Project

pytestmark = pytest.mark.slow

NAMES = st.sampled_from(
    [
        *("src/a", "src/b", "src/.c", "src/d/e", "lib/a"),
        *("dist/a", "dist/x", "dist/d/y", "docs/draft", "docs/guide", "docs/api"),
    ]
)
VALUES = st.sampled_from("12")
SETTINGS = ["listed", "inherited", "volatile", "script", "script file", "skip"]
EDITS = st.one_of(
    st.tuples(st.just("write"), NAMES, VALUES),
    st.tuples(st.just("chmod"), NAMES, st.sampled_from([0o644, 0o755, 0o600])),
    st.tuples(st.just("delete"), NAMES, st.none()),
    st.tuples(st.just("rename"), NAMES, NAMES),
    st.tuples(st.just("link"), NAMES, st.sampled_from(["keep", "../src/keep", "nowhere"])),
    st.tuples(st.sampled_from([*SETTINGS, "commit"]), st.none(), VALUES),
    st.tuples(st.just("write"), st.sampled_from(["tool/src/a", "tool/src/b"]), VALUES),
)


def apply_edit(project, chosen, edit):
    verb, name, value = edit
    if verb == "commit":
        project.commit()
    if name is None:
        chosen[verb] = value
        return
    path = project / name
    if verb in ("write", "delete", "link"):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
    if verb == "write":
        path.write_text(value)
    elif verb == "link":
        path.symlink_to(value)
    elif verb == "chmod" and path.exists():
        path.chmod(value)
    elif verb == "rename" and path.exists() and (project / value).parent.exists():
        path.rename(project / value)


def plan_for(chosen):
    build = f"rm -rf dist; cp -a src dist; echo $V {chosen['script']} > dist/v; sh finish.sh"
    docs = "rm -f docs/api; (ls -AR dist; cat dist/v) > docs/api"
    tool = {"working_directory": "tool", "env": {"STATE": "state"}}
    return [
        job(build, variables=["V"]),
        job(docs, ".gitignore", "docs", id="docs"),
        job("true", "lib", [], id="lint") | {"if": chosen["skip"] == "1"},
        job("cksum lib/* > checked 2>&1 || true", ".gitignore", "checked", id="check"),
        job("sh build.sh", "tool/src", "tool/dist", id="tool", **tool),
    ]


def run_round(project, chosen, *, has_cache):
    project.write("finish.sh", f"echo $API_URL {chosen['script file']} >> dist/v")
    plan = plan_for(chosen)
    if not has_cache:
        plan = [{key: step[key] for key in step if key != "cache"} for step in plan]
    env = {"V": chosen["listed"], "API_URL": chosen["inherited"], "TMUX": chosen["volatile"]}
    ran = project.run(plan, env=env)
    assert ran.code == 0
    return ran


def files_of(project):
    state = state_of(project.path).items()
    return {path: facts for path, facts in state if not path.startswith((".git/", "plan.yml"))}


def write(name, value):
    return [("write", name, value)]


@settings(max_examples=12)
@given(st.lists(st.lists(EDITS, max_size=3), min_size=3, max_size=4), st.booleans())
@example([write("tool/src/a", value) for value in "212"], True)
@example([[("skip", None, "2")], write("lib/a", "1"), write("lib/a", "2")], True)
@example([[(name, None, "2")] for name in SETTINGS], False)
@example([write("docs/draft", "1"), [("commit", None, "1")], write("docs/draft", "2")], False)
def test_the_workspace_is_always_what_the_bare_commands_leave(rounds, ignores_outputs):
    """So no run removes or changes a file of the user's, unless the command itself does."""
    with tempfile.TemporaryDirectory() as directory:
        cached, bare = (Project(Path(directory, name)) for name in ("cached", "bare"))
        chosen = dict.fromkeys(SETTINGS, "1")
        for project in (cached, bare):
            for name in ("src/keep", "lib/keep", "tool/src/a", "tool/src/b", "tool/src/keep"):
                project.write(name, "1")
            project.write("tool/build.sh", INCREMENTAL)
            project.write(".gitignore", "state\n" + "dist\n" * ignores_outputs)
            project.commit()
            (project / "docs").mkdir()
        for edits in [[], *rounds]:
            for project in (cached, bare):
                for edit in edits:
                    apply_edit(project, chosen, edit)
                run_round(project, chosen, has_cache=project is cached)
            assert files_of(cached) == files_of(bare)
        again = run_round(cached, chosen | {"volatile": "3"}, has_cache=True)
        assert not {"a", "lint", "check"} & set(executed(again))
