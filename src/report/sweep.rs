//! `tg plan --sweep`: the best plan for each of several counts of devices.

use super::table::Table;
use super::{Figures, json, percent};
use crate::{Error, Planned};
use serde_json::{Value, json};
use std::fmt;
use tg_ir::units::{Bytes, Seconds};
use tg_passes::partition::PartitionError;

struct Fit {
    used: usize,
    strategy: String,
    totals: (Seconds, Bytes, Bytes),
    json: Value,
}

/// For each count, its plan, or the least memory that the search found if that does not fit.
#[derive(Default)]
pub struct Sweep {
    rows: Vec<(usize, Result<Fit, Bytes>)>,
    basis: Option<String>,
}

impl Sweep {
    /// Counts must come in rising order. An error other than a lack of memory is handed back.
    pub fn add(&mut self, count: usize, planned: Result<Planned, Error>) -> Result<(), Error> {
        let row = match planned {
            Ok(planned) => {
                let plan = planned.outline();
                self.basis = Some(plan.basis.clone());
                let (used, strategy) = (plan.ranks.len(), super::strategy(&planned.found.best));
                Ok(Fit { used, strategy, totals: Figures::totals(plan), json: json::totals(plan) })
            }
            Err(Error::Partition(PartitionError::TooLarge { needed, .. })) => Err(needed),
            Err(error) => return Err(error),
        };
        self.rows.push((count, row));
        Ok(())
    }

    pub fn has_fit(&self) -> bool {
        self.basis.is_some()
    }

    /// The device-seconds of the first plan that fits, over those of this one.
    fn efficiency(&self, count: usize, fit: &Fit) -> f64 {
        let first = self.rows.iter().find_map(|(count, row)| Some(row.as_ref().ok()?.totals.0 * *count as f64));
        first.filter(|_| fit.totals.0.0 > 0.0).map_or(1.0, |first| first.0 / (fit.totals.0.0 * count as f64))
    }

    pub fn json(&self) -> Value {
        let row = |(count, row): &(usize, Result<Fit, Bytes>)| match row {
            Ok(fit) => {
                let mut object = json!({ "devices": count, "fits": true, "used": fit.used, "strategy": fit.strategy });
                object["efficiency"] = self.efficiency(*count, fit).into();
                fit.json.as_object().into_iter().flatten().for_each(|(key, value)| object[key] = value.clone());
                object
            }
            Err(needed) => json!({ "devices": count, "fits": false, "peak_bytes": needed }),
        };
        json!({ "sweep": self.rows.iter().map(row).collect::<Value>(), "basis": self.basis })
    }
}

impl fmt::Display for Sweep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut table = Table::new(">><>>>>", &["devices", "used", "strategy", "time", "memory", "sent", "efficiency"]);
        for (count, row) in &self.rows {
            match row {
                Ok(fit @ Fit { used, strategy, totals: (time, peak, sent), .. }) => {
                    table.row(&[count, used, strategy, time, peak, sent, &percent(self.efficiency(*count, fit), 1.0)]);
                }
                Err(needed) => table.row(&[count, &"", &"does not fit", &"", needed, &"", &""]),
            }
        }
        f.write_str(table.to_string().trim_start_matches('\n'))?;
        let Some(basis) = &self.basis else { return Ok(()) };
        writeln!(f, "\nFigures are for one call of each entry, on the busiest device.")?;
        writeln!(f, "Efficiency is the speed for each device that is paid for, against the first count that fits.")?;
        writeln!(f, "Times are predicted, from {basis}.")
    }
}
