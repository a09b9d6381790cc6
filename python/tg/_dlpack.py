"""Reads a DLPack capsule as a NumPy array. NumPy's own reader refuses bf16."""

import ctypes
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

CPU = 1
BFLOAT = 4


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device", ctypes.c_int32 * 2),
        ("rank", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class BrainFloats:
    """Owns a capsule of bf16, whose destructor frees the tensor."""

    def __init__(self, capsule: Any) -> None:
        tensor = DLTensor.from_address(capsule_pointer(capsule, b"dltensor"))
        if (tensor.code, tensor.bits, tensor.lanes) != (BFLOAT, 16, 1):
            raise TypeError(f"DLPack's type {tensor.code} of {tensor.bits} bits is not supported")
        self.capsule = capsule
        self.__array_interface__ = {
            "version": 3,
            "typestr": "<u2",
            "shape": tuple(tensor.shape[: tensor.rank]),
            "strides": tuple(2 * step for step in tensor.strides[: tensor.rank]) if tensor.strides else None,
            "data": (tensor.data + tensor.byte_offset, True),
        }


def from_dlpack(value: Any) -> NDArray[Any]:
    if value.__dlpack_device__()[0] != CPU:
        return np.from_dlpack(value, device="cpu")
    try:
        return np.from_dlpack(value)
    except (BufferError, RuntimeError):
        floats: NDArray[Any] = np.asarray(BrainFloats(value.__dlpack__())).view(ml_dtypes.bfloat16)
        return floats
