//! The tiles of a GPU's flash attention.
//!
//! In the forward pass the **rows** are queries and the **terms** are keys. The gradients of keys and values have them
//! the other way round. A **band** is the 16 rows of one tensor-core fragment.

use super::{AMPERE, GpuSelector, HOPPER, MAX_F32_LANES, MAX_LANES, operand_lanes};
use tg_ir::kernel::{AttentionLoops, Cores, CudaFlashAttention, Nest, SWIZZLE_BYTES, WARP_SIZE};

/// The registers that a thread's sums and scores may take. The others hold operands, addresses and weights.
const MAX_ACCUMULATOR_REGISTERS: u64 = 192;

/// The most columns of the result that one block computes. A wider head is cut evenly.
const MAX_TILE_COLUMNS: u64 = 128;

/// What a tile's terms and columns are multiples of, on tensor cores and under SIMT.
const TENSOR_CORE_TILE_UNIT: u32 = 16;
const SIMT_TILE_UNIT: u32 = 8;

/// A thread holds the result in pairs of neighbouring columns, so it stores no more at a time.
const RESULT_LANES: u32 = 2;

/// A block of up to this many rows is small. It may shrink to suit any nest, and is never too large to go round.
const SMALL_BLOCK_ROWS: u32 = 64;

/// A multiprocessor needs two warps for each of its four schedulers, so that one can multiply while the other does its
/// softmax.
const MIN_RESIDENT_WARPS: u64 = 8;

/// The shape of a block, before it is fitted to a nest.
struct FlashShape {
    cores: Cores,
    warps: u32,
    bands_per_warp: u32,
    terms: u64,
}

/// From the likeliest to be best.
const SHAPES: &[FlashShape] = &[
    FlashShape { cores: Cores::Wgmma, warps: 8, bands_per_warp: 1, terms: 128 },
    FlashShape { cores: Cores::Wgmma, warps: 8, bands_per_warp: 1, terms: 64 },
    FlashShape { cores: Cores::Wgmma, warps: 8, bands_per_warp: 1, terms: 32 },
    FlashShape { cores: Cores::Wgmma, warps: 4, bands_per_warp: 1, terms: 64 },
    FlashShape { cores: Cores::Wgmma, warps: 4, bands_per_warp: 1, terms: 32 },
    FlashShape { cores: Cores::Mma, warps: 4, bands_per_warp: 2, terms: 96 },
    FlashShape { cores: Cores::Mma, warps: 4, bands_per_warp: 2, terms: 64 },
    FlashShape { cores: Cores::Mma, warps: 8, bands_per_warp: 2, terms: 64 },
    FlashShape { cores: Cores::Mma, warps: 8, bands_per_warp: 1, terms: 64 },
    FlashShape { cores: Cores::Mma, warps: 8, bands_per_warp: 1, terms: 32 },
    FlashShape { cores: Cores::Mma, warps: 4, bands_per_warp: 1, terms: 64 },
    FlashShape { cores: Cores::Mma, warps: 4, bands_per_warp: 1, terms: 32 },
    FlashShape { cores: Cores::Mma, warps: 4, bands_per_warp: 1, terms: 16 },
    FlashShape { cores: Cores::Simt, warps: 4, bands_per_warp: 1, terms: 16 },
];

impl FlashShape {
    fn rows_per_warp(&self) -> u32 {
        self.bands_per_warp * CudaFlashAttention::BAND_ROWS
    }

    /// The registers of each thread that hold the sums of the outputs, and a tile of each score.
    fn accumulator_registers(&self, attention: &AttentionLoops, columns: u64) -> u64 {
        let per_row = attention.outputs.len() as u64 * columns + attention.scores.len() as u64 * self.terms;
        u64::from(self.rows_per_warp()) * per_row / u64::from(WARP_SIZE)
    }

    /// Whether the shape may be shrunk to fit a nest. The others are taken only with all their warps, or not at all.
    fn may_shrink(&self) -> bool {
        self.cores != Cores::Wgmma && self.warps * self.rows_per_warp() <= SMALL_BLOCK_ROWS
    }
}

