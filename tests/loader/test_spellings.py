"""Values in a plan as other tools and people spell them."""

import pytest


def test_a_condition_in_capitals(project):
    ran = project.run("- {id: a, if: TRUE, run: echo}\n- {id: b, if: FALSE, run: echo}")
    assert (ran["a"]["status"], ran["b"]["status"]) == ("completed", "skipped")


@pytest.mark.parametrize("key", ["max_parallel", "retries"])
def test_a_number_in_quotes(project, key):
    ran = project.run([{"for_each": [1], "run": "true", key: "2"}])
    assert (ran.code, "remove the quotes" in ran.stderr) == (2, True)
