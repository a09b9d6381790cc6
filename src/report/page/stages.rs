//! The graph of an entry after each pass. Those from `fuse` on are one graph of tasks, of which each says more.

use super::Page;
use super::graph::{Caption, Item, draw};
use crate::report::abridged;
use crate::report::course::Course;
use crate::report::memory::{Usage, Writer};
use rustc_hash::FxHashMap;
use serde_json::{Value, json};
use std::hash::{BuildHasher, Hash};
use tg_ir::graph::{Graph, Node, Origin};
use tg_ir::ids::ValueId;
use tg_ir::kernel::ExprKind;
use tg_ir::module::{Module, ModuleMesh};
use tg_ir::op::Op;
use tg_ir::plan::{InstructionKind, Kernel};
use tg_ir::spelling::stem;
use tg_ir::text;
use tg_passes::communicate::LocalOp;
use tg_passes::{dump, lower};

/// What a kernel does, such as `dot add max`.
fn functions(kernel: &Kernel) -> String {
    let names = kernel.nest.exprs.iter().filter_map(|expr| match &expr.kind {
        ExprKind::Constant(_) | ExprKind::Index(_) | ExprKind::Load(_) => None,
        kind => kind.to_string().split(' ').next().map(String::from),
    });
    let distinct: Vec<String> =
        crate::report::alike(names, Clone::clone).into_iter().map(|same| same[0].clone()).collect();
    if distinct.is_empty() { "moves elements".into() } else { distinct.join(" ") }
}

fn titled<O>(node: &Node<O>, op: String) -> String {
    node.name.as_ref().map_or_else(|| op.clone(), |name| format!("{name} = {op}"))
}

