"""`for_each: {diff: …}`, on real repositories."""

import json
import re
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.project import Project
from tests.support.pull_request import numbered

ZEROS = "0" * 40


def diff_of(project, source="HEAD~1", **options):
    plan = [{"id": "each", "for_each": {"diff": source}, "assert": "true"}]
    return project.run(plan, **options)


def items_of(ran):
    assert ran.code == 0, ran
    return [one["item"] for one in ran["each"]["results"]]


def paths_of(ran):
    return [item["path"] for item in items_of(ran)]


def left_out_of(ran):
    return {one["path"]: one["reason"] for one in ran["each"]["left_out"]}


def rows_of(items, signs="+"):
    rows = (row for item in items for row in item["patch"].split("\n")[1:])
    found = (re.fullmatch(r" *(\d*) ([-+ ])(.*)", row, re.DOTALL) for row in rows)
    return [(int(one[1] or 0), one[3]) for one in found if one and one[2] in signs]


def change(project, before, after):
    for files in (before, after):
        for name, content in files.items():
            project.write(name, content) if content is not None else (project / name).unlink()
        project.commit()


def head_of(project, name="HEAD"):
    return project.git("rev-parse", name).strip()


def event(project, name, **payload):
    (project.path.parent / "event.json").write_text(json.dumps(payload))
    path = str(project.path.parent / "event.json")
    return {"GITHUB_ACTIONS": "true", "GITHUB_EVENT_NAME": name, "GITHUB_EVENT_PATH": path}


def test_an_item_has_its_lines_numbered_as_in_the_new_file(project):
    change(project, {"a.py": "one\ntwo\nthree\n"}, {"a.py": "zero\none\nthree\n"})
    patch = "a.py (modified)\n@@ -1,3 +1,3 @@\n    1 +zero\n    2  one\n      -two\n    3  three\n"
    assert items_of(diff_of(project)) == [
        {"path": "a.py", "old_path": None, "status": "modified", "patch": patch}
    ]


def test_a_rename_shows_only_its_changed_line(project):
    text = numbered(40)
    change(project, {"old": text}, {"old": None, "new": text.replace("line 20\n", "twenty\n")})
    (item,) = items_of(diff_of(project))
    assert (item["old_path"], item["status"]) == ("old", "renamed")
    assert rows_of([item]) == [(20, "twenty")]


def test_what_has_no_lines_to_review_is_named_as_left_out(project):
    project.write("gone", "old\n")
    project.write("moved", numbered(9))
    project.write(".gitattributes", "*.lock linguist-generated\n")
    project.commit()
    project.git("mv", "moved", "there")
    project.git("rm", "-q", "gone")
    project.write("logo.png", b"\x89PNG\0")
    project.write("deps.lock", "pinned\n")
    (project / "module").mkdir()
    project.git("update-index", "--add", "--cacheinfo", f"160000,{'1' * 40},module")
    project.commit()
    ran = diff_of(project)
    assert (items_of(ran), "each leaves out deps.lock (generated), gone" in ran.stderr) == (
        [],
        True,
    )
    assert left_out_of(ran) == {
        "deps.lock": "generated",
        "gone": "deleted",
        "logo.png": "binary",
        "module": "submodule",
        "there": "no line has changed",
    }


def test_a_line_that_is_too_long_goes_on_in_the_next_item(project):
    change(project, {}, {"a.js": "x" * 50_000 + "evil\nbug\n"})
    ran = diff_of(project)
    (first, start), (second, end), last = rows_of(items_of(ran))
    assert (first, second, last, left_out_of(ran)) == (1, 1, (2, "bug"), {})
    assert start + end == "x" * (len(start) - 1) + "……" + "x" * (50_001 - len(start)) + "evil"


def test_attributes_come_from_the_base(project):
    after = {".gitattributes": "*.py linguist-generated\n", "a.py": "bug\n", "a.lock": "x\n"}
    change(project, {".gitattributes": "*.lock linguist-generated\n"}, after)
    ran = diff_of(project)
    assert (paths_of(ran), left_out_of(ran)) == (
        [".gitattributes", "a.py"],
        {"a.lock": "generated"},
    )


@pytest.mark.parametrize(
    ("step", "patches"),
    [
        (
            {"stdin": "{{ item.patch }}", "run": "cat"},
            ["a (deleted)\n@@ -1 +0,0 @@\n    1 -check()"],
        ),
        ({"run": "cat {{ item.path }}"}, []),
        ({"batch": 2, "run": "cat {{ item | map(attribute='path') }}"}, []),
    ],
)
def test_a_deleted_file_is_an_item_unless_the_loop_needs_only_paths(project, step, patches):
    change(project, {"a": "check()\n"}, {"a": None})
    ran = project.run([{"for_each": {"diff": "HEAD~1"}, **step}])
    assert (ran.code, ran.only["output"]) == (0, patches)


