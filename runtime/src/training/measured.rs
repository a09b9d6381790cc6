//! The step loop with a profiler, and the move to another plan when the measured speeds call for one.

use super::checkpoint::stored_types;
use super::{Trainer, TrainingEvent};
use crate::error::{Note, Result};
use crate::profile::{Profile, Recorder};
use crate::session::{Session, is_compiler_state};
use std::collections::BTreeMap;
use tg_ir::plan::Plan;
use tg_ir::units::Seconds;

/// Decides from measured speeds whether another plan would be better.
pub trait Replanner {
    /// Is given a profile of the last few steps, the number of steps left, and the time to move to another plan. If it
    /// returns a plan, it also says why.
    fn replan(&mut self, profile: &Profile, remaining_steps: u64, move_time: Seconds) -> Option<(Plan, String)>;
}

/// A replanner hears of this many steps at a time.
const STEPS_PER_PROFILE: u64 = 3;

impl Trainer<'_> {
    /// Times every kernel and collective of the steps that follow.
    pub(crate) fn start_profiling(&mut self) {
        self.recorder = Some(Recorder::new(&mut self.session, self.entry));
    }

    /// The profile of the recorded steps, if there is a profiler. In a job of several processes all must ask.
    pub(crate) fn profile(&self) -> Result<Option<Profile>> {
        let world = self.options.world.as_deref();
        self.recorder.as_ref().map(|recorder| recorder.profile(&self.session, world)).transpose()
    }

    /// As [`Self::run`], for at least one step. A `replanner` needs the profiler, and all devices in one process.
    /// `load_time` is how long it took to load the plan with its weights.
    pub(crate) fn run_measured(
        mut self,
        steps: u64,
        mut replanner: Option<&mut dyn Replanner>,
        load_time: Seconds,
        on_event: &mut dyn FnMut(TrainingEvent<'_>),
    ) -> Result<Self> {
        let step_numbers = self.next_steps(steps);
        let last = *step_numbers.end();
        let mut is_first_step_of_plan = true;
        for step in step_numbers {
            self.step_with_events(step == last, on_event)?;
            if step == last {
                break;
            }
            let Some(recorder) = &mut self.recorder else { continue };
            // A plan's first step touches fresh pages, so it is recorded only if it is the only one.
            if is_first_step_of_plan {
                is_first_step_of_plan = false;
                recorder.clear();
                continue;
            }
            let Some(replanner) = &mut replanner else { continue };
            if recorder.steps() != STEPS_PER_PROFILE {
                continue;
            }
            let profile = recorder.profile(&self.session, None)?;
            recorder.clear();
            // A move fetches every tensor and then loads it again.
            let move_time = load_time * 2.0;
            if let Some((plan, reason)) = replanner.replan(&profile, last - step, move_time) {
                on_event(TrainingEvent::Note(Note::Rebalancing { step, reason }));
                self = self.move_to_plan(plan)?;
                is_first_step_of_plan = true;
            }
        }
        Ok(self)
    }

    /// Moves params and state to another plan, by way of the host. The old plan's memory is freed first.
    fn move_to_plan(mut self, plan: Plan) -> Result<Self> {
        let mut stored = BTreeMap::new();
        for name in stored_types(self.session.plan()).into_keys() {
            if !is_compiler_state(&name) {
                let tensor = self.session.stored_with_ties(&name)?;
                stored.insert(name, tensor);
            }
        }
        drop(self.session);
        let mut session = Session::load(plan, &stored, &self.options)?;
        // These would be about our own copy of the tensors, and not about anything that the user gave.
        session.take_notes();
        let recorder = Some(Recorder::new(&mut session, self.entry));
        Ok(Self { session, recorder, ..self })
    }
}
