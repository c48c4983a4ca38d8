"""What a script reads without naming the file, and what must not keep it from being a hit."""

import pytest

from tests.support.caching import executed, job

TAG = "mkdir -p .tool; touch .tool/CACHEDIR.TAG; echo $$ > .tool/state"


def is_hit(project, step):
    ran = project.run([step])
    assert ran.code == 0
    return not executed(ran)


@pytest.mark.parametrize(
    ("script", "changed", "counts"),
    [
        ("ls tests", "tests/deep/new", True),
        ("ls tests/*.py", "tests/new.py", True),
        ("cd packages/a && ls tests", "packages/a/tests/new", True),
        (": make test", "Makefile", True),
        ("cd packages/a; : npm run build", "package.json", True),
        ("ls tests", "tests/ignored", False),
        ("ls tests", "tests/node_modules/a", False),
        ("cd packages/a && ls .", "packages/a/new", False),
        ("ls .", "new", False),
        ("mkdir -p reports; cp src/a reports; echo see reports", "reports/other", False),
    ],
)
def test_a_change_outside_the_inputs(project, script, changed, counts):
    for name in ("src/a", "tests/a.py", "packages/a/tests/a", "Makefile", "package.json"):
        project.write(name, "1")
    project.write(".gitignore", "ignored\n")
    project.commit()
    step = job(script, outputs=[])
    assert [is_hit(project, step), is_hit(project, step)] == [False, True]
    project.write(changed, "2")
    assert is_hit(project, step) is not counts


def test_what_the_job_writes_into_a_named_directory_is_no_input(project):
    project.write("src/a", "1")
    project.write("tests/a", "1")
    step = job("ls tests; echo $$ > tests/report", outputs=[])
    assert [is_hit(project, step), is_hit(project, step)] == [False, True]


def test_a_tagged_cache_is_no_input_unless_it_is_named(project):
    project.write(".tool/CACHEDIR.TAG", "")
    project.write(".tool/state", "0")
    step = job(TAG, inputs=".", outputs=[])
    assert [is_hit(project, step), is_hit(project, step)] == [False, True]
    named = job("true", inputs=".tool", outputs=[])
    project.run([named])
    project.write(".tool/state", "1")
    assert not is_hit(project, named)


def test_a_hit_removes_no_ignored_file_that_it_never_recorded(project):
    project.write("src/a", "1")
    project.write(".gitignore", "dist\n")
    project.commit()
    project.run([job()])
    notes = project.write("dist/notes.txt", "mine")
    assert "a hit would lose dist/notes.txt" in project.run([job()]).stderr
    assert notes.read_text() == "mine"


def test_a_miss_is_not_explained_by_the_step_of_another_plan(project):
    project.write("src/a", "1")
    for name in ("first", "second"):
        project.write(f"{name}.yml", {"steps": [job(f"echo {name}", outputs=[])]})
        ran = project.cli("run", f"{name}.yml")
        assert (ran.code, "cache miss" in ran.stderr) == (0, False)


@pytest.mark.parametrize("script", ["cat target/release/*", "ls target/release"])
def test_what_a_script_names_in_a_tagged_cache_counts_though_inputs_cover_it(project, script):
    project.write("target/CACHEDIR.TAG", "")
    project.write("target/release/tool", "1")
    step = job(script, inputs=".", outputs=[])
    assert [is_hit(project, step), is_hit(project, step)] == [False, True]
    project.write("target/release/tool", "2")
    assert not is_hit(project, step)


@pytest.mark.parametrize(
    ("script", "counts"),
    [
        ("p=$1; true", False),
        ("for p in 1; do :; done", False),
        ('a="x y" p=1; export p=2; : ${p} "${p:-1}" $p', False),
        ("echo 1 | while IFS= read -r p; do :; done", False),
        ("DIR=p", True),
        ("p=p", True),
        ('p="$(ls p)"', True),
        ("p=1 ls p", True),
        ("for p in p; do :; done", True),
        (": p=elsewhere", True),
    ],
)
def test_the_name_of_a_shell_variable_is_no_path(project, script, counts):
    project.write("p/a/src/f", "1")
    project.write("p/b/src/f", "1")
    project.write("build.sh", f"#!/bin/sh\n{script}\n").chmod(0o755)
    step = job("./build.sh a", inputs="p/a/src", outputs=[])
    project.run([step])
    project.write("p/b/src/f", "2")
    assert is_hit(project, step) is not counts


def test_a_file_that_has_only_left_the_key_is_not_called_gone(project):
    project.write("src/a", "1")
    project.write("src/b", "1")
    project.run([job("true", outputs=[])])
    ran = project.run([job("true", inputs="src/a", outputs=[])])
    assert ran.only["cache_miss"] == "src/b no longer counts"
