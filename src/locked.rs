//! Planning that is held to a lock, and the ways in which a plan departs from one.

use crate::{Error, Model, Planned, SearchOptions, Topology};
use rustc_hash::FxHashSet;
use std::sync::Arc;
use tg_ir::layout::MeshAxis;
use tg_ir::lock::{self, DecisionSource, Lock, LockSubject, LockedCollectives, LockedLayout};
use tg_ir::module::Module;
use tg_ir::spelling::printable;
use tg_ir::text::lock::layout_line;
use tg_passes::search::Steering;
use tg_passes::search::moves_as_much;

const MAX_DEPARTURES: usize = 10;
/// A lock states its strategy after its version and its mesh.
const STRATEGY_LINE: usize = 3;

impl Planned {
    pub(crate) fn lock(&self) -> Lock {
        Lock::of(&self.found.best.module, self.outline(), self.strategy().to_string())
    }

    /// A line for each way in which this plan departs from `lock`, whose file is called `file`. An op that only one of the
    /// two has is no departure, since layouts and collectives are what the lock keeps.
    pub(crate) fn departures(&self, lock: &Lock, file: &str) -> Vec<String> {
        let actual = self.lock();
        // Under another mesh or strategy, everything else differs too.
        if actual.axes != lock.axes {
            let locked = MeshAxis::describe(&lock.axes);
            let found = MeshAxis::describe(&actual.axes);
            return vec![format!("{file}: the mesh {locked} cannot be had here; the search found {found}")];
        }
        if lock.strategy.parse().is_ok_and(|locked| self.strategy().runs_otherwise_than(&locked)) {
            let locked = &lock.strategy;
            let found = &actual.strategy;
            return vec![format!("{file}: the strategy {locked:?} cannot be had here; the search found {found:?}")];
        }
        let comparison = LockComparison { module: &self.found.best.module, actual: &actual, lock, file };
        let mut departures = comparison.collective_departures();
        departures.extend(comparison.layout_departures());
        departures
    }

    /// This plan if it keeps to `lock`, or else an error with the first few departures.
    fn require_lock(self, lock: &Lock, file: &str) -> Result<Self, Error> {
        let mut departures = self.departures(lock, file);
        if departures.is_empty() {
            return Ok(self);
        }
        if departures.len() > MAX_DEPARTURES {
            let omitted = departures.drain(MAX_DEPARTURES..).count();
            departures.push(format!("and {omitted} more"));
        }
        Err(Error::Locked { file: file.into(), departures: departures.join("\n") })
    }
}

struct LockComparison<'a> {
    /// The plan's partitioned module, and the lock that would be written for it.
    module: &'a Module,
    actual: &'a Lock,
    /// The lock to keep to, and the name of its file.
    lock: &'a Lock,
    file: &'a str,
}

/// Whether it is the layout of a param, a state, an input or an output.
fn is_named_tensor(layout: &LockedLayout) -> bool {
    !matches!(layout.subject, LockSubject::Op(_))
}

/// How many of `all` have the kind, size and axes of `example`.
fn count_like(all: &[LockedCollectives], example: &LockedCollectives) -> usize {
    let counts = all.iter().filter(|collectives| collectives.is_like(example)).map(|collectives| collectives.count);
    counts.fold(0, usize::saturating_add)
}

