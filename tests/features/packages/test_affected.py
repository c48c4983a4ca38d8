"""`since`, `after: {step}`, and both with the cache and with shards."""

import json
import random
import shutil
from collections import Counter

import pytest
import yaml

from tests.features.review.test_diffs import event, head_of
from tests.support import workspaces
from tests.support.project import ROOT

SCRIPTS = {"build": "mkdir -p dist && cp source dist", "test": "test -e dist/source"}
EXAMPLE = ROOT / "examples/monorepo.yml"
EXAMPLES_SINCE = yaml.safe_load(EXAMPLE.read_text())[0]["for_each"]["packages"]["since"]


def plan(since="main", **keys):
    note = 'echo "{{ item.path }} %s" >> {{ inputs.log }}; '
    build = {
        "id": "build",
        "run": note % "build" + "test ! -e broken; mkdir -p dist; cp source dist",
        "cache": {"inputs": "{{ item.files }}", "outputs": "{{ item.path }}/dist"},
    }
    test = {
        "id": "test",
        "if": "item.affected",
        "run": note % "test" + "test ! -e failing",
        "cache": {"inputs": "{{ item.files }}", "outputs": []},
    }
    loop = {
        "id": "p",
        "for_each": {"packages": {"since": since}},
        "after": {"step": "build"},
        "working_directory": "{{ item.path }}",
        "steps": [build, test],
    }
    return {"inputs": {"log": {}}, "steps": [loop | keys]}


class Repository:
    def __init__(self, project, graph, rng=None):
        self.project, self.graph = project, graph
        workspaces.write_javascript(project, graph, rng or random.Random(0))
        for name in (
            "README.md",
            "tsconfig.json",
            *(f"{path}/{file}" for path in graph for file in ("source", "other")),
        ):
            project.write(name, f"the text of {name}\n" * 5)
        project.write(".gitignore", "dist\nnode_modules\nplan.yml\nbroken\n")
        project.commit()
        project.git("checkout", "-q", "-b", "work")

    def run(self, document, *options, command="run"):
        log = self.project.path.parent / "log"
        log.write_text("")
        self.project.write("plan.yml", document)
        self.ran = self.project.cli(command, "plan.yml", *options, "--input", f"log={log}")
        return Counter(log.read_text().splitlines())

    def dependents_of(self, paths):
        reached = set(paths)
        while new := {path for path, edges in self.graph.items() if reached & set(edges)} - reached:
            reached |= new
        return reached

    @property
    def affected(self):
        return {one["item"]["path"] for one in self.ran["p"]["results"] if one["item"]["affected"]}


A, B, C, WEB = "packages/a", "packages/b", "packages/c", "apps/web"


@pytest.fixture
def chain(project):
    return Repository(project, {A: {}, B: {A: False}, WEB: {B: False}, C: {}})


@pytest.mark.parametrize("seed", range(30))
def test_no_package_that_a_change_can_reach_is_left_out(project, seed):
    rng = random.Random(seed)
    repository = Repository(project, graph := workspaces.random_graph(rng), rng)
    touched, is_root_changed = set(), False
    for path in rng.sample(sorted(graph), rng.randint(1, 2)):
        kind = rng.choice(["edit", "new", "delete", "move", "binary", "docs", "root"])
        other = rng.choice(sorted(graph))
        if kind == "delete":
            (project / path / "other").unlink()
        elif kind == "move":
            (project / path / "other").rename(project / other / f"moved-{len(touched)}")
        else:
            names = {"edit": f"{path}/source", "docs": "README.md", "root": "tsconfig.json"}
            project.write(
                names.get(kind, f"{path}/é {kind}"), b"\0\xff" if kind == "binary" else "new"
            )
        touched |= {"docs": set(), "root": set(), "move": {path, other}}.get(kind, {path})
        is_root_changed |= kind == "root"
        if rng.random() < 0.6:
            project.commit()
    started = repository.run(plan(), "--no-cache")
    reached = set(graph) if is_root_changed else repository.dependents_of(touched)
    assert (repository.ran.code, repository.affected) == (0, reached)
    assert {job for job in started if job.endswith("test")} == {f"{path} test" for path in reached}
    assert set(started.values()) <= {1}


