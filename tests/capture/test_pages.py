"""The pool of pages against plain byte strings, one for each plane of each tape."""

import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rl_checkpoint.capture.pages import Pool, TokenPool

# None, each machine word, and sizes around those at which a page holds fewer items, down to one.
WIDTHS = [0, 1, 2, 3, 4, 8, 12, 64, 65, 2_048, 2_049, 5_000]
COUNTS = [0, 1, 2, 63, 64, 65, 85, 255, 256, 257, 700]
OPERATIONS = ["open", "write", "write", "scatter", "scatter", "abandon", "close", "reserve", "read"]
OPERATIONS += ["restore", "compact"]


class Model:
    """A pool, and what it should hold."""

    def __init__(self, width, planes=2, seed=0, pool=None):
        self.pool, self.width, self.planes = pool or Pool(width, planes), width, planes
        self.random, self.lengths, self.held = random.Random(seed), {}, {}

    def _new(self, count):
        return [self.random.randbytes(count * self.width) for _ in range(self.planes)]

    def commit(self, tape, count, planes):
        self.pool.lengths.one[tape] = self.lengths[tape] = self.lengths[tape] + count
        self.held[tape] = [old + new for old, new in zip(self.held[tape], planes, strict=True)]

    def open(self):
        tape = self.pool.open()
        assert tape not in self.held and self.pool.lengths.one[tape] == 0
        self.lengths[tape], self.held[tape] = 0, [b""] * self.planes
        return tape

    def close(self, tape):
        self.pool.close(tape)
        del self.lengths[tape], self.held[tape]

    def write(self, tape, count, *, counts=True):
        planes, split = self._new(count), self.random.randint(0, count * self.width)
        self.pool.write(tape, count, *[[data[:split], memoryview(data)[split:]] for data in planes])
        if counts:
            self.commit(tape, count, planes)

    def scatter(self, tapes, *, counts=True):
        planes, listed, width = self._new(len(tapes)), np.array(tapes, np.int64), self.width
        rows = [np.frombuffer(data, np.uint8).reshape(len(tapes), width) for data in planes]
        self.pool.scatter(listed, self.pool.lengths.all[listed], *rows)
        for at, tape in enumerate(tapes if counts else ()):
            self.commit(tape, 1, [data[at * width : (at + 1) * width] for data in planes])

    def restore(self, lengths):
        """New tapes, whose bases of these lengths lie in one block."""
        tapes, bounds = self.pool.open_many(len(lengths)), np.cumsum([0, *lengths])
        planes = self._new(sum(lengths))
        self.pool.set_bases(tapes, [np.frombuffer(data, np.uint8) for data in planes], bounds)
        for tape, length, start in zip(tapes.tolist(), lengths, bounds * self.width, strict=False):
            assert tape not in self.held and self.pool.lengths.one[tape] == length
            self.lengths[tape] = length
            self.held[tape] = [data[start : start + length * self.width] for data in planes]
        return tapes.tolist()

    def expected(self, tape, start, end, plane):
        return self.held[tape][plane][start * self.width : end * self.width]

    def check(self, stretches=None):
        if stretches is None:
            stretches = [(tape, 0, length) for tape, length in self.lengths.items()]
        wanted = [(*stretch, plane) for plane in range(self.planes) for stretch in stretches]
        expected = [self.expected(*one) for one in wanted]
        assert [bytes(self.pool.read(*one)) for one in wanted] == expected
        if self.width:  # Only tokens are gathered, and they have a width.
            assert bytes(self.pool.gather(*np.array(stretches, np.int64).reshape(-1, 3).T)) == b"".join(
                expected
            )

    def do(self, operation, count):
        pick = self.random
        tapes = pick.sample(list(self.held), pick.randint(1, len(self.held))) if self.held else []
        if operation == "open" or not tapes:
            self.open()
        elif operation == "write":
            self.write(tapes[0], count)
        elif operation == "scatter":
            for _ in range(1 + count % 3):
                self.scatter(tapes)
        elif operation == "abandon":
            self.write(tapes[0], count, counts=False)
            self.scatter(tapes, counts=False)
        elif operation == "close":
            self.close(tapes[0])
        elif operation == "restore" and self.width:
            self.restore([self.random.choice([0, count, count + 1]) for _ in tapes[:4]])
        elif operation == "compact" and self.width and any(self.pool._pages):
            self.pool.compact()
        elif operation == "reserve":
            self.pool.reserve(count)
        else:
            self.check([(tape, *sorted(pick.randint(0, self.lengths[tape]) for _ in "ab")) for tape in tapes])


