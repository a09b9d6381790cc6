//! Compiled plans through the CUDA runtime, on virtual GPUs.

use crate::attention;
use crate::differential::seeds;
use crate::harness::{example, failure, plan, source, spread};
use crate::random_program::generate;
use std::collections::BTreeSet;
use std::process::{Command, Output};
use tg::runtime::{Options, Plan, Random, Session, TransportKind, Unverified};
use tg::runtime::{Role, Tensor, TensorSource};
use tg::verify::ReferenceInterpreter;
use tg::{Model, SearchOptions};
use tg_ir::kernel::KernelConfig;
use tg_ir::plan::{CodeImage, CollectiveAlgorithm, InstructionKind, Kernel, Launch};
use tg_passes::select::candidates;
use tg_virtual_gpus::{Architecture, FAULT_STATUS, VirtualGpus, call_counts};

const MLP: &str = "B=1 D=32";
const GPT2: &str = "S=16 LAYERS=2 D=32 HEADS=4 VOCAB=67 POSITIONS=16";
const COUNTS: [usize; 5] = [1, 2, 3, 4, 8];
const TRANSPORTS: [(TransportKind, &str); 3] =
    [(TransportKind::Nccl, "nccl"), (TransportKind::Peer, "peer"), (TransportKind::Host, "host")];

fn stderr(output: &Output) -> String {
    String::from_utf8_lossy(&output.stderr).into_owned()
}

/// Runs a scenario on each number of GPUs.
fn on_each_count(scenario: impl Fn(usize)) {
    for count in COUNTS {
        let machine = VirtualGpus { seed: count as u64, ..VirtualGpus::new(count) };
        let output = machine.run_test(|| scenario(VirtualGpus::from_environment().unwrap().count)).unwrap();
        assert!(output.status.success(), "on {count} GPUs:\n{}", stderr(&output));
    }
}

/// Runs a scenario on one GPU of a compute capability.
pub fn on_virtual_gpu(capability: u32, scenario: impl FnOnce()) {
    let machine = VirtualGpus { architecture: Architecture(capability), ..VirtualGpus::new(1) };
    let output = machine.run_test(scenario).unwrap();
    assert!(output.status.success(), "{}", stderr(&output));
}

fn compile(model: &Model, gpus: usize, options: &SearchOptions) -> Plan {
    let plan = plan(model, &format!("dgx-a100:{gpus}"), options).compile().unwrap();
    assert_eq!(plan.ranks.len(), gpus);
    plan
}

/// Calls every entry twice, first step by step and then from graphs, and compares every replica with the interpreter.
/// Gives the transport that was used, if any bytes were sent.
pub fn check(model: &Model, plan: &Plan, weights: Random, options: Options) -> Option<&'static str> {
    let mut reference = ReferenceInterpreter::new(model, plan, &weights, None).unwrap();
    let mut session = Session::load(plan.clone(), &weights, &Options { check_replicas: true, ..options }).unwrap();
    let mut sent = 0;
    for (call, entry) in (0..2).flat_map(|call| (0..plan.entries.len()).map(move |entry| (call, entry))) {
        for comparison in reference.check(&mut session, entry, &Random::inputs(call)).unwrap() {
            assert!(comparison.is_ok(), "call {call} over {}: {comparison}", session.transport());
        }
        let planned: Vec<_> = (0..plan.ranks.len()).map(|rank| plan.sent_bytes(entry, rank)).collect();
        // What is sent for experts depends on the routing.
        if plan.collectives.iter().all(|collective| collective.routed_rows.is_none()) {
            assert_eq!(session.sent_bytes(), planned);
        }
        sent += planned.iter().map(|bytes| bytes.0).sum::<u64>();
    }
    (sent > 0).then(|| session.transport())
}

/// Checks a plan over each transport, or once if it sends nothing, and says whether it sends anything.
pub fn check_each_transport(model: &Model, plan: &Plan, weights: Random) -> bool {
    TRANSPORTS.into_iter().all(|(transport, name)| {
        let used = check(model, plan, weights, Options { transport, ..Options::default() });
        used.inspect(|&used| assert_eq!(used, name)).is_some()
    })
}

