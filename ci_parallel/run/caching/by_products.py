"""Files that a job writes among its own inputs, such as a tool's cache. They are not in its key."""

import os
from collections.abc import Collection, Mapping

from ci_parallel.core.path_patterns import PathPatterns, parents_of
from ci_parallel.run.caching.declared import Declared
from ci_parallel.store.cache.key import digest_of
from ci_parallel.store.cache.notes import Notes
from ci_parallel.system.file_sets.git_status import ignored_among
from ci_parallel.system.file_sets.inputs import Snapshot
from ci_parallel.system.file_sets.tree import Tree

CACHE_TAG = "CACHEDIR.TAG"
VIRTUAL_ENVIRONMENT = "pyvenv.cfg"


def in_tool_caches(tree: Tree, inputs: Snapshot, patterns: PathPatterns) -> set[str]:
    """Bytecode, and what is in a directory that is tagged as a cache, unless `inputs` names it.

    Some tools tag a virtual environment too, but its packages decide what a job does.
    """
    caches = tuple(
        f"{directory}/"
        for directory in {parent for path in inputs.contents for parent in parents_of(path)}
        if os.path.exists(tree.absolute(f"{directory}/{CACHE_TAG}"))
        and not os.path.exists(tree.absolute(f"{directory}/{VIRTUAL_ENVIRONMENT}"))
        and not any(f"{glob.base}/".startswith(f"{directory}/") for glob in patterns.globs)
    )
    return {path for path in inputs.contents if is_bytecode(path) or path.startswith(caches)}


def known_by_products(inputs: Snapshot, notes: Notes) -> set[str]:
    """One that somebody else has changed since the job wrote it is an input again."""
    return {
        path
        for path, content in inputs.contents.items()
        if notes.by_products and _mark(path, content) in notes.by_products
    }


def new_by_products(
    tree: Tree, before: Snapshot, after: Snapshot, declared: Declared, env: Mapping[str, str]
) -> set[str]:
    """What the job has created, and either git ignores or `inputs` does not list."""
    created = after.contents.keys() - before.contents.keys()
    certain = {path for path in created if not declared.inputs.covers(path)}
    return certain | ignored_among(tree, sorted(created - certain), env)


def marks_of(paths: Collection[str], inputs: Snapshot) -> frozenset[str]:
    """For the notes, which hold no name, since a name may hold a secret."""
    present = (path for path in paths if path in inputs.contents and not is_bytecode(path))
    return frozenset(_mark(path, inputs.contents[path]) for path in present)


def is_bytecode(path: str) -> bool:
    """Any Python process may write it, and it only stands for a source file beside it."""
    return "__pycache__" in path.split("/")


def _mark(path: str, content: str) -> str:
    return digest_of([path, content])
