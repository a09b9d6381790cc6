//! The scheduler: runs the blocks of a grid in a seeded order, and the warps of a block until all have exited.

use super::barriers::Barriers;
use super::paths::{Path, State};
use super::{ALL_LANES, GlobalMemory, Mask, Memories, WARP_SIZE, Warp, lanes};
use crate::counters::{Counts, count};
use crate::isa::{Action, Instruction, Members};
use crate::kernel::volume;
use crate::symbols::Preset;
use crate::{Check, Fault, Kernel, Launch};

pub fn run_grid(
    kernel: &Kernel,
    launch: &Launch,
    params: &[u8],
    global: &mut GlobalMemory,
    mut counts: Option<&mut Counts>,
) -> Result<(), Fault> {
    let (frame, threads) = (&kernel.frame, volume(launch.block) as usize);
    let count = threads.div_ceil(WARP_SIZE);
    let mut warps: Vec<_> = (0..count).map(|index| Warp::new(index, threads, frame.registers)).collect();
    let mut memories = Memories::new(frame, params, global, launch.dynamic_shared_bytes, count);
    let mut random = fastrand::Rng::with_seed(launch.seed);
    let blocks = volume(launch.grid);
    let (first, backwards) = (random.u64(..blocks), random.bool());

    for turn in 0..blocks {
        let index = coordinates((first + if backwards { blocks - turn } else { turn }) % blocks, launch.grid);
        for warp in &mut warps {
            warp.restart();
            for (&preset, &register) in &frame.presets {
                if turn == 0 || matches!(preset, Preset::BlockIndex(_)) {
                    warp.registers[register] =
                        std::array::from_fn(|lane| initial(preset, launch, index, warp.index, lane));
                }
            }
        }
        memories.reset();
        random.shuffle(&mut warps);
        let barriers = Barriers::new(count);
        let mut block = Block {
            code: &kernel.code,
            memories: &mut memories,
            barriers,
            steps_left: launch.step_limit,
            counts: counts.as_deref_mut(),
        };
        block.run(&mut warps).map_err(|fault| fault.within(format_args!("block {index:?}")))?;
    }
    Ok(())
}

fn coordinates(linear: u64, extents: [u32; 3]) -> [u64; 3] {
    let [x, y, _] = extents.map(u64::from);
    [linear % x, linear / x % y, linear / x / y]
}

fn initial(preset: Preset, launch: &Launch, block: [u64; 3], warp: usize, lane: usize) -> u64 {
    match preset {
        Preset::Constant(value) => value,
        Preset::ThreadIndex(axis) => coordinates((warp * WARP_SIZE + lane) as u64, launch.block)[axis],
        Preset::BlockExtent(axis) => launch.block[axis].into(),
        Preset::BlockIndex(axis) => block[axis],
        Preset::GridExtent(axis) => launch.grid[axis].into(),
        Preset::Lane => lane as u64,
        Preset::Warp => warp as u64,
        Preset::LaneMask(parts) => {
            let own = 1 << lane;
            [own - 1, own, !1 << lane].into_iter().zip(parts).filter_map(|(mask, wanted)| wanted.then_some(mask)).sum()
        }
        Preset::DynamicSharedBytes => launch.dynamic_shared_bytes as u64,
    }
}

/// What a path does after an instruction.
enum Then {
    Continue,
    /// Its lanes have been put back among the warp's paths.
    Reschedule,
}

struct Block<'a, 'm> {
    code: &'a [Instruction],
    memories: &'a mut Memories<'m>,
    barriers: Barriers,
    steps_left: u64,
    counts: Option<&'a mut Counts>,
}

impl Block<'_, '_> {
    fn run(&mut self, warps: &mut [Warp]) -> Result<(), Fault> {
        match self.run_warps(warps) {
            // The write may merely be late. Letting the other warps go on tells a race from a write that is missing.
            // A fault ends the path that made it, so this comes to an end.
            Err(early) if early.check == Check::UnwrittenRead => loop {
                match self.run_warps(warps) {
                    Err(later) if later.check == Check::UnwrittenRead => {}
                    Err(later) if later.check == Check::DataRace => return Err(later),
                    _ => return Err(early),
                }
            },
            result => result,
        }
    }

    fn run_warps(&mut self, warps: &mut [Warp]) -> Result<(), Fault> {
        loop {
            let mut ran = false;
            for warp in warps.iter_mut() {
                if !warp.paths.is_empty() && !self.barriers.holds(warp.index) {
                    self.run_warp(warp)?;
                    ran = true;
                }
            }
            if !ran {
                return self.barriers.check_empty();
            }
        }
    }

