//! Every collective under every algorithm, against its definition; and the choice among the algorithms.
//!
//! The modules are written partitioned, so that no search stands between a test and the collective that it means.

use tg::Topology;
use tg::runtime::{Options, Plan, Random, Role, Scalar, Session, Tensor, TensorSource, TransportKind};
use tg_ir::plan::{CollectiveAlgorithm, InstructionKind};
use tg_passes::communicate::{CommunicationOptions, Overlap};
use tg_passes::lower::lower;
use tg_virtual_gpus::VirtualGpus;

/// A collective as the change of an f32 matrix from one layout to another, after a reduction over its rows, if any.
#[derive(Clone, Copy)]
struct Case(&'static str, [u64; 2], &'static str, Option<&'static str>, &'static str);

/// Among 1 to 9 devices these sizes leave shards unequal or empty. `last` gives everything to the last device.
const CASES: [Case; 11] = [
    Case("all_reduce", [10, 7], "[a, _]", Some("sum"), "[_, _]"),
    Case("all_reduce", [10, 23], "[a, _]", Some("max"), "[_, _]"),
    Case("all_reduce", [5, 1], "[a, _]", Some("min"), "[_, _]"),
    Case("reduce_scatter", [10, 7], "[a, _]", Some("sum"), "[_, a]"),
    Case("reduce", [10, 7], "[a, _]", Some("sum"), "[last, _]"),
    Case("all_gather", [7, 3], "[a, _]", None, "[_, _]"),
    Case("all_gather", [3, 11], "[_, a]", None, "[_, _]"),
    Case("all_to_all", [7, 11], "[a, _]", None, "[_, a]"),
    Case("broadcast", [1, 11], "[last, _]", None, "[_, _]"),
    Case("scatter", [1, 11], "[last, _]", None, "[_, a]"),
    Case("gather", [1, 11], "[_, a]", None, "[last, _]"),
];

/// A plan without code, with an entry for each list of cases.
fn lowered(entries: &[&[Case]], topology: &str, communication: CommunicationOptions) -> Plan {
    let topology = Topology::preset(topology).unwrap();
    let count = topology.device_count();
    let mut text = format!("tg-ir 1\nfile \"test\"\nmesh {{a: {count}}} devices {:?}\n", Vec::from_iter(0..count));
    for (number, cases) in entries.iter().enumerate() {
        let [mut inputs, mut nodes, mut outputs] = [const { String::new() }; 3];
        for (at, &Case(_, [rows, columns], from, reduction, to)) in cases.iter().enumerate() {
            let mut ty = format!("f32[{rows}, {columns}]");
            inputs += &format!("input x{at}: {ty} at 1\n");
            nodes += &format!("%x{at} = input x{at} : {ty} in {from} at 1\n");
            if let Some(reduction) = reduction {
                ty = format!("f32[1, {columns}]");
                nodes += &format!(
                    "%r{at} = reduce {reduction} [0] %x{at} : {ty} in [_, _] partial {reduction} over a at 1\n"
                );
            }
            nodes +=
                &format!("%y{at} = reshard %{}{at} : {ty} in {to} at 1\n", if reduction.is_some() { 'r' } else { 'x' });
            outputs += &format!("output y{at} = %y{at}\n");
        }
        text += &format!("entry e{number} {{\n{inputs}{nodes}{outputs}}}\n");
    }
    let text = text.replace("last", &format!("a{{{}0..1}}", "0..0, ".repeat(count - 1)));
    let module = tg_ir::text::parse("test", &text).unwrap_or_else(|error| panic!("{error:?}\n{text}"));
    let plan = lower(&module, &topology, communication);
    plan.verify().unwrap();
    plan
}

fn forced(algorithm: CollectiveAlgorithm) -> CommunicationOptions {
    CommunicationOptions { algorithm: Some(algorithm), overlap: Overlap::None, compression: None, ..Default::default() }
}

fn numbers(tensor: &Tensor) -> Vec<f64> {
    tensor.bytes.chunks(4).map(|bytes| Scalar::read(tensor.ty.dtype, bytes).as_f64()).collect()
}

