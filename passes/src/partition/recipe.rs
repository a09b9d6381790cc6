//! Strategies with nothing left free: which of them keep the user's, and what each makes of a module.

use super::duty::{Duty, shared_factor};
use super::estimate::Estimator;
use super::shapes::Shape;
use super::{PartitionError, Strategy};
use crate::pipeline::batch_dim::batch_size;
use crate::pipeline::forward_chain::ForwardChain;
use crate::pipeline::micro_batch::{MixesBatch, split_into_micro_batches};
use crate::pipeline::remat::rematerialise;
use crate::pipeline::saved_weights::save_weights;
use crate::pipeline::stage_assignment::{assign_stages, stages_from_cuts, stages_from_weight_homes};
use crate::pipeline::{RematPolicy, weight_values};
use tg_ir::layout::Mesh;
use tg_ir::microbatch::{MicroBatching, PipelineSchedule};
use tg_ir::module::{Entry, Module, ModuleMesh};

/// Beyond these, the search tries only what it is told to.
const MOST_TENSOR: u64 = 64;
const MOST_INTERLEAVE: u64 = 8;
/// Stages times micro-batches, with which a plan and its simulation grow.
const MOST_VISITS: u64 = 1 << 15;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Recipe {
    /// The experts' devices are among those of `dp`, so `dp`, `tp` and `pp` multiply to the number of devices.
    pub dp: u64,
    pub tp: u64,
    pub pp: u64,
    pub ep: u64,
    pub turns: u64,
    pub schedule: PipelineSchedule,
    pub interleave: u64,
    pub recompute: RematPolicy,
    pub zero: u8,
}

/// What limits the recipes of a module.
pub struct Bounds {
    pub devices: u64,
    /// That of the entry which does most.
    pub batch: u64,
    pub trains: bool,
    /// How many weights one product picks from, or 1.
    pub experts: u64,
    /// The most stages into which it can be cut between products, and at all.
    pub stages: [u64; 2],
}

fn divisors(count: u64) -> impl Iterator<Item = u64> + Clone {
    let small: Vec<u64> = (1..=count.isqrt()).filter(|&divisor| count.is_multiple_of(divisor)).collect();
    let large: Vec<u64> =
        small.iter().rev().map(|divisor| count / divisor).filter(|other| !small.contains(other)).collect();
    small.into_iter().chain(large)
}

pub fn experts(entry: &Entry) -> u64 {
    let (graph, is_weight) = (&entry.graph, weight_values(&entry.graph));
    let products =
        graph.nodes().filter(|(_, node)| node.op.is_matmul() && node.operands.iter().any(|own| is_weight[own.index()]));
    let picked = |sharding| shared_factor(&sharding).map(|factor| sharding.factors.factors[factor].size);
    products.filter_map(|(_, node)| picked(graph.sharding_rule(node))).max().unwrap_or(1)
}

/// `strategy` with what a declared mesh says of it: the size of the pipeline, and of the axes that the batch is pinned to.
pub fn as_declared(strategy: &Strategy, module: &Module, entry: &Entry) -> Result<Strategy, PartitionError> {
    let Some(ModuleMesh::Declared { axes, origin }) = &module.mesh else { return Ok(*strategy) };
    let stages = axes.iter().find(|axis| axis.name == Mesh::PIPELINE).map_or(1, |axis| axis.size as u64);
    if strategy.names_axes() || strategy.pp.is_some_and(|pp| pp != stages) {
        let at = module.locate(*origin);
        return Err(PartitionError::Strategy(format!("the mesh at {at} and its pins decide dp, tp, pp, ep and zero")));
    }
    let pinned = entry.inputs.iter().filter_map(|input| input.pin.as_ref()?.dims.first()?.as_ref());
    let dp = pinned.map(|own| own.iter().map(|axis| axes[axis.index()].size as u64).product()).max().unwrap_or(1);
    let tp = axes.iter().map(|axis| axis.size as u64).product::<u64>() / dp / stages;
    Ok(Strategy { dp: Some(dp), tp: Some(tp), pp: Some(stages), ep: Some(1), zero: Some(0), ..*strategy })
}

