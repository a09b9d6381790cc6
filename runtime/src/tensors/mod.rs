//! Where tensors come from and go to: memory, files and a random generator.

mod batches;
mod digest;
mod element;
mod files;
mod folder;
mod npy;
mod output;
mod random;
mod safetensors;

pub use batches::Batches;
pub use digest::Digest;
pub use element::count_not_finite;
pub use files::TensorFiles;
pub use output::{OutputFile, stage_safetensors};
pub use random::{Random, random_tensor};

use crate::error::{Error, Note, Result, Role};
use crate::file::Contents;
use element::Element;
use files::Member;
use random::Generator;
use std::alloc::{Layout, alloc_zeroed};
use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ops::{Deref, Range};
use tg_ir::plan::Port;
use tg_ir::spelling::nearest;
use tg_ir::tensor::Tensor;
use tg_ir::types::{DType, TensorType};
use tg_ir::units::Bytes;

/// Tensors by name.
pub trait TensorSource {
    /// The names of all its tensors, for suggestions and warnings.
    fn names(&self) -> Vec<&str>;

    /// The tensor of the port's name, if there is one. It need not have the port's type, and nothing is read yet.
    fn find(&self, port: &Port) -> Result<Option<TensorView<'_>>>;

    /// The whole tensor for a port, converted to the port's element type.
    fn tensor(&self, role: Role, port: &Port) -> Result<Tensor> {
        find(self, role, port)?.read(port)
    }
}

impl TensorSource for BTreeMap<String, Tensor> {
    fn names(&self) -> Vec<&str> {
        self.keys().map(String::as_str).collect()
    }

    fn find(&self, port: &Port) -> Result<Option<TensorView<'_>>> {
        Ok(self.get(&port.name).map(TensorView::from))
    }
}

impl TensorSource for std::sync::Arc<dyn TensorSource> {
    fn names(&self) -> Vec<&str> {
        (**self).names()
    }

    fn find(&self, port: &Port) -> Result<Option<TensorView<'_>>> {
        (**self).find(port)
    }
}

/// The tensors of the first source, and of the second where the first has none. `S` is a pointer to a source.
pub struct Overlay<S>(pub S, pub S);

impl<S: Deref<Target: TensorSource>> TensorSource for Overlay<S> {
    fn names(&self) -> Vec<&str> {
        let mut names = [self.0.names(), self.1.names()].concat();
        names.sort_unstable();
        names.dedup();
        names
    }

    fn find(&self, port: &Port) -> Result<Option<TensorView<'_>>> {
        self.0.find(port)?.map_or_else(|| self.1.find(port), |view| Ok(Some(view)))
    }
}

/// How a tensor is stored.
#[derive(Clone, Debug)]
struct Format {
    element: Element,
    shape: Vec<u64>,
    /// The first dimension varies fastest.
    column_major: bool,
}

impl Format {
    fn bytes(&self) -> Option<u64> {
        self.shape.iter().try_fold(self.element.size as u64, |bytes, &size| bytes.checked_mul(size))
    }
}

/// A tensor as its source holds it. A source of your own makes one from a `&Tensor`.
pub struct TensorView<'a> {
    format: Format,
    data: Data<'a>,
}

