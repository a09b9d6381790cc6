//! The best plans that lack a collective, found by running the search again around it.

use crate::report::conflict::LayoutConflict;
use crate::report::pins::SourcePin;
use crate::{Error, Model, Planned, SearchOptions};
use std::sync::Arc;
use tg_ir::layout::MeshAxis;
use tg_ir::lock::Lock;
use tg_passes::search::{PartitionError, Steering};
use tg_passes::sharding::AvoidedCollective;

/// How often a plan is solved again under its own lock, in the hope that the lock then gives it back.
const MAX_REPLAYS: usize = 3;

/// The search that made a plan, to be run again.
pub struct AlternativeSearch<'a> {
    pub options: SearchOptions,
    pub progress: &'a mut dyn FnMut(&[MeshAxis]),
}

pub(super) struct AlternativePlan {
    /// The pins that were removed to reach it.
    pub removed_pins: Vec<SourcePin>,
    /// None if the search found no plan that fits and lacks the collective.
    pub planned: Option<Planned>,
    /// A lock under which the search gives this very plan.
    pub lock: Option<Lock>,
}

/// The collective to do without, and the plan that has it.
struct UnwantedCollective<'a> {
    original: &'a Planned,
    avoided: AvoidedCollective,
}

impl AlternativeSearch<'_> {
    /// The best that keeps the pins, and then the best that gives up some near the collective, if that is faster.
    pub(super) fn alternatives(
        &mut self,
        model: &Model,
        original: &Planned,
        entry: usize,
        conflict: &LayoutConflict,
    ) -> Result<Vec<AlternativePlan>, Error> {
        let best = &original.found.best;
        let Some(avoided) = AvoidedCollective::new(best.source(), &best.module, entry, conflict.value) else {
            return Ok(Vec::new());
        };
        let unwanted = UnwantedCollective { original, avoided };
        let with_pins = match self.plan_without(model, &unwanted)? {
            Some(found) => self.reproduce_by_lock(model, &unwanted, found),
            None => AlternativePlan { removed_pins: Vec::new(), planned: None, lock: None },
        };

        // Each pin is given up alone. All are given up together only if none of those plans is faster.
        let pins = conflict.pins();
        let mut with_fewer_pins: Option<AlternativePlan> = None;
        for pin in &pins {
            let rival = with_fewer_pins.as_ref().unwrap_or(&with_pins);
            if let Some(faster) = self.faster_without_pins(model, &unwanted, std::slice::from_ref(pin), rival)? {
                with_fewer_pins = Some(faster);
            }
        }
        if with_fewer_pins.is_none() && pins.len() > 1 {
            with_fewer_pins = self.faster_without_pins(model, &unwanted, &pins, &with_pins)?;
        }
        Ok(std::iter::once(with_pins).chain(with_fewer_pins).collect())
    }

    /// The best plan of `model` that fits and lacks the collective.
    fn plan_without(&mut self, model: &Model, unwanted: &UnwantedCollective<'_>) -> Result<Option<Planned>, Error> {
        let options = SearchOptions { steering: Steering::Around(unwanted.avoided.clone()), ..self.options.clone() };
        let planned = match model.plan_with_progress(&unwanted.original.topology, &options, self.progress) {
            Err(Error::Partition(PartitionError::TooLarge { .. })) => return Ok(None),
            planned => planned?,
        };
        Ok(unwanted.avoided.is_absent_from(&planned.found.best.module).then_some(planned))
    }

    /// What is claimed must be what a user gets, so the plan that is reported is the one that its lock leads to. If no
    /// lock settles, it is `found`, with none.
    fn reproduce_by_lock(
        &mut self,
        model: &Model,
        unwanted: &UnwantedCollective<'_>,
        found: Planned,
    ) -> AlternativePlan {
        let topology = &unwanted.original.topology;
        let mut lock = Arc::new(found.lock());
        for _ in 0..MAX_REPLAYS {
            let Ok(replayed) = model.plan_towards(&lock, topology, &self.options, self.progress) else { break };
            if !unwanted.avoided.is_absent_from(&replayed.found.best.module) {
                break;
            }
            if replayed.departures(&lock, "").is_empty() {
                let lock = Some(Arc::unwrap_or_clone(lock));
                return AlternativePlan { removed_pins: Vec::new(), planned: Some(replayed), lock };
            }
            lock = Arc::new(replayed.lock());
        }
        AlternativePlan { removed_pins: Vec::new(), planned: Some(found), lock: None }
    }

    /// The best plan that lacks both the collective and `pins`, if it is faster than `rival`.
    fn faster_without_pins(
        &mut self,
        model: &Model,
        unwanted: &UnwantedCollective<'_>,
        pins: &[SourcePin],
        rival: &AlternativePlan,
    ) -> Result<Option<AlternativePlan>, Error> {
        let mut unpinned = model.clone();
        for pin in pins {
            pin.remove_from(&mut unpinned.module);
        }
        let Some(found) = self.plan_without(&unpinned, unwanted)? else { return Ok(None) };
        if rival.planned.as_ref().is_some_and(|rival| self.weighted_time(rival) <= self.weighted_time(&found)) {
            return Ok(None);
        }
        Ok(Some(AlternativePlan { removed_pins: pins.to_vec(), planned: Some(found), lock: None }))
    }

    /// The time of all entries, each weighed as `--calls` says.
    pub(super) fn weighted_time(&self, planned: &Planned) -> f64 {
        let mut time = 0.0;
        for entry in &planned.outline().entries {
            let given = self.options.calls.iter().rfind(|(name, _)| *name == entry.name);
            let calls = given.map_or(1, |&(_, calls)| calls);
            time += entry.predicted.0 * calls as f64;
        }
        time
    }
}