impl GpuSelector {
    /// The distinct schedules for attention, from the one that is expected to be fastest.
    pub(super) fn flash_attentions(&self, nest: &Nest, attention: &AttentionLoops) -> Vec<CudaFlashAttention> {
        let [_, row_operand, _] = attention.scores[0];
        let cores = self.cores_for(nest, row_operand);
        let unit = if cores == Cores::Simt { SIMT_TILE_UNIT } else { TENSOR_CORE_TILE_UNIT };
        let lanes = attention_lanes(nest, attention, cores);
        let stages = if self.can_prefetch_terms(nest, attention) { 2 } else { 1 };

        let width = attention.columns.extent();
        let columns = width.div_ceil(width.div_ceil(MAX_TILE_COLUMNS)).next_multiple_of(unit.into());
        // WGMMA reads the values from shared memory in whole swizzled lines.
        let line_elements = SWIZZLE_BYTES / Cores::Wgmma.element_bytes();
        let has_wgmma =
            cores == Cores::Mma && self.capability == HOPPER && columns.is_multiple_of(line_elements.into());

        let mut candidates = Vec::new();
        for shape in SHAPES {
            let is_available = shape.cores == cores || (shape.cores == Cores::Wgmma && has_wgmma);
            if !is_available || shape.accumulator_registers(attention, columns) > MAX_ACCUMULATOR_REGISTERS {
                continue;
            }
            let warps_with_rows = attention.rows.extent().div_ceil(shape.rows_per_warp().into());
            let flash = CudaFlashAttention {
                cores: shape.cores,
                warps: warps_with_rows.min(shape.warps.into()) as u32,
                bands: shape.bands_per_warp,
                reduced: shape.terms.min(attention.reduced.extent().next_power_of_two()).max(unit.into()) as u32,
                columns: columns as u32,
                stages,
                lanes,
            };
            let fits_as_it_is = flash.warps == shape.warps && self.fits_shared_memory(flash.shared_bytes(attention));
            if fits_as_it_is || shape.may_shrink() {
                let flash = self.shrink_to_fit(flash, attention, unit);
                if !candidates.contains(&flash) {
                    candidates.push(flash);
                }
            }
        }
        candidates
            .sort_by_key(|flash| (self.has_too_few_blocks(flash, attention), self.has_low_occupancy(flash, attention)));
        candidates
    }

    /// Whether `cp.async` can bring the next terms and values while the present ones are used.
    fn can_prefetch_terms(&self, nest: &Nest, attention: &AttentionLoops) -> bool {
        self.capability >= AMPERE
            && attention.scores.iter().all(|&[_, _, terms]| nest.cp_async_address(terms, &attention.inner).is_some())
            && attention.outputs.iter().all(|output| nest.cp_async_address(output.values, &attention.columns).is_some())
    }

    /// Blocks of more rows read the terms less often, but there must be enough of them to go round.
    fn has_too_few_blocks(&self, flash: &CudaFlashAttention, attention: &AttentionLoops) -> bool {
        flash.rows() > SMALL_BLOCK_ROWS && flash.block_grid(attention).iter().product::<u64>() < self.multiprocessors
    }

    fn has_low_occupancy(&self, flash: &CudaFlashAttention, attention: &AttentionLoops) -> bool {
        let resident_blocks = self.shared_bytes / u64::from(flash.shared_bytes(attention));
        u64::from(flash.warps) * resident_blocks < MIN_RESIDENT_WARPS
    }

    /// Gives up one thing after another until the schedule fits in shared memory, or nothing is left to give up.
    fn shrink_to_fit(
        &self,
        mut flash: CudaFlashAttention,
        attention: &AttentionLoops,
        unit: u32,
    ) -> CudaFlashAttention {
        while !self.fits_shared_memory(flash.shared_bytes(attention)) {
            if flash.reduced > 2 * unit {
                flash.reduced /= 2;
            } else if flash.stages > 1 {
                flash.stages = 1;
            } else if flash.warps > 1 {
                flash.warps /= 2;
            } else if flash.reduced > unit {
                flash.reduced /= 2;
            } else if flash.columns > unit {
                flash.columns = (flash.columns / 2).next_multiple_of(unit);
            } else {
                break;
            }
        }
        flash
    }
}

/// The value of [`CudaFlashAttention::lanes`].
fn attention_lanes(nest: &Nest, attention: &AttentionLoops, cores: Cores) -> [u32; 3] {
    let max_lanes = if cores == Cores::Simt { MAX_F32_LANES } else { MAX_LANES as u32 };
    let mut inner_lanes = max_lanes;
    for &[_, rows, terms] in &attention.scores {
        inner_lanes = inner_lanes.min(operand_lanes(nest, rows, &attention.inner));
        inner_lanes = inner_lanes.min(operand_lanes(nest, terms, &attention.inner));
    }
    let mut value_lanes = max_lanes;
    for output in &attention.outputs {
        value_lanes = value_lanes.min(operand_lanes(nest, output.values, &attention.columns));
    }
    let result_lanes = if attention.columns.extent().is_multiple_of(RESULT_LANES.into()) { RESULT_LANES } else { 1 };
    [inner_lanes, value_lanes, result_lanes]
}
