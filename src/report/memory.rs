//! What one device's arena holds during a call, found by replaying the reads and writes of the plan itself.
//!
//! Bytes are live from the start of the instruction that writes them to the end of the last that reads them. No two live
//! ranges are at one address at one time, so what is live never exceeds the arena.

use super::group_by;
use super::phrases::short_list;
use super::timeline::{CallTimeline, TimedInstruction};
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use tg_ir::graph::Origin;
use tg_ir::kernel::{ExprKind, Nest, NestKind};
use tg_ir::module::{Module, StorageKind};
use tg_ir::plan::{ArenaAddress, InstructionKind, Plan, Port, RaggedRows, Transfer};
use tg_ir::spelling::stem;
use tg_ir::units::{Bytes, Seconds};

/// The most names of values that describe one holding.
const MAX_NAMES: usize = 3;

/// What put some bytes where they are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum BytesProducer {
    /// The param or state with this index in the plan.
    Stored(usize),
    Input(usize),
    /// The one with this index in [`ArenaUsage::instructions`].
    Instruction(usize),
}

/// Some addresses, and the time for which they hold one producer's bytes.
#[derive(Clone)]
struct LiveBytes {
    addresses: Range<u64>,
    producer: BytesProducer,
    lifetime: Range<Seconds>,
    /// Whether they lie in a param or state, which is there throughout.
    is_stored: bool,
}

impl LiveBytes {
    fn size(&self) -> u64 {
        self.addresses.end - self.addresses.start
    }
}

/// What an instruction reads and writes, each as an address and a size.
#[derive(Default)]
struct MemoryAccesses {
    reads: Vec<(ArenaAddress, u64)>,
    writes: Vec<(ArenaAddress, u64)>,
}

impl MemoryAccesses {
    fn of(plan: &Plan, instruction: &InstructionKind) -> Self {
        match instruction {
            InstructionKind::Launch { kernel, buffers } => Self::of_launch(&plan.kernels[kernel.index()].nest, buffers),
            InstructionKind::Copy { from, to, bytes } => {
                Self { reads: vec![(*from, bytes.0)], writes: vec![(*to, bytes.0)] }
            }
            InstructionKind::Exchange(exchange) => {
                let access = |transfer: &Transfer| (transfer.address, transfer.bytes.0);
                Self {
                    reads: exchange.sends.iter().map(access).collect(),
                    writes: exchange.receives.iter().map(access).collect(),
                }
            }
            InstructionKind::Library(call) => {
                let [read, written] = call.extents(plan.mesh.group_size(&call.axes));
                let count_bytes = RaggedRows::count_bytes(plan.mesh.group_size(&call.axes));
                let counts = call.ragged.map(|rows| (rows.counts, count_bytes.0));
                Self {
                    reads: [(call.from, read.0)].into_iter().chain(counts).collect(),
                    writes: vec![(call.to, written.0)],
                }
            }
            InstructionKind::While { condition, .. } => {
                Self { reads: vec![(*condition, size_of::<i32>() as u64)], writes: Vec::new() }
            }
            InstructionKind::Record(_) | InstructionKind::Wait(_) | InstructionKind::Call { .. } => Self::default(),
        }
    }

    fn of_launch(nest: &Nest, addresses: &[ArenaAddress]) -> Self {
        let mut accesses = Self::default();
        // A horizontally fused launch has a set of buffers for each of its instances.
        for instance in addresses.chunks(nest.buffers.len().max(1)) {
            let access =
                |index: usize| (instance[index], nest.buffers[index].elements * nest.buffers[index].dtype.size());
            for expr in &nest.exprs {
                if let ExprKind::Load(load) = &expr.kind {
                    accesses.reads.push(access(load.buffer));
                }
            }
            for store in &nest.stores {
                accesses.writes.push(access(store.address.buffer));
            }
        }
        // A scatter keeps the elements that it does not write.
        if nest.kind() == NestKind::Scatter {
            accesses.reads.extend(&accesses.writes);
        }
        accesses
    }
}

