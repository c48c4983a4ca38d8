"""Turns a checked `run`, `http` or `prompt` step into what its runner is asked to do."""

import os
import posixpath
import shlex
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from ci_parallel.core.errors import TemplateError
from ci_parallel.core.files import FILES
from ci_parallel.core.results import Display, Kind
from ci_parallel.core.shapes import AMOUNT, Field
from ci_parallel.core.structs import replace
from ci_parallel.core.units import parse_duration
from ci_parallel.core.values import Json, describe, parse_json, to_text
from ci_parallel.loader.checker import is_surely_valid
from ci_parallel.loader.context import BuildContext, ModelDeclaration, RunnerDeclaration
from ci_parallel.loader.diagnostics import SourceFile, Span
from ci_parallel.loader.document import Map, Seq, is_template
from ci_parallel.loader.format import EXPECTED_STATUS, MAX_TOKENS
from ci_parallel.loader.included_files import read_included
from ci_parallel.loader.runners import choose, count_runner_templates, visible_runners, wrong_kind
from ci_parallel.plan.specs import Cancel, HttpSpec, Poll, PromptSpec, RunSpec
from ci_parallel.plan.steps import JobSpec, LateValue, RunnerChoice, RunnerSpec
from ci_parallel.system.files import reason
from ci_parallel.templates.lookup import Names
from ci_parallel.templates.scripts import Script, parse_script
from ci_parallel.templates.template import Template, TemplateSyntaxError, parse_template

_DURATIONS = ("idle_timeout", "stop_grace")

_REDIRECTS = frozenset({301, 302, 303, 307, 308})
# These differ between runs, so a step that counted as reading them would never be reused.
_VARYING_NAMES = frozenset({"run", "env", "github", "loop"})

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
    """`in_sequence` says that the job is in a `steps` list, whose prompts share a conversation."""
    chain = choose(section, kind, context)
    runner = chain[0] if chain else None
    for candidate in chain:
        for error in _reasons_unfit(section, candidate, context):
            context.diagnostics.add(*error)
    build = {Kind.RUN: _run, Kind.HTTP: _http, Kind.PROMPT: _prompt}[kind]
    late_values = build_late_values(section, context)
    inherited = with_process_keys(section, context).inherited
    publishes = not section.get("async") or bool(section.get("resume"))
    is_continued = "rounds" in section and bool(section.get("resume"))
    job = JobSpec(
        kind=kind,
        details=build(section, runner, context),
        runner=runner.spec if runner else None,
        retries=section.get("retries", context.inherited.retries),
        reuse=section.get("reuse", context.inherited.reuse),
        shares_conversation=kind is Kind.PROMPT and ((in_sequence and publishes) or is_continued),
        retries_assertions="retries" in section,
        late_values=late_values,
        runner_choice=_runner_choice(section, kind, context),
        fallbacks=tuple(fallback.spec for fallback in chain[1:]),
        lock=context.templates().optional(section, "lock"),
        display=inherited.display,
        idle_timeout=inherited.idle_timeout,
        stop_grace=inherited.stop_grace,
    )
    for add_keys in context.state.builders.job_keys:
        job = add_keys(job, section, context)
    return job


def _runner_choice(section: Map, kind: Kind, context: BuildContext) -> RunnerChoice | None:
    """Lists the runners that a template may name, each with its spec or the reason against it."""
    depth = count_runner_templates(section, kind, context)
    if not depth:
        return None
    options: dict[str, RunnerSpec | str | None] = {}
    for name, runner in visible_runners(context).items():
        if runner.kind and runner.kind.serves == kind:
            runner.is_used = True
            errors = _reasons_unfit(section, runner, context)
            options[name] = next((f"{message}; {hint}" for _, message, hint in errors), runner.spec)
        else:
            options[name] = (
                wrong_kind(runner, kind) if runner.kind and "runner" in section else None
            )
    return RunnerChoice(depth, options)


def shell_of(section: Map, context: BuildContext) -> tuple[str, ...] | None:
    """Returns the command line of the step's shell, with `{0}` for the script."""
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
            tuple(templates.template(command, index) for index in range(len(command))), None, stdin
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
        spec = replace(
            spec, **_status_fields(request["expect_status"], request.get("follow_redirects"))
        )
    return _with_follow_ups(spec, request, context)


def _with_follow_ups(spec: HttpSpec, request: Map, context: BuildContext) -> HttpSpec:
    """Adds the `poll` and `cancel` requests."""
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


def _reasons_unfit(
    section: Map, runner: RunnerDeclaration, context: BuildContext
) -> Iterator[tuple[Span, str, str]]:
    """Yields each reason why the runner cannot take this job: a place, a message and a hint."""
    assert runner.kind
    yield from _keys_without_effect(section, runner)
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
        add = "declare a runner with" if isinstance(runner, ModelDeclaration) else "add"
        hint = (
            f"{add} `price: {{input: …, output: …}}` in USD per million tokens, or budget in tokens"
        )
        yield context.inherited.usd_budget, message, hint


def _text_or_file(section: Map, key: str, context: BuildContext) -> Template | None:
    if isinstance(section.get(key), Map) and not _inline_file(section, key, context):
        return None
    return context.templates().optional(section, key)


