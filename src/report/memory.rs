//! What one device's arena holds during a call, read off the plan itself.
//!
//! Bytes are in use from the start of the instruction that writes them to the end of the last that reads them. No two
//! blocks are at one address at one time, so what is in use never exceeds the arena.

use super::alike;
use super::course::{Course, Span};
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use tg_ir::graph::Origin;
use tg_ir::kernel::{ExprKind, NestKind};
use tg_ir::module::StorageKind;
use tg_ir::plan::{ArenaAddress, InstructionKind, Plan, Port, Transfer};
use tg_ir::units::{Bytes, Seconds};

/// What put some bytes where they are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Writer {
    Stored(usize),
    Input(usize),
    /// The span of this number among the rank's.
    Span(usize),
}

#[derive(Clone)]
struct Block {
    space: Range<u64>,
    writer: Writer,
    time: Range<Seconds>,
    /// Whether it lies in a param or state, which is there throughout.
    is_stored: bool,
}

pub struct Usage<'a> {
    plan: &'a Plan,
    entry: usize,
    pub rank: usize,
    /// With routines in the place of their calls.
    pub spans: Vec<Span<'a>>,
    /// Those that have been overwritten, and in the end all.
    blocks: Vec<Block>,
    /// For each span, who wrote what it reads.
    pub feeders: Vec<Vec<Writer>>,
}

/// Some of what is in memory at one moment.
pub struct Holding {
    pub what: String,
    /// The line whose results these are.
    pub origin: Option<Origin>,
    pub bytes: Bytes,
    pub rank: usize,
    /// The sizes of the results that make up most of it, by which they can be told from other values of the line.
    pub sizes: BTreeSet<u64>,
}

/// The places that an action reads, and those that it writes, each with its size.
fn accesses(plan: &Plan, action: &InstructionKind) -> [Vec<(ArenaAddress, u64)>; 2] {
    match action {
        InstructionKind::Launch { kernel, buffers } => {
            let nest = &plan.kernels[kernel.index()].nest;
            let sized = |at: usize| {
                let bytes = nest.buffers[at].elements * nest.buffers[at].dtype.size();
                buffers.chunks(nest.buffers.len()).map(move |own| (own[at], bytes))
            };
            let stores = || nest.stores.iter().map(|store| store.address.buffer);
            let loads = nest.exprs.iter().filter_map(|expr| match &expr.kind {
                ExprKind::Load(load) => Some(load.buffer),
                _ => None,
            });
            // A scatter keeps the elements that it does not write.
            let kept = stores().filter(|_| nest.kind() == NestKind::Scatter);
            [loads.chain(kept).flat_map(sized).collect(), stores().flat_map(sized).collect()]
        }
        InstructionKind::Copy { from, to, bytes } => [vec![(*from, bytes.0)], vec![(*to, bytes.0)]],
        InstructionKind::Exchange(exchange) => [&exchange.sends, &exchange.receives]
            .map(|list| list.iter().map(|Transfer { place, bytes, .. }| (*place, bytes.0)).collect()),
        InstructionKind::Library(call) => {
            let [read, written] = call.extents(plan.mesh.group_size(&call.axes));
            [vec![(call.from, read.0)], vec![(call.to, written.0)]]
        }
        InstructionKind::Record(_) | InstructionKind::Wait(_) | InstructionKind::Call { .. } => Default::default(),
    }
}

/// Sorted ranges, with those that touch joined.
fn ranges(accesses: Vec<(ArenaAddress, u64)>, table: &[i64], bases: &[u64]) -> Vec<Range<u64>> {
    let range = |(place, bytes): (ArenaAddress, u64)| place.resolve(table, bases)..place.resolve(table, bases) + bytes;
    let mut ranges: Vec<_> = accesses.into_iter().map(range).filter(|range| !range.is_empty()).collect();
    ranges.sort_unstable_by_key(|range| range.start);
    ranges.dedup_by(|next, last| {
        let touches = next.start <= last.end;
        last.end = if touches { last.end.max(next.end) } else { last.end };
        touches
    });
    ranges
}

