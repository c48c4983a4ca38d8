"""A model and the real ruff on a pull request whose base has moved, checked out as GitHub does."""

import json
import re
import sys
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.project import ROOT, Project
from tests.support.pull_request import PullRequest, finding
from tests.support.server import Server, completion, status

EXAMPLE = yaml.safe_load((ROOT / "examples/review-pull-request.yml").read_text())
BODY = "".join(f"value_{number} = {number}\n" for number in range(30))
OLD = f"import os\n\n{BODY}"
# At the head, these are lines 13 and 25.
NEW = OLD.replace("value_10 = 10\n", "import json\n").replace("= 22\n", "= 22 / 0\n")
REAL, DROPPED = finding(25, "divides by zero", "error", suggestion="x = 1"), finding(13, "a guess")


def model(seen):
    if "response_format" not in seen.json:
        return completion(f"It has {seen.prompt.count('+')} additions.")
    line = re.search(r"(\d+) [ +]value_22", seen.prompt)
    real = [REAL | {"line": int(line[1])}] if line else []
    is_second_pass = "divides by zero" in seen.prompt
    return completion(json.dumps({"findings": real if is_second_pass else [*real, DROPPED]}))


class Change:
    def __init__(self, project, serve):
        self.project = project
        project.write(".gitignore", "plan.yml\n*.sarif\n.ruff_cache\n")
        project.write("ruff.toml", "lint.select = ['F']")
        project.write("app.py", OLD)
        project.write("old.py", "import sys\n")
        project.commit()
        project.git("branch", "work")
        project.write("app.py", f"import re\nimport abc\n{OLD}")
        project.commit()
        self.github = PullRequest(project)
        self.api, self.model = serve(self.github), serve(model)
        self.push({"app.py": NEW})

    def push(self, files):
        git = self.project.git
        git("checkout", "-q", "work")
        for name, text in files.items():
            self.project.write(name, text)
        self.github.push()
        git("checkout", "-q", "--detach", "main")
        git("merge", "-q", "--no-ff", "work", "-m", "merge")

    def run(self, *options, plan=EXAMPLE, **keys):
        *steps, last = plan["steps"]
        plan = {
            **plan,
            "steps": [*steps, {**last, "id": "all", "findings": last["findings"] | keys}],
        }
        env = self.github.environment(self.api.url) | {
            "OLLAMA_HOST": self.model.url,
            "PATH": f"{Path(sys.executable).parent}:{self.project.env['PATH']}",
        }
        self.project.env |= env
        return self.project.run(plan, "--set", "defaults.model=ollama/m", *options)


@pytest.fixture
def change(project, serve):
    return Change(project, serve)


def only_lint(script, **keys):
    lint = {"id": "lint", "run": script, "output_schema": "findings", **keys}
    return {"steps": [lint, {"findings": {"from": "lint", "fail_on": "error", "comment": True}}]}


def test_each_finding_is_on_its_line_of_the_head_and_a_second_push_repeats_nothing(change):
    summary = "{{ findings | length }} to fix"
    ran = change.run(summary=summary, sarif="out.sarif")
    assert ran.error == "FINDINGS: 2 errors, and `fail_on` is error"
    assert change.github.places == [("app.py", 13), ("app.py", 25)]
    lint, bug = (comment["body"] for comment in change.github.comments)
    assert lint.endswith("`json` imported but unused (F401)\n\n```suggestion\n```")
    assert bug.endswith("divides by zero\n\n```suggestion\nx = 1\n```")
    assert (ran["all"]["hidden"], "4 outside the change hidden" in ran.stderr) == (4, True)
    assert re.findall("a guess|`os`|`sys`|`abc`", change.github.text) == []
    results = json.loads((change.project / "out.sarif").read_text())["runs"][0]["results"]
    regions = [result["locations"][0]["physicalLocation"]["region"] for result in results]
    assert [region["startLine"] for region in regions] == [15, 27]

    change.push({"app.py": NEW.replace("value_5 = 5\n", "value_5 = 5\nimport csv\n")})
    change.run(summary=summary)
    assert change.github.places[2:] == [("app.py", 9)]
    (remark,) = change.github.remarks
    assert "3 to fix\n\nci-parallel: 3 errors; 4 outside the change hidden" in remark["body"]