fn check_example(name: &str, sizes: &str) {
    on_each_count(|gpus| {
        for dtype in ["f32", "bf16"] {
            let model = example(name, &format!("{sizes} T={dtype}"));
            let (alone, plan) = (plan(&model, "dgx-a100:1", &spread()), compile(&model, gpus, &spread()));
            let share = |rank| plan.flops(0, rank).0 * gpus as f64 / alone.outline().flops(0, 0).0;
            let shares: Vec<f64> = (0..gpus).map(share).collect();
            assert!(shares.iter().all(|share| (0.4..1.6).contains(share)), "shares {shares:?}");
            assert_eq!(check_each_transport(&model, &plan, Random::weights(1)), gpus > 1);
        }
    });
}

#[test]
fn the_perceptron_is_right_over_each_transport() {
    check_example("mlp", MLP);
}

#[test]
fn gpt2_is_right_over_each_transport() {
    check_example("gpt2", GPT2);
}

#[test]
fn attention_and_its_gradients_are_right_on_both_kinds_of_core() {
    on_virtual_gpu(80, || {
        let programs = ["f32", "bf16", "f16"].map(attention::programs);
        for model in programs[0].iter().chain(&programs[1]).chain(&programs[2][..1]) {
            check(model, &compile(model, 1, &spread()), Random::weights(1), Options::default());
        }
    });
}

/// Runs attention and its gradients with the first candidate of each kernel, then with the second, and so on.
fn check_every_flash(preset: &str, expected: &[&str]) {
    let topology = tg::Topology::preset(preset).unwrap();
    let (processor, mut seen) = (topology.device(tg::DeviceId(0)).processor, BTreeSet::new());
    for (width, settings) in [(64, "causal: true, offset: 9"), (128, "mask: keep")] {
        let model = source(&format!(
            "entry main(q: bf16[1, 2, 259, {width}], k: bf16[1, 1, 261, {width}], v: bf16[1, 1, 261, {width}], keep: bool[261]) {{
                let y = attention(q[:, :128 / {width}], k, v, {settings});
                output y = y;
                output gradients = grad(sum(cast(y, f32) * cast(k[:, :, 2:], f32)), [q, k, v]);
            }}"
        ));
        let mut plan = crate::harness::plan(&model, preset, &spread()).outline().clone();
        let attends = |kernel: &Kernel| kernel.nest.attention().map(|_| candidates(&kernel.nest, &processor));
        let all: Vec<Vec<KernelConfig>> =
            plan.kernels.iter().map(|kernel| attends(kernel).unwrap_or_default()).collect();
        let weights = Random::weights(1);
        let expected =
            ReferenceInterpreter::new(&model, &plan, &weights, None).unwrap().call(0, &inputs(&plan)).unwrap();
        for number in 0..all.iter().map(Vec::len).max().unwrap() {
            for (kernel, config) in
                plan.kernels.iter_mut().zip(&all).filter_map(|(own, all)| Some((own, all.get(number)?)))
            {
                *kernel = Kernel::new(kernel.name.clone(), kernel.nest.clone(), config.clone());
                seen.insert(config.to_string());
            }
            let mut plan = plan.clone();
            tg_backends::generate(&mut plan).unwrap();
            let outputs = Session::load(plan, &weights, &Options::default()).unwrap().call("main", &Random::inputs(0));
            for (expected, (_, got)) in expected.iter().zip(outputs.unwrap()) {
                let comparison = expected.clone().compare(&got);
                assert!(comparison.is_ok(), "candidate {number} at width {width}: {comparison}");
            }
        }
    }
    assert!(expected.iter().all(|part| seen.iter().any(|config| config.contains(part))), "{seen:#?}");
}

fn inputs(plan: &Plan) -> Vec<Tensor> {
    plan.entries[0].inputs.iter().map(|port| Random::inputs(0).tensor(Role::Inputs, port).unwrap()).collect()
}

#[test]
fn every_flash_of_ampere() {
    on_virtual_gpu(80, || check_every_flash("dgx-a100:1", &["tile 256x64x64", "tile 128x64x128", "tile 64x16x128"]));
}

#[test]
fn every_flash_of_hopper() {
    on_virtual_gpu(90, || {
        check_every_flash("dgx-h100:1", &["grouped cores, tile 128x128x128", "grouped cores, tile 64x32x64"])
    });
}

