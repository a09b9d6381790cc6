//! One list of instructions as all programs run it, which is what the checks of communication work on.
//!
//! Those checks take a **representative** for each rank: a rank that does the same, and is checked in its place. A rank
//! may be its own.

use crate::ids::{AxisId, RoutineId};
use crate::plan::{Plan, Reach, UnrolledInstruction};
use rustc_hash::FxHashSet;

/// One instruction of an [`UnrolledList`], as one rank runs it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct UnrolledPosition {
    pub rank: usize,
    pub index: usize,
}

/// The main list or a routine of one entry, with the routines that reach other stages inlined.
pub struct UnrolledList<'a> {
    pub plan: &'a Plan,
    entry: usize,
    /// One for each routine of the entry.
    pub reaches: &'a [Reach],
    pub by_program: Vec<Vec<UnrolledInstruction<'a>>>,
}

impl<'a> UnrolledList<'a> {
    pub fn new(plan: &'a Plan, entry: usize, list: Option<RoutineId>, reaches: &'a [Reach]) -> Self {
        Self { plan, entry, reaches, by_program: plan.unrolled_programs(entry, list, reaches) }
    }

    pub fn program_of(&self, rank: usize) -> usize {
        self.plan.ranks[rank].program
    }

    pub fn instructions_of(&self, rank: usize) -> &[UnrolledInstruction<'a>] {
        &self.by_program[self.program_of(rank)]
    }

    pub fn locate(&self, UnrolledPosition { rank, index }: UnrolledPosition) -> String {
        self.plan.locate(self.entry, rank, self.instructions_of(rank)[index].position)
    }

    /// One group along `axes` for each distinct sequence of representatives.
    pub fn distinct_groups(&self, axes: &[AxisId], representatives: &[usize]) -> Vec<Vec<usize>> {
        let mut seen = FxHashSet::default();
        let mut groups = self.plan.mesh.groups(axes);
        groups.retain(|group| seen.insert(group.iter().map(|&rank| representatives[rank]).collect::<Vec<_>>()));
        groups
    }
}
