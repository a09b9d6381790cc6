"""Takes the tensors out of arguments and results, and puts others in their places."""

import enum
import io
import pickle
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from .._native import Error

CONSTANTS = (bool, int, float, str, bytes, type(None), torch.dtype, torch.device, enum.Enum)


def skeleton(value: Any, tensors: list[torch.Tensor]) -> Any:
    """All of an argument that a plan depends on, but for element types. Its tensors are appended to `tensors`."""
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        return value.shape
    if isinstance(value, tuple | list):
        return type(value), None, tuple([skeleton(item, tensors) for item in value])
    if isinstance(value, CONSTANTS):
        return type(value), value
    if isinstance(value, dict | Mapping):
        return type(value), tuple(value), tuple([skeleton(item, tensors) for item in value.values()])
    raise Error(
        f"an argument is a {type(value).__name__}; only tensors, constants and lists and dicts of those are supported"
    )


def filled(bones: Any, tensors: Iterator[torch.Tensor]) -> Any:
    """The inverse of `skeleton`."""
    if isinstance(bones, torch.Size):
        return next(tensors)
    if len(bones) == 2:
        return bones[1]
    kind, keys, children = bones
    items = [filled(child, tensors) for child in children]
    if keys is not None:
        return kind(dict(zip(keys, items, strict=True)))
    return kind(*items) if hasattr(kind, "_fields") else kind(items)


def tensor_paths(value: Any, path: str) -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors in lists and dicts, with their dotted names."""
    if isinstance(value, torch.Tensor):
        yield path, value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from tensor_paths(item, f"{path}.{key}" if path else str(key))
    elif isinstance(value, tuple | list):
        for position, item in enumerate(value):
            yield from tensor_paths(item, f"{path}.{position}")


def take_apart(result: Any) -> tuple[list[torch.Tensor], Callable[[Sequence[torch.Tensor]], Any]]:
    """The tensors of any result, such as a model's cache of keys and values; and what makes it anew around others."""
    if isinstance(result, torch.Tensor):
        return [result], lambda given: given[0]
    if type(result) is tuple and all(isinstance(item, torch.Tensor) for item in result):
        return list(result), tuple
    tensors: list[torch.Tensor] = []
    shared: list[object] = []

    class Packer(pickle.Pickler):
        def persistent_id(self, value: Any) -> int | None:
            """The position of a tensor, or the complement of that of something to keep as it is."""
            if isinstance(value, torch.Tensor):
                if all(value is not known for known in tensors):
                    tensors.append(value)
                return next(position for position, known in enumerate(tensors) if value is known)
            if isinstance(value, type | types.FunctionType | torch.nn.Module):
                shared.append(value)
                return ~(len(shared) - 1)
            return None

    packed = io.BytesIO()
    try:
        Packer(packed).dump(result)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise Error(f"the result has a part that cannot be made again: {error}") from None

    def rebuild(given: Sequence[torch.Tensor]) -> Any:
        return Unpacker(packed.getvalue(), given, shared).load()

    return tensors, rebuild


class Unpacker(pickle.Unpickler):
    def __init__(self, packed: bytes, tensors: Sequence[torch.Tensor], shared: list[object]) -> None:
        super().__init__(io.BytesIO(packed))
        self.tensors = tensors
        self.shared = shared

    def persistent_load(self, position: int) -> object:
        return self.tensors[position] if position >= 0 else self.shared[~position]
