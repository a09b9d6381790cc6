//! The time of one device's shard of an op, before any kernel exists.

use super::grouped::{GroupTiling, is_cpu};
use super::kernel::{KernelWork, kernel_time, parts_of_keys};
use super::roofline::launch_time;
use super::routing::{RowTraffic, RowTransfer, SlotCounts};
use super::visibility::whole_visible_share;
use crate::route::RowMoves;
use tg_ir::microbatch::Carry;
use tg_ir::op::{Attention, AttentionResult, GroupedMatmul, Op, ShardingRule};
use tg_ir::types::DType;
use tg_ir::units::{Bytes, Flops, Seconds};
use tg_topology::Device;

/// A result that the kernel of an earlier one writes too is charged this share of that kernel. Otherwise it would cost
/// nothing to compute it on every device, where the kernel would not write it.
const SHARED_KERNEL_CHARGE: f64 = 0.01;

/// One step of the binary search by which a sort merges two runs.
const SEARCH_STEP_INSTRUCTIONS: f64 = 24.0;

/// What the time of an op depends on, other than how it is sharded.
#[derive(Clone, Debug)]
pub struct OpCost {
    model: OpModel,
    /// The factors over which it does arithmetic, and how much at each of their points.
    counted_factors: Vec<usize>,
    flops_per_point: f64,
}

#[derive(Clone, Debug)]
enum OpModel {
    /// It only names its operand.
    Free,
    Matmul {
        dtype: DType,
        /// For each factor.
        roles: Vec<MatmulRole>,
    },
    Attention {
        dtype: DType,
        result: AttentionResult,
    },
    Grouped {
        dtype: DType,
        form: GroupedMatmul,
        row_rank: usize,
        all_groups: u64,
        moves: RowMoves,
    },
    /// It passes over its keys and positions once for each doubling of its sorted runs.
    Sort {
        axis: usize,
    },
    /// It is fused into a pointwise or reduction kernel.
    Streaming {
        /// The tensors whose size it adds to that kernel's traffic, as indices into [`OpShard::tensor_bytes`].
        touched: Vec<usize>,
        has_kernel: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum MatmulRole {
    Batch,
    Row,
    Column,
    Depth,
    /// Only one operand has it, so it is summed away first.
    Other,
}

/// What one device has of an op.
#[derive(Clone, Copy)]
pub struct OpShard<'a> {
    /// For each factor.
    pub extents: &'a [u64],
    /// For each operand, and then for the result.
    pub tensor_bytes: &'a [f64],
    /// The share of attention's scores that are not skipped.
    pub visible_share: f64,
    /// Among how many devices the rows of a grouped matmul are routed. Its extents are of the rows that one begins with.
    pub routed_ways: u64,
}

impl OpCost {
    /// `is_stored` says whether fusion leaves the result in memory, and `is_loaded` whether it leaves each operand.
    pub fn new(rule: &ShardingRule, is_stored: bool, is_loaded: impl Fn(usize) -> bool) -> Self {
        let factors = &rule.factors;
        let is_looked_up = |factor| rule.op.lookup_dim().is_some_and(|dim| factors.operands[0][dim].uses(factor));
        let result = rule.operands.len();
        let model = match &rule.op {
            Op::Reshard | Op::Pin(_) | Op::Reshape | Op::Read(_) | Op::Carry(Carry::SavedForBackward) => OpModel::Free,
            Op::Input(_) => OpModel::Streaming { touched: vec![result, result], has_kernel: false },
            Op::Contract(_) if rule.operands[0].dtype.widened() == DType::F32 => {
                let roles = (0..factors.factors.len()).map(|factor| matmul_role(rule, factor)).collect();
                OpModel::Matmul { dtype: rule.operands[0].dtype, roles }
            }
            &Op::Grouped(form) => {
                let row_rank = rule.operands[GroupedMatmul::IDS].rank();
                let all_groups = factors.factors[form.factor_numbers(row_rank).groups].size;
                OpModel::Grouped {
                    dtype: rule.operands[0].dtype,
                    form,
                    row_rank,
                    all_groups,
                    moves: RowMoves::default(),
                }
            }
            &Op::ArgSort { axis } => OpModel::Sort { axis },
            op if let Some((_, result)) = op.attention() => {
                OpModel::Attention { dtype: rule.operands[0].dtype, result }
            }
            _ => OpModel::Streaming { touched: touched_tensors(rule, is_stored, is_loaded), has_kernel: is_stored },
        };
        // A row meets only one of the groups.
        let groups = if let OpModel::Grouped { all_groups, .. } = model { all_groups.max(1) } else { 1 };
        Self {
            model,
            counted_factors: (0..factors.factors.len()).filter(|&factor| !is_looked_up(factor)).collect(),
            flops_per_point: flops_per_point(&rule.op) / groups as f64,
        }
    }

