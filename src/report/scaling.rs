//! `tg plan --sweep`: a strong-scaling study, with the best plan for each of several counts of devices.

use super::figures::PlanTotals;
use super::json;
use super::phrases::{percent, strategy};
use super::terminal::{Left, ReportTable, Right};
use crate::{Error, Planned};
use serde_json::{Value, json};
use std::fmt;
use tg_ir::units::Bytes;
use tg_passes::search::PartitionError;

/// What the search found for one count of devices.
enum ScalingResult {
    Fits(FittingPlan),
    /// With the least memory that any plan needs.
    TooLarge(Bytes),
}

struct FittingPlan {
    devices_used: usize,
    strategy: String,
    totals: PlanTotals,
    totals_json: Value,
    /// The device-seconds of the first plan that fits, over those of this one.
    efficiency: f64,
}

#[derive(Default)]
pub struct ScalingStudy {
    /// For each count of devices.
    results: Vec<(usize, ScalingResult)>,
    /// The device-seconds of the first plan that fits.
    baseline: Option<f64>,
    basis: Option<String>,
}

impl ScalingStudy {
    /// Counts must come in rising order. An error other than a lack of memory is handed back.
    pub fn add(&mut self, device_count: usize, planned: Result<Planned, Error>) -> Result<(), Error> {
        let result = match planned {
            Ok(planned) => {
                let plan = planned.outline();
                let totals = PlanTotals::of(plan);
                // Devices that the plan leaves idle are paid for too.
                let device_seconds = totals.time.0 * device_count as f64;
                let baseline = *self.baseline.get_or_insert(device_seconds);
                self.basis = Some(plan.basis.clone());
                ScalingResult::Fits(FittingPlan {
                    devices_used: plan.ranks.len(),
                    strategy: strategy(&planned.strategy(), &planned.outline().mesh),
                    totals,
                    totals_json: json::totals(plan),
                    efficiency: if device_seconds > 0.0 { baseline / device_seconds } else { 1.0 },
                })
            }
            Err(Error::Partition(PartitionError::TooLarge { needed, .. })) => ScalingResult::TooLarge(needed),
            Err(error) => return Err(error),
        };
        self.results.push((device_count, result));
        Ok(())
    }

    pub fn has_fitting_plan(&self) -> bool {
        self.baseline.is_some()
    }

    pub fn json(&self) -> Value {
        let mut rows = Vec::new();
        for (device_count, result) in &self.results {
            rows.push(match result {
                ScalingResult::Fits(plan) => {
                    let mut object = json!({
                        "devices": device_count,
                        "fits": true,
                        "used": plan.devices_used,
                        "strategy": plan.strategy,
                        "efficiency": plan.efficiency,
                    });
                    json::merge(&mut object, &plan.totals_json);
                    object
                }
                ScalingResult::TooLarge(needed) => {
                    json!({ "devices": device_count, "fits": false, "peak_bytes": needed })
                }
            });
        }
        json!({ "sweep": rows, "basis": self.basis })
    }
}

impl fmt::Display for ScalingStudy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut table = ReportTable::new(&[
            ("devices", Right),
            ("used", Right),
            ("strategy", Left),
            ("time", Right),
            ("memory", Right),
            ("sent", Right),
            ("efficiency", Right),
        ]);
        for (device_count, result) in &self.results {
            match result {
                ScalingResult::Fits(plan) => {
                    let PlanTotals { time, peak_memory, sent } = &plan.totals;
                    let efficiency = percent(plan.efficiency, 1.0);
                    table.row(&[
                        device_count,
                        &plan.devices_used,
                        &plan.strategy,
                        time,
                        peak_memory,
                        sent,
                        &efficiency,
                    ]);
                }
                ScalingResult::TooLarge(needed) => {
                    table.row(&[device_count, &"", &"does not fit", &"", needed, &"", &""])
                }
            }
        }
        f.write_str(table.to_string().trim_start_matches('\n'))?;
        let Some(basis) = &self.basis else { return Ok(()) };
        writeln!(f, "\nFigures are for one call of each entry, on the busiest device.")?;
        writeln!(f, "Efficiency is the speed for each device that is paid for, against the first count that fits.")?;
        writeln!(f, "Times are predicted, from {basis}.")
    }
}
