"""Saves and loads the part of a state entry that needs torch: tensors, and other objects that torch allows.

Loading uses `weights_only=True`, so a checkpoint cannot run code. A value that would not load that way is
refused when it is saved, and not after a crash. torch is imported only if an entry needs it.
"""

import io
import pickle
import re
from types import ModuleType
from typing import Any, BinaryIO

from rl_checkpoint.errors import CheckpointError, InvalidTypeError
from rl_checkpoint.runtime import versions
from rl_checkpoint.sinks.files import BlobWriter

_ADVICE = (
    "Use tensors, NumPy arrays, numbers, strings, lists and dicts, and for a generator its "
    "`bit_generator.state` or `get_state()`; UNCHANGED stands only for a whole entry"
)
_SHARDING_ADVICE = (
    "Save sharded weights with torch.distributed.checkpoint and keep their folder's name in the state, "
    "or gather them with `full_tensor()`"
)


def _import_torch(otherwise: CheckpointError) -> ModuleType:
    try:
        import torch
    except ImportError as error:
        raise otherwise from error
    versions.check("torch")
    return torch


class _TensorFinder(pickle.Pickler):
    """Walks a value as `torch.save` would, and collects its tensors. The pickled bytes are discarded."""

    def __init__(self, torch: ModuleType) -> None:
        super().__init__(BlobWriter(len))
        self._torch = torch
        self.tensors: list[Any] = []

    def persistent_id(self, value: object) -> object:
        if isinstance(value, self._torch.Tensor):
            self.tensors.append(value)
            return True
        return self._torch.is_storage(value) or None


def _tensors_in(torch: ModuleType, value: object) -> list[Any]:
    finder = _TensorFinder(torch)
    finder.dump(value)
    return finder.tensors


def _is_distributed_type(tensor: object, name: str) -> bool:
    """Checks a tensor's class by its name, since importing `torch.distributed.tensor` takes a second."""
    return any(
        kind.__name__ == name and kind.__module__.startswith("torch.distributed")
        for kind in type(tensor).__mro__
    )


def _is_shard(tensor: Any) -> bool:
    if not _is_distributed_type(tensor, "DTensor"):
        return _is_distributed_type(tensor, "ShardedTensor")
    return any(
        ranks > 1 and not placement.is_replicate()
        for placement, ranks in zip(tensor.placements, tensor.device_mesh.shape, strict=True)
    )


def _check_loads_again(torch: ModuleType, value: Any) -> None:
    """Raises unless the value can be loaded back. An ordinary tensor always can, and others are tried."""
    is_bare = type(value) in (torch.Tensor, torch.nn.Parameter) and not vars(value)
    if is_bare and value.layout == torch.strided and not value.is_nested and not value.is_quantized:
        return
    buffer = io.BytesIO()
    torch.save(value, buffer)
    try:
        buffer.seek(0)
        torch.load(buffer, weights_only=True, map_location="meta")  # The meta device copies no data.
    except Exception:
        buffer.seek(0)  # Some tensors, such as quantized ones, load only with their data.
        torch.load(buffer, weights_only=True, map_location="cpu")


def prepare(entry: str, values: list[object]) -> int:
    """Checks that these values can be saved and loaded back, and returns about how many bytes they take.

    It also waits for pending GPU work, so that another thread can then save them.

    Raises:
        InvalidTypeError: A value would not load again, is a shard of a distributed tensor, or needs torch
            when that is not installed.
    """
    kind = type(values[0])
    torch = _import_torch(
        InvalidTypeError(f"state[{entry!r}] holds a {kind.__module__}.{kind.__qualname__}. {_ADVICE}")
    )
    try:
        tensors = _tensors_in(torch, values)
        if shard := next((type(tensor).__name__ for tensor in tensors if _is_shard(tensor)), None):
            raise InvalidTypeError(
                f"state[{entry!r}] holds a sharded {shard}, as FSDP makes. Only this rank's shard would be "
                f"stored, and every rank would get it back. {_SHARDING_ADVICE}"
            )
        for value in values:
            _check_loads_again(torch, value)
    except (MemoryError, CheckpointError):
        raise
    except Exception as error:
        culprit = re.search(r"GLOBAL (\S+)", str(error))
        cause = f"it needs {culprit[1]}" if culprit else str(error).strip().partition("\n")[0][:300]
        raise InvalidTypeError(
            f"state[{entry!r}] could not be loaded back with weights_only=True ({cause}). {_ADVICE}"
        ) from error
    for device in {tensor.device for tensor in tensors if tensor.is_cuda}:
        torch.cuda.current_stream(device).synchronize()  # The thread that saves uses another CUDA stream.
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


def save(entry: str, values: list[object], file: BinaryIO) -> None:
    """Saves the values as one archive, so that tensors that share memory still do when they are loaded."""
    import torch

    try:
        torch.save(values, file)
    except (RuntimeError, KeyError) as error:
        # If the cause was a failed write, the file raises its own error in place of this one.
        raise InvalidTypeError(f"torch cannot save state[{entry!r}]: {error}") from error


def load(entry: str, file: BinaryIO) -> Any:
    """Loads what `save` wrote, onto the CPU. Raises `CheckpointError` if torch is absent or cannot."""
    torch = _import_torch(
        CheckpointError(
            f"state[{entry!r}] was stored with torch: install rl-checkpoint with its extra [torch]"
        )
    )
    try:
        value = torch.load(file, weights_only=True, map_location="cpu")
    except MemoryError:
        raise
    except Exception as error:
        raise CheckpointError(f"state[{entry!r}] is whole, but torch cannot load it here: {error}") from error
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        _refuse_shards_of_others(entry, _tensors_in(torch, value), torch.distributed.get_rank())
    return value


def _refuse_shards_of_others(entry: str, tensors: list[Any], rank: int) -> None:
    """Raises if a tensor is another rank's shard. Only files of format version 1 can hold shards."""
    for tensor in tensors:
        if _is_distributed_type(tensor, "DTensor") and _is_shard(tensor):
            mesh = tensor.device_mesh
            if (saver := int(mesh.mesh[tuple(mesh.get_coordinate())])) != rank:
                raise CheckpointError(
                    f"state[{entry!r}] holds only rank {saver}'s shard of a DTensor, and this is "
                    f"rank {rank}. {_SHARDING_ADVICE}"
                )
