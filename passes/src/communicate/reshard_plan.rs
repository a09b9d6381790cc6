//! Plans each distinct reshard once: its steps, their algorithms, and whether it is small enough to share a bucket.

use super::algorithm_selection::AlgorithmSelector;
use super::layout_of;
use super::reshard::{ReshardAxes, ReshardStep, decompose, is_most_of, library_can_reduce};
use crate::cost::{Fabric, is_two_shot_reduction};
use rustc_hash::FxHashMap;
use std::ops::RangeInclusive;
use std::rc::Rc;
use tg_ir::graph::{Graph, Node};
use tg_ir::ids::AxisId;
use tg_ir::layout::{Layout, Mesh, Shard};
use tg_ir::op::{Op, RoutedOp, RoutingStep};
use tg_ir::plan::{CollectiveAlgorithm, LibraryOp, Stream};
use tg_ir::types::{DType, TensorType};
use tg_ir::units::{Bytes, Seconds};
use tg_topology::Topology;

/// The sizes, 1 KiB to 16 MiB, at which an exchange is timed to find where it stops being latency-bound.
const PROBED_SIZES_LOG2: RangeInclusive<u32> = 10..=24;
/// An exchange is latency-bound while it takes less than this many times as long as an empty one.
const LATENCY_BOUND_RATIO: f64 = 2.0;
/// A bucket holds this many of the largest latency-bound exchange, up to [`MAX_BUCKET_BYTES`].
const BUCKET_CAPACITY_FACTOR: u64 = 8;
const MAX_BUCKET_BYTES: Bytes = Bytes(32 << 20);

/// How a reshard that communicates is carried out.
#[derive(Clone, Debug)]
pub struct ReshardPlan {
    /// A dispatch or a combine is ordered as a reshard is, and has none.
    pub steps: Vec<ReshardStep>,
    /// Those of each step in turn.
    pub axes: Vec<AxisId>,
    /// The one that reports name: that of the slowest step or, if that is direct, of the first that is not.
    pub algorithm: CollectiveAlgorithm,
    pub time: Seconds,
    /// The greater of the first rank's shards before and after.
    pub bytes: Bytes,
    /// Whether that is the one after.
    pub grows: bool,
    /// Whether it neither gathers nor reduces, as a step of a ring or an all-to-all does not.
    pub only_moves: bool,
    /// Whether the first rank keeps most of its shard, so that a kernel can start on that while the rest travels.
    pub is_halo_exchange: bool,
    /// Where it runs if there is computation to hide it behind.
    pub async_stream: Stream,
    /// Present if the reshard is a single, latency-bound exchange.
    pub bucket_key: Option<BucketKey>,
}

/// What collectives must have in common to share an exchange.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct BucketKey {
    axes: Vec<AxisId>,
    exchange: SingleExchange,
    dtype: DType,
    /// More than this gains little by sharing an exchange.
    pub capacity: Bytes,
}

/// The one exchange of a reshard that needs no more.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum SingleExchange {
    Direct,
    Library(LibraryOp),
}

pub struct ReshardPlanner<'a> {
    mesh: &'a Mesh,
    selector: AlgorithmSelector<'a>,
    /// By the type, the layout before and the layout after.
    plans: FxHashMap<(TensorType, Layout, Layout), Option<Rc<ReshardPlan>>>,
}

impl<'a> ReshardPlanner<'a> {
    pub fn new(topology: &'a Topology, mesh: &'a Mesh, forced: Option<CollectiveAlgorithm>) -> Self {
        Self { mesh, selector: AlgorithmSelector::new(topology, mesh, forced), plans: FxHashMap::default() }
    }

    /// None unless the node is a collective that could run beside the computation.
    pub fn plan_of(&mut self, graph: &Graph, node: &Node) -> Option<Rc<ReshardPlan>> {
        match &node.op {
            Op::Reshard => self.plan(&node.ty, layout_of(&graph[node.operands[0]]), layout_of(node)),
            Op::Routed(RoutedOp { step: step @ (RoutingStep::Dispatch | RoutingStep::Combine), routing }) => {
                let shard = layout_of(node).shard(&node.ty.shape, self.mesh, 0).shape();
                let row_bytes = Bytes(shard[routing.row_rank..].iter().product::<u64>() * node.ty.dtype.size());
                let axes = routing.axes();
                let fabric = self.selector.fabric(&axes);
                let sent = row_bytes * (routing.expected_rows * routing.peers());
                Some(Rc::new(ReshardPlan {
                    steps: Vec::new(),
                    algorithm: CollectiveAlgorithm::Library,
                    time: fabric.library_choice(LibraryOp::AllToAll, sent).time,
                    bytes: row_bytes * routing.slots(),
                    grows: *step == RoutingStep::Dispatch,
                    only_moves: true,
                    is_halo_exchange: false,
                    async_stream: async_stream(&fabric),
                    bucket_key: None,
                    axes,
                }))
            }
            _ => None,
        }
    }

    /// None if the reshard leaves all data where it is.
    pub fn plan(&mut self, ty: &TensorType, from: &Layout, to: &Layout) -> Option<Rc<ReshardPlan>> {
        let key = (ty.clone(), from.clone(), to.clone());
        if let Some(known) = self.plans.get(&key) {
            return known.clone();
        }
        let plan = self.new_plan(ty, from, to).map(Rc::new);
        self.plans.insert(key, plan.clone());
        plan
    }

