"""Exports one call of a module, or of a function of it."""

import inspect
import json
import traceback
import types
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from .. import _native
from .._flags import flags
from .._native import Error
from .serialise import PACKAGES, serialise, user_name
from .structure import filled, skeleton, take_apart, tensor_paths


class Arguments:
    """Those of one call, as their tensors and all the rest."""

    def __init__(self, args: tuple[Any, ...], kwargs: Mapping[str, Any] | None) -> None:
        if not isinstance(args, tuple):
            raise Error(f"the example arguments must be a tuple, such as (x,), but are a {type(args).__name__}")
        self.tensors: list[torch.Tensor] = []
        positional = skeleton(args, self.tensors)
        self.skeleton = positional, skeleton(dict(sorted(kwargs.items())), self.tensors) if kwargs else None

    def around(self, tensors: Sequence[torch.Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        positional, keywords = self.skeleton
        remaining = iter(tensors)
        return filled(positional, remaining), filled(keywords, remaining) if keywords else {}

    def names(self, function: Callable[..., Any], skipped: int) -> list[str]:
        """One for each tensor, after the parameters of `function` but for the first `skipped`."""
        args, kwargs = self.around(self.tensors)
        parameters = inspect.signature(function).parameters.values()
        labels = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD][skipped:]
        labels += [f"input_{position}" for position in range(len(labels), len(args))]
        return [name for name, _ in tensor_paths({**dict(zip(labels, args, strict=False)), **kwargs}, "")]


def require_module(module: object) -> None:
    if not isinstance(module, torch.nn.Module):
        raise Error(f"a torch.nn.Module is needed, and not a {type(module).__name__}")


def as_forward(function: Callable[..., Any]) -> Callable[..., Any]:
    """PyTorch records lines only in functions that are called `forward`."""
    if not isinstance(function, types.FunctionType):
        return function
    code = function.__code__.replace(co_name="forward")
    renamed = types.FunctionType(code, function.__globals__, None, function.__defaults__, function.__closure__)
    renamed.__kwdefaults__ = function.__kwdefaults__
    return renamed


def refuse_custom_gradients(tensors: Sequence[torch.Tensor]) -> None:
    """An export has only the forward pass of an autograd function, so its gradient would be another."""
    pending = [tensor.grad_fn for tensor in tensors]
    seen = set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            # An operator that a library has registered stays whole, and the importer knows or refuses it.
            if isinstance(node, torch.autograd.function.BackwardCFunction) and "GeneratedBackward" not in node.name():
                name = node.name().removesuffix("Backward")
                raise Error(f"{name} is a torch.autograd.Function or a hook, whose own gradient is not supported")
            pending += [before for before, _ in node.next_functions]


class Wrapper(torch.nn.Module):
    def __init__(self, module: torch.nn.Module, call: Callable[..., Any]) -> None:
        super().__init__()
        self.module = module
        self.call = call

    def forward(self, *tensors: torch.Tensor) -> Any:
        return self.call(tensors)


class Trace:
    """The program of `function(module, *args, **kwargs)`, or of the module itself."""

    def __init__(
        self,
        module: torch.nn.Module,
        function: Callable[..., Any] | None,
        arguments: Arguments,
        is_differentiated: bool,
    ) -> None:
        require_module(module)
        self.module = module
        self.input_names = arguments.names(function or module.forward, 1 if function else 0)

        def call(tensors: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
            args, kwargs = arguments.around(tensors)
            result = as_forward(function)(module, *args, **kwargs) if function else module(*args, **kwargs)
            outputs = self.record(result)
            if is_differentiated:
                refuse_custom_gradients(outputs)
            return tuple(outputs)

        # A tensor that the example has twice, as ids and labels may be, must still be two inputs.
        examples = [tensor.detach() for tensor in arguments.tensors]
        for example, tensor in zip(examples, arguments.tensors, strict=True):
            example.requires_grad = is_differentiated and tensor.requires_grad
        with torch.set_grad_enabled(is_differentiated), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The tensor attributes .*_flat_weights")
            program = export(Wrapper(module, call), tuple(examples))
        self.program = json.dumps(serialise(program, self.input_names))
        self.constants = {user_name(name): value for name, value in program.constants.items()}

        first_names: dict[int, str] = {}
        named = [*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)]
        self.ties = {name: first for name, each in named if (first := first_names.setdefault(id(each), name)) != name}

    def record(self, result: Any) -> list[torch.Tensor]:
        outputs, self.rebuild = take_apart(result)
        paths = list(tensor_paths(result, "" if isinstance(result, Mapping) else "output"))
        names = {id(tensor): name for name, tensor in reversed(paths)}
        self.output_names = [names.pop(id(tensor), f"output_{at}") for at, tensor in enumerate(outputs)]
        self.output_devices = [tensor.device for tensor in outputs]
        self.requires_grad = [tensor.requires_grad for tensor in outputs]
        return outputs

    def model(self, goal: Any, options: Mapping[str, Any]) -> _native.Model:
        """`goal` is the JSON of the importer's `Goal`."""
        settings = json.dumps({"ties": self.ties, "output_names": self.output_names, "goal": goal})
        return _native.Model.from_program(type(self.module).__name__, self.program, settings, flags(options))


def export(wrapper: Wrapper, examples: tuple[torch.Tensor, ...]) -> torch.export.ExportedProgram:
    try:
        return torch.export.export(wrapper, examples, strict=False)
    except GuardOnDataDependentSymNode as error:
        frames = [
            frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(PACKAGES)
        ]
        line = f"{frames[-1].filename}:{frames[-1].lineno}: " if frames else ""
        raise Error(f"{line}a branch or a shape depends on data, which is not supported") from error
