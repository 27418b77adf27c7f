"""Checks the page pool against a model of plain byte strings, one for each plane of each buffer."""

import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rl_checkpoint.capture.pages import PagePool, TokenPool

# None, each machine word, and sizes around those at which a page holds fewer items, down to one.
WIDTHS = [0, 1, 2, 3, 4, 8, 12, 64, 65, 2_048, 2_049, 5_000]
COUNTS = [0, 1, 2, 63, 64, 65, 85, 255, 256, 257, 700]
OPERATIONS = ["open", "write", "write", "scatter", "scatter", "abandon", "close", "reserve", "read"]
OPERATIONS += ["restore", "compact"]


class Model:
    """A pool, and what it should hold."""

    def __init__(self, width, planes=2, seed=0, pool=None):
        self.pool, self.width, self.planes = pool or PagePool(width, planes), width, planes
        self.random, self.lengths, self.held = random.Random(seed), {}, {}

    def _new(self, count):
        return [self.random.randbytes(count * self.width) for _ in range(self.planes)]

    def commit(self, buffer, count, planes):
        self.pool.lengths.view[buffer] = self.lengths[buffer] = self.lengths[buffer] + count
        self.held[buffer] = [old + new for old, new in zip(self.held[buffer], planes, strict=True)]

    def open(self):
        buffer = self.pool.open()
        assert buffer not in self.held and self.pool.lengths.view[buffer] == 0
        self.lengths[buffer], self.held[buffer] = 0, [b""] * self.planes
        return buffer

    def close(self, buffer):
        self.pool.close(buffer)
        del self.lengths[buffer], self.held[buffer]

    def write(self, buffer, count, *, counts=True):
        planes, split = self._new(count), self.random.randint(0, count * self.width)
        self.pool.write(buffer, count, *[[data[:split], memoryview(data)[split:]] for data in planes])
        if counts:
            self.commit(buffer, count, planes)

    def scatter(self, buffers, *, counts=True):
        planes, listed, width = self._new(len(buffers)), np.array(buffers, np.int64), self.width
        rows = [np.frombuffer(data, np.uint8).reshape(len(buffers), width) for data in planes]
        self.pool.scatter(listed, self.pool.lengths.array[listed], *rows)
        for at, buffer in enumerate(buffers if counts else ()):
            self.commit(buffer, 1, [data[at * width : (at + 1) * width] for data in planes])

    def restore(self, lengths):
        """Opens buffers whose bases have these lengths, and lie in one block."""
        buffers, bounds = self.pool.open_many(len(lengths)), np.cumsum([0, *lengths])
        planes = self._new(sum(lengths))
        self.pool.set_bases(buffers, [np.frombuffer(data, np.uint8) for data in planes], bounds)
        for buffer, length, start in zip(buffers.tolist(), lengths, bounds * self.width, strict=False):
            assert buffer not in self.held and self.pool.lengths.view[buffer] == length
            self.lengths[buffer] = length
            self.held[buffer] = [data[start : start + length * self.width] for data in planes]
        return buffers.tolist()

    def expected(self, buffer, start, end, plane):
        return self.held[buffer][plane][start * self.width : end * self.width]

    def check(self, stretches=None):
        if stretches is None:
            stretches = [(buffer, 0, length) for buffer, length in self.lengths.items()]
        wanted = [(*stretch, plane) for plane in range(self.planes) for stretch in stretches]
        expected = [self.expected(*one) for one in wanted]
        assert [bytes(self.pool.read(*one)) for one in wanted] == expected
        if self.width:  # Only tokens are gathered, and they have a width.
            assert bytes(self.pool.gather(*np.array(stretches, np.int64).reshape(-1, 3).T)) == b"".join(
                expected
            )

    def do(self, operation, count):
        pick = self.random
        buffers = pick.sample(list(self.held), pick.randint(1, len(self.held))) if self.held else []
        if operation == "open" or not buffers:
            self.open()
        elif operation == "write":
            self.write(buffers[0], count)
        elif operation == "scatter":
            for _ in range(1 + count % 3):
                self.scatter(buffers)
        elif operation == "abandon":
            self.write(buffers[0], count, counts=False)
            self.scatter(buffers, counts=False)
        elif operation == "close":
            self.close(buffers[0])
        elif operation == "restore" and self.width:
            self.restore([self.random.choice([0, count, count + 1]) for _ in buffers[:4]])
        elif operation == "compact" and self.width and any(self.pool._pages):
            self.pool.compact()
        elif operation == "reserve":
            self.pool.reserve(count)
        else:
            self.check(
                [(buffer, *sorted(pick.randint(0, self.lengths[buffer]) for _ in "ab")) for buffer in buffers]
            )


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
    buffers = [model.open() for _ in range(3)]
    for at, buffer in enumerate(buffers):
        model.write(buffer, 31 * at)
    for _ in range(300):
        model.scatter(buffers)
    model.check()
    assert list(model.lengths.values()) == [300, 331, 362]


