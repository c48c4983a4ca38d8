"""What each kind of job is asked to do, before its templates have values."""

from collections.abc import Mapping

from msgspec import Struct

from ci_parallel.plan.steps import NOTHING, Data
from ci_parallel.templates.expressions import Expression
from ci_parallel.templates.scripts import Script
from ci_parallel.templates.template import Template


class RunSpec(Struct, frozen=True):
    command: Script | tuple[Template, ...]
    # The command line that runs a script file, which stands in it as `{0}`. None: the default.
    shell: tuple[str, ...] | None = None
    stdin: Template | None = None


class Poll(Struct, frozen=True):
    url: Template | None
    until: Expression | None
    every: float


class Cancel(Struct, frozen=True):
    url: Template
    method: Template


class HttpSpec(Struct, frozen=True):
    url: Template
    method: Template
    headers: Mapping[str, Template] = NOTHING
    query: Mapping[str, Data] = NOTHING
    # The body is wrapped in a tuple, because null is a JSON body too.
    json: tuple[Data] | None = None
    body: Template | None = None
    expected: frozenset[int] = frozenset(range(200, 300))
    follow_redirects: bool = True
    poll: Poll | None = None
    cancel: Cancel | None = None
    # The plan gave `expect_status`, so `expected` is not just the default.
    has_expect_status: bool = False


class PromptSpec(Struct, frozen=True):
    text: Template
    system: Template | None = None
    model: Template | None = None
    max_tokens: int | None = None
    temperature: float | None = None
    # Whether the prompt starts from the conversation so far, and whether it may add to the
    # original.
    recalls: bool = False
    continues: bool = False
    # The paths of the attachments. A template among them may give a list.
    attach: Data = ()


class FindingsSpec(Struct, frozen=True):
    # The id of the step whose findings these are.
    source: str
    sarif: Template | None = None
    comments: bool = False
    fail_on: str | None = None