    /// Tells a grouped matmul what it must send if it is routed.
    pub fn with_row_moves(mut self, row_moves: RowMoves) -> Self {
        if let OpModel::Grouped { moves, .. } = &mut self.model {
            *moves = row_moves;
        }
        self
    }

    /// What a device with these `extents` sends for a grouped matmul that is routed among so many `ways`.
    pub fn row_traffic(&self, extents: &[u64], ways: u64) -> RowTraffic {
        let OpModel::Grouped { dtype, form, row_rank, moves, .. } = self.model else { return RowTraffic::default() };
        let numbers = form.factor_numbers(row_rank);
        let rows = SlotCounts::new(extents[numbers.rows].iter().product(), 1.0 / ways as f64).expected_rows * ways;
        let bytes_with = |factor: usize| (rows * extents[factor] * dtype.size()) as f64;
        let [x_share, y_share] =
            moves.dispatch_sharers.map(|count| if count == 0 { 0.0 } else { 1.0 / f64::from(count) });
        let result_share = y_share + f64::from(u8::from(moves.is_combined));
        RowTraffic {
            can_wait: form == GroupedMatmul::Weights,
            transfers: [
                RowTransfer { bytes: bytes_with(numbers.of_x), share: x_share },
                RowTransfer { bytes: bytes_with(numbers.of_result), share: result_share },
            ],
        }
    }

    /// The arithmetic over these extents of the factors, with no scores skipped.
    pub fn flops(&self, extents: &[u64]) -> f64 {
        self.flops_per_point * self.counted_factors.iter().map(|&factor| extents[factor] as f64).product::<f64>()
    }

    /// Whether its time includes a launch.
    pub fn has_kernel(&self) -> bool {
        match self.model {
            OpModel::Free => false,
            OpModel::Matmul { .. } | OpModel::Grouped { .. } | OpModel::Sort { .. } => true,
            OpModel::Attention { result, .. } => result.written_with().is_none(),
            OpModel::Streaming { has_kernel, .. } => has_kernel,
        }
    }

    pub fn time(&self, device: &Device, shard: OpShard<'_>) -> Seconds {
        match &self.model {
            OpModel::Free => Seconds(0.0),
            OpModel::Matmul { dtype, roles } => {
                let extent = |wanted| {
                    let factors = roles.iter().zip(shard.extents).filter(|(role, _)| **role == wanted);
                    factors.fold(1, |product: u64, (_, &extent)| product.saturating_mul(extent))
                };
                let work = KernelWork::Matmul {
                    dtype: *dtype,
                    batch: extent(MatmulRole::Batch),
                    m: extent(MatmulRole::Row),
                    n: extent(MatmulRole::Column),
                    k: extent(MatmulRole::Depth),
                };
                kernel_time(device, &work)
            }
            OpModel::Attention { dtype, result } => attention_time(device, *dtype, *result, shard),
            &OpModel::Grouped { dtype, form, row_rank, all_groups, .. } => {
                let numbers = form.factor_numbers(row_rank);
                let ways = shard.routed_ways;
                let own_rows: u64 = shard.extents[numbers.rows].iter().product();
                let rows =
                    if ways > 1 { ways * SlotCounts::new(own_rows, 1.0 / ways as f64).capacity } else { own_rows };
                let mean_rows = (own_rows * ways) as f64 / all_groups.max(1) as f64;
                let tiling = GroupTiling::new(form, is_cpu(device), rows, shard.extents[numbers.groups], mean_rows);
                tiling.time(device, dtype, shard.extents[numbers.of_x], shard.extents[numbers.of_result])
            }
            OpModel::Sort { axis } => {
                let passes = f64::from(shard.extents[*axis].max(2).ilog2());
                let bytes = 2.0 * shard.tensor_bytes.iter().sum::<f64>();
                let searching = self.flops(shard.extents) * passes / 2.0;
                (launch_time(device) + streaming_time(device, bytes, searching)) * passes
            }
            OpModel::Streaming { touched, has_kernel } => {
                let bytes = touched.iter().map(|&tensor| shard.tensor_bytes[tensor]).sum();
                let launch = if *has_kernel { launch_time(device) } else { Seconds(0.0) };
                launch + streaming_time(device, bytes, self.flops(shard.extents))
            }
        }
    }

