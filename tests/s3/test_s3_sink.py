import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from minio_server import BUCKET

from rl_checkpoint import CheckpointError, StorageError, open_sink
from rl_checkpoint.errors import InvalidValueError
from rl_checkpoint.format import keys
from rl_checkpoint.sinks import open_folder
from rl_checkpoint.testing import SinkConformance


@pytest.mark.slow
class TestS3(SinkConformance):
    def make_sink(self, tmp_path):
        return open_sink(f"s3://{BUCKET}/{keys.token()}")


def test_listings_are_paged_and_deletes_are_bulk(url, request):
    names, direct = [f"{number:04d}" for number in range(1_005)], open_folder(url)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda name: direct.put(name, [b""]), names))
    proxy, folder = request.getfixturevalue("proxy"), open_folder(url)
    fault = proxy.inject(403, "GET", "continuation-token", times=1)
    with pytest.raises(StorageError):  # Half a listing is no listing.
        folder.names()
    assert fault.fired
    proxy.requests.clear()
    assert sorted(folder.names()) == names
    folder.delete([])
    folder.delete(iter(names[1:]))
    assert [method for method, _ in proxy.requests] == ["GET", "GET", "POST", "POST"]
    assert folder.names() == names[:1]


def test_a_large_blob_goes_in_parts_through_faults(url, proxy):
    data, folder = np.random.default_rng(0).bytes(17 << 20), open_folder(url)
    faults = [
        proxy.inject(503, "PUT", "partNumber=2", times=1),
        proxy.inject("drop reply", "POST", "uploadId", times=1),
        proxy.inject("cut body", "GET", "/big", times=1),
    ]
    folder.put("big", [b"head", memoryview(bytearray(data)), b"", b"tail"])
    assert folder.get("big") == b"head" + data + b"tail"
    assert all(fault.fired for fault in faults)
    assert any("partNumber=3" in path for _, path in proxy.requests)


def test_a_failed_upload_shows_nothing(url, proxy):
    folder, fault = open_folder(url), proxy.inject(403, "PUT", "partNumber=2")
    with pytest.raises(StorageError):
        folder.put("big", [bytes(9 << 20)])
    assert fault.fired and folder.names() == []


def test_of_racing_creates_one_wins(url):
    with ThreadPoolExecutor(6) as pool:
        won = list(pool.map(lambda racer: open_folder(url).create("name", [bytes([racer])]), range(6)))
    assert won.count(True) == 1 and open_folder(url).get("name") == bytes([won.index(True)])
    assert open_folder(url).names() == ["name"]


def test_prefixes_are_literal_and_apart(url):
    prefixes = ["run1", "run10", "run1/inner", "a b", "a%20b", "a+b", "é?x=1#&<*>[~]\\", "...", " a "]
    for number, prefix in enumerate(prefixes):
        open_folder(f"{url}/{prefix}/").put(str(number), [prefix.encode()])
    for number, prefix in enumerate(prefixes):
        folder = open_folder(f"{url}/{prefix}")
        assert folder.location == open_folder(f"{url}/{prefix}//").location == f"{url}/{prefix}"
        assert folder.names() == [str(number)] and folder.get(str(number)) == prefix.encode()
        folder.delete([str(number)])
        assert folder.names() == []


def test_the_top_of_a_bucket_is_a_folder():
    folder = open_folder(f"s3://{BUCKET}/")
    folder.put("top", [b"x"])
    assert folder.exists() and open_folder(f"s3://{BUCKET}").names() == ["top"]


def test_a_name_cannot_leave_its_folder(url):
    folder = open_folder(url)
    folder.child("inner").put("kept", [b"x"])
    with pytest.raises(InvalidValueError):
        folder.put("inner/kept", [b"y"])
    with pytest.raises(KeyError):
        folder.get("inner/kept")
    folder.delete(["inner/kept"])
    assert folder.child("inner").get("kept") == b"x"


@pytest.mark.parametrize(
    "rest", ["", "/x", "id:hush@bb/x", "bb//x", "bb/a/../x", "bb/.", "bb/a\n", "bb/\ud800", "bb/" + "é" * 400]
)
def test_a_bad_location_is_refused(rest):
    with pytest.raises(InvalidValueError) as caught:
        open_sink(f"s3://{rest}")
    assert "hush" not in str(caught.value)


def test_obstore_is_needed_only_for_s3(url, monkeypatch):
    script = "import sys, rl_checkpoint as r; r.open_sink('memory://'); assert 'obstore' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
    monkeypatch.setitem(sys.modules, "obstore.store", None)
    with pytest.raises(CheckpointError, match=r"extra \[s3\]"):
        open_sink(url)
