//! What all meshes on one count of devices share: those devices, their links, and how the chain divides into stages.

use super::links::{FabricCache, StridedAxis};
use super::memory::RankShares;
use crate::cost::{PipelineShape, peak_matmul_rate, power_throttled, whole_flops};
use crate::pipeline::stage_balance::{StageBudget, StageCost};
use crate::reserve::likely_capacity;
use crate::search::context::SearchContext;
use crate::search::devices::speed;
use crate::search::stages::ChainCosts;
use crate::search::statistics::ByPolicy;
use rustc_hash::FxHashMap;
use std::rc::Rc;
use tg_ir::microbatch::StagePlacement;
use tg_ir::units::{Bytes, Flops, Seconds};
use tg_topology::Device;
use tg_topology::assignment::assign_devices;

/// The axes that a mesh is taken to have, for the memory of NCCL's communicators.
const LIKELY_COMMUNICATORS: usize = 2;

/// How the main entry divides among the ranks of a pipeline.
pub struct PipelineProfile {
    pub ranks: Vec<RankShares>,
    /// The busiest rank's share of the time.
    pub busiest_share: f64,
    pub longest_stage_share: f64,
    /// The most bytes of the whole batch that cross a cut.
    pub crossing_bytes: f64,
}

pub struct Cluster<'a> {
    context: &'a SearchContext<'a>,
    pub fabrics: FabricCache<'a>,
    /// The fastest, as it runs during the longest call.
    pub device: Rc<Device>,
    /// How many times longer work takes than if all were as fast, when each has its due share.
    pub slowdown: f64,
    has_equal_speeds: bool,
    /// A time that no plan on these devices beats, under each policy of remat.
    pub least_time: ByPolicy<Seconds>,
    /// By the ranks and the stages of each.
    profiles: FxHashMap<(StagePlacement, u64), Option<Rc<PipelineProfile>>>,
}

impl<'a> Cluster<'a> {
    pub fn new(context: &'a SearchContext<'a>, count: usize) -> Self {
        let devices = assign_devices(context.topology, &context.devices, &[count], &[]);
        let flops = Flops(context.statistics.flops(context.main_entry) / count as f64);
        let total_speed: f64 = devices.iter().map(|&device| speed(context.topology.device(device))).sum();
        Self {
            context,
            device: Rc::new(power_throttled(context.fastest_device, flops)),
            slowdown: speed(context.fastest_device) * count as f64 / total_speed,
            has_equal_speeds: devices
                .iter()
                .all(|&device| speed(context.topology.device(device)) == speed(context.fastest_device)),
            least_time: least_time(context, count),
            fabrics: FabricCache::new(context.topology, devices),
            profiles: FxHashMap::default(),
        }
    }

    /// How many times slower than the mean the slowest pipeline rank is.
    pub fn slowest_rank(&self, ranks: u64) -> f64 {
        // Each estimate asks, so thousands of equal devices are not gone through.
        if ranks == 1 || self.has_equal_speeds {
            return 1.0;
        }
        let speeds = self.by_rank(ranks, speed);
        speeds.iter().sum::<f64>() / ranks as f64 / speeds.iter().copied().fold(f64::INFINITY, f64::min)
    }

    /// The mean of a measure over the devices of each pipeline rank.
    fn by_rank(&self, ranks: u64, measure: impl Fn(&Device) -> f64) -> Vec<f64> {
        let of_ranks = self.fabrics.devices.chunks(self.fabrics.devices.len() / ranks as usize);
        of_ranks
            .map(|devices| {
                devices.iter().map(|&device| measure(self.context.topology.device(device))).sum::<f64>()
                    / devices.len() as f64
            })
            .collect()
    }

    /// The time to send a tensor of `bytes` to the next stage, if each device has an equal part of it.
    pub fn send_time(&mut self, ranks: u64, bytes: f64) -> Seconds {
        let devices_in_stage = self.fabrics.devices.len() / ranks as usize;
        let fabric = self.fabrics.along(vec![StridedAxis { stride: devices_in_stage, size: ranks as usize }]);
        fabric.exchange_time(Bytes((bytes / devices_in_stage as f64) as u64), 1)
    }

