"""`--only`, the default plan, and what a partial run does and says."""

import pytest

from tests.support.github import Step
from tests.support.server import completion


def job(name, **keys):
    return {"id": name.split()[0], "run": f"echo {name} >> ran", **keys}


PLAN = [
    job("setup"),
    {"id": "checks", "parallel": [job("lint"), job("types"), job("docs", depends_on="types")]},
    job("tests {{ item }}", for_each=["test_io.py", "app/[id]/a.py", "3", "x.py"]),
    job("deploy"),
    job("teardown", **{"if": "always()"}),
]


def started(project, plan, *names, code=0):
    project.write("ran", "")
    ran = project.run(plan, "-j1", *(f"--only={name}" for name in names))
    assert ran.code == code, ran
    return (project / "ran").read_text().splitlines()


@pytest.mark.parametrize("name", ["lint", "checks/lint", "checks.lint"])
def test_a_step_goes_by_its_id_or_its_key(project, name):
    assert started(project, PLAN, name) == ["setup", "lint", "teardown"]


@pytest.mark.parametrize(
    ("pattern", "item"),
    [("*_io*", "test_io.py"), ("app/[id]/a.py", "app/[id]/a.py"), ("3", "x.py"), ("x.py", "x.py")],
)
def test_an_item_goes_by_its_index_its_value_or_a_glob(project, pattern, item):
    assert started(project, PLAN[2:], f"tests[{pattern}]") == [f"tests {item}", "teardown"]


def test_a_combination_goes_by_each_of_its_values(project):
    matrix = {"matrix": {"python": ["3.11", "3.12"], "db": ["pg", "my"]}}
    plan = [job("t {{ item.python }} {{ item.db }}", for_each=matrix)]
    assert started(project, plan, "t[3.12]") == ["t 3.12 pg", "t 3.12 my"]


@pytest.mark.parametrize("batch", [2, "auto"])
def test_a_batch_holds_only_the_selected_items(project, batch):
    plan = [job("t {{ item }}", for_each=["a1", "b1", "a2", "b2"], batch=batch)]
    assert started(project, plan, "t[a*]") == ["t a1 a2"]


def test_an_index_is_that_of_a_batch_unless_the_batches_vary(project):
    plan = [job("t {{ item }}", for_each=["a", "b", "c", "d"], batch=2)]
    assert started(project, plan, "t[1]") == ["t c d"]
    assert started(project, [{**plan[0], "batch": "auto"}], "t[1]", code=1) == []


@pytest.mark.parametrize(
    ("after", "first"),
    [({"step": "build", "items": "{{ item.needs }}"}, []), ("{{ item.needs }}", ["test core"])],
)
def test_an_item_brings_as_much_of_the_others_as_it_waits_for(project, after, first):
    items = [{"name": name, "needs": ["core"] * (name == "web")} for name in ("web", "core", "cli")]
    steps = [job("build {{ item.name }}"), job("test {{ item.name }}")]
    plan = [
        {"id": "p", "for_each": items, "key": "{{ item.name }}", "after": after, "steps": steps}
    ]
    assert started(project, plan, "p[web]/test") == ["build core", *first, "build web", "test web"]


@pytest.mark.parametrize(
    ("name", "code", "message"),
    [
        ("lnt", 2, "did you mean 'lint'? The steps are: setup, checks, checks/lint, checks/types"),
        ("tests[", 2, "matches no step"),
        ("lint[0]", 2, "names items of a step that has no `for_each`"),
        ("tests[y*]", 1, "matches no item of 'tests', which has test_io.py, app/[id]/a.py, 3"),
    ],
)
def test_a_name_that_matches_nothing_lists_what_there_is(project, name, code, message):
    ran = project.run(PLAN, "--only", name)
    assert (ran.code, message in ran.stderr) == (code, True), ran
    assert project.run(PLAN, "--only", name, "--dry-run").code == 2


def test_an_inner_item_need_be_in_only_one_of_the_outer_ones(project):
    inner = job("i {{ item }}", for_each="{{ row }}")
    plan = [{"id": "o", "for_each": [["a"], ["b", "c"]], "as": "row", "steps": [inner]}]
    assert started(project, plan, "i[c]") == ["i c"]


