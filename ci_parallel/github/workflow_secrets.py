"""Reads from the workflow's files which values come from `secrets`, since GitHub does not say.

A file has `Bearer ${{ secrets.X }}` where the step has `Bearer abc`. The secret is what is left
when the text around the expression is taken away.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from msgspec import Struct, field

from ci_parallel.core.values import Json
from ci_parallel.github.workflow_files import WorkflowFiles, mapping, parse, read_file
from ci_parallel.system.secret_detection import is_plain_word

# What messages call such a secret.
WORKFLOW_SECRET = "one of the workflow's `secrets`"

_MOST_PLACES = 8
_STRING = r"'(?:[^']|'')*+'"
_EXPRESSION = re.compile(rf"\$\{{\{{((?:{_STRING}|[^'])*?)\}}\}}")
_STRINGS = re.compile(_STRING)
_SECRET = re.compile(r"(?<![\w.-])(secrets\b|github\s*(\.\s*token\b|\[\s*'token'))", re.IGNORECASE)
_SECRET_NAME = re.compile(r"(?<![\w.'-])secrets\b(?:\s*(?:\.|\[\s*')\s*(\w+))?", re.IGNORECASE)
_INPUT = re.compile(r"(?<![\w.-])inputs\.([\w-]+)")
_ASSIGNMENT = re.compile(r"""\b(\w+)=((?:\$\{\{.*?\}\}|[^"'\n>])*)""")
_SHELL_VARIABLE = re.compile(r"\$\{?(\w+)\}?")
# A shorter secret would mask a part of nearly every text, and no answer could be stored.
_SHORTEST_SECRET = 4
_DEEPEST_ACTION = 5


class WorkflowValues(Struct):
    secrets: list[str] = field(default_factory=list)
    # The values of variables that are written out in a file.
    literals: list[str] = field(default_factory=list)


def values_in_workflow(environ: Mapping[str, str], inputs: Mapping[str, str]) -> WorkflowValues:
    """Finds the secrets and the literals in the running job's variables and inputs.

    `inputs` are the action's, and are empty under the CLI. A file that cannot be read adds nothing.
    """
    files = WorkflowFiles(environ)
    reader = _WorkflowReader(files.root, environ, inputs)
    for workflow in files.with_running_job():
        reader.read_job(workflow, workflow["jobs"][files.job_id])
    return reader.values


def unseen_secrets(environ: Mapping[str, str], inputs: Mapping[str, str]) -> list[str]:
    """Names the secrets that earlier steps of the running job were given, and this step was not."""
    files = WorkflowFiles(environ)
    readers = []
    for workflow in files.with_running_job():
        readers.append(_WorkflowReader(files.root, environ, inputs))
        readers[-1].read_job(workflow, workflow["jobs"][files.job_id])
    likely = [reader for reader in readers if reader.has_found_step] or readers
    return sorted({name for reader in likely for name in reader.unseen_secrets()})


def has_plan_of(step: Json, inputs: Mapping[str, str]) -> bool:
    """Whether a step in a workflow's file may have given the action its `plan` or `run`."""
    step_inputs = mapping(step, "with")
    return any(
        gaps_in(inputs[name], _parts_of(step_inputs[name])[::2]) is not None
        for name in ("plan", "run")
        if name in step_inputs and inputs.get(name)
    )


class _WorkflowReader:
    """Walks a workflow's job, and compares what its file says with the values that arrived."""

    def __init__(self, root: Path, environ: Mapping[str, str], inputs: Mapping[str, str]) -> None:
        self.values = WorkflowValues()
        self._root = root
        self._environ = environ
        self._inputs = inputs
        # These describe the job that is being read: the steps that do not look like the running
        # one, each with the secret inputs around it, and the variables of each step that does.
        self._other_steps: list[tuple[Json, set[str]]] = []
        self._own_variables: list[set[str]] = []
        # The names of the secrets that the steps read so far were given, of those given before the
        # last step that looks like the running one, and of those whose values have arrived.
        self._given: set[str] = set()
        self._given_earlier: set[str] = set()
        self._seen: set[str] = set()

    @property
    def has_found_step(self) -> bool:
        return bool(self._own_variables)

    def unseen_secrets(self) -> set[str]:
        """Any step may be an earlier one if the running one was not found."""
        given = self._given_earlier if self.has_found_step else self._given
        # GitHub's own token ends with the job.
        return given - self._seen - {"secrets.GITHUB_TOKEN"}

    def read_job(self, workflow: Json, job: Json) -> None:
        env: list[tuple[str, Json]] = []
        for owner in (workflow, job, mapping(job, "container")):
            env += mapping(owner, "env").items()
        self._read_variables(env, set())
        for service in mapping(job, "services").values():
            self.values.literals += filter(_is_literal, mapping(service, "env").values())
        self._other_steps, self._own_variables = [], []
        self._read_steps(job.get("steps"), dict(env), set(), _DEEPEST_ACTION)
        self._read_other_steps()

    def _read_other_steps(self) -> None:
        """Reads the secrets of the steps that do not look like the running one.

        That judgement can be wrong, so a secret counts unless a matching step sets a variable of
        the same name.
        """
        explained = set[str]().union(*self._own_variables)
        for step, secret_inputs in self._other_steps:
            for name, text in mapping(step, "env").items():
                if name in self._environ and name not in explained:
                    self._read_value(text, self._environ[name], secret_inputs)
            if not self._own_variables:
                self._read_inputs(mapping(step, "with"), secret_inputs)

    def _read_inputs(self, step_inputs: dict[str, Json], secret_inputs: set[str]) -> None:
        for name in step_inputs.keys() & self._inputs.keys():
            self._read_value(step_inputs[name], self._inputs[name], secret_inputs)

    def _read_steps(
        self, steps: Json, outer_env: Mapping[str, Json], secret_inputs: set[str], depth: int
    ) -> None:
        """Reads a list of steps. `secret_inputs` are the enclosing composite action's."""
        for step in steps if isinstance(steps, list) else ():
            env, step_inputs = mapping(step, "env"), mapping(step, "with")
            action = self._local_action(step) if depth else {}
            is_own = self._may_be_this_step(step)
            if is_own or action:
                self._read_variables(list(env.items()), secret_inputs)
            if is_own:
                self._own_variables.append({*outer_env, *env})
                self._given_earlier = set(self._given)
                self._read_inputs(step_inputs, secret_inputs)
            else:
                self._other_steps.append((step, secret_inputs))
            script = step.get("run") if isinstance(step, dict) else None
            for text in (*env.values(), *step_inputs.values(), script):
                self._given.update(*map(_secret_names, _parts_of(text)[1::2]))
            if isinstance(script, str) and "GITHUB_ENV" in script:
                self._read_exports(script, {**outer_env, **env}, secret_inputs)
            if action:
                declared = mapping(action, "inputs")
                values = {name: mapping(declared, name).get("default") for name in declared}
                inner_secrets = {
                    name
                    for name, text in (values | step_inputs).items()
                    if any(
                        _is_secret(expression, secret_inputs)
                        for expression in _parts_of(text)[1::2]
                    )
                }
                self._read_steps(
                    action["runs"]["steps"], {**outer_env, **env}, inner_secrets, depth - 1
                )

    def _may_be_this_step(self, step: Json) -> bool:
        """Whether the step may be the running one.

        This matters because another step may give a secret the name of a variable that holds
        ordinary text here.
        """
        if not self._inputs:
            return isinstance(step, dict) and "run" in step
        return has_plan_of(step, self._inputs)

    def _local_action(self, step: Json) -> Json:
        """The composite action in this repository that the step uses, or an empty mapping."""
        uses = step.get("uses") if isinstance(step, dict) else None
        if isinstance(uses, str) and uses.startswith(("./", "$/")):
            for name in ("action.yml", "action.yaml"):
                action = parse(read_file(self._root / uses[2:] / name))
                if "steps" in mapping(action, "runs"):
                    return action
        return {}

    def _read_variables(self, env: Sequence[tuple[str, Json]], secret_inputs: set[str]) -> None:
        for name, text in env:
            if _is_literal(text):
                self.values.literals.append(text)
            elif name in self._environ:
                self._read_value(text, self._environ[name], secret_inputs)

    def _read_exports(self, script: str, env: Mapping[str, Json], secret_inputs: set[str]) -> None:
        """Reads the variables that a script sets, as in `echo "DSN=$OTHER" >> "$GITHUB_ENV"`."""

        def as_expression(variable: re.Match[str]) -> str:
            text = env.get(variable[1])
            return text if isinstance(text, str) else "${{ unknown }}"

        for name, text in _ASSIGNMENT.findall(script):
            if name in self._environ:
                expanded = _SHELL_VARIABLE.sub(as_expression, text)
                self._read_value(expanded, self._environ[name], secret_inputs)

    def _read_value(self, text: Json, value: str, secret_inputs: set[str]) -> None:
        """Records the parts of `value` that the secret expressions in `text` produced."""
        parts = _parts_of(text)
        for expression, readings in zip(
            parts[1::2], gaps_in(value, parts[::2]) or (), strict=False
        ):
            if _is_secret(expression, secret_inputs):
                if not {"true", "false"}.intersection(readings):
                    self._seen |= _secret_names(expression)
                for reading in readings:
                    # Among several readings, a plain word is most likely a neighbour's.
                    if len(readings) == 1 or not is_plain_word(reading):
                        self.values.secrets += _secrets_given_by(expression, reading)


def _is_secret(expression: str, secret_inputs: set[str]) -> bool:
    code = _STRINGS.sub(lambda string: string[0] if string[0] == "'token'" else "''", expression)
    return bool(_SECRET.search(code)) or not secret_inputs.isdisjoint(_INPUT.findall(code))


def _secret_names(expression: str) -> set[str]:
    """Each as `secrets.NAME`, or as `secrets` if the expression does not spell out which."""
    names = _SECRET_NAME.findall(expression) if _is_secret(expression, set()) else ()
    return {f"secrets.{name.upper()}" if name else "secrets" for name in names}


def _secrets_given_by(expression: str, value: str) -> list[str]:
    """The secrets in an expression's value.

    `secrets.X != ''` gives none, and neither does `secrets.X || 'none'` if its value is `none`.
    """
    written = [string[1:-1].replace("''", "'") for string in _STRINGS.findall(expression)]
    if value in ("true", "false", *written):
        return []
    values = [value]
    if "tojson" in expression.lower():
        with suppress(ValueError):
            data = json.loads(value)
            values = list(map(str, data.values() if isinstance(data, dict) else [data]))
    return [text for text in values if len(text) >= _SHORTEST_SECRET]


def _parts_of(text: Json) -> list[str]:
    """Splits a text so that even indexes hold literal text, and odd ones expressions."""
    return _EXPRESSION.split(text.strip()) if isinstance(text, str) else [""]


def _is_literal(text: Json) -> bool:
    return isinstance(text, str) and "${{" not in text


def gaps_in(value: str, literals: Sequence[str]) -> list[list[str]] | None:
    """Works out what was pasted into each gap between the literals, or None if they do not fit.

    A gap has several possible readings if what was pasted contains the literal beside it.
    """
    if len(literals) == 1:
        return [] if value.strip() == literals[0].strip() else None
    # The value may have lost the white space at its ends, if a gap there was empty.
    for text in (value, f" {value}", f"{value} ", f" {value} ", f"\n{value}", f"{value}\n"):
        if gaps := _gaps_in(text, literals):
            return gaps
    stripped = [literal.strip() for literal in literals]
    return _gaps_in(value.strip(), stripped)


def _gaps_in(value: str, literals: Sequence[str]) -> list[list[str]] | None:
    earliest = _earliest_starts(value, literals)
    backwards = _earliest_starts(value[::-1], [literal[::-1] for literal in reversed(literals)])
    if earliest is None or backwards is None:
        return None
    places = [
        list(_places(value, literal, first, len(value) - last - len(literal)))
        for literal, first, last in zip(literals, earliest, reversed(backwards), strict=True)
    ]
    gaps = []
    for index, literal in enumerate(literals[:-1]):
        starts = [place + len(literal) for place in places[index]]
        readings = (value[start:end].strip() for start in starts for end in places[index + 1])
        gaps.append(list(dict.fromkeys(filter(None, readings))))
    return gaps


def _earliest_starts(value: str, literals: Sequence[str]) -> list[int] | None:
    """The earliest position of each literal. The first starts the value, and the last ends it."""
    end, last = len(literals[0]), len(value) - len(literals[-1])
    if end > last or not (value.startswith(literals[0]) and value.endswith(literals[-1])):
        return None
    starts = [0]
    for literal in literals[1:-1]:
        starts.append(value.find(literal, end, last))
        if starts[-1] < 0:
            return None
        end = starts[-1] + len(literal)
    return [*starts, last]


def _places(value: str, literal: str, first: int, last: int) -> Iterator[int]:
    """The positions from `first` to `last` at which the literal may stand, up to a limit."""
    between = (
        position
        for position in range(first + 1, last)
        if literal and value.startswith(literal, position)
    )
    yield from dict.fromkeys([first, *islice(between, _MOST_PLACES), last])
