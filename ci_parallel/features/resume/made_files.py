"""Describes the files that the plan made before a command, since git may ignore them.

Ignored files cannot all count: an install leaves thousands, which differ on each machine. So these
are what `save_to` wrote, and the files that the command names and an earlier step wrote. Nothing
writes a command's own outputs before it starts, so they do not count.

A re-run reuses the items of a sharded loop unasked, so for those every file counts that an earlier
step wrote, named or not.
"""

import glob
import hashlib
import os
import re
import stat
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from ci_parallel.core.keys import item_keys_in, without_indexes
from ci_parallel.core.values import Json
from ci_parallel.features.resume.saved_files import RunWorkspace
from ci_parallel.system.files import sha256_of
from ci_parallel.system.git.status import own_streams

# The clock that stamps files may be a tick behind.
_TICK_SECONDS = 0.01
# A longer word is data, and `glob` recurses for each slash in it.
_LONGEST_WORD = 512

# These patterns need not parse a script as the shell does: an extra word can only cause a miss.
_WORD = re.compile(r"""[^\s'"`;|&<>(){}=:,@\0]+""")
_QUOTED = re.compile(r"""(?=['"]([^'"\n\0]*)['"])""")
_WORKING_DIRECTORY = re.compile(r"\$\{?(?:PWD|GITHUB_WORKSPACE)\b\}?")
# A template or a variable may stand for any name.
_UNKNOWN = re.compile(r"(?:\{\{.*?\}\}|\$\{[^}\n]*\}|\$\w+)+")
_ONLY_WRITTEN = re.compile(r">[ \t]*[^\s;|&<>()]+|\bmkdir[ \t][^\n;|&()`]*")
_CHANGE_OF_DIRECTORY = re.compile(r"""\b(?:cd|pushd)[ \t]+['"]?([^\s'";|&<>()\0]+)""")
# An install or an import leaves other bytes in these on each machine.
_IS_INSTALLED = re.compile(r"/(\.git|node_modules|__pycache__|[^/]+\.egg-info)(/|$)").search


