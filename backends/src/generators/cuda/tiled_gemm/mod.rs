//! The GPU GEMM for any operands, double-buffered through registers: a block's threads evaluate the next tiles of A and
//! B while they multiply the current ones from shared memory.
//!
//! It serves the operands that `cp.async` cannot copy, and f32 and older GPUs, which use SIMT multiply-adds.

mod operand_loader;
mod warp_tile;

use super::block_tile::BlockTile;
use super::mma_fragments::GemmOperand;
use crate::builder::ElementType;
use crate::generators::point::NestPoint;
use operand_loader::OperandLoader;
use tg_ir::kernel::{MatmulLoops, TiledGemm};
use warp_tile::WarpTile;

pub fn generate(origin: &NestPoint, matmul: &MatmulLoops, config: &TiledGemm) {
    let [tile_m, tile_n, _] = config.tile;
    BlockTile::run(origin, matmul, tile_m, tile_n, |block| {
        let warp_tile = main_loop(block, config);
        epilogue(block, config, &warp_tile);
    });
}

fn main_loop<'a, 'k>(block: &BlockTile<'_, 'k>, config: &'a TiledGemm) -> WarpTile<'a, 'k> {
    let k = block.point.k;
    let [_, _, tile_k] = config.tile;
    let (first, k_tiles) = block.k_tiles(tile_k);
    let a = OperandLoader::new(block, config, GemmOperand::A);
    let b = OperandLoader::new(block, config, GemmOperand::B);
    let warp_tile = WarpTile::zeros(k, config, block.point.dtype(block.side(GemmOperand::A).operand));

    a.load_to_registers(first);
    b.load_to_registers(first);
    a.store_to_shared(first);
    b.store_to_shared(first);
    k.barrier();
    k.for_each(k_tiles, |done| {
        let k_tile = first + done;
        let next = k_tile + 1;
        let has_next = (done + 1).lt(k_tiles);
        k.when(has_next, || {
            a.load_to_registers(next);
            b.load_to_registers(next);
        });
        warp_tile.multiply(a.shared_tile(k_tile), b.shared_tile(k_tile));
        k.when(has_next, || {
            a.store_to_shared(next);
            b.store_to_shared(next);
        });
        k.barrier();
    });
    warp_tile
}

/// The accumulators pass through shared memory a slab of rows at a time, so that global accesses coalesce.
fn epilogue<'k>(block: &BlockTile<'_, 'k>, config: &TiledGemm, warp_tile: &WarpTile<'_, 'k>) {
    let k = block.point.k;
    let [tile_m, _, _] = config.tile;
    let [_, _, result_lanes] = config.lanes;
    let slab = k.scratch(0, ElementType::F32);
    k.for_range(0, tile_m, TiledGemm::EPILOGUE_ROWS.into(), |first_row| {
        warp_tile.store_slab(first_row, slab);
        k.barrier();
        block.epilogue(slab, first_row, TiledGemm::EPILOGUE_ROWS, result_lanes, config.threads());
        k.barrier();
    });
}