/// The addresses of `accesses` on one rank, as sorted ranges with those that touch joined.
fn resolve_ranges(accesses: &[(ArenaAddress, u64)], rank_table: &[i64], bases: &[u64]) -> Vec<Range<u64>> {
    let mut ranges = Vec::new();
    for &(address, bytes) in accesses.iter().filter(|(_, bytes)| *bytes > 0) {
        let start = address.resolve(rank_table, bases);
        ranges.push(start..start + bytes);
    }
    ranges.sort_unstable_by_key(|range| range.start);
    let mut joined: Vec<Range<u64>> = Vec::new();
    for range in ranges {
        match joined.last_mut() {
            Some(last) if range.start <= last.end => last.end = last.end.max(range.end),
            _ => joined.push(range),
        }
    }
    joined
}

/// An arena in the middle of a replay.
#[derive(Default)]
struct ArenaReplay {
    /// What has not been overwritten, by the address at which each ends.
    current: BTreeMap<u64, LiveBytes>,
    overwritten: Vec<LiveBytes>,
}

impl ArenaReplay {
    fn overlapping(&mut self, addresses: Range<u64>) -> impl Iterator<Item = &mut LiveBytes> {
        let ending_later = self.current.range_mut(addresses.start + 1..).map(|(_, live)| live);
        ending_later.take_while(move |live| live.addresses.start < addresses.end)
    }

    fn insert(&mut self, live: LiveBytes) {
        if !live.addresses.is_empty() {
            self.current.insert(live.addresses.end, live);
        }
    }

    fn write(&mut self, mut new: LiveBytes) {
        let Range { start, end } = new.addresses;
        let overlapped: Vec<LiveBytes> = self.overlapping(start..end).map(|old| old.clone()).collect();
        for mut old in overlapped {
            // What sticks out on either side of the write lives on.
            self.current.remove(&old.addresses.end);
            self.insert(LiveBytes { addresses: old.addresses.start..start, ..old.clone() });
            self.insert(LiveBytes { addresses: end..old.addresses.end, ..old.clone() });
            // The rest dies, at the latest when the write begins.
            old.addresses = old.addresses.start.max(start)..old.addresses.end.min(end);
            old.lifetime.end = Seconds(old.lifetime.end.0.min(new.lifetime.start.0));
            new.is_stored |= old.is_stored;
            self.overwritten.push(old);
        }
        self.insert(new);
    }

    /// Places a tensor that is there before the call starts.
    fn preload(&mut self, offset: u64, size: Bytes, producer: BytesProducer) {
        if size.0 > 0 {
            let is_stored = matches!(producer, BytesProducer::Stored(_));
            let lifetime = Seconds(0.0)..Seconds(0.0);
            self.write(LiveBytes { addresses: offset..offset + size.0, producer, lifetime, is_stored });
        }
    }

    /// Keeps the bytes in `ranges` live until `time`, and gives their distinct producers.
    fn read(&mut self, ranges: Vec<Range<u64>>, time: Seconds) -> Vec<BytesProducer> {
        let mut producers = Vec::new();
        for addresses in ranges {
            for live in self.overlapping(addresses) {
                live.lifetime.end = live.lifetime.end.max(time);
                producers.push(live.producer);
            }
        }
        producers.sort_unstable();
        producers.dedup();
        producers
    }
}

/// The size of the shard of `port` that `rank` holds.
fn shard_bytes(plan: &Plan, rank: usize, port: &Port) -> Bytes {
    let elements = port.shard(&plan.mesh, rank).map_or(0, |shard| shard.elements());
    Bytes(elements * port.ty.dtype.size())
}

/// The use of one rank's arena over one call.
pub struct ArenaUsage<'a> {
    plan: &'a Plan,
    entry: usize,
    pub rank: usize,
    /// With routines in the place of their calls.
    pub instructions: Vec<TimedInstruction<'a>>,
    /// For each instruction, the producers of what it reads.
    pub dependencies: Vec<Vec<BytesProducer>>,
    /// Everything but params and state.
    transient: Vec<LiveBytes>,
}

/// How much is live, besides params and state, from one time until the next level.
#[derive(Clone, Copy)]
pub struct MemoryLevel {
    pub time: Seconds,
    pub bytes: Bytes,
}

