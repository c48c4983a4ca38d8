"""The plan format: every key, what it takes, and the other ways to spell it."""

from collections.abc import Callable, Container, Mapping

from msgspec import Struct

from ci_parallel.core.bounds import HIGHEST_CEILING, MAX_ROUNDS
from ci_parallel.core.results import SEVERITIES
from ci_parallel.core.shapes import (
    AMOUNT,
    ANY_TEXT,
    ARGV,
    DURATION,
    FLAG,
    LIMIT,
    POSITIVE,
    RATE_SETTINGS,
    SCALAR,
    TEXT,
    TEXTS,
    VARIABLE_NAME,
    Field,
    RunnerType,
    Shape,
    choice,
    mapping,
    whole_number,
)
from ci_parallel.core.structs import replace
from ci_parallel.core.values import Json
from ci_parallel.plan.steps import FailureMode

ID_PATTERN = r"^[A-Za-z0-9_-]+$(?!\n)"
_ID = {**SCALAR, "pattern": ID_PATTERN, "maxLength": 200}
_STATUS = {
    "type": ["integer", "string"],
    "minimum": 100,
    "maximum": 599,
    "pattern": "^[1-5](xx|[0-9]{2})$",
}

_TEMPLATE = {"type": "string", "pattern": r"\{\{"}


def _or_template(field: Field) -> Field:
    types = field.schema["type"]
    types = [types, "string"] if isinstance(types, str) else types
    pattern = "|".join(filter(None, (field.schema.get("pattern"), _TEMPLATE["pattern"])))
    return replace(field, schema={**field.schema, "type": types, "pattern": pattern})


ID = Field("made of letters, digits, '_' and '-'", _ID, "text")
STEPS = Field("a list of one or more steps", {"type": "array", "minItems": 1}, "kept")
_RUNNER_DECLARATIONS = Field("a mapping of names to runners", {"type": "object"}, "kept")
ENV = Field(
    "a mapping of variable names to values",
    {"type": "object", "propertyNames": VARIABLE_NAME},
    "typed",
)
VALUES = Field("a mapping of names to values", {"type": "object"}, "typed")
CONDITION = Field("an expression", {**SCALAR, "minLength": 1}, "text")
FAILURE_MODE = choice(*map(str, FailureMode))
METHOD = Field("an HTTP method, such as POST", {"type": "string", "pattern": r"^[A-Za-z]+$|\{\{"})
RETRIES = whole_number(0)
TOLERATE = Field(
    "a number of failures, a percentage such as 10%, or 'all'",
    {
        "type": ["integer", "string"],
        "minimum": 0,
        "pattern": r"^(all|[0-9]{1,9}|(100|[0-9]{1,2}(\.[0-9]{1,4})?) ?%)$",
    },
)
CEILING = Field(
    f"a whole number from 1 to {HIGHEST_CEILING}",
    {"type": "integer", "minimum": 1, "maximum": HIGHEST_CEILING},
)

EXPECTED_STATUS = Field(
    "a status such as 200 or 2xx, or a list of them",
    {**_STATUS, "type": ["integer", "string", "array"], "minItems": 1, "items": _STATUS},
)
MAX_TOKENS = whole_number(1)
_TEXT_OR_FILE = Field(
    "a string, or {file: path}",
    {"type": [*SCALAR["type"], "object"], "minLength": 1},
    "text",
    Shape("prompt", {"file": TEXT}, required=("file",)),
)
_PATHS = Field(
    "a path or a glob, or a list of them",
    {"type": [*SCALAR["type"], "array"], "minLength": 1, "items": TEXT.schema},
    "text",
)
_VARIABLE_NAMES = Field("a list of variable names", {"type": "array", "items": VARIABLE_NAME})
_RUNNER_NAMES = Field(
    "a runner's name, or a list of names",
    {**_PATHS.schema, "minItems": 1},
    "text",
)
_ROUND_COUNT = Field(
    f"a whole number from 1 to {MAX_ROUNDS}, or a template",
    {**_TEMPLATE, "type": ["integer", "string"], "minimum": 1, "maximum": MAX_ROUNDS},
)

