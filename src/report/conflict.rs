//! The two demands that a collective reconciles, and the pins that are nearest to each.

use super::{abridged, alike};
use rustc_hash::{FxHashMap, FxHashSet};

use tg_ir::graph::{Graph, Node, Origin};
use tg_ir::ids::ValueId;
use tg_ir::layout::{Layout, Pin, Placement};
use tg_ir::module::{Module, ModuleMesh};
use tg_ir::op::Op;
use tg_ir::plan::Collective;
use tg_ir::spelling::stem;
use tg_ir::text;
use tg_ir::types::TensorType;

/// A pin further than this many ops from a collective is not taken to be its cause.
const FURTHEST_PIN: usize = 12;
/// The most pins that are named for each demand.
const MOST_PINS: usize = 2;

/// What a pin is on.
#[derive(Clone, Debug, PartialEq)]
enum Target {
    /// All params and state whose names have this stem.
    Stored(String),
    Input {
        entry: usize,
        name: String,
    },
    /// The expressions of this type that are pinned on the line.
    Expression(TensorType),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Pinned {
    target: Target,
    pub origin: Origin,
    /// Such as `the pin [_, model] of "up" at line 4`.
    pub text: String,
}

/// One side of a conflict.
pub struct Demand {
    pub text: String,
    pub pins: Vec<Pinned>,
}

pub struct Conflict {
    /// The node of the partitioned entry that communicates.
    pub value: ValueId,
    pub made: Demand,
    pub needed: Demand,
}

/// A module before partitioning, which has its pins, and after.
pub struct Tracer<'a> {
    pub source: &'a Module,
    pub partitioned: &'a Module,
    /// The pinned expressions, each under its own line and under that of its operand.
    expressions: FxHashMap<(usize, Origin, &'a TensorType), (&'a Node, &'a Pin)>,
}

fn is_kept_by(pin: &Pin, layout: &Layout) -> bool {
    let agrees = |(dim, axes): (usize, &Option<Vec<_>>)| {
        axes.as_ref().is_none_or(|axes| axes.is_empty() == layout.splits(dim).is_empty())
    };
    layout.partial_reduction().is_none() && pin.dims.iter().enumerate().all(agrees)
}

impl Pinned {
    /// `module`, which is not yet partitioned, without this pin.
    pub fn removed_from(&self, module: &Module) -> Module {
        let mut module = module.clone();
        match &self.target {
            Target::Stored(own) => {
                module.storage.iter_mut().filter(|each| stem(&each.name) == *own).for_each(|each| each.pin = None);
            }
            Target::Input { entry, name } => {
                let inputs = module.entries[*entry].inputs.iter_mut();
                inputs.filter(|input| input.name == *name).for_each(|input| input.pin = None);
            }
            Target::Expression(ty) => {
                for entry in &mut module.entries {
                    let mut graph = Graph::default();
                    for (_, node) in entry.graph.nodes() {
                        let is_it = matches!(node.op, Op::Pin(_)) && (node.origin, &node.ty) == (self.origin, ty);
                        graph.push(Node { op: if is_it { Op::Reshape } else { node.op.clone() }, ..node.clone() });
                    }
                    entry.graph = graph;
                }
            }
        }
        module
    }
}

impl<'a> Tracer<'a> {
    pub fn new(source: &'a Module, partitioned: &'a Module) -> Self {
        let mut expressions = FxHashMap::default();
        for (number, entry) in source.entries.iter().enumerate() {
            for (_, node) in entry.graph.nodes() {
                let Op::Pin(pin) = &node.op else { continue };
                for origin in [entry.graph[node.operands[0]].origin, node.origin] {
                    expressions.insert((number, origin, &node.ty), (node, pin));
                }
            }
        }
        Self { source, partitioned, expressions }
    }

    /// The layout of a node of the partitioned module, in full.
    pub fn layout(&self, node: &Node) -> String {
        let laid = node.layout.as_ref().zip(self.partitioned.placed_mesh());
        laid.map_or(String::new(), |(layout, mesh)| text::layout(layout, &node.ty.shape, mesh))
    }

    /// The pin that fixes a node of the partitioned module.
    pub fn pin(&self, entry: usize, node: &Node) -> Option<Pinned> {
        let Some(ModuleMesh::Declared { axes, .. }) = &self.source.mesh else { return None };
        let (target, name, origin, pin) = match node.op {
            Op::Read(storage) if let Some(pin) = &self.source.storage[storage.index()].pin => {
                let storage = &self.source.storage[storage.index()];
                (Target::Stored(stem(&storage.name)), Some(stem(&storage.name)), storage.origin, pin)
            }
            Op::Input(input) if let Some(pin) = &self.source.entries[entry].inputs[input].pin => {
                let input = &self.source.entries[entry].inputs[input];
                (Target::Input { entry, name: input.name.clone() }, Some(input.name.clone()), input.origin, pin)
            }
            _ => {
                let &(pinning, pin) = self.expressions.get(&(entry, node.origin, &node.ty))?;
                is_kept_by(pin, node.layout.as_ref()?).then_some(())?;
                (Target::Expression(node.ty.clone()), pinning.name.as_deref().map(String::from), pinning.origin, pin)
            }
        };
        let of = name.map(|name| format!(" of {name:?}")).unwrap_or_default();
        let text = format!("the pin {}{of} at {}", text::pin(pin, axes), origin.brief(&self.source.files));
        Some(Pinned { target, origin, text })
    }

