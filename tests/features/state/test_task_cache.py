"""The task cache as one archive in GitHub's cache."""

import json
import shutil

import pytest

from tests.support.actions_services import zip_of


def build(*names):
    return [
        {
            "id": name,
            "run": f'echo {name} >> "$NOTES/ran"; cp {name}.in {name}.out; test -s {name}.out',
            "cache": {"inputs": f"{name}.in", "outputs": f"{name}.out"},
        }
        for name in names
    ]


def entry_count(blob):
    return len(json.loads(blob.files["index.json"])["ages"])


def test_a_fresh_machine_runs_nothing_and_uploads_nothing(workflow, project):
    workflow.commit({"a.in": "1", "b.in": "2"})
    first = workflow.job(build("a", "b"))
    assert first.said == [
        "there is no task cache to restore yet",
        "saved the task cache: 2 entries",
    ]
    assert workflow.ran() == ["a", "b"]
    workflow.next_run()
    second = workflow.job(
        build("a", "b"),
        env={"GITHUB_WORKFLOW_REF": "octo/app/.github/workflows/ci.yml@refs/pull/1/merge"},
    )
    assert (workflow.ran(), (project / "b.out").read_text()) == ([], "2")
    assert second.said == [
        "restored the task cache: 2 entries",
        "the task cache has nothing new to save",
    ]
    assert len(workflow.saved("tasks")) == 1


def test_it_is_saved_after_a_failure_and_a_miss_is_explained(workflow):
    workflow.commit({"a.in": "1", "b.in": ""})
    assert workflow.job(build("a", "b")).code == 1
    workflow.ran()
    workflow.commit({"b.in": "2"})
    assert (workflow.job(build("a", "b")).code, workflow.ran()) == (0, ["b"])
    workflow.commit({"a.in": "3"})
    assert "cache miss: a.in changed" in workflow.job(build("a", "b")).log


def test_it_holds_what_recent_runs_used_and_each_jobs_latest(workflow):
    workflow.commit({"a.in": "0", "b.in": "0", "plan.yml": [{"parallel": build("a", "b")}]})
    workflow.job("plan.yml")
    for number in range(1, 5):
        workflow.commit({"a.in": str(number), "plan.yml": [{"parallel": build("a")}]})
        workflow.job("plan.yml")
    assert list(map(entry_count, workflow.saved("tasks"))) == [2, 3, 4, 4, 4]
    workflow.ran()
    workflow.commit({"a.in": "2", "plan.yml": [{"parallel": build("a", "b")}]})
    assert (workflow.job("plan.yml").code, workflow.ran()) == (0, [])


def test_each_step_leg_and_workflow_has_its_own_archive(workflow):
    workflow.commit({"a.in": "1"})
    workflow.job(build("a"))
    for other in (
        {"env": {"GITHUB_ACTION": "second"}},
        {"env": {"GITHUB_WORKFLOW_REF": "octo/app/.github/workflows/other.yml@refs/heads/main"}},
        {"matrix": {"node": 22}},
        {"name": "other"},
        {"mock": "true"},
    ):
        assert workflow.job(build("a"), **other).said[0] == "there is no task cache to restore yet"


def test_two_calls_with_different_inputs_do_not_displace_each_other(workflow):
    workflow.commit({"a.in": "1", "b.in": "1"})
    for name in "ab":
        workflow.job(build(name))
    workflow.commit({"a.in": "2"})
    workflow.job(build("a"))
    workflow.ran()
    for name in "ba":
        workflow.job(build(name))
    assert workflow.ran() == []


def test_two_steps_in_one_job_archive_only_their_own_entries(workflow, project):
    workflow.commit({"a.in": "1", "b.in": "1"})
    for fresh, name in ((True, "a"), (False, "b")):
        workflow.job(build(name), fresh=fresh, env={"GITHUB_ACTION": name})
    assert list(map(entry_count, workflow.saved("tasks"))) == [1, 1]
    assert len(list(project.path.glob(".ci-parallel-cache/v1/entries/*"))) == 2


def test_an_archive_replaces_nothing_in_a_local_cache_and_a_damaged_entry_heals(workflow, project):
    workflow.commit({"a.in": "1"})
    workflow.job(build("a"))
    (blob,) = workflow.saved("tasks")
    blob.content = zip_of(
        {name: data if name == "index.json" else b"damage" for name, data in blob.files.items()}
        | {"v1/latest/other": b"", ".gitignore": b""}
    )
    workflow.ran()
    assert (workflow.job(build("a"), fresh=False).code, workflow.ran()) == (0, [])
    assert not (project / ".ci-parallel-cache/v1/latest/other").exists()

    shutil.rmtree(project / ".ci-parallel-cache")
    assert workflow.job(build("a")).said[-1] == "saved the task cache: 1 entry"
    workflow.job(build("a"))
    assert workflow.ran() == ["a"]


