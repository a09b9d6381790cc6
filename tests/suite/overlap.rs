//! Communication that runs beside computation: it is in the plan, it is right on virtual GPUs, and it saves what it should.

use crate::gpus::check;
use crate::harness::{example_with, plan, source, verify};
use tg::runtime::{Options, Plan, Random, TransportKind};
use tg::{Model, Planned, SearchOptions};
use tg_ir::kernel::NestKind;
use tg_ir::plan::{CollectiveAlgorithm, Instruction, InstructionKind, Procedure, Stream};
use tg_passes::communicate::Overlap;
use tg_virtual_gpus::VirtualGpus;

const GPT2: &str = "B=8 S=16 LAYERS=4 D=32 HEADS=4 VOCAB=64 POSITIONS=16 T=f32";
const MOE: &str = "B=8 S=8 LAYERS=2 D=16 HEADS=2 VOCAB=23 EXPERTS=4";

fn following(strategy: &str) -> SearchOptions {
    SearchOptions { strategy: strategy.parse().unwrap(), ..Default::default() }
}

/// Plans for machines of two GPUs whose arithmetic and links are so slow that overlap pays for small tensors too.
fn plan_for_slow_gpus(model: &Model, machines: usize, options: &SearchOptions) -> Planned {
    let text = format!(
        r#"version = 1
        [[machines]]
        count = {machines}
        wiring = "pcie"
        devices = [{{ kind = "a100", count = 2, multiprocessors = 1, f32 = "1 GFLOP/s", slot = "10 MB/s" }}]
        nics = {{ count = 1, kind = "infiniband", bandwidth = "10 MB/s" }}"#
    );
    model.plan(&tg_topology::parse("slow.toml", text.as_bytes(), None).unwrap(), options).unwrap()
}

