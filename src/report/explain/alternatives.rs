//! The best plans that lack a collective, found by solving again.

use crate::report::Figures;
use crate::report::conflict::{Conflict, Pinned};
use crate::{Error, Model, Planned, SearchOptions};
use std::sync::Arc;
use tg_ir::layout::MeshAxis;
use tg_ir::lock::Lock;
use tg_passes::partition::{Avoided, PartitionError, Partitioned, Steering};

/// How often a plan is solved again under its own lock, in the hope that the lock then gives it back.
const REPLAYS: usize = 3;

/// The search that made a plan, to be run again.
pub struct Solver<'a> {
    pub options: SearchOptions,
    pub progress: &'a mut dyn FnMut(&[MeshAxis]),
}

pub struct Alternative {
    /// The pins that were removed to reach it.
    pub without: Vec<Pinned>,
    /// None if the search found no plan that fits and lacks the collective.
    pub planned: Option<Planned>,
    /// A lock under which the search gives this very plan.
    pub lock: Option<Lock>,
}

fn time(planned: &Planned, options: &SearchOptions) -> f64 {
    let calls = |name: &str| options.calls.iter().rfind(|calls| calls.0 == name).map_or(1, |calls| calls.1);
    planned.outline().entries.iter().map(|entry| entry.predicted.0 * calls(&entry.name) as f64).sum()
}

impl Solver<'_> {
    fn around(&mut self, model: &Model, original: &Planned, avoided: &Avoided) -> Result<Option<Planned>, Error> {
        let options = SearchOptions { steering: Steering::Around(avoided.clone()), ..self.options.clone() };
        let Planned { found: Partitioned { best, others }, topology, memory_limit } =
            match model.plan_with_progress(&original.topology, &options, self.progress) {
                Err(Error::Partition(PartitionError::TooLarge { .. })) => return Ok(None),
                planned => planned?,
            };
        // The search ranks its finalists by the simulator, which knows nothing of the steering.
        let mut all = std::iter::once(best).chain(others);
        let best = all.find(|each| each.fits && avoided.is_gone(&original.found.best.module, &each.module));
        Ok(best.map(|best| Planned { found: Partitioned { best, others: vec![] }, topology, memory_limit }))
    }

    /// What is claimed must be what a user gets, so the plan that is reported is the one that its lock leads to.
    fn replayed(
        &mut self,
        model: &Model,
        original: &Planned,
        avoided: &Avoided,
        found: Planned,
    ) -> (Planned, Option<Lock>) {
        let mut lock = Arc::new(found.lock());
        for _ in 0..REPLAYS {
            let Ok(again) = model.plan_towards(&lock, &original.topology, &self.options, self.progress) else { break };
            if !avoided.is_gone(&original.found.best.module, &again.found.best.module) {
                break;
            } else if again.departures(&lock, "").is_empty() {
                return (again, Some(Arc::unwrap_or_clone(lock)));
            }
            lock = Arc::new(again.lock());
        }
        (found, None)
    }

    /// The best that keeps the pins, and then the best that gives up some near the collective, if that is faster.
    pub(super) fn alternatives(
        &mut self,
        model: &Model,
        original: &Planned,
        entry: usize,
        conflict: &Conflict,
    ) -> Result<Vec<Alternative>, Error> {
        let (partitioned, total) = (&original.found.best.module, Figures::totals(original.outline()).0);
        let Some(avoided) = Avoided::new(&original.found.best.source, partitioned, entry, conflict.value, total) else {
            return Ok(vec![]);
        };
        let kept = self.around(model, original, &avoided)?.map(|found| self.replayed(model, original, &avoided, found));
        let (planned, lock) = kept.unzip();
        let mut all = vec![Alternative { without: vec![], planned, lock: lock.flatten() }];
        let pins = [&conflict.made.pins[..], &conflict.needed.pins].concat();
        let singly = pins.iter().map(|pin| vec![pin.clone()]);
        for without in singly.chain((pins.len() > 1).then(|| pins.clone())) {
            if without.len() > 1 && all.len() > 1 {
                break;
            }
            let mut loosened = model.clone();
            loosened.module = without.iter().fold(loosened.module, |module, pin| pin.removed_from(&module));
            let Some(found) = self.around(&loosened, original, &avoided)? else { continue };
            let mut rivals = all.iter().filter_map(|each| each.planned.as_ref());
            if rivals.all(|rival| time(&found, &self.options) < time(rival, &self.options)) {
                all.truncate(1);
                all.push(Alternative { without, planned: Some(found), lock: None });
            }
        }
        Ok(all)
    }
}
