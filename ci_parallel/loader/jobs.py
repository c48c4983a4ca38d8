"""`run`, `http` and `prompt`: from a checked step to what its runner is asked to do."""

import os
import shlex

from ci_parallel.core.plan import Work
from ci_parallel.core.specs import Cancel, HttpSpec, Poll, PromptSpec, RunSpec
from ci_parallel.core.templates.shell.script import Script, parse_script
from ci_parallel.core.templates.template import Template, TemplateSyntaxError, parse_template
from ci_parallel.core.times import parse_duration
from ci_parallel.loader.context import Place
from ci_parallel.loader.diagnostics import Origin, Spot
from ci_parallel.loader.included_files import read_included
from ci_parallel.loader.runners import Declared, choose
from ci_parallel.loader.tree import Map, Seq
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


def build_work(section: Map, kind: str, place: Place, *, in_sequence: bool) -> Work:
    runner = choose(section, kind, place)
    build = {"run": _run, "http": _http, "prompt": _prompt}[kind]
    publishes = not section.get("async") or bool(section.get("resume"))
    return Work(
        kind,
        build(section, runner, place),
        runner.spec if runner else None,
        section.get("retries", place.inherited.retries),
        section.get("reuse", place.inherited.reuse),
        shares_conversation=kind == "prompt" and in_sequence and publishes,
    )


def shell_of(section: Map, place: Place) -> tuple[str, ...] | None:
    if "shell" not in section:
        return place.inherited.shell
    try:
        words = shlex.split(_NAMED_SHELLS.get(section["shell"], section["shell"]))
    except ValueError:
        words = []
    if not any("{0}" in word for word in words[1:]):
        mend = (
            f"write {', '.join(_NAMED_SHELLS)}, or a command with {{0}} for the script, "
            f"as in `perl {{0}}`"
        )
        place.problems.add(section.spots["shell"], f"'{section['shell']}' is not a shell", mend)
        return None
    return tuple(words)


def _run(section: Map, runner: Declared | None, place: Place) -> RunSpec:
    reader, command = place.reader(), section["run"]
    stdin = reader.optional(section, "stdin")
    if isinstance(command, Seq):
        if "shell" in section:
            message = "a `run` that is a list runs without a shell"
            place.problems.add(
                section.key_spots["shell"], message, "remove `shell`, or write a script"
            )
        return RunSpec(
            tuple(reader.template(command, at) for at in range(len(command))), None, stdin
        )

    shell, spot = shell_of(section, place), section.spots["run"]
    if "\0" in command:
        place.problems.add(spot, "a script cannot hold a NUL character", "write printf '\\0'")
        return RunSpec(Script(()))
    template = reader.template(section, "run")
    if shell and template.expressions and not _POSIX_SHELLS & set(map(os.path.basename, shell)):
        message = f"a template cannot be passed as data to `{shell[0]}`"
        place.problems.add(spot.narrowed_to("{{"), message, _USE_ENV)
    try:
        return RunSpec(parse_script(template), shell, stdin)
    except TemplateSyntaxError as error:
        place.problems.add(spot.narrowed_to(error.snippet), str(error), _USE_ENV)
        return RunSpec(Script(()))


def _http(section: Map, runner: Declared | None, place: Place) -> HttpSpec | None:
    reader, request = place.reader(), section["http"]
    parent, key = (request, "url") if isinstance(request, Map) else (section, "http")
    if key not in parent:
        return None
    url = reader.template(parent, key)
    has_base = runner.section.was_given("url") if runner else section.was_given("runner")
    if not has_base and not url.source.lower().lstrip().startswith(
        ("http://", "https://", "{{", "${{", "http{{")
    ):
        mend = "start it with http:// or https://, or name an http runner that has a `url`"
        place.problems.add(parent.spots[key], f"'{url.source}' is not a URL", mend)
    if not isinstance(request, Map):
        return HttpSpec(url, parse_template("GET"))

    if "json" in request and "body" in request:
        place.problems.add(
            request.key_spots["body"], "a request has one body", "keep `json` or `body`"
        )
    has_body = "json" in request or "body" in request
    headers = request.get("headers", {})
    spec = HttpSpec(
        url,
        reader.optional(request, "method") or parse_template("POST" if has_body else "GET"),
        {name: reader.template(headers, name) for name in headers},
        reader.mapping(request, "query"),
        (reader.data(request, "json"),) if "json" in request else None,
        reader.optional(request, "body"),
        follow_redirects=request.get("follow_redirects", True),
    )
    if "expect_status" in request:
        expected = _statuses(request["expect_status"])
        # Following the redirect would hide the very status that is expected.
        follows = request.get("follow_redirects", not expected & {301, 302, 303, 307, 308})
        spec = spec._replace(expected=expected, follow_redirects=follows, has_expect_status=True)
    return _with_follow_ups(spec, request, place)


