"""The packages and edges that manifests give, also beside the real package managers."""

import json
import random
import shutil
from functools import partial

import pytest

from ci_parallel.features.packages.source import read_graph
from tests.support import workspaces

MANAGERS = {
    "npm": (workspaces.write_javascript, workspaces.ask_npm),
    "pnpm": (partial(workspaces.write_javascript, kind="pnpm"), workspaces.ask_pnpm),
    "uv": (workspaces.write_uv, workspaces.ask_uv),
    "cargo": (workspaces.write_cargo, workspaces.ask_cargo),
    "go": (workspaces.write_go, workspaces.ask_go),
}
LIST = [{"id": "p", "for_each": {"packages": True}, "run": "true"}]


def edges_in(project, kind=None):
    graph = read_graph(project.path, kind)
    return {
        package.path: (name, {graph.packages[other].path for other in graph.edges[name]})
        for name, package in graph.packages.items()
    }


def generate(project, kind, seed):
    rng = random.Random(seed)
    MANAGERS[kind][0](project, graph := workspaces.random_graph(rng), rng)
    return graph


@pytest.mark.package_managers
@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("kind", MANAGERS)
def test_the_real_package_manager_agrees(project, kind, seed):
    if not shutil.which(kind):
        pytest.skip(f"needs {kind}")
    generate(project, kind, seed)
    before_installing = edges_in(project)
    assert before_installing == MANAGERS[kind][1](project) == edges_in(project)


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("kind", MANAGERS)
def test_the_edges_are_those_that_were_written_and_the_order_keeps_the_ordinary_ones(
    project, kind, seed
):
    written, found = generate(project, kind, seed), read_graph(project.path, kind)
    for name, package in found.packages.items():
        if package.path != ".":
            edges = written[package.path]
            assert {found.packages[other].path for other in found.edges[name]} == set(edges)
            needs = {found.packages[other].path for other in found.needs[name]}
            assert kind == "go" or needs >= {other for other in edges if not edges[other]}


def members(project, manifests, root=None):
    project.write("package.json", root or {"workspaces": ["p/*"]})
    for name, manifest in manifests.items():
        project.write(f"p/{name}/package.json", {"name": name, **manifest})


def items_of(ran):
    return {one["item_key"]: one["item"] for one in ran["p"]["results"]}


def test_an_item(project):
    members(
        project, {"a": {"peerDependencies": {"b": "*"}, "scripts": {"x": ""}}, "b": {"name": None}}
    )
    project.write("yarn.lock", "")
    ran = project.run(LIST)
    assert items_of(ran)["a"] == {
        "name": "a",
        "path": "p/a",
        "kind": "yarn",
        "needs": ["b"],
        "scripts": ["x"],
        "affected": True,
        "reason": None,
    }
    assert [event["key"] for event in ran.events if event["event"] == "step_started"][1:] == [
        "p[1]",
        "p[0]",
    ]


def test_a_cycle_loses_its_weak_edges_and_then_with_a_notice_the_rest(project):
    uses = {"a": "b", "b": "a", "c": "d", "e": "a"}
    manifests = {name: {"dependencies": {other: "*"}} for name, other in uses.items()}
    members(project, {**manifests, "d": {"devDependencies": {"c": "*", "e": "*"}}})
    ran = project.run(LIST)
    needs = {name: item["needs"] for name, item in items_of(ran).items()}
    assert needs == {"a": [], "b": [], "c": ["d"], "d": ["e"], "e": ["a"]}
    assert "a, b need one another" in ran.stderr