enum Data<'a> {
    Memory(&'a [u8]),
    File(&'a Contents, usize),
    Archived(Member<'a>),
    Random(Generator),
}

impl<'a> From<&'a Tensor> for TensorView<'a> {
    fn from(tensor: &'a Tensor) -> Self {
        Self { format: Format::from(&tensor.ty), data: Data::Memory(&tensor.bytes) }
    }
}

impl From<&TensorType> for Format {
    fn from(ty: &TensorType) -> Self {
        Self { element: ty.dtype.into(), shape: ty.shape.clone(), column_major: false }
    }
}

impl<'a> TensorView<'a> {
    /// Row-major, little-endian `bytes`. If they are a part of `file`, their pages are let go of once they are read.
    #[doc(hidden)]
    pub fn within(file: &'a Contents, ty: &TensorType, bytes: &'a [u8]) -> Self {
        let is_part = file.as_ptr_range().contains(&bytes.as_ptr()) && bytes.len() as u64 == ty.bytes().0;
        let start = || bytes.as_ptr().addr() - file.as_ptr().addr();
        Self { format: ty.into(), data: if is_part { Data::File(file, start()) } else { Data::Memory(bytes) } }
    }
}

impl<'a> TensorView<'a> {
    pub(crate) fn shape(&self) -> &[u64] {
        &self.format.shape
    }

    /// The type that it is stored in, if the language has that.
    pub(crate) fn dtype(&self) -> Option<DType> {
        self.format.element.dtype()
    }

    /// Makes the elements available in the type of a port that the view suits.
    pub(crate) fn open(&self, port: &Port) -> Result<Reader<'a>> {
        let origin = match self.data {
            Data::Memory(bytes) => Origin::Memory(Cow::Borrowed(bytes)),
            Data::File(contents, start) => Origin::File(contents, start),
            Data::Archived(ref member) => Origin::Memory(Cow::Owned(member.extract()?)),
            Data::Random(generator) => Origin::Random(generator),
        };
        let Format { element, shape, column_major } = &self.format;
        let transposed = if *column_major && shape.len() > 1 { shape.clone() } else { Vec::new() };
        Ok(Reader { name: port.name.clone().into(), from: *element, to: port.ty.dtype.into(), transposed, origin })
    }

    pub(crate) fn read(&self, port: &Port) -> Result<Tensor> {
        let (mut tensor, reader) = (zeros(port)?, self.open(port)?);
        reader.read(0, &mut tensor.bytes)?;
        reader.release(0..port.ty.elements());
        Ok(tensor)
    }
}

enum Origin<'a> {
    Memory(Cow<'a, [u8]>),
    File(&'a Contents, usize),
    Random(Generator),
}

/// Hands out any run of a tensor's elements, to any number of threads.
pub struct Reader<'a> {
    name: Cow<'a, str>,
    from: Element,
    to: Element,
    /// The shape, if the elements are stored in column-major order.
    transposed: Vec<u64>,
    origin: Origin<'a>,
}

impl<'a> Reader<'a> {
    pub fn plain(name: &'a str, tensor: &'a Tensor) -> Self {
        let element = tensor.ty.dtype.into();
        let origin = Origin::Memory(Cow::Borrowed(&tensor.bytes));
        Self { name: name.into(), from: element, to: element, transposed: Vec::new(), origin }
    }

    /// Fills `out` with the elements from the row-major position `first` on.
    pub fn read(&self, first: u64, out: &mut [u8]) -> Result<()> {
        let stored = match &self.origin {
            Origin::Memory(bytes) => bytes,
            Origin::File(contents, start) => &contents[*start..],
            Origin::Random(generator) => {
                generator.fill(first, out);
                return Ok(());
            }
        };
        let convert = |position: u64, out: &mut [u8]| {
            let converted = self.from.convert(&stored[position as usize * self.from.size..], self.to, out);
            converted.map_err(|(value, dtype)| Error::DoesNotFit { name: self.name.to_string(), value, dtype })
        };
        if self.transposed.is_empty() {
            return convert(first, out);
        }
        (first..).zip(out.chunks_exact_mut(self.to.size)).try_for_each(|(position, out)| {
            let turn = |(rest, stored): (u64, u64), size: &u64| (rest / size, stored * size + rest % size);
            convert(self.transposed.iter().rev().fold((position, 0), turn).1, out)
        })
    }

    /// Lets go of the pages of a file that held these elements, so that a model is never in memory twice.
    pub fn release(&self, elements: Range<u64>) {
        if let Origin::File(contents, start) = self.origin {
            let at = |element: u64| start + element as usize * self.from.size;
            contents.release(at(elements.start)..at(elements.end));
        }
    }
}

