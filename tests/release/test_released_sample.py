"""The stored samples stand for users' stores, so they are never rewritten.

If a change cannot read one, mend the change. A new format gets a sample of its own.
"""

import hashlib
from pathlib import Path

import pytest

DIGESTS = {
    "format/batch2": "9079653b07a9fa02",
    "format/episode2": "8c741fe794e17c06",
    "format/format1": "66b97024f072275b",
    "format/forward1": "b8cfc100ded3eac8",
    "format/generate1": "998bb630045837ad",
    "format/samples1": "b5a1a2a64d2167ef",
    "format/state2": "97f7f200aab9e259",
    "format/pool2": "b732336ee2797d41",
    "format/steps1": "dd94a6bd2f2ad5f1",
    "gateway/layout1": "8e221c7fd18ace60",
    "gateway/layout2": "1f676223831d935f",
    "gateway/layout2_steps": "364746b8da4d67f2",
    "gateway/layout2_stops": "185f97bbdea75a51",
    "gateway/layout3": "891c532bd74571c1",
    "gateway/layout4": "f28e27572db3c38c",
}


@pytest.mark.parametrize("name", DIGESTS)
def test_a_sample_has_the_files_that_were_released(name):
    sample = Path(__file__).parent.parent / name
    digest = hashlib.sha256()
    for path in sorted(filter(Path.is_file, sample.rglob("*"))):
        digest.update(path.relative_to(sample).as_posix().encode())
        digest.update(hashlib.sha256(path.read_bytes()).digest())
    assert digest.hexdigest()[:16] == DIGESTS[name]