#[test]
fn random_programs_give_what_the_interpreter_does() {
    on_each_count(|gpus| {
        let mut communicating = 0;
        for seed in seeds(0..4).map(|number| 100_000 * gpus as u64 + number) {
            let program = generate(seed, ["f32", "bf16"][seed as usize % 2], Some(gpus));
            let model = Model::parse("random.tg", &program.source, &Default::default()).unwrap();
            for scramble in [None, Some(seed)] {
                eprintln!("seed {seed}, scrambled by {scramble:?}");
                let plan = compile(&model, gpus, &SearchOptions { scramble, ..spread() });
                communicating += usize::from(check_each_transport(&model, &plan, Random::inputs(seed)));
            }
        }
        assert!(gpus == 1 || communicating >= 4, "only {communicating} plans sent anything");
    });
}

#[test]
fn one_or_three_gpus_check_a_plan_for_eight() {
    for count in [1, 3] {
        let output = VirtualGpus::new(count).run_test(|| {
            let (model, options) = (example("mlp", MLP), Options { oversubscribe: true, ..Options::default() });
            assert_eq!(check(&model, &compile(&model, 8, &spread()), Random::weights(1), options), Some("peer"));
        });
        assert_eq!(stderr(&output.unwrap()), "");
    }
}

/// The plan without its wait of this number, if it has that many.
fn without_wait(plan: &Plan, number: u64) -> Option<Plan> {
    let mut plan = plan.clone();
    let instructions = &mut plan.programs[0].procedures[0].instructions;
    let mut waits = (0..instructions.len()).filter(|&at| matches!(instructions[at].kind, InstructionKind::Wait(_)));
    instructions.remove(waits.nth(number as usize)?);
    Some(plan)
}

/// The seed of the machine says which wait to remove.
#[test]
fn removing_any_event_is_caught_by_the_verifier_and_by_the_emulator() {
    // Each gather runs beside a matmul.
    let model = source(
        "mesh { d: 2 }
        entry main(x: f32[64, 64] on [d, _], w: f32[64, 64] on [_, _]) {
            let a = (x @ w on [d, _]) on [_, _];
            let h = (tanh(x) @ w on [d, _]) @ a on [d, _];
            let b = h on [_, _];
            output y = (tanh(h) @ w on [d, _]) @ b on [d, _];
        }",
    );
    let plan = compile(&model, 2, &SearchOptions { exact_math: true, ..spread() });
    let run_unverified = || {
        let broken = without_wait(&plan, VirtualGpus::from_environment().unwrap().seed).unwrap();
        // SAFETY: the devices are emulated, and check every access.
        let unverified = Some(unsafe { Unverified::new() });
        check(&model, &broken, Random::weights(1), Options { unverified, ..Options::default() });
    };
    let mut removed = 0;
    while let Some(broken) = without_wait(&plan, removed) {
        let output = VirtualGpus { seed: removed, ..VirtualGpus::new(2) }.run_test(run_unverified).unwrap();
        assert_eq!(output.status.code(), Some(FAULT_STATUS), "wait {removed}: {}", stderr(&output));
        let refusal = Session::load(broken, &Random::weights(1), &Options::default()).err().unwrap();
        assert!(refusal.to_string().contains("no event orders them"), "{refusal}");
        removed += 1;
    }
    assert!(removed >= 4, "the plan has only {removed} waits");
}

fn tg_run(plan: &Plan, machine: &VirtualGpus, flags: &str) -> Output {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, plan.to_bytes()).unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_tg-run"));
    machine.apply(command.arg(file.path()).arg("--random").args(flags.split_whitespace())).unwrap().output().unwrap()
}

/// Which calls the driver and NCCL received, from `tg-run` with these flags.
fn calls(plan: &Plan, flags: &str) -> impl Fn(&str) -> usize + use<> {
    let log = tempfile::NamedTempFile::new().unwrap();
    let machine = VirtualGpus { call_log: Some(log.path().into()), ..VirtualGpus::new(plan.ranks.len()) };
    assert_eq!(stderr(&tg_run(plan, &machine, flags)), "");
    let counts = call_counts(log.path()).unwrap();
    move |name| counts.get(name).copied().unwrap_or(0)
}

