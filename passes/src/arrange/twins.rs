//! Joins launches of one kernel that lie close together and do not depend on one another, such as the projections of keys and
//! of values. One launch of twice the blocks fills a GPU better, and starts once.

use crate::fuse::{Job, Task, Work};
use tg_ir::kernel::NestKind;

/// A launch moves ahead of no more than this many others, since its result then takes up memory for longer.
const MOST_OVERTAKEN: usize = 2;

/// A kernel has a parameter for each buffer of each copy.
const MOST_COPIES: u32 = 4;

fn conflict(a: &Job, b: &Job) -> bool {
    let theirs = b.buffers();
    a.buffers().iter().any(|ours| theirs.iter().any(|theirs| ours.0 == theirs.0 && (ours.1 || theirs.1)))
}

/// The task among `earlier` that a job can join.
fn twin(earlier: &[Task], job: &Job) -> Option<usize> {
    let Job::Launch { nest, .. } = job else { return None };
    (nest.kind() == NestKind::Matmul).then_some(())?;
    let passed = earlier.iter().enumerate().rev().take(MOST_OVERTAKEN + 1);
    let mut free = passed.take_while(|(_, task)| matches!(task.job, Job::Launch { .. }) && !conflict(&task.job, job));
    let is_twin = |task: &Task| {
        matches!(&task.job, Job::Launch { nest: other, .. } if other.copies < MOST_COPIES
            && (&other.loops, &other.buffers, &other.exprs, &other.stores) == (&nest.loops, &nest.buffers, &nest.exprs, &nest.stores))
    };
    free.find_map(|(number, task)| is_twin(task).then_some(number))
}

pub fn join(work: &mut Work) {
    for task in std::mem::take(&mut work.tasks) {
        match (twin(&work.tasks, &task.job).map(|number| &mut work.tasks[number].job), &task.job) {
            (Some(Job::Launch { nest, arguments }), Job::Launch { arguments: more, .. }) => {
                nest.copies += 1;
                arguments.extend(more);
            }
            _ => work.tasks.push(task),
        }
    }
}