@pytest.mark.parametrize(
    ("only", "places"),
    [
        ("changed-lines", [("app.py", 13)]),
        ("changed-files", [("app.py", 1)] * 3 + [("app.py", 13)]),
        ("all", [("app.py", 1)] * 3 + [("app.py", 13), ("old.py", 1)]),
    ],
)
def test_a_linter_alone_that_exits_with_1(change, only, places):
    ran = change.run(plan=only_lint("ruff check --output-format sarif"), only=only)
    assert (ran["lint"]["status"], ran["all"]["status"]) == ("completed", "failed")
    assert [(one["path"], one["line"]) for one in ran["all"]["output"]] == places
    of_base = [one for one in ran["all"]["output"] if "of the checkout" in one["message"]]
    assert [one["suggestion"] for one in of_base] == [None, None] * (only != "changed-lines")


def test_old_errors_alone_do_not_fail_and_a_misspelt_path_is_never_hidden(change):
    change.push({"app.py": OLD, "new.py": "x = 1\n"})
    lint = only_lint("ruff check --output-format sarif")
    assert change.run(plan=lint, only="changed-lines").code == 0
    printed = json.dumps({"findings": [finding(1, severity="error", path="src/new.py")]})
    assert change.run(plan=only_lint(["echo", printed]), only="changed-lines").code == 1


def test_a_file_that_the_base_has_renamed_keeps_its_findings(change):
    git = change.project.git
    git("checkout", "-q", "main")
    git("mv", "app.py", "moved.py")
    change.project.commit()
    change.push({})
    change.run(plan=only_lint("ruff check --output-format sarif"), only="changed-lines")
    assert change.github.places == [("app.py", 13)]


@pytest.mark.parametrize(
    ("source", "line"), [("cat {{ item.path }}", 13), ("echo {{ item.content }}", 13)]
)
def test_a_command_in_a_diff_has_the_lines_of_what_it_read(change, source, line):
    found = f"$({source} | grep -n json | cut -d: -f1)"
    script = (
        f"""echo '{{"findings": [{{"severity": "note", "message": "m", "line":' {found} '}}]}}'"""
    )
    change.run(plan=only_lint(script, for_each={"diff": True}))
    assert change.github.places == [("app.py", line)]


def test_a_merge_of_shards_knows_the_change(change):
    plan = only_lint(
        "ruff check {{ item.path }} --output-format sarif", for_each={"diff": True}, shard=True
    )
    for number in (1, 2):
        options = ("--shard", f"{number}/2", "--output-dir", f"../shards/{number}")
        change.run(*options, plan=plan, only="changed-lines")
    change.project.cli("merge", "plan.yml", "../shards", "--set", "defaults.model=ollama/m")
    assert change.github.places == [("app.py", 13)]


def test_a_merge_rejects_the_shards_of_an_earlier_push_on_the_same_checkout(change):
    plan = only_lint(["echo", '{"findings": []}'], for_each={"diff": True}, shard=True)
    change.project.git("checkout", "-q", "main")
    change.run("--shard", "1/1", "--output-dir", "../shard", plan=plan)
    change.push({"new.py": "x = nope\n"})
    change.project.git("checkout", "-q", "main")
    change.project.env |= change.github.environment(change.api.url)
    ran = change.project.cli("merge", "plan.yml", "../shard", "--set", "defaults.model=ollama/m")
    assert (ran.code, "ran on the pull request at" in ran.stderr) == (2, True)


def notebook(code):
    cell = {"cell_type": "code", "metadata": {}, "outputs": [], "source": [code]}
    return json.dumps(
        {"cells": [cell], "metadata": {}, "nbformat": 4, "nbformat_minor": 4}, indent=1
    )


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("n.ipynb", notebook("x = 1"), notebook("import os")),
        ("a.py", BODY.encode(), BODY.encode() + b"x = nope  # caf\xe9\n"),
        (
            "a.py",
            *(f"{start}:\n" + "  x = 1\n" * 5 + "except E:\n  pass\n" for start in ("try", "if 1")),
        ),
        (
            "a.py",
            *(f"# a\r# b\nx = 1\n{line}\nz = 3\n".encode() for line in ("y = 2", "import os")),
        ),
    ],
    ids=["notebook", "not UTF-8", "syntax error", "lone CR"],
)
def test_a_finding_whose_line_says_nothing_is_shown_with_no_suggestion(change, name, old, new):
    change.project.git("checkout", "-q", "main")
    change.project.write(name, old)
    change.project.commit()
    change.project.git("branch", "-f", "work")
    change.push({name: new})
    ran = change.run(plan=only_lint("ruff check --output-format sarif"), only="changed-lines")
    assert ran.code == 1
    assert {(one["path"], one["suggestion"]) for one in ran["all"]["output"]} == {(name, None)}


def test_a_finding_past_the_end_of_its_file_is_shown(change):
    printed = json.dumps({"findings": [finding(33, severity="error"), finding(32)]})
    plan = only_lint(["echo", printed], for_each={"diff": True}, stdin="{{ item.patch }}")
    assert [
        one["line"] for one in change.run(plan=plan, only="changed-lines")["all"]["output"]
    ] == [33]