impl Bounds {
    /// Every recipe that keeps `strategy`, or why there is none.
    pub fn recipes(&self, strategy: &Strategy) -> Result<Vec<Recipe>, String> {
        let Self { devices, batch, trains, experts, stages } = *self;
        let mut strategy = *strategy;
        let given = [("dp", strategy.dp), ("tp", strategy.tp), ("pp", strategy.pp)];
        let product = given.iter().filter_map(|given| given.1).fold(1, u64::saturating_mul);
        let (is_whole, ep) = (given.iter().all(|given| given.1.is_some()), strategy.ep.unwrap_or(1));
        if is_whole && product.saturating_mul(ep) == devices {
            strategy.dp = strategy.dp.map(|dp| dp * ep);
        } else if !devices.is_multiple_of(product) || is_whole && product != devices {
            let names: Vec<&str> = given.iter().filter(|given| given.1.is_some()).map(|given| given.0).collect();
            let fault = if is_whole { "is not" } else { "does not divide" };
            return Err(format!("{} is {product}, which {fault} the number of devices, {devices}", names.join(" x ")));
        }
        if !trains
            && (strategy.recompute > Some(RematPolicy::None) || strategy.schedule == Some(PipelineSchedule::ZeroBubble))
        {
            return Err(
                "recomputation and the zero-bubble schedule are for a backward pass, and the largest entry has no `grad`".into(),
            );
        }
        let keeps =
            |wanted: Option<u64>, own: u64, is_sensible: bool| wanted.map_or(is_sensible, |wanted| wanted == own);
        let meshes = divisors(devices).flat_map(|pp| divisors(devices / pp).map(move |tp| (devices / pp / tp, tp, pp)));
        let meshes = meshes.filter(|&(dp, tp, pp)| {
            keeps(strategy.dp, dp, true) && keeps(strategy.tp, tp, true) && keeps(strategy.pp, pp, true)
        });
        let (mut all, mut faults) = (Vec::new(), Vec::new());
        for (dp, tp, pp) in meshes {
            let has_choice = strategy.dp.and(strategy.pp).is_none();
            let eps = divisors(dp).filter(|&ep| keeps(strategy.ep, ep, experts.is_multiple_of(ep)) && ep <= experts);
            let is_asked = |turns: u64| {
                strategy
                    .micro_batch
                    .map_or(batch / turns >= dp || turns == 1, |size| (batch / turns).div_ceil(dp) == size)
            };
            let counts = divisors(batch).filter(|&turns| is_asked(turns));
            let interleaves: Vec<u64> = match strategy.interleave {
                Some(interleave) => vec![interleave],
                None => (1 + u64::from(strategy.must_interleave)..=if pp > 1 { MOST_INTERLEAVE } else { 1 }).collect(),
            };
            let is_least = |interleave: u64| interleave == interleaves[0] && (strategy.pp.is_some() || pp == 1);
            let interleaves = interleaves
                .iter()
                .copied()
                .filter(|&own| pp * own <= stages[usize::from(is_least(own))] && (pp > 1 || own == 1));
            faults.push(if dp > batch && strategy.dp.is_none() || tp > MOST_TENSOR && strategy.tp.is_none() && has_choice {
                (0, format!("no mesh of {devices} devices suits a batch of {batch}"))
            } else if eps.clone().next().is_none() {
                (2, format!("ep must divide dp, which is {dp}, and be at most the number of experts, which is {experts}"))
            } else if counts.clone().next().is_none() {
                (3, format!("a batch of {batch} is not a whole number of micro-batches of {} on each of dp={dp} devices", strategy.micro_batch.unwrap_or(1)))
            } else if interleaves.clone().next().is_none() {
                (1, format!("the model can be cut into at most {} stages, and only a pipeline of several devices is interleaved", stages[1]))
            } else {
                for (turns, interleave) in counts.flat_map(|turns| interleaves.clone().map(move |interleave| (turns, interleave))) {
                    let base = Recipe { dp, tp, pp, ep: 1, turns, schedule: PipelineSchedule::default(), interleave, recompute: RematPolicy::None, zero: 0 };
                    if interleave == 1 || turns >= pp || strategy.interleave.is_some() || strategy.must_interleave {
                        eps.clone().for_each(|ep| self.vary(Recipe { ep, ..base }, &strategy, &mut all));
                    }
                }
                continue;
            });
        }
        let is_small = |recipe: &Recipe| recipe.pp * recipe.interleave * recipe.turns <= MOST_VISITS;
        if all.iter().any(is_small) {
            all.retain(is_small);
        }
        if all.is_empty() { Err(faults.into_iter().max().map(|fault| fault.1).unwrap_or_default()) } else { Ok(all) }
    }

