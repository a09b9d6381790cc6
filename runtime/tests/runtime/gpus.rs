//! The CUDA transports on virtual GPUs, whose streams run in an adversarial order.

use crate::plans::*;
use tg_ir::layout::Placement;
use tg_ir::plan::Peer::Member;
use tg_ir::plan::{ProgramTarget, Stream};
use tg_runtime::*;
use tg_virtual_gpus::VirtualGpus;

const TRANSPORTS: [(TransportKind, &str); 3] =
    [(TransportKind::Nccl, "nccl"), (TransportKind::Peer, "peer"), (TransportKind::Host, "host")];

fn on(machines: impl IntoIterator<Item = VirtualGpus>, scenario: impl Fn()) {
    for machine in machines {
        let output = machine.run_test(&scenario).unwrap();
        assert!(output.status.success(), "{machine:?}\n{}", String::from_utf8_lossy(&output.stderr));
    }
}

fn seeds(gpus: usize, seeds: u64) -> impl Iterator<Item = VirtualGpus> {
    (0..seeds).map(move |seed| VirtualGpus { seed, ..VirtualGpus::new(gpus) })
}

fn load(mut plan: Plan, options: Options) -> Session {
    plan.programs.iter_mut().for_each(|program| program.target = ProgramTarget::Cuda { capability: 80 });
    Session::load(plan, &tensors([]), &Options { check_replicas: true, ..options }).unwrap()
}

/// The first call is queued step by step, the second builds graphs, and the third only replays them.
fn assert_gathers(session: &mut Session) {
    let (x, plan) = (session.plan().entries[0].inputs[0].clone(), session.plan().clone());
    for seed in 0..3 {
        assert!(session.call("main", &Random::weights(seed)).unwrap()[0].1 == random_tensor(&x, seed));
        assert!(session.sent_bytes().into_iter().eq((0..plan.ranks.len()).map(|rank| plan.sent_bytes(0, rank))));
    }
}

fn wide_gather(devices: usize, each: u64) -> Plan {
    let mut plan = gather(devices, each);
    plan.entries[0].inputs[0].domain = tg_ir::plan::ValueDomain::Integers(tg_ir::check::Interval::new(0, 1 << 30));
    plan
}

#[test]
fn every_transport_gathers() {
    on(seeds(5, 4), || {
        for ((transport, name), devices) in TRANSPORTS.into_iter().flat_map(|each| [2, 3, 5].map(|n| (each, n))) {
            let mut session = load(wide_gather(devices, 33), Options { transport, ..Options::default() });
            assert_eq!((session.transport(), session.hardware()), (name, format!("{devices} × Emulated sm_80 GPU")));
            assert_gathers(&mut session);
        }
    });
}

#[test]
fn the_automatic_transport_is_the_best_that_works() {
    let machine = |nccl, peer_access| VirtualGpus { nccl, peer_access, ..VirtualGpus::new(3) };
    on([machine(true, true), machine(true, false), machine(false, true), machine(false, false)], || {
        let VirtualGpus { nccl, peer_access, .. } = VirtualGpus::from_environment().unwrap();
        let copies = if peer_access { "peer" } else { "host" };
        let shared = if peer_access { "peer" } else { "peer and host" };
        for (devices, expected) in [(1, "none"), (3, if nccl { "nccl" } else { copies }), (8, shared)] {
            let mut session = load(wide_gather(devices, 5), Options { oversubscribe: true, ..Options::default() });
            assert_eq!(session.transport(), expected);
            assert_gathers(&mut session);
        }
    });
}

/// One exchange of device 0 meets two of device 1 on different streams, and then overwrites what it sent.
#[test]
fn a_sender_waits_for_every_stream_of_its_receiver() {
    let receive =
        |offset, stream| tg_ir::plan::Instruction { stream, ..exchange(&[], &[(Member(0), at(offset))], 256) };
    let overwrite = tg_ir::plan::Instruction { stream: Stream::Communication, ..copy(768, 256, 256) };
    let plan = by_hand(vec![
        vec![exchange(&[(Member(1), at(256)), (Member(1), at(256))], &[], 256), overwrite],
        vec![receive(512, Stream::Communication), receive(768, Stream::Compute)],
    ]);
    on(seeds(2, 12), || {
        for (transport, _) in TRANSPORTS {
            let mut session = load(plan.clone(), Options { transport, ..Options::default() });
            for _ in 0..3 {
                assert_eq!(rows_after_a_call(&mut session), [2, 1, 2, 3, 0, 0]);
            }
        }
    });
}

/// It is more than all the pinned slots hold together.
#[test]
fn a_large_tensor_passes_through_the_pinned_slots() {
    on(seeds(1, 1), || {
        let x = port("x", DType::F32, &[4_500_001], Placement::Replicated);
        let outputs = load(identity(1, std::slice::from_ref(&x)), Options::default()).call("main", &Random::weights(0));
        assert!(outputs.unwrap()[0].1 == random_tensor(&x, 0));
    });
}
