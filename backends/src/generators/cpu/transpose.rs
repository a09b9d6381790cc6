//! Transposes a square tile in vector registers.

use crate::builder::KernelValue;
use crate::generators::loop_range::LoopRange;

/// Reads a vector of `lanes` at each of as many offsets of `range`, from `first` on, and gives the transpose of that
/// tile. Offsets past the end repeat the last one.
pub fn load_transposed<'k>(
    range: LoopRange<'_, 'k>,
    first: KernelValue<'k>,
    lanes: u32,
    read: impl Fn(KernelValue<'k>) -> KernelValue<'k>,
) -> Vec<KernelValue<'k>> {
    let may_overhang = !range.axis.extent().is_multiple_of(lanes.into());
    let mut rows = Vec::new();
    for row in 0..lanes {
        let mut offset = first + row;
        if may_overhang {
            offset = offset.at_most(range.count - 1);
        }
        rows.push(read(offset));
    }
    transpose(rows)
}

/// First transposes each 4×4 block, with the cheap shuffles that stay within 128 bits, and then moves the blocks.
fn transpose(rows: Vec<KernelValue<'_>>) -> Vec<KernelValue<'_>> {
    let mut rows = interleave_within_blocks(&interleave_within_blocks(&rows));
    let mut block_size = 4;
    while block_size < rows.len() as u32 {
        rows = swap_off_diagonal_blocks(&rows, block_size);
        block_size *= 2;
    }
    rows
}

/// In each 4×4 block, interleaves row 0 with row 2 and row 1 with row 3, as `unpcklps` and `unpckhps` do. Two rounds of
/// that transpose the block.
fn interleave_within_blocks<'k>(rows: &[KernelValue<'k>]) -> Vec<KernelValue<'k>> {
    let lanes = rows.len() as u32;
    let mut interleaved = Vec::new();
    for row in 0..lanes {
        let source_row = (row / 4 * 4 + row % 4 / 2) as usize;
        let half_start = row % 2 * 2;
        let picks = (0..lanes).map(|lane| {
            let source_lane = lane / 4 * 4 + half_start + lane % 4 / 2;
            if lane % 2 == 0 { source_lane } else { lanes + source_lane }
        });
        interleaved.push(rows[source_row].shuffle_vector(rows[source_row + 2], picks));
    }
    interleaved
}

/// In each 2×2 group of blocks of `size`, a power of two, swaps the upper right block with the lower left one.
fn swap_off_diagonal_blocks<'k>(rows: &[KernelValue<'k>], size: u32) -> Vec<KernelValue<'k>> {
    let lanes = rows.len() as u32;
    let mut swapped = Vec::new();
    for row in 0..lanes {
        let upper = rows[(row & !size) as usize];
        let lower = rows[(row | size) as usize];
        let picks = (0..lanes).map(|lane| {
            let source_lane = (lane & !size) | (row & size);
            if lane & size == 0 { source_lane } else { lanes + source_lane }
        });
        swapped.push(upper.shuffle_vector(lower, picks));
    }
    swapped
}
