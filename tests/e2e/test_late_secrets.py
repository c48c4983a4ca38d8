"""Secrets that become known only during the run, and what masking must not cost."""

import hashlib

import pytest

from tests.support.server import completion, in_turn, status

VALUE = "late-4f7a9c21d3"
TOKEN = "ghp_" + "Ab3dE9fG" * 5
MASK_IT = {"run": "echo ::add-mask::$(cat value)"}
RESUME = ("--resume", "ci-parallel-results")


def files_with(directory, text):
    paths = (path for path in directory.rglob("*") if path.is_file())
    return [path.name for path in paths if text.encode() in path.read_bytes()]


def with_model(server, *steps):
    return {"runners": {"ai": {"type": "openai", "url": server.url, "model": "m"}}, "steps": steps}


def test_what_a_later_step_masks_is_masked_in_all_that_was_written(project):
    project.write("value", VALUE)
    cut = "x " * 146
    steps = [
        {"id": "a", "run": "cat value; cp value text; cp value $(cat value)", "artifacts": "*t*"},
        {"run": r"printf '\0' | cat - value > binary", "artifacts": "binary"},
        {"for_each": "{{ step.a.lines }}", "run": f": {cut}{{{{ item }}}}"},
        {"run": "cat value; printf %0190d 0; exit 1", "tolerate": 1},
        {"run": "seq 300000; cat value", "save_to": "saved"},
        MASK_IT,
    ]
    ran = project.run(steps)
    assert ran.code == 0, ran
    assert files_with(ran.directory, VALUE[:6]) + files_with(ran.directory, VALUE[-6:]) == []
    assert [path.name for path in (ran.directory / "artifacts").iterdir()] == ["text"]
    assert (project / "saved").read_text().endswith(VALUE)
    assert [event["seq"] for event in ran.events] == list(range(1, len(ran.events) + 1))
    index = hashlib.sha256((ran.directory / "artifacts.jsonl").read_bytes()).hexdigest()
    assert ran.events[-1]["artifact_index_sha256"] == index


def test_shards_with_late_masks_still_merge(project):
    project.write("value", VALUE)
    steps = [{"run": "cat value | tee out; echo ok > fine", "artifacts": ["out", "fine"]}, MASK_IT]
    plan = [{"for_each": [1], "shard": True, "steps": steps}]
    project.run(plan, "--shard", "1/1", "--output-dir", "shard")
    (project / "fine").unlink()
    merged = project.cli("merge", "plan.yml", "shard")
    assert (merged.code, (project / "fine").read_text()) == (0, "ok\n"), merged
    assert files_with(project / "shard", VALUE) + files_with(merged.directory, VALUE) == []


def test_only_the_answer_that_holds_a_late_secret_is_asked_for_again(project, serve):
    project.write("value", VALUE)
    server = serve(lambda seen: completion(VALUE if seen.prompt == "tell" else "ok"))
    prompts = [{"prompt": "tell"}, {"prompt": "Read {{ 'value' | read }}"}]
    project.run(with_model(server, *prompts, {"prompt": "tell", "system": "unused later"}))
    for asked in (3, 4):
        ran = project.run(with_model(server, *prompts, MASK_IT), *RESUME)
        assert (len(server.seen), files_with(ran.directory, VALUE)) == (asked, [])


def test_a_patch_that_holds_a_late_secret_is_not_kept(project):
    project.write("value", VALUE)
    project.commit()
    ran = project.run([{"worktree": True, "run": "cp value copy"}, MASK_IT])
    assert (files_with(ran.directory, VALUE), "shows a secret" in ran.stderr) == ([], True)


def test_a_replys_token_is_masked_and_later_steps_get_it(project, serve):
    server = serve(in_turn({"access_token": "opaque-value"}, "ok"))
    header = {"x-session": "{{ step.login.access_token }}"}
    steps = [
        {"id": "login", "http": server.url, "save_to": "reply"},
        {"http": {"url": server.url, "headers": header}},
    ]
    ran = project.run(steps)
    assert (files_with(ran.directory, "opaque-value"), "opaque-value" in ran.stderr) == ([], False)
    assert server.seen[1].headers["x-session"] == "opaque-value"
    assert "opaque-value" in (project / "reply").read_text()


def test_a_value_that_is_sent_as_a_credential_is_masked_where_it_was_printed(project, serve):
    project.write("value", VALUE)
    header = {"Authorization": "Bearer {{ step.a.response }}"}
    server = serve(in_turn(status(200, "ok", x_subject_token=VALUE[::-1])))
    request = {"http": {"url": server.url, "headers": header}, "reuse": True}
    ran = project.run([{"id": "a", "run": "cat value"}, request])
    assert files_with(ran.directory, VALUE) + files_with(ran.directory, VALUE[::-1]) == []


@pytest.mark.parametrize(
    "step",
    [
        {"run": "head -c 20 token; sleep 0.1; tail -c +21 token"},
        {"run": "cp token copy", "artifacts": "copy"},
        {"for_each": {"file": "token"}, "steps": ["true"]},
        {"run": 'echo "db_password=$(cut -c 5- token)" >> "$GITHUB_OUTPUT"'},
    ],
    ids=["printed in two parts", "an artifact", "an item", "an output"],
)
def test_a_secret_is_found_wherever_it_first_turns_up(project, step):
    project.write("token", TOKEN)
    ran = project.run([step])
    assert (ran.code, files_with(ran.directory, TOKEN[4:16])) == (0, [])


def test_a_token_that_a_model_invents_costs_no_answer(project, serve):
    server = serve(lambda seen: completion(f"Use {TOKEN} in the test."))
    save = {"prompt": "Write a test.", "save_to": "test.txt", "artifacts": "test.txt"}
    for _ in range(2):
        ran = project.run(with_model(server, save, "cat test.txt"), *RESUME)
    assert (len(server.seen), files_with(ran.directory, "***")) == (1, [])


def test_a_committed_sample_costs_no_answer_and_no_patch(project, serve):
    project.write("docs.md", f"Log in with {TOKEN} at db://app:h7Kq2mZx@host\n")
    project.commit()
    server = serve(lambda seen: completion(seen.prompt))
    steps = [
        "cat docs.md",
        {"prompt": "{{ 'docs.md' | read }}"},
        {"worktree": True, "run": "cp docs.md copy.md"},
    ]
    for _ in range(2):
        ran = project.run(with_model(server, *steps), *RESUME)
    assert (ran.code, len(server.seen), files_with(ran.directory, "***")) == (0, 1, [])
    assert ran["step_3"]["changes"]["patch_file"]


def test_a_token_in_a_diff_of_a_commit_is_not_masked(project):
    project.write("test.py", f"{TOKEN}\n")
    project.commit()
    project.write("test.py", "new\n")
    project.commit()
    ran = project.run([{"for_each": {"diff": "HEAD~1"}, "run": "echo {{ item.patch }}"}])
    assert TOKEN in ran.only["results"][0]["response"]
