"""A mixture-of-experts layer with the sizes of Qwen3-30B's, beside each of transformers' ways to compute it."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from contest import WORK, Contest, own, peer
from safetensors.torch import save_file
from transformers import Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

WIDTH, HIDDEN, EXPERTS, TOP_K = 2048, 768, 64, 8
SOURCE = f"""
import "layers";
const S = 1;
param gate: Linear(f32, {WIDTH}, {EXPERTS}, false);
param experts: FusedExperts(f32, {EXPERTS}, {WIDTH}, {HIDDEN});

entry main(x: f32[1, S, {WIDTH}]) {{
    let (shares, chosen) = topk(softmax(linear(x, gate)), k: {TOP_K});
    output y = mix(fused_experts(x, experts, chosen), shares);
}}
"""


def layer(name: str, tokens: int) -> Contest:
    torch.manual_seed(0)
    sizes = {"moe_intermediate_size": HIDDEN, "num_experts": EXPERTS, "num_experts_per_tok": TOP_K}
    config = Qwen3MoeConfig(hidden_size=WIDTH, **sizes)
    block = Qwen3MoeSparseMoeBlock(config).requires_grad_(False)
    for weight in block.parameters():
        weight.normal_(std=0.02)
    x = torch.randn(1, tokens, WIDTH)

    def call(implementation: str) -> torch.Tensor:
        config._experts_implementation = implementation
        return block(x)

    source, weights, inputs = WORK / "experts.tg", WORK / "experts.safetensors", WORK / "experts.npy"
    source.write_text(SOURCE)
    save_file(block.state_dict(), weights)
    np.save(inputs, x.numpy())
    peers = [peer(implementation, partial(call, implementation)) for implementation in ["eager", "grouped_mm"]]
    ours, _ = own(name, [source, f"-DS={tokens}"], ["--weights", weights, "--inputs", inputs], 1)
    elements = 3 * WIDTH * HIDDEN * TOP_K
    return Contest(name, [*peers, ours], *(("flops", 2 * elements * tokens) if tokens > 1 else ("bytes", 4 * elements)))


CONTESTS: dict[str, Callable[[], Contest]] = {
    f"experts-{tokens}": partial(layer, f"experts-{tokens}", tokens) for tokens in [1, 128, 2048]
}
