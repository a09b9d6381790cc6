//! Reads the two matmuls of attention in the terms of the fused op: see [`tg_ir::op::Attention`].
//!
//! Each matmul relates three tensors. One has an element for each score, one has a row for each query, and one has a
//! row for each key. The scores' last dimension is the keys. Of their others, the first few are the **batch**, which
//! the keys have too, and the rest tell the queries apart.

use super::has_kernel;
use tg_ir::graph::Graph;
use tg_ir::ids::ValueId;
use tg_ir::op::Op;
use tg_ir::types::TensorType;

/// An operand or the result of a matmul.
#[derive(Clone, Copy)]
pub struct LabelledTensor<'a> {
    pub value: ValueId,
    pub ty: &'a TensorType,
    /// The einsum label of each dimension.
    pub labels: &'a [u8],
}

impl LabelledTensor<'_> {
    pub fn size_of(&self, label: u8) -> Option<u64> {
        let dim = self.labels.iter().position(|&other| other == label)?;
        Some(self.ty.shape[dim])
    }
}

/// The sizes of attention's factors.
#[derive(Clone, Copy)]
pub struct AttentionSizes {
    pub batch: u64,
    pub key_heads: u64,
    /// How many heads of queries share each head of keys.
    pub repeats: u64,
    pub queries: u64,
    pub keys: u64,
    pub head_dim: u64,
}

impl AttentionSizes {
    pub fn per_query_shape(&self) -> Vec<u64> {
        vec![self.batch, self.key_heads, self.repeats, self.queries, self.head_dim]
    }

    pub fn per_key_shape(&self) -> Vec<u64> {
        vec![self.batch, self.key_heads, self.keys, self.head_dim]
    }

    pub fn per_score_shape(&self) -> Vec<u64> {
        vec![self.batch, self.key_heads, self.repeats, self.queries, self.keys]
    }
}

/// One of the two matmuls.
pub struct MatmulDimensions<'a> {
    /// The queries of the first matmul, or the output of the second.
    pub per_query: LabelledTensor<'a>,
    /// The keys of the first, or the values of the second.
    pub per_key: LabelledTensor<'a>,
    /// The labels of each in the fused op's order.
    pub per_query_order: Vec<u8>,
    pub per_key_order: Vec<u8>,
    pub sizes: AttentionSizes,
}

impl<'a> MatmulDimensions<'a> {
    fn new(per_score: LabelledTensor<'a>, per_query: LabelledTensor<'a>, per_key: LabelledTensor<'a>) -> Option<Self> {
        let (&key_label, row_labels) = per_score.labels.split_last()?;
        let batch_rank = row_labels.iter().take_while(|label| per_key.labels.contains(label)).count();
        let head_label = *per_key.labels.iter().find(|label| !per_score.labels.contains(label))?;

        let per_query_order = [row_labels, &[head_label]].concat();
        let per_key_order = [&row_labels[..batch_rank], &[key_label, head_label]].concat();
        if !is_permutation(per_query.labels, &per_query_order) || !is_permutation(per_key.labels, &per_key_order) {
            return None;
        }

        // The fused op has two dimensions for the batch and two for the queries. Each group keeps its last dimension,
        // and has the others merged.
        let (&keys, row_sizes) = per_score.ty.shape.split_last()?;
        let (batch_sizes, query_sizes) = row_sizes.split_at(batch_rank);
        let sizes = AttentionSizes {
            batch: batch_sizes.iter().rev().skip(1).product(),
            key_heads: batch_sizes.last().copied().unwrap_or(1),
            repeats: query_sizes.iter().rev().skip(1).product(),
            queries: query_sizes.last().copied().unwrap_or(1),
            keys,
            head_dim: per_key.size_of(head_label)?,
        };
        Some(Self { per_query, per_key, per_query_order, per_key_order, sizes })
    }
}

/// Neither list may repeat a label.
fn is_permutation(labels: &[u8], order: &[u8]) -> bool {
    labels.len() == order.len() && order.iter().all(|label| labels.contains(label))
}

/// Two matmuls that one fused op can replace. It has the sizes of the first.
pub struct AttentionMatmuls<'a> {
    /// Of queries and keys.
    pub first: MatmulDimensions<'a>,
    /// Of probabilities and values.
    pub second: MatmulDimensions<'a>,
}

impl<'a> AttentionMatmuls<'a> {
    /// Fails with the reason why the fused op cannot do it.
    pub fn new(
        graph: &'a Graph,
        first_matmul: ValueId,
        second_matmul: ValueId,
        probabilities_operand: usize,
    ) -> Result<Self, &'static str> {
        let scores = labelled_result(graph, first_matmul);
        let left = labelled_operand(graph, first_matmul, 0);
        let right = labelled_operand(graph, first_matmul, 1);
        let left_has_keys = scores.labels.last().is_some_and(|key_label| left.labels.contains(key_label));
        let first = if left_has_keys {
            MatmulDimensions::new(scores, right, left)
        } else {
            MatmulDimensions::new(scores, left, right)
        };
        let first = first.ok_or("the first matmul is not a batch of queries by keys")?;

        let probabilities = labelled_operand(graph, second_matmul, probabilities_operand);
        let values = labelled_operand(graph, second_matmul, 1 - probabilities_operand);
        let second = MatmulDimensions::new(probabilities, labelled_result(graph, second_matmul), values)
            .ok_or("the second matmul is not a batch of probabilities by values")?;

        // A reshape between the two may have regrouped the batch.
        let dtype = first.per_key.ty.dtype;
        if first.sizes.batch * first.sizes.key_heads != second.sizes.batch * second.sizes.key_heads
            || first.sizes.keys != second.sizes.keys
            || first.sizes.head_dim != second.sizes.head_dim
            || dtype != values.ty.dtype
        {
            return Err("its keys and values differ in size or type");
        }
        if !dtype.is_float() || !has_kernel(&TensorType::new(dtype, first.sizes.per_query_shape())) {
            return Err("no kernel takes its type or head dimension");
        }
        Ok(Self { first, second })
    }
}

fn labelled_operand(graph: &Graph, matmul: ValueId, number: usize) -> LabelledTensor<'_> {
    let Op::Contract(subscripts) = &graph[matmul].op else { unreachable!("the pattern matched a contraction") };
    let value = graph[matmul].operands[number];
    LabelledTensor { value, ty: &graph[value].ty, labels: &subscripts.operands[number] }
}

fn labelled_result(graph: &Graph, matmul: ValueId) -> LabelledTensor<'_> {
    let Op::Contract(subscripts) = &graph[matmul].op else { unreachable!("the pattern matched a contraction") };
    LabelledTensor { value: matmul, ty: &graph[matmul].ty, labels: &subscripts.result }
}
