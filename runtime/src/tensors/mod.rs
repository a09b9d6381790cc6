//! Where tensors come from and go to: memory, files and a random generator.

mod digest;
mod element;
mod files;
mod folder;
mod generator;
mod npy;
mod npz;
pub(crate) mod numbered;
mod output;
mod random;
mod safetensors;
mod source;
mod stack;
mod view;

pub use digest::TensorDigest;
pub use element::count_not_finite;
pub use files::TensorFiles;
pub use output::{OutputFile, stage_safetensors};
pub use random::{Random, random_tensor};
pub use source::{Borrowed, Overlay, SharedSource, TensorSource, find_all};
pub use stack::OutputStack;
pub use view::{TensorReader, TensorView};

use crate::error::Result;
use crate::host_memory::zeroed_bytes;
use element::StoredElementType;
use tg_ir::plan::Port;
use tg_ir::tensor::Tensor;
use tg_ir::types::TensorType;

/// How a source stores a tensor.
#[derive(Clone, Debug)]
struct StoredFormat {
    element: StoredElementType,
    shape: Vec<u64>,
    /// The first dimension varies fastest.
    column_major: bool,
}

impl StoredFormat {
    /// There is none if it overflows.
    fn bytes(&self) -> Option<u64> {
        self.shape.iter().try_fold(self.element.size as u64, |bytes, &size| bytes.checked_mul(size))
    }
}

impl From<&TensorType> for StoredFormat {
    fn from(ty: &TensorType) -> Self {
        Self { element: ty.dtype.into(), shape: ty.shape.clone(), column_major: false }
    }
}

/// A tensor for a port, or an error where [`Tensor::zeros`] would abort the process.
pub fn zeros(port: &Port) -> Result<Tensor> {
    let bytes = zeroed_bytes(port.ty.bytes().0, || format!("tensor `{}`", port.name))?;
    Ok(Tensor { ty: port.ty.clone(), bytes })
}
