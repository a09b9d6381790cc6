//! Checks that all communication is matched, and that no devices wait for one another in a cycle.
//!
//! An exchange ends only when every exchange that it is matched with has begun, and the next begins only after that.
//! This is the strictest way to run a plan: one instruction at a time, with no buffering. Streams only relax it.
//!
//! A routine that stays within its stage is checked once, by itself, and each call of it is then a collective of the stage.
//!
//! All devices of a stage that share a program are first taken as one. A cycle among devices is then still a cycle, so a
//! plan that has none passes at the cost of its few programs. Only otherwise is each device given its own exchanges.

use super::InvalidPlan;
use super::collective_matching::match_collectives;
use super::send_receive_matching::{MatchedTransfer, TransferIndex};
use super::unrolled_list::{UnrolledList, UnrolledPosition};
use crate::ids::RoutineId;
use crate::plan::{InstructionKind, Plan, Reach};
use petgraph::algo::kosaraju_scc;
use petgraph::graph::{DiGraph, NodeIndex};
use rustc_hash::FxHashMap;

/// How many instructions of a cycle an error names.
const MOST_NAMED: usize = 4;

pub fn verify(plan: &Plan, entry: usize) -> Result<(), InvalidPlan> {
    let representatives = representatives(plan);
    let reaches = plan.reaches(entry);
    let routines = (0..reaches.len()).filter(|&number| reaches[number] == Reach::Stage).map(RoutineId::new);
    for list in routines.map(Some).chain([None]) {
        verify_list(&UnrolledList::new(plan, entry, list, &reaches), &representatives)?;
    }
    Ok(())
}

/// For each rank, the first that has its program and its stage.
fn representatives(plan: &Plan) -> Vec<usize> {
    let mut first_ranks = FxHashMap::default();
    let mut representatives = Vec::with_capacity(plan.ranks.len());
    for rank in 0..plan.ranks.len() {
        let class = (plan.ranks[rank].program, plan.mesh.stage(rank));
        representatives.push(*first_ranks.entry(class).or_insert(rank));
    }
    representatives
}

fn verify_list(list: &UnrolledList, representatives: &[usize]) -> Result<(), InvalidPlan> {
    let transfers = TransferIndex::new(list);
    if find_cycle(list, &transfers, representatives)?.is_none() {
        return Ok(());
    }
    // Taking several devices as one can make a cycle where there is none, so try again with each for itself.
    let every_rank: Vec<usize> = (0..representatives.len()).collect();
    let Some(mut cycle) = find_cycle(list, &transfers, &every_rank)? else { return Ok(()) };
    cycle.sort_unstable();
    cycle.dedup();
    let mut names = cycle.into_iter().take(MOST_NAMED).map(|instruction| list.locate(instruction));
    let first = names.next().unwrap_or_default();
    let others = names.collect::<Vec<_>>().join(" and ");
    Err(InvalidPlan { entity: first, fault: format!("it waits in a cycle with {others}") })
}

/// Some instructions that wait for one another, if there are any.
fn find_cycle(
    list: &UnrolledList,
    transfers: &TransferIndex,
    representatives: &[usize],
) -> Result<Option<Vec<UnrolledPosition>>, InvalidPlan> {
    let mut graph = WaitForGraph::default();
    for rank in (0..representatives.len()).filter(|&rank| representatives[rank] == rank) {
        graph.add_rank(list, rank);
    }
    for transfer in transfers.match_all(representatives)? {
        graph.add_transfer(transfer);
    }
    for participants in match_collectives(list, representatives)? {
        graph.add_collective(&participants);
    }
    Ok(graph.first_cycle())
}

/// The moments at which instructions begin and end, with an edge from each to those that cannot come before it.
#[derive(Default)]
struct WaitForGraph {
    graph: DiGraph<UnrolledPosition, ()>,
    nodes: FxHashMap<UnrolledPosition, InstructionNodes>,
}

#[derive(Clone, Copy)]
struct InstructionNodes {
    begin: NodeIndex,
    end: NodeIndex,
}

impl WaitForGraph {
    /// Adds the instructions at which a rank may block, each after the one before.
    fn add_rank(&mut self, list: &UnrolledList, rank: usize) {
        let mut previous_end = None;
        for (index, unrolled) in list.instructions_of(rank).iter().enumerate() {
            let may_block =
                unrolled.kind.collective().is_some() || matches!(*unrolled.kind, InstructionKind::Call { .. });
            if !may_block {
                continue;
            }
            let instruction = UnrolledPosition { rank, index };
            let begin = self.graph.add_node(instruction);
            let end = self.graph.add_node(instruction);
            if let Some(previous_end) = previous_end {
                self.graph.add_edge(previous_end, begin, ());
            }
            self.graph.add_edge(begin, end, ());
            self.nodes.insert(instruction, InstructionNodes { begin, end });
            previous_end = Some(end);
        }
    }

    /// Nothing is buffered, so neither side ends before the other has begun.
    fn add_transfer(&mut self, transfer: MatchedTransfer) {
        let send = self.nodes[&transfer.send];
        let receive = self.nodes[&transfer.receive];
        self.graph.add_edge(send.begin, receive.end, ());
        self.graph.add_edge(receive.begin, send.end, ());
    }

    /// None ends before all have begun. A node for that moment saves an edge for every pair.
    fn add_collective(&mut self, participants: &[UnrolledPosition]) {
        let all_begun = self.graph.add_node(participants[0]);
        for participant in participants {
            let InstructionNodes { begin, end } = self.nodes[participant];
            self.graph.add_edge(begin, all_begun, ());
            self.graph.add_edge(all_begun, end, ());
        }
    }

    fn first_cycle(&self) -> Option<Vec<UnrolledPosition>> {
        // Components come in reverse topological order, so the last cycle is the one that a run would reach first.
        let cycle = kosaraju_scc(&self.graph).into_iter().rfind(|component| component.len() > 1)?;
        Some(cycle.into_iter().map(|node| self.graph[node]).collect())
    }
}
