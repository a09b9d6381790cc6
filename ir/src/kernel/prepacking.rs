//! Weight prepacking: weights are stored in the order in which a CPU's matmul reads them, so that no call has to pack them.
//!
//! The columns are divided into **panels** of one width, the last padded with zeros. A panel holds that many elements for
//! each step of the depth. In panels of width 2, a matrix of depth 2 and 3 columns lies as
//!
//! ```text
//! a b c
//! d e f    →    a b d e c 0 f 0
//! ```

use super::{Address, MatmulDim, MatmulLoops};
use serde::{Deserialize, Serialize};
use std::ops::Range;

/// The widest panel that a plan may ask for.
const MAX_PANEL_WIDTH: u64 = 1 << 10;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PrepackedLayout {
    pub width: u64,
    /// The dimensions of the row-major tensor, innermost first.
    pub dimensions: Vec<PrepackedDimension>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PrepackedDimension {
    pub extent: u64,
    pub along: MatmulDim,
    /// How far one step of it moves along that.
    pub step: u64,
}

/// Elements that are consecutive in the row-major tensor, and `stride` apart in the panels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PrepackedRun {
    /// The offset of the first in the row-major tensor.
    pub row_major_offset: u64,
    /// Its offset in the panels.
    pub prepacked_offset: u64,
    pub stride: u64,
    pub length: u64,
}

/// Where an element of the second operand is, along each axis of the matmul.
#[derive(Default)]
struct OperandCoordinates {
    batch: u64,
    column: u64,
    depth: u64,
}

impl PrepackedLayout {
    /// The layout for a second operand that reads each of a buffer's first elements once, from `address`.
    pub fn of(matmul: &MatmulLoops, address: &Address, width: u64) -> Option<Self> {
        if address.at.offset != 0 || address.mask.is_some() {
            return None;
        }
        let [_, rhs] = &matmul.sides;
        let axes =
            [(&matmul.batch, MatmulDim::Batch), (&rhs.axis, MatmulDim::Columns), (&matmul.depth, MatmulDim::Depth)];
        let mut by_stride = Vec::new();
        for (axis, along) in axes {
            let mut step = 1;
            for run in axis.runs(&address.at).into_iter().filter(|run| run.extent > 1) {
                by_stride.push((run.stride, PrepackedDimension { extent: run.extent, along, step }));
                step *= run.extent;
            }
        }
        by_stride.sort_by_key(|&(stride, _)| stride);

        // The runs must be the dimensions of a dense tensor, or else some element is skipped or read twice.
        let mut dense_stride = 1;
        let mut dimensions = Vec::with_capacity(by_stride.len());
        for (stride, dimension) in by_stride {
            if stride != dense_stride {
                return None;
            }
            dense_stride *= dimension.extent as i64;
            dimensions.push(dimension);
        }
        Some(Self { width, dimensions })
    }

    fn dimensions_along(&self, along: MatmulDim) -> impl Iterator<Item = &PrepackedDimension> {
        self.dimensions.iter().filter(move |dimension| dimension.along == along)
    }

    pub fn extent(&self, along: MatmulDim) -> u64 {
        self.dimensions_along(along).map(|dimension| dimension.extent).product()
    }

    pub fn elements(&self) -> u64 {
        self.dimensions.iter().map(|dimension| dimension.extent).product()
    }

    pub fn padded_elements(&self) -> u64 {
        self.extent(MatmulDim::Batch)
            * self.extent(MatmulDim::Columns).next_multiple_of(self.width)
            * self.extent(MatmulDim::Depth)
    }

    /// Whether each of so many elements has an offset of its own. The other methods count on that.
    pub fn suits(&self, elements: u64) -> bool {
        (1..=MAX_PANEL_WIDTH).contains(&self.width)
            && elements > 0
            && !self.dimensions.is_empty()
            && self.checked_elements() == Some(elements)
    }

