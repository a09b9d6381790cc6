"""How long `tg plan` and `tg compile` take on large models, and how much memory they use."""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
LLAMA3 = "S=8192 KV_HEADS=8 VOCAB=128256 TIED=false ROPE_THETA=500000 T=bf16"
SMALL = f"{LLAMA3} D=4096 HEADS=32 FFN=14336"
LARGE = f"{LLAMA3} D=8192 HEADS=64 FFN=28672"
LARGEST = f"{LLAMA3} D=16384 HEADS=128 FFN=53248"

# The name, command, entry, number of H100s and constants of each case. Each has one sequence for each GPU.
CASES = [
    ("Llama-3 8B", "plan", "forward", 8, f"{SMALL} LAYERS=32"),
    ("Llama-3 8B", "compile", "forward", 8, f"{SMALL} LAYERS=32"),
    ("its layers, 8 of them", "plan", "forward", 8, f"{SMALL} LAYERS=8"),
    ("its layers, 80 of them", "plan", "forward", 8, f"{SMALL} LAYERS=80"),
    ("its layers, 320 of them", "plan", "forward", 8, f"{SMALL} LAYERS=320"),
    ("Llama-3 70B", "plan", "forward", 64, f"{LARGE} LAYERS=80"),
    ("Llama-3 8B", "plan", "train", 64, f"{SMALL} LAYERS=32"),
    ("Llama-3 70B", "plan", "train", 512, f"{LARGE} LAYERS=80"),
    ("Llama-3 405B", "plan", "train", 16384, f"{LARGEST} LAYERS=126"),
]

# The published sizes, where they are not the family's defaults.
CONFIGS: dict[str, dict[str, object]] = {
    "Qwen3-235B": {
        "model_type": "qwen3_moe",
        "head_dim": 128,
        "hidden_size": 4096,
        "moe_intermediate_size": 1536,
        "norm_topk_prob": True,
        "num_attention_heads": 64,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "num_hidden_layers": 94,
        "num_key_value_heads": 4,
        "vocab_size": 151936,
    },
    "DeepSeek-V3": {"model_type": "deepseek_v3"},
}
# The number of H100s on which each of those trains, and its sequences of 4,096 tokens.
EXPERT_CASES = [(256, 2048), (512, 4096), (1024, 8192), (2048, 8192)]


def cases(folder: Path) -> Iterator[tuple[str, str, Path, str, int, str]]:
    """Each case with its model. Configs are written in `folder`."""
    for name, action, entry, gpus, constants in CASES:
        yield name, action, ROOT / "examples" / "llama.tg", entry, gpus, f"{constants} B={gpus}"
    for name, config in CONFIGS.items():
        path = folder / "config.json"
        path.write_text(json.dumps(config))
        for gpus, batch in EXPERT_CASES:
            yield name, "plan", path, "train", gpus, f"S=4096 T=bf16 B={batch}"


def measure(command: list[str]) -> tuple[float, float]:
    """The wall time in seconds, and the peak resident memory in MiB."""
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        raise SystemExit(f"failed: {' '.join(command)}")
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tg", type=Path, default=ROOT / "target" / "release" / "tg")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(f"Medians of {options.rounds}, measured on {os.cpu_count()} cores")
    with tempfile.TemporaryDirectory() as folder:
        for name, action, model, entry, gpus, constants in cases(Path(folder)):
            topology = f"dgx-h100:{gpus}"
            command = [str(options.tg), action, str(model), "-t", topology, "--entry", entry]
            command += [f"-D{constant}" for constant in constants.split()]
            command += ["-o", os.devnull] if action == "compile" else []
            seconds, memory = zip(*(measure(command) for _ in range(options.rounds)), strict=True)
            figures = f"{statistics.median(seconds):6.2f} s{max(memory):7.0f} MiB"
            print(f"{name:25}{action:9}{entry:9}{topology:16}{figures}")


if __name__ == "__main__":
    main()
