//! Why a module cannot be partitioned, said so that its author can act.

use super::Candidate;
use std::collections::BTreeSet;
use std::fmt::Write;
use tg_ir::ids::DeviceId;
use tg_ir::module::Module;
use tg_ir::op::Op;
use tg_ir::units::Bytes;

/// How many of the largest tensors a refusal names.
const NAMED: usize = 5;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum PartitionError {
    #[error("the module is already partitioned")]
    Partitioned,
    #[error("the topology has no {device}: its {count} devices are numbered from 0")]
    NoSuchDevice { device: DeviceId, count: usize },
    #[error("the list of devices must name at least one, and none twice")]
    DeviceList,
    #[error("calls are given for {name:?}, but the entries are {entries:?}")]
    NoSuchEntry { name: String, entries: Vec<String> },
    #[error("{at}: the mesh has {declared} devices, but there are {available} to use")]
    MeshSize { at: String, declared: usize, available: usize },
    #[error("the strategy cannot be satisfied: {0}")]
    Strategy(String),
    #[error("{at}: the batch cannot be split into micro-batches: a later matmul needs this result for the whole batch")]
    MixesBatch { at: String },
    #[error("{at}: a mesh has at most {most} axes")]
    Axes { at: String, most: usize },
    #[error("{at}: the pins cannot be satisfied")]
    Pins { at: String },
    #[error(
        "the model does not fit: the least that the search found is {needed} on {device}, whose limit is {limit}{details}"
    )]
    TooLarge { device: DeviceId, needed: Bytes, limit: Bytes, details: String },
}

/// The refusal for a plan, the smallest found, whose `rank` needs more than `limit`. `source` still has its pins.
pub fn too_large(source: &Module, least: &Candidate, rank: usize, limit: Bytes) -> PartitionError {
    let (module, mesh) = (&least.module, &least.plan.mesh);
    let is_held =
        |name: &str| least.plan.storage.iter().any(|own| own.port.name == name && own.port.holders.include(mesh, rank));
    let stored = module.storage.iter().zip(&source.storage).filter(|(own, _)| is_held(&own.name)).filter_map(
        |(storage, declared)| {
            Some((
                format!("{} {:?}", storage.kind, storage.name),
                &storage.ty,
                storage.layout.as_ref()?,
                storage.origin,
                declared.pin.is_some(),
            ))
        },
    );
    let computed = module.entries.iter().zip(&source.entries).flat_map(|(entry, declared)| {
        let kept = crate::fuse::stored_values(entry);
        let nodes = entry.graph.nodes().filter(move |(value, node)| {
            node.stage as usize % mesh.stages() == mesh.stage(rank)
                && (kept[value.index()] || node.op == Op::Reshard)
                && !matches!(node.op, Op::Read(_) | Op::Reshape)
        });
        nodes.filter_map(move |(_, node)| {
            let name = node
                .name
                .as_deref()
                .map_or_else(|| format!("the result of {}", node.op.name()), |name| format!("{name:?}"));
            let is_pinned = match node.op {
                Op::Input(input) => declared.inputs[input].pin.is_some(),
                _ => declared
                    .graph
                    .nodes()
                    .any(|(_, pin)| matches!(pin.op, Op::Pin(_)) && (pin.origin, &pin.ty) == (node.origin, &node.ty)),
            };
            Some((name, &node.ty, node.layout.as_ref()?, node.origin, is_pinned))
        })
    });
    let mut tensors: Vec<_> = (stored.chain(computed))
        .map(|(name, ty, layout, origin, is_pinned)| {
            (Bytes(layout.shard(&ty.shape, mesh, rank).elements() * ty.dtype.size()), name, ty, origin, is_pinned)
        })
        .collect();
    tensors.sort_by_key(|tensor| std::cmp::Reverse(tensor.0));
    // Of the like tensors of repeated blocks, one is named.
    let mut seen = BTreeSet::new();
    tensors.retain(|tensor| seen.insert((tensor.0, tensor.3, tensor.1.replace(|c: char| c.is_ascii_digit(), ""))));
    tensors.truncate(NAMED);
    let mut details = String::from("\nthe largest tensors there:");
    for (bytes, name, ty, origin, is_pinned) in &tensors {
        let pinned = if *is_pinned { ", pinned" } else { "" };
        _ = write!(details, "\n  {bytes:>9}  {name}: {ty} at {}{pinned}", module.locate(*origin));
    }
    let needed = least.plan.program(rank).arena;
    let weights = least.plan.storage.iter().map(|stored| &stored.port);
    let weights =
        Bytes(weights.filter_map(|port| Some(port.shard(mesh, rank)?.elements() * port.ty.dtype.size())).sum());
    let devices = (mesh.devices.len() as f64 * needed.0 as f64 / limit.0.max(1) as f64).ceil();
    let smaller =
        if weights.0 > needed.0 / 2 { "a narrower type for the weights" } else { "a smaller batch or other inputs" };
    _ = write!(
        details,
        "\nparams and state take {weights} in all\nwhat would help: {smaller}, or at least {devices} devices"
    );
    if tensors.iter().any(|tensor| tensor.4) {
        details += ", or loosening the pins above with `?`";
    }
    PartitionError::TooLarge { device: mesh.devices[rank], needed, limit, details }
}