ASSERTION = Shape("an assertion", {"that": CONDITION, "message": TEXT}, required=("that",))
_ONE_ASSERTION: Json = {"type": [*SCALAR["type"], "object"], "minLength": 1}
_ASSERT = Field(
    "an expression or {that, message}, or a list of them",
    {
        **_ONE_ASSERTION,
        "type": [*_ONE_ASSERTION["type"], "array"],
        "minItems": 1,
        "items": _ONE_ASSERTION,
    },
    "text",
)
ROUND_KEYS = {
    "rounds": Field(
        f"{_ROUND_COUNT.expected}, or {{max, until}}",
        {**_ROUND_COUNT.schema, "type": ["integer", "string", "object"]},
        shape=Shape("rounds", {"max": _ROUND_COUNT, "until": CONDITION}, required=("max",)),
    ),
    "worktree": Field(
        "true, false, or a mapping of copy, link, allow, deny, require_changes",
        {"type": ["boolean", "object"]},
        shape=Shape(
            "worktree",
            {**dict.fromkeys(("copy", "link", "allow", "deny"), _PATHS), "require_changes": FLAG},
        ),
    ),
}
APPLY = Shape(
    "apply",
    {
        "from": TEXT,
        "check": TEXT,
        "commit": Field("a commit message", {"type": "string", "minLength": 1}),
    },
    required=("from",),
)
_DOTTED_ID = {**SCALAR, "pattern": r"^[A-Za-z0-9_-]+(\.[A-Za-z0-9_-]+)*$(?!\n)"}
FINDINGS = Shape(
    "findings",
    {
        "from": Field(
            "a step's id, a dotted path to a step within one, or a list of those",
            {**_DOTTED_ID, "type": [*SCALAR["type"], "array"], "minItems": 1, "items": _DOTTED_ID},
            "text",
        ),
        "only": choice("all", "changed-files", "changed-lines"),
        "summary": TEXT,
        "sarif": TEXT,
        "comment": FLAG,
        "fail_on": choice(*SEVERITIES),
    },
    required=("from",),
)
_FIRST = whole_number(1)

RULE = Shape(
    "a rule",
    {
        "contains": TEXT,
        "matches": TEXT,
        "field": TEXT,
        "equals": Field("a value", {}, "typed"),
        "if": CONDITION,
        "always": Field("true", {"const": True}),
        "action": choice("continue", "abort_pipeline"),
        "message": TEXT,
    },
    required=("action",),
)
SOURCE = Shape(
    "for_each",
    {
        "glob": TEXT,
        "file": TEXT,
        "range": Field(
            "a whole number, 0 or more, or a template",
            {"type": ["integer", "string"], "minimum": 0, "pattern": r"\{\{"},
        ),
        "diff": Field(
            "true, a base such as origin/main, or a mapping of base, include, exclude, max_chars",
            {"type": [*SCALAR["type"], "object"], "minLength": 1},
            "text",
            Shape(
                "diff",
                {
                    "base": TEXT,
                    "include": _PATHS,
                    "exclude": _PATHS,
                    "max_chars": whole_number(500),
                },
            ),
        ),
        "parts": Field(
            "a file's path, or a mapping of file, text, max_chars",
            {"type": [*SCALAR["type"], "object"], "minLength": 1},
            "text",
            Shape("parts", {"file": TEXT, "text": ANY_TEXT, "max_chars": whole_number(100)}),
        ),
        "packages": Field(
            "true, or a mapping of kind, since, ignore",
            {"type": ["boolean", "object"]},
            shape=Shape(
                "packages",
                {
                    "kind": choice("npm", "pnpm", "yarn", "bun", "uv", "cargo", "go"),
                    "since": TEXT,
                    "ignore": _PATHS,
                },
            ),
        ),
        "stdin": choice("lines", "nul"),
        "matrix": Field(
            "a mapping of names to lists or other sources",
            {
                "type": "object",
                "minProperties": 1,
                "additionalProperties": {"type": ["array", "string", "object"], "pattern": r"\{\{"},
            },
            "typed",
        ),
    },
)
HTTP = Shape(
    "http",
    {
        "url": TEXT,
        "method": METHOD,
        "headers": TEXTS,
        "query": VALUES,
        "json": Field("any JSON value", {}),
        "body": ANY_TEXT,
        "expect_status": _or_template(EXPECTED_STATUS),
        "follow_redirects": FLAG,
        "poll": mapping(Shape("poll", {"url": TEXT, "until": CONDITION, "every": DURATION})),
        "cancel": mapping(Shape("cancel", {"url": TEXT, "method": METHOD}, required=("url",))),
    },
    required=("url",),
)

