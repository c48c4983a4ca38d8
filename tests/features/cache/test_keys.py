"""What makes a hit, what makes a miss, and what a hit gives back."""

import os
import random
import shutil

import pytest

from tests.support.caching import BUILD, entries, executed, job, state_of
from tests.support.github import Step
from tests.support.project import Project

PACKAGES = {
    "web": ["ui", "api"],
    "cli": ["api"],
    "api": ["core", "db"],
    "ui": ["core"],
    "db": ["core"],
    "core": [],
    "site": ["theme"],
    "theme": [],
}


@pytest.fixture(autouse=True)
def _sources(project):
    project.write("src/a", "one\n")


def monorepo(**keys):
    items = [{"name": name, "deps": deps} for name, deps in PACKAGES.items()]
    loop = {"for_each": items, "key": "{{ item.name }}", "after": "{{ item.deps }}"}
    script = "cd {{ item.name }}; mkdir -p dist; cp src/* dist; for dep in {{ item.deps }}; do cp ../$dep/dist/* dist; done"
    return [job(script, "{{ item.name }}/src", "{{ item.name }}/dist", **loop, **keys)]


@pytest.fixture
def built(project):
    for name in PACKAGES:
        project.write(f"{name}/src/{name}.js", name)
    project.write(".gitignore", "dist\n")
    project.write("plan.yml", monorepo())
    project.commit()
    assert executed(project.cli("run", "plan.yml")) == sorted(PACKAGES)


def test_a_fresh_clone_after_a_docs_commit_runs_nothing_and_has_every_output(project, built):
    project.write("README.md", "Docs")
    project.commit()
    project.git("clone", "-q", ".", "../clone")
    clone = Project(project.path.parent / "clone")
    shutil.copytree(project / ".ci-parallel-cache", clone / ".ci-parallel-cache")
    ran = clone.cli("run", "plan.yml")
    assert (executed(ran), ran.results["cached_count"], clone.git("status", "-s")) == ([], 8, "")
    for name in PACKAGES:
        assert state_of(clone / name) == state_of(project / name)


def test_a_change_runs_its_package_and_the_dependents_and_says_why(project, built):
    project.write("db/src/db.js", "changed")
    ran = project.cli("run", "plan.yml")
    assert executed(ran) == ["api", "cli", "db", "web"]
    assert (project / "web/dist/db.js").read_text() == "changed"
    assert "cache miss: db/src/db.js changed" in ran.stderr
    assert ran["a"]["results"][2]["cache_miss"].endswith("db (which it waits for) changed")


def test_an_item_that_is_skipped_passes_on_the_keys_before_it(project, built):
    for name in PACKAGES:
        shutil.rmtree(project / name / "dist")
    plan = monorepo(
        **{"if": "item.name in ('db', 'core', 'cli')", "run": "mkdir -p {{ item.name }}/dist"}
    )
    project.run(plan)
    project.write("db/src/db.js", "changed")
    assert executed(project.run(plan)) == ["cli", "db"]


def test_an_item_after_one_that_ran_uncached_is_not_cached(project):
    steps = [{"if": "item == 'x'", "id": "b", "run": "true"}, job("true", outputs=[])]
    plan = [
        {"id": "p", "for_each": ["x", "y"], "after": "{{ ['x'][:loop.index] }}", "steps": steps}
    ]
    project.run(plan)
    ran = project.run(plan)
    assert executed(ran) == ["p[0]/b", "p[1]/a"]
    assert "it waits for x, which is not cached" in ran.stderr


def test_the_keys_of_earlier_steps_count_through_groups_and_uncached_steps(project):
    project.write("other", "1")
    last = {"steps": [{**job("true", "other", []), "id": "c"}], "id": "g"}
    plan = [{"parallel": [job()]}, {"id": "b", "run": "true"}, last]
    project.run(plan)
    assert executed(project.run(plan)) == ["b"]
    project.write("src/a", "two")
    assert executed(project.run(plan)) == ["b", "g/c", "step_1/a"]


