//! Weight prepacking: stores the weights of a CPU's matmuls in a [`PrepackedLayout`], so that they are packed into
//! panels once, at load, and not in every call.
//!
//! There is still only one copy of a tensor. So it is prepacked only if nothing writes it, and if everything that reads
//! it is a matmul that wants the same layout, or looks up whole columns, as a tied embedding does.

use crate::fuse::{BufferAddress, BufferKind, TaskKind, TaskList};
use crate::select::prepacked_width;
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;
use tg_ir::ids::{ExprId, StorageId};
use tg_ir::kernel::{Address, Expr, ExprKind, MatmulDim, Nest, PrepackedLayout};
use tg_ir::op::Elementwise;
use tg_ir::types::{DType, Scalar};
use tg_topology::Processor;

/// The padding of the last panel may add one element for every so many of the tensor.
const MIN_ELEMENTS_PER_PADDING: u64 = 8;

/// What one argument of a task asks of a stored tensor.
#[derive(Clone)]
enum WeightUse {
    /// It is the second operand of a matmul that would like this layout.
    Matmul(PrepackedLayout),
    /// It picks rows by a lookup.
    RowLookup { row_length: u64 },
    /// Anything else, which needs it row-major.
    Other,
}

/// Prepacks what it can of the first `storage_count` stored tensors, given all that one device does.
pub fn prepack_weights(
    lists: &mut [TaskList],
    storage_count: usize,
    processor: &Processor,
) -> BTreeMap<StorageId, PrepackedLayout> {
    let mut layouts = BTreeMap::new();
    for (storage, uses) in collect_uses(lists, storage_count, processor) {
        let Some(layout) = first_wanted_layout(&uses) else { continue };
        if uses.iter().all(|weight_use| weight_use.accepts(layout)) {
            tracing::debug!(%storage, panel_width = layout.width, "prepacked for its matmuls");
            layouts.insert(storage, layout.clone());
        } else {
            tracing::debug!(%storage, "not prepacked: it is written, or another reader needs another order");
        }
    }
    for list in lists {
        read_prepacked(list, &layouts);
    }
    layouts
}

fn collect_uses(
    lists: &[TaskList],
    storage_count: usize,
    processor: &Processor,
) -> BTreeMap<StorageId, Vec<WeightUse>> {
    let mut uses = BTreeMap::<StorageId, Vec<WeightUse>>::new();
    // By nest and argument, since the layers of a model repeat a few kernels many times.
    let mut cache = FxHashMap::<(&Nest, usize), WeightUse>::default();
    for list in lists {
        for &buffer in &list.outputs {
            if let Some(storage) = storage_in(list, buffer, storage_count) {
                uses.entry(storage).or_default().push(WeightUse::Other);
            }
        }
        for task in &list.tasks {
            for (number, (buffer, writes)) in task.kind.buffers().into_iter().enumerate() {
                let Some(storage) = storage_in(list, buffer, storage_count) else { continue };
                let weight_use = match &task.kind {
                    TaskKind::Launch { nest, arguments }
                        if !writes && arguments[number] == BufferAddress::start_of(buffer) =>
                    {
                        cache.entry((nest, number)).or_insert_with(|| classify_use(nest, number, processor)).clone()
                    }
                    _ => WeightUse::Other,
                };
                uses.entry(storage).or_default().push(weight_use);
            }
        }
    }
    uses
}

/// The stored tensor in a buffer, if it is one of the first `storage_count`.
fn storage_in(list: &TaskList, buffer: usize, storage_count: usize) -> Option<StorageId> {
    match list.buffers[buffer].kind {
        BufferKind::Storage(storage) if storage.index() < storage_count => Some(storage),
        _ => None,
    }
}

fn loads_of(nest: &Nest, buffer: usize) -> impl Iterator<Item = (ExprId, &Address)> {
    nest.exprs.iter().enumerate().filter_map(move |(number, expr)| match &expr.kind {
        ExprKind::Load(address) if address.buffer == buffer => Some((ExprId::new(number), address)),
        _ => None,
    })
}

fn classify_use(nest: &Nest, buffer: usize, processor: &Processor) -> WeightUse {
    let loads: Vec<_> = loads_of(nest, buffer).collect();
    let [(load, address)] = loads[..] else { return WeightUse::Other };
    match address.lookup {
        Some((_, row_length)) if stays_within_row(nest, address, row_length) => {
            WeightUse::RowLookup { row_length: row_length as u64 }
        }
        Some(_) => WeightUse::Other,
        None => wanted_layout(nest, load, address, processor).map_or(WeightUse::Other, WeightUse::Matmul),
    }
}

/// Whether the loops move an address only forwards, and only within the row that its lookup picks.
fn stays_within_row(nest: &Nest, address: &Address, row_length: i64) -> bool {
    let mut greatest = address.at.offset;
    for (stride, kernel_loop) in address.at.strides.iter().zip(&nest.loops) {
        let reach = stride * (kernel_loop.extent as i64 - 1);
        if reach < 0 {
            return false;
        }
        greatest += reach;
    }
    address.at.offset >= 0 && greatest < row_length
}

