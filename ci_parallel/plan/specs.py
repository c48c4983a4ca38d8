"""What each kind of job is asked to do, before its templates have values."""

from collections.abc import Mapping

from msgspec import Struct

from ci_parallel.plan.steps import NOTHING, Data, JobSpec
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
    # Each source is the id of an earlier step, and then the ids that lead to a step within it.
    sources: tuple[tuple[str, ...], ...]
    # The jobs within the sources.
    jobs: tuple[JobSpec, ...] = ()
    # The dotted ids of the commands among those that are given an item's text.
    shown_patches: frozenset[str] = frozenset()
    only: str = "all"
    summary: Template | None = None
    sarif: Template | None = None
    comments: bool = False
    fail_on: str | None = None