def test_a_second_pass_that_a_clean_first_one_skips_leaves_nothing_unreviewed(change):
    find = {"id": "find", "run": ["echo", '{"findings": []}'], "output_schema": "findings"}
    verify = {**find, "id": "verify", "if": "step.find.output.findings"}
    files = {"id": "files", "for_each": {"diff": True}, "steps": [find, verify]}
    plan = {"steps": [files, {"findings": {"from": "files.verify", "fail_on": "note"}}]}
    ran = change.run(plan=plan)
    assert (ran.code, ran["all"]["not_reviewed"]) == (0, [])
    find["run"] = "exit 7"
    assert "failed: exited with code 7" in change.run(plan=plan)["all"]["not_reviewed"][0]["reason"]


def test_without_the_change_checked_out_no_file_of_the_base_passes_for_it(change):
    change.project.git("checkout", "-q", "main")
    ran = change.run()
    assert "lint was not reviewed: it read the checkout" in ran["all"]["error"]["message"]
    assert change.github.places == [("app.py", 25)]
    reads = only_lint("true", for_each={"diff": True}, stdin="{{ item.path | read }}")
    assert "write `item.content`" in change.run(plan=reads).error


def test_if_the_change_cannot_be_read_nothing_is_hidden(project):
    project.write("a.py", "import os\n")
    (lint, report) = only_lint(f"{sys.executable} -m ruff check --output-format sarif")["steps"]
    ran = project.run([lint, {"findings": report["findings"] | {"only": "changed-lines"}}])
    assert (ran.code, "every finding is shown" in ran.stderr) == (1, True)


# Whatever a change contains, each changed line is reviewed or excluded, or the run is red.

ENCODINGS = {
    "plain": str.encode,
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-be"),
    "a NUL": lambda text: text.encode() + b"#\0\n",
    "noise": lambda text: text.encode() + bytes(range(256)) * 9,
    "long": lambda text: text.replace("\n", " " * 700).encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
}
NAMES = ["a.py", "b.ps1", "d/c d.js", "gen/e.py", "skip/f.py", "g.sh"]
VERSIONS = st.none() | st.tuples(st.sampled_from(list(ENCODINGS)), st.sets(st.integers(0, 5)))
ATTRIBUTES = ["", "* linguist-generated", "* binary", "* -diff", "*.py export-ignore"]


@settings(max_examples=15)
@given(
    st.fixed_dictionaries(dict.fromkeys(NAMES, st.tuples(VERSIONS, VERSIONS))),
    st.sampled_from(ATTRIBUTES),
    st.sampled_from([{}, {}, {"batch": 2}, {"failure_mode": "continue_on_error"}]),
    st.sampled_from([None, None, "word-0"]),
)
def test_each_changed_line_is_sent_or_excluded_or_the_run_is_red(
    tmp_path_factory, files, attributes, keys, refused
):
    (path := tmp_path_factory.mktemp("review") / "work").mkdir()
    project, words = Project(path), [set(), set()]
    for side, text in enumerate(["gen/* linguist-generated", attributes]):
        project.write(".gitattributes", f"{text}\n")
        for number, (name, versions) in enumerate(files.items()):
            (path / name).unlink(missing_ok=True)
            if versions[side]:
                encoding, lines = versions[side]
                own = [f"word-{number}-{line}" for line in sorted(lines)]
                project.write(name, ENCODINGS[encoding]("".join(f"{word}\n" for word in own)))
                # What was never text needs no review when it goes.
                if not name.startswith(("gen/", "skip/")) and (side or encoding != "noise"):
                    words[side].update(own)
        project.commit()

    def answer(seen):
        return status(400) if refused and refused in seen.prompt else completion('{"findings": []}')

    diff = {"base": "HEAD~1", "exclude": "skip", "max_chars": 500}
    review = {"id": "a", "for_each": {"diff": diff}, "model": "ollama/m", "prompt": "{{ item }}"}
    plan = [
        review | keys | {"output_schema": "findings"},
        {"findings": {"from": "a", "fail_on": "note"}},
    ]
    server = Server(answer)
    try:
        ran = project.run(plan, env={"OLLAMA_HOST": server.url})
    finally:
        server.close()
    assert ran.code in (0, 1), ran
    sent = "".join(seen.prompt for seen in server.seen)
    unsent = {word for word in words[0] ^ words[1] if word not in sent}
    assert ran.code or not unsent
    is_noise = any(new and new[0] == "noise" for _, new in files.values())
    assert not ran.code or is_noise or refused, ran