def test_every_report_says_that_the_run_was_partial(project):
    project.write("plan.yml", PLAN)
    step = Step(project, {"plan": "plan.yml", "only": "lint\n# a comment\ntypes"})
    assert "completed (a partial run)" in step.summary
    ran = project.run(PLAN, "--only", "lint")
    assert (ran.results["partial"], ran["checks"]["partial"]) == (True, True)
    assert ("a partial run" in ran.stderr, "deploy" in ran.stderr) == (True, False)
    assert "partial" not in project.run(PLAN).results


@pytest.mark.parametrize(
    ("read", "code"),
    [
        ("step.deploy.response | default('')", 1),
        ("step.tests.results | length", 1),
        ("step.checks.output", 1),
        ("step.checks.lint.response ~ step.deploy.status", 0),
    ],
)
def test_a_step_that_reads_an_unselected_result_fails(project, read, code):
    group = {
        "id": "checks",
        "parallel": [
            job("lint"),
            job("types"),
        ],
    }
    report = {"run": f"echo {{{{ {read} }}}}", "if": "always()"}
    ran = project.run([group, PLAN[2], job("deploy"), report], "--only", "lint")
    assert (ran.code, "NOT_SELECTED" in ran.stderr) == (code, bool(code)), ran


def test_a_part_of_a_group_is_not_judged_saved_or_excused_as_the_whole(project):
    rule = [{"always": True, "action": "continue"}]
    members = [job("a"), {"id": "b", "run": "exit 1"}]
    group = {"parallel": members, "assert": "false", "save_to": "out", "on_result": rule}
    plan = {
        "steps": [{**group, "failure_mode": "drain"}],
        "outputs": {"b": "{{ step.step_1.b.response }}"},
    }
    ran = project.run(plan, "--only", "a")
    assert (ran.code, ran.results["outputs"], (project / "out").exists()) == (0, {"b": None}, False)
    assert project.run(plan, "--only", "b").code == 1


def test_a_step_with_rounds_runs_whole(project):
    plan = [{"id": "fix", "rounds": 2, "steps": [job("edit"), job("check")]}]
    assert started(project, plan, "edit") == ["edit", "check"]


def test_a_partial_run_keeps_the_answers_that_it_did_not_need(project, serve):
    model = serve(lambda seen: completion("hi"))
    project.env["OLLAMA_HOST"] = model.url
    plan = [{"parallel": [job("lint"), {"model": "ollama/m", "prompt": "hello"}]}]
    for options in ([], ["--only", "lint"], ["--resume", "ci-parallel-results"]):
        assert project.run(plan, *options).code == 0
    assert len(model.seen) == 1


def test_merge_rejects_a_partial_shard(project):
    plan = [job("t {{ item }}", for_each=["a", "b"], shard=True)]
    project.run(plan, "--shard", "1/1", "--only", "t[a]", "--output-dir", "s")
    ran = project.cli("merge", "plan.yml", "s")
    assert (ran.code, "was a partial run" in ran.stderr) == (2, True)


def test_a_dry_run_lists_what_is_selected(project):
    ran = project.run(PLAN, "--only", "docs", "--dry-run")
    assert "4 jobs selected\n  setup\n  checks/types\n  checks/docs\n  teardown" in ran.stdout


def test_the_default_plan(project):
    assert "there is no ci-parallel.yml" in project.cli("run").stderr
    project.write("ci-parallel.yml", PLAN)
    assert [project.cli(command).code for command in ("run", "validate", "materialize")] == [0] * 3
    assert "write --only lint" in project.cli("run", "lint").stderr
    assert Step(project, {}).code == 0


@pytest.mark.parametrize(
    ("line", "names"),
    [
        ("run --only che", "checks checks/lint checks/types checks/docs"),
        ("run b.yml --only ", "b"),
        ("run none.yml --only ", ""),
    ],
)
def test_the_shell_completes_step_names(project, line, names):
    project.write("ci-parallel.yml", PLAN)
    project.write("b.yml", [job("b")])
    words = f"ci-parallel {line}"
    env = {"_CI_PARALLEL_COMPLETE": "bash_complete", "COMP_WORDS": words}
    ran = project.cli(env={**env, "COMP_CWORD": words.count(" ")})
    assert ran.stdout.split() == [f"plain,{name}" for name in names.split()]
