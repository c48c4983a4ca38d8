"""A loop over `parts`, and the text that it joins."""

import re
import shutil

import pytest

from tests.support.project import ROOT
from tests.support.server import completion, status

TEXT = "---\ntitle: A\n---\n\n" + "".join(
    f"## Section {name}\n\n{name * 40}\n\n- item\n    - {name * 50}\n    - {name * 60}\n\n\n"
    for name in "abcd"
)
PARTS = {"parts": {"file": "in.md", "max_chars": 100}}
TRANSLATE = {"id": "t", "for_each": PARTS, "model": "ollama/m", "prompt": "{{ item }}"}


@pytest.fixture
def model(serve, project):
    """It echoes as models do: without the white space at either end."""
    server = serve(lambda seen: completion(seen.prompt.strip()))
    project.env["OLLAMA_HOST"] = server.url
    project.write("in.md", TEXT.encode())
    return server


@pytest.mark.parametrize(
    "content",
    [
        TEXT,
        "\ufeff" + TEXT.replace("\n", "\r\n"),
        TEXT.replace("\n", "\r\n", 9).rstrip(),
        TEXT.replace("\n", "\r"),
        "  {{ not a template }} $HOME\n",
        " \n",
        "",
    ],
    ids=range(7),
)
@pytest.mark.parametrize(
    "job", [TRANSLATE, {"for_each": PARTS, "stdin": "{{ item }}", "run": "cat"}]
)
def test_echoed_parts_give_the_original_bytes(project, model, job, content):
    project.write("in.md", content.encode())
    ran = project.run([{**job, "save_to": "out.md", "artifacts": "out.md"}])
    assert (ran.code, ran.only["response"]) == (0, content)
    assert (project / "out.md").read_bytes() == content.encode()
    assert (ran.directory / "artifacts/out.md").read_bytes() == content.encode()


def test_a_fence_that_a_model_puts_around_its_reply_is_removed(project, serve):
    text = f"{TEXT}```\n{'code ' * 30}\n```\n"
    project.write("in.md", text)

    def fence(seen):
        is_code = seen.prompt.startswith("```")
        return completion(seen.prompt if is_code else f"```markdown\n{seen.prompt.strip()}\n```")

    project.env["OLLAMA_HOST"] = serve(fence).url
    assert project.run([TRANSLATE]).only["response"] == text


def test_a_save_to_that_reads_the_item_is_for_each_part(project, model):
    assert project.run([{**TRANSLATE, "save_to": "out/{{ loop.index }}"}]).code == 0
    assert len(list((project / "out").iterdir())) == len(model.seen) > 4


def test_a_failed_part_leaves_no_file_and_resume_asks_only_for_it(project, model):
    echo = model.handler
    model.handler = lambda seen: status(400) if "Section c" in seen.prompt else echo(seen)
    plan = [{"save_to": "out.md", "steps": [{**TRANSLATE, "tolerate": 1}]}]
    ran = project.run(plan)
    assert (ran.only["response"], (project / "out.md").exists()) == (None, False)
    assert "has no response, so out.md is not written" in ran.stderr
    model.handler = echo
    model.seen.clear()
    project.write(
        "in.md", TEXT.replace("## Section b", f"## New\n\n{'n' * 80}\n\n## Section b").encode()
    )
    assert project.run(plan, "--resume", "ci-parallel-results").code == 0
    assert (project / "out.md").read_bytes() == (project / "in.md").read_bytes()
    assert sorted(re.search("New|Section c", seen.prompt)[0] for seen in model.seen) == [
        "New",
        "Section c",
    ]


def test_a_skipped_part_leaves_no_response_to_read(project, model):
    ran = project.run(
        [{**TRANSLATE, "if": "loop.index > 0"}, {"run": "echo {{ step.t.response }}"}]
    )
    assert "t has no response: one of its parts gave none" in ran.error


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_merge_joins_the_parts_of_the_shards(project, model, is_nested):
    loop = {"id": "t", "for_each": [1], "steps": [TRANSLATE]} if is_nested else TRANSLATE
    text = "{{ step.t.results[0].response }}" if is_nested else "{{ step.t.response }}"
    project.write("plan.yml", [{**loop, "shard": True}, {"stdin": text, "run": "cmp - in.md"}])
    for number in (1, 2):
        project.cli("run", "plan.yml", "--shard", f"{number}/2", "--output-dir", f"shards/{number}")
    assert project.cli("merge", "plan.yml", "shards").code == 0


def test_a_dry_run_counts_the_prompts_for_the_manual(project, model):
    shutil.copytree(ROOT / "docs", project / "docs")
    parts = {"parts": {"file": "{{ page }}", "max_chars": 6000}}
    inner = {**TRANSLATE, "for_each": parts}
    pages = {"for_each": {"glob": "docs/*.md"}, "as": "page", "save_to": "fr/{{ page }}"}
    plan = [{**pages, "steps": [inner]}]
    estimate = project.run(plan, "--dry-run").stdout
    assert (model.seen, (project / "fr").exists()) == ([], False)
    assert project.run(plan).code == 0
    assert f"\n{len(model.seen)} prompts to send, 0 reused" in estimate
    for page in (project / "docs").glob("*.md"):
        assert (project / "fr/docs" / page.name).read_bytes() == page.read_bytes()


def test_a_text_is_markdown_and_a_file_only_by_its_name(project):
    fence = "```\n" + "line of code\n" * 20 + "```"
    project.write("build.log", fence)
    sources = [{"text": fence}, {"file": "build.log"}]
    ran = project.run(
        [{"for_each": {"parts": {**source, "max_chars": 100}}, "run": "true"} for source in sources]
    )
    assert (len(ran["step_1"]["results"]), len(ran["step_2"]["results"]) > 2) == (1, True)


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "cannot read 'in.md'"), ("café".encode("latin-1"), "line 1 is not UTF-8")],
)
def test_a_file_that_cannot_be_read_fails_the_loop(project, content, message):
    if content:
        project.write("in.md", content)
    assert message in project.run([{"for_each": {"parts": "in.md"}, "run": "true"}]).error


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"batch": 2}, "raise `max_chars` instead"),
        ({"first": 1}, "`parts` cannot work with `first`"),
        ({"for_each": {"parts": {"file": "a", "text": "b"}}}, "either a `file` or a `text`"),
        ({"for_each": {"parts": {"max_chars": 200}}}, "either a `file` or a `text`"),
    ],
)
def test_what_cannot_work_is_rejected(project, keys, message):
    ran = project.run([{**TRANSLATE, **keys}])
    assert (ran.code, message in ran.stderr) == (2, True)
