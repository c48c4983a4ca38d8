"""The settings of a job that may be templates, and so are checked only when the job starts."""

import os
import posixpath
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from ci_parallel.core.errors import TemplateError
from ci_parallel.core.files import FILES
from ci_parallel.core.plan import LateValue
from ci_parallel.core.shapes import AMOUNT, Field
from ci_parallel.core.templates.lookup import Names
from ci_parallel.core.templates.template import parse_template
from ci_parallel.core.values import Json, describe, parse_json, to_text
from ci_parallel.loader.context import BuildContext
from ci_parallel.loader.format import EXPECTED_STATUS, MAX_TOKENS
from ci_parallel.loader.quick_check import is_surely_valid
from ci_parallel.loader.tree import Map, is_template

_REDIRECTS = frozenset({301, 302, 303, 307, 308})
# These differ between runs, so a step that counted as reading them would never be reused.
_VARYING = frozenset({"run", "env", "github", "loop"})


def build_late_values(section: Map, context: BuildContext) -> tuple[LateValue, ...]:
    found = []

    def add(parent: Any, key: str, convert: Callable[[Json, Names], dict[str, Any]]) -> None:
        if isinstance(parent, Map) and is_template(parent.get(key)):
            found.append(LateValue(context.templates().template(parent, key), convert))

    add(section, "max_tokens", partial(_number, "max_tokens", MAX_TOKENS))
    add(section, "temperature", partial(_number, "temperature", AMOUNT))
    request = section.get("http")
    follows = request.get("follow_redirects") if isinstance(request, Map) else None
    add(
        request,
        "expect_status",
        lambda value, _: expecting(_checked("expect_status", EXPECTED_STATUS, value), follows),
    )
    for key, field in (("prompt", "text"), ("system", "system")):
        if isinstance(given := section.get(key), Map) and is_template(given.get("file")):
            given["file"] = _from_workspace(given["file"], context)
            add(given, "file", partial(_template_in_file, field))
            # The file may read any of them.
            context.state.reads += [(name,) for name in sorted(context.visible.names - _VARYING)]
    return tuple(found)


def expecting(given: Json, follow_redirects: bool | None) -> dict[str, Any]:
    """The fields of `HttpSpec` that follow from an `expect_status`."""
    statuses: set[int] = set()
    for one in given if isinstance(given, list) else [given]:
        if str(one).endswith("xx"):
            statuses.update(range(int(str(one)[0]) * 100, int(str(one)[0]) * 100 + 100))
        else:
            statuses.add(int(one))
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


def _from_workspace(path: str, context: BuildContext) -> str:
    """A path whose fixed directory is beside the plan is taken from there, as a fixed path is."""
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