_ANY_STEP = {
    "id": ID,
    "name": TEXT,
    "if": CONDITION,
    "async": FLAG,
    "depends_on": Field(
        "a step's id, or a list of ids",
        {**_ID, "type": [*SCALAR["type"], "array"], "items": _ID},
        "text",
    ),
    "env": ENV,
    "working_directory": TEXT,
    "timeout": _or_template(DURATION),
    "retries": RETRIES,
    "runner": _RUNNER_NAMES,
    "assert": _ASSERT,
    "output_schema": Field(
        "a JSON Schema, {file: path}, or `findings`",
        {"type": ["object", "string"], "pattern": "^findings$"},
    ),
    "on_result": Field("a list of rules", {"type": "array"}, "kept"),
    "tolerate": TOLERATE,
    "reuse": FLAG,
    "save_to": TEXT,
}
# On a group or in `defaults`, these apply to each job within on which they have an effect.
PROCESS_KEYS = {"live": FLAG, "quiet": FLAG, "idle_timeout": DURATION, "stop_grace": DURATION}
GROUP_KEYS = {"max_parallel": LIMIT, "failure_mode": FAILURE_MODE}
_KEYS = replace(_PATHS, expected="a key, or a list of keys")
LOOP_KEYS = {
    "for_each": Field(
        "a list, a template that gives a list, or a mapping with one source, such as glob",
        {"type": ["array", "string", "object"]},
        "typed",
        SOURCE,
    ),
    "as": Field(
        "a name of letters, digits and '_'", {"type": "string", "pattern": r"^[A-Za-z_]\w*$"}
    ),
    "batch": Field(
        "a whole number, 1 or more, or 'auto'",
        {"type": ["integer", "string"], "minimum": 1, "pattern": "^auto$"},
    ),
    "min_items": whole_number(0),
    "shard": FLAG,
    "first": _FIRST,
    "key": TEXT,
    "after": Field(
        f"{_KEYS.expected}, or a mapping of step, items",
        {**_KEYS.schema, "type": [*_KEYS.schema["type"], "object"]},
        "text",
        Shape("after", {"step": ID, "items": _KEYS}),
    ),
}
CACHE = Shape(
    "cache",
    {"inputs": _PATHS, "outputs": _PATHS, "env": _VARIABLE_NAMES},
    required=("inputs", "outputs"),
)
KEYS_BY_KIND: Mapping[str, Mapping[str, Field]] = {
    "run": {
        "run": Field(
            "a script, or a list: the program, then its arguments",
            {**ARGV.schema, "type": [*SCALAR["type"], "array"], "minLength": 1},
            "text",
        ),
        "shell": TEXT,
        "stdin": ANY_TEXT,
        "cache": mapping(CACHE),
        "junit": _PATHS,
        "lock": TEXT,
        **PROCESS_KEYS,
    },
    "http": {
        "http": Field("a URL, or a mapping with 'url'", {"type": ["string", "object"]}, shape=HTTP),
        "lock": TEXT,
        "quiet": FLAG,
    },
    "prompt": {
        "prompt": _TEXT_OR_FILE,
        "system": replace(_TEXT_OR_FILE, shape=Shape("system", {"file": TEXT}, required=("file",))),
        "model": TEXT,
        "max_tokens": _or_template(MAX_TOKENS),
        "temperature": _or_template(AMOUNT),
        "resume": FLAG,
        "attach": replace(_PATHS, expected="a path, or a list of paths"),
        "lock": TEXT,
        **PROCESS_KEYS,
    },
    "parallel": {"parallel": STEPS, **GROUP_KEYS, "first": _FIRST, **PROCESS_KEYS},
    "steps": {"steps": STEPS, **GROUP_KEYS, **PROCESS_KEYS},
    "plan": {
        "plan": Field("the path of a plan file", {"type": ["string", "object"]}, "kept"),
        "with": VALUES,
        **GROUP_KEYS,
        **PROCESS_KEYS,
    },
    "action": {"action": choice("join"), "failure_mode": FAILURE_MODE, "timeout": DURATION},
    "apply": {
        "apply": Field(
            "a step's id, a template, or a mapping with 'from'",
            {"type": [*SCALAR["type"], "object"], "minLength": 1},
            "text",
            APPLY,
        ),
    },
    "findings": {
        "findings": Field(
            "a step's id, a list of ids, or a mapping with 'from'",
            {
                "type": [*SCALAR["type"], "object", "array"],
                "minLength": 1,
                "minItems": 1,
                "items": SCALAR,
            },
            "text",
            FINDINGS,
        ),
    },
    # Any step may have `assert`. It is a kind only for a step that has no other.
    "assert": {"assert": _ASSERT},
}
_ANSWER_KEYS = ("runner", "output_schema", "reuse", "save_to")
# The common keys that a kind of step does not take. A gate starts nothing, and a rule would fail an
# `apply` only after it has changed the workspace.
WITHOUT_EFFECT = {
    "assert": (*_ANSWER_KEYS, "timeout", "retries", "working_directory"),
    "findings": ("runner", "output_schema", "reuse", "retries", "working_directory"),
    "apply": (*_ANSWER_KEYS, "on_result"),
}


def kinds_among(keys: Container[str]) -> tuple[str, ...]:
    """Returns the kinds of step that these keys ask for. A valid step has exactly one."""
    kinds = tuple(kind for kind in KEYS_BY_KIND if kind in keys)
    return tuple(kind for kind in kinds if kind != "assert") or kinds


