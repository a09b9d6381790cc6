//! Checks that every access is aligned and inside its arena, and that no two unordered accesses race.
//!
//! An access that the table shifts is first taken as the hull of all its addresses, over every device that runs the
//! program. Only where hulls conflict are the devices tried one by one, and then only those whose shifts differ.
//!
//! A routine is checked once, as if each base were an arena of its own. That holds for a call if what it writes from
//! one base is apart from all that it touches from any other, or from none.

use super::footprint::{ArenaAccess, ArenaFootprint, accesses};
use super::{CheckResult, InvalidPlan, blame, require};
use crate::ids::{BaseId, EventId, RoutineId, SlotId, StorageId};
use crate::layout::Layout;
use crate::plan::{
    ALIGNMENT, ArenaAddress, Holders, InstructionKind, InstructionPosition, PerStream, Plan, Port, Program,
    ProgramTarget, Stream,
};
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::BTreeMap;
use std::collections::hash_map::Entry;
use std::ops::Range;
use std::rc::Rc;

/// While a routine is checked by itself, its bases are taken to be this far apart, which is more than any offset reaches.
const BASE_SPACING: i128 = 1 << 80;

pub fn verify(plan: &Plan) -> Result<(), InvalidPlan> {
    let mut shard_sizes = ShardSizes { plan, known: FxHashMap::default() };
    for (number, ranks) in plan.ranks_by_program().into_iter().enumerate() {
        let mut verifier = ArenaVerifier::new(plan, ranks);
        let host_regions = verifier.check_host_regions(|port| shard_sizes.bytes(port, number));
        blame(|| format!("program {number}"), host_regions)?;
        for entry in 0..plan.entries.len() {
            verifier.check_procedure(entry)?;
        }
    }
    Ok(())
}

/// For each shape and layout, the most elements that a device of each program holds.
struct ShardSizes<'a> {
    plan: &'a Plan,
    known: FxHashMap<(&'a [u64], &'a Layout, &'a Holders), Vec<u64>>,
}

impl<'a> ShardSizes<'a> {
    fn bytes(&mut self, port: &'a Port, program: usize) -> u64 {
        let key = (&port.ty.shape[..], &port.layout, &port.holders);
        let elements = self.known.entry(key).or_insert_with(|| largest_shards(self.plan, port));
        elements[program] * port.ty.dtype.size()
    }
}

fn largest_shards(plan: &Plan, port: &Port) -> Vec<u64> {
    let mut by_program = vec![0; plan.programs.len()];
    for rank in 0..plan.ranks.len() {
        let elements = port.shard(&plan.mesh, rank).map_or(0, |shard| shard.elements());
        let largest = &mut by_program[plan.ranks[rank].program];
        *largest = elements.max(*largest);
    }
    by_program
}

/// The values that one slot of the table has over the devices of a program.
#[derive(Clone, Copy, Default)]
struct SlotValues {
    least: i64,
    greatest: i64,
    /// The bits in which some value differs from the least.
    varying_bits: i64,
}

impl SlotValues {
    fn of(plan: &Plan, ranks: &[usize], slot: usize) -> Self {
        let values = ranks.iter().map(|&rank| plan.ranks[rank].table[slot]);
        let least = values.clone().fold(i64::MAX, i64::min);
        let greatest = values.clone().fold(i64::MIN, i64::max);
        Self { least, greatest, varying_bits: values.fold(0, |bits, value| bits | (value ^ least)) }
    }
}

/// A range of the arena that the host reads or writes.
#[derive(Clone, Copy)]
struct HostRegion<'a> {
    name: &'a str,
    offset: u64,
    bytes: u64,
}

/// All that one instruction touches.
struct MemoryEffect {
    accesses: Vec<ArenaAccess>,
    /// Their footprint on all the devices of the program together.
    hull: ArenaFootprint,
}

/// What a routine touches from each base, and from none, as a few accesses with no shift.
type RoutineAccesses = BTreeMap<Option<BaseId>, Vec<ArenaAccess>>;

/// Follows the events of a list by vector clocks, to know which earlier instructions may still be running.
#[derive(Default)]
struct HappensBefore {
    /// The instructions so far that touch memory.
    effects: PerStream<Vec<(InstructionPosition, Rc<MemoryEffect>)>>,
    /// For each stream, how many effects of each come before its next instruction.
    clocks: PerStream<PerStream<usize>>,
    events: FxHashMap<EventId, PerStream<usize>>,
}

