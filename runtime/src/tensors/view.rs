//! A tensor that has been found and not yet read, and the reading of any run of its elements.

use super::element::{OutOfTypeRange, StoredElementType};
use super::generator::RandomGenerator;
use super::npz::NpzArray;
use super::{StoredFormat, zeros};
use crate::error::{Error, Result};
use crate::file::FileContents;
use std::borrow::Cow;
use std::ops::Range;
use tg_ir::plan::Port;
use tg_ir::tensor::Tensor;
use tg_ir::types::{DType, TensorType};

/// A tensor as its source holds it. A source of your own makes one from a `&Tensor`.
pub struct TensorView<'a> {
    pub(super) format: StoredFormat,
    pub(super) data: ViewData<'a>,
}

pub(super) enum ViewData<'a> {
    Memory(&'a [u8]),
    File {
        contents: &'a FileContents,
        start: usize,
    },
    Npz(NpzArray<'a>),
    Random(RandomGenerator),
    /// Tensors of one format, along a new first dimension.
    Stack(Vec<TensorView<'a>>),
}

impl<'a> From<&'a Tensor> for TensorView<'a> {
    fn from(tensor: &'a Tensor) -> Self {
        Self { format: StoredFormat::from(&tensor.ty), data: ViewData::Memory(&tensor.bytes) }
    }
}

impl<'a> TensorView<'a> {
    /// Row-major, little-endian `bytes`. If they are a part of `file`, their pages are let go of once they are read.
    #[doc(hidden)]
    pub fn within(file: &'a FileContents, ty: &TensorType, bytes: &'a [u8]) -> Self {
        let is_in_file = file.as_ptr_range().contains(&bytes.as_ptr()) && bytes.len() as u64 == ty.bytes().0;
        let data = if is_in_file {
            ViewData::File { contents: file, start: bytes.as_ptr().addr() - file.as_ptr().addr() }
        } else {
            ViewData::Memory(bytes)
        };
        Self { format: ty.into(), data }
    }

    /// Row-major, little-endian `bytes`.
    #[doc(hidden)]
    pub fn of_bytes(ty: &TensorType, bytes: &'a [u8]) -> Self {
        Self { format: ty.into(), data: ViewData::Memory(bytes) }
    }

    pub(crate) fn shape(&self) -> &[u64] {
        &self.format.shape
    }

    /// The type that it is stored in, if the language has that.
    pub(crate) fn dtype(&self) -> Option<DType> {
        self.format.element.dtype()
    }

    pub(super) fn element_name(&self) -> String {
        self.format.element.to_string()
    }

    /// What the tensor is, if it cannot be read as `needed`.
    pub(super) fn mismatch_with(&self, needed: &TensorType) -> Option<String> {
        let StoredFormat { element, shape, .. } = &self.format;
        // The fields of a `Tensor` are public, so a caller's may not agree with one another.
        if let ViewData::Memory(bytes) = self.data
            && self.format.bytes() != Some(bytes.len() as u64)
        {
            return Some(format!("{element}{shape:?} but has {} bytes", bytes.len()));
        }
        if *shape != needed.shape || !element.converts_to(needed.dtype) {
            return Some(format!("{element}{shape:?}"));
        }
        None
    }

    /// Makes the elements available in the type of a port that the view suits.
    pub(crate) fn open(&self, port: &Port) -> Result<TensorReader<'a>> {
        let data = match self.data {
            ViewData::Memory(bytes) => ReaderData::Memory(Cow::Borrowed(bytes)),
            ViewData::File { contents, start } => ReaderData::File { contents, start },
            ViewData::Npz(ref array) => ReaderData::Memory(Cow::Owned(array.extract()?)),
            ViewData::Random(generator) => ReaderData::Random(generator),
            ViewData::Stack(ref parts) => ReaderData::Stack {
                parts: parts.iter().map(|part| part.open(port)).collect::<Result<_>>()?,
                part_elements: self.format.shape[1..].iter().product::<u64>().max(1),
            },
        };
        let StoredFormat { element, shape, column_major } = &self.format;
        Ok(TensorReader {
            name: port.name.clone().into(),
            from: *element,
            to: port.ty.dtype.into(),
            column_major_shape: (*column_major && shape.len() > 1).then(|| shape.clone()),
            data,
        })
    }

    pub(crate) fn read(&self, port: &Port) -> Result<Tensor> {
        let mut tensor = zeros(port)?;
        let reader = self.open(port)?;
        reader.read(0, &mut tensor.bytes)?;
        reader.release(0..port.ty.elements());
        Ok(tensor)
    }
}

