//! Plans again during a run, when the devices are not as fast for one another as the plan supposed.

use crate::profiled::fit_to_profile;
use crate::{Model, Planned, SearchOptions, Topology};
use std::time::Instant;
use tg_ir::ids::DeviceId;
use tg_ir::plan::Plan;
use tg_ir::units::Seconds;
use tg_passes::simulate::simulate;
use tg_runtime::cli::Replanner;
use tg_runtime::profile::Profile;

/// A device is a straggler if, against the plan, it is slower than the fastest by this ratio.
const STRAGGLER_SLOWDOWN: f64 = 1.25;
/// It must be one in this many profiles in a row. After a search that changes nothing, it takes twice as many.
const INITIAL_PROFILES_NEEDED: u32 = 2;
/// A new plan must be predicted to save this share of a step.
const MIN_GAIN: f64 = 0.05;

#[derive(Clone, Copy)]
struct Straggler {
    device: DeviceId,
    /// How many times slower it is, against the plan, than the fastest device.
    slowdown: f64,
}

/// The device that was the straggler in the last profiles, and in how many of them.
#[derive(Clone, Copy)]
struct StragglerStreak {
    device: DeviceId,
    profiles: u32,
}

pub struct Rebalancer<'a> {
    model: &'a Model,
    options: SearchOptions,
    /// As the user gave it.
    topology: Topology,
    planned: Planned,
    /// How long planning and compiling took.
    compile_time: Seconds,
    streak: Option<StragglerStreak>,
    profiles_needed: u32,
}

impl<'a> Rebalancer<'a> {
    /// `model` has one entry.
    pub fn new(model: &'a Model, options: SearchOptions, planned: Planned, compile_time: Seconds) -> Self {
        Self {
            model,
            options,
            topology: planned.topology.clone(),
            planned,
            compile_time,
            streak: None,
            profiles_needed: INITIAL_PROFILES_NEEDED,
        }
    }

    /// The device that is slowest for what the plan expects of it, if it is slow enough to count.
    fn find_straggler(&self, measured: &Topology) -> Option<Straggler> {
        let plan = self.planned.outline();
        let expected = simulate(plan, 0, &self.planned.topology).devices;
        let mut ratios = Vec::new();
        for found in simulate(plan, 0, measured).devices {
            // The simulator plays one of several devices that are alike, so the expectation may be that of another.
            let program = plan.ranks[found.rank].program;
            let same_rank = expected.iter().find(|device| device.rank == found.rank);
            let alike = same_rank.or_else(|| expected.iter().find(|device| plan.ranks[device.rank].program == program));
            if let Some(expected) = alike.filter(|expected| expected.compute.0 > 0.0) {
                ratios.push((plan.mesh.devices[found.rank], found.compute.0 / expected.compute.0));
            }
        }
        let &(device, greatest) = ratios.iter().max_by(|(_, a), (_, b)| a.total_cmp(b))?;
        let least = ratios.iter().map(|&(_, ratio)| ratio).reduce(f64::min)?;
        let slowdown = greatest / least;
        (slowdown > STRAGGLER_SLOWDOWN).then_some(Straggler { device, slowdown })
    }

    /// Counts one more profile, and returns its straggler if that has been one for long enough.
    fn persistent_straggler(&mut self, measured: &Topology) -> Option<Straggler> {
        let previous = self.streak.take();
        let straggler = self.find_straggler(measured)?;
        let profiles = match previous {
            Some(streak) if streak.device == straggler.device => streak.profiles + 1,
            _ => 1,
        };
        self.streak = Some(StragglerStreak { device: straggler.device, profiles });
        tracing::debug!(device = %straggler.device, straggler.slowdown, profiles, self.profiles_needed, "a straggler");
        (profiles >= self.profiles_needed).then_some(straggler)
    }
}

impl Replanner for Rebalancer<'_> {
    fn replan(&mut self, profile: &Profile, remaining_steps: u64, move_time: Seconds) -> Option<(Plan, String)> {
        let measured = fit_to_profile(&self.topology, profile).ok()?;
        let Straggler { device, slowdown } = self.persistent_straggler(&measured)?;
        let step_time = profile.time_s;

        // No plan can do better than to spread the straggler's extra time over all devices.
        let devices = self.planned.outline().ranks.len() as f64;
        let best_share_saved = 1.0 - devices / (slowdown * (devices - 1.0) + 1.0);
        let best_saving = step_time * best_share_saved * remaining_steps as f64;
        if best_saving < self.compile_time + move_time {
            tracing::debug!(%best_saving, "no search: no plan could repay compiling and moving");
            return None;
        }

        // Back off now, so that every way in which the search can come to nothing makes the next one rarer.
        self.streak = None;
        self.profiles_needed *= 2;
        let start = Instant::now();
        let planned = self.model.plan(&measured, &self.options).ok()?;
        let predicted_before = simulate(self.planned.outline(), 0, &measured).time;
        let predicted_after = planned.outline().entries[0].predicted;
        let gain = step_time * (1.0 - predicted_after.0 / predicted_before.0);
        if gain < step_time * MIN_GAIN || gain * (remaining_steps as f64) < move_time {
            tracing::debug!(%gain, "the old plan stays: the new one saves too little in each step");
            return None;
        }

        let plan = planned.compile().ok()?;
        self.compile_time = Seconds(start.elapsed().as_secs_f64());
        self.planned = planned;
        self.profiles_needed = INITIAL_PROFILES_NEEDED;
        let reason = format!(
            "{device} is {slowdown:.1} times slower than planned; a new plan is predicted to save {gain} of the measured {step_time} in each step"
        );
        Some((plan, reason))
    }
}
