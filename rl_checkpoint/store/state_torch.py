"""The part of a state entry that torch stores: tensors, and whatever else loads with `weights_only=True`."""

import io
import pickle
import re
from types import ModuleType
from typing import Any, BinaryIO

from rl_checkpoint.errors import CheckpointError, InvalidTypeError
from rl_checkpoint.runtime import versions
from rl_checkpoint.sinks.files import Writer

_ADVICE = (
    "Use tensors, NumPy arrays, numbers, strings, lists and dicts, and for a generator its "
    "`bit_generator.state` or `get_state()`; UNCHANGED stands only for a whole entry"
)
_RECIPE = (
    "Save sharded weights with torch.distributed.checkpoint and keep their folder's name in the state, "
    "as docs/state.md shows, or gather them with `full_tensor()`"
)


def _torch(otherwise: CheckpointError) -> ModuleType:
    try:
        import torch
    except ImportError as error:
        raise otherwise from error
    versions.check("torch")
    return torch


class _Finder(pickle.Pickler):
    """Walks a value as torch would in saving it, and notes its tensors."""

    def __init__(self, torch: ModuleType) -> None:
        super().__init__(Writer(len))
        self._torch = torch
        self.tensors: list[Any] = []

    def persistent_id(self, value: object) -> object:
        if isinstance(value, self._torch.Tensor):
            self.tensors.append(value)
            return True
        return self._torch.is_storage(value) or None


def _tensors_in(torch: ModuleType, value: object) -> list[Any]:
    finder = _Finder(torch)
    finder.dump(value)
    return finder.tensors


def _is_a(tensor: object, name: str) -> bool:
    """It goes by name, since importing `torch.distributed.tensor` takes a second."""
    return any(
        kind.__name__ == name and kind.__module__.startswith("torch.distributed")
        for kind in type(tensor).__mro__
    )


def _is_a_shard(tensor: Any) -> bool:
    if not _is_a(tensor, "DTensor"):
        return _is_a(tensor, "ShardedTensor")
    return any(
        ranks > 1 and not placement.is_replicate()
        for placement, ranks in zip(tensor.placements, tensor.device_mesh.shape, strict=True)
    )


def _try_out(torch: ModuleType, value: Any) -> None:
    """Raise unless it loads again. An ordinary tensor always does, and anything else is tried in memory."""
    is_bare = type(value) in (torch.Tensor, torch.nn.Parameter) and not vars(value)
    if is_bare and value.layout == torch.strided and not value.is_nested and not value.is_quantized:
        return
    buffer = io.BytesIO()
    torch.save(value, buffer)
    try:
        buffer.seek(0)
        torch.load(buffer, weights_only=True, map_location="meta")  # It copies no tensor.
    except Exception:
        buffer.seek(0)  # Some tensors, such as quantized ones, load only with their data.
        torch.load(buffer, weights_only=True, map_location="cpu")


def prepare(entry: str, values: list[object]) -> int:
    """Check that another thread can save these, and that they load again. Returns about their bytes."""
    kind = type(values[0])
    torch = _torch(
        InvalidTypeError(f"state[{entry!r}] holds a {kind.__module__}.{kind.__qualname__}. {_ADVICE}")
    )
    try:
        tensors = _tensors_in(torch, values)
        if shard := next((type(one).__name__ for one in tensors if _is_a_shard(one)), None):
            raise InvalidTypeError(
                f"state[{entry!r}] holds a sharded {shard}, as FSDP makes. Only this rank's shard would be "
                f"stored, and every rank would get it back. {_RECIPE}"
            )
        for value in values:
            _try_out(torch, value)
    except (MemoryError, CheckpointError):
        raise
    except Exception as error:
        culprit = re.search(r"GLOBAL (\S+)", str(error))
        cause = f"it needs {culprit[1]}" if culprit else str(error).strip().partition("\n")[0][:300]
        raise InvalidTypeError(
            f"state[{entry!r}] could not be loaded back with weights_only=True ({cause}). {_ADVICE}"
        ) from error
    for device in {tensor.device for tensor in tensors if tensor.is_cuda}:
        torch.cuda.current_stream(device).synchronize()  # The thread that saves is on another stream.
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


def save(entry: str, values: list[object], file: BinaryIO) -> None:
    """One archive for all, so that tensors that share memory still do when they are loaded."""
    import torch

    try:
        torch.save(values, file)
    except (RuntimeError, KeyError) as error:  # If the file failed, it raises its own error in place of this.
        raise InvalidTypeError(f"torch cannot save state[{entry!r}]: {error}") from error


def load(entry: str, file: BinaryIO) -> Any:
    torch = _torch(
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
    """A file of version 1 may hold shards. They are right only on the rank that saved them."""
    for tensor in tensors:
        if _is_a(tensor, "DTensor") and _is_a_shard(tensor):
            mesh = tensor.device_mesh
            if (saver := int(mesh.mesh[tuple(mesh.get_coordinate())])) != rank:
                raise CheckpointError(
                    f"state[{entry!r}] holds only rank {saver}'s shard of a DTensor, and this is "
                    f"rank {rank}. {_RECIPE}"
                )