/// The blocks that have not been overwritten, by the address at which each ends.
#[derive(Default)]
struct Arena(BTreeMap<u64, Block>);

impl Arena {
    fn meeting(&mut self, space: Range<u64>) -> impl Iterator<Item = &mut Block> {
        self.0
            .range_mut(space.start + 1..)
            .map(|(_, block)| block)
            .take_while(move |block| block.space.start < space.end)
    }

    /// Gives what the new block replaces.
    fn write(&mut self, mut new: Block) -> Vec<Block> {
        let mut replaced: Vec<Block> = self.meeting(new.space.clone()).map(|old| old.clone()).collect();
        for old in &mut replaced {
            self.0.remove(&old.space.end);
            for space in [old.space.start..new.space.start, new.space.end..old.space.end] {
                self.0.extend((!space.is_empty()).then(|| (space.end, Block { space, ..old.clone() })));
            }
            old.space = old.space.start.max(new.space.start)..old.space.end.min(new.space.end);
            old.time.end = Seconds(old.time.end.0.min(new.time.start.0));
            new.is_stored |= old.is_stored;
        }
        self.0.extend((!new.space.is_empty()).then_some((new.space.end, new)));
        replaced
    }
}

impl<'a> Usage<'a> {
    /// Of the simulated devices, that of the one with the largest arena.
    pub fn of_fullest(plan: &'a Plan, course: &'a Course<'a>) -> Self {
        Self::of(plan, course, course.ranks().min_by_key(|&rank| Reverse(plan.program(rank).arena)).unwrap_or(0))
    }

    pub fn of(plan: &'a Plan, course: &'a Course<'a>, rank: usize) -> Self {
        let (entry, spans) = (course.entry, course.in_detail(rank).collect::<Vec<_>>());
        let mut this = Self { plan, entry, rank, spans: vec![], blocks: vec![], feeders: vec![] };
        let (program, signature, mut arena) = (plan.program(rank), &plan.entries[entry], Arena::default());
        let stored = plan.storage.iter().zip(&program.storage).enumerate();
        let inputs = signature.inputs.iter().zip(&program.procedures[entry].inputs).enumerate();
        let given = (stored.map(|(number, (stored, at))| (Writer::Stored(number), &stored.port, at)))
            .chain(inputs.map(|(number, (port, at))| (Writer::Input(number), port, at)));
        for (writer, port, &at) in given.filter(|(_, port, _)| this.bytes(port).0 > 0) {
            let (time, is_stored) = (Seconds(0.0)..Seconds(0.0), matches!(writer, Writer::Stored(_)));
            arena.write(Block { space: at..at + this.bytes(port).0, writer, time, is_stored });
        }
        for (number, span) in spans.iter().enumerate() {
            let [reads, writes] =
                accesses(plan, &span.instruction.kind).map(|all| ranges(all, &plan.ranks[rank].table, span.bases));
            let mut feeders = Vec::new();
            for space in reads {
                for block in arena.meeting(space) {
                    block.time.end = block.time.end.max(span.end);
                    feeders.push(block.writer);
                }
            }
            feeders.sort_unstable();
            feeders.dedup();
            this.feeders.push(feeders);
            for space in writes {
                let block = Block { space, writer: Writer::Span(number), time: span.start..span.end, is_stored: false };
                this.blocks.extend(arena.write(block));
            }
        }
        for (port, &at) in signature.fetched().zip(&program.procedures[entry].outputs) {
            arena.meeting(at..at + this.bytes(port).0).for_each(|block| block.time.end = course.simulation.time);
        }
        this.blocks.extend(arena.0.into_values());
        this.blocks.retain(|block| !block.is_stored && block.time.start < block.time.end);
        Self { spans, ..this }
    }

