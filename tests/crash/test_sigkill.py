"""A real writer on a real disk, killed again and again."""

import json
import subprocess
import sys

import killed_writer
import pytest
from toy_job import KEEP


@pytest.mark.soak
@pytest.mark.timeout(1_200)
def test_sigkill_loses_no_committed_token_and_the_store_stays_bounded(tmp_path, rounds):
    kills = rounds(10, 500)
    # A fresh process does the forking: this one may hold other tests' threads.
    output = subprocess.check_output([sys.executable, killed_writer.__file__, tmp_path, str(kills)])
    tally = json.loads(output)
    print(tally)
    assert tally["aimed"] == dict.fromkeys(killed_writer.PHASES, kills // 10)
    assert sum(tally["timed"].values()) == kills // 2
    # Sizes count in one checkpoint's tokens. Writers that die before a sweep add their garbage to the peak.
    assert tally["last size"] < 4 * KEEP and tally["peak size"] < 10 * KEEP
    assert not [name for name in tally["last files"] if name.endswith(".tmp")]
    assert sum(name.startswith("manifests/") for name in tally["last files"]) <= KEEP + 1
