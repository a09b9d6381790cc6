//! Where the packed GEMM finds its operands: in place in their buffers, prepacked at load time, or packed into scratch.

use crate::builder::{ElementType, KernelValue, MemorySpace, Pointer};
use crate::generators::cpu::packing::BlockToPack;
use crate::generators::loop_range::LoopRange;
use crate::generators::point::NestPoint;
use crate::maths;
use tg_ir::kernel::{Address, MatmulLoops, MatmulSide, OperandPacking, PackedGemm};
use tg_ir::types::DType;

/// The sizes of the register tile, which BLIS calls MR and NR, and of a cache block, which it calls MC, NC and KC.
#[derive(Clone, Copy)]
pub struct GemmBlocking {
    pub tile_m: u64,
    pub tile_n: u64,
    pub block_m: u64,
    pub block_n: u64,
    pub block_k: u64,
}

impl GemmBlocking {
    pub fn of(config: &PackedGemm) -> Self {
        let [tile_m, tile_n] = config.tile;
        let [block_m, block_n, block_k] = config.block;
        Self { tile_m, tile_n, block_m, block_n, block_k }
    }
}

/// The rows of A that one register tile uses. Each is contiguous along K.
pub enum ARows<'k> {
    Strided {
        first: Pointer<'k>,
        pitch: i64,
    },
    /// A pointer for each row, as in an indirect convolution.
    Indirect(Vec<Pointer<'k>>),
}

impl<'k> ARows<'k> {
    /// The same rows, from a step of K on.
    pub fn at_step(&self, step: KernelValue<'k>) -> Self {
        match self {
            Self::Strided { first, pitch } => Self::Strided { first: first.at(step).opaque(), pitch: *pitch },
            Self::Indirect(rows) => Self::Indirect(rows.iter().map(|row| row.at(step)).collect()),
        }
    }

    pub fn load(&self, row: u64, step: u64) -> KernelValue<'k> {
        match self {
            Self::Strided { first, pitch } => first.at(row as i64 * pitch + step as i64).load(1),
            Self::Indirect(rows) => rows[row as usize].at(step).load(1),
        }
    }
}

/// A panel of B: one tile's columns for each step of K, with no gaps.
#[derive(Clone, Copy)]
pub struct BPanel<'k> {
    pub pointer: Pointer<'k>,
    pub dtype: DType,
}

impl<'k> BPanel<'k> {
    pub fn at(self, offset: KernelValue<'k>) -> Self {
        Self { pointer: self.pointer.at(offset), ..self }
    }

    /// Loads a vector, and widens it to f32.
    pub fn load(self, offset: u64, lanes: u32) -> KernelValue<'k> {
        maths::widen(self.pointer.at(offset).load(lanes), self.dtype)
    }
}

pub struct PackedOperands<'a, 'k> {
    /// It has a position in the batch.
    pub point: NestPoint<'k>,
    pub batch: KernelValue<'k>,
    pub matmul: &'a MatmulLoops,
    pub config: &'a PackedGemm,
    pub blocking: GemmBlocking,
    /// Scratch for A's block, by rows; or, if A is read in place, for the zeros that stand for a masked row.
    pub packed_a: Pointer<'k>,
    /// Scratch for one panel of B.
    pub packed_b: Pointer<'k>,
}

