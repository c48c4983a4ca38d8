"""The quick way in which the command imports its own modules."""

import inspect
import os
import py_compile
from importlib.util import cache_from_source, module_from_spec
from pathlib import Path

import pytest

from ci_parallel._importer import Finder


def write_bytecode(path):
    py_compile.compile(path, invalidation_mode=py_compile.PycInvalidationMode.TIMESTAMP)


@pytest.fixture
def source(tmp_path):
    path = tmp_path / "ours/part.py"
    path.parent.mkdir()
    path.write_text("def answer():\n    return 42\n")
    write_bytecode(path)
    return path


def find(source, package="ours"):
    return Finder("ours.").find_spec(f"{package}.part", [str(source.parent)])


def test_a_module_with_bytecode_is_loaded_and_knows_its_source(source):
    spec = find(source)
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    assert (module.answer(), module.__package__) == (42, "ours")
    assert inspect.getsource(module) == source.read_text()


def test_other_packages_are_left_to_python(source):
    assert find(source, "theirs") is None


def test_a_source_of_another_time_is_left_to_python(source):
    os.utime(source, (1, 1))
    assert find(source) is None


def test_a_source_of_another_size_is_left_to_python(source):
    before = source.stat()
    source.write_text("answer = 1\n")
    os.utime(source, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert find(source) is None


@pytest.mark.parametrize("length", [0, 10, 16, 40])
def test_bytecode_that_is_cut_short_is_left_to_python(source, length):
    os.truncate(cache_from_source(source), length)
    assert find(source) is None


def test_missing_bytecode_is_left_to_python(source):
    Path(cache_from_source(source)).unlink()
    assert find(source) is None


def test_files_that_were_moved_are_left_to_python(source, tmp_path):
    moved = source.parent.rename(tmp_path / "elsewhere")
    assert find(moved / source.name) is None


def test_a_package_is_loaded_and_knows_its_directory(source):
    write_bytecode(source.rename(source.with_name("__init__.py")))
    spec = Finder("top.").find_spec("top.ours", [str(source.parents[1])])
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    assert (module.answer(), module.__path__) == (42, [str(source.parent)])
