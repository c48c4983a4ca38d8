"""Imports our own modules from their bytecode files with less work than Python would do.

A run needs about 170 small modules, so this saves a twentieth of its start-up. A module
without up-to-date bytecode is left to Python, which also writes those files.
"""

import marshal
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import MAGIC_NUMBER
from types import CodeType, ModuleType

_SUFFIX = f".{sys.implementation.cache_tag}.pyc"


def install() -> None:
    # With either of these, the bytecode is in other files.
    if not sys.flags.optimize and not sys.pycache_prefix:
        sys.meta_path.insert(0, Finder(f"{__package__}."))


class Finder:
    def __init__(self, prefix: str) -> None:
        self._prefix = prefix

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not path or not name.startswith(self._prefix):
            return None
        directory, stem = path[0], name.rpartition(".")[2]
        code = _bytecode_of(directory, stem) or _bytecode_of(f"{directory}/{stem}", "__init__")
        if code is None:
            return None
        spec = ModuleSpec(name, _Loader(name, code), origin=code.co_filename)
        if code.co_filename.endswith("/__init__.py"):
            spec.submodule_search_locations = [f"{directory}/{stem}"]
        return spec


class _Loader(SourceFileLoader):
    def __init__(self, name: str, code: CodeType) -> None:
        super().__init__(name, code.co_filename)
        self._code = code

    def exec_module(self, module: ModuleType) -> None:
        module.__file__ = self._code.co_filename
        exec(self._code, vars(module))


def _bytecode_of(directory: str, stem: str) -> CodeType | None:
    source = f"{directory}/{stem}.py"
    try:
        status = os.stat(source)
        with open(f"{directory}/__pycache__/{stem}{_SUFFIX}", "rb", buffering=0) as file:
            data = file.readall()
        # PEP 552: the version, no flags, and the time and the size of the source.
        stamp = int(status.st_mtime).to_bytes(4, "little") + status.st_size.to_bytes(4, "little")
        if not data.startswith(MAGIC_NUMBER + bytes(4) + stamp):
            return None
        code: CodeType = marshal.loads(data[16:])
    except (OSError, OverflowError, EOFError, ValueError):
        return None
    # If the files have been moved, Python corrects the name that tracebacks show.
    return code if code.co_filename == source else None
