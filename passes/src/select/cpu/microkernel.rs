//! The register tiles of a CPU's GEMM microkernel, and the cycles that they take.

use super::{AVX2_BYTES, AVX512_BYTES, CpuSelector, NEON_BYTES};
use crate::select::{Costed, cheapest};

/// The vector multiply-adds that a core starts in one cycle.
pub(super) const FMA_PIPES: f64 = 2.0;

/// The independent multiply-adds that keep two pipes of four stages busy.
const FMA_CHAINS: u64 = 8;

/// What a narrow tile of 64-byte vectors loses for each scalar that it loads, in multiply-adds. On Ice Lake, 12×32 runs
/// 15% slower than 8×48 and 6×64.
const AVX512_BROADCAST_COST: f64 = 0.3;

/// A tile with this many vectors in each row uses each scalar often enough not to lose that.
const VECTORS_THAT_HIDE_BROADCAST: u64 = 3;

/// The part of a result whose sums stay in registers.
#[derive(Clone, Copy)]
pub struct RegisterTileShape {
    pub rows: u64,
    pub columns: u64,
}

/// A register tile, with its width counted in registers.
struct TileShape {
    rows: u64,
    vectors: u64,
}

// The tiles of each instruction set, best first. Each leaves a register free, without which LLVM spills a sum.
const NEON_TILES: &[TileShape] = &[
    TileShape { rows: 5, vectors: 4 },
    TileShape { rows: 6, vectors: 3 },
    TileShape { rows: 8, vectors: 2 },
    TileShape { rows: 8, vectors: 1 },
];
const AVX2_TILES: &[TileShape] =
    &[TileShape { rows: 6, vectors: 2 }, TileShape { rows: 5, vectors: 2 }, TileShape { rows: 8, vectors: 1 }];
const AVX512_TILES: &[TileShape] = &[
    TileShape { rows: 8, vectors: 3 },
    TileShape { rows: 6, vectors: 4 },
    TileShape { rows: 7, vectors: 3 },
    TileShape { rows: 12, vectors: 2 },
    TileShape { rows: 8, vectors: 2 },
    TileShape { rows: 8, vectors: 1 },
];

impl CpuSelector {
    /// The register tile for a result of `m` by `n`. A prepacked weight fixes its `width`.
    pub fn best_register_tile(&self, m: u64, n: u64, width: Option<u64>) -> RegisterTileShape {
        let shapes = match self.vector_bytes {
            NEON_BYTES => NEON_TILES,
            AVX2_BYTES => AVX2_TILES,
            _ => AVX512_TILES,
        };
        let lanes = u64::from(self.lanes());
        let tiles =
            shapes.iter().map(|shape| RegisterTileShape { rows: shape.rows.min(m), columns: shape.vectors * lanes });
        let allowed = tiles.filter(|tile| width.is_none_or(|width| width == tile.columns));
        let costed = allowed.map(|tile| {
            // Each step is charged one instruction more than its multiply-adds, which favours the larger tiles.
            let accumulators = tile.rows * tile.columns / lanes;
            let overhead = 1.0 + 1.0 / accumulators as f64;
            Costed { choice: tile, cost: self.cycles_per_depth_step(tile, m, n) * overhead }
        });
        cheapest(costed).expect("weights are prepacked to the width of some tile").choice
    }

    /// The cycles that one step of the depth takes over `rows` by `columns` of the result. The last tile may have fewer
    /// rows, but is always of full width.
    pub(super) fn cycles_per_depth_step(&self, tile: RegisterTileShape, rows: u64, columns: u64) -> f64 {
        let vectors = tile.columns / u64::from(self.lanes());
        let full_tiles = (rows / tile.rows) as f64 * self.issue_slots(tile.rows, vectors);
        let last_tile = self.issue_slots(rows % tile.rows, vectors);
        (full_tiles + last_tile) * columns.div_ceil(tile.columns) as f64 / FMA_PIPES
    }

    /// The multiply-adds that could start while one tile does one step of the depth. It is bound by its own
    /// multiply-adds, by its loads or by latency.
    fn issue_slots(&self, rows: u64, vectors: u64) -> f64 {
        if rows == 0 {
            return 0.0;
        }
        let multiply_adds = rows * vectors;
        let loads = rows + vectors;
        let waits_for_broadcasts = self.vector_bytes == AVX512_BYTES && vectors < VECTORS_THAT_HIDE_BROADCAST;
        let broadcast_cost = if waits_for_broadcasts { AVX512_BROADCAST_COST } else { 0.0 };
        multiply_adds.max(loads).max(FMA_CHAINS) as f64 + broadcast_cost * rows as f64
    }
}
