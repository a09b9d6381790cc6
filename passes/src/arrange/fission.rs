//! Kernel fission: replaces a launch by two, of which the first hands its results to the second in a workspace.

use crate::fuse::{BufferAddress, BufferKind, Task, TaskKind, TaskList};
use rustc_hash::FxHashMap;
use tg_ir::kernel::{Address, Affine, KernelBuffer, Nest};
use tg_ir::types::DType;
use tg_ir::units::Bytes;

/// Two nests that do the work of one. Both have all its buffers, and then those of the workspace. Either may have
/// buffers and expressions that it does not need, which are dropped when it is launched.
pub struct KernelPair {
    pub producer: Nest,
    pub consumer: Nest,
}

/// Replaces each launch for which `split` has an answer. `purpose` names the rewrite in the log.
pub fn split_launches(list: &mut TaskList, purpose: &str, split: impl Fn(&Nest) -> Option<KernelPair>) {
    // The layers of a model repeat a few kernels many times.
    let mut cache = FxHashMap::<Nest, Option<KernelPair>>::default();
    for task in std::mem::take(&mut list.tasks) {
        let TaskKind::Launch { nest, arguments } = &task.kind else {
            list.tasks.push(task);
            continue;
        };
        if !cache.contains_key(nest) {
            cache.insert(nest.clone(), split(nest));
        }
        let Some(KernelPair { producer, consumer }) = &cache[nest] else {
            list.tasks.push(task);
            continue;
        };
        tracing::debug!(name = task.name.as_deref(), line = task.origin.line, "{purpose}: one launch becomes two");

        let mut all_arguments = arguments.clone();
        for workspace in &producer.buffers[arguments.len()..] {
            let bytes = Bytes(workspace.elements * workspace.dtype.size());
            all_arguments.push(BufferAddress::start_of(list.add_buffer(bytes, BufferKind::Temporary)));
        }
        for half in [producer, consumer] {
            let launch = TaskKind::pruned_launch(half, &all_arguments);
            list.tasks.push(Task { kind: launch, origin: task.origin, name: task.name.clone() });
        }
    }
}

/// Adds a buffer that has an element for each iteration of `loops`, in row-major order, and gives its address.
pub fn add_workspace(nest: &mut Nest, loops: &[usize], dtype: DType) -> Address {
    let mut strides = vec![0; nest.loops.len()];
    let mut elements = 1;
    for &number in loops.iter().rev() {
        let extent = nest.loops[number].extent;
        if extent > 1 {
            strides[number] = elements as i64;
            elements *= extent;
        }
    }
    nest.buffers.push(KernelBuffer::whole(dtype, elements));
    Address { buffer: nest.buffers.len() - 1, at: Affine { offset: 0, strides }, lookup: None, mask: None }
}
