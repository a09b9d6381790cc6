//! Software prefetch from inside the micro-kernel: of B's next panel, and of what the next tile's epilogue touches.
//!
//! A burst of prefetches would stall the core, so a tile asks for a few cache lines in each **interval** of its steps.

use super::operands::{GemmBlocking, PackedOperands};
use crate::builder::KernelValue;
use crate::generators::loop_range::LoopRange;
use tg_ir::kernel::{Address, CACHE_LINE_BYTES, FusedLoop, Nest, OperandPacking};

/// The steps of K in one interval.
pub const PREFETCH_INTERVAL: u64 = 16;

/// The consecutive cache lines that are prefetched together, as one chunk.
const LINES_PER_CHUNK: u64 = 4;

/// More chunks than these in an interval would only wait for one another.
const MAX_CHUNKS_PER_INTERVAL: u64 = 16;

/// Where a panel of B starts.
#[derive(Clone, Copy)]
pub struct PanelOrigin<'k> {
    pub step: KernelValue<'k>,
    pub column: KernelValue<'k>,
}

/// Where a tile of C starts.
#[derive(Clone, Copy)]
pub struct TileOrigin<'k> {
    pub row: KernelValue<'k>,
    pub column: KernelValue<'k>,
}

/// What one register tile prefetches.
pub struct Prefetcher<'a, 'k> {
    pub operands: &'a PackedOperands<'a, 'k>,
    /// The tile's block of K.
    pub depth: LoopRange<'a, 'k>,
    /// The tile's first row, counted from its block's.
    pub row_offset: KernelValue<'k>,
    pub next_panel: PanelOrigin<'k>,
    pub next_tile: TileOrigin<'k>,
}

/// One of the intervals among which a panel is shared out: those of all tiles of a block.
#[derive(Clone, Copy)]
struct PrefetchSlot<'k> {
    tile: KernelValue<'k>,
    interval: KernelValue<'k>,
}

/// One dimension of a panel of B.
struct PanelDimension<'a, 'k> {
    axis: &'a FusedLoop,
    start: KernelValue<'k>,
    size: u64,
}