def _inline_file(section: Map, key: str, context: BuildContext) -> bool:
    """Replaces `{file: path}` by the file's text, and returns whether it did."""
    reference = section[key]
    if "file" not in reference or is_template(reference["file"]):
        return False
    name, span = reference["file"], reference.spans["file"]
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


# `live`, `quiet`, `idle_timeout` and `stop_grace`, which jobs inherit from around them.


def with_process_keys(section: Map, context: BuildContext) -> BuildContext:
    """Returns the context with the section's values for these keys laid over the inherited ones."""
    durations = {key: parse_duration(section[key]) for key in _DURATIONS if key in section}
    if not (durations or "live" in section or "quiet" in section):
        return context
    return context.inheriting(display=_display(section, context), **durations)


def _display(section: Map, context: BuildContext) -> Display | None:
    live, quiet = section.get("live"), section.get("quiet")
    if live and quiet:
        message = "output cannot be both `live` and `quiet`"
        context.diagnostics.add(section.key_spans["quiet"], message, "keep one of them")
    if live or quiet:
        return Display.LIVE if live else Display.QUIET
    inherited = context.inherited.display
    if inherited is Display.QUIET and quiet is None:
        return inherited
    return Display.AT_END if live is False else None if inherited is Display.QUIET else inherited


def _keys_without_effect(
    section: Map, runner: RunnerDeclaration
) -> Iterator[tuple[Span, str, str]]:
    """Yields a place, a message and a hint for each key that the runner cannot honour."""
    assert runner.kind
    keys = (*_DURATIONS, "cache") if runner.kind.serves is Kind.RUN else ("live", *_DURATIONS)
    for key in () if runner.kind.is_local else keys:
        if section.get(key):
            message = f"`{key}` is for a process on this machine, and '{runner.name}' starts none"
            yield section.key_spans[key], message, "remove it"


# The settings of a job that may be templates, and so are checked only when the job starts.


def build_late_values(section: Map, context: BuildContext) -> tuple[LateValue, ...]:
    late_values = []

    def add(parent: object, key: str, convert: Callable[[Json, Names], dict[str, Any]]) -> None:
        if isinstance(parent, Map) and is_template(parent.get(key)):
            late_values.append(LateValue(context.templates().template(parent, key), convert))

    add(section, "max_tokens", partial(_number, "max_tokens", MAX_TOKENS))
    add(section, "temperature", partial(_number, "temperature", AMOUNT))
    request = section.get("http")
    follows = request.get("follow_redirects") if isinstance(request, Map) else None
    add(
        request,
        "expect_status",
        lambda value, _: _status_fields(_checked("expect_status", EXPECTED_STATUS, value), follows),
    )
    for key, field in (("prompt", "text"), ("system", "system")):
        if isinstance(reference := section.get(key), Map) and is_template(reference.get("file")):
            reference["file"] = _relative_to_workspace(reference["file"], context)
            add(reference, "file", partial(_template_in_file, field))
            # The file is not known yet, and its templates may read any of these names.
            context.reads.add_names(
                [(name,) for name in sorted(context.visible.names - _VARYING_NAMES)]
            )
    return tuple(late_values)


def _status_fields(expected: Json, follow_redirects: bool | None) -> dict[str, Any]:
    """Returns the fields of `HttpSpec` that follow from an `expect_status`."""
    statuses: set[int] = set()
    for status in expected if isinstance(expected, list) else [expected]:
        if str(status).endswith("xx"):
            statuses.update(range(int(str(status)[0]) * 100, int(str(status)[0]) * 100 + 100))
        else:
            statuses.add(int(status))
    # Following the redirect would hide the very status that is expected.
    follows = not statuses & _REDIRECTS if follow_redirects is None else follow_redirects
    return {"expected": frozenset(statuses), "follow_redirects": follows, "has_expect_status": True}


def _number(key: str, field: Field, value: Json, names: Names) -> dict[str, Any]:
    return {key: _checked(key, field, value)}


def _checked(key: str, field: Field, value: Json) -> Json:
    if isinstance(value, str) and not is_surely_valid(value, field.schema):
        with suppress(ValueError):  # a variable or a cell of a table is always a string
            value = parse_json(value)
    if not is_surely_valid(value, field.schema):
        raise TemplateError(f"'{key}' must be {field.expected}, not {describe(value)}")
    return value


def _relative_to_workspace(path: str, context: BuildContext) -> str:
    """Resolves a templated path beside the plan, if its fixed directory is there."""
    directory = posixpath.dirname(path.partition("{{")[0])
    plan_directory = os.path.relpath(context.directory, context.state.workspace)
    is_beside_plan = directory and os.path.isdir(context.directory / directory)
    return (
        posixpath.join(plan_directory, path) if is_beside_plan and plan_directory != "." else path
    )


def _template_in_file(field: str, path: Json, names: Names) -> dict[str, Any]:
    text = names[FILES].read(to_text(path)).replace("\r\n", "\n")
    if not text.strip():
        raise TemplateError(f"the prompt file {describe(path)} is empty")
    return {field: parse_template(text)}
