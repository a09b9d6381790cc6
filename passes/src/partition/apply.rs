//! Writes the chosen strategies out as a partitioned module, with a `Reshard` wherever layouts do not meet.

use super::choices::Value;
use super::extract::Holding;
use super::fold::Folded;
use super::prices::{LayoutId, Prices};
use super::strategies::Strategy;
use crate::precision::narrow_unsplit_matmuls;
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;
use tg_ir::graph::{Graph, Node};
use tg_ir::ids::ValueId;
use tg_ir::layout::Layout;
use tg_ir::microbatch::{Carry, Phase};
use tg_ir::module::{Entry, Input, Module, ModuleMesh, Storage};
use tg_ir::op::Op;

/// For each layout in which a value is wanted, the one that it is changed from.
type Tree = Vec<(LayoutId, LayoutId)>;

/// The cheapest of several orders in which to reach the layouts, each from the best of those reached before: starting
/// with those of the solver's hub, or with each wanted one in turn, and then largest first, so that the others can be
/// cut out of it.
fn cheapest_tree(prices: &mut Prices<'_>, made: LayoutId, mut wanted: Vec<LayoutId>, hub: Holding) -> Tree {
    wanted.sort_by(|&a, &b| prices[b].bytes[0].total_cmp(&prices[a].bytes[0]).then(a.cmp(&b)));
    wanted.dedup();
    let tree_from = |first: [LayoutId; 2]| {
        let (mut held, mut tree, mut total) = (vec![made], Tree::new(), 0.0);
        for to in first.into_iter().chain(wanted.iter().copied()) {
            if to != made && tree.iter().all(|edge| edge.0 != to) {
                let priced = held.iter().map(|&from| (prices.change(from, to).0, from));
                let (time, from) = priced.min_by(|a, b| a.0.total_cmp(&b.0)).expect("the value is made in some layout");
                tree.push((to, from));
                held.extend(prices[to].is_complete.then_some(to));
                total += time;
            }
        }
        (total, tree)
    };
    let starts = wanted.iter().map(|&layout| [layout; 2]).chain(hub);
    starts.map(tree_from).min_by(|a, b| a.0.total_cmp(&b.0)).map(|best| best.1).unwrap_or_default()
}

struct Writer<'a, 'b> {
    prices: &'a Prices<'b>,
    graph: Graph,
    /// For each value and phase, the tree of its changes of layout.
    trees: &'a BTreeMap<(usize, Phase), Tree>,
    /// Each value as it is made, and in the other layouts that a phase of a stage has it in.
    made: FxHashMap<usize, (LayoutId, ValueId)>,
    changed: FxHashMap<(usize, LayoutId, Phase, u32), ValueId>,
}

impl Writer<'_, '_> {
    /// The node of `value` in `layout`. A change of layout is made just before it is first needed.
    fn fetch(&mut self, value: usize, layout: LayoutId, user: &Value) -> ValueId {
        let (key, made) = ((value, layout, user.phase, user.stage), self.made[&value]);
        if let Some(&node) = self.changed.get(&key).or((made.0 == layout).then_some(&made.1)) {
            return node;
        }
        let tree = &self.trees[&(value, user.phase)];
        let from = tree.iter().find(|edge| edge.0 == layout).expect("every wanted layout is in the tree").1;
        let source = self.fetch(value, from, user);
        let Node { ty, name, origin: made_at, layout: before, .. } = self.graph[source].clone();
        // A reduction finishes the op that left it owing; any other change is for the sake of the op that needs it.
        let origin = if before.and_then(|layout| layout.partial_reduction()).is_some() { made_at } else { user.origin };
        let node = self.graph.push(Node {
            name,
            layout: Some(self.prices[layout].layout.clone()),
            phase: user.phase,
            stage: user.stage,
            ..Node::new(Op::Reshard, [source], ty, origin)
        });
        self.changed.insert(key, node);
        node
    }
}

