"""Published models in f32. tg and ONNX Runtime read one export of the model that PyTorch runs."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
import transformers
from contest import CORES, WORK, Contest, own, peer

LANGUAGE = "AutoModelForCausalLM"
MODELS = {
    "distilgpt2-1x128": ("distilbert/distilgpt2", LANGUAGE, (1, 128)),
    "distilgpt2-1x768": ("distilbert/distilgpt2", LANGUAGE, (1, 768)),
    "smollm2-1x128": ("HuggingFaceTB/SmolLM2-135M-Instruct", LANGUAGE, (1, 128)),
    "smollm2-1x768": ("HuggingFaceTB/SmolLM2-135M-Instruct", LANGUAGE, (1, 768)),
    "minilm-8x128": ("sentence-transformers/all-MiniLM-L6-v2", "AutoModel", (8, 128)),
    "resnet50-2": ("microsoft/resnet-50", "AutoModelForImageClassification", (2, 3, 224, 224)),
}


class FirstOutput(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, source: str, kind: str) -> None:
        super().__init__()
        self.model = getattr(transformers, kind).from_pretrained(source, dtype=torch.float32)
        self.settings = {"use_cache": False} if kind == LANGUAGE else {}

    def forward(self, x: Any) -> Any:
        return self.model(x, **self.settings)[0]


def files(name: str) -> tuple[Path, Path]:
    """The export, and its input."""
    return WORK / f"{name}.onnx", WORK / f"{name}.npy"


def contest(name: str) -> Contest:
    (source, kind, shape), (export, inputs), random = MODELS[name], files(name), np.random.default_rng(0)
    model = FirstOutput(source, kind).eval()
    x = random.integers(30000, size=shape) if len(shape) == 2 else random.standard_normal(shape, np.float32)
    tensor = torch.from_numpy(x)
    if len(shape) == 4:
        # PyTorch convolves fastest with the channels last.
        tensor = tensor.contiguous(memory_format=torch.channels_last)
    # The input is written last, so it marks the export as complete.
    if not inputs.exists():
        torch.onnx.export(model, (torch.from_numpy(x),), export, input_names=["x"], verbose=False)
        np.save(inputs, x)
    model = model.to(memory_format=torch.channels_last)

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = CORES
    session = onnxruntime.InferenceSession(export, settings)
    peers = [
        peer("PyTorch", torch.inference_mode()(lambda: model(tensor).numpy())),
        peer("ONNX Runtime", lambda: session.run(None, {"x": x})[0]),
    ]
    (whole, flops), (halved, _) = (own(name, [export], ["--inputs", inputs], devices) for devices in (1, 2))
    return Contest(name, [*peers, whole, halved], "flops", flops)


CONTESTS: dict[str, Callable[[], Contest]] = {name: partial(contest, name) for name in MODELS}