    fn new_plan(&mut self, ty: &TensorType, from: &Layout, to: &Layout) -> Option<ReshardPlan> {
        let mesh = self.mesh;
        let axes = ReshardAxes::of(from, to);
        if mesh.group_size(&axes.group) == 1 || ty.elements() == 0 {
            return None;
        }
        let bytes_before = Bytes(from.shard(&ty.shape, mesh, 0).elements() * ty.dtype.size());
        let bytes_after = Bytes(to.shard(&ty.shape, mesh, 0).elements() * ty.dtype.size());
        let bytes = bytes_before.max(bytes_after);

        let mut steps = decompose(from, to);
        let times: Vec<Seconds> = steps.iter_mut().map(|step| self.selector.select(step, ty)).collect();
        let algorithm = reported_algorithm(&steps, &times);
        let single_exchange = match first_indirect(&steps) {
            None => {
                // The direct algorithm takes any reshard, so one step does the work of all.
                steps.truncate(1);
                steps[0].to = to.clone();
                let partials = mesh.group_size(&axes.reduced);
                let replicas = mesh.group_size(&axes.all_reduced);
                steps[0].bytes_worth_a_step = self.selector.fabric(&axes.group).bytes_worth_a_step();
                let is_two_shot = is_two_shot_reduction(bytes_after, partials, replicas, steps[0].bytes_worth_a_step);
                if is_two_shot { None } else { Some(SingleExchange::Direct) }
            }
            Some(step) => {
                let is_one_call = step.axes == axes.group && algorithm == CollectiveAlgorithm::Library;
                let needs_kernel = !axes.reduced.is_empty() && !library_can_reduce(from.partial_reduction(), ty.dtype);
                if is_one_call && !needs_kernel { step.collective.map(SingleExchange::Library) } else { None }
            }
        };
        let [before, after] = [from, to].map(|layout| layout.shard(&ty.shape, mesh, 0));
        let kept = Shard(before.0.iter().zip(&after.0).map(|(held, wanted)| held.intersection(wanted)).collect());
        let is_halo_exchange = axes.reduced.is_empty() && is_most_of(&kept, &before) && is_most_of(&kept, &after);
        let async_stream = async_stream(&self.selector.fabric(&axes.group));
        let bucket_key = single_exchange.and_then(|exchange| self.bucket_key(exchange, axes.group, ty.dtype, bytes));
        let time = times.into_iter().sum();
        Some(ReshardPlan {
            axes: steps.iter().flat_map(|step| &step.axes).copied().collect(),
            steps,
            algorithm,
            time,
            bytes,
            grows: bytes_after > bytes_before,
            only_moves: bytes_after == bytes_before && axes.reduced.is_empty(),
            is_halo_exchange,
            async_stream,
            bucket_key,
        })
    }

    /// None if an exchange of so many bytes is bandwidth-bound, and so gains little from a bucket.
    fn bucket_key(
        &mut self,
        exchange: SingleExchange,
        axes: Vec<AxisId>,
        dtype: DType,
        bytes: Bytes,
    ) -> Option<BucketKey> {
        let fabric = self.selector.fabric(&axes);
        let peers = self.mesh.group_size(&axes) - 1;
        let time_of = |bytes| match exchange {
            SingleExchange::Direct => fabric.exchange_time(bytes, peers),
            SingleExchange::Library(collective) => fabric.library_choice(collective, bytes).time,
        };
        let time_limit = time_of(Bytes(0)) * LATENCY_BOUND_RATIO;
        let sizes = PROBED_SIZES_LOG2.map(|power| Bytes(1 << power));
        let latency_bound_limit = sizes.take_while(|&size| time_of(size) < time_limit).last()?;
        if bytes > latency_bound_limit {
            tracing::debug!(%bytes, %latency_bound_limit, "no bucket: the exchange is bandwidth-bound");
            return None;
        }
        let capacity = (latency_bound_limit * BUCKET_CAPACITY_FACTOR).min(MAX_BUCKET_BYTES);
        tracing::debug!(%bytes, %latency_bound_limit, %capacity, "may share a bucket: the exchange is latency-bound");
        Some(BucketKey { axes, exchange, dtype, capacity })
    }
}

/// Collectives that compete for the same kind of link share a stream.
pub fn async_stream(fabric: &Fabric) -> Stream {
    if fabric.crosses_machines() { Stream::Network } else { Stream::Communication }
}

fn first_indirect(steps: &[ReshardStep]) -> Option<&ReshardStep> {
    steps.iter().find(|step| step.choice.algorithm != CollectiveAlgorithm::Direct)
}

fn reported_algorithm(steps: &[ReshardStep], times: &[Seconds]) -> CollectiveAlgorithm {
    let slowest = steps.iter().zip(times).max_by(|(_, a), (_, b)| a.0.total_cmp(&b.0));
    match slowest {
        Some((step, _)) if step.choice.algorithm != CollectiveAlgorithm::Direct => step.choice.algorithm,
        _ => first_indirect(steps).map_or(CollectiveAlgorithm::Direct, |step| step.choice.algorithm),
    }
}
