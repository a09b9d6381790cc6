//! Indexing into the tensors that the interpreter holds.

use crate::types::{Scalar, TensorType, strides};

/// A row-major tensor of scalars.
pub struct ScalarArray<'a> {
    pub shape: &'a [u64],
    pub strides: Vec<u64>,
    pub elements: &'a [Scalar],
}

impl<'a> ScalarArray<'a> {
    pub fn new(ty: &'a TensorType, elements: &'a [Scalar]) -> Self {
        Self { shape: &ty.shape, strides: strides(&ty.shape), elements }
    }

    /// The offset of the element whose position in each dimension is given by `position`.
    pub fn offset(&self, position: impl Fn(usize) -> u64) -> usize {
        self.strides.iter().enumerate().map(|(dim, stride)| position(dim) * stride).sum::<u64>() as usize
    }

    /// The element whose position in each dimension is given by `position`.
    pub fn at(&self, position: impl Fn(usize) -> u64) -> Scalar {
        self.elements[self.offset(position)]
    }

    /// The element that broadcasts to `index`.
    pub fn broadcast(&self, index: &[u64]) -> Scalar {
        self.at(|dim| if self.shape[dim] == 1 { 0 } else { index[dim + index.len() - self.shape.len()] })
    }

    /// The element at `index`, but at `position` along `axis`.
    pub fn along(&self, index: &[u64], axis: usize, position: u64) -> Scalar {
        self.at(|dim| if dim == axis { position } else { index[dim] })
    }

    /// Where the row starts whose leading dimensions are at `index`.
    pub fn row_start(&self, index: &[u64]) -> usize {
        self.offset(|dim| index.get(dim).copied().unwrap_or(0))
    }

    /// The last dimension, with the others at `index`.
    pub fn row(&self, index: &[u64]) -> Vec<f64> {
        let length = self.shape[index.len()] as usize;
        self.elements[self.row_start(index)..][..length].iter().map(|element| element.as_f64()).collect()
    }
}
