"""Asks git which paths have changed, and tells which packages that affects."""

import os
import posixpath
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ci_parallel.core.globs import PathPatterns, parents_of
from ci_parallel.core.values import Json
from ci_parallel.features.packages.graph import PackageGraph
from ci_parallel.system.git.commands import Git
from ci_parallel.system.git.ranges import Ancestry, Range, range_of_event

_MANIFESTS = [
    f":(glob)**/{name}" for name in ("package.json", "pyproject.toml", "Cargo.toml", "go.mod")
]
# The line of a manifest that names its package.
_NAME_LINE = r'"name"[[:space:]]*:|^[[:space:]]*(name[[:space:]]*=|module[[:space:]])'
_DIFF = ("diff", "--name-only", "-z", "--no-renames", "--no-relative", "--ignore-submodules=none")


class Change(NamedTuple):
    """Paths are relative to the workspace, and so may start with `../`."""

    paths: Sequence[str]
    # The manifests of packages that may have been renamed or removed.
    lost_names: Sequence[str]


async def read_change(
    git: Git, top: Path, root: Path, base: str, github: Json, *, may_fetch: bool
) -> Change:
    """What has changed since the base, committed or not. Raises StepError."""
    ancestry = Ancestry(git, top, may_fetch=may_fetch)
    ranges = [await ancestry.compared(wanted) for wanted in _ranges_since(base, github)]
    paths = (await git.run(top, "ls-files", "-z", "--others", "--exclude-standard")).names
    lost_names = []
    for compared in (*((commits.start, commits.head) for commits in ranges), ("HEAD",)):
        paths += (await git.run(top, *_DIFF, *compared, "--")).names
        for options in (["--diff-filter=D"], ["--diff-filter=M", "--text", f"-G{_NAME_LINE}"]):
            lost_names += (await git.run(top, *_DIFF, *options, *compared, "--", *_MANIFESTS)).names
    paths += _links_to(paths, top, (await git.run(top, "ls-files", "-z", "--stage")).names)
    prefix = root.relative_to(top).as_posix()

    def from_workspace(names: Sequence[str]) -> list[str]:
        return sorted({posixpath.relpath(f"/{name}", f"/{prefix}") for name in names})

    return Change(from_workspace(paths), from_workspace(lost_names))


def _ranges_since(base: str, github: Json) -> list[Range]:
    """For a push to a branch, all its commits count, so a harmless one cannot turn it green."""
    if base != "true":
        return [Range(base, "HEAD")]
    own = range_of_event(github)
    return [own, Range(own.trunk, own.head)] if own.trunk else [own]


def _links_to(paths: Sequence[str], top: Path, index: Sequence[str]) -> list[str]:
    """The tracked symlinks through which a changed file is seen."""
    changed = {name for path in paths for name in (*parents_of(path), path)}
    links = (entry.partition("\t")[2] for entry in index if entry.startswith("120000 "))
    return [link for link in links if os.path.relpath(os.path.realpath(top / link), top) in changed]


def affected_by(change: Change, graph: PackageGraph, ignore: PathPatterns) -> dict[str, str]:
    """Gives the reason for each package that the change affects.

    A package at the root holds the lock file and the shared settings, so its files affect all.
    """
    reasons: dict[str, str] = {}
    for_all = None
    for path in change.paths:
        owners = graph.owners_of(path)
        if not (owners or for_all or is_ignored(path, ignore)):
            for_all = f"{path} has changed, and is in no package"
        for name in owners or (() if path.startswith("../") else graph.at_root):
            reasons.setdefault(name, f"{path} has changed")
    # What depended on such a package no longer has an edge to it.
    for path in change.lost_names:
        if graph.owners_of(path) or not is_ignored(path, ignore):
            for_all = for_all or f"the package of {path} may have been renamed or removed"
    reasons = graph.with_dependents(reasons)
    for name in filter(reasons.__contains__, graph.shared):
        for_all = for_all or f"the root's dev dependency {name} is affected"
    return dict.fromkeys(graph.packages, for_all) | reasons if for_all else reasons


def is_ignored(path: str, ignore: PathPatterns) -> bool:
    """A pattern such as `**/*.md` also holds for the files beside the workspace."""
    inner = path.removeprefix("../" * path.count("../"))
    is_anywhere = any(not glob.base and glob.covers(inner) for glob in ignore.globs)
    return ignore.covers(path) or (inner != path and is_anywhere and not ignore.excludes(inner))
