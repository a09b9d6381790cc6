"""A training step of transformer.tg on two devices, beside JAX on two host devices and PyTorch on all the cores."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from contest import WORK, Array, Contest, Contestant, own, peer
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from torch.nn import functional

B, S, LAYERS, D, HEADS, VOCAB = 8, 128, 4, 384, 6, 4096
BLOCK = {"ln_1": (D,), "qkv": (D, 3 * D), "out": (D, D), "ln_2": (D,), "up": (D, 4 * D), "down": (4 * D, D)}
SHAPES = {"tokens": (VOCAB, D), "positions": (S, D), "ln_f": (D,)}
SHAPES |= {f"blocks.{layer}.{name}": shape for layer in range(LAYERS) for name, shape in BLOCK.items()}
LR, BETAS, DECAY, EPS, NORM_EPS = 1e-3, (0.9, 0.999), 0.1, 1e-8, 1e-5
# The loss is compared after this many steps, so that it depends on the gradients and the updates.
CHECKED_STEPS = 4


def after_steps(name: str, step: Callable[[], float]) -> Contestant:
    for _ in range(CHECKED_STEPS - 1):
        step()
    return peer(name, step)


def in_pytorch(weights: dict[str, Array], ids: Array, labels: Array) -> Contestant:
    p = {name: torch.tensor(array, requires_grad=True) for name, array in weights.items()}
    optimizer = torch.optim.AdamW(p.values(), LR, BETAS, EPS, DECAY, fused=True)
    tokens, targets = torch.from_numpy(ids).long(), torch.from_numpy(labels).long().flatten()

    def norm(h: Any, name: str) -> Any:
        return functional.rms_norm(h, [D], p[name], NORM_EPS)

    def step() -> float:
        h = functional.embedding(tokens, p["tokens"]) + p["positions"]
        for at in (f"blocks.{layer}." for layer in range(LAYERS)):
            q, k, v = (norm(h, at + "ln_1") @ p[at + "qkv"]).view(B, S, 3, HEADS, -1).permute(2, 0, 3, 1, 4)
            mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
            h = h + mixed.transpose(1, 2).reshape(B, S, D) @ p[at + "out"]
            h = h + functional.gelu(norm(h, at + "ln_2") @ p[at + "up"], approximate="tanh") @ p[at + "down"]
        loss = functional.cross_entropy(functional.linear(norm(h, "ln_f"), p["tokens"]).view(-1, VOCAB), targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return float(loss.detach())

    return after_steps("PyTorch", step)


def in_jax(weights: dict[str, Array], ids: Array, labels: Array) -> Contestant:
    """The batch is sharded, and all else replicated."""

    def loss_of(p: Any, tokens: Any, targets: Any) -> Any:
        def norm(h: Any, name: str) -> Any:
            return h * jax.lax.rsqrt((h * h).mean(-1, keepdims=True) + NORM_EPS) * p[name]

        h = p["tokens"][tokens] + p["positions"]
        for at in (f"blocks.{layer}." for layer in range(LAYERS)):
            q, k, v = jnp.unstack((norm(h, at + "ln_1") @ p[at + "qkv"]).reshape(B, S, 3, HEADS, -1), axis=2)
            h = h + jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(B, S, D) @ p[at + "out"]
            h = h + jax.nn.gelu(norm(h, at + "ln_2") @ p[at + "up"]) @ p[at + "down"]
        scores = jax.nn.log_softmax(norm(h, "ln_f") @ p["tokens"].T)
        return -jnp.take_along_axis(scores, targets[..., None], -1).mean()

    def update(state: Any, tokens: Any, targets: Any) -> Any:
        p, m, v, count = state
        loss, g = jax.value_and_grad(loss_of)(p, tokens, targets)
        m = {name: BETAS[0] * m[name] + (1 - BETAS[0]) * g[name] for name in p}
        v = {name: BETAS[1] * v[name] + (1 - BETAS[1]) * g[name] ** 2 for name in p}
        first, second = (1 - beta ** (count + 1) for beta in BETAS)
        p = {n: p[n] * (1 - LR * DECAY) - LR * m[n] / first / (jnp.sqrt(v[n] / second) + EPS) for n in p}
        return (p, m, v, count + 1), loss

    mesh = Mesh(np.array(jax.devices()[:2]), ("data",))
    whole, by_batch = NamedSharding(mesh, PartitionSpec()), NamedSharding(mesh, PartitionSpec("data"))
    zeros = [{name: np.zeros_like(array) for name, array in weights.items()} for _ in BETAS]
    state = jax.device_put((weights, *zeros, np.float32(0)), whole)
    batch, compiled = jax.device_put((ids, labels), by_batch), jax.jit(update, donate_argnums=0, out_shardings=whole)

    def step() -> float:
        nonlocal state
        state, loss = jax.block_until_ready(compiled(state, *batch))
        return float(loss)

    return after_steps("JAX", step)


def contest() -> Contest:
    random = np.random.default_rng(0)
    weights = {
        name: 0.02 * random.standard_normal(shape, np.float32) + (len(shape) == 1) for name, shape in SHAPES.items()
    }
    ids, labels = random.integers(VOCAB, size=(2, B, S), dtype=np.int32)
    np.savez(WORK / "training-weights.npz", allow_pickle=False, **weights)
    np.savez(WORK / "training-batch.npz", ids=ids, labels=labels)
    data: list[object] = ["--weights", WORK / "training-weights.npz", "--inputs", WORK / "training-batch.npz"]
    model: list[object] = [Path(__file__).with_name("transformer.tg")]
    (whole, flops), (halved, _) = (own("training", model, data, devices, CHECKED_STEPS) for devices in (1, 2))
    peers = [in_pytorch(weights, ids, labels), in_jax(weights, ids, labels)]
    return Contest("training", [*peers, whole, halved], "flops", flops)


CONTESTS: dict[str, Callable[[], Contest]] = {"training": contest}
