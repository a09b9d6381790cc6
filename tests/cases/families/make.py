"""Writes a tiny model of each family with random weights and unusual settings, and what transformers makes of it."""

import argparse
import json
import pathlib
import shutil

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM

VOCAB, ROWS, POSITIONS, STEPS, NEW_TOKENS = 41, 3, 12, 5, 10
PROMPTS = [[3, 14, 15, 9, 26], [7], [2, 30, 8, 8, 19, 40, 1, 22]]
# That of tests/suite/families.rs. It is large, so that a wrong gradient shows in the next loss.
LR = 0.05

SMALL = {"hidden_size": 16, "num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 12}
SMALL |= {"num_hidden_layers": 2, "max_position_embeddings": 24}
BALANCED = {"output_router_logits": True, "router_aux_loss_coef": 0.3}
LLAMA3 = {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 0.5, "high_freq_factor": 2.0}
YARN = {"rope_type": "yarn", "factor": 3.0, "original_max_position_embeddings": 8, "rope_theta": 30.0}
LONG = {"rope_type": "longrope", "short_factor": [1.0, 1.5, 2], "long_factor": [2.0, 3.0, 5.0], "factor": 3.0}
NO_DROPOUT = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
GPT2 = {"n_layer": 2, "n_embd": 18, "n_head": 3, "n_inner": 20, "n_positions": 20} | NO_DROPOUT
DEEPSEEK = SMALL | {"num_key_value_heads": 4, "kv_lora_rank": 6, "qk_rope_head_dim": 4, "qk_nope_head_dim": 3}
DEEPSEEK |= {"v_head_dim": 5, "n_routed_experts": 6, "n_group": 3, "topk_group": 2, "num_experts_per_tok": 3}
DEEPSEEK |= {"moe_intermediate_size": 4, "first_k_dense_replace": 1}

# A name has its family first. After that, "old" is spelt as in transformers 4, "shards" is saved in several files, "fused"
# has one tensor for all experts, and "bf16" is stored so.
CASES = {
    "gpt2": GPT2
    | {"scale_attn_by_inverse_layer_idx": True, "activation_function": "relu", "tie_word_embeddings": False},
    "llama-old-bf16": SMALL
    | {"attention_bias": True, "mlp_bias": True, "head_dim": 6, "tie_word_embeddings": True, "pad_token_id": 8}
    | {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 16, "rope_theta": 20.0}},
    "mistral": SMALL
    | {"sliding_window": 3, "max_position_embeddings": 7, "hidden_act": "gelu"}
    | {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 50.0}},
    "qwen2-old": SMALL
    | {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1, "rope_parameters": YARN},
    "qwen3": SMALL
    | {"head_dim": 6, "attention_bias": True, "rms_norm_eps": 0.01}
    | {"rope_parameters": LONG | {"original_max_position_embeddings": 8, "rope_theta": 10.0}},
    "mixtral-shards": SMALL | BALANCED | {"num_local_experts": 3, "sliding_window": 5},
    "qwen3_moe-fused": SMALL
    | BALANCED
    | {
        "num_experts": 5,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 4,
        "mlp_only_layers": [1],
        "num_hidden_layers": 3,
    },
    "gemma3_text-old": SMALL
    | {"head_dim": 6, "sliding_window": 4, "query_pre_attn_scalar": 3, "final_logit_softcapping": 4.0}
    | {"layer_types": ["sliding_attention", "full_attention"], "pad_token_id": 0}
    | {
        "rope_parameters": {
            "full_attention": {"rope_type": "linear", "factor": 2.0, "rope_theta": 100.0},
            "sliding_attention": {"rope_type": "default", "rope_theta": 9.0},
        }
    },
    "gpt_oss": SMALL
    | BALANCED
    | {"head_dim": 6, "sliding_window": 3, "num_local_experts": 4, "num_experts_per_tok": 2, "swiglu_limit": 1.5}
    | {"intermediate_size": 6, "rope_parameters": YARN | {"truncate": False, "beta_fast": 1.0, "beta_slow": 0.2}},
    "deepseek_v3": DEEPSEEK
    | {"q_lora_rank": 5, "n_shared_experts": 2, "rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 1.2}},
}
MORE_CASES = {
    "gpt2-plain": GPT2,
    "llama-plain": SMALL,
    "mistral-plain": SMALL | {"sliding_window": None},
    "qwen2-tied": SMALL | {"tie_word_embeddings": True, "rope_parameters": {"rope_type": "linear", "factor": 3}},
    "qwen3-slides": SMALL | {"use_sliding_window": True, "sliding_window": 2, "layer_types": ["sliding_attention"] * 2},
    "mixtral-fused": SMALL | {"num_local_experts": 4, "num_experts_per_tok": 1},
    "qwen3_moe-old": SMALL
    | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 4, "decoder_sparse_step": 2}
    | {"norm_topk_prob": True, "use_sliding_window": True, "sliding_window": 3},
    "gemma3_text": CASES["gemma3_text-old"] | {"attn_logit_softcapping": 2.0, "tie_word_embeddings": False},
    "gpt_oss-old": SMALL | {"head_dim": 4, "num_local_experts": 3, "num_experts_per_tok": 3, "attention_bias": False},
    "deepseek_v3-old-fused": DEEPSEEK
    | {"q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False, "attention_bias": True},
}


