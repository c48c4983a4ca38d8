"""Two items that write one file used to pass, with the last one's content."""

import pytest


@pytest.mark.parametrize("key", ["save_to", "artifacts"])
def test_each_item_gets_its_own_file(project, key):
    def run(name):
        step = {
            "for_each": ["a", "b"],
            "max_parallel": 1,
            "run": f"echo {{{{ item }}}} | tee {name}",
        }
        return project.run([{**step, key: name}])

    ran = run("report")
    assert (ran.code, "with {{ loop.index }} in the name" in ran.stderr) == (1, True)
    assert run("report-{{ loop.index }}").code == 0
