"""`model: PROVIDER/NAME`, `defaults.model`, and runners without a `url`."""

import openai
import pytest

from ci_parallel.plan.providers import PROVIDERS
from tests.support.server import completion, providers_at, reply, status

KEY = "Zk8vq2Lw9xTb4RmA"
# The variables of each provider that speaks OpenAI's API, and the path that its SDK is given.
OPENAI_STYLE = {
    "openai": ("OPENAI_BASE_URL", "OPENAI_API_KEY", ""),
    "gemini": ("GOOGLE_GEMINI_BASE_URL", "GEMINI_API_KEY", "/v1beta/openai/"),
    "azure": ("AZURE_OPENAI_ENDPOINT", "AZURE_OPENAI_API_KEY", "/openai/v1/"),
    "openrouter": ("OPENROUTER_API_BASE", "OPENROUTER_API_KEY", ""),
    "ollama": ("OLLAMA_HOST", "OLLAMA_API_KEY", "/v1"),
}


def greet(seen):
    return reply(seen, f"{seen.json['model']} says hi")


@pytest.fixture
def server(serve, project):
    server = serve(greet)
    project.env |= providers_at(server.url)
    return server


def ask(model=None, **keys):
    return {"prompt": "Hi?", **({"model": model} if model else {}), **keys}


def sent(server):
    return sorted((seen.path, seen.json["model"]) for seen in server.seen)


@pytest.mark.parametrize("provider", OPENAI_STYLE)
def test_the_request_is_that_of_the_sdk(project, serve, provider):
    url_variable, key_variable, path = OPENAI_STYLE[provider]
    server = serve(greet)
    env = {url_variable: f"{server.url}/", key_variable: KEY}
    assert project.run([ask(f"{provider}/org/name:7b")], env=env).code == 0
    with openai.OpenAI(base_url=server.url + path, api_key=KEY) as client:
        messages = [{"role": "user", "content": "Hi?"}]
        client.chat.completions.create(model="org/name:7b", messages=messages)
    ours, theirs = ((seen.target, seen.headers["authorization"], seen.json) for seen in server.seen)
    assert ours == theirs


@pytest.mark.parametrize(
    ("provider", "env", "url"),
    [
        ("anthropic", {}, "https://api.anthropic.com"),
        ("openai", {"OPENAI_BASE_URL": " "}, "https://api.openai.com/v1"),
        ("gemini", {}, "https://generativelanguage.googleapis.com/v1beta/openai"),
        ("openrouter", {}, "https://openrouter.ai/api/v1"),
        (
            "azure",
            {"AZURE_OPENAI_ENDPOINT": "https://a.test/openai/v1/"},
            "https://a.test/openai/v1",
        ),
        ("ollama", {}, "http://localhost:11434/v1"),
        ("ollama", {"OLLAMA_HOST": "gpu"}, "http://gpu:11434/v1"),
        ("ollama", {"OLLAMA_HOST": "0.0.0.0:80"}, "http://0.0.0.0:80/v1"),
        ("ollama", {"OLLAMA_BASE_URL": "http://a/v1", "OLLAMA_HOST": "b"}, "http://a/v1"),
    ],
)
def test_the_url(provider, env, url):
    assert PROVIDERS[provider].url_in(env) == url


@pytest.mark.parametrize(
    ("model", "env", "header", "value"),
    [
        ("anthropic/m", {"ANTHROPIC_API_KEY": KEY}, "x-api-key", KEY),
        ("anthropic/m", {"ANTHROPIC_AUTH_TOKEN": KEY}, "authorization", f"Bearer {KEY}"),
        (
            "gemini/m",
            {"GOOGLE_API_KEY": KEY, "GEMINI_API_KEY": "b"},
            "authorization",
            f"Bearer {KEY}",
        ),
        ("openai/m", {"OPENAI_PROJECT_ID": "proj"}, "openai-project", "proj"),
        ("openai/m", {"ANTHROPIC_API_KEY": KEY}, "authorization", None),
    ],
)
def test_the_headers(project, server, model, env, header, value):
    assert project.run([ask(model)], env=env).code == 0
    assert server.seen[0].headers.get(header) == value


