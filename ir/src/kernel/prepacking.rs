//! Weights that are stored in the order in which a CPU's matmul reads them, so that no call has to pack them.
//!
//! The columns are cut into **panels** of one width, the last padded with zeros. A panel holds that many elements for
//! each step of the depth. In panels of width 2, a matrix of depth 2 and 3 columns lies as
//!
//! ```text
//! a b c
//! d e f    →    a b d e c 0 f 0
//! ```

use super::{Address, ExprKind, MatmulLoops, Nest};
use crate::ids::ExprId;
use crate::op::Elementwise;
use crate::types::DType;
use serde::{Deserialize, Serialize};
use std::ops::Range;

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

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum MatmulDim {
    Batch,
    Columns,
    Depth,
}

/// Elements that are consecutive in the row-major tensor, and `stride` apart in the panels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PrepackedRun {
    pub plain: u64,
    pub panelled: u64,
    pub stride: u64,
    pub length: u64,
}

impl Nest {
    /// The load, if that is all there is to an operand but for a cast that changes no value.
    pub fn plain_load(&self, operand: ExprId) -> Option<&Address> {
        let expr = &self.exprs[operand.index()];
        match &expr.kind {
            ExprKind::Load(address) if expr.dtype.widened() == DType::F32 && address.lookup.is_none() => Some(address),
            ExprKind::Map(Elementwise::Cast, from) if expr.dtype == DType::F32 => self.plain_load(from[0]),
            _ => None,
        }
    }
}

impl PrepackedLayout {
    /// For a second operand that reads each of a buffer's first elements once, from `address`.
    pub fn of(product: &MatmulLoops, address: &Address, width: u64) -> Option<Self> {
        let axes = [
            (&product.batch, MatmulDim::Batch),
            (&product.sides[1].axis, MatmulDim::Columns),
            (&product.depth, MatmulDim::Depth),
        ];
        let mut all = Vec::new();
        for (axis, along) in axes {
            let mut step = 1;
            for run in axis.runs(&address.at).into_iter().filter(|run| run.extent > 1) {
                all.push((run.stride, PrepackedDimension { extent: run.extent, along, step }));
                step *= run.extent;
            }
        }
        all.sort_by_key(|each| each.0);
        let dense =
            |size: i64, (stride, own): &(i64, PrepackedDimension)| (*stride == size).then(|| size * own.extent as i64);
        all.iter().try_fold(1, dense).filter(|_| address.at.offset == 0 && address.mask.is_none())?;
        Some(Self { width, dimensions: all.into_iter().map(|each| each.1).collect() })
    }

    pub fn extent(&self, along: MatmulDim) -> u64 {
        self.dimensions.iter().filter(|own| own.along == along).map(|own| own.extent).product()
    }

    pub fn elements(&self) -> u64 {
        self.dimensions.iter().map(|own| own.extent).product()
    }

    pub fn padded_elements(&self) -> u64 {
        self.extent(MatmulDim::Batch)
            * self.extent(MatmulDim::Columns).next_multiple_of(self.width)
            * self.extent(MatmulDim::Depth)
    }

    /// Whether each of so many elements has a place of its own. The other methods count on that.
    pub fn suits(&self, elements: u64) -> bool {
        let counts = |along: MatmulDim| {
            let mut own: Vec<&PrepackedDimension> = self.dimensions.iter().filter(|own| own.along == along).collect();
            own.sort_by_key(|own| own.step);
            own.into_iter().try_fold(1u64, |size, own| size.checked_mul(own.extent).filter(|_| own.step == size))
        };
        let total = |total: u64, along| total.checked_mul(counts(along)?);
        (1..=1 << 10).contains(&self.width)
            && elements > 0
            && !self.dimensions.is_empty()
            && [MatmulDim::Batch, MatmulDim::Columns, MatmulDim::Depth].into_iter().try_fold(1, total) == Some(elements)
    }

    /// The place of each element of the row-major tensor.
    pub fn places(&self) -> impl Iterator<Item = u64> {
        self.strands(0..self.elements()).flat_map(|own| (0..own.length).map(move |at| own.panelled + at * own.stride))
    }

    /// The strands that make up a range of the row-major tensor, in order.
    pub fn strands(&self, mut plain: Range<u64>) -> impl Iterator<Item = PrepackedRun> {
        let (width, inner) = (self.width, self.dimensions[0]);
        let (panels, size) = (self.extent(MatmulDim::Columns).div_ceil(width), self.extent(MatmulDim::Depth) * width);
        std::iter::from_fn(move || {
            let (mut rest, mut place) = ((!plain.is_empty()).then_some(plain.start)?, [0; 3]);
            for own in &self.dimensions {
                place[own.along as usize] += rest % own.extent * own.step;
                rest /= own.extent;
            }
            let [batch, column, depth] = place;
            let (stride, most) = match inner.along {
                MatmulDim::Batch => (panels * size, u64::MAX),
                MatmulDim::Columns => (1, (width - column % width).div_ceil(inner.step)),
                MatmulDim::Depth => (width, u64::MAX),
            };
            let length = (inner.extent - plain.start % inner.extent).min(plain.end - plain.start).min(most);
            let panelled = (batch * panels + column / width) * size + depth * width + column % width;
            plain.start += length;
            Some(PrepackedRun { plain: plain.start - length, panelled, stride: stride * inner.step, length })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn arranged(width: u64, dimensions: &[(u64, MatmulDim, u64)], text: &str) -> String {
        let dimensions =
            dimensions.iter().map(|&(extent, along, step)| PrepackedDimension { extent, along, step }).collect();
        let panels = PrepackedLayout { width, dimensions };
        assert!(panels.suits(text.len() as u64) && !panels.suits(text.len() as u64 + 1));
        let mut places = vec![b'0'; panels.padded_elements() as usize];
        for strand in [0..1, 1..text.len() as u64].into_iter().flat_map(|range| panels.strands(range)) {
            for at in 0..strand.length {
                places[(strand.panelled + at * strand.stride) as usize] = text.as_bytes()[(strand.plain + at) as usize];
            }
        }
        String::from_utf8(places).unwrap()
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
