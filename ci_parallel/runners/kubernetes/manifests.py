"""The Job for one attempt, and the Secret that holds the values that must stay out of its spec.

Kubernetes mixes stdout with stderr and returns no files. So the command runs in a wrapper that tags
everything but stdout, and `LogDemuxer` takes the pod's log apart again.
"""

import base64
import os
import re
from collections.abc import Mapping

from msgspec import Struct

from ci_parallel.core.bounds import MAX_TEXT_BYTES
from ci_parallel.core.text import to_bytes
from ci_parallel.core.values import Json, to_text
from ci_parallel.plan.jobs import Job
from ci_parallel.runners.services import Config, Services
from ci_parallel.runners.shell.invocation import (
    Invocation,
    assignments,
    fits_environment,
    portable_shell,
)
from ci_parallel.runners.shell.process import env_as_text
from ci_parallel.system.process.capture import Capture
from ci_parallel.system.process.command_files import VARIABLES
from ci_parallel.system.secret_detection import SHORTEST_GUESSED
from ci_parallel.system.signals import GRACE_SECONDS

WORK = "/ci-parallel/work"
GIVEN = "/ci-parallel/given"

# $0 is the tag and "$@" the command. The wrapper uses only shell built-ins, since an image may have
# nothing else. The command's status comes through the pipe as a last line, so that a process that
# the command leaves running, with the pipe open, holds nothing up.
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

RUNNER_LABEL = "ci-parallel/runner"
JOB_LABEL = "ci-parallel/job"
CONTAINER = "job"

# These variables are passed on so that a pod can fetch the commit.
_PASSED_ON = (
    "CI",
    "GITHUB_SERVER_URL",
    "GITHUB_REPOSITORY",
    "GITHUB_SHA",
    "GITHUB_REF",
    "GITHUB_RUN_ID",
)
# If we are killed, the cluster ends the Job this long after its timeout, and then removes it.
_DEADLINE_SLACK_SECONDS = 60
_TTL_SECONDS = 300


class Manifests(Struct, frozen=True):
    # The name of both the Job and the Secret.
    name: str
    # What the wrapper puts before each line that is not stdout.
    tag: str
    job: Json
    secret_data: dict[str, str]

    def secret(self, owner: Json) -> Json:
        """The Secret. `owner` is the created Job, with which the cluster will delete it."""
        reference = {
            "apiVersion": "batch/v1",
            "kind": "Job",
            "name": self.name,
            "uid": owner["metadata"]["uid"],
        }
        metadata = {
            "name": self.name,
            "labels": self.job["metadata"]["labels"],
            "ownerReferences": [reference],
        }
        return {
            "apiVersion": "v1",
            "kind": "Secret",
            "metadata": metadata,
            "data": self.secret_data,
        }