@pytest.mark.parametrize("seed", range(6))
def test_three_shards_and_a_merge_test_each_affected_package_once(project, seed):
    rng = random.Random(seed)
    repository = Repository(project, graph := workspaces.random_graph(rng), rng)
    project.write(f"{(changed := rng.choice(sorted(graph)))}/source", "new")
    started, document = Counter(), plan(shard=True)
    for number in (1, 2, 3):
        started += repository.run(
            document, "--no-cache", f"--shard={number}/3", "--output-dir", f"../s/{number}"
        )
        assert repository.ran.code == 0, repository.ran
    assert repository.run(document, "../s", command="merge") == {}
    reached = repository.dependents_of([changed])
    assert {job: count for job, count in started.items() if "test" in job} == {
        f"{path} test": 1 for path in reached
    }
    items = repository.ran["p"]["results"]
    passed = {one["item"]["path"] for one in items if one["steps"]["test"]["status"] == "completed"}
    assert (repository.ran.code, passed, "partial" in repository.ran["p"]) == (0, reached, False)


def test_a_build_that_fails_only_where_it_is_borrowed_fails_the_merge(chain, project):
    project.write(f"{A}/source", "new")
    for number in (2, 3, 1):
        if number == 1:
            project.write(f"{A}/broken", "")
        chain.run(
            plan(shard=True), "--no-cache", f"--shard={number}/3", "--output-dir", f"../s/{number}"
        )
    chain.run(plan(shard=True), "../s", command="merge")
    assert (chain.ran.code, chain.ran.results["failures"][0]["key"]) == (1, "p[1]/build")


def test_with_the_cache_a_change_to_a_leaf_reruns_only_its_build_and_test(chain, project):
    assert len(chain.run(plan(False))) == 8
    project.write(f"{WEB}/source", "new")
    for since in ("main", False):
        assert set(chain.run(plan(since))) == ({f"{WEB} build", f"{WEB} test"} if since else set())
    project.write("README.md", "new")
    assert chain.run(plan(False)) == {}
    project.write("scripts/shared.sh", "new")
    assert len(chain.run(plan())) == 8


def test_the_cache_sees_a_dependency_that_a_cycle_took_out_of_the_order(project):
    repository = Repository(project, {A: {B: True}, B: {A: False}})
    repository.run(plan(False))
    project.write(f"{B}/source", "new")
    assert f"{A} test" in repository.run(plan())


@pytest.mark.parametrize("options", [["-j1"], ["--only", "p[0]/test"]])
def test_in_a_dev_cycle_a_test_waits_for_the_build_that_it_uses(project, options):
    repository = Repository(project, {A: {B: True}, B: {A: False}})
    document = plan(False)
    document["steps"][0]["steps"][1]["run"] = "test -e ../a/dist -a -e ../b/dist"
    repository.run(document, *options)
    assert repository.ran.code == 0, repository.ran


def test_a_build_that_writes_beside_its_outputs_is_not_stored(chain):
    document = plan(False)
    build = document["steps"][0]["steps"][0]
    build["run"] = (
        "if test {{ item.path }} = packages/c; then echo > built.js; else mkdir -p dist; fi"
    )
    chain.run(document)
    assert "it wrote packages/c/built.js, which is not among its `outputs`" in chain.ran.stderr


@pytest.mark.parametrize("how", ["the root's dev dependency", "a symlink"])
def test_a_package_that_others_use_without_naming_it(chain, project, how):
    if how == "a symlink":
        (project / WEB / "link").symlink_to(f"../../{C}/source")
    else:
        root = json.loads((project / "package.json").read_text())
        project.write("package.json", root | {"devDependencies": {"@acme/pkg-packages-c": "*"}})
    project.commit()
    chain.run(plan(False))
    project.write(f"{C}/source", "new")
    assert f"{WEB} test" in chain.run(plan("HEAD"))


def test_a_dry_run_says_why_and_what_would_be_a_hit(chain, project):
    chain.run(plan(False))
    project.write(f"{B}/source", "new")
    assert chain.run(plan(), "--dry-run") == {}
    lines = [" ".join(line.split()) for line in chain.ran.stdout.splitlines()]
    assert {
        "@acme/pkg-apps-web apps/web it depends on @acme/pkg-packages-b",
        "@acme/pkg-packages-a packages/a an affected package needs it",
        "@acme/pkg-packages-b packages/b packages/b/source has changed",
        "1 of 5 cached jobs would be a hit",
        "hit p[1]/build (@acme/pkg-packages-a)",
        "miss p[2]/build (@acme/pkg-packages-b) packages/b/source changed",
    } <= set(lines), lines


def test_a_failed_test_blocks_no_dependent_and_a_failed_build_does(chain, project):
    document = plan(False, failure_mode="continue_on_error")
    project.write(f"{A}/failing", "")
    assert (len(chain.run(document)), chain.ran.code) == (8, 1)
    project.write(f"{A}/broken", "")
    assert set(chain.run(document)) == {f"{A} build"}