/// `strategies` has one for each value that is not absent; a constant's is to be replicated. `hub` tells of each fan.
pub fn apply(
    module: &Module,
    folded: &Folded,
    strategies: &[Option<Strategy>],
    hub: impl Fn(usize) -> Holding,
    prices: &mut Prices<'_>,
) -> Module {
    let values = &folded.choices.values;
    let mut wanted: BTreeMap<(usize, Phase), Vec<LayoutId>> = BTreeMap::new();
    let mut live: Vec<Option<&Strategy>> = vec![None; values.len()];
    for (number, value) in values.iter().enumerate().rev() {
        if value.is_required || wanted.range((number, Phase::Setup)..=(number, Phase::Update)).next().is_some() {
            let strategy =
                live[number].insert(strategies[number].as_ref().expect("a value that is needed is not absent"));
            value.forms[strategy.form]
                .operands
                .iter()
                .zip(&strategy.operands)
                .for_each(|(&operand, &layout)| wanted.entry((operand, value.phase)).or_default().push(layout));
        }
    }
    let tree = |((value, phase), wanted): ((usize, Phase), Vec<LayoutId>)| {
        let hub = folded.fans_of[value].iter().find(|fan| fan.0 == phase).and_then(|fan| hub(fan.1));
        Some(((value, phase), cheapest_tree(prices, live[value]?.result, wanted, hub)))
    };
    let trees = wanted.into_iter().filter_map(tree).collect();
    let mut layouts: Vec<Option<Layout>> = vec![None; module.storage.len()];
    let mut entries = Vec::new();
    for (number, entry) in module.entries.iter().enumerate() {
        let (graph, made, changed, mut writes): (_, _, _, Vec<_>) = Default::default();
        let mut writer = Writer { prices, graph, trees: &trees, made, changed };
        for (at, (value, strategy)) in
            values.iter().zip(&live).enumerate().filter(|(_, (value, _))| value.entry == number)
        {
            let Some(strategy) = strategy else { continue };
            let (form, layout) = (&value.forms[strategy.form], Some(prices[strategy.result].layout.clone()));
            let operands: Vec<ValueId> = (form.operands.iter().zip(&strategy.operands))
                .map(|(&operand, &layout)| writer.fetch(operand, layout, value))
                .collect();
            if let Some(storage) = value.storage {
                layouts[storage.index()].clone_from(&layout);
                writes.extend(operands.first().map(|&new| (storage, new)));
            }
            let node = match form.op {
                Op::Pin(_) | Op::Reshard | Op::Carry(Carry::SavedForBackward) => operands[0],
                _ => writer.graph.push(Node {
                    layout,
                    phase: value.phase,
                    stage: value.stage,
                    ..Node::new(form.op.clone(), operands, value.ty.clone(), value.origin)
                }),
            };
            value.name.iter().for_each(|name| writer.graph.name(node, name.clone()));
            writer.made.insert(at, (strategy.result, node));
        }
        let mut fetched = folded.choices.outputs[number].iter().map(|at| writer.made[at].1);
        let mut next = || fetched.next().expect("each fetched value was handed over");
        let outputs = entry.outputs.iter().map(|output| (output.0.clone(), next())).collect();
        let checks = entry.checks.iter().map(|check| check.map(|_| next())).collect();
        entries.push(narrow_unsplit_matmuls(&Entry {
            name: entry.name.clone(),
            inputs: entry.inputs.iter().map(|input| Input { pin: None, ..input.clone() }).collect(),
            graph: writer.graph,
            outputs,
            checks,
            writes,
            micro_batching: entry.micro_batching,
        }));
    }
    let storage =
        module.storage.iter().zip(layouts).map(|(storage, layout)| Storage { pin: None, layout, ..storage.clone() });
    Module {
        files: module.files.clone(),
        mesh: Some(ModuleMesh::Placed(prices.mesh.clone())),
        storage: storage.collect(),
        entries,
    }
}