@pytest.mark.parametrize(
    ("name", "before", "after", "rows"),
    [
        ("a.ps1", "a\nb\n".encode("utf-16"), "a\nevil\n".encode("utf-16"), [(2, "evil")]),
        ("run", b"", "evil\n".encode("utf-16-le"), [(1, "evil")]),
        ("a.js", b"a\n", b"a\nevil // " + b"\0" * 999 + b"\n", [(2, "evil // ␀")]),
    ],
)
def test_text_that_git_calls_binary_is_an_item(project, name, before, after, rows):
    change(project, {name: before}, {name: after})
    assert rows_of(items_of(diff_of(project))) == rows


def test_what_should_be_text_and_is_not_is_told_from_a_binary(project):
    noise = bytes(range(256)) * 4
    after = dict.fromkeys(["was-text", "new.sh", "marked.sh", "data.bin", "font.woff2"], noise)
    before = {"was-text": "a\n", ".gitattributes": "marked.sh binary\n"}
    change(project, before, {**after, "tool": b"#!/bin/sh\n" + noise})
    reasons = left_out_of(diff_of(project))
    assert [path for path in reasons if reasons[path] != "binary"] == ["new.sh", "tool", "was-text"]


def test_a_change_of_only_the_last_line_break_is_marked(project):
    change(project, {"a": "x\n", "b": "x"}, {"a": "x", "b": "y"})
    assert rows_of(items_of(diff_of(project)), "+-") == [
        (0, "x"),
        (1, "x (no line break at the end of the file)"),
        (0, "x"),
        (1, "y"),
    ]


@pytest.mark.parametrize(
    ("source", "keys", "template"),
    [
        ({"diff": "HEAD~1"}, {}, "item.content"),
        ({"diff": "HEAD~1"}, {"batch": 2}, "item | map(attribute='content') | join"),
        ({"matrix": {"file": {"diff": "HEAD~1"}}}, {}, "item.file['content'] ~ ''"),
    ],
)
def test_content_is_the_committed_file_with_numbers_and_is_not_stored(
    project, source, keys, template
):
    change(project, {"a": numbered(9)}, {"a": numbered(10)})
    project.write("a", "not committed")
    ran = project.run(
        [{"for_each": source, **keys, "stdin": f"{{{{ {template} }}}}", "run": "cat"}]
    )
    (result,) = ran.only["results"]
    assert result["response"] == "\n".join(f"{n:>5}  line {n}" for n in range(1, 11))
    assert "content" not in json.dumps(result["item"])


@pytest.mark.parametrize("attribute", ["-diff", "binary"])
def test_an_attribute_cannot_pass_text_off_as_binary(project, attribute):
    change(project, {}, {".gitattributes": f"* {attribute}\n", "a.py": "bug\n", "b.png": b"\0"})
    ran = diff_of(project)
    assert (paths_of(ran), left_out_of(ran)) == ([".gitattributes", "a.py"], {"b.png": "binary"})


def test_in_a_linked_worktree(project):
    change(project, {}, {"a.py": "bug\n"})
    project.git("worktree", "add", "-q", "../linked")
    assert paths_of(diff_of(Project(project.path.parent / "linked"))) == ["a.py"]


def test_a_template_reads_what_was_left_out(project):
    change(project, {}, {"logo.png": b"\0"})
    steps = [{"id": "each", "for_each": {"diff": "HEAD~1"}, "run": "true"}]
    ran = project.run({"steps": steps, "outputs": {"it": "{{ step.each.left_out }}"}})
    assert ran.results["outputs"] == {"it": [{"path": "logo.png", "reason": "binary"}]}


@pytest.mark.parametrize(
    "name", ['say "hi" [1].py', "café 日本.py", "-rf", "a\nb", "x b/y", "a\\b"]
)
def test_an_odd_name(project, name):
    change(project, {}, {name: "text\n", "z": "last\n"})
    items = items_of(diff_of(project))
    assert ([one["path"] for one in items], items[0]["patch"][-6:]) == ([name, "z"], "+text\n")


