//! The record of each collective: what it is called, how large it is and why it exists.

use super::expansion::Expansion;
use super::reshard::Roles;
use super::shard_op::Placed;
use tg_ir::graph::Graph;
use tg_ir::ids::ValueId;
use tg_ir::layout::Placement;
use tg_ir::module::Module;
use tg_ir::op::Op;
use tg_ir::plan::{Collective, CollectiveAlgorithm, CollectiveKind};
use tg_ir::text;
use tg_ir::units::Bytes;

/// The record of why `value` communicates. `shown` keeps the text of the layouts before and after for others of its expansion.
pub fn describe(
    module: &Module,
    (entry, graph): (usize, &Graph),
    value: ValueId,
    placed: &Placed<'_>,
    expansion: &Expansion,
    shown: &mut Option<[String; 2]>,
) -> Collective {
    let mesh = module.placed_mesh().expect("the module is partitioned");
    let (node, source) = (&graph[value], &graph[graph[value].operands[0]]);
    let (ty, from) = placed.operands[0];
    let [before, after] = shown.get_or_insert_with(|| {
        [(from, ty), (placed.layout, placed.ty)].map(|(layout, ty)| text::layout(layout, &ty.shape, mesh))
    });
    let subject = source
        .name
        .as_deref()
        .map_or_else(|| format!("the result of {}", source.op.name()), |name| format!("{name:?}"));
    let (mut shape, mut joined, mut element) = (ty.shape.clone(), from.clone(), ty.dtype.size());
    let (mut kind, axes, reason) = if let Op::Scan { axis } | Op::TopK { axis } = node.op {
        let axes = placed.combined_axes();
        shape[axis] =
            mesh.group_size(&axes) as u64 * if node.op == (Op::Scan { axis }) { 1 } else { node.ty.shape[axis] };
        let reason = format!("{subject} is {before}, so {} combines a summary of each shard", node.op.name());
        (CollectiveKind::AllGather, axes, reason)
    } else if node.op.attention().is_some() {
        let axes = placed.combined_axes();
        (shape[4], element) = (mesh.group_size(&axes) as u64, size_of::<f32>() as u64);
        (CollectiveKind::AllGather, axes, "attention's keys are split, so it gathers each shard's log-sum-exp".into())
    } else {
        let onward = std::iter::successors(graph.users(value).last(), |&user| graph.users(user).last());
        let user = onward.map(|user| &graph[user]).find(|user| user.op != Op::Reshard);
        let demand = user.map_or("the entry's result".into(), |user| {
            format!("{} at {}", user.op.name(), user.origin.brief(&module.files))
        });
        let roles = Roles::of(from, placed.layout);
        let reason = format!("{subject} is {before}, but {demand} needs {after}");
        (roles.kind(from, placed.layout), roles.group, reason)
    };
    axes.iter().for_each(|axis| joined.0[axis.index()] = Placement::Replicated);
    let mut elements = joined.shard(&shape, mesh, 0).elements();
    if kind == CollectiveKind::Permute {
        if expansion.sends().all(|sends| sends.len() == mesh.group_size(&axes)) {
            kind = CollectiveKind::AllToAll;
        } else {
            elements = expansion.sends().map(|sends| sends.iter().map(|piece| piece.elements).sum()).max().unwrap_or(0);
        }
    }
    let bytes = Bytes(elements * element);
    Collective {
        entry,
        kind,
        axes,
        bytes,
        origin: node.origin,
        reason,
        algorithm: CollectiveAlgorithm::Direct,
        bucket: None,
    }
}
