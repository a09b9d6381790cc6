//! Micro-batches and pipelines, against the interpreter; and what `--strategy` refuses.

use crate::differential::seeds;
use crate::examples::SMALL_LLAMA;
use crate::harness::{example_with, plan, source, verify};
use crate::random_program::generate;
use tg::{Model, SearchOptions, Topology};
use tg_ir::plan::Plan;
use tg_passes::search::PartitionError;

fn following(strategy: &str) -> SearchOptions {
    SearchOptions { strategy: strategy.parse().unwrap(), ..Default::default() }
}

fn has_routines(plan: &Plan) -> bool {
    plan.programs.iter().flat_map(|program| &program.procedures).any(|procedure| !procedure.routines.is_empty())
}

/// A random program need not have a batch to cut, ops enough for its stages, or a gradient that is not zero.
fn is_expected(refusal: &PartitionError) -> bool {
    const CAUSES: [&str; 5] = [
        "gpipe does",
        "has no `grad`",
        "is not a whole number of micro-batches",
        "has too few ops for",
        "can be cut into at most",
    ];
    match refusal {
        PartitionError::Strategy(cause) => CAUSES.iter().any(|expected| cause.contains(expected)),
        other => matches!(other, PartitionError::MixesBatch { .. }),
    }
}

#[test]
fn random_programs_mean_the_same_in_turns_and_stages() {
    let programs = seeds(0..1200).map(|seed| (seed, generate(seed, "f32", Some([1, 2, 2, 3, 4][seed as usize % 5]))));
    // A declared mesh would decide the strategy.
    let programs: Vec<_> = programs.filter(|(_, program)| !program.source.contains("mesh {")).collect();
    let mut piped = 0;
    for (seed, program) in &programs {
        let stages = if program.devices == 4 { 2 } else { program.devices };
        let schedules = ["gpipe", "1f1b", "zero-bubble", "dualpipe-v"];
        let only_trains = program.source.contains("grad(") && !program.source.contains("entry other");
        let usable = if only_trains { 4 } else { 2 };
        let schedule = schedules[*seed as usize % usable];
        let strategy = format!("pp={stages},schedule={schedule},micro_batch={}", 1 + seed / 15 % 2);
        let model = source(&program.source);
        let topology = Topology::preset(&format!("cpu:{}", program.devices)).unwrap();
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            match model.plan(&topology, &following(&strategy)) {
                Ok(planned) => {
                    verify(&model, &planned);
                    has_routines(planned.outline())
                }
                Err(tg::Error::Partition(refusal)) if is_expected(&refusal) => false,
                Err(error) => panic!("{error}"),
            }
        }));
        piped += usize::from(outcome.unwrap_or_else(|_| panic!("seed {seed} with {strategy}\n{}", program.source)));
    }
    assert!(100 * piped > 36 * programs.len(), "only {piped} of {} had turns or stages", programs.len());
}

