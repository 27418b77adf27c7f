"""The files in a store's `samples/`, which hold the finished samples of a `generate` run."""

from collections.abc import Iterator, Mapping

from rl_checkpoint.cli.generate.sample import Sample
from rl_checkpoint.errors import DamagedError
from rl_checkpoint.format import codec
from rl_checkpoint.read.damage import Damage
from rl_checkpoint.runtime.clock import Clock, Deadline
from rl_checkpoint.runtime.pool import map_ahead
from rl_checkpoint.sinks.base import Folder

_SAMPLES = codec.Kind("file of samples", b"RLCG")
_READS_AT_ONCE = 4


class SampleFiles:
    """A file is known by the process that wrote it, and by how many that process had written before."""

    def __init__(self, store: Folder) -> None:
        self._folder = store.child("samples")

    def write(self, writer: str, number: int, samples: list[Sample]) -> None:
        self._folder.make()
        # If this fails and yet lands, the next try writes the same bytes, which a folder allows.
        self._folder.put(f"{writer}-{number}", codec.seal(_SAMPLES, {"samples": samples}).parts)

    def read(self, files: Mapping[str, int], but: Mapping[str, int]) -> Iterator[list[Sample] | Damage]:
        """Each file's samples, or what is wrong with it. `files` and `but` count each writer's files."""
        names = [f"{writer}-{n}" for writer in files for n in range(but.get(writer, 0), files[writer])]
        if names and not self._folder.exists():
            yield Damage("folder of samples", self._folder.location)
        else:
            yield from map_ahead(self._read, names, _READS_AT_ONCE, Deadline(Clock()))

    def _read(self, name: str) -> list[Sample] | Damage:
        path = f"{self._folder.location}/{name}"
        try:
            header = codec.unseal(_SAMPLES, self._folder.get(name)).header
            with codec.decoding(_SAMPLES):
                return [Sample(*fields) for fields in codec.unpack(header)["samples"]]
        except KeyError:
            return Damage("file of samples", path)
        except DamagedError as error:
            return Damage("file of samples", path, str(error))
