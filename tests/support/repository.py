"""Looks at real repositories, for the tests of `worktree` and `apply`."""

import os
import stat
from pathlib import Path

_OURS = {".git", "ci-parallel-results", "shards", "plan.yml"}


def files_in(directory):
    """Each file's bytes and whether it is executable, or a link's target."""
    found = {}
    for parent, directories, names in os.walk(directory):
        directories[:] = set(directories) - _OURS
        for path in (Path(parent, name) for name in {*names, *directories} - _OURS):
            name = str(path.relative_to(directory))
            if path.is_symlink():
                found[name] = os.readlink(path)
            elif path.is_file():
                found[name] = (path.read_bytes(), bool(path.stat().st_mode & stat.S_IXUSR))
    return found


def texts_in(directory):
    return {name: content[0].decode() for name, content in files_in(directory).items()}


def git_directory_of(project):
    return {path: path.read_bytes() for path in (project / ".git").rglob("*") if path.is_file()}


def leftovers_of(project):
    return list(Path(project.env["TMPDIR"]).iterdir())


def edits(*scripts, **keys):
    """A loop with a worktree for each script."""
    step = {"id": "edit", "for_each": list(scripts), "worktree": True, "run": "eval {{ item }}"}
    return {**step, **keys}


def landing(tolerate=0, **keys):
    return {"id": "land", "apply": {"from": "edit", **keys}, "tolerate": tolerate}


def codes_of(step):
    return [one["error"]["code"] if one["error"] else one["status"] for one in step["results"]]
