"""What every kind of folder must do with blobs that go through files."""

import io
import tracemalloc
from contextlib import suppress

import numpy as np
import pytest

from rl_checkpoint import StorageError
from rl_checkpoint.sinks.objects import PART_BYTES

SMALL_AND_LARGE = pytest.mark.parametrize("size", [5, PART_BYTES + 5])


def noise(size):
    return np.random.default_rng(0).bytes(size)


class FolderFiles:
    """Derive a class from this, and give it a fixture `folder`."""

    @pytest.mark.parametrize("size", [0, 5, PART_BYTES, 2 * PART_BYTES + 5])
    def test_a_blob_goes_through_files(self, folder, size):
        data = noise(size)
        with folder.writing("name") as file:
            reused = bytearray(data[:3])
            assert file.write(reused) == len(reused)
            reused[:] = bytes(len(reused))
            file.writelines([b"", np.frombuffer(data[3:], np.uint8)])
            assert file.tell() == size and folder.names() == []
        assert folder.get("name") == data
        with folder.reading("name") as file:
            assert file.seek(0, io.SEEK_END) == size and file.read(1) == b""
            for start in (max(size - 7, 0), 0, size // 2, min(size, PART_BYTES - 2)):
                target = bytearray(PART_BYTES + 4)
                file.seek(start)
                assert target[: file.readinto(target)] == data[start : start + len(target)]
            file.seek(0)
            assert file.read() == data

    @SMALL_AND_LARGE
    def test_a_block_that_raises_stores_nothing(self, folder, size):
        with pytest.raises(ZeroDivisionError), folder.writing("name") as file:
            file.write(bytes(size))
            raise ZeroDivisionError
        assert folder.names() == folder.unfinished() == []

    @SMALL_AND_LARGE
    def test_a_blob_is_never_replaced(self, folder, size):
        for _ in range(2):
            with folder.writing("name") as file:
                file.write(bytes(size))
        with pytest.raises(StorageError, match="never replaced"), folder.writing("name") as file:
            file.write(bytes(size - 1) + b"x")
        assert folder.get("name") == bytes(size)

    def test_a_missing_blob_is_a_key_error(self, folder):
        with pytest.raises(KeyError), folder.reading("name"):
            pass

    def test_a_readers_own_error_is_left_as_it_is(self, folder):
        folder.put("name", [b"x"])
        with pytest.raises(FileNotFoundError), folder.reading("name"):
            raise FileNotFoundError

    def test_children_are_the_folders_directly_inside(self, folder):
        folder.put("blob", [b"x"])
        for child in (folder.child("rank-1"), folder.child("rank-0").child("id")):
            child.make()
            child.put("blob", [b"x"])
        assert folder.children() == ["rank-0", "rank-1"] and folder.child("rank-1").children() == []


def peak_of_a_round_trip(folder, mebibytes):
    """The most bytes that Python held at once."""
    piece = noise(1 << 20)
    tracemalloc.start()
    try:
        with folder.writing("large", mebibytes << 20) as file:
            file.writelines([piece] * mebibytes)
        with folder.reading("large") as file:
            assert sum(found == piece for found in iter(lambda: file.read(1 << 20), b"")) == mebibytes
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
        with suppress(StorageError):
            folder.delete(["large"])
