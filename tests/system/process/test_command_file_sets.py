"""A job's set of command files, and when another job may have it."""

import os
import sys
from contextlib import closing
from pathlib import Path

import pytest

from ci_parallel.system.process.command_files import AccessWatch, CommandFiles
from ci_parallel.system.scratch import Scratch

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs inotify")


@pytest.fixture
def watched():
    """Makes a set. The first few of a run are not watched."""
    with closing(Scratch()) as scratch, closing(AccessWatch()) as accesses:
        yield lambda: [CommandFiles(scratch, accesses) for _ in range(20)][-1]


def output_of(files):
    return Path(os.fsdecode(files.env[b"GITHUB_OUTPUT"]))


def test_a_recycled_set_is_out_of_its_last_jobs_reach(watched):
    files = watched()
    before = output_of(files)
    assert (files.recycle(), before.exists(), output_of(files).exists()) == (True, False, True)


def test_a_set_that_was_opened_after_its_job_is_not_recycled(watched):
    files = watched()
    files.collect()
    output_of(files).open("a").close()
    assert not files.recycle()


def test_on_a_shared_file_system_an_unseen_write_is_read(watched, monkeypatch):
    monkeypatch.setattr(os, "major", lambda _: 0)
    monkeypatch.setattr(AccessWatch, "is_untouched", lambda *_: True)
    files = watched()
    output_of(files).write_text("a=1\n")
    assert files.collect() == ({"a": "1"}, None)
