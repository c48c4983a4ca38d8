import glob

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ci_parallel.core.errors import StepError
from ci_parallel.github.inputs import ActionInputs
from tests.support.virtual import items_from, simulate


def make(root, *entries):
    """Each entry is a file's path, or `link -> target`."""
    for entry in entries:
        name, _, target = entry.partition(" -> ")
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).symlink_to(target) if target else (root / name).touch()
    return root


@pytest.mark.parametrize(
    ("links", "pattern", "found"),
    [
        (["src/one -> .", "src/two -> ."], "src/**/t.js", ["src/t.js"]),
        (["src/one -> .", "src/two -> ."], "src/**/**/t.js", ["src/t.js"]),
        (["src/one -> .", "src/two -> ."], "**/*/t.js", ["lib/t.js", "src/t.js"]),
        (["src/up -> .."], "src/**/t.js", ["src/t.js"]),
        (["a -> src"], "**/t.js", ["lib/t.js", "src/t.js"]),
        (["a -> src"], "*/**/t.js", ["lib/t.js", "src/t.js"]),
        (["a -> src"], "{a,src}/**/t.js", ["src/t.js"]),
        (["a -> src"], "a/**/t.js", ["a/t.js"]),
        (
            ["src/x -> ../lib", "src/y -> ../lib", "lib/z -> ../src"],
            "src/**/t.js",
            ["src/t.js", "src/x/t.js"],
        ),
        (["src/self -> self", "src/gone -> nowhere"], "src/**/t.js", ["src/t.js"]),
        (["src/u.js -> t.js"], "src/**/*.js", ["src/t.js", "src/u.js"]),
    ],
)
def test_links_are_followed_but_give_each_file_once(tmp_path, links, pattern, found):
    assert items_from(make(tmp_path, "src/t.js", "lib/t.js", *links), "glob", pattern) == found


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    return make(
        tmp_path_factory.mktemp("tree"), "a/a/a/x", "a/b/x.md", "a/x", "a/.h/x", "b/.x", "x"
    )


@given(
    st.lists(
        st.sampled_from(["a", "*", "**", "?", "[ab]", ".*", "*.md", "a/", "**/"]),
        min_size=1,
        max_size=4,
    ).map("/".join),
    st.sampled_from(["", "./", "{}/"]),
)
def test_without_links_it_is_the_standard_glob(tree, pattern, start):
    pattern = start.format(tree) + pattern
    expected = glob.glob(pattern, root_dir=tree, recursive=True)
    # Before Python 3.13, `x/**` gives `x/` even if there is no such directory.
    existing = {path for path in expected if not path.endswith("/") or (tree / path).is_dir()}
    assert items_from(tree, "glob", pattern) == sorted(existing)


@pytest.mark.parametrize(
    ("pattern", "value", "found"),
    [
        ("{{ inputs.d }}/*.ts", "app/[id]", ["app/[id]/a.ts"]),
        ("{{ inputs.d }}*.md", "app/[id]/", []),
        ("app/{{ inputs.d }}/*.{ts,md}", "[id]", ["app/[id]/a.ts"]),
        ("**/{{ inputs.d }}/*.ts", "[id]", ["app/[id]/a.ts"]),
        ("app/{{ inputs.d }}.ts", "[...slug]", ["app/[...slug].ts"]),
        ("app/{{ inputs.d }}/*.ts", "{i,j}", ["app/{i,j}/c.ts"]),
        ("app/{{ inputs.d }}/*.ts", "[ij]", ["app/i/b.ts"]),
        ("{{ inputs.d }}", "app/i/*.{ts,md}", ["app/i/b.md", "app/i/b.ts"]),
        ("app/i/*.{{{ inputs.d }}}", "ts,md", ["app/i/b.md", "app/i/b.ts"]),
        ("app/[[]id]/{{ inputs.d }}", "*", ["app/[id]/a.ts"]),
    ],
)
def test_a_value_is_literal_if_it_names_a_path(tmp_path, pattern, value, found):
    make(
        tmp_path, "app/[id]/a.ts", "app/i/b.ts", "app/i/b.md", "app/{i,j}/c.ts", "app/[...slug].ts"
    )
    step = f"{{id: a, for_each: {{glob: '{pattern}'}}, run: '1'}}"
    run = simulate(
        f"{{inputs: {{d: {{default: '{value}'}}}}, steps: [{step}]}}", workspace=tmp_path
    )
    assert [member.item.value for member in run["a"].members] == found


@pytest.mark.parametrize("pattern", ["{a,b}" * 30, "{a,a}" * 100_000], ids=["many", "long"])
def test_braces_that_make_too_many_patterns_fail(tmp_path, pattern):
    with pytest.raises(StepError, match="too many patterns"):
        items_from(tmp_path, "glob", pattern)


def test_braces_may_nest(tmp_path):
    assert items_from(make(tmp_path, "a", "bc", "bd", "b"), "glob", "{a,b{c,d}}") == [
        "a",
        "bc",
        "bd",
    ]


def test_single_stars_through_links_stop_at_the_limit_on_items(tmp_path, monkeypatch):
    monkeypatch.setattr("ci_parallel.system.tree.MAX_ITEMS", 100)
    with pytest.raises(StepError, match="make it narrower"):
        items_from(make(tmp_path, "a -> .", "b -> ."), "glob", "*/" * 30 + "x")


@pytest.mark.parametrize("pattern", ["**/[[]1]", "shards/[1]"])
def test_the_merge_input_finds_directories_in_the_same_way(tmp_path, pattern):
    make(tmp_path, "shards/[1]/results.json", "shards/a -> .", "shards/b -> .")
    assert ActionInputs({"INPUT_MERGE": pattern}).merge_directories(tmp_path) == [
        tmp_path / "shards/[1]"
    ]
