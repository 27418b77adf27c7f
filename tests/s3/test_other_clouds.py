"""`az://` on Azurite, and `gs://` on a stand-in, since no emulator that CI can install has the XML API."""

import json
import pickle
import random
from concurrent.futures import ThreadPoolExecutor

import azurite_server
import numpy as np
import pytest
from minio_server import BUCKET

from rl_checkpoint import Checkpointer, FencedError, StorageError, open_sink
from rl_checkpoint.cli.main import main
from rl_checkpoint.format import keys
from rl_checkpoint.sinks import open_folder
from rl_checkpoint.testing import SinkConformance

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def az():
    if not azurite_server.PROGRAM.exists():
        pytest.skip("`make azurite` installs the server")
    with azurite_server.azurite_server() as variables:
        yield variables


@pytest.fixture(scope="module")
def gs(minio):
    pytest.importorskip("botocore")
    from gcs_stand_in import gcs_stand_in

    with gcs_stand_in(minio) as variables:
        yield variables


@pytest.fixture(params=["az", "gs"])
def url(request, environment, monkeypatch):
    for name, value in request.getfixturevalue(request.param).items():
        monkeypatch.setenv(name, value)
    return f"{request.param}://{BUCKET}/{keys.token()}"


class TestConformance(SinkConformance):
    @pytest.fixture(autouse=True)
    def place(self, url):
        self.url = url

    def make_sink(self, tmp_path):
        return open_sink(f"{self.url}/{keys.token()}")


def test_a_run_is_saved_fenced_restored_and_swept(url, capsys):
    weights = np.random.default_rng(0).random(2_500_000)
    old = Checkpointer(url, keep=1)
    capture = old.capture("worker")
    capture.begin("a", [1])
    for step in range(3):
        capture.append("a", [step], [-1.0])
        old.save(step, [capture], state={"weights": weights if step == 2 else step})
    with Checkpointer(url, keep=1) as run:
        with pytest.raises(FencedError):
            old.save(3, [capture])
        old.close()
        last = run.restore([capture := run.capture("worker")])
        assert last.prefixes["a"].token_ids.tolist() == [0, 1, 2] and (last.state["weights"] == weights).all()
        run.save(3, [capture], state={"cursor": 8})
    assert len(open_folder(url).child("state").names()) == 1
    assert main(["verify", url]) == 0
    capsys.readouterr()
    assert main(["show", url, "--json"]) == 0 and json.loads(capsys.readouterr().out)["step"] == 3


def test_of_racing_creates_one_wins(url):
    with ThreadPoolExecutor(6) as pool:
        won = list(pool.map(lambda racer: open_folder(url).create("name", [bytes([racer])]), range(6)))
    assert won.count(True) == 1 and open_folder(url).get("name") == bytes([won.index(True)])


def test_absent_objects_do_not_end_a_delete(url):
    folder, names = pickle.loads(pickle.dumps(open_folder(url))), [f"n{number}" for number in range(60)]
    for name in random.Random(0).sample(names, 30):
        folder.put(name, [b""])
    folder.delete(names)
    assert folder.names() == [] and not folder.exists()


def test_a_missing_bucket_is_no_empty_store(url):
    folder = open_folder(url.replace(BUCKET, "absent"))
    for attempt in (folder.names, lambda: folder.get("a"), lambda: folder.create("a", [b""])):
        with pytest.raises(StorageError, match=r"NoSuchBucket|ContainerNotFound"):
            attempt()


def test_azures_connection_string_is_read(az, monkeypatch):
    with pytest.raises(StorageError, match="needs AZURE_STORAGE_ACCOUNT_NAME"):
        open_sink(f"az://{BUCKET}/empty")
    text = "AccountName={};AccountKey={};BlobEndpoint={}/;".format(*az.values())
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", f"DefaultEndpointsProtocol=http;{text}")
    assert open_sink(f"az://{BUCKET}/empty").keys() == []
