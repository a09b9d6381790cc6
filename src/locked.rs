//! Planning that is held to a lock.

use crate::{Error, Model, Planned, SearchOptions, Topology};
use rustc_hash::FxHashSet;
use std::sync::Arc;
use tg_ir::layout::MeshAxis;
use tg_ir::lock::{self, DecisionSource, Lock, LockSubject, LockedCollectives, LockedLayout};
use tg_ir::text::lock::laid;
use tg_passes::partition::Steering;

const MOST_DEPARTURES: usize = 10;

impl Planned {
    pub(crate) fn lock(&self) -> Lock {
        Lock::of(&self.found.best.module, self.outline(), self.strategy().to_string())
    }

    /// A line for each way in which this plan departs from `lock`, whose file is called `file`. An op that only one of the
    /// two has is no departure, since layouts and collectives are what the lock keeps.
    pub(crate) fn departures(&self, lock: &Lock, file: &str) -> Vec<String> {
        let (module, ours) = (&self.found.best.module, self.lock());
        let at = |whence: DecisionSource| match whence {
            DecisionSource::Model(origin) => module.locate(origin),
            DecisionSource::File(line) => format!("{file}:{line}"),
        };
        if ours.axes != lock.axes {
            let [ours, locked] = [&ours, lock].map(|each| MeshAxis::describe(&each.axes));
            return vec![format!("{file}: the mesh {locked} cannot be had here; the search found {ours}")];
        }
        if ours.strategy != lock.strategy {
            return vec![format!(
                "{file}: the strategy {:?} cannot be had here; the search found {:?}",
                lock.strategy, ours.strategy
            )];
        }
        let (mut lines, mut met, mut told) = (Vec::new(), FxHashSet::default(), FxHashSet::default());
        let is_tensor = |each: &LockedLayout| !matches!(each.subject, LockSubject::Op(_));
        let of_entries = module.entries.iter().map(|entry| (entry.name.as_str(), lock::values(entry)));
        for (entry, all) in std::iter::once(("", lock::stored(module))).chain(of_entries) {
            for each in all {
                let locked = lock.decisions(entry, &each.subject, &each.ty);
                met.extend(locked.iter().map(|&locked| std::ptr::from_ref(locked)));
                let fault = match locked.first() {
                    _ if locked.iter().any(|locked| locked.layout == each.layout) => continue,
                    Some(first) => format!("but {} has {}", at(first.source), laid(lock, first)),
                    // One element has no layout to decide.
                    None if is_tensor(&each) && each.ty.elements() > 1 => "which is not in the lock".into(),
                    None => continue,
                };
                if told.insert((each.subject.stem(), each.ty.clone(), each.layout.clone())) {
                    lines.push(format!("{}: {}, {fault}", at(each.source), laid(&ours, &each)));
                }
            }
        }
        let listed = lock.storage.iter().chain(lock.entries.iter().flat_map(|entry| &entry.values));
        let unmet = listed.filter(|&each| is_tensor(each) && !met.contains(&std::ptr::from_ref(each)));
        lines.extend(unmet.map(|each| format!("{}: the plan has no {}: {}", at(each.source), each.subject, each.ty)));
        let mut changed = Vec::new();
        for entry in &ours.entries {
            let locked = lock.entries.iter().find(|own| own.name == entry.name).map_or(&[][..], |own| &own.collectives);
            let count = |all: &[LockedCollectives], like: &LockedCollectives| {
                all.iter().filter(|each| each.is_like(like)).fold(0, |sum, each| each.count.saturating_add(sum))
            };
            for each in
                entry.collectives.iter().chain(locked.iter().filter(|each| count(&entry.collectives, each) == 0))
            {
                let (LockedCollectives { kind, bytes, axes, .. }, has, allowed) =
                    (each, count(&entry.collectives, each), count(locked, each));
                let what = format!("{kind} of {bytes} over {}", tg_ir::spelling::printable(&axes.join(", ")));
                changed.extend(
                    (has != allowed)
                        .then(|| format!("{}: {has} × {what}, but the lock has {allowed}", at(each.source))),
                );
            }
        }
        [changed, lines].concat()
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
        self.plan_with_progress(
            topology,
            &SearchOptions { steering: Steering::Towards(lock.clone()), ..options.clone() },
            progress,
        )
    }

    /// A plan with the decisions in `lock`, or else an error that says where it would depart from them.
    pub(crate) fn plan_locked(
        &self,
        (lock, file): (Lock, &str),
        topology: &Topology,
        options: &SearchOptions,
        progress: &mut dyn FnMut(&[MeshAxis]),
    ) -> Result<Planned, Error> {
        if let Err(error) = lock.strategy.parse::<crate::Strategy>() {
            return Err(Error::Locked { file: file.into(), departures: format!("{file}:3: {error}") });
        }
        let lock = Arc::new(lock);
        let kept = |planned: Result<Planned, Error>| {
            let planned = planned?;
            let mut lines = planned.departures(&lock, file);
            if lines.len() > MOST_DEPARTURES {
                let more = lines.drain(MOST_DEPARTURES..).count();
                lines.push(format!("and {more} more"));
            }
            if lines.is_empty() {
                Ok(planned)
            } else {
                Err(Error::Locked { file: file.into(), departures: lines.join("\n") })
            }
        };
        // The steered search is a heuristic too, but the free one is sure to find again what it found before.
        kept(self.plan_towards(&lock, topology, options, progress))
            .or_else(|error| kept(self.plan_with_progress(topology, options, progress)).map_err(|_| error))
    }
}
