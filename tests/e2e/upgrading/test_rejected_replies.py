"""Resuming used to ask again for each reply that an assertion had rejected."""

from tests.support.server import completion, in_turn


def test_retries_ask_again(project, serve):
    server = serve(in_turn(completion("no"), completion("yes")))

    def resume(**keys):
        step = {"prompt": "Well?", "assert": "result.response == 'yes'", **keys}
        plan = {
            "runners": {"ai": {"type": "openai", "url": server.url, "model": "m"}},
            "steps": [step],
        }
        return project.run(plan, "--resume", "ci-parallel-results")

    assert "`retries`" not in resume().stderr
    ran = resume()
    assert (ran.code, "to ask again, set `retries` on the step" in ran.stderr) == (1, True)
    assert resume(retries=1).code == 0