/// Some of what is in memory at one moment.
pub struct MemoryHolding {
    what: String,
    /// The line whose results these are.
    pub origin: Option<Origin>,
    pub bytes: Bytes,
    /// The sizes of the results that make up most of it, by which they can be told from other values of the line.
    main_sizes: BTreeSet<u64>,
}

impl MemoryHolding {
    fn without_origin(what: &str, bytes: Bytes) -> Self {
        Self { what: what.into(), origin: None, bytes, main_sizes: BTreeSet::new() }
    }
}

impl<'a> ArenaUsage<'a> {
    /// Of the simulated devices, that of the one with the largest arena.
    pub fn of_fullest_rank(plan: &'a Plan, timeline: &'a CallTimeline<'a>) -> Self {
        let rank = timeline.ranks().min_by_key(|&rank| Reverse(plan.program(rank).arena)).unwrap_or(0);
        Self::of_rank(plan, timeline, rank)
    }

    pub fn of_rank(plan: &'a Plan, timeline: &'a CallTimeline<'a>, rank: usize) -> Self {
        let entry = timeline.entry;
        let program = plan.program(rank);
        let signature = &plan.entries[entry];
        let procedure = &program.procedures[entry];

        let mut arena = ArenaReplay::default();
        for (index, (stored, &offset)) in plan.storage.iter().zip(&program.storage).enumerate() {
            arena.preload(offset, shard_bytes(plan, rank, &stored.port), BytesProducer::Stored(index));
        }
        for (index, (port, &offset)) in signature.inputs.iter().zip(&procedure.inputs).enumerate() {
            arena.preload(offset, shard_bytes(plan, rank, port), BytesProducer::Input(index));
        }

        let instructions: Vec<_> = timeline.of_rank_inlined(rank).collect();
        let rank_table = &plan.ranks[rank].table;
        let mut dependencies = Vec::new();
        for (index, timed) in instructions.iter().enumerate() {
            let accesses = MemoryAccesses::of(plan, &timed.instruction.kind);
            dependencies.push(arena.read(resolve_ranges(&accesses.reads, rank_table, timed.bases), timed.end));
            for addresses in resolve_ranges(&accesses.writes, rank_table, timed.bases) {
                let producer = BytesProducer::Instruction(index);
                arena.write(LiveBytes { addresses, producer, lifetime: timed.start..timed.end, is_stored: false });
            }
        }
        // The host reads the outputs when the call ends.
        for (port, &offset) in signature.fetched().zip(&procedure.outputs) {
            for live in arena.overlapping(offset..offset + shard_bytes(plan, rank, port).0) {
                live.lifetime.end = timeline.simulation.time;
            }
        }

        let mut transient = arena.overwritten;
        transient.extend(arena.current.into_values());
        transient.retain(|live| !live.is_stored && live.lifetime.start < live.lifetime.end);
        Self { plan, entry, rank, instructions, dependencies, transient }
    }

    /// The addresses that an instruction of this rank writes to.
    pub fn written_by(&self, timed: &TimedInstruction<'_>) -> Vec<Range<u64>> {
        let accesses = MemoryAccesses::of(self.plan, &timed.instruction.kind);
        resolve_ranges(&accesses.writes, &self.plan.ranks[self.rank].table, timed.bases)
    }

    pub fn arena(&self) -> Bytes {
        self.plan.program(self.rank).arena
    }

    pub fn stored_bytes(&self, kind: StorageKind) -> Bytes {
        let of_kind = self.plan.storage.iter().filter(|stored| stored.kind == kind);
        of_kind.map(|stored| shard_bytes(self.plan, self.rank, &stored.port)).sum()
    }

    /// A level for each time at which something becomes live or dies.
    pub fn levels(&self) -> Vec<MemoryLevel> {
        let mut changes: Vec<(Seconds, i128)> = Vec::new();
        for live in &self.transient {
            changes.push((live.lifetime.start, i128::from(live.size())));
            changes.push((live.lifetime.end, -i128::from(live.size())));
        }
        changes.sort_by(|(a, _), (b, _)| a.0.total_cmp(&b.0));
        let mut levels = Vec::new();
        let mut live_bytes = 0;
        for simultaneous in changes.chunk_by(|(a, _), (b, _)| a == b) {
            live_bytes += simultaneous.iter().map(|(_, change)| change).sum::<i128>();
            let (time, _) = simultaneous[0];
            levels.push(MemoryLevel { time, bytes: Bytes(live_bytes as u64) });
        }
        levels
    }

