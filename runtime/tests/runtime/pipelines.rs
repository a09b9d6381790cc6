//! Routines, bases, holders and library calls, in plans of stages that run different programs.

use crate::plans::*;
use tg_ir::ids::{AxisId, BaseId, CollectiveId, EventId, RoutineId};
use tg_ir::layout::{Layout, Mesh, MeshAxis, Placement};
use tg_ir::module::StorageKind;
use tg_ir::plan::Peer::Member;
use tg_ir::plan::*;
use tg_ir::types::DType;
use tg_ir::units::Bytes;
use tg_runtime::{Options, Session, TransportKind};
use tg_virtual_gpus::VirtualGpus;

const ROW: u64 = 256;
const BATCHES: u64 = 5;
/// The offsets of the input or output, of two frames, and of the routine's own buffer.
const ENDS: u64 = ROW;
const FRAMES: [u64; 2] = [6 * ROW, 7 * ROW];
const OWN: u64 = 8 * ROW;

fn based(base: u32, offset: u64) -> ArenaAddress {
    ArenaAddress { base: Some(BaseId(base)), ..at(offset) }
}

fn call(bases: [u64; 2]) -> Instruction {
    on(Stream::Compute, InstructionKind::Call { routine: RoutineId(0), bases: bases.into() })
}

/// Three stages of two devices. `x: u8[5, 2, 256]` enters the first a micro-batch at a time, the two devices of each
/// stage swap their rows, and `y` leaves the last. The sends and receives are in the routine or in the main list.
fn pipeline(inside: bool) -> Plan {
    let held = |name, stage| Port {
        layout: Layout(vec![Placement::Replicated, split(1, 2, 2)]),
        holders: Holders::Stages(vec![stage]),
        ..port(name, DType::U8, &[BATCHES, 2, ROW], Placement::Replicated)
    };
    let mut plan = identity(6, &[held("x", 0)]);
    plan.mesh.axes = vec![MeshAxis { name: Mesh::PIPELINE.into(), size: 3 }, MeshAxis { name: "a".into(), size: 2 }];
    plan.entries[0].outputs = vec![held("y", 2)];
    plan.programs[0].arena = Bytes(10 * ROW);
    plan.programs = vec![plan.programs[0].clone(); 3];
    plan.ranks.iter_mut().enumerate().for_each(|(rank, member)| member.program = rank / 2);
    let (collective, axes, operation) = (CollectiveId(0), vec![AxisId(1)], LibraryOp::AllGather);
    let (dtype, from, to) = (DType::U8, based(0, 0), at(OWN));
    let gather = LibraryCall { collective, axes, operation, dtype, elements: ROW, from, to, adder: None, ragged: None };
    for (stage, program) in plan.programs.iter_mut().enumerate() {
        let work = vec![
            on(Stream::Communication, InstructionKind::Library(gather.clone())),
            on(Stream::Communication, InstructionKind::Record(EventId(0))),
            on(Stream::Compute, InstructionKind::Wait(EventId(0))),
            on(
                Stream::Compute,
                InstructionKind::Copy {
                    from: ArenaAddress { shift: Some(tg_ir::ids::SlotId(0)), ..at(OWN) },
                    to: based(1, 0),
                    bytes: Bytes(ROW),
                },
            ),
        ];
        let around = |middle: Vec<Instruction>, [from, to]: [ArenaAddress; 2]| -> Vec<Instruction> {
            let before = (stage > 0).then(|| exchange(&[], &[(Member(stage - 1), from)], ROW));
            let after = (stage < 2)
                .then(|| Instruction { stream: Stream::Compute, ..exchange(&[(Member(stage + 1), to)], &[], ROW) });
            before.into_iter().chain(middle).chain(after).collect()
        };
        let batch = |number| {
            let end = ENDS + number * ROW;
            let bases = [if stage == 0 { end } else { FRAMES[0] }, if stage == 2 { end } else { FRAMES[1] }];
            if inside { vec![call(bases)] } else { around(vec![call(bases)], bases.map(at)) }
        };

        program.procedures[0].instructions = (0..BATCHES).flat_map(batch).collect();
        program.procedures[0].routines = vec![if inside { around(work, [based(0, 0), based(1, 0)]) } else { work }];
    }
    plan.ranks
        .iter_mut()
        .enumerate()
        .for_each(|(rank, member)| member.table = vec![(1 - rank as i64 % 2) * ROW as i64]);
    plan
}

fn assert_swaps(plan: Plan, options: &Options) {
    let planned: Vec<Bytes> = (0..6).map(|rank| plan.sent_bytes(0, rank)).collect();
    assert_eq!(planned, [2, 2, 2, 2, 1, 1].map(|rows| Bytes(rows * BATCHES * ROW)));
    let mut session = Session::load(plan, &tensors([]), &Options { check_replicas: true, ..options.clone() }).unwrap();
    for _ in 0..3 {
        assert_eq!(rows_after_a_call(&mut session), [1, 0, 3, 2, 5, 4, 7, 6, 9, 8]);
        assert_eq!(session.sent_bytes(), planned);
    }
}

#[test]
fn micro_batches_pass_through_the_stages_on_cpus() {
    [false, true].into_iter().for_each(|inside| assert_swaps(pipeline(inside), &Options::default()));
}