#[test]
fn each_transport_makes_its_own_calls_and_repeated_calls_replay_graphs() {
    let plan =
        compile(&example("mlp", MLP), 2, &SearchOptions { collective: Some(CollectiveAlgorithm::Direct), ..spread() });
    let [nccl, peer, host] = TRANSPORTS.map(|(_, name)| calls(&plan, &format!("--transport {name}")));
    let used = |name| [&nccl, &peer, &host].map(|count| count(name) > 0);
    assert_eq!([used("ncclSend"), used("cuMemcpyPeerAsync")], [[true, false, false], [false, true, false]]);
    assert_eq!(host("cuMemcpyHtoDAsync_v2"), peer("cuMemcpyHtoDAsync_v2") + peer("cuMemcpyPeerAsync"));

    // Kernels are launched for the first call and for the capture, and never again.
    let (once, replayed, eager) =
        (nccl("cuLaunchKernel"), calls(&plan, "--steps 5"), calls(&plan, "--steps 5 --no-graphs"));
    assert_eq!([replayed("cuLaunchKernel"), replayed("cuGraphLaunch")], [2 * once, 2 * 4]);
    assert_eq!([eager("cuLaunchKernel"), eager("cuGraphLaunch")], [5 * once, 0]);
    assert_eq!(replayed("cuMemAlloc_v2"), nccl("cuMemAlloc_v2"));
    assert!(calls(&plan, "--steps 2 --transport peer")("cuGraphLaunch") > 0);
}

#[test]
fn an_unsuitable_machine_gets_one_line_before_any_work() {
    let (model, log) = (example("mlp", MLP), tempfile::NamedTempFile::new().unwrap());
    let four = compile(&model, 4, &spread());
    let refused = |plan: &Plan, edit: fn(&mut VirtualGpus), flags: &str, expected: &[&str]| {
        let mut machine = VirtualGpus { call_log: Some(log.path().into()), ..VirtualGpus::new(4) };
        edit(&mut machine);
        let message = failure(tg_run(plan, &machine, flags), 1);
        assert!(message.lines().count() == 1 && expected.iter().all(|part| message.contains(part)), "{message}");
    };
    refused(&four, |it| it.driver_version = 0, "", &["needs an NVIDIA driver for CUDA 12.0", "none was found"]);
    refused(&four, |it| it.driver_version = 11_080, "", &["CUDA 12.0 or later", "this one is for CUDA 11.8"]);
    refused(&four, |it| it.count = 2, "", &["needs 4 GPUs, and this machine has 2", "--oversubscribe"]);
    refused(&four, |it| it.count = 0, "--oversubscribe", &["needs 1 GPU, and this machine has 0"]);
    refused(&four, |it| it.architecture = Architecture(75), "", &["capability 8.0 or later, and GPU 0", "has 7.5"]);
    refused(&four, |it| it.memory_bytes = 4096, "", &["on GPU 0", "KiB of memory, and only 4.00 KiB is free"]);
    refused(&four, |it| it.peer_access = false, "--transport peer", &["GPU 1 to have access to GPU 0"]);
    refused(&four, |it| it.nccl = false, "--transport nccl", &["NCCL 2.14 or later", "libnccl.so.2"]);
    refused(&four, |it| it.count = 2, "--transport nccl --oversubscribe", &["4 devices, and they share 2"]);

    let with_ptx = |directive: &str, value: &str| {
        let mut plan = four.clone();
        let CodeImage::Cuda { ptx, .. } = &mut plan.code[0].image else { unreachable!() };
        let line = ptx.lines().find(|line| line.starts_with(directive)).unwrap();
        *ptx = ptx.replace(line, &format!("{directive} {value}"));
        plan
    };
    refused(&with_ptx(".version", "8.7"), |it| it.driver_version = 12_040, "", &["CUDA 12.8 or later", "CUDA 12.4"]);
    refused(&with_ptx(".target", "sm_90a"), |it| it.architecture = Architecture(100), "", &["9.0 exactly", "has 10.0"]);
    let mut greedy = four.clone();
    let Launch::Cuda { shared_bytes, .. } = &mut greedy.kernels[0].launch else { unreachable!() };
    *shared_bytes = 160 << 10;
    refused(&greedy, |it| it.architecture = Architecture(86), "", &["163840 bytes of shared memory", "has 101376"]);

    let counts = call_counts(log.path()).unwrap();
    assert!(
        counts.contains_key("cuInit") && !counts.keys().any(|name| name.contains("Launch") || name.contains("Memcpy"))
    );
}