    /// The first time at which most is live.
    pub fn peak_time(&self) -> Seconds {
        let peak = self.levels().into_iter().min_by_key(|level| Reverse(level.bytes));
        peak.map_or(Seconds(0.0), |level| level.time)
    }

    /// What the arena holds at `time`, largest first. Together with what is then free, which comes last, it is the arena.
    pub fn holdings_at(&self, time: Seconds) -> Vec<MemoryHolding> {
        let live = self.transient.iter().filter(|live| live.lifetime.contains(&time));
        let groups = group_by(live, |live| self.label(live.producer));
        let mut holdings: Vec<MemoryHolding> = groups.iter().map(|group| self.holding(group)).collect();
        holdings.push(MemoryHolding::without_origin("params", self.stored_bytes(StorageKind::Param)));
        holdings.push(MemoryHolding::without_origin("state", self.stored_bytes(StorageKind::State)));
        holdings.sort_by_key(|holding| Reverse(holding.bytes));

        let used: Bytes = holdings.iter().map(|holding| holding.bytes).sum();
        holdings.push(MemoryHolding::without_origin("gaps and scratch", Bytes(self.arena().0.saturating_sub(used.0))));
        holdings.retain(|holding| holding.bytes.0 > 0);
        holdings
    }

    /// What a report calls the bytes of `producer`, and the line that they come from.
    fn label(&self, producer: BytesProducer) -> (String, Option<Origin>) {
        match producer {
            BytesProducer::Instruction(index) => {
                let timed = &self.instructions[index];
                let what = match timed.collective() {
                    Some(id) => format!("received by {}", self.plan.collectives[id.index()].kind),
                    None => "results".into(),
                };
                (what, Some(timed.instruction.origin))
            }
            BytesProducer::Input(index) => {
                (format!("input {:?}", self.plan.entries[self.entry].inputs[index].name), None)
            }
            BytesProducer::Stored(_) => unreachable!("params and state are counted apart"),
        }
    }

    /// The holding of `group`, whose members all have one label.
    fn holding(&self, group: &[&LiveBytes]) -> MemoryHolding {
        let (what, origin) = self.label(group[0].producer);
        let by_producer = group_by(group, |live| live.producer);
        let sizes: Vec<u64> = by_producer.iter().map(|result| result.iter().map(|live| live.size()).sum()).collect();
        let total: u64 = sizes.iter().sum();
        // A size counts if the results that have it make up at least a quarter of the holding.
        let mut main_sizes = BTreeSet::new();
        for equal in group_by(sizes, |size| *size) {
            if 4 * equal.iter().sum::<u64>() >= total {
                main_sizes.insert(equal[0]);
            }
        }
        MemoryHolding { what, origin, bytes: Bytes(total), main_sizes }
    }

    /// Such as `results at line 9 ("hidden")`, with the names that the `partitioned` module has for them.
    pub fn describe(&self, holding: &MemoryHolding, partitioned: &Module) -> String {
        let Some(origin) = holding.origin else { return holding.what.clone() };
        let mut names = BTreeSet::new();
        for (_, node) in partitioned.entries[self.entry].graph.nodes() {
            if node.origin != origin || node.operands.is_empty() {
                continue;
            }
            let (Some(name), Some(layout)) = (&node.name, &node.layout) else { continue };
            let shard = layout.shard(&node.ty.shape, &self.plan.mesh, self.rank);
            if holding.main_sizes.contains(&(shard.elements() * node.ty.dtype.size())) {
                names.insert(format!("{:?}", stem(name)));
            }
        }
        let text = format!("{} at {}", holding.what, origin.brief(&partitioned.files));
        if names.is_empty() { text } else { format!("{text} ({})", short_list(names, MAX_NAMES)) }
    }
}
