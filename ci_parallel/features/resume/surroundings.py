"""Describes the variables and paths around a job, in a way that holds on another machine too."""

import hashlib
import os
import re

from ci_parallel.core.values import dumps, dumps_for_fingerprint
from ci_parallel.runners.services import Services
from ci_parallel.system.environment import significant_variables

_WORD = re.compile(r"\w+")
# A self-hosted runner may have each of these directories in a place of its own.
_DIRECTORIES = ("RUNNER_TEMP", "RUNNER_TOOL_CACHE")
# For days after GitHub updates an image, one attempt may get the old one and the next the new one.
_IMAGE_VERSION = "ImageVersion"


class Surroundings:
    def __init__(self, services: Services) -> None:
        self._services = services
        paths = {name: services.environ.get(name, "") for name in _DIRECTORIES}
        paths["GITHUB_WORKSPACE"] = str(services.workspace)
        # The longest path is first, since one directory may hold another.
        self._names = [
            (dumps(path)[1:-1], f"${name}".encode())
            for name, path in sorted(paths.items(), key=lambda entry: -len(entry[1]))
            if path.startswith("/") and path != "/"
        ]
        self._digests: dict[tuple[frozenset[str], bool], str] = {}

    def portable(self, encoded: bytes) -> bytes:
        """Replaces the paths of this machine's directories in JSON by their names."""
        for path, name in self._names:
            encoded = encoded.replace(path, name)
        return encoded

    def variables_digest(self, script: str, *, is_portable: bool) -> str:
        """Returns a digest of the inherited environment variables that may affect a script."""
        services = self._services
        named = frozenset(word for word in _WORD.findall(script) if word in services.environ)
        if (named, is_portable) not in self._digests:
            inherited = {
                os.fsdecode(name): os.fsdecode(value).replace(str(services.workspace), ".")
                for name, value in services.job_environ.items()
            }
            if is_portable and _IMAGE_VERSION not in named:
                inherited.pop(_IMAGE_VERSION, None)
            variables = significant_variables(inherited, " ".join(named), services.secrets)
            encoded = dumps_for_fingerprint(variables)
            digest = hashlib.sha256(self.portable(encoded) if is_portable else encoded)
            self._digests[named, is_portable] = digest.hexdigest()[:32]
        return self._digests[named, is_portable]
