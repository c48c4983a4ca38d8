"""Repositories for the examples of a monorepo and of sharded tests."""

import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.documents import yaml_blocks
from tests.support.project import ROOT

WORKSPACES = {"app": ["core"], "core": [], "site": []}
# The names of the tests of `write_test_suite`. The two of one letter share a file.
CASES = [f"test_{letter}{number}" for letter in "abcdefghijkl" for number in (1, 2)]
# The tests' own packages, of which pytest and coverage also work under another Python.
PACKAGES = Path(pytest.__file__).parents[1]


def write_monorepo(project):
    shutil.copytree(ROOT / "examples", project / "examples")
    project.write(".gitignore", "dist\nnode_modules\n.npm\n")
    project.write(".npmrc", "offline=true\naudit=false\nupdate-notifier=false\n")
    project.write("package.json", {"name": "root", "workspaces": ["packages/*"]})
    for name, uses in WORKSPACES.items():
        sources = " ".join(["src/*", *(f"../{used}/dist/*" for used in uses)])
        package = {
            "name": f"@acme/{name}",
            "version": "1.0.0",
            "dependencies": {f"@acme/{used}": "1.0.0" for used in uses},
            "scripts": {"build": f"mkdir -p dist && cp {sources} dist", "test": "sh test/run"},
        }
        project.write(f"packages/{name}/package.json", package)
        project.write(f"packages/{name}/src/{name}.js", name)
        project.write(f"packages/{name}/test/run", f"test -e dist/{name}.js")
    subprocess.run(["npm", "install"], cwd=project.path, env=project.env, check=True)


def write_test_suite(project, url):
    """Each test covers one function, which asks the server at `url` whether to pass.

    `bin` gets the commands `pytest` and `coverage`, which need nothing to be installed.
    """
    shutil.copytree(ROOT / "examples", project / "examples")
    project.write(".coveragerc", "[run]\nrelative_files = true\ninclude = library.py\n")
    function = 'def {0}():\n    return urlopen("{1}/{0}").read()\n'
    functions = [function.format(name, url) for name in CASES]
    project.write("library.py", "from urllib.request import urlopen\n" + "".join(functions))
    for pair in zip(CASES[::2], CASES[1::2], strict=True):
        tests = [f'def {name}():\n    assert library.{name}() == b"pass"\n' for name in pair]
        project.write(f"tests/{pair[0][:-1]}.py", "import library\n" + "".join(tests))
    for tool in ("pytest", "coverage"):
        variables = f"PYTHONPATH={PACKAGES} PYTEST_DISABLE_PLUGIN_AUTOLOAD=1"
        script = f'#!/bin/sh\n{variables} exec python3 -m {tool} "$@"'
        project.write(f"bin/{tool}", script).chmod(0o755)


def coverage_recipe():
    (plan,) = [text for text in yaml_blocks().values() if "coverage combine" in text]
    return plan
