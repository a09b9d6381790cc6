//! Gives every op of an entry its stage of the pipeline, starting from the stages of the forward chain.
//!
//! A backward op goes with the forward op that it is the gradient of. A stored tensor lives on the first stage that
//! uses it, its **home**, and its optimizer update goes there too. Whatever is used on another stage, such as a tied
//! weight or a skip connection, is sent to it. So a poor assignment costs time but never gives a wrong result.

use super::dataflow::{is_pass_through, reads_total_in_loop, weight_values};
use super::forward_chain::ForwardChain;
use std::cmp::Reverse;
use tg_ir::graph::{Graph, Node};
use tg_ir::ids::ValueId;
use tg_ir::microbatch::Phase;
use tg_ir::module::Entry;
use tg_ir::op::Op;

/// For each value of the forward chain, its stage if the chain is cut after each of `cuts`, which are sorted.
pub fn stages_from_cuts(entry: &Entry, chain: &ForwardChain, cuts: &[ValueId]) -> Vec<Option<u32>> {
    for (stage, &cut) in cuts.iter().enumerate() {
        let line = entry.graph[cut].origin.line;
        tracing::debug!(stage, after = %cut, line, crossing_bytes = chain.crossing_bytes(cut), "stage ends");
    }
    let mut stages = vec![None; entry.graph.len()];
    for value in chain.values() {
        stages[value.index()] = Some(cuts.partition_point(|&cut| cut < value) as u32);
    }
    stages
}

/// For each value of the forward chain, its stage if the chain follows the weights that another entry has placed: the
/// latest of the `homes` of the weights that the chain has used so far.
pub fn stages_from_weight_homes(entry: &Entry, chain: &ForwardChain, homes: &[Option<u32>]) -> Vec<Option<u32>> {
    let graph = &entry.graph;
    let weight_homes = homes_of_weight_values(graph, homes);
    let mut stages: Vec<Option<u32>> = vec![None; graph.len()];
    let mut current_stage = 0;
    for value in chain.values() {
        let node = &graph[value];
        let home = node.operands.iter().filter_map(|operand| weight_homes[operand.index()]).max().unwrap_or(0);
        if home > current_stage {
            tracing::debug!(stage = home, %value, line = node.origin.line, "moves on to the home of a weight");
            // The ops since the last use of a weight could run on either stage, so cut them where the fewest bytes
            // cross.
            let cheapest_cut = chain
                .values()
                .rev()
                .skip_while(|&earlier| earlier >= value)
                .take_while(|&earlier| graph[earlier].operands.iter().all(|used| weight_homes[used.index()].is_none()))
                .min_by_key(|&earlier| chain.crossing_bytes(earlier));
            if let Some(cut) = cheapest_cut {
                for stage in stages[cut.index() + 1..value.index()].iter_mut().flatten() {
                    *stage = home;
                }
            }
            current_stage = home;
        }
        stages[value.index()] = Some(current_stage);
    }
    stages
}

/// For each value that is a weight, the home of its stored tensor, if that has one yet.
fn homes_of_weight_values(graph: &Graph, homes: &[Option<u32>]) -> Vec<Option<u32>> {
    let is_weight = weight_values(graph);
    let mut weight_homes: Vec<Option<u32>> = Vec::with_capacity(graph.len());
    for (value, node) in graph.nodes() {
        weight_homes.push(match node.op {
            _ if !is_weight[value.index()] => None,
            Op::Read(storage) => homes[storage.index()],
            _ => weight_homes[node.operands[0].index()],
        });
    }
    weight_homes
}

/// The entry with a stage for every node, given the `stages` of its forward chain. Each stored tensor that it reads and
/// that has no home yet gets one in `homes`.
pub fn assign_stages(
    entry: &Entry,
    chain: &ForwardChain,
    mut stages: Vec<Option<u32>>,
    homes: &mut [Option<u32>],
) -> Entry {
    let _span = tracing::info_span!("stage_assignment", entry = entry.name).entered();
    let graph = &entry.graph;
    place_backward_ops(graph, chain, &mut stages);
    // A total reaches no other stage during the loop, and the backward pass can take it to any from the last.
    let last_stage = stages.iter().copied().max().flatten();
    for (value, node) in graph.nodes().filter(|(_, node)| reads_total_in_loop(graph, node)) {
        stages[value.index()] = last_stage;
        stages[node.operands[0].index()] = last_stage;
    }
    // Weights, inputs and masks go to their first user. The optimizer then follows the gradients and weights, and its
    // state and scalars follow the optimizer.
    propagate_from_users(graph, &mut stages, None);
    propagate_from_largest_operand(graph, &mut stages);
    propagate_from_users(graph, &mut stages, Some(0));

    let mut staged = Graph::default();
    for (value, node) in graph.nodes() {
        let mut stage = stages[value.index()].unwrap_or(0);
        if let Op::Read(storage) = node.op {
            stage = *homes[storage.index()].get_or_insert(stage);
            tracing::debug!(tensor = node.name.as_deref(), line = node.origin.line, stage, "home of a stored tensor");
        }
        if entry.micro_batching.is_some() {
            stage = keep_pipeline_direction(&staged, node, stage);
        }
        staged.push(Node { stage, ..node.clone() });
    }
    entry.with_graph(staged, |value| value)
}

