"""The finished samples of a `generate` run, and the files in the store's `samples/` that hold them.

A sample is first a call in the checkpoint. Once enough are finished, they move into a file, so that
checkpoints do not grow with the job.

Invariant: a sample's call is released only after a checkpoint has named the file that holds it. So a kill at
any moment leaves the sample in one place or both, and a file that no checkpoint names is never read.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from rl_checkpoint import Prefix
from rl_checkpoint.engines.model_facts import DECODING_CONTEXT
from rl_checkpoint.errors import DamagedError
from rl_checkpoint.format import codec, keys
from rl_checkpoint.generate import pretrained
from rl_checkpoint.generate.prompts.rows import Prompt
from rl_checkpoint.generate.scratch import ScratchTable
from rl_checkpoint.read.fetch import Damage
from rl_checkpoint.runtime.clock import Clock, Deadline
from rl_checkpoint.runtime.threads import map_ahead
from rl_checkpoint.sinks.base import Folder

FILE_SAMPLES = 1_000
FILE_TOKENS = 2**20
"""A file is written as soon as it would hold `FILE_SAMPLES` samples, or this many tokens."""
OUTPUT_KEYS = ("id", "sample", "token_ids", "logprobs", "text", "finish_reason")
_SAMPLES = codec.FrameType("file of samples", b"RLCG")
_READS_AT_ONCE = 4

FileCounts = Mapping[str, int]
"""How many files of samples each process has written. A file is named `<process>-<number>`."""


class StoredSample(NamedTuple):
    """A finished sample. Its fields, in this order, are part of the stored format."""

    call_id: str
    prompt_digest: str
    prompt_end: list[int]
    """The prompt's last tokens, which decide how the response's first are decoded."""
    token_ids: bytes
    logprobs: bytes
    finish_reason: str

    @classmethod
    def of(cls, prefix: Prefix, prompt: Prompt) -> Self:
        """Returns the sample that a finished call of `prompt` holds."""
        return cls(
            prefix.call_id,
            prompt.digest(),
            prefix.prompt_ids[-DECODING_CONTEXT:].tolist(),
            prefix.token_ids.astype("<u4").tobytes(),
            prefix.logprobs.astype("<f4").tobytes(),
            str(prefix.finish_reason),
        )

    @property
    def tokens(self) -> int:
        return len(self.token_ids) // 4

    def row(self, prompt: Prompt, tokenizer: Any) -> dict[str, Any]:
        """Returns the sample's line in the output. Its text is None if `tokenizer` is None."""
        number = int(self.call_id.rpartition("/")[2])
        token_ids = np.frombuffer(self.token_ids, "<u4").tolist()
        logprobs = np.frombuffer(self.logprobs, "<f4").tolist()
        text = None if tokenizer is None else pretrained.decode(tokenizer, self.prompt_end, token_ids)
        values = (prompt.id, number, token_ids, logprobs, text, self.finish_reason)
        return dict(zip(OUTPUT_KEYS, values, strict=True)) | prompt.carried


class FinishedSamples:
    """Every finished sample, in a temporary table. Those that are in a file of the store come first."""

    def __init__(self, store: Folder, warn: Callable[[str], None]) -> None:
        self._store = store
        self._warn = warn
        self._table = ScratchTable()
        self._writer = keys.token()
        self.files: dict[str, int] = {}
        self.tokens = 0
        self.samples_in_files = 0
        self.tokens_in_files = 0

    def __len__(self) -> int:
        return len(self._table)

    def get(self, call_id: str) -> StoredSample | None:
        """Returns the call's sample, or None if the call is not finished."""
        stored = self._table.get(call_id)
        return None if stored is None else StoredSample(*codec.unpack(stored))

    def between(self, start: int, stop: int) -> Iterator[StoredSample]:
        """Yields the samples from position `start` up to `stop`, in the order in which they were added."""
        return (StoredSample(*codec.unpack(stored)) for stored in self._table.values(start, stop))

    def add(self, sample: StoredSample) -> None:
        """Adds a sample, unless its call already has one."""
        if self._table.add(sample.call_id, codec.pack(sample)):
            self.tokens += sample.tokens

    def load(self, files: FileCounts) -> None:
        """Adds the samples of a checkpoint's files, except those already read. Call this before `add`."""
        for found in read_files(self._store, files, skip=self.files):
            if isinstance(found, Damage):
                self._warn(f"the {found}, so its samples are generated again unless they already were")
                continue
            for sample in found:
                self.add(sample)
        self.files = dict(files)
        self.samples_in_files = len(self)
        self.tokens_in_files = self.tokens

    def write_files(self) -> None:
        """Writes the samples that are in no file yet, as far as they fill whole files."""
        while (
            len(self) - self.samples_in_files >= FILE_SAMPLES
            or self.tokens - self.tokens_in_files >= FILE_TOKENS
        ):
            samples: list[StoredSample] = []
            tokens = 0
            for sample in self.between(self.samples_in_files, len(self)):
                samples.append(sample)
                tokens += sample.tokens
                if len(samples) >= FILE_SAMPLES or tokens >= FILE_TOKENS:
                    break
            number = self.files.get(self._writer, 0)
            folder = self._store.child("samples")
            folder.make()
            # A put may raise and yet be stored. The retry then writes the same bytes, which is allowed.
            folder.put(f"{self._writer}-{number}", codec.encode_frame(_SAMPLES, {"samples": samples}).parts)
            self.files[self._writer] = number + 1
            self.samples_in_files += len(samples)
            self.tokens_in_files += tokens


def read_files(store: Folder, files: FileCounts, skip: FileCounts) -> Iterator[list[StoredSample] | Damage]:
    """Yields the samples of each file that is in `files` and not in `skip`, or what is wrong with it."""
    folder = store.child("samples")
    names = [f"{writer}-{n}" for writer in files for n in range(skip.get(writer, 0), files[writer])]
    if names and not folder.exists():
        yield Damage("folder of samples", folder.location)
    else:
        yield from map_ahead(partial(_read_file, folder), names, _READS_AT_ONCE, Deadline(Clock()))


def _read_file(folder: Folder, name: str) -> list[StoredSample] | Damage:
    path = f"{folder.location}/{name}"
    try:
        header = codec.decode_frame(_SAMPLES, folder.get(name)).header
        with codec.decoding(_SAMPLES):
            return [StoredSample(*fields) for fields in codec.unpack(header)["samples"]]
    except KeyError:
        return Damage("file of samples", path)
    except DamagedError as error:
        return Damage("file of samples", path, str(error))
