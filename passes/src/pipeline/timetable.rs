//! The order in which the devices of a pipeline take their passes.
//!
//! Time is counted in ticks, in each of which a device takes at most one pass. What a pass makes is handed over at the end
//! of its tick, so all devices agree on the order of their exchanges, and none can wait for ever.
//!
//! Interleaving closes the pipeline into a ring, in which no device can run ahead of its neighbour. A short forward pass
//! would wait for a long backward one, so there a tick has room for one of each.
//!
//! It follows GPipe (Huang et al., 2019), PipeDream-Flush and its interleaved form (Narayanan et al., 2021), and ZB-H1
//! (Qi et al., 2024).

use std::collections::VecDeque;
use tg_ir::microbatch::{MicroBatching, PipelineSchedule};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Pass {
    Forward,
    Backward,
    /// The part of a backward pass that no other stage waits for.
    Weights,
}

/// One pass of one stage, for one turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Visit {
    pub pass: Pass,
    pub stage: usize,
    pub turn: u64,
}

/// The visits that a device has left, for each pass in order.
struct Agenda {
    queues: [VecDeque<Visit>; 3],
    /// How many forward passes it takes ahead of its backward passes.
    lead: usize,
}

/// For each tick, the visits that are made in it. Stage `s` is on device `s % devices`, and each device has `laps` of them.
pub fn timetable(turns: MicroBatching, devices: usize, laps: usize, trains: bool) -> Vec<Vec<Visit>> {
    let (count, last) = (turns.count as usize, devices * laps - 1);
    let passes = 1 + usize::from(trains) + usize::from(trains && turns.schedule == PipelineSchedule::ZeroBubble);
    // A group of turns goes round all laps before the next starts. One smaller than the pipeline would leave it idle.
    let groups = (count / devices).max(1);
    let agenda = |device: usize| {
        let queue = |pass: Pass| {
            let visits =
                (0..groups).flat_map(|group| (0..laps).map(move |lap| (group, lap))).flat_map(|(group, lap)| {
                    let stage = device + devices * if pass == Pass::Forward { lap } else { laps - 1 - lap };
                    (group * count / groups..(group + 1) * count / groups).map(move |turn| Visit {
                        pass,
                        stage,
                        turn: turn as u64,
                    })
                });
            visits.filter(|_| (pass as usize) < passes).collect()
        };
        let later = devices - 1 - device;
        let lead = match turns.schedule {
            PipelineSchedule::GPipe => usize::MAX,
            _ if laps == 1 => later,
            _ => 2 * later + (laps - 1) * count.div_ceil(groups),
        };
        Agenda { queues: [Pass::Forward, Pass::Backward, Pass::Weights].map(queue), lead }
    };
    let mut agendas: Vec<Agenda> = (0..devices).map(agenda).collect();
    // For each pass and stage, how many turns it has done.
    let (mut done, mut ticks) = ([(); 3].map(|()| vec![0; last + 1]), Vec::new());
    let is_paired = laps > 1 && trains && turns.schedule == PipelineSchedule::OneFOneB;
    loop {
        let is_ready = |&Visit { pass, stage, turn }: &Visit| match pass {
            Pass::Forward => stage == 0 || done[0][stage - 1] > turn,
            Pass::Backward if stage == last => done[0][stage] > turn,
            Pass::Backward => done[1][stage + 1] > turn,
            Pass::Weights => done[1][stage] > turn,
        };
        let ready = |agenda: &Agenda, pass: Pass| agenda.queues[pass as usize].front().copied().filter(is_ready);
        let planned = |(device, agenda): (usize, &Agenda)| {
            let [forward, backward, weights] = agenda.queues.each_ref().map(VecDeque::len);
            let is_ahead = |forward: usize| forward == 0 || backward.saturating_sub(forward) > agenda.lead;
            let pass = match () {
                () if weights > backward + device => Pass::Weights,
                () if is_ahead(forward) => Pass::Backward,
                () => Pass::Forward,
            };
            let first = ready(agenda, pass).or_else(|| ready(agenda, Pass::Weights));
            let second =
                first.filter(|_| is_paired && pass == Pass::Forward && is_ahead(forward - 1)).and_then(|first| {
                    let turns_back =
                        |next: &Visit| first.stage == last && (next.stage, next.turn) == (last, first.turn);
                    agenda.queues[Pass::Backward as usize]
                        .front()
                        .copied()
                        .filter(|next| is_ready(next) || turns_back(next))
                });
            first.into_iter().chain(second)
        };
        let mut visits: Vec<Visit> = agendas.iter().enumerate().flat_map(planned).collect();
        if visits.is_empty() {
            visits.extend(agendas.iter().filter_map(|own| ready(own, Pass::Backward).or(ready(own, Pass::Forward))));
        }
        if visits.is_empty() {
            return ticks;
        }
        for visit in &visits {
            agendas[visit.stage % devices].queues[visit.pass as usize].pop_front();
            done[visit.pass as usize][visit.stage] += 1;
        }
        ticks.push(visits);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ticks(schedule: PipelineSchedule, count: u64, devices: usize, laps: usize) -> Vec<Vec<Visit>> {
        timetable(MicroBatching { count, schedule }, devices, laps, true)
    }

    #[test]
    fn every_pass_is_taken_once_for_any_count_of_turns() {
        for (schedule, passes) in
            [(PipelineSchedule::GPipe, 2), (PipelineSchedule::OneFOneB, 2), (PipelineSchedule::ZeroBubble, 3)]
        {
            for (devices, laps, count) in (0..6 * 3 * 13).map(|at| (1 + at % 6, 1 + at / 6 % 3, 2 + at / 18)) {
                let mut all: Vec<_> = ticks(schedule, count as u64, devices, laps).concat();
                all.sort_by_key(|visit| (visit.pass, visit.stage, visit.turn));
                all.dedup();
                assert_eq!(all.len(), passes * devices * laps * count, "{schedule} {devices} {laps} {count}");
            }
        }
    }

    /// With passes of equal length, the papers give bubbles of 2 (p - 1) passes, and of p - 1 for ZB-H1.
    #[test]
    fn bubbles_are_as_long_as_published() {
        for (p, m) in [(2, 4), (4, 8), (8, 32)] {
            assert_eq!(ticks(PipelineSchedule::GPipe, m as u64, p, 1).len(), 2 * m + 2 * (p - 1));
            assert_eq!(ticks(PipelineSchedule::OneFOneB, m as u64, p, 1).len(), 2 * m + 2 * (p - 1));

            assert_eq!(ticks(PipelineSchedule::ZeroBubble, m as u64, p, 1).len(), 3 * m + (p - 1));
        }
    }

    /// Narayanan et al. give (m v + p - 1) (F + B). Here each tick waits for its slowest device, and B is twice F.
    #[test]
    fn interleaving_loses_nothing_to_unequal_passes() {
        for (p, m, v) in [(2, 4, 2), (4, 8, 3), (8, 32, 3), (5, 10, 4)] {
            let busy = |tick: &[Visit], device: usize| -> usize {
                tick.iter().filter(|visit| visit.stage % p == device).map(|visit| 1 + visit.pass as usize).sum()
            };
            let time = |tick: &Vec<Visit>| (0..p).map(|device| busy(tick, device)).max().unwrap();
            assert_eq!(
                ticks(PipelineSchedule::OneFOneB, m as u64, p, v).iter().map(time).sum::<usize>(),
                3 * (m * v + p - 1)
            );
        }
    }

    #[test]
    fn alternating_keeps_no_more_turns_than_there_are_stages() {
        let first = ticks(PipelineSchedule::OneFOneB, 16, 4, 1).concat().into_iter().filter(|visit| visit.stage == 0);
        let kept = first.scan(0, |kept, visit| {
            *kept += if visit.pass == Pass::Forward { 1 } else { -1 };
            Some(*kept)
        });
        assert_eq!(kept.max(), Some(4));
    }
}
