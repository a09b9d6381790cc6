//! The tensors that the host hands to a plan's devices or collects from them.

use super::DeviceGraphs;
use tg_ir::check::{CheckedTensor, RangeCheck};
use tg_ir::ids::{StorageId, ValueId};
use tg_ir::layout::Layout;
use tg_ir::op::Op;
use tg_ir::plan::{Holders, Port, Signature, StoredTensor, ValueDomain};
use tg_ir::units::Seconds;

pub fn ports(graphs: &DeviceGraphs<'_>) -> (Vec<StoredTensor>, Vec<Signature>) {
    let module = &graphs.source;
    let stored = module.storage.iter().enumerate().filter_map(|(number, storage)| {
        let port = Port {
            name: storage.name.clone(),
            ty: storage.ty.clone(),
            layout: storage.layout.clone()?,
            holders: graphs.holders_of(number),
            domain: ValueDomain::Any,
        };
        Some(StoredTensor { kind: storage.kind, port })
    });
    (stored.collect(), (0..module.entries.len()).map(|number| signature(graphs, number)).collect())
}

fn signature(graphs: &DeviceGraphs<'_>, number: usize) -> Signature {
    let module = &graphs.source;
    let entry = &module.entries[number];
    let or_replicated = |layout: Option<Layout>| layout.unwrap_or_else(|| Layout::replicated(graphs.mesh()));
    let holders = |side: usize, at: usize| match &graphs.segmented {
        Some(whole) => graphs.holders(whole.holders_of(whole.ports[number][side][at])),
        None => Holders::All,
    };
    let inputs = entry.inputs.iter().enumerate().map(|(at, input)| {
        let node = entry.graph.nodes().find(|(_, node)| node.op == Op::Input(at));
        Port {
            name: input.name.clone(),
            ty: input.ty.clone(),
            layout: or_replicated(node.and_then(|(_, node)| node.layout.clone())),
            holders: holders(0, at),
            domain: ValueDomain::Any,
        }
    });
    let mut fetched = 0;
    let mut fetch = |name: String, value: ValueId| {
        let node = &entry.graph[value];
        let layout = or_replicated(node.layout.clone());
        fetched += 1;
        Port { name, ty: node.ty.clone(), layout, holders: holders(1, fetched - 1), domain: ValueDomain::Any }
    };
    let outputs = entry.outputs.iter().map(|(name, value)| fetch(name.clone(), *value)).collect();
    let mut checks = Vec::new();
    for check in &entry.checks {
        let name = || format!("the {} at {}", check.rule.noun, check.rule.origin.brief(&module.files));
        let RangeCheck { mut tensor, rule } = check.map(|&value| fetch(name(), value));
        // A plan numbers only the stored tensors that it has, and one that it lacks affects no result.
        if let CheckedTensor::Stored(storage) = &mut tensor {
            if module.storage[storage.index()].layout.is_none() {
                continue;
            }
            let earlier = module.storage[..storage.index()].iter().filter(|stored| stored.layout.is_some());
            *storage = StorageId::new(earlier.count());
        }
        checks.push(RangeCheck { tensor, rule });
    }
    Signature { name: entry.name.clone(), inputs: inputs.collect(), outputs, predicted: Seconds(0.0), checks }
}
