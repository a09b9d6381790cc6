"""Compares the greedy tokens of `tg generate` with those of transformers, both computed in f32."""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import torch
import transformers
from huggingface_hub import hf_hub_download

FILES = ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"]
# Each model, and whether its prompts are a chat.
CASES = [
    ("HuggingFaceTB/SmolLM2-135M-Instruct", False),
    ("HuggingFaceTB/SmolLM2-135M-Instruct", True),
    ("openai-community/gpt2", False),
]
PROMPTS = ["The history of the Roman Empire begins with", "What is the capital of France?", "Café"]
TOKENS = 32
TARGETS = ["cpu:1", "cpu:2", "cpu:3"]


def continuations(name: str, is_chat: bool) -> list[list[int]]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    found = []
    for prompt in PROMPTS:
        if is_chat:
            messages = [{"role": "user", "content": prompt}]
            encoded = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        else:
            encoded = tokenizer(prompt, return_tensors="pt")
        ids = model.generate(**encoded, max_new_tokens=TOKENS, do_sample=False)[0]
        found.append(ids[encoded.input_ids.shape[1] :].tolist())
    return found


def check(tg: Path, name: str, is_chat: bool) -> bool:
    (folder,) = {Path(hf_hub_download(name, file)).parent for file in FILES}
    expected, right = continuations(name, is_chat), True
    for target in TARGETS:
        flags = ["-n", str(TOKENS), "-t", target, "--spread", "--json", *(["--chat"] if is_chat else [])]
        report = json.loads(subprocess.check_output([str(tg), "generate", str(folder), *PROMPTS, *flags]))
        case = f"{name}{' in a chat' if is_chat else ''} on {target}"
        if report["tokens"] == expected:
            print(f"{case}: the same tokens, at {report['tokens_per_s']:.0f} a second", flush=True)
        else:
            print(f"{case}: WRONG\n{report['tokens']} is not\n{expected}", flush=True)
            right = False
    return right


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tg", type=Path)
    tg = parser.parse_args().tg
    right = [check(tg, name, is_chat) for name, is_chat in CASES]
    sys.exit(not all(right))


if __name__ == "__main__":
    main()
