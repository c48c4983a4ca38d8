"""Lines and server-sent events out of a stream that is cut into chunks anywhere."""

import re

_LINE_END = re.compile(rb"\r\n|\r|\n")


class LineSplitter:
    def __init__(self) -> None:
        self._unfinished: list[bytes] = []
        self._after_cr = False

    def feed(self, chunk: bytes) -> list[bytes]:
        if not chunk:
            return []
        skipped = self._after_cr and chunk.startswith(b"\n")
        self._after_cr = chunk.endswith(b"\r")
        *lines, rest = _LINE_END.split(chunk[skipped:])
        if lines:
            lines[0] = b"".join([*self._unfinished, lines[0]])
            self._unfinished = []
        self._unfinished.append(rest)
        return lines


class EventParser:
    """Yields each event's data. Our peers all repeat the event's name inside it."""

    def __init__(self) -> None:
        self._lines = LineSplitter()
        self._data: list[bytes] = []

    def feed(self, chunk: bytes) -> list[str]:
        events = []
        for line in self._lines.feed(chunk):
            field, _, value = line.removeprefix(b"\xef\xbb\xbf").partition(b":")
            if field == b"data":
                self._data.append(value.removeprefix(b" "))
            elif not line and self._data:
                events.append(b"\n".join(self._data).decode(errors="replace"))
                self._data = []
        return events

    def finish(self) -> list[str]:
        """Some servers close without the last blank line."""
        return self.feed(b"\r\n\r\n\r\n")


def join_chunks(chunks: list[str]) -> str:
    """A server that counts in UTF-16 may cut between the halves of a surrogate pair."""
    text = "".join(chunks)
    if len(chunks) < 2 or text.isascii():
        return text
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "surrogatepass")
