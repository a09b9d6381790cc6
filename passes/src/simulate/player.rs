//! One device in the simulation. Its streams run ahead by themselves until they need another device.

use super::DeviceLoad;
use super::transfers::Site;
use rustc_hash::FxHashMap;
use tg_ir::ids::EventId;
use tg_ir::plan::{InstructionKind, Stream, UnrolledInstruction};

/// A time, and the line that ended then.
#[derive(Clone, Copy, Default)]
pub(super) struct Moment {
    pub time: f64,
    pub after: Option<Site>,
}

impl Moment {
    pub fn latest(self, other: Self) -> Self {
        if other.time > self.time { other } else { self }
    }
}

/// The course of one line.
#[derive(Clone, Default)]
pub(super) struct Course {
    /// How long it runs; for an exchange, until its transfers are posted.
    pub duration: f64,
    /// For a call of a routine, the communication on the routine's critical path.
    pub exposed: f64,
    pub reached: Moment,
    /// When it really began: for an exchange, when the later end of its last transfer was reached.
    pub began: Moment,
    pub end: f64,
    pub flows: Vec<usize>,
    pub unfinished: usize,
    pub meeting: Option<usize>,
}

/// A stream's progress.
#[derive(Clone, Copy, Default)]
pub(super) struct Cursor {
    pub next: usize,
    pub clock: Moment,
    pub is_waiting: bool,
}

pub(super) struct Player<'a> {
    pub lines: &'a [UnrolledInstruction<'a>],
    /// A CPU device has no engine of its own for copies, so it runs both streams as one.
    pub one_stream: bool,
    pub courses: Vec<Course>,
    pub cursors: [Cursor; 2],
    pub recorded: FxHashMap<EventId, Moment>,
    pub load: DeviceLoad,
}

impl Player<'_> {
    pub fn lane(&self, line: usize) -> usize {
        usize::from(!self.one_stream && self.lines[line].stream == Stream::Communication)
    }

    /// When the later stream stopped; never, if one of them is stuck.
    pub fn end(&self) -> Moment {
        let last = self.cursors[0].clock.latest(self.cursors[1].clock);
        let is_stuck = self.cursors.iter().any(|cursor| cursor.next < self.lines.len());
        Moment { time: if is_stuck { f64::INFINITY } else { last.time }, ..last }
    }

    /// Runs one stream until it must wait. If that is for other devices, gives the time at which it tells them.
    pub fn run_stream(&mut self, lane: usize) -> Option<(f64, Site)> {
        while let Cursor { next, clock, is_waiting: false } = self.cursors[lane] {
            let action = &*self.lines.get(next)?.kind;
            let (site, is_ours) = (Site { rank: self.load.rank, instruction: next }, self.lane(next) == lane);
            let course = &mut self.courses[next];
            let clock = match action {
                _ if !is_ours => clock,
                InstructionKind::Record(event) => *self.recorded.entry(*event).or_insert(clock),
                InstructionKind::Wait(event) => clock.latest(*self.recorded.get(event)?),
                _ if course.meeting.is_some() || matches!(action, InstructionKind::Exchange(_)) => {
                    (self.cursors[lane].is_waiting, course.reached) = (true, clock);
                    return Some((clock.time + if course.meeting.is_some() { 0.0 } else { course.duration }, site));
                }
                _ => {
                    (course.began, course.end) = (clock, clock.time + course.duration);
                    Moment { time: course.end, after: Some(site) }
                }
            };
            self.cursors[lane] = Cursor { next: next + 1, clock, is_waiting: false };
        }
        None
    }
}