impl<'k> Prefetcher<'_, 'k> {
    /// Issues the prefetches of one of the tile's intervals.
    pub fn prefetch(&self, interval: KernelValue<'k>) {
        let slot = PrefetchSlot { tile: self.row_offset / self.operands.blocking.tile_m, interval };
        match self.operands.b_packing() {
            OperandPacking::InPlace | OperandPacking::Widened => self.prefetch_prepacked_panel(slot),
            OperandPacking::AlongDepth | OperandPacking::AlongSide => self.prefetch_panel_loads(slot),
        }
        self.prefetch_epilogue(interval);
    }

    /// Calls `prefetch_chunk` with the index of each of a slot's share of `chunk_count` chunks. Those of one slot lie
    /// far apart, since memory serves several streams faster than one.
    fn for_share_of_chunks(&self, chunk_count: u64, slot: PrefetchSlot<'k>, prefetch_chunk: impl Fn(KernelValue<'k>)) {
        let GemmBlocking { tile_m, block_m, block_k, .. } = self.operands.blocking;
        let intervals_per_tile = block_k.div_ceil(PREFETCH_INTERVAL);
        let slot_count = block_m.div_ceil(tile_m) * intervals_per_tile;
        let streams = chunk_count.div_ceil(slot_count).min(MAX_CHUNKS_PER_INTERVAL);
        let chunks_per_stream = chunk_count.div_ceil(streams);
        // Where there are slots to spare, the chunks are spread over them.
        let slots_per_chunk = 1 << (slot_count / chunks_per_stream).max(1).ilog2();

        let slot_index = slot.tile * intervals_per_tile + slot.interval;
        let has_chunks = (slot_index % slots_per_chunk).eq(0) & (slot_index / slots_per_chunk).lt(chunks_per_stream);
        self.operands.point.k.when(has_chunks, || {
            for stream in 0..streams {
                prefetch_chunk(slot_index / slots_per_chunk + stream * chunks_per_stream);
            }
        });
    }

    fn prefetch_prepacked_panel(&self, slot: PrefetchSlot<'k>) {
        let GemmBlocking { tile_n, block_k, .. } = self.operands.blocking;
        let panel = self.operands.prepacked_panel(self.next_panel.step, self.next_panel.column);
        let line_elements = CACHE_LINE_BYTES / panel.dtype.size();
        let chunk_elements = LINES_PER_CHUNK * line_elements;
        self.for_share_of_chunks((block_k * tile_n).div_ceil(chunk_elements), slot, |chunk| {
            for line in 0..LINES_PER_CHUNK {
                panel.pointer.at(chunk * chunk_elements).at(line * line_elements).prefetch_l2();
            }
        });
    }

    /// Prefetches what packing the next panel will load.
    fn prefetch_panel_loads(&self, slot: PrefetchSlot<'k>) {
        let PackedOperands { point, matmul, blocking, .. } = self.operands;
        let nest = point.nest;
        let b = self.operands.b();
        let depth = PanelDimension { axis: &matmul.depth, start: self.next_panel.step, size: blocking.block_k };
        let columns = PanelDimension { axis: &b.axis, start: self.next_panel.column, size: blocking.tile_n };
        let is_read_along_depth = self.operands.b_packing() == OperandPacking::AlongDepth;
        let (strided, contiguous) = if is_read_along_depth { (columns, depth) } else { (depth, columns) };

        for load in nest.loads(&nest.needed(&[b.operand], |_| false)) {
            if !is_worth_prefetching(nest, load, strided.axis, contiguous.axis) {
                continue;
            }
            let line_elements = elements_per_cache_line(nest, load);
            let chunk_elements = contiguous.size.min(LINES_PER_CHUNK * line_elements);
            let chunks_per_row = contiguous.size.div_ceil(chunk_elements);
            self.for_share_of_chunks(strided.size * chunks_per_row, slot, |chunk| {
                let [row, chunk_in_row] = chunk.delinearize([strided.size, chunks_per_row]);
                let row_point = point.at(strided.axis, strided.start + row);
                let start =
                    row_point.at(contiguous.axis, contiguous.start + chunk_in_row * chunk_elements).pointer_to(load);
                for offset in (0..chunk_elements).step_by(line_elements as usize) {
                    start.at(offset).prefetch_l2();
                }
                // A row of the operand need not start at a cache line, so its end may be in one more.
                if chunks_per_row == 1 {
                    start.at(chunk_elements - 1).prefetch_l2();
                }
            });
        }
    }

    /// Prefetches an interval's share of what the next tile's epilogue loads and stores. There are too many rows for
    /// the hardware prefetcher to follow.
    fn prefetch_epilogue(&self, interval: KernelValue<'k>) {
        let PackedOperands { point, matmul, blocking, .. } = self.operands;
        let k = point.k;
        let nest = point.nest;
        let row_axis = &self.operands.a().axis;
        let column_axis = &self.operands.b().axis;
        let mut addresses = nest.epilogue_addresses(matmul);
        addresses.retain(|address| is_worth_prefetching(nest, address, row_axis, column_axis));

        let depth = self.depth.axis.extent();
        let intervals_per_tile = blocking.block_k.min(depth).div_ceil(PREFETCH_INTERVAL);
        let rows_per_interval = blocking.tile_m.div_ceil(intervals_per_tile);
        let is_last_depth_block = (self.depth.start + self.depth.count).eq(depth);
        let has_rows = interval.lt(blocking.tile_m.div_ceil(rows_per_interval));
        k.when(is_last_depth_block & has_rows, || {
            k.for_each(rows_per_interval, |row| {
                let row_point = point.at(row_axis, self.next_tile.row + interval * rows_per_interval + row);
                for address in addresses {
                    let line_elements = elements_per_cache_line(nest, address);
                    for offset in (0..blocking.tile_n).rev().step_by(line_elements as usize) {
                        row_point.at(column_axis, self.next_tile.column + offset).pointer_to(address).prefetch_l2();
                    }
                }
            });
        });
    }
}

/// Whether an access fills cache lines along one axis, and has other lines at each position of the other.
fn is_worth_prefetching(nest: &Nest, address: &Address, strided: &FusedLoop, contiguous: &FusedLoop) -> bool {
    let strided_run = strided.runs(&address.at)[0];
    let contiguous_run = contiguous.runs(&address.at)[0];
    let fills_lines = contiguous_run.stride == 1 && contiguous_run.extent >= elements_per_cache_line(nest, address);
    fills_lines && strided_run.stride != 0 && address.lookup.is_none()
}

fn elements_per_cache_line(nest: &Nest, address: &Address) -> u64 {
    CACHE_LINE_BYTES / nest.buffers[address.buffer].dtype.size()
}