impl Page<'_> {
    /// Equal for the instances of a node in repeated blocks. Each layer of an ONNX model has origins of its own.
    fn label(&self, origin: Origin, rest: impl Hash) -> u64 {
        let origin = origin.node(&self.planned.outline().files).is_none().then_some(origin);
        rustc_hash::FxBuildHasher.hash_one((origin, rest))
    }

    /// `op` names a node's op, or leaves the node out.
    fn items<O>(
        &self,
        graph: &Graph<O>,
        roots: impl Iterator<Item = ValueId>,
        op: impl Fn(&O) -> Option<String>,
    ) -> Vec<Option<Item>> {
        let needed = graph.needed_by(roots);
        let item = |(value, node): (ValueId, &Node<O>)| {
            let name = node.name.as_deref().map(|name| name.replace(char::is_numeric, ""));
            let label = self
                .label(node.origin, (op(&node.op).filter(|_| needed[value.index()])?, name, &node.ty, &node.layout));
            Some(Item { label, operands: node.operands.iter().map(|operand| operand.index()).collect() })
        };
        graph.nodes().map(item).collect()
    }

    fn whole(&self, module: &Module, entry: usize) -> Value {
        let entry = &module.entries[entry];
        let axes = if let Some(ModuleMesh::Declared { axes, .. }) = &module.mesh { &axes[..] } else { &[] };
        let items = self.items(&entry.graph, entry.results(), |op| (!matches!(op, Op::Constant(_))).then(|| op.name()));
        draw(&items, |number| {
            let node = &entry.graph[ValueId::new(number)];
            let (op, kind) = match &node.op {
                Op::Read(storage) => (module.storage[storage.index()].kind.to_string(), "source"),
                Op::Input(_) => ("input".into(), "source"),
                op => (text::op(op, axes), if *op == Op::Reshard { "collective" } else { "compute" }),
            };
            let detail = format!("{} {}", node.ty, abridged(&self.tracer.layout(node)));
            Caption {
                title: titled(node, op),
                details: vec![detail.trim_end().into()],
                kind,
                site: self.site(node.origin),
            }
        })
    }

    fn local(&self, entry: usize, rank: usize) -> Value {
        let graphs =
            lower::DeviceGraphs::new(self.tracer.partitioned, &self.planned.topology, self.planned.found.best.tactics);
        // Of the routines of a pipeline's stage, the largest stands for all.
        let own = graphs.of(rank).filter(|graph| graph.entry == entry).map(|graph| graph.local);
        let Some(local) = own.max_by_key(|local| local.graph.len()) else {
            return draw(&[], |_| unreachable!("there is no item"));
        };
        let name = |op: &LocalOp| dump::local_op(op).split(' ').next().map(String::from);
        let items = self.items(&local.graph, local.roots(), |op| name(op).filter(|name| name != "constant"));
        draw(&items, |number| {
            let node = &local.graph[ValueId::new(number)];
            let (op, kind) = match &node.op {
                LocalOp::Exchange { collective, .. } => (format!("exchange {collective}"), "collective"),
                LocalOp::Compute(op) if !node.operands.is_empty() => (text::op(op, &[]), "compute"),
                op => (name(op).unwrap_or_default(), if node.operands.is_empty() { "source" } else { "compute" }),
            };
            Caption { title: titled(node, op), details: vec![node.ty.to_string()], kind, site: self.site(node.origin) }
        })
    }

    /// Stored tensors and inputs are nodes only where something reads them.
    fn tasks(&self, course: &Course<'_>, usage: &Usage<'_>) -> Value {
        let (plan, spans, module) = (self.planned.outline(), &usage.spans, self.tracer.partitioned);
        let (stored, inputs) = (plan.storage.len(), &module.entries[course.entry].inputs);
        let number = |writer: &Writer| match *writer {
            Writer::Stored(number) => number,
            Writer::Input(number) => stored + number,
            Writer::Span(number) => stored + inputs.len() + number,
        };
        let ports: Vec<_> =
            plan.storage.iter().map(|stored| &stored.port).chain(&plan.entries[course.entry].inputs).collect();
        let declared = module.storage.iter().filter(|storage| storage.layout.is_some()).map(|storage| storage.origin);
        // The compiler's own state comes last, and has no declaration.
        let declared = declared.chain(spans.iter().take(1).map(|span| span.instruction.origin).cycle()).take(stored);
        let origins: Vec<Origin> = declared.chain(inputs.iter().map(|input| input.origin)).collect();
        let mut items: Vec<Option<Item>> = ports.iter().map(|_| None).collect();
        for at in usage.feeders.iter().flatten().map(number).filter(|&at| at < ports.len()) {
            items[at] = Some(Item { label: self.label(origins[at], stem(&ports[at].name)), operands: vec![] });
        }
        // The first call of a routine stands for all.
        let mut firsts = FxHashMap::default();
        let first: Vec<usize> = spans
            .iter()
            .enumerate()
            .map(|(at, span)| *firsts.entry(std::ptr::from_ref(span.instruction)).or_insert(at))
            .collect();
        items.extend(spans.iter().zip(&usage.feeders).enumerate().map(|(at, (span, feeders))| {
            (first[at] == at).then_some(())?;
            let feeders =
                feeders.iter().map(|&own| if let Writer::Span(at) = own { Writer::Span(first[at]) } else { own });
            let label = self.label(span.instruction.origin, self.activity(course.entry, span));
            Some(Item { label, operands: feeders.map(|own| number(&own)).collect() })
        }));
        draw(&items, |at| {
            let Some(span) = at.checked_sub(ports.len()).map(|number| &spans[number]) else {
                let details = vec![ports[at].ty.to_string(); 4];
                return Caption {
                    title: ports[at].name.clone(),
                    details,
                    kind: "source",
                    site: self.site(origins[at]),
                };
            };
            let (fused, selected) = match (&span.instruction.kind, span.collective()) {
                (_, Some(id)) => {
                    let own = &plan.collectives[id.index()];
                    (format!("{id} over {}", plan.mesh.names(&own.axes)), crate::report::collectives::algorithm(own))
                }
                (InstructionKind::Launch { kernel, .. }, _) => {
                    (functions(&plan.kernels[kernel.index()]), plan.kernels[kernel.index()].config.to_string())
                }
                _ => Default::default(),
            };
            let scheduled = format!("{}, {} from {}", span.instruction.stream, span.time(), span.start);
            let written = usage.written(span);
            let bytes = tg_ir::units::Bytes(written.iter().map(|range| range.end - range.start).sum());
            let allocated =
                written.first().map_or(String::new(), |first| format!("writes {bytes} at @{}", first.start));
            let kind = if span.collective().is_some() { "collective" } else { "compute" };
            Caption {
                title: self.activity(course.entry, span),
                details: vec![fused, selected, scheduled, allocated],
                kind,
                site: self.site(span.instruction.origin),
            }
        })
    }

    pub(super) fn graphs(&self, course: &Course<'_>, usage: &Usage<'_>) -> Value {
        let (entry, rank) = (course.entry, usage.rank);
        json!([
            { "passes": ["parse"], "rank": null, "drawing": self.whole(&self.model.module, entry) },
            { "passes": ["simplify"], "rank": null, "drawing": self.whole(self.tracer.source, entry) },
            { "passes": ["partition"], "rank": null, "drawing": self.whole(self.tracer.partitioned, entry) },
            { "passes": ["communicate"], "rank": rank, "drawing": self.local(entry, rank) },
            { "passes": ["fuse", "select", "schedule", "allocate"], "rank": rank, "drawing": self.tasks(course, usage) },
        ])
    }
}