    /// The number of elements, unless it overflows or the steps along some axis leave gaps or collide.
    fn checked_elements(&self) -> Option<u64> {
        let mut elements = 1u64;
        for along in [MatmulDim::Batch, MatmulDim::Columns, MatmulDim::Depth] {
            let mut dimensions: Vec<&PrepackedDimension> = self.dimensions_along(along).collect();
            dimensions.sort_by_key(|dimension| dimension.step);
            let mut extent = 1u64;
            for dimension in dimensions {
                if dimension.step != extent {
                    return None;
                }
                extent = extent.checked_mul(dimension.extent)?;
            }
            elements = elements.checked_mul(extent)?;
        }
        Some(elements)
    }

    /// The offset in the panels of each element of the row-major tensor.
    pub fn offsets(&self) -> impl Iterator<Item = u64> {
        let runs = self.runs(0..self.elements());
        runs.flat_map(|run| (0..run.length).map(move |index| run.prepacked_offset + index * run.stride))
    }

    /// The runs that make up a range of the row-major tensor, in order.
    pub fn runs(&self, mut remaining: Range<u64>) -> impl Iterator<Item = PrepackedRun> {
        let width = self.width;
        let innermost = self.dimensions[0];
        let panels_per_matrix = self.extent(MatmulDim::Columns).div_ceil(width);
        let panel_elements = self.extent(MatmulDim::Depth) * width;
        let axis_stride = match innermost.along {
            MatmulDim::Batch => panels_per_matrix * panel_elements,
            MatmulDim::Columns => 1,
            MatmulDim::Depth => width,
        };
        std::iter::from_fn(move || {
            if remaining.is_empty() {
                return None;
            }
            let start = remaining.start;
            let OperandCoordinates { batch, column, depth } = self.coordinates(start);

            // A run ends with the innermost dimension, with the range, or at the edge of its panel.
            let mut length = (innermost.extent - start % innermost.extent).min(remaining.end - start);
            if innermost.along == MatmulDim::Columns {
                length = length.min((width - column % width).div_ceil(innermost.step));
            }
            remaining.start += length;

            let panel = batch * panels_per_matrix + column / width;
            let prepacked = panel * panel_elements + depth * width + column % width;
            Some(PrepackedRun {
                row_major_offset: start,
                prepacked_offset: prepacked,
                stride: axis_stride * innermost.step,
                length,
            })
        })
    }

    fn coordinates(&self, row_major_offset: u64) -> OperandCoordinates {
        let mut coordinates = OperandCoordinates::default();
        let mut rest = row_major_offset;
        for dimension in &self.dimensions {
            let distance = rest % dimension.extent * dimension.step;
            match dimension.along {
                MatmulDim::Batch => coordinates.batch += distance,
                MatmulDim::Columns => coordinates.column += distance,
                MatmulDim::Depth => coordinates.depth += distance,
            }
            rest /= dimension.extent;
        }
        coordinates
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn arranged(width: u64, dimensions: &[(u64, MatmulDim, u64)], text: &str) -> String {
        let dimensions =
            dimensions.iter().map(|&(extent, along, step)| PrepackedDimension { extent, along, step }).collect();
        let layout = PrepackedLayout { width, dimensions };
        assert!(layout.suits(text.len() as u64) && !layout.suits(text.len() as u64 + 1));
        let mut packed = vec![b'0'; layout.padded_elements() as usize];
        for run in [0..1, 1..text.len() as u64].into_iter().flat_map(|range| layout.runs(range)) {
            for at in 0..run.length {
                packed[(run.prepacked_offset + at * run.stride) as usize] =
                    text.as_bytes()[(run.row_major_offset + at) as usize];
            }
        }
        String::from_utf8(packed).unwrap()
    }

    #[test]
    fn every_orientation_gives_the_same_panels() {
        use MatmulDim::*;
        assert_eq!(arranged(2, &[(3, Columns, 1), (2, Depth, 1)], "abcdef"), "abdec0f0");
        assert_eq!(arranged(2, &[(2, Depth, 1), (3, Columns, 1)], "adbecf"), "abdec0f0");
        assert_eq!(arranged(2, &[(2, Batch, 1), (3, Columns, 1), (2, Depth, 1)], "aAbBcCdDeEfF"), "abdec0f0ABDEC0F0");
        assert_eq!(arranged(3, &[(2, Columns, 2), (2, Columns, 1)], "acbd"), "abcd00");
    }
}