/// Runs each entry with two unlike NaNs among the terms of its first column. Replicas must agree to the bit.
fn assert_defined(mut plan: Plan, entries: &[&[Case]], transports: &[TransportKind]) {
    tg_backends::generate(&mut plan).unwrap();
    for &transport in transports {
        let options = Options { check_replicas: true, transport, ..Options::default() };
        let mut session = Session::load(plan.clone(), &Random::weights(0), &options).unwrap();
        for (entry, (signature, cases)) in plan.entries.iter().zip(entries).enumerate() {
            let input = |port: &tg::runtime::Port| {
                let mut tensor = Random::inputs(entry as u64).tensor(Role::Inputs, port).unwrap();
                if port.ty.shape[1] > 1 {
                    tensor.bytes[..4].copy_from_slice(&f32::NAN.to_le_bytes());
                    let last_row = tensor.bytes.len() - 4 * port.ty.shape[1] as usize;
                    tensor.bytes[last_row..][..4].copy_from_slice(&0xffc0_1234_u32.to_le_bytes());
                }
                (port.name.clone(), tensor)
            };
            let inputs: std::collections::BTreeMap<_, _> = signature.inputs.iter().map(input).collect();
            let outputs = session.call(&signature.name, &inputs).unwrap();
            for (at, &Case(name, [_, columns], _, reduction, _)) in cases.iter().enumerate() {
                let x = numbers(&inputs[&format!("x{at}")]);
                let reduce = |column: usize| {
                    let terms = x[column..].iter().step_by(columns as usize).copied();
                    terms.reduce(|a, b| match reduction {
                        Some("max") if !(a + b).is_nan() => a.max(b),
                        Some("min") if !(a + b).is_nan() => a.min(b),
                        _ => a + b,
                    })
                };
                let expected = if reduction.is_some() { (0..columns as usize).filter_map(reduce).collect() } else { x };
                let (got, allowed) = (numbers(&outputs[at].1), if reduction == Some("sum") { 1e-5 } else { 0.0 });
                let agree = |(a, b): (&f64, &f64)| (a - b).abs() <= allowed || a.is_nan() && b.is_nan();
                assert!(got.len() == expected.len() && got.iter().zip(&expected).all(agree), "{name}: {got:?}\n{plan}");
            }
            let planned: Vec<_> = (0..plan.ranks.len()).map(|rank| plan.sent_bytes(entry, rank)).collect();
            assert_eq!(session.sent_bytes(), planned);
        }
    }
}

fn each_algorithm(topology: &str, transports: &[TransportKind]) {
    let entries: Vec<&[Case]> = CASES.chunks(1).collect();
    for &algorithm in CollectiveAlgorithm::ALL {
        let plan = lowered(&entries, topology, forced(algorithm));
        let used: Vec<_> = plan.collectives.iter().map(|each| (each.kind.to_string(), each.algorithm)).collect();
        let meant = CASES.iter().filter(|_| plan.ranks.len() > 1).map(|case| (case.0.to_string(), algorithm));
        assert_eq!(used, meant.collect::<Vec<_>>(), "on {topology}");
        assert_defined(plan, &entries, transports);
    }
}

#[test]
fn each_collective_equals_its_definition_on_cpus() {
    (1..=9).for_each(|count| each_algorithm(&format!("cpu:{count}"), &[TransportKind::Auto]));
}

#[test]
fn a_pair_swaps_its_long_terms_without_copying_its_own() {
    let entries: [&[Case]; 1] = [&[Case("all_reduce", [3, 20_001], "[a, _]", Some("sum"), "[_, _]")]];
    let plan = lowered(&entries, "cpu:2", forced(CollectiveAlgorithm::Direct));
    let mut actions = plan.program(0).procedures[0].instructions.iter().map(|each| &each.kind);
    assert!(
        actions.any(|action| matches!(action, InstructionKind::Exchange(exchange) if exchange.sends.len() == 1)),
        "{plan}"
    );
    assert_defined(plan, &entries, &[TransportKind::Auto]);
}

fn on_gpus(counts: impl IntoIterator<Item = usize>, scenario: impl Fn(&str)) {
    for count in counts {
        let machine = VirtualGpus { seed: count as u64, ..VirtualGpus::new(count) };
        let output =
            machine.run_test(|| scenario(&format!("dgx-a100:{}", VirtualGpus::from_environment().unwrap().count)));
        let output = output.unwrap();
        assert!(output.status.success(), "on {count} GPUs:\n{}", String::from_utf8_lossy(&output.stderr));
    }
}

#[test]
fn each_collective_equals_its_definition_on_gpus() {
    on_gpus(1..=9, |topology| each_algorithm(topology, &[TransportKind::Nccl, TransportKind::Peer]));
}

fn exchanges(plan: &Plan, rank: usize) -> usize {
    plan.program(rank).procedures[0].instructions.iter().filter(|each| each.kind.collective().is_some()).count()
}

#[test]
fn small_collectives_share_an_exchange() {
    let cases = [CASES, CASES].concat();
    on_gpus([4], |topology| {
        // What moves inputs may be prefetched, so it has buckets of its own.
        // The library has one bucket for each operation; a maximum or minimum is an all-to-all and an all-gather.
        for (algorithm, expected) in [(CollectiveAlgorithm::Direct, 2), (CollectiveAlgorithm::Library, 4 + 4 * 2)] {
            let plan =
                lowered(&[&cases], topology, CommunicationOptions { overlap: Overlap::Buckets, ..forced(algorithm) });
            assert_eq!((plan.collectives.len(), exchanges(&plan, 3)), (22, expected), "{plan}");
            assert_defined(plan, &[&cases], &[TransportKind::Nccl, TransportKind::Host]);
        }
    });
}

