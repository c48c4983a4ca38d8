"""Kubernetes mixes stdout with stderr and returns no files, so a wrapper tags all but stdout."""

from ci_parallel.core.bounds import MAX_TEXT_BYTES
from ci_parallel.system.process.capture import Capture
from ci_parallel.system.process.command_files import VARIABLES

WORK = "/ci-parallel/work"
GIVEN = "/ci-parallel/given"

# $0 is the tag and "$@" the command. Only shell built-ins, since an image may have nothing else.
# A line after the command's own carries its status, so that a process that it leaves running, with
# the pipe open, holds nothing up.
WRAPPER = f"""
tag=$0 stdin=/dev/null
[ ! -e {GIVEN}/stdin ] || stdin={GIVEN}/stdin
printf %s "$CI_PARALLEL_SCRIPT" >{WORK}/script
unset CI_PARALLEL_SCRIPT
for name in {" ".join(VARIABLES)}; do : >{WORK}/$name; export $name={WORK}/$name; done
printf '%sB\\n' "$tag"
trap 'trap "" TERM; kill 0; wait; exit 143' TERM
exec 3>&1
{{ trap : TERM; "$@" <$stdin 2>&1 >&3 3>&-; printf '%s%s\\n' "$tag" $?; }} | {{
  trap '' TERM
  while IFS= read -r line; do
    text=${{line%"$tag"*}}
    [ -z "$text" ] && [ -n "$line" ] || printf '%sE%s\\n' "$tag" "$text" >&2
    [ "$text" = "$line" ] || exit "${{line##*"$tag"}}"
  done
  exit 137
}} &
wait $!
status=$? number=0
for name in {" ".join(VARIABLES)}; do
  [ ! -f {WORK}/$name ] || while IFS= read -r line || [ -n "$line" ]; do
    printf '%s%s%s\\n' "$tag" $number "$line"
  done <{WORK}/$name
  number=$((number + 1))
done
exit $status
"""


class LogDemuxer:
    """Takes the pod's log in chunks. A tagged line may start in the middle of a line of stdout."""

    def __init__(self, tag: str, capture: Capture) -> None:
        self._tag = tag.encode()
        self._capture = capture
        self._held = b""
        self._channel: bytes | None = None
        self._files = [bytearray() for _ in VARIABLES]
        self.saw_beginning = False

    @property
    def files(self) -> list[str]:
        return [data.decode(errors="surrogateescape") for data in self._files]

    def feed(self, chunk: bytes) -> None:
        data, self._held = self._held + chunk, b""
        while data:
            if self._channel:
                line, newline, data = data.partition(b"\n")
                self._deliver(self._channel, line + newline)
                self._channel = None if newline else self._channel
                continue
            at = data.find(self._tag)
            if at < 0:
                at = next(
                    (
                        at
                        for at in range(max(0, len(data) - len(self._tag)), len(data))
                        if self._tag.startswith(data[at:])
                    ),
                    len(data),
                )
            self._capture.feed(data[:at])
            end = at + len(self._tag)
            if end >= len(data):
                self._held = data[at:]
                return
            self._channel, data = data[end : end + 1], data[end + 1 :]

    def finish(self) -> None:
        self._capture.feed(self._held)
        self._held = b""
        self._capture.close()

    def _deliver(self, channel: bytes, data: bytes) -> None:
        if channel == b"E":
            self._capture.feed(b"", data)
        elif channel == b"B":
            self.saw_beginning = True
        elif channel in b"0123" and len(self._files[int(channel)]) < MAX_TEXT_BYTES:
            self._files[int(channel)] += data
