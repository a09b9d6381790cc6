//! Tensors in the memory of Python, and in that of Rust.

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use std::collections::BTreeMap;
use tg::runtime::{DType, Error, Port, Tensor, TensorSource, TensorType, TensorView};

/// The address and the length of some bytes.
pub type Memory = (usize, usize);
/// A tensor's name, element type and shape.
pub type Description = (String, String, Vec<u64>);

pub fn describe(name: &str, ty: &TensorType) -> Description {
    (name.into(), ty.dtype.to_string(), ty.shape.clone())
}

/// # Safety
///
/// The memory must stay readable for as long as the slice is used.
pub unsafe fn bytes_at<'a>((address, length): Memory) -> &'a [u8] {
    // SAFETY: the caller vouches for it. An empty tensor may have no address.
    if length == 0 { &[] } else { unsafe { std::slice::from_raw_parts(address as *const u8, length) } }
}

/// By name: the element type, the shape and the row-major elements.
pub type GivenTensors = BTreeMap<String, (String, Vec<u64>, Memory)>;

pub struct BorrowedTensors<'a>(BTreeMap<&'a str, (TensorType, &'a [u8])>);

impl<'a> BorrowedTensors<'a> {
    /// # Safety
    ///
    /// As for [`bytes_at`].
    pub unsafe fn new(given: &'a GivenTensors) -> Result<Self, String> {
        let mut tensors = BTreeMap::new();
        for (name, (dtype, shape, memory)) in given {
            let dtype: DType =
                dtype.parse().map_err(|_| format!("{name:?} has the type {dtype}, which is not supported"))?;
            // SAFETY: the caller vouches for it.
            tensors.insert(name.as_str(), (TensorType::new(dtype, shape.clone()), unsafe { bytes_at(*memory) }));
        }
        Ok(Self(tensors))
    }
}

impl TensorSource for BorrowedTensors<'_> {
    fn names(&self) -> Vec<&str> {
        self.0.keys().copied().collect()
    }

    fn find(&self, port: &Port) -> Result<Option<TensorView<'_>>, Error> {
        Ok(self.0.get(port.name.as_str()).map(|(ty, bytes)| TensorView::of_bytes(ty, bytes)))
    }
}

/// Several sources, of which the first that has a tensor gives it.
pub struct FirstOf<'a>(pub Vec<&'a dyn TensorSource>);

impl TensorSource for FirstOf<'_> {
    fn names(&self) -> Vec<&str> {
        self.0.iter().flat_map(|source| source.names()).collect()
    }

    fn find(&self, port: &Port) -> Result<Option<TensorView<'_>>, Error> {
        self.0.iter().find_map(|source| source.find(port).transpose()).transpose()
    }
}

/// A result, which NumPy views without a copy. The elements of bf16 show as 16-bit integers.
#[pyclass(module = "tg._native")]
pub struct Array(pub Tensor);

#[pymethods]
impl Array {
    #[getter]
    fn is_bf16(&self) -> bool {
        self.0.ty.dtype == DType::Bf16
    }

    #[getter]
    fn __array_interface__<'py>(&mut self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let element = match self.0.ty.dtype {
            DType::F64 => "<f8",
            DType::F32 => "<f4",
            DType::F16 => "<f2",
            DType::Bf16 => "<i2",
            DType::I64 => "<i8",
            DType::I32 => "<i4",
            DType::I8 => "|i1",
            DType::U8 => "|u1",
            DType::Bool => "|b1",
        };
        let interface = PyDict::new(py);
        interface.set_item(pyo3::intern!(py, "version"), 3)?;
        interface.set_item(pyo3::intern!(py, "typestr"), element)?;
        interface.set_item(pyo3::intern!(py, "shape"), PyTuple::new(py, &self.0.ty.shape)?)?;
        interface.set_item(pyo3::intern!(py, "data"), (self.0.bytes.as_mut_ptr() as usize, false))?;
        Ok(interface)
    }
}
