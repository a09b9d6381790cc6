"""A traced call that is compiled, and loaded on its devices."""

import operator
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch

from .. import _cache, _native
from .._flags import flags
from .._model import Model, Plan
from .._native import Error
from .._tensors import GivenTensors, on_host, to_torch
from .trace import Trace
from .weights import ModuleTensors

MODEL_OPTIONS = ("mesh", "pin")
# The importer's name for the state that random numbers follow from.
SEED = "random.seed"
CPU = torch.device("cpu")

is_training = operator.attrgetter("training")


def modes(modules: Sequence[torch.nn.Module]) -> Hashable:
    """What else a trace depends on than its arguments."""
    kinds = [kind for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)]
    return bytes(map(is_training, modules)), *[(kind, torch.get_autocast_dtype(kind)) for kind in kinds]


def new_seed() -> torch.Tensor:
    """It comes from PyTorch's generator, so `torch.manual_seed` decides it."""
    return torch.randint(1 << 62, (), device=CPU)


class Program:
    def __init__(self, trace: Trace, examples: Sequence[torch.Tensor], goal: Any, options: Mapping[str, Any]) -> None:
        self.trace = trace
        self.input_kinds = [(tensor.dtype, tensor.device) for tensor in examples]
        self.search_options = dict(options)
        self.oversubscribe = self.search_options.pop("oversubscribe", False)
        self.model = trace.model(goal, {name: self.search_options.pop(name, None) for name in MODEL_OPTIONS})
        self.stored_names = {name for name, _, _ in self.model.storage()}
        self.tensors = ModuleTensors(trace, [*sorted(self.stored_names), *trace.ties])
        self.written = [name for name in self.model.written() if name != SEED]
        self.is_random = SEED in self.model.written()
        self.compiled = _cache.compiled_plan(self.model, flags(self.search_options))
        self.session: _native.Session | None = None

    def plan(self) -> Plan:
        own = {name: tensor for name, tensor in self.tensors.by_name().items() if name in self.stored_names}
        return Model(self.model, own).plan(**self.search_options)

    def load(self, preferred: Mapping[str, torch.Tensor]) -> None:
        """What is not among the `preferred` comes from the module."""
        weights = GivenTensors({**self.tensors.by_name(), **preferred})
        self.session = _native.Session.load(self.compiled, self.model, weights.addresses, [], {}, self.oversubscribe)
        self.tensors.accept()
        [(self.entry, inputs, outputs)] = self.session.entries()
        self.input_names = [name for name, _, _ in inputs]
        self.output_names = [name for name, _, _ in outputs]

    def loaded(self) -> _native.Session:
        assert self.session is not None
        return self.session

    def store(self, tensors: Mapping[str, torch.Tensor]) -> None:
        given = GivenTensors(tensors)
        self.loaded().store(given.addresses)

    def fetch(self, name: str) -> torch.Tensor:
        return to_torch(self.loaded().stored(name))

    def check(self, inputs: Sequence[torch.Tensor]) -> None:
        for name, tensor, (dtype, device) in zip(self.trace.input_names, inputs, self.input_kinds, strict=True):
            if tensor.dtype is not dtype:
                raise Error(f'"{name}" has the dtype {tensor.dtype}, but was compiled for {dtype}')
            if tensor.device != device:
                raise Error(f'"{name}" is on the device {tensor.device}, but was compiled for {device}')

    def run(self, inputs: Sequence[torch.Tensor], seed: torch.Tensor | None = None) -> list[torch.Tensor]:
        """Gives the entry's outputs, on the host."""
        if self.is_random:
            self.store({SEED: new_seed() if seed is None else seed})
        held = [
            tensor if tensor.is_cpu and tensor.is_contiguous() and not tensor.is_neg() else on_host(name, tensor).owner
            for name, tensor in zip(self.input_names, inputs, strict=True)
        ]
        results = self.loaded().call(self.entry, [(tensor.data_ptr(), tensor.nbytes) for tensor in held])
        return list(map(to_torch, results))

    def deliver(self, inputs: Sequence[torch.Tensor], outputs: list[torch.Tensor]) -> list[torch.Tensor]:
        """Writes the inputs that the module writes in place, and gives its own outputs where it would."""
        devices = self.trace.output_devices
        for position in range(len(devices), len(outputs)):
            name = self.output_names[position].removesuffix(".updated")
            with torch.no_grad():
                inputs[self.input_names.index(name)].copy_(outputs[position])
        return [
            tensor if device == CPU else tensor.to(device) for tensor, device in zip(outputs, devices, strict=False)
        ]
