"""The workspaces of npm, pnpm, Yarn and Bun."""

import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import yaml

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

MANIFEST = "package.json"
_PNPM_WORKSPACE = "pnpm-workspace.yaml"
_LOCK_FILES = {"yarn.lock": "yarn", "bun.lock": "bun", "bun.lockb": "bun"}
_TABLES = ("dependencies", "devDependencies", "peerDependencies", "optionalDependencies")
_PATH = re.compile(r"(?:(?:file|link|portal):|workspace:(?=\.)|(?=\.\.?/))(.*)")
_ALIAS = re.compile(r"(?:workspace|npm):(@?[^@]+)@.*")
# Such a dependency is fetched from elsewhere, whatever its name.
_REMOTE = re.compile(r"(?!workspace:|catalog:|npm:).*[:/]")


def read_javascript(root: Path) -> list[Package] | None:
    """Returns None if there is no such workspace. Raises StepError."""
    top, pnpm = read_manifest(root, MANIFEST), read_manifest(root, _PNPM_WORKSPACE, _parse_yaml)
    if "packages" not in pnpm and "workspaces" not in top:
        return None
    with reading(_PNPM_WORKSPACE if "packages" in pnpm else MANIFEST):
        kind = "pnpm" if "packages" in pnpm else _kind_of(root, top)
        patterns = pnpm["packages"] or [] if "packages" in pnpm else _patterns_in(top)
        manifests = _members(root, ".", patterns, kind)
    names = {path: _name_of(root, path, manifest) for path, manifest in manifests.items()}
    paths = {name: path for path, name in names.items()}
    with reading(MANIFEST):
        links = _Links(paths, top, pnpm, by_name=kind != "pnpm" or _links_plain_ranges(root, pnpm))
        shared = set(links.targets(".", table(top, "devDependencies")))
    packages = []
    for path, manifest in manifests.items():
        with reading(within(path, MANIFEST)):
            edges = [
                Edge(target, is_weak=key != "dependencies")
                for key in _TABLES
                for target in links.targets(path, table(manifest, key))
            ]
            scripts = list(table(manifest, "scripts"))
        packages.append(Package(names[path], path, kind, edges, scripts, path in shared))
    return packages


def _parse_yaml(text: str) -> Json:
    try:
        return yaml.safe_load(text)
    except yaml.YAMLError as error:
        raise ValueError(" ".join(str(error).split())) from None


def _kind_of(root: Path, top: Json) -> str:
    declared = top.get("packageManager", "").partition("@")[0]
    locked = (kind for name, kind in _LOCK_FILES.items() if (root / name).exists())
    return declared if declared in ("npm", "pnpm", "yarn", "bun") else next(locked, "npm")


def _patterns_in(manifest: Json) -> list[str]:
    written = manifest.get("workspaces") or []
    patterns = written.get("packages", []) if isinstance(written, dict) else written
    if not isinstance(patterns, list):
        raise ValueError("`workspaces` must be a list")
    return patterns


def _members(root: Path, directory: str, patterns: Sequence[str], kind: str) -> dict[str, Json]:
    """The manifests by directory. In Yarn a member may have members of its own."""
    included = [within(directory, text) for text in patterns if not text.startswith("!")]
    excluded = [within(directory, text[1:]) for text in patterns if text.startswith("!")]
    members = {}
    for path in directories_with(root, MANIFEST, included):
        # `!a/**` leaves out `a` too.
        if not (matches_any(path, excluded) or matches_any(f"{path}/", excluded)):
            members[path] = manifest = read_manifest(root, within(path, MANIFEST))
            if kind == "yarn" and path != directory:
                members |= _members(root, path, _patterns_in(manifest), kind)
    return members


def _name_of(root: Path, path: str, manifest: Json) -> str:
    parent, own = posixpath.split(path)
    scope = posixpath.basename(parent)
    return str(
        manifest.get("name") or (f"{scope}/{own}" if scope.startswith("@") else (root / path).name)
    )


def _links_plain_ranges(root: Path, pnpm: Json) -> bool:
    settings = root / ".npmrc"
    text = settings.read_bytes() if settings.is_file() else b""
    in_npmrc = re.search(rb"(?m)^\s*link-workspace-packages\s*=\s*(true|deep)", text)
    return bool(pnpm.get("linkWorkspacePackages", in_npmrc))


class _Links:
    """Finds the directories that dependencies are linked to."""

    def __init__(self, paths: Mapping[str, str], top: Json, pnpm: Json, *, by_name: bool) -> None:
        """`paths` are the members' by name. `by_name` says that a plain range links to a member."""
        self._paths, self._by_name = paths, by_name
        self._catalogs = {"default": table(pnpm, "catalog"), **table(pnpm, "catalogs")}
        self._overrides = {
            **table(top, "resolutions"),
            **table(top, "overrides"),
            **table(top, "pnpm", "overrides"),
            **table(pnpm, "overrides"),
        }

    def targets(self, directory: str, dependencies: Mapping[str, str]) -> Iterator[str]:
        for name, spec in dependencies.items():
            if spec.startswith("catalog:"):
                catalog = table(self._catalogs, spec.removeprefix("catalog:") or "default")
                yield from self._target(".", name, str(catalog.get(name, spec)))
            else:
                yield from self._target(directory, name, spec)
            if isinstance(override := self._overrides.get(name), str):
                yield from self._target(".", name, override)

    def _target(self, directory: str, name: str, spec: str) -> Iterator[str]:
        alias = _ALIAS.fullmatch(spec)
        is_local = spec.startswith("workspace:") or (self._by_name and not _REMOTE.match(spec))
        if path := _PATH.fullmatch(spec):
            yield within(directory, path[1])
        elif is_local and (target := self._paths.get(alias[1] if alias else name)):
            yield target
