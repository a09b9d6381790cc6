//! Says when and where each value of a partitioned entry is made.
//!
//! What is not in turns comes before or after them, in **rounds**: between two rounds, devices of different stages hand
//! over what they have made.

use super::timetable::Pass;
use super::{descendants, is_fleeting};
use tg_ir::graph::Node;
use tg_ir::ids::ValueId;
use tg_ir::microbatch::{Carry, Phase, PipelineSchedule};
use tg_ir::module::Entry;
use tg_ir::op::Op;

/// They sort in the order of time, but for the turns among themselves.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Moment {
    Before(usize),
    /// When totals and counters are set to zero.
    Clearing,
    /// A pass, and its stage.
    Turn(Pass, usize),
    After(usize),
}

/// What a device does at one moment, without waiting for another stage. The device is a coordinate on the pipeline axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Site {
    pub moment: Moment,
    pub device: usize,
}

impl Site {
    /// The first round in which `device` can have all that is made here.
    pub fn reaching(self, device: usize) -> Moment {
        let crosses = usize::from(device != self.device);
        match self.moment {
            Moment::Before(round) => Moment::Before(round + crosses),
            Moment::Clearing | Moment::Turn(..) => Moment::After(crosses),
            Moment::After(round) => Moment::After(round + crosses),
        }
    }
}

impl std::fmt::Display for Site {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.moment {
            Moment::Before(round) => write!(f, "round {round}"),
            Moment::Clearing => write!(f, "clearing of totals"),
            Moment::Turn(Pass::Forward, stage) => write!(f, "forward pass of stage {stage}"),
            Moment::Turn(Pass::Backward, stage) => write!(f, "backward pass of stage {stage}"),
            Moment::Turn(Pass::Weights, stage) => write!(f, "gradients of the weights of stage {stage}"),
            Moment::After(round) => write!(f, "round {round} after the last micro-batch"),
        }
    }
}

/// For each value its site, or none if it is made or read wherever it is needed. `home` gives the device that alone has a
/// stored tensor, if one does.
pub fn sites(entry: &Entry, devices: usize, home: impl Fn(&Op) -> Option<usize>) -> Vec<Option<Site>> {
    let (graph, is_put_off) = (&entry.graph, put_off(entry));
    let mut is_written = vec![false; graph.len()];
    entry.writes.iter().for_each(|write| is_written[write.1.index()] = true);
    // What a turn makes of positions and seeds alone, such as a dropout mask, is not worth a hand-over. One that skips stages
    // would also make them wait for each other.
    let has_data = descendants(graph, |node| match node.op {
        Op::Input(_) | Op::Read(_) => node.ty.rank() > 0,
        ref op => op.is_matmul() || *op == Op::Carry(Carry::Accumulator),
    });
    let is_generated = |value: ValueId| {
        entry.micro_batching.is_some() && graph[value].phase.is_per_micro_batch() && !has_data[value.index()]
    };
    let is_free = |value: ValueId, node: &Node| {
        let is_source = matches!(node.op, Op::Input(_) | Op::Read(_));
        !is_written[value.index()]
            && if is_source { home(&node.op).is_none() } else { is_fleeting(graph, node) || is_generated(value) }
    };
    // The values with sites of their own that each value is made from, or stands for.
    let (mut sites, mut sources) = (Vec::<Option<Site>>::new(), Vec::<Vec<usize>>::new());
    for (value, node) in graph.nodes() {
        let through = |operand: &ValueId| match sites[operand.index()] {
            Some(_) => vec![operand.index()],
            None => sources[operand.index()].clone(),
        };
        let mut own: Vec<usize> = node.operands.iter().flat_map(through).collect();
        own.sort_unstable();
        own.dedup();
        let (stage, device) = (node.stage as usize, home(&node.op).unwrap_or(node.stage as usize % devices));
        let earliest =
            |first| own.iter().flat_map(|&at| sites[at]).map(|site| site.reaching(device)).fold(first, Moment::max);
        let moment = match (entry.micro_batching, node.phase) {
            (None, _) | (_, Phase::Setup) => earliest(Moment::Before(0)),
            (_, Phase::Forward) => Moment::Turn(Pass::Forward, stage),
            (_, Phase::Backward) if is_put_off[value.index()] => Moment::Turn(Pass::Weights, stage),
            (_, Phase::Backward) => Moment::Turn(Pass::Backward, stage),
            (_, Phase::Update) => earliest(Moment::After(0)),
        };
        sites.push((!is_free(value, node)).then_some(Site { moment, device }));
        sources.push(own);
    }
    // What only a later round needs is made then, so that it need not be kept.
    let mut latest: Vec<Option<Moment>> = vec![None; graph.len()];
    for value in (0..graph.len()).rev() {
        let Some(site) = &mut sites[value] else { continue };
        if let Some(moment @ (Moment::Before(_) | Moment::After(_))) = latest[value]
            && std::mem::discriminant(&moment) == std::mem::discriminant(&site.moment)
        {
            site.moment = moment;
        }
        let site = *site;
        for &source in &sources[value] {
            let crosses = usize::from(sites[source].is_some_and(|source| source.device != site.device));
            let needed = match site.moment {
                Moment::Before(round) => Moment::Before(round - crosses),
                Moment::After(round) => Moment::After(round.saturating_sub(crosses)),
                moment => moment,
            };
            latest[source] = Some(latest[source].map_or(needed, |known| known.min(needed)));
        }
    }
    sites
}

/// For the zero-bubble schedule: the last matmuls of the backward pass that only totals wait for, and all that follows them.
fn put_off(entry: &Entry) -> Vec<bool> {
    let graph = &entry.graph;
    let mut marked = vec![false; graph.len()];
    if entry.micro_batching.is_none_or(|turns| turns.schedule != PipelineSchedule::ZeroBubble) {
        return marked;
    }
    let mut is_awaited = vec![false; graph.len()];
    for (value, node) in graph.nodes().rev().filter(|(_, node)| node.phase == Phase::Backward) {
        for &operand in &node.operands {
            is_awaited[operand.index()] |=
                is_awaited[value.index()] || node.op.is_matmul() || graph[operand].stage != node.stage;
        }
    }
    for (value, node) in graph.nodes().filter(|(_, node)| node.phase == Phase::Backward) {
        let starts = matches!(node.op, Op::Contract(_)) && !is_awaited[value.index()];
        let follows =
            |operand: &ValueId| marked[operand.index()] && graph[*operand].op != Op::Carry(Carry::Accumulator);
        marked[value.index()] = starts || node.operands.iter().any(follows);
    }
    marked
}
