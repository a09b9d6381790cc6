//! What a whole group begins together: library calls, and calls of routines that communicate.
//!
//! A library call takes the time that was fitted to the library. Its bytes are counted on the links that a ring would
//! cross, but they hold up no other transfer.

use super::sharing::Links;
use super::transfers::{Matcher, Site};
use rustc_hash::FxHashMap;
use tg_ir::ids::AxisId;
use tg_ir::plan::{InstructionKind, LibraryOp};
use tg_topology::Channel;

/// The played ranks that take part in one meeting.
pub(super) struct Meeting {
    pub sites: Vec<Site>,
    /// How many have yet to arrive.
    pub missing: usize,
}

#[derive(Default)]
pub(super) struct Meetings<'a> {
    pub all: Vec<Meeting>,
    /// The meetings of each kind of group, in order. Groups of a kind have the same stand-ins.
    diaries: FxHashMap<(&'a [AxisId], Vec<usize>), Vec<usize>>,
}

impl<'a> Matcher<'a> {
    /// Adds the meetings of `rank`, and the traffic of its library calls.
    pub fn add_meetings(&self, rank: usize, links: &mut Links, meetings: &mut Meetings<'a>) {
        let (mesh, program) = (&self.plan.mesh, self.plan.ranks[rank].program);
        let mut by_axes: FxHashMap<&[AxisId], Vec<usize>> = FxHashMap::default();
        self.patterns.meetings[program].iter().for_each(|&(line, axes)| by_axes.entry(axes).or_default().push(line));
        for (axes, lines) in by_axes {
            let group = mesh.group(rank, axes);
            let mut mates: Vec<usize> = group.iter().map(|&member| self.symmetry.stand_in[member]).collect();
            mates.sort_unstable();
            mates.dedup();
            let (missing, mut sent) = (mates.len(), [0.0; 2]);
            let diary = meetings.diaries.entry((axes, mates)).or_default();
            for (turn, instruction) in lines.into_iter().enumerate() {
                if turn == diary.len() {
                    diary.push(meetings.all.len());
                    meetings.all.push(Meeting { sites: vec![], missing });
                }
                meetings.all[diary[turn]].sites.push(Site { rank, instruction });
                if let InstructionKind::Library(call) = &*self.patterns.lines[program][instruction].kind {
                    let bytes = call.sent(group.len(), mesh.group_rank(rank, axes));
                    sent[usize::from(call.operation == LibraryOp::AllToAll)] += bytes.0 as f64;
                }
            }
            if sent != [0.0; 2] {
                self.carry(rank, &group, sent, links);
            }
        }
    }

    /// Counts the bytes that `rank` sends around rings, and those that it spreads over its whole group.
    fn carry(&self, rank: usize, group: &[usize], [around, spread]: [f64; 2], links: &mut Links) {
        let locate = |rank: usize| self.topology.locate(self.plan.mesh.devices[rank]);
        let here = locate(rank);
        let mut carry = |hop, bytes| links.carry(self.topology, Channel { machine: here.machine, hop }, bytes);
        let neighbours: Vec<usize> = group.iter().copied().filter(|&at| locate(at).machine == here.machine).collect();
        let remote = group.len() - neighbours.len();
        // Each neighbour takes one of the rings out of the machine.
        let leaving = if remote > 0 { around / neighbours.len() as f64 } else { 0.0 };
        let next = neighbours.iter().cycle().skip_while(|&&neighbour| neighbour != rank).nth(1);
        let each = spread / (group.len() - 1) as f64;
        for neighbour in &neighbours {
            let bytes = each + if Some(neighbour) == next { around - leaving } else { 0.0 };
            self.topology.hops_inside(here, locate(*neighbour).slot).iter().for_each(|&hop| carry(hop, bytes));
        }
        let exits = self.topology.hops_out(here).iter().flat_map(|&hop| [hop, hop.reversed()]);
        exits.for_each(|hop| carry(hop, leaving + each * remote as f64));
    }
}
