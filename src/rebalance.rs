//! Plans again during a run, when the devices are not as fast for one another as the plan supposed.

use crate::profiled::profiled;
use crate::{Model, Planned, SearchOptions, Topology};
use std::time::Instant;
use tg_ir::ids::DeviceId;
use tg_ir::plan::Plan;
use tg_ir::units::Seconds;
use tg_passes::simulate::simulate;
use tg_runtime::cli::Replanner;
use tg_runtime::profile::Profile;

/// A device lags if, against the plan, it is slower than the fastest by this ratio.
const LAGGING: f64 = 1.25;
/// It must lag in this many profiles in a row. After a search that changes nothing, it takes twice as many.
const FIRST_PATIENCE: u32 = 2;
/// A new plan must be predicted to save this share of a step.
const LEAST_GAIN: f64 = 0.05;

pub struct Rebalancer<'a> {
    model: &'a Model,
    options: SearchOptions,
    /// As the user gave it.
    topology: Topology,
    planned: Planned,
    /// How long planning and compiling took.
    compiling: Seconds,
    /// The device that lags, and for how many profiles it has.
    lagging: Option<(DeviceId, u32)>,
    patience: u32,
}

impl<'a> Rebalancer<'a> {
    /// `model` has one entry.
    pub fn new(model: &'a Model, options: SearchOptions, planned: Planned, compiling: Seconds) -> Self {
        Self {
            model,
            options,
            topology: planned.topology.clone(),
            planned,
            compiling,
            lagging: None,
            patience: FIRST_PATIENCE,
        }
    }

    /// The device that is slowest for what the plan expects of it, and how many times slower it is than the fastest.
    fn laggard(&self, measured: &Topology) -> Option<(DeviceId, f64)> {
        let plan = self.planned.outline();
        let [expected, found] = [&self.planned.topology, measured].map(|topology| simulate(plan, 0, topology).devices);
        // The simulator plays one of several devices that are alike, so the expectation may be that of a twin.
        let expectation = |rank: usize| {
            let twin = || expected.iter().find(|own| plan.ranks[own.rank].program == plan.ranks[rank].program);
            expected
                .iter()
                .find(|own| own.rank == rank)
                .or_else(twin)
                .map(|own| own.compute.0)
                .filter(|&time| time > 0.0)
        };
        let ratios =
            found.iter().filter_map(|own| Some((plan.mesh.devices[own.rank], own.compute.0 / expectation(own.rank)?)));
        let (slowest, least) =
            (ratios.clone().max_by(|a, b| a.1.total_cmp(&b.1))?, ratios.map(|own| own.1).reduce(f64::min)?);
        Some((slowest.0, slowest.1 / least))
    }
}

impl Replanner for Rebalancer<'_> {
    fn replan(&mut self, profile: &Profile, remaining: u64, moving: Seconds) -> Option<(Plan, String)> {
        let measured = profiled(&self.topology, profile).ok()?;
        let laggard = self.laggard(&measured).filter(|laggard| laggard.1 > LAGGING);
        let count = |device| self.lagging.filter(|known| known.0 == device).map_or(1, |known| known.1 + 1);
        self.lagging = laggard.map(|(device, _)| (device, count(device)));
        let (device, ratio) = laggard.filter(|_| self.lagging.is_some_and(|(_, count)| count >= self.patience))?;
        // No plan can do better than to spread the laggard's extra time over all devices.
        let devices = self.planned.outline().ranks.len() as f64;
        let most = profile.time_s * (1.0 - devices / (ratio * (devices - 1.0) + 1.0)) * remaining as f64;
        if most < self.compiling + moving {
            return None;
        }
        (self.lagging, self.patience) = (None, 2 * self.patience);
        let start = Instant::now();
        let planned = self.model.plan(&measured, &self.options).ok()?;
        let [before, after] =
            [simulate(self.planned.outline(), 0, &measured).time, planned.outline().entries[0].predicted];
        let gain = profile.time_s * (1.0 - after.0 / before.0);
        if gain < profile.time_s * LEAST_GAIN || gain * (remaining as f64) < moving {
            return None;
        }
        let plan = planned.compile().ok()?;
        (self.planned, self.compiling, self.patience) =
            (planned, Seconds(start.elapsed().as_secs_f64()), FIRST_PATIENCE);
        let reason = format!(
            "{device} is {ratio:.1} times slower than planned; a new plan is predicted to save {gain} of the measured {} in each step",
            profile.time_s
        );
        Some((plan, reason))
    }
}
