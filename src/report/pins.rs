//! Traces the values of a partitioned module back to the pins (sharding constraints) that fixed their layouts.
//!
//! Partitioning consumes the pins, so they are found in the module from before it, by name or by source line and type.

use rustc_hash::{FxHashMap, FxHashSet};
use tg_ir::graph::{Graph, Node, Origin};
use tg_ir::ids::ValueId;
use tg_ir::layout::{Layout, Pin, Placement};
use tg_ir::module::{Module, ModuleMesh};
use tg_ir::op::Op;
use tg_ir::spelling::stem;
use tg_ir::text;
use tg_ir::types::TensorType;

/// A pin further than this many ops from a value is not taken to be the cause of its layout.
const MAX_PIN_DISTANCE: usize = 12;
/// The most pins that are named for one value.
const MAX_NEAREST_PINS: usize = 2;

/// What a pin is on.
#[derive(Clone, Debug, PartialEq)]
enum PinSubject {
    /// All params and state whose names have this stem.
    Stored(String),
    Input {
        entry: usize,
        name: String,
    },
    /// The expressions of this type that are pinned on the line.
    Expression(TensorType),
}

/// A pin as the user wrote it, which in repeated layers stands for many.
#[derive(Clone, Debug, PartialEq)]
pub struct SourcePin {
    subject: PinSubject,
    pub origin: Origin,
    /// Such as `the pin [_, model] of "up" at line 4`.
    pub text: String,
}

impl SourcePin {
    /// Takes this pin out of `module`, which is not yet partitioned.
    pub fn remove_from(&self, module: &mut Module) {
        match &self.subject {
            PinSubject::Stored(name) => {
                for storage in module.storage.iter_mut().filter(|storage| stem(&storage.name) == *name) {
                    storage.pin = None;
                }
            }
            PinSubject::Input { entry, name } => {
                for input in module.entries[*entry].inputs.iter_mut().filter(|input| input.name == *name) {
                    input.pin = None;
                }
            }
            PinSubject::Expression(ty) => {
                for entry in &mut module.entries {
                    entry.graph = without_pin_ops(&entry.graph, self.origin, ty);
                }
            }
        }
    }
}

fn without_pin_ops(graph: &Graph, origin: Origin, ty: &TensorType) -> Graph {
    let mut unpinned = Graph::default();
    for (_, node) in graph.nodes() {
        let mut node = node.clone();
        // A reshape to the same shape does nothing, and keeps the numbers of the values.
        if matches!(node.op, Op::Pin(_)) && node.origin == origin && node.ty == *ty {
            node.op = Op::Reshape;
        }
        unpinned.push(node);
    }
    unpinned
}

/// What a value has in common with its counterpart before partitioning.
#[derive(PartialEq, Eq, Hash)]
struct ExpressionKey<'a> {
    entry: usize,
    origin: Origin,
    ty: &'a TensorType,
}

/// A pin in the module before partitioning, and what it is on.
struct FoundPin<'a> {
    pin: &'a Pin,
    subject: PinSubject,
    name: Option<String>,
    origin: Origin,
}

/// A module before partitioning, which has its pins, and after.
pub struct PinTracer<'a> {
    pub unpartitioned: &'a Module,
    pub partitioned: &'a Module,
    /// The nodes that pin an expression, each under its own line and under that of its operand.
    pin_nodes: FxHashMap<ExpressionKey<'a>, (&'a Node, &'a Pin)>,
}

/// Whether `layout` shards the dimensions that `pin` shards, and replicates those that it replicates.
fn satisfies(layout: &Layout, pin: &Pin) -> bool {
    layout.partial_reduction().is_none()
        && pin.dims.iter().enumerate().all(|(dim, axes)| match axes {
            Some(axes) => axes.is_empty() == layout.splits(dim).is_empty(),
            None => true,
        })
}

/// Whether `value` is a reshard that communicates. One that only slices a replicated value does not.
fn communicates(graph: &Graph, value: ValueId) -> bool {
    let node = &graph[value];
    if node.op != Op::Reshard {
        return false;
    }
    let (Some(from), Some(to)) = (&graph[node.operands[0]].layout, &node.layout) else { return false };
    from.0.iter().zip(&to.0).any(|(from, to)| from != to && *from != Placement::Replicated)
}