fn on_virtual_gpus(count: usize, scenario: impl FnOnce()) {
    let output = VirtualGpus { seed: 7, ..VirtualGpus::new(count) }.run_test(scenario).unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

fn assert_right(model: &Model, planned: &Planned) {
    let plan = planned.compile().unwrap();
    for transport in [TransportKind::Nccl, TransportKind::Peer] {
        assert!(check(model, &plan, Random::weights(1), Options { transport, ..Options::default() }).is_some());
    }
}

fn instructions(plan: &Plan) -> impl Iterator<Item = &Instruction> {
    let procedures = plan.programs.iter().flat_map(|program| &program.procedures);
    procedures.flat_map(Procedure::instruction_counts).map(|(instruction, _)| instruction)
}

fn communicates_on(planned: &Planned, stream: Stream) -> bool {
    instructions(planned.outline()).any(|each| each.stream == stream && each.kind.collective().is_some())
}

fn has_routine(planned: &Planned, purpose: &str) -> bool {
    let mut procedures = planned.outline().programs.iter().flat_map(|program| &program.procedures);
    procedures.any(|procedure| procedure.purposes.iter().any(|each| each.contains(purpose)))
}

fn launches_of(planned: &Planned, kind: NestKind) -> usize {
    let plan = planned.outline();
    let kernels = plan.programs[0].procedures[0].instructions.iter().filter_map(|each| match each.kind {
        InstructionKind::Launch { kernel, .. } => Some(&plan.kernels[kernel.index()]),
        _ => None,
    });
    kernels.filter(|kernel| kernel.nest.kind() == kind).count()
}

fn seconds(planned: &Planned) -> f64 {
    planned.outline().entries[0].predicted.0
}

#[test]
fn a_pipeline_sends_gathers_and_reduces_during_its_passes() {
    on_virtual_gpus(4, || {
        let model = example_with("gpt2", GPT2, &["train"]);
        for schedule in ["interleaved,interleave=2", "dualpipe-v"] {
            let strategy = format!("dp=2,pp=2,zero=1,micro_batch=1,schedule={schedule}");
            let planned = plan_for_slow_gpus(&model, 2, &following(&strategy));
            assert!(communicates_on(&planned, Stream::Pipeline) && communicates_on(&planned, Stream::Background));
            assert!(
                has_routine(&planned, "gathering of the weights")
                    && has_routine(&planned, "reduction of the gradients")
            );
            assert_right(&model, &planned);

            let serial = SearchOptions { overlap: Overlap::None, ..following(&strategy) };
            let serial = plan_for_slow_gpus(&model, 2, &serial);
            assert!(seconds(&planned) < seconds(&serial), "{planned}\n{serial}");
        }
    });
}

#[test]
fn all_to_alls_run_under_another_micro_batch() {
    on_virtual_gpus(4, || {
        let model = example_with("moe", MOE, &["train"]);
        for (machines, mesh) in [(1, "pp=1"), (2, "pp=2")] {
            let with =
                |schedule: &str| following(&format!("dp=2,ep=2,{mesh},zero=0,micro_batch=1,schedule={schedule}"));
            let paired = plan_for_slow_gpus(&model, machines, &with("dualpipe-v"));
            assert!(has_routine(&paired, "with backward pass"), "{paired}");
            assert_right(&model, &paired);
        }
    });
}

#[test]
fn matmuls_hide_the_collectives_of_a_split_sequence() {
    on_virtual_gpus(4, || {
        // Only the sequence can be chunked on the way in, and an axis splits that. `gathered` has a second user.
        let model = source(
            "mesh { data: 2, tensor: 2 }
            param up: f32[32, 256] on [_, tensor];
            param down: f32[256, 32] on [tensor, _];
            entry main(x: f32[2, 256, 32] on [data, tensor, _]) {
                let gathered = tanh(x) on [data, tensor, _] on [data, _, _];
                let hidden = tanh((gathered @ up) on [data, _, tensor]) on [data, _, tensor];
                let y = (hidden @ down) on [data, tensor, _];
                output y = y;
                output again = (gathered + 1) on [data, _, _];
            }",
        );
        let chunked = plan_for_slow_gpus(&model, 2, &SearchOptions::default());
        assert!(launches_of(&chunked, NestKind::Matmul) >= 4, "{chunked}");
        assert_right(&model, &chunked);

        let gpt2 = example_with("gpt2", GPT2, &["train"]);
        let trained = plan_for_slow_gpus(&gpt2, 2, &following("dp=2,tp=2,zero=3"));
        assert!(communicates_on(&trained, Stream::Communication) && communicates_on(&trained, Stream::Network));
        assert_right(&gpt2, &trained);
    });
}

#[test]
fn keys_and_their_gradients_travel_round_a_ring() {
    let model = |devices: usize, dtype: &str| {
        source(&format!(
            "mesh {{ d: {devices} }}
            entry main(q: {dtype}[1, 4, 60, 16] on [_, _, d, _], k: {dtype}[1, 2, 60, 16] on [_, _, d, _], v: {dtype}[1, 2, 60, 16] on [_, _, d, _]) {{
                let y = attention(q, k on [_, _, _, _], v on [_, _, _, _], causal: true) on [_, _, d, _];
                output y = y;
                output gradients = grad(sum(cast(y * y, f32)), [q, k, v]);
            }}"
        ))
    };
    let ring = SearchOptions { collective: Some(CollectiveAlgorithm::Ring), ..Default::default() };
    for devices in [2, 3, 5] {
        let planned = plan(&model(devices, "f32"), &format!("cpu:{devices}"), &ring);
        assert!(launches_of(&planned, NestKind::Attention) >= 3 * devices, "{planned}");
        assert!(verify(&model(devices, "f32"), &planned) > 0);
    }
    on_virtual_gpus(4, || {
        for dtype in ["f32", "bf16"] {
            let planned = plan(&model(3, dtype), "dgx-a100:3", &ring);
            assert!(launches_of(&planned, NestKind::Attention) >= 9, "{planned}");
            assert_right(&model(3, dtype), &planned);
        }
    });
}

#[test]
fn a_long_sequence_takes_a_ring_unasked() {
    let defines = "B=1 S=131072 LAYERS=1 D=4096 HEADS=32 KV_HEADS=8 FFN=1024 VOCAB=1024 T=bf16";
    let model = example_with("llama", defines, &["forward"]);
    let with = |overlap| plan(&model, "dgx-h100:16", &SearchOptions { overlap, ..following("cp=16") });
    let [ring, gathered] = [Overlap::Chunks, Overlap::Prefetches].map(with);
    assert!(launches_of(&ring, NestKind::Attention) >= 8, "{ring}");
    assert!(seconds(&ring) < seconds(&gathered));
}

fn stencil(rows: u64, columns: u64) -> Model {
    source(&format!(
        "state u: f32[{rows}, {columns}, {columns}];
        entry main() {{
            for i in 0..3 {{
                let p = pad(u, [1, 1]);
                let around = p[:-2, 1:-1, 1:-1] + p[2:, 1:-1, 1:-1] + p[1:-1, :-2, 1:-1] + p[1:-1, 1:-1, 2:];
                u = 0.2 * (u + around);
            }}
            output total = sum(u * u);
        }}"
    ))
}

#[test]
fn a_halo_costs_what_it_sends() {
    let share = seconds(&plan(&stencil(256, 2048), "dgx-h100:1", &SearchOptions::default()));
    let split = plan(&stencil(2048, 2048), "dgx-h100:8", &SearchOptions::default());
    assert!(communicates_on(&split, Stream::Communication) && seconds(&split) <= 1.15 * share, "{split}");
}

#[test]
fn experts_across_machines_take_dualpipe_unasked() {
    let model = example_with("moe", "B=256 S=2048 LAYERS=8 D=2048 HEADS=16 VOCAB=4096 EXPERTS=16 T=bf16", &["train"]);
    let with = |more: &str| plan(&model, "dgx-h100:32", &following(&format!("dp=16,ep=16,pp=2,micro_batch=1{more}")));
    let free = with("");
    assert!(free.strategy().to_string().contains("dualpipe-v"), "{free}");
    assert!(seconds(&free) < 0.95 * seconds(&with(",schedule=1f1b")));
}
