"""`copy`, `link`, `allow` and `deny` take the patterns that `cache` does."""

import pytest

IGNORED = [
    ".env",
    ".env.local",
    ".env.test",
    ".env.live",
    "api/.env",
    "api/v1/.env",
    "api/data/big",
    "api/data/small",
]


@pytest.mark.parametrize("key", ["copy", "link"])
@pytest.mark.parametrize(
    ("patterns", "brought"),
    [
        (
            ["**/.env", ".env.{local,test}"],
            [".env", ".env.local", ".env.test", "api/.env", "api/v1/.env"],
        ),
        (["!.env.live", ".env*"], [".env", ".env.local", ".env.test"]),
        (["api/data", "!**/big"], ["api/data/small"]),
        (["api", "api/data/*", "missing"], IGNORED[4:]),
    ],
)
def test_what_is_brought_into_a_worktree(repo, key, patterns, brought):
    repo.write(".gitignore", ".env*\ndata\n")
    for name in ("api/code", *IGNORED):
        repo.write(name, "x")
    listing = f"for name in {' '.join(IGNORED)}; do [ ! -e $name ] || echo $name; done"
    step = repo.run([{"worktree": {key: patterns}, "run": listing}]).only
    assert (step["response"].split(), step["changes"]["files"]) == (brought, [])


def test_braces_cannot_lead_out_of_the_workspace(repo):
    ran = repo.run([{"worktree": {"copy": "{..,a}/x"}, "run": "true"}])
    assert (ran.code, "`copy` cannot take '{..,a}/x'" in ran.stderr) == (2, True)


@pytest.mark.parametrize(
    ("worktree", "accepted"),
    [
        ({"allow": ["src", "!src/generated"]}, ["src/a"]),
        ({"allow": "!src/{generated,other}"}, ["src/a", "docs/a", "!a"]),
        ({"deny": ["!src/a", "src"]}, ["src/a", "docs/a", "!a"]),
        ({"deny": "!docs"}, ["docs/a"]),
        ({"allow": "!a"}, ["!a"]),
    ],
)
def test_an_exclusion_in_allow_and_deny(repo, worktree, accepted):
    paths = ["src/a", "src/generated/a", "docs/a", "!a", ".github/a"]
    for path in paths:
        repo.write(path, "old")
    step = {"for_each": paths, "worktree": worktree, "run": "echo > {{ item }}", "tolerate": "all"}
    results = repo.run([step]).only["results"]
    assert [item["item"] for item in results if item["status"] == "completed"] == accepted
