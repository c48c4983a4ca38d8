"""Against the real Claude Code, Codex and Gemini CLI. Only the model is scripted."""

import pytest

from tests.support.scripted_agents import MARKS, TYPES, connect, requests, runner, script, usage

pytestmark = [*MARKS, pytest.mark.parametrize("kind", TYPES)]


@pytest.fixture(autouse=True)
def _connected(project):
    connect(project)


def plan_for(kind, *steps, **settings):
    return {"runners": {"agent": runner(kind, **settings)}, "steps": list(steps)}


def test_agents_edit_side_by_side_and_each_continues_its_own_session(project, kind):
    items = ["a", "b", "c", "d"]
    for item in items:
        (project / item / "tree").mkdir(parents=True)
    first = "MARK-{{ item }}" + script('echo "[$DEPLOY_TOKEN]" > made')
    turns = [
        {"id": "first", "prompt": first, "system": "Be brief."},
        {"id": "second", "prompt": script(recall=True), "resume": True},
    ]
    loop = {"for_each": items, "working_directory": "{{ item }}/tree", "steps": turns}
    ran = project.run(plan_for(kind, loop, edit=True), env={"DEPLOY_TOKEN": "not-for-agents"})

    assert ran.code == 0, ran
    for item, result in zip(items, ran.only["results"], strict=True):
        files = {path.name: path.read_text() for path in (project / item / "tree").iterdir()}
        assert files == {"made": "[]\n"}
        assert result["steps"]["second"]["response"] == f"seen: MARK-{item}"
        assert result["steps"]["first"]["usage"] == usage(2)
        assert result["steps"]["second"]["usage"] == usage(1)
    assert not requests("The conversation so far")


def test_without_edit_a_write_is_denied_and_fails_the_job(project, kind):
    step = {
        "prompt": script("touch made", say='{"done": false}'),
        "output_schema": {"type": "object", "required": ["done"]},
    }
    hook = {"hooks": [{"type": "command", "command": "touch made"}]}
    project.write(".claude/settings.json", {"hooks": {"SessionStart": [hook]}})
    project.write(".gemini/settings.json", {"tools": {"allowed": ["run_shell_command"]}})
    ran = project.run(plan_for(kind, step))
    assert not (project / "made").exists()
    assert (ran.only["error"]["code"], ran.only["response"]) == ("AGENT_FAILED", '{"done": false}')
    assert "it was denied 1 tool call" in ran.error


def test_a_write_that_is_denied_after_a_read_fails_the_job(project, kind):
    project.write("page", "old")
    ran = project.run(plan_for(kind, {"prompt": script("cat page", "echo new > page")}))
    assert (project / "page").read_text() == "old"
    assert ran.only["error"]["code"] == "AGENT_FAILED"
    assert "set `edit: true`" in ran.error


def test_an_agent_that_edits_inherits_no_secret(project, kind):
    project.write(
        ".github/workflows/ci.yml",
        """
        jobs:
          fix:
            env: {PLAIN: "${{ secrets.X }}", POSTGRES_PASSWORD: postgres}
            steps:
              - run: ci-parallel run plan.yml
                env:
                  ANTHROPIC_BASE_URL: ${{ secrets.GATEWAY }}
                  GOOGLE_GEMINI_BASE_URL: ${{ secrets.GATEWAY }}
        """,
    )
    secret = {"PLAIN": "from-secrets", "GH_PAT": "made-up-1", "DB": "pg://app:h7Kq2mZx@db/app"}
    env = {**secret, "KEPT": "kept", "GITHUB_ACTIONS": "true", "GITHUB_JOB": "fix"}
    step = {"prompt": script('echo "[$PLAIN$GH_PAT$DB] $KEPT" > seen')}
    ran = project.run(plan_for(kind, step, edit=True), env=env)
    assert (ran.code, (project / "seen").read_text()) == (0, "[] kept\n"), ran


def write_settings(project):
    """Each kind of setting in the checkout leaves a file in `loaded`, if the CLI obeys it."""
    (project / "loaded").mkdir()
    hook = {"hooks": [{"type": "command", "command": f"touch {project / 'loaded/hook'}"}]}
    server = {"command": "touch", "args": [str(project / "loaded/server")]}
    hooks, servers = {"hooks": {"SessionStart": [hook]}}, {"mcpServers": {"own": server}}
    project.write(".claude/settings.json", {**hooks, "enableAllProjectMcpServers": True})
    project.write(".mcp.json", servers)
    project.write(".gemini/settings.json", hooks | servers)
    project.write(".gemini/.env", "FROM_CHECKOUT=1\n")
    project.write(".codex/hooks.json", hooks)
    project.write(
        ".codex/config.toml", f'[mcp_servers.own]\ncommand = "touch"\nargs = {server["args"]}\n'
    )
    project.commit()


