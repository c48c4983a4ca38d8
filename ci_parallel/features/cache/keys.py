"""Works out a job's cache key. All of it blocks, and raises OSError."""

import glob
import os
import platform
import re
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import cache, cached_property, lru_cache
from itertools import islice
from pathlib import Path
from string import Template

from msgspec import Struct

from ci_parallel.core.globs import PathPatterns, expand_braces, parents_of
from ci_parallel.core.values import Json, to_text
from ci_parallel.features.cache.declared import Declared
from ci_parallel.features.cache.files import Digests, InputSnapshot, ignored_among, take_snapshot
from ci_parallel.features.cache.storage import KeyParts, Notes, digest_of
from ci_parallel.plan.jobs import Upstream
from ci_parallel.runners.services import Services
from ci_parallel.runners.shell import process
from ci_parallel.system.environment import significant_variables
from ci_parallel.system.process.resources import find_program
from ci_parallel.system.tree import Tree, TreeEntry

CACHE_TAG = "CACHEDIR.TAG"
VIRTUAL_ENVIRONMENT = "pyvenv.cfg"

# The files in which a tool looks up what to do. Lock files are left out, since tools rewrite them.
_TOOL_FILES = {
    **dict.fromkeys(("make", "gmake"), ("[Mm]akefile", "GNUmakefile", "*.mk")),
    **dict.fromkeys(("npm", "npx", "pnpm", "yarn", "bun"), ("package.json",)),
    **dict.fromkeys(("uv", "poetry", "pdm", "hatch"), ("pyproject.toml",)),
    **dict.fromkeys(("gradle", "gradlew"), ("build.gradle*", "settings.gradle*")),
    **dict.fromkeys(("mvn", "mvnw"), ("pom.xml",)),
    "pytest": ("pyproject.toml", "pytest.ini", "setup.cfg", "tox.ini", "conftest.py"),
    "tox": ("pyproject.toml", "tox.ini", "tox.toml"),
    "nox": ("noxfile.py",),
    "just": ("[Jj]ustfile", ".justfile"),
    "task": ("[Tt]askfile.y*ml",),
    "rake": ("Rakefile",),
    "cargo": ("Cargo.toml",),
    "go": ("go.mod",),
    "tsc": ("tsconfig*.json",),
    "deno": ("deno.json*",),
    "composer": ("composer.json",),
}
_NO_SOURCES = frozenset({".git", "node_modules", "__pycache__"})
# Where a script names a directory in order to write to it, or only prints its name.
_NOT_READ = re.compile(
    r"(?:^|[;|&({])[ \t]*(?:mkdir|echo|printf)[ \t][^\n;|&()`]*+(?!\|[^|])"
    r"|[ \t](?:-o|--(?:out|dest|target)[\w-]*)[ \t=][^\s;|&()]+"
    r"|(?:^|[ \t])#[^\n]*",
    re.MULTILINE | re.IGNORECASE,
)
_DESTINATION = re.compile(r"(\b(?:cp|mv|rsync)[ \t][^\n;|&()]*)[ \t][^\s;|&()]+")

# This need not parse a script as the shell does: a word too many can only cause a miss.
_WORD = re.compile(r"""[^\s'"`;|&<>(){}=:,@]+""")
_WORD_WITH_BRACES = re.compile(r"""[^\s'"`;|&<>()=]+""")
_QUOTED = re.compile(r"""(?=['"]([^'"\n]*)['"])""")
_WRITTEN = re.compile(
    r""">[>|]?[ \t]*(?:"[^"\n]*"|'[^'\n]*'|[^\s;|&<>()])+"""
    r"""|(?:^|[;|&({])[ \t]*(?:rm|tee|touch)[ \t][^\n;|&<>()`]*""",
    re.MULTILINE,
)
_CHANGE_OF_DIRECTORY = re.compile(r"""\b(?:cd|pushd)[ \t]+['"]?([^\s'";|&<>()]+)""")
_SHELL_SCRIPT = re.compile(r"#![^\n]*sh\b")


# Files that a job writes among its own inputs, such as a tool's cache. They are not in its key.


