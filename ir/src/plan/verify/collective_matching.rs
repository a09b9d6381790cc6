//! Collective matching: all ranks of a group must make the same collective calls in the same order.
//!
//! These are library calls, and calls of routines that communicate within a stage, whose group is the stage.

use super::InvalidPlan;
use super::unrolled_list::{UnrolledList, UnrolledPosition};
use crate::ids::{AxisId, CollectiveId, RoutineId};
use crate::plan::{InstructionKind, LibraryCall, LibraryOp, Reach};
use crate::types::DType;
use rustc_hash::FxHashSet;
use std::collections::BTreeMap;

/// What all ranks of a group must agree on.
#[derive(Clone, Copy, PartialEq)]
enum CallSignature {
    Library {
        collective: CollectiveId,
        operation: LibraryOp,
        dtype: DType,
        elements: u64,
        /// If it is ragged.
        row_elements: Option<u64>,
        /// If it is in a loop.
        most_rounds: Option<u64>,
    },
    Routine(RoutineId),
}

#[derive(Clone, Copy)]
struct CollectiveCall {
    /// Its index in its program's unrolled list.
    index: usize,
    signature: CallSignature,
}

/// For each program, the calls that it makes within one kind of group, in order.
type CallsByProgram = Vec<Vec<CollectiveCall>>;

/// The instructions that take part in each collective, with each rank replaced by its representative.
pub fn match_collectives(
    list: &UnrolledList,
    representatives: &[usize],
) -> Result<Vec<Vec<UnrolledPosition>>, InvalidPlan> {
    let stage_axes = list.plan.mesh.stage_axes();
    let mut collectives = Vec::new();
    for (axes, calls) in calls_by_axes(list, &stage_axes) {
        for mut group in list.distinct_groups(axes, representatives) {
            let mut seen = FxHashSet::default();
            group.retain(|&rank| seen.insert(representatives[rank]));
            collectives.extend(match_group(list, &group, &calls, representatives)?);
        }
    }
    Ok(collectives)
}

fn calls_by_axes<'a>(list: &'a UnrolledList, stage_axes: &'a [AxisId]) -> BTreeMap<&'a [AxisId], CallsByProgram> {
    let mut by_axes: BTreeMap<&[AxisId], CallsByProgram> = BTreeMap::new();
    for (program, instructions) in list.by_program.iter().enumerate() {
        let mut loop_end = 0;
        let mut rounds_of_loop = 0;
        for (index, instruction) in instructions.iter().enumerate() {
            let (axes, signature) = match *instruction.kind {
                InstructionKind::Library(LibraryCall {
                    ref axes,
                    collective,
                    operation,
                    dtype,
                    elements,
                    ragged,
                    ..
                }) => {
                    let row_elements = ragged.map(|rows| rows.row_elements);
                    let most_rounds = (index < loop_end).then_some(rounds_of_loop);
                    (
                        &axes[..],
                        CallSignature::Library { collective, operation, dtype, elements, row_elements, most_rounds },
                    )
                }
                InstructionKind::While { length, most_rounds, .. } => {
                    loop_end = index + 1 + length;
                    rounds_of_loop = most_rounds;
                    continue;
                }
                InstructionKind::Call { routine, .. } if list.reaches[routine.index()] == Reach::Stage => {
                    (stage_axes, CallSignature::Routine(routine))
                }
                _ => continue,
            };
            let calls = by_axes.entry(axes).or_insert_with(|| vec![vec![]; list.by_program.len()]);
            calls[program].push(CollectiveCall { index, signature });
        }
    }
    by_axes
}

fn match_group(
    list: &UnrolledList,
    group: &[usize],
    calls: &CallsByProgram,
    representatives: &[usize],
) -> Result<Vec<Vec<UnrolledPosition>>, InvalidPlan> {
    // All are compared with the rank that makes the most calls, so that no call goes unchecked.
    let busiest = group.iter().copied().max_by_key(|&rank| calls[list.program_of(rank)].len()).unwrap_or(0);
    let mut collectives = Vec::new();
    for (number, expected) in calls[list.program_of(busiest)].iter().enumerate() {
        let mut participants = Vec::with_capacity(group.len());
        for &rank in group {
            let fault = match calls[list.program_of(rank)].get(number) {
                Some(call) if call.signature == expected.signature => {
                    participants.push(UnrolledPosition { rank: representatives[rank], index: call.index });
                    continue;
                }
                Some(call) => {
                    let other = list.locate(UnrolledPosition { rank, index: call.index });
                    format!("it is matched with {other}, which is another call")
                }
                None => format!("{} never makes this call", list.plan.mesh.devices[rank]),
            };
            let place = list.locate(UnrolledPosition { rank: busiest, index: expected.index });
            return Err(InvalidPlan { entity: place, fault });
        }
        collectives.push(participants);
    }
    Ok(collectives)
}
