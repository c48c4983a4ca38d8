"""The files and programs that a script names. They count as inputs without being listed."""

import os
import re
from collections import deque
from collections.abc import Iterator, Mapping
from itertools import islice
from string import Template

from msgspec import Struct

from ci_parallel.core.globs import expand_braces
from ci_parallel.core.path_patterns import parents_of
from ci_parallel.run.caching.by_products import CACHE_TAG
from ci_parallel.run.caching.declared import Declared
from ci_parallel.run.caching.named_directories import (
    paths_named,
    sources_in,
    tool_files,
    without_destinations,
)
from ci_parallel.system.file_sets.tree import Tree
from ci_parallel.system.process.programs import find_program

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


class Named(Struct, frozen=True):
    # Relative to the workspace.
    files: set[str]
    # The path of each program outside the workspace, by the word that names it.
    programs: dict[str, str]
    # The script, and the start of each text file that it names.
    texts: list[str]


def find_named(tree: Tree, declared: Declared, directory: str, env: Mapping[str, str]) -> Named:
    """Follows the shell scripts among the files. Blocks, and raises OSError."""
    script, counts = declared.script, declared.may_be_input
    named = Named(set(), {}, [script])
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
