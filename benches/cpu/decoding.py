"""SmolLM2-135M decodes with its 16-bit weights, beside llama.cpp."""

import json
import logging
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy as np
import safetensors.torch
import torch
from contest import CORES, ROOT, WORK, Contest, Contestant, own
from huggingface_hub import hf_hub_download

SOURCE = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT = 256
TOKEN = 1000
CHECKED_STEPS = 8
# llama.cpp rounds activations and its cache to 16 bits.
TOLERANCE = 3e-2


def converted(weights: dict[str, Any], config: dict[str, Any], kind: str) -> Path:
    """The checkpoint in llama.cpp's format, with matrices of f16 or bf16 and no tokenizer."""
    path = WORK / f"smollm2-{kind}.gguf"
    if path.exists():
        return path
    layers, heads, kv_heads = (config[f"num_{key}"] for key in ("hidden_layers", "attention_heads", "key_value_heads"))
    writer = gguf.GGUFWriter(path.with_suffix(".part"), "llama")
    writer.add_block_count(layers)
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_context_length(CONTEXT)
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    for name, tensor in weights.items():
        if count := {"q_proj": heads, "k_proj": kv_heads}.get(name.split(".")[-2]):
            # llama.cpp turns neighbouring elements together, and transformers those half a head apart.
            tensor = tensor.reshape(count, 2, -1, tensor.shape[1]).transpose(1, 2).reshape(tensor.shape)
        stored = names.get_name(name, try_suffixes=[".weight"])
        if tensor.ndim == 2 and kind == "bf16":
            writer.add_tensor(stored, tensor.view(torch.uint8).numpy(), raw_dtype=gguf.GGMLQuantizationType.BF16)
        else:
            writer.add_tensor(stored, (tensor.half() if tensor.ndim == 2 else tensor.float()).numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path.with_suffix(".part").rename(path)


def llama(path: Path, kind: str) -> Contestant:
    model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
    settings = llama_cpp.llama_context_default_params()
    settings.n_ctx, settings.n_threads, settings.n_threads_batch = CONTEXT, CORES, CORES
    context, token = llama_cpp.llama_init_from_model(model, settings), (llama_cpp.llama_token * 1)(TOKEN)

    def timer(calls: int) -> float:
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(context), True)
        times = []
        for _ in range(1 + calls):
            start = time.perf_counter()
            if llama_cpp.llama_decode(context, llama_cpp.llama_batch_get_one(token, 1)):
                raise RuntimeError("llama.cpp could not decode")
            llama_cpp.llama_synchronize(context)
            times.append(time.perf_counter() - start)
        return statistics.median(times[1:])

    timer(CHECKED_STEPS - 1)
    vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
    logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(context, -1), [vocabulary]).copy()
    return Contestant(f"llama.cpp {kind}", logits, timer)


def contest() -> Contest:
    config, checkpoint = (Path(hf_hub_download(SOURCE, name)) for name in ("config.json", "model.safetensors"))
    weights, ids = safetensors.torch.load_file(checkpoint), WORK / "ids.npy"
    np.save(ids, np.full((1, 1), TOKEN, np.int32))
    logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)
    llama_cpp.llama_backend_init()
    peers = [llama(converted(weights, json.loads(config.read_text()), kind), kind) for kind in ("f16", "bf16")]
    model = [ROOT / "examples" / "llama.tg", "--entry", "decode", "-D", f"CONTEXT={CONTEXT}"]
    ours = [own("decoding", model, ["--weights", checkpoint, "--inputs", ids], n, CHECKED_STEPS)[0] for n in (1, 2)]
    return Contest("decoding", peers + ours, "bytes", sum(each.nbytes for each in weights.values()), TOLERANCE)


CONTESTS: dict[str, Callable[[], Contest]] = {"decoding": contest}
