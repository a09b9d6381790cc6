use crate::plans::*;
use tg_ir::ids::{AxisId, EventId, SlotId};
use tg_ir::layout::Placement;
use tg_ir::module::StorageKind;
use tg_ir::op::Reduction;
use tg_ir::plan::Peer::{Ahead, Member};
use tg_ir::plan::{Exchange, InstructionKind, Plan, PlanFileError, Stream};
use tg_ir::types::DType;

#[track_caller]
fn refused(plan: &Plan, fault: &str) {
    let message = plan.verify().expect_err(fault).to_string();
    assert!(message.contains(fault), "{message}");
}

fn its_exchange(plan: &mut Plan) -> &mut Exchange {
    let InstructionKind::Exchange(exchange) = &mut instructions(plan, 0)[3].kind else { unreachable!() };
    exchange
}

#[test]
fn each_kind_of_fault_is_named() {
    type Edit = fn(&mut Plan);
    let faults: [(Edit, &str); 19] = [
        (|plan| plan.mesh.axes[0].size = 4, "do not multiply"),
        (|plan| plan.ranks[1].program = 1, "has no program"),
        (|plan| plan.ranks[1].table.push(0), "differ in length"),
        (|plan| plan.programs[0].procedures[0].outputs.clear(), "each input and output"),
        (|plan| plan.entries[0].inputs[0].layout.0[0] = split(0, 11, 3), "tensor `x`: its layout does not suit"),
        (|plan| plan.entries[0].outputs[0].layout.0[0] = Placement::Partial(Reduction::Sum), "partial"),
        (|plan| plan.programs[0].arena.0 = 550, "y: bytes 512..560 are outside"),
        (|plan| plan.programs[0].table = 256, "overlaps"),
        (|plan| plan.programs[0].procedures[0].inputs[0] += 4, "not a multiple of 256"),
        (|plan| plan.ranks[2].table[1] = 1 << 20, "outside the arena"),
        (|plan| plan.ranks[2].table[1] = -1024, "outside the arena"),
        (|plan| plan.ranks[2].table[1] = 20, "on device 2 (test.tg:3): it writes bytes that another"),
        (|plan| _ = instructions(plan, 0).remove(1), "not recorded"),
        (|plan| _ = instructions(plan, 0).remove(2), "races with instruction 0"),
        (|plan| instructions(plan, 0).swap(0, 1), "races with instruction 1"),
        (|plan| its_exchange(plan).sends[0].bytes.0 = 8, "sends 8 bytes of c0 where"),
        (|plan| _ = its_exchange(plan).receives.pop(), "never receives"),
        (|plan| its_exchange(plan).axes = vec![AxisId(1)], "an axis that the mesh lacks"),
        (|plan| its_exchange(plan).sends[0].address.shift = Some(SlotId(3)), "no slot 3"),
    ];
    assert_eq!(gather(3, 4).verify(), Ok(()));
    for (edit, fault) in faults {
        let mut plan = gather(3, 4);
        edit(&mut plan);
        refused(&plan, fault);
    }
}

#[test]
fn an_input_may_not_lie_on_a_param() {
    let mut plan = gather(2, 4);
    let offset = store(&mut plan, StorageKind::Param, port("w", DType::F32, &[2], Placement::Replicated));
    plan.programs[0].procedures[0].inputs[0] = offset;
    refused(&plan, "overlaps");
}

#[test]
fn a_buffer_that_is_being_sent_may_be_read_but_not_written() {
    let mut plan = gather(2, 4);
    plan.ranks.iter_mut().for_each(|member| member.table = vec![0, 16]);
    instructions(&mut plan, 0).push(copy(512, 256, 16));
    assert_eq!(plan.verify(), Ok(()));
    instructions(&mut plan, 0).push(copy(256, 512, 1));
    refused(&plan, "instruction 5 of `main` on device 0 (test.tg:3): it races with instruction 3");
    let order = [
        (Stream::Communication, InstructionKind::Record(EventId(1))),
        (Stream::Compute, InstructionKind::Wait(EventId(1))),
    ];
    instructions(&mut plan, 0).splice(5..5, order.map(|(stream, action)| on(stream, action)));
    assert_eq!(plan.verify(), Ok(()));
}

#[test]
fn sends_that_need_a_buffer_are_a_deadlock() {
    let mut ring = by_hand(vec![vec![]; 4]);
    ring.programs.truncate(1);
    ring.ranks.iter_mut().for_each(|member| member.program = 0);
    *instructions(&mut ring, 0) =
        vec![exchange(&[(Ahead(1), at(256))], &[], 8), exchange(&[], &[(Ahead(3), at(512))], 8)];
    refused(&ring, "waits in a cycle");

    // With its ends opened it is a chain. The program of the inner devices still seems to wait for itself.
    let mut chain = ring;
    chain.programs = vec![chain.programs[0].clone(); 3];
    (chain.ranks[0].program, chain.ranks[3].program) = (1, 2);
    instructions(&mut chain, 1).remove(1);
    instructions(&mut chain, 2).remove(0);
    assert_eq!(chain.verify(), Ok(()));
}

#[test]
fn the_two_ways_to_name_a_peer_match_in_order() {
    let sized = |mut instruction: tg_ir::plan::Instruction| {
        let InstructionKind::Exchange(exchange) = &mut instruction.kind else { unreachable!() };
        (1..).zip(exchange.sends.iter_mut().chain(&mut exchange.receives)).for_each(|(size, each)| each.bytes.0 = size);
        vec![instruction]
    };
    let sends = exchange(&[(Ahead(1), at(256)), (Member(1), at(256)), (Ahead(1), at(256))], &[], 1);
    let receives = exchange(&[], &[(Member(0), at(256)), (Member(0), at(512)), (Ahead(1), at(768))], 1);
    assert_eq!(by_hand(vec![sized(sends), sized(receives)]).verify(), Ok(()));
}

/// Visiting every device's every transfer would take 10^9 steps.
#[test]
fn many_devices_with_one_program_are_verified() {
    let mut plan = identity(16384, &[port("x", DType::F32, &[16384, 128], split(0, 16384, 16384))]);
    let step = |ahead: usize| exchange(&[(Ahead(ahead), at(256))], &[(Ahead(16384 - ahead), at(512))], 256);
    *instructions(&mut plan, 0) = (1..16384).chain(1..16384).map(step).collect();
    assert_eq!(plan.verify(), Ok(()));
}

#[test]
fn a_file_is_read_back_only_if_it_is_whole() {
    let plan = gather(3, 4);
    let bytes = plan.to_bytes();
    assert_eq!(Plan::from_bytes(&bytes), Ok(plan));
    for length in 1..bytes.len() {
        assert!(matches!(Plan::from_bytes(&bytes[..length]), Err(PlanFileError::Truncated { .. })));
        let mut altered = bytes.clone();
        altered[length] ^= 1;
        assert!(Plan::from_bytes(&altered).is_err());
    }
    assert_eq!(Plan::from_bytes(&[&bytes[..], &[0]].concat()), Err(PlanFileError::Altered));
    assert_eq!(Plan::from_bytes(&[&bytes[..8], &[3, 0, 0, 0]].concat()), Err(PlanFileError::Version(3)));
    assert_eq!(Plan::from_bytes(b"entry main() {}"), Err(PlanFileError::NotAPlan));
}
