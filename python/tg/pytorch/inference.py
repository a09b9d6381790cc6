"""What `tg.compile` gives."""

import threading
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch

from .._model import Plan
from .._native import Error
from .program import Program, modes
from .trace import Arguments, Trace, require_module

# Each holds its own copy of the weights.
MAX_LOADED_PLANS = 4


class CompiledModule:
    """Returns what its module does. A new shape, constant argument or mode of the module compiles a new plan."""

    def __init__(
        self, module: torch.nn.Module, options: Mapping[str, Any], function: Callable[..., Any] | None = None
    ) -> None:
        require_module(module)
        self.module = module
        self._function = function
        self._options = options
        self._list_submodules()
        self._programs: dict[Hashable, Program] = {}
        # The one that was used last is last.
        self._loaded: list[Program] = []
        self._lock = threading.Lock()

    @property
    def plan(self) -> Plan:
        """That of the latest call. It is searched for again, since the cache keeps no report."""
        return self._loaded[-1].plan()

    def prepare(self, args: tuple[Any, ...], kwargs: Mapping[str, Any] | None = None) -> None:
        """Compiles for such a call, and runs nothing."""
        with self._lock:
            self._program(Arguments(args, kwargs))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        arguments = Arguments(args, kwargs)
        with self._lock:
            program = self._program(arguments)
            try:
                outputs = program.run(arguments.tensors)
            except Error:
                # The module still has its buffers as they were, whatever became of the devices' copies.
                if program.written or program.is_random:
                    program.session = None
                raise
            if program.written:
                self._write_buffers(program)
        return program.trace.rebuild(program.deliver(arguments.tensors, outputs))

    def _list_submodules(self) -> None:
        self._submodules = list(self.module.modules())
        self._children = [module._modules for module in self._submodules if module._modules]
        self._known_children = [dict(children) for children in self._children]

    def _program(self, arguments: Arguments) -> Program:
        """The one for this call, loaded with the module's present weights."""
        if self._children != self._known_children:
            self._list_submodules()
            self._programs.clear()
        key = arguments.skeleton, modes(self._submodules)
        program = self._programs.get(key)
        changed = program.tensors.changed() if program else {}
        if program is None or changed and not can_store(changed, program):
            trace = Trace(self.module, self._function, arguments, is_differentiated=False)
            program = self._programs[key] = Program(trace, arguments.tensors, "outputs", self._options)
        program.check(arguments.tensors)
        if not self._loaded or self._loaded[-1] is not program:
            others = [other for other in self._loaded if other is not program]
            for other in others[: 1 - MAX_LOADED_PLANS]:
                other.session = None
            self._loaded = [*others[1 - MAX_LOADED_PLANS :], program]
        if program.session is None:
            program.load({})
        elif changed:
            program.store(changed)
            program.tensors.accept()
        return program

    @staticmethod
    def _write_buffers(program: Program) -> None:
        tensors = program.tensors.by_name()
        with torch.no_grad():
            for name in program.written:
                tensors[name].copy_(program.fetch(name))
        program.tensors.accept()


def can_store(changed: Mapping[str, torch.Tensor | None], program: Program) -> bool:
    """Whether the tensors still have their types and their ties."""
    known = dict(zip(program.tensors.names, program.tensors.aliases, strict=True))
    now = program.tensors.by_name()
    return all(now.get(name) is now.get(first) for name, first in program.trace.ties.items()) and all(
        tensor is not None and (tensor.dtype, tensor.shape) == (known[name].dtype, known[name].shape)
        for name, tensor in changed.items()
    )