impl<'k> PackedOperands<'_, 'k> {
    pub fn a(&self) -> &MatmulSide {
        &self.matmul.sides[0]
    }

    pub fn b(&self) -> &MatmulSide {
        &self.matmul.sides[1]
    }

    fn a_packing(&self) -> OperandPacking {
        self.config.packing[0]
    }

    pub fn b_packing(&self) -> OperandPacking {
        self.config.packing[1]
    }

    fn address_of(&self, side: &MatmulSide) -> &'k Address {
        self.point.nest.matrix_load(side.operand).expect("what is not packed is a load")
    }

    /// Gets a block of A ready for [`Self::a_rows`].
    pub fn prepare_a(&self, rows: LoopRange<'_, 'k>, depth: LoopRange<'_, 'k>) {
        let lanes = self.config.lanes;
        let block = BlockToPack { point: &self.point, expr: self.a().operand, rows, columns: depth, lanes };
        match self.a_packing() {
            OperandPacking::InPlace => {
                if self.address_of(self.a()).mask.is_some() {
                    self.packed_a.fill(self.config.pitch(), lanes, 0.0);
                }
            }
            OperandPacking::AlongDepth if self.matmul.depth_range.is_some() => {
                block.pack_row_by_row(self.packed_a, self.config.pitch());
            }
            OperandPacking::AlongDepth => block.pack(self.packed_a, self.config.pitch()),
            OperandPacking::AlongSide | OperandPacking::Widened => {
                block.pack_transposing(self.packed_a, self.config.pitch());
            }
        }
    }

    /// Where `row_count` rows of the block of `rows` by `depth` are, from some offsets in it on.
    pub fn a_rows(
        &self,
        rows: LoopRange<'_, 'k>,
        row_offset: KernelValue<'k>,
        row_count: u64,
        depth: LoopRange<'_, 'k>,
        step_offset: KernelValue<'k>,
    ) -> ARows<'k> {
        if self.a_packing() != OperandPacking::InPlace {
            let pitch = self.config.pitch();
            return ARows::Strided { first: self.packed_a.at(row_offset * pitch + step_offset), pitch: pitch as i64 };
        }
        let address = self.address_of(self.a());
        let row_pointer = |row: u64| {
            let row_point = self.point.at(rows.axis, rows.start + row_offset + row);
            self.row_in_place(row_point.at(depth.axis, depth.start + step_offset), address)
        };
        match rows.axis.runs(&address.at)[..] {
            [run] if address.mask.is_none() => ARows::Strided { first: row_pointer(0), pitch: run.stride },
            _ => ARows::Indirect((0..row_count).map(row_pointer).collect()),
        }
    }

    /// A row that padding masks reads zeros instead, which makes a convolution an implicit GEMM.
    fn row_in_place(&self, mut point: NestPoint<'k>, address: &Address) -> Pointer<'k> {
        let row = point.pointer_to(address);
        let zeros = self.packed_a.address().bitcast(ElementType::Pointer(MemorySpace::Global));
        match address.mask {
            Some(mask) => Pointer::new(point.value(mask).select(row.address(), zeros), ElementType::F32),
            None => row,
        }
    }

    /// The panel of a prepacked B that starts at `column`, from a step of K on.
    pub fn prepacked_panel(&self, step: KernelValue<'k>, column: KernelValue<'k>) -> BPanel<'k> {
        let [_, column_count, depth] = self.matmul.extents();
        let tile_n = self.blocking.tile_n;
        let buffer = self.address_of(self.b()).buffer;
        let dtype = self.point.nest.buffers[buffer].dtype;
        let panels = Pointer::new(self.point.context.buffers[buffer], ElementType::for_storage(dtype));
        let columns_before = self.batch * column_count.next_multiple_of(tile_n) + column;
        BPanel { pointer: panels.at(columns_before * depth + step * tile_n), dtype }
    }

    /// Finds a panel of B, or packs it into scratch.
    pub fn prepare_b(&self, depth: LoopRange<'_, 'k>, columns: LoopRange<'_, 'k>) -> BPanel<'k> {
        match self.b_packing() {
            OperandPacking::InPlace => return self.prepacked_panel(depth.start, columns.start),
            OperandPacking::Widened => self.widen_panel(self.prepacked_panel(depth.start, columns.start), depth.count),
            OperandPacking::AlongDepth | OperandPacking::AlongSide => self.pack_panel(depth, columns),
        }
        BPanel { pointer: self.packed_b, dtype: DType::F32 }
    }

    fn widen_panel(&self, prepacked: BPanel<'k>, step_count: KernelValue<'k>) {
        let tile_n = self.blocking.tile_n;
        let lanes = self.config.lanes;
        self.point.k.for_range(0, step_count * tile_n, tile_n, |row_start| {
            for column in (0..tile_n).step_by(lanes as usize) {
                self.packed_b.at(row_start).at(column).store(prepacked.at(row_start).load(column, lanes));
            }
        });
    }

    fn pack_panel(&self, depth: LoopRange<'_, 'k>, columns: LoopRange<'_, 'k>) {
        let GemmBlocking { tile_n, block_k, .. } = self.blocking;
        let lanes = self.config.lanes;
        if !columns.axis.extent().is_multiple_of(tile_n) {
            // The columns past the end are never used, but what was in scratch could be slow to multiply.
            self.point.k.when(columns.count.lt(tile_n), || self.packed_b.fill(tile_n * block_k, lanes, 0.0));
        }
        let block = BlockToPack { point: &self.point, expr: self.b().operand, rows: depth, columns, lanes };
        if self.b_packing() == OperandPacking::AlongDepth {
            block.pack_transposing(self.packed_b, tile_n);
        } else {
            block.pack(self.packed_b, tile_n);
        }
    }
}
