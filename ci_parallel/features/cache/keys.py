"""Works out a job's cache key, and which files count as its inputs.

Besides the files in `inputs`, the key covers the files and programs that the job's script names. It
leaves out by-products: files that a job writes among its own inputs, such as a tool's cache.
Functions that read the disk block, and raise OSError.
"""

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
from ci_parallel.core.values import to_text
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
# The places where a script names a directory only to write to it or to print its name.
_NOT_READ = re.compile(
    r"(?:^|[;|&({])[ \t]*(?:mkdir|echo|printf)[ \t][^\n;|&()`]*+(?!\|[^|])"
    r"|[ \t](?:-o|--(?:out|dest|target)[\w-]*)[ \t=][^\s;|&()]+"
    r"|(?:^|[ \t])#[^\n]*",
    re.MULTILINE | re.IGNORECASE,
)
# A copy or a move. The group holds all of the command but its destination.
_DESTINATION = re.compile(r"(\b(?:cp|mv|rsync)[ \t][^\n;|&()]*)[ \t][^\s;|&()]+")

# These patterns need not parse a script as the shell does: an extra word can only cause a miss.
_WORD = re.compile(r"""[^\s'"`;|&<>(){}=:,@]+""")
_WORD_WITH_BRACES = re.compile(r"""[^\s'"`;|&<>()=]+""")
_QUOTED = re.compile(r"""(?=['"]([^'"\n]*)['"])""")
# Redirections, and commands whose arguments are written or removed without being read.
_WRITTEN = re.compile(
    r""">[>|]?[ \t]*(?:"[^"\n]*"|'[^'\n]*'|[^\s;|&<>()])+"""
    r"""|(?:^|[;|&({])[ \t]*(?:rm|tee|touch)[ \t][^\n;|&<>()`]*""",
    re.MULTILINE,
)
# The assignments that start a command. Further on, as in `tool src=dest`, the name may be a path.
_ASSIGNMENTS = re.compile(
    r"(?:^|[;|&({])[ \t]*(?:(?:do|then|else|if|while|export|local|readonly|declare|-\w+)[ \t]+)*+"
    r"""(?:\w+\+?=(?:"[^"\n]*"|'[^'\n]*'|[^\s;|&()])*+[ \t]*)+""",
    re.MULTILINE,
)
_ASSIGNED_NAME = re.compile(r"""("[^"\n]*"|'[^'\n]*')|(?<![^\s;|&({])\w+\+?=""")
# A variable's name where it is expanded in braces, or is set by `for` or `read`.
_VARIABLE_NAME = re.compile(
    r"(?<=\$\{)\w+(?=[}:=])|\bfor[ \t]+\w+(?=[ \t]+in\b|[ \t]*[;\n]\s*do\b)"
    r"|(?:^|(?<=[;|&({=])|\bwhile)[ \t]*read(?:[ \t]+(?:-r|\w+))+(?![^\s;|&)<])",
    re.MULTILINE,
)
_CHANGE_OF_DIRECTORY = re.compile(r"""\b(?:cd|pushd)[ \t]+['"]?([^\s'";|&<>()]+)""")
_SHELL_SCRIPT = re.compile(r"#![^\n]*sh\b")


class NamedInputs(Struct, frozen=True):
    """The files and programs that a script names. They count as inputs without being listed."""

    # The paths are relative to the workspace.
    files: set[str]
    # The path of each program outside the workspace, by the word that names it.
    programs: dict[str, str]
    # The script, and the start of each text file that it names.
    texts: list[str]


