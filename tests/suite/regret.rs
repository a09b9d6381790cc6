//! The free search against rivals that a user might write. `benches/regret` has many more, and larger ones.

use crate::harness::{defined, file, kinds, plan, source};
use tg::runtime::{Bytes, Plan};
use tg::{Model, ModelOptions, Planned, SearchOptions, Topology};

const LLAMA: &str = "examples/llama.tg";
const LLAMA_8B: &str = "D=4096 HEADS=32 KV_HEADS=8 FFN=14336 VOCAB=128256 TIED=false T=bf16";
const LLAMA_70B: &str = "D=8192 HEADS=64 KV_HEADS=8 FFN=28672 VOCAB=128256 TIED=false T=bf16";

struct Workload<'a> {
    model: &'a str,
    entry: &'a str,
    defines: &'a str,
    topology: &'a str,
}

impl Workload<'_> {
    fn model(&self, mesh: Option<&str>, pins: &[&str]) -> Model {
        let options = ModelOptions {
            entries: vec![self.entry.into()],
            mesh: mesh.map(Into::into),
            pins: pins.iter().map(ToString::to_string).collect(),
            ..defined(self.defines)
        };
        Model::open(file(self.model), &options).unwrap()
    }

    fn with(&self, options: &SearchOptions) -> Planned {
        plan(&self.model(None, &[]), self.topology, options)
    }

    fn following(&self, strategy: &str) -> Planned {
        self.with(&SearchOptions { strategy: strategy.parse().unwrap(), ..Default::default() })
    }

    fn pinned(&self, mesh: &str, pins: &[&str]) -> Planned {
        plan(&self.model(Some(mesh), pins), self.topology, &Default::default())
    }

    /// Gives the free plan.
    fn assert_no_regret(&self, rival: Planned) -> Planned {
        let free = self.following("");
        assert!(time(&free) <= 1.03 * time(&rival), "{free}\n{rival}");
        free
    }
}

fn time(planned: &Planned) -> f64 {
    planned.outline().entries[0].predicted.0
}

fn arena(plan: &Plan) -> Bytes {
    plan.programs.iter().map(|program| program.arena).max().unwrap()
}

fn training<'a>(model: &'a str, defines: &'a str, topology: &'a str) -> Workload<'a> {
    Workload { model, entry: "train", defines, topology }
}

#[test]
fn long_sequences_do_as_well_as_under_context_parallelism() {
    for (rows, mesh, layout) in [(1, "cp=4,tp=4", "[_,cp]"), (2, "data=2,cp=4,tp=2", "[data,cp]")] {
        let defines = format!("{LLAMA_8B} LAYERS=2 B={rows} S=65536");
        let workload = training(LLAMA, &defines, "dgx-h100:16");
        workload.assert_no_regret(workload.pinned(mesh, &[&format!("ids={layout}"), &format!("labels={layout}")]));
        workload.assert_no_regret(workload.following(&format!("dp={rows},cp={}", 16 / rows)));
    }
}

#[test]
fn three_devices_get_a_pipeline_if_that_is_best() {
    let defines = format!("{LLAMA_8B} LAYERS=6 B=32 S=4096");
    let workload = training(LLAMA, &defines, "dgx-h100:3");
    workload.assert_no_regret(workload.following("pp=3,interleave=1,recompute=selective,micro_batch=1"));
}

#[test]
fn many_experts_do_as_well_as_under_expert_parallelism() {
    let defines = "LAYERS=2 D=2048 HEADS=16 FFN=1024 VOCAB=32000 EXPERTS=64 TOP_K=4 B=64 S=1024 T=bf16";
    let workload = training("examples/moe.tg", defines, "dgx-h100:32");
    workload.assert_no_regret(workload.following("ep=8"));
}

#[test]
fn the_batch_need_not_be_in_the_largest_input_nor_come_first() {
    let workload = training("tests/cases/regret/side_input.tg", "", "dgx-h100:64");
    workload.assert_no_regret(workload.pinned("d=64", &["ids=[d,_]"]));
    let workload = training("benches/regret/models/time_major.tg", "LAYERS=2", "dgx-h100:16");
    workload.assert_no_regret(workload.pinned("d=16", &["x=[_,d,_]"]));
}

#[test]
fn micro_batches_of_16_bit_weights_send_only_their_gradients() {
    let workload = training("tests/cases/regret/side_input.tg", "", "dgx-h100");
    let [whole, cut] = ["", ",micro_batch=32"].map(|rows| workload.following(&format!("dp=8,zero=0{rows}")));
    // The sum over micro-batches has twice the bytes.
    assert!(cut.outline().most_sent(0).0 <= 2 * whole.outline().most_sent(0).0, "{cut}");
}

