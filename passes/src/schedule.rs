//! The **schedule** pass: puts each task on a stream, and joins the two streams by events.
//!
//! The communicate pass has put the exchanges in order, and said which run beside the computation. Such an exchange goes
//! on the communication stream with the kernels that finish its collective. It starts once the compute before it is done,
//! and compute goes on until a task needs what it receives or would overwrite what it sends.

use crate::fuse::{Home, Job, Work};
use rustc_hash::FxHashMap;
use std::collections::VecDeque;
use std::ops::Range;
use tg_ir::ids::{AxisId, EventId};
use tg_ir::kernel::NestKind;
use tg_ir::plan::Stream;

/// Buffers that are kept only for the communication stream's sake are at most this many times those of its largest run.
const HELD: u64 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Run,
    Record(EventId),
    Wait(EventId),
}

#[derive(Clone, Debug, Default)]
pub struct Schedule {
    /// Each step, with its stream and the number of the task that it is for.
    pub steps: Vec<(Stream, Step, usize)>,
    /// For each task, the tasks during which it may be running.
    pub spans: Vec<Range<usize>>,
}

/// The consecutive tasks of each collective that runs on the communication stream.
fn runs(work: &Work) -> Vec<Range<usize>> {
    let mut runs: Vec<Range<usize>> = Vec::new();
    let (mut current, mut written) = (None, Vec::new());
    for (number, task) in work.tasks.iter().enumerate() {
        let buffers = task.job.buffers();
        let last = runs.last_mut();
        match (&task.job, last) {
            (Job::Exchange { manner, .. }, _) if manner.stream == Stream::Compute => {
                current = None;
                continue;
            }
            (Job::Exchange { collective, .. }, Some(run)) if current == Some(collective) => run.end = number + 1,
            (Job::Exchange { collective, .. }, _) => {
                (current, written) = (Some(collective), vec![]);
                runs.push(number..number + 1);
            }
            (Job::Launch { nest, .. }, _) if nest.kind() == NestKind::Matmul => continue,
            (_, Some(run)) if run.end == number && buffers.iter().any(|it| written.contains(&it.0)) => run.end += 1,
            _ => continue,
        }
        written.extend(buffers.iter().filter(|buffer| buffer.1).map(|buffer| buffer.0));
    }
    runs
}

pub fn schedule(work: &Work) -> Schedule {
    let (tasks, runs) = (&work.tasks, runs(work));
    let mut last_use = vec![None; work.buffers.len()];
    (0..tasks.len()).for_each(|task| tasks[task].job.buffers().into_iter().for_each(|it| last_use[it.0] = Some(task)));
    work.outputs.iter().for_each(|&buffer| last_use[buffer] = None);
    // For each task, the bytes that are free once it has ended.
    let mut freed = vec![0; tasks.len()];
    for (buffer, task) in work.buffers.iter().zip(last_use).filter(|each| each.0.home == Home::Call) {
        task.into_iter().for_each(|task| freed[task] += buffer.bytes.0);
    }
    let holds: Vec<u64> = runs.iter().map(|run| freed[run.clone()].iter().sum()).collect();
    let budget = HELD * holds.iter().copied().max().unwrap_or(0);

    let mut schedule = Schedule { steps: vec![], spans: (0..tasks.len()).map(|task| task..task + 1).collect() };
    // The runs that compute has not waited for, and the latest to touch and to write each buffer and to use each group.
    let (mut running, mut touched) = (VecDeque::<usize>::new(), vec![[None; 2]; work.buffers.len()]);
    let mut groups: FxHashMap<&[AxisId], usize> = FxHashMap::default();
    let (mut number, mut next_run) = (0, 0);
    while number < tasks.len() {
        let run = runs.get(next_run).filter(|run| run.start == number);
        let awaited = if run.is_some() {
            let mut held = holds[next_run];
            running.iter().rev().copied().find(|&earlier| {
                held += holds[earlier];
                held > budget
            })
        } else {
            let conflicts =
                tasks[number].job.buffers().into_iter().map(|(buffer, writes)| touched[buffer][usize::from(!writes)]);
            // NCCL runs the calls of one group in order, so the plan might as well say so.
            let ahead =
                if let Job::Exchange { axes, .. } = &tasks[number].job { groups.get(&axes[..]).copied() } else { None };
            conflicts.fold(ahead, Option::max)
        };
        if let Some(awaited) = awaited.filter(|awaited| running.front().is_some_and(|first| first <= awaited)) {
            schedule.steps.push((Stream::Compute, Step::Wait(EventId::new(2 * awaited + 1)), number));
            while let Some(ended) = running.pop_front_if(|run| *run <= awaited) {
                runs[ended].clone().for_each(|task| schedule.spans[task].end = number);
            }
        }
        let Some(run) = run else {
            schedule.steps.push((Stream::Compute, Step::Run, number));
            number += 1;
            continue;
        };
        let [ready, done] = [0, 1].map(|which| EventId::new(2 * next_run + which));
        schedule.steps.push((Stream::Compute, Step::Record(ready), number));
        schedule.steps.push((Stream::Communication, Step::Wait(ready), number));
        for task in run.clone() {
            schedule.steps.push((Stream::Communication, Step::Run, task));
            schedule.spans[task].end = tasks.len();
            for (buffer, writes) in tasks[task].job.buffers() {
                touched[buffer][..1 + usize::from(writes)].fill(Some(next_run));
            }
            if let Job::Exchange { axes, .. } = &tasks[task].job {
                groups.insert(axes, next_run);
            }
        }
        schedule.steps.push((Stream::Communication, Step::Record(done), run.end - 1));
        running.push_back(next_run);
        (number, next_run) = (run.end, next_run + 1);
    }
    schedule
}