def test_an_index_cannot_name_a_path(workflow):
    workflow.commit({"a.in": "1"})
    workflow.job(build("a"))
    index = {"version": 1, "latest": {"../../../planted": "0" * 64}}
    workflow.saved("tasks")[0].content = zip_of({"index.json": json.dumps(index)})
    step = workflow.job(build("a"))
    assert step.said[0] == "the task cache was not restored: the archive's index is damaged"
    assert not list(workflow.notes.parent.rglob("planted"))


def test_a_step_that_needs_no_state_makes_no_cache_request(workflow, services):
    workflow.commit({"a.in": "1"})
    steps = [
        workflow.job(build("a"), **inputs)
        for inputs in ({"cache_dir": "mine"}, {"no_cache": "true"}, {"keep_state": "false"})
    ]
    workflow.next_attempt()
    steps.append(workflow.job([{"for_each": [1], "run": "true"}]))
    assert [(step.code, step.said) for step in steps] == [(0, [])] * 4
    assert set(services.calls) == {"CreateArtifact", "FinalizeArtifact"}


TOKEN = "Zk8vq2Lw9xTb4RmA"


def cached(name, script, inputs="a.in", variables=(), **keys):
    cache = {"inputs": inputs, "outputs": f"{name}.out", "env": list(variables)}
    run = f'echo {name} >> "$NOTES/ran"; {script} > {name}.out'
    return {"id": name, "run": run, "cache": cache, **keys}


@pytest.mark.parametrize(
    ("job", "why"),
    [
        (cached("c", "echo $TOKEN | gzip"), "reads the secret in TOKEN"),
        (cached("c", "sh pack.sh"), "reads the secret in TOKEN"),
        (cached("c", "date", env={"K": "{{ env.TOKEN }}"}), "reads the secret in K"),
        (cached("c", "echo {{ inputs.api_token }} | gzip"), "has a secret in its script"),
    ],
)
def test_a_job_that_reads_a_secret_stays_out_with_those_built_on_it(workflow, job, why):
    workflow.commit({"a.in": "1", "pack.sh": "echo $TOKEN | gzip"})
    a, d, e = (
        cached(name, f"cat {source}", variables=["!TOKEN"])
        for name, source in zip("ade", ["a.in", "c.*", "d.*"], strict=True)
    )
    steps = [a, {"steps": [job]}, d, e]
    plan = {"inputs": {"api_token": {}}, "steps": steps}
    options = {"env": {"TOKEN": TOKEN}, "inputs": f"api_token=x{TOKEN[::-1]}"}
    said = workflow.job(plan, **options).said
    assert said[1].startswith("kept 2 entries out of GitHub's cache, whose job waits for a job")
    assert said[2] == f"kept 1 entry out of GitHub's cache, whose job {why}"
    assert said[3] == "saved the task cache: 1 entry"
    workflow.ran()
    assert (workflow.job(plan, **options).code, workflow.ran()) == (0, ["c", "d", "e"])
    assert (workflow.job(plan, fresh=False, **options).code, workflow.ran()) == (0, [])
    assert list(map(entry_count, workflow.saved("tasks"))) == [1]


def test_a_job_that_only_inherits_a_secret_stays_out_unless_it_disowns_it(workflow):
    workflow.commit({"a.in": "1"})
    plan = [{"parallel": [cached("c", "env | gzip"), cached("d", "date", variables=["!TOKEN"])]}]
    said = workflow.job(plan, env={"TOKEN": TOKEN}).said
    assert said[1] == "kept 1 entry out of GitHub's cache, whose job inherits the secret in TOKEN"
    assert ('add "!NAME"' in said[2], said[3]) == (True, "saved the task cache: 1 entry")


def test_a_token_that_expires_with_the_job_or_a_public_key_keeps_nothing_out(workflow):
    workflow.commit({"a.in": "1"})
    env = {"GH_TOKEN": f"ghs_{TOKEN * 2}abcd", "ACTIONS_ID_TOKEN_REQUEST_TOKEN": TOKEN}
    env["GPG_KEY"] = "7169605F62C751356D054A26A821E680E5FA6305"
    assert workflow.job(build("a"), env=env).said[1:] == ["saved the task cache: 1 entry"]


def test_a_file_that_a_job_without_cache_makes_from_a_secret_input_stays_out(workflow):
    workflow.commit({"a.in": "1"})
    make = {"run": "echo {{ inputs.api_token }} | gzip > c.gz"}
    steps = [make, *build("a"), cached("c", "cat c.gz", inputs="c.gz")]
    plan = {"inputs": {"api_token": {}}, "steps": steps}
    assert workflow.job(plan, inputs=f"api_token={TOKEN}").said[1:] == [
        "kept 1 entry out of GitHub's cache, whose job reads the uncommitted c.gz",
        "saved the task cache: 1 entry",
    ]


