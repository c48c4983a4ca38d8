"""Imports PyYAML with its regular expressions left to be compiled on first use.

They take a twentieth of a short run, and libyaml parses a plan without them. This replaces
`re.compile` for a moment, so only the command uses it, and never the Python API.
"""

import re
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType


def install() -> None:
    sys.meta_path.insert(0, _Finder())


class _Finder:
    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name) if name == "yaml" else None
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.loader.path)
        return spec


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        from ci_parallel.core.regexes import lazy_regex

        usual, re.compile = re.compile, lazy_regex  # type: ignore[assignment]
        try:
            super().exec_module(module)
        finally:
            re.compile = usual
