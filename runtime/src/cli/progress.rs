//! What `run --steps` says while it runs.

use super::{remark, report};
use serde_json::{Value, json};
use std::ops::RangeInclusive;
use std::time::{Duration, Instant};
use tg_ir::tensor::Tensor;
use tg_ir::types::{DType, Scalar};
use tg_ir::units::Seconds;

/// The scalar outputs of this many steps are all shown. After them, and where there are none, lines come by the clock.
const STEPS_ALWAYS_SHOWN: u64 = 100;
const LINE_INTERVAL: Duration = Duration::from_secs(1);

struct ScalarOutput<'a> {
    name: &'a str,
    value: Scalar,
    dtype: DType,
}

fn scalar_outputs(outputs: &[(String, Tensor)]) -> impl Iterator<Item = ScalarOutput<'_>> {
    outputs.iter().filter(|(_, tensor)| tensor.ty.rank() == 0).map(|(name, tensor)| {
        let dtype = tensor.ty.dtype;
        ScalarOutput { name, value: Scalar::read(dtype, &tensor.bytes), dtype }
    })
}

pub struct ProgressPrinter {
    steps: RangeInclusive<u64>,
    last_line: Instant,
    has_warned_not_finite: bool,
    /// Every step, for `--json`.
    log: Option<Vec<Value>>,
}

impl ProgressPrinter {
    pub fn new(steps: RangeInclusive<u64>, keeps_log: bool) -> Self {
        Self { steps, last_line: Instant::now(), has_warned_not_finite: false, log: keeps_log.then(Vec::new) }
    }

    pub fn into_log(self) -> Option<Vec<Value>> {
        self.log
    }

    pub fn print_step(&mut self, step: u64, time: Seconds, outputs: &[(String, Tensor)]) {
        let first = *self.steps.start();
        let last = *self.steps.end();
        if let Some(log) = &mut self.log {
            let scalars: Value =
                scalar_outputs(outputs).map(|output| (output.name, report::json_number(output.value))).collect();
            log.push(json!({ "step": step, "time_s": time, "scalars": scalars }));
        }
        // The outputs of the last step get a warning of their own, at the end of the run.
        if !self.has_warned_not_finite
            && step < last
            && let Some(output) = scalar_outputs(outputs).find(|output| !output.value.as_f64().is_finite())
        {
            remark(format_args!("warning: the output `{}` is not finite at step {step}", output.name));
            self.has_warned_not_finite = true;
        }

        let has_scalars = scalar_outputs(outputs).next().is_some();
        let is_always_shown = has_scalars && (step - first < STEPS_ALWAYS_SHOWN || step == last);
        if first < last && (is_always_shown || self.last_line.elapsed() > LINE_INTERVAL) {
            let mut line = format!("step {step}/{last}");
            for ScalarOutput { name, value, dtype } in scalar_outputs(outputs) {
                line += &format!("  {name} {}", report::format_scalar(value, dtype));
            }
            remark(format_args!("{line}  ({time})"));
            self.last_line = Instant::now();
        }
    }
}