impl HappensBefore {
    fn record(&mut self, stream: Stream, event: EventId) {
        self.events.insert(event, self.clocks[stream]);
    }

    fn wait(&mut self, stream: Stream, event: EventId) {
        let recorded = self.events[&event];
        self.clocks[stream] = PerStream::new(|other| self.clocks[stream][other].max(recorded[other]));
    }

    fn push(&mut self, stream: Stream, position: InstructionPosition, effect: Rc<MemoryEffect>) {
        self.effects[stream].push((position, effect));
        self.clocks[stream][stream] += 1;
    }

    /// The effects that nothing orders before the next instruction of `stream`.
    fn concurrent_with(&self, stream: Stream) -> impl Iterator<Item = &(InstructionPosition, Rc<MemoryEffect>)> {
        Stream::ALL.into_iter().flat_map(move |other| &self.effects[other][self.clocks[stream][other]..])
    }

    fn into_effects(self) -> Vec<Rc<MemoryEffect>> {
        self.effects.values().flatten().map(|(_, effect)| Rc::clone(effect)).collect()
    }
}

/// Where an address is taken to be before its shift, while its base is not known.
fn nominal_offset(address: ArenaAddress) -> i128 {
    let base = address.base.map_or(0, |base| (i128::from(base.0) + 1) * BASE_SPACING);
    base + i128::from(address.offset)
}

/// The bytes that an access covers on the device that has this `table`.
fn exact_range(access: &ArenaAccess, table: &[i64]) -> Range<i128> {
    let shift = access.address.shift.map_or(0, |slot| table[slot.index()]);
    let start = nominal_offset(access.address) + i128::from(shift);
    start..start + i128::from(access.bytes)
}

fn base_name(base: Option<BaseId>) -> String {
    base.map_or("no base".into(), |base| base.to_string())
}

/// Checks the arena of one program, on all the devices that run it.
struct ArenaVerifier<'a> {
    plan: &'a Plan,
    program: &'a Program,
    ranks: Vec<usize>,
    slots: Vec<SlotValues>,
    /// For some slots, one rank for each combination of values that they have.
    distinct_ranks: FxHashMap<Vec<SlotId>, Vec<usize>>,
}

impl<'a> ArenaVerifier<'a> {
    fn new(plan: &'a Plan, ranks: Vec<usize>) -> Self {
        let slot_count = plan.ranks[ranks[0]].table.len();
        let slots = (0..slot_count).map(|slot| SlotValues::of(plan, &ranks, slot)).collect();
        Self { plan, program: plan.program(ranks[0]), ranks, slots, distinct_ranks: FxHashMap::default() }
    }

