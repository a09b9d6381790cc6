//! Checks that every access is aligned and inside its arena, and that no two unordered accesses conflict.
//!
//! An access that the table shifts is first taken as the hull of all its places, over every device that runs the
//! program. Only where hulls conflict are the devices tried one by one, and then only those whose shifts differ.
//!
//! A routine is checked once, as if each base were an arena of its own. That holds for a call if what it writes from
//! one base is apart from all that it touches from any other, or from none.

use super::footprint::{Access, Footprint, accesses};
use super::{Check, InvalidPlan, at, require};
use crate::ids::{BaseId, EventId, RoutineId, SlotId};
use crate::layout::Layout;
use crate::plan::{
    ALIGNMENT, ArenaAddress, Holders, InstructionKind, InstructionPosition, Plan, Port, Program, ProgramTarget, Stream,
};
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;

pub fn verify(plan: &Plan) -> Result<(), InvalidPlan> {
    let mut sizes = ShardSizes { plan, known: FxHashMap::default() };
    for (number, ranks) in plan.ranks_by_program().into_iter().enumerate() {
        let mut arena = Arena::new(plan, ranks);
        at(|| format!("program {number}"), arena.fixtures(|port| sizes.bytes(port, number)))?;
        (0..plan.entries.len()).try_for_each(|entry| arena.procedure(entry))?;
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
        let plan = self.plan;
        let elements = self.known.entry((&port.ty.shape, &port.layout, &port.holders)).or_insert_with(|| {
            let mut most = vec![0; plan.programs.len()];
            for (rank, member) in plan.ranks.iter().enumerate() {
                let elements = port.shard(&plan.mesh, rank).map_or(0, |shard| shard.elements());
                most[member.program] = elements.max(most[member.program]);
            }
            most
        });
        elements[program] * port.ty.dtype.size()
    }
}

/// The values that one slot has over the devices of a program.
#[derive(Clone, Copy, Default)]
struct Shifts {
    least: i64,
    greatest: i64,
    /// The bits in which some value differs from the least.
    varying: i64,
}

/// An instruction that touches memory.
struct Step {
    accesses: Vec<Access>,
    hull: Footprint,
}

/// What a routine touches from each base, and from none, as few accesses with no shift.
type Frames = BTreeMap<Option<BaseId>, Vec<Access>>;

/// The call of each routine with each list of bases.
type Calls<'a> = FxHashMap<(RoutineId, &'a [u64]), Rc<Step>>;

/// The steps of one stream, in order.
type Steps = Vec<(InstructionPosition, Rc<Step>)>;

/// Where a place is taken to be while its base is not known: further from all else than any offset reaches.
fn nominal(place: ArenaAddress) -> i128 {
    place.base.map_or(0, |base| (i128::from(base.0) + 1) << 80) + i128::from(place.offset)
}

/// The arena of one program, on all the devices that run it.
struct Arena<'a> {
    plan: &'a Plan,
    program: &'a Program,
    ranks: Vec<usize>,
    shifts: Vec<Shifts>,
    /// For some slots, one rank for each combination of values that they have.
    witnesses: FxHashMap<Vec<SlotId>, Vec<usize>>,
}

impl<'a> Arena<'a> {
    fn new(plan: &'a Plan, ranks: Vec<usize>) -> Self {
        let shifts = (0..plan.ranks[ranks[0]].table.len()).map(|slot| {
            let values = || ranks.iter().map(move |&rank| plan.ranks[rank].table[slot]);
            let (least, greatest) = (values().fold(i64::MAX, i64::min), values().fold(i64::MIN, i64::max));
            Shifts { least, greatest, varying: values().fold(0, |bits, value| bits | value ^ least) }
        });
        let (program, shifts) = (plan.program(ranks[0]), shifts.collect());
        Self { plan, program, shifts, ranks, witnesses: FxHashMap::default() }
    }

