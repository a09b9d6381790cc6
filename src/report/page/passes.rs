//! The graph of an entry after each pass. Those from `fuse` on share one graph of instructions, of which each says more.

use super::PageBuilder;
use super::graph::{Caption, DrawableNode, draw};
use crate::report::OrderedSet;
use crate::report::collectives::describe_algorithm;
use crate::report::memory::{ArenaUsage, BytesProducer};
use crate::report::phrases::abridged;
use crate::report::timeline::TimedInstruction;
use rustc_hash::{FxBuildHasher, FxHashMap};
use serde_json::{Value, json};
use std::hash::{BuildHasher, Hash};
use tg_ir::graph::{Graph, Node, Origin};
use tg_ir::ids::ValueId;
use tg_ir::kernel::ExprKind;
use tg_ir::module::{Module, ModuleMesh};
use tg_ir::op::Op;
use tg_ir::plan::{InstructionKind, Kernel, Port};
use tg_ir::spelling::stem;
use tg_ir::text;
use tg_ir::units::Bytes;
use tg_passes::communicate::LocalOp;
use tg_passes::{dump, lower};

/// The passes that share the graph of instructions.
const INSTRUCTION_PASSES: [&str; 4] = ["fuse", "select", "schedule", "allocate"];

fn first_word(text: &str) -> String {
    text.split(' ').next().unwrap_or_default().into()
}

/// What a kernel does, such as `dot add max`.
fn kernel_operations(kernel: &Kernel) -> String {
    let mut names = OrderedSet::default();
    for expr in &kernel.nest.exprs {
        if !matches!(expr.kind, ExprKind::Constant(_) | ExprKind::Index(_) | ExprKind::Load(_)) {
            names.insert(first_word(&expr.kind.to_string()));
        }
    }
    if names.is_empty() { "moves elements".into() } else { Vec::from_iter(names).join(" ") }
}

fn node_title<O>(node: &Node<O>, op: String) -> String {
    match &node.name {
        Some(name) => format!("{name} = {op}"),
        None => op,
    }
}

fn local_op_name(op: &LocalOp) -> String {
    first_word(&dump::local_op_text(op))
}

/// A param, a state or an input, in the graph of instructions.
struct PreloadedTensor<'a> {
    port: &'a Port,
    origin: Origin,
}

