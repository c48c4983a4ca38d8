"""Where a job's two output streams go: unchanged into its result, and redacted into its log."""

import re
from collections.abc import Callable
from typing import Protocol

from ci_parallel.core.bounds import MIB
from ci_parallel.core.errors import Code, StepError
from ci_parallel.core.text import LineSplitter, Text
from ci_parallel.system.files import reason
from ci_parallel.system.logs import LogFile
from ci_parallel.system.redaction import Secrets, ShapeWatcher, StreamRedactor
from ci_parallel.system.scratch import Scratch, Spool

# A longer line is passed on in pieces, so that memory does not grow with it.
_LONGEST_LINE = 64 * 1024

_LATE_BYTES_KEPT = 4096
_MARKER = b"::add-mask::"
_MASK_LINE = re.compile(rb"^[ \t]*::add-mask::([^\n]*)$", re.MULTILINE)


class OutputFilter(Protocol):
    def feed(self, stdout: bytes, stderr: bytes) -> tuple[bytes, bytes]:
        """Reads output as it comes. Returns what to keep and log in its place."""


class Capture:
    """Takes the output of one attempt as it comes, keeps it, and writes it to the job's log.

    Stdout and stderr are separate pipes, so lines that go to both at once may change places.
    """

    def __init__(
        self,
        log: LogFile,
        scratch: Scratch,
        secrets: Secrets,
        *,
        obeys_masks: bool = True,
        output_filter: OutputFilter | None = None,
        on_lines: Callable[[bytes, bool], None] | None = None,
    ) -> None:
        """`on_lines` is given whole, redacted lines, and whether they are from stdout."""
        self._on_lines = on_lines
        # How many bytes of the log are from earlier attempts.
        self.log_start = log.size
        self._log = log
        self._out = _Stream(scratch, secrets)
        self._err = _Stream(scratch, secrets)
        self._obeys_masks = obeys_masks
        self._filter = output_filter
        self._is_collecting = True
        self._error: OSError | None = None
        self.ends_on_stdout = False
        # What `texts` took off the end of stdout.
        self.line_break = ""
        # The end of what background processes printed after the job had ended, redacted.
        self.late_output = b""

    def feed(self, stdout: bytes, stderr: bytes = b"", *, stderr_is_first: bool = False) -> None:
        if self._filter:
            stdout, stderr = self._filter.feed(stdout, stderr)
        if self._is_collecting and not self._error:
            try:
                self._out.spool.write(stdout)
                self._err.spool.write(stderr)
            except OSError as error:
                self._error = error
                self._log.report(error)
        if self._is_collecting and (stdout.strip() or stderr.strip()):
            self.ends_on_stdout = bool(stdout.strip()) if stderr_is_first else not stderr.strip()
        self._write_log(stdout, stderr, final=False, stderr_is_first=stderr_is_first)

    def texts(self) -> tuple[Text, Text]:
        """Returns stdout and stderr so far. Any later output goes only to the log."""
        self._is_collecting = False
        texts = []
        for stream in (self._out, self._err):
            stream.watcher.finish_shapes()
            try:
                texts.append(stream.spool.finish())
            except OSError as error:
                self._error = error
        if self._error:
            raise StepError(
                Code.OUTPUT_ERROR, f"cannot keep the job's output: {reason(self._error)}"
            )
        (stdout, self.line_break), (stderr, _) = texts
        return stdout, stderr

    def close(self) -> None:
        self._write_log(b"", b"", final=True)
        self._log.close()

    def _write_log(
        self, stdout: bytes, stderr: bytes, *, final: bool, stderr_is_first: bool = False
    ) -> None:
        out, err = self._out, self._err
        if self._obeys_masks:
            # Both are watched before either is written: a mask on one covers the other.
            stdout = out.watcher.feed(stdout, final=final)
            stderr = err.watcher.feed(stderr, final=final)
        stdout = out.redactor.feed(stdout, final=final)
        stderr = err.redactor.feed(stderr, final=final)
        if self._on_lines:
            for stream, chunk in ((out, stdout), (err, stderr)):
                if lines := stream.lines.feed_joined(chunk, final=final):
                    self._on_lines(lines, stream is out)
        data = stderr + stdout if stderr_is_first else stdout + stderr
        self._log.write(data)
        if not self._is_collecting and not final:
            self.late_output = (self.late_output + data)[-_LATE_BYTES_KEPT:]


class _Stream:
    """The state that is kept for stdout or for stderr."""

    def __init__(self, scratch: Scratch, secrets: Secrets) -> None:
        self.spool = Spool(scratch)
        self.watcher = MaskWatcher(secrets)
        self.redactor = StreamRedactor(secrets)
        self.lines = LineSplitter(longest=_LONGEST_LINE)


class MaskWatcher:
    """Registers `::add-mask::` lines, and whatever has the shape of a secret, in one stream.

    It holds back an unfinished line that may become an `::add-mask::` line.
    """

    def __init__(self, secrets: Secrets) -> None:
        self._secrets = secrets
        self._shapes = ShapeWatcher(secrets)
        self._held = b""
        self._at_line_start = True

    def feed(self, chunk: bytes, *, final: bool = False) -> bytes:
        self._shapes.feed(chunk, final=final)
        data, self._held = self._held + chunk, b""
        if not data:
            return data
        last_line = data.rfind(b"\n") + 1
        if (
            not final
            and last_line < len(data) < last_line + MIB
            and (last_line or self._at_line_start)
        ):
            start = data[last_line:].lstrip(b" \t")[: len(_MARKER)]
            if _MARKER.startswith(start):
                data, self._held = data[:last_line], data[last_line:]
        if _MARKER in data:
            for line in _MASK_LINE.finditer(data):
                if line.start() or self._at_line_start:
                    self._secrets.add_mask(_unescape(line[1].decode(errors="surrogateescape")))
                    self._secrets.add(line[1].decode(errors="surrogateescape"))
        if data:
            self._at_line_start = data.endswith(b"\n")
        return data

    def finish_shapes(self) -> None:
        self._shapes.feed(b"", final=True)


def _unescape(text: str) -> str:
    return text.replace("%0D", "\r").replace("%0A", "\n").replace("%25", "%")