@pytest.mark.parametrize("width", WIDTHS)
@settings(max_examples=10)
@given(
    planes=st.integers(1, 2),
    seed=st.integers(0, 2**16),
    steps=st.lists(st.tuples(st.sampled_from(OPERATIONS), st.sampled_from(COUNTS)), min_size=30, max_size=50),
)
def test_any_operations_leave_each_tape_with_what_was_written(width, planes, seed, steps):
    model = Model(width, planes, seed)
    for operation, count in steps:
        model.do(operation, count if width < 100 else count % 23)
    model.check()
    assert model.pool.is_empty == (not model.held)


@pytest.mark.parametrize("width", [1, 4, 12, 2_049])
def test_steps_cross_pages_at_each_tapes_own_time(width):
    model = Model(width)
    tapes = [model.open() for _ in range(3)]
    for at, tape in enumerate(tapes):
        model.write(tape, 31 * at)
    for _ in range(300):
        model.scatter(tapes)
    model.check()
    assert list(model.lengths.values()) == [300, 331, 362]


def test_restored_tapes_stay_whole_while_their_block_shrinks():
    model = Model(4)
    tapes = model.restore([model.random.choice([0, 1, 3_000, 20_000]) for _ in range(60)])
    block = model.pool._blocks[tapes[0]]
    model.random.shuffle(tapes)
    while tapes:
        model.scatter(tapes)
        model.check()
        model.close(tapes.pop())
        assert len(block._contents[0][0]) <= max(2**16, 16 * sum(model.lengths.values()))


def test_a_gather_larger_than_its_buffer():
    model = Model(4)
    tapes = [model.open() for _ in range(3)]
    for tape in tapes * 2:
        model.write(tape, 100_001)
    model.check([(tape, 7 * tape + 1, 200_000 - tape) for tape in reversed(tapes)])
    assert len(model.pool.gather(np.array(tapes), np.zeros(3, np.int64), np.zeros(3, np.int64))) == 0


def test_a_copy_outlives_the_reuse_of_its_pages():
    model = Model(4)
    model.write(tape := model.open(), 500)
    before = model.held[tape]
    copies = model.pool.read(tape, 0, 500), model.pool.gather(*np.array([[tape], [0], [500]]))
    model.close(tape)
    model.write(model.open(), 500)
    assert [bytes(copy) for copy in copies] == [before[0], b"".join(before)]
    assert all(copy.readonly for copy in copies)


def test_closed_pages_are_used_again():
    model, sizes = Model(4), []
    model.write(model.open(), 10)
    for _ in range(20):
        tapes = [model.open() for _ in range(3)]
        for tape in tapes * 2:
            model.write(tape, 300)
        model.check()
        sizes.append(len(model.pool._planes[0]))
        for tape in tapes:
            model.close(tape)
    assert max(sizes) == sizes[0]


def test_growth_leaves_a_readers_view_whole():
    model = Model(4)
    model.write(tape := model.open(), 6_400)
    for _ in range(5):
        view = model.pool._planes[0].reshape(-1, 4)  # As `read` holds it while it copies.
        before = model.held[tape][0]
        while len(model.pool._planes[0]) == view.size:
            model.write(tape, 64)
        assert view.tobytes().startswith(before)
    model.check()


def test_a_large_pool_gives_its_memory_back_and_goes_on():
    model = Model(4_096, planes=1)
    model.pool.write(tape := model.open(), 5_000, [bytes(4_096 * 5_000)])
    assert not model.pool.is_sparse
    model.close(tape)
    assert model.pool.is_sparse
    model.pool.compact()
    assert len(model.pool._planes[0]) < 2**20
    model.write(tape := model.open(), 3)
    model.scatter([tape, model.open()])
    model.check()


def test_single_tokens_go_through_the_typed_views_while_the_pool_grows():
    model = Model(4, pool=TokenPool())
    pool, tapes = model.pool, [model.open(), model.open()]
    for number in range(1_000):
        tape = tapes[number % 3 % 2]
        if (length := pool.lengths.one[tape]) >= pool.rooms.one[tape]:
            assert pool.turn_page(tape) > length
        at = pool.offsets.one[tape] + length
        pool.ids[at], pool.logprobs[at] = number, -number
        model.commit(tape, 1, [np.uint32(number).tobytes(), np.float32(-number).tobytes()])
        if number % 100 == 50:
            model.write(tape, 70)
    model.check()