class MadeFiles:
    """The items of a loop end in no fixed order, so what one writes does not count for another."""

    def __init__(self, files: RunWorkspace, is_own_file: Callable[[str], bool]) -> None:
        self._files = files
        self._is_own_file = is_own_file
        self._began = time.time()
        # The sum of the digests of the saves within each item, by its key. The run's key is empty.
        self._saved: dict[str, int] = {}
        # The sum for the item or run around each loop as the loop began, by the loop's key.
        self._saved_before: dict[str, int] = {}
        # The digest of what each step found under a name, by the step, the name and its last save.
        self._found: dict[tuple[str, str, int], str] = {}
        # The digest of all that was made before each sharded loop, by its step.
        self._found_by_items: dict[str, str] = {}
        # The latest of those, or None if a step outside the loops may have written since.
        self._latest_for_items: str | None = ""
        self._contents: dict[tuple[str, int, int], str | None] = {}

    def let_clock_tick(self) -> None:
        """Waits until each write gets a time that shows it to be this run's. Blocks."""
        time.sleep(max(0, self._began + _TICK_SECONDS - time.time()))

    def step_ended(self, key: str, *, is_set_up: bool) -> None:
        """Takes the saves since the last call for this step's.

        `is_set_up` says that it is outside the sharded loops, and may have written files.
        """
        if is_set_up:
            self._latest_for_items = None
        while self._files.recent_saves:
            save = int(_digest(self._files.recent_saves.pop()), 16)
            self._saves_before(key)
            for item in ("", *item_keys_in(key)):
                self._saved[item] = self._saved.get(item, 0) + save

    def look_again(self) -> None:
        self._found.clear()

    def digest_for(self, key: str, texts: Json, directory: str) -> str:
        """Returns an empty string if the plan has made nothing that counts. Blocks.

        `texts` holds the strings in which the job may name a file.
        """
        step = without_indexes(key)
        parts = [str(total) for total in self._saves_before(key) if total]
        for name in self._names_in("\n".join(_strings_in(texts)), directory):
            last_save = self._files.saved.get(name, (0, None))[0]
            if (step, name, last_save) not in self._found:
                self._found[step, name, last_save] = _digest(self._made_under(step, name))
            parts.append(self._found[step, name, last_save])
        return _digest(sorted(filter(None, parts)))

    def digest_for_item(self, key: str) -> str:
        """Like `digest_for`, for an item of a sharded loop."""
        step = without_indexes(key)
        if step not in self._found_by_items:
            if self._latest_for_items is None:
                self._latest_for_items = _digest(self._made_under(step, str(self._files.root)))
            self._found_by_items[step] = self._latest_for_items
        parts = [str(total) for total in self._saves_before(key) if total]
        return _digest(sorted(filter(None, [*parts, self._found_by_items[step]])))

    def _saves_before(self, key: str) -> list[int]:
        """Sums the saves before each loop around the key, and those within its innermost item."""
        sums, outer = [], ""
        for item in item_keys_in(key):
            loop = item.rpartition("[")[0]
            sums.append(self._saved_before.setdefault(loop, self._saved.get(outer, 0)))
            outer = item
        return [*sums, self._saved.get(outer, 0)]

    def _names_in(self, text: str, directory: str) -> set[str]:
        """Returns each word that may be a path or a glob within the workspace, made absolute."""
        root = str(self._files.root)
        text = _ONLY_WRITTEN.sub(" ", _UNKNOWN.sub("*", _WORKING_DIRECTORY.sub(".", text)))
        words = {word for word in _WORD.findall(text) + _QUOTED.findall(text) if word.strip("*./")}
        names = {
            os.path.normpath(os.path.join(root, directory, parent, word))
            for parent in {"", *_CHANGE_OF_DIRECTORY.findall(text)}
            for word in words
            if len(word) <= _LONGEST_WORD
        }
        return {name for name in names if name.startswith(f"{root}/")}

    def _made_under(self, step: str, name: str) -> Iterator[str]:
        """Describes each file that was written before the step, in this run or in an earlier one.

        The earlier runs matter, since the step that wrote the file may be reused in this one.
        """
        root, history = self._files.root, self._files.history
        paths = {name}
        if "*" in name:
            matches = glob.glob(os.path.relpath(name, root), root_dir=root, recursive=True)
            paths.update(str(root / match) for match in matches)
        for path in sorted({file for named in paths for file in self._files_at(named)}):
            with suppress(OSError):
                status, relative = os.stat(path), path.removeprefix(f"{root}/")
                is_stream = (status.st_dev, status.st_ino) in own_streams()
                if is_stream or not stat.S_ISREG(status.st_mode):
                    continue
                if max(status.st_ctime, os.lstat(path).st_ctime) >= self._began:
                    history.add_made(step, relative)
                if history.was_made(step, relative):
                    yield f"{relative} {self._content_of(path, status)}"

    def _files_at(self, path: str) -> Iterator[str]:
        """Yields the file, or those in the directory, apart from packages and tools' caches."""
        if not os.path.exists(path) or self._is_left_out(path):
            return
        if not os.path.isdir(path) and not any(map(_is_environment, Path(path).parents)):
            yield path
        for parent, directories, names in os.walk(path):
            is_cache = parent != path and "CACHEDIR.TAG" in names
            if is_cache or self._is_left_out(parent) or _is_environment(Path(parent)):
                directories.clear()
            else:
                yield from (f"{parent}/{name}" for name in names)

    def _is_left_out(self, path: str) -> bool:
        is_installed = _IS_INSTALLED(path.removeprefix(str(self._files.root)))
        return bool(is_installed) or self._is_own_file(path)

    def _content_of(self, path: str, status: os.stat_result) -> str | None:
        """Hashes a file once, unless it is so new that a write could leave its time as it is."""
        stamp = path, status.st_ino, status.st_ctime_ns
        if time.time() - status.st_ctime < _TICK_SECONDS:
            return sha256_of(Path(path))
        if stamp not in self._contents:
            self._contents[stamp] = sha256_of(Path(path))
        return self._contents[stamp]


def _is_environment(directory: Path) -> bool:
    return os.path.exists(directory / "pyvenv.cfg")


def _strings_in(value: Json) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _strings_in(inner)


def _digest(parts: Iterable[str]) -> str:
    text = "\0".join(parts)
    return text and hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:32]
