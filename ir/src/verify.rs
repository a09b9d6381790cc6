//! The verifier of modules, before and after partitioning.

use crate::check::CheckedTensor as Subject;
use crate::graph::{Node, Origin};
use crate::ids::AxisId;
use crate::layout::{Layout, Mesh, Pin, Placement};
use crate::microbatch::{Carry, Phase};
use crate::module::{Entry, Module, ModuleMesh};
use crate::op::{Op, OpPlacements, OpStrategy};
use crate::types::TensorType;
use std::collections::BTreeSet;

/// A broken rule, and what breaks it.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{entity}: {fault}")]
pub struct VerifyError {
    pub entity: String,
    pub fault: String,
}

type Checked = Result<(), String>;

fn require(holds: bool, fault: &str) -> Checked {
    if holds { Ok(()) } else { Err(fault.into()) }
}

fn distinct<T: Ord>(items: impl IntoIterator<Item = T>) -> bool {
    let mut seen = BTreeSet::new();
    items.into_iter().all(|item| seen.insert(item))
}

impl Module {
    pub fn verify(&self) -> Result<(), VerifyError> {
        let blame = |entity: String| move |fault| VerifyError { entity, fault };
        self.verify_mesh().map_err(blame("the mesh".into()))?;
        require(distinct(self.entries.iter().map(|entry| &entry.name)), "two have the same name")
            .map_err(blame("the entries".into()))?;
        for stored in &self.storage {
            self.verify_declaration(&stored.ty, stored.origin, stored.pin.as_ref())
                .and_then(|()| stored.layout.as_ref().map_or(Ok(()), |layout| self.verify_port(layout, &stored.ty)))
                .map_err(blame(format!("{} {:?}", stored.kind, stored.name)))?;
        }
        for entry in &self.entries {
            for (value, node) in entry.graph.nodes() {
                self.verify_node(entry, node)
                    .map_err(|fault| blame(format!("{value} of entry {:?}", entry.name))(fault))?;
            }
            self.verify_signature(entry).map_err(blame(format!("entry {:?}", entry.name)))?;
        }
        Ok(())
    }

    fn verify_mesh(&self) -> Checked {
        let axes = match &self.mesh {
            None => return Ok(()),
            Some(ModuleMesh::Declared { axes, .. } | ModuleMesh::Placed(Mesh { axes, .. })) => axes,
        };
        let count = axes.iter().try_fold(1usize, |count, axis| count.checked_mul(axis.size));
        require(count.is_some_and(|count| count > 0), "an axis is empty, or there are too many devices")?;
        require(distinct(axes.iter().map(|axis| &axis.name)), "two axes have the same name")?;
        let listed = self.placed_mesh().is_none_or(|mesh| Some(mesh.devices.len()) == count && distinct(&mesh.devices));
        require(listed, "it must list one distinct device for each rank")
    }

    fn verify_declaration(&self, ty: &TensorType, origin: Origin, pin: Option<&Pin>) -> Checked {
        require(ty.is_within_limits(), "the tensor is too large")?;
        require(origin.file.index() < self.files.len(), "its origin is in no file")?;
        let Some(pin) = pin else { return Ok(()) };
        let Some(ModuleMesh::Declared { axes, .. }) = &self.mesh else {
            return Err("a pin needs a declared mesh".into());
        };
        let named = || pin.dims.iter().flatten().flatten();
        require(
            pin.dims.len() == ty.rank() && distinct(named()) && named().all(|axis| axis.index() < axes.len()),
            "a pin has one part for each dimension, and names each axis of the mesh at most once",
        )
    }

    /// Checks the layout of a tensor that the host writes or reads.
    fn verify_port(&self, layout: &Layout, ty: &TensorType) -> Checked {
        require(self.placed_mesh().is_some_and(|mesh| layout.suits(&ty.shape, mesh)), "the layout does not suit it")?;
        require(
            layout.is_complete() && layout.partial_reduction().is_none(),
            "the host cannot read or write it in this layout",
        )
    }