    /// Checks what the host reads and writes: the table, the scratch, stored tensors, inputs and outputs.
    fn check_host_regions(&self, mut shard_bytes: impl FnMut(&'a Port) -> u64) -> CheckResult {
        let table_bytes = (self.slots.len() * size_of::<i64>()) as u64;
        let mut persistent = vec![HostRegion { name: "the table", offset: self.program.table, bytes: table_bytes }];
        if let ProgramTarget::Cpu { threads, scratch, scratch_bytes } = self.program.target {
            require!(scratch_bytes.0.is_multiple_of(ALIGNMENT), "the scratch of its second thread is misaligned");
            let bytes = scratch_bytes.0.saturating_mul(threads.into());
            persistent.push(HostRegion { name: "the scratch", offset: scratch, bytes });
        }
        for (number, (stored, &offset)) in self.plan.storage.iter().zip(&self.program.storage).enumerate() {
            let bytes = match self.program.prepacked.get(&StorageId::new(number)) {
                Some(layout) => layout.padded_elements() * stored.port.ty.dtype.size(),
                None => shard_bytes(&stored.port),
            };
            persistent.push(HostRegion { name: &stored.port.name, offset, bytes });
        }
        self.check_disjoint(persistent.clone())?;

        for (entry, procedure) in self.plan.entries.iter().zip(&self.program.procedures) {
            let mut regions = persistent.clone();
            for (input, &offset) in entry.inputs.iter().zip(&procedure.inputs) {
                regions.push(HostRegion { name: &input.name, offset, bytes: shard_bytes(input) });
            }
            self.check_disjoint(regions)?;
            // An output may be an input, a stored tensor or another output, so each is checked alone.
            for (output, &offset) in entry.fetched().zip(&procedure.outputs) {
                self.check_disjoint(vec![HostRegion { name: &output.name, offset, bytes: shard_bytes(output) }])?;
            }
        }
        Ok(())
    }

    /// Checks that regions are aligned, inside the arena and apart.
    fn check_disjoint(&self, mut regions: Vec<HostRegion>) -> CheckResult {
        regions.retain(|region| region.bytes > 0);
        regions.sort_unstable_by_key(|region| region.offset);
        let mut previous_name = "";
        let mut previous_end = 0;
        for HostRegion { name, offset, bytes } in regions {
            let access = ArenaAccess::write(ArenaAddress::at(offset), bytes).aligned_to(ALIGNMENT);
            self.check_bounds(&access).map_err(|fault| format!("{name}: {fault}"))?;
            require!(offset >= previous_end, "{name} overlaps {previous_name}");
            previous_name = name;
            previous_end = offset + bytes;
        }
        Ok(())
    }

    fn shifts(&self, access: &ArenaAccess) -> SlotValues {
        access.address.shift.map_or_else(SlotValues::default, |slot| self.slots[slot.index()])
    }

    /// The least range that holds an access on every device of the program.
    fn hull(&self, access: &ArenaAccess) -> Range<i128> {
        let offset = nominal_offset(access.address);
        let shifts = self.shifts(access);
        offset + i128::from(shifts.least)..offset + i128::from(shifts.greatest) + i128::from(access.bytes)
    }

    /// Checks that an access is aligned and inside the arena, from a base of zero.
    fn check_bounds(&self, access: &ArenaAccess) -> CheckResult {
        let hull = self.hull(&access.without_base());
        let arena = self.program.arena.0;
        require!(hull.start >= 0 && hull.end <= arena.into(), "bytes {hull:?} are outside the arena of {arena} bytes");
        // All addresses are aligned if the least one is, and no shift differs from its shift in the low bits.
        let alignment = access.alignment;
        let is_aligned = (hull.start as u64 | self.shifts(access).varying_bits as u64).is_multiple_of(alignment);
        require!(is_aligned, "an address in {hull:?} is not a multiple of {alignment}");
        Ok(())
    }

    fn effect_of(&self, accesses: Vec<ArenaAccess>) -> MemoryEffect {
        MemoryEffect { hull: ArenaFootprint::new(&accesses, |access| self.hull(access)), accesses }
    }

    fn checked_effect_of(&self, accesses: Vec<ArenaAccess>) -> Result<MemoryEffect, String> {
        for access in &accesses {
            self.check_bounds(access)?;
        }
        Ok(self.effect_of(accesses))
    }

    /// A rank on which the footprints of these effects have a `conflict`.
    fn find_conflicting_rank<const N: usize>(
        &mut self,
        effects: [&MemoryEffect; N],
        conflict: fn([&ArenaFootprint; N]) -> bool,
    ) -> Option<usize> {
        if !conflict(effects.map(|effect| &effect.hull)) {
            return None;
        }
        let accesses = effects.iter().flat_map(|effect| &effect.accesses);
        let slots = accesses.filter_map(|access| access.address.shift).collect();
        let candidates = self
            .distinct_ranks
            .entry(slots)
            .or_insert_with_key(|slots| ranks_with_distinct_values(self.plan, &self.ranks, slots));
        candidates.iter().copied().find(|&rank| {
            let table = &self.plan.ranks[rank].table;
            let exact =
                effects.map(|effect| ArenaFootprint::new(&effect.accesses, |access| exact_range(access, table)));
            conflict(exact.each_ref())
        })
    }

    fn check_procedure(&mut self, entry: usize) -> Result<(), InvalidPlan> {
        let mut routines = Vec::new();
        for routine in self.program.procedures[entry].lists().flatten() {
            let effects = self.check_list(entry, Some(routine), &[])?;
            routines.push(self.summarise_routine(&effects));
        }
        self.check_list(entry, None, &routines)?;
        Ok(())
    }

    fn summarise_routine(&self, effects: &[Rc<MemoryEffect>]) -> RoutineAccesses {
        let mut by_base = RoutineAccesses::new();
        for access in effects.iter().flat_map(|effect| &effect.accesses) {
            by_base.entry(access.address.base).or_default().push(access.without_base());
        }
        for accesses in by_base.values_mut() {
            let most_aligned = accesses.iter().copied().max_by_key(|access| access.alignment);
            let ArenaFootprint { reads, writes, .. } = ArenaFootprint::new(accesses, |access| self.hull(access));
            accesses.clear();
            for Range { start, end } in reads {
                accesses.push(ArenaAccess::read(ArenaAddress::at(start as u64), (end - start) as u64));
            }
            for Range { start, end } in writes {
                accesses.push(ArenaAccess::write(ArenaAddress::at(start as u64), (end - start) as u64));
            }
            // Every access is aligned from a base of zero, so a base that suits this one suits all.
            accesses.extend(most_aligned.map(|access| ArenaAccess { is_write: false, ..access }));
        }
        by_base
    }

    /// All that a call touches, if its `bases` keep the routine's accesses inside the arena and apart.
    fn checked_call_effect(&self, routine: &RoutineAccesses, bases: &[u64]) -> Result<MemoryEffect, String> {
        let mut by_base: Vec<(Option<BaseId>, MemoryEffect)> = Vec::new();
        for (&base, relative_accesses) in routine {
            let start = match base {
                Some(base) => *bases.get(base.index()).ok_or_else(|| format!("it gives no {base}"))?,
                None => 0,
            };
            let mut accesses = relative_accesses.clone();
            for access in &mut accesses {
                access.address.offset = access.address.offset.saturating_add(start);
            }
            let effect = self.checked_effect_of(accesses)?;
            for (other_base, other_effect) in &by_base {
                require!(
                    !other_effect.hull.conflicts_with(&effect.hull),
                    "its routine reaches the same bytes from {} and from {}, and writes them",
                    base_name(*other_base),
                    base_name(base)
                );
            }
            by_base.push((base, effect));
        }
        Ok(self.effect_of(by_base.into_iter().flat_map(|(_, effect)| effect.accesses).collect()))
    }

    /// Checks the main list or a routine, and gives the effects of its instructions.
    fn check_list(
        &mut self,
        entry: usize,
        list: Option<RoutineId>,
        routines: &[RoutineAccesses],
    ) -> Result<Vec<Rc<MemoryEffect>>, InvalidPlan> {
        let plan = self.plan;
        let first_rank = self.ranks[0];
        let instructions = self.program.procedures[entry].unrolled(list, |_| false);
        let mut order = HappensBefore::default();
        // A pipeline calls a routine once for each micro-batch, with only a few distinct lists of bases.
        let mut call_effects: FxHashMap<(RoutineId, &[u64]), Rc<MemoryEffect>> = FxHashMap::default();

        for instruction in &instructions {
            let error = |rank, fault| InvalidPlan { entity: plan.locate(entry, rank, instruction.position), fault };
            let effect = match &*instruction.kind {
                InstructionKind::Record(event) => {
                    order.record(instruction.stream, *event);
                    continue;
                }
                InstructionKind::Wait(event) => {
                    order.wait(instruction.stream, *event);
                    continue;
                }
                InstructionKind::Call { routine, bases } => match call_effects.entry((*routine, bases)) {
                    Entry::Occupied(known) => Rc::clone(known.get()),
                    Entry::Vacant(vacant) => {
                        let effect = self.checked_call_effect(&routines[routine.index()], bases);
                        let effect = effect.map_err(|fault| error(first_rank, fault))?;
                        Rc::clone(vacant.insert(Rc::new(effect)))
                    }
                },
                kind => {
                    let effect = self.checked_effect_of(accesses(plan, kind));
                    let effect = effect.map_err(|fault| error(first_rank, fault))?;
                    if let Some(rank) = self.find_conflicting_rank([&effect], |[only]| only.conflicts_with_itself()) {
                        return Err(error(rank, "it writes bytes that another of its operands covers".into()));
                    }
                    Rc::new(effect)
                }
            };
            for (position, concurrent) in order.concurrent_with(instruction.stream) {
                if let Some(rank) = self.find_conflicting_rank([&effect, concurrent], |[a, b]| a.conflicts_with(b)) {
                    let other = plan.locate(entry, rank, *position);
                    return Err(error(rank, format!("it races with {other}: no event orders them, and one writes")));
                }
            }
            order.push(instruction.stream, instruction.position, effect);
        }
        Ok(order.into_effects())
    }
}

/// The first of `ranks` for each combination of values that their tables have in `slots`.
fn ranks_with_distinct_values(plan: &Plan, ranks: &[usize], slots: &[SlotId]) -> Vec<usize> {
    let mut seen = FxHashSet::default();
    let mut distinct = Vec::new();
    for &rank in ranks {
        let values: Vec<i64> = slots.iter().map(|slot| plan.ranks[rank].table[slot.index()]).collect();
        if seen.insert(values) {
            distinct.push(rank);
        }
    }
    distinct
}