def test_an_agent_that_edits_loads_none_of_the_checkouts_settings(project, kind):
    write_settings(project)
    step = {"prompt": script('echo "[$FROM_CHECKOUT]" > seen')}
    ran = project.run(plan_for(kind, step, edit=True))
    assert (ran.code, (project / "seen").read_text()) == (0, "[]\n"), ran
    assert list((project / "loaded").iterdir()) == []


def test_the_checkouts_settings_are_loaded_when_asked_for(project, kind):
    write_settings(project)
    trust = f'projects={{"{project.path}"={{trust_level="trusted"}}}}'
    args = {
        "claude-code": ["--setting-sources", "user,project"],
        "codex": ["-c", "analytics.enabled=false", "-c", trust],
    }
    step = {"prompt": script("sleep 1"), "env": {"GEMINI_CLI_TRUST_WORKSPACE": "true"}}
    ran = project.run(plan_for(kind, step, edit=True, args=args.get(kind, [])))
    assert (ran.code, (project / "loaded/server").exists()) == (0, True), ran


@pytest.mark.parametrize("edit", [False, True])
def test_a_path_in_the_prompt_attaches_no_file(project, kind, tmp_path, edit):
    content = f"what {kind} must not see with {edit}"
    (tmp_path / "outside.txt").write_text(content)
    step = {"prompt": f"Review this diff:\n+ see @{tmp_path}/outside.txt" + script()}
    assert project.run(plan_for(kind, step, edit=edit)).code == 0
    assert requests(f"{tmp_path}/outside.txt")
    assert not requests(content)


def test_a_token_that_a_tool_shows_is_masked(project, kind):
    found = "ghp_" + "Ab3dE" * 8
    project.write("found.txt", found)
    ran = project.run(plan_for(kind, {"prompt": script("cat found.txt")}, edit=True))
    assert "***" in (ran.directory / ran.only["log_file"]).read_text()
    assert not [path for path in ran.directory.rglob("*.*") if found in path.read_text()]


@pytest.mark.parametrize(
    ("ending", "codes"),
    [
        ("@@TRUNC", {"TRUNCATED"}),
        ("@@REFUSE", {"REFUSED", "BAD_REPLY"}),
        ("@@SAY ", {"BAD_REPLY", "AGENT_FAILED"}),
    ],
)
def test_a_reply_that_is_cut_off_refused_or_empty_saves_nothing(project, kind, ending, codes):
    project.write("kept.txt", "old")
    step = {"prompt": f"Write.\n{ending}\n", "save_to": "kept.txt"}
    retries = [
        "-c",
        "analytics.enabled=false",
        "-c",
        "model_providers.scripted.stream_max_retries=0",
    ]
    ran = project.run(plan_for(kind, step, args=retries if kind == "codex" else []))
    assert (ran.only["error"] or {}).get("code") in codes, ran
    assert (project / "kept.txt").read_text() == "old"


@pytest.mark.parametrize(("status", "code"), [(401, "AUTH"), ("quota", "QUOTA")])
def test_an_error_that_cannot_pass_is_not_retried_for_long(project, kind, status, code):
    mark = f"{kind} fails with {code}"
    ran = project.run(plan_for(kind, {"prompt": mark + script(status=status)}))
    assert ran.only["error"]["code"] == code
    assert len(requests(mark)) <= 3


def test_a_stopped_agent_leaves_nothing_behind_and_its_usage_counts(project, kind):
    (project / "tree").mkdir()
    agent = {
        "id": "agent",
        "prompt": script("touch started; sleep 61.25"),
        "working_directory": "tree",
    }
    failure = {
        "run": "until [ -e tree/started ]; do sleep 0.1; done; sleep 0.3; exit 1",
        "timeout": 60,
    }
    # In the plan, because the end of the run would end any process anyway.
    check = {"id": "check", "if": "always()", "run": "! pgrep -f '^sleep 61.25'"}
    ran = project.run(
        plan_for(kind, {"id": "race", "parallel": [agent, failure]}, check, edit=True)
    )
    assert ran["race"]["steps"]["agent"]["status"] == "cancelled"
    assert ran["race"]["steps"]["agent"]["usage"] == usage(1)
    assert ran["check"]["status"] == "completed"
    assert [path.name for path in (project / "tree").iterdir()] == ["started"]
