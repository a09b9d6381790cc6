//! The configs that a lock may have come from, and how far a plan departs from it.

use super::config::{Config, ConfigAxis, MeshConfig, Variant, divisors};
use super::context::SearchContext;
use crate::cost::PipelineShape;
use crate::pipeline::RematPolicy;
use crate::sharding::{DeclaredAxis, WeightSharding};
use tg_ir::ids::AxisId;
use tg_ir::layout::{Mesh, MeshAxis};
use tg_ir::lock::{self, Lock, LockSubject, LockedCollectives};
use tg_ir::module::{Module, ModuleMesh};
use tg_ir::plan::Plan;

/// The likeliest first. There are none if the devices or a declared mesh do not allow the lock's mesh.
pub fn locked_configs(context: &SearchContext<'_>, lock: &Lock) -> Vec<Config> {
    let Some(mesh) = locked_mesh(context, &lock.axes) else { return Vec::new() };
    let strategy = &context.strategy;
    let ranks = mesh.pipeline_ranks() as u64;
    let mut configs = Vec::new();
    for (micro_batch_class, micro_batches) in micro_batch_counts(context, lock) {
        let virtual_stages = if ranks > 1 { strategy.interleave.unwrap_or(1) } else { 1 };
        let shape =
            PipelineShape { ranks, virtual_stages, micro_batches, schedule: strategy.schedule.unwrap_or_default() };
        let remat = strategy.recompute.unwrap_or(RematPolicy::None);
        let weights = strategy.zero.unwrap_or(WeightSharding::None);
        // A lock does not list where weights wait between their uses, so only its collectives can tell.
        let has_choice = micro_batches == 1 && context.trains();
        for saves_weights in [true, false].into_iter().take(1 + usize::from(has_choice)) {
            configs.push(Config {
                mesh: mesh.clone(),
                variant: Variant { shape, micro_batch_class, remat, weights, saves_weights },
            });
        }
    }
    configs
}

fn locked_mesh(context: &SearchContext<'_>, locked: &[MeshAxis]) -> Option<MeshConfig> {
    let axis_of = |(slot, axis): (usize, &MeshAxis)| {
        let assignment = (axis.name != Mesh::PIPELINE).then_some(0);
        ConfigAxis { size: axis.size, assignment, slot, name: Some(axis.name.clone()), declared: None }
    };
    let mut axes: Vec<ConfigAxis> = locked.iter().enumerate().map(axis_of).collect();
    let devices = locked.iter().try_fold(1usize, |product, axis| product.checked_mul(axis.size))?;
    let Some(ModuleMesh::Declared { axes: declared, .. }) = &context.module.mesh else {
        let available = context.devices.len();
        let is_allowed = devices == available || (1..available).contains(&devices) && !context.options.spread;
        return is_allowed.then_some(MeshConfig { axes, favours_weights: false });
    };

    // Each declared axis is one of the lock's, or several that are named as its parts.
    let sizes: Vec<usize> = declared.iter().map(|axis| axis.size).collect();
    let mut parts = axes.iter_mut().zip(locked).peekable();
    for (number, whole) in declared.iter().enumerate() {
        let is_part =
            |name: &str| name.strip_prefix(&whole.name).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'));
        let mut inner = whole.size;
        let mut has_part = false;
        while let Some((part, _)) = parts.next_if(|(_, axis)| is_part(&axis.name)) {
            inner = Some(inner / part.size.max(1)).filter(|_| inner.is_multiple_of(part.size))?;
            part.declared = Some(DeclaredAxis { sizes: sizes.clone(), axis: AxisId::new(number), inner });
            has_part = true;
        }
        if inner != 1 || !has_part {
            return None;
        }
    }
    parts.next().is_none().then_some(MeshConfig { axes, favours_weights: false })
}

/// Each class with each count of micro-batches that the lock's words allow.
fn micro_batch_counts(context: &SearchContext<'_>, lock: &Lock) -> Vec<(usize, u64)> {
    let strategy = &context.strategy;
    let classes = context.main_micro_batch_classes().iter().enumerate();
    let mut counts = Vec::new();
    if let Some(count) = strategy.micro_batches.filter(|&count| count > 1) {
        counts.extend(classes.filter(|(_, class)| class.size.is_multiple_of(count)).map(|(number, _)| (number, count)));
    } else if let Some(rows) = strategy.micro_batch {
        let ways = strategy.dp.unwrap_or_else(|| batch_ways(context, lock));
        let batch = context.main_micro_batch_classes().first().filter(|class| class.is_batch);
        let candidates = divisors(batch.map_or(1, |class| class.size)).into_iter();
        counts.extend(
            candidates.filter(|count| (context.batch_size() / count).div_ceil(ways) == rows).map(|count| (0, count)),
        );
    }
    if counts.is_empty() { vec![(0, 1)] } else { counts }
}

/// Among how many devices the lock splits the main entry's batch.
fn batch_ways(context: &SearchContext<'_>, lock: &Lock) -> u64 {
    let Some(batch) = context.kinds.batches.get(context.main_entry).copied().flatten() else { return 1 };
    let entry = &context.module.entries[context.main_entry];
    let input = &entry.inputs[batch.input];
    let layouts = lock.layouts(&entry.name, &LockSubject::Input(input.name.clone()), &input.ty);
    layouts
        .first()
        .map_or(1, |layout| layout.splits(batch.dim).iter().map(|(_, ranges)| ranges.0.len() as u64).product())
}

/// Whether two lists move the same bytes by collectives of the kind and the group of `example`. How those are divided into
/// chunks is no decision that a lock keeps.
pub fn moves_as_much(first: &[LockedCollectives], second: &[LockedCollectives], example: &LockedCollectives) -> bool {
    let total = |all: &[LockedCollectives]| {
        let alike = all.iter().filter(|each| each.kind == example.kind && each.axes == example.axes);
        alike.map(|each| u128::from(each.bytes.0) * each.count as u128).fold(0, u128::saturating_add)
    };
    total(first) == total(second)
}

/// How many of the layouts and collectives of a partitioned module and its plan are not the lock's.
pub fn count_departures(lock: &Lock, module: &Module, plan: &Plan) -> u64 {
    let is_departure = |entry: &str, actual: &lock::LockedLayout| {
        let locked = lock.layouts(entry, &actual.subject, &actual.ty);
        !locked.is_empty() && !locked.contains(&&actual.layout)
    };
    let actual = Lock::of(module, plan, String::new());
    let mut departures = actual.storage.iter().filter(|layout| is_departure("", layout)).count();
    for entry in &actual.entries {
        let locked =
            lock.entries.iter().find(|locked| locked.name == entry.name).map_or(&[][..], |locked| &locked.collectives);
        let all = entry.collectives.iter().chain(locked);
        departures += all.filter(|each| !moves_as_much(&entry.collectives, locked, each)).count();
        departures += entry.values.iter().filter(|layout| is_departure(&entry.name, layout)).count();
    }
    departures as u64
}
