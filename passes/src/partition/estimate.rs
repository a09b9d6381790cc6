//! A quick estimate of a recipe's time and memory, which only decides which few are worked out in full, and where stages
//! are cut. No report shows it.
//!
//! It supposes that the tensor axis splits each product's weights or heads, and every other op evenly, and that each product
//! with a weight gathers or reduces its smaller activation once in each pass.

use super::Options;
use super::prices::streaming;
use super::recipe::{Bounds, Recipe, experts};
use super::search::lay_out;
use super::survey::{Kind, Recall, Survey};
use crate::cost::Fabric;
use crate::pipeline::batch_dim::batch_size;
use crate::pipeline::forward_chain::ForwardChain;
use crate::pipeline::stage_balance::{StageBudget, StageCost, balance_stages, prefix_costs};
use crate::pipeline::{RematPolicy, weight_values};
use crate::reserve::likely_capacity;
use rustc_hash::FxHashMap;
use std::cell::RefCell;
use std::collections::BTreeSet;
use std::rc::Rc;
use tg_ir::ids::{DeviceId, ValueId};
use tg_ir::microbatch::PipelineSchedule;
use tg_ir::module::{Entry, Module};
use tg_ir::op::{Attention, Op};
use tg_ir::plan::LibraryOp;
use tg_ir::units::{Bytes, Seconds};
use tg_topology::{Device, Topology};

/// The share of the computing that can hide communication along the data axis.
const HIDING: f64 = 0.8;
/// A stage's pass ends only when the reductions of this many last products have, and nothing hides those.
const LAST_PRODUCTS: f64 = 4.0;
/// The three passes of a zero-bubble schedule are never equally long, and a stage waits for its neighbours' longest.
const UNEQUAL_PASSES: f64 = 1.1;
/// Where the tensor axis does not divide the heads of attention, it is cut otherwise than the weights before and after it.
const UNEVEN_HEADS: f64 = 1.5;
/// The links of one mesh.
struct Wiring {
    /// Along the pipeline, the data and the tensor axis.
    fabrics: [Option<Fabric>; 3],
    /// The first device of each stage.
    stages: Vec<DeviceId>,
}

/// Each stage's share of the whole batch's load, and the bytes that cross the widest cut.
type Shares = Option<Rc<(Vec<StageCost>, f64)>>;

pub struct Estimator<'a> {
    /// The entry that does most, which stands for all.
    pub entry: usize,
    pub bounds: Bounds,
    module: &'a Module,
    topology: &'a Topology,
    options: &'a Options,
    devices: &'a [DeviceId],
    chain: ForwardChain,
    survey: Survey,
    /// The bytes of params and state, of the weights in the type to compute in, and of their gradients' totals.
    stored: [f64; 3],
    /// The bytes of the stored tensors that the forward pass uses, of the largest of them, and of the most that crosses a cut.
    sizes: [f64; 3],
    recalls: RefCell<FxHashMap<RematPolicy, Rc<Recall>>>,
    wirings: RefCell<FxHashMap<[u64; 3], Rc<Wiring>>>,
    times: RefCell<FxHashMap<[u64; 2], Rc<Vec<f64>>>>,
    shares: RefCell<FxHashMap<(u64, RematPolicy), Shares>>,
}

#[derive(Clone, Copy, Debug)]
pub struct Estimate {
    pub time: f64,
    /// The greatest ratio of a device's memory to its limit.
    pub fullness: f64,
}

fn remembered<K: std::hash::Hash + Eq, V: Clone>(
    table: &RefCell<FxHashMap<K, V>>,
    key: K,
    work_out: impl FnOnce() -> V,
) -> V {
    let known = table.borrow().get(&key).cloned();
    known.unwrap_or_else(|| {
        let value = work_out();
        table.borrow_mut().insert(key, value.clone());
        value
    })
}