    fn verify_signature(&self, entry: &Entry) -> Checked {
        let graph = &entry.graph;
        let sources = graph.nodes().map(|(_, node)| &node.op).filter(|op| matches!(op, Op::Input(_) | Op::Read(_)));
        require(distinct(sources), "an input or a stored tensor has two nodes")?;
        require(distinct(entry.inputs.iter().map(|input| &input.name)), "two inputs have the same name")?;
        require(distinct(entry.outputs.iter().map(|output| &output.0)), "two outputs have the same name")?;
        require(distinct(entry.writes.iter().map(|write| write.0)), "a stored tensor is written twice")?;
        require(entry.results().all(|value| value.index() < graph.len()), "a result is not in the graph")?;
        for input in &entry.inputs {
            self.verify_declaration(&input.ty, input.origin, input.pin.as_ref())?;
        }
        for check in &entry.checks {
            let ty = match check.tensor {
                Subject::Input(number) => entry.inputs.get(number).map(|input| &input.ty),
                Subject::Stored(stored) => self.storage.get(stored.index()).map(|stored| &stored.ty),
                Subject::Computed(value) => Some(&graph[value].ty),
            };
            require(ty.is_some_and(|ty| ty.dtype.is_integer()), "a check must be of a tensor of integers")?;
            require(check.rule.origin.file.index() < self.files.len(), "the origin of a check is in no file")?;
        }
        for node in entry.fetched().map(|value| &graph[value]) {
            node.layout.as_ref().map_or(Ok(()), |layout| self.verify_port(layout, &node.ty))?;
        }
        entry.writes.iter().try_for_each(|&(stored, value)| {
            let stored = self.storage.get(stored.index());
            let matches =
                stored.is_some_and(|stored| stored.ty == graph[value].ty && stored.layout == graph[value].layout);
            require(matches, "a write must have the type and layout of what it replaces")
        })
    }

    fn verify_node(&self, entry: &Entry, node: &Node) -> Checked {
        node.op.check(&entry.graph.operand_types(node), &node.ty).map_err(|error| error.to_string())?;
        self.verify_declaration(&node.ty, node.origin, if let Op::Pin(pin) = &node.op { Some(pin) } else { None })?;
        let declared = match node.op {
            Op::Input(number) => entry.inputs.get(number).is_some_and(|input| input.ty == node.ty),
            Op::Read(stored) => self
                .storage
                .get(stored.index())
                .is_some_and(|stored| stored.ty == node.ty && stored.layout == node.layout),
            _ => true,
        };
        require(declared, "it differs from its declaration")?;
        verify_phase(entry, node)?;
        match (self.placed_mesh(), &node.layout) {
            (None, None) => require(node.op != Op::Reshard, "only a partitioned module changes layouts"),
            (Some(mesh), Some(layout)) => verify_layouts(entry, node, layout, mesh),
            _ => Err("values have layouts exactly when the mesh is placed".into()),
        }
    }
}

/// Checks that a value of one turn leaves it only through a total, and goes through the stages in the order of its phase.
fn verify_phase(entry: &Entry, node: &Node) -> Checked {
    let Some(turns) = entry.micro_batching else {
        return require(
            !matches!(node.op, Op::Carry(Carry::MicroBatchIndex | Carry::Accumulator)),
            "the entry has no turns",
        );
    };
    let is_in_order = |from: &Node| match (from.phase, node.phase) {
        _ if matches!(from.op, Op::Constant(_)) => true,
        (earlier, later) if from.op == Op::Carry(Carry::Accumulator) => {
            earlier.is_per_micro_batch() && later == Phase::Update
        }
        (Phase::Forward, Phase::Forward) => from.stage <= node.stage,
        (Phase::Backward, Phase::Backward) => from.stage >= node.stage,
        (earlier, Phase::Update) => !earlier.is_per_micro_batch(),
        (earlier, later) => earlier <= later,
    };
    let holds = turns.count > 1 && node.operands.iter().all(|&operand| is_in_order(&entry.graph[operand]));
    require(holds, "an operand is of a phase or stage that cannot reach it")
}

/// Checks that each device can compute its shard of `node` from its shards of the operands.
fn verify_layouts(entry: &Entry, node: &Node, layout: &Layout, mesh: &Mesh) -> Checked {
    require(layout.suits(&node.ty.shape, mesh), "the layout does not suit its shape and the mesh")?;
    let operands: Vec<&Layout> =
        node.operands.iter().filter_map(|&operand| entry.graph[operand].layout.as_ref()).collect();
    if node.op == Op::Reshard {
        let sums_bools =
            layout.partial_reduction().is_some_and(|owed| owed.combiner().result(&[node.ty.dtype; 2]).is_none());
        return require(operands[0].is_complete() && !sums_bools, "the layout cannot be reached from its operand's");
    }
    let sharding = entry.graph.sharding_rule(node);
    let mut splits: Vec<(AxisId, usize, _)> = Vec::new();
    for (axis, result) in layout.placements() {
        let operands = operands.iter().map(|layout| layout.0[axis.index()].clone()).collect();
        match sharding.strategy_of(&OpPlacements { operands, result: Placement::clone(result) }) {
            None => {
                return Err(format!(
                    "along {:?} it cannot get its layout from its operands'",
                    mesh.axes[axis.index()].name
                ));
            }
            Some(OpStrategy::Split { factor, cut }) if sharding.needs_interval(factor) => {
                splits.push((axis, factor, cut))
            }
            Some(_) => {}
        }
    }
    let consecutive = splits.iter().all(|(_, factor, _)| {
        let cuts = splits.iter().filter(|split| split.1 == *factor).map(|(axis, _, cut)| (*axis, cut));
        crate::layout::gives_intervals(mesh, &cuts.collect::<Vec<_>>())
    });
    require(consecutive, "each device must have consecutive positions")
}
