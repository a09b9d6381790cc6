//! Writes a solution out as a partitioned module, with a `Reshard` wherever layouts do not meet.

use super::extract::HeldLayouts;
use super::layouts::{LayoutId, LayoutTable};
use super::overlap::Cover;
use super::placements::PlacementId;
use super::problem::{ShardingProblem, ShardingSolution};
use super::values::Value;
use crate::precision::narrow_unsplit_matmuls;
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;
use std::sync::Arc;
use tg_ir::graph::{Graph, Node};
use tg_ir::ids::ValueId;
use tg_ir::layout::Layout;
use tg_ir::microbatch::{Carry, Phase};
use tg_ir::module::{Entry, Input, Module, ModuleMesh, Storage};
use tg_ir::op::Op;
use tg_ir::units::Seconds;

/// How a value is computed.
#[derive(Clone)]
struct ChosenForm {
    form: usize,
    operands: Vec<LayoutId>,
    result: LayoutId,
}

/// One edge of the tree of reshards by which a value reaches all the layouts that a phase wants.
#[derive(Clone, Copy)]
struct TreeEdge {
    from: LayoutId,
    to: LayoutId,
}

/// By value and phase.
type ReshardTrees = BTreeMap<(usize, Phase), Vec<TreeEdge>>;

impl ShardingProblem {
    pub fn apply(&mut self, solution: &ShardingSolution) -> Module {
        let _span = tracing::info_span!("apply").entered();
        let prepared = Arc::clone(&self.prepared);
        let values = &prepared.graph.values.values;
        let mut chosen: Vec<Option<ChosenForm>> = vec![None; values.len()];
        let mut wanted: BTreeMap<(usize, Phase), Vec<LayoutId>> = BTreeMap::new();
        let mut is_wanted = vec![false; values.len()];
        for (number, value) in values.iter().enumerate().rev() {
            if value.is_required || is_wanted[number] {
                let form = self.chosen_form(solution, number);
                for (&operand, &layout) in value.forms[form.form].operands.iter().zip(&form.operands) {
                    wanted.entry((operand, value.phase)).or_default().push(layout);
                    is_wanted[operand] = true;
                }
                chosen[number] = Some(form);
            }
        }
        let mut trees = ReshardTrees::new();
        for ((value, phase), layouts) in wanted {
            let made = chosen[value].as_ref().expect("a value that is wanted is computed").result;
            if layouts.iter().any(|&layout| layout != made) {
                let shared = self.shared_layouts(solution, value, phase);
                trees.insert((value, phase), self.cheapest_tree(made, layouts, shared));
            }
        }

        let source = &*prepared.module;
        let mut storage_layouts = vec![None; source.storage.len()];
        let mut entries = Vec::with_capacity(source.entries.len());
        for (number, entry) in source.entries.iter().enumerate() {
            let mut writer = EntryWriter::new(&self.layouts, &trees, values.len());
            for (value_number, (value, form)) in values.iter().zip(&chosen).enumerate() {
                if let Some(form) = form.as_ref().filter(|_| value.entry == number) {
                    writer.write(value_number, value, form, &mut storage_layouts);
                }
            }
            entries.push(writer.finish(entry, &prepared.graph.values.fetched[number]));
        }
        let storage = source.storage.iter().zip(storage_layouts);
        Module {
            files: source.files.clone(),
            mesh: Some(ModuleMesh::Placed(self.mesh().clone())),
            storage: storage.map(|(storage, layout)| Storage { pin: None, layout, ..storage.clone() }).collect(),
            entries,
        }
    }

    fn chosen_form(&mut self, solution: &ShardingSolution, value: usize) -> ChosenForm {
        let graph = &self.prepared.graph;
        let Some(variable) = graph.variable_of[value] else {
            let replicated = vec![PlacementId::REPLICATED; self.egraphs.len()];
            let result = self.layouts.layout(&graph.values.values[value].ty, replicated);
            return ChosenForm { form: 0, operands: Vec::new(), result };
        };
        let strategy = self.chosen(solution, variable).expect("a value that is needed is not absent");
        ChosenForm { form: strategy.form, operands: strategy.operands.clone(), result: strategy.result }
    }

    /// Those that the solver chose for the users of a value in one phase to share.
    fn shared_layouts(&self, solution: &ShardingSolution, value: usize, phase: Phase) -> Option<HeldLayouts> {
        let &(_, group) = self.prepared.graph.use_groups_of[value].iter().find(|&&(own, _)| own == phase)?;
        let shared = self.extraction.shared_reshards[group].as_ref()?;
        shared.held[solution.choices[shared.variable]]
    }

    /// The cheapest of several orders in which to reach the layouts, each from the best of those reached before: starting
    /// with the `shared` ones, or with each wanted one in turn, and then largest first, so that the others can be cut out
    /// of it.
    fn cheapest_tree(
        &mut self,
        made: LayoutId,
        mut wanted: Vec<LayoutId>,
        shared: Option<HeldLayouts>,
    ) -> Vec<TreeEdge> {
        wanted.sort_by(|&a, &b| self.layouts[b].bytes[0].total_cmp(&self.layouts[a].bytes[0]).then(a.cmp(&b)));
        wanted.dedup();
        let starts = wanted.iter().map(|&layout| [layout; 2]).chain(shared.map(|held| [held.first, held.second]));
        let mut best: Option<(Seconds, Vec<TreeEdge>)> = None;
        for start in starts {
            let (time, tree) = self.tree_in_order(made, start.into_iter().chain(wanted.iter().copied()));
            if best.as_ref().is_none_or(|(best_time, _)| time < *best_time) {
                best = Some((time, tree));
            }
        }
        best.map(|(_, tree)| tree).unwrap_or_default()
    }