@pytest.mark.parametrize(
    ("files", "spec", "is_edge"),
    [
        ({}, "^1", False),
        ({"pnpm-workspace.yaml": "{packages: [p/*], overrides: {b: 'link:p/b'}}"}, "^1", True),
        ({".npmrc": "link-workspace-packages = true"}, "^1", True),
        (
            {"pnpm-workspace.yaml": "{packages: [p/*], linkWorkspacePackages: deep}"},
            "npm:b@1",
            True,
        ),
        (
            {"pnpm-workspace.yaml": "{packages: [p/*], linkWorkspacePackages: true}"},
            "acme/b#v1",
            False,
        ),
        (
            {"pnpm-workspace.yaml": "{packages: [p/*], catalog: {b: 'workspace:*'}}"},
            "catalog:",
            True,
        ),
    ],
)
def test_pnpm_links_a_plain_range_only_if_it_is_told_to(project, files, spec, is_edge):
    members(project, {"a": {"dependencies": {"b": spec}}, "b": {}}, root={"name": "root"})
    for name, text in ({"pnpm-workspace.yaml": "packages: [p/*]"} | files).items():
        project.write(name, text)
    assert edges_in(project)["p/a"] == ("a", {"p/b"} if is_edge else set())


def test_yarn_has_workspaces_within_members(project):
    members(
        project, {"a": {"workspaces": ["x/*"]}}, {"packageManager": "yarn@4", "workspaces": ["p/*"]}
    )
    project.write("p/a/x/deep/package.json", b'\xef\xbb\xbf{"name": "deep"}\r\n')
    assert list(edges_in(project)) == ["p/a", "p/a/x/deep"]


def test_without_go_work_only_a_replaced_module_is_local(project):
    project.write("go.mod", "module m\nrequire (\n m/a v1\n m/b v1\n)\nreplace m/a v1 => ./a\n")
    for name in ("a", "b", "a/testdata/t", "vendor/v", "_old"):
        project.write(f"{name}/go.mod", f"module m/{name}\n")
    assert edges_in(project) == {".": ("m", {"a"}), "a": ("m/a", set()), "b": ("m/b", set())}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"package.json": {"name": "alone"}}, "there is no workspace in"),
        ({"package.json": {"workspaces": ["nope/*"]}}, "patterns match no package"),
        ({"package.json": {"workspaces": "p/*"}}, "`workspaces` must be a list"),
        ({"p/a/package.json": "{,}"}, "cannot read p/a/package.json: Expecting"),
        ({"p/a/package.json": {"dependencies": ["b"]}}, "cannot read p/a/package.json: a field"),
        ({"pnpm-workspace.yaml": "packages: ["}, "cannot read pnpm-workspace.yaml"),
        ({"p/b/package.json": {"name": "a"}}, "p/a and p/b are both named 'a'; rename one"),
        ({"go.mod": "module a"}, "choose one `kind` for each loop"),
    ],
)
def test_a_workspace_that_cannot_be_read_fails_the_loop(project, files, message):
    members(project, {"a": {}})
    for name, content in files.items():
        project.write(name, content)
    ran = project.run(LIST)
    assert (ran.error.startswith("ITEMS_ERROR"), message in ran.error) == (True, True), ran.error


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"for_each": {"packages": False}}, "'packages' cannot be false"),
        ({"shard": True}, "as in `after: {step: build}`"),
        ({"batch": 2}, "for no order, write `after: []`"),
        ({"after": {"step": "biuld"}}, "did you mean 'build'"),
        ({"after": {"step": "build"}, "rounds": 2}, "has no step that others can wait for"),
        ({"after": {"step": "build"}, "for_each": [1]}, "does not say which items to wait for"),
    ],
)
def test_what_cannot_work_is_rejected(project, keys, message):
    ran = project.run(
        [{"for_each": {"packages": True}, "steps": [{"id": "build", "run": "true"}], **keys}]
    )
    assert (ran.code, message in ran.stderr) == (2, True), ran


def test_with_no_order_packages_go_into_batches(project):
    members(project, {"a": {"dependencies": {"b": "*"}}, "b": {}})
    run = "echo {{ item | map(attribute='name') }}"
    ran = project.run(
        [{"for_each": {"packages": {"kind": "npm"}}, "after": [], "batch": 5, "run": run}]
    )
    assert json.dumps(ran.only["output"]) == '["a b"]'
