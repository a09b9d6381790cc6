//! Checks that sends match receives, and that no devices wait for one another in a cycle.
//!
//! An exchange ends only when every exchange that it is matched with has begun, and the next begins only after that.
//! This is the strictest way to run a plan: one instruction at a time, with no buffering. Streams only relax it.
//!
//! A routine that stays within its stage is checked once, by itself, and each call of it is then a meeting of the stage.
//!
//! All devices of a stage that share a program are first taken as one. A cycle among devices is then still a cycle, so a
//! plan that has none passes at the cost of its few programs. Only otherwise is each device given its own exchanges.

use super::InvalidPlan;
use super::meetings::meetings;
use super::routes::Routes;
use crate::ids::{AxisId, RoutineId};
use crate::plan::{InstructionKind, Plan, Reach, UnrolledInstruction};
use petgraph::algo::kosaraju_scc;
use petgraph::graph::{DiGraph, NodeIndex};
use rustc_hash::{FxHashMap, FxHashSet};

pub fn verify(plan: &Plan, entry: usize) -> Result<(), InvalidPlan> {
    let mut first = FxHashMap::default();
    let ranks = plan.ranks.iter().enumerate();
    let alike: Vec<usize> =
        ranks.map(|(rank, member)| *first.entry((member.program, plan.mesh.stage(rank))).or_insert(rank)).collect();
    let reaches = &plan.reaches(entry);
    let routines = (0..reaches.len()).filter(|&number| reaches[number] == Reach::Stage).map(RoutineId::new);
    for list in routines.map(Some).chain([None]) {
        Script { plan, entry, reaches, lines: plan.script(entry, list, reaches) }.verify(&alike)?;
    }
    Ok(())
}

/// A rank and the number of one of its lines.
pub type Site = (usize, usize);

/// One list as all programs run it.
pub struct Script<'a> {
    pub plan: &'a Plan,
    entry: usize,
    pub reaches: &'a [Reach],
    pub lines: Vec<Vec<UnrolledInstruction<'a>>>,
}

impl Script<'_> {
    fn lines_of(&self, rank: usize) -> &[UnrolledInstruction<'_>] {
        &self.lines[self.plan.ranks[rank].program]
    }

    pub fn locate(&self, (rank, line): Site) -> String {
        self.plan.locate(self.entry, rank, self.lines_of(rank)[line].position)
    }

    /// One group along `axes` for each distinct sequence of stand-ins.
    pub fn groups(&self, axes: &[AxisId], stand_in: &[usize]) -> Vec<Vec<usize>> {
        let (mut seen, mut groups) = (FxHashSet::default(), self.plan.mesh.groups(axes));
        groups.retain(|group| seen.insert(group.iter().map(|&rank| stand_in[rank]).collect::<Vec<_>>()));
        groups
    }

    fn verify(&self, alike: &[usize]) -> Result<(), InvalidPlan> {
        let routes = Routes::new(self);
        if self.wait_cycle(&routes, alike)?.is_none() {
            return Ok(());
        }
        let everyone: Vec<usize> = (0..alike.len()).collect();
        let Some(mut cycle) = self.wait_cycle(&routes, &everyone)? else { return Ok(()) };
        cycle.sort_unstable();
        cycle.dedup();
        let mut places = cycle.into_iter().take(4).map(|site| self.locate(site));
        let place = places.next().unwrap_or_default();
        Err(InvalidPlan {
            place,
            fault: format!("it waits in a cycle with {}", places.collect::<Vec<_>>().join(" and ")),
        })
    }

    /// Some exchanges that wait for one another, if there are any.
    fn wait_cycle(&self, routes: &Routes, stand_in: &[usize]) -> Result<Option<Vec<Site>>, InvalidPlan> {
        let mut graph = DiGraph::<Site, ()>::new();
        let mut nodes: FxHashMap<Site, (NodeIndex, NodeIndex)> = FxHashMap::default();
        let may_wait = |line: &UnrolledInstruction| {
            line.kind.collective().is_some() || matches!(*line.kind, InstructionKind::Call { .. })
        };
        for rank in (0..stand_in.len()).filter(|&rank| stand_in[rank] == rank) {
            let mut previous = None;
            for (number, _) in self.lines_of(rank).iter().enumerate().filter(|(_, line)| may_wait(line)) {
                let (begin, end) = (graph.add_node((rank, number)), graph.add_node((rank, number)));
                graph.extend_with_edges(previous.replace(end).map(|previous| (previous, begin)));
                graph.add_edge(begin, end, ());
                nodes.insert((rank, number), (begin, end));
            }
        }
        for (send, receive) in routes.matches(stand_in)? {
            graph.extend_with_edges([(nodes[&send].0, nodes[&receive].1), (nodes[&receive].0, nodes[&send].1)]);
        }
        for sites in meetings(self, stand_in)? {
            let all_begun = graph.add_node(sites[0]);
            graph.extend_with_edges(
                sites.iter().flat_map(|site| [(nodes[site].0, all_begun), (all_begun, nodes[site].1)]),
            );
        }
        // Components come in reverse topological order, so the last cycle is the one that a run would reach first.
        let cycle = kosaraju_scc(&graph).into_iter().rfind(|component| component.len() > 1);
        Ok(cycle.map(|cycle| cycle.into_iter().map(|node| graph[node]).collect()))
    }
}