impl<'a> Estimator<'a> {
    pub fn new(module: &'a Module, topology: &'a Topology, options: &'a Options, devices: &'a [DeviceId]) -> Self {
        let work = |&number: &usize| {
            let graph = &module.entries[number].graph;
            let products = graph.nodes().filter(|(_, node)| node.op.is_matmul());
            products.map(|(_, node)| node.ty.elements()).fold(0, u64::saturating_add)
        };
        let number = (0..module.entries.len()).rev().max_by_key(work).unwrap_or(0);
        let (entry, chain) = (&module.entries[number], ForwardChain::of(&module.entries[number]));
        let (graph, is_weight) = (&entry.graph, weight_values(&entry.graph));
        let count = |is_counted: &dyn Fn(&Op) -> bool| {
            graph.nodes().filter(|(value, node)| chain.contains(*value) && is_counted(&node.op)).count()
        };
        let stages = [count(&Op::is_matmul), count(&|_| true)].map(|count| count.max(1) as u64);
        let bounds = Bounds {
            devices: devices.len() as u64,
            batch: batch_size(entry),
            trains: entry.trains(),
            experts: experts(entry),
            stages,
        };
        let on_chain = graph.nodes().filter(|(value, _)| chain.contains(*value));
        let used: BTreeSet<ValueId> =
            on_chain.flat_map(|(_, node)| node.operands.iter().copied()).filter(|own| is_weight[own.index()]).collect();
        let sum = |bytes: &dyn Fn(ValueId) -> u64| used.iter().map(|&own| bytes(own) as f64).sum::<f64>();
        let stored = [
            graph
                .nodes()
                .filter(|(_, node)| matches!(node.op, Op::Read(_)))
                .map(|(_, node)| node.ty.bytes().0 as f64)
                .sum(),
            sum(&|own| graph[own].ty.bytes().0),
            if bounds.trains {
                sum(&|own| graph[own].ty.elements() * graph[own].ty.dtype.widened().size())
            } else {
                0.0
            },
        ];
        let (survey, (recalls, wirings, times, shares)) = (Survey::of(entry, &chain, true), Default::default());
        let widest = chain.max_crossing_bytes() as f64;
        let sizes = [survey.stored.iter().sum(), survey.stored.iter().copied().fold(0.0, f64::max), widest];
        Self {
            entry: number,
            sizes,
            bounds,
            module,
            topology,
            options,
            devices,
            chain,
            survey,
            stored,
            recalls,
            wirings,
            times,
            shares,
        }
    }

    fn source(&self) -> &Entry {
        &self.module.entries[self.entry]
    }

    fn device(&self) -> &Device {
        self.topology.device(self.devices[0])
    }

    fn recall(&self, mode: RematPolicy) -> Rc<Recall> {
        remembered(&self.recalls, mode, || Rc::new(self.survey.recall(self.source(), &self.chain, mode)))
    }

    fn wiring(&self, recipe: &Recipe) -> Rc<Wiring> {
        let sizes = [recipe.pp, recipe.dp, recipe.tp];
        remembered(&self.wirings, sizes, || {
            let shape = Recipe { ep: 1, ..*recipe }.shape();
            let mesh = match self.devices.len() {
                // A large cluster is regular, and laying a mesh onto it takes long.
                ..=64 => lay_out(&shape, self.topology, self.devices).devices,
                _ => self.devices.to_vec(),
            };
            let strides = [recipe.dp * recipe.tp, recipe.tp, 1].map(|stride| stride as usize);
            let fabric = |axis: usize| {
                let group = |first: usize| {
                    mesh[first..].iter().step_by(strides[axis]).take(sizes[axis] as usize).copied().collect()
                };
                let groups: Vec<Vec<DeviceId>> = (0..strides[axis].min(8)).map(group).collect();
                (sizes[axis] > 1).then(|| Fabric::new(self.topology, &groups))
            };
            Rc::new(Wiring {
                fabrics: [0, 1, 2].map(fabric),
                stages: mesh.iter().step_by(strides[0]).copied().collect(),
            })
        })
    }

    /// The bytes that a device holds for each byte of its stage's weights as they are stored.
    fn holding(&self, recipe: &Recipe) -> f64 {
        let [stored, computed, totals] = self.stored;
        let share = |from: u8| if recipe.zero >= from { 1.0 / recipe.dp as f64 } else { 1.0 / recipe.ep as f64 };
        let copied = if self.bounds.trains && (recipe.zero > 0 || computed < totals) { computed } else { 0.0 };
        // Without turns, a gradient is reduced as soon as it is made.
        let gradients = totals * if recipe.turns > 1 { share(2) } else { share(1) };
        (stored * share(1) + copied * share(3) + gradients) / recipe.tp as f64 / self.sizes[0].max(1.0)
    }

    fn rooms(&self, recipe: &Recipe) -> Vec<StageBudget> {
        let (wiring, Recipe { pp, interleave, turns, .. }) = (self.wiring(recipe), *recipe);
        let rate = |device: &Device| {
            let peak = device.speeds.tensor.unwrap_or(device.speeds.f32).0;
            device.weight.unwrap_or(peak * device.fitted.matmul_efficiency * device.fitted.throttled_share)
        };
        let room = |stage: u64| {
            let (device, later) =
                (self.topology.device(wiring.stages[(stage % pp) as usize]), (pp - 1 - stage % pp) as f64);
            let in_flight = match recipe.schedule {
                PipelineSchedule::GPipe => turns as f64,

                _ if interleave == 1 => later + 1.0,
                _ => pp as f64 + (2.0 * later + 1.0 - pp as f64) / interleave as f64,
            };
            let communicators = recipe.shape().axes.iter().filter(|axis| axis.size > 1).count();
            let memory = likely_capacity(device, communicators, self.options.memory_limit).0 as f64 / interleave as f64;
            StageBudget { speed: rate(device) / rate(self.device()), memory, in_flight: in_flight.min(turns as f64) }
        };
        (0..pp * interleave).map(room).collect()
    }

