//! Packs a block of an operand into scratch as f32, in the order in which a micro-kernel reads it.
//!
//! Packing evaluates the operand's expression, so its prologue, masks and transposes cost nothing later.

use super::transpose::load_transposed;
use crate::builder::{KernelValue, Pointer};
use crate::generators::loop_range::LoopRange;
use crate::generators::point::{NestPoint, VectorLanes};
use tg_ir::ids::ExprId;

/// A row of up to this many vectors is unrolled.
const MAX_UNROLLED_VECTORS: u64 = 4;

/// A block of an expression. Its packed form is contiguous along the columns.
pub struct BlockToPack<'a, 'k> {
    pub point: &'a NestPoint<'k>,
    pub expr: ExprId,
    pub rows: LoopRange<'a, 'k>,
    pub columns: LoopRange<'a, 'k>,
    pub lanes: u32,
}

impl<'k> BlockToPack<'_, 'k> {
    /// Packs an operand that is best read along the columns too. Rows are `pitch` apart in `destination`.
    pub fn pack(&self, destination: Pointer<'k>, pitch: u64) {
        let lanes = u64::from(self.lanes);
        let row_length = self.columns.max_count;
        if row_length.is_multiple_of(lanes) && row_length <= MAX_UNROLLED_VECTORS * lanes {
            return self.columns.for_each_row_and_vector(self.rows.count, self.lanes, |row, column, vector| {
                destination.at(row * pitch + column).store(self.read(self.rows, row, self.columns, column, vector));
            });
        }
        self.pack_row_by_row(destination, pitch);
    }

    /// The same, for columns that need not be a tile of their axis.
    pub fn pack_row_by_row(&self, destination: Pointer<'k>, pitch: u64) {
        self.point.k.for_each(self.rows.count, |row| {
            self.columns.for_each_vector(self.lanes, |column, vector| {
                destination.at(row * pitch + column).store(self.read(self.rows, row, self.columns, column, vector));
            });
        });
    }

    /// Packs an operand that is best read down the rows, by transposing square tiles in registers.
    pub fn pack_transposing(&self, destination: Pointer<'k>, pitch: u64) {
        self.point.k.for_range(0, self.columns.count, self.lanes.into(), |first_column| {
            self.rows.for_each_vector(self.lanes, |first_row, vector| {
                let tile = load_transposed(self.columns, first_column, self.lanes, |column| {
                    self.read(self.columns, column, self.rows, first_row, vector)
                });
                for (row, values) in (0..vector.active).zip(tile) {
                    destination.at((first_row + row) * pitch + first_column).store(values);
                }
            });
        });
    }

    /// Evaluates a vector along one range at one offset of the other, and pads it with zeros.
    fn read(
        &self,
        scalar_range: LoopRange<'_, 'k>,
        scalar_offset: KernelValue<'k>,
        vector_range: LoopRange<'_, 'k>,
        vector_offset: KernelValue<'k>,
        vector: VectorLanes,
    ) -> KernelValue<'k> {
        let line = self.point.at(scalar_range.axis, scalar_range.start + scalar_offset);
        let mut point = line.vector_at(vector_range.axis, vector_range.start + vector_offset, vector);
        point.vector_value(self.expr).padded(vector.active, self.lanes, 0.0)
    }
}
