//! Gradient compression. The model adds up its gradients, and each device's term is its shard of `x`.

use crate::harness::{failure, file, most_sent, plan, source, stdout, tg};
use crate::training::{gpt_batches, gpt_flags, pytorch};
use std::collections::BTreeMap;
use tg::SearchOptions;
use tg::runtime::{DType, Options, Scalar, Session, Tensor, TensorType};

const SIZE: usize = 64;
const MODEL: &str = "
    mesh { d: 4 }
    state w: f32[64, 64] on [_, _];
    entry main(ones: f32[256, 64] on [d, _], x: f32[256, 64] on [d, _]) { w = w + (grad(sum(ones @ w * x), w) on [_, _]); }";

fn options(method: &str) -> SearchOptions {
    SearchOptions { compression: method.parse().ok(), ..Default::default() }
}

fn term(device: usize, at: usize) -> f64 {
    f64::from(((at * 37 + device * 101) as f32).sin())
}

/// The state after some steps, and all the feedback that is then owed to each element.
fn after(method: &str, steps: usize) -> [Vec<f64>; 2] {
    let terms = (0..4 * SIZE * SIZE).map(|at| Scalar::Float(term(at / (SIZE * SIZE), at % (SIZE * SIZE))));
    let (ty, ones) = (
        TensorType::new(DType::F32, [256, 64]),
        (0..4 * SIZE * SIZE).map(|at| Scalar::Int((at / SIZE % SIZE == at % SIZE).into())),
    );
    let inputs = BTreeMap::from([
        ("x".to_string(), Tensor::from_scalars(ty.clone(), terms)),
        ("ones".into(), Tensor::from_scalars(ty, ones)),
    ]);
    let plan = plan(&source(MODEL), "cpu:4", &options(method)).compile().unwrap();
    let is_feedback = |port: &&tg::runtime::Port| port.name != "w" && port.ty.rank() > 0;
    let names: Vec<_> =
        plan.storage.iter().map(|stored| &stored.port).filter(is_feedback).map(|port| port.name.clone()).collect();
    let mut session =
        Session::load(plan, &BTreeMap::new(), &Options { check_replicas: true, ..Default::default() }).unwrap();
    (0..steps).for_each(|_| drop(session.call("main", &inputs).unwrap()));
    let mut owed = vec![0.0; SIZE * SIZE];
    for name in names {
        session
            .stored(&name)
            .unwrap()
            .scalars()
            .enumerate()
            .for_each(|(at, value)| owed[at % (SIZE * SIZE)] += value.as_f64());
    }
    [session.stored("w").unwrap().scalars().map(Scalar::as_f64).collect(), owed]
}

#[test]
fn what_is_not_sent_is_owed_and_less_is_sent() {
    let exact = most_sent(plan(&source(MODEL), "cpu:4", &options("")).outline()) as f64;
    // bf16 rounds its sum too, which no feedback sees.
    for (method, share, allowed) in
        [("bf16", 0.5, 0.05), ("int8", 0.35, 1e-4), ("top-k=0.05", 0.2, 1e-4), ("random-k=0.125", 0.2, 1e-4)]
    {
        let ([state, owed], steps) = (after(method, 6), 6.0);
        for at in 0..SIZE * SIZE {
            let expected = steps * (0..4).map(|device| term(device, at)).sum::<f64>();
            assert!(
                (state[at] + owed[at] - expected).abs() < allowed,
                "{method} {at}: {} + {} is not {expected}",
                state[at],
                owed[at]
            );
        }
        assert!(owed.iter().any(|&owed| owed != 0.0), "{method}");
        let sent = most_sent(plan(&source(MODEL), "cpu:4", &options(method)).outline()) as f64;
        assert!(sent <= share * exact, "{method} sends {sent} of {exact}");
    }
}

#[test]
fn top_k_sends_the_largest_of_each_row_and_random_k_reaches_all() {
    let mut expected = vec![0.0; SIZE * SIZE];
    for (device, row) in (0..4).flat_map(|device| (0..SIZE).map(move |row| (device, row))) {
        let mut places: Vec<usize> = (row * SIZE..(row + 1) * SIZE).collect();
        places.sort_by(|&a, &b| term(device, b).abs().total_cmp(&term(device, a).abs()));
        places[..4].iter().for_each(|&at| expected[at] += term(device, at));
    }
    assert!(after("top-k=0.0625", 1)[0].iter().zip(expected).all(|(got, expected)| (got - expected).abs() < 1e-5));
    let touched = |steps| after("random-k=0.25", steps)[0].iter().filter(|&&value| value != 0.0).count();
    assert_eq!([touched(1), touched(40)], [SIZE * SIZE / 4, SIZE * SIZE]);
}

#[test]
fn compressed_training_stays_near_exact_training_and_its_feedback_resets_on_a_new_topology() {
    let folder = tempfile::tempdir().unwrap();
    let runs = [
        ("bf16", "dp=4,zero=0"),
        ("int8", "dp=2,tp=2,zero=1"),
        ("int8", "dp=2,pp=2,zero=2,micro_batch=1"),
        ("top-k=0.5", "dp=2,pp=2,micro_batch=1"),
    ];
    for (method, strategy) in runs {
        let run = format!(
            "run {} -t cpu:4 --strategy {strategy} --compress {method} --steps 20 --json --save saved --overwrite",
            gpt_flags()
        );
        let loss = crate::harness::json(tg(folder.path(), &run))["steps"][19]["scalars"]["loss"].as_f64().unwrap();
        let error = (loss - pytorch("loss")[19]).abs();
        assert!(error > 0.0 && error < if method == "top-k=0.5" { 0.2 } else { 0.02 }, "{method} {strategy}: {error}");
    }
    let resumed = |flags: &str| {
        let output =
            tg(folder.path(), &format!("run {} {flags} --compress top-k=0.5 --steps 1 --resume saved", gpt_batches()));
        let remarks = String::from_utf8_lossy(&output.stderr).into_owned();
        stdout(output);
        remarks.contains("starts at zero")
    };
    assert_eq!(
        [resumed("-t cpu:4 --strategy dp=2,pp=2,micro_batch=1"), resumed("-t cpu:3 --strategy dp=3")],
        [false, true]
    );
    assert!(failure(tg(&file("examples"), "verify mlp.tg --compress int8"), 2).contains("changes the results"));
    assert!(failure(tg(&file("examples"), "plan mlp.tg --compress top-k=2"), 2).contains("at most 1"));
}
