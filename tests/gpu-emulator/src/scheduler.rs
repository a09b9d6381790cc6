//! The scheduler: runs the blocks of a grid in a seeded order, and the warps of a block until all have exited.
//!
//! Blocks run one after another. Within a block, a warp runs until it has to wait, so results never depend on luck.

use crate::counters::{Counts, count};
use crate::isa::{Action, Instruction, Members};
use crate::launch::{Launch, volume};
use crate::machine::{
    ALL_LANES, Barriers, Frame, GlobalMemory, InitialValue, Mask, Memories, Path, PathState, WARP_SIZE, Warp, lanes,
};
use crate::{Check, Fault};

pub fn run_grid(
    code: &[Instruction],
    frame: &Frame,
    launch: &Launch,
    params: &[u8],
    global: &mut GlobalMemory,
    mut counts: Option<&mut Counts>,
) -> Result<(), Fault> {
    let threads = volume(launch.block) as usize;
    let warp_count = threads.div_ceil(WARP_SIZE);
    let mut warps: Vec<_> = (0..warp_count).map(|index| Warp::new(index, threads, frame.registers)).collect();
    let mut memories = Memories::new(frame, params, global, launch.dynamic_shared_bytes, warp_count);

    // The seed picks the block to start from, and the direction in which to go round the grid.
    let mut random = fastrand::Rng::with_seed(launch.seed);
    let blocks = volume(launch.grid);
    let first_block = random.u64(..blocks);
    let backwards = random.bool();

    for blocks_done in 0..blocks {
        let offset = if backwards { blocks - blocks_done } else { blocks_done };
        let index = coordinates((first_block + offset) % blocks, launch.grid);
        for warp in &mut warps {
            warp.restart();
            for (&value, &register) in &frame.initial_values {
                // These slots are read-only, so only the block index changes from one block to the next.
                if blocks_done == 0 || matches!(value, InitialValue::BlockIndex(_)) {
                    warp.registers[register] =
                        std::array::from_fn(|lane| evaluate(value, launch, index, warp.index, lane));
                }
            }
        }
        memories.reset();
        random.shuffle(&mut warps);
        let mut scheduler = WarpScheduler {
            code,
            memories: &mut memories,
            barriers: Barriers::new(warp_count),
            steps_left: launch.step_limit,
            counts: counts.as_deref_mut(),
        };
        scheduler.run(&mut warps).map_err(|fault| fault.within(format_args!("block {index:?}")))?;
    }
    Ok(())
}

fn coordinates(linear: u64, extents: [u32; 3]) -> [u64; 3] {
    let [x, y, _] = extents.map(u64::from);
    [linear % x, linear / x % y, linear / x / y]
}

/// What `value` is in one thread.
fn evaluate(value: InitialValue, launch: &Launch, block: [u64; 3], warp: usize, lane: usize) -> u64 {
    match value {
        InitialValue::Constant(constant) => constant,
        InitialValue::ThreadIndex(axis) => coordinates((warp * WARP_SIZE + lane) as u64, launch.block)[axis],
        InitialValue::BlockExtent(axis) => launch.block[axis].into(),
        InitialValue::BlockIndex(axis) => block[axis],
        InitialValue::GridExtent(axis) => launch.grid[axis].into(),
        InitialValue::Lane => lane as u64,
        InitialValue::Warp => warp as u64,
        InitialValue::LaneMask { below, equal, above } => {
            let lane_bit = 1 << lane;
            let mut mask = 0;
            if below {
                mask |= lane_bit - 1;
            }
            if equal {
                mask |= lane_bit;
            }
            if above {
                mask |= !1 << lane;
            }
            mask
        }
        InitialValue::DynamicSharedBytes => launch.dynamic_shared_bytes as u64,
    }
}

/// What a path does after an instruction.
enum AfterInstruction {
    Continue,
    /// Its lanes have been put back among the warp's paths.
    Reschedule,
}

/// Runs the warps of one block.
struct WarpScheduler<'a, 'm> {
    code: &'a [Instruction],
    memories: &'a mut Memories<'m>,
    barriers: Barriers,
    steps_left: u64,
    counts: Option<&'a mut Counts>,
}

