//! What `run --steps` says while it runs.

use super::{remark, report};
use serde_json::{Value, json};
use std::time::{Duration, Instant};
use tg_ir::tensor::Tensor;
use tg_ir::types::Scalar;
use tg_ir::units::Seconds;

/// The scalar outputs of this many steps are all shown. After them, and where there are none, lines come by the clock.
const ALL_SHOWN: u64 = 100;
const PAUSE: Duration = Duration::from_secs(1);

pub struct Progress {
    steps: std::ops::RangeInclusive<u64>,
    last_line: Instant,
    /// Whether every scalar output so far has been finite.
    is_finite: bool,
    /// Every step, for `--json`.
    pub log: Option<Vec<Value>>,
}

impl Progress {
    pub fn new(steps: std::ops::RangeInclusive<u64>, keeps_log: bool) -> Self {
        Self { steps, last_line: Instant::now(), is_finite: true, log: keeps_log.then(Vec::new) }
    }

    pub fn note(&mut self, step: u64, time: Seconds, outputs: &[(String, Tensor)]) {
        let (first, last) = (*self.steps.start(), *self.steps.end());
        let scalars = outputs.iter().filter(|(_, tensor)| tensor.ty.rank() == 0);
        let scalars = scalars.map(|(name, Tensor { ty, bytes })| (name, Scalar::read(ty.dtype, bytes), ty.dtype));
        if let Some(log) = &mut self.log {
            let scalars: Value =
                scalars.clone().map(|(name, value, _)| (name.clone(), report::number(value))).collect();
            log.push(json!({ "step": step, "time_s": time, "scalars": scalars }));
        }
        let not_finite = scalars.clone().find(|(_, value, _)| !value.as_f64().is_finite());
        if let Some((name, ..)) = not_finite.filter(|_| self.is_finite && step < last) {
            remark(format_args!("warning: the output `{name}` is not finite at step {step}"));
            self.is_finite = false;
        }
        let is_wanted = scalars.clone().next().is_some() && (step - first < ALL_SHOWN || step == last);
        if first < last && (is_wanted || self.last_line.elapsed() > PAUSE) {
            let shown = scalars.map(|(name, value, dtype)| format!("  {name} {}", report::show(value, dtype)));
            remark(format_args!("step {step}/{last}{}  ({time})", shown.collect::<String>()));
            self.last_line = Instant::now();
        }
    }
}