    fn run_warp(&mut self, warp: &mut Warp) -> Result<(), Fault> {
        warp.paths.wake(State::Yielded);
        while let Some((path, meeting)) = warp.paths.take_ready() {
            self.run_path(warp, path, meeting)?;
        }
        match warp.paths.stuck() {
            None => Ok(()),
            Some(Path { next, mask, .. }) => {
                let problem = format!("only lanes {mask:#010x} of warp {} arrive", warp.index);
                Err(self.code[next].locate(Check::DivergentBarrier.fault(problem)))
            }
        }
    }

    fn run_path(&mut self, warp: &mut Warp, path: Path, meeting: Option<usize>) -> Result<(), Fault> {
        let code = self.code;
        for (at, instruction) in code.iter().enumerate().skip(path.next) {
            if meeting == Some(at) {
                warp.paths.add(at, path.mask, State::Ready);
                return Ok(());
            }
            match self.execute(warp, instruction, at, path.mask) {
                Ok(Then::Continue) => {}
                Ok(Then::Reschedule) => return Ok(()),
                Err(fault) => return Err(instruction.locate(fault)),
            }
        }
        warp.exit(path.mask)
    }

    #[inline]
    fn execute(&mut self, warp: &mut Warp, instruction: &Instruction, at: usize, mask: Mask) -> Result<Then, Fault> {
        let steps_left = self.steps_left.checked_sub(1);
        self.steps_left =
            steps_left.ok_or_else(|| Check::Deadlock.fault("the block is still running at its step limit"))?;
        let active = instruction.guard.map_or(mask, |guard| mask & warp.registers.truth(guard));
        if active == 0 {
            return Ok(Then::Continue);
        }
        if !warp.in_flight.accumulators.is_empty() {
            instruction.check_accumulators(warp)?;
        }
        if let Some(members) = instruction.members
            && !converged(warp, members, mask, active)?
        {
            warp.paths.add(at, mask, State::Parked);
            return Ok(Then::Reschedule);
        }
        if let Some(counts) = &mut self.counts {
            count(counts, instruction, warp, active);
        }
        let (onward, state) = match &instruction.action {
            Action::Run(step) => return step(warp, self.memories, active).map(|()| Then::Continue),
            Action::Poll(test) => {
                if test(warp, self.memories, active)? {
                    return Ok(Then::Continue);
                }
                self.memories.mbarriers.note_fruitless_wait()?;
                (mask, State::Yielded)
            }
            Action::Barrier(arrival) => {
                let (arrival, site) = (arrival(warp, active)?, (at, instruction.line));
                self.barriers.arrive(warp.index, arrival, site, &mut self.memories.shared.clocks)?;
                (mask, State::Yielded)
            }
            &Action::Branch { target, uniform } => {
                if uniform && active != mask {
                    return Err(Check::InvalidOperand.fault("lanes disagree at a branch that is declared uniform"));
                }
                warp.paths.add(target, active, State::Ready);
                (mask & !active, State::Ready)
            }
            Action::Switch { index, targets } => {
                for lane in lanes(active) {
                    let target = targets.get(warp.registers[*index][lane] as u32 as usize);
                    let target = target.ok_or_else(|| Check::OutOfBounds.fault("an index beyond the branch table"))?;
                    warp.paths.add(*target, 1 << lane, State::Ready);
                }
                (mask & !active, State::Ready)
            }
            Action::Exit => {
                warp.exit(active)?;
                (mask & !active, State::Ready)
            }
        };
        warp.paths.add(at + 1, onward, state);
        Ok(Then::Reschedule)
    }
}

/// Whether the path `present` has all the lanes that an instruction needs. `active` are those whose guard holds.
fn converged(warp: &Warp, members: Members, present: Mask, active: Mask) -> Result<bool, Fault> {
    let needed = match members {
        Members::FullWarp => ALL_LANES,
        Members::Launched => warp.launched,
        Members::Named(register) => {
            let named = |lane: usize| warp.registers[register][lane] as Mask;
            if let Some(lane) = lanes(active).find(|&lane| named(lane) >> lane & 1 == 0) {
                return Err(Check::DivergentBarrier.fault(format_args!("lane {lane} is not in its own member mask")));
            }
            lanes(active).fold(0, |needed, lane| needed | named(lane)) & warp.alive
        }
    };
    let never = needed & (!warp.alive | present & !active);
    if never != 0 {
        let problem = format!("lanes {never:#010x} of warp {} have exited or skip the instruction", warp.index);
        return Err(Check::DivergentBarrier.fault(problem));
    }
    Ok(needed & !present == 0)
}