def step_shape(kinds: list[str], *, is_loop: bool) -> Shape:
    """Returns the keys that a step of any of these kinds may have."""
    fields = {**_ANY_STEP, **({**LOOP_KEYS, **GROUP_KEYS} if is_loop else {})}
    for kind in kinds:
        fields.update(KEYS_BY_KIND[kind])
    if set(kinds) - {"action", "assert", "apply", "findings"}:
        fields.update(ROUND_KEYS, artifacts=_PATHS)
    for key in WITHOUT_EFFECT.get(kinds[0], ()) if len(kinds) == 1 else ():
        del fields[key]
    noun = {
        "action": "a join",
        "http": "an http step",
        "apply": "an apply step",
        "assert": "a gate",
    }.get(kinds[0], f"a {kinds[0]} step")
    return Shape(noun if len(kinds) == 1 else "a step", fields)


def runner_shape(name: str, kind: RunnerType) -> Shape:
    fields = {"type": choice(name), **RATE_SETTINGS, **kind.settings}
    return Shape(f"a runner of type {name}", fields, ("type", *kind.required))


DEFAULTS = Shape(
    "defaults",
    {
        **GROUP_KEYS,
        "group_max_parallel": LIMIT,
        "timeout": DURATION,
        "retries": RETRIES,
        "reuse": FLAG,
        "runner": _RUNNER_NAMES,
        "model": TEXT,
        "shell": TEXT,
        "working_directory": TEXT,
        **PROCESS_KEYS,
    },
)
INPUT = Shape("an input", {"default": Field("a value", {}, "typed"), "description": ANY_TEXT})
PLAN = Shape(
    "a plan",
    {
        "version": Field("1", {"enum": [1, "1"]}),
        "name": TEXT,
        "inputs": Field("a mapping of names to inputs", {"type": "object"}, "kept"),
        "env": ENV,
        "secrets": _VARIABLE_NAMES,
        "defaults": mapping(DEFAULTS),
        "runners": _RUNNER_DECLARATIONS,
        "budget": mapping(Shape("budget", {"tokens": whole_number(0), "usd": AMOUNT})),
        "timeout": DURATION,
        "steps": STEPS,
        "outputs": Field(
            "a mapping of names (letters, digits, '_' and '-') to values",
            {"type": "object", "propertyNames": {"pattern": ID_PATTERN}},
            "typed",
        ),
    },
    required=("steps",),
)
PROFILE = Shape(
    "a profile",
    {
        "defaults": mapping(DEFAULTS),
        "runners": _RUNNER_DECLARATIONS,
        "max_parallel_ceiling": CEILING,
    },
)


class Alias(Struct, frozen=True):
    """Another way to write a key. With a `field` it takes other values, which are converted."""

    key: str
    field: Field | None = None
    convert: Callable[[Json], Json] = lambda value: value


ALIASES = {
    "max_concurrency": Alias("max_parallel"),
    "parallelism": Alias("max_parallel", None, lambda n: 1 if type(n) is int and n == 0 else n),
    "condition": Alias("if"),
    "timeout_minutes": Alias(
        "timeout", POSITIVE, lambda minutes: f"{minutes:.9f}".rstrip("0").rstrip(".") + "m"
    ),
    "on_error": Alias(
        "failure_mode",
        choice("fail_fast", "wait_for_all"),
        lambda mode: "continue_on_error" if mode == "wait_for_all" else mode,
    ),
    "continue_on_error": Alias("tolerate", FLAG, lambda tolerates: "all" if tolerates else 0),
}

# Keys that people bring from workflows and elsewhere, and what to write instead.
KEY_HINTS = {
    "needs": "write `depends_on`",
    "uses": "an action cannot be a job: use it in the workflow, or call its tool with `run`",
    "jobs": "a plan has `steps`; put those that may overlap under `parallel`",
    "on": "this looks like a workflow; a plan is a file of `steps` that a workflow's step runs",
    "runs_on": (
        "a plan runs where the action does; see the kubernetes runner and `shard` for more machines"
    ),
    "strategy": "write `for_each: {matrix: …}`, with `max_parallel` and `failure_mode` beside it",
    "matrix": "write `for_each: {matrix: …}`",
    "fail_fast": "write `failure_mode: fail_fast` or `failure_mode: continue_on_error`",
    "background": "write `async: true`, and name the step in a later `depends_on`",
    "required": "an input is required unless it has a `default`",
    "api_key": "keep the key out of the plan: name its variable with `api_key_env`",
    "max_parallel_ceiling": "a plan cannot raise its own ceiling: use --max-parallel-ceiling, "
    "the action's input or the profile",
}


def canonical(key: str) -> str:
    """Returns our own spelling of a key, which may have hyphens or be an alias."""
    key = key.replace("-", "_")
    return ALIASES[key].key if key in ALIASES else key
