//! The plan verifier. A plan that passes can be run without a hang, a race or an access outside an arena, provided that
//! its kernels do what their nests say.
//!
//! The work follows the number of programs wherever it can, and visits single devices only where their tables or their
//! places in a group make a difference.

mod exchanges;
mod footprint;
mod meetings;
mod memory;
mod routes;
mod structure;

use super::{InstructionPosition, Plan};

/// What is wrong with a plan, and where.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the plan is invalid: {place}: {fault}")]
pub struct InvalidPlan {
    /// The entity at fault, such as ``instruction 7 of `main` on device 2 (mlp.tg:14)``.
    pub place: String,
    pub fault: String,
}

/// The outcome of a check whose caller knows the place.
type Check = Result<(), String>;

macro_rules! require {
    ($condition:expr, $($fault:tt)*) => {
        if !$condition {
            return Err(format!($($fault)*));
        }
    };
}
use require;

fn at(place: impl FnOnce() -> String, check: Check) -> Result<(), InvalidPlan> {
    check.map_err(|fault| InvalidPlan { place: place(), fault })
}

impl Plan {
    /// Checks everything that the runtime relies on. A plan with no code may pass.
    pub fn verify(&self) -> Result<(), InvalidPlan> {
        structure::verify(self)?;
        memory::verify(self)?;
        (0..self.entries.len()).try_for_each(|entry| exchanges::verify(self, entry))
    }

    /// Names an instruction of a rank, with its line of source.
    pub fn locate(
        &self,
        entry: usize,
        rank: usize,
        InstructionPosition { routine, instruction }: InstructionPosition,
    ) -> String {
        let origin = self.program(rank).procedures[entry].list(routine)[instruction].origin;
        let place = if origin.file.index() < self.files.len() { origin.locate(&self.files) } else { "?".into() };
        let (name, device) = (&self.entries[entry].name, self.mesh.devices[rank]);
        let routine = routine.map(|routine| format!(" of {routine}")).unwrap_or_default();
        format!("instruction {instruction}{routine} of `{name}` on {device} ({place})")
    }

    /// For each program, the ranks that run it.
    fn ranks_by_program(&self) -> Vec<Vec<usize>> {
        let mut ranks = vec![Vec::new(); self.programs.len()];
        for (rank, member) in self.ranks.iter().enumerate() {
            ranks[member.program].push(rank);
        }
        ranks
    }
}
