"""`torch.compile(module, backend="tg", options={...})`, whose options are those of `tg.compile`.

Dynamo passes a graph its parameters as arguments. Without gradients they become params again, so that they stay on the
devices. With gradients they are inputs of two plans, of which the backward one computes the forward pass again.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from .._native import Error
from .inference import CompiledModule
from .program import Program, modes, new_seed
from .trace import Arguments, Trace


def interpret(graph: fx.GraphModule, inputs: Sequence[Any]) -> Any:
    """Calls a graph so that an export keeps its lines."""
    with fx.traceback.preserve_node_meta():
        return fx.Interpreter(graph).run(*inputs)


class Inference:
    def __init__(self, graph: fx.GraphModule, example: Sequence[Any], options: Mapping[str, Any]) -> None:
        names = [node.name for node in graph.graph.find_nodes(op="placeholder")]
        self.params = {at: names[at] for at, value in enumerate(example) if isinstance(value, torch.nn.Parameter)}
        self.holder = torch.nn.ModuleDict({"graph": graph})

        def call(holder: torch.nn.Module, *others: Any) -> Any:
            remaining = iter(others)
            inputs = [getattr(holder, name) if at in self.params else next(remaining) for at, name in enumerate(names)]
            return interpret(graph, inputs)

        self.compiled = CompiledModule(self.holder, options, call)

    def __call__(self, inputs: Sequence[Any]) -> Any:
        self.holder._parameters.update({name: inputs[at] for at, name in self.params.items()})
        return self.compiled(*[value for at, value in enumerate(inputs) if at not in self.params])


class BothPasses:
    def __init__(self, graph: fx.GraphModule, arguments: Arguments, options: Mapping[str, Any]) -> None:
        if any(param.requires_grad for param in graph.parameters()):
            raise Error("Dynamo has left parameters inside its graph, whose gradients are not supported")
        trace = Trace(graph, lambda _, *inputs: interpret(graph, inputs), arguments, is_differentiated=True)
        self.differentiable = [at for at, has_gradient in enumerate(trace.requires_grad) if has_gradient]
        wanted = [name for name, each in zip(trace.input_names, arguments.tensors, strict=True) if each.requires_grad]
        goal = {"gradients": {"outputs": [trace.output_names[at] for at in self.differentiable], "inputs": wanted}}
        self.forward = Program(trace, arguments.tensors, "outputs", options)
        self.forward.load({})
        self.backward = Program(trace, arguments.tensors, goal, options) if self.differentiable else None
        if self.backward:
            self.backward.load({})


class Differentiated(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, passes: BothPasses, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        program = passes.forward
        context.passes = passes
        context.seed = new_seed() if program.is_random else None
        results = program.run(inputs, context.seed)
        are_written = [f"{name}.updated" in program.output_names for name in program.input_names]
        context.save_for_backward(
            *[each.clone() if is_written else each for each, is_written in zip(inputs, are_written, strict=True)]
        )
        outputs = program.deliver(inputs, results)
        context.mark_non_differentiable(*[each for at, each in enumerate(outputs) if at not in passes.differentiable])
        return tuple(outputs)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, *of_outputs: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        program = context.passes.backward
        inputs = context.saved_tensors
        results = program.run([*inputs, *[of_outputs[at] for at in context.passes.differentiable]], context.seed)
        found = dict(zip(program.output_names, results, strict=True))
        gradients = [found.get(f"{name}.grad") for name in program.trace.input_names]
        return None, *[
            None if each is None else each.to(own.device) for each, own in zip(gradients, inputs, strict=True)
        ]


def backend(
    graph: fx.GraphModule, example: Sequence[Any], options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    settings = options or {}
    inference = Inference(graph, example, settings)
    training: dict[Hashable, BothPasses] = {}

    def call(*inputs: Any) -> Any:
        if not torch.is_grad_enabled() or not any(getattr(value, "requires_grad", False) for value in inputs):
            return inference(inputs)
        arguments = Arguments(inputs, None)
        key = arguments.skeleton, modes([])
        if key not in training:
            training[key] = BothPasses(graph, arguments, settings)
        passes = training[key]
        passes.forward.check(arguments.tensors)
        return passes.forward.trace.rebuild(Differentiated.apply(passes, *arguments.tensors))

    return call
