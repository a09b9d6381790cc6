//! The outermost search: over micro-batches, stages, recomputation and the duties of axes.
//!
//! The free search over meshes goes first, where it is quick. Recipes are then worked out in the order of their estimates,
//! and each one's real time and arena correct the estimates of those that are like it.

use super::estimate::{Estimate, Estimator};
use super::finalists::{Finalist, Judge};
use super::recipe::{Recipe, as_declared};
use super::search::search;
use super::shapes::Shape;
use super::{Options, PartitionError, Partitioned, Strategy, check_devices};
use crate::pipeline::RematPolicy;
use crate::pipeline::remat::rematerialise;
use crate::precision::widen_sums;
use crate::simplify::unfuse_attention;
use tg_ir::ids::DeviceId;
use tg_ir::layout::Mesh;
use tg_ir::layout::MeshAxis;
use tg_ir::module::{Entry, Module};
use tg_ir::units::Seconds;
use tg_topology::Topology;

/// On more devices than this, the free search of a training step takes too long to be tried unless nothing else suits.
const MOST_FREE_DEVICES: usize = 8;
/// How many recipes are worked out once one fits, and until one does.
const WORKED_OUT: [usize; 2] = [5, 8];
/// A recipe is worked out if its estimate is within this factor of the best time so far.
const PROMISING: f64 = 1.02;
/// It must be estimated to beat the free search by this factor.
const BEATS_FREE: f64 = 0.9;

struct Hybrid<'a, 'p> {
    module: &'a Module,
    topology: &'a Topology,
    options: &'a Options,
    devices: &'a [DeviceId],
    progress: &'p mut dyn FnMut(&[MeshAxis]),
    finalists: Vec<Finalist>,
}

/// Partitions a simplified module. `progress` hears of each mesh before it is tried.
pub fn partition(
    module: &Module,
    topology: &Topology,
    options: &Options,
    progress: &mut dyn FnMut(&[MeshAxis]),
) -> Result<Partitioned, PartitionError> {
    let _span = tracing::info_span!("partition").entered();
    let devices = options.devices.clone().unwrap_or_else(|| topology.device_ids().collect());
    check_devices(&devices, topology)?;
    let entries: Vec<String> = module.entries.iter().map(|entry| entry.name.clone()).collect();
    if let Some((name, _)) = options.calls.iter().find(|calls| !entries.contains(&calls.0)) {
        return Err(PartitionError::NoSuchEntry { name: name.clone(), entries });
    }
    if module.placed_mesh().is_some() {
        return Err(PartitionError::Partitioned);
    }
    let shapes = Shape::first(module, devices.len(), options.spread || options.scramble.is_some())?;
    let given = options.steering.strategy(options.strategy);
    let unfused = given.is_unfused.then(|| unfuse_attention(module));
    let module = &widen_sums(unfused.as_ref().unwrap_or(module), options.exact_math);
    let mut hybrid = Hybrid { module, topology, options, devices: &devices, progress, finalists: vec![] };

    let trains = module.entries.iter().any(Entry::trains);
    let has_stages = shapes[0].axes.iter().any(|axis| axis.name == Mesh::PIPELINE && axis.size > 1);
    let may_be_free = given.allows_one_pass()
        && !given.names_axes()
        && !has_stages
        && (trains || given.recompute <= Some(RematPolicy::None));
    let is_quick = !trains
        || devices.len() <= MOST_FREE_DEVICES
        || module.mesh.is_some()
        || options.scramble.is_some()
        || options.steering.is_locked();
    if may_be_free && is_quick {
        hybrid.try_free(&shapes, given)?;
    }
    // Only the free search follows a user's weights.
    let has_weights = devices.iter().any(|&device| topology.device(device).weight.is_some());
    let is_settled = hybrid.fits()
        && (options.spread
            || options.scramble.is_some()
            || module.mesh.is_some()
            || devices.len() == 1
            || has_weights
            || options.steering.is_locked());
    match if is_settled || module.entries.is_empty() { Ok(()) } else { hybrid.try_recipes(&shapes, &given) } {
        Err(error) if !may_be_free => return Err(error),
        _ if hybrid.finalists.is_empty() => hybrid.try_free(&shapes, given)?,
        _ => {}
    }
    Judge { topology, options }.choose(module, hybrid.finalists)
}

impl Hybrid<'_, '_> {
    fn fits(&self) -> bool {
        self.finalists.iter().any(|finalist| finalist.candidate.fits)
    }

    fn try_free(&mut self, shapes: &[Shape], given: Strategy) -> Result<(), PartitionError> {
        tracing::debug!("searching meshes and layouts, without micro-batches or stages");
        let mut module = self.module.clone();
        for entry in module.entries.iter_mut().filter(|entry| entry.trains()) {
            *entry = rematerialise(entry, given.recompute.unwrap_or(RematPolicy::None));
        }
        let found = search(module, shapes, self.topology, self.devices, self.options, self.progress)?;
        self.finalists.extend(found.into_iter().map(|finalist| finalist.following(given)));
        Ok(())
    }