def test_a_job_beside_it_does_not_count(project):
    project.write("other", "1")
    plan = [{"id": "p", "parallel": [job(), {**job("true", "other", []), "id": "c"}]}]
    project.run(plan)
    project.write("src/a", "two")
    assert executed(project.run(plan)) == ["p/a"]


def test_a_job_after_one_that_was_not_stored_is_not_cached(project):
    plan = [job("mkdir dist; false", tolerate=1), {**job("true", outputs=[]), "id": "b"}]
    project.run(plan)
    assert executed(project.run(plan)) == ["b"]


@pytest.mark.parametrize(
    ("keys", "env", "why"),
    [
        ({"run": BUILD + " "}, {}, "the script changed"),
        ({"shell": "sh"}, {}, "the program sh is new, the shell changed"),
        ({"stdin": "x"}, {}, "`stdin` changed"),
        ({"working_directory": "."}, {}, "the working directory changed"),
        ({"env": {"A": "1"}}, {}, "the variable A is new"),
        ({}, {"MODE": ""}, "the variable MODE changed"),
        ({}, {"UNDECLARED": "1"}, "the variable UNDECLARED is new"),
        ({}, {"GITHUB_RUN_ID": "2", "TMUX_PANE": "%3"}, None),
        ({"timeout": "1m", "name": "Build", "retries": 2}, {}, None),
    ],
)
def test_what_is_part_of_the_key(project, keys, env, why):
    project.run([job(variables=["MODE"])])
    ran = project.run([job(variables=["MODE"]) | keys], env=env)
    assert (ran["a"].get("cache_miss"), ran["a"].get("cached", False)) == (why, not why)


@pytest.mark.parametrize(
    ("edit", "why"),
    [
        ("echo two > src/a", "src/a changed"),
        ("chmod +x src/a", "src/a changed"),
        ("touch src/.hidden", "src/.hidden is new"),
        ("mv src/a src/b", "src/a is gone, src/b is new"),
        ("mkdir src/empty", "src/empty is new"),
        ("echo 2 > shared/file", "src/linked/file changed"),
        ("touch src/a", None),
        ("touch src/a.pyc", None),
    ],
)
def test_which_edits_are_seen(project, edit, why):
    project.write("shared/file", "1")
    (project / "src/linked").symlink_to("../shared")
    (project / "src/back").symlink_to("..")
    os.mkfifo(project / "src/pipe")
    plan = [job("true", ["src/**", "!**/*.pyc"], [])]
    project.run(plan)
    ran = project.run([{"run": edit}, *plan])
    assert (ran["a"].get("cache_miss"), ran["a"].get("cached", False)) == (why, not why)


def test_an_input_may_be_outside_the_workspace_or_be_named_like_a_glob(project):
    project.write("../lock", "1")
    project.write("app/[id]/page", "1")
    plan = [job("true", ["../lock", "app/[id]/*", "{src,none}/a"], [])]
    project.run(plan)
    project.write("../lock", "2")
    project.write("app/[id]/page", "2")
    assert project.run(plan)["a"]["cache_miss"] == "../lock changed, app/[id]/page changed"


@pytest.mark.parametrize(
    "edit",
    [
        "cp -p src/a kept; echo bad > src/a; cat src/a > dist; cp -p kept src/a",
        "echo bad > src/b; cat src/* > dist; rm src/b",
        "mv src/a kept; echo bad > dist; mv kept src/a",
    ],
)
def test_an_input_that_is_edited_during_the_run_and_put_back_is_no_hit(project, edit):
    plan = [job(f'if [ "$EDIT" ]; then {edit}; else cat src/a > dist; fi', variables=["!EDIT"])]
    ran = project.run(plan, env={"EDIT": "1"})
    assert (ran.code, "changed while it ran" in ran.stderr) == (0, True)
    assert (executed(project.run(plan)), (project / "dist").read_text()) == (["a"], "one\n")


