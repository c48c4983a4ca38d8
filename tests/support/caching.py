"""Plans with `cache`, and what their runs did."""

import os
import stat
from pathlib import Path

BUILD = "mkdir -p dist; cat src/* > dist/all; echo built"


def job(script=BUILD, inputs="src", outputs="dist", **keys):
    cache = {"inputs": inputs, "outputs": outputs, "env": keys.pop("variables", [])}
    return {"id": "a", "run": script, "cache": cache, **keys}


def executed(ran):
    """The jobs that really ran, by their item's key or else their own."""
    ends = (one for one in ran.events if one["event"] == "step_completed" and one["kind"] == "run")
    return sorted(one.get("item_key", one["key"]) for one in ends if not one.get("cached"))


def entries(project):
    return sorted(project.path.glob(".ci-parallel-cache/v1/entries/*"))


def state_of(directory):
    """Each path's mode, and its content or target."""
    state = {}
    for parent, directories, files in os.walk(directory):
        directories[:] = [one for one in directories if "ci-parallel" not in one]
        for path in (os.path.join(parent, name) for name in directories + files):
            mode = os.lstat(path).st_mode
            content = os.readlink(path) if stat.S_ISLNK(mode) else None
            if stat.S_ISREG(mode):
                content = Path(path).read_bytes()
            state[os.path.relpath(path, directory)] = (mode, content)
    return state


# Like tsc, it trusts its own record of what it has built, and does not look at the outputs.
INCREMENTAL = """
    mkdir -p dist
    for source in src/*; do
      line=$(cksum $source)
      grep -qsxF "$line" $STATE || cp $source dist
    done
    cksum src/* > $STATE
"""
