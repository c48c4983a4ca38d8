"""The providers that `model: PROVIDER/NAME` names, and where each has its URL and its key."""

import re
from collections.abc import Mapping

from msgspec import Struct

from ci_parallel.core.errors import TemplateError, with_hint
from ci_parallel.core.values import Json, describe, did_you_mean, to_text
from ci_parallel.plan.steps import NOTHING, RunnerSpec

# The type of a runner that only stands for the provider that its `model` turns out to name.
BY_MODEL = "by model"


class Provider(Struct, frozen=True):
    """The variables are those of the provider's own SDK. Of several, the first that is set wins."""

    runner_type: str
    # Empty if each customer has their own.
    url: str
    url_variables: tuple[str, ...]
    key_variables: tuple[str, ...]
    # What the API adds to a URL from a variable.
    path: str = ""
    # The port of a variable that has only a host.
    port: int | None = None
    needs_key: bool = True
    # The variable for each header.
    headers: Mapping[str, str] = NOTHING

    def url_variable_in(self, env: Mapping[str, Json]) -> str | None:
        return _first_set(self.url_variables, env)

    def key_variable_in(self, env: Mapping[str, Json]) -> str | None:
        return _first_set(self.key_variables, env)

    def url_in(self, env: Mapping[str, Json]) -> str:
        variable = self.url_variable_in(env)
        url = to_text(env[variable]).strip().rstrip("/") if variable else self.url
        if self.port and "://" not in url:
            url = f"http://{url}" if re.search(r":\d+(/|$)", url) else f"http://{url}:{self.port}"
        return url and url.removesuffix(self.path) + self.path


PROVIDERS = {
    "anthropic": Provider(
        "anthropic",
        "https://api.anthropic.com",
        ("ANTHROPIC_BASE_URL",),
        ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"),
    ),
    "openai": Provider(
        "openai",
        "https://api.openai.com/v1",
        ("OPENAI_BASE_URL",),
        ("OPENAI_API_KEY",),
        headers={"openai-organization": "OPENAI_ORG_ID", "openai-project": "OPENAI_PROJECT_ID"},
    ),
    "gemini": Provider(
        "openai",
        "https://generativelanguage.googleapis.com",
        ("GOOGLE_GEMINI_BASE_URL",),
        ("GOOGLE_API_KEY", "GEMINI_API_KEY"),
        path="/v1beta/openai",
    ),
    "azure": Provider(
        "openai", "", ("AZURE_OPENAI_ENDPOINT",), ("AZURE_OPENAI_API_KEY",), path="/openai/v1"
    ),
    "openrouter": Provider(
        "openai",
        "https://openrouter.ai/api/v1",
        ("OPENROUTER_BASE_URL", "OPENROUTER_API_BASE"),
        ("OPENROUTER_API_KEY",),
    ),
    "ollama": Provider(
        "openai",
        "http://localhost:11434",
        ("OLLAMA_BASE_URL", "OLLAMA_API_BASE", "OLLAMA_HOST"),
        ("OLLAMA_API_KEY",),
        path="/v1",
        port=11434,
        needs_key=False,
    ),
}
_RUNNERS = {
    name: RunnerSpec(name, provider.runner_type, {}, provider=name)
    for name, provider in PROVIDERS.items()
}


def is_built_in(runner: RunnerSpec) -> bool:
    """Whether it is a provider's own runner, which no plan declares."""
    return runner is _RUNNERS.get(runner.name)


def split_model(model: str) -> tuple[RunnerSpec, str]:
    """Returns the provider's runner and the model's own name. Raises TemplateError.

    The name may have slashes of its own, as OpenRouter's do.
    """
    provider, _, name = model.strip().partition("/")
    if provider in _RUNNERS and name:
        return _RUNNERS[provider], name
    hint = f"write PROVIDER/NAME with one of {', '.join(PROVIDERS)}, or declare a runner"
    guess = did_you_mean(provider.lower(), PROVIDERS) if name else None
    problem = "names no model" if provider in _RUNNERS else "does not start with a provider"
    raise TemplateError(with_hint(f"the model {describe(model)} {problem}", guess or hint))


def possible_runners(runner: RunnerSpec) -> list[RunnerSpec]:
    """The runners that this one may stand for, judging by the plan alone."""
    if runner.type != BY_MODEL:
        return [runner]
    fixed = _RUNNERS.get(runner.name.strip().partition("/")[0])
    return [fixed] if fixed else list(_RUNNERS.values())


def _first_set(variables: tuple[str, ...], env: Mapping[str, Json]) -> str | None:
    return next((name for name in variables if to_text(env.get(name, "")).strip()), None)
