//! Finds the elements that a point's lanes address, and the cheapest access that reaches them: a scalar, a contiguous
//! or reversed vector, a stride-2 load, or a gather or scatter.

use super::{Coordinate, NestPoint, VectorLanes};
use crate::builder::{ElementType, KernelValue, Pointer, all_of};
use tg_ir::kernel::{Address, Affine, LoopRole, StridedRun};

/// An affine function at a vector of points: a scalar, plus what differs from lane to lane.
struct VectorOffset<'k> {
    base: KernelValue<'k>,
    lane_offsets: LaneOffsets<'k>,
}

#[derive(Clone, Copy)]
enum LaneOffsets<'k> {
    /// The lane's index times a stride.
    Strided(i64),
    Irregular(KernelValue<'k>),
}

/// How the lanes of a value lie in memory.
#[derive(Clone, Copy, PartialEq, Eq)]
enum AccessPattern {
    /// In order from one address, or each at its own address.
    Direct,
    Reversed,
    /// At every other element. Only a load has it.
    StrideTwo,
    /// All at one element, under a mask for each lane. Only a load has it.
    Broadcast,
}

/// The elements of one load or store.
pub struct MemoryAccess<'k> {
    pointer: Pointer<'k>,
    /// The lanes of the value, and how many of them are accessed.
    lanes: VectorLanes,
    pattern: AccessPattern,
    mask: Option<KernelValue<'k>>,
}

impl<'k> MemoryAccess<'k> {
    fn direct(pointer: Pointer<'k>, lanes: VectorLanes, mask: Option<KernelValue<'k>>) -> Self {
        Self { pointer, lanes, pattern: AccessPattern::Direct, mask }
    }

    pub fn load(&self) -> KernelValue<'k> {
        let VectorLanes { count, active } = self.lanes;
        match self.pattern {
            AccessPattern::Direct => self.pointer.masked_load(active, self.mask).padded(active, count, 0),
            AccessPattern::Reversed => self.pointer.masked_load(count, self.mask).pick_lanes((0..count).rev()),
            AccessPattern::Broadcast => {
                let loaded = self.pointer.masked_load(1, self.mask.map(KernelValue::any));
                match self.mask {
                    Some(mask) => mask.select(loaded, 0),
                    None => loaded,
                }
            }
            AccessPattern::StrideTwo => {
                // The second half starts one element early, so that it ends with the last lane's and reads no further.
                let low = self.pointer.masked_load(count, self.mask);
                let high = self.pointer.at(count - 1).masked_load(count, self.mask);
                low.shuffle_vector(high, (0..count).map(|lane| 2 * lane + u32::from(2 * lane >= count)))
            }
        }
    }

    pub fn store(&self, value: KernelValue<'k>) {
        let VectorLanes { count, active } = self.lanes;
        let is_reversed = self.pattern == AccessPattern::Reversed;
        let memory_order = (0..active).map(|lane| if is_reversed { count - 1 - lane } else { lane });
        self.pointer.masked_store(value.splat(count).pick_lanes(memory_order), self.mask);
    }
}

/// Delinearizes `position` over `runs`, which are innermost first, and sums each coordinate times its stride.
fn strided_offset<'k>(runs: &[StridedRun], position: KernelValue<'k>, element: ElementType) -> KernelValue<'k> {
    // Division by a constant takes a product of twice the width, so it is done in 32 bits where that is enough.
    let divides_in_32_bits =
        runs.len() > 1 && narrowest_offset_type(runs.iter().map(|run| run.extent).product()) == ElementType::I32;
    let mut quotient = if divides_in_32_bits { position.to(ElementType::I32) } else { position };
    let mut offset = position.k.constant(element.scalar(), 0);
    for (index, run) in runs.iter().enumerate() {
        let is_outermost = index + 1 == runs.len();
        if run.stride != 0 {
            let coordinate = if is_outermost { quotient } else { quotient % run.extent };
            offset = offset + coordinate.to(element) * run.stride;
        }
        if !is_outermost {
            quotient = quotient / run.extent;
        }
    }
    offset
}

/// I32 if that holds any offset up to `max_offset`: vectors of it take half the registers, and gather twice as much.
fn narrowest_offset_type(max_offset: u64) -> ElementType {
    const I32_OFFSET_LIMIT: u64 = 1 << 30;
    if max_offset < I32_OFFSET_LIMIT { ElementType::I32 } else { ElementType::I64 }
}

