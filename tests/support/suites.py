"""Repositories for the examples of a monorepo and of timed shards."""

import shutil
import subprocess

from tests.support.project import ROOT

WORKSPACES = {"app": ["core"], "core": [], "site": []}


def write_monorepo(project):
    shutil.copytree(ROOT / "examples", project / "examples")
    project.write(".gitignore", "dist\nnode_modules\n.npm\n")
    project.write(".npmrc", "offline=true\naudit=false\nupdate-notifier=false\n")
    project.write("package.json", {"name": "root", "workspaces": ["packages/*"]})
    for name, uses in WORKSPACES.items():
        sources = " ".join(["src/*", *(f"../{one}/dist/*" for one in uses)])
        package = {
            "name": f"@acme/{name}",
            "version": "1.0.0",
            "dependencies": {f"@acme/{one}": "1.0.0" for one in uses},
            "scripts": {"build": f"mkdir -p dist && cp {sources} dist", "test": "sh test/run"},
        }
        project.write(f"packages/{name}/package.json", package)
        project.write(f"packages/{name}/src/{name}.js", name)
        project.write(f"packages/{name}/test/run", f"test -e dist/{name}.js")
    subprocess.run(["npm", "install"], cwd=project.path, env=project.env, check=True)


def write_test_suite(project):
    """Each test covers one function. The first takes longer than all the others."""
    shutil.copytree(ROOT / "examples", project / "examples")
    project.write(".coveragerc", "[run]\nrelative_files = true\n")
    project.write("library.py", "".join(f"def {name}():\n    return 1\n" for name in "abcd"))
    for name in "abcd":
        body = f"time.sleep({5 * (name == 'a')}); assert library.{name}()"
        project.write(f"tests/test_{name}.py", f"import time, library\ndef test_{name}(): {body}\n")