    /// None if the chain has too few ops. `chain` gives its costs, which a single rank does not need.
    pub fn profile<'c>(
        &mut self,
        shape: &PipelineShape,
        chain: impl FnOnce() -> &'c ChainCosts,
    ) -> Option<Rc<PipelineProfile>> {
        let key = (shape.placement(), shape.virtual_stages);
        if let Some(known) = self.profiles.get(&key) {
            return known.clone();
        }
        let limit = self.context.options.memory_limit;
        let communicators = LIKELY_COMMUNICATORS.min(self.fabrics.devices.len() - 1);
        let capacities =
            self.by_rank(shape.ranks, |device| likely_capacity(device, communicators, limit).0.max(1) as f64);
        let profile = match capacities[..] {
            [capacity] => {
                let ranks = vec![RankShares { weights: 1.0, activations: 1.0, capacity }];
                Some(PipelineProfile { ranks, busiest_share: 1.0, longest_stage_share: 1.0, crossing_bytes: 0.0 })
            }
            _ => self.cut_by_time(shape, chain(), &capacities),
        };
        self.profiles.entry(key).or_insert(profile.map(Rc::new)).clone()
    }

    fn cut_by_time(
        &mut self,
        shape: &PipelineShape,
        chain: &ChainCosts,
        capacities: &[f64],
    ) -> Option<PipelineProfile> {
        let ranks = shape.ranks as usize;
        let mean_speed = speed(self.context.fastest_device) / self.slowdown;
        let speeds = self.by_rank(shape.ranks, |device| speed(device) / mean_speed);
        let budget = |stage: usize| StageBudget {
            speed: speeds[shape.placement().rank_of(stage)],
            memory: f64::INFINITY,
            in_flight: 1.0,
        };
        let budgets: Vec<StageBudget> = (0..shape.stages() as usize).map(budget).collect();
        // The chain is timed on one device, and so are its sends.
        let devices_in_stage = (self.fabrics.devices.len() / ranks) as f64;
        let per_byte = self.send_time(shape.ranks, devices_in_stage * REFERENCE_SEND).0 / REFERENCE_SEND;
        let entry = &self.context.module.entries[self.context.main_entry];
        let cuts = chain.best_cuts(entry, &budgets, |bytes| bytes as f64 * per_byte)?;

        let whole = cuts.stages.iter().fold(StageCost::default(), StageCost::plus);
        let stage_times = cuts.stages.iter().zip(&budgets).map(|(stage, budget)| stage.time / budget.speed);
        let mut profile = PipelineProfile {
            ranks: Vec::new(),
            busiest_share: 1.0 / ranks as f64,
            longest_stage_share: stage_times.fold(0.0, f64::max) / whole.time.max(f64::MIN_POSITIVE),
            crossing_bytes: cuts.widest as f64,
        };
        for (rank, &capacity) in capacities.iter().enumerate() {
            let stages = shape.placement().stages_of(rank, cuts.stages.len());
            let own = stages.map(|stage| &cuts.stages[stage]).fold(StageCost::default(), StageCost::plus);
            profile.busiest_share =
                profile.busiest_share.max(own.time / whole.time.max(f64::MIN_POSITIVE) / speeds[rank]);
            profile.ranks.push(RankShares {
                weights: own.weight_bytes / whole.weight_bytes.max(1.0),
                activations: own.activation_bytes / whole.activation_bytes.max(1.0),
                capacity,
            });
        }
        Some(profile)
    }
}

/// The bytes of a send that is long enough to be bound by bandwidth.
pub const REFERENCE_SEND: f64 = (64 << 20) as f64;

/// The matmuls at the rate of the fastest device, with no launch, no idle multiprocessor and no communication; or the
/// reading of their weights, if that takes longer. Those that algebra might replace are left out.
pub fn least_time(context: &SearchContext<'_>, count: usize) -> ByPolicy<Seconds> {
    let statistics = &context.statistics;
    let mut least = ByPolicy::default();
    for (entry, calls) in context.calls.iter().enumerate() {
        let device = power_throttled(context.fastest_device, Flops(statistics.flops(entry) / count as f64));
        let bandwidth = device.speeds.memory.0.max(device.speeds.cache.0);
        let matmuls =
            statistics.ops.iter().filter(|op| op.entry == entry && op.rule.op.is_matmul() && !op.is_rewritable);
        for (policy, least) in least.iter_mut().enumerate() {
            let mut time = 0.0;
            for op in matmuls.clone() {
                let rate = peak_matmul_rate(&device, op.rule.operands[0].dtype).0 * device.fitted.matmul_efficiency;
                // A cast may be fused into the matmul, which then reads two bytes for each element at the least.
                let weight = op.weight.and_then(|operand| op.rule.operands.get(operand));
                let weight_bytes = weight.map_or(0.0, |ty| ty.elements() as f64 * ty.dtype.size().min(2) as f64);
                let runs = op.count * (1.0 + f64::from(u8::from(op.is_recomputed[policy])));
                time += runs * (whole_flops(&op.rule) / rate).max(weight_bytes / bandwidth);
            }
            *least += Seconds(calls * time / count as f64);
        }
    }
    least
}
