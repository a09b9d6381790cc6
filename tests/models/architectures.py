"""Exports a tiny model of each architecture, with random weights, into folders that `check.py` reads."""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import diffusers
import numpy as np
import onnxruntime
import torch
import transformers

FAMILIES = Path(__file__).parents[1] / "cases" / "families"
# From this opset on, PyTorch writes Attention, RotaryEmbedding and RMSNormalization whole.
OPSET = 23


class FirstOutput(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, model: Any, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *tensors: Any) -> Any:
        return self.model(**dict(zip(self.names, tensors)))[0]


def architectures() -> Iterator[tuple[str, Any, dict[str, Any]]]:
    """Each with its name and its inputs."""
    ids = torch.randint(41, (2, 6))
    for folder in sorted(path for path in FAMILIES.iterdir() if path.is_dir()):
        # The loop over the experts that have tokens cannot be exported.
        settings = {"dtype": torch.float32, "experts_implementation": "batched_mm"}
        config = transformers.AutoConfig.from_pretrained(folder)
        config.update({"use_cache": False, "output_router_logits": False})
        # Nor can a rotation that depends on the length.
        if getattr(config, "rope_parameters", {}).get("rope_type") in ["dynamic", "longrope"]:
            config.rope_parameters = {"rope_type": "default", "rope_theta": 100.0}
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, config=config, **settings)
        yield folder.name.split("-")[0], model, {"input_ids": ids}

    t5 = transformers.T5Config(vocab_size=41, d_model=16, d_kv=4, d_ff=24, num_layers=2, num_heads=2, use_cache=False)
    # PyTorch cannot export its fused attention in this model.
    t5._attn_implementation = "eager"
    inputs = {"input_ids": ids, "attention_mask": ids % 5 > 0, "decoder_input_ids": ids[:, :4].clone()}
    yield "t5", transformers.T5ForConditionalGeneration(t5), inputs

    sides = {f"{side}_{key}": 2 for side in ["encoder", "decoder"] for key in ["layers", "attention_heads", "ffn_dim"]}
    whisper = transformers.WhisperConfig(d_model=16, num_mel_bins=8, max_source_positions=10, use_cache=False, **sides)
    inputs = {"input_features": torch.randn(2, 8, 20), "decoder_input_ids": ids}
    yield "whisper", transformers.WhisperForConditionalGeneration(whisper), inputs

    layers = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
    vit = transformers.ViTConfig(image_size=12, patch_size=4, **layers)
    yield "vit", transformers.ViTForImageClassification(vit), {"pixel_values": torch.randn(2, 3, 12, 12)}

    unet = diffusers.UNet2DConditionModel(
        block_out_channels=(8, 16),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        norm_num_groups=4,
        attention_head_dim=2,
        cross_attention_dim=6,
    )
    inputs = {"sample": torch.randn(2, 4, 8, 8), "timestep": torch.tensor([3.0, 500.0])}
    yield "unet", unet, inputs | {"encoder_hidden_states": torch.randn(2, 5, 6)}


def export(model: Any, inputs: dict[str, Any], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / "model.onnx"
    module = FirstOutput(model, list(inputs)).eval()
    names = {"input_names": list(inputs), "output_names": ["y"]}
    torch.onnx.export(module, tuple(inputs.values()), path, opset_version=OPSET, verbose=False, **names)
    arrays = {name: tensor.numpy() for name, tensor in inputs.items()}
    np.savez(folder / "inputs.npz", **arrays)
    np.savez(folder / "expected.npz", y=onnxruntime.InferenceSession(path).run(None, arrays)[0])
    (folder / "sizes.json").write_text("{}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    args = parser.parse_args()
    torch.manual_seed(0)
    for name, model, inputs in architectures():
        folder = args.folder / f"tiny-{name}"
        # The sizes are written last, so they mark a folder as complete.
        if not (folder / "sizes.json").exists():
            export(model, inputs, folder)


if __name__ == "__main__":
    main()
