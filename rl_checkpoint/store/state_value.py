"""One entry of the state, as the body of its file: NumPy's arrays, then what torch stores, then the rest.

The rest is a pickle of plain data, in which references stand for the other two. It can name no
function, and no class but those of `_CLASSES`, so loading it runs nothing. Arrays and tensors go
straight between their own memory and the file.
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
from rl_checkpoint.store.state_file import STATE, Opened

_CLASSES = {(kind.__module__, kind.__name__): kind for kind in (OrderedDict, complex)}
_PLAIN = {type(None), bool, int, float, str, bytes, bytearray, list, tuple, dict, set, frozenset}
_PLAIN |= set(_CLASSES.values())
_PROTOCOL = 5


def _has_plain_dtype(value: np.ndarray[Any, Any] | np.generic) -> bool:
    """Whether the .npy format keeps this dtype without a pickle. It would turn a bfloat16 into raw bytes."""
    dtype = value.dtype
    if dtype.hasobject or dtype.isbuiltin == 2 or dtype.metadata is not None:
        return False
    try:
        npy.dtype_to_descr(dtype)
    except ValueError:  # Its fields overlap, or are out of order.
        return False
    return dtype.kind != "V" or dtype.itemsize > 0


class Frozen(pickle.Pickler):
    """An entry that is known to load again. It refers to the entry's arrays and tensors, and copies none."""

    def __init__(self, entry: str, value: object) -> None:
        self._arrays: list[np.ndarray[Any, Any]] = []
        self._for_torch: list[object] = []
        self._references: dict[int, tuple[str, int]] = {}
        self._entry, self._odd_numpy = entry, ""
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
                if not self._odd_numpy:
                    raise
                advice = "Only an array of a plain dtype, as `np.asarray` gives it, can be stored"
                raise InvalidTypeError(f"state[{entry!r}] holds {self._odd_numpy}. {advice}") from error

    def persistent_id(self, value: Any) -> object:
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
                self._odd_numpy = f"a {kind.__name__} of dtype {value.dtype}"
            held: list[Any] = self._arrays if is_array else self._for_torch
            self._references[id(value)] = ("array" if is_array else "torch", len(held))
            held.append(value)
        return self._references[id(value)]

    def write_body(self, file: BinaryIO) -> None:
        for array in self._arrays:
            npy.write_array(file, array, allow_pickle=False)
        if self._for_torch:
            state_torch.save(self._entry, self._for_torch, file)
        file.writelines(self._plain)


class _Pieces(list[bytes]):
    """A file that keeps what it is given. A pickler hands over a large `bytes` itself, with no copy."""

    write = list.append


class _Unpickler(pickle.Unpickler):
    """Loads plain data, and fills in the references."""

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


def thaw(entry: str, opened: Opened) -> Any:
    if opened.version == 1:
        with opened.body(0, opened.body_bytes) as file:
            return state_torch.load(entry, file)
    with codec.decoding(STATE):
        count, plain_at = (
            codec.natural(opened.header["arrays"]),
            opened.body_bytes - codec.natural(opened.header["plain"]),
        )
        with opened.body(0, plain_at) as file:
            arrays = [
                npy.read_array(file, allow_pickle=False, max_header_size=sys.maxsize) for _ in range(count)
            ]
            torch_at = file.tell()
        with opened.body(torch_at, plain_at) as file:
            of_torch = state_torch.load(entry, file) if torch_at < plain_at else []
        with opened.body(plain_at, opened.body_bytes) as file:
            try:
                return _Unpickler(file, {"array": arrays, "torch": of_torch}).load()
            except (pickle.UnpicklingError, EOFError, AttributeError) as error:
                raise ValueError(error) from error
