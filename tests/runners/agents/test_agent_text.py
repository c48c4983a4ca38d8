"""How text and variables are handed to the agent CLIs. tests/real checks what they make of it."""

import json
import tomllib

import pytest

from tests.support.fake_agents import Agent, answer, saved


def test_claude_code_is_told_not_to_interpret_the_prompt(project):
    agent = Agent(project)
    agent.run("claude-code", {"prompt": "/init"})
    assert (agent.prompt(), json.loads(agent.call()["stdin"])["client_composed"]) == ("/init", True)


@pytest.mark.parametrize(
    ("prompt", "stored"),
    [("/init", "/init"), ("@a @{b} !{c} !{}", "@a @!{}{b} !!{}{c} !!{}{}")],
)
def test_gemini_gets_a_command_that_lasts_as_long_as_the_job(project, prompt, stored):
    agent = Agent(project)
    turn = ["cp .gemini/commands/* bin", *answer("gemini-cli")]
    assert agent.run("gemini-cli", {"prompt": prompt}, turns=[turn]).code == 0
    assert tomllib.loads((project / f"bin{agent.prompt()}.toml").read_text()) == {"prompt": stored}
    assert list((project / ".gemini/commands").iterdir()) == []


def test_a_command_that_gemini_did_not_load_fails_the_job(project):
    record = {"type": "user", "content": [{"text": "/ci-parallel-prompt-a"}]}
    saved(project, ".gemini/tmp/p/chats/session-0-s1.jsonl", record)
    ran = Agent(project).run("gemini-cli", {"prompt": "@a"})
    assert "did not pass the prompt on as written" in ran.error


def test_a_home_that_cannot_hold_the_command_is_named(project):
    project.write(".gemini/commands", "a file")
    error = Agent(project).run("gemini-cli", {"prompt": "@a"}).only["error"]
    assert (error["code"], "Set GEMINI_CLI_HOME" in error["message"]) == ("START_FAILED", True)


@pytest.mark.parametrize("system", ["a\n\n\nb", "Use ${read_file_ToolName}."])
def test_a_system_prompt_that_gemini_would_rewrite_goes_into_the_prompt(project, system):
    agent = Agent(project)
    agent.run("gemini-cli", {"prompt": "x", "system": system})
    assert agent.prompt() == f"{system}\n\nx"


def test_a_turn_that_gemini_would_forget_is_told_in_the_prompt(project):
    agent = Agent(project)
    agent.run("gemini-cli", {"prompt": "? one"}, {"prompt": "two", "resume": True})
    assert "--resume" not in agent.words(1)
    assert "<user>\n? one\n</user>" in agent.prompt(1)


def test_geminis_commands_get_back_what_it_is_not_shown_but_not_its_key(project):
    agent = Agent(project)
    script = """bash -c 'echo "$GITHUB_SHA,$SURFACE,$OWN,$GEMINI_API_KEY"'"""
    turn = [f"{script} > launcher", f"GEMINI_CLI=1 {script} > command", *answer("gemini-cli")]
    env = {"GITHUB_SHA": "abc", "SURFACE": "Github", "GEMINI_API_KEY": "its-key"}
    env["BASH_ENV"] = str(project.write("own.sh", "OWN=1"))
    agent.run("gemini-cli", turns=[turn], env=env)
    assert (project / "launcher").read_text() == ",,,its-key\n"
    assert (project / "command").read_text() == "abc,Github,1,\n"