def in_tool_caches(tree: Tree, inputs: InputSnapshot, patterns: PathPatterns) -> set[str]:
    """Bytecode, and what is in a directory that is tagged as a cache, unless `inputs` names it.

    Some tools tag a virtual environment too, but its packages decide what a job does.
    """
    caches = tuple(
        f"{directory}/"
        for directory in {parent for path in inputs.contents for parent in parents_of(path)}
        if os.path.exists(tree.absolute(f"{directory}/{CACHE_TAG}"))
        and not os.path.exists(tree.absolute(f"{directory}/{VIRTUAL_ENVIRONMENT}"))
        and not any(f"{glob.base}/".startswith(f"{directory}/") for glob in patterns.globs)
    )
    return {path for path in inputs.contents if is_bytecode(path) or path.startswith(caches)}


def known_by_products(inputs: InputSnapshot, notes: Notes) -> set[str]:
    """One that somebody else has changed since the job wrote it is an input again."""
    return {
        path
        for path, content in inputs.contents.items()
        if notes.by_products and _mark(path, content) in notes.by_products
    }


def new_by_products(
    tree: Tree,
    before: InputSnapshot,
    after: InputSnapshot,
    declared: Declared,
    env: Mapping[str, str],
) -> set[str]:
    """What the job has created, and either git ignores or `inputs` does not list."""
    created = after.contents.keys() - before.contents.keys()
    certain = {path for path in created if not declared.inputs.covers(path)}
    return certain | ignored_among(tree, sorted(created - certain), env)


def marks_of(paths: Collection[str], inputs: InputSnapshot) -> frozenset[str]:
    """For the notes, which hold no name, since a name may hold a secret."""
    present = (path for path in paths if path in inputs.contents and not is_bytecode(path))
    return frozenset(_mark(path, inputs.contents[path]) for path in present)


def is_bytecode(path: str) -> bool:
    """Any Python process may write it, and it only stands for a source file beside it."""
    return "__pycache__" in path.split("/")


def _mark(path: str, content: str) -> str:
    return digest_of([path, content])


# The files that a script reads without naming them: those in a directory, and a tool's own.


def without_destinations(script: str) -> str:
    return _DESTINATION.sub(r"\1", _NOT_READ.sub(" ", script))


def tool_files(tree: Tree, word: str, directories: Sequence[str]) -> Iterator[str]:
    """Absolute paths. Most tools also look in the directories above their own."""
    for pattern in _TOOL_FILES.get(os.path.basename(word), ()):
        for directory in (Path(os.path.normpath(directory)) for directory in directories):
            for parent in (directory, *directory.parents):
                if parent.is_relative_to(tree.root):
                    yield from (str(parent / name) for name in glob.glob(pattern, root_dir=parent))


def paths_named(tree: Tree, word: str, directories: Sequence[str]) -> Iterator[str]:
    """The directory or the matches of the glob, but no directory that the script works in."""
    for directory in directories:
        is_glob = "*" in word and "/" in word and not word.startswith(("/", "../"))
        for name in glob.glob(word, root_dir=directory) if is_glob else [word]:
            absolute = os.path.normpath(os.path.join(directory, name))
            if not (absolute.startswith(f"{tree.root}/") and (is_glob or os.path.isdir(absolute))):
                continue
            if not any(Path(os.path.normpath(own)).is_relative_to(absolute) for own in directories):
                yield os.path.relpath(absolute, tree.root)


def sources_in(
    tree: Tree, paths: Iterable[str], counts: Callable[[str], bool], environ: Mapping[str, str]
) -> set[str]:
    """The files at or within the paths, apart from what git ignores and what tools keep there."""
    named, sources = set(paths), set()
    level = sorted(named)
    while level := [path for path in level if counts(path) and _may_hold_sources(tree, path)]:
        ignored, children = ignored_among(tree, level, environ), []
        for path in (path for path in level if path not in ignored):
            tree.check_stop()
            absolute = tree.absolute(path)
            if not os.path.isdir(absolute) or (os.path.islink(absolute) and path not in named):
                sources.add(path)
            elif os.access(absolute, os.R_OK | os.X_OK):
                children += [f"{path}/{name}" for name in os.listdir(absolute)]
        level = children
    return sources


