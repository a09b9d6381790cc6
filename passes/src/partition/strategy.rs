//! A hybrid of data, tensor, expert and pipeline parallelism, in the words that people use for it.

use crate::pipeline::RematPolicy;
use std::fmt;
use std::str::FromStr;
use tg_ir::microbatch::PipelineSchedule;
use tg_ir::spelling::nearest;

/// Constraints on the search, read from text such as `dp=8,tp=8,pp=4,recompute=full`. What is left out is free.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Strategy {
    pub(crate) dp: Option<u64>,
    pub(crate) tp: Option<u64>,
    pub(crate) pp: Option<u64>,
    pub(crate) ep: Option<u64>,
    pub(crate) micro_batch: Option<u64>,
    pub(crate) schedule: Option<PipelineSchedule>,
    /// Whether the schedule was called `interleaved`.
    pub(crate) must_interleave: bool,
    pub(crate) interleave: Option<u64>,
    pub(crate) recompute: Option<RematPolicy>,
    pub(crate) zero: Option<u8>,
    pub(crate) is_unfused: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct StrategyError(String);

const KEYS: [&str; 10] =
    ["dp", "tp", "pp", "ep", "micro_batch", "schedule", "interleave", "recompute", "zero", "attention"];

impl Strategy {
    /// Whether it says how any axis but the pipeline's is used.
    pub(crate) fn names_axes(&self) -> bool {
        self.dp.or(self.tp).or(self.ep).is_some() || self.zero.is_some()
    }

    /// Whether a plan without micro-batches or stages could keep it.
    pub(crate) fn allows_one_pass(&self) -> bool {
        let is_single = |count: Option<u64>| count.is_none_or(|count| count == 1);
        is_single(self.pp)
            && is_single(self.interleave)
            && !self.must_interleave
            && self.micro_batch.or(self.schedule.map(|_| 1)).is_none()
    }
}

impl FromStr for Strategy {
    type Err = StrategyError;

    fn from_str(text: &str) -> Result<Self, StrategyError> {
        let (mut this, mut seen) = (Self::default(), Vec::new());
        for item in text.split(',').map(str::trim).filter(|item| !item.is_empty()) {
            let Some((key, value)) = item.split_once('=').map(|(key, value)| (key.trim(), value.trim())) else {
                return Err(StrategyError(format!("{item:?} is not like tp=8")));
            };
            let wrong = |wanted: &str| StrategyError(format!("{key} must be {wanted}, but is {value:?}"));
            let count = || {
                value
                    .parse::<u32>()
                    .ok()
                    .filter(|&count| count > 0)
                    .map(|count| Some(count.into()))
                    .ok_or_else(|| wrong("a count from 1 up"))
            };
            match key {
                _ if seen.contains(&key) => return Err(StrategyError(format!("{key} is given twice"))),
                "dp" => this.dp = count()?,
                "tp" => this.tp = count()?,
                "pp" => this.pp = count()?,
                "ep" => this.ep = count()?,
                "micro_batch" => this.micro_batch = count()?,
                "interleave" => this.interleave = count()?,
                "schedule" if value == "interleaved" => {
                    (this.schedule, this.must_interleave) = (Some(PipelineSchedule::OneFOneB), true)
                }
                "schedule" => {
                    this.schedule = Some(value.parse().map_err(|_| wrong("gpipe, 1f1b, interleaved or zero-bubble"))?)
                }
                "recompute" => {
                    this.recompute = Some(value.parse().map_err(|_| wrong("none, attention, selective or full"))?)
                }
                "zero" => {
                    this.zero = Some(value.parse().ok().filter(|&zero| zero <= 3).ok_or_else(|| wrong("0, 1, 2 or 3"))?)
                }
                "attention" if ["fused", "unfused"].contains(&value) => this.is_unfused = value == "unfused",
                "attention" => return Err(wrong("fused or unfused")),
                _ => {
                    let hint = nearest(key, KEYS).map_or_else(
                        || format!("the keys are {}", KEYS.join(", ")),
                        |key| format!("did you mean {key}?"),
                    );
                    return Err(StrategyError(format!("a strategy has no key {key:?}; {hint}")));
                }
            }
            seen.push(key);
        }
        Ok(this)
    }
}

impl fmt::Display for Strategy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let count = |count: Option<u64>| count.map(|count| count.to_string());
        let values = [
            count(self.dp),
            count(self.tp),
            count(self.pp),
            count(self.ep),
            count(self.micro_batch),
            self.schedule
                .map(|schedule| if self.must_interleave { "interleaved".into() } else { schedule.to_string() }),
            count(self.interleave),
            self.recompute.map(|recompute| recompute.to_string()),
            count(self.zero.map(u64::from)),
            self.is_unfused.then(|| "unfused".into()),
        ];
        let items: Vec<String> =
            KEYS.iter().zip(values).filter_map(|(key, value)| Some(format!("{key}={}", value?))).collect();
        f.pad(&items.join(","))
    }
}
