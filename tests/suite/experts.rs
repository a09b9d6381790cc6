//! Expert parallelism that drops no token, under routings that pass its bound, against the interpreter.

use crate::gpus::check_each_transport;
use crate::harness::{defined, file, plan, source, spread, verify};
use tg::runtime::{Options, Plan, Random, Session};
use tg::{Model, ModelOptions, Planned, SearchOptions};
use tg_ir::plan::{InstructionKind, RoutedRows};
use tg_virtual_gpus::VirtualGpus;

/// Two picks for each token: at random; all of one expert; and of two, so that the others get none.
const ROUTINGS: [&str; 3] =
    ["topk(x[:, :E], k: 2)[1]", "topk(x[:, :E], k: 2)[1] * 0 + 3", "topk(x[:, :2], k: 2)[1] * 3 + 1"];

/// A gated layer with biases, and its gradients.
fn layer(dtype: &str, tokens: u64, experts: u64, routing: &str) -> Model {
    source(&format!(
        "const E = {experts};
         param gate: {dtype}[E, 16, 32];
         param up: {dtype}[E, 16, 32];
         param bias: {dtype}[E, 32];
         param down: {dtype}[E, 16, 32];
         entry main(x: {dtype}[{tokens}, 16], g: f32[{tokens}, 2, 16]) {{
             let ids = {routing};
             let rows = x[:, None];
             let biased = gather_matmul(rows, gate, ids) + take(bias, ids, axis: 0);
             let hidden = tanh(biased) * gather_matmul(rows, up, ids);
             let y = gather_matmul(hidden, down, ids, transposed: true);
             output y = y;
             output gradients = grad(sum(cast(y, f32) * g), [x, gate, up, bias, down]);
         }}"
    ))
}

fn routed_rows(plan: &Plan) -> Vec<RoutedRows> {
    plan.collectives.iter().filter_map(|collective| collective.routed_rows).collect()
}

/// The plan has the strategy, and routes rows with a bound that a routing can pass.
fn following(model: &Model, topology: &str, strategy: &str) -> Planned {
    let planned = plan(model, topology, &SearchOptions { strategy: strategy.parse().unwrap(), ..Default::default() });
    let own = planned.strategy().to_string();
    assert!(strategy.split(',').all(|item| own.split(',').any(|own| own == item)), "{own} for {strategy}");
    assert!(routed_rows(planned.outline()).iter().any(|rows| rows.bound < rows.most), "{planned}");
    planned
}

fn by_experts(model: &Model, preset: &str, devices: u64) -> Planned {
    following(model, &format!("{preset}:{devices}"), &format!("dp={devices},ep={devices}"))
}

#[test]
fn any_routing_is_right_on_two_to_four_devices() {
    for routing in ROUTINGS {
        for (devices, experts) in [(2, 8), (3, 5), (4, 6)] {
            let model = layer("f32", 203, experts, routing);
            verify(&model, &by_experts(&model, "cpu", devices));
        }
    }
    let model = layer("bf16", 400, 8, ROUTINGS[1]);
    verify(&model, &by_experts(&model, "cpu", 4));
}

#[test]
fn rows_of_no_expert_travel_too() {
    let model = source(
        "param w: f32[3, 12, 20];
         param v: f32[3, 20, 12];
         entry main(x: f32[300, 12]) {
             let sizes = stack([170, 0, 20]);
             let hidden = cos(grouped_matmul(x, w, sizes));
             output hidden = hidden;
             output gradients = grad(sum(sin(grouped_matmul(hidden, v, sizes))), [x, w, v]);
         }",
    );
    verify(&model, &by_experts(&model, "cpu", 3));
}

