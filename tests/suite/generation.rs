//! The entries `prefill` and `decode` of the examples.

use crate::harness::{example, example_with, plan, spread};
use std::collections::BTreeMap;
use tg::SearchOptions;
use tg::runtime::{DType, Options, Plan, Random, Scalar, Session, Tensor, TensorType};
use tg_ir::module::StorageKind;
use tg_ir::plan::{Instruction, InstructionKind};

const MODELS: [(&str, &str); 2] = [
    ("gpt2", "LAYERS=2 D=48 HEADS=6 VOCAB=50 POSITIONS=2048"),
    ("llama", "LAYERS=2 D=72 HEADS=9 KV_HEADS=3 FFN=96 VOCAB=50"),
];
const TEXT: [i64; 12] = [7, 41, 3, 3, 28, 0, 49, 12, 35, 7, 19, 22];

fn generating(name: &str, defines: &str, entries: &[&str], devices: usize) -> tg::Planned {
    let options = SearchOptions { calls: vec![("decode".into(), 100)], ..spread() };
    plan(&example_with(name, defines, entries), &format!("cpu:{devices}"), &options)
}

/// The logits of one call with `ids`, padded to `room`.
fn logits(session: &mut Session, entry: &str, ids: &[i64], room: u64) -> Vec<f64> {
    session.call(entry, &inputs(ids, room)).unwrap()[0].1.scalars().map(Scalar::as_f64).collect()
}

/// The padding is no token.
fn inputs(ids: &[i64], room: u64) -> BTreeMap<String, Tensor> {
    let padded = ids.iter().copied().chain(std::iter::repeat(9999)).map(Scalar::Int);
    BTreeMap::from([
        ("ids".into(), Tensor::from_scalars(TensorType::new(DType::I32, [1, room]), padded)),
        ("length".into(), Tensor::from_scalars(TensorType::new(DType::I32, []), [Scalar::Int(ids.len() as i64)])),
    ])
}

#[test]
fn either_bucket_and_then_decoding_score_as_a_forward_pass_does() {
    for (name, sizes) in MODELS {
        let load = |planned: tg::Planned| {
            let options = Options { check_replicas: true, ..Options::default() };
            Session::load(planned.compile().unwrap(), &Random::weights(3), &options).unwrap()
        };
        let mut whole = load(plan(&example(name, &format!("{sizes} S=12")), "cpu:1", &spread()));
        let expected = logits(&mut whole, "forward", &TEXT, 12);
        let expected: Vec<&[f64]> = expected.chunks(50).collect();
        for devices in [1, 2, 3] {
            let entries = ["prefill", "prefill_short", "decode"];
            let mut session = load(generating(name, &format!("{sizes} S=8 CONTEXT=12"), &entries, devices));
            // Each text finds what the one before left in the cache.
            for (entry, room, length) in [("prefill", 8, 8), ("prefill_short", 2, 1), ("prefill", 8, 5)] {
                let mut got = vec![logits(&mut session, entry, &TEXT[..length], room)];
                got.extend(TEXT[length..].iter().map(|&id| logits(&mut session, "decode", &[id], 1)));
                let errors = got.concat().into_iter().zip(expected[length - 1..].concat()).map(|(a, b)| (a - b).abs());
                assert!(errors.into_iter().all(|error| error < 1e-4), "{name} after {entry} of {length} on {devices}");
                assert_eq!(session.sent_bytes().iter().all(|sent| sent.0 > 0), devices > 1);
                let when_full = session.call("decode", &inputs(&[1], 1));
                assert!(matches!(when_full, Err(tg::runtime::Error::OutOfRange(error)) if error.value == 12));
            }
        }
    }
}

/// The most bytes of one tensor of the cache that the first device holds, and those of all of them.
fn cache_bytes(plan: &Plan) -> (u64, u64) {
    let state = plan.storage.iter().filter(|stored| stored.kind == StorageKind::State).map(|stored| &stored.port);
    let held = state.map(|port| port.layout.shard(&port.ty.shape, &plan.mesh, 0).elements() * port.ty.dtype.size());
    (held.clone().max().unwrap(), held.sum())
}

/// The iterations of the first device's kernels that write to params or state in one call, and the bytes that it copies.
fn written(plan: &Plan, entry: usize) -> u64 {
    let program = plan.program(0);
    let cost = |instruction: &Instruction| match &instruction.kind {
        InstructionKind::Launch { kernel, buffers } => {
            let nest = &plan.kernels[kernel.index()].nest;
            let stores =
                nest.stores.iter().any(|store| program.storage.contains(&buffers[store.address.buffer].offset));
            if stores { nest.loops.iter().map(|each| each.extent).product() } else { 0 }
        }
        InstructionKind::Copy { bytes, .. } => bytes.0,
        _ => 0,
    };
    program.procedures[entry].instructions.iter().map(cost).sum()
}

#[test]
fn a_longer_cache_is_neither_copied_nor_sent() {
    for ((name, sizes), devices) in MODELS.into_iter().flat_map(|model| [(model, 1), (model, 3)]) {
        let [short, long] = [1024, 2048].map(|context| {
            generating(name, &format!("{sizes} S=4 CONTEXT={context}"), &["prefill", "decode"], devices)
                .outline()
                .clone()
        });
        let ((one, all), (longer_one, longer_all)) = (cache_bytes(&short), cache_bytes(&long));
        let growth = |of: &dyn Fn(&Plan) -> u64| of(&long).saturating_sub(of(&short));
        assert!(
            longer_all - all > 0 && growth(&|plan| plan.program(0).arena.0) < longer_all - all + (longer_one - one)
        );
        for entry in 0..2 {
            assert_eq!(growth(&|plan| plan.most_sent(entry).0), 0, "{name} on {devices}");
            assert!(written(&short, entry) > 0 && growth(&|plan| written(plan, entry)) == 0, "{name} on {devices}");
        }
    }
}
