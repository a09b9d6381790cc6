//! The **arrange** pass: fits a device's kernels, and the weights that they read, to its processor.
//!
//! | Module | On | Does |
//! | --- | --- | --- |
//! | `panels` | CPUs | stores weights in the order in which matmuls read them |
//! | `stage` | GPUs | gives a small operand a dense copy, so that tensor cores can fetch it by themselves |
//! | `split` | both | cuts a long sum that would leave most of the processor idle into parts |
//! | `twins` | GPUs | runs neighbouring launches of one kernel as one |

mod panels;
mod split;
mod stage;
mod twins;

use crate::fuse::{Home, Job, Region, Task, Work};
use crate::numbering::Numbering;
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;
use tg_ir::ids::{ExprId, StorageId};
use tg_ir::kernel::{Address, Affine, Expr, ExprKind, KernelBuffer, Nest, PrepackedLayout};
use tg_ir::types::DType;
use tg_ir::units::Bytes;
use tg_topology::Processor;

/// Arranges all that one device does, and tells which of the first `stored` tensors it wants in panels.
pub fn arrange(works: &mut [Work], stored: usize, processor: &Processor) -> BTreeMap<StorageId, PrepackedLayout> {
    let is_gpu = matches!(processor, Processor::Cuda { .. });
    let panels = if is_gpu { BTreeMap::new() } else { panels::choose(works, stored, processor) };
    for work in works {
        divide(work, |nest| stage::stage(nest, processor));
        divide(work, |nest| split::split(nest, processor));
        if is_gpu {
            twins::join(work);
        }
    }
    panels
}

/// Two nests that do the work of one. Both have all its buffers, and then some new ones that the first hands to the second.
type Halves = [Nest; 2];

/// Replaces each launch that `halve` has an answer for by two.
fn divide(work: &mut Work, halve: impl Fn(&Nest) -> Option<Halves>) {
    let mut known = FxHashMap::<Nest, Option<Halves>>::default();
    for task in std::mem::take(&mut work.tasks) {
        if let Job::Launch { nest, arguments } = &task.job {
            if !known.contains_key(nest) {
                known.insert(nest.clone(), halve(nest));
            }
            if let Some(halves) = &known[nest] {
                let new = halves[0].buffers[arguments.len()..].iter().map(|buffer| {
                    Region::whole(work.add_buffer(Bytes(buffer.elements * buffer.dtype.size()), Home::Call))
                });
                let all: Vec<Region> = arguments.iter().copied().chain(new).collect();
                work.tasks.extend(halves.iter().map(|half| Task { job: launch(half, &all), ..task.clone() }));
                continue;
            }
        }
        work.tasks.push(task);
    }
}

/// The launch of a nest, without the expressions and buffers that its stores do not need.
fn launch(nest: &Nest, arguments: &[Region]) -> Job {
    let needed = nest.needed(&nest.stored(), |_| false);
    let (mut numbering, mut used) = (Numbering::new(), Vec::new());
    let mut rename = |address: &mut Address| {
        let (number, is_new) = numbering.number(address.buffer);
        used.extend(is_new.then_some(address.buffer));
        address.buffer = number;
    };
    let renumber = |expr: &mut ExprId| *expr = ExprId::new(needed.partition_point(|other| other < expr));
    let mut stores = nest.stores.clone();
    for store in &mut stores {
        rename(&mut store.address);
        store.address.operands_mut().chain([&mut store.value]).for_each(renumber);
    }
    let mut exprs: Vec<Expr> = needed.iter().map(|expr| nest.exprs[expr.index()].clone()).collect();
    for Expr { kind, .. } in &mut exprs {
        kind.operands_mut().into_iter().for_each(renumber);
        if let ExprKind::Load(address) = kind {
            rename(address);
        }
    }
    let buffers = used.iter().map(|&buffer| nest.buffers[buffer]).collect();
    let nest = Nest { buffers, loops: nest.loops.clone(), exprs, stores, copies: nest.copies };
    Job::Launch { nest, arguments: used.iter().map(|&buffer| arguments[buffer]).collect() }
}

/// Adds a buffer that has an element for each iteration of `loops`, in row-major order, and gives its address.
fn dense(nest: &mut Nest, loops: &[usize], dtype: DType) -> Address {
    let mut strides = vec![0; nest.loops.len()];
    let mut elements = 1;
    for &number in loops.iter().rev().filter(|&&number| nest.loops[number].extent > 1) {
        strides[number] = elements as i64;
        elements *= nest.loops[number].extent;
    }
    nest.buffers.push(KernelBuffer::whole(dtype, elements));
    Address { buffer: nest.buffers.len() - 1, at: Affine { offset: 0, strides }, lookup: None, mask: None }
}
