//! The **schedule** pass: puts each task on a stream, and joins the streams by events. It reorders nothing.
//!
//! The communicate pass has put the exchanges in order, and said which run beside the computation. Such an exchange
//! goes on a stream for communication with the kernels that finish its collective, and together they are an *async
//! collective*. It starts once the compute before it is done, and compute goes on until a task needs what it receives
//! or would overwrite what it sends.

use crate::fuse::{BufferKind, TaskKind, TaskList};
use rustc_hash::FxHashMap;
use std::collections::VecDeque;
use std::ops::Range;
use tg_ir::ids::{AxisId, EventId};
use tg_ir::kernel::NestKind;
use tg_ir::plan::{PerStream, Stream};

/// Buffers that are live only for one stream's sake are at most this many times those that any one async
/// collective keeps live.
const IN_FLIGHT_FACTOR: u64 = 2;

/// What a stream does next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StreamOp {
    /// Runs a task.
    Run,
    Record(EventId),
    Wait(EventId),
}

#[derive(Clone, Copy, Debug)]
pub struct ScheduledOp {
    pub stream: Stream,
    pub op: StreamOp,
    /// The number of the task that it is for.
    pub task: usize,
}

#[derive(Clone, Debug, Default)]
pub struct StreamSchedule {
    /// In the order in which they are queued.
    pub ops: Vec<ScheduledOp>,
    /// For each task, the tasks during which it may be running.
    pub running_during: Vec<Range<usize>>,
}

/// The consecutive tasks of one collective that runs beside the compute stream.
struct AsyncCollective {
    stream: Stream,
    tasks: Range<usize>,
    /// The size of the buffers that are last used by those tasks, and so stay live until compute has waited for them.
    held_bytes: u64,
}

/// Compute records this event when async collective `number` may start.
fn ready_event(number: usize) -> EventId {
    EventId::new(2 * number)
}

/// Its own stream records this one when it has ended.
fn done_event(number: usize) -> EventId {
    EventId::new(2 * number + 1)
}

pub fn schedule(work: &TaskList) -> StreamSchedule {
    let _span = tracing::info_span!("schedule").entered();
    let collectives = async_collectives(work);
    let mut scheduler = StreamScheduler::new(work, &collectives);
    let mut next_task = 0;
    for (number, collective) in collectives.iter().enumerate() {
        for task in next_task..collective.tasks.start {
            scheduler.run_on_compute_stream(task);
        }
        scheduler.start_collective(number);
        next_task = collective.tasks.end;
    }
    for task in next_task..work.tasks.len() {
        scheduler.run_on_compute_stream(task);
    }
    scheduler.schedule
}

fn async_collectives(work: &TaskList) -> Vec<AsyncCollective> {
    let freed_bytes = bytes_freed_by_each_task(work);
    let mut collectives = Vec::new();
    for tasks in async_task_ranges(work) {
        let held_bytes = freed_bytes[tasks.clone()].iter().sum();
        let TaskKind::Exchange { mode, .. } = &work.tasks[tasks.start].kind else { unreachable!("it starts with one") };
        collectives.push(AsyncCollective { stream: mode.stream, tasks, held_bytes });
    }
    collectives
}

