//! A hybrid of data, context, tensor, expert and pipeline parallelism, in the words that people use for it.

use super::words::Parallelism;
use crate::pipeline::RematPolicy;
use crate::sharding::WeightSharding;
use std::fmt;
use std::str::FromStr;
use tg_ir::microbatch::PipelineSchedule;
use tg_ir::spelling::nearest;

/// Constraints on the search, read from text such as `dp=8,tp=8,pp=4,recompute=full`. What is left out is free.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Strategy {
    pub(crate) dp: Option<u64>,
    pub(crate) cp: Option<u64>,
    pub(crate) tp: Option<u64>,
    pub(crate) pp: Option<u64>,
    pub(crate) ep: Option<u64>,
    pub(crate) micro_batch: Option<u64>,
    pub(crate) micro_batches: Option<u64>,
    pub(crate) schedule: Option<PipelineSchedule>,
    /// Whether the schedule was called `interleaved`.
    pub(crate) must_interleave: bool,
    pub(crate) interleave: Option<u64>,
    pub(crate) recompute: Option<RematPolicy>,
    pub(crate) zero: Option<WeightSharding>,
    pub(crate) is_unfused: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct StrategyError(String);

const KEYS: [&str; 12] = [
    "dp",
    "cp",
    "tp",
    "pp",
    "ep",
    "micro_batch",
    "micro_batches",
    "schedule",
    "interleave",
    "recompute",
    "zero",
    "attention",
];
const KEYS_OF_LAYOUTS: [&str; 6] = ["dp", "cp", "tp", "ep", "micro_batch", "zero"];

impl Strategy {
    pub(super) fn degree(&self, parallelism: Parallelism) -> Option<u64> {
        [self.dp, self.cp, self.tp][parallelism as usize]
    }

    /// Whether it says how any axis but the pipeline's is used.
    pub(super) fn names_axes(&self) -> bool {
        self.dp.or(self.cp).or(self.tp).or(self.ep).is_some() || self.zero.is_some()
    }

    /// Whether other layouts than a config's assignments give could break it. The rows of a micro-batch depend on `dp`.
    pub(super) fn binds_layouts(&self) -> bool {
        self.names_axes() || self.micro_batch.is_some()
    }

    /// Whether it asks for micro-batches, stages or a schedule.
    pub(super) fn names_pipeline(&self) -> bool {
        let is_several = |count: Option<u64>| count.is_some_and(|count| count > 1);
        is_several(self.pp)
            || is_several(self.interleave)
            || is_several(self.micro_batches)
            || self.micro_batch.is_some()
            || self.schedule.is_some()
    }

    /// Whether the two differ in something that both fix and that no layout shows.
    #[doc(hidden)]
    pub fn runs_otherwise_than(&self, other: &Self) -> bool {
        let items = other.items();
        let is_contradicted = |(key, value): &(&str, String)| {
            items.iter().any(|(other_key, other_value)| other_key == key && other_value != value)
        };
        self.items().iter().filter(|(key, _)| !KEYS_OF_LAYOUTS.contains(key)).any(is_contradicted)
    }

    fn set(&mut self, key: &str, value: &str) -> Result<(), StrategyError> {
        let wrong = |wanted: &str| StrategyError(format!("{key} must be {wanted}, but is {value:?}"));
        let count = match value.parse::<u32>() {
            Ok(count) if count > 0 => Ok(Some(u64::from(count))),
            _ => Err(wrong("a count from 1 up")),
        };
        match key {
            "dp" => self.dp = count?,
            "cp" => self.cp = count?,
            "tp" => self.tp = count?,
            "pp" => self.pp = count?,
            "ep" => self.ep = count?,
            "micro_batch" => self.micro_batch = count?,
            "micro_batches" => self.micro_batches = count?,
            "interleave" => self.interleave = count?,
            "schedule" if value == "interleaved" => {
                self.schedule = Some(PipelineSchedule::OneFOneB);
                self.must_interleave = true;
            }
            "schedule" => {
                self.schedule =
                    Some(value.parse().map_err(|_| wrong("gpipe, 1f1b, interleaved, zero-bubble or dualpipe-v"))?)
            }
            "recompute" => {
                self.recompute = Some(value.parse().map_err(|_| wrong("none, attention, selective or full"))?)
            }
            "zero" => {
                let level = value.parse().ok().and_then(|level: usize| WeightSharding::ALL.get(level));
                self.zero = Some(*level.ok_or_else(|| wrong("0, 1, 2 or 3"))?);
            }
            "attention" if ["fused", "unfused"].contains(&value) => self.is_unfused = value == "unfused",
            "attention" => return Err(wrong("fused or unfused")),
            _ => {
                let hint = match nearest(key, KEYS) {
                    Some(known) => format!("did you mean {known}?"),
                    None => format!("the keys are {}", KEYS.join(", ")),
                };
                return Err(StrategyError(format!("a strategy has no key {key:?}; {hint}")));
            }
        }
        Ok(())
    }

    /// Each key that it has, with its value.
    pub(super) fn items(&self) -> Vec<(&'static str, String)> {
        let count = |count: Option<u64>| count.map(|count| count.to_string());
        let values = [
            count(self.dp),
            count(self.cp),
            count(self.tp),
            count(self.pp),
            count(self.ep),
            count(self.micro_batch),
            count(self.micro_batches),
            self.schedule
                .map(|schedule| if self.must_interleave { "interleaved".into() } else { schedule.to_string() }),
            count(self.interleave),
            self.recompute.map(|recompute| recompute.to_string()),
            count(self.zero.map(|level| level as u64)),
            self.is_unfused.then(|| "unfused".into()),
        ];
        KEYS.into_iter().zip(values).filter_map(|(key, value)| Some((key, value?))).collect()
    }
}

impl FromStr for Strategy {
    type Err = StrategyError;

    fn from_str(text: &str) -> Result<Self, StrategyError> {
        let mut strategy = Self::default();
        let mut seen = Vec::new();
        for item in text.split(',').map(str::trim).filter(|item| !item.is_empty()) {
            let (key, value) =
                item.split_once('=').ok_or_else(|| StrategyError(format!("{item:?} is not like tp=8")))?;
            let key = key.trim();
            if seen.contains(&key) {
                return Err(StrategyError(format!("{key} is given twice")));
            }
            strategy.set(key, value.trim())?;
            seen.push(key);
        }
        let stages_of_v = if strategy.pp == Some(1) { 1 } else { 2 };
        if strategy.schedule == Some(PipelineSchedule::DualPipeV)
            && strategy.interleave.is_some_and(|v| v != stages_of_v)
        {
            return Err(StrategyError(
                "dualpipe-v has two stages on each device of a pipeline, so leave out interleave".into(),
            ));
        }
        Ok(strategy)
    }
}

impl fmt::Display for Strategy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let items: Vec<String> = self.items().into_iter().map(|(key, value)| format!("{key}={value}")).collect();
        f.pad(&items.join(","))
    }
}
