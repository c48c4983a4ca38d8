"""Against a real model server. The model may be tiny, so only protocol, shape and usage are judged."""

import json
import os
import re
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

import pytest

from tests.support.project import ROOT

pytestmark = [
    pytest.mark.model,
    pytest.mark.skipif(
        "MODEL_SERVER_URL" not in os.environ, reason="needs MODEL_SERVER_URL and MODEL_SERVER_MODEL"
    ),
]


def plan_for(kind, *steps, **settings):
    runner = {
        "type": kind,
        "url": os.environ["MODEL_SERVER_URL"] + "/v1",
        "model": os.environ["MODEL_SERVER_MODEL"],
    }
    return {"runners": {"ai": {**runner, **settings}}, "steps": list(steps)}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("kind", ["openai", "openai-responses"])
def test_each_item_gets_valid_json_and_its_usage(project, kind, stream):
    schema = {
        "type": "object",
        "required": ["kind"],
        "properties": {"kind": {"enum": ["animal", "plant"]}},
    }
    step = {
        "for_each": ["cat", "oak", "eel", "fern"],
        "prompt": "What is a {{ item }}?",
        "output_schema": schema,
        "temperature": 0,
        "max_tokens": 200,
    }
    ran = project.run(plan_for(kind, step, stream=stream))
    assert ran.code == 0, ran
    for result in ran.only["results"]:
        assert result["output"]["kind"] in ("animal", "plant")
        assert min(result["usage"]["input_tokens"], result["usage"]["output_tokens"]) > 0


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("kind", ["openai", "openai-responses", "anthropic"])
def test_a_conversation_and_a_cap_that_is_obeyed(project, kind, stream):
    ask = {
        "prompt": "Say hello.",  # to most other prompts, a tiny model gives a long answer
        "temperature": 0,
        "max_tokens": 300,
    }
    capped = {
        "id": "capped",
        "prompt": "Tell a long story.",
        "temperature": 0,
        "max_tokens": 4,
        "tolerate": 1,
    }
    ran = project.run(
        plan_for(
            kind, {"id": "a", **ask}, {"id": "b", **ask, "resume": True}, capped, stream=stream
        )
    )
    assert ran.code == 0, ran
    assert (
        bool(ran["a"]["response"]),
        ran["b"]["usage"]["input_tokens"] > ran["a"]["usage"]["input_tokens"] > 0,
    ) == (True, True)
    assert (ran["capped"]["error"]["code"], ran["capped"]["usage"]["output_tokens"]) == (
        "TRUNCATED",
        4,
    )


@pytest.mark.parametrize("path", ["docs/security.md", "ci_parallel/engine/job.py"])
def test_the_estimate_is_within_a_quarter_of_the_servers_count(project, path):
    project.write("text", (ROOT / path).read_text("utf-8")[:2000].encode())
    plan = plan_for("openai", {"prompt": "{{ 'text' | read }}", "max_tokens": 1, "tolerate": 1})
    estimate = re.search(r"about ([\d,]+) tokens in", project.run(plan, "--dry-run").stdout)[1]
    counted = project.run(plan).only["usage"]["input_tokens"]
    assert int(estimate.replace(",", "")) == pytest.approx(counted, rel=0.25)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("kind", ["openai", "openai-responses", "anthropic"])
def test_a_prompt_that_does_not_fit_the_context_is_truncated(project, kind, stream, small_context):
    step = {"prompt": "The fox rests. " * 1000 + "Say hello.", "temperature": 0, "max_tokens": 20}
    ran = project.run(plan_for(kind, step, stream=stream, model=small_context))
    assert ran.error.startswith("TRUNCATED: the server read only"), ran


@pytest.fixture(scope="module")
def small_context():
    """The same model with a context of 256 tokens, made through Ollama's own API."""
    name, url = "small-context", os.environ["MODEL_SERVER_URL"] + "/api"
    body = {"model": name, "from": os.environ["MODEL_SERVER_MODEL"], "parameters": {"num_ctx": 256}}
    send = build_opener(ProxyHandler({})).open
    try:
        send(f"{url}/create", json.dumps(body | {"stream": False}).encode()).close()
    except HTTPError:
        pytest.skip("needs Ollama")
    yield name
    send(Request(f"{url}/delete", json.dumps({"model": name}).encode(), method="DELETE")).close()


@pytest.mark.parametrize("kind", ["openai", "openai-responses", "anthropic"])
def test_a_prompt_that_the_server_has_cached_is_not_taken_for_a_cut_one(project, kind):
    step = {"for_each": [1, 2], "max_parallel": 1, "tolerate": "all", "max_tokens": 1}
    ran = project.run(plan_for(kind, step | {"prompt": "The fox rests. " * 200 + "{{ item }}"}))
    assert "the server read only" not in ran.stderr
    assert all(result["usage"]["input_tokens"] > 600 for result in ran.only["results"])


@pytest.mark.parametrize(
    ("provider", "variable", "path"),
    [
        ("ollama", "OLLAMA_HOST", ""),
        ("openai", "OPENAI_BASE_URL", "/v1"),
        ("anthropic", "ANTHROPIC_BASE_URL", ""),
    ],
)
def test_a_plan_of_one_line_prints_a_reply(project, provider, variable, path):
    model = f"{provider}/{os.environ['MODEL_SERVER_MODEL']}"
    plan = f"- {{model: {model}, prompt: Say hello., temperature: 0}}"
    ran = project.run(plan, env={variable: os.environ["MODEL_SERVER_URL"] + path})
    assert ran.code == 0, ran
    assert ran.only["response"].strip() in ran.stderr
    assert ran.only["usage"]["output_tokens"] > 0