class ManifestBuilder:
    """Builds the manifests of one attempt. Use each builder once."""

    def __init__(self, job: Job, config: Config, services: Services) -> None:
        self._job = job
        self._settings = config.settings
        self._services = services
        slug = re.sub(r"[^a-z0-9]+", "-", job.key.lower())[-36:].strip("-")
        self._name = "-".join(filter(None, ["ci-parallel", slug, os.urandom(4).hex()]))
        self._env: list[Json] = []
        self._secret_data: dict[str, str] = {}
        self._files: list[str] = []
        self._private: set[str] = set()

    def build(
        self, invocation: Invocation, runner_id: str, timeout: float, *, wraps: bool
    ) -> Manifests:
        environ, tag = self._services.environ, f"<ci-parallel-{os.urandom(6).hex()}>"
        passed_on = {name: environ[name] for name in _PASSED_ON if name in environ}
        declared = env_as_text(self._job.scope.env)
        values = invocation.script.variables.values() if invocation.script else invocation.argv
        self._private = _holding_inherited_values([*declared.values(), *values], environ)
        for name, value in {**passed_on, **declared}.items():
            self._set_variable(name, value)
        argv = self._argv(invocation)
        command = [
            self._word(word) for word in (["sh", "-c", WRAPPER, tag, *argv] if wraps else argv)
        ]

        labels = {
            "app.kubernetes.io/managed-by": "ci-parallel",
            RUNNER_LABEL: runner_id,
            JOB_LABEL: self._name,
        }
        spec = merged(self._pod_spec(command), self._settings.get("pod", {}))
        job = {
            "apiVersion": "batch/v1",
            "kind": "Job",
            "metadata": {
                "name": self._name,
                "labels": labels,
                "annotations": {"ci-parallel/key": self._job.key},
            },
            "spec": {
                "backoffLimit": 0,  # whether a command runs again is for `retries` to say
                "activeDeadlineSeconds": int(timeout) + _DEADLINE_SLACK_SECONDS,
                "ttlSecondsAfterFinished": _TTL_SECONDS,
                "template": {
                    "metadata": {"labels": labels},
                    "spec": {**spec, "restartPolicy": "Never"},
                },
            },
        }
        return Manifests(self._name, tag, job, self._secret_data)

    def _argv(self, invocation: Invocation) -> list[str]:
        if invocation.stdin is not None:
            self._mount_file("stdin", to_bytes(invocation.stdin))
        script = invocation.script
        if script is None:
            return invocation.argv
        text = script.text
        if fits_environment(script.variables):
            for name, value in script.variables.items():
                self._set_variable(name, value)
        else:
            self._mount_file("values", assignments(script.variables))
            text = f". {GIVEN}/values; {text}"
        self._set_variable("CI_PARALLEL_SCRIPT", text)
        shell = invocation.shell or portable_shell(script.text)
        return [word.replace("{0}", f"{WORK}/script") for word in shell]

    def _pod_spec(self, command: list[str]) -> Json:
        mounts = [{"name": "ci-parallel-work", "mountPath": WORK}]
        volumes: list[Json] = [{"name": "ci-parallel-work", "emptyDir": {}}]
        if self._files:
            items = [{"key": name, "path": name} for name in self._files]
            mounts.append({"name": "ci-parallel-given", "mountPath": GIVEN})
            volumes.append(
                {"name": "ci-parallel-given", "secret": {"secretName": self._name, "items": items}}
            )
        container = {
            "name": CONTAINER,
            "image": to_text(self._settings["image"]),
            "command": command,
            "env": self._env,
            "volumeMounts": mounts,
            "resources": self._settings.get("resources", {}),
        }
        if directory := self._job.scope.directory:
            container["workingDir"] = os.path.join("/", directory)
        return {
            "containers": [container],
            "volumes": volumes,
            "terminationGracePeriodSeconds": int(GRACE_SECONDS),
        }

    def _set_variable(self, name: str, value: str) -> None:
        if self._is_secret(value):
            key = f"env-{len(self._secret_data)}"
            self._secret_data[key] = base64.b64encode(value.encode(errors="replace")).decode()
            self._env.append(
                {"name": name, "valueFrom": {"secretKeyRef": {"name": self._name, "key": key}}}
            )
        else:
            self._env.append({"name": name, "value": _literal(value)})

    def _word(self, word: str) -> str:
        """Returns a word for `command`. A secret one becomes a reference to a variable."""
        if not self._is_secret(word):
            return _literal(word)
        name = f"CI_PARALLEL_ARGUMENT_{len(self._env)}"
        self._set_variable(name, word)
        return f"$({name})"

    def _mount_file(self, name: str, data: bytes) -> None:
        self._files.append(name)
        self._secret_data[name] = base64.b64encode(data).decode()

    def _is_secret(self, value: str) -> bool:
        return value in self._private or self._services.secrets.redact(value) != value


def _holding_inherited_values(texts: list[str], environ: Mapping[str, str]) -> set[str]:
    """Returns the strings that contain the value of one of our environment variables.

    They stay out of the manifest, which anybody who may list the namespace's Jobs can read.
    """
    inherited = [
        value
        for name, value in environ.items()
        if len(value) >= SHORTEST_GUESSED and name not in _PASSED_ON
    ]
    return {text for text in texts if any(value in text for value in inherited)}


def _literal(text: str) -> str:
    """Escapes a string, since Kubernetes would expand `$(NAME)` and turn `$$` into `$`."""
    return text.replace("$", "$$")


def merged(ours: Json, theirs: Json) -> Json:
    """Mappings merge by key and lists by `name`. A container without a name is the job's."""
    if isinstance(ours, dict) and isinstance(theirs, dict):
        return {**ours, **{key: merged(ours.get(key), value) for key, value in theirs.items()}}
    if not (isinstance(ours, list) and isinstance(theirs, list)) or not all(
        isinstance(entry, dict) for entry in ours + theirs
    ):
        return theirs
    entries = list(ours)
    names = [entry.get("name") for entry in ours]
    for entry in theirs:
        if (name := entry.get("name", CONTAINER)) in names:
            entries[names.index(name)] = merged(entries[names.index(name)], entry)
        else:
            entries.append(entry)
    return entries


class LogDemuxer:
    """Splits a pod's log into stdout, stderr and the command files.

    The byte after a tag names the channel of the rest of that line: `E` for stderr, a digit for a
    command file, and `B` for the beginning of the log. A tag may interrupt a line of stdout.
    """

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
            start = self._find_tag(data)
            self._capture.feed(data[:start])
            end = start + len(self._tag)
            if end >= len(data):
                self._held = data[start:]
                return
            self._channel, data = data[end : end + 1], data[end + 1 :]

    def finish(self) -> None:
        self._capture.feed(self._held)
        self._held = b""
        self._capture.close()

    def _find_tag(self, data: bytes) -> int:
        """Where the first tag starts, even if the chunk cuts it short; or else the data's end."""
        if self._tag in data:
            return data.index(self._tag)
        starts = range(max(0, len(data) - len(self._tag)), len(data))
        return next((start for start in starts if self._tag.startswith(data[start:])), len(data))

    def _deliver(self, channel: bytes, data: bytes) -> None:
        if channel == b"E":
            self._capture.feed(b"", data)
        elif channel == b"B":
            self.saw_beginning = True
        elif channel in b"0123" and len(self._files[int(channel)]) < MAX_TEXT_BYTES:
            self._files[int(channel)] += data
