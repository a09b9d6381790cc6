"""Writes a model for each use of ONNX Runtime's own operators, with what ONNX Runtime computes, and prints its name."""

import itertools
import sys
from pathlib import Path

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import save_file

generator = np.random.default_rng(0)
numbers = itertools.count()


def floats(*shape):
    return generator.standard_normal(shape).astype(np.float32)


def case(operator, inputs, outputs=("y",), domain="com.microsoft", **attributes):
    """An input of None is left out, and one of no dimensions is an initializer."""
    names = ["" if value is None else f"in{number}" for number, value in enumerate(inputs)]
    given = {name: value for name, value in zip(names, inputs) if name and value.ndim > 0}
    fixed = [numpy_helper.from_array(value, name) for name, value in zip(names, inputs) if name and value.ndim == 0]
    ports = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)
        for name, value in given.items()
    ]
    wanted = [name for name in outputs if name]
    results = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in wanted]
    node = helper.make_node(operator, names, outputs, domain=domain, **attributes)
    opsets = [helper.make_opsetid("", 20), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(
        helper.make_graph([node], "g", ports, results, fixed), opset_imports=opsets, ir_version=10
    )
    expected = onnxruntime.InferenceSession(model.SerializeToString()).run(wanted, given)
    path = Path(sys.argv[1]) / f"{operator}{next(numbers)}"
    path.with_suffix(".onnx").write_bytes(model.SerializeToString())
    save_file(given, path.with_suffix(".inputs.safetensors"))
    save_file(dict(zip(wanted, expected)), path.with_suffix(".expected.safetensors"))
    print(path.name)


x, row = floats(2, 3, 32), floats(32)
case("Gelu", [x])
case("BiasGelu", [x, row])
case("FastGelu", [x, row])
case("QuickGelu", [x], alpha=1.5)
case("SimplifiedLayerNormalization", [x, row], domain="", epsilon=0.1)
case("SkipLayerNormalization", [x, floats(2, 3, 32), row, floats(32), floats(32)], ["y", "", "", "sum"], epsilon=0.1)
case("SkipLayerNormalization", [x, floats(3, 32), row])
case("SkipSimplifiedLayerNormalization", [x, floats(2, 3, 32), row, floats(32)], ["y", "", "", "sum"], epsilon=0.1)

tables = [floats(12, 8), floats(12, 8)]
for interleaved in [0, 1]:
    case("RotaryEmbedding", [x, np.array([4]), *tables], interleaved=interleaved)
    positions = np.array([[1, 5, 2], [0, 9, 9]])
    case(
        "RotaryEmbedding",
        [floats(2, 2, 3, 32), positions, *tables],
        interleaved=interleaved,
        rotary_embedding_dim=16,
        num_heads=2,
    )

present = ["y", "keys", "values"]
keys, values = floats(2, 5, 32), floats(2, 5, 8)
for padding in [None, np.array([5, 2], np.int32), np.array([[1, 0, 1, 1, 0], [0, 0, 0, 1, 1]], np.int32)]:
    case("MultiHeadAttention", [x, keys, values, floats(72), padding, floats(1, 2, 3, 5)], num_heads=2, scale=0.3)
case("MultiHeadAttention", [x, floats(2, 2, 5, 16), floats(2, 2, 5, 16)], num_heads=2)
past = [floats(2, 2, 4, 16), floats(2, 2, 4, 16)]
case("MultiHeadAttention", [x, x + 1, x * x, None, None, None, *past], present, num_heads=2, unidirectional=1)

SETTINGS = [{}, {"local_window_size": 2, "softcap": 1.5}, {"smooth_softmax": 1, "scale": 0.4}]
SETTINGS += [{"do_rotary": 1}, {"do_rotary": 1, "rotary_interleaved": 1}]
for settings, (rows, count, before) in itertools.product(SETTINGS, [(2, 5, 0), (2, 1, 4), (1, 3, 4)]):
    new = [floats(rows, count, 64), floats(rows, count, 32), floats(rows, count, 32)]
    past = [floats(rows, 2, before, 16), floats(rows, 2, before, 16)] if before else [None, None]
    lengths = [np.full(rows, before + count - 1, np.int32), np.array(before + count, np.int32)]
    rotation = tables if "do_rotary" in settings else []
    case("GroupQueryAttention", [*new, *past, *lengths, *rotation], present, num_heads=4, kv_num_heads=2, **settings)

# Packed, with sinks, and with rows of unlike lengths in a cache that has room to spare.
past = [floats(2, 2, 9, 16), floats(2, 2, 9, 16)]
for cache in past:
    cache[0, :, 2:] = cache[1, :, 6:] = 0
lengths = [np.array([2, 6], np.int32), np.array(7, np.int32)]
inputs = [floats(2, 1, 128), None, None, *past, *lengths, *tables, None, None, floats(4)]
case("GroupQueryAttention", inputs, present, num_heads=4, kv_num_heads=2, do_rotary=1)

# A first prompt that starts at a later position, and tables that are wider than the part that turns.
new = [floats(1, 3, 64), floats(1, 3, 32), floats(1, 3, 32), None, None, np.array([2], np.int32), np.array(3, np.int32)]
case("GroupQueryAttention", [*new, *tables, np.array([[4, 5, 6]])], present, num_heads=4, kv_num_heads=2, do_rotary=1)
case("RotaryEmbedding", [x, np.array([1]), *tables], num_heads=2, rotary_embedding_dim=8)