impl<'a> PinTracer<'a> {
    pub fn new(unpartitioned: &'a Module, partitioned: &'a Module) -> Self {
        let mut pin_nodes = FxHashMap::default();
        for (index, entry) in unpartitioned.entries.iter().enumerate() {
            for (_, node) in entry.graph.nodes() {
                let Op::Pin(pin) = &node.op else { continue };
                for origin in [entry.graph[node.operands[0]].origin, node.origin] {
                    pin_nodes.insert(ExpressionKey { entry: index, origin, ty: &node.ty }, (node, pin));
                }
            }
        }
        Self { unpartitioned, partitioned, pin_nodes }
    }

    /// The layout of a node of the partitioned module, in full.
    pub fn layout_text(&self, node: &Node) -> String {
        match (&node.layout, self.partitioned.placed_mesh()) {
            (Some(layout), Some(mesh)) => text::layout(layout, &node.ty.shape, mesh),
            _ => String::new(),
        }
    }

    /// The pin that fixes a node of the partitioned module.
    pub fn pin_of(&self, entry: usize, node: &Node) -> Option<SourcePin> {
        let Some(ModuleMesh::Declared { axes, .. }) = &self.unpartitioned.mesh else { return None };
        let FoundPin { pin, subject, name, origin } =
            self.declaration_pin(entry, node).or_else(|| self.expression_pin(entry, node))?;
        let of_name = name.map(|name| format!(" of {name:?}")).unwrap_or_default();
        let text = format!("the pin {}{of_name} at {}", text::pin(pin, axes), origin.brief(&self.unpartitioned.files));
        Some(SourcePin { subject, origin, text })
    }

    /// The pin on the declaration of the param, state or input that `node` reads.
    fn declaration_pin(&self, entry: usize, node: &Node) -> Option<FoundPin<'a>> {
        match node.op {
            Op::Read(id) => {
                let storage = &self.unpartitioned.storage[id.index()];
                let pin = storage.pin.as_ref()?;
                let name = stem(&storage.name);
                let subject = PinSubject::Stored(name.clone());
                Some(FoundPin { pin, subject, name: Some(name), origin: storage.origin })
            }
            Op::Input(index) => {
                let input = &self.unpartitioned.entries[entry].inputs[index];
                let pin = input.pin.as_ref()?;
                let subject = PinSubject::Input { entry, name: input.name.clone() };
                Some(FoundPin { pin, subject, name: Some(input.name.clone()), origin: input.origin })
            }
            _ => None,
        }
    }

    fn expression_pin(&self, entry: usize, node: &Node) -> Option<FoundPin<'a>> {
        let &(pin_node, pin) = self.pin_nodes.get(&ExpressionKey { entry, origin: node.origin, ty: &node.ty })?;
        // Other values of the line may have the same type, but they need not have the pinned layout.
        if !satisfies(node.layout.as_ref()?, pin) {
            return None;
        }
        let name = pin_node.name.as_deref().map(String::from);
        Some(FoundPin { pin, subject: PinSubject::Expression(node.ty.clone()), name, origin: pin_node.origin })
    }

    /// The pins nearest to `start`, by a breadth-first search through the values for which `may_visit` holds. It stops at
    /// reshards that communicate, since a layout on their far side constrains nothing here.
    pub fn nearest_pins(&self, entry: usize, start: ValueId, may_visit: impl Fn(ValueId) -> bool) -> Vec<SourcePin> {
        let graph = &self.partitioned.entries[entry].graph;
        let mut visited = FxHashSet::from_iter([start]);
        let mut frontier = vec![start];
        for _ in 0..MAX_PIN_DISTANCE {
            let mut pins: Vec<SourcePin> = Vec::new();
            for pin in frontier.iter().filter_map(|&value| self.pin_of(entry, &graph[value])) {
                if pins.len() < MAX_NEAREST_PINS && pins.iter().all(|known| known.text != pin.text) {
                    pins.push(pin);
                }
            }
            if !pins.is_empty() {
                return pins;
            }
            let mut neighbours = Vec::new();
            for &value in &frontier {
                if !communicates(graph, value) {
                    neighbours.extend(&graph[value].operands);
                }
                neighbours.extend(graph.users(value).filter(|&user| !communicates(graph, user)));
            }
            // A scalar has no layout to pass on.
            neighbours.retain(|&next: &ValueId| graph[next].ty.rank() > 0 && may_visit(next) && visited.insert(next));
            frontier = neighbours;
        }
        Vec::new()
    }
}