enum ReaderData<'a> {
    Memory(Cow<'a, [u8]>),
    File { contents: &'a FileContents, start: usize },
    Random(RandomGenerator),
    Stack { parts: Vec<TensorReader<'a>>, part_elements: u64 },
}

/// Hands out any run of a tensor's elements, to any number of threads.
pub struct TensorReader<'a> {
    name: Cow<'a, str>,
    from: StoredElementType,
    to: StoredElementType,
    /// The shape, if the elements are not stored in row-major order.
    column_major_shape: Option<Vec<u64>>,
    data: ReaderData<'a>,
}

impl<'a> TensorReader<'a> {
    /// It allocates nothing.
    pub fn of_bytes(port: &'a Port, bytes: &'a [u8]) -> Self {
        let element = port.ty.dtype.into();
        let data = ReaderData::Memory(Cow::Borrowed(bytes));
        Self { name: port.name.as_str().into(), from: element, to: element, column_major_shape: None, data }
    }

    /// Fills `out` with the elements from the row-major position `first` on.
    pub fn read(&self, first: u64, out: &mut [u8]) -> Result<()> {
        let stored = match &self.data {
            ReaderData::Memory(bytes) => bytes,
            ReaderData::File { contents, start } => &contents[*start..],
            ReaderData::Random(generator) => {
                generator.fill(first, out);
                return Ok(());
            }
            ReaderData::Stack { parts, part_elements } => {
                let mut rest = out;
                for (part, run) in runs_of_parts(first..first + (rest.len() / self.to.size) as u64, *part_elements) {
                    let (piece, later) = rest.split_at_mut((run.end - run.start) as usize * self.to.size);
                    parts[part].read(run.start, piece)?;
                    rest = later;
                }
                return Ok(());
            }
        };
        let Some(shape) = &self.column_major_shape else { return self.convert(stored, first, out) };
        for (position, element) in (first..).zip(out.chunks_exact_mut(self.to.size)) {
            self.convert(stored, column_major_position(shape, position), element)?;
        }
        Ok(())
    }

    /// Fills `out` with the `stored` elements from `position` on.
    fn convert(&self, stored: &[u8], position: u64, out: &mut [u8]) -> Result<()> {
        let stored = &stored[position as usize * self.from.size..];
        self.from.convert(stored, self.to, out).map_err(|OutOfTypeRange { value, dtype }| Error::DoesNotFit {
            name: self.name.to_string(),
            value,
            dtype,
        })
    }

    /// Lets go of the pages of a file that held these elements, so that a model is never in memory twice.
    pub fn release(&self, elements: Range<u64>) {
        match &self.data {
            ReaderData::File { contents, start } => {
                let size = self.from.size;
                contents.release(start + elements.start as usize * size..start + elements.end as usize * size);
            }
            ReaderData::Stack { parts, part_elements } => {
                runs_of_parts(elements, *part_elements).for_each(|(part, run)| parts[part].release(run));
            }
            ReaderData::Memory(_) | ReaderData::Random(_) => {}
        }
    }
}

/// Each part of a stack that `elements` reach, and which of its own elements they are.
fn runs_of_parts(elements: Range<u64>, part_elements: u64) -> impl Iterator<Item = (usize, Range<u64>)> {
    (elements.start / part_elements..elements.end.div_ceil(part_elements)).map(move |part| {
        let start = part * part_elements;
        (part as usize, elements.start.saturating_sub(start)..(elements.end - start).min(part_elements))
    })
}

/// Takes the coordinates off a row-major position, the last first, and puts them together in the opposite order.
fn column_major_position(shape: &[u64], mut row_major: u64) -> u64 {
    let mut column_major = 0;
    for size in shape.iter().rev() {
        column_major = column_major * size + row_major % size;
        row_major /= size;
    }
    column_major
}
