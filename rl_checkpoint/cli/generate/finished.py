"""The finished samples of a `generate` run, which move from its checkpoints to files in `samples/`.

Invariant: a sample's call is released only after a checkpoint has named the file that holds it. So a kill at
any moment leaves the sample in one place or both, and a file that no checkpoint names is never read.
"""

from collections.abc import Callable, Iterator, Mapping

from rl_checkpoint.cli.generate.sample import Sample
from rl_checkpoint.cli.generate.sample_files import SampleFiles
from rl_checkpoint.cli.generate.scratch import ScratchTable
from rl_checkpoint.format import codec, keys
from rl_checkpoint.read.damage import Damage
from rl_checkpoint.sinks import open_folder

FILE_SAMPLES = 1_000
FILE_TOKENS = 2**20


class FinishedSamples:
    """Every finished sample, in a table on this machine's disk. Those in a file come first."""

    def __init__(self, store: str, warn: Callable[[str], None]) -> None:
        self._files = SampleFiles(open_folder(store))
        self._warn = warn
        self._table = ScratchTable()
        self._writer = keys.token()
        self.files: dict[str, int] = {}
        """How many files each process has written. A checkpoint's state holds this."""
        self.filed = 0
        """How many samples are in a file."""
        self.tokens = self.filed_tokens = 0

    def __len__(self) -> int:
        return len(self._table)

    def get(self, call_id: str) -> Sample | None:
        stored = self._table.get(call_id)
        return None if stored is None else Sample(*codec.unpack(stored))

    def between(self, start: int, stop: int) -> Iterator[Sample]:
        return (Sample(*codec.unpack(stored)) for stored in self._table.values(start, stop))

    def add(self, sample: Sample) -> None:
        if self._table.add(sample.call_id, codec.pack(sample)):
            self.tokens += sample.tokens

    def load(self, files: Mapping[str, int]) -> None:
        """Reads those of a checkpoint's files that it has not read yet. It comes before any `add`."""
        for found in self._files.read(files, but=self.files):
            if isinstance(found, Damage):
                self._warn(f"the {found}, so its samples are generated again unless they already were")
                continue
            for sample in found:
                self.add(sample)
        self.files, self.filed, self.filed_tokens = dict(files), len(self), self.tokens

    def write_files(self) -> None:
        """Writes the samples that are in no file yet, as far as they fill whole files."""
        while len(self) - self.filed >= FILE_SAMPLES or self.tokens - self.filed_tokens >= FILE_TOKENS:
            samples, tokens = [], 0
            for sample in self.between(self.filed, min(self.filed + FILE_SAMPLES, len(self))):
                samples.append(sample)
                if (tokens := tokens + sample.tokens) >= FILE_TOKENS:
                    break
            count = self.files.get(self._writer, 0)
            self._files.write(self._writer, count, samples)
            self.files[self._writer] = count + 1
            self.filed, self.filed_tokens = self.filed + len(samples), self.filed_tokens + tokens
