//! The tensors that the page can show the shards of, and how each of their dimensions is sharded.

use super::PageBuilder;
use crate::report::phrases::{abridged, local_shape, repeated_name};
use crate::report::{OrderedSet, group_by};
use rustc_hash::FxHashMap;
use serde_json::{Value, json};
use tg_ir::graph::Node;
use tg_ir::ids::AxisId;
use tg_ir::layout::{Mesh, Placement, ShardRanges, held_by};
use tg_ir::module::{Entry, Module};
use tg_ir::op::Op;
use tg_ir::spelling::stem;

/// The most ranges of positions in the picture of one dimension. Each shard gets an equal share, and at least one.
const MAX_RANGES: usize = 512;

pub(super) struct TensorData {
    pub tensors: Vec<Value>,
    /// The distinct dimensions of all tensors, which refer to them by index.
    pub sharded_dims: Vec<Value>,
}

/// A dimension, and the mesh axes that shard it.
#[derive(PartialEq, Eq, Hash)]
struct ShardedDim<'a> {
    size: u64,
    splits: Vec<(AxisId, &'a ShardRanges)>,
}

impl ShardedDim<'_> {
    /// The positions that each rank of one group along those axes holds.
    fn json(&self, mesh: &Mesh) -> Value {
        let axes: Vec<AxisId> = self.splits.iter().map(|&(axis, _)| axis).collect();
        let ranks = mesh.group(0, &axes);
        let ranges_per_shard = (MAX_RANGES / ranks.len()).max(1);
        let mut shards = Vec::new();
        for rank in ranks {
            let positions = held_by(mesh, rank, self.size, &self.splits);
            let ranges: Value =
                positions.runs().take(ranges_per_shard).map(|run| json!([run.start, run.end])).collect();
            shards.push(json!({ "length": positions.len(), "runs": ranges }));
        }
        json!({ "size": self.size, "axes": axes, "pieces": shards })
    }
}

struct ShownTensor<'a> {
    name: String,
    node: &'a Node,
}

/// Every value of `entry` that has a name, is a matmul, is the last of its line or is an output.
fn shown_tensors<'a>(module: &'a Module, entry: &'a Entry) -> Vec<ShownTensor<'a>> {
    let computed: Vec<_> = entry.graph.nodes().filter(|(_, node)| !matches!(node.op, Op::Constant(_))).collect();
    let last_of_line: FxHashMap<_, _> = computed.iter().map(|&(value, node)| (node.origin, value)).collect();
    let mut shown = Vec::new();
    for (value, node) in computed {
        let name = match (&node.op, &node.name) {
            (Op::Read(storage), _) => module.storage[storage.index()].name.clone(),
            (_, Some(name)) => name.to_string(),
            (op, None) if last_of_line[&node.origin] == value || matches!(op, Op::Contract(_)) => op.name(),
            _ => continue,
        };
        shown.push(ShownTensor { name, node });
    }
    for (name, value) in &entry.outputs {
        let node = &entry.graph[*value];
        if node.name.as_deref() != Some(name) {
            shown.push(ShownTensor { name: name.clone(), node });
        }
    }
    shown
}

impl PageBuilder<'_> {
    /// The tensors of repeated layers are listed once.
    pub(super) fn tensors(&self) -> TensorData {
        let module = self.tracer.partitioned;
        let mesh = &self.planned.outline().mesh;
        let mut sharded_dims = OrderedSet::default();
        let mut tensors = Vec::new();
        for (entry_index, entry) in module.entries.iter().enumerate() {
            let groups = group_by(shown_tensors(module, entry), |&ShownTensor { ref name, node }| {
                (stem(name), node.origin, &node.ty, &node.layout)
            });
            for repeats in groups {
                let node = repeats[0].node;
                let Node { ty, layout: Some(layout), .. } = node else { continue };
                let mut dim_indices = Vec::new();
                for (dim, &size) in ty.shape.iter().enumerate() {
                    let (index, _) = sharded_dims.insert_full(ShardedDim { size, splits: layout.splits(dim) });
                    dim_indices.push(index);
                }
                let partial = layout.placements().filter(|(_, placement)| matches!(placement, Placement::Partial(_)));
                let partial_axes: Vec<AxisId> = partial.map(|(axis, _)| axis).collect();
                tensors.push(json!({
                    "name": repeated_name(&repeats[0].name, repeats.len()),
                    "isNamed": node.name.is_some(),
                    "entry": entry_index,
                    "site": self.site(node.origin),
                    "type": ty.to_string(),
                    "element": ty.dtype.size(),
                    "bytes": ty.bytes(),
                    "layout": abridged(&self.tracer.layout_text(node)),
                    "local": local_shape(ty, layout, mesh),
                    "isPinned": self.tracer.pin_of(entry_index, node).is_some(),
                    "dims": dim_indices,
                    "partial": partial_axes,
                }));
            }
        }
        TensorData { tensors, sharded_dims: sharded_dims.iter().map(|dim| dim.json(mesh)).collect() }
    }
}