    fn tree_in_order(&mut self, made: LayoutId, order: impl Iterator<Item = LayoutId>) -> (Seconds, Vec<TreeEdge>) {
        let mut sources = vec![made];
        let mut tree: Vec<TreeEdge> = Vec::new();
        let mut total = Seconds(0.0);
        for to in order {
            if to == made || tree.iter().any(|edge| edge.to == to) {
                continue;
            }
            let timed = sources
                .iter()
                .map(|&from| (self.reshards.cost(&self.layouts, from, to, true).exposed(Cover::None), from));
            let (time, from) = timed.min_by(|a, b| a.0.0.total_cmp(&b.0.0)).expect("the value is made in some layout");
            tree.push(TreeEdge { from, to });
            total += time;
            if self.layouts[to].is_complete {
                sources.push(to);
            }
        }
        (total, tree)
    }
}

struct EntryWriter<'a> {
    layouts: &'a LayoutTable,
    trees: &'a ReshardTrees,
    graph: Graph,
    /// Each value as it is made, and in the other layouts that a phase of a stage has it in.
    made: Vec<Option<(LayoutId, ValueId)>>,
    resharded: FxHashMap<(usize, LayoutId, Phase, u32), ValueId>,
    writes: Vec<(tg_ir::ids::StorageId, ValueId)>,
}

impl<'a> EntryWriter<'a> {
    fn new(layouts: &'a LayoutTable, trees: &'a ReshardTrees, value_count: usize) -> Self {
        let made = vec![None; value_count];
        Self { layouts, trees, graph: Graph::default(), made, resharded: FxHashMap::default(), writes: Vec::new() }
    }

    fn write(&mut self, number: usize, value: &Value, chosen: &ChosenForm, storage_layouts: &mut [Option<Layout>]) {
        let form = &value.forms[chosen.form];
        let layout = Some(self.layouts[chosen.result].layout.clone());
        let wanted = form.operands.iter().zip(&chosen.operands);
        let operands: Vec<ValueId> = wanted.map(|(&operand, &layout)| self.fetch(operand, layout, value)).collect();
        if let Some(storage) = value.storage {
            storage_layouts[storage.index()].clone_from(&layout);
            self.writes.extend(operands.first().map(|&new_value| (storage, new_value)));
        }
        let node = match form.op {
            Op::Pin(_) | Op::Reshard | Op::Carry(Carry::SavedForBackward) => operands[0],
            _ => self.graph.push(Node {
                layout,
                phase: value.phase,
                stage: value.stage,
                ..Node::new(form.op.clone(), operands, value.ty.clone(), value.origin)
            }),
        };
        if let Some(name) = &value.name {
            self.graph.name(node, name.clone());
        }
        self.made[number] = Some((chosen.result, node));
    }

    /// The node of `value` in `layout`. A reshard is made just before it is first needed.
    fn fetch(&mut self, value: usize, layout: LayoutId, user: &Value) -> ValueId {
        let (made_in, made) = self.made[value].expect("operands are written before their users");
        if made_in == layout {
            return made;
        }
        let key = (value, layout, user.phase, user.stage);
        if let Some(&node) = self.resharded.get(&key) {
            return node;
        }
        let edge = self.trees[&(value, user.phase)].iter().find(|edge| edge.to == layout);
        let source = self.fetch(value, edge.expect("every wanted layout is in the tree").from, user);
        let before = &self.graph[source];
        // A reduction finishes the op that left it owing; any other reshard is for the sake of the op that needs it.
        let is_reduction = before.layout.as_ref().and_then(Layout::partial_reduction).is_some();
        let origin = if is_reduction { before.origin } else { user.origin };
        let node = self.graph.push(Node {
            name: before.name.clone(),
            layout: Some(self.layouts[layout].layout.clone()),
            phase: user.phase,
            stage: user.stage,
            ..Node::new(Op::Reshard, [source], before.ty.clone(), origin)
        });
        self.resharded.insert(key, node);
        node
    }

    /// `fetched` has the values of the outputs, and then those of the checks.
    fn finish(self, source: &Entry, fetched: &[usize]) -> Entry {
        let mut nodes = fetched.iter().filter_map(|&value| self.made[value]).map(|(_, node)| node);
        let mut next_node = || nodes.next().expect("each fetched value was handed over");
        let outputs = source.outputs.iter().map(|(name, _)| (name.clone(), next_node())).collect();
        let checks = source.checks.iter().map(|check| check.map(|_| next_node())).collect();
        narrow_unsplit_matmuls(&Entry {
            name: source.name.clone(),
            inputs: source.inputs.iter().map(|input| Input { pin: None, ..input.clone() }).collect(),
            graph: self.graph,
            outputs,
            checks,
            writes: self.writes,
            micro_batching: source.micro_batching,
        })
    }
}
