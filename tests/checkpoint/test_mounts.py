"""Stores on file systems that lack a part of POSIX, and behind `file://` URLs."""

import errno
import os
import stat

import pytest

from rl_checkpoint import Checkpointer, StorageError, open_sink
from rl_checkpoint.testing import SinkConformance


@pytest.mark.slow
class TestFileURL(SinkConformance):
    def make_sink(self, tmp_path):
        return open_sink((tmp_path / "sink").as_uri())


def test_a_file_url_is_its_directory(tmp_path):
    with Checkpointer((tmp_path / "a é%#?").as_uri()) as run:
        run.save(1, state={"cursor": 8})
    assert Checkpointer(tmp_path / "a é%#?", read_only=True).restore().state == {"cursor": 8}


@pytest.mark.parametrize("code", [errno.EPERM, errno.ENOSYS, errno.ENOTSUP])
def test_a_mount_without_hard_links_is_named_on_opening(tmp_path, monkeypatch, code):
    def link(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "link", link)
    with pytest.raises(StorageError, match=r"without hard links.*gs://, s3:// or az://"):
        Checkpointer(tmp_path)
    assert os.listdir(tmp_path / "manifests") == []


def fail_directory_syncs(monkeypatch, code):
    fsync, failed = os.fsync, []

    def failing(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            failed.append(descriptor)
            raise OSError(code, os.strerror(code))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", failing)
    return failed


def test_a_file_system_that_cannot_sync_a_directory_holds_a_store(tmp_path, monkeypatch):
    failed = fail_directory_syncs(monkeypatch, errno.EINVAL)
    with Checkpointer(tmp_path / "store") as run:
        run.save(1, state={"cursor": 8})
        assert failed and run.restore().state == {"cursor": 8}


def test_a_directory_sync_that_fails_is_an_error(tmp_path, monkeypatch):
    fail_directory_syncs(monkeypatch, errno.EIO)
    with pytest.raises(StorageError, match="Input/output error"):
        Checkpointer(tmp_path / "store")