    /// Checks what the host reads and writes: the table, the scratch, stored tensors, inputs and outputs.
    fn fixtures(&self, mut bytes: impl FnMut(&'a Port) -> u64) -> Check {
        let mut lasting = vec![("the table", self.program.table, 8 * self.shifts.len() as u64)];
        if let ProgramTarget::Cpu { threads, scratch, scratch_bytes } = self.program.target {
            require!(scratch_bytes.0.is_multiple_of(ALIGNMENT), "the scratch of its second thread is misaligned");
            lasting.push(("the scratch", scratch, scratch_bytes.0.saturating_mul(threads.into())));
        }
        let mut region = |(port, offset): (&'a Port, &u64)| (port.name.as_str(), *offset, bytes(port));
        let first = lasting.len();
        lasting.extend(self.plan.storage.iter().map(|stored| &stored.port).zip(&self.program.storage).map(&mut region));
        for (id, panels) in &self.program.prepacked {
            lasting[first + id.index()].2 =
                panels.padded_elements() * self.plan.storage[id.index()].port.ty.dtype.size();
        }
        self.disjoint(lasting.clone())?;
        for (entry, procedure) in self.plan.entries.iter().zip(&self.program.procedures) {
            let inputs = entry.inputs.iter().zip(&procedure.inputs).map(&mut region);
            self.disjoint(lasting.iter().copied().chain(inputs).collect())?;
            // An output may be an input, a stored tensor or another output.
            let mut outputs = entry.fetched().zip(&procedure.outputs).map(&mut region);
            outputs.try_for_each(|output| self.disjoint(vec![output]))?;
        }
        Ok(())
    }

    /// Checks regions that are given as a name, an offset and a size.
    fn disjoint(&self, mut regions: Vec<(&str, u64, u64)>) -> Check {
        regions.retain(|&(.., bytes)| bytes > 0);
        regions.sort_unstable_by_key(|&(_, offset, _)| offset);
        let mut last = ("", 0);
        for (name, offset, bytes) in regions {
            let access = Access { place: ArenaAddress::at(offset), bytes, alignment: ALIGNMENT, writes: true };
            self.bounds(&access).map_err(|fault| format!("{name}: {fault}"))?;
            require!(offset >= last.1, "{name} overlaps {}", last.0);
            last = (name, offset + bytes);
        }
        Ok(())
    }

    fn shifts(&self, access: &Access) -> Shifts {
        access.place.shift.map_or_else(Shifts::default, |slot| self.shifts[slot.index()])
    }

    fn hull(&self, access: &Access) -> Range<i128> {
        let (offset, shifts) = (nominal(access.place), self.shifts(access));
        offset + i128::from(shifts.least)..offset + i128::from(shifts.greatest) + i128::from(access.bytes)
    }

    fn bounds(&self, access: &Access) -> Check {
        let from_zero = Access { place: ArenaAddress { base: None, ..access.place }, ..*access };
        let (hull, arena, alignment) = (self.hull(&from_zero), self.program.arena.0, access.alignment);
        require!(hull.start >= 0 && hull.end <= arena.into(), "bytes {hull:?} are outside the arena of {arena} bytes");
        let aligned = (hull.start as u64 | self.shifts(access).varying as u64).is_multiple_of(alignment);
        require!(aligned, "an address in {hull:?} is not a multiple of {alignment}");
        Ok(())
    }

    /// A rank on which the footprints of these steps have a conflict.
    fn witness<const N: usize>(&mut self, steps: [&Step; N], conflict: fn([&Footprint; N]) -> bool) -> Option<usize> {
        if !conflict(steps.map(|step| &step.hull)) {
            return None;
        }
        let table = |rank: usize| &self.plan.ranks[rank].table;
        let accesses = steps.iter().flat_map(|step| &step.accesses);
        let slots = accesses.filter_map(|access| access.place.shift).collect();
        let candidates = self.witnesses.entry(slots).or_insert_with_key(|slots| {
            let mut seen = FxHashSet::default();
            let values = |rank| slots.iter().map(|slot| table(rank)[slot.index()]).collect::<Vec<_>>();
            self.ranks.iter().copied().filter(|&rank| seen.insert(values(rank))).collect()
        });
        candidates.iter().copied().find(|&rank| {
            let range = |access: &Access| {
                let start =
                    nominal(access.place) + access.place.shift.map_or(0, |slot| table(rank)[slot.index()].into());
                start..start + i128::from(access.bytes)
            };
            conflict(steps.map(|step| Footprint::new(&step.accesses, range)).each_ref())
        })
    }

    fn step(&self, accesses: Vec<Access>) -> Step {
        Step { hull: Footprint::new(&accesses, |access| self.hull(access)), accesses }
    }

    fn procedure(&mut self, entry: usize) -> Result<(), InvalidPlan> {
        let mut routines = Vec::new();
        for routine in self.program.procedures[entry].lists().skip(1) {
            let steps = self.list(entry, routine, &[])?;
            routines.push(self.frames(&steps));
        }
        self.list(entry, None, &routines).map(drop)
    }

    fn frames(&self, steps: &[Rc<Step>]) -> Frames {
        let mut frames = Frames::new();
        for access in steps.iter().flat_map(|step| &step.accesses) {
            let place = ArenaAddress { base: None, ..access.place };
            frames.entry(access.place.base).or_default().push(Access { place, ..*access });
        }
        for accesses in frames.values_mut() {
            let strictest = accesses.iter().copied().max_by_key(|access| access.alignment);
            let Footprint { reads, writes, .. } = Footprint::new(accesses, |access| self.hull(access));
            let plain = |writes| {
                move |Range { start, end }: Range<i128>| Access {
                    place: ArenaAddress::at(start as u64),
                    bytes: (end - start) as u64,
                    alignment: 1,
                    writes,
                }
            };
            *accesses = reads.into_iter().map(plain(false)).chain(writes.into_iter().map(plain(true))).collect();
            // Every access is aligned from a base of zero, so a base that suits this one suits all.
            accesses.extend(strictest.map(|access| Access { writes: false, ..access }));
        }
        frames
    }

    /// All that a call touches.
    fn call(&self, frames: &Frames, bases: &[u64]) -> Result<Step, String> {
        let mut parts: Vec<(Option<BaseId>, Step)> = Vec::new();
        for (&base, accesses) in frames {
            let start = base.map_or(Ok(&0), |base| bases.get(base.index()).ok_or(format!("it gives no {base}")))?;
            let moved = |&access: &Access| {
                let offset = access.place.offset.saturating_add(*start);
                Access { place: ArenaAddress { offset, ..access.place }, ..access }
            };
            let part = self.step(accesses.iter().map(moved).collect());
            part.accesses.iter().try_for_each(|access| self.bounds(access))?;
            if let Some((other, _)) = parts.iter().find(|(_, other)| other.hull.conflicts_with(&part.hull)) {
                let [ours, theirs] = [base, *other].map(|base| base.map_or("no base".into(), |base| base.to_string()));
                return Err(format!(
                    "its routine reaches the same bytes from {theirs} and from {ours}, and writes them"
                ));
            }
            parts.push((base, part));
        }
        Ok(self.step(parts.into_iter().flat_map(|(_, part)| part.accesses).collect()))
    }

    /// Checks the main list or a routine, and gives its steps.
    fn list(
        &mut self,
        entry: usize,
        list: Option<RoutineId>,
        routines: &[Frames],
    ) -> Result<Vec<Rc<Step>>, InvalidPlan> {
        let plan = self.plan;
        // For each stream, its steps so far and how many of them the other stream has waited for.
        let (mut steps, mut awaited): ([Steps; 2], _) = (Default::default(), [0; 2]);
        let mut events: FxHashMap<EventId, (usize, usize)> = FxHashMap::default();
        let (lines, mut calls) = (self.program.procedures[entry].unrolled(list, |_| false), Calls::default());
        for line in &lines {
            let ours = usize::from(line.stream == Stream::Communication);
            let (theirs, first) = (1 - ours, self.ranks[0]);
            let fail = |rank, fault| InvalidPlan { place: plan.locate(entry, rank, line.position), fault };
            let step = match &*line.kind {
                InstructionKind::Record(event) => {
                    events.insert(*event, (ours, steps[ours].len()));
                    continue;
                }
                InstructionKind::Wait(event) => {
                    let (stream, before) = events[event];
                    awaited[stream] = awaited[stream].max(if stream == theirs { before } else { 0 });
                    continue;
                }
                InstructionKind::Call { routine, bases } => match calls.get(&(*routine, &bases[..])) {
                    Some(known) => Rc::clone(known),
                    None => {
                        let step = self.call(&routines[routine.index()], bases).map_err(|fault| fail(first, fault))?;
                        Rc::clone(calls.entry((*routine, bases)).or_insert(Rc::new(step)))
                    }
                },
                action => {
                    let step = self.step(accesses(plan, action));
                    step.accesses
                        .iter()
                        .try_for_each(|access| self.bounds(access))
                        .map_err(|fault| fail(first, fault))?;
                    if let Some(rank) = self.witness([&step], |[only]| only.conflicts_with_itself()) {
                        return Err(fail(rank, "it writes bytes that another of its operands covers".into()));
                    }
                    Rc::new(step)
                }
            };
            for (position, other) in &steps[theirs][awaited[theirs]..] {
                if let Some(rank) = self.witness([&step, other], |[a, b]| a.conflicts_with(b)) {
                    let other = plan.locate(entry, rank, *position);
                    return Err(fail(rank, format!("it races with {other}: no event orders them, and one writes")));
                }
            }
            steps[ours].push((line.position, step));
        }
        Ok(steps.into_iter().flatten().map(|(_, step)| step).collect())
    }
}