    /// The values after which to cut `entry`, the main one as `recipe` has made it, unless it is too short.
    pub fn cuts(&self, entry: &Entry, chain: &ForwardChain, recipe: &Recipe) -> Option<Vec<ValueId>> {
        let (survey, rooms, spread) = (Survey::of(entry, chain, false), self.rooms(recipe), recipe.dp * recipe.tp);
        let (times, recall) = (survey.times(self.device(), [1, 1], 1), survey.recall(entry, chain, recipe.recompute));
        let (holding, scale) = (self.holding(recipe), 1.0 / spread as f64);
        let mut loads = survey.loads(chain, &times, &recall, self.bounds.trains);
        loads.iter_mut().for_each(|load| {
            *load = StageCost {
                time: load.time * scale,
                weight_bytes: load.weight_bytes * holding,
                activation_bytes: load.activation_bytes * scale,
            }
        });
        self.best_cuts(entry, chain, &loads, &rooms, |bytes| self.sending(recipe, bytes * scale)).map(|best| best.0)
    }

    fn sending(&self, recipe: &Recipe, bytes: f64) -> f64 {
        self.wiring(recipe).fabrics[0].as_ref().map_or(0.0, |fabric| fabric.exchange_time(Bytes(bytes as u64), 1).0)
    }

    /// The cuts, and each stage's load.
    fn best_cuts(
        &self,
        entry: &Entry,
        chain: &ForwardChain,
        loads: &[StageCost],
        rooms: &[StageBudget],
        sending: impl Fn(f64) -> f64,
    ) -> Option<(Vec<ValueId>, Vec<StageCost>)> {
        let attempt = |places: Vec<ValueId>| {
            let totals = prefix_costs(loads, &places);
            let ends = balance_stages(&totals, rooms);
            let starts = [0].iter().chain(&ends);
            let stages: Vec<StageCost> =
                starts.zip(&ends).map(|(&start, &end)| totals[end].minus(&totals[start])).collect();
            let cuts: Vec<ValueId> = ends[..ends.len() - 1].iter().map(|end| places[end - 1]).collect();
            let widest = cuts.iter().map(|&cut| chain.crossing_bytes(cut)).max().unwrap_or(0) as f64;
            let time = |(load, room): (&StageCost, &StageBudget)| {
                load.time / room.speed * load.memory_ratio(room).max(1.0).powi(4)
            };
            (stages.iter().zip(rooms).map(time).fold(0.0, f64::max) + 4.0 * sending(widest), cuts, stages)
        };
        let attempts = chain.cut_candidates(&entry.graph, rooms.len()).into_iter().map(attempt);
        attempts.reduce(|best, next| if next.0 < best.0 * 0.99 { next } else { best }).map(|best| (best.1, best.2))
    }

    fn shares(&self, recipe: &Recipe) -> Shares {
        remembered(&self.shares, (recipe.pp * recipe.interleave, recipe.recompute), || {
            let (times, recall) = (self.survey.times(self.device(), [1, 1], 1), self.recall(recipe.recompute));
            let loads = self.survey.loads(&self.chain, &times, &recall, self.bounds.trains);
            let rooms: Vec<StageBudget> =
                self.rooms(recipe).into_iter().map(|room| StageBudget { memory: f64::INFINITY, ..room }).collect();
            let scale = (recipe.dp * recipe.tp) as f64;
            let (cuts, stages) = self.best_cuts(self.source(), &self.chain, &loads, &rooms, |bytes| {
                self.sending(recipe, bytes / scale) * scale
            })?;
            Some(Rc::new((stages, cuts.iter().map(|&cut| self.chain.crossing_bytes(cut)).max().unwrap_or(0) as f64)))
        })
    }

