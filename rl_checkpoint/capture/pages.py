"""Many growing sequences in one array, so that a step is one scatter and a batch one gather.

A *tape* is one sequence, such as a call's tokens. Its items lie in *pages* of a fixed size, which come from
the pool as it grows and go back when it is closed. The tape of a restored call begins with a *base*: items
that stay in their `Block`. Its pages hold only what comes after those.

Invariants:

1. A tape holds the items below its entry in `lengths`, and these never change. Writing goes beyond that
   entry, and counts only once the caller has raised it. So an interrupted write changes nothing.
2. Only `read` and `gather` may be used without the owner's lock, and only on tapes that stay open meanwhile.
   They take `_pages` and `_planes` in one statement, as `compact` replaces them in one.
"""

from array import array
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from rl_checkpoint.capture.blocks import Block
from rl_checkpoint.format.codec import Bytes
from rl_checkpoint.format.columns import Numbers, Objects
from rl_checkpoint.format.receipt import numbers

_PAGE_ITEMS = 64
_LEAST_PAGE_BYTES, _MOST_PAGE_BYTES = 256, 4_096
_GATHER_BYTES = 2**20
"""A gather copies through a buffer of this size, which stays in the processor's cache."""
_KEPT_BYTES = 2**24
"""A pool of this size is not worth compacting."""
_NO_PAGES = array("i")
"""All tapes without pages share this, so it is replaced and never added to."""


class Vector:
    """Growing whole numbers. `all` is for array operations, and `one` is the same memory, for one entry."""

    __slots__ = ("all", "one")

    def __init__(self, dtype: type[Any] = np.int64) -> None:
        self.all: Numbers = np.zeros(0, dtype)
        self.one = self.all.data

    def reserve(self, size: int) -> None:
        grown = enlarged(self.all, size, 0)
        self.all, self.one = grown, grown.data


def enlarged(values: NDArray[Any], size: int, filler: Any) -> NDArray[Any]:
    if size <= len(values):
        return values
    # Zeros take no memory until they are written. So each column lies by itself, as many have only zeros.
    grown = np.zeros((size, *values.shape[1:]), values.dtype, order="F")
    grown[: len(values)] = values
    if values.dtype == object:
        grown[len(values) :].fill(filler)
    elif filler:
        grown[len(values) :] = filler
    return grown


