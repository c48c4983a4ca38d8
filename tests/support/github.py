"""GitHub's side, as strict as its runner and its artifact service are known to be."""

import base64
import hashlib
import io
import json
import re
import zipfile

from ci_parallel.system.process.command_files import parse_pairs
from tests.support.server import status

SERVICE = "/twirp/github.actions.results.api.v1.ArtifactService/"
IDS = {"workflow_run_backend_id": "run-1", "workflow_job_run_backend_id": "job-1"}
_CLAIMS = json.dumps({"scp": "Actions.Other Actions.Results:run-1:job-1"}).encode()
TOKEN = f"header.{base64.urlsafe_b64encode(_CLAIMS).decode().rstrip('=')}.signature"
SIGNATURE = "sig=a%2Bb%3D%7E"


def commands_in(log):
    """What the runner would obey: `::` after any white space, and `##[` anywhere."""
    found = []
    for line in re.split(r"\r\n|\r|\n", log):
        visible = "".join(char for char in line if char.isprintable() or char.isspace())
        if match := re.match(r"\s*::([\w-]+)( [^\n]*?)?::(.*)", visible) or re.search(
            r"##\[([\w-]+)([^\]]*)\](.*)", visible
        ):
            found.append((match[1], (match[2] or "").strip(), match[3]))
    return found


class Artifacts:
    """A handler for `serve`."""

    def __init__(self):
        self.created, self.blocks, self.stored = {}, {}, {}

    def files(self, name):
        with zipfile.ZipFile(io.BytesIO(self.stored[name])) as archive:
            return {entry: archive.read(entry) for entry in archive.namelist()}

    def __call__(self, seen):
        if seen.method == "PUT":
            return self._blob(seen)
        request = seen.json
        assert seen.headers["authorization"] == f"Bearer {TOKEN}"
        assert seen.headers["content-type"] == "application/json"
        assert request.items() >= IDS.items()
        name = request["name"]
        if seen.path == SERVICE + "CreateArtifact":
            assert request.keys() - IDS.keys() - {"expires_at"} == {"name", "version"}
            if name in self.created:
                return status(409, {"msg": "exists"})
            self.created[name] = request
            return {
                "ok": True,
                "signed_upload_url": f"http://{seen.headers['host']}/blob?{SIGNATURE}",
            }
        assert seen.path == SERVICE + "FinalizeArtifact"
        assert (request["size"], request["hash"]) == (
            str(len(self._whole)),
            f"sha256:{hashlib.sha256(self._whole).hexdigest()}",
        )
        self.stored[name] = self._whole
        return {"ok": True, "artifact_id": "1"}

    def _blob(self, seen):
        assert ("authorization" in seen.headers, SIGNATURE in seen.target) == (False, True)
        if seen.query["comp"] == "block":
            self.blocks[seen.query["blockid"]] = seen.body
            assert len({len(block_id) for block_id in self.blocks}) == 1
        else:
            assert seen.headers["x-ms-blob-content-type"] == "application/zip"
            self._whole = b"".join(
                self.blocks[one] for one in re.findall("<Latest>(.*?)</Latest>", seen.body.decode())
            )
        return status(201)


class Step:
    """One use of the action."""

    def __init__(self, project, inputs, *arguments, env=None):
        files = {
            name: project.path.parent / name
            for name in ("GITHUB_OUTPUT", "GITHUB_ENV", "GITHUB_PATH", "GITHUB_STEP_SUMMARY")
        }
        for path in files.values():
            path.write_text("")
        variables = {
            f"INPUT_{name.upper()}": value if isinstance(value, str) else json.dumps(value)
            for name, value in inputs.items()
        }
        variables.update({name: str(path) for name, path in files.items()})
        variables.update(
            GITHUB_ACTIONS="true",
            GITHUB_WORKSPACE=str(project.path),
            GITHUB_JOB="build",
            GITHUB_RUN_ATTEMPT="1",
        )
        self.ran = project.cli("action", *arguments, env={**variables, **(env or {})})
        self.code, self.log = self.ran.code, self.ran.stdout + self.ran.stderr
        output, self.env, self.path, self.summary = (path.read_text() for path in files.values())
        self.outputs = parse_pairs(output)
        self.ran.directory = (project.path / self.outputs.get("results-file", "")).parent

    def commands(self, *names):
        return [command for command in commands_in(self.log) if command[0] in names]