#[test]
fn causal_attention_costs_the_same_in_micro_batches() {
    let time_of =
        |defines, strategy| time(&training("tests/cases/regret/causal.tg", defines, "dgx-h100:1").following(strategy));
    let whole = time_of("", "micro_batch=2");
    assert!((0.97..1.03).contains(&(time_of("", "micro_batch=1") / whole)));
    assert!((1.8..2.1).contains(&(time_of("CAUSAL=false", "micro_batch=2") / whole)));
}

#[test]
fn of_plans_as_fast_decoding_gets_plain_tensor_parallelism() {
    let defines = format!("{LLAMA_70B} LAYERS=8 S=4096");
    let planned = Workload { model: LLAMA, entry: "decode", defines: &defines, topology: "dgx-h100" }.following("");
    assert_eq!(planned.strategy().to_string(), "dp=1,tp=8,pp=1", "{planned}");
    // Two for each layer, and one for the embedding.
    assert!(kinds(planned.outline()).len() <= 2 * 8 + 1, "{planned}");
}

#[test]
fn a_strategy_is_kept_or_refused_however_tight_the_memory() {
    let workload = training("examples/gpt2.tg", "B=32 S=256 LAYERS=4 D=2048 HEADS=16 VOCAB=8192 T=bf16", "dgx-h100");
    let strategy = "dp=8,tp=1,zero=2,micro_batch=1,recompute=none";
    let roomy = workload.following(strategy);
    let (mut kept, mut refused) = (0, 0);
    for percent in [100, 95, 80, 50] {
        let memory_limit = Some(Bytes(arena(roomy.outline()).0 * percent / 100));
        let options = SearchOptions { strategy: strategy.parse().unwrap(), memory_limit, ..Default::default() };
        match workload.model(None, &[]).plan(&Topology::preset(workload.topology).unwrap(), &options) {
            Ok(planned) => {
                assert_eq!(planned.strategy(), roomy.strategy());
                assert!(planned.outline().most_sent(0).0 as f64 <= 1.1 * roomy.outline().most_sent(0).0 as f64);
                kept += 1;
            }
            Err(error) => {
                assert!(error.to_string().contains("does not fit"), "{error}");
                refused += 1;
            }
        }
    }
    assert!(kept > 0 && refused > 0);
}

#[test]
fn a_refusal_has_digits_enough_to_differ_from_the_limit() {
    let model = source("param w: f32[4096, 4096]; entry main(x: f32[8, 4096]) { output y = x @ w; }");
    let needed = arena(plan(&model, "dgx-h100:1", &Default::default()).outline()).0;
    let options = SearchOptions { memory_limit: Some(Bytes(needed - 1)), ..Default::default() };
    let message = model.plan(&Topology::preset("dgx-h100:1").unwrap(), &options).unwrap_err().to_string();
    assert!(message.contains(&format!("({needed} bytes)")) && message.contains(&format!("({} bytes)", needed - 1)));
}

#[test]
fn the_report_says_why_the_search_stopped_and_effort_moves_its_budget() {
    let folder = tempfile::tempdir().unwrap();
    let run = |flags: &str| {
        crate::harness::tg(folder.path(), &format!("plan {} --entry train {flags}", file(LLAMA).display()))
    };
    let search =
        |flags: &str| crate::harness::json(run(&format!("-D LAYERS=2 -D B=8 --json {flags}")))["search"].clone();
    assert_eq!(search("-t dgx-h100:1")["stop"], "bound");
    let [low, usual] = ["--effort low", ""].map(|effort| search(&format!("-t dgx-h100:16 {effort}")));
    assert_eq!(low["stop"], "budget");
    assert!(low["simulated"].as_u64() < usual["simulated"].as_u64(), "{low} and {usual}");
    assert!(crate::harness::failure(run("--effort 0"), 2).contains("a factor above 0"));
}

#[test]
fn unlike_devices_get_unequal_shards_on_a_mesh_of_two_axes() {
    let topology = tg::open_topology(file("benches/regret/models/unlike_nodes.toml").to_str().unwrap(), None).unwrap();
    let model = crate::harness::example("mlp", "B=65536 D=4096 T=bf16");
    let planned =
        model.plan(&topology, &SearchOptions { strategy: "dp=2,tp=4".parse().unwrap(), ..Default::default() });
    let plan = planned.unwrap().outline().clone();
    let flops = |device| plan.flops(0, plan.mesh.devices.iter().position(|own| own.0 == device).unwrap()).0;
    // The tensor cores of the first four do 989 TFLOP/s, and those of the others 312.
    assert!((2.0..4.0).contains(&(flops(0) / flops(7))), "{} and {}", flops(0), flops(7));
}