def _with_follow_ups(spec: HttpSpec, request: Map, place: Place) -> HttpSpec:
    reader = place.reader("submitted", "reply")
    if (poll := request.get("poll")) is not None:
        every = parse_duration(poll.get("every", _POLL_SECONDS))
        spec = spec._replace(
            poll=Poll(reader.optional(poll, "url"), reader.expression(poll, "until"), every)
        )
    if "url" in (cancel := request.get("cancel", ())):
        method = reader.optional(cancel, "method") or parse_template("POST")
        spec = spec._replace(cancel=Cancel(reader.template(cancel, "url"), method))
    return spec


def _statuses(given: int | str | list[int | str]) -> frozenset[int]:
    statuses: set[int] = set()
    for one in given if isinstance(given, list) else [given]:
        if str(one).endswith("xx"):
            statuses.update(range(int(str(one)[0]) * 100, int(str(one)[0]) * 100 + 100))
        else:
            statuses.add(int(one))
    return frozenset(statuses)


def _prompt(section: Map, runner: Declared | None, place: Place) -> PromptSpec:
    reader = place.reader()
    if runner:
        _check_abilities(section, runner, place)
    is_readable = not isinstance(section["prompt"], Map) or _inline_prompt_file(section, place)
    resume = section.get("resume")
    is_branch = bool(section.get("async")) and "for_each" not in section
    return PromptSpec(
        reader.template(section, "prompt") if is_readable else Template("", ()),
        reader.optional(section, "system"),
        reader.optional(section, "model"),
        section.get("max_tokens"),
        section.get("temperature"),
        recalls=is_branch if resume is None else resume,
        continues=bool(resume),
    )


def _check_abilities(section: Map, runner: Declared, place: Place) -> None:
    assert runner.kind
    for key in ("model", "max_tokens", "temperature"):
        if key in section and key not in runner.kind.options:
            message = f"the runner '{runner.name}' has no way to pass on `{key}`"
            place.problems.add(
                section.key_spots[key], message, "remove it, and set it on the agent"
            )
    if "model" in runner.kind.options and not (
        section.was_given("model") or runner.section.was_given("model")
    ):
        mend = f"set `model` on this step or on the runner '{runner.name}'"
        place.problems.add(section.key_spots["prompt"], "there is no default model", mend)
    if place.inherited.usd_budget and not runner.kind.knows_cost(runner.section):
        message = f"a budget in usd needs a price, and the runner '{runner.name}' has none"
        mend = "add `price: {input: …, output: …}` in USD per million tokens, or budget in tokens"
        place.problems.add(place.inherited.usd_budget, message, mend)


def _inline_prompt_file(section: Map, place: Place) -> bool:
    given = section["prompt"]
    if "file" not in given:
        return False
    name, spot = given["file"], given.spots["file"]
    if "{{" in name:
        mend = "to send a file that varies, write the prompt as {{ path | read }}"
        place.problems.add(spot, "a prompt's file is a fixed path", mend)
        return False
    try:
        file = read_included(name, place)
        text = file.text.replace("\r\n", "\n")
        if not text.strip():
            raise ValueError("it is empty")
    except (OSError, ValueError) as error:
        mend = "give the path of a text file, relative to the plan or to the workspace"
        place.problems.add(spot, f"cannot read the prompt file '{name}': {reason(error)}", mend)
        return False
    section["prompt"] = text
    origin = Origin(file.name, text)
    section.spots["prompt"] = Spot(origin, end_line=text.count("\n"))
    return True
