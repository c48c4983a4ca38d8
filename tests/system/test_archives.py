import asyncio
import io
import os
import random
import threading
import zipfile

import pytest

from ci_parallel.core.bounds import MIB
from ci_parallel.system.archives import ArchiveError, pack, unpack
from tests.support.actions_services import link, zip_of


def packed(directory, extra=None):
    files = sorted(path for path in directory.rglob("*") if path.is_file())
    asyncio.run(pack(archive := io.BytesIO(), directory, files, extra))
    return archive.getvalue()


def unpack_bytes(content, target, most_bytes=MIB, **options):
    asyncio.run(unpack(io.BytesIO(content), target, most_bytes, **options))


def tree(directory):
    return {
        str(path.relative_to(directory)): path.read_bytes() if path.is_file() else None
        for path in directory.rglob("*")
    }


def member(name, **attributes):
    info = zipfile.ZipInfo(name)
    for attribute, value in attributes.items():
        setattr(info, attribute, value)
    return info


@pytest.fixture
def source(tmp_path):
    (tmp_path / "source/deep/er").mkdir(parents=True)
    for name in ("empty", "deep/er/é ..\\ *.txt", "deep/tool"):
        (tmp_path / "source" / name).write_text("" if name == "empty" else name * 50)
    return tmp_path / "source"


def test_files_come_back_with_their_names_and_contents(source, tmp_path):
    unpack_bytes(packed(source, {"note.json": b"{}"}), tmp_path / "new/target")
    assert tree(tmp_path / "new/target") == {**tree(source), "note.json": b"{}"}


def test_of_a_mode_only_the_executable_bit_comes_back(source, tmp_path):
    (source / "deep/tool").chmod(0o700)
    unpack_bytes(packed(source), tmp_path)
    unpack_bytes(zip_of({member("setuid", external_attr=0o106777 << 16): b""}), tmp_path)
    modes = [(tmp_path / name).stat().st_mode for name in ("deep/tool", "empty", "setuid")]
    assert [mode & 0o7100 for mode in modes] == [0o100, 0, 0o100]


@pytest.mark.parametrize("modified", [0, 1_700_000_001_234_567_800])
@pytest.mark.parametrize("keep_times", [True, False])
def test_times_are_kept_where_asked(source, tmp_path, modified, keep_times):
    os.utime(source / "empty", ns=(modified, modified))
    unpack_bytes(packed(source, {"timeless": b""}), tmp_path, keep_times=keep_times)
    assert ((tmp_path / "empty").stat().st_mtime_ns == modified) == keep_times


def test_an_archive_is_merged_into_what_is_there(tmp_path):
    unpack_bytes(zip_of({"d/": b"", "d/kept": b"old", "d/both": b"old"}), tmp_path)
    unpack_bytes(zip_of({"d/both": b"new", "./d/e/added": b"new"}), tmp_path)
    expected = {"d": None, "d/e": None, "d/kept": b"old", "d/both": b"new", "d/e/added": b"new"}
    assert tree(tmp_path) == expected