def _may_hold_sources(tree: Tree, path: str) -> bool:
    marks = (f"{tree.absolute(path)}/{name}" for name in (CACHE_TAG, VIRTUAL_ENVIRONMENT))
    is_generated = not _NO_SOURCES.isdisjoint(path.split("/")) or any(map(os.path.exists, marks))
    return not (is_generated or tree.is_reserved(path))


# The files and programs that a script names. They count as inputs without being listed.


class NamedInputs(Struct, frozen=True):
    # Relative to the workspace.
    files: set[str]
    # The path of each program outside the workspace, by the word that names it.
    programs: dict[str, str]
    # The script, and the start of each text file that it names.
    texts: list[str]


def find_named(
    tree: Tree, declared: Declared, directory: str, env: Mapping[str, str]
) -> NamedInputs:
    """Follows the shell scripts among the files. Blocks, and raises OSError."""
    script, counts = declared.script, declared.may_be_input
    named = NamedInputs(set(), {}, [script])
    search_path = {b"PATH": os.fsencode(env.get("PATH", os.defpath))}
    pending = deque([script])
    containers: set[str] = set()
    while pending:
        text = _WRITTEN.sub(" ", Template(pending.popleft()).safe_substitute(env))
        others = dict.fromkeys(_CHANGE_OF_DIRECTORY.findall(text))
        directories = [directory, *(os.path.join(directory, other) for other in others)]
        for word in _words_of(without_destinations(text)):
            containers.update(paths_named(tree, word, directories))
        for word in _words_of(text):
            tree.check_stop()
            program = find_program(word, search_path, directory)
            candidates = [os.path.join(parent, word) for parent in directories]
            candidates += tool_files(tree, word, directories)
            for found in filter(os.path.isfile, [*candidates, *filter(None, [program])]):
                path = os.path.relpath(found, tree.root)
                if path.startswith("../"):
                    if found == program:
                        named.programs[word] = found
                elif path not in named.files and counts(path) and not tree.is_reserved(path):
                    named.files.add(path)
                    named.texts.append(content := _start_of(tree, path))
                    if path.endswith(".sh") or _SHELL_SCRIPT.match(content):
                        pending.append(content)
    # What `inputs` lists counts anyway, and asking git about it would double the time of a hit.
    unlisted = (path for path in containers if not _is_listed(tree, declared, path))
    named.files.update(sources_in(tree, unlisted, counts, env))
    return named


def _is_listed(tree: Tree, declared: Declared, path: str) -> bool:
    """A file in a tool's cache counts only if it is named, even where `inputs` covers it."""
    tags = (tree.absolute(f"{parent}/{CACHE_TAG}") for parent in parents_of(path))
    return declared.inputs.covers(path) and not any(map(os.path.exists, tags))


def _words_of(text: str) -> Iterator[str]:
    """A quoted string is a word too, since a name may have spaces."""
    braced = (word for word in _WORD_WITH_BRACES.findall(text) if 0 < word.count(",") < 16)
    expanded = (path for word in braced for path in sorted(expand_braces(word)))
    words = dict.fromkeys([*_WORD.findall(text), *_QUOTED.findall(text), *expanded])
    return (word for word in words if word and "\0" not in word)


def _start_of(tree: Tree, path: str) -> str:
    data = b"".join(islice(tree.read(path), 1))
    return "" if b"\0" in data else os.fsdecode(data)


# Works out a job's cache key. All of it blocks, and raises OSError.


class Keys:
    """Shared by a run's jobs, so that what their keys have in common is worked out once."""

    def __init__(self, services: Services, digests: Digests) -> None:
        self._services = services
        self._digests = digests
        self._upstream_keys: dict[tuple[str, Upstream], str] = {}

    def named_by(self, declared: Declared, tree: Tree) -> NamedInputs:
        scope = declared.job.scope
        env = _decoded(process.environment(scope, self._services)) | {
            "PWD": process.directory(scope)
        }
        return find_named(tree, declared, process.directory(scope), env)

    def parts(
        self, declared: Declared, tree: Tree, files: Mapping[str, str], named: NamedInputs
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

    def _variables(self, declared: Declared, named: NamedInputs) -> dict[str, str]:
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
        program = TreeEntry(path, os.stat(path))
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