def test_a_hit_gives_back_the_result_the_log_and_what_was_handed_on(project):
    script = r"""
        echo '{"n": 1}'; echo careful >&2; sleep 0.1
        echo v=2 >> "$GITHUB_OUTPUT"; echo A=3 >> "$GITHUB_ENV"
    """
    last = "echo {{ step.a.output.n }} {{ step.a.outputs.v }} $A {{ step.a.cached }}"
    plan = [job(script, outputs=[], save_to="saved"), {"id": "b", "run": last}]
    first = project.run(plan)["a"]
    log = (project / "ci-parallel-results/logs/a.log").read_text()
    (project / "saved").unlink()
    ran = project.run(plan)
    same = ("response", "stderr", "exit_code", "output", "outputs", "log_file")
    assert [ran["a"][name] for name in same] == [first[name] for name in same]
    assert (ran["b"]["response"], ran["a"]["duration_ms"] >= 100) == ("1 2 3 true", True)
    assert (project / "ci-parallel-results/logs/a.log").read_text() == log
    assert (project / "saved").read_text() == '{"n": 1}\n'


def test_long_binary_output_comes_back_exactly(project):
    # Seeded, since about one in a hundred such files has the shape of a URL's password in it.
    project.write("noise", random.Random(0).randbytes(2_000_000))
    plan = [job("cat noise", outputs=[], save_to="saved")]
    project.run(plan)
    first = (project / "saved").read_bytes()
    assert (executed(project.run(plan)), (project / "saved").read_bytes() == first) == ([], True)


def test_a_job_runs_again_if_one_before_it_has_made_other_outputs(project):
    plan = [job("echo $$ > dist"), {**job("cp dist copy", outputs="copy"), "id": "b"}]
    project.run(plan)
    min(entries(project), key=os.path.getmtime).unlink()
    assert executed(project.run(plan)) == ["a", "b"]


def test_a_value_may_hold_a_star(project):
    plan = [job(inputs="{{ ['src/*'] }}")]
    project.run(plan)
    assert executed(project.run(plan)) == []


@pytest.mark.parametrize("script", ['echo "$PWD/bin" >> "$GITHUB_PATH"', "realpath src"])
def test_a_path_that_was_handed_on_is_no_hit_in_another_workspace(project, script):
    plan = [job(script, outputs=[])]
    project.run(plan)
    shutil.copytree(project.path, project / "../moved")
    assert executed(Project((project / "../moved").resolve()).run(plan)) == ["a"]


def test_a_job_in_a_worktree_is_cached_across_worktrees(project):
    project.commit()
    plan = [job(worktree=True), {"apply": "a"}]
    project.run(plan)
    shutil.rmtree(project / "dist")
    ran = project.run(plan)
    assert (ran["a"]["cached"], (project / "dist/all").read_text()) == (True, "one\n")


def test_resume_restores_the_outputs_also_under_reuse(project):
    plan = [{"id": "g", "reuse": True, "steps": [job()]}]
    project.run(plan)
    shutil.rmtree(project / "dist")
    project.run(plan, "--resume", "ci-parallel-results")
    assert (project / "dist/all").exists()


@pytest.mark.parametrize("condition", ["item > 0", "item < 0"])
def test_the_keys_of_a_sharded_loop_reach_the_steps_of_the_merge(project, condition):
    project.write("other", "1")
    plan = [
        job("true", outputs=[], for_each=[1, 2], shard=True) | {"if": condition},
        {**job("true", "other", []), "id": "b"},
    ]

    def is_cached():
        project.run(plan, "--shard", "1/1", "--output-dir", "shard")
        return project.cli("merge", "plan.yml", "shard")["b"].get("cached", False)

    assert [is_cached(), is_cached()] == [False, True]
    project.write("src/a", "two")
    assert not is_cached()


def test_no_cache_runs_everything_and_stores_nothing(project):
    project.run([job()], "--no-cache")
    assert not (project / ".ci-parallel-cache").exists()
    project.run([job()])
    assert executed(project.run([job()], "--no-cache")) == ["a"]


