//! Matches what a whole group does together: library calls, and calls of routines that communicate within a stage.

use super::InvalidPlan;
use super::exchanges::{Script, Site};
use crate::ids::{AxisId, CollectiveId, RoutineId};
use crate::plan::{InstructionKind, LibraryOp, Reach};
use crate::types::DType;
use rustc_hash::FxHashSet;
use std::collections::BTreeMap;

/// What all members must agree on.
#[derive(Clone, Copy, PartialEq)]
enum Agenda {
    Library(CollectiveId, LibraryOp, DType, u64),
    Routine(RoutineId),
}

/// The meetings of one program, each with the number of its line.
type Diary = Vec<(usize, Agenda)>;

/// The sites that take part in each meeting, with each rank replaced by its `stand_in`.
pub fn meetings(script: &Script, stand_in: &[usize]) -> Result<Vec<Vec<Site>>, InvalidPlan> {
    let (plan, stage) = (script.plan, script.plan.mesh.stage_axes());
    // For each kind of group and each program, its meetings.
    let mut diaries: BTreeMap<&[AxisId], Vec<Diary>> = BTreeMap::new();
    for (program, lines) in script.lines.iter().enumerate() {
        for (number, line) in lines.iter().enumerate() {
            let (axes, agenda) = match &*line.kind {
                InstructionKind::Library(it) => {
                    (&it.axes, Agenda::Library(it.collective, it.operation, it.dtype, it.elements))
                }
                InstructionKind::Call { routine, .. } if script.reaches[routine.index()] == Reach::Stage => {
                    (&stage, Agenda::Routine(*routine))
                }
                _ => continue,
            };
            diaries.entry(axes).or_insert_with(|| vec![vec![]; script.lines.len()])[program].push((number, agenda));
        }
    }
    let mut meetings = Vec::new();
    for (axes, diaries) in diaries {
        for mut group in script.groups(axes, stand_in) {
            let mut seen = FxHashSet::default();
            group.retain(|&rank| seen.insert(stand_in[rank]));
            let diary = |rank: usize| &diaries[plan.ranks[rank].program];
            let longest = group.iter().copied().max_by_key(|&rank| diary(rank).len()).unwrap_or(0);
            for (turn, &(line, agenda)) in diary(longest).iter().enumerate() {
                let site = |&rank: &usize| {
                    let fault = match diary(rank).get(turn) {
                        Some(&(line, theirs)) if theirs == agenda => return Ok((stand_in[rank], line)),
                        Some(&(line, _)) => format!("it meets {}, which is another call", script.locate((rank, line))),
                        None => format!("{} never makes this call", plan.mesh.devices[rank]),
                    };
                    Err(InvalidPlan { place: script.locate((longest, line)), fault })
                };
                meetings.push(group.iter().map(site).collect::<Result<_, _>>()?);
            }
        }
    }
    Ok(meetings)
}
