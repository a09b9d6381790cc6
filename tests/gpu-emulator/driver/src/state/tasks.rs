//! The queued work of all GPUs as one dependency graph, and the adversary that chooses what runs next.
//!
//! The adversary ranks the streams, and lets the highest run as far ahead as its events allow. Seed 0 favours the
//! stream that was created last and seed 1 the one created first, so between two streams one of them runs a consumer
//! before the producer that it fails to wait for. Other seeds draw ranks at random, and draw again now and then.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};

use tg_gpu_emulator::Footprint;

use super::command::StreamCommand;
use super::context::Context;
use super::stream::{QueuedCommand, Stream};
use super::task_id::TaskId;
use crate::failure::DriverResult;
use crate::handles::Handle;
use crate::races::{Clock, History};

/// The mean number of tasks between two draws of the streams' ranks.
const TASKS_PER_DRAW: u32 = 24;

struct Task {
    queued: QueuedCommand,
    unfinished_dependencies: usize,
    dependents: Vec<TaskId>,
    /// What is known to come before the task.
    clock: Clock,
    finished: bool,
    queried: bool,
}

struct ReadyTask {
    id: TaskId,
    stream: Handle<Stream>,
}

#[derive(Clone, Copy)]
enum Ranking {
    NewestStream,
    OldestStream,
    /// Ranks are hashed from this key.
    Drawn(u64),
}

impl Ranking {
    fn of(self, stream: Handle<Stream>) -> u64 {
        match self {
            Ranking::NewestStream => stream.0 as u64,
            Ranking::OldestStream => !stream.0 as u64,
            Ranking::Drawn(key) => {
                let mut hasher = DefaultHasher::new();
                (key, stream.0).hash(&mut hasher);
                hasher.finish()
            }
        }
    }
}

pub struct Tasks {
    /// A task stays here until the host knows all that it does.
    live: BTreeMap<TaskId, Task>,
    /// The tasks that wait for nothing and have not started.
    ready: Vec<ReadyTask>,
    last_id: u64,
    ranking: Ranking,
    pub random: fastrand::Rng,
    /// What the host, in any of its threads, has waited for.
    host: Clock,
    history: History,
}

impl Tasks {
    pub fn new(seed: u64) -> Tasks {
        Tasks {
            live: BTreeMap::new(),
            ready: Vec::new(),
            last_id: 0,
            ranking: match seed {
                0 => Ranking::NewestStream,
                1 => Ranking::OldestStream,
                _ => Ranking::Drawn(seed),
            },
            random: fastrand::Rng::with_seed(seed),
            host: Clock::default(),
            history: History::default(),
        }
    }

    pub fn add(&mut self, queued: QueuedCommand, dependencies: &[TaskId]) -> TaskId {
        self.last_id += 1;
        let id = TaskId(self.last_id);
        let clock = self.host.clone();
        let mut task =
            Task { queued, unfinished_dependencies: 0, dependents: Vec::new(), clock, finished: false, queried: false };
        for dependency in dependencies {
            match self.live.get_mut(dependency) {
                Some(earlier) if earlier.finished => task.clock.merge(&earlier.clock),
                Some(earlier) => {
                    earlier.dependents.push(id);
                    task.unfinished_dependencies += 1;
                }
                None => {}
            }
        }
        if task.unfinished_dependencies == 0 {
            self.ready.push(ReadyTask { id, stream: task.queued.stream });
        }
        self.live.insert(id, task);
        id
    }

    pub fn is_pending(&self, id: TaskId) -> bool {
        self.live.get(&id).is_some_and(|task| !task.finished)
    }

    /// Says whether the host has asked about this task before.
    pub fn note_query(&mut self, id: TaskId) -> bool {
        self.live.get_mut(&id).is_some_and(|task| std::mem::replace(&mut task.queried, true))
    }

    pub fn any_ready(&self) -> bool {
        !self.ready.is_empty()
    }

    /// The tasks of `context` that the host has yet to wait for.
    pub fn outstanding_in(&self, context: Handle<Context>) -> Vec<TaskId> {
        self.live.iter().filter(|(_, task)| task.queued.context == context).map(|(&id, _)| id).collect()
    }

    /// Hands out the command to run next. Its task stays pending until [`Tasks::complete`].
    pub fn start_next(&mut self) -> Option<(TaskId, QueuedCommand)> {
        if let Ranking::Drawn(key) = &mut self.ranking
            && self.random.u32(..TASKS_PER_DRAW) == 0
        {
            *key = self.random.u64(..);
        }
        let candidates = self.ready.iter().enumerate();
        let (index, _) = candidates.max_by_key(|(_, ready)| (self.ranking.of(ready.stream), ready.id))?;
        let id = self.ready.swap_remove(index).id;
        // The task keeps its context and stream, which later waits and race reports need.
        let queued = &mut self.live.get_mut(&id)?.queued;
        let command = std::mem::replace(&mut queued.command, StreamCommand::Marker);
        Some((id, QueuedCommand { command, ..*queued }))
    }

    pub fn complete(&mut self, id: TaskId) {
        let Some(task) = self.live.get_mut(&id) else { return };
        task.finished = true;
        let clock = task.clock.clone();
        for dependent in std::mem::take(&mut task.dependents) {
            if let Some(task) = self.live.get_mut(&dependent) {
                task.clock.merge(&clock);
                task.unfinished_dependencies -= 1;
                if task.unfinished_dependencies == 0 {
                    self.ready.push(ReadyTask { id: dependent, stream: task.queued.stream });
                }
            }
        }
    }

    /// Tasks that exchange data have all started, so each follows whatever came before any of them.
    pub fn merge_clocks(&mut self, ids: &[TaskId]) {
        let mut joint = Clock::default();
        for task in ids.iter().filter_map(|id| self.live.get(id)) {
            joint.merge(&task.clock);
        }
        for id in ids {
            self.live.entry(*id).and_modify(|task| task.clock = joint.clone());
        }
    }

    /// Checks for races with what a task, or else the host, has just touched.
    pub fn record(&mut self, id: Option<TaskId>, what: &str, footprint: Footprint) -> DriverResult {
        match id.and_then(|id| self.live.get_mut(&id)) {
            Some(task) => {
                let description = format!("{what} in stream {:#x}", task.queued.stream.0);
                self.history.record(&mut task.clock, description, footprint)
            }
            None => self.history.record(&mut self.host, what.into(), footprint),
        }
    }

    /// The host has seen these tasks finish.
    pub fn observe(&mut self, ids: &[TaskId]) {
        for task in ids.iter().filter_map(|id| self.live.get(id)) {
            self.host.merge(&task.clock);
        }
        self.live.retain(|_, task| !task.finished || !self.host.covers(&task.clock));
        let pending = self.live.values().filter(|task| !task.finished).map(|task| &task.clock);
        self.history.forget(pending.chain([&self.host]));
    }
}
