//! The file format of the ASPLOS/EuroSys 2025 contest on intra-operator parallelism, and its rules for a solution.

use std::io::Read;
use std::sync::Arc;

use serde::Deserialize;
use tg_passes::solve::{DecisionVariable, Edge, MemoryUsage, PairwiseProblem};

use crate::Result;

#[derive(Deserialize)]
struct File {
    problem: Contest,
}

#[derive(Deserialize)]
pub struct Contest {
    nodes: Nodes,
    edges: Edges,
    usage_limit: Option<u64>,
}

#[derive(Deserialize)]
struct Nodes {
    intervals: Vec<[u64; 2]>,
    costs: Vec<Vec<u64>>,
    usages: Vec<Arc<[u64]>>,
}

#[derive(Deserialize)]
struct Edges {
    nodes: Vec<[usize; 2]>,
    costs: Vec<Arc<[u64]>>,
}

impl Contest {
    pub fn read(path: &str) -> Result<Self> {
        let mut bytes = std::fs::read(path)?;
        if bytes.starts_with(&[0x1f, 0x8b]) {
            let packed = std::mem::take(&mut bytes);
            flate2::read::MultiGzDecoder::new(&packed[..]).read_to_end(&mut bytes)?;
        }
        Ok(serde_json::from_slice::<File>(&bytes)?.problem)
    }

    pub fn to_problem(&self) -> Result<PairwiseProblem> {
        let Self { nodes, edges, usage_limit } = self;
        let count = nodes.costs.len();
        if nodes.intervals.len() != count || nodes.usages.len() != count || edges.nodes.len() != edges.costs.len() {
            return Err("the lists of the nodes, or those of the edges, differ in length".into());
        }
        let mut problem = PairwiseProblem { limit: *usage_limit, ..PairwiseProblem::default() };
        for (variable, costs) in nodes.costs.iter().enumerate() {
            let ([start, end], bytes) = (nodes.intervals[variable], nodes.usages[variable].clone());
            if bytes.len() != costs.len() {
                return Err(format!("node {variable} has {} costs but {} usages", costs.len(), bytes.len()).into());
            }
            problem.variables.push(DecisionVariable { costs: costs.clone() });
            problem.usages.push(MemoryUsage { variable, interval: start..end, bytes });
        }
        for (index, (&[u, v], costs)) in edges.nodes.iter().zip(&edges.costs).enumerate() {
            if u.max(v) >= count || costs.len() != nodes.costs[u].len() * nodes.costs[v].len() {
                return Err(format!("the costs of edge {index} do not match nodes {u} and {v}").into());
            } else if u == v {
                let diagonal = costs.iter().step_by(nodes.costs[u].len() + 1);
                problem.variables[u].costs.iter_mut().zip(diagonal).for_each(|(a, b)| *a = a.saturating_add(*b));
            } else {
                problem.edges.push(Edge { ends: [u, v], costs: costs.clone() });
            }
        }
        Ok(problem)
    }

    /// The cost and the peak memory of a solution, by the contest's rules and without the solver's help.
    pub fn evaluate(&self, choices: &[usize]) -> (u128, u128) {
        let Self { nodes, edges, .. } = self;
        let alone = nodes.costs.iter().zip(choices).map(|(costs, &choice)| costs[choice]);
        let pair = |(&[u, v], costs): (&[usize; 2], &Arc<[u64]>)| costs[choices[u] * nodes.costs[v].len() + choices[v]];
        let cost = alone.chain(edges.nodes.iter().zip(&edges.costs).map(pair)).map(u128::from).sum();
        let mut changes = std::collections::BTreeMap::<u64, i128>::new();
        for (node, &[start, end]) in nodes.intervals.iter().enumerate() {
            let bytes = i128::from(nodes.usages[node][choices[node]]);
            *changes.entry(start).or_default() += bytes;
            *changes.entry(end.max(start)).or_default() -= bytes;
        }
        let held = changes.values().scan(0, |held, change| {
            *held += change;
            Some(*held)
        });
        (cost, held.max().unwrap_or(0) as u128)
    }
}
