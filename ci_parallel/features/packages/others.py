"""The workspaces of uv and Cargo, and Go's modules. Each reader gives None if it finds none."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from ci_parallel.core.values import Json
from ci_parallel.features.packages.manifests import (
    Edge,
    Package,
    directories_with,
    matches_any,
    read_manifest,
    reading,
    table,
    within,
)
from ci_parallel.system.files import read_text_file

_REQUIREMENT = re.compile(r"\s*([A-Za-z0-9][\w.-]*)")
_CARGO_TABLES = ("dependencies", "build-dependencies", "dev-dependencies")
_GO_DIRECTIVE = re.compile(r"^\s*(\w+)\b\s*(?:\(([^)]*)\)|(.*))", re.MULTILINE)
_GO_WORD = re.compile(r'"([^"]*)"|`([^`]*)`|(\S+)')
_NO_GO_MODULES = ("testdata", "vendor", "node_modules")


def read_uv(root: Path) -> list[Package] | None:
    top = read_manifest(root, "pyproject.toml")
    with reading("pyproject.toml"):
        if "workspace" not in table(top, "tool", "uv"):
            return None
        workspace = table(top, "tool", "uv", "workspace")
        found = directories_with(root, "pyproject.toml", workspace.get("members", ()))
        members = [path for path in found if not matches_any(path, workspace.get("exclude", ()))]
    manifests, paths = {}, {}
    for path in dict.fromkeys([".", *members]):
        manifest = read_manifest(root, within(path, "pyproject.toml"))
        with reading(within(path, "pyproject.toml")):
            if "project" in manifest and table(manifest, "tool", "uv").get("managed", True):
                manifests[path] = manifest
                paths[_normalised(manifest["project"]["name"])] = path
    packages = []
    for name, path in paths.items():
        with reading(within(path, "pyproject.toml")):
            required = _requirements_in(manifests[path])
            edges = [Edge(paths[other], is_weak) for other, is_weak in required if other in paths]
        packages.append(Package(name, path, "uv", edges))
    return packages


def _normalised(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def _requirements_in(manifest: Json) -> Iterator[tuple[str, bool]]:
    """Yields each name, and whether it is only for an extra or for development."""
    strong = [
        manifest["project"].get("dependencies", ()),
        table(manifest, "build-system").get("requires", ()),
    ]
    weak = [
        *table(manifest, "project", "optional-dependencies").values(),
        *table(manifest, "dependency-groups").values(),
        table(manifest, "tool", "uv").get("dev-dependencies", ()),
    ]
    for is_weak, lists in ((False, strong), (True, weak)):
        for entry in (entry for entries in lists for entry in entries):
            if isinstance(entry, str) and (match := _REQUIREMENT.match(entry)):
                yield _normalised(match[1]), is_weak


def read_cargo(root: Path) -> list[Package] | None:
    top = read_manifest(root, "Cargo.toml")
    if "workspace" not in top:
        return None
    with reading("Cargo.toml"):
        listed = [within(".", path) for path in top["workspace"].get("members", ())]
        excluded = [Path(path) for path in top["workspace"].get("exclude", ())]
        pending = [".", *directories_with(root, "Cargo.toml", listed)]
    packages: dict[str, Package] = {}
    # A dependency under the root is a member too, though nothing lists it.
    while pending:
        path = pending.pop()
        is_excluded = path not in listed and any(map(Path(path).is_relative_to, excluded))
        if path in packages or is_excluded or path.startswith(("../", "/")):
            continue
        manifest = read_manifest(root, within(path, "Cargo.toml"))
        if "package" in manifest:
            with reading(within(path, "Cargo.toml")):
                edges = list(_crates_needed(path, manifest, top))
                own = [edge for edge, _ in edges]
                packages[path] = Package(manifest["package"]["name"], path, "cargo", own)
            pending += (edge.path for edge, is_patch in edges if not is_patch)
    return list(packages.values())


def _crates_needed(path: str, manifest: Json, top: Json) -> Iterator[tuple[Edge, bool]]:
    """Yields each dependency on a directory, and whether only the root's `[patch]` leads there."""
    patches = {
        spec.get("package", name): spec["path"]
        for registry in table(top, "patch").values()
        for name, spec in registry.items()
        if isinstance(spec, dict) and "path" in spec
    }
    sections = [manifest, *table(manifest, "target").values()]
    tables = ((key, section) for section in sections for key in _CARGO_TABLES)
    for key, section in tables:
        for name, written in (table(section, key) or table(section, key.replace("-", "_"))).items():
            spec, directory = written, path
            if isinstance(spec, dict) and spec.get("workspace"):
                spec, directory = table(top, "workspace", "dependencies")[name], "."
            spec = spec if isinstance(spec, dict) else {}
            is_weak = key == "dev-dependencies"
            if "path" in spec:
                yield Edge(within(directory, spec["path"]), is_weak), False
            elif patched := patches.get(spec.get("package", name)):
                yield Edge(within(".", patched), is_weak), True


def read_go(root: Path) -> list[Package] | None:
    work = _go_directives(root, "go.work") if (root / "go.work").is_file() else None
    used = (within(".", words[0]) for words in (work or {}).get("use", ()))
    modules = {
        path: _go_directives(root, within(path, "go.mod"))
        for path in (_go_modules_in(root) if work is None else used)
    }
    paths = {}
    for path, directives in modules.items():
        with reading(within(path, "go.mod")):
            paths[directives["module"][0][0]] = path
    packages = []
    for name, path in paths.items():
        replaced = {
            words[0]: within(path, words[-1])
            for words in modules[path].get("replace", ())
            if words[-1].startswith(".")
        }
        # Without go.work, a module comes from the network unless it is replaced.
        local = replaced if work is None else replaced | paths
        required = (words[0] for words in modules[path].get("require", ()))
        edges = [Edge(local[other]) for other in required if other in local]
        packages.append(Package(name, path, "go", edges))
    return packages or None


def _go_modules_in(root: Path) -> Iterator[str]:
    """As Go itself does, this leaves out names that start with a dot or an underscore."""
    for directory, names, files in os.walk(root):
        names[:] = [name for name in names if name[0] not in "._" and name not in _NO_GO_MODULES]
        if "go.mod" in files:
            yield os.path.relpath(directory, root)


def _go_directives(root: Path, path: str) -> dict[str, list[list[str]]]:
    """The words of each line of go.mod or go.work, by its directive."""
    with reading(path):
        text = re.sub(r"//.*", "", read_text_file(root / path))
    directives: dict[str, list[list[str]]] = {}
    for name, block, line in _GO_DIRECTIVE.findall(text):
        rows = (
            ["".join(word) for word in _GO_WORD.findall(row)] for row in (block or line).split("\n")
        )
        directives.setdefault(name, []).extend(filter(None, rows))
    return directives
