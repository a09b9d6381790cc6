//! Context and expert parallelism, alone and mixed with the other kinds, against the interpreter. A training step's new
//! weights are compared too, and with them its gradients.

use crate::harness::{defined, example_with, file, kinds, most_sent, plan, source, verify};
use tg::runtime::{Options, Random};
use tg::{Model, ModelOptions, Planned, SearchOptions};
use tg_virtual_gpus::VirtualGpus;

const LLAMA: &str = "B=2 S=24 LAYERS=2 D=32 HEADS=4 KV_HEADS=2 FFN=48 VOCAB=41 T=f32";
/// Long enough for each device to get an early and a late chunk of the sequence.
const LONG_LLAMA: &str = "B=1 S=256 LAYERS=1 D=16 HEADS=1 KV_HEADS=1 FFN=16 VOCAB=11 T=f32";
const MOE: &str = "B=8 S=8 LAYERS=1 D=16 HEADS=2 VOCAB=23 EXPERTS=4";

fn benchmark_model(name: &str, defines: &str) -> Model {
    let text = std::fs::read_to_string(file(&format!("benches/regret/models/{name}.tg"))).unwrap();
    let options = ModelOptions { entries: vec!["train".into()], ..defined(defines) };
    Model::parse(name, &text.replace("bf16", "f32"), &options).unwrap()
}

/// Models, each with strategies for four devices.
fn cases() -> Vec<(Model, &'static [&'static str])> {
    vec![
        (
            example_with("llama", LLAMA, &["train"]),
            &["cp=4", "dp=2,cp=2,zero=3", "cp=2,tp=2,recompute=full", "cp=2,pp=2,micro_batch=1"],
        ),
        (example_with("llama", LONG_LLAMA, &["train"]), &["cp=4"]),
        (example_with("llama", LLAMA, &["prefill", "decode"]), &["cp=2,tp=2"]),
        (
            example_with("moe", MOE, &["train"]),
            &["dp=4,ep=4", "dp=4,ep=4,zero=1,micro_batches=2", "dp=2,tp=2,ep=2", "dp=1,tp=4,ep=4", "dp=2,cp=2,ep=2"],
        ),
        (benchmark_model("time_major", "S=12 B=4 LAYERS=1 D=16 HEADS=2"), &["dp=2,cp=2,micro_batch=1"]),
        (benchmark_model("video", "FRAMES=4 PATCHES=6 LAYERS=1 D=8 HEADS=2"), &["cp=4"]),
        (benchmark_model("convolutions", "B=2 SIZE=10 CHANNELS=4 LAYERS=1"), &["dp=2,cp=2"]),
    ]
}

/// The plan has every item of the strategy, and communicates.
fn following(model: &Model, topology: &str, strategy: &str) -> Planned {
    let planned = plan(model, topology, &SearchOptions { strategy: strategy.parse().unwrap(), ..Default::default() });
    let own = planned.strategy().to_string();
    assert!(strategy.split(',').all(|item| own.split(',').any(|own| own == item)), "{own} for {strategy}");
    assert!(most_sent(planned.outline()) > 0, "{planned}");
    planned
}

#[test]
fn context_and_expert_parallelism_are_right_on_cpus() {
    for (model, strategies) in cases() {
        for strategy in strategies {
            assert!(verify(&model, &following(&model, "cpu:4", strategy)) > 0);
        }
    }
}

#[test]
fn context_and_expert_parallelism_are_right_on_gpus() {
    let scenario = || {
        for (model, strategies) in cases() {
            for strategy in strategies {
                let plan = following(&model, "dgx-a100:4", strategy).compile().unwrap();
                assert!(crate::gpus::check(&model, &plan, Random::weights(1), Options::default()).is_some());
            }
        }
    };
    let output = VirtualGpus::new(4).run_test(scenario).unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

#[test]
fn each_device_has_its_share_of_a_sequence_and_of_the_experts() {
    let flops = |planned: &Planned, rank| planned.outline().flops(0, rank).0;
    let llama = example_with("llama", "B=1 S=16384 LAYERS=1 T=bf16", &["train"]);
    let alone = plan(&llama, "dgx-h100:1", &Default::default());
    let split = following(&llama, "dgx-h100:4", "cp=4");
    assert!((0..4).all(|rank| (0.9..1.15).contains(&(4.0 * flops(&split, rank) / flops(&alone, 0)))), "{split}");

    let moe = example_with("moe", "B=16 S=1024 LAYERS=1 D=1024 T=bf16", &["train"]);
    let moe = following(&moe, "dgx-h100:4", "dp=4,ep=4,zero=0");
    assert!(kinds(moe.outline()).contains(&"all_to_all".into()), "{moe}");
}

#[test]
fn a_class_other_than_the_batch_is_cut_into_micro_batches() {
    let model = source(
        "param w: [f32[8, 8]; 2];
        entry train(x: f32[3, 10, 8]) {
            let loss = mean(tanh(tanh(x @ w[0]) @ w[1]));
            w = w - grad(loss, w);
            output loss = loss;
        }",
    );
    assert!(verify(&model, &following(&model, "cpu:2", "pp=2,micro_batches=5")) > 0);
}

#[test]
fn data_parallelism_is_kept_beside_matmuls_that_have_no_batch() {
    let model = source(
        "param w: f32[64, 64]; param a: f32[64, 64]; param b: f32[64, 64];
        entry main(x: f32[128, 64]) { output y = tanh(x @ (w + tanh(a @ b))); }",
    );
    let planned = plan(&model, "cpu:4", &SearchOptions { strategy: "dp=4".parse().unwrap(), ..Default::default() });
    assert!(planned.strategy().to_string().starts_with("dp=4,"), "{planned}");
    verify(&model, &planned);
}