/// The layout that a nest would like for the tensor of `load`, if that is just the second operand of its matmul.
fn wanted_layout(nest: &Nest, load: ExprId, address: &Address, processor: &Processor) -> Option<PrepackedLayout> {
    let matmul = nest.matmul(false)?;
    let [rows, columns] = &matmul.sides;
    if nest.attention().is_some() || matmul.depth_range.is_some() || nest.plain_load(columns.operand) != Some(address) {
        return None;
    }
    let epilogue = nest.needed(&nest.stored_exprs(), |expr| expr == matmul.dot);
    let first_operand = nest.needed(&[rows.operand], |_| false);
    if epilogue.contains(&load) || first_operand.contains(&load) {
        return None;
    }
    let layout = PrepackedLayout::of(&matmul, address, prepacked_width(columns.axis.extent(), processor)?)?;
    let elements = nest.buffers[address.buffer].elements;
    let max_padded_elements = elements + elements / MIN_ELEMENTS_PER_PADDING;
    (layout.suits(elements) && layout.padded_elements() <= max_padded_elements).then_some(layout)
}

fn first_wanted_layout(uses: &[WeightUse]) -> Option<&PrepackedLayout> {
    uses.iter().find_map(|weight_use| match weight_use {
        WeightUse::Matmul(layout) => Some(layout),
        _ => None,
    })
}

impl WeightUse {
    fn accepts(&self, layout: &PrepackedLayout) -> bool {
        match (self, &layout.dimensions[..]) {
            (Self::Matmul(wanted), _) => wanted == layout,
            // Each row of the table must be one column of the matmul's operand.
            (Self::RowLookup { row_length }, [inner, outer]) => {
                inner.extent == *row_length && inner.along == MatmulDim::Depth && outer.along == MatmulDim::Columns
            }
            _ => false,
        }
    }
}

/// Has every kernel that reads a tensor in `layouts` expect it prepacked.
fn read_prepacked(list: &mut TaskList, layouts: &BTreeMap<StorageId, PrepackedLayout>) {
    for task in &mut list.tasks {
        let TaskKind::Launch { nest, arguments } = &mut task.kind else { continue };
        for (number, argument) in arguments.iter().enumerate() {
            let BufferKind::Storage(storage) = list.buffers[argument.buffer].kind else { continue };
            let Some(layout) = layouts.get(&storage) else { continue };
            nest.buffers[number].elements = layout.padded_elements();
            if loads_of(nest, number).any(|(_, address)| address.lookup.is_some()) {
                look_up_in_panels(nest, number, layout.width as i64);
            } else {
                nest.buffers[number].prepacked_width = Some(layout.width);
            }
        }
    }
}

/// Makes the load of `buffer`, which looks up a row, find that row as a column of a panel of `width`.
fn look_up_in_panels(nest: &mut Nest, buffer: usize, width: i64) {
    let Some((load, &Address { lookup: Some((row, row_length)), .. })) = loads_of(nest, buffer).next() else { return };

    // The column starts at `row / width * width * row_length + row % width`. With `panel = row / width`, that is
    // `panel * width * (row_length - 1) + row`. These expressions go just before the load.
    let mut inserted = Vec::new();
    let mut insert = |kind| {
        inserted.push(Expr { kind, dtype: DType::I64 });
        ExprId::new(load.index() + inserted.len() - 1)
    };
    let wide_row = insert(ExprKind::Map(Elementwise::Cast, vec![row]));
    let panel_columns = insert(ExprKind::Constant(Scalar::Int(width)));
    let panel = insert(ExprKind::Map(Elementwise::FloorDiv, vec![wide_row, panel_columns]));
    let skip_per_panel = insert(ExprKind::Constant(Scalar::Int(width * (row_length - 1))));
    let skip = insert(ExprKind::Map(Elementwise::Mul, vec![panel, skip_per_panel]));
    let column_start = insert(ExprKind::Map(Elementwise::Add, vec![skip, wide_row]));

    make_room(nest, load, inserted.len());
    if let ExprKind::Load(address) = &mut nest.exprs[load.index()].kind {
        // The elements of a column are a panel's width apart.
        address.lookup = Some((column_start, 1));
        address.at.offset *= width;
        for stride in &mut address.at.strides {
            *stride *= width;
        }
    }
    nest.exprs.splice(load.index()..load.index(), inserted);
}

/// Renumbers the references to `first` and all later expressions, for `count` new ones to be put before them.
fn make_room(nest: &mut Nest, first: ExprId, count: usize) {
    let in_exprs = nest.exprs[first.index()..].iter_mut().flat_map(|expr| expr.kind.operands_mut());
    let in_stores = nest.stores.iter_mut().flat_map(|store| store.address.operands_mut().chain([&mut store.value]));
    for reference in in_exprs.chain(in_stores) {
        if *reference >= first {
            *reference = ExprId::new(reference.index() + count);
        }
    }
}