#[test]
fn micro_batches_pass_through_the_stages_over_each_gpu_transport() {
    for seed in 0..3 {
        let output = VirtualGpus { seed, ..VirtualGpus::new(6) }.run_test(|| {
            for transport in [TransportKind::Nccl, TransportKind::Peer, TransportKind::Host] {
                for mut plan in [false, true].map(pipeline) {
                    plan.programs
                        .iter_mut()
                        .for_each(|program| program.target = ProgramTarget::Cuda { capability: 80 });
                    assert_swaps(plan, &Options { transport, ..Options::default() });
                }
            }
        });
        assert_eq!(String::from_utf8_lossy(&output.unwrap().stderr), "");
    }
}

#[test]
fn a_tied_weight_is_loaded_on_its_two_stages_only() {
    let mut plan = pipeline(false);
    let tied = Port { name: "w".into(), holders: Holders::Stages(vec![0, 2]), ..plan.entries[0].inputs[0].clone() };
    for (stage, program) in plan.programs.iter_mut().enumerate() {
        program.storage = vec![if stage == 1 { 0 } else { program.arena.0 }];
        program.arena.0 += if stage == 1 { 0 } else { BATCHES * ROW };
    }
    let w = counting(&tied.ty);
    plan.storage.push(StoredTensor { kind: StorageKind::Param, port: tied });
    assert!(plan.to_string().contains("in stages 0, 2") && plan.to_string().contains("to @0+base 1"), "{plan}");
    let options = Options { check_replicas: true, ..Options::default() };
    assert!(Session::load(plan.clone(), &tensors([("w", w.clone())]), &options).unwrap().stored("w").unwrap() == w);
    plan.storage[0].port.holders = Holders::All;
    assert!(plan.verify().unwrap_err().to_string().contains("overlaps"));
}

#[test]
fn each_fault_of_a_pipeline_is_named() {
    fn routine(plan: &mut Plan) -> &mut Vec<Instruction> {
        &mut plan.programs[1].procedures[0].routines[0]
    }
    /// Gives the second device of the middle stage a program of its own.
    fn single_out(plan: &mut Plan) {
        plan.programs.push(plan.programs[1].clone());
        plan.ranks[3].program = 3;
    }
    type Edit = fn(&mut Plan);
    let faults: [(Edit, &str); 14] = [
        (|plan| plan.entries[0].inputs[0].holders = Holders::Stages(vec![3]), "a stage that the mesh lacks"),
        (|plan| plan.mesh.axes[0].name = "other".into(), "has no pipeline"),
        (|plan| plan.programs[1].procedures[0].routines.clear(), "has no routine 0"),
        (|plan| routine(plan).push(call(FRAMES)), "cannot make a call"),
        (|plan| instructions(plan, 1)[0] = exchange(&[], &[(Member(0), based(0, 0))], ROW), "outside a routine"),
        (|plan| instructions(plan, 1)[1] = call([FRAMES[0], 10 * ROW]), "outside the arena"),
        (|plan| instructions(plan, 1)[1] = call([FRAMES[0]; 2]), "from base 0 and from base 1"),
        (|plan| instructions(plan, 1)[1] = call([OWN, FRAMES[1]]), "from no base and from base 0"),
        (
            |plan| instructions(plan, 1)[1].kind = InstructionKind::Call { routine: RoutineId(0), bases: vec![0] },
            "no base 1",
        ),
        (|plan| _ = routine(plan).remove(2), "races with instruction 0 of routine 0"),
        (
            |plan| {
                routine(plan).iter_mut().for_each(|each| each.stream = Stream::Compute);
            },
            "races with instruction 0 of `main`",
        ),
        (|plan| _ = instructions(plan, 1).pop(), "never sends"),
        (
            |plan| {
                single_out(plan);
                routine(plan).remove(0);
            },
            "device 2 never makes this call",
        ),
        (
            |plan| {
                single_out(plan);
                instructions(plan, 1).remove(1);
            },
            "device 2 never makes this call",
        ),
    ];
    for (edit, fault) in faults {
        let mut plan = pipeline(false);
        edit(&mut plan);
        let message = plan.verify().expect_err(fault).to_string();
        assert!(message.contains(fault), "{fault}: {message}");
    }
}

/// Neighbouring stages that both send before they receive wait for ever, unless they do both in one exchange.
#[test]
fn stages_that_send_to_each_other_must_do_it_at_once() {
    let mut plan = pipeline(false);
    for (stage, other) in [(0, 1), (1, 0)] {
        let apart = [exchange(&[(Member(other), at(OWN))], &[], 8), exchange(&[], &[(Member(other), at(OWN + 8))], 8)];
        instructions(&mut plan, stage).extend(apart);
    }
    assert!(plan.verify().unwrap_err().to_string().contains("waits in a cycle"));
    for (stage, other) in [(0, 1), (1, 0)] {
        let list = instructions(&mut plan, stage);
        list.truncate(list.len() - 2);
        list.push(exchange(&[(Member(other), at(OWN))], &[(Member(other), at(OWN + 8))], 8));
    }
    assert_eq!(plan.verify(), Ok(()));
}
