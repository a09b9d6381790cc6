//! Joins the expressions and stores of two launches, if one kernel would do their work as well.

use super::loops::{AlignedNests, align};
use crate::Interner;
use crate::fuse::legality::MAX_FUSED_ROW_LENGTH;
use crate::fuse::tasks::{BufferAddress, TaskKind};
use tg_ir::ids::ExprId;
use tg_ir::kernel::{Address, Expr, ExprKind, KernelBuffer, LoopRole, Nest, NestKind, Store};
use tg_ir::op::Elementwise;

/// These bound a kernel's registers, its streams of memory and its time to compile.
const MAX_EXPRS: usize = 192;
const MAX_BUFFERS: usize = 16;
const MAX_STORES: usize = 6;
/// A reduction that stores along its rows, or passes over them twice, can no longer be split among blocks. That is no loss
/// if it has this many rows, or if they are this short.
const MIN_ROWS_TO_FILL: u64 = 128;
const MAX_UNSPLIT_ROW: u64 = 1 << 15;

#[derive(Clone, Copy)]
pub struct LaunchRef<'a> {
    pub nest: &'a Nest,
    pub arguments: &'a [BufferAddress],
}

impl<'a> LaunchRef<'a> {
    pub fn of(task: &'a TaskKind) -> Self {
        let TaskKind::Launch { nest, arguments } = task else { unreachable!("only launches are merged") };
        Self { nest, arguments }
    }

    /// Its accesses that could be another kernel's too, stores first. A matmul offers only those of its epilogue.
    fn plain_accesses(&self) -> Vec<&'a Address> {
        let mut accesses = match self.nest.matmul(false) {
            Some(matmul) if matmul.depth_range.is_some() => Vec::new(),
            Some(matmul) => self.nest.epilogue_addresses(&matmul),
            None => accesses(self.nest).collect(),
        };
        accesses.retain(|address| is_plain(address));
        accesses.reverse();
        accesses
    }

    fn argument(&self, address: &Address) -> (BufferAddress, KernelBuffer) {
        (self.arguments[address.buffer], self.nest.buffers[address.buffer])
    }

    /// Of two launches, that with more of this is the host.
    fn structure(&self) -> (bool, bool, u64) {
        let kind = self.nest.kind();
        let points = self.nest.loops.iter().map(|each| each.extent).product();
        (kind == NestKind::Matmul, kind == NestKind::Reduction, points)
    }
}

fn accesses(nest: &Nest) -> impl Iterator<Item = &Address> {
    let loads = nest.exprs.iter().filter_map(|expr| match &expr.kind {
        ExprKind::Load(address) => Some(address),
        _ => None,
    });
    loads.chain(nest.stores.iter().map(|store| &store.address))
}

fn is_plain(address: &Address) -> bool {
    address.lookup.is_none() && address.mask.is_none()
}