def test_restored_tapes_stay_whole_while_their_block_shrinks():
    model = Model(4)
    buffers = model.restore([model.random.choice([0, 1, 3_000, 20_000]) for _ in range(60)])
    block = model.pool._blocks[buffers[0]]
    model.random.shuffle(buffers)
    while buffers:
        model.scatter(buffers)
        model.check()
        model.close(buffers.pop())
        assert len(block._contents[0][0]) <= max(2**16, 16 * sum(model.lengths.values()))


def test_a_gather_larger_than_its_buffer():
    model = Model(4)
    buffers = [model.open() for _ in range(3)]
    for buffer in buffers * 2:
        model.write(buffer, 100_001)
    model.check([(buffer, 7 * buffer + 1, 200_000 - buffer) for buffer in reversed(buffers)])
    assert len(model.pool.gather(np.array(buffers), np.zeros(3, np.int64), np.zeros(3, np.int64))) == 0


def test_a_copy_outlives_the_reuse_of_its_pages():
    model = Model(4)
    model.write(buffer := model.open(), 500)
    before = model.held[buffer]
    copies = model.pool.read(buffer, 0, 500), model.pool.gather(*np.array([[buffer], [0], [500]]))
    model.close(buffer)
    model.write(model.open(), 500)
    assert [bytes(copy) for copy in copies] == [before[0], b"".join(before)]
    assert all(copy.readonly for copy in copies)


def test_closed_pages_are_used_again():
    model, sizes = Model(4), []
    model.write(model.open(), 10)
    for _ in range(20):
        buffers = [model.open() for _ in range(3)]
        for buffer in buffers * 2:
            model.write(buffer, 300)
        model.check()
        sizes.append(len(model.pool._planes[0]))
        for buffer in buffers:
            model.close(buffer)
    assert max(sizes) == sizes[0]


def test_growth_leaves_a_readers_view_whole():
    model = Model(4)
    model.write(buffer := model.open(), 6_400)
    for _ in range(5):
        view = model.pool._planes[0].reshape(-1, 4)  # `read` holds such a view while it copies.
        before = model.held[buffer][0]
        while len(model.pool._planes[0]) == view.size:
            model.write(buffer, 64)
        assert view.tobytes().startswith(before)
    model.check()


def test_a_large_pool_gives_its_memory_back_and_goes_on():
    model = Model(4_096, planes=1)
    model.pool.write(buffer := model.open(), 5_000, [bytes(4_096 * 5_000)])
    assert not model.pool.is_sparse
    model.close(buffer)
    assert model.pool.is_sparse
    model.pool.compact()
    assert len(model.pool._planes[0]) < 2**20
    model.write(buffer := model.open(), 3)
    model.scatter([buffer, model.open()])
    model.check()


def test_single_tokens_go_through_the_typed_views_while_the_pool_grows():
    model = Model(4, pool=TokenPool())
    pool, buffers = model.pool, [model.open(), model.open()]
    for number in range(1_000):
        buffer = buffers[number % 3 % 2]
        if (length := pool.lengths.view[buffer]) >= pool.page_ends.view[buffer]:
            assert pool.advance_page(buffer) > length
        at = pool.offsets.view[buffer] + length
        pool.ids[at], pool.logprobs[at] = number, -number
        model.commit(buffer, 1, [np.uint32(number).tobytes(), np.float32(-number).tobytes()])
        if number % 100 == 50:
            model.write(buffer, 70)
    model.check()