@pytest.mark.parametrize("how", ["renamed", "removed"])
def test_what_depended_on_a_package_that_is_gone_is_affected(project, how):
    repository = Repository(project, {B: {}, f"{B}/inner": {}, C: {f"{B}/inner": False}})
    manifest = project / B / "inner/package.json"
    if how == "renamed":
        manifest.write_text(manifest.read_text().replace("@acme/", "@other/"))
    else:
        shutil.rmtree(manifest.parent)
    repository.run(plan())
    assert C in repository.affected


@pytest.mark.parametrize("since", ["nowhere", True])
def test_without_the_base_all_are_affected(chain, since):
    assert len(chain.run(plan(since))) == 8
    assert "all packages are affected, since the base was not found" in chain.ran.stderr


def test_a_change_beside_the_workspace_counts_unless_it_is_ignored(project):
    project.write("web/package.json", {"workspaces": ["a"]})
    project.write("web/a/package.json", {"name": "a"})
    project.commit()

    def count(**keys):
        project.write(
            "../plan.yml", [{"for_each": {"packages": {"since": "main", **keys}}, "run": "true"}]
        )
        process = project.start("run", project / "../plan.yml", prefix=["env", "-C", "web"])
        return len(project.finish(process, directory="web/ci-parallel-results").only["results"])

    project.write("README.md", "new")
    assert count() == 0
    project.write("api/schema.json", "{}")
    assert (count(), count(ignore=["../api", "**/*.md"])) == (1, 0)


def test_outputs_that_match_nothing_are_an_error_only_for_every_item(chain, project):
    document = plan(False)
    build = document["steps"][0]["steps"][0]
    build["run"] = "test {{ item.path }} != apps/web || { mkdir -p dist; cp source dist; }"
    for hits in (0, 8):
        chain.run(document)
        assert (chain.ran.code, chain.ran.results.get("cached_count", 0)) == (0, hits)
    build["cache"]["outputs"] = "{{ item.path }}/lib"
    for _ in range(2):
        chain.run(document)
        assert "no item of p[]/build made any" in chain.ran.error
    chain.run(document, "--only", "p[0]")
    assert chain.ran.code == 0


@pytest.mark.package_managers
@pytest.mark.parametrize("kind", ["npm", "pnpm", "yarn", "bun"])
def test_the_example_with_each_package_manager(project, kind):
    if not shutil.which(kind):
        pytest.skip(f"needs {kind}")
    assert len(EXAMPLE.read_text().splitlines()) <= 12
    workspaces.write_javascript(
        project, {A: {}, B: {A: False}, C: {}}, random.Random(1), kind, SCRIPTS
    )
    project.write(f"{C}/package.json", {"name": "no-scripts"})
    project.write(
        "package.json",
        {"name": "root", "workspaces": ["packages/[abc]" if kind != "bun" else "packages/*"]},
    )
    shutil.rmtree(project / "apps")
    shutil.rmtree(project / workspaces.EXCLUDED)
    for path in (A, B):
        project.write(f"{path}/source", "text")
    project.write(".gitignore", "dist\nnode_modules\n.yarn\n.pnp.*\n")
    project.env |= {
        "HOME": str(project.path.parent),
        "YARN_ENABLE_NETWORK": "0",
        "YARN_ENABLE_TELEMETRY": "0",
    }
    project.env |= {
        "npm_config_offline": "true",
        "npm_config_update_notifier": "false",
        "DO_NOT_TRACK": "1",
    }
    workspaces.tool(project, kind, "install")
    project.write("ci-parallel.yml", yaml.safe_load(EXAMPLE.read_text()))
    project.commit()
    project.git("update-ref", "refs/remotes/origin/HEAD", "HEAD")
    project.write(f"{B}/source", "new")
    for hits in (0, 3):
        ran = project.cli("run")
        assert (
            ran.code,
            ran.results["counts"]["completed"],
            ran.results.get("cached_count", 0),
        ) == (0, 3, hits), ran
    assert {one["item"]["kind"] for one in ran.only["results"]} == {kind}


@pytest.mark.parametrize(
    ("branch", "since", "expected"),
    [
        ("work", True, {C}),
        ("trunk", True, set()),
        ("work", EXAMPLES_SINCE, {C}),
        ("trunk", EXAMPLES_SINCE, {A, B, C, WEB}),
    ],
)
def test_a_push_to_a_branch_is_judged_with_its_earlier_commits(
    chain, project, branch, since, expected
):
    project.git("update-ref", "refs/remotes/origin/trunk", "main")
    for name in (f"{C}/source", "README.md"):
        project.write(name, "new")
        project.commit()
    push = {"before": head_of(project, "HEAD~1"), "after": head_of(project)}
    push |= {"ref": f"refs/heads/{branch}", "repository": {"default_branch": "trunk"}}
    project.env |= event(project, "push", **push) | {"GITHUB_REF_NAME": branch}
    chain.run(plan(since))
    assert chain.affected == expected