class Pool:
    """Tapes whose items have `width` bytes in each of `planes` parallel arrays."""

    def __init__(self, width: int, planes: int = 1) -> None:
        self.width = width
        self._items = max(
            1, min(max(_PAGE_ITEMS, _LEAST_PAGE_BYTES // (width or 1)), _MOST_PAGE_BYTES // (width or 1))
        )
        """How many items a page holds."""
        self._item = np.dtype(f"u{width}" if width in (1, 2, 4, 8) else f"V{width}")
        self.lengths, self.rooms, self.offsets = Vector(), Vector(), Vector()
        """While a tape is shorter than its room, its next item goes to its offset plus its length."""
        self._bases, self._places = Vector(), Vector(np.int32)
        self._blocks: Objects = np.empty(0, object)
        """How many items each tape's base has, its place in its block, and that block or None."""
        self.capacity = 0
        """How many tapes the vectors have entries for."""
        self._pages: list[array[int]] = []
        self._closed: list[int] = []
        self._planes = [np.empty(0, np.uint8) for _ in range(planes)]
        self._free, self._used = array("i"), 0
        self._numbers = array("i")
        """Every page's number, in order."""
        self._expose()

    @property
    def is_empty(self) -> bool:
        return len(self._closed) == len(self._pages)

    def reserve(self, tapes: int) -> None:
        """Makes room for so many more tapes."""
        if (needed := len(self._pages) - len(self._closed) + tapes) > self.capacity:
            size = max(needed, 2 * self.capacity + 8)
            for vector in (self.lengths, self.rooms, self.offsets, self._bases, self._places):
                vector.reserve(size)
            self._blocks = enlarged(self._blocks, size, None)
            self.capacity = size

    def open(self) -> int:
        """A new, empty tape."""
        if self._closed:
            return self._closed.pop()
        self.reserve(1)
        self._pages.append(_NO_PAGES)
        return len(self._pages) - 1

    def open_many(self, count: int) -> Numbers:
        self.reserve(count)
        reused = [self._closed.pop() for _ in range(min(count, len(self._closed)))]
        first = len(self._pages)
        self._pages += [_NO_PAGES] * (count - len(reused))
        return np.concatenate([numbers(reused), np.arange(first, len(self._pages))])

    def set_bases(self, tapes: Numbers, planes: Sequence[NDArray[Any]], bounds: Numbers) -> None:
        """Gives each of these new tapes its stretch of arrays that never change. It copies nothing."""
        views = [plane.reshape(-1).view(np.uint8).data for plane in planes]
        self._blocks[tapes] = Block(views, bounds, self.width)
        self._places.all[tapes] = np.arange(len(tapes))
        self._bases.all[tapes] = self.lengths.all[tapes] = bounds[1:] - bounds[:-1]

    def close(self, tape: int) -> None:
        pages, self._pages[tape] = self._pages[tape], _NO_PAGES
        block, self._blocks[tape] = self._blocks[tape], None
        self.lengths.one[tape] = self.rooms.one[tape] = self._bases.one[tape] = 0
        self._free += pages
        self._closed.append(tape)
        if block:
            block.close(self._places.one[tape])

    @property
    def is_sparse(self) -> bool:
        return 4 * len(self._free) > 3 * self._used and self._used * self._items * self.width > _KEPT_BYTES

    def compact(self) -> None:
        """Moves the open tapes into a smaller array. A reader that has begun goes on with the old one."""
        moved, page_bytes = np.frombuffer(b"".join(self._pages), np.int32), self._items * self.width
        planes = [plane.reshape(-1, page_bytes).take(np.append(moved, 0), axis=0) for plane in self._planes]
        planes, free = [plane.reshape(-1) for plane in planes], array("i")
        in_order, bounds = self._numbers[: len(moved)], [0, *accumulate(map(len, self._pages))]
        pages, used = [in_order[first:end] or _NO_PAGES for first, end in pairwise(bounds)], len(moved)
        self.rooms.all[:] = 0
        try:
            self._hide()
            self._pages, self._planes, self._numbers, self._free, self._used = (
                pages,
                planes,
                in_order,
                free,
                used,
            )
            self._expose()
        except BaseException:
            self._expose()
            raise

    # Pages.

    def keep_spare_pages(self) -> None:
        """Call it before a long read. Growing while a reader has the array would copy all of it."""
        if len(self._numbers) - self._used + len(self._free) < self._used // 16:
            self._resize(self._used + self._used // 8)

    def _take(self, count: int) -> "array[int]":
        reused = min(count, len(self._free))
        if (end := self._used + count - reused) > len(self._numbers):
            self._resize(end + end // 8)
        pages = self._numbers[self._used : end]
        self._used = end
        if reused:
            pages = self._free[-reused:] + pages
            del self._free[-reused:]
        return pages

    def _resize(self, pages: int) -> None:
        page_bytes = self._items * self.width
        # A gather reads up to a page too far.
        nbytes, used = (pages + 1) * page_bytes, self._used * page_bytes
        try:
            self._hide()
            for at in range(len(self._planes)):
                if not (used < nbytes <= 2 * used and self._grow_in_place(at, nbytes)):
                    plane = np.empty(nbytes, np.uint8)
                    plane[:used] = self._planes[at][:used]
                    self._planes[at] = plane
            self._numbers.frombytes(np.arange(len(self._numbers), pages, dtype=np.int32).tobytes())
            self._expose()
        except BaseException:
            self._expose()
            raise

    def _grow_in_place(self, at: int, nbytes: int) -> bool:
        """The system then remaps the memory, and copies none. NumPy refuses while a reader has the array."""
        self._planes[at].flags.writeable = False  # NumPy would otherwise fill the new part with zeros.
        try:
            self._planes[at].resize(nbytes)
        except ValueError:
            return False
        return True

    def _hide(self) -> None:
        self._views: list[memoryview] = []

    def _expose(self) -> None:
        for plane in self._planes:
            plane.flags.writeable = True
        self._views = [plane.data for plane in self._planes]

    def _pages_of(self, tape: int, count: int) -> "array[int]":
        """The tape's pages, of which it then has at least so many."""
        pages = self._pages[tape]
        if count > len(pages):
            if pages:
                pages += self._take(count - len(pages))
            else:
                pages = self._pages[tape] = self._take(count)
        return pages

    def turn_page(self, tape: int) -> int:
        """Finds the offset and the room for a tape's next item, and returns the room."""
        size, base = self._items, self._bases.one[tape]
        place = (self.lengths.one[tape] - base) // size
        self.offsets.one[tape] = (self._pages_of(tape, place + 1)[place] - place) * size - base
        room = self.rooms.one[tape] = base + (place + 1) * size
        return room

    def turn_pages(self, tapes: Numbers) -> None:
        size, bases, tables = self._items, self._bases.all[tapes], self._pages
        places = (self.lengths.all[tapes] - bases) // size
        listed = tapes.tolist()
        is_full = np.fromiter(map(len, map(tables.__getitem__, listed)), np.int64, len(listed)) == places
        full = tapes[is_full].tolist()
        pages, taken = np.empty(len(listed), np.int64), self._take(len(full))
        for tape, page in zip(full, taken, strict=True):
            if table := tables[tape]:
                table.append(page)
            else:
                tables[tape] = array("i", (page,))
        pages[is_full] = taken
        if len(full) < len(listed):
            others = zip(tapes[~is_full].tolist(), places[~is_full].tolist(), strict=True)
            pages[~is_full] = [tables[tape][place] for tape, place in others]
        self.offsets.all[tapes] = (pages - places) * size - bases
        self.rooms.all[tapes] = bases + (places + 1) * size

    # Writing.

    def write(self, tape: int, count: int, *planes: Sequence[Bytes]) -> None:
        """Puts `count` items after a tape's last. Each plane's bytes may come in several pieces."""
        if not (count and self.width):
            return
        size, start = self._items, self.lengths.one[tape] - self._bases.one[tape]
        first, end = start // size, (start + count - 1) // size + 1
        pages = self._pages_of(tape, end)
        page, skipped = pages[first], start % size * self.width
        size *= self.width
        if end - first == 1 or pages[first:end] == self._numbers[page : page + end - first]:
            for view, pieces in zip(self._views, planes):  # noqa: B905
                at = page * size + skipped
                for piece in pieces:
                    view[at : (at := at + len(piece))] = piece
            return
        for view, pieces in zip(self._views, planes, strict=True):
            data, at = memoryview(b"".join(pieces)), -skipped
            for page in pages[first:end]:
                part, to = data[max(at, 0) : at + size], page * size - min(at, 0)
                view[to : to + len(part)] = part
                at += size

    def scatter(self, tapes: Numbers, lengths: Numbers, *planes: NDArray[Any]) -> None:
        """Puts one item after the last of each of these distinct tapes, which have these lengths."""
        if not self.width:
            return
        if len(turning := np.flatnonzero(lengths >= self.rooms.all[tapes])):
            self.turn_pages(tapes[turning])
        places = self.offsets.all[tapes] + lengths
        for plane, values in zip(self._planes, planes, strict=True):
            plane.view(self._item)[places] = values.reshape(-1).view(self._item)

    # Reading.

    def read(self, tape: int, start: int, end: int, plane: int = 0) -> memoryview:
        """A read-only copy of some items of one tape."""
        if not (end > start and self.width):
            return memoryview(b"")
        if start < (base := self._bases.one[tape]):
            first = self._blocks[tape].read(self._places.one[tape], start, min(end, base), plane)
            return memoryview(b"".join([first, self.read(tape, base, end, plane)]))
        start, end = start - base, end - base
        size, width, tables, planes = self._items, self.width, self._pages, self._planes
        pages = np.frombuffer(tables[tape][start // size : (end - 1) // size + 1], np.int32)
        data = planes[plane].reshape(-1, size * width).take(pages, axis=0).reshape(-1).data
        skipped = start % size * width
        return data[skipped : skipped + (end - start) * width].toreadonly()

    def gather(self, tapes: Numbers, starts: Numbers, ends: Numbers) -> memoryview:
        """A copy of a stretch of each tape, end to end, and plane after plane.

        Each page's part is copied as if it were a whole page, in order. The next part overwrites the excess.
        """
        size, width, counts = self._items, self.width, ends - starts
        if not (total := int(counts.sum())):
            return memoryview(b"")
        if not counts.all():
            tapes, starts, ends, counts = (values[counts > 0] for values in (tapes, starts, ends, counts))
        bases = self._bases.all[tapes]
        if (starts < bases).any():  # Only a record that is written again reaches into a base.
            wanted = list(zip(tapes.tolist(), starts.tolist(), ends.tolist(), strict=True))
            copies = [self.read(*stretch, plane) for plane in range(len(self._planes)) for stretch in wanted]
            return memoryview(b"".join(copies))
        starts, ends = starts - bases, ends - bases
        firsts, lasts, skipped = starts // size, (ends - 1) // size + 1, starts % size
        stretches = zip(tapes.tolist(), firsts.tolist(), lasts.tolist(), strict=True)
        tables, planes = self._pages, self._planes
        pages = np.frombuffer(b"".join([tables[tape][a:b] for tape, a, b in stretches]), np.int32)
        spans = lasts - firsts
        heads = np.cumsum(spans) - spans
        sources = pages * np.int64(size)
        targets = np.repeat(np.cumsum(counts) - counts - skipped - heads * size, spans)
        targets += np.arange(0, len(pages) * size, size)
        sources[heads] += skipped
        targets[heads] += skipped
        data = np.empty((len(planes) * total + size) * width, np.uint8)
        step = _GATHER_BYTES // (size * width)
        for at, plane in enumerate(planes):
            source, target = self._windows(plane), self._windows(data[at * total * width :])
            for first in range(0, len(pages), step):
                target[targets[first : first + step]] = source[sources[first : first + step]]
        return data[: -size * width].data.toreadonly()

    def _windows(self, data: NDArray[np.uint8]) -> NDArray[np.void]:
        """A view whose entry `i` is a page's worth of bytes, from item `i` on."""
        count = len(data) // self.width - self._items + 1
        return np.ndarray(count, f"V{self._items * self.width}", data, strides=(self.width,))


class TokenPool(Pool):
    """Token ids and their log-probs. `ids` and `logprobs` change whenever a page is taken."""

    def __init__(self) -> None:
        super().__init__(4, planes=2)

    def _hide(self) -> None:
        super()._hide()
        self.ids = self.logprobs = cast(Any, None)

    def _expose(self) -> None:
        super()._expose()
        self.ids, self.logprobs = self._views[0].cast("I"), self._views[1].cast("f")


class ColumnPool(Pool):
    """The rows of one column, for all calls in which it has one dtype and row shape."""

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self._tapes: Numbers = np.full(1, -1)
        """The tape of each call, by the call's row in its table, or -1. The last entry is always -1."""

    def tapes_of(self, rows: Numbers) -> Numbers:
        return self._tapes.take(rows, mode="clip")

    def tape_of(self, row: int) -> int:
        """It is opened if the call has none."""
        if row + 1 >= len(self._tapes):
            self._tapes = enlarged(self._tapes, 2 * row + 2, -1)
        if self._tapes[row] < 0:
            self._tapes[row] = self.open()
        return int(self._tapes[row])

    def close_tape_of(self, row: int) -> None:
        tape, self._tapes[row] = int(self._tapes[row]), -1
        self.close(tape)