#[test]
fn the_matrices_of_a_grouped_matmul_are_not_cut_into_micro_batches() {
    let model = source(
        "param x: f32[1, 4];
         entry main(w: f32[8, 4, 9], ids: i32[1]) { output y = gather_matmul(x, w, ids % 7 + 1, mode: \"clip\"); }",
    );
    let refusal = model.plan(&Topology::preset("cpu:1").unwrap(), &following("micro_batches=8")).err();
    assert!(matches!(refusal, Some(tg::Error::Partition(_))), "{refusal:?}");
}

#[test]
fn inference_goes_through_stages_with_a_cache_and_a_tied_embedding() {
    let model = example_with("llama", &format!("{SMALL_LLAMA} B=4 LAYERS=3"), &["forward", "prefill", "decode"]);
    for (devices, strategy) in
        [(3, "pp=3,micro_batch=1"), (4, "pp=2,tp=2,micro_batch=4"), (2, "pp=2,interleave=2,micro_batch=2")]
    {
        let planned = plan(&model, &format!("cpu:{devices}"), &following(strategy));
        let flops: Vec<f64> = (0..devices).map(|rank| planned.outline().flops(0, rank).0).collect();
        assert!(flops.iter().all(|own| 2.5 * own * devices as f64 > flops.iter().sum()), "{flops:?}");
        assert!(verify(&model, &planned) > 0);
    }
}

#[test]
fn skip_connections_cross_stages_and_experts_train_in_turns() {
    let skipping = source(
        "param w: [f32[16, 16]; 6];
        entry train(x: f32[6, 16]) {
            let first = tanh(x @ w[0]);
            let mut h = first;
            for i in 1..6 { h = tanh(h @ w[i]); }
            let loss = mean((h + first + x) * h);
            w = w - 0.1 * grad(loss, w);
            output loss = loss;
        }",
    );
    for strategy in [
        "pp=3,micro_batch=2,schedule=zero-bubble",
        "pp=3,interleave=2,micro_batch=1,recompute=full",
        "pp=3,micro_batch=1,schedule=dualpipe-v",
        "pp=3,micro_batch=6",
    ] {
        assert!(verify(&skipping, &plan(&skipping, "cpu:3", &following(strategy))) > 0);
    }
    let moe = example_with("moe", "S=8 B=8", &["train"]);
    let planned = plan(&moe, "cpu:4", &following("dp=2,ep=2,pp=2,micro_batch=2"));
    assert!(crate::harness::kinds(planned.outline()).contains(&"all_to_all".into()), "{planned}");
    assert!(verify(&moe, &planned) > 0);
}

#[test]
fn a_faster_device_gets_a_longer_stage() {
    let text = "version = 1\n[[machines]]\nwiring = \"pcie\"\ndevices = [{ kind = \"h100\" }, { kind = \"a100\" }]\n";
    let topology = tg_topology::parse("pair.toml", text.as_bytes(), None).unwrap();
    let model = example_with("gpt2", "B=32 S=1024 LAYERS=16 D=2048 HEADS=16 VOCAB=1024 T=bf16", &["train"]);
    let plan = model.plan(&topology, &following("pp=2,interleave=1")).unwrap().outline().clone();
    let flops = |device| plan.flops(0, plan.mesh.devices.iter().position(|own| own.0 == device).unwrap()).0;
    // Their tensor cores do 989 and 312 TFLOP/s.
    assert!((2.0..4.0).contains(&(flops(0) / flops(1))), "{} and {}", flops(0), flops(1));
}

#[test]
fn each_way_to_save_memory_does_and_the_search_finds_them_under_a_limit() {
    let model = example_with("gpt2", "B=64 S=1024 LAYERS=12 D=2048 HEADS=16 VOCAB=8192 T=bf16", &["train"]);
    let arena = |options: &SearchOptions| {
        plan(&model, "dgx-h100", options).outline().programs.iter().map(|it| it.arena).max().unwrap()
    };
    let ladders = [
        ["zero=0", "zero=1", "zero=2", "zero=3"].map(|key| format!("dp=8,micro_batch=1,recompute=none,{key}")).to_vec(),
        ["none", "selective", "full"].map(|mode| format!("dp=8,micro_batch=8,zero=1,recompute={mode}")).to_vec(),
        ["gpipe", "1f1b"]
            .map(|key| format!("pp=4,dp=2,micro_batch=1,zero=0,recompute=none,interleave=1,schedule={key}"))
            .to_vec(),
    ];
    for ladder in ladders {
        let arenas: Vec<_> = ladder.iter().map(|strategy| arena(&following(strategy))).collect();
        assert!(arenas.is_sorted_by(|a, b| a > b), "{ladder:?}: {arenas:?}");
    }
    let limit = tg::runtime::Bytes(2500 << 20);
    assert!(arena(&SearchOptions { memory_limit: Some(limit), ..Default::default() }) <= limit);
}

#[test]
fn strategies_that_cannot_be_followed_are_refused_with_the_cause() {
    let refusal = |model: &Model, strategy: &str| {
        model.plan(&Topology::preset("cpu:4").unwrap(), &following(strategy)).expect_err(strategy).to_string()
    };
    let mixing = source(
        "param w: f32[8, 8];
        entry main(x: f32[8, 8]) {
            let h = x @ w;
            let centred = h - mean(h, axis: 0);
            w = w - grad(sum(tanh(centred @ w)), w);
        }",
    );
    assert!(refusal(&mixing, "dp=2,tp=2,pp=2").contains("dp x tp x pp is 8, which is not the number of devices, 4"));
    assert!(refusal(&mixing, "tp=3").contains("does not divide"));
    assert!(refusal(&mixing, "dp=4,micro_batch=1").contains("test.tg:4"));
    assert!(
        "recompute=all".parse::<tg::Strategy>().unwrap_err().to_string().contains("none, attention, selective or full")
    );
    assert!("microbatch=2".parse::<tg::Strategy>().unwrap_err().to_string().contains("did you mean micro_batch?"));
}