/// The tensor for a port, which must have its shape and a type that converts to its type.
fn find<'a>(source: &'a (impl TensorSource + ?Sized), role: Role, port: &Port) -> Result<TensorView<'a>> {
    let (name, ty) = (port.name.clone(), port.ty.clone());
    let Some(view) = source.find(port)? else {
        let names = source.names();
        // Checkpoints often differ from a model only by a prefix, which may be longer than the rest of the name.
        let prefixed = |long: &str, short: &str| long.strip_suffix(short).is_some_and(|prefix| prefix.ends_with('.'));
        let moved = names.iter().copied().find(|other| prefixed(other, &name) || prefixed(&name, other));
        let nearest = moved.or_else(|| nearest(&name, names.iter().copied())).map(Into::into);
        return Err(Error::Missing { role, name, ty, nearest, present: names.into_iter().map(Into::into).collect() });
    };
    let Format { element, shape, .. } = &view.format;
    let found = match view.data {
        Data::Memory(bytes) if view.format.bytes() != Some(bytes.len() as u64) => {
            format!("{element}{shape:?} but has {} bytes", bytes.len())
        }
        _ if *shape != ty.shape || !element.converts_to(ty.dtype) => format!("{element}{shape:?}"),
        _ => return Ok(view),
    };
    Err(Error::Mismatch { name, found, needed: ty })
}

/// Finds the tensors of all ports before any is read, and reports all that are wrong at once.
pub fn find_all<'a, 'p>(
    source: &'a dyn TensorSource,
    role: Role,
    ports: impl IntoIterator<Item = &'p Port>,
    notes: &mut Vec<Note>,
) -> Result<Vec<TensorView<'a>>> {
    let (mut views, mut errors, mut converted) = (Vec::new(), Vec::new(), BTreeMap::<_, Vec<String>>::new());
    for port in ports {
        match find(source, role, port) {
            Ok(view) if view.format.element.dtype() == Some(port.ty.dtype) => views.push(view),
            Ok(view) => {
                converted.entry((view.format.element.to_string(), port.ty.dtype)).or_default().push(port.name.clone());
                views.push(view);
            }
            // A file that cannot be read is the fault of every tensor in it.
            Err(error) if errors.last().is_some_and(|last: &Error| last.to_string() == error.to_string()) => {}
            Err(error) => errors.push(error),
        }
    }
    for note in converted.into_iter().map(|((from, to), names)| Note::Converted { names, from, to }) {
        if !notes.contains(&note) {
            notes.push(note);
        }
    }
    match errors.len() {
        0 => Ok(views),
        1 => Err(errors.swap_remove(0)),
        _ => Err(Error::Several(errors)),
    }
}

/// A tensor for a port, or an error where [`Tensor::zeros`] would abort the process.
pub fn zeros(port: &Port) -> Result<Tensor> {
    let bytes = zeroed(port.ty.bytes().0, || format!("tensor `{}`", port.name))?;
    Ok(Tensor { ty: port.ty.clone(), bytes })
}

/// Large blocks come from the system already zero, so their pages are first touched by whoever fills them.
fn zeroed(length: u64, what: impl FnOnce() -> String) -> Result<Vec<u8>> {
    let allocate = || {
        let layout = Layout::array::<u8>(usize::try_from(length).ok()?).ok()?;
        // SAFETY: the size is not zero, and the block is initialised and has the layout that `Vec<u8>` would give it.
        unsafe {
            let start = alloc_zeroed(layout);
            advise_huge_pages(start, layout.size());
            (!start.is_null()).then(|| Vec::from_raw_parts(start, layout.size(), layout.size()))
        }
    };
    let bytes = if length == 0 { Some(Vec::new()) } else { allocate() };
    bytes.ok_or_else(|| Error::Memory { what: what(), needed: Bytes(length), free: None })
}

/// Kernels write large outputs in place, a few bytes of each row at a time, and small pages would overflow the TLB.
fn advise_huge_pages(start: *mut u8, length: usize) {
    const HUGE_PAGE: usize = 2 << 20;
    let skipped = start.align_offset(HUGE_PAGE);
    let whole = length.saturating_sub(skipped) / HUGE_PAGE * HUGE_PAGE;
    if !start.is_null() && whole > 0 {
        // SAFETY: the pages are the block's own, and the advice changes none of their contents.
        #[cfg(target_os = "linux")]
        unsafe {
            libc::madvise(start.wrapping_add(skipped).cast(), whole, libc::MADV_HUGEPAGE)
        };
    }
}
