//! The workloads. They have few layers, since each is planned some fifty times, and the widths of real models.

pub struct Workload {
    pub name: &'static str,
    /// From the root of the repository.
    pub model: &'static str,
    pub entry: &'static str,
    pub topology: &'static str,
    /// Lists of `NAME=VALUE`, in which a later value replaces an earlier one.
    pub constants: &'static [&'static str],
}

const LLAMA: &str = "examples/llama.tg";
const GPT2: &str = "examples/gpt2.tg";
const MOE: &str = "examples/moe.tg";
const MLP: &str = "examples/mlp.tg";
const QWEN3_MOE: &str = "frontend/models/qwen3_moe.tg";
const DEEPSEEK: &str = "frontend/models/deepseek_v3.tg";
const RESNET: &str = "examples/resnet.tg";
const CONVOLUTIONS: &str = "benches/regret/models/convolutions.tg";
const ENCODER_DECODER: &str = "benches/regret/models/encoder_decoder.tg";
const HEAT: &str = "benches/regret/models/heat.tg";
const TABLES: &str = "benches/regret/models/tables.tg";
const TIME_MAJOR: &str = "benches/regret/models/time_major.tg";
const TWO_TOWERS: &str = "benches/regret/models/two_towers.tg";
const VIDEO: &str = "benches/regret/models/video.tg";

const UNLIKE_NODES: &str = "benches/regret/models/unlike_nodes.toml";
const WORKSTATION: &str = "examples/topologies/workstation.toml";
const ETHERNET: &str = "examples/topologies/two-nodes-ethernet.toml";

const LLAMA_8B: &str = "LAYERS=8 D=4096 HEADS=32 KV_HEADS=8 FFN=14336 VOCAB=128256 TIED=false T=bf16";
const LLAMA_70B: &str = "LAYERS=8 D=8192 HEADS=64 KV_HEADS=8 FFN=28672 VOCAB=128256 TIED=false T=bf16";
const MIXTRAL: &str = "LAYERS=4 D=4096 HEADS=32 FFN=14336 VOCAB=32000 EXPERTS=8 S=2048 T=bf16";
const QWEN3_235B: &str = "LAYERS=4 D=4096 HEADS=64 KV_HEADS=4 WIDTH=128 EXPERTS=128 EXPERT_FFN=1536 S=4096 T=bf16";
const SMALL_EXPERTS: &str = "LAYERS=4 D=2048 HEADS=16 FFN=1024 VOCAB=32000 EXPERTS=64 TOP_K=4 S=1024 T=bf16";

const fn workload(
    name: &'static str,
    model: &'static str,
    entry: &'static str,
    topology: &'static str,
    constants: &'static [&'static str],
) -> Workload {
    Workload { name, model, entry, topology, constants }
}

#[rustfmt::skip]
pub const WORKLOADS: &[Workload] = &[
    workload("dense 8B", LLAMA, "train", "dgx-h100:8", &[LLAMA_8B, "B=32 S=4096"]),
    workload("dense 8B, odd count", LLAMA, "train", "dgx-h100:6", &[LLAMA_8B, "B=24 S=4096"]),
    workload("dense 8B, Ethernet", LLAMA, "train", ETHERNET, &[LLAMA_8B, "LAYERS=4 VOCAB=32000 B=64 S=2048"]),
    workload("dense 70B", LLAMA, "train", "dgx-a100:32", &[LLAMA_70B, "B=64 S=4096"]),
    workload("dense 70B, small batch", LLAMA, "train", "dgx-h100:128", &[LLAMA_70B, "B=32 S=2048"]),
    workload("dense 8B, large batch", LLAMA, "train", "dgx-h100:64", &[LLAMA_8B, "B=512 S=8192"]),
    workload("GPT-2", GPT2, "train", "dgx1-v100:16", &["LAYERS=6 B=64 S=1024 T=f16"]),
    workload("long context", LLAMA, "train", "dgx-h100:32", &[LLAMA_8B, "LAYERS=4 B=1 S=131072"]),
    workload("long context, two rows", LLAMA, "train", "dgx-h100:24", &[LLAMA_8B, "LAYERS=4 B=2 S=49152"]),
    workload("long prompt", LLAMA, "forward", "dgx-h100:16", &[LLAMA_70B, "B=1 S=65536"]),
    workload("prompts", LLAMA, "prefill", "dgx-h100:4", &[LLAMA_8B, "B=2 S=2048"]),
    workload("decoding one row", LLAMA, "decode", "dgx-h100:8", &[LLAMA_70B, "B=1 S=4096"]),
    workload("decoding many rows", LLAMA, "decode", "dgx-a100:16", &[LLAMA_70B, "B=256 S=2048"]),
    workload("decoding a long cache", LLAMA, "decode", "dgx-h100:16", &[LLAMA_8B, "B=1 S=524288"]),
    workload("experts", MOE, "train", "dgx-h100:16", &[MIXTRAL, "B=32"]),
    workload("many experts", MOE, "train", "dgx-h100:64", &[SMALL_EXPERTS, "B=128"]),
    workload("Qwen3-235B", QWEN3_MOE, "train", "dgx-h100:64", &[QWEN3_235B, "B=128"]),
    workload("DeepSeek-V3", DEEPSEEK, "train", "dgx-h100:64", &["LAYERS=3 DENSE_LAYERS=1 S=4096 T=bf16 B=128"]),
    workload("experts, forward", MOE, "forward", "dgx-a100:8", &[MIXTRAL, "B=2 S=256"]),
    workload("time-major", TIME_MAJOR, "train", "dgx-h100:32", &[]),
    workload("time-major, 3 devices", TIME_MAJOR, "train", "dgx-a100-40gb:3", &["B=32"]),
    workload("encoder and decoder", ENCODER_DECODER, "train", "dgx-a100:16", &["LAYERS=2"]),
    workload("two towers", TWO_TOWERS, "train", "dgx-h100:32", &[]),
    workload("video", VIDEO, "train", "dgx-h100:16", &[]),
    workload("video, forward", VIDEO, "forward", "dgx-h100:64", &["FRAMES=32"]),
    workload("large images", CONVOLUTIONS, "train", "dgx-h100:8", &[]),
    workload("one large image", CONVOLUTIONS, "forward", "dgx-a100:5", &["B=1 SIZE=4096"]),
    workload("ResNet", RESNET, "forward", "dgx-a100:8", &["B=256 T=bf16 DEPTHS=[1,1,1,1]"]),
    workload("large tables", TABLES, "train", "dgx-a100:16", &[]),
    workload("large tables, forward", TABLES, "forward", "dgx-a100-40gb:8", &["ROWS=200000000"]),
    workload("stencil", HEAT, "main", "dgx-h100:16", &[]),
    workload("wide MLP", MLP, "main", "dgx-h100:1024", &["B=131072 D=16384 LAYERS=2 T=bf16"]),
    workload("two unlike GPUs", LLAMA, "train", WORKSTATION, &["LAYERS=8 B=16 S=1024 T=bf16"]),
    workload("unlike servers", LLAMA, "train", UNLIKE_NODES, &[LLAMA_8B, "LAYERS=4 B=48 S=2048"]),
];