/// Gives each value without a stage that of the user which runs first, or else `fallback`. The backward pass goes
/// through the stages in reverse. Constants are left out, since every stage makes its own.
fn propagate_from_users(graph: &Graph, stages: &mut [Option<u32>], fallback: Option<u32>) {
    for (value, node) in graph.nodes().rev() {
        if stages[value.index()].is_some() || matches!(node.op, Op::Constant(_)) {
            continue;
        }
        let user_stages = graph.users(value).filter_map(|user| stages[user.index()]);
        let first_to_run = if node.phase == Phase::Backward { user_stages.max() } else { user_stages.min() };
        stages[value.index()] = first_to_run.or(fallback);
    }
}

/// Gives each value outside the forward pass that has no stage that of its largest operand, so that the least is sent.
/// Of operands that are as large, the earliest stage wins, which brings a tied weight's gradients to its home.
fn propagate_from_largest_operand(graph: &Graph, stages: &mut [Option<u32>]) {
    for (value, node) in graph.nodes() {
        if stages[value.index()].is_some() || node.phase == Phase::Forward {
            continue;
        }
        let priority = |&operand: &ValueId| (graph[operand].ty.elements(), stages[operand.index()].map(Reverse));
        if let Some(largest) = node.operands.iter().copied().max_by_key(priority) {
            stages[value.index()] = stages[largest.index()];
        }
    }
}

/// Moves `node` from `stage` as far as it takes for the forward pass to flow only to later stages, and the backward
/// pass only to earlier ones. The pipeline schedule relies on that. `staged` has the node's operands, with their final
/// stages.
fn keep_pipeline_direction(staged: &Graph, node: &Node, stage: u32) -> u32 {
    let operand_stages = node
        .operands
        .iter()
        .map(|&operand| &staged[operand])
        .filter(|operand| operand.phase == node.phase && !operand.operands.is_empty())
        .map(|operand| operand.stage);
    match node.phase {
        Phase::Forward => operand_stages.fold(stage, u32::max),
        Phase::Backward => operand_stages.fold(stage, u32::min),
        Phase::Setup | Phase::Update => stage,
    }
}

/// Gives each backward op the stage of the forward op that it seems to be the gradient of, its **primal**.
///
/// The graph does not record that, so it is inferred. A gradient op reads the operands or the result of its primal, and
/// the backward pass walks the forward chain in reverse. So the primal is the last forward op that touches what the op
/// reads, and that comes no later than the primals of the gradients that it is given.
fn place_backward_ops(graph: &Graph, chain: &ForwardChain, stages: &mut [Option<u32>]) {
    let is_weight = weight_values(graph);
    let mut forward_uses = forward_uses(graph, chain, &is_weight);
    let mut primals: Vec<Option<ValueId>> = vec![None; graph.len()];
    for (value, node) in graph.nodes().filter(|(_, node)| node.phase == Phase::Backward) {
        // A view of a weight, such as its transpose, stands for the weight and goes wherever its users go.
        if is_weight[value.index()] && is_pass_through(&node.op) {
            forward_uses[value.index()] = forward_uses[node.operands[0].index()].clone();
            continue;
        }
        let bound = node.operands.iter().filter_map(|operand| primals[operand.index()]).min();
        let last_uses = node.operands.iter().filter_map(|operand| {
            let uses = forward_uses[operand.index()].iter().copied();
            uses.filter(|&user| bound.is_none_or(|bound| user <= bound)).max()
        });
        let primal = last_uses.chain(bound).min();
        primals[value.index()] = primal;
        stages[value.index()] = primal.and_then(|primal| stages[primal.index()]);
    }
}

/// For each activation and weight, the ops of the forward chain that compute or use it. The users of a view or cast of
/// a weight count as the weight's.
fn forward_uses(graph: &Graph, chain: &ForwardChain, is_weight: &[bool]) -> Vec<Vec<ValueId>> {
    let mut uses: Vec<Vec<ValueId>> = vec![Vec::new(); graph.len()];
    for (value, node) in graph.nodes().rev() {
        if chain.contains(value) {
            uses[value.index()].push(value);
            for &operand in &node.operands {
                if chain.contains(operand) || is_weight[operand.index()] {
                    uses[operand.index()].push(value);
                }
            }
        } else if is_weight[value.index()] && is_pass_through(&node.op) {
            let uses_of_view = uses[value.index()].clone();
            uses[node.operands[0].index()].extend(uses_of_view);
        }
    }
    uses
}