    fn try_recipes(&mut self, shapes: &[Shape], given: &Strategy) -> Result<(), PartitionError> {
        let (module, is_declared) = (self.module, self.module.mesh.is_some());
        let estimator = Estimator::new(module, self.topology, self.options, self.devices);
        let recipes = estimator.bounds.recipes(&as_declared(given, module, &module.entries[estimator.entry])?);
        let estimated = |recipe: Recipe| Some((recipe, estimator.estimate(&recipe)?));
        let mut open: Vec<(Recipe, Estimate)> =
            recipes.map_err(PartitionError::Strategy)?.into_iter().filter_map(estimated).collect();
        let free = self
            .finalists
            .iter()
            .filter(|each| each.candidate.fits)
            .map(|each| each.candidate.plan.entries[estimator.entry].predicted.0);
        let mut bar = free.fold(f64::INFINITY, f64::min) * BEATS_FREE;
        tracing::debug!(count = open.len(), "estimated the strategies");
        // For each recipe that was worked out, its real time and fullness over their estimates.
        let (mut corrections, mut refusal): (Vec<(Recipe, Estimate)>, _) = (vec![], None);

        while corrections.len() < WORKED_OUT[usize::from(!self.fits())] {
            let corrected = |(at, (recipe, estimate)): (usize, &(Recipe, Estimate))| {
                let like = corrections.iter().filter(|known| known.0.schedule == recipe.schedule);
                let nearest = like.min_by_key(|known| distance(&known.0, recipe));
                let by = nearest.map_or(Estimate { time: 1.0, fullness: 1.0 }, |nearest| nearest.1);
                ((estimate.fullness * by.fullness).max(1.0), estimate.time * by.time, at)
            };
            let best =
                open.iter().enumerate().map(corrected).min_by(|a, b| a.0.total_cmp(&b.0).then(a.1.total_cmp(&b.1)));
            let is_hopeless =
                |fullness: f64| fullness > 1.0 && self.fits() || fullness > 2.0 && !self.finalists.is_empty();
            let Some((.., at)) = best.filter(|&(fullness, time, _)| time < bar && !is_hopeless(fullness)) else {
                tracing::debug!(
                    left = open.len(),
                    seconds_to_beat = bar,
                    "no other strategy is estimated to fit and be faster"
                );
                break;
            };
            let (recipe, estimate) = open.remove(at);
            let strategy = recipe.describe(&estimator.bounds, given, is_declared);
            tracing::debug!(
                %strategy,
                estimated_time = %Seconds(estimate.time),
                estimated_memory_ratio = estimate.fullness,
                "trying a strategy"
            );
            let applied = match recipe.apply(module, &estimator) {
                Ok(applied) => applied,
                Err(error) => {
                    tracing::debug!(%strategy, %error, "dropped the strategy, and those with the same fault");
                    let mixes = matches!(error, PartitionError::MixesBatch { .. });
                    open.retain(|(other, _)| {
                        if mixes {
                            other.turns == 1
                        } else {
                            other.pp * other.interleave < recipe.pp * recipe.interleave
                        }
                    });
                    refusal = Some(error);
                    continue;
                }
            };
            let shapes = if is_declared { shapes } else { &[recipe.shape()] };
            let found = search(applied, shapes, self.topology, self.devices, self.options, self.progress)?;
            let best =
                found.iter().min_by_key(|finalist| finalist.merit).expect("a search that succeeds has a finalist");
            let time = best.candidate.plan.entries[estimator.entry].predicted.0;

            corrections
                .push((recipe, Estimate { time: time / estimate.time, fullness: best.fullness / estimate.fullness }));
            bar = if best.candidate.fits { bar.min(time * PROMISING) } else { bar };
            self.finalists.extend(found.into_iter().map(|finalist| finalist.following(strategy)));
        }
        let too_short = || PartitionError::Strategy("the model has too few ops for so many stages".into());
        if self.finalists.is_empty() { Err(refusal.unwrap_or_else(too_short)) } else { Ok(()) }
    }
}

/// How unlike two recipes are in the ways in which estimates err.
fn distance(a: &Recipe, b: &Recipe) -> u32 {
    let differences = [
        a.tp != b.tp,
        a.ep != b.ep,
        a.recompute != b.recompute,
        (a.turns > 1) != (b.turns > 1),
        a.zero != b.zero,
        a.pp != b.pp,
    ];
    differences.into_iter().fold(0, |distance, differs| 2 * distance + u32::from(differs))
}