    /// The pins nearest to `start`, looking only at values that are `open` and through no change that moves data.
    pub fn nearest_pins(&self, entry: usize, start: ValueId, open: impl Fn(ValueId) -> bool) -> Vec<Pinned> {
        let graph = &self.partitioned.entries[entry].graph;
        let moves = |value: ValueId| {
            let node = &graph[value];
            let parts = |node: &'a Node| node.layout.iter().flat_map(|layout| &layout.0);
            let differs = |(from, to): (&Placement, &Placement)| from != to && *from != Placement::Replicated;
            node.op == Op::Reshard && parts(&graph[node.operands[0]]).zip(parts(node)).any(differs)
        };
        let (mut seen, mut ring) = (FxHashSet::from_iter([start]), vec![start]);
        for _ in 0..FURTHEST_PIN {
            let pins = alike(ring.iter().filter_map(|&value| self.pin(entry, &graph[value])), |pin| pin.text.clone());
            if !pins.is_empty() {
                return pins.into_iter().take(MOST_PINS).map(|same| same[0].clone()).collect();
            }
            let near = ring.iter().flat_map(|&value| {
                let operands = graph[value].operands.iter().copied().filter(move |_| !moves(value));
                operands.chain(graph.users(value).filter(|&user| !moves(user)))
            });
            ring = near.filter(|&next| graph[next].ty.rank() > 0 && open(next) && seen.insert(next)).collect();
        }
        vec![]
    }

    /// The node that a collective's reason speaks of.
    fn node_of(&self, collective: &Collective) -> Option<ValueId> {
        let graph = &self.partitioned.entries.get(collective.entry)?.graph;
        let reason = &collective.reason;
        let here = graph.nodes().filter(|(_, node)| node.origin == collective.origin && !node.operands.is_empty());
        let mut spoken_of = here.filter(|(_, node)| {
            let source = &graph[node.operands[0]];
            let subject = source.name.as_ref().map_or_else(|| source.op.name(), |name| format!("{name:?}"));
            let says = |ending: String| {
                reason.contains(&ending) && reason.contains(&format!("{subject} is {},", self.layout(source)))
            };
            match &node.op {
                Op::Reshard => reason.contains(&subject) && says(format!("needs {}", self.layout(node))),
                op => reason.contains(&format!("so {} ", op.name())) && says(String::new()),
            }
        });
        // Values with no names may read alike, but the group's part of the one that is meant has the collective's size.
        let first = spoken_of.next()?;
        let size = |(_, node): &(ValueId, &Node)| {
            let (mut joined, mesh) = (graph[node.operands[0]].layout.clone()?, self.partitioned.placed_mesh()?);
            collective.axes.iter().for_each(|axis| joined.0[axis.index()] = Placement::Replicated);
            Some(joined.shard(&graph[node.operands[0]].ty.shape, mesh, 0).elements() * node.ty.dtype.size())
        };
        let mut all = std::iter::once(first).chain(spoken_of);
        Some(all.find(|each| size(each) == Some(collective.bytes.0)).unwrap_or(first).0)
    }

    pub fn conflict(&self, collective: &Collective) -> Option<Conflict> {
        let (value, entry, files) = (self.node_of(collective)?, collective.entry, &self.partitioned.files);
        let own = &self.partitioned.entries[entry];
        let (graph, node) = (&own.graph, &own.graph[value]);
        let (source, from) = (&graph[node.operands[0]], abridged(&self.layout(&graph[node.operands[0]])));
        let at = |node: &Node| format!("{} at {}", node.op.name(), node.origin.brief(files));
        // A cast or a view of a weight has no name of its own.
        let behind =
            std::iter::successors(Some(source), |node| (node.operands.len() == 1).then(|| &graph[node.operands[0]]));
        let name = match behind.enumerate().find_map(|(depth, node)| Some((depth, node.name.as_ref()?))) {
            Some((0, name)) => format!("{name:?}"),
            Some((_, name)) => format!("its result, from {name:?},"),
            None => "its result".into(),
        };
        let made = match source.op {
            Op::Read(_) => format!("{name} is stored as {from}"),
            Op::Input(_) => format!("{name} is passed in as {from}"),
            Op::Reshard => format!("an earlier change of layout leaves it as {from}"),
            _ => format!("{} makes {name} as {from}", at(source)),
        };
        let (to, onward) =
            (abridged(&self.layout(node)), std::iter::successors(Some(value), |&at| graph.users(at).last()));
        let needed = match onward.map(|user| &graph[user]).find(|user| user.op != Op::Reshard) {
            _ if node.op != Op::Reshard => format!("{} needs a summary of every shard", at(node)),
            _ if self.pin(entry, node).is_some() => format!("it is pinned as {to}"),
            Some(user) => format!("{} needs it as {to}", at(user)),
            None if own.writes.iter().any(|write| write.1 == value) => format!("it is stored as {to}"),
            None => format!("it is passed out as {to}"),
        };
        // What is whole on every device of the group cannot be why the value is not.
        let is_shared_out = |other: ValueId| {
            let mut parts = graph[other].layout.iter().flat_map(Layout::placements);
            parts.any(|(axis, part)| collective.axes.contains(&axis) && *part != Placement::Replicated)
        };
        let made = Demand { text: made, pins: self.nearest_pins(entry, node.operands[0], is_shared_out) };
        let mut pins = self.nearest_pins(entry, value, |other| !node.operands.contains(&other));
        pins.retain(|pin| !made.pins.contains(pin));
        Some(Conflict { value, made, needed: Demand { text: needed, pins } })
    }
}
