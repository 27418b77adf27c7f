import pytest
from folders import FolderFiles

from rl_checkpoint.sinks import open_folder

pytestmark = pytest.mark.slow


class TestS3(FolderFiles):
    @pytest.fixture
    def folder(self, url):
        return open_folder(url)


def test_a_small_blob_takes_one_request_each_way(url, proxy):
    folder = open_folder(url)
    with folder.writing("name") as file:
        file.writelines([b"ab", b"cd"])
    with folder.reading("name") as file:
        assert (file.seek(2), file.read(), file.seek(0), file.read(2)) == (2, b"cd", 0, b"ab")
    assert [method for method, _ in proxy.requests] == ["PUT", "GET"]