class Keys:
    """Builds the parts of cache keys. A run's jobs share it, so common parts are built once."""

    def __init__(self, services: Services, digests: Digests) -> None:
        self._services = services
        self._digests = digests
        self._upstream_keys: dict[tuple[str, Upstream], str] = {}

    def named_by(self, declared: Declared, tree: Tree) -> NamedInputs:
        scope = declared.job.scope
        env = _decoded(process.environment(scope, self._services)) | {
            "PWD": process.directory(scope)
        }
        return _find_named(tree, declared, process.directory(scope), env)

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

    def _program(self, tree: Tree, path: str) -> str | int:
        """Returns the program's digest, or its size if it cannot be read, as with sudo."""
        program = TreeEntry(path, os.stat(path))
        is_readable = os.access(path, os.R_OK)
        return self._digests.of(tree, program) if is_readable else program.status.st_size

    def _key_of(self, tree: Tree, upstream: Upstream) -> str:
        """Returns the key of an earlier step, including the inputs of the jobs that it skipped.

        Those inputs are read when the first job that waits for the step starts.
        """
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
    """Hashes the text without the workspace's path, so that another clone has the same key."""
    return digest_of(text.split(root))


@cache
def _system() -> list[str]:
    """Names the OS, CPU and distribution, since what is built on one may not run on another."""
    system = [platform.system(), platform.machine()]
    with suppress(OSError):
        system += [platform.freedesktop_os_release().get(name, "") for name in ("ID", "VERSION_ID")]
    return system


def _find_named(
    tree: Tree, declared: Declared, directory: str, env: Mapping[str, str]
) -> NamedInputs:
    """Finds what the job's script names, and what the shell scripts among those files name."""
    script, may_be_input = declared.script, declared.may_be_input
    named = NamedInputs(set(), {}, [script])
    search_path = {b"PATH": os.fsencode(env.get("PATH", os.defpath))}
    pending = deque([script])
    directories_and_matches: set[str] = set()
    while pending:
        text = _WRITTEN.sub(" ", Template(pending.popleft()).safe_substitute(env))
        others = dict.fromkeys(_CHANGE_OF_DIRECTORY.findall(text))
        directories = [directory, *(os.path.join(directory, other) for other in others)]
        for word in _words_of(_without_variable_names(_without_destinations(text))):
            directories_and_matches.update(_paths_named(tree, word, directories))
        for word in _words_of(_without_variable_names(text)):
            tree.check_stop()
            program = find_program(word, search_path, directory)
            candidates = [os.path.join(parent, word) for parent in directories]
            candidates += _tool_files(tree, word, directories)
            for candidate in filter(os.path.isfile, [*candidates, *filter(None, [program])]):
                path = os.path.relpath(candidate, tree.root)
                if path.startswith("../"):
                    if candidate == program:
                        named.programs[word] = candidate
                elif path not in named.files and may_be_input(path) and not tree.is_reserved(path):
                    named.files.add(path)
                    named.texts.append(content := _start_of(tree, path))
                    if path.endswith(".sh") or _SHELL_SCRIPT.match(content):
                        pending.append(content)
    # What `inputs` lists counts anyway, and asking git about it would double the time of a hit.
    unlisted = (path for path in directories_and_matches if not _is_listed(tree, declared, path))
    named.files.update(_sources_in(tree, unlisted, may_be_input, env))
    return named


def _is_listed(tree: Tree, declared: Declared, path: str) -> bool:
    """Whether `inputs` makes the path count. Covering a file in a tool's cache does not."""
    tags = (tree.absolute(f"{parent}/{CACHE_TAG}") for parent in parents_of(path))
    return declared.inputs.covers(path) and not any(map(os.path.exists, tags))


def _words_of(text: str) -> Iterator[str]:
    """Yields each word that may be a path. A quoted string is one, since paths may have spaces."""
    braced = (word for word in _WORD_WITH_BRACES.findall(text) if 0 < word.count(",") < 16)
    expanded = (path for word in braced for path in sorted(expand_braces(word)))
    words = dict.fromkeys([*_WORD.findall(text), *_QUOTED.findall(text), *expanded])
    return (word for word in words if word and "\0" not in word)


def _start_of(tree: Tree, path: str) -> str:
    """Returns the first chunk of a text file, or an empty string for a binary file."""
    data = b"".join(islice(tree.read(path), 1))
    return "" if b"\0" in data else os.fsdecode(data)


