//! Lets a result take the place of an operand that nothing else needs, and puts new values of params and state
//! straight into their own buffers wherever the old ones are no longer read.

use super::tasks::{Home, Job, Region, Task, Work, Write};
use tg_ir::ids::ExprId;
use tg_ir::kernel::{ExprKind, Nest, NestKind};
use tg_ir::units::Bytes;

/// Whether a job that defines a buffer of `bytes` could put it where `buffer` is.
fn can_overwrite(job: &Job, buffer: usize, bytes: Bytes) -> bool {
    match job {
        Job::Copy { from, bytes: copied, .. } => *from == Region::whole(buffer) && *copied == bytes,
        Job::Launch { nest, arguments } => {
            let store = &nest.stores[0].address;
            // A matmul reads its operands many times, but runs its epilogue once for each element.
            let multiplied = nest.matmul(false).map_or(vec![], |product| nest.needed(&[product.dot], |_| false));
            let reads_in_step = (0..).map(ExprId).zip(&nest.exprs).all(|(number, expr)| match &expr.kind {
                ExprKind::Load(load) if arguments[load.buffer].buffer == buffer => {
                    arguments[load.buffer] == Region::whole(buffer)
                        && !multiplied.contains(&number)
                        && nest.buffers[load.buffer] == nest.buffers[store.buffer]
                        && (&load.at, load.lookup, load.mask) == (&store.at, None, None)
                }
                _ => true,
            });
            let stored = nest.loops.iter().zip(&store.at.strides).filter(|(_, stride)| **stride != 0);
            let fills = stored.map(|(each, _)| each.extent).product::<u64>() == nest.buffers[store.buffer].elements;
            matches!(nest.kind(), NestKind::Map | NestKind::Rows | NestKind::Matmul) && fills && reads_in_step
        }
        Job::Exchange { .. } => false,
    }
}

/// Makes an argument that has become the stored one, the first, the same argument.
fn merge_with_stored(nest: &mut Nest, arguments: &mut Vec<Region>) {
    let Some(twin) = (1..arguments.len()).find(|&number| arguments[number] == arguments[0]) else { return };
    arguments.remove(twin);
    nest.buffers.remove(twin);
    for expr in &mut nest.exprs {
        if let ExprKind::Load(load) = &mut expr.kind {
            load.buffer = if load.buffer == twin { 0 } else { load.buffer - usize::from(load.buffer > twin) };
        }
    }
}

pub fn reuse_buffers(work: &mut Work, mut writes: Vec<Write>) {
    let count = work.buffers.len();
    // One more than the number of the last task that uses each buffer.
    let mut needed_until = vec![0; count];
    for (number, task) in work.tasks.iter().enumerate() {
        task.job.buffers().into_iter().for_each(|(buffer, _)| needed_until[buffer] = number + 1);
    }
    let (mut destined, mut is_replaced) = (vec![None; count], vec![false; count]);
    for write in &writes {
        (destined[write.value], is_replaced[write.storage]) = (Some(write.storage), true);
    }
    let kept = work.outputs.iter().copied().chain(writes.iter().map(|write| write.value)).chain(work.lent());
    kept.for_each(|buffer| needed_until[buffer] = usize::MAX);
    let (mut renamed, mut is_defined): (Vec<usize>, _) = ((0..count).collect(), vec![false; count]);
    for (number, Task { job, .. }) in work.tasks.iter_mut().enumerate() {
        let defined = job.buffers().into_iter().find(|&(buffer, writes)| writes && !is_defined[buffer]);
        job.regions_mut().into_iter().for_each(|(region, _)| region.buffer = renamed[region.buffer]);
        let Some((result, _)) = defined else { continue };
        is_defined[result] = true;
        let bytes = work.buffers[result].bytes;
        let is_free = |&buffer: &usize| {
            needed_until[buffer] <= number || needed_until[buffer] == number + 1 && can_overwrite(job, buffer, bytes)
        };
        // A stored tensor's buffer is lent only to a copy that is then changed in place, such as a cache's.
        let may_lend = |&buffer: &usize| {
            let is_lent =
                work.buffers[buffer].home == Home::Call || is_replaced[buffer] && matches!(job, Job::Copy { .. });
            buffer != result && work.buffers[buffer].bytes == bytes && is_lent
        };
        let operands = job.buffers().into_iter().map(|(buffer, _)| buffer).filter(may_lend);
        if let Some(place) = destined[result].into_iter().chain(operands).find(is_free) {
            (renamed[result], needed_until[place]) = (place, needed_until[result]);
            job.regions_mut().into_iter().for_each(|(region, _)| region.buffer = renamed[region.buffer]);
            if let Job::Launch { nest, arguments } = job {
                merge_with_stored(nest, arguments);
            }
        }
    }
    work.tasks.retain(|task| !matches!(task.job, Job::Copy { from, to, .. } if from == to));
    work.outputs
        .iter_mut()
        .chain(writes.iter_mut().map(|write| &mut write.value))
        .for_each(|buffer| *buffer = renamed[*buffer]);
    writes.retain(|write| write.value != write.storage && work.buffers[write.storage].bytes.0 > 0);
    copy_remaining(work, &mut writes);
}

/// Copies the new values that could not be made in place, first saving any old value that is itself a result.
fn copy_remaining(work: &mut Work, writes: &mut [Write]) {
    let copy = |work: &mut Work, from: usize, to: usize, origin| {
        let job = Job::Copy { from: Region::whole(from), to: Region::whole(to), bytes: work.buffers[to].bytes };
        work.tasks.push(Task { job, origin, name: None });
    };
    for number in 0..writes.len() {
        let Write { storage, origin, .. } = writes[number];
        if work.outputs.contains(&storage) || writes.iter().any(|write| write.value == storage) {
            let saved = work.add_buffer(work.buffers[storage].bytes, Home::Call);
            copy(work, storage, saved, origin);
            let results = work.outputs.iter_mut().chain(writes.iter_mut().map(|write| &mut write.value));
            results.filter(|buffer| **buffer == storage).for_each(|buffer| *buffer = saved);
        }
    }
    writes.iter().for_each(|write| copy(work, write.value, write.storage, write.origin));
}
