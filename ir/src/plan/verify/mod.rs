//! The plan verifier. A plan that passes can be run without a hang, a race or an access outside an arena, provided that
//! its kernels do what their nests say.
//!
//! The work follows the number of programs wherever it can, and visits single devices only where their tables or their
//! group ranks make a difference.

mod collective_matching;
mod deadlock;
mod footprint;
mod memory;
mod send_receive_matching;
mod structure;
mod unrolled_list;

use super::{InstructionPosition, Plan, Rank};

/// What is wrong with a plan, and where.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the plan is invalid: {entity}: {fault}")]
pub struct InvalidPlan {
    /// The entity at fault, such as ``instruction 7 of `main` on device 2 (mlp.tg:14)``.
    pub entity: String,
    pub fault: String,
}

/// The result of a check whose caller knows which entity it is about.
type CheckResult = Result<(), String>;

macro_rules! require {
    ($condition:expr, $($fault:tt)*) => {
        if !$condition {
            return Err(format!($($fault)*));
        }
    };
}
use require;

/// Names the entity that failed a check. The name is made only then.
fn blame(entity: impl FnOnce() -> String, result: CheckResult) -> Result<(), InvalidPlan> {
    result.map_err(|fault| InvalidPlan { entity: entity(), fault })
}

impl Plan {
    /// Checks everything that the runtime relies on. A plan with no code may pass.
    pub fn verify(&self) -> Result<(), InvalidPlan> {
        structure::verify(self)?;
        memory::verify(self)?;
        (0..self.entries.len()).try_for_each(|entry| deadlock::verify(self, entry))
    }

    /// Names an instruction of a rank, with its line of source.
    pub fn locate(&self, entry: usize, rank: usize, position: InstructionPosition) -> String {
        let InstructionPosition { routine, instruction } = position;
        let origin = self.program(rank).procedures[entry].list(routine)[instruction].origin;
        // The fault may be that the file does not exist.
        let source = if origin.file.index() < self.files.len() { origin.locate(&self.files) } else { "?".into() };
        let routine = routine.map(|routine| format!(" of {routine}")).unwrap_or_default();
        let entry_name = &self.entries[entry].name;
        let device = self.mesh.devices[rank];
        format!("instruction {instruction}{routine} of `{entry_name}` on {device} ({source})")
    }

    /// For each program, the ranks that run it.
    fn ranks_by_program(&self) -> Vec<Vec<usize>> {
        let mut by_program = vec![Vec::new(); self.programs.len()];
        for (rank, &Rank { program, .. }) in self.ranks.iter().enumerate() {
            by_program[program].push(rank);
        }
        by_program
    }
}
