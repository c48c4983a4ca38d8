"""The user's files and earlier builds among a job's outputs, and by-products among its inputs."""

import os
import shutil
import sys

import pytest

from tests.support.caching import INCREMENTAL, entries, executed, job

DOCS = [job("mkdir -p docs; cp src/a docs/api.md", outputs="docs")]


@pytest.fixture(autouse=True)
def _sources(project):
    project.write("src/a", "one\n")


@pytest.mark.parametrize("options", [[], ["--no-cache"]])
def test_a_miss_keeps_a_draft_and_an_uncommitted_edit(project, options):
    project.write("docs/guide.md", "committed")
    project.commit()
    mine = [project.write(f"docs/{name}.md", "mine") for name in ("guide", "draft")]
    ran = project.run(DOCS, *options)
    assert ([path.read_text() for path in mine], entries(project)) == (["mine", "mine"], [])
    assert ("it did not write docs/draft.md, docs/guide.md" in ran.stderr) == (not options)


@pytest.mark.parametrize("where", ["git", "no git", "ignored workspace"])
def test_a_hit_that_would_remove_a_draft_is_a_miss(project, where):
    if where == "git":
        project.commit()
    elif where == "ignored workspace":
        project.write("../.gitignore", "work\n")
        project.git("init", "-q", "..")
    project.run(DOCS)
    draft = project.write("docs/draft.md", "mine")
    assert project.run(DOCS)["a"]["cache_miss"] == "a hit would lose docs/draft.md"
    assert draft.read_text() == "mine"


def test_a_hit_does_not_remove_a_committed_file_that_no_entry_has(project):
    project.run(DOCS)
    guide = project.write("docs/guide.md", "mine")
    project.commit()
    assert (executed(project.run(DOCS)), guide.exists()) == (["a"], True)


@pytest.mark.parametrize(
    ("commands", "is_hit"),
    [
        ([["add", "docs"], ["commit", "-m", "edit"]], True),
        ([], False),
        ([["add", "docs"]], False),
        ([["update-index", "--skip-worktree", "docs/api.md"]], False),
    ],
)
def test_a_hit_replaces_an_edit_only_if_it_is_committed(project, commands, is_hit):
    project.run(DOCS)
    project.commit()
    project.write("docs/api.md", "edited")
    for command in commands:
        project.git(*command)
    assert project.run(DOCS)["a"].get("cached", False) == is_hit


def test_a_hit_replaces_what_the_last_entry_recorded(project):
    plan = [job("rm -rf docs; mkdir docs; touch docs/$(cat src/a)", outputs="docs")]
    hits = []
    for name in "xyxyx":
        project.write("src/a", name)
        hits.append(project.run(plan)["a"].get("cached", False))
        assert os.listdir(project / "docs") == [name]
    assert hits == [False, False, True, True, True]


def test_a_job_is_stored_once_the_users_files_are_excluded(project):
    draft = project.write("docs/draft.md", "mine")
    plan = [DOCS[0] | {"cache": {"inputs": "src", "outputs": ["docs", "!docs/draft.md"]}}]
    project.run(plan)
    assert (executed(project.run(plan)), draft.exists()) == ([], True)


def test_a_job_after_a_partial_build_is_cached_by_what_was_built(project):
    project.write("docs/draft.md", "1")
    plan = [*DOCS, {**job("true", outputs=[]), "id": "b"}]
    project.run(plan)
    assert executed(project.run(plan)) == ["a"]
    project.write("docs/draft.md", "2")
    assert executed(project.run(plan)) == ["a", "b"]


def built(project):
    return {path.name: path.read_text() for path in (project / "dist").iterdir()}


@pytest.fixture
def incremental(project):
    project.write("src/b", "b")
    project.write("build.sh", INCREMENTAL)
    project.write(".gitignore", "dist\nstate\n*.tsbuildinfo\n")
    project.commit()
    return lambda state: [job("sh build.sh", env={"STATE": state})]


@pytest.mark.parametrize("state", ["state", "dist/state", "tsconfig.tsbuildinfo"])
def test_a_hit_never_misleads_a_tool_that_remembers_its_last_build(project, incremental, state):
    for text in "12121":
        project.write("src/a", text)
        assert project.run(incremental(state)).code == 0
        assert (built(project)["a"], built(project)["b"]) == (text, "b")
    assert len(entries(project)) == 1


def test_half_a_build_from_tscs_build_info_is_not_stored(project, incremental):
    plan = incremental("tsconfig.tsbuildinfo")
    project.run(plan)
    shutil.rmtree(project / "dist")
    project.write("src/a", "2")
    assert "it was an incremental build, from tsconfig.tsbuildinfo" in project.run(plan).stderr
    (project / "tsconfig.tsbuildinfo").unlink()
    assert (executed(project.run(plan)), built(project)) == (["a"], {"a": "2", "b": "b"})


def test_pytest_is_stored_and_is_a_hit_beside_its_bytecode(project):
    project.write("tests/test_a.py", "import value\ndef test_a(): assert value.A")
    script = f"PYTHONPATH=src {sys.executable} -m pytest -q -p no:cacheprovider tests"
    plan = [job(script, ["src", "tests"], [])]
    for number in (1, 22):
        project.write("src/value.py", f"A = {number}")
        assert [executed(project.run(plan)) for _ in range(2)] == [["a"], []]
    assert (project / "tests/__pycache__").is_dir()


WRITES_CACHE = "mkdir -p src/.tool/v; echo $$ >> src/.tool/v/state; grep -qv bad src/a"


def test_an_ignored_file_that_the_job_creates_is_no_input(project):
    project.write(".gitignore", ".tool\n")
    project.commit()
    plan = [job(WRITES_CACHE, outputs=[])]
    project.write("src/a", "bad")
    assert project.run(plan).code == 1
    for text in "12":
        project.write("src/a", text)
        assert [executed(project.run(plan)) for _ in range(2)] == [["a"], []]
    shutil.rmtree(project / "src/.tool")
    assert executed(project.run(plan)) == []


def test_it_is_an_input_once_somebody_else_has_changed_it(project):
    project.write(".gitignore", "*.local\n")
    project.commit()
    plan = [job("cd src; for n in 1; do test -e $n.local || cp a $n.local; done", outputs=[])]
    project.run(plan)
    project.write("src/1.local", "edited")
    assert project.run(plan)["a"]["cache_miss"] == "src/1.local is new"


@pytest.mark.parametrize(("ignored", "exists"), [("other", False), (".tool", True)])
def test_any_other_change_among_the_inputs_prevents_storing(project, ignored, exists):
    project.write(".gitignore", ignored)
    project.commit()
    if exists:
        project.write("src/.tool/v/state", "mine")
    ran = project.run([job(WRITES_CACHE, outputs=[])])
    assert ('add "!src/.tool/v/state" to `inputs`' in ran.stderr, entries(project)) == (True, [])
