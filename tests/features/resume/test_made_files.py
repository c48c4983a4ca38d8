"""A reused command never stands for a run on other files that the plan made, though ignored."""

import pytest

HERE = ["--resume", "ci-parallel-results"]
SAVES = {"run": "cat ../upstream", "save_to": "out/v", "reuse": False}
WRITES = {"run": "mkdir -p out; cat ../upstream > out/v", "reuse": False}


@pytest.fixture
def repo(project):
    project.write(".gitignore", "out\n")
    project.write("check.sh", "grep good out/v")
    project.commit()
    return project


def run(repo, steps, upstream="good"):
    (repo.path.parent / "upstream").write_text(upstream)
    return repo.run({"defaults": {"reuse": True}, "steps": steps}, *HERE)


@pytest.mark.parametrize(
    "steps",
    [
        [SAVES, "grep good out/v"],
        [SAVES, "sh check.sh"],
        [SAVES, {"for_each": ["a"], "run": "sh check.sh"}],
        [{"for_each": ["a"], "steps": [SAVES, "sh check.sh"]}],
        [{"for_each": ["a"], "steps": [WRITES, "grep good out/v"]}],
        [WRITES, "grep good out/v"],
        [WRITES, "grep -r good out"],
        [WRITES, "grep good out/*"],
        [WRITES, "cd out && grep good v"],
        [WRITES, 'for f in v; do grep good "$PWD/out/$f"; done'],
        [WRITES, {"run": "grep good v", "working_directory": "out"}],
        [WRITES, {"run": "grep good $FILE", "env": {"FILE": "out/v"}}],
    ],
)
def test_a_command_is_reused_only_while_the_file_is_the_same(repo, steps):
    assert run(repo, steps).code == 0
    assert run(repo, steps).results["reused_count"] == 1
    assert run(repo, steps, "bad").code == 1


def test_a_file_still_counts_when_the_step_that_wrote_it_is_reused(repo):
    steps = [WRITES | {"reuse": True}, "grep good out/v"]
    run(repo, steps)
    assert [run(repo, steps).results["reused_count"] for _ in range(2)] == [2, 2]
    repo.write("out/v", "bad")
    assert run(repo, steps).code == 1


def test_the_outputs_of_the_command_and_of_later_steps_do_not_count(repo):
    repo.write("out/a", "from before the first run")
    script = "ls out; echo $$ | tee out/{{ item }}"
    loop = {"for_each": list("abc"), "max_parallel": 1, "run": script}
    later = {"run": "echo $$ > out/log", "reuse": False}
    steps = [WRITES, loop | {"artifacts": "out/{{ item }}"}, later]
    run(repo, steps)
    assert [run(repo, steps).results["reused_count"] for _ in range(2)] == [3, 3]


def test_installed_packages_do_not_count(repo):
    files = "out/env/pyvenv.cfg out/env/tool out/node_modules/a out/cache/CACHEDIR.TAG"
    install = f"mkdir -p out/env out/node_modules out/cache; echo $$ | tee {files}"
    steps = [{"run": install, "reuse": False}, "ls out out/env/tool"]
    run(repo, steps)
    assert run(repo, steps).results["reused_count"] == 1
