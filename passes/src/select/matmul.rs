//! The tiles of a GPU's matmul.

use super::access::Accesses;
use super::cuda::{Gpu, lanes};
use tg_ir::kernel::{Cores, CudaSchedule, MatmulLoops, MultistageGemm, Nest, TiledGemm, WARP_SIZE};
use tg_ir::types::DType;

/// The tiles of a pipelined matmul, each with the warps along its sides.
const TILES: [([u32; 2], [u32; 2]); 8] = [
    ([128, 256], [2, 4]),
    ([256, 128], [4, 2]),
    ([128, 128], [2, 4]),
    ([128, 64], [2, 2]),
    ([64, 128], [2, 2]),
    ([64, 64], [2, 2]),
    ([32, 64], [1, 4]),
    ([16, 64], [1, 4]),
];

/// What fetching one element of a tile's sides costs, in elements of its area.
const FETCH_COST: u64 = 40;

impl Gpu {
    /// Whether the operands are of a type that a pipelined matmul takes.
    pub fn pipelines(&self, nest: &Nest, product: &MatmulLoops) -> bool {
        self.capability >= 80 && (self.tf32 || nest.exprs[product.sides[0].operand.index()].dtype != DType::F32)
    }

    /// The schedules for a matmul, likeliest first.
    pub fn matmuls(&self, nest: &Nest, accesses: &Accesses, product: &MatmulLoops, swapped: bool) -> Vec<CudaSchedule> {
        let mut pipelined = self.pipelined(nest, product, swapped);
        // A multiprocessor takes as long for a tile that is partly empty, and the last wave as long as a full one.
        pipelined.sort_by_key(|config| {
            let [rows, columns] = config.tile.map(u64::from);
            let waves = (product.blocks(rows, columns) * u64::from(nest.copies)).div_ceil(self.multiprocessors);
            let slowness = if config.cores == Cores::Wgmma { 2 } else { 3 };
            waves.saturating_mul(slowness * rows * columns / 2 + FETCH_COST * (rows + columns))
        });
        if !pipelined.is_empty() {
            return pipelined.into_iter().map(CudaSchedule::MultistageGemm).collect();
        }
        let [m, n, _] = product.extents();
        // Large tiles load the least, but there must be enough of them to go round.
        let mut sizes = vec![[m, n].map(|extent| extent.next_power_of_two().clamp(32, 128) as u32)];
        while let Some(&(mut sides)) = sizes.last().filter(|sides| sides[0] * sides[1] > 2048) {
            sides[usize::from(sides[1] > sides[0])] /= 2;
            sizes.push(sides);
        }
        let fills = |sides: &[u32; 2]| product.blocks(sides[0].into(), sides[1].into()) >= self.multiprocessors;
        let best = sizes.iter().position(fills).unwrap_or(sizes.len() - 1);
        sizes.swap(0, best);
        sizes
            .into_iter()
            .map(|sides| CudaSchedule::TiledGemm(self.tiled(nest, accesses, product, swapped, sides)))
            .collect()
    }

    fn pipelined(&self, nest: &Nest, product: &MatmulLoops, swapped: bool) -> Vec<MultistageGemm> {
        let copies = [0, 1].map(|operand| nest.copied_along_depth(product, operand));
        let ([Some(first), Some(second)], true) = (copies, self.pipelines(nest, product)) else { return vec![] };
        let element_bytes = nest.exprs[product.sides[0].operand.index()].dtype.size() as u32;
        let (along_depth, mut all) = ([first, second], Vec::new());
        let lanes = lanes(nest, &nest.epilogue_addresses(product), &product.sides[1].axis);
        for (tile, warps) in TILES {
            let by_warps = MultistageGemm {
                swapped,
                cores: Cores::Mma,
                element_bytes,
                tile,
                warps,
                stages: 3,
                along_depth,
                lanes,
            };
            let by_groups = MultistageGemm { cores: Cores::Wgmma, warps: [tile[0] / 16, 1], ..by_warps };
            let has_groups = self.capability == 90 && element_bytes == 2 && (64..=128).contains(&tile[0]);
            let config =
                if has_groups && by_groups.tensor_maps(nest, product).is_some() { by_groups } else { by_warps };
            let is_whole = (0..2).all(|operand| along_depth[operand] || tile[operand] >= config.depth());
            // A long ring hides more latency, and a short one may leave room for a second block.
            let counts = if (24 << 10..=32 << 10).contains(&config.stage_bytes()) { [3, 4] } else { [4, 3] };
            let fits = |config: &MultistageGemm| is_whole && u64::from(config.shared_bytes()) <= self.shared_bytes;
            all.extend(counts.map(|stages| MultistageGemm { stages, ..config }).into_iter().filter(fits));
        }
        all
    }

    fn tiled(
        &self,
        nest: &Nest,
        accesses: &Accesses,
        product: &MatmulLoops,
        swapped: bool,
        sides: [u32; 2],
    ) -> TiledGemm {
        let cores = self.cores(nest, product.sides[0].operand);
        let warps = [if sides[0] == 32 { 1 } else { 2 }, if sides[1] == 128 { 4 } else { 2 }];
        let reads = [0, 1].map(|operand| {
            let side = &product.sides[operand];
            let [depth, own] =
                [&product.depth, &side.axis].map(|axis| accesses.operand_cost(side.operand, axis, WARP_SIZE));
            let axis = if depth < own { &product.depth } else { &side.axis };
            let lanes = lanes(nest, &nest.loads(&nest.needed(&[side.operand], |_| false)), axis);
            (depth < own, if cores == Cores::Mma { lanes } else { lanes.min(4) })
        });
        let epilogue = nest.epilogue_addresses(product);
        TiledGemm {
            swapped,
            cores,
            tile: [sides[0], sides[1], if cores == Cores::Mma { 32 } else { 16 }],
            warps,
            along_depth: reads.map(|read| read.0),
            lanes: [reads[0].1, reads[1].1, lanes(nest, &epilogue, &product.sides[1].axis)],
        }
    }
}
