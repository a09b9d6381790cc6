//! Follows the batch dimension from the inputs through the ops, by their factors.
//!
//! Micro-batches are strided: number `m` of `M` has every `M`th sequence from the `m`th on. So a data-parallel rank's
//! contiguous shard of the batch holds its shard of every micro-batch, and nothing is resharded to slice one out.
//!
//! A reshape may merge the batch with other dimensions, but the micro-batch index stays one **digit** of the position
//! in some dimension. With `M = 2`, position `p` of `x: [8, 5]` flattened to `[40]` is in micro-batch `p / 5 % 2`: the
//! digit is in dimension 0, with stride 5.

use tg_ir::graph::{Graph, Node};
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
    /// An operand without a digit is needed whole by every micro-batch.
    pub operands: Vec<Option<BatchDigit>>,
    /// With none, the op sums over the batch, and the results of all micro-batches are to be added up.
    pub result: Option<BatchDigit>,
}

/// The op indexes a dimension by an affine function of the factor, as a slice or a pad does. Its offsets are written in
/// sizes of the whole tensor, so it cannot run on a micro-batch.
struct AffineIndexing;

/// The type of one of `count` micro-batches of a tensor.
pub fn micro_batch_type(whole: &TensorType, digit: Option<BatchDigit>, count: u64) -> TensorType {
    let mut ty = whole.clone();
    if let Some(digit) = digit {
        ty.shape[digit.dim] /= count;
    }
    ty
}

/// For each value, where it has the batch when that is cut into `count` micro-batches. `inputs` says where each input
/// has it.
pub fn trace_batch(graph: &Graph, count: u64, inputs: &[Option<BatchDigit>]) -> Vec<Option<BatchDigit>> {
    let mut digits = Vec::with_capacity(graph.len());
    for (_, node) in graph.nodes() {
        digits.push(match node.op {
            Op::Input(input) => inputs[input],
            _ => propagate_from_operands(graph, node, &digits, count),
        });
    }
    digits
}

/// The first operand whose batch the op can be split along decides.
fn propagate_from_operands(
    graph: &Graph,
    node: &Node,
    digits: &[Option<BatchDigit>],
    count: u64,
) -> Option<BatchDigit> {
    let mut operands = node.operands.iter().enumerate();
    let split = operands
        .find_map(|(number, operand)| BatchSplit::from_operand(graph, node, number, digits[operand.index()]?, count));
    split?.result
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
        // So do the ids of a grouped matmul.
        if let Op::Grouped(kind) = op
            && digit.factor == kind.factor_numbers(factors.operands[1].len()).groups
        {
            return None;
        }
        let result = digit.in_tensor(factors, &factors.result).ok()?;
        Some(Self { operands, result })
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