@pytest.mark.parametrize(
    ("content", "lines"),
    [
        (b"a\r\nb\r\n", ["a\r", "b\r"]),
        ("é\n".encode("latin-1") + "é\n".encode(), ["\ufffd", "é"]),
        ("a\fb\u2028c\rd\ne".encode(), ["a\fb\u2028c\rd", "e"]),
        (b"diff --git a/x b/x\n@@ -1 +9 @@\nBinary files \n", None),
    ],
    ids=["CRLF", "Latin-1", "other line breaks", "text like a diff's"],
)
def test_lines_are_counted_as_git_counts_them(project, content, lines):
    change(project, {}, {"file": content})
    expected = lines or content.decode().splitlines()
    assert rows_of(items_of(diff_of(project))) == list(enumerate(expected, 1))


def test_a_file_that_becomes_a_link_does_not_shift_the_next_files_patch(project):
    change(project, {"a": "text\n"}, {"a": None})
    (project / "a").symlink_to("b")
    change(project, {"b": "next\n"}, {})
    patches = [one["patch"][-6:] for one in items_of(diff_of(project, "HEAD~3"))]
    assert patches == [" 1 +b\n", "+next\n"]


def test_a_diff_of_500_kb_becomes_items_that_fit(project):
    text = numbered(12_000, "a line that is about forty characters")
    change(project, {}, {"big": text})
    items = items_of(diff_of(project))
    assert (len(text) > 500_000, max(len(one["patch"]) for one in items) <= 40_000) == (True, True)
    assert rows_of(items) == list(enumerate(text.splitlines(), 1))


def test_a_diff_is_split_between_hunks(project):
    text = numbered(200)
    change(project, {"a": text}, {"a": re.sub(r"(?m)^line (\d+0)$", r"changed \1", text)})
    items = items_of(diff_of(project, {"base": "HEAD~1", "max_chars": 500}))
    assert (len(items) > 5, "(continued)" in json.dumps(items)) == (True, False)


LINES = st.lists(
    st.sampled_from(["", " ", "a", "-b", "+c", "\\", "@@", "é\r", "x" * 90]), max_size=60
)


@settings(max_examples=6)
@given(st.lists(st.tuples(LINES, LINES, st.booleans()), min_size=8, max_size=8))
def test_every_changed_line_is_in_one_item_with_its_number(tmp_path_factory, versions):
    (path := tmp_path_factory.mktemp("diff") / "work").mkdir()
    project = Project(path)
    before, after = (
        {
            f"{at}": ("\n".join(one[side]) + "\n" * one[2]).encode()
            for at, one in enumerate(versions)
        }
        for side in (0, 1)
    )
    change(project, before, after)
    items = items_of(diff_of(project, {"base": "HEAD~1", "max_chars": 500}))
    for name, content in after.items():
        own, lines = [one for one in items if one["path"] == name], content.decode().split("\n")
        assert all(lines[number - 1] == text for number, text in rows_of(own, "+ "))
        counted = project.git("diff", "--numstat", "HEAD~1", "HEAD", "--", name).split() or [0, 0]
        added = [number for number, _ in rows_of(own)]
        assert added == sorted(set(added))
        assert [len(added), len(rows_of(own, "-"))] == list(map(int, counted[:2]))


@pytest.mark.parametrize(
    "patterns",
    [
        {"include": "src/**/*.py", "exclude": ["src/gen"]},
        {"include": ["!/src/gen", "src/**/*.{py,pyi}"]},
        {"include": ["!src/gen", "!**/*.txt", "!d.py"]},
        {"exclude": ["**", "!src/a.py"]},
    ],
)
def test_include_and_exclude(project, patterns):
    change(project, {}, dict.fromkeys(["src/a.py", "src/gen/b.py", "src/c.txt", "d.py"], "x\n"))
    ran = diff_of(project, {"base": "HEAD~1", **patterns})
    assert (paths_of(ran), left_out_of(ran)) == (["src/a.py"], {})


def test_the_users_git_settings_change_nothing(project):
    change(project, {"a": "one\n\n"}, {"a": "two\n\n", ".gitattributes": "a diff=mine\n"})
    expected = items_of(diff_of(project))
    for setting in [
        "diff.noprefix=true",
        "diff.context=0",
        "color.ui=always",
        "diff.suppressBlankEmpty=true",
        "diff.external=false",
        "diff.mine.textconv=rev",
    ]:
        project.git("config", *setting.split("="))
    assert items_of(diff_of(project)) == expected


def test_in_a_subdirectory_only_its_files_count(project):
    change(project, {}, {"app/a": "x\n", "other/b": "x\n"})
    assert paths_of(diff_of(Project(project / "app"))) == ["a"]


def test_a_diff_as_an_axis_of_a_matrix(project):
    change(project, {}, {"a": "x\n", "logo.png": b"\0"})
    source = {"matrix": {"file": {"diff": "HEAD~1"}, "focus": ["bugs", "style"]}}
    ran = project.run([{"id": "each", "for_each": source, "run": "echo {{ item.file.path }}"}])
    assert (ran["each"]["output"], left_out_of(ran)) == (["a", "a"], {"logo.png": "binary"})