#[test]
fn any_routing_is_right_on_gpus() {
    let scenario = || {
        for (routing, dtype, devices) in [(0, "bf16", 4), (1, "f32", 3), (2, "bf16", 2), (1, "bf16", 4)] {
            let model = layer(dtype, 96, 6, ROUTINGS[routing]);
            let compiled = by_experts(&model, "dgx-h100", devices).compile().unwrap();
            assert!(check_each_transport(&model, &compiled, Random::weights(1)));
        }
    };
    let machine = VirtualGpus { architecture: tg_virtual_gpus::Architecture(90), ..VirtualGpus::new(4) };
    let output = machine.run_test(scenario).unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

#[test]
fn so_is_any_legal_sharding() {
    let mut routed = 0;
    for seed in 0..24 {
        let model = layer("f32", 150, 6, ROUTINGS[seed as usize % 7 % 3]);
        let planned = plan(&model, "cpu:4", &SearchOptions { scramble: Some(seed), ..spread() });
        routed += usize::from(!routed_rows(planned.outline()).is_empty());
        verify(&model, &planned);
    }
    assert!(routed >= 8, "{routed}");
}

#[test]
fn only_the_rows_that_exist_are_sent() {
    const ROWS: u64 = 1024;
    const ROW_BYTES: u64 = 64 * 4;
    let model = source(&format!(
        "param up: f32[4, 64, 512];
         param down: f32[4, 512, 64];
         entry main(x: f32[{ROWS}, 64], ids: i32[{ROWS}]) {{
             output y = gather_matmul(relu(gather_matmul(x, up, ids)), down, ids);
         }}"
    ));
    let compiled = by_experts(&model, "cpu", 4).compile().unwrap();
    let RoutedRows { expected, bound, most } = routed_rows(&compiled)[0];
    assert_eq!([expected, bound, most], [64, 96, 256]);
    let mut session = Session::load(compiled, &Random::weights(1), &Options::default()).unwrap();
    let mut sent_under = |expert_of_row: &dyn Fn(u64) -> u64| {
        let mut call = session.prepare("main", &Random::inputs(1)).unwrap();
        let ids: Vec<u8> = (0..ROWS).flat_map(|row| (expert_of_row(row) as i32).to_le_bytes()).collect();
        call.input_mut("ids").unwrap().copy_from_slice(&ids);
        session.run(&mut call).unwrap();
        session.sent_bytes()[0].0
    };
    // Three peers get an index for each slot, and a flag.
    let indices = 3 * (bound + 1) * 4;
    assert_eq!(sent_under(&|row| row % 4), indices + 2 * 3 * expected * ROW_BYTES);
    // A quarter of each device's rows are for itself and the rest for the next, which has slots for half of those.
    assert!(sent_under(&|row| (row / most + u64::from(row % 4 > 0)) % 4) > indices + 2 * 3 * expected * ROW_BYTES);
    // Its own expert gets as many as it has slots for, and the next two the rest.
    let near = |row: u64| (row / most + row % most / bound) % 4;
    assert_eq!(sent_under(&near), indices + 2 * (most - bound) * ROW_BYTES);
}

#[test]
fn a_layer_sends_its_rows_five_times_and_the_report_states_the_bound() {
    let planned = by_experts(&layer("f32", 4096, 8, ROUTINGS[0]), "cpu", 4);
    let instructions = planned.outline().programs[0].procedures[0].instruction_counts();
    let ragged = instructions.filter_map(|(instruction, count)| match &instruction.kind {
        InstructionKind::Library(call) if count > 0 => call.ragged.map(|rows| rows.row_elements),
        _ => None,
    });
    // The input goes out in each pass, the output comes back, and so it is with their gradients. Nothing hidden travels.
    assert_eq!(ragged.collect::<Vec<_>>(), [16; 5]);
    let summary = planned.to_string();
    assert!(
        summary.contains("even routing (imbalance 1.00): a device sends each peer 512 of its 2048 rows"),
        "{summary}"
    );
    assert!(summary.contains("memory is planned for 768 (1.50 times that)"), "{summary}");
}

fn family(case: &str) -> Model {
    let options = ModelOptions { entries: vec!["train".into()], ..defined("B=8 S=24 LR=0.05") };
    Model::open(file(&format!("tests/cases/families/{case}")), &options).unwrap()
}

#[test]
fn families_train_under_it_with_every_other_kind_of_parallelism() {
    let cases = [
        ("deepseek_v3", "dp=4,ep=4,recompute=full"),
        ("deepseek_v3", "dp=2,cp=2,ep=4,zero=1"),
        ("deepseek_v3", "dp=2,tp=2,ep=4"),
        ("deepseek_v3", "dp=2,tp=2,ep=2,micro_batch=2"),
        ("deepseek_v3", "dp=2,pp=2,ep=2,micro_batch=2,schedule=zero-bubble"),
        ("gpt_oss", "dp=4,ep=2,zero=3"),
    ];
    for (case, strategy) in cases {
        let model = family(case);
        verify(&model, &following(&model, "cpu:4", strategy));
    }
}

#[test]
fn paired_passes_hide_it_on_gpus() {
    let scenario = || {
        let model = family("deepseek_v3");
        let planned = following(&model, "dgx-a100:2", "dp=2,pp=1,ep=2,micro_batch=2,schedule=dualpipe-v");
        crate::gpus::check(&model, &planned.compile().unwrap(), Random::weights(1), Options::default());
    };
    let output = VirtualGpus::new(2).run_test(scenario).unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}