fn async_task_ranges(work: &TaskList) -> Vec<Range<usize>> {
    let mut ranges: Vec<Range<usize>> = Vec::new();
    // The collective of the last range, while it may have more exchanges, and the buffers that the range has written.
    let mut open_collective = None;
    let mut written = Vec::new();
    for (number, task) in work.tasks.iter().enumerate() {
        let buffers = task.kind.buffers();
        match (&task.kind, ranges.last_mut()) {
            (TaskKind::Exchange { mode, .. }, _) if mode.stream == Stream::Compute => {
                open_collective = None;
                continue;
            }
            (TaskKind::While { .. }, _) => {
                open_collective = None;
                continue;
            }
            // A later round of the same collective, which takes in the kernels between the two.
            (TaskKind::Exchange { collective, .. }, Some(range)) if open_collective == Some(collective) => {
                range.end = number + 1;
            }
            (TaskKind::Exchange { collective, .. }, _) => {
                open_collective = Some(collective);
                written.clear();
                ranges.push(number..number + 1);
            }
            // A matmul is the computation that communication hides behind, even if it reads what has just arrived.
            (TaskKind::Launch { nest, .. }, _) if nest.kind() == NestKind::Matmul => continue,
            // A task that follows directly and uses what has arrived, such as an unpack or a reduction.
            (_, Some(range)) if range.end == number && buffers.iter().any(|(buffer, _)| written.contains(buffer)) => {
                range.end += 1;
            }
            _ => continue,
        }
        for (buffer, is_write) in buffers {
            if is_write {
                written.push(buffer);
            }
        }
    }
    ranges
}

/// For each task, the size of the temporary buffers that it is the last to use.
fn bytes_freed_by_each_task(work: &TaskList) -> Vec<u64> {
    let mut last_user = vec![None; work.buffers.len()];
    for (number, task) in work.tasks.iter().enumerate() {
        for (buffer, _) in task.kind.buffers() {
            last_user[buffer] = Some(number);
        }
    }
    for &output in &work.outputs {
        last_user[output] = None;
    }
    let mut freed_bytes = vec![0; work.tasks.len()];
    for (buffer, last_user) in work.buffers.iter().zip(last_user) {
        if let Some(task) = last_user
            && buffer.kind == BufferKind::Temporary
        {
            freed_bytes[task] += buffer.bytes.0;
        }
    }
    freed_bytes
}

/// The latest async collective of each stream that has done something.
type LatestCollectives = PerStream<Option<usize>>;

#[derive(Clone, Copy, Default)]
struct AsyncAccesses {
    last_read_or_write: LatestCollectives,
    last_write: LatestCollectives,
}

/// Async collectives are named by their numbers here. Those of a stream end in order, so a wait for one covers all
/// before it.
struct StreamScheduler<'a> {
    work: &'a TaskList,
    collectives: &'a [AsyncCollective],
    /// The most that the collectives in flight on one stream may hold between them.
    budget_bytes: u64,
    /// Those that have started and that compute has not waited for.
    in_flight: PerStream<VecDeque<usize>>,
    /// By buffer.
    accesses: Vec<AsyncAccesses>,
    last_in_group: FxHashMap<&'a [AxisId], usize>,
    is_in_loop: bool,
    schedule: StreamSchedule,
}

impl<'a> StreamScheduler<'a> {
    fn new(work: &'a TaskList, collectives: &'a [AsyncCollective]) -> Self {
        let most_held = collectives.iter().map(|collective| collective.held_bytes).max().unwrap_or(0);
        let running_during = (0..work.tasks.len()).map(|task| task..task + 1).collect();
        Self {
            work,
            collectives,
            budget_bytes: IN_FLIGHT_FACTOR * most_held,
            in_flight: PerStream::default(),
            accesses: vec![AsyncAccesses::default(); work.buffers.len()],
            last_in_group: FxHashMap::default(),
            is_in_loop: false,
            schedule: StreamSchedule { ops: vec![], running_during },
        }
    }

    fn queue(&mut self, stream: Stream, op: StreamOp, task: usize) {
        self.schedule.ops.push(ScheduledOp { stream, op, task });
    }

