"""Names that are one file where case is ignored, as on macOS."""

import json
import os

import pytest

from ci_parallel.store.artifact_index import read_index


def test_ids_that_differ_only_in_case_are_rejected_until_one_is_renamed(project):
    first = {"id": "build", "run": "echo 1"}
    ran = project.run([first, {"id": "Build", "run": "echo 2"}])
    assert (ran.code, "differs only in case from 'build'" in ran.stderr) == (2, True)
    assert "rename one" in ran.stderr
    assert project.run([first, {"id": "Build-2", "run": "echo 2"}]).code == 0


@pytest.mark.parametrize("name", [".GIT", ".Git", ".g\u200cit"])
@pytest.mark.parametrize("key", ["save_to", "artifacts", "cache", "worktree"])
def test_gits_directory_is_guarded_in_any_spelling(project, key, name):
    def run(path):
        settings = {"cache": {"inputs": "plan.yml", "outputs": path}, "worktree": {"copy": [path]}}
        return project.run([{"run": "mkdir -p out; touch out/x", key: settings.get(key, path)}])

    project.commit()
    ran = run(f"{name}/x")
    assert (ran.code > 0, (project / name / "x").exists()) == (True, False)
    assert "git's own" in ran.stderr or "workspace" in ran.stderr
    assert run("out/x").code == 0


def test_a_shard_cannot_bring_a_file_into_gits_directory(project):
    project.write("a.txt", "a")
    directory = project.run([{"run": "true", "artifacts": "a.txt"}]).directory
    index = directory / "artifacts.jsonl"
    with index.open("a") as file:
        print(json.dumps({"path": ".GIT/config", "mode": 0o644, "sha256": "0" * 64}), file=file)
    assert list(read_index(directory)) == ["a.txt"]


def test_two_spellings_of_a_save_to_clash_only_where_they_are_one_file(project):
    ignores_case = os.path.exists(project.write("probe", "").with_name("PROBE"))
    loop = {"for_each": ["a", "A"], "run": "echo {{ item }}", "save_to": "{{ item }}.txt"}
    assert project.run([loop]).code == (1 if ignores_case else 0)
    if not ignores_case:
        # A second name for the first file stands in for such a file system.
        loop |= {
            "max_parallel": 1,
            "run": "echo {{ item }}; [ {{ item }} = a ] || ln -f a.txt A.txt",
        }
        assert "has already saved other content" in project.run([loop]).error
