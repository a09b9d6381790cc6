//! The **ports** of a plan: the tensors that the host gives to its devices or collects from them.

use super::device_graphs::DeviceGraphs;
use tg_ir::check::{CheckedTensor, RangeCheck};
use tg_ir::ids::{StorageId, ValueId};
use tg_ir::layout::Layout;
use tg_ir::module::Entry;
use tg_ir::op::Op;
use tg_ir::plan::{Holders, Port, Signature, StoredTensor, ValueDomain};
use tg_ir::types::TensorType;
use tg_ir::units::Seconds;

/// The stored tensors that some entry uses.
pub fn stored_tensors(graphs: &DeviceGraphs<'_>) -> Vec<StoredTensor> {
    let mut tensors = Vec::new();
    for (number, stored) in graphs.source.storage.iter().enumerate() {
        let Some(layout) = &stored.layout else { continue };
        let holders = graphs.storage_holders(StorageId::new(number));
        let port = port(stored.name.clone(), &stored.ty, layout.clone(), holders);
        tensors.push(StoredTensor { kind: stored.kind, port });
    }
    tensors
}

/// The signature of each entry, without its predicted time.
pub fn signatures(graphs: &DeviceGraphs<'_>) -> Vec<Signature> {
    let mut signatures = Vec::new();
    for (entry_number, entry) in graphs.source.entries.iter().enumerate() {
        let mut builder = SignatureBuilder { graphs, entry, entry_number, fetched_count: 0 };
        let inputs = (0..entry.inputs.len()).map(|number| builder.input_port(number)).collect();
        let outputs =
            entry.outputs.iter().map(|(name, value)| builder.next_fetched_port(name.clone(), *value)).collect();
        let checks = entry.checks.iter().filter_map(|check| builder.range_check(check)).collect();
        signatures.push(Signature { name: entry.name.clone(), inputs, outputs, predicted: Seconds(0.0), checks });
    }
    signatures
}

/// Its domain is narrowed later, by [`crate::domains`].
fn port(name: String, ty: &TensorType, layout: Layout, holders: Holders) -> Port {
    Port { name, ty: ty.clone(), layout, holders, domain: ValueDomain::Any }
}

struct SignatureBuilder<'a> {
    graphs: &'a DeviceGraphs<'a>,
    entry: &'a Entry,
    entry_number: usize,
    /// How many of the values of [`Entry::fetched`] have their port.
    fetched_count: usize,
}

impl SignatureBuilder<'_> {
    fn input_port(&self, number: usize) -> Port {
        let input = &self.entry.inputs[number];
        // An input that nothing uses has no node.
        let node = self.entry.graph.nodes().map(|(_, node)| node).find(|node| node.op == Op::Input(number));
        let layout = self.or_replicated(node.and_then(|node| node.layout.as_ref()));
        let holders = match &self.graphs.segmented {
            Some(segmented) => {
                let slot = segmented.ports[self.entry_number].inputs[number];
                self.graphs.holders(&segmented.slots[slot].port_holders())
            }
            None => Holders::All,
        };
        port(input.name.clone(), &input.ty, layout, holders)
    }

    /// It must be called in the order of [`Entry::fetched`]: the outputs, and then the computed values that are
    /// checked.
    fn next_fetched_port(&mut self, name: String, value: ValueId) -> Port {
        let node = &self.entry.graph[value];
        let holders = match &self.graphs.segmented {
            Some(segmented) => {
                let slot = segmented.ports[self.entry_number].outputs[self.fetched_count];
                self.graphs.holders(&segmented.slots[slot].port_holders())
            }
            None => Holders::All,
        };
        self.fetched_count += 1;
        port(name, &node.ty, self.or_replicated(node.layout.as_ref()), holders)
    }

    /// None for a check of a stored tensor that the plan lacks, which affects no result.
    fn range_check(&mut self, check: &RangeCheck<ValueId>) -> Option<RangeCheck<Port>> {
        let module = &self.graphs.source;
        let mut check = check.map(|&value| {
            let name = format!("the {} at {}", check.rule.noun, check.rule.origin.brief(&module.files));
            self.next_fetched_port(name, value)
        });
        if let CheckedTensor::Stored(storage) = &mut check.tensor {
            let is_used = module.storage[storage.index()].layout.is_some();
            if !is_used {
                return None;
            }
            *storage = self.graphs.id_in_plan(*storage);
        }
        Some(check)
    }

    fn or_replicated(&self, layout: Option<&Layout>) -> Layout {
        layout.cloned().unwrap_or_else(|| Layout::replicated(self.graphs.mesh()))
    }
}