impl PageBuilder<'_> {
    /// `usage` is that of the rank whose own graphs are shown.
    pub(super) fn graphs(&self, entry: usize, usage: &ArenaUsage<'_>) -> Value {
        let rank = usage.rank;
        json!([
            { "passes": ["parse"], "rank": null, "drawing": self.module_graph(&self.model.module, entry) },
            { "passes": ["simplify"], "rank": null, "drawing": self.module_graph(self.tracer.unpartitioned, entry) },
            { "passes": ["partition"], "rank": null, "drawing": self.module_graph(self.tracer.partitioned, entry) },
            { "passes": ["communicate"], "rank": rank, "drawing": self.device_graph(entry, rank) },
            { "passes": INSTRUCTION_PASSES, "rank": rank, "drawing": self.instruction_graph(entry, usage) },
        ])
    }

    /// Equal for the instances of a node in repeated layers.
    fn signature(&self, origin: Origin, rest: impl Hash) -> u64 {
        // Each layer of an ONNX model has origins of its own, so they must not count.
        let is_onnx_node = origin.node(&self.planned.outline().files).is_some();
        let line = if is_onnx_node { None } else { Some(origin) };
        FxBuildHasher.hash_one((line, rest))
    }

    /// The nodes that `roots` need. `op_name` names a node's op, or leaves the node out.
    fn drawable_nodes<O>(
        &self,
        graph: &Graph<O>,
        roots: impl Iterator<Item = ValueId>,
        op_name: impl Fn(&O) -> Option<String>,
    ) -> Vec<Option<DrawableNode>> {
        let is_needed = graph.needed_by(roots);
        let drawable = graph.nodes().map(|(value, node)| {
            if !is_needed[value.index()] {
                return None;
            }
            let op = op_name(&node.op)?;
            let unnumbered_name = node.name.as_deref().map(|name| name.replace(char::is_numeric, ""));
            Some(DrawableNode {
                signature: self.signature(node.origin, (op, unnumbered_name, &node.ty, &node.layout)),
                operands: node.operands.iter().map(|operand| operand.index()).collect(),
            })
        });
        drawable.collect()
    }

    /// The whole program, as it is up to `partition`.
    fn module_graph(&self, module: &Module, entry: usize) -> Value {
        let entry = &module.entries[entry];
        let axes = match &module.mesh {
            Some(ModuleMesh::Declared { axes, .. }) => &axes[..],
            _ => &[],
        };
        let nodes = self.drawable_nodes(&entry.graph, entry.results(), |op| match op {
            Op::Constant(_) => None,
            op => Some(op.name()),
        });
        draw(&nodes, |index| {
            let node = &entry.graph[ValueId::new(index)];
            let (op, kind) = match &node.op {
                Op::Read(storage) => (module.storage[storage.index()].kind.to_string(), "source"),
                Op::Input(_) => ("input".into(), "source"),
                Op::Reshard => (text::op(&node.op, axes), "collective"),
                op => (text::op(op, axes), "compute"),
            };
            let detail = format!("{} {}", node.ty, abridged(&self.tracer.layout_text(node)));
            let details = vec![detail.trim_end().into()];
            Caption { title: node_title(node, op), details, kind, site: self.site(node.origin) }
        })
    }

    /// One rank's graph after `communicate`.
    fn device_graph(&self, entry: usize, rank: usize) -> Value {
        let best = &self.planned.found.best;
        let graphs = lower::DeviceGraphs::new(&best.module, &self.planned.topology, best.communication);
        // Of the routines of a pipeline stage, the largest stands for all.
        let routines = graphs.graphs_of_rank(rank).filter(|graph| graph.entry == entry).map(|graph| graph.local);
        let Some(local) = routines.max_by_key(|local| local.graph.len()) else {
            return draw(&[], |_| unreachable!("there is no node"));
        };
        let nodes = self.drawable_nodes(&local.graph, local.roots(), |op| {
            Some(local_op_name(op)).filter(|name| name != "constant")
        });
        draw(&nodes, |index| {
            let node = &local.graph[ValueId::new(index)];
            let (op, kind) = match &node.op {
                LocalOp::Exchange { collective, .. } => (format!("exchange {collective}"), "collective"),
                op if node.operands.is_empty() => (local_op_name(op), "source"),
                LocalOp::Compute(op) => (text::op(op, &[]), "compute"),
                op => (local_op_name(op), "compute"),
            };
            let details = vec![node.ty.to_string()];
            Caption { title: node_title(node, op), details, kind, site: self.site(node.origin) }
        })
    }

    /// The plan's params and state, and then the entry's inputs.
    fn preloaded_tensors(&self, entry: usize, usage: &ArenaUsage<'_>) -> Vec<PreloadedTensor<'_>> {
        let plan = self.planned.outline();
        let module = self.tracer.partitioned;
        let mut declarations = module.storage.iter().filter(|storage| storage.layout.is_some());
        // The compiler's own state comes last. It has no declaration, so it takes the line of the first instruction.
        let first_line = usage.instructions.first().map(|timed| timed.instruction.origin);
        let mut tensors = Vec::new();
        for stored in &plan.storage {
            // With no instruction, nothing reads the tensors and so none is drawn.
            let Some(origin) = declarations.next().map(|storage| storage.origin).or(first_line) else { break };
            tensors.push(PreloadedTensor { port: &stored.port, origin });
        }
        for (port, input) in plan.entries[entry].inputs.iter().zip(&module.entries[entry].inputs) {
            tensors.push(PreloadedTensor { port, origin: input.origin });
        }
        tensors
    }

    /// One rank's instructions, with an edge from each to those that read what it wrote. The nodes are the preloaded
    /// tensors and then the instructions.
    fn instruction_graph(&self, entry: usize, usage: &ArenaUsage<'_>) -> Value {
        let preloaded = self.preloaded_tensors(entry, usage);
        // A routine's instructions come once for each call, and those of the first stand for all.
        let mut first_runs = FxHashMap::default();
        let mut first_run_of = Vec::new();
        for (index, timed) in usage.instructions.iter().enumerate() {
            first_run_of.push(*first_runs.entry(std::ptr::from_ref(timed.instruction)).or_insert(index));
        }

        let mut nodes: Vec<Option<DrawableNode>> = preloaded.iter().map(|_| None).collect();
        for (index, timed) in usage.instructions.iter().enumerate() {
            let mut operands = Vec::new();
            for &producer in &usage.dependencies[index] {
                let operand = match producer {
                    BytesProducer::Stored(stored) => stored,
                    BytesProducer::Input(input) => self.planned.outline().storage.len() + input,
                    BytesProducer::Instruction(earlier) => preloaded.len() + first_run_of[earlier],
                };
                // A preloaded tensor is drawn only if something reads it.
                if let Some(PreloadedTensor { port, origin }) = preloaded.get(operand) {
                    let signature = self.signature(*origin, stem(&port.name));
                    nodes[operand] = Some(DrawableNode { signature, operands: Vec::new() });
                }
                operands.push(operand);
            }
            if first_run_of[index] == index {
                let signature = self.signature(timed.instruction.origin, self.instruction_title(entry, timed));
                nodes.push(Some(DrawableNode { signature, operands }));
            } else {
                nodes.push(None);
            }
        }
        draw(&nodes, |index| match preloaded.get(index) {
            Some(PreloadedTensor { port, origin }) => Caption {
                title: port.name.clone(),
                details: vec![port.ty.to_string(); INSTRUCTION_PASSES.len()],
                kind: "source",
                site: self.site(*origin),
            },
            None => self.instruction_caption(entry, usage, &usage.instructions[index - preloaded.len()]),
        })
    }

    fn instruction_caption(&self, entry: usize, usage: &ArenaUsage<'_>, timed: &TimedInstruction<'_>) -> Caption {
        let plan = self.planned.outline();
        let mut after_fuse = String::new();
        let mut after_select = String::new();
        if let Some(id) = timed.collective() {
            let collective = &plan.collectives[id.index()];
            after_fuse = format!("{id} over {}", plan.mesh.names(&collective.axes));
            after_select = describe_algorithm(collective);
        } else if let InstructionKind::Launch { kernel, .. } = &timed.instruction.kind {
            let kernel = &plan.kernels[kernel.index()];
            after_fuse = kernel_operations(kernel);
            after_select = kernel.config.to_string();
        }
        let after_schedule = format!("{}, {} from {}", timed.instruction.stream, timed.duration(), timed.start);
        let written = usage.written_by(timed);
        let bytes = Bytes(written.iter().map(|range| range.end - range.start).sum());
        let after_allocate =
            written.first().map_or(String::new(), |first| format!("writes {bytes} at @{}", first.start));
        Caption {
            title: self.instruction_title(entry, timed),
            details: vec![after_fuse, after_select, after_schedule, after_allocate],
            kind: if timed.collective().is_some() { "collective" } else { "compute" },
            site: self.site(timed.instruction.origin),
        }
    }
}
