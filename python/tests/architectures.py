"""Small, random instances of published architectures, each with the arguments of one call."""

import diffusers
import timm
import torch
import torchvision
import transformers as hf

VOCABULARY = 97
TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 48,
}
DECODER = dict(TEXT, num_key_value_heads=2, pad_token_id=0, bos_token_id=1, eos_token_id=2)
VISION = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 48,
    "image_size": 32,
}
SEQ2SEQ = {
    "vocab_size": VOCABULARY,
    "d_model": 32,
    "encoder_layers": 1,
    "decoder_layers": 2,
    "encoder_attention_heads": 4,
    "decoder_attention_heads": 4,
    "encoder_ffn_dim": 48,
    "decoder_ffn_dim": 48,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "decoder_start_token_id": 1,
}


def ids(length=12):
    return torch.randint(3, VOCABULARY, (2, length))


def text():
    return {"input_ids": ids()}


def padded_text():
    return {"input_ids": ids(), "attention_mask": (torch.arange(12) < torch.tensor([[12], [7]])).long()}


def translation():
    return dict(padded_text(), decoder_input_ids=ids(5))


def speech():
    return {"input_features": torch.randn(2, 8, 20), "decoder_input_ids": ids(5)}


def pixels():
    return {"pixel_values": torch.randn(2, 3, 32, 32)}


def images():
    return {"x": torch.randn(2, 3, 32, 32)}


def noisy_images():
    return {"sample": torch.randn(2, 3, 16, 16), "timestep": torch.tensor([3, 40])}


def unet():
    return diffusers.UNet2DModel(
        sample_size=16,
        block_out_channels=(16, 32),
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        norm_num_groups=4,
    )


def swin():
    config = hf.SwinConfig(image_size=32, patch_size=2, embed_dim=8, depths=[2, 2], num_heads=[2, 4], window_size=4)
    return hf.SwinModel(config)


def whisper():
    config = hf.WhisperConfig(**SEQ2SEQ, num_mel_bins=8, max_source_positions=10, max_target_positions=16)
    return hf.WhisperForConditionalGeneration(config)


def t5():
    config = hf.T5Config(vocab_size=VOCABULARY, d_model=32, d_kv=8, d_ff=48, num_layers=2, num_heads=4)
    config.decoder_start_token_id = 0
    return hf.T5ForConditionalGeneration(config)


def qwen3_moe():
    config = hf.Qwen3MoeConfig(**DECODER, head_dim=8, num_experts=6, num_experts_per_tok=2, moe_intermediate_size=16)
    return hf.Qwen3MoeForCausalLM(config)


def torch_transformer():
    layer = torch.nn.TransformerEncoderLayer(32, 4, 48, batch_first=True)
    return torch.nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)


ARCHITECTURES = {
    "bert": (lambda: hf.BertForMaskedLM(hf.BertConfig(**TEXT)), padded_text),
    "roberta": (lambda: hf.RobertaModel(hf.RobertaConfig(**TEXT)), padded_text),
    "deberta_v2": (
        lambda: hf.DebertaV2Model(hf.DebertaV2Config(**TEXT, relative_attention=True, pos_att_type=["c2p", "p2c"])),
        padded_text,
    ),
    "gpt2": (lambda: hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=VOCABULARY, n_embd=32, n_layer=2, n_head=4)), text),
    "llama": (lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER, tie_word_embeddings=True)), padded_text),
    "gemma2": (lambda: hf.Gemma2ForCausalLM(hf.Gemma2Config(**DECODER, head_dim=8, sliding_window=5)), text),
    "gpt_neox": (lambda: hf.GPTNeoXForCausalLM(hf.GPTNeoXConfig(**TEXT)), text),
    "mamba": (lambda: hf.MambaModel(hf.MambaConfig(**TEXT, state_size=4)), lambda: {"input_ids": ids(8)}),
    "mixtral": (lambda: hf.MixtralForCausalLM(hf.MixtralConfig(**DECODER, num_local_experts=4)), text),
    "qwen3_moe": (qwen3_moe, text),
    "t5": (t5, translation),
    "bart": (lambda: hf.BartForConditionalGeneration(hf.BartConfig(**SEQ2SEQ)), translation),
    "whisper": (whisper, speech),
    "vit": (lambda: hf.ViTForImageClassification(hf.ViTConfig(**VISION, patch_size=8)), pixels),
    "swin": (swin, pixels),
    "resnet": (lambda: torchvision.models.resnet18(num_classes=10), images),
    "mobilenet_v3": (lambda: torchvision.models.mobilenet_v3_small(num_classes=10), images),
    "convnext": (lambda: timm.create_model("convnext_atto", depths=(1, 1, 1, 1), num_classes=10), images),
    "unet": (unet, noisy_images),
    "torch_transformer": (torch_transformer, lambda: {"src": torch.randn(2, 12, 32)}),
    "lstm": (lambda: torch.nn.LSTM(8, 16, 2, bidirectional=True), lambda: {"input": torch.randn(5, 2, 8)}),
}
