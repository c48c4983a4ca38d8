"""Temporary directories."""

import os
import sys
import tempfile
from pathlib import Path

import pytest

from ci_parallel.system.temporary import make_directory, remove_directory


@pytest.fixture
def without_tempfile(monkeypatch):
    monkeypatch.delitem(sys.modules, "tempfile")


def test_it_is_private_and_where_the_environment_says(tmp_path, monkeypatch, without_tempfile):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    made = Path(make_directory())
    assert (made.parent, made.stat().st_mode & 0o777) == (tmp_path, 0o700)


def test_a_place_that_does_not_exist_is_passed_over(tmp_path, monkeypatch, without_tempfile):
    monkeypatch.setenv("TMPDIR", str(tmp_path / "missing"))
    monkeypatch.setenv("TEMP", str(tmp_path))
    assert Path(make_directory()).parent == tmp_path


def test_the_choice_of_a_program_that_embeds_us_holds(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert Path(make_directory()).parent == tmp_path


@pytest.mark.parametrize("name", ["a", "inner/a"])
def test_it_is_removed_with_all_that_it_holds(tmp_path, name):
    file = tmp_path / "made" / name
    file.parent.mkdir(parents=True)
    file.touch()
    remove_directory(str(tmp_path / "made"))
    assert os.listdir(tmp_path) == []


def test_a_link_in_its_place_is_not_followed(tmp_path):
    (tmp_path / "kept").touch()
    (tmp_path / "link").symlink_to(tmp_path)
    remove_directory(str(tmp_path / "link"))
    assert (tmp_path / "kept").exists()


def test_its_path_holds_in_any_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", ".")
    assert Path(make_directory()).parent == tmp_path
