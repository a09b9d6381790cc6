//! Stores the weights of a CPU's matmuls in [`Panels`], so that they are packed once, at load.
//!
//! There is still only one copy of a tensor. So it is arranged only if nothing writes it, and if everything that reads it
//! is a matmul that wants the same panels, or looks up whole columns, as a tied embedding does.

use crate::fuse::{Home, Job, Region, Work};
use crate::select::panel_width;
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;
use tg_ir::ids::{ExprId, StorageId};
use tg_ir::kernel::{Address, Expr, ExprKind, MatmulDim, Nest, PrepackedLayout};
use tg_ir::op::Elementwise;
use tg_ir::types::{DType, Scalar};
use tg_topology::Processor;

/// Panels may make a tensor larger by one part in this many.
const MOST_PADDING: u64 = 8;

/// What one argument of a kernel asks of a tensor.
#[derive(Clone)]
enum Use {
    Multiplies(PrepackedLayout),
    /// It picks rows of this length by a lookup.
    LooksUp(u64),
    Other,
}

fn loads(nest: &Nest, buffer: usize) -> impl Iterator<Item = (ExprId, &Address)> {
    (0..).map(ExprId).zip(&nest.exprs).filter_map(move |(number, expr)| match &expr.kind {
        ExprKind::Load(address) if address.buffer == buffer => Some((number, address)),
        _ => None,
    })
}

fn use_of(nest: &Nest, buffer: usize, processor: &Processor) -> Option<Use> {
    let [(load, address)] = loads(nest, buffer).collect::<Vec<_>>()[..] else { return None };
    if let Some((_, length)) = address.lookup {
        let reach = address.at.strides.iter().zip(&nest.loops).map(|(stride, each)| stride * (each.extent as i64 - 1));
        let is_forward = address.at.offset >= 0 && reach.clone().all(|reach| reach >= 0);
        return (is_forward && address.at.offset + reach.sum::<i64>() < length).then_some(Use::LooksUp(length as u64));
    }
    let product = nest.matmul(false).filter(|_| nest.attention().is_none())?;
    let others =
        [nest.needed(&nest.stored(), |expr| expr == product.dot), nest.needed(&[product.sides[0].operand], |_| false)];
    (nest.plain_load(product.sides[1].operand) == Some(address) && !others.concat().contains(&load)).then_some(())?;
    let panels = PrepackedLayout::of(&product, address, panel_width(product.extents()[1], processor)?)?;
    let elements = nest.buffers[buffer].elements;
    let is_compact = panels.suits(elements) && panels.padded_elements() <= elements + elements / MOST_PADDING;
    is_compact.then_some(Use::Multiplies(panels))
}

/// The panels that suit all of a tensor's uses.
fn agreed(uses: &[Use]) -> Option<&PrepackedLayout> {
    let panels = uses.iter().find_map(|each| if let Use::Multiplies(panels) = each { Some(panels) } else { None })?;
    let suits = |each: &Use| match (each, &panels.dimensions[..]) {
        (Use::Multiplies(other), _) => other == panels,
        (Use::LooksUp(length), [row, rows]) => {
            (row.extent, row.along, rows.along) == (*length, MatmulDim::Depth, MatmulDim::Columns)
        }
        _ => false,
    };
    uses.iter().all(suits).then_some(panels)
}

/// Makes the load of `buffer`, which looks up a row, find it as a column of the panels.
fn look_up_in_panels(nest: &mut Nest, buffer: usize, panels: &PrepackedLayout) {
    let Some((load, &Address { lookup: Some((row, length)), .. })) = loads(nest, buffer).next() else { return };
    let (at, width) = (load.index(), panels.width as i64);
    let (new, map) =
        (|number| ExprId::new(at + number), |function, operands: &[ExprId]| ExprKind::Map(function, operands.into()));
    // The column starts at `row / width * width * length + row % width`.
    let start = [
        map(Elementwise::Cast, &[row]),
        ExprKind::Constant(Scalar::Int(width)),
        map(Elementwise::FloorDiv, &[new(0), new(1)]),
        ExprKind::Constant(Scalar::Int(width * (length - 1))),
        map(Elementwise::Mul, &[new(2), new(3)]),
        map(Elementwise::Add, &[new(4), new(0)]),
    ];
    let count = start.len();
    let later = nest.exprs[at..].iter_mut().flat_map(|expr| expr.kind.operands_mut());
    let stored = nest.stores.iter_mut().flat_map(|store| store.address.operands_mut().chain([&mut store.value]));
    later.chain(stored).filter(|expr| **expr >= load).for_each(|expr| *expr = ExprId::new(expr.index() + count));
    if let ExprKind::Load(address) = &mut nest.exprs[at].kind {
        address.lookup = Some((new(count - 1), 1));
        address.at.strides.iter_mut().chain([&mut address.at.offset]).for_each(|stride| *stride *= width);
    }
    nest.exprs.splice(at..at, start.map(|kind| Expr { kind, dtype: DType::I64 }));
}

/// Puts what it can of the first `stored` tensors in panels, given all that one device does.
pub fn choose(works: &mut [Work], stored: usize, processor: &Processor) -> BTreeMap<StorageId, PrepackedLayout> {
    let (mut uses, mut known) = (BTreeMap::<StorageId, Vec<Use>>::new(), FxHashMap::default());
    for work in works.iter() {
        let mut note = |buffer: usize, each: &mut dyn FnMut() -> Use| match work.buffers[buffer].home {
            Home::Storage(id) if id.index() < stored => uses.entry(id).or_default().push(each()),
            _ => {}
        };
        work.outputs.iter().for_each(|&buffer| note(buffer, &mut || Use::Other));
        for task in &work.tasks {
            for (number, (buffer, writes)) in task.job.buffers().into_iter().enumerate() {
                note(buffer, &mut || match &task.job {
                    Job::Launch { nest, arguments } if !writes && arguments[number] == Region::whole(buffer) => {
                        let each = || use_of(nest, number, processor).unwrap_or(Use::Other);
                        known.entry((nest, number)).or_insert_with(each).clone()
                    }
                    _ => Use::Other,
                });
            }
        }
    }
    let all: BTreeMap<_, _> = uses.iter().filter_map(|(&id, uses)| Some((id, agreed(uses)?.clone()))).collect();
    for Work { buffers, tasks, .. } in works {
        for task in tasks {
            let Job::Launch { nest, arguments } = &mut task.job else { continue };
            for (number, argument) in arguments.iter().enumerate() {
                let Home::Storage(id) = buffers[argument.buffer].home else { continue };
                let Some(panels) = all.get(&id) else { continue };
                nest.buffers[number].elements = panels.padded_elements();
                if loads(nest, number).any(|load| load.1.lookup.is_some()) {
                    look_up_in_panels(nest, number, panels);
                } else {
                    nest.buffers[number].prepacked_width = Some(panels.width);
                }
            }
        }
    }
    all
}