    /// Adds `base` with each schedule, recomputation and level of ZeRO that could differ from the others.
    fn vary(&self, base: Recipe, strategy: &Strategy, all: &mut Vec<Recipe>) {
        fn either<T: Copy>(given: Option<T>, all: &[T], has_choice: bool) -> Vec<T> {
            given.map_or_else(|| all[..if has_choice { all.len() } else { 1 }].to_vec(), |given| vec![given])
        }
        use RematPolicy::{Attention, Full, None, Selective};
        let modes =
            if strategy.is_unfused { &[None, Attention, Selective, Full][..] } else { &[None, Selective, Full] };
        let zeros = match (self.trains, base.turns) {
            (false, _) => &[0, 3][..],
            (true, 1) => &[0, 1, 3],
            _ => &[0, 1, 2, 3],
        };
        // Only 1F1B pairs its passes when it is interleaved, so it is then the faster.
        let is_piped = self.trains && base.pp > 1 && base.turns > 1 && base.interleave == 1;
        for schedule in either(strategy.schedule, &[PipelineSchedule::OneFOneB, PipelineSchedule::ZeroBubble], is_piped)
        {
            for recompute in either(strategy.recompute, modes, self.trains) {
                let zeros = either(strategy.zero, zeros, base.dp > base.ep);
                all.extend(zeros.into_iter().map(|zero| Recipe { schedule, recompute, zero, ..base }));
            }
        }
    }
}

impl Recipe {
    pub fn shape(&self) -> Shape {
        Shape::with_duties([
            (Mesh::PIPELINE, self.pp, Duty::Stages),
            ("data", self.dp / self.ep, Duty::Data { zero: self.zero }),
            ("expert", self.ep, Duty::Experts),
            ("tensor", self.tp, Duty::Tensor),
        ])
    }

    /// The words for it, without those that mean nothing here. `given` is what the user asked for.
    pub fn describe(&self, bounds: &Bounds, given: &Strategy, is_declared: bool) -> Strategy {
        let is_piped = self.pp > 1 && self.turns > 1;
        let own = |count: u64| (!is_declared).then_some(count);
        Strategy {
            dp: own(self.dp),
            tp: own(self.tp),
            pp: Some(self.pp),
            ep: own(self.ep).filter(|_| bounds.experts > 1),
            micro_batch: Some((bounds.batch / self.turns).div_ceil(self.dp)),
            schedule: (is_piped && bounds.trains).then_some(self.schedule),
            must_interleave: false,
            interleave: (self.pp > 1).then_some(self.interleave),
            recompute: bounds.trains.then_some(self.recompute),
            zero: own(self.dp).filter(|&dp| dp > 1).map(|_| self.zero),
            is_unfused: given.is_unfused,
        }
    }

    /// The module as the partitioner is to see it. The estimator's entry goes first, and decides where stored tensors live.
    pub fn apply(&self, module: &Module, estimator: &Estimator<'_>) -> Result<Module, PartitionError> {
        let (mut applied, mut homes) = (module.clone(), vec![None; module.storage.len()]);
        let main = estimator.entry;
        for number in [main].into_iter().chain((0..module.entries.len()).filter(|&number| number != main)) {
            let (source, is_main) = (&module.entries[number], number == main);
            let turns = MicroBatching { count: self.turns, schedule: self.schedule };
            let cut = (self.turns > 1 && batch_size(source).is_multiple_of(self.turns))
                .then(|| split_into_micro_batches(source, turns));
            let mut entry = match cut {
                Some(Ok(entry)) if is_main || source.trains() || source.writes.is_empty() => entry,
                Some(Err(MixesBatch { origin })) if is_main => {
                    return Err(PartitionError::MixesBatch { at: module.locate(origin) });
                }
                _ if self.dp > 1 => save_weights(source),
                _ => source.clone(),
            };
            if self.pp > 1 {
                let chain = ForwardChain::of(&entry);
                let stages = if is_main {
                    let too_few = || {
                        PartitionError::Strategy(format!(
                            "the model has too few ops for {} stages",
                            self.pp * self.interleave
                        ))
                    };
                    stages_from_cuts(&entry, &chain, &estimator.cuts(&entry, &chain, self).ok_or_else(too_few)?)
                } else {
                    stages_from_weight_homes(&entry, &chain, &homes)
                };
                entry = assign_stages(&entry, &chain, stages, &mut homes);
            }
            applied.entries[number] = if entry.trains() { rematerialise(&entry, self.recompute) } else { entry };
        }
        Ok(applied)
    }
}
