"""Works out a job's cache key. All of it blocks, and raises OSError."""

import os
import platform
import re
from collections.abc import Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import cache, cached_property, lru_cache

from ci_parallel.core.jobs import Upstream
from ci_parallel.core.path_patterns import PathPatterns
from ci_parallel.core.values import Json, to_text
from ci_parallel.run.caching.by_products import in_tool_caches
from ci_parallel.run.caching.declared import Declared
from ci_parallel.run.caching.named_files import Named, find_named
from ci_parallel.runners.services import Services
from ci_parallel.runners.shell.process import directory, environment
from ci_parallel.store.cache.key import KeyParts, digest_of
from ci_parallel.system.file_sets.inputs import Digests, take_snapshot
from ci_parallel.system.file_sets.tree import Found, Tree
from ci_parallel.system.variables import significant_variables


class Keys:
    """Shared by a run's jobs, so that what their keys have in common is worked out once."""

    def __init__(self, services: Services, digests: Digests) -> None:
        self._services = services
        self._digests = digests
        self._upstream_keys: dict[tuple[str, Upstream], str] = {}

    def named_by(self, declared: Declared, tree: Tree) -> Named:
        scope = declared.job.scope
        env = _decoded(environment(scope, self._services)) | {"PWD": directory(scope)}
        return find_named(tree, declared, directory(scope), env)

    def parts(
        self, declared: Declared, tree: Tree, files: Mapping[str, str], named: Named
    ) -> KeyParts:
        scope, schema = declared.job.scope, declared.job.step.schema
        programs = named.programs.items()
        settings = {
            "the script": declared.request["run"],
            "the shell": declared.request.get("shell"),
            "`stdin`": declared.request.get("stdin"),
            "the working directory": scope.directory,
            "PATH": scope.path,
            "`outputs`": sorted(declared.outputs.patterns),
            "`output_schema`": schema and schema.document,
            "the system": _system(),
            **{f"the program {name}": self._program(tree, path) for name, path in programs},
        }
        variables = self._variables(declared, named)
        return KeyParts(
            files,
            {name: self._key_of(tree, upstream) for name, upstream in scope.upstream.items()},
            {name: _portable_digest(text, tree.root) for name, text in variables.items()},
            {name: _portable_digest(to_text([settings[name]]), tree.root) for name in settings},
        )

    def _variables(self, declared: Declared, named: Named) -> dict[str, str]:
        scope, text = declared.job.scope, "\n".join(named.texts)
        mentioned = self._environ.keys() & re.findall(r"\w+", text)
        in_script = {name: self._environ[name] for name in mentioned}
        listed = [name for name in declared.variables if not name.startswith("!")]
        variables = {
            **self._inherited,
            **significant_variables(in_script, text, self._services.secrets),
            **{name: to_text([scope.names["env"].get(name)]) for name in (*listed, *scope.env)},
        }
        left_out = [name[1:] for name in declared.variables if name.startswith("!")]
        return {
            name: value
            for name, value in variables.items()
            if not (left_out and any(fnmatchcase(name, pattern) for pattern in left_out))
        }

    @cached_property
    def _environ(self) -> dict[str, str]:
        return _decoded(self._services.job_environ)

    @cached_property
    def _inherited(self) -> dict[str, str]:
        return significant_variables(self._environ, "", self._services.secrets)

    def _program(self, tree: Tree, path: str) -> Json:
        """A program such as sudo may be executable without being readable."""
        program = Found(path, os.stat(path))
        is_readable = os.access(path, os.R_OK)
        return self._digests.of(tree, program) if is_readable else program.status.st_size

    def _key_of(self, tree: Tree, upstream: Upstream) -> str:
        """The inputs of a skipped job are read when the first job that waits for it starts."""
        if not upstream.skipped_inputs:
            return upstream.key
        if (tree.root, upstream) not in self._upstream_keys:
            sources: dict[str, str] = {}
            for patterns in map(PathPatterns, upstream.skipped_inputs):
                inputs = take_snapshot(tree, patterns, self._digests)
                sources |= inputs.without(in_tool_caches(tree, inputs, patterns))
            self._upstream_keys[tree.root, upstream] = digest_of([upstream.key, sources])
        return self._upstream_keys[tree.root, upstream]


def _decoded(env: Mapping[bytes, bytes]) -> dict[str, str]:
    return {os.fsdecode(name): os.fsdecode(value) for name, value in dict(env).items()}


@lru_cache(maxsize=1024)
def _portable_digest(text: str, root: str) -> str:
    """Without the workspace's path, so that another clone has the same key."""
    return digest_of(text.split(root))


@cache
def _system() -> list[str]:
    """With the distribution, since what is built on one may not run on another."""
    system = [platform.system(), platform.machine()]
    with suppress(OSError):
        system += [platform.freedesktop_os_release().get(name, "") for name in ("ID", "VERSION_ID")]
    return system
