"""Single operations: matmuls beside OpenBLAS, and others beside PyTorch, XLA and NumPy."""

from collections.abc import Callable
from functools import partial

import jax
import numpy as np
import torch
from contest import WORK, Array, Contest, Contestant, own, peer

MATMULS = [
    (2048, 2048, 2048),
    (512, 512, 512),
    (128, 128, 128),
    (16, 4096, 4096),
    (4096, 16, 4096),
    (4096, 4096, 64),
    (64, 64, 65536),
    (1, 4096, 4096),
    (1000, 999, 1001),
    (333, 77, 1531),
]
ROWS = (4096, 1024)


def normal(*shape: int) -> Array:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def of_inputs(name: str, formula: str, inputs: dict[str, Array]) -> Contestant:
    """All operands are inputs, so nothing can be prepared ahead."""
    source, data = WORK / f"{name}.tg", WORK / f"{name}.npz"
    ports = ", ".join(f"{port}: f32{list(array.shape)}" for port, array in inputs.items())
    source.write_text(f"entry main({ports}) {{ output y = {formula}; }}\n")
    np.savez(data, allow_pickle=False, **inputs)
    return own(name, [source], ["--inputs", data], 1)[0]


def matmul(name: str, m: int, n: int, k: int) -> Contest:
    a, b, c = normal(m, k), normal(k, n) + 0.5, np.empty((m, n), np.float32)
    assert "openblas" in np.show_config("dicts")["Build Dependencies"]["blas"]["name"], "NumPy has another BLAS"
    contestants = [peer("OpenBLAS", lambda: np.matmul(a, b, out=c)), of_inputs(name, "a @ b", {"a": a, "b": b})]
    return Contest(name, contestants, *(("flops", 2 * m * n * k) if m > 1 else ("bytes", b.nbytes)))


def by_rows(
    name: str, formula: str, inputs: dict[str, Array], eager: Callable[..., object], traced: Callable[..., object]
) -> Contest:
    tensors, arrays = [torch.from_numpy(x) for x in inputs.values()], [jax.device_put(x) for x in inputs.values()]
    compiled = jax.jit(traced)
    peers = [peer("PyTorch", lambda: eager(*tensors)), peer("XLA", lambda: compiled(*arrays).block_until_ready())]
    return Contest(name, [*peers, of_inputs(name, formula, inputs)], "bytes", 2 * inputs["x"].nbytes)


def softmax() -> Contest:
    return by_rows(
        "softmax",
        "softmax(0.125 * x + bias, axis: 1)",
        {"x": normal(*ROWS), "bias": normal(ROWS[1])},
        lambda x, bias: torch.softmax(torch.add(bias, x, alpha=0.125), 1),
        lambda x, bias: jax.nn.softmax(0.125 * x + bias, 1),
    )


def layer_norm() -> Contest:
    return by_rows(
        "layer-norm",
        "layer_norm(x, weight, bias)",
        {"x": normal(*ROWS), "weight": normal(ROWS[1]), "bias": normal(ROWS[1]) / 2},
        lambda x, weight, bias: torch.nn.functional.layer_norm(x, ROWS[1:], weight, bias),
        lambda x, weight, bias: jax.nn.standardize(x, 1) * weight + bias,
    )


def sort(name: str, *shape: int) -> Contest:
    x = normal(*shape)
    tensor = torch.from_numpy(x)
    peers = [
        peer("NumPy", lambda: np.argsort(x, kind="stable")),
        peer("PyTorch", lambda: torch.argsort(tensor, stable=True)),
    ]
    return Contest(name, [*peers, of_inputs(name, "argsort(x)", {"x": x})], "bytes", 2 * x.nbytes)


def transposed_convolution() -> Contest:
    inputs = {"x": normal(2, 256, 32, 32), "w": normal(256, 128, 4, 4)}
    x, w = map(torch.from_numpy, inputs.values())
    contestants = [
        peer("PyTorch", lambda: torch.nn.functional.conv_transpose2d(x, w, stride=2, padding=1)),
        of_inputs("conv-transpose", "conv_transpose(x, w, stride: 2, pad: 1)", inputs),
    ]
    return Contest("conv-transpose", contestants, "flops", 2 * x.numel() * w[0].numel())


NAMED = {f"matmul-{m}x{n}x{k}": (m, n, k) for m, n, k in MATMULS}
CONTESTS: dict[str, Callable[[], Contest]] = {name: partial(matmul, name, *sizes) for name, sizes in NAMED.items()}
CONTESTS |= {"softmax": softmax, "layer-norm": layer_norm, "conv-transpose": transposed_convolution}
SORTS = {"sort-long": (151936,), "sort-rows": (1024, 256)}
CONTESTS |= {name: partial(sort, name, *shape) for name, shape in SORTS.items()}