    /// The collectives in flight that must end before some tasks start: on each stream, the latest.
    fn conflicts(&self, tasks: Range<usize>) -> Vec<usize> {
        let mut latest = LatestCollectives::default();
        let mut add = |number: usize| {
            let of_stream = &mut latest[self.collectives[number].stream];
            *of_stream = Some(number).max(*of_stream);
        };
        for task in &self.work.tasks[tasks] {
            for (buffer, is_write) in task.kind.buffers() {
                let accesses = &self.accesses[buffer];
                let conflicting = if is_write { &accesses.last_read_or_write } else { &accesses.last_write };
                conflicting.values().flatten().copied().for_each(&mut add);
            }
            // NCCL runs the calls of one group in order, so the plan might as well say so. A loop seldom makes its calls.
            if let TaskKind::Exchange { axes, .. } = &task.kind
                && !self.is_in_loop
                && let Some(&number) = self.last_in_group.get(axes.as_slice())
            {
                add(number);
            }
        }
        let is_in_flight = |&number: &usize| {
            self.in_flight[self.collectives[number].stream].front().is_some_and(|&oldest| oldest <= number)
        };
        latest.values().flatten().copied().filter(is_in_flight).collect()
    }

    fn run_on_compute_stream(&mut self, task: usize) {
        for awaited in self.conflicts(task..task + 1) {
            self.wait_for(awaited, task, "they share a buffer or a group");
        }
        match self.work.tasks[task].kind {
            TaskKind::While { .. } => self.is_in_loop = true,
            TaskKind::EndWhile { .. } => self.is_in_loop = false,
            _ => {}
        }
        self.queue(Stream::Compute, StreamOp::Run, task);
    }

    fn start_collective(&mut self, number: usize) {
        let AsyncCollective { stream, ref tasks, .. } = self.collectives[number];
        if let Some(awaited) = self.latest_over_budget(number) {
            self.wait_for(awaited, tasks.start, "collectives in flight would hold too much memory");
        }
        tracing::debug!(
            ?tasks,
            line = self.work.tasks[tasks.start].origin.line,
            "async collective {number} runs on the {stream} stream",
        );

        self.queue(Stream::Compute, StreamOp::Record(ready_event(number)), tasks.start);
        self.queue(stream, StreamOp::Wait(ready_event(number)), tasks.start);
        for awaited in self.conflicts(tasks.clone()) {
            if self.collectives[awaited].stream != stream {
                self.queue(stream, StreamOp::Wait(done_event(awaited)), tasks.start);
            }
        }
        for task in tasks.clone() {
            self.queue(stream, StreamOp::Run, task);
            // Until compute waits for it, it may run to the end.
            self.schedule.running_during[task].end = self.work.tasks.len();
            self.record_accesses(task, number);
        }
        self.queue(stream, StreamOp::Record(done_event(number)), tasks.end - 1);
        self.in_flight[stream].push_back(number);
    }

    fn record_accesses(&mut self, task: usize, collective: usize) {
        let kind = &self.work.tasks[task].kind;
        let stream = self.collectives[collective].stream;
        for (buffer, is_write) in kind.buffers() {
            self.accesses[buffer].last_read_or_write[stream] = Some(collective);
            if is_write {
                self.accesses[buffer].last_write[stream] = Some(collective);
            }
        }
        if let TaskKind::Exchange { axes, .. } = kind {
            self.last_in_group.insert(axes, collective);
        }
    }

    /// The latest collective in flight that must end for `next` to start within the budget.
    fn latest_over_budget(&self, next: usize) -> Option<usize> {
        let AsyncCollective { stream, mut held_bytes, .. } = self.collectives[next];
        self.in_flight[stream].iter().rev().copied().find(|&earlier| {
            held_bytes += self.collectives[earlier].held_bytes;
            held_bytes > self.budget_bytes
        })
    }

    /// Has compute wait for a collective in flight just before `task`.
    fn wait_for(&mut self, awaited: usize, task: usize, reason: &str) {
        let line = self.work.tasks[task].origin.line;
        tracing::debug!(task, line, "compute waits for async collective {awaited}: {reason}");
        self.queue(Stream::Compute, StreamOp::Wait(done_event(awaited)), task);
        let in_flight = &mut self.in_flight[self.collectives[awaited].stream];
        while let Some(ended) = in_flight.pop_front_if(|number| *number <= awaited) {
            for running_during in &mut self.schedule.running_during[self.collectives[ended].tasks.clone()] {
                running_during.end = task;
            }
        }
    }
}