def test_the_actions_inputs(project):
    inputs = {"plan": [job()], "cache-dir": "~/kept", "upload-artifact": "false"}
    Step(project, inputs)
    assert (entries(project), len(list(project.path.glob("kept/v1/entries/*")))) == ([], 1)
    assert "1 from the cache" in Step(project, inputs).summary
    assert executed(Step(project, inputs | {"no-cache": "true"}).ran) == ["a"]
    assert executed(Step(project, inputs | {"cache-size": "0M"}).ran) == []
    assert list(project.path.glob("kept/v1/entries/*")) == []


def test_another_value_of_an_inherited_variable_is_a_miss_and_is_not_stored(project):
    plan = [job("./build.sh")]
    project.write("build.sh", "echo $API_URL > dist").chmod(0o755)
    project.run(plan, env={"API_URL": "https://staging.test"})
    ran = project.run(plan, env={"API_URL": "https://production.test"})
    assert ran["a"]["cache_miss"] == "the variable API_URL changed"
    assert (project / "dist").read_text() == "https://production.test\n"
    assert not any(
        b".test" in entry.read_bytes().split(b"entry.json")[1] for entry in entries(project)
    )


@pytest.mark.parametrize(
    ("script", "variables", "name", "is_hit"),
    [
        ("true", [], "GITHUB_SHA", True),
        ("true $GITHUB_SHA", [], "GITHUB_SHA", False),
        ("true {{ env.GITHUB_SHA }}", [], "GITHUB_SHA", False),
        ("sh stamp.sh", [], "GITHUB_SHA", False),
        ("true", ["GITHUB_SHA"], "GITHUB_SHA", False),
        ("true $GITHUB_SHA", ["!GITHUB_SHA"], "GITHUB_SHA", True),
        ("true", ["!BUILD_*"], "BUILD_NUMBER", True),
        ("true $NPM_TOKEN", [], "NPM_TOKEN", True),
        ("true", ["NPM_TOKEN"], "NPM_TOKEN", False),
    ],
)
def test_which_variables_count(project, script, variables, name, is_hit):
    project.write("stamp.sh", "true $GITHUB_SHA")
    plan = [job(script, outputs=[], variables=variables)]
    project.run(plan, env={name: "Zk81mQ0pLx7w"})
    assert project.run(plan, env={name: "Hq27vB5nRt3c"})["a"].get("cached", False) == is_hit


@pytest.mark.parametrize(
    ("keys", "path"),
    [
        ({"run": "./test.sh"}, "test.sh"),
        ({"run": ["sh", "my test.sh"]}, "my test.sh"),
        ({"run": "sh {{ 'my test.sh' }}"}, "my test.sh"),
        ({"run": 'sh "$PWD/test.sh" 2>&1 | tee log'}, "test.sh"),
        ({"run": "sh -c './test.sh;true'"}, "test.sh"),
        ({"run": "cd tools && ./check"}, "tools/check"),
        ({"run": "./check", "working_directory": "tools"}, "tools/check"),
        ({"run": "check", "env": {"PATH": "tools:{{ env.PATH }}"}}, "tools/check"),
        ({"run": "true --config=test.sh"}, "test.sh"),
        ({"run": "sh < test.sh"}, "test.sh"),
        ({"run": "sh outer.sh"}, "tools/check"),
        ({"run": "true", "shell": "./test.sh {0}"}, "test.sh"),
    ],
)
def test_a_file_that_the_script_names_is_an_input(project, keys, path):
    project.write(path, "#!/bin/sh\ntrue\n").chmod(0o755)
    project.write("outer.sh", "tools/check")
    plan = [job(outputs=[]) | keys]
    project.run(plan)
    assert executed(project.run(plan)) == []
    project.write(path, "#!/bin/sh\ntrue\n\n")
    assert project.run(plan)["a"]["cache_miss"] == f"{path} changed"


