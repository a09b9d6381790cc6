//! A collective as calls of the devices' library, NCCL.

use crate::communicate::fragment::FragmentBuilder;
use crate::communicate::local_graph::{LocalOp, PeerRange};
use tg_ir::ids::{AxisId, ValueId};
use tg_ir::op::{Op, Reduction};
use tg_ir::plan::{LibraryOp, Peer};
use tg_ir::types::{DType, Scalar, TensorType};

/// Whether the library may make the reduction itself. NCCL's maximum and minimum drop NaN.
pub fn library_can_reduce(reduction: Option<Reduction>, dtype: DType) -> bool {
    reduction == Some(Reduction::Sum) && dtype.is_float()
}

impl FragmentBuilder<'_> {
    /// Runs a collective on `packed`, a vector of blocks that each have `block_length` elements.
    pub(super) fn library_collective(
        &mut self,
        packed: ValueId,
        axes: &[AxisId],
        collective: LibraryOp,
        reduction: Option<Reduction>,
        block_length: u64,
    ) -> ValueId {
        match reduction {
            Some(reduction) if !library_can_reduce(Some(reduction), self.dtype(packed)) => {
                if collective == LibraryOp::AllReduce {
                    self.all_reduce_by_kernel(packed, axes, reduction, block_length)
                } else {
                    self.reduce_scatter_by_kernel(packed, axes, reduction, block_length)
                }
            }
            _ => self.library_call(packed, axes, collective, block_length),
        }
    }

    fn library_call(&mut self, packed: ValueId, axes: &[AxisId], collective: LibraryOp, block_length: u64) -> ValueId {
        let dtype = self.dtype(packed);
        let [bytes_read, bytes_written] = collective.extents(dtype, block_length, self.mesh.group_size(axes));
        let send = PeerRange { peer: Peer::Ahead(0), offset: 0, elements: bytes_read.0 / dtype.size() };
        let receive = PeerRange { elements: bytes_written.0 / dtype.size(), ..send };
        let call = LocalOp::unassigned_exchange(axes, vec![send], vec![receive], Some((collective, dtype)));
        self.builder.push(call, &[packed], TensorType::new(dtype, [receive.elements]))
    }

    /// A reduce-scatter that the library may not make: an all-to-all of the partial results, and a kernel.
    fn reduce_scatter_by_kernel(
        &mut self,
        packed: ValueId,
        axes: &[AxisId],
        reduction: Reduction,
        block_length: u64,
    ) -> ValueId {
        let group_size = self.mesh.group_size(axes) as u64;
        let total_type = TensorType::new(self.dtype(packed), [1, block_length]);
        let partials = self.library_call(packed, axes, LibraryOp::AllToAll, block_length);
        let partials = self.builder.reshape(partials, [group_size, block_length]);
        let reduce = Op::Reduce { reduction: reduction.across_devices(), axes: vec![0] };
        let total = self.builder.add(reduce, &[partials], total_type);
        self.builder.reshape(total, [block_length])
    }

    /// An all-reduce that the library may not make: such a reduce-scatter, and an all-gather. The result keeps the
    /// padding that makes the blocks equal.
    fn all_reduce_by_kernel(&mut self, packed: ValueId, axes: &[AxisId], reduction: Reduction, length: u64) -> ValueId {
        let dtype = self.dtype(packed);
        let group_size = self.mesh.group_size(axes) as u64;
        let block_length = length.div_ceil(group_size);
        let pad = Op::Pad { before: vec![0], value: Scalar::Int(0).cast(dtype.widened()) };
        let padded = self.builder.add(pad, &[packed], TensorType::new(dtype, [block_length * group_size]));
        let total = self.reduce_scatter_by_kernel(padded, axes, reduction, block_length);
        self.library_call(total, axes, LibraryOp::AllGather, block_length)
    }
}
