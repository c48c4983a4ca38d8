"""The cache and the review can each be removed in the way that the architecture page says."""

import ast
import shutil

import pytest

from tests.support.project import ROOT

# Each feature's keys, and a step that uses one.
KEYS = {
    "cache": (["cache"], {"run": "true", "cache": {"inputs": "a.txt", "outputs": []}}),
    "review": (["diff", "findings"], {"for_each": {"diff": True}, "run": "true"}),
}
PLAN = """
    - {id: edit, for_each: {glob: "*.txt"}, worktree: true, run: "echo new >> {{ item }}"}
    - {id: land, apply: edit}
    - {id: read, run: cat a.txt, artifacts: a.txt}
"""


class WithoutEntries(ast.NodeTransformer):
    """Drops the imports of a feature, the entries that use them, and the entries for its keys."""

    def __init__(self, feature, keys=()):
        self.package, self.keys, self.names = f"ci_parallel.features.{feature}.", keys, set()

    def uses_it(self, node):
        return any(getattr(inner, "id", None) in self.names for inner in ast.walk(node))

    def visit_ImportFrom(self, node):
        if not node.module.startswith(self.package):
            return node
        self.names.update(alias.name for alias in node.names)
        return None

    def visit_List(self, node):
        node.elts = [entry for entry in self.generic_visit(node).elts if not self.uses_it(entry)]
        return node

    def visit_Dict(self, node):
        entries = zip(self.generic_visit(node).keys, node.values, strict=True)
        kept = [
            (key, value)
            for key, value in entries
            if getattr(key, "value", None) not in self.keys and not self.uses_it(value)
        ]
        return ast.Dict([key for key, _ in kept], [value for _, value in kept])

    def visit_FunctionDef(self, node):
        if self.uses_it(self.generic_visit(node)):
            node.body = [ast.Pass()]
        return node

    def rewrite(self, path):
        path.write_text(ast.unparse(self.visit(ast.parse(path.read_text()))))


@pytest.mark.parametrize("feature", KEYS)
def test_the_package_runs_plans_without_it(project, tmp_path, feature):
    keys, step = KEYS[feature]
    package = tmp_path / "copy/ci_parallel"
    shutil.copytree(ROOT / "ci_parallel", package)
    shutil.rmtree(package / "features" / feature)
    WithoutEntries(feature).rewrite(package / "run/features.py")
    WithoutEntries(feature, keys).rewrite(package / "loader/format.py")

    project.write("a.txt", "old\n")
    project.commit()
    # The copy must not count towards the package's coverage.
    project.env = {name: value for name, value in project.env.items() if "COVERAGE" not in name}
    env = {"PYTHONPATH": str(package.parent)}
    assert project.run(PLAN, "--dry-run", env=env).code == 0
    ran = project.run(PLAN, env=env)
    assert (ran.code, ran["read"]["response"]) == (0, "old\nnew")
    rejected = project.run([step], env=env)
    assert (rejected.code, f"unknown key '{keys[0]}'" in rejected.stderr) == (2, True)
