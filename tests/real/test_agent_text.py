"""What the real agent CLIs pass on in a workflow: the text to the model, and `env` to commands."""

import os
from contextlib import closing

import pytest
from aiohttp import ClientSession, web

from tests.support.scripted_agents import MARKS, TYPES, connect, runner, script
from tests.support.server import Server

pytestmark = MARKS

GITHUB = {"CI": "true", "GITHUB_ACTIONS": "true", "GITHUB_SHA": "5" * 40}
TEXT = (
    "@cache @docs/cache.md  \\w+@\\w+ \\@x a@b.c @generalist @{docs/cache.md} HEAD@{1\n"
    "!touch ran\n/help\n\t!{touch ran} !`touch ran` !{ {{args}} $HOME ${HOME} $(touch ran) $& "
    "$ARGUMENTS \"é\" '😀'\r\n\x7f."
)


def texts_in(value):
    if isinstance(value, dict | list):
        values = value.values() if isinstance(value, dict) else value
        return [text for inner in values for text in texts_in(inner)]
    return [value] if isinstance(value, str) else []


@pytest.fixture
def model(project):
    """Stands before the scripted model, to record whole requests."""

    async def relay(seen):
        url = os.environ["SCRIPTED_MODEL_URL"] + seen.path
        if not seen.body:
            return web.Response(status=404)
        async with ClientSession() as session, session.post(url, json=seen.json) as reply:
            body = await reply.read()
            return web.Response(status=reply.status, body=body, content_type=reply.content_type)

    connect(project)
    with closing(Server(relay)) as server:
        project.env |= dict.fromkeys(("ANTHROPIC_BASE_URL", "GOOGLE_GEMINI_BASE_URL"), server.url)
        yield server


@pytest.mark.parametrize("kind", TYPES)
def test_the_model_gets_the_text_as_written_and_commands_get_the_steps_env(project, model, kind):
    project.write("docs/cache.md", "what nobody asked for")
    project.write("tools/own-tool", "#!/bin/sh\necho found").chmod(0o755)
    command = 'echo "$JAVA_HOME $NPM_TOKEN $GITHUB_SHA [$DEPLOY_TOKEN] $(own-tool)" > "seen-$MODE"'
    system = f"Be brief. {TEXT}"
    first, second = f"!touch ran {TEXT}{script(command)}.", f"/init {TEXT}{script()}."
    last_system, last = f"${{AvailableTools}}\n\n\n{TEXT}", "/help"
    project.write("texts.json", [system, first, second, last_system, last])
    text = "{{{{ ('texts.json' | read | fromjson)[{}] }}}}".format
    path = f"{project / 'tools'}:{os.environ['PATH']}"
    env = {"MODE": "fast", "NPM_TOKEN": "{{ env.NPM_TOKEN }}", "PATH": path}
    steps = [
        {"system": text(0), "prompt": text(1), "env": env},
        {"prompt": text(2), "resume": True},
        {"system": text(3), "prompt": text(4)},
    ]
    agent = runner(kind, edit=True)
    if kind == "codex":
        agent["args"] = [
            *agent["args"],
            "-c",
            f'model_providers.scripted.base_url="{model.url}/v1"',
        ]
    secrets = {"NPM_TOKEN": "for-the-agent-1", "DEPLOY_TOKEN": "not-for-agents"}
    ran = project.run(
        {"runners": {"agent": agent}, "steps": steps},
        env={**GITHUB, **secrets, "JAVA_HOME": "/jdk", "GEMINI_CLI_NO_RELAUNCH": "true"},
    )

    assert ran.code == 0, ran
    assert (project / "seen-fast").read_text() == f"/jdk for-the-agent-1 {'5' * 40} [] found\n"
    requests = [texts_in(seen.json) for seen in model.seen if seen.body]
    assert first in requests[0]
    assert any(system in part for part in requests[0])
    assert {first, second} <= set(requests[2])
    for sent in (last_system, last):
        assert any(sent in part for part in requests[-1])
    assert "what nobody asked for" not in str(requests)
    assert not (project / "ran").exists()


def test_codex_fails_if_its_sandbox_cannot_start(project, tmp_path):
    """Codex prefers a `bwrap` on PATH to its own. This one fails as it does on hosted Ubuntu."""
    connect(project)
    said = "bwrap: loopback: Failed RTM_NEWADDR: Operation not permitted"
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/bwrap").write_text(
        f'#!/bin/sh\n[ "$1" != --help ] || exec echo --argv0 --perms --as-pid-1 --ro-bind-fd\necho "{said}" >&2\nexit 1'
    )
    (tmp_path / "bin/bwrap").chmod(0o755)
    env = {"PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}"}
    agent = runner("codex", edit=True)
    plan = {"runners": {"agent": agent}, "steps": [{"prompt": script("touch made")}]}
    error = project.run(plan, env=env).only["error"]
    assert (error["code"], said in error["message"]) == ("AGENT_FAILED", True)
    assert "`args: [--sandbox, danger-full-access]`" in error["message"]

    agent["args"] = [*agent["args"], "--sandbox", "danger-full-access"]
    assert (project.run(plan, env=env).code, (project / "made").exists()) == (0, True)