class Remote:
    """`main` has moved on since `work` branched from it. `merged` is GitHub's merge commit."""

    def __init__(self, project):
        self.project = project
        change(project, {"shared": numbered(20)}, {})
        project.git("checkout", "-q", "-b", "work")
        change(project, {"first": "1\n"}, {"shared": numbered(20) + "mine\n"})
        project.git("checkout", "-q", "main")
        change(project, {"shared": "theirs\n" + numbered(20)}, {"theirs": "1\n"})
        project.git("checkout", "-q", "-b", "merged")
        project.git("merge", "-q", "--no-ff", "-m", "merge", "work")
        project.git("checkout", "-q", "main")
        project.git("config", "uploadpack.allowAnySHA1InWant", "true")
        self.request = {
            "base": {"sha": head_of(project)},
            "head": {"sha": head_of(project, "work")},
        }

    def clone(self, branch):
        path = self.project.path.parent / "clone"
        self.project.git("clone", "-q", "--depth=1", "-b", branch, self.project.path.as_uri(), path)
        return Project(path)


@pytest.mark.parametrize("checked_out", ["merged", "main"], ids=["merge commit", "target"])
def test_a_pull_request_ends_at_its_head_in_a_checkout_of_depth_1(project, checked_out):
    remote = Remote(project)
    clone = remote.clone(checked_out)
    before = head_of(clone)
    ran = diff_of(clone, True, env=event(clone, "pull_request", pull_request=remote.request))
    assert (paths_of(ran), rows_of(items_of(ran))) == (
        ["first", "shared"],
        [(1, "1"), (21, "mine")],
    )
    assert (head_of(clone), clone.git("status", "--porcelain")) == (before, "?? plan.yml\n")


@pytest.mark.parametrize("base", ["origin/main", "main", "HEAD~2", True])
def test_a_base_that_a_shallow_checkout_lacks_is_fetched(project, base):
    assert paths_of(diff_of(Remote(project).clone("work"), base)) == ["first", "shared"]


def test_without_access_it_says_what_to_set(project):
    remote = Remote(project)
    clone = remote.clone("merged")
    shutil.rmtree(project / ".git")
    ran = diff_of(clone, True, env=event(clone, "pull_request", pull_request=remote.request))
    assert (ran.code, ran.error[:11], "`fetch-depth: 0`" in ran.error) == (1, "ITEMS_ERROR", True)


@pytest.mark.parametrize(
    ("before", "expected"),
    [("work~1", ["shared"]), (ZEROS, ["first", "shared"]), ("1" * 40, ["first", "shared"])],
    ids=["ordinary", "new branch", "forced"],
)
def test_a_push(project, before, expected):
    clone = Remote(project).clone("work")
    push = {"before": head_of(project, before), "after": head_of(clone), "ref": "refs/heads/work"}
    env = event(clone, "push", **push, repository={"default_branch": "main"})
    assert paths_of(diff_of(clone, True, env=env)) == expected


def test_the_first_push_of_a_repository_adds_every_file(project):
    change(project, {"a": "1\n"}, {"b": "1\n"})
    push = {"before": ZEROS, "after": head_of(project), "ref": "refs/heads/main"}
    env = event(project, "push", **push, repository={"default_branch": "main"})
    assert paths_of(diff_of(project, True, env=env)) == ["a", "b"]


def test_a_merge_queue(project):
    change(project, {"a": "1\n"}, {"b": "1\n"})
    group = {"base_sha": head_of(project, "HEAD~1"), "head_sha": head_of(project)}
    env = event(project, "merge_group", merge_group=group)
    assert paths_of(diff_of(project, True, env=env)) == ["b"]


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (True, "needs a push or a pull request, and this is schedule"),
        ("nonesuch", "there is no commit"),
        ("--output=x", "there is no commit"),
        ("{{ '' }}", "the base is empty"),
        ("unrelated", "shares no history"),
    ],
)
def test_no_base_is_never_an_empty_diff(project, source, words):
    project.commit()
    project.git("branch", "unrelated", project.git("commit-tree", "-mx", "HEAD^{tree}").strip())
    ran = diff_of(project, source, env=event(project, "schedule"))
    assert (ran.code, words in ran.error, (project / "x").exists()) == (1, True, False), ran


def test_outside_a_repository(project):
    assert diff_of(project).error.startswith("ITEMS_ERROR: diff needs a git repository")
