"""Files that we write while other threads start processes."""

import os
import subprocess
from contextlib import contextmanager

import pytest

from ci_parallel.system import files


@contextmanager
def written_while_a_process_starts(write, path, mode, seconds):
    """`sleep` stands for a process that has copied our descriptors and not closed them yet."""
    with write(path) as file:
        file.write(b"#!/bin/sh\necho ran")
        os.fchmod(file.fileno(), mode)
        holder = subprocess.Popen(["sleep", str(seconds)], pass_fds=[file.fileno()])
    with holder:
        try:
            yield holder
        finally:
            holder.kill()


@pytest.mark.parametrize("write", [files.new_file, files.atomic_write])
def test_a_program_can_run_as_soon_as_it_is_written(tmp_path, monkeypatch, write):
    monkeypatch.setattr(files, "_LONGEST_CLOSE_SECONDS", 60)
    with written_while_a_process_starts(write, tmp_path / "tool", 0o755, 0.2):
        assert subprocess.check_output([tmp_path / "tool"]) == b"ran\n"


def test_a_copy_that_is_never_closed_does_not_hang_the_writer(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_LONGEST_CLOSE_SECONDS", 0.01)
    with written_while_a_process_starts(files.new_file, tmp_path / "tool", 0o755, 600) as holder:
        assert holder.poll() is None


def test_a_file_that_is_no_program_is_not_waited_for(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_LONGEST_CLOSE_SECONDS", 600)
    with written_while_a_process_starts(files.new_file, tmp_path / "text", 0o644, 20) as holder:
        assert holder.poll() is None
