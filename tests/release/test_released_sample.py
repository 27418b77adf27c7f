"""The stored sample of format 1 stands for users' stores, so it is never rewritten.

If a change cannot read it, mend the change. A new format gets a sample of its own.
"""

import hashlib
from pathlib import Path

SAMPLE = Path(__file__).parent.parent / "format" / "format1"
# The first 16 hex digits of each file's SHA-256, as release 0.1.0 has it.
DIGESTS = """
a3d77976ca9f4517  receipt
c7d868bad4b28a7a  sink/0-0-2d06800538d3-06637187c980425d32a5ce-000000
51b41ad12d790e79  sink/0-0-2d06800538d3-06637187c980425d32a5ce-000001
b87e540bca009669  store/batches/f30085ef807d-1-680c586102b7-06637187c8f3cd9e0e7a68-000000
3d379e0dc4acf9af  store/batches/f30085ef807d-1-680c586102b7-06637187c8f3cd9e0e7a68-000001
ae263a4734d66eab  store/batches/f30085ef807d-3-680c586102b7-06637187c93adf0eaa6861-000000
e3b0c44298fc1c14  store/id/f30085ef807d
e3b0c44298fc1c14  store/id/used
079be1e44acde8ee  store/manifests/000000000002
a3781a62df23a85a  store/manifests/000000000003
782ecae7341c2ea6  store/manifests/000000000004
2a72f6ebafed793b  store/state/1-47e7533a1918
e7bad13cc32f61d7  store/state/1-b28c334fcfd4
7fd7743bbfc2cd25  store/state/3-8cd6836ef3c1
"""


def test_the_sample_of_format_1_has_the_bytes_that_were_released():
    found = {
        path.relative_to(SAMPLE).as_posix(): hashlib.sha256(path.read_bytes()).hexdigest()[:16]
        for path in SAMPLE.rglob("*")
        if path.is_file()
    }
    assert found == {name: digest for digest, name in map(str.split, DIGESTS.strip().splitlines())}