def test_a_reply_is_printed_and_logged_also_when_it_is_reused(project, server):
    for options in ([], ["--resume", "ci-parallel-results"]):
        ran = project.run([ask("ollama/m", id="a"), ask("ollama/n", quiet=True)], *options)
        assert ("\nm says hi\n" in ran.stderr, "n says hi" in ran.stderr) == (True, False)
        assert (ran.directory / ran["a"]["log_file"]).read_text() == "m says hi\n"
    assert len(server.seen) == 2


def test_a_printed_reply_has_no_secret_and_no_control_code(project, server):
    server.handler = lambda seen: completion(f"\x1b]0;title\x07{KEY}")
    ran = project.run([ask("openai/m")], env={"OPENAI_API_KEY": KEY})
    assert ("***" in ran.stderr, "\x1b" in ran.stderr, KEY in ran.stderr) == (True, False, False)
    assert KEY not in (ran.directory / ran.only["log_file"]).read_text()


def test_each_item_may_name_its_provider(project, server):
    ran = project.run([ask("{{ item }}", for_each=["anthropic/a", "ollama/b"])])
    assert (ran.code, sent(server)) == (0, [("/v1/chat/completions", "b"), ("/v1/messages", "a")])
    ran = project.run([ask("{{ item }}", for_each=["gpt"])])
    assert "the model 'gpt' does not start with a provider" in ran.error


def test_the_default_model_reaches_a_sub_plan_and_leaves_a_named_runner_alone(project, server):
    plan = {
        "inputs": {"model": {"default": "anthropic/default"}},
        "defaults": {"model": "{{ inputs.model }}"},
        "runners": {"agent": {"type": "command", "command": ["cat"]}},
        "steps": [ask(), ask("ollama/own"), ask(runner="agent"), {"plan": {"steps": [ask()]}}],
    }
    assert project.run(plan).code == 0
    expected = [("/v1/chat/completions", "own"), *[("/v1/messages", "default")] * 2]
    assert sent(server) == expected
    server.seen.clear()
    assert project.run(project.cli("materialize", "plan.yml").stdout).code == 0
    assert sent(server) == expected


def test_a_runner_that_applies_gets_the_model_as_it_is_written(project, server):
    runners = {"gateway": {"type": "openai", "url": f"{server.url}/gateway"}}
    project.write(".github/ci-parallel.yml", {"defaults": {"model": "ollama/m"}})
    ran = project.run(
        {"runners": runners, "steps": [ask("anthropic/m")]}, env={"OPENAI_API_KEY": KEY}
    )
    assert (ran.code, sent(server)) == (0, [("/gateway/chat/completions", "anthropic/m")])
    assert "authorization" not in server.seen[0].headers
    assert project.run([ask()]).only["response"] == "m says hi"


def test_a_default_runner_wins_over_the_default_model_with_a_warning(project, server):
    runners = {"agent": {"type": "command", "command": ["cat"]}}
    defaults = {"runner": "agent", "model": "ollama/m"}
    ran = project.run({"runners": runners, "defaults": defaults, "steps": [ask()]})
    assert (ran.only["response"], "`defaults.model` is not used" in ran.stderr) == ("Hi?", True)


