//! A tensor in the host's memory.

use crate::types::{Scalar, TensorType};
use serde::{Deserialize, Serialize};

/// Row-major, little-endian elements; `bytes` has exactly the size of `ty`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tensor {
    pub ty: TensorType,
    #[serde(with = "serde_bytes")]
    pub bytes: Vec<u8>,
}

impl Tensor {
    pub fn zeros(ty: TensorType) -> Self {
        Self { bytes: vec![0; ty.bytes().0 as usize], ty }
    }

    /// Casts each element to the tensor's type. Elements that are not given are zero.
    pub fn from_scalars(ty: TensorType, elements: impl IntoIterator<Item = Scalar>) -> Self {
        let dtype = ty.dtype;
        let mut tensor = Self::zeros(ty);
        for (bytes, element) in tensor.bytes.chunks_exact_mut(dtype.size() as usize).zip(elements) {
            element.write(dtype, bytes);
        }
        tensor
    }

    pub fn scalars(&self) -> impl ExactSizeIterator<Item = Scalar> + '_ {
        self.bytes.chunks_exact(self.ty.dtype.size() as usize).map(|bytes| Scalar::read(self.ty.dtype, bytes))
    }
}
