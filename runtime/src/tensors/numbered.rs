//! A stored name with a `*` for one of its parts, such as `experts.*.up`, stands for the tensors `experts.0.up`, `experts.1.up`
//! and so on, stacked along a new first dimension. A source that has the name itself, as a checkpoint does, gives that.

use super::source::TensorSource;
use super::view::{TensorView, ViewData};
use crate::error::{Error, Result, Role};
use tg_ir::plan::Port;
use tg_ir::types::TensorType;

const WILDCARD: &str = "*";

/// The name of one of the tensors that `name` stands for, which is itself if it has no `*`.
pub fn part_name(name: &str, number: u64) -> String {
    let number = number.to_string();
    name.split('.').map(|part| if part == WILDCARD { &number } else { part }).collect::<Vec<_>>().join(".")
}

/// The names that could stand for the tensor `name` among others.
pub fn stack_names(name: &str) -> impl Iterator<Item = String> {
    let parts: Vec<&str> = name.split('.').collect();
    (0..parts.len()).filter_map(move |at| {
        parts[at].parse::<u64>().ok()?;
        Some([&parts[..at], &[WILDCARD], &parts[at + 1..]].concat().join("."))
    })
}

/// The stack that a port's name stands for, if `source` has its first tensor.
pub fn find_stack<'a>(source: &'a impl TensorSource, port: &Port) -> Result<Option<TensorView<'a>>> {
    let Some((&count, part_shape)) = port.ty.shape.split_first() else { return Ok(None) };
    if part_name(&port.name, 0) == port.name {
        return Ok(None);
    }
    let ty = TensorType::new(port.ty.dtype, part_shape);
    let mut parts: Vec<TensorView<'a>> = Vec::new();
    // One too many must not go unnoticed, so the stack takes all that there are.
    for number in 0.. {
        let name = part_name(&port.name, number);
        match source.find(&Port::unplaced(&name, ty.clone()))? {
            Some(part) if let Some(found) = part.mismatch_with(&ty) => {
                return Err(Error::Mismatch { name, found, needed: ty });
            }
            Some(part) => parts.push(part),
            None if number == 0 || number >= count => break,
            None => return Err(Error::Missing { role: Role::Weights, name, ty, nearest: None, present: Vec::new() }),
        }
    }
    let Some(first) = parts.first() else { return Ok(None) };
    let mut format = first.format.clone();
    format.shape.insert(0, parts.len() as u64);
    format.column_major = false;
    Ok(Some(TensorView { format, data: ViewData::Stack(parts) }))
}
