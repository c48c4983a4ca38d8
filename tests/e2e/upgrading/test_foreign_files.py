"""An output directory in which one of our names holds a file of the user's."""

import pytest

PLAN = [{"id": "build", "run": "echo built"}]
MINE = '{"version": 1, "run_id": "7", "accuracy": 0.9}'


@pytest.mark.parametrize(
    "name",
    ["results.json", "previous-results.json", "turn-log.jsonl", "timeline.html", "logs/build.log"],
)
def test_the_directory_is_refused_until_the_file_is_moved(project, name):
    mine = project.write(name, MINE)
    ran = project.run(PLAN, "--output-dir", ".")
    assert (ran.code, "was not written by ci-parallel" in ran.stderr) == (2, True)
    assert mine.read_text() == MINE
    mine.rename(project / "mine")
    assert [project.run(PLAN, "--output-dir", ".").code for _ in range(2)] == [0, 0]


def test_a_file_that_replaced_the_results_of_a_run_is_kept(project):
    project.run(PLAN, "--output-dir", ".")
    mine = project.write("results.json", MINE)
    assert (project.run(PLAN, "--output-dir", ".").code, mine.read_text()) == (2, MINE)


def test_long_carried_answers_are_ours(project):
    plan = {
        "runners": {"agent": {"type": "command", "command": ["cat"]}},
        "steps": [{"prompt": "word " * 20_000, "reuse": True}],
    }
    assert [project.run(plan).code for _ in range(3)] == [0, 0, 0]
    assert (project / "ci-parallel-results/carried.jsonl").exists()
