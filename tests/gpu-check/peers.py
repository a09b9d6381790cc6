"""Times in PyTorch what entries of models/speed.tg and models/layer.tg do. Each argument is ENTRY:TYPE, and gets a line.

Like tg's, a timed call replays a graph and waits for it. A kernel that only memory limits has as its peer a copy that moves
as many bytes.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch

N, S, D, FFN, WIDTH = 8192, 4096, 4096, 14336, 128
# The N by N matrices that each reads and writes.
MOVED = {"add": 3, "transposed": 2, "row_softmax": 2, "norm": 2, "column_sums": 1}
MATMULS = {
    "matmul_square": (S, D, D),
    "matmul_up": (S, FFN, D),
    "matmul_down": (S, D, FFN),
    "matmul_decoding": (1, FFN, D),
}
functional = torch.nn.functional


def attend(q: Any, k: Any, v: Any) -> Any:
    return functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


def layer(x: Any, turn: Any, norms: Any, weights: list[Any]) -> Any:
    def rotate(heads: Any) -> Any:
        low, high = heads.chunk(2, -1)
        return torch.cat([low * turn[0] - high * turn[1], high * turn[0] + low * turn[1]], -1)

    *projections, mix, gate, up, down = weights
    n = functional.rms_norm(x, [D], norms[0], 1e-5)
    q, k, v = ((n @ weight.T).view(1, S, -1, WIDTH).transpose(1, 2) for weight in projections)
    h = x + attend(rotate(q), rotate(k), v).transpose(1, 2).reshape(S, D) @ mix.T
    n = functional.rms_norm(h, [D], norms[1], 1e-5)
    return h + (functional.silu(n @ gate.T) * (n @ up.T)) @ down.T


def peer(entry: str, dtype: Any, device: str) -> tuple[str, Callable[[], Any]]:
    def random(*shape: int) -> Any:
        return torch.randn(shape, dtype=dtype, device=device) / shape[-1] ** 0.5

    if entry in MOVED:
        source, to = (random(MOVED[entry] * N // 2, N) for _ in range(2))
        return "a copy", lambda: to.copy_(source)
    if entry == "attend":
        q, k, v = (random(1, D // WIDTH // share, S, WIDTH) for share in (1, 4, 4))
        return "PyTorch", lambda: attend(q, k, v)
    if entry == "whole":
        shapes = [(D, D), (D // 4, D), (D // 4, D), (D, D), (FFN, D), (FFN, D), (D, FFN)]
        arguments = random(S, D), random(2, S, WIDTH // 2), random(2, D), [random(*shape) for shape in shapes]
        compiled = torch.compile(layer)
        return "torch.compile", lambda: compiled(*arguments)
    if entry == "matmul":
        a, b = random(N, N), random(N, N)
    else:
        rows, columns, depth = MATMULS[entry]
        a, b = random(rows, depth), random(columns, depth).T
    return "cuBLAS", lambda: a @ b


def median_time(call: Callable[[], Any]) -> float:
    for _ in range(3):
        call()
    graph, times = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        call()
    for _ in range(21):
        start = time.perf_counter()
        graph.replay()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def main() -> None:
    for work in sys.argv[1:]:
        entry, dtype = work.split(":")
        name, call = peer(entry, {"f32": torch.float32, "bf16": torch.bfloat16}[dtype], "cuda")
        print(json.dumps({"work": work, "peer": name, "time_s": median_time(call)}), flush=True)


if __name__ == "__main__":
    main()
