"""The standard workload, and each way to save it: ours, the disk's limit, and the two peers.

A contender gets the new tokens of every call with `feed`, which is not timed. `cut` makes them durable,
and `restore` gives each call's ids and log-probs back.
"""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import partial

import numpy as np

from rl_checkpoint import Capture, Checkpointer, Receipt, open_sink, restore
from rl_checkpoint.checkpoint.checkpointer import wait_for_sweep

ROWS = 256
VOCABULARY = 150_000


def tokens(calls, mean, seed=0):
    """Ids and log-probs for each call, from half to one and a half times `mean` of them."""
    rng = np.random.default_rng([seed, calls, mean])
    sizes = rng.integers(mean // 2, mean * 3 // 2, calls)
    return [(rng.integers(0, VOCABULARY, size, np.int32), -rng.random(size, np.float32)) for size in sizes]


def sync(path):
    descriptor = os.open(path, os.O_RDONLY)
    os.fsync(descriptor)
    os.close(descriptor)


def joined(pieces):
    return [[np.concatenate(field) for field in zip(*call, strict=True)] for call in pieces]


class Contender:
    token_bytes = 8

    def __init__(self, folder):
        self.folder = folder

    def feed(self, calls):
        self.new = calls

    def settle(self):
        """Wait for what a cut has left to do in the background."""

    def close(self):
        pass


class Plain(Contender):
    """Writes and syncs bytes that are already packed, as `files` files on `threads` threads; a plain read."""

    def __init__(self, folder, files, threads, token_bytes=8):
        self.folder, self.files, self.token_bytes = folder, files, token_bytes
        self.pool = ThreadPoolExecutor(threads)

    def feed(self, calls):
        self.parts = np.array_split(
            np.ones(self.token_bytes * sum(len(ids) for ids, _ in calls), np.uint8), self.files
        )
        self.paths = [self.folder / f"{len(os.listdir(self.folder))}-{at}" for at in range(self.files)]

    def _write(self, path, part):
        with open(path, "wb", buffering=0) as file:
            file.write(part)
            os.fsync(file.fileno())

    def cut(self):
        list(self.pool.map(self._write, self.paths, self.parts))

    def restore(self):
        self.read = list(self.pool.map(lambda path: np.fromfile(path, np.uint8), self.folder.iterdir()))

    def close(self):
        self.pool.shutdown()


def floor(**options):
    """The plain ways. In each phase, the best of them is the floor."""
    return [
        partial(Plain, files=files, threads=threads, **options)
        for files, threads in ((1, 1), (2, 2), (16, 16))
    ]


class Cut(Contender):
    def __init__(self, folder, config=None, sink=None, route_bytes=0):
        self.sink, self.route_bytes = sink or open_sink(folder), route_bytes
        self.capture, self.token_bytes = Capture(self.sink, config), 8 + route_bytes

    def feed(self, calls):
        live = set(self.capture.calls())
        for number, (ids, logprobs) in enumerate(calls):
            if (call_id := f"p{number // 16}/{number % 16}") not in live:
                self.capture.begin(call_id, [number // 16], max_new_tokens=2**20, sampling={"seed": number})
            routes = {"routes": np.ones((len(ids), self.route_bytes), np.uint8)} if self.route_bytes else None
            self.capture.append(call_id, ids, logprobs, columns=routes)

    def cut(self):
        receipt = self.capture.cut(timeout=None)
        assert receipt.complete
        self.receipt = receipt.to_bytes()

    def restore(self):
        restored = restore(self.sink, Receipt.from_bytes(self.receipt))
        return [(prefix.token_ids, prefix.logprobs) for prefix in restored.prefixes.values()]


class Save(Cut):
    def __init__(self, folder):
        self.folder, self.run, self.route_bytes = folder, Checkpointer(folder), 0
        self.capture = self.run.capture("worker")

    def cut(self):
        self.run.save(0, [self.capture], timeout=None)

    def settle(self):
        wait_for_sweep(self.run)

    def restore(self):
        """A restart: it ends with every call live in a new capture, and with each one's tokens in hand."""
        self.restarted = Checkpointer(self.folder)
        restored = self.restarted.restore([self.restarted.capture("worker")])
        return [(prefix.token_ids, prefix.logprobs) for prefix in restored.prefixes.values()]

    def close(self):
        self.run.close()
        self.restarted.close()


class Straw(Contender):
    """Records cannot grow, so each cut is a new set that depends on the last. It ends in the journal."""

    def __init__(self, folder, calls_per_record, writers):
        import straw

        self.straw, self.folder, self.per_record, self.sets = straw, folder, calls_per_record, []
        self.stores = [straw.SharedFilesystemStore(folder, "run") for _ in range(writers)]
        self.journal = straw.Coordinator(self.stores[0], exclusive_owner="bench")

    def _publish(self, writer):
        records, stride = [], len(self.stores)
        for first in range(writer * self.per_record, len(self.new), stride * self.per_record):
            calls = self.new[first : first + self.per_record]
            payload = b"".join(array for call in calls for array in call)
            sizes = {"sizes": [len(ids) for ids, _ in calls]}
            records.append(self.straw.Record(str(first), payload, metadata=sizes))
        name, earlier = f"cut{len(self.sets)}", self.sets[writer::stride]
        return self.stores[writer].publish(records, submission_id=name, dependencies=earlier)

    def cut(self):
        with ThreadPoolExecutor(len(self.stores)) as pool:
            self.sets = self.sets + list(pool.map(self._publish, range(len(self.stores))))
        state = {"sets": [asdict(one) for one in self.sets]}
        self.journal.submit_tasks(f"cut{len(self.sets)}", [], producer_id="bench", producer_state=state)

    def restore(self):
        store, pieces = self.straw.SharedFilesystemStore(self.folder, "run"), [[] for _ in self.new]
        for one in self.journal.producer_state("bench")["sets"]:
            for record in store.read(self.straw.RecordSetRef.from_dict(one)):
                words = np.frombuffer(record.payload, np.int32)
                for call, size in enumerate(record.metadata["sizes"], int(record.record_id)):
                    pieces[call].append((words[:size], words[size : 2 * size].view(np.float32)))
                    words = words[2 * size :]
        return joined(pieces)

    def close(self):
        for part in (self.journal, *self.stores):
            part.close()


class Queue(Contender):
    """TransferQueue: 256 rows a put, then its snapshot and a sync. `wide` rows are as trainers put them."""

    def __init__(self, folder, wide):
        import torch
        import transfer_queue

        self.torch, self.queue, self.folder, self.wide, self.keys = torch, transfer_queue, folder, wide, []

    def feed(self, calls):
        torch = self.torch
        self.new = {
            "ids": [torch.from_numpy(ids).to(torch.int64 if self.wide else torch.int32) for ids, _ in calls]
        }
        self.new["logprobs"] = [torch.from_numpy(logprobs) for _, logprobs in calls]
        if self.wide:
            self.new["mask"] = [torch.ones(len(ids)) for ids, _ in calls]

    def cut(self):
        from tensordict import TensorDict

        keys = [str(len(self.keys) + row) for row in range(len(self.new["ids"]))]
        for first in range(0, len(keys), ROWS):
            rows, nested = slice(first, first + ROWS), self.torch.nested.as_nested_tensor
            fields = {
                name: nested(values[rows], layout=self.torch.jagged) for name, values in self.new.items()
            }
            self.queue.kv_batch_put(keys[rows], "bench", TensorDict(fields, batch_size=len(keys[rows])))
        self.keys += keys
        self.queue.save_checkpoint(self.folder / "snapshot")
        for path in self.folder.rglob("*"):
            sync(path)

    def restore(self):
        self.queue.load_checkpoint(self.folder / "snapshot")
        rows, calls = [], len(self.new["ids"])
        for first in range(0, len(self.keys), ROWS):
            got = self.queue.kv_batch_get(self.keys[first : first + ROWS], "bench")
            rows += zip(
                *([row.numpy() for row in got[name].unbind()] for name in ("ids", "logprobs")), strict=True
            )
        return joined([rows[call::calls] for call in range(calls)])

    def close(self):
        self.queue.kv_clear(self.keys, "bench")