@pytest.mark.parametrize(
    ("kind", "variable", "path"),
    [
        ("openai", "OPENAI_API_KEY", "/chat/completions"),
        ("openai-responses", "OPENAI_API_KEY", "/responses"),
        ("anthropic", "ANTHROPIC_API_KEY", "/v1/messages"),
    ],
)
def test_a_runner_without_a_url_gets_its_providers(project, server, kind, variable, path):
    server.handler = lambda seen: status(400)
    for own, key in (({}, KEY), ({"api_key_env": "MINE"}, KEY[::-1])):
        plan = {"runners": {"ai": {"type": kind, "model": "m", **own}}, "steps": [ask()]}
        project.run(plan, env={variable: KEY, "MINE": KEY[::-1]})
        assert (server.seen[-1].path, key in str(server.seen[-1].headers)) == (path, True)


@pytest.mark.parametrize("where", ["plan", "step", "job"])
@pytest.mark.parametrize("runners", [{}, {"ai": {"type": "openai"}}])
def test_a_key_that_was_found_goes_to_no_url_of_the_plan(project, serve, where, runners):
    server = serve(greet)
    env = {"OPENAI_BASE_URL": server.url}
    export = {"run": f"echo OPENAI_BASE_URL={server.url} >> $GITHUB_ENV"}
    plan = {
        "plan": {"env": env, "steps": [ask("openai/m")]},
        "step": {"steps": [ask("openai/m", env=env)]},
        "job": {"steps": [export, ask("openai/m")]},
    }[where] | {"runners": runners}
    ran = project.run(plan, env={"OPENAI_API_KEY": KEY})
    assert (ran.code > 0, server.seen, "goes only to a URL" in ran.stderr) == (True, [], True)
    assert project.run(plan).code == 0


@pytest.mark.parametrize(
    ("model", "missing"),
    [
        ("anthropic/m", "ANTHROPIC_API_KEY"),
        ("gemini/{{ env.HOME }}", "GOOGLE_API_KEY"),
        ("{{ inputs.model }}", "OPENAI_API_KEY"),
        ("azure/m", "AZURE_OPENAI_ENDPOINT"),
    ],
)
def test_what_is_missing_is_named_before_anything_runs(project, model, missing):
    plan = {"inputs": {"model": {"default": "openai/m"}}, "steps": ["touch ran", ask(model)]}
    ran = project.run(plan)
    assert (ran.code, missing in ran.stderr, (project / "ran").exists()) == (2, True, False)
    assert missing in project.run(plan, "--dry-run").stdout
    assert project.run(plan, "--mock").code == 0


def test_an_earlier_step_may_set_the_key_and_no_command_inherits_it(project, server):
    steps = [{"run": f"echo OPENAI_API_KEY={KEY} >> $GITHUB_ENV"}, ask("openai/m")]
    assert project.run(steps).code == 0
    assert server.seen[0].headers["authorization"] == f"Bearer {KEY}"
    steps = ['test -z "$OPENAI_API_KEY"', ask("{{ item }}", for_each=["openai/m"])]
    assert project.run(steps, env={"OPENAI_API_KEY": KEY}).code == 0


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        ([ask()], "add `model: PROVIDER/NAME`"),
        ([ask("gpt-5")], "write PROVIDER/NAME with one of anthropic, openai"),
        ([ask("antropic/m")], "did you mean 'anthropic'"),
        ([ask("openai/")], "names no model"),
        ({"defaults": {"model": "m"}, "steps": ["true"]}, "does not start with a provider"),
        ({"budget": {"usd": 1}, "steps": [ask("openai/m")]}, "declare a runner with `price"),
    ],
)
def test_a_mistake_is_found_in_the_plan(project, plan, message):
    project.write("plan.yml", plan)
    ran = project.cli("validate", "plan.yml")
    assert (ran.code, message.lower() in ran.stderr.lower()) == (2, True), ran


def test_a_worktree_step_is_not_reused_under_another_default_model(project, server):
    project.commit()
    for model in ("a", "a", "b"):
        plan = {"defaults": {"model": f"ollama/{model}"}, "steps": [ask(worktree=True)]}
        assert project.run(plan, "--resume", "ci-parallel-results").code == 0
    assert [seen.json["model"] for seen in server.seen] == ["a", "b"]