@pytest.mark.parametrize(
    ("script", "inputs"),
    [
        ("echo $$ >> log", ["src"]),
        ("echo $$ | tee -a log", ["src"]),
        ("cp src/a report; cat report", ["src"]),
        ("cat log", ["src", "!log"]),
    ],
)
def test_a_file_that_the_script_writes_or_that_is_excluded_is_no_input(project, script, inputs):
    plan = [job(script, inputs, [])]
    for text in "12":
        project.write("log", text)
        project.write("src/a", text)
        assert executed(project.run(plan)) == ["a"]
    project.write("log", "3")
    assert executed(project.run(plan)) == []


def test_another_program_on_the_same_path_is_a_miss(project):
    env = {
        "PATH": f"{project.path.parent}/first:{project.path.parent}/second:{project.env['PATH']}"
    }
    plan = [job("tool", outputs=[])]
    for path in ("second", "first", "first"):
        version = f"{path} {len(entries(project))}"
        project.write(f"../{path}/tool", f"#!/bin/sh\necho {version}\n").chmod(0o755)
        ran = project.run(plan, env=env)
        assert ran["a"]["response"] == version
    assert ran["a"]["cache_miss"] == "the program tool changed"
    assert executed(project.run(plan, env=env)) == []


SKIPPED = {"if": False}
TEMPLATED = job("true", "{{ item }}", [])


@pytest.mark.parametrize(
    "earlier",
    [
        job() | SKIPPED,
        {"steps": [job() | SKIPPED, "true"]},
        {"parallel": [{"steps": [job()]}]} | SKIPPED,
        {"env": {"DIR": "src"}, "steps": [job(inputs="{{ env.DIR }}")]} | SKIPPED,
        TEMPLATED | {"for_each": ["src", "other"], "if": "item == 'other'"},
        {"for_each": ["src"], "if": "item == 'other'", "steps": [TEMPLATED]},
        {"plan": "inner.yml", "with": {"dir": "src"}} | SKIPPED,
        {
            "plan": {"inputs": {"dir": {}}, "steps": [job(inputs="{{ inputs.dir }}") | SKIPPED]},
            "with": {"dir": "{{ inputs.dir | default('s') }}rc"},
        },
        job(env={"A": "{{ 1 // 0 }}"}, tolerate=1),
    ],
)
def test_the_inputs_of_a_job_that_did_not_run_count_for_later_jobs(project, earlier):
    project.write("other", "1")
    project.write(
        "inner.yml",
        {"inputs": {"dir": {"default": "other"}}, "steps": [job(inputs="{{ inputs.dir }}")]},
    )
    plan = [{**earlier, "id": "build"}, {**job("true", "other", []), "id": "test"}]
    project.run(plan)
    assert project.run(plan)["test"]["cached"]
    project.write("src/a", "broken")
    assert project.run(plan)["test"]["cache_miss"] == "build (which it waits for) changed"


def test_the_inputs_of_a_skipped_item_count_for_the_items_after_it(project, built):
    plan = monorepo(
        **{"if": "item.name in ('web', 'site')", "run": "mkdir -p {{ item.name }}/dist"}
    )
    for name in PACKAGES:
        shutil.rmtree(project / name / "dist")
    project.run(plan)
    project.write("core/src/core.js", "changed")
    assert executed(project.run(plan)) == ["web"]


def test_a_job_after_skipped_jobs_whose_inputs_are_unknown_is_not_cached(project):
    build = {"id": "build", "steps": [TEMPLATED | {"for_each": ["src"]}]} | SKIPPED
    plan = [build, job("true", outputs=[])]
    project.run(plan)
    assert project.run(plan)["a"]["cache_miss"] == "it waits for build, which is not cached"


def test_a_file_that_the_script_names_with_braces_counts(project):
    project.write("src/a", "")
    project.write("data.csv", "")
    for text in ("old", "new"):
        project.write("data.txt", text)
        assert project.run([job("cat data.{csv,txt}", outputs=[])]).only["response"] == text