impl LockComparison<'_> {
    fn locate(&self, source: DecisionSource) -> String {
        match source {
            DecisionSource::Model(origin) => self.module.locate(origin),
            DecisionSource::File(line) => format!("{}:{line}", self.file),
        }
    }

    fn collective_departures(&self) -> Vec<String> {
        let mut departures = Vec::new();
        for entry in &self.actual.entries {
            let actual = &entry.collectives;
            let locked_entry = self.lock.entries.iter().find(|locked| locked.name == entry.name);
            let locked = locked_entry.map_or(&[][..], |locked| &locked.collectives);
            let only_locked = locked.iter().filter(|collectives| count_like(actual, collectives) == 0);
            for collectives in actual.iter().chain(only_locked) {
                let actual_count = count_like(actual, collectives);
                let locked_count = count_like(locked, collectives);
                if actual_count != locked_count && !moves_as_much(actual, locked, collectives) {
                    let LockedCollectives { kind, bytes, axes, source, .. } = collectives;
                    let location = self.locate(*source);
                    let what = format!("{kind} of {bytes} over {}", printable(&axes.join(", ")));
                    departures.push(format!("{location}: {actual_count} × {what}, but the lock has {locked_count}"));
                }
            }
        }
        departures
    }

    fn layout_departures(&self) -> Vec<String> {
        // Params and state belong to no entry.
        let mut layouts_by_entry = vec![("", lock::storage_layouts(self.module))];
        layouts_by_entry
            .extend(self.module.entries.iter().map(|entry| (entry.name.as_str(), lock::value_layouts(entry))));

        let mut departures = Vec::new();
        let mut matched_decisions = FxHashSet::default();
        let mut reported = FxHashSet::default();
        for (entry, layouts) in layouts_by_entry {
            for actual in layouts {
                let decisions = self.lock.decisions(entry, &actual.subject, &actual.ty);
                matched_decisions.extend(decisions.iter().map(|&decision| std::ptr::from_ref(decision)));
                let Some(objection) = self.objection(&actual, &decisions) else { continue };
                // The same departure in every layer is told once.
                if reported.insert((actual.subject.stem(), actual.ty.clone(), actual.layout.clone())) {
                    let location = self.locate(actual.source);
                    departures.push(format!("{location}: {}, {objection}", layout_line(self.actual, &actual)));
                }
            }
        }

        let of_entries = self.lock.entries.iter().flat_map(|entry| &entry.values);
        for decision in self.lock.storage.iter().chain(of_entries) {
            if is_named_tensor(decision) && !matched_decisions.contains(&std::ptr::from_ref(decision)) {
                let location = self.locate(decision.source);
                departures.push(format!("{location}: the plan has no {}: {}", decision.subject, decision.ty));
            }
        }
        departures
    }

    /// What is wrong with `actual`, given the lock's `decisions` for its subject and type.
    fn objection(&self, actual: &LockedLayout, decisions: &[&LockedLayout]) -> Option<String> {
        if decisions.iter().any(|decision| decision.layout == actual.layout) {
            return None;
        }
        match decisions.first() {
            Some(first) => Some(format!("but {} has {}", self.locate(first.source), layout_line(self.lock, first))),
            // One element has no layout to decide.
            None if is_named_tensor(actual) && actual.ty.elements() > 1 => Some("which is not in the lock".into()),
            None => None,
        }
    }
}

impl Model {
    /// The search steered towards `lock`. The result need not keep to it.
    pub(crate) fn plan_towards(
        &self,
        lock: &Arc<Lock>,
        topology: &Topology,
        options: &SearchOptions,
        progress: &mut dyn FnMut(&[MeshAxis]),
    ) -> Result<Planned, Error> {
        let steered = SearchOptions { steering: Steering::Towards(lock.clone()), ..options.clone() };
        self.plan_with_progress(topology, &steered, progress)
    }

    /// A plan with the decisions in `lock`, or else an error that says where in `file` it would depart from them.
    pub(crate) fn plan_locked(
        &self,
        lock: Lock,
        file: &str,
        topology: &Topology,
        options: &SearchOptions,
        progress: &mut dyn FnMut(&[MeshAxis]),
    ) -> Result<Planned, Error> {
        let strategy = lock.strategy.parse::<crate::Strategy>().map_err(|error| Error::Locked {
            file: file.into(),
            departures: format!("{file}:{STRATEGY_LINE}: {error}"),
        })?;
        // A lock leaves some choices open. The plan that its strategy gives makes them as they were made before.
        if lock.strategy.starts_with("dp=")
            && let Ok(planned) =
                self.plan_with_progress(topology, &SearchOptions { strategy, ..options.clone() }, progress)
            && planned.departures(&lock, file).is_empty()
        {
            return Ok(planned);
        }
        let lock = Arc::new(lock);
        let steered = self.plan_towards(&lock, topology, options, progress);
        let steered_error = match steered.and_then(|planned| planned.require_lock(&lock, file)) {
            Ok(planned) => return Ok(planned),
            Err(error) => error,
        };
        // The steered search is a heuristic too, but the free one is sure to find again what it found before.
        let free = self.plan_with_progress(topology, options, progress);
        free.and_then(|planned| planned.require_lock(&lock, file)).map_err(|_| steered_error)
    }
}
