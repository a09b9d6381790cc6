//! A gather of floats from a table whose rows are sharded, as in a vocabulary-parallel embedding.

use crate::communicate::fragment::FragmentBuilder;
use tg_ir::ids::ValueId;
use tg_ir::layout::Shard;
use tg_ir::op::{Elementwise, Op, Subscripts};
use tg_ir::types::{DType, Scalar, TensorType};

/// What a rank gives for a row that another has. Adding -0.0 changes no float, not even -0.0, so the sum over the
/// ranks has the bits of the row.
const ROW_OF_ANOTHER_RANK: Scalar = Scalar::Float(-0.0);

impl FragmentBuilder<'_> {
    /// This rank's partial result of a gather, given its shard of the table.
    pub(super) fn float_gather(
        &mut self,
        op: &Op,
        operands: &[ValueId],
        table_shard: &Shard,
        ty: TensorType,
    ) -> ValueId {
        let (Op::Gather(subscripts), Some(dim)) = (op, op.lookup_dim()) else { unreachable!("the op is a gather") };
        let rows = &table_shard.0[dim];
        if rows.is_empty() && rows.size() > 0 {
            return self.builder.splat(ROW_OF_ANOTHER_RANK, ty);
        }
        let dtype = ty.dtype;
        let indices = self.local_indices(operands[1], rows);
        let gathered = self.builder.add(op.clone(), &[operands[0], indices], ty);
        if rows.is_full() {
            return gathered;
        }

        let indices = self.align_with_result(indices, subscripts);
        let zero = self.builder.constant(Scalar::Int(0), DType::I64);
        let is_on_another_rank = self.builder.map(Elementwise::Lt, &[indices, zero]);
        let filler = self.builder.constant(ROW_OF_ANOTHER_RANK, dtype);
        self.select(is_on_another_rank, filler, gathered)
    }

    /// The indices of a gather with their dimensions where the result has them, so that they broadcast against it.
    fn align_with_result(&mut self, indices: ValueId, subscripts: &Subscripts) -> ValueId {
        let index_labels = &subscripts.operands[1];
        let shape = &self.builder.ty(indices).shape;
        let mut permutation = Vec::new();
        let mut permuted_shape = Vec::new();
        let mut aligned_shape = Vec::new();
        for result_label in &subscripts.result {
            match index_labels.iter().position(|label| label == result_label) {
                Some(dim) => {
                    permutation.push(dim);
                    permuted_shape.push(shape[dim]);
                    aligned_shape.push(shape[dim]);
                }
                None => aligned_shape.push(1),
            }
        }
        let permuted_type = TensorType::new(DType::I64, permuted_shape);
        let permuted = self.builder.add(Op::Transpose(permutation), &[indices], permuted_type);
        self.builder.reshape(permuted, aligned_shape)
    }
}
