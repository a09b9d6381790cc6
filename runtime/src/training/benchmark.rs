//! Times calls of an entry, with the passing of inputs and outputs.

use super::Trainer;
use crate::error::{Error, Result};
use std::time::{Duration, Instant};
use tg_ir::units::Seconds;

/// The first call touches fresh pages, and on GPUs the second builds CUDA graphs.
const WARM_UP_CALLS: usize = 2;
/// Unless it is told how many calls to time, a benchmark goes on for `DURATION`, within these bounds.
const MIN_CALLS: u64 = 5;
const MAX_CALLS: u64 = 100_000;
const DURATION: Duration = Duration::from_secs(2);

pub(crate) struct CallTimes {
    pub times: Vec<Seconds>,
    /// The range check that ended the benchmark early, if one did.
    pub stopped_by: Option<Error>,
}

impl Trainer<'_> {
    pub(crate) fn benchmark(&mut self, calls: Option<u64>) -> Result<CallTimes> {
        for _ in 0..WARM_UP_CALLS {
            self.call_entry()?;
        }
        if let Some(recorder) = &mut self.recorder {
            recorder.clear();
        }
        let start = Instant::now();
        let mut times = Vec::new();
        while self.wants_another_call(times.len() as u64, calls, start)? {
            match self.call_entry() {
                Ok(time) => times.push(Seconds(time.as_secs_f64())),
                // Calls that the user did not count may use up what the state has room for, as decoding fills a KV cache.
                Err(error @ Error::OutOfRange(_)) if calls.is_none() && !times.is_empty() && self.can_stop_early() => {
                    return Ok(CallTimes { times, stopped_by: Some(error) });
                }
                Err(error) => return Err(error),
            }
        }
        Ok(CallTimes { times, stopped_by: None })
    }

    fn wants_another_call(&self, done: u64, calls: Option<u64>, start: Instant) -> Result<bool> {
        let goes_on = match calls {
            Some(calls) => done < calls,
            None => done < MIN_CALLS || (done < MAX_CALLS && start.elapsed() < DURATION),
        };
        match &self.options.world {
            // All processes must make the same calls, so the leader's clock decides.
            Some(world) => Ok(world.broadcast(vec![goes_on.into()])? != [0]),
            None => Ok(goes_on),
        }
    }

    /// Whether a call that failed its range check was refused for its state, and changed nothing.
    fn can_stop_early(&self) -> bool {
        self.batches.count().is_none() && self.options.world.is_none() && !self.session.is_spoilt
    }
}