    /// The time of the whole op on one device.
    pub fn whole_time(&self, device: &Device, rule: &ShardingRule) -> Seconds {
        let extents = whole_extents(rule);
        let tensors = rule.operands.iter().chain([&rule.result]);
        let tensor_bytes: Vec<f64> = tensors.map(|ty| ty.bytes().0 as f64).collect();
        let visible_share = whole_visible_share(rule);
        self.time(device, OpShard { extents: &extents, tensor_bytes: &tensor_bytes, visible_share, routed_ways: 1 })
    }
}

pub fn whole_extents(rule: &ShardingRule) -> Vec<u64> {
    rule.factors.factors.iter().map(|factor| factor.size).collect()
}

/// The arithmetic of a whole op, less the scores that a causal mask hides.
pub fn whole_flops(rule: &ShardingRule) -> f64 {
    OpCost::new(rule, false, |_| false).flops(&whole_extents(rule)) * whole_visible_share(rule)
}

/// The time to pass `bytes` through memory and do `flops` on the way, without a launch.
pub fn streaming_time(device: &Device, bytes: f64, flops: f64) -> Seconds {
    let work = KernelWork::PointwiseOrReduction { bytes: Bytes(bytes as u64), flops: Flops(flops) };
    kernel_time(device, &work) - launch_time(device)
}

fn flops_per_point(op: &Op) -> f64 {
    match op {
        Op::Map(function) => function.instructions().into(),
        Op::Contract(_) | Op::Grouped(_) => 2.0,
        Op::ArgSort { .. } => SEARCH_STEP_INSTRUCTIONS,
        op if let Some((_, result)) = op.attention() => 2.0 * f64::from(result.matmuls()),
        Op::Reduce { .. } | Op::Scan { .. } | Op::TopK { .. } | Op::Scatter { .. } => 1.0,
        _ => 0.0,
    }
}

fn matmul_role(rule: &ShardingRule, factor: usize) -> MatmulRole {
    let factors = &rule.factors;
    let tensors = [&factors.operands[0], &factors.operands[1], &factors.result];
    match tensors.map(|maps| maps.iter().any(|map| map.uses(factor))) {
        [true, true, true] => MatmulRole::Batch,
        [true, false, true] => MatmulRole::Row,
        [false, true, true] => MatmulRole::Column,
        [true, true, false] => MatmulRole::Depth,
        _ => MatmulRole::Other,
    }
}

/// A lookup touches only as much of its table as it finds, and a view's loads are counted where it is used.
fn touched_tensors(rule: &ShardingRule, is_stored: bool, is_loaded: impl Fn(usize) -> bool) -> Vec<usize> {
    const UPDATES: usize = 2;
    let result = rule.operands.len();
    let mut touched = Vec::new();
    for operand in (0..result).filter(|&operand| is_loaded(operand)) {
        match (&rule.op, operand) {
            (Op::Gather(_), 0) => touched.push(result),
            (Op::Scatter { .. }, 0) => touched.push(UPDATES),
            (Op::Transpose(_), _) if !is_stored => {}
            _ => touched.push(operand),
        }
    }
    if is_stored {
        touched.push(if let Op::Scatter { .. } = rule.op { UPDATES } else { result });
    }
    touched
}

/// A result that the kernel of an earlier one writes too costs only what it adds to that.
fn attention_time(device: &Device, dtype: DType, result: AttentionResult, shard: OpShard<'_>) -> Seconds {
    let extents = shard.extents;
    let queries = extents[Attention::REPEATS] * extents[Attention::QUERIES];
    let keys = extents[Attention::KEYS];
    let heads = extents[Attention::BATCH] * extents[Attention::KEY_HEADS];
    let parts = if result.is_gradient() { 1 } else { parts_of_keys(device, heads, queries, keys) };
    let time_of = |matmuls| {
        let work = KernelWork::Attention {
            dtype,
            batch: heads * parts,
            rows: if result.is_per_key() { keys } else { queries },
            terms: if result.is_per_key() { queries } else { keys / parts },
            width: extents[Attention::HEAD_DIM],
            matmuls,
            visible_share: shard.visible_share,
        };
        kernel_time(device, &work)
    };
    match result.written_with().map(AttentionResult::matmuls) {
        Some(shared) => time_of(shared + result.matmuls()) - time_of(shared) * (1.0 - SHARED_KERNEL_CHARGE),
        None => time_of(result.matmuls()),
    }
}