    pub fn estimate(&self, recipe: &Recipe) -> Option<Estimate> {
        let Recipe { dp, tp, pp, turns, interleave, zero, .. } = *recipe;
        let (wiring, recall, rooms, shares) =
            (self.wiring(recipe), self.recall(recipe.recompute), self.rooms(recipe), self.shares(recipe)?);
        let (batch, (stages, crossing)) = (self.bounds.batch, &*shares);
        let micro = (batch / turns).div_ceil(dp);
        let (part, [turns, tensor, depth]) = (micro as f64 / batch as f64, [turns, tp, pp].map(|count| count as f64));
        let collectives = |axis: usize, bytes: f64, count: f64| {
            let one = |fabric: &Fabric| {
                fabric.library_choice(LibraryOp::AllGather, Bytes((bytes / count.max(1.0)) as u64)).time
            };
            wiring.fabrics[axis].as_ref().map_or(Seconds(0.0), one).0 * count
        };
        let times =
            remembered(&self.times, [micro, tp], || Rc::new(self.survey.times(self.device(), [micro, batch], tp)));
        let computing: f64 = times.iter().zip(&recall.counts).map(|(time, counts)| time * counts[1]).sum();
        let heads = |kind: &Kind| {
            kind.sharding.factors.factors[1..=Attention::REPEATS].iter().map(|own| own.size).product::<u64>()
        };
        let is_uneven = |kind: &Kind| kind.sharding.op.attention().is_some() && !heads(kind).is_multiple_of(tp);
        let turn = (computing + collectives(2, recall.exchanged[0] * part, recall.exchanged[1]))
            * if self.survey.kinds.iter().any(is_uneven) { UNEVEN_HEADS } else { 1.0 }
            * if recipe.schedule == PipelineSchedule::ZeroBubble { UNEQUAL_PASSES } else { 1.0 };

        // The busiest device sets the pace, and the others add to it only while the pipeline fills and drains.
        let whole = stages.iter().fold(StageCost::default(), StageCost::plus);
        let of_device = |device: u64| {
            stages.iter().skip(device as usize).step_by(pp as usize).fold(StageCost::default(), StageCost::plus)
        };
        let share =
            |device: u64| of_device(device).time / whole.time.max(f64::MIN_POSITIVE) / rooms[device as usize].speed;
        let busiest = (0..pp).map(share).fold(0.0, f64::max).max(1.0 / depth / 4.0);
        let passes = if self.bounds.trains { 2.0 } else { 1.0 };
        let sending = passes * interleave as f64 * self.sending(recipe, crossing * part / tensor);
        let waiting = if recipe.schedule == PipelineSchedule::ZeroBubble && turns >= depth { 0.4 } else { 1.0 };
        let bubble = ((1.0 - busiest) * turn + (depth - 1.0) * sending) * waiting / (interleave as f64).min(turns);
        let pipeline = (turns * (turn * busiest + sending) + bubble).max(turn + depth * sending);

        let [stored, computed, totals] = self.stored.map(|bytes| bytes / tensor / depth / recipe.ep as f64);
        let count = recall.exchanged[1] / passes / depth;
        let [gather, reduce] = [computed, if turns > 1.0 && zero < 2 { totals } else { computed * (passes - 1.0) }]
            .map(|bytes| collectives(1, bytes, count));
        let (once, each_turn) = match zero {
            0 => (2.0 * reduce, 0.0),
            1 => (gather + reduce, 0.0),
            2 => (gather, reduce),
            _ => (0.0, passes * gather + reduce),
        };
        // Only the backward pass can hide reductions.
        let hidden = HIDING * turn * busiest * if zero == 2 { 2.0 / 3.0 } else { 1.0 };
        let last = if pp > 1 { (LAST_PRODUCTS * interleave as f64 / count.max(1.0)).min(1.0) } else { 0.0 };
        let exposed = |time: f64| (time - hidden).max(time * last.max((1.0 - HIDING) / 2.0));
        let sharing = if turns > 1.0 { once + turns * exposed(each_turn) } else { exposed(once + each_turn) };
        let updated = stored * (passes - 1.0) * 3.0 / if zero > 0 { (dp / recipe.ep) as f64 } else { 1.0 };
        let accumulating = if turns > 1.0 { turns * totals / if zero >= 2 { dp as f64 } else { 1.0 } } else { 0.0 };
        let time = pipeline + sharing + streaming(self.device(), updated + accumulating, 0.0).0;

        let largest = self.sizes[2] * passes * part / tensor;
        let (holding, gathered) = (self.holding(recipe), if zero >= 3 { 4.0 * self.sizes[1] / tensor } else { 0.0 });
        // Zero-bubble defers the weight-gradient pass, so each matmul's input and output gradient stay live, gathered,
        // even under remat.
        let put_off = if recipe.schedule == PipelineSchedule::ZeroBubble {
            let all = self.recall(RematPolicy::Selective);
            let gathered = if tp > 1 { all.exchanged[0] / 2.0 } else { 0.0 };
            (2.0 * all.kept.iter().sum::<f64>() / tensor + gathered) * part / depth / interleave as f64
        } else {
            0.0
        };
        let fullness = |device: u64| {
            let (load, room) = (of_device(device), rooms[device as usize]);
            let passing = if device == pp - 1 { largest } else { largest / 2.0 };
            let kept =
                load.activation_bytes * part / tensor * room.in_flight + put_off * turns.min(device as f64 + 1.0);
            (load.weight_bytes * holding + kept + passing + gathered) / (room.memory * interleave as f64)
        };
        Some(Estimate { time, fullness: (0..pp).map(fullness).fold(0.0, f64::max) })
    }
}
