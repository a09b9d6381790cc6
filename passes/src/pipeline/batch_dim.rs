//! Follows the batch dimension from the inputs through the ops, by their factors.
//!
//! Micro-batches are strided: number `m` of `M` has every `M`th sequence from the `m`th on. So a data-parallel rank's
//! contiguous shard of the batch holds its shard of every micro-batch, and nothing is resharded to slice one out.
//!
//! A reshape may merge the batch with other dimensions, but the micro-batch index stays one **digit** of the position
//! in some dimension. With `M = 2`, position `p` of `x: [8, 5]` flattened to `[40]` is in micro-batch `p / 5 % 2`: the
//! digit is in dimension 0, with stride 5.

use tg_ir::graph::{Graph, Node};
use tg_ir::module::Entry;
use tg_ir::op::{DimMap, FactorKind, Factors, Op, Reduction};
use tg_ir::types::TensorType;

/// Where a tensor has the micro-batch index: position `p` of `dim` belongs to micro-batch `p / stride % count`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BatchDigit {
    pub dim: usize,
    pub stride: u64,
}

/// How an op runs on one micro-batch.
#[derive(Clone, Debug)]
pub struct BatchSplit {
    /// The op's factor that has the micro-batch index.
    pub factor: usize,
    /// An operand without a digit is needed whole by every micro-batch.
    pub operands: Vec<Option<BatchDigit>>,
    /// With none, the op sums over the batch, and the results of all micro-batches are to be added up.
    pub result: Option<BatchDigit>,
}

/// Where the batch is in one value.
#[derive(Clone, Copy, Debug, Default)]
pub struct BatchLocation {
    pub digit: Option<BatchDigit>,
    /// The factor of the value's op that has the batch. A sum over the batch has a factor but no digit.
    pub factor: Option<usize>,
}

/// The op indexes a dimension by an affine function of the factor, as a slice or a pad does. Its offsets are written in
/// sizes of the whole tensor, so it cannot run on a micro-batch.
struct AffineIndexing;

/// The global batch size: the leading size of the largest input, or of the first of several that are as large.
pub fn batch_size(entry: &Entry) -> u64 {
    let largest = entry.inputs.iter().rev().max_by_key(|input| input.ty.elements());
    let leading_size = largest.and_then(|input| input.ty.shape.first().copied());
    leading_size.unwrap_or(1).max(1)
}

/// The type of one of `count` micro-batches of a tensor.
pub fn micro_batch_type(whole: &TensorType, digit: Option<BatchDigit>, count: u64) -> TensorType {
    let mut ty = whole.clone();
    if let Some(digit) = digit {
        ty.shape[digit.dim] /= count;
    }
    ty
}

/// For each value, where it has the batch when that is cut into `count` micro-batches.
pub fn trace_batch(entry: &Entry, count: u64) -> Vec<BatchLocation> {
    let graph = &entry.graph;
    let batch_size = batch_size(entry);
    let mut locations: Vec<BatchLocation> = Vec::with_capacity(graph.len());
    for (_, node) in graph.nodes() {
        let is_batched_input = matches!(node.op, Op::Input(_)) && node.ty.shape.first() == Some(&batch_size);
        let location = if is_batched_input {
            BatchLocation { digit: Some(BatchDigit { dim: 0, stride: 1 }), factor: Some(0) }
        } else {
            propagate_from_operands(graph, node, &locations, count)
        };
        locations.push(location);
    }
    locations
}

/// The first operand whose batch the op can be split along decides.
fn propagate_from_operands(graph: &Graph, node: &Node, locations: &[BatchLocation], count: u64) -> BatchLocation {
    for (number, operand) in node.operands.iter().enumerate() {
        if let Some(digit) = locations[operand.index()].digit
            && let Some(split) = BatchSplit::from_operand(graph, node, number, digit, count)
        {
            return BatchLocation { digit: split.result, factor: Some(split.factor) };
        }
    }
    BatchLocation::default()
}

impl BatchSplit {
    /// How `node` runs on one of `count` micro-batches, if it can, given the digit of its operand with this number.
    pub fn from_operand(graph: &Graph, node: &Node, operand: usize, digit: BatchDigit, count: u64) -> Option<Self> {
        let factors = Factors::of(&node.op, &graph.operand_types(node), &node.ty);
        Self::along(&node.op, &factors, &factors.operands[operand][digit.dim], digit.stride, count)
    }

    /// How `node` runs on one of `count` micro-batches, if it can, given the digit that its result is to have.
    pub fn from_result(graph: &Graph, node: &Node, digit: BatchDigit, count: u64) -> Option<Self> {
        let factors = Factors::of(&node.op, &graph.operand_types(node), &node.ty);
        Self::along(&node.op, &factors, &factors.result[digit.dim], digit.stride, count)
    }

    /// Splits an op along the digit with this `stride` of the dimension that `dim_map` describes.
    fn along(op: &Op, factors: &Factors, dim_map: &DimMap, stride: u64, count: u64) -> Option<Self> {
        let digit = FactorDigit::find(factors, dim_map, stride, count)?;
        let kind = factors.factors[digit.factor].kind;
        if !matches!(kind, FactorKind::Parallel | FactorKind::Reduced(Reduction::Sum)) {
            return None;
        }
        let mut operands = Vec::with_capacity(factors.operands.len());
        for dim_maps in &factors.operands {
            operands.push(digit.in_tensor(factors, dim_maps).ok()?);
        }
        // A lookup's indices count from the start of the whole table, so they would miss in a slice of it.
        if let Some(looked_up) = op.lookup_dim()
            && operands[0].is_some_and(|table| table.dim == looked_up)
        {
            return None;
        }
        let result = digit.in_tensor(factors, &factors.result).ok()?;
        Some(Self { factor: digit.factor, operands, result })
    }
}

/// The micro-batch index as a digit of one of an op's factors.
#[derive(Clone, Copy)]
struct FactorDigit {
    factor: usize,
    stride: u64,
}

impl FactorDigit {
    /// The factor of a dimension that holds all of a digit. There is none if the digit straddles two factors.
    fn find(factors: &Factors, dim_map: &DimMap, stride: u64, count: u64) -> Option<Self> {
        let DimMap::Product(dim_factors) = dim_map else { return None };
        for &factor in dim_factors {
            let (_, factor_stride) = factors.outer_and_inner_sizes(dim_factors, factor);
            if factor_stride == 0 || !stride.is_multiple_of(factor_stride) {
                continue;
            }
            let stride_in_factor = stride / factor_stride;
            if factors.factors[factor].size.is_multiple_of(stride_in_factor * count) {
                return Some(Self { factor, stride: stride_in_factor });
            }
        }
        None
    }

    /// The digit in the operand or result whose dimensions `dim_maps` describes, if that has the factor.
    fn in_tensor(self, factors: &Factors, dim_maps: &[DimMap]) -> Result<Option<BatchDigit>, AffineIndexing> {
        let Some(dim) = dim_maps.iter().position(|map| map.uses(self.factor)) else { return Ok(None) };
        let DimMap::Product(dim_factors) = &dim_maps[dim] else { return Err(AffineIndexing) };
        let (_, factor_stride) = factors.outer_and_inner_sizes(dim_factors, self.factor);
        Ok(Some(BatchDigit { dim, stride: self.stride * factor_stride }))
    }
}
