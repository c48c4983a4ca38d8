"""`run`, `http` and `prompt`: from a checked step to what its runner is asked to do."""

import os
import shlex
from collections.abc import Iterator

from ci_parallel.core.plan import JobSpec, RunnerChoice, RunnerSpec
from ci_parallel.core.results import Kind
from ci_parallel.core.specs import Cancel, HttpSpec, Poll, PromptSpec, RunSpec
from ci_parallel.core.structs import replace
from ci_parallel.core.templates.shell.script import Script, parse_script
from ci_parallel.core.templates.template import Template, TemplateSyntaxError, parse_template
from ci_parallel.core.times import parse_duration
from ci_parallel.loader.caching import build_cache, reuse_of
from ci_parallel.loader.context import BuildContext
from ci_parallel.loader.diagnostics import SourceFile, Span
from ci_parallel.loader.included_files import read_included
from ci_parallel.loader.late_values import build_late_values, expecting
from ci_parallel.loader.processes import with_process_keys, without_effect
from ci_parallel.loader.runners import (
    RunnerDeclaration,
    choose,
    count_runner_templates,
    visible_runners,
    wrong_kind,
)
from ci_parallel.loader.tree import Map, Seq, is_template
from ci_parallel.system.files import reason

_NAMED_SHELLS = {
    "bash": "bash --noprofile --norc -eo pipefail {0}",
    "sh": "sh -e {0}",
    "python": "python {0}",
    "pwsh": "pwsh -command \". '{0}'\"",
}
_POSIX_SHELLS = frozenset({"bash", "sh", "dash", "ash", "ksh", "zsh"})
_USE_ENV = "hand the value in through `env:` and read the variable"
_POLL_SECONDS = 2.0


def build_job(section: Map, kind: Kind, context: BuildContext, *, in_sequence: bool) -> JobSpec:
    chain = choose(section, kind, context)
    runner = chain[0] if chain else None
    for one in chain:
        for error in _inabilities(section, one, context):
            context.diagnostics.add(*error)
    build = {Kind.RUN: _run, Kind.HTTP: _http, Kind.PROMPT: _prompt}[kind]
    late_values = build_late_values(section, context)
    inherited = with_process_keys(section, context).inherited
    publishes = not section.get("async") or bool(section.get("resume"))
    is_continued = "rounds" in section and bool(section.get("resume"))
    return JobSpec(
        kind=kind,
        details=build(section, runner, context),
        runner=runner.spec if runner else None,
        retries=section.get("retries", context.inherited.retries),
        reuse=reuse_of(section, context),
        shares_conversation=kind is Kind.PROMPT and ((in_sequence and publishes) or is_continued),
        retries_assertions="retries" in section,
        late_values=late_values,
        runner_choice=_runner_choice(section, kind, context),
        fallbacks=tuple(one.spec for one in chain[1:]),
        lock=context.templates().optional(section, "lock"),
        display=inherited.display,
        idle_timeout=inherited.idle_timeout,
        stop_grace=inherited.stop_grace,
        cache=build_cache(section, context),
    )


def _runner_choice(section: Map, kind: Kind, context: BuildContext) -> RunnerChoice | None:
    depth = count_runner_templates(section, kind, context)
    if not depth:
        return None
    options: dict[str, RunnerSpec | str | None] = {}
    for name, runner in visible_runners(context).items():
        if runner.kind and runner.kind.serves == kind:
            runner.is_used = True
            errors = _inabilities(section, runner, context)
            options[name] = next((f"{message}; {hint}" for _, message, hint in errors), runner.spec)
        else:
            options[name] = (
                wrong_kind(runner, kind) if runner.kind and "runner" in section else None
            )
    return RunnerChoice(depth, options)


def shell_of(section: Map, context: BuildContext) -> tuple[str, ...] | None:
    if "shell" not in section:
        return context.inherited.shell
    try:
        words = shlex.split(_NAMED_SHELLS.get(section["shell"], section["shell"]))
    except ValueError:
        words = []
    if not any("{0}" in word for word in words[1:]):
        hint = (
            f"write {', '.join(_NAMED_SHELLS)}, or a command with {{0}} for the script, "
            f"as in `perl {{0}}`"
        )
        context.diagnostics.add(
            section.spans["shell"], f"'{section['shell']}' is not a shell", hint
        )
        return None
    return tuple(words)


def _run(section: Map, runner: RunnerDeclaration | None, context: BuildContext) -> RunSpec:
    templates, command = context.templates(), section["run"]
    stdin = templates.optional(section, "stdin")
    if isinstance(command, Seq):
        if "shell" in section:
            message = "a `run` that is a list runs without a shell"
            context.diagnostics.add(
                section.key_spans["shell"], message, "remove `shell`, or write a script"
            )
        return RunSpec(
            tuple(templates.template(command, at) for at in range(len(command))), None, stdin
        )

    shell, span = shell_of(section, context), section.spans["run"]
    if "\0" in command:
        context.diagnostics.add(span, "a script cannot hold a NUL character", "write printf '\\0'")
        return RunSpec(Script(()))
    template = templates.template(section, "run")
    if shell and template.expressions and not _POSIX_SHELLS & set(map(os.path.basename, shell)):
        message = f"a template cannot be passed as data to `{shell[0]}`"
        context.diagnostics.add(span.narrowed_to("{{"), message, _USE_ENV)
    try:
        return RunSpec(parse_script(template), shell, stdin)
    except TemplateSyntaxError as error:
        context.diagnostics.add(span.narrowed_to(error.snippet), str(error), _USE_ENV)
        return RunSpec(Script(()))


