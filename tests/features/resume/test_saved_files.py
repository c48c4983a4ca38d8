"""`save_to` loses neither another item's response nor a person's correction."""

import pytest

from tests.support.server import echo

HERE = ["--resume", "ci-parallel-results"]


def saving(text, **keys):
    return {"run": f"echo {text}", "save_to": "out.txt", **keys}


@pytest.mark.parametrize(
    ("step", "first"),
    [
        (saving("{{ item }}", for_each=["a", "b"]), "s[0]"),
        ({"for_each": ["a", "b"], "steps": [saving("{{ item }}", id="x")]}, "s[0]/x"),
        ({"for_each": ["a", "b"], "rounds": 2, **saving("{{ item }}")}, "s[0]@0"),
        ({"parallel": [saving("a", id="x"), saving("b", save_to="./sub/../out.txt")]}, "s/x"),
    ],
)
def test_the_second_of_two_items_or_branches_fails_and_names_the_first(project, step, first):
    ran = project.run([{"id": "s", "max_parallel": 1, **step}])
    assert ran.error.startswith(
        f"OUTPUT_ERROR: save_to: {first} has already saved other content to"
    )
    assert (project / "out.txt").read_text() == "a\n"


@pytest.mark.parametrize(
    "steps",
    [
        [saving("b", for_each=[1, 2])],
        [saving("a"), saving("b")],
        [saving("a", for_each=[1]), saving("b", for_each=[1])],
        [{"parallel": [saving("a", id="x"), saving("b", depends_on=["x"])]}],
        [{"steps": [saving("a"), {"run": "echo b"}], "save_to": "out.txt"}],
        [saving("{{ 'ab'[round.index] }}", rounds={"max": 2, "until": "round.index == 1"})],
    ],
    ids=[
        "the same content",
        "a list",
        "two loops",
        "depends_on",
        "a group and its member",
        "rounds",
    ],
)
def test_a_later_step_may_replace_the_file(project, steps):
    assert (project.run(steps).code, (project / "out.txt").read_text()) == (0, "b\n")


@pytest.fixture
def translate(project, serve):
    server = serve(echo)

    def run(*options, prompt="{{ item }}", before=(), as_group=False):
        ask = (
            {"steps": [{"prompt": prompt}, {"assert": "true"}]} if as_group else {"prompt": prompt}
        )
        step = {"for_each": ["a", "b"], "save_to": "fr/{{ item }}", **ask}
        ai = {"type": "openai", "url": server.url, "model": "m"}
        ran = project.run({"runners": {"ai": ai}, "steps": [*before, step]}, *options)
        assert ran.code == 0, ran
        return ran

    return run


def pages(project):
    return [(project / f"fr/{name}").read_text() for name in "ab"]


@pytest.mark.parametrize("as_group", [False, True])
def test_a_correction_outlasts_every_resume(project, translate, as_group):
    translate(as_group=as_group)
    project.write("fr/a", "corrected")
    project.run([{"run": "true"}])
    for _ in range(2):
        ran = translate(*HERE, as_group=as_group)
        assert pages(project) == ["corrected", "re: b"]
        assert "kept 1 file that changed after the reused answer was saved: fr/a" in ran.stderr
    (project / "fr/a").unlink()
    assert "kept" not in translate(*HERE, as_group=as_group).stderr
    assert pages(project) == ["re: a", "re: b"]


def test_it_is_also_kept_when_resuming_into_another_directory(project, translate):
    translate()
    project.write("fr/a", "corrected")
    translate(*HERE, "--output-dir", "other")
    translate("--resume", "other", "--output-dir", "other")
    assert pages(project) == ["corrected", "re: b"]


def test_a_new_answer_replaces_it_and_a_copy_is_kept(project, translate):
    translate()
    project.write("fr/a", "corrected")
    ran = translate(*HERE, prompt="new {{ item }}")
    assert pages(project) == ["re: new a", "re: new b"]
    assert "replaced 1 file that it had not written: fr/a" in ran.stderr
    project.write("fr/a", "corrected again")
    translate(*HERE, prompt="newer {{ item }}")
    copies = {path.name: path.read_text() for path in (ran.directory / "replaced/fr").iterdir()}
    assert copies == {"a": "corrected", "a.2": "corrected again"}


def test_so_does_an_older_answer_when_the_source_goes_back(project, translate):
    translate()
    translate(*HERE, prompt="new {{ item }}")
    project.write("fr/a", "corrected")
    translate(*HERE, prompt="new {{ item }}")
    assert pages(project) == ["corrected", "re: new b"]
    ran = translate(*HERE)
    assert pages(project) == ["re: a", "re: b"]
    assert (ran.directory / "replaced/fr/a").read_text() == "corrected"
    project.write("fr/a", "corrected again")
    translate(*HERE)
    assert pages(project) == ["corrected again", "re: b"]


def test_a_correction_that_comes_back_with_its_source_is_kept(project, translate):
    translate()
    project.write("fr/a", "corrected")
    translate(*HERE, prompt="new {{ item }}")
    for text in ("corrected", "corrected again"):
        project.write("fr/a", text)
        translate(*HERE)
        assert pages(project) == [text, "re: b"]


def test_with_no_earlier_run_a_copy_of_any_other_file_is_kept(project, translate):
    project.write("fr/a", "corrected")
    project.write("fr/b", "re: b")
    ran = translate(*HERE)
    assert "replaced 1 file that it had not written: fr/a" in ran.stderr
    assert (ran.directory / "replaced/fr/a").read_text() == "corrected"


def test_a_correction_outlasts_a_draft_and_its_revision(project, translate):
    before = [{"prompt": "draft", "save_to": "fr/a"}]
    translate(before=before)
    project.write("fr/a", "corrected")
    for _ in range(2):
        translate(*HERE, before=before)
        assert pages(project) == ["corrected", "re: b"]


def test_the_old_file_of_a_new_checkout_is_no_correction(project, translate):
    for _ in range(2):
        project.write("fr/a", "outdated")
        translate(*HERE)
        assert pages(project) == ["re: a", "re: b"]


def test_nor_is_another_stored_answer_or_what_an_earlier_step_writes(project, translate):
    translate()
    translate(*HERE, prompt="new {{ item }}")
    translate(*HERE)
    assert pages(project) == ["re: a", "re: b"]
    before = [{"run": "echo pending > fr/a"}]
    translate(before=before)
    translate(*HERE, before=before)
    assert pages(project) == ["re: a", "re: b"]
