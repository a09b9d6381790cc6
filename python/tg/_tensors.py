"""Tensors on their way in and out. None is copied if it is contiguous and in the host's memory."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from . import _native
from ._dlpack import from_dlpack
from ._native import Error

if TYPE_CHECKING:
    import torch

# NumPy and PyTorch have the same names for them.
ELEMENT_TYPES = {
    "float64": "f64",
    "float32": "f32",
    "float16": "f16",
    "bfloat16": "bf16",
    "int64": "i64",
    "int32": "i32",
    "int8": "i8",
    "uint8": "u8",
    "bool": "bool",
}
NUMPY_TYPES = {own: np.dtype(name) for name, own in ELEMENT_TYPES.items()}
OF_NUMPY = {dtype: own for own, dtype in NUMPY_TYPES.items()}


class HostTensor(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    memory: tuple[int, int]
    # What keeps the memory alive.
    owner: Any


def is_torch(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def on_host(name: str, value: Any) -> HostTensor:
    if is_torch(value):
        if value.is_meta:
            raise Error(f'"{name}" is on the meta device, so it has no elements')
        if value.layout is not sys.modules["torch"].strided:
            raise Error(f'"{name}" has the layout {value.layout}, which is not supported')
        tensor = value.cpu().resolve_neg().contiguous()
        dtype = str(tensor.dtype).removeprefix("torch.")
        return HostTensor(
            ELEMENT_TYPES.get(dtype, dtype), tuple(tensor.shape), (tensor.data_ptr(), tensor.nbytes), tensor
        )
    try:
        if not isinstance(value, np.ndarray | np.generic):
            value = from_dlpack(value) if hasattr(value, "__dlpack__") else memoryview(value)
    except (TypeError, BufferError) as error:
        raise Error(f'"{name}" is a {type(value).__name__}, which cannot be read as a tensor: {error}') from None
    array = np.asarray(value, order="C")
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    return HostTensor(
        OF_NUMPY.get(array.dtype) or array.dtype.name, array.shape, (array.ctypes.data, array.nbytes), array
    )


def from_numbers(name: str, numbers: Any, dtype: str) -> NDArray[Any]:
    """Python's numbers, or lists of them, take the type that is needed. Only floats may be rounded."""
    exact = np.asarray(numbers)
    array = exact.astype(NUMPY_TYPES[dtype])
    if "f" not in dtype and not np.array_equal(exact, array):
        raise Error(f'"{name}" has numbers that are not {dtype}')
    return array


class GivenTensors:
    """Named tensors as the native part takes them. Their memory lives as long as this does."""

    def __init__(self, tensors: Mapping[str, Any]) -> None:
        self.held = {name: on_host(name, tensor) for name, tensor in tensors.items()}
        self.addresses = {name: (tensor.dtype, tensor.shape, tensor.memory) for name, tensor in self.held.items()}


def to_numpy(result: _native.Array) -> NDArray[Any]:
    array = np.asarray(result)
    return array.view(ml_dtypes.bfloat16) if result.is_bf16 else array


def to_torch(result: _native.Array) -> torch.Tensor:
    torch = sys.modules["torch"]
    tensor = torch.from_numpy(np.asarray(result))
    return tensor.view(torch.bfloat16) if result.is_bf16 else tensor
