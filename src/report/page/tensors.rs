//! The tensors that the page can show the shards of, and the cuts of their dimensions.

use super::Page;
use crate::report::{abridged, alike, family, local_shape};
use rustc_hash::FxHashMap;
use serde_json::{Value, json};
use tg_ir::graph::Node;
use tg_ir::ids::AxisId;
use tg_ir::layout::{Mesh, Placement, ShardRanges, held_by};
use tg_ir::op::Op;
use tg_ir::spelling::stem;

/// The most runs of positions in the picture of one dimension. Each piece gets an equal share, and at least one.
const MOST_RUNS: usize = 512;

/// The positions that each member of a group has, along a dimension that the group's axes cut.
fn pieces(mesh: &Mesh, size: u64, cuts: &[(AxisId, &ShardRanges)]) -> Value {
    let axes: Vec<AxisId> = cuts.iter().map(|cut| cut.0).collect();
    let ranks = mesh.group(0, &axes);
    let piece = |&rank: &usize| {
        let set = held_by(mesh, rank, size, cuts);
        let runs: Value =
            set.runs().take((MOST_RUNS / ranks.len()).max(1)).map(|run| json!([run.start, run.end])).collect();
        json!({ "length": set.len(), "runs": runs })
    };
    json!({ "size": size, "axes": axes, "pieces": ranks.iter().map(piece).collect::<Value>() })
}

impl Page<'_> {
    /// Every value that has a name, is a result or is the last of its line, with those of repeated blocks as one.
    pub(super) fn tensors(&self) -> (Value, Value) {
        let (module, mesh) = (self.tracer.partitioned, &self.planned.outline().mesh);
        let (mut numbers, mut cuts, mut tensors) = (FxHashMap::default(), Vec::new(), Vec::new());
        for (number, entry) in module.entries.iter().enumerate() {
            let computed = || entry.graph.nodes().filter(|(_, node)| !matches!(node.op, Op::Constant(_)));
            let last: FxHashMap<_, _> = computed().map(|(value, node)| (node.origin, value)).collect();
            let named = computed().filter_map(|(value, node)| match (&node.op, &node.name) {
                (Op::Read(storage), _) => Some((module.storage[storage.index()].name.clone(), node)),
                (_, Some(name)) => Some((name.to_string(), node)),
                (op, None) => (last[&node.origin] == value || matches!(op, Op::Contract(_))).then(|| (op.name(), node)),
            });
            let outputs = entry.outputs.iter().map(|(name, value)| (name.clone(), &entry.graph[*value]));
            let outputs = outputs.filter(|(name, node)| node.name.as_deref() != Some(name));
            for same in alike(named.chain(outputs), |(name, node)| (stem(name), node.origin, &node.ty, &node.layout)) {
                let (name, node @ Node { ty, layout: Some(layout), .. }) = &same[0] else { continue };
                let dims = ty.shape.iter().enumerate().map(|(dim, &size)| {
                    *numbers.entry((size, layout.splits(dim))).or_insert_with_key(|(_, own)| {
                        cuts.push(pieces(mesh, size, own));
                        cuts.len() - 1
                    })
                });
                let partial =
                    layout.placements().filter(|(_, part)| matches!(part, Placement::Partial(_))).map(|(axis, _)| axis);
                tensors.push(json!({
                    "name": family(name, same.len()), "isNamed": node.name.is_some(), "entry": number, "site": self.site(node.origin),
                    "type": ty.to_string(), "element": ty.dtype.size(), "bytes": ty.bytes(), "layout": abridged(&self.tracer.layout(node)),
                    "local": local_shape(ty, layout, mesh), "isPinned": self.tracer.pin(number, node).is_some(),
                    "dims": dims.collect::<Vec<usize>>(), "partial": partial.collect::<Vec<AxisId>>(),
                }));
            }
        }
        (tensors.into(), cuts.into())
    }
}
