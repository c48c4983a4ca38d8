"""`cache` deleted a job's outputs before it ran, and left inherited variables out of its key."""

from tests.support.caching import executed, job


def test_a_script_that_needs_its_outputs_gone_is_told_to_remove_them(project):
    script = "mkdir dist; cp src/a dist"
    project.write("src/a", "1")
    assert project.run([job(script)]).code == 0
    project.write("src/a", "2")
    assert "does not delete `outputs` before the job, so have the script remove them" in (
        project.run([job(script)]).error
    )
    plan = [job(f"rm -rf dist; {script}")]
    assert (project.run(plan).code, executed(project.run(plan))) == (0, [])


def test_a_variable_that_differs_in_each_run_is_named_and_can_be_left_out(project):
    project.write("src/a", "1")
    project.run([job()], env={"BUILD_NUMBER": "1"})
    ran = project.run([job()], env={"BUILD_NUMBER": "2"})
    assert "cache miss: the variable BUILD_NUMBER changed" in ran.stderr
    plan = [job(variables=["!BUILD_NUMBER"])]
    project.run(plan, env={"BUILD_NUMBER": "3"})
    assert executed(project.run(plan, env={"BUILD_NUMBER": "4"})) == []