impl<'k> NestPoint<'k> {
    /// The base has the type `element`, and leaves out the affine function's constant.
    fn vector_offset(&self, affine: &Affine, element: ElementType) -> VectorOffset<'k> {
        let mut base = self.k.constant(element.scalar(), 0);
        let mut lane_offsets = LaneOffsets::Strided(0);
        for Coordinate { axis, position, lanes } in &self.coordinates {
            let runs = axis.runs(affine);
            if let Some(stride) = axis.stride(affine, lanes.count) {
                base = base + strided_offset(&runs, *position, element);
                if lanes.count > 1 {
                    lane_offsets = LaneOffsets::Strided(stride);
                }
            } else {
                // The vector may straddle two runs, so each lane delinearizes its own position.
                let first = position.to(narrowest_offset_type(axis.extent()));
                let positions = first + self.k.iota(first.ty.element.vector(lanes.count));
                let run_lengths = runs.iter().map(|run| run.stride.unsigned_abs().saturating_mul(run.extent));
                let offset_type = narrowest_offset_type(run_lengths.fold(0, u64::saturating_add));
                lane_offsets = LaneOffsets::Irregular(strided_offset(&runs, positions, offset_type));
            }
        }
        VectorOffset { base, lane_offsets }
    }

    fn materialize(&self, lane_offsets: LaneOffsets<'k>) -> KernelValue<'k> {
        match lane_offsets {
            LaneOffsets::Strided(stride) => {
                let lanes = self.lanes().count;
                let offset_type = narrowest_offset_type(stride.unsigned_abs().saturating_mul(lanes.into()));
                self.k.iota(offset_type.vector(lanes)) * stride
            }
            LaneOffsets::Irregular(offsets) => offsets,
        }
    }

    /// The value of an affine function of the loops: a scalar if it is the same in all lanes.
    pub fn affine_value(&self, affine: &Affine, element: ElementType) -> KernelValue<'k> {
        let VectorOffset { base, lane_offsets } = self.vector_offset(affine, element);
        let first = base + affine.offset;
        match lane_offsets {
            LaneOffsets::Strided(0) => first,
            _ => first + self.materialize(lane_offsets).to(element),
        }
    }

    /// The address of the first lane, leaving out any lookup, and where the other lanes are.
    fn base_pointer(&self, address: &Address) -> (Pointer<'k>, LaneOffsets<'k>) {
        let VectorOffset { base, lane_offsets } = self.vector_offset(&address.at, self.k.index_type());
        let dtype = self.nest.buffers[address.buffer].dtype;
        let buffer = Pointer::new(self.context.buffers[address.buffer], ElementType::for_storage(dtype));
        (buffer.at(base).at(address.at.offset).aligned(dtype.size() as u32), lane_offsets)
    }

    /// Points at the first lane's element, for an address whose lookup is the same in all lanes. The point may lie outside
    /// its loops.
    pub fn pointer_to(&self, address: &Address) -> Pointer<'k> {
        let (pointer, _) = self.base_pointer(address);
        match address.lookup {
            Some((index, stride)) => pointer.at(self.k.index(self.clone().value(index)) * stride),
            None => pointer,
        }
    }

    /// How many low bits are zero in all of these: the first lane of a contiguous `affine`, wherever the point is; the
    /// number of lanes; and `other`.
    pub(super) fn common_trailing_zeros(&self, affine: &Affine, other: Option<i64>) -> u32 {
        let mut set_bits = affine.offset | i64::from(self.lanes().count) | other.unwrap_or(0);
        for coordinate in &self.coordinates {
            // Along the vector's own run the first lane moves by whole vectors.
            let skipped_runs = usize::from(coordinate.lanes.count > 1);
            for run in coordinate.axis.runs(affine).iter().skip(skipped_runs) {
                set_bits |= run.stride;
            }
        }
        set_bits.trailing_zeros()
    }

    /// The bytes that the address of a contiguous vector is a multiple of.
    fn vector_alignment(&self, address: &Address) -> u32 {
        let buffer = self.nest.buffers[address.buffer];
        let lookup_stride = address.lookup.map(|(_, stride)| stride);
        // A CPU's buffer may be the caller's, which is only aligned to its elements.
        let zero_bits = if self.context.is_cpu { 0 } else { self.common_trailing_zeros(&address.at, lookup_stride) };
        (buffer.dtype.size() << zero_bits).min(buffer.alignment) as u32
    }

    /// Where the lanes load or store. `guard` is a mask in addition to the address's own.
    pub(super) fn memory_access(&mut self, address: &Address, guard: Option<KernelValue<'k>>) -> MemoryAccess<'k> {
        let k = self.k;
        let address_mask = address.mask.map(|mask| self.value(mask));
        let mask = all_of(address_mask.into_iter().chain(guard));
        let lookup_offset = address.lookup.map(|(index, stride)| k.index(self.value(index)) * stride);
        let (mut pointer, lane_offsets) = self.base_pointer(address);
        if let Some(offset) = lookup_offset {
            pointer = pointer.at(offset);
        }

        let lanes = self.lanes();
        let all_lanes = VectorLanes::new(lanes.count);
        let is_full = lanes == all_lanes;
        let is_cpu = self.context.is_cpu;
        let has_uniform_mask = mask.is_none_or(|mask| mask.ty.lanes == 1);
        let is_read_only = self.nest.stores.iter().all(|store| store.address.buffer != address.buffer);
        // A lookup that differs from lane to lane has made a vector of pointers, which has no stride.
        let stride = match lane_offsets {
            LaneOffsets::Strided(stride) if pointer.address().ty.lanes == 1 => Some(stride),
            _ => None,
        };
        match stride {
            Some(0) if has_uniform_mask => MemoryAccess::direct(pointer, VectorLanes::SCALAR, mask),
            Some(0) if is_read_only => MemoryAccess {
                pointer,
                lanes,
                pattern: AccessPattern::Broadcast,
                mask: self.mask_of_active_lanes(mask),
            },
            Some(1) if has_uniform_mask && is_full => {
                MemoryAccess::direct(pointer.aligned(self.vector_alignment(address)), lanes, mask)
            }
            Some(1) if has_uniform_mask => MemoryAccess::direct(pointer, lanes, mask),
            Some(1) if is_cpu => MemoryAccess::direct(pointer, all_lanes, self.mask_of_active_lanes(mask)),
            Some(-1) if has_uniform_mask && is_full => {
                let last_lane = pointer.at(1 - i64::from(lanes.count));
                MemoryAccess { pointer: last_lane, lanes, pattern: AccessPattern::Reversed, mask }
            }
            Some(2) if has_uniform_mask && is_full && is_cpu && is_read_only => {
                MemoryAccess { pointer, lanes, pattern: AccessPattern::StrideTwo, mask }
            }
            _ => {
                let lane_pointers = pointer.at(self.materialize(lane_offsets));
                MemoryAccess::direct(lane_pointers, all_lanes, self.mask_of_active_lanes(mask))
            }
        }
    }

    /// An access with a mask for each lane spans the whole vector, so its mask has to leave out the inactive lanes too.
    fn mask_of_active_lanes(&self, mask: Option<KernelValue<'k>>) -> Option<KernelValue<'k>> {
        let lanes = self.lanes();
        if lanes.active == lanes.count {
            return mask;
        }
        let is_active = self.k.iota(ElementType::I32.vector(lanes.count)).lt(lanes.active);
        all_of(mask.into_iter().chain([is_active]))
    }

    /// If several iterations that are not serial store to `address`: whether this is the last of them.
    pub(super) fn is_last_writer(&self, address: &Address) -> Option<KernelValue<'k>> {
        // The positions of the loops that repeat the store add up to `last_sum` only in the last iteration of them all.
        let mut strides = vec![0; self.nest.loops.len()];
        let mut last_sum = 0;
        for (index, nest_loop) in self.nest.loops.iter().enumerate() {
            let moves_address = address.at.strides[index] != 0
                || address.operands().any(|operand| self.context.depends_on_loop(operand, index));
            let repeats_store = !moves_address && nest_loop.extent > 1 && nest_loop.role != LoopRole::Serial;
            if repeats_store && self.has_position(index) {
                strides[index] = 1;
                last_sum += nest_loop.extent as i64 - 1;
            }
        }
        if last_sum == 0 {
            return None;
        }
        Some(self.affine_value(&Affine { offset: 0, strides }, self.k.index_type()).eq(last_sum))
    }
}