    fn bytes(&self, port: &Port) -> Bytes {
        Bytes(port.shard(&self.plan.mesh, self.rank).map_or(0, |shard| shard.elements()) * port.ty.dtype.size())
    }

    /// The addresses that a span of this device writes to.
    pub fn written(&self, span: &Span<'_>) -> Vec<Range<u64>> {
        let [_, writes] = accesses(self.plan, &span.instruction.kind);
        ranges(writes, &self.plan.ranks[self.rank].table, span.bases)
    }

    pub fn arena(&self) -> Bytes {
        self.plan.program(self.rank).arena
    }

    pub fn stored(&self, kind: StorageKind) -> Bytes {
        self.plan.storage.iter().filter(|stored| stored.kind == kind).map(|stored| self.bytes(&stored.port)).sum()
    }

    /// Each time at which what is in use besides params and state changes, and how much it then is.
    pub fn levels(&self) -> Vec<(Seconds, Bytes)> {
        let changes = self.blocks.iter().flat_map(|Block { space, time, .. }| {
            let bytes = i128::from(space.end - space.start);
            [(time.start, bytes), (time.end, -bytes)]
        });
        let mut changes: Vec<(Seconds, i128)> = changes.collect();
        changes.sort_by(|a, b| a.0.0.total_cmp(&b.0.0));
        let mut level = 0;
        let after = |together: &[(Seconds, i128)]| {
            level += together.iter().map(|change| change.1).sum::<i128>();
            (together[0].0, Bytes(level as u64))
        };
        changes.chunk_by(|a, b| a.0 == b.0).map(after).collect()
    }

    /// The first time at which most is in use.
    pub fn peak(&self) -> Seconds {
        self.levels().into_iter().min_by_key(|level| Reverse(level.1)).map_or(Seconds(0.0), |level| level.0)
    }

    /// What the arena holds at `time`, largest first. Together with what is then free, which comes last, it is the arena.
    pub fn holdings(&self, time: Seconds) -> Vec<Holding> {
        let holder = |block: &&Block| match block.writer {
            Writer::Span(number) => {
                let span = &self.spans[number];
                let received =
                    span.collective().map(|id| format!("received by {}", self.plan.collectives[id.index()].kind));
                (received.unwrap_or("results".into()), Some(span.instruction.origin))
            }
            Writer::Input(number) => (format!("input {:?}", self.plan.entries[self.entry].inputs[number].name), None),
            Writer::Stored(_) => unreachable!("params and state are counted apart"),
        };
        let live = alike(self.blocks.iter().filter(|block| block.time.contains(&time)), holder);
        let live = live.iter().map(|blocks| {
            let (what, origin) = holder(&blocks[0]);
            let size = |blocks: &[&&Block]| blocks.iter().map(|block| block.space.end - block.space.start).sum::<u64>();
            let sizes: Vec<u64> = alike(blocks, |block| block.writer).iter().map(|blocks| size(blocks)).collect();
            let bytes = Bytes(sizes.iter().sum());
            let major = alike(sizes, |size| *size).into_iter().filter(|same| 4 * same.iter().sum::<u64>() >= bytes.0);
            Holding { what, origin, bytes, rank: self.rank, sizes: major.map(|same| same[0]).collect() }
        });
        let other = |what: &str, bytes| Holding {
            what: what.into(),
            origin: None,
            bytes,
            rank: self.rank,
            sizes: BTreeSet::new(),
        };
        let stored =
            [other("params", self.stored(StorageKind::Param)), other("state", self.stored(StorageKind::State))];
        let mut all: Vec<Holding> = live.chain(stored).collect();
        all.sort_by_key(|holding| Reverse(holding.bytes));
        let free = Bytes(self.arena().0.saturating_sub(all.iter().map(|holding| holding.bytes.0).sum()));
        all.push(other("gaps and scratch", free));
        all.retain(|holding| holding.bytes.0 > 0);
        all
    }
}