@pytest.mark.parametrize(
    ("members", "said"),
    [
        ({"../escaped": b"x"}, "outside its directory"),
        ({"a/../../escaped": b"x"}, "outside its directory"),
        ({"../": b""}, "outside its directory"),
        ({".": b"x"}, "outside its directory"),
        ({link("up"): "..", "up/escaped": b"x"}, "a link"),
        ({member("pipe", external_attr=0o010644 << 16): b""}, "special file"),
        ({member("bomb", compress_type=zipfile.ZIP_BZIP2): b"x"}, "another method"),
        ({"a/" * 2000 + "file": b"x"}, "nested too deeply"),
        ({"a": b"x" * (MIB // 2), "b": b"x" * (MIB // 2)}, "more than the limit"),
        ({"a": b"x", "a/b": b"x"}, "cannot unpack"),
        ({"a": b"x", "./a": b"y"}, "cannot unpack"),
        ({"n" * 300: b"x"}, "cannot unpack"),
    ],
)
def test_a_bad_member_rejects_the_whole_archive(tmp_path, members, said):
    with pytest.raises(ArchiveError, match=said):
        unpack_bytes(zip_of({"good": b"x", **members}), tmp_path / "new/target")
    assert tree(tmp_path) == {}


def test_an_absolute_path_rejects_the_archive(tmp_path):
    with pytest.raises(ArchiveError, match="outside its directory"):
        unpack_bytes(zip_of({str(tmp_path / "escaped"): b"x"}), tmp_path / "target")
    assert tree(tmp_path) == {}


def test_a_member_that_is_larger_than_it_says_rejects_the_archive(tmp_path):
    with zipfile.ZipFile(archive := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as bundle:
        bundle.writestr("bomb", bytes(2 * MIB))
        bundle.getinfo("bomb").file_size = 1
    with pytest.raises(ArchiveError, match="damaged"):
        unpack_bytes(archive.getvalue(), tmp_path)
    assert tree(tmp_path) == {}


def test_a_cut_archive_is_rejected(source, tmp_path):
    content = packed(source)
    for size in range(0, len(content), 13):
        with pytest.raises(ArchiveError, match="damaged or incomplete"):
            unpack_bytes(content[:size], tmp_path / "target")
    assert not (tmp_path / "target").exists()


def test_a_changed_byte_never_gives_other_contents_or_another_error(source, tmp_path):
    content, generator = packed(source), random.Random(0)
    for position in range(len(content)):
        damaged, target = bytearray(content), tmp_path / str(position)
        damaged[position] ^= generator.randrange(1, 256)
        try:
            unpack_bytes(damaged, target, keep_times=True)
        except ArchiveError:
            assert not target.exists()
        else:
            assert tree(target) == tree(source), position


@pytest.mark.parametrize("name", ["linked/file", "linked/new/file", "file/below", "directory"])
def test_what_is_in_the_way_rejects_the_archive(tmp_path, name):
    (tmp_path / "outside").mkdir()
    (tmp_path / "target/directory").mkdir(parents=True)
    (tmp_path / "target/linked").symlink_to("../outside")
    (tmp_path / "target/file").write_text("old")
    before = tree(tmp_path)
    with pytest.raises(ArchiveError, match="in the way"):
        unpack_bytes(zip_of({"good": b"x", name: b"x"}), tmp_path / "target")
    assert tree(tmp_path) == before


def test_a_link_with_a_members_name_is_replaced_and_not_followed(tmp_path):
    (tmp_path / "outside").write_text("old")
    (tmp_path / "target").mkdir()
    (tmp_path / "target/file").symlink_to("../outside")
    unpack_bytes(zip_of({"file": b"new"}), tmp_path / "target")
    assert tree(tmp_path) == {"outside": b"old", "target": None, "target/file": b"new"}


class FullDisk(io.BytesIO):
    def write(self, data):
        raise OSError(28, "No space left on device")


def test_a_full_disk_is_an_error(tmp_path):
    with pytest.raises(ArchiveError, match="no space left"):
        asyncio.run(pack(FullDisk(), tmp_path, [], {"note": b"x"}))


class PausingFile(io.BytesIO):
    """Cancels `task` at the first large read or write, and goes on once the task has seen that."""

    task = thread = None

    def read(self, size=-1):
        self._pause(size)
        return super().read(size)

    def write(self, data):
        self._pause(len(data))
        return super().write(data)

    def _pause(self, size):
        if size > MIB // 2 and not self.thread:
            self.thread = threading.current_thread()
            asyncio.run_coroutine_threadsafe(self._cancel(), self.task.get_loop()).result()

    async def _cancel(self):
        self.task.cancel()
        for _ in range(5):
            await asyncio.sleep(0)

    def run_until_cancelled(self, work):
        async def main():
            self.task = asyncio.ensure_future(work)
            await asyncio.wait([self.task])
            await asyncio.to_thread(self.thread.join)

        asyncio.run(main())
        assert self.task.cancelled()


def test_a_cancellation_stops_packing(tmp_path):
    (tmp_path / "large").write_bytes(random.Random(0).randbytes(4 * MIB))
    archive = PausingFile()
    archive.run_until_cancelled(pack(archive, tmp_path, [tmp_path / "large"]))
    assert len(archive.getvalue()) < 2 * MIB


def test_a_cancellation_stops_unpacking_and_leaves_nothing(tmp_path):
    archive = PausingFile(zip_of({"small": b"x", "large": bytes(4 * MIB)}))
    archive.run_until_cancelled(unpack(archive, tmp_path / "target", 5 * MIB))
    assert tree(tmp_path) == {}