def respell(path):
    config = json.loads(path.read_text())
    rope = config.pop("rope_parameters")
    if "sliding_attention" in rope:
        config["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
        config["sliding_window_pattern"] = 2
        rope = rope["full_attention"]
    config["rope_theta"] = rope.pop("rope_theta")
    config["rope_scaling"] = None if rope["rope_type"] == "default" else rope
    config["torch_dtype"] = config.pop("dtype")
    config.pop("layer_types", None)
    path.write_text(json.dumps(config, indent=2) + "\n")


def save(folder, settings):
    family, *marks = folder.name.split("-")
    special = {"bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
    config = AutoConfig.for_model(family, vocab_size=VOCAB, **json.loads(json.dumps(special | settings)))
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16 if "bf16" in marks else torch.float32)
    with torch.no_grad():
        for tensor in model.state_dict().values():
            tensor += 0.4 * torch.randn_like(tensor)
    shutil.rmtree(folder, ignore_errors=True)
    model.save_pretrained(
        folder, max_shard_size="15KB" if "shards" in marks else "1GB", save_original_format="fused" not in marks
    )
    (folder / "generation_config.json").unlink()
    if "old" in marks:
        respell(folder / "config.json")
    tokenizer = Tokenizer(models.WordLevel({f"t{number}": number for number in range(VOCAB)}, unk_token="t0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, experts_implementation="eager")


def greedy_tokens(folder, prompt):
    """None if rounding could decide a near tie."""
    ids = torch.tensor([prompt])
    settings = {"return_dict_in_generate": True, "output_logits": True, "attention_mask": torch.ones_like(ids)}
    found = load(folder).generate(ids, max_new_tokens=NEW_TOKENS, do_sample=False, **settings)
    best = torch.cat(found.logits).topk(2).values
    return found.sequences[0, -NEW_TOKENS:] if (best[:, 0] - best[:, 1]).min() > 2e-3 else None


def losses(model, ids, labels):
    """Those of the entry `train`, whose labels are already shifted."""
    groups = [{"params": [weight], "weight_decay": 0.1 * (weight.dim() > 1)} for weight in model.parameters()]
    optimizer = torch.optim.AdamW(groups)
    found = []
    for step in range(1, STEPS + 1):
        loss = model.train()(ids, labels=labels, shift_labels=labels, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for group in optimizer.param_groups:
            group["lr"] = LR * step / 10
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        found.append(loss.detach())
    return torch.stack(found)


def write_case(folder, settings):
    tokens = [None]
    while any(row is None for row in tokens):
        save(folder, settings)
        tokens = [greedy_tokens(folder, prompt) for prompt in PROMPTS]
    ids, labels = torch.randint(VOCAB, (2, ROWS, POSITIONS))
    labels[0, :7] = labels[2, 5] = -100
    expected = {"ids": ids.int(), "labels": labels.int(), "tokens": torch.stack(tokens).int()}
    expected["logits"] = load(folder)(ids).logits.detach()
    expected["losses"] = losses(load(folder), ids, labels)
    save_file(expected, folder.with_suffix(".safetensors"))


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=pathlib.Path, nargs="?", default=pathlib.Path(__file__).parent)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--more", action="store_true", help="write a second case of each family too")
arguments = parser.parse_args()
torch.manual_seed(arguments.seed)
for name, settings in (CASES | MORE_CASES if arguments.more else CASES).items():
    write_case(arguments.folder / name, settings)
