//! How a warp multiplies two tiles in shared memory, and how its tile of C lies in its threads' registers.
//!
//! That tile is a grid of fragments, in each of which a thread holds four accumulators. Lane `t` is in row `t / 4` and
//! column `t % 4` of the warp:
//!
//! ```text
//! SIMT: 32×16 elements in four fragments               MMA: 16×8 elements in one fragment
//!
//!                4·column .. 4·column + 4                            2·column    2·column + 1
//! 4·row + 0      fragment 0: elements 0 to 3           row           element 0   element 1
//! 4·row + 1      fragment 1: elements 0 to 3           row + 8       element 2   element 3
//! ...
//! ```

use crate::builder::{ElementType, KernelBuilder, KernelValue, KernelVariable, Pointer};
use crate::generators::cuda::mma_fragments::{
    FRAGMENT_ELEMENTS, GemmOperand, LDMATRIX_SPAN, MMA_K, MMA_M, MMA_N, OperandQuadrant, QUAD, mma_element,
    register_pair,
};
use tg_ir::kernel::{Cores, TiledGemm, WARP_SIZE, epilogue_pitch};
use tg_ir::types::DType;

/// The steps of K in one iteration of the SIMT loop.
const SIMT_UNROLL: u64 = 8;

/// The side of the square of C that a SIMT thread has in each [`SIMT_M`]×[`SIMT_N`] of its warp's.
const SIMT_THREAD_TILE: u32 = 4;
const SIMT_M: u32 = 32;
const SIMT_N: u32 = 16;

/// A warp's range of the block tile's rows, or of its columns.
#[derive(Clone, Copy)]
struct WarpRange<'k> {
    start: KernelValue<'k>,
    size: u32,
}

pub struct WarpTile<'a, 'k> {
    k: &'k KernelBuilder,
    config: &'a TiledGemm,
    /// The type that the tensor cores multiply.
    element: ElementType,
    lane: KernelValue<'k>,
    rows: WarpRange<'k>,
    columns: WarpRange<'k>,
    /// The grid of fragments, by rows.
    accumulators: Vec<Vec<KernelVariable<'k>>>,
}

impl<'a, 'k> WarpTile<'a, 'k> {
    pub fn zeros(k: &'k KernelBuilder, config: &'a TiledGemm, operand_dtype: DType) -> Self {
        let [tile_m, tile_n, _] = config.tile;
        let [warps_m, warps_n] = config.warps;
        let row_count = tile_m / warps_m;
        let column_count = tile_n / warps_n;
        let [warp_row, warp_column] = (k.thread_index() / WARP_SIZE).delinearize([warps_m.into(), warps_n.into()]);
        let lane = k.thread_index() % WARP_SIZE;
        let rows = WarpRange { start: warp_row * row_count, size: row_count };
        let columns = WarpRange { start: warp_column * column_count, size: column_count };

        let (fragment_rows, fragment_columns) = match config.cores {
            Cores::Mma => (row_count / MMA_M, column_count / MMA_N),
            _ => (row_count / (SIMT_M / SIMT_THREAD_TILE), column_count / SIMT_N),
        };
        let zeros = k.constant(ElementType::F32.vector(FRAGMENT_ELEMENTS), 0.0);
        let mut accumulators = Vec::new();
        for _ in 0..fragment_rows {
            accumulators.push((0..fragment_columns).map(|_| k.variable(zeros)).collect());
        }
        Self { k, config, element: mma_element(operand_dtype), lane, rows, columns, accumulators }
    }

