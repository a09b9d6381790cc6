//! Matches each send with its receive, once for each distinct sequence of programs in a group.

use super::InvalidPlan;
use super::exchanges::{Script, Site};
use crate::ids::{AxisId, CollectiveId};
use crate::plan::{Exchange, InstructionKind, Peer, Transfer, UnrolledInstruction};
use crate::units::Bytes;
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::{BTreeMap, BTreeSet};

/// A transfer without its peer and its place, so that those of different peers often compare equal.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Item {
    instruction: usize,
    /// How often the exchange has switched between the two ways to name a peer. It orders the transfers to a peer that
    /// is named in both.
    switches: usize,
    collective: CollectiveId,
    bytes: Bytes,
}

/// The sends, or the receives, of one program within one kind of group: for each name of a peer, the number of a list.
#[derive(Default)]
struct Lists {
    member: BTreeMap<usize, usize>,
    ahead: BTreeMap<usize, usize>,
}

impl Lists {
    /// The two lists by which member `from` of a group of `size` may name member `to`. List 0 is empty.
    fn between(&self, from: usize, to: usize, size: usize) -> [usize; 2] {
        [self.member.get(&to), self.ahead.get(&((to + size - from) % size))].map(|list| list.copied().unwrap_or(0))
    }

    fn peers(&self, from: usize, size: usize) -> impl Iterator<Item = usize> {
        self.member.keys().copied().chain(self.ahead.keys().map(move |steps| (from + steps) % size))
    }
}

/// The transfers of one script.
pub struct Routes<'a> {
    script: &'a Script<'a>,
    /// For each kind of group and each program, the sends and the receives.
    groups: BTreeMap<&'a [AxisId], Vec<[Lists; 2]>>,
    lists: Vec<Vec<Item>>,
}

fn exchanges<'a>(lines: &'a [UnrolledInstruction]) -> impl Iterator<Item = (usize, &'a Exchange)> {
    lines.iter().enumerate().filter_map(|(number, line)| match &*line.kind {
        InstructionKind::Exchange(exchange) => Some((number, exchange)),
        _ => None,
    })
}

impl<'a> Routes<'a> {
    pub fn new(script: &'a Script) -> Self {
        let mut routes = Self { script, groups: BTreeMap::new(), lists: vec![vec![]] };
        let mut numbers = FxHashMap::default();
        let programs = 0..script.lines.len();
        let all = programs.clone().flat_map(|program| exchanges(&script.lines[program]));
        for axes in all.map(|(_, exchange)| &exchange.axes[..]).collect::<BTreeSet<_>>() {
            let directions: [fn(&Exchange) -> &[Transfer]; 2] = [|each| &each.sends, |each| &each.receives];
            let lists = programs.clone().map(|each| directions.map(|way| routes.gather(each, axes, way, &mut numbers)));
            let lists = lists.collect();
            routes.groups.insert(axes, lists);
        }
        routes
    }

    fn gather(
        &mut self,
        program: usize,
        axes: &[AxisId],
        direction: fn(&Exchange) -> &[Transfer],
        numbers: &mut FxHashMap<Vec<Item>, usize>,
    ) -> Lists {
        let size = self.script.plan.mesh.group_size(axes);
        let (mut member, mut ahead) = (BTreeMap::<_, Vec<_>>::new(), BTreeMap::<_, Vec<_>>::new());
        for (instruction, exchange) in exchanges(&self.script.lines[program]).filter(|each| each.1.axes == axes) {
            let is_member = |transfer: &Transfer| matches!(transfer.peer, Peer::Member(_));
            for (switches, alike) in direction(exchange).chunk_by(|a, b| is_member(a) == is_member(b)).enumerate() {
                for transfer in alike {
                    let list = match transfer.peer {
                        Peer::Member(number) => member.entry(number),
                        Peer::Ahead(steps) => ahead.entry(steps % size),
                    };
                    let item = Item { instruction, switches, collective: exchange.collective, bytes: transfer.bytes };
                    list.or_default().push(item);
                }
            }
        }
        let mut intern = |(peer, items): (usize, Vec<Item>)| {
            let number = numbers.entry(items).or_insert_with_key(|items| {
                self.lists.push(items.clone());
                self.lists.len() - 1
            });
            (peer, *number)
        };
        Lists { member: member.into_iter().map(&mut intern).collect(), ahead: ahead.into_iter().map(intern).collect() }
    }

    /// The pairs of exchanges that a transfer joins, with each rank replaced by its `stand_in`.
    pub fn matches(&self, stand_in: &[usize]) -> Result<FxHashSet<(Site, Site)>, InvalidPlan> {
        let (mut matches, mut checked) = (FxHashSet::default(), FxHashSet::default());
        for (axes, programs) in &self.groups {
            for group in self.script.groups(axes, stand_in) {
                let size = group.len();
                let lists = |member: usize| &programs[self.script.plan.ranks[group[member]].program];
                // A group that runs one program and names only relative peers looks the same from every member.
                let alike = group.iter().all(|&rank| stand_in[rank] == stand_in[group[0]]);
                let symmetric = alike && lists(0).iter().all(|lists| lists.member.is_empty());
                for member in 0..if symmetric { 1 } else { size } {
                    let outgoing = lists(member)[0].peers(member, size).map(|peer| (member, peer));
                    for (from, to) in outgoing.chain(lists(member)[1].peers(member, size).map(|peer| (peer, member))) {
                        let ends = [lists(from)[0].between(from, to, size), lists(to)[1].between(to, from, size)];
                        let (sender, receiver) = (stand_in[group[from]], stand_in[group[to]]);
                        if checked.insert((sender, receiver, ends)) {
                            let pairs = self.pair_up([group[from], group[to]], ends)?;
                            matches.extend(pairs.map(|(send, receive)| ((sender, send), (receiver, receive))));
                        }
                    }
                }
            }
        }
        Ok(matches)
    }

    /// Matches what one rank sends to another with what that one receives, and gives the instructions of each pair.
    fn pair_up(
        &self,
        ranks: [usize; 2],
        ends: [[usize; 2]; 2],
    ) -> Result<impl Iterator<Item = (usize, usize)>, InvalidPlan> {
        let [sends, receives] = ends.map(|[member, ahead]| {
            let mut items = [&self.lists[member][..], &self.lists[ahead]].concat();
            items.sort_by_key(|item| (item.instruction, item.switches));
            items
        });
        let place = |end: usize, item: &Item| self.script.locate((ranks[end], item.instruction));
        let [sender, receiver] = ranks.map(|rank| self.script.plan.mesh.devices[rank]);
        for number in 0..sends.len().max(receives.len()) {
            let (place, fault) = match (sends.get(number), receives.get(number)) {
                (Some(a), Some(b)) if (a.collective, a.bytes) != (b.collective, b.bytes) => {
                    let [sent, expected] = [a, b].map(|item| format!("{} bytes of {}", item.bytes.0, item.collective));
                    (place(0, a), format!("it sends {sent} where {} receives {expected}", place(1, b)))
                }
                (Some(send), None) => (place(0, send), format!("{receiver} never receives what it sends")),
                (None, Some(receive)) => (place(1, receive), format!("{sender} never sends what it receives")),
                _ => continue,
            };
            return Err(InvalidPlan { place, fault });
        }
        Ok(sends.into_iter().zip(receives).map(|(send, receive)| (send.instruction, receive.instruction)))
    }
}
