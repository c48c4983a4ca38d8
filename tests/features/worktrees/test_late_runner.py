"""A runner whose URL a job writes to $GITHUB_ENV is still a part of the fingerprint."""

import pytest

from tests.support.server import echo


@pytest.mark.parametrize("is_within", [False, True])
def test_another_model_is_asked_again(project, serve, is_within):
    server = serve(echo)
    project.write("a.txt", "a")
    project.commit()
    start = [{"run": f'echo URL={server.url} >> "$GITHUB_ENV"'}]
    edit = {"worktree": True, "steps": [*start * is_within, {"prompt": "hi", "save_to": "a.txt"}]}
    project.write(".git/info/exclude", "plan.yml")
    resume = ["--resume", "ci-parallel-results"]
    for model, arguments in [("small", []), ("small", resume), ("large", resume)]:
        runners = {"ai": {"type": "openai", "url": "{{ env.URL }}", "model": model}}
        plan = {"runners": runners, "steps": [*start * (not is_within), edit]}
        assert project.run(plan, *arguments).code == 0
    assert [seen.json["model"] for seen in server.seen] == ["small", "large"]
