"""Encodes one entry of the trainer's state as the body of its file, and decodes it again.

The body has three parts: the NumPy arrays, then whatever torch stores, then a pickle of the remaining plain
data, in which references stand for the objects of the first two parts. The pickle may name no function, and
no class but those in `_CLASSES`, so loading it runs no code. Arrays and tensors are streamed between their
own memory and the file, without a full copy.
"""

import pickle
import sys
from collections import OrderedDict
from typing import Any, BinaryIO

import numpy as np
from numpy.lib import format as npy

from rl_checkpoint.errors import InvalidTypeError
from rl_checkpoint.format import codec
from rl_checkpoint.store import state_torch
from rl_checkpoint.store.state_file import STATE, StateFileReader

_CLASSES = {(kind.__module__, kind.__name__): kind for kind in (OrderedDict, complex)}
_PLAIN = {type(None), bool, int, float, str, bytes, bytearray, list, tuple, dict, set, frozenset}
_PLAIN |= set(_CLASSES.values())
_PROTOCOL = 5


def _has_plain_dtype(value: np.ndarray[Any, Any] | np.generic) -> bool:
    """Returns whether .npy keeps this dtype without a pickle. It would turn a bfloat16 into raw bytes."""
    dtype = value.dtype
    # NumPy sets `isbuiltin` to 2 for a dtype that another library has defined.
    if dtype.hasobject or dtype.isbuiltin == 2 or dtype.metadata is not None:
        return False
    try:
        npy.dtype_to_descr(dtype)
    except ValueError:  # The dtype's fields overlap, or are out of order.
        return False
    return dtype.kind != "V" or dtype.itemsize > 0


class PreparedEntry(pickle.Pickler):
    """A state entry that is ready to be written, and is known to load again.

    Its plain data is pickled at once. Its arrays and tensors are only referred to, and are read by
    `write_body`. The constructor raises `InvalidTypeError` for a value that cannot be stored.
    """

    def __init__(self, entry: str, value: object) -> None:
        self._arrays: list[np.ndarray[Any, Any]] = []
        self._for_torch: list[object] = []
        self._references: dict[int, tuple[str, int]] = {}
        self._entry = entry
        self._unsupported_numpy = ""
        self._plain = _Pieces()
        super().__init__(self._plain, _PROTOCOL)
        try:
            self.dump(value)
        except RecursionError:
            raise InvalidTypeError(f"state[{entry!r}] is nested too deeply to be stored") from None
        self.clear_memo()
        self.header = {"arrays": len(self._arrays), "plain": sum(map(len, self._plain))}
        self.size = self.header["plain"] + sum(array.nbytes for array in self._arrays)
        """About how many bytes the body has."""
        if self._for_torch:
            try:
                self.size += state_torch.prepare(entry, self._for_torch)
            except InvalidTypeError as error:
                if not self._unsupported_numpy:
                    raise
                advice = "Only an array of a plain dtype, as `np.asarray` gives it, can be stored"
                raise InvalidTypeError(
                    f"state[{entry!r}] holds {self._unsupported_numpy}. {advice}"
                ) from error

    def persistent_id(self, value: Any) -> object:
        """Called by the pickler for each object. Returns a reference to replace it, or None to keep it."""
        kind = type(value)
        if kind in _PLAIN or (kind is type and value in _CLASSES.values()):
            return None
        if isinstance(value, np.generic) and _has_plain_dtype(value):
            array = np.asarray(value)
            return "scalar", npy.dtype_to_descr(array.dtype), array.tobytes()
        if id(value) not in self._references:
            is_array = kind in (np.ndarray, np.memmap) and _has_plain_dtype(value)
            if (
                not is_array
                and kind.__module__.startswith("numpy")
                and isinstance(value, np.ndarray | np.generic)
            ):
                self._unsupported_numpy = f"a {kind.__name__} of dtype {value.dtype}"
            held: list[Any] = self._arrays if is_array else self._for_torch
            self._references[id(value)] = ("array" if is_array else "torch", len(held))
            held.append(value)
        return self._references[id(value)]

    def write_body(self, file: BinaryIO) -> None:
        """Writes the three parts of the body."""
        for array in self._arrays:
            npy.write_array(file, array, allow_pickle=False)
        if self._for_torch:
            state_torch.save(self._entry, self._for_torch, file)
        file.writelines(self._plain)


class _Pieces(list[bytes]):
    """A file object that keeps the pieces written to it. A large `bytes` value is kept without a copy."""

    write = list.append


class _Unpickler(pickle.Unpickler):
    """Loads the plain data, and replaces each reference by its array or torch value."""

    def __init__(self, file: BinaryIO, referred: dict[str, list[Any]]) -> None:
        super().__init__(file)
        self._referred = referred

    def find_class(self, module: str, name: str) -> type:
        codec.require((module, name) in _CLASSES, f"it names {module}.{name}, which is not plain data")
        return _CLASSES[module, name]

    def persistent_load(self, reference: Any) -> Any:
        if reference[0] == "scalar":
            return np.frombuffer(bytearray(reference[2]), npy.descr_to_dtype(reference[1]))[0]
        return self._referred[reference[0]][reference[1]]


def load_entry(entry: str, opened: StateFileReader) -> Any:
    """Decodes the value of a state entry from its file."""
    if opened.version == 1:
        with opened.body(0, opened.body_bytes) as file:
            return state_torch.load(entry, file)
    with codec.decoding(STATE):
        count = codec.natural(opened.header["arrays"])
        plain_at = opened.body_bytes - codec.natural(opened.header["plain"])
        with opened.body(0, plain_at) as file:
            arrays = [
                npy.read_array(file, allow_pickle=False, max_header_size=sys.maxsize) for _ in range(count)
            ]
            torch_at = file.tell()
        with opened.body(torch_at, plain_at) as file:
            torch_values = state_torch.load(entry, file) if torch_at < plain_at else []
        with opened.body(plain_at, opened.body_bytes) as file:
            try:
                return _Unpickler(file, {"array": arrays, "torch": torch_values}).load()
            except (pickle.UnpicklingError, EOFError, AttributeError) as error:
                raise ValueError(error) from error
