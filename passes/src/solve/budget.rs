//! The count of steps left, shared by every part of one solve.
//!
//! The numbers at each call of [`StepBudget::spend`] estimate the nanoseconds that the code around it takes. They
//! decide where the search stops and turns, so changing one can change a solution.

use std::cell::Cell;

use super::Effort;

pub struct StepBudget {
    total: u64,
    spent: Cell<u64>,
}

impl StepBudget {
    pub fn new(effort: Effort) -> Self {
        Self { total: effort.0, spent: Cell::new(0) }
    }

    pub fn spend(&self, steps: usize) {
        self.spent.set(self.spent.get().saturating_add(steps as u64));
    }

    pub fn spent(&self) -> u64 {
        self.spent.get()
    }

    pub fn left(&self) -> u64 {
        self.total.saturating_sub(self.spent())
    }

    /// The value that `spent` will have once `steps` more are gone or the budget has run out.
    pub fn deadline_after(&self, steps: u64) -> u64 {
        self.spent() + steps.min(self.left())
    }
}
