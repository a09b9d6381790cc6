//! A tile of an operand in shared memory: its layout, how threads fill it, and how tensor cores read it.
//!
//! A **swizzled** tile has the 128-byte swizzle of TMA and WGMMA. It is cut into **slices** of columns that are 128
//! bytes wide, which is one row of the banks, and these lie one after another. A row of a slice has eight **chunks** of
//! 16 bytes, and chunk `c` of row `r` lies at position `c ^ r % 8`:
//!
//! ```text
//! row 0    0 1 2 3 4 5 6 7
//! row 1    1 0 3 2 5 4 7 6
//! row 2    2 3 0 1 6 7 4 5
//! ```
//!
//! So eight threads meet no bank twice, whether they write one row or read one chunk of eight rows.
//!
//! An operand is **K-major** if its rows run along K, and MN-major if they run along M or N.

use super::mma_fragments::{GemmOperand, MMA_K, OperandQuadrant, QUAD};
use crate::builder::{ElementType, KernelValue, Pointer};
use crate::generators::loop_range::bounds_check;
use crate::generators::point::{NestPoint, VectorLanes};
use tg_ir::ids::ExprId;
use tg_ir::kernel::{CP_ASYNC_BYTES, FusedLoop, SWIZZLE_BYTES, WARP_SIZE};

/// The rows after which the swizzle repeats.
pub const SWIZZLE_PERIOD: u32 = 8;

/// The side of each of the four matrices of an `ldmatrix.x4`.
const MATRIX_SIDE: u32 = 8;

/// An axis, and where on it a tile starts.
#[derive(Clone, Copy)]
pub struct TileEdge<'a, 'k> {
    pub axis: &'a FusedLoop,
    pub start: KernelValue<'k>,
}

/// Where a tile lies in the nest's loops. Vectors run along its rows, from column to column.
#[derive(Clone, Copy)]
pub struct GlobalTile<'a, 'k> {
    pub rows: TileEdge<'a, 'k>,
    pub columns: TileEdge<'a, 'k>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SharedLayout {
    /// Each row is followed by a chunk of padding.
    Padded,
    Swizzled,
    /// Chunk `c` of row `r` lies at `c ^ 2 * (r % 4)`, for threads that read two chunks of each of four rows.
    SwizzledInPairs,
}

#[derive(Clone, Copy)]
pub struct SharedTile<'k> {
    /// Its bytes. If it is swizzled, they start at a multiple of the swizzle's period.
    pub bytes: Pointer<'k>,
    pub element: ElementType,
    pub layout: SharedLayout,
    pub rows: u32,
    pub columns: u32,
}

/// A position in a tile that is known only at run time, from which others lie at constant distances.
#[derive(Clone, Copy)]
pub struct TileCursor<'k> {
    tile: SharedTile<'k>,
    row: KernelValue<'k>,
    column: KernelValue<'k>,
}

impl<'k> TileCursor<'k> {
    /// The element that is some rows and columns further on. As much as possible of the distance becomes the access's
    /// immediate offset. For that, in a swizzled tile, `rows` must be a multiple of the swizzle's period, and `columns`
    /// must have no bit in common with the cursor's column.
    pub fn at(self, rows: u32, columns: u32) -> Pointer<'k> {
        let Self { tile, row, column } = self;
        let column_byte = column * tile.element.bytes();
        let extra_bytes = columns * tile.element.bytes();
        let chunk_mask = match tile.layout {
            SharedLayout::Padded => {
                let pitch = tile.columns * tile.element.bytes() + CP_ASYNC_BYTES;
                return tile.bytes.at(row * pitch + column_byte).at(rows * pitch + extra_bytes).cast(tile.element);
            }
            SharedLayout::Swizzled => row % SWIZZLE_PERIOD,
            SharedLayout::SwizzledInPairs => row % 4 * 2,
        };
        let byte_in_row = (column_byte % SWIZZLE_BYTES) ^ (chunk_mask * CP_ASYNC_BYTES) ^ (extra_bytes % SWIZZLE_BYTES);
        let variable_offset = (column_byte / SWIZZLE_BYTES * tile.rows + row) * SWIZZLE_BYTES + byte_in_row;
        let constant_offset = (extra_bytes / SWIZZLE_BYTES * tile.rows + rows) * SWIZZLE_BYTES;
        tile.bytes.at(variable_offset).at(constant_offset).cast(tile.element)
    }
}

/// One operand of an MMA, in a tile.
#[derive(Clone, Copy)]
pub struct MmaOperandTile<'k> {
    pub tile: SharedTile<'k>,
    pub operand: GemmOperand,
    pub is_k_major: bool,
}

impl<'k> SharedTile<'k> {
    /// The same tile in another stage of the software pipeline, some bytes on.
    pub fn offset_by(self, bytes: KernelValue<'k>) -> Self {
        Self { bytes: self.bytes.at(bytes), ..self }
    }