    fn range(&self, operand: GemmOperand) -> WarpRange<'k> {
        match operand {
            GemmOperand::A => self.rows,
            GemmOperand::B => self.columns,
        }
    }

    /// The elements from one row of an operand's tile in shared memory to the next.
    fn pitch(&self, operand: GemmOperand) -> u32 {
        let (_, pitch) = self.config.shared_tile_shape(operand.index());
        pitch
    }

    /// Adds the product of the operands' tiles.
    pub fn multiply(&self, a_tile: Pointer<'k>, b_tile: Pointer<'k>) {
        let [_, _, tile_k] = self.config.tile;
        if self.config.cores == Cores::Simt {
            return self.multiply_simt(a_tile, b_tile, tile_k);
        }
        for first_k in (0..tile_k).step_by(MMA_K as usize) {
            self.multiply_mma(a_tile, b_tile, first_k);
        }
    }

    /// Adds an outer product for each step of K.
    fn multiply_simt(&self, a_tile: Pointer<'k>, b_tile: Pointer<'k>, tile_k: u32) {
        let thread_row = self.lane / QUAD * SIMT_THREAD_TILE;
        let thread_column = self.lane % QUAD * SIMT_THREAD_TILE;
        self.k.for_unrolled(tile_k.into(), SIMT_UNROLL, |step| {
            let a_vectors = self.load_simt_vectors(GemmOperand::A, a_tile, thread_row, SIMT_M, step);
            let b_vectors = self.load_simt_vectors(GemmOperand::B, b_tile, thread_column, SIMT_N, step);
            for (row, accumulators) in (0u32..).zip(&self.accumulators) {
                let a = a_vectors[(row / SIMT_THREAD_TILE) as usize].lane(row % SIMT_THREAD_TILE);
                for (accumulator, b) in accumulators.iter().zip(&b_vectors) {
                    accumulator.set(b.fma(a, accumulator.get()));
                }
            }
        });
    }

    /// The thread's vector in each `period` of the warp's range, at one step of K.
    fn load_simt_vectors(
        &self,
        operand: GemmOperand,
        tile: Pointer<'k>,
        thread_offset: KernelValue<'k>,
        period: u32,
        step: KernelValue<'k>,
    ) -> Vec<KernelValue<'k>> {
        let range = self.range(operand);
        let first = tile.at(range.start + thread_offset).at(step * self.pitch(operand));
        (0..range.size).step_by(period as usize).map(|offset| first.at(offset).load(SIMT_THREAD_TILE)).collect()
    }

    fn multiply_mma(&self, a_tile: Pointer<'k>, b_tile: Pointer<'k>, first_k: u32) {
        let a_fragments = self.load_mma_fragments(GemmOperand::A, a_tile, first_k);
        let mut b_fragments = Vec::new();
        for registers in self.load_mma_fragments(GemmOperand::B, b_tile, first_k) {
            b_fragments.extend([register_pair(registers, 0), register_pair(registers, 1)]);
        }
        for (&a, accumulators) in a_fragments.iter().zip(&self.accumulators) {
            for (&b, accumulator) in b_fragments.iter().zip(accumulators) {
                accumulator.set(self.k.mma(self.element, a, b, accumulator.get()));
            }
        }
    }

    /// One `ldmatrix.x4` for each 16 positions of the warp's range.
    fn load_mma_fragments(&self, operand: GemmOperand, tile: Pointer<'k>, first_k: u32) -> Vec<KernelValue<'k>> {
        let range = self.range(operand);
        let pitch = self.pitch(operand);
        let is_k_major = self.config.is_depth_minor(operand.index());
        let side_stride = if is_k_major { pitch } else { 1 };
        let k_stride = if is_k_major { 1 } else { pitch };

        let [high_bit, low_bit, matrix_row] = self.lane.delinearize([2, 2, 8]);
        let OperandQuadrant { k_half, side_half } = operand.quadrant(high_bit, low_bit);
        let matrix_start = (range.start + side_half * 8) * side_stride + k_half * 8 * k_stride;
        let lane_row = tile.at(matrix_start + matrix_row * pitch);
        let mut fragments = Vec::new();
        for offset in (0..range.size).step_by(LDMATRIX_SPAN as usize) {
            fragments.push(self.k.ldmatrix(lane_row.at(offset * side_stride + first_k * k_stride), !is_k_major));
        }
        fragments
    }

    /// Stores the accumulators of the block tile's rows from `first_row` on in a slab, if this warp has them.
    pub fn store_slab(&self, first_row: KernelValue<'k>, slab: Pointer<'k>) {
        let [_, tile_n, _] = self.config.tile;
        let pitch = epilogue_pitch(tile_n);
        // The rows and the columns from one thread's elements to its neighbour's.
        let (thread_rows, thread_columns) = match self.config.cores {
            Cores::Mma => (1, 2),
            _ => (SIMT_THREAD_TILE, SIMT_THREAD_TILE),
        };
        let thread_start =
            slab.at(self.lane / QUAD * (thread_rows * pitch) + self.columns.start + self.lane % QUAD * thread_columns);

        let slab_count = self.rows.size / TiledGemm::EPILOGUE_ROWS;
        let fragment_rows_per_slab = self.accumulators.len() / slab_count as usize;
        for (slab_index, fragments) in (0u32..).zip(self.accumulators.chunks(fragment_rows_per_slab)) {
            let is_this_slab = first_row.eq(self.rows.start + slab_index * TiledGemm::EPILOGUE_ROWS);
            self.k.when(is_this_slab, || self.store_fragments(fragments, thread_start, pitch));
        }
    }

    fn store_fragments(&self, fragments: &[Vec<KernelVariable<'k>>], thread_start: Pointer<'k>, pitch: u32) {
        for (row, fragment_row) in (0u32..).zip(fragments) {
            for (column, fragment) in (0u32..).zip(fragment_row) {
                if self.config.cores == Cores::Simt {
                    thread_start.at(row * pitch + column * SIMT_N).store(fragment.get());
                    continue;
                }
                for half in 0..2 {
                    let pair = register_pair(fragment.get(), half);
                    thread_start.at((row * MMA_M + half * MMA_M / 2) * pitch + column * MMA_N).store(pair);
                }
            }
        }
    }
}
