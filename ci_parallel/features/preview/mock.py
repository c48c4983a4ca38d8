"""`--mock`: each prompt is filled in, and then answered with a placeholder."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from ci_parallel.core.attempts import AttemptOutput
from ci_parallel.core.bounds import PLACEHOLDER
from ci_parallel.core.events import Notice
from ci_parallel.core.files import Provenance
from ci_parallel.core.values import listing, to_text
from ci_parallel.features.resume.saved_files import RunWorkspace, SavedFiles
from ci_parallel.plan.jobs import Job, PreparedJob, Runner
from ci_parallel.runners.prompt.base import PreparedPrompt
from ci_parallel.system.scratch import Scratch

# A placeholder that a command has passed on: the mock reply, or a string of a mock output.
_PLACEHOLDER = re.compile(
    rf'A {PLACEHOLDER} answer\.|"{PLACEHOLDER}"|^{PLACEHOLDER}$'.encode(), re.I | re.M
)


class MockingRunner:
    """Answers prompts with placeholders. No job gets a fingerprint, so none is ever reused."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner

    def prepare(self, job: Job) -> PreparedJob:
        prepared = self._runner.prepare(job)
        return _Mocked(prepared) if isinstance(prepared, PreparedPrompt) else prepared


class _Mocked(PreparedJob):
    """A mocked prompt. It counts against no runner's limit and no budget, since nothing is sent."""

    def __init__(self, prompt: PreparedPrompt) -> None:
        super().__init__(prompt.request)
        self.runner_name = prompt.runner_name
        self._prompt = prompt

    async def run(self, attempt: AttemptOutput) -> None:
        attempt.response = f"A {PLACEHOLDER} answer."
        if schema := self._prompt.schema:
            # It imports jsonschema, which only a plan with a schema should wait for.
            from ci_parallel.features.preview.placeholders import placeholder_for

            attempt.given_output = (placeholder_for(schema),)
            attempt.response = to_text(attempt.given_output[0])
        self._prompt.keep_conversation(attempt)


class MockWorkspace(RunWorkspace):
    """Keeps a placeholder from replacing what a real run or a person has written."""

    def __init__(
        self, root: Path, scratch: Scratch, history: SavedFiles, *, boundary: Path | None = None
    ) -> None:
        super().__init__(root, scratch, history, boundary=boundary)
        # The new files that hold a placeholder, by their absolute paths.
        self.placeholders: dict[str, str] = {}

    def save(
        self, path: str, chunks: Iterable[bytes], provenance: Provenance | None = None
    ) -> None:
        target, content = self.target(path), b"".join(chunks)
        if (provenance and provenance.is_reply) or _PLACEHOLDER.search(content):
            if target not in self.placeholders and Path(target).exists():
                self.spared[path] = None
                return
            self.placeholders[target] = path
        else:
            self.placeholders.pop(target, None)
        super().save(path, [content])

    def notices(self) -> Iterator[Notice]:
        yield from self._replaced_notices()
        if made := list(self.placeholders.values()):
            message = f"this mock run has made files that hold placeholders: {listing(made)}"
            yield Notice(message, is_warning=True)
        if spared := list(self.spared):
            yield Notice(f"a placeholder overwrites no file: {listing(spared)}")