    pub fn cursor(self, row: KernelValue<'k>, column: KernelValue<'k>) -> TileCursor<'k> {
        TileCursor { tile: self, row, column }
    }

    pub fn k_major(self, operand: GemmOperand) -> MmaOperandTile<'k> {
        MmaOperandTile { tile: self, operand, is_k_major: true }
    }

    pub fn mn_major(self, operand: GemmOperand) -> MmaOperandTile<'k> {
        MmaOperandTile { tile: self, operand, is_k_major: false }
    }

    /// The elements in a chunk of 16 bytes.
    pub fn chunk_elements(self) -> u32 {
        CP_ASYNC_BYTES / self.element.bytes()
    }

    /// Has the block's threads evaluate any expression into the tile, in vectors of `lanes`, with zeros out of bounds.
    pub fn fill_through_registers(
        self,
        point: &NestPoint<'k>,
        expr: ExprId,
        source: GlobalTile<'_, 'k>,
        lanes: u32,
        threads: u32,
    ) {
        let k = point.k;
        let GlobalTile { rows, columns } = source;
        let vectors_per_row = self.columns / lanes;
        let vector_count = self.rows * vectors_per_row;
        let unroll_factor = if lanes >= 4 { 4 } else { 1 };
        k.for_unrolled(vector_count.div_ceil(threads).into(), unroll_factor, |pass| {
            let vector = pass * threads + k.thread_index();
            let has_vector = (!vector_count.is_multiple_of(threads)).then(|| vector.lt(vector_count));
            k.when_all(has_vector, || {
                let row = vector / vectors_per_row;
                let column = vector % vectors_per_row * lanes;
                let guards = [
                    bounds_check(rows.axis, rows.start + row, self.rows),
                    bounds_check(columns.axis, columns.start + column, self.columns),
                ];
                let zeros = k.constant(self.element.vector(lanes), 0);
                let value = k.compute_if(guards.into_iter().flatten(), zeros, || {
                    let row_point = point.at(rows.axis, rows.start + row);
                    let mut point = row_point.vector_at(columns.axis, columns.start + column, VectorLanes::new(lanes));
                    if self.element == ElementType::F32 { point.value(expr) } else { point.storage_value(expr) }
                });
                self.cursor(row, column).at(0, 0).store(value);
            });
        });
    }
}

impl<'k> MmaOperandTile<'k> {
    /// Loads the four registers for 16 positions of M or N, from `side_start + side_offset` on, at one MMA's step of K,
    /// which is two chunks deep.
    pub fn load_fragment(self, side_start: KernelValue<'k>, side_offset: u32, k_step: u32) -> KernelValue<'k> {
        let k = side_start.k;
        let tile = self.tile;
        let lane = k.thread_index() % WARP_SIZE;
        let [high_bit, low_bit, matrix_row] = lane.delinearize([2, 2, MATRIX_SIDE.into()]);
        let OperandQuadrant { k_half, side_half } = self.operand.quadrant(high_bit, low_bit);
        let first_k = 2 * k_step * tile.chunk_elements();
        if self.is_k_major {
            let cursor = tile.cursor(side_start + side_half * MATRIX_SIDE + matrix_row, k_half * tile.chunk_elements());
            k.ldmatrix(cursor.at(side_offset, first_k), false)
        } else if tile.element == ElementType::I16 {
            let cursor = tile.cursor(k_half * MATRIX_SIDE + matrix_row, side_start + side_half * MATRIX_SIDE);
            k.ldmatrix(cursor.at(first_k, side_offset), true)
        } else {
            // `ldmatrix` transposes only elements of 16 bits, so tf32 is loaded a word at a time.
            let mut registers = Vec::new();
            for register in 0..4 {
                let OperandQuadrant { k_half, side_half } = self.operand.quadrant(register / 2, register % 2);
                let cursor = tile.cursor(lane % QUAD, side_start + lane / QUAD);
                registers.push(cursor.at(first_k + k_half * QUAD, side_offset + side_half * MATRIX_SIDE).load(1));
            }
            KernelValue::concat(&registers).bitcast(ElementType::I32)
        }
    }

    /// The WGMMA matrix descriptor of the operand from `side_start` of M or N on, a multiple of 64, at one step of K.
    pub fn wgmma_descriptor(self, side_start: KernelValue<'k>, k_step: u32) -> KernelValue<'k> {
        // The fields of a descriptor count chunks of 16 bytes.
        const ADDRESS_MASK: u32 = 0x3fff;
        const LEADING_OFFSET_SHIFT: u32 = 16;
        const STRIDE_OFFSET_SHIFT: u32 = 32;
        const SWIZZLE_MODE_128_BYTES: u64 = 1 << 62;
        const ELEMENT_BYTES: u32 = 2;

        let slice_bytes = self.tile.rows * SWIZZLE_BYTES;
        let side_bytes;
        let k_bytes;
        let leading_offset;
        if self.is_k_major {
            let byte_in_row = k_step * MMA_K * ELEMENT_BYTES;
            side_bytes = side_start * SWIZZLE_BYTES;
            k_bytes = byte_in_row / SWIZZLE_BYTES * slice_bytes + byte_in_row % SWIZZLE_BYTES;
            leading_offset = 0;
        } else {
            side_bytes = side_start / (SWIZZLE_BYTES / ELEMENT_BYTES) * slice_bytes;
            k_bytes = k_step * MMA_K * SWIZZLE_BYTES;
            leading_offset = slice_bytes;
        }
        // The leading offset is the distance between slices, and the stride offset that between groups of eight rows.
        let stride_offset = SWIZZLE_PERIOD * SWIZZLE_BYTES;

        let address = side_start.k.shared_address(self.tile.bytes.at(side_bytes));
        let address_field = (address >> CP_ASYNC_BYTES.ilog2()) & ADDRESS_MASK;
        let constant_fields = k_bytes / CP_ASYNC_BYTES + ((leading_offset / CP_ASYNC_BYTES) << LEADING_OFFSET_SHIFT);
        let high_word = SWIZZLE_MODE_128_BYTES | (u64::from(stride_offset / CP_ASYNC_BYTES) << STRIDE_OFFSET_SHIFT);
        (address_field + constant_fields).zero_extend(ElementType::I64) | high_word
    }
}