def after_a_step(workflow, plan, earlier, own_env=None):
    """Commits a workflow in which the action follows `earlier`, and precedes a secret's step."""
    own = {"uses": "o/a@v2", "with": {"plan": "p.yml"}, "env": own_env or {}}
    steps = [earlier, own, {"run": "deploy ${{ secrets.LATER }}"}]
    files = {".github/workflows/ci.yml": {"jobs": {"build": {"steps": steps}}}}
    workflow.commit({"a.in": "1", "p.yml": plan, ".gitignore": "*.js\n", **files})


GIVEN = {"K": "${{ secrets.DUMMY }}"}
BUNDLE = [*build("a"), cached("c", "cat config.js a.in"), cached("d", "cat c.*")]


@pytest.mark.parametrize(
    "earlier", [{"env": GIVEN}, {"with": GIVEN}, {"run": "echo ${{ secrets['dummy'] }}"}], ids=str
)
def test_what_an_earlier_step_may_have_put_a_secret_in_stays_out(workflow, earlier):
    after_a_step(workflow, BUNDLE, earlier)
    workflow.repository.write("config.js", "unseen-value")
    said = workflow.job("p.yml").said
    assert "kept 1 entry out of GitHub's cache, whose job reads the uncommitted config.js" in said
    assert "was given secrets.DUMMY, and" in said[-2]
    assert "give this step the same in its `env`" in said[-2]
    (blob,) = workflow.saved("tasks")
    assert (entry_count(blob), b"unseen-value" in b"".join(blob.files.values())) == (1, False)


@pytest.mark.parametrize(
    ("earlier", "own_env"),
    [(GIVEN, {"SAME": GIVEN["K"]}), ({"K": "${{ secrets.GITHUB_TOKEN }}"}, {})],
    ids=str,
)
def test_an_uncommitted_file_is_no_obstacle_if_no_secret_is_unknown(workflow, earlier, own_env):
    plan = [{**job, "cache": {**job["cache"], "env": ["!SAME"]}} for job in BUNDLE]
    after_a_step(workflow, plan, {"env": earlier}, own_env)
    workflow.repository.write("config.js", "plain")
    step = workflow.job("p.yml", env={"SAME": "unseen-value"})
    assert step.said[1:] == ["saved the task cache: 3 entries"]


def test_builds_from_committed_files_are_kept_after_an_install_with_a_token(workflow):
    plan = [
        {"run": "echo made > node_modules/made.js"},
        cached("c", "cat node_modules/tool.js .venv/bin/tool node_modules/made.js a.in"),
        cached("d", "cat c.out", inputs="c.out"),
    ]
    after_a_step(workflow, plan, {"run": "npm ci", "env": GIVEN})
    for name in ("node_modules/tool.js", ".venv/bin/tool", ".venv/pyvenv.cfg", "c.out"):
        workflow.repository.write(name, "installed")
    assert workflow.job("p.yml").said[1:] == ["saved the task cache: 2 entries"]


@pytest.mark.parametrize("has_repository", [True, False])
def test_an_edited_file_counts_as_uncommitted(workflow, has_repository):
    after_a_step(workflow, build("a"), {"env": GIVEN})
    workflow.repository.write("a.in", "unseen-value")
    if not has_repository:
        shutil.rmtree(workflow.repository / ".git")
    assert "reads the uncommitted a.in" in workflow.job("p.yml").said[1]
    assert workflow.saved("tasks") == []


def test_a_file_outside_the_checkout_counts_and_the_log_gives_only_some_reasons(workflow):
    jobs = [cached(f"c{number}", "date", inputs=f"../notes/{number}") for number in range(7)]
    after_a_step(workflow, [{"parallel": jobs}], {"env": GIVEN})
    for number in range(7):
        (workflow.notes / str(number)).touch()
    said = workflow.job("p.yml").said
    assert "reads the uncommitted ../notes/" in said[1]
    assert (said[6], workflow.saved("tasks")) == ("kept 2 more out, for such reasons", [])


@pytest.mark.parametrize("is_made_by_plan", [False, True])
def test_a_job_whose_uncommitted_input_has_a_known_secret_stays_out(workflow, is_made_by_plan):
    workflow.commit({"a.in": "1", ".gitignore": "conf\n"})
    if not is_made_by_plan:
        workflow.repository.write("conf", f"k={TOKEN}")
    steps = ['echo "k=$TOKEN" > conf'] * is_made_by_plan
    steps += [cached("c", "gzip < conf", inputs="conf", variables=["!TOKEN"])]
    said = workflow.job(steps, env={"TOKEN": TOKEN}).said
    assert (said[1].endswith("reads a secret in conf"), workflow.saved("tasks")) == (True, [])
