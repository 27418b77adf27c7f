import errno
import os
from contextlib import suppress

import pytest
from folders import FolderFiles, peak_of_a_round_trip

from rl_checkpoint import StorageError
from rl_checkpoint.sinks import open_folder


class TestMemory(FolderFiles):
    @pytest.fixture
    def folder(self):
        return open_folder("memory://")


class TestDirectory(FolderFiles):
    @pytest.fixture
    def folder(self, tmp_path):
        return open_folder(tmp_path)

    def test_memory_stays_small(self, folder):
        assert peak_of_a_round_trip(folder, 32) < 5 << 20

    @pytest.mark.parametrize("hide", ["swallowed", "replaced"])
    def test_a_failed_write_is_reported_though_the_caller_hides_it(self, folder, monkeypatch, hide):
        def full(*_):
            raise OSError(errno.ENOSPC, "No space left")

        with pytest.raises(StorageError, match="No space") as caught, folder.writing("name") as file:
            file.write(b"start")
            with monkeypatch.context() as patch, suppress(StorageError):
                patch.setattr(os, "writev", full)
                file.write(b"lost")
            if hide == "replaced":
                raise RuntimeError("unexpected pos")
        assert caught.value.errno == errno.ENOSPC and folder.names() == folder.unfinished() == []