impl WarpScheduler<'_, '_> {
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
        warp.paths.wake(PathState::Yielded);
        while let Some((path, reconvergence)) = warp.paths.take_ready() {
            self.run_path(warp, path, reconvergence)?;
        }
        match warp.paths.stuck() {
            None => Ok(()),
            Some(Path { next, mask, .. }) => {
                let problem = format!("only lanes {mask:#010x} of warp {} arrive", warp.index);
                Err(self.code[next].locate(Check::DivergentBarrier.fault(problem)))
            }
        }
    }

    /// Runs `path` until it must be rescheduled, or reaches another path at the instruction `reconvergence`.
    fn run_path(&mut self, warp: &mut Warp, path: Path, reconvergence: Option<usize>) -> Result<(), Fault> {
        let code = self.code;
        for (at, instruction) in code.iter().enumerate().skip(path.next) {
            if reconvergence == Some(at) {
                warp.paths.add(at, path.mask, PathState::Ready);
                return Ok(());
            }
            match self.execute(warp, instruction, at, path.mask) {
                Ok(AfterInstruction::Continue) => {}
                Ok(AfterInstruction::Reschedule) => return Ok(()),
                Err(fault) => return Err(instruction.locate(fault)),
            }
        }
        warp.exit(path.mask)
    }

    #[inline]
    fn execute(
        &mut self,
        warp: &mut Warp,
        instruction: &Instruction,
        at: usize,
        mask: Mask,
    ) -> Result<AfterInstruction, Fault> {
        if self.steps_left == 0 {
            return Err(Check::Deadlock.fault("the block is still running at its step limit"));
        }
        self.steps_left -= 1;
        let active = instruction.guard.map_or(mask, |guard| mask & warp.registers.truth(guard));
        if active == 0 {
            return Ok(AfterInstruction::Continue);
        }
        if !warp.in_flight.accumulators.is_empty() {
            instruction.check_accumulators(warp)?;
        }
        if let Some(members) = instruction.members
            && !converged(warp, members, mask, active)?
        {
            warp.paths.add(at, mask, PathState::Parked);
            return Ok(AfterInstruction::Reschedule);
        }
        if let Some(counts) = &mut self.counts {
            count(counts, instruction, warp, active);
        }
        // The lanes that go on to the next instruction, and whether they let other paths and warps run first.
        let (onward, state) = match &instruction.action {
            Action::Run(step) => return step(warp, self.memories, active).map(|()| AfterInstruction::Continue),
            Action::Poll(test) => {
                if test(warp, self.memories, active)? {
                    return Ok(AfterInstruction::Continue);
                }
                self.memories.mbarriers.note_fruitless_wait()?;
                (mask, PathState::Yielded)
            }
            Action::Barrier(arrival) => {
                let arrival = arrival(warp, active)?;
                let site = (at, instruction.line);
                self.barriers.arrive(warp.index, arrival, site, &mut self.memories.shared.clocks)?;
                (mask, PathState::Yielded)
            }
            &Action::Branch { target, uniform } => {
                if uniform && active != mask {
                    return Err(Check::InvalidOperand.fault("lanes disagree at a branch that is declared uniform"));
                }
                warp.paths.add(target, active, PathState::Ready);
                (mask & !active, PathState::Ready)
            }
            Action::Switch { index, targets } => {
                for lane in lanes(active) {
                    let target = targets.get(warp.registers[*index][lane] as u32 as usize);
                    let target = target.ok_or_else(|| Check::OutOfBounds.fault("an index beyond the branch table"))?;
                    warp.paths.add(*target, 1 << lane, PathState::Ready);
                }
                (mask & !active, PathState::Ready)
            }
            Action::Exit => {
                warp.exit(active)?;
                (mask & !active, PathState::Ready)
            }
        };
        warp.paths.add(at + 1, onward, state);
        Ok(AfterInstruction::Reschedule)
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
    // Lanes on another path may still come. Those that have exited, or are here with a false guard, never will.
    let never = needed & (!warp.alive | present & !active);
    if never != 0 {
        let problem = format!("lanes {never:#010x} of warp {} have exited or skip the instruction", warp.index);
        return Err(Check::DivergentBarrier.fault(problem));
    }
    Ok(needed & !present == 0)
}
