//! How a device cuts the rows of a grouped matmul into tiles, and the time that it then takes.
//!
//! Routing is data. Times assume that each row picks any group with equal chance.

use super::kernel::MatmulSizes;
use super::roofline::{launch_time, memory_time};
use tg_ir::kernel::RAGGED_STEP;
use tg_ir::op::GroupedMatmul;
use tg_ir::types::DType;
use tg_ir::units::Seconds;
use tg_topology::{Device, Processor};

/// With fewer rows than this for each group, each reads its matrix by itself and nothing is sorted.
const MIN_MEAN_ROWS_TO_SORT: f64 = 1.0;
/// A GPU's tile has at least the rows of one MMA, and at most those of its usual block.
const GPU_TILE_ROWS: [u64; 2] = [16, 128];
/// A CPU is bound by its arithmetic, so its tiles are this share of a group: the last is half empty on average.
const CPU_SHARE_OF_GROUP: f64 = 0.125;
const CPU_TILE_ROWS: [u64; 2] = [16, 64];
/// The kernels that sort the rows, of which the matmuls of one layer and pass share most.
const SORTING_LAUNCHES: f64 = 5.0;

/// One device's part of a grouped matmul.
#[derive(Clone, Copy, Debug)]
pub struct GroupTiling {
    form: GroupedMatmul,
    /// All that it is given, some of which may be for groups on other devices.
    rows: u64,
    groups: u64,
    /// The rows that a group is expected to get.
    mean_rows: f64,
    pub tile_rows: u64,
}

impl GroupTiling {
    pub fn new(form: GroupedMatmul, is_cpu: bool, rows: u64, groups: u64, mean_rows: f64) -> Self {
        let ([least, most], wanted) =
            if is_cpu { (CPU_TILE_ROWS, mean_rows * CPU_SHARE_OF_GROUP) } else { (GPU_TILE_ROWS, mean_rows) };
        let tile_rows = (wanted.ceil() as u64).next_power_of_two().clamp(least, most);
        let tile_rows = match form {
            GroupedMatmul::Weights => tile_rows.max(RAGGED_STEP),
            _ if mean_rows < MIN_MEAN_ROWS_TO_SORT => 1,
            _ => tile_rows,
        };
        Self { form, rows, groups, mean_rows, tile_rows }
    }

    /// Enough for any routing: each group that has rows wastes less than one, and so do the rows that are in none.
    pub fn most_tiles(&self) -> u64 {
        (self.rows + (self.groups + 1).min(self.rows) * (self.tile_rows - 1)) / self.tile_rows
    }

    pub fn expected_tiles(&self) -> f64 {
        let tile_rows = self.tile_rows as f64;
        let with_padding = (self.mean_rows + (tile_rows - 1.0) / 2.0) / tile_rows;
        let of_group = if self.tile_rows == 1 { self.mean_rows } else { with_padding.max(self.share_of_used_groups()) };
        (of_group * self.groups as f64).min(self.most_tiles() as f64)
    }

    fn share_of_used_groups(&self) -> f64 {
        1.0 - (-self.mean_rows).exp()
    }

    /// The time of the whole op, where `x` has rows of `x_length` and the result has `columns`.
    pub(super) fn time(&self, device: &Device, dtype: DType, x_length: u64, columns: u64) -> Seconds {
        let tiles = self.expected_tiles();
        let padded_rows = tiles * self.tile_rows as f64;
        let is_weights = self.form == GroupedMatmul::Weights;
        let sizes = if is_weights {
            let k = (padded_rows / self.groups.max(1) as f64).ceil() as u64;
            MatmulSizes { dtype, batch: self.groups, m: x_length, n: columns, k }
        } else {
            MatmulSizes { dtype, batch: tiles.ceil() as u64, m: self.tile_rows, n: columns, k: x_length }
        };
        let element_bytes = dtype.size() as f64;
        let row_bytes = (x_length + columns) as f64 * element_bytes;
        let matrices = self.groups as f64 * if is_weights { 1.0 } else { self.share_of_used_groups() };
        let gradient_bytes = dtype.widened().size() as f64;
        let matrix_bytes = x_length as f64 * columns as f64 * if is_weights { gradient_bytes } else { element_bytes };
        let multiplying = sizes.time(device, padded_rows * row_bytes + matrices * matrix_bytes);
        if self.tile_rows == 1 {
            return multiplying;
        }
        // Rows are copied into their tiles, and the matmul writes each result where it belongs.
        let copied_length = if is_weights { x_length + columns } else { x_length };
        let copied_rows = (self.rows + self.most_tiles() * self.tile_rows) as f64;
        let sorting = memory_time(device, copied_rows * copied_length as f64 * element_bytes);
        multiplying + sorting + launch_time(device) * SORTING_LAUNCHES
    }
}

pub fn is_cpu(device: &Device) -> bool {
    matches!(device.processor, Processor::Cpu { .. })
}