def _without_variable_names(script: str) -> str:
    """Removes the names of shell variables. Their values stay, since those may be paths."""
    values = _ASSIGNMENTS.sub(
        lambda found: _ASSIGNED_NAME.sub(lambda part: part[1] or "=", found[0]), script
    )
    return _VARIABLE_NAME.sub(" ", values)


def _without_destinations(script: str) -> str:
    return _DESTINATION.sub(r"\1", _NOT_READ.sub(" ", script))


def _tool_files(tree: Tree, word: str, directories: Sequence[str]) -> Iterator[str]:
    """Yields the absolute paths of a tool's own files. Most tools search parent directories too."""
    for pattern in _TOOL_FILES.get(os.path.basename(word), ()):
        for directory in (Path(os.path.normpath(directory)) for directory in directories):
            for parent in (directory, *directory.parents):
                if parent.is_relative_to(tree.root):
                    yield from (str(parent / name) for name in glob.glob(pattern, root_dir=parent))


def _paths_named(tree: Tree, word: str, directories: Sequence[str]) -> Iterator[str]:
    """Yields the directory that a word names, or its matches if it is a glob.

    The script's working `directories` and their parents are left out.
    """
    for directory in directories:
        is_glob = "*" in word and "/" in word and not word.startswith(("/", "../"))
        for name in glob.glob(word, root_dir=directory) if is_glob else [word]:
            absolute = os.path.normpath(os.path.join(directory, name))
            if not (absolute.startswith(f"{tree.root}/") and (is_glob or os.path.isdir(absolute))):
                continue
            if not any(Path(os.path.normpath(own)).is_relative_to(absolute) for own in directories):
                yield os.path.relpath(absolute, tree.root)


def _sources_in(
    tree: Tree,
    paths: Iterable[str],
    may_be_input: Callable[[str], bool],
    environ: Mapping[str, str],
) -> set[str]:
    """Returns the files at or within the paths, except what git ignores or tools generate."""
    named, sources = set(paths), set()
    level = sorted(named)
    while level := [path for path in level if may_be_input(path) and _may_hold_sources(tree, path)]:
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


def in_tool_caches(tree: Tree, inputs: InputSnapshot, patterns: PathPatterns) -> set[str]:
    """Returns the inputs that are bytecode, or lie in a directory that is tagged as a cache.

    A tagged directory still counts if `inputs` names it. So does a virtual environment, which some
    tools tag too, since its packages decide what a job does.
    """
    caches = tuple(
        f"{directory}/"
        for directory in {parent for path in inputs.contents for parent in parents_of(path)}
        if os.path.exists(tree.absolute(f"{directory}/{CACHE_TAG}"))
        and not os.path.exists(tree.absolute(f"{directory}/{VIRTUAL_ENVIRONMENT}"))
        and not any(f"{glob.base}/".startswith(f"{directory}/") for glob in patterns.globs)
    )
    return {path for path in inputs.contents if _is_bytecode(path) or path.startswith(caches)}


def known_by_products(inputs: InputSnapshot, notes: Notes) -> set[str]:
    """Returns the by-products of earlier runs. A file that has changed since is an input again."""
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
    """Returns the files that the job has created, if git ignores them or `inputs` omits them."""
    created = after.contents.keys() - before.contents.keys()
    unlisted = {path for path in created if not declared.inputs.covers(path)}
    return unlisted | ignored_among(tree, sorted(created - unlisted), env)


def marks_of(paths: Collection[str], inputs: InputSnapshot) -> frozenset[str]:
    """Returns a digest of each by-product. The notes store no path, which may contain a secret."""
    present = (path for path in paths if path in inputs.contents and not _is_bytecode(path))
    return frozenset(_mark(path, inputs.contents[path]) for path in present)


def _is_bytecode(path: str) -> bool:
    """Bytecode is never an input: any Python process may write it, and it mirrors its source."""
    return "__pycache__" in path.split("/")


def _mark(path: str, content: str) -> str:
    return digest_of([path, content])
