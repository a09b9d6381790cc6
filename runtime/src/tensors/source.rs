//! Sources of tensors, and the search in one for the tensors that a plan needs.

use super::view::TensorView;
use crate::error::{Error, Note, Result, Role};
use std::collections::BTreeMap;
use std::ops::Deref;
use std::rc::Rc;
use std::sync::Arc;
use tg_ir::plan::Port;
use tg_ir::spelling::nearest;
use tg_ir::tensor::Tensor;
use tg_ir::types::DType;

/// Tensors by name.
pub trait TensorSource {
    /// The names of all its tensors, for suggestions and warnings.
    fn names(&self) -> Vec<&str>;

    /// The tensor of the port's name, if there is one. It need not have the port's type, and nothing is read yet.
    fn find(&self, port: &Port) -> Result<Option<TensorView<'_>>>;

    /// The whole tensor for a port, converted to the port's element type.
    fn tensor(&self, role: Role, port: &Port) -> Result<Tensor> {
        find_suitable(self, role, port)?.read(port)
    }
}

pub type SharedSource<'a> = Rc<dyn TensorSource + 'a>;

impl TensorSource for BTreeMap<String, Tensor> {
    fn names(&self) -> Vec<&str> {
        self.keys().map(String::as_str).collect()
    }

    fn find(&self, port: &Port) -> Result<Option<TensorView<'_>>> {
        Ok(self.get(&port.name).map(TensorView::from))
    }
}

impl TensorSource for Arc<dyn TensorSource> {
    fn names(&self) -> Vec<&str> {
        (**self).names()
    }

    fn find(&self, port: &Port) -> Result<Option<TensorView<'_>>> {
        (**self).find(port)
    }
}

/// Lets a caller's source be a [`SharedSource`].
pub struct Borrowed<'a>(pub &'a dyn TensorSource);

impl TensorSource for Borrowed<'_> {
    fn names(&self) -> Vec<&str> {
        self.0.names()
    }

    fn find(&self, port: &Port) -> Result<Option<TensorView<'_>>> {
        self.0.find(port)
    }
}

/// The tensors of one source, and of another where that has none. `S` is a pointer to a source.
pub struct Overlay<S> {
    pub preferred: S,
    pub fallback: S,
}

impl<S: Deref<Target: TensorSource>> TensorSource for Overlay<S> {
    fn names(&self) -> Vec<&str> {
        let mut names = [self.preferred.names(), self.fallback.names()].concat();
        names.sort_unstable();
        names.dedup();
        names
    }

    fn find(&self, port: &Port) -> Result<Option<TensorView<'_>>> {
        match self.preferred.find(port)? {
            Some(view) => Ok(Some(view)),
            None => self.fallback.find(port),
        }
    }
}

/// The tensor for a port, which must have its shape and a type that converts to its type.
fn find_suitable<'a>(source: &'a (impl TensorSource + ?Sized), role: Role, port: &Port) -> Result<TensorView<'a>> {
    let Some(view) = source.find(port)? else { return Err(missing_tensor(&source.names(), role, port)) };
    match view.mismatch_with(&port.ty) {
        Some(found) => Err(Error::Mismatch { name: port.name.clone(), found, needed: port.ty.clone() }),
        None => Ok(view),
    }
}

fn missing_tensor(present: &[&str], role: Role, port: &Port) -> Error {
    let name = port.name.as_str();
    // Checkpoints often differ from a model only by a prefix, which may be longer than the rest of the name.
    let prefixed = present.iter().copied().find(|other| adds_prefix(other, name) || adds_prefix(name, other));
    Error::Missing {
        role,
        name: name.into(),
        ty: port.ty.clone(),
        nearest: prefixed.or_else(|| nearest(name, present.iter().copied())).map(Into::into),
        present: present.iter().map(ToString::to_string).collect(),
    }
}

/// Whether `long` is `short` inside some modules, as `transformer.wte` is `wte`.
fn adds_prefix(long: &str, short: &str) -> bool {
    long.strip_suffix(short).is_some_and(|prefix| prefix.ends_with('.'))
}

/// Finds the tensors of all ports before any is read, and reports all that are wrong at once.
pub fn find_all<'a, 'p>(
    source: &'a dyn TensorSource,
    role: Role,
    ports: impl IntoIterator<Item = &'p Port>,
    notes: &mut Vec<Note>,
) -> Result<Vec<TensorView<'a>>> {
    let mut views = Vec::new();
    let mut errors: Vec<Error> = Vec::new();
    // By the stored type and the port's.
    let mut converted: BTreeMap<(String, DType), Vec<String>> = BTreeMap::new();
    for port in ports {
        match find_suitable(source, role, port) {
            Ok(view) => {
                if view.dtype() != Some(port.ty.dtype) {
                    converted.entry((view.element_name(), port.ty.dtype)).or_default().push(port.name.clone());
                }
                views.push(view);
            }
            // A file that cannot be read is the fault of every tensor in it.
            Err(error) if errors.last().is_some_and(|last| last.to_string() == error.to_string()) => {}
            Err(error) => errors.push(error),
        }
    }
    for ((from, to), names) in converted {
        let note = Note::Converted { names, from, to };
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
