"""`reuse` with `artifacts`, and in `defaults`."""

import shutil

import pytest

HERE = "ci-parallel-results"
RESUME = ("--resume", HERE)
BUILD = "echo ran >> ../runs; mkdir -p dist; echo built > dist/app; chmod 755 dist/app"
JOB = {"id": "build", "run": BUILD, "reuse": True}
KEPT = JOB | {"artifacts": "dist/*"}


@pytest.fixture(autouse=True)
def _repository(project):
    project.commit()


def runs(project):
    return len((project / "../runs").read_text().split())


@pytest.mark.parametrize("step", [KEPT, {"steps": [JOB, "true"], "artifacts": "dist/*"}])
@pytest.mark.parametrize("is_cleaned", [True, False])
def test_artifacts_come_back_for_later_steps_run_after_run(project, step, is_cleaned):
    plan = [step, {"id": "use", "run": "test -x dist/app && cat dist/app"}]
    for _ in range(3):
        ran = project.run(plan, *RESUME)
        assert (ran.code, ran["use"]["response"], runs(project)) == (0, "built", 1)
        assert (ran.directory / "artifacts/dist/app").read_text() == "built\n"
        if is_cleaned:
            shutil.rmtree(project / "dist")


@pytest.mark.parametrize("is_cleaned", [True, False])
def test_a_later_reusable_job_sees_the_same_files_as_the_first_time(project, is_cleaned):
    plan = [KEPT, {"run": "cat dist/app", "reuse": True}]
    project.run(plan)
    if is_cleaned:
        shutil.rmtree(project / "dist")
    assert project.run(plan, *RESUME).results["reused_count"] == 2


def test_artifacts_outlast_a_run_of_another_plan(project):
    project.run([KEPT])
    shutil.rmtree(project / "dist")
    project.run(["true"])
    project.run([KEPT], *RESUME)
    assert (runs(project), (project / "dist/app").read_text()) == (1, "built\n")


@pytest.mark.parametrize(
    "damage", [lambda path: path.unlink(), lambda path: path.write_text("other")]
)
def test_a_job_runs_again_if_its_stored_artifact_is_damaged(project, damage):
    damage(project.run([KEPT]).directory / "artifacts/dist/app")
    shutil.rmtree(project / "dist")
    ran = project.run([KEPT], *RESUME)
    assert runs(project) == 2
    assert "reused 0 of 1" in ran.stderr
    assert "its artifacts cannot come back" in ran.stderr


@pytest.mark.parametrize("prefix", ["", "\\0"])
def test_a_job_runs_again_if_an_artifact_was_masked_or_left_out(project, prefix):
    project.env["API_TOKEN"] = "secret-value-9f3a7c"
    plan = [KEPT | {"run": f'{BUILD}; printf "{prefix}$API_TOKEN" > dist/config'}]
    for _ in range(2):
        project.run(plan, *RESUME)
        assert "secret-value" in (project / "dist/config").read_text()
        shutil.rmtree(project / "dist")
    assert runs(project) == 2


def test_reuse_never_replaces_a_file_that_was_edited(project):
    project.write(".gitignore", "dist")
    plan = [KEPT | {"run": f"if [ -e dist/app ]; then echo again >> ../runs; else {BUILD}; fi"}]
    project.run(plan)
    project.write("dist/app", "edited")
    project.run(plan, *RESUME)
    assert (runs(project), (project / "dist/app").read_text()) == (2, "edited")


def test_an_artifact_does_not_come_back_through_a_link_that_leads_outside(project):
    project.write(".gitignore", "dist")
    plan = [KEPT | {"run": f"if [ -L dist ]; then echo again >> ../runs; else {BUILD}; fi"}]
    project.run(plan)
    shutil.rmtree(project / "dist")
    (project / "../outside").mkdir()
    (project / "dist").symlink_to("../outside")
    project.run(plan, *RESUME)
    assert (runs(project), list((project / "../outside").iterdir())) == (2, [])


@pytest.mark.parametrize("first", [JOB, KEPT | {"artifacts": "other"}, KEPT | {"reuse": False}])
def test_a_job_runs_again_if_these_artifacts_were_not_kept_for_it(project, first):
    project.run([first])
    shutil.rmtree(project / "dist")
    project.run([KEPT], *RESUME)
    assert runs(project) == 2


def test_items_that_moved_get_their_own_files_in_a_large_directory(project):
    step = {"run": "mkdir -p dist; echo {{ item }} > dist/{{ item }}", "max_parallel": 1}
    plan = [KEPT | step | {"for_each": list(range(110))}]
    project.run(plan)
    shutil.rmtree(project / "dist")
    plan[0]["for_each"] = [109, 3]
    assert project.run(plan, *RESUME).results["reused_count"] == 2
    assert sorted(path.name for path in (project / "dist").iterdir()) == ["109", "3"]


def test_a_dry_run_brings_nothing_back(project):
    project.run([KEPT])
    shutil.rmtree(project / "dist")
    assert project.run([KEPT], *RESUME, "--dry-run").code == 0
    assert not (project / "dist").exists()


STEPS = ["echo one", "echo two", {"run": "echo three", "reuse": False}]


@pytest.mark.parametrize(
    ("plan", "arguments"),
    [
        ({"defaults": {"reuse": True}, "steps": STEPS}, ()),
        ({"defaults": {"reuse": True}, "steps": [{"plan": {"steps": STEPS}}]}, ()),
        (["echo zero", {"plan": {"defaults": {"reuse": True}, "steps": STEPS}}], ()),
        (STEPS, ("--set", "defaults.reuse=true")),
        (STEPS, ("--profile", "../profile.yml")),
    ],
)
def test_jobs_inherit_reuse_from_defaults(project, plan, arguments):
    project.write("../profile.yml", {"defaults": {"reuse": True}})
    project.run(plan, *arguments)
    assert project.run(plan, *arguments, *RESUME).results["reused_count"] == 2


def test_a_job_with_cache_is_left_to_the_cache(project):
    project.write(".gitignore", "dist")
    step = {"run": BUILD, "cache": {"inputs": [".gitignore"], "outputs": ["dist"]}}
    for _ in range(2):
        ran = project.run({"defaults": {"reuse": True}, "steps": [step]}, *RESUME)
        shutil.rmtree(project / "dist")
    assert (ran.only["cached"], "reused" in ran.only) == (True, False)
