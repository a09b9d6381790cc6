"""Writes an exported graph in the JSON of a `.pt2` file. PyTorch's own writer would copy every weight too."""

import math
import operator
import os
from collections.abc import Mapping
from typing import Any, TypeAlias

import torch
from torch import fx

Json: TypeAlias = dict[str, Any]

SCHEMA_VERSION = 8
STRIDED = 7
ELEMENT_TYPES = {
    torch.uint8: 1,
    torch.int8: 2,
    torch.int16: 3,
    torch.int32: 4,
    torch.int64: 5,
    torch.float16: 6,
    torch.float32: 7,
    torch.float64: 8,
    torch.complex64: 10,
    torch.complex128: 11,
    torch.bool: 12,
    torch.bfloat16: 13,
    torch.uint16: 28,
    torch.float8_e4m3fn: 29,
    torch.float8_e5m2: 30,
    torch.uint32: 34,
    torch.uint64: 35,
}
# Example inputs fix every other size.
DEPENDS_ON_DATA = {"as_expr": {"expr_str": "Symbol('u')", "hint": None}}
# The attribute under which the exported wrapper holds the user's module.
ROOT = "module"
PACKAGES = tuple(os.path.dirname(path) + os.sep for path in (__file__, torch.__file__))


def user_name(path: str) -> str:
    return "" if path == ROOT else path.removeprefix(ROOT + ".")


def size(number: Any) -> Json:
    return {"as_int": number} if isinstance(number, int) else DEPENDS_ON_DATA


def tensor_meta(tensor: torch.Tensor) -> Json:
    is_strided = tensor.layout is torch.strided
    return {
        "dtype": ELEMENT_TYPES.get(tensor.dtype, 0),
        "sizes": [size(each) for each in tensor.shape],
        "strides": [size(each) for each in tensor.stride()] if is_strided else [],
        "storage_offset": size(tensor.storage_offset() if is_strided else 0),
        "layout": STRIDED if is_strided else 0,
        "device": {"type": tensor.device.type},
    }


def metadata(node: fx.Node) -> Json:
    frames = [line.strip() for line in (node.meta.get("stack_trace") or "").splitlines()]
    users = [line for line in frames if line.startswith('File "') and not line[len('File "') :].startswith(PACKAGES)]
    modules = list((node.meta.get("nn_module_stack") or {}).values())
    return {"stack_trace": "".join(users[-1:]), "nn_module_stack": f",{user_name(modules[-1][0])}," if modules else ""}


class GraphWriter:
    def __init__(self, module: fx.GraphModule, renamed: Mapping[str, str]) -> None:
        self.module = module
        self.renamed = renamed
        self.arguments: dict[fx.Node, Json] = {}
        self.tensor_values: Json = {}

    def declare(self, name: str, value: Any) -> Json:
        if isinstance(value, torch.Tensor):
            self.tensor_values[name] = tensor_meta(value)
            return {"as_tensor": {"name": name}}
        if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
            return {"as_name": name}
        if isinstance(value, list | tuple):
            return {"as_optional_tensors": [self.declare(f"{name}:{at}", item) for at, item in enumerate(value)]}
        return self.argument(value)

    def argument(self, value: Any) -> Json:
        if isinstance(value, fx.Node):
            return self.arguments[value]
        if isinstance(value, list | tuple):
            return {"as_optional_tensors": [self.argument(item) for item in value]}
        if isinstance(value, float):
            return {"as_float": value if math.isfinite(value) else str(value)}
        if isinstance(value, fx.GraphModule):
            return {"as_graph": {"graph": GraphWriter(value, {}).graph()}}
        kinds: dict[type, str] = {bool: "as_bool", int: "as_int", str: "as_string", type(None): "as_none"}
        return {kinds[type(value)]: value} if type(value) in kinds else {"as_other": str(value)}

    def call(self, node: fx.Node) -> Json:
        target = node.target
        schema = getattr(target, "_schema", None) if isinstance(target, torch._ops.OpOverload) else None
        if schema is not None:
            name = str(target)
            labels = [parameter.name for parameter in schema.arguments]
        else:
            is_higher_order = isinstance(target, torch._ops.HigherOrderOperator)
            name = ("higher_order." if is_higher_order else "") + getattr(target, "__name__", str(target))
            labels = [""] * len(node.args)
        given = [*zip(labels, node.args, strict=False), *node.kwargs.items()]
        inputs = [{"name": label, "arg": self.argument(value)} for label, value in given]
        self.arguments[node] = self.declare("%" + node.name, node.meta.get("val"))
        return {"target": name, "inputs": inputs, "outputs": [self.arguments[node]], "metadata": metadata(node)}

    def graph(self) -> Json:
        inputs, nodes, outputs = [], [], []
        for node in self.module.graph.nodes:
            if node.op == "placeholder":
                self.arguments[node] = self.declare(self.renamed.get(node.name, "%" + node.name), node.meta.get("val"))
                inputs.append(self.arguments[node])
            elif node.op == "get_attr":
                self.arguments[node] = self.argument(operator.attrgetter(node.target)(self.module))
            elif node.op == "output":
                results = node.args[0]
                outputs = [
                    self.argument(each) for each in (results if isinstance(results, list | tuple) else [results])
                ]
            elif node.target is operator.getitem:
                self.arguments[node] = self.arguments[node.args[0]]["as_optional_tensors"][node.args[1]]
            else:
                nodes.append(self.call(node))
        return {"inputs": inputs, "nodes": nodes, "outputs": outputs, "tensor_values": self.tensor_values}


def serialise(program: torch.export.ExportedProgram, input_names: list[str]) -> Json:
    signature = program.graph_signature
    renamed = dict(zip(signature.user_inputs, input_names, strict=True))
    inputs: list[Json] = []
    for spec in signature.input_specs:
        if spec.kind.name in ("PARAMETER", "BUFFER", "CONSTANT_TENSOR"):
            inputs.append({"parameter": {"parameter_name": user_name(spec.target)}})
        else:
            inputs.append({spec.kind.name.lower(): {}})
    outputs: list[Json] = []
    for spec in signature.output_specs:
        if spec.kind.name in ("PARAMETER_MUTATION", "BUFFER_MUTATION"):
            outputs.append({"buffer_mutation": {"buffer_name": user_name(spec.target)}})
        else:
            outputs.append({spec.kind.name.lower(): {"user_input_name": renamed.get(spec.target)}})
    graph = GraphWriter(program.graph_module, renamed).graph()
    return {
        "schema_version": {"major": SCHEMA_VERSION},
        "graph_module": {"graph": graph, "signature": {"input_specs": inputs, "output_specs": outputs}},
    }