/// The first is sent in chunks that follow one another, and the second is more than the runtime adds at a time.
#[test]
fn long_collectives_go_in_chunks() {
    let broadcast = [Case("broadcast", [1, 300_001], "[last, _]", None, "[_, _]")];
    let reductions = ["[_, _]", "[_, a]"].map(|to| Case("", [3, 1_000_001], "[a, _]", Some("sum"), to));
    for algorithm in [CollectiveAlgorithm::Ring, CollectiveAlgorithm::Tree, CollectiveAlgorithm::DoubleBinaryTree] {
        let plan = lowered(&[&broadcast], "cpu:5", forced(algorithm));
        assert!(exchanges(&plan, 4) > 1, "{plan}");
        assert_defined(plan, &[&broadcast], &[TransportKind::Auto]);
    }
    for algorithm in [CollectiveAlgorithm::DoubleBinaryTree, CollectiveAlgorithm::Library] {
        assert_defined(lowered(&[&reductions], "cpu:3", forced(algorithm)), &[&reductions], &[TransportKind::Auto]);
    }
}

#[test]
fn the_algorithm_follows_the_size_and_the_topology() {
    use CollectiveAlgorithm::*;
    let chosen = |topology: &str, reduction, rows: u64, columns: u64| {
        let case = [Case("", [rows, columns], if rows == 1 { "[last, _]" } else { "[a, _]" }, reduction, "[_, _]")];
        lowered(&[&case], topology, CommunicationOptions::default()).collectives[0].algorithm
    };
    let by_size = |topology, reduction, rows| [64, 1 << 26].map(|columns| chosen(topology, reduction, rows, columns));
    // One step beats any number when there is little to send. NCCL's sum is trusted, but never its maximum.
    assert_eq!(by_size("dgx-h100", Some("sum"), 16), [Direct, Library]);
    assert_eq!(by_size("dgx-h100", Some("max"), 16), [Direct, Direct]);
    // Between machines, each NIC should carry only its share.
    assert_eq!(by_size("dgx-h100:16", Some("max"), 16), [Direct, Hierarchical]);
    // The root of a long broadcast sends it once, not seven times.
    assert!(matches!(by_size("dgx-h100", None, 1), [Direct, Ring | DoubleBinaryTree]));
    assert_eq!(by_size("cpu:4", Some("sum"), 16), [Direct, Direct]);
    assert_eq!(by_size("dgx-h100:1024", Some("sum"), 1024), [Library, Library]);
}

#[test]
fn a_plan_for_many_devices_lists_no_peers() {
    let cases = [
        Case("all_reduce", [4096, 1001], "[a, _]", Some("max"), "[_, _]"),
        Case("reduce_scatter", [4096, 128_256], "[a, _]", Some("sum"), "[_, a]"),
        Case("all_gather", [100, 64], "[a, _]", None, "[_, _]"),
    ];
    let plan = lowered(&[&cases], "dgx-h100:4096", CommunicationOptions::default());
    let instructions = plan.programs.iter().flat_map(|program| &program.procedures[0].instructions);
    assert!(plan.programs.len() <= 4 && instructions.clone().count() < 80, "{} programs", plan.programs.len());
    assert!(instructions.clone().all(|each| !matches!(each.kind, InstructionKind::Exchange(_))));
}

/// Llama-3 8B with one sequence of 8,192 tokens for each of 64 GPUs.
#[test]
fn data_parallel_training_hides_its_gradient_reductions() {
    let sizes = "B=64 S=8192 LAYERS=32 D=4096 HEADS=32 KV_HEADS=8 FFN=14336 VOCAB=128256 TIED=false T=bf16";
    let options = tg::SearchOptions { strategy: "dp=64,zero=1".parse().unwrap(), ..Default::default() };
    let planned =
        crate::harness::plan(&crate::harness::example_with("llama", sizes, &["train"]), "dgx-h100:64", &options);
    let (plan, topology) = (planned.outline(), Topology::preset("dgx-h100:64").unwrap());
    let (simulation, timelines) = tg_passes::simulate::simulate_with_timelines(plan, 0, &topology);
    let collective = |step: &tg_passes::simulate::SimulatedStep| {
        let id = plan.program(step.rank).procedures[0].instructions[step.instruction].kind.collective()?.0;
        Some(&plan.collectives[id.index()]).filter(|each| each.kind.to_string().contains("reduce"))
    };
    // The embedding's gradient is made last, so nothing is left to hide it.
    let last = timelines[0].steps.iter().filter_map(collective).rfind(|each| each.bytes.0 >= 2 * 128_256 * 4096);
    let time = |steps: &mut dyn Iterator<Item = &tg_passes::simulate::SimulatedStep>| -> f64 {
        steps
            .filter(|step| collective(step).is_some_and(|own| !std::ptr::eq(own, last.unwrap())))
            .map(|step| (step.end - step.start).0)
            .sum()
    };
    let all = time(&mut timelines[0].steps.iter().filter(|step| step.rank == 0));
    let exposed = time(&mut simulation.critical_path.iter());
    println!("{exposed} s of {all} s of gradient reductions are exposed");
    assert!(all > 0.03 && exposed < 0.1 * all, "{exposed} of {all}\n{planned}");
}
