//! Moves one operand's tiles from global memory, through registers, to a double buffer in shared memory.
//!
//! The tile's vectors are dealt out to the threads in row-major order. So a thread has the same columns in every pass.

use crate::builder::{ElementType, KernelValue, KernelVariable, Pointer};
use crate::generators::cuda::block_tile::BlockTile;
use crate::generators::cuda::mma_fragments::GemmOperand;
use crate::generators::cuda::shared_tile::GlobalTile;
use crate::generators::loop_range::bounds_check;
use crate::generators::point::VectorLanes;
use tg_ir::kernel::{Cores, TiledGemm};

const BUFFER_COUNT: u32 = 2;

pub struct OperandLoader<'a, 'k> {
    block: &'a BlockTile<'a, 'k>,
    config: &'a TiledGemm,
    operand: GemmOperand,
    /// Whether the operand is read in vectors along K.
    is_k_major: bool,
    /// The shape of the tile as it is read, with vectors along its rows.
    rows: u32,
    columns: u32,
    /// The thread's row in the first pass, and its first column in all of them.
    thread_row: KernelValue<'k>,
    thread_column: KernelValue<'k>,
    rows_per_pass: u32,
    /// For each pass, the vector that has been loaded and not yet stored.
    registers: Vec<KernelVariable<'k>>,
    first_buffer: Pointer<'k>,
}

impl<'a, 'k> OperandLoader<'a, 'k> {
    pub fn new(block: &'a BlockTile<'a, 'k>, config: &'a TiledGemm, operand: GemmOperand) -> Self {
        let k = block.point.k;
        let element = if config.cores == Cores::Mma { ElementType::I16 } else { ElementType::F32 };
        let lanes = config.lanes[operand.index()];
        let is_k_major = config.along_depth[operand.index()];
        let [_, _, tile_k] = config.tile;
        let tile_side = config.tile[operand.index()];
        let (rows, columns) = if is_k_major { (tile_side, tile_k) } else { (tile_k, tile_side) };

        let vectors_per_row = columns / lanes;
        let rows_per_pass = config.threads() / vectors_per_row;
        let thread = k.thread_index();
        let thread_row = thread / vectors_per_row;
        let thread_column = thread % vectors_per_row * lanes;
        let zeros = k.constant(element.vector(lanes), 0);
        let registers = (0..rows.div_ceil(rows_per_pass)).map(|_| k.variable(zeros)).collect();

        let elements_before = match operand {
            GemmOperand::A => 0,
            GemmOperand::B => BUFFER_COUNT * buffer_elements(config, GemmOperand::A),
        };
        let first_buffer = k.scratch(0, element).at(elements_before);
        Self {
            block,
            config,
            operand,
            is_k_major,
            rows,
            columns,
            thread_row,
            thread_column,
            rows_per_pass,
            registers,
            first_buffer,
        }
    }

    /// The buffer that holds a tile of K.
    pub fn shared_tile(&self, k_tile: KernelValue<'k>) -> Pointer<'k> {
        self.first_buffer.at(k_tile % BUFFER_COUNT * buffer_elements(self.config, self.operand))
    }

    /// Whether the thread has a vector at all, if the tile has fewer vectors than the block has threads.
    fn has_vector(&self) -> Option<KernelValue<'k>> {
        (self.rows_per_pass > self.rows).then(|| self.thread_row.lt(self.rows))
    }

    /// Evaluates the thread's vectors of a tile of K, with zeros out of bounds.
    pub fn load_to_registers(&self, k_tile: KernelValue<'k>) {
        let k = k_tile.k;
        let [_, _, tile_k] = self.config.tile;
        let expr = self.block.side(self.operand).operand;
        let GlobalTile { rows, columns } = self.block.operand_tile(self.operand, k_tile * tile_k, self.is_k_major);
        for (pass, register) in (0u32..).zip(&self.registers) {
            let row = rows.start + self.thread_row + pass * self.rows_per_pass;
            let column = columns.start + self.thread_column;
            let guards = [
                self.has_vector(),
                bounds_check(rows.axis, row, self.rows),
                bounds_check(columns.axis, column, self.columns),
            ];
            let vector = k.compute_if(guards.into_iter().flatten(), k.constant(register.ty, 0), || {
                let lanes = VectorLanes::new(register.ty.lanes);
                let mut point = self.block.point.at(rows.axis, row).vector_at(columns.axis, column, lanes);
                if self.config.cores == Cores::Mma { point.storage_value(expr) } else { point.value(expr) }
            });
            register.set(vector);
        }
    }

    pub fn store_to_shared(&self, k_tile: KernelValue<'k>) {
        let (_, pitch) = self.config.shared_tile_shape(self.operand.index());
        let tile = self.shared_tile(k_tile);
        // SIMT cores read both operands along M or N, however they lie in global memory.
        let transposes = self.is_k_major != self.config.is_depth_minor(self.operand.index());
        k_tile.k.when_all(self.has_vector(), || {
            for (pass, register) in (0u32..).zip(&self.registers) {
                let pass_row = pass * self.rows_per_pass;
                if transposes {
                    let first = tile.at(self.thread_column * pitch + self.thread_row).at(pass_row);
                    for lane in 0..register.ty.lanes {
                        first.at(lane * pitch).store(register.get().lane(lane));
                    }
                } else {
                    tile.at(self.thread_row * pitch + self.thread_column).at(pass_row * pitch).store(register.get());
                }
            }
        });
    }
}

fn buffer_elements(config: &TiledGemm, operand: GemmOperand) -> u32 {
    let (rows, pitch) = config.shared_tile_shape(operand.index());
    rows * pitch
}