def _http(section: Map, runner: RunnerDeclaration | None, context: BuildContext) -> HttpSpec | None:
    templates, request = context.templates(), section["http"]
    parent, key = section.place_of("http", "url")
    if key not in parent:
        return None
    url = templates.template(parent, key)
    has_base = runner.section.was_given("url") if runner else section.was_given("runner")
    has_base |= count_runner_templates(section, Kind.HTTP, context) > 0
    if not has_base and not url.source.lower().lstrip().startswith(
        ("http://", "https://", "{{", "${{", "http{{")
    ):
        hint = "start it with http:// or https://, or name an http runner that has a `url`"
        context.diagnostics.add(parent.spans[key], f"'{url.source}' is not a URL", hint)
    if not isinstance(request, Map):
        return HttpSpec(url, parse_template("GET"))

    if "json" in request and "body" in request:
        context.diagnostics.add(
            request.key_spans["body"], "a request has one body", "keep `json` or `body`"
        )
    has_body = "json" in request or "body" in request
    headers = request.get("headers", {})
    spec = HttpSpec(
        url,
        templates.optional(request, "method") or parse_template("POST" if has_body else "GET"),
        {name: templates.template(headers, name) for name in headers},
        templates.mapping(request, "query"),
        (templates.data(request, "json"),) if "json" in request else None,
        templates.optional(request, "body"),
        follow_redirects=request.get("follow_redirects", True),
    )
    if "expect_status" in request and not is_template(request["expect_status"]):
        spec = replace(spec, **expecting(request["expect_status"], request.get("follow_redirects")))
    return _with_follow_ups(spec, request, context)


def _with_follow_ups(spec: HttpSpec, request: Map, context: BuildContext) -> HttpSpec:
    templates = context.templates("submitted", "reply")
    if (poll := request.get("poll")) is not None:
        every = parse_duration(poll.get("every", _POLL_SECONDS))
        spec = replace(
            spec,
            poll=Poll(templates.optional(poll, "url"), templates.expression(poll, "until"), every),
        )
    if "url" in (cancel := request.get("cancel", ())):
        method = templates.optional(cancel, "method") or parse_template("POST")
        spec = replace(spec, cancel=Cancel(templates.template(cancel, "url"), method))
    return spec


def _prompt(section: Map, runner: RunnerDeclaration | None, context: BuildContext) -> PromptSpec:
    templates = context.templates()
    resume = section.get("resume")
    max_tokens, temperature = section.get("max_tokens"), section.get("temperature")
    is_branch = bool(section.get("async")) and "for_each" not in section
    return PromptSpec(
        text=_text_or_file(section, "prompt", context) or Template("", ()),
        system=_text_or_file(section, "system", context),
        model=templates.optional(section, "model"),
        max_tokens=None if is_template(max_tokens) or max_tokens is None else int(max_tokens),
        temperature=None if is_template(temperature) else temperature,
        recalls=is_branch if resume is None else resume,
        continues=bool(resume),
        attach=templates.listed(section, "attach"),
    )


def _inabilities(
    section: Map, runner: RunnerDeclaration, context: BuildContext
) -> Iterator[tuple[Span, str, str]]:
    """Each reason why the runner cannot take this job, as a place, a message and a hint."""
    assert runner.kind
    yield from without_effect(section, runner)
    if runner.kind.serves is not Kind.PROMPT:
        return
    for key in ("model", "max_tokens", "temperature"):
        if key in section and key not in runner.kind.options:
            message = f"the runner '{runner.name}' has no way to pass on `{key}`"
            yield section.key_spans[key], message, "remove it, and set it on the agent"
    if "attach" in section and "attach" not in runner.kind.options:
        message = f"the runner '{runner.name}' takes no attachments; only the model APIs do"
        yield section.key_spans["attach"], message, "name the file in the prompt instead"
    has_model = section.was_given("model") or runner.section.was_given("model")
    if "model" in runner.kind.options and not (has_model or runner.kind.has_default_model):
        hint = f"set `model` on this step or on the runner '{runner.name}'"
        yield section.key_spans["prompt"], "there is no default model", hint
    if context.inherited.usd_budget and not runner.kind.knows_cost(runner.section):
        message = f"a budget in usd needs a price, and the runner '{runner.name}' has none"
        hint = "add `price: {input: …, output: …}` in USD per million tokens, or budget in tokens"
        yield context.inherited.usd_budget, message, hint


def _text_or_file(section: Map, key: str, context: BuildContext) -> Template | None:
    if isinstance(section.get(key), Map) and not _inline_file(section, key, context):
        return None
    return context.templates().optional(section, key)


def _inline_file(section: Map, key: str, context: BuildContext) -> bool:
    given = section[key]
    if "file" not in given or is_template(given["file"]):
        return False
    name, span = given["file"], given.spans["file"]
    try:
        file = read_included(name, key, context)
        text = file.text.replace("\r\n", "\n")
        if not text.strip():
            raise ValueError("it is empty")
    except (OSError, ValueError) as error:
        hint = "give the path of a text file, relative to the plan or to the workspace"
        context.diagnostics.add(
            span, f"cannot read the prompt file '{name}': {reason(error)}", hint
        )
        return False
    section[key] = text
    source_file = SourceFile(file.name, text)
    section.spans[key] = Span(source_file, end_line=text.count("\n"))
    return True
