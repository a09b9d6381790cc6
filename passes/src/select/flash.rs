//! The tiles of a GPU's attention.

use super::cuda::{Gpu, lanes};
use tg_ir::ids::ExprId;
use tg_ir::kernel::{AttentionLoops, Cores, CudaFlashAttention, Nest, SWIZZLE_BYTES};

/// The registers that a thread's sums and scores may take. The others hold operands, addresses and weights.
const MOST_SUMS: u64 = 192;

impl Gpu {
    /// The schedules for attention, likeliest first.
    pub fn flashes(&self, nest: &Nest, chain: &AttentionLoops) -> Vec<CudaFlashAttention> {
        let cores = self.cores(nest, chain.scores[0][1]);
        let (unit, most_lanes) = if cores == Cores::Simt { (8, 4) } else { (16, 8) };
        let lanes_of = |operands: Vec<ExprId>, axis| {
            let of_one = |&operand: &ExprId| lanes(nest, &nest.loads(&nest.needed(&[operand], |_| false)), axis);
            operands.iter().map(of_one).fold(most_lanes, u32::min)
        };
        let lanes = [
            lanes_of(chain.scores.iter().flat_map(|score| [score[1], score[2]]).collect(), &chain.inner),
            lanes_of(chain.outputs.iter().map(|output| output.values).collect(), &chain.columns),
            if chain.columns.extent().is_multiple_of(2) { 2 } else { 1 },
        ];
        let is_async = self.capability >= 80
            && chain.scores.iter().all(|score| nest.copyable(score[2], &chain.inner).is_some())
            && chain.outputs.iter().all(|output| nest.copyable(output.values, &chain.columns).is_some());
        let (rows, width) = (chain.rows.extent(), chain.columns.extent());
        let columns = width.div_ceil(width.div_ceil(128)).next_multiple_of(unit);
        let groups = cores == Cores::Mma && self.capability == 90 && columns.is_multiple_of((SWIZZLE_BYTES / 2).into());
        // The cores, the warps, each warp's bands and the terms.
        let shapes: &[(Cores, u32, u32, u64)] = &[
            (Cores::Wgmma, 8, 1, 128),
            (Cores::Wgmma, 8, 1, 64),
            (Cores::Wgmma, 8, 1, 32),
            (Cores::Wgmma, 4, 1, 64),
            (Cores::Wgmma, 4, 1, 32),
            (Cores::Mma, 4, 2, 96),
            (Cores::Mma, 4, 2, 64),
            (Cores::Mma, 8, 2, 64),
            (Cores::Mma, 8, 1, 64),
            (Cores::Mma, 8, 1, 32),
            (Cores::Mma, 4, 1, 64),
            (Cores::Mma, 4, 1, 32),
            (Cores::Mma, 4, 1, 16),
            (Cores::Simt, 4, 1, 16),
        ];
        let mut all: Vec<CudaFlashAttention> = Vec::new();
        for &(own, warps, bands, terms) in
            shapes.iter().filter(|shape| shape.0 == cores || shape.0 == Cores::Wgmma && groups)
        {
            let sums =
                u64::from(bands) * (chain.outputs.len() as u64 * columns + chain.scores.len() as u64 * terms) / 2;
            let needed = rows.div_ceil((CudaFlashAttention::BAND * bands).into()).min(warps.into()) as u32;
            let is_large = own == Cores::Wgmma || warps * bands > 4;
            let (terms, columns) =
                (terms.min(chain.terms.extent().next_power_of_two()).max(unit) as u32, columns as u32);
            let stages = 1 + u32::from(is_async);
            let flash = CudaFlashAttention { cores: own, warps: needed, bands, terms, columns, stages, lanes };
            let fits = u64::from(flash.shared_bytes(chain)) <= self.shared_bytes;
            if sums <= MOST_SUMS && (!is_large || needed == warps && fits) {
                all.extend(Some(self.shrunk(flash, chain, unit as u32)).filter(|flash| !all.contains(flash)));
            }
        }
        // Blocks of more rows read the terms less often, but there must be enough of them to go round. And a multiprocessor
        // needs two warps for each scheduler, so that one can multiply while the other weighs.
        all.sort_by_key(|flash| {
            let is_scarce = flash.rows() > 64 && flash.digits(chain).iter().product::<u64>() < self.multiprocessors;
            (is_scarce, u64::from(flash.warps) * (self.shared_bytes / u64::from(flash.shared_bytes(chain))) < 8)
        });
        all
    }

    /// A schedule that fits in shared memory.
    fn shrunk(&self, mut flash: CudaFlashAttention, chain: &AttentionLoops, unit: u32) -> CudaFlashAttention {
        while u64::from(flash.shared_bytes(chain)) > self.shared_bytes {
            if flash.terms > 2 * unit {
                flash.terms /= 2;
            } else if flash.stages > 1 {
                flash.stages = 1;
            } else if flash.warps > 1 {
                flash.warps /= 2;
            } else if flash.terms > unit {
                flash.terms /= 2;
            } else if flash.columns > unit {
                flash.columns = (flash.columns / 2).next_multiple_of(unit);
            } else {
                break;
            }
        }
        flash
    }
}
