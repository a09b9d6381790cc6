//! The example models, at small sizes on CPU devices and at full size for GPUs.

use crate::harness::{example, example_with, file, plan, spread, verify_spread};
use std::collections::BTreeMap;
use tg::runtime::{Random, Session};
use tg_ir::plan::CodeImage;

pub const SMALL_GPT2: &str = "S=24 LAYERS=3 D=48 HEADS=6 VOCAB=101 POSITIONS=32";
pub const SMALL_LLAMA: &str = "B=1 S=21 LAYERS=2 D=72 HEADS=9 KV_HEADS=3 FFN=96 VOCAB=83 T=f32";

#[test]
fn the_perceptron_is_right_on_any_device_count() {
    for devices in [1, 2, 3, 4, 7, 8] {
        verify_spread(&example("mlp", "B=1 D=96"), devices);
    }
}

#[test]
fn gpt2_is_right_on_several_devices_and_in_each_type() {
    for (devices, dtype) in [(1, "f32"), (2, "f32"), (3, "f32"), (4, "bf16"), (6, "f16")] {
        verify_spread(&example("gpt2", &format!("{SMALL_GPT2} T={dtype}")), devices);
    }
}

#[test]
fn llama_with_nine_query_and_three_key_heads_is_right() {
    for devices in [2, 3, 4, 6, 7] {
        verify_spread(&example("llama", SMALL_LLAMA), devices);
    }
}

#[test]
fn ptxas_accepts_every_kernel_of_gpt2() {
    for (topology, dtype) in [("dgx-a100", "f32"), ("dgx-h100", "bf16")] {
        let compiled = plan(&example("gpt2", &format!("T={dtype}")), topology, &spread()).compile().unwrap();
        assert_eq!(compiled.code.iter().map(|code| code.kernels.len()).sum::<usize>(), compiled.kernels.len());
        for code in &compiled.code {
            assert!(matches!(code.image, CodeImage::Cuda { cubin: Some(_), .. }), "no cubin: is ptxas installed?");
        }
    }
}

#[test]
fn the_same_inputs_give_the_same_plan() {
    let compile = || plan(&example("gpt2", SMALL_GPT2), "cpu:4", &spread()).compile().unwrap().to_bytes();
    assert!(compile() == compile());
}

#[test]
fn the_mixture_of_experts_is_right_with_its_experts_split() {
    for devices in [2, 4] {
        verify_spread(&example("moe", "B=1 S=16 D=32 FFN=256"), devices);
    }
}

#[test]
fn resnet_is_right_on_one_image_split_across_devices() {
    verify_spread(&example("resnet", "SIZE=33 STEM=8 WIDTHS=[16,32] DEPTHS=[1,2] CLASSES=10"), 3);
}

/// Otherwise a comparison with the interpreter would be empty, and a benchmark would time NaNs.
#[test]
fn made_up_tensors_give_finite_results_in_every_entry_of_every_example() {
    let sizes = BTreeMap::from([
        ("gpt2", SMALL_GPT2),
        ("llama", SMALL_LLAMA),
        ("mlp", ""),
        ("moe", "B=1 S=16 D=32 FFN=256"),
        ("pinned", "B=4 D=64"),
        ("resnet", "SIZE=33"),
    ]);
    for path in file("examples").read_dir().unwrap().map(|entry| entry.unwrap().path()) {
        let name = path.file_stem().unwrap().to_str().unwrap();
        // The chain has fixed sizes, which only GPUs can run in a test's time.
        if path.extension() != Some("tg".as_ref()) || name == "chain" {
            continue;
        }
        let topology = if name == "pinned" { "cpu:8" } else { "cpu:1" };
        let compiled = plan(&example_with(name, sizes[name], &[]), topology, &spread()).compile().unwrap();
        let mut session = Session::load(compiled.clone(), &Random::weights(0), &Default::default()).unwrap();
        for entry in &compiled.entries {
            let mut results = session.call(&entry.name, &Random::inputs(0)).unwrap();
            let stored = compiled.storage.iter().map(|stored| &stored.port.name);
            results.extend(stored.map(|name| (name.clone(), session.stored(name).unwrap())));
            for (result, tensor) in results {
                assert!(tensor.scalars().all(|each| each.as_f64().is_finite()), "{result} of {} in {name}", entry.name);
            }
        }
    }
}