/// One launch for two, of which the second may read what the first stores. It stores only what `is_needed`.
pub fn merge_launches(launches: [LaunchRef<'_>; 2], is_needed: impl Fn(usize) -> bool) -> Option<TaskKind> {
    let [first, second] = launches;
    let is_first_host = first.structure() >= second.structure();
    let [host, guest] = if is_first_host { [first, second] } else { [second, first] };
    if guest.nest.kind() == NestKind::Reduction && host.nest.kind() != NestKind::Reduction {
        return None;
    }
    let host_accesses = host.plain_accesses();
    let aligned = guest.plain_accesses().into_iter().find_map(|of_guest| {
        let of_host = host_accesses.iter().find(|of_host| host.argument(of_host) == guest.argument(of_guest))?;
        align(host.nest, guest.nest, [&of_host.at, &of_guest.at])
    })?;
    keeps_accesses_contiguous(&aligned).then_some(())?;

    let nests = if is_first_host { [&aligned.host, &aligned.guest] } else { [&aligned.guest, &aligned.host] };
    let mut joiner = NestJoiner::default();
    for (nest, launch) in nests.into_iter().zip(launches) {
        joiner.append(LaunchRef { nest, ..launch })?;
    }
    let (arguments, buffers): (Vec<BufferAddress>, Vec<KernelBuffer>) = joiner.arguments.into_iter().unzip();
    let own_stores = joiner.stores.split_off(first.nest.stores.len());
    let mut stores = joiner.stores;
    stores.retain(|store| is_needed(arguments[store.address.buffer].buffer));
    stores.extend(own_stores);
    let joined = Nest { buffers, exprs: joiner.exprs.into_iter().collect(), stores, ..aligned.host };

    let merged = TaskKind::pruned_launch(&joined, &arguments);
    let nest = LaunchRef::of(&merged).nest;
    let is_small =
        nest.exprs.len() <= MAX_EXPRS && nest.buffers.len() <= MAX_BUFFERS && nest.stores.len() <= MAX_STORES;
    let has_own_sums = nest.kind() == NestKind::Pointwise || !nest.reduction_passes().is_empty();
    (is_small && has_own_sums && keeps_parallelism(nest)).then_some(merged)
}

/// A kernel that transposes has a schedule of its own, which suits no other work.
fn keeps_accesses_contiguous(aligned: &AlignedNests) -> bool {
    let Some(innermost) = aligned.innermost else { return true };
    let is_contiguous = |address: &Address| address.at.strides[innermost].abs() <= 1;
    let is_host_pointwise = aligned.host.kind() == NestKind::Pointwise;
    accesses(&aligned.guest).all(is_contiguous) && (!is_host_pointwise || accesses(&aligned.host).all(is_contiguous))
}

fn keeps_parallelism(nest: &Nest) -> bool {
    if nest.kind() != NestKind::Reduction {
        return true;
    }
    let reduced = nest.loops_of(&[LoopRole::Reduced]);
    let stores_along_row = |store: &Store| reduced.iter().any(|&number| store.address.at.strides[number] != 0);
    if nest.reduction_passes().len() == 1 && !nest.stores.iter().any(stores_along_row) {
        return true;
    }
    // Rows that run across memory are few for their length, since neighbouring ones share a vector.
    let is_across_memory = accesses(nest).any(|address| {
        let strides = &address.at.strides;
        let is_contiguous_across = nest.independent_loops().iter().any(|&number| strides[number] == 1);
        is_contiguous_across && reduced.iter().any(|&number| strides[number] != 0)
    });
    let longest_row =
        if nest.extent(LoopRole::Parallel) >= MIN_ROWS_TO_FILL { MAX_FUSED_ROW_LENGTH } else { MAX_UNSPLIT_ROW };
    nest.extent(LoopRole::Reduced) <= longest_row && !is_across_memory
}

/// Appends nests that have the same loops to one another, and merges equal expressions.
#[derive(Default)]
struct NestJoiner {
    arguments: Interner<(BufferAddress, KernelBuffer)>,
    exprs: Interner<Expr>,
    stores: Vec<Store>,
}

impl NestJoiner {
    /// Fails if the nest reads a result of an earlier one anywhere but where that has just been computed.
    fn append(&mut self, launch: LaunchRef<'_>) -> Option<()> {
        let mut new_ids: Vec<ExprId> = Vec::with_capacity(launch.nest.exprs.len());
        for mut expr in launch.nest.exprs.iter().cloned() {
            for operand in expr.kind.operands_mut() {
                *operand = new_ids[operand.index()];
            }
            if let ExprKind::Load(load) = &mut expr.kind {
                let buffer = launch.arguments[load.buffer].buffer;
                load.buffer = self.arguments.insert_full(launch.argument(load)).0;
                let is_same_buffer = |store: &&Store| self.arguments[store.address.buffer].0.buffer == buffer;
                if let Some(store) = self.stores.iter().find(is_same_buffer) {
                    is_same_element(launch.nest, &store.address, load).then_some(())?;
                    new_ids.push(self.as_stored(store.value));
                    continue;
                }
            }
            new_ids.push(self.intern(expr));
        }
        for store in &launch.nest.stores {
            let buffer = self.arguments.insert_full(launch.argument(&store.address)).0;
            let address = Address { buffer, ..store.address.clone() };
            self.stores.push(Store { address, value: new_ids[store.value.index()], add: false });
        }
        Some(())
    }

    fn intern(&mut self, expr: Expr) -> ExprId {
        ExprId::new(self.exprs.insert_full(expr).0)
    }

    /// A store rounds a value of 16 bits, and so must what takes the place of loading it.
    fn as_stored(&mut self, value: ExprId) -> ExprId {
        let Expr { kind, dtype } = &self.exprs[value.index()];
        let is_rounded = matches!(kind, ExprKind::Load(_) | ExprKind::Map(Elementwise::Cast, _));
        if is_rounded || dtype.widened() == *dtype {
            return value;
        }
        self.intern(Expr { kind: ExprKind::Map(Elementwise::Cast, vec![value]), dtype: *dtype })
    }
}

fn is_same_element(nest: &Nest, store: &Address, load: &Address) -> bool {
    let mut strides = nest.loops.iter().zip(store.at.strides.iter().zip(&load.at.strides));
    is_plain(load)
        && store.buffer == load.buffer
        && store.at.offset == load.at.offset
        && strides.all(|(own, (stored, loaded))| own.extent == 1 || stored == loaded)
}
