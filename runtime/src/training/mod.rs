//! The step loop and its checkpoints. `docs/runtime-api.md` is the manual, and `docs/training.md` has the file format.
//!
//! Nothing here prints: progress and notes go to the caller. A checkpoint is only ever replaced by a later one of the
//! same run, unless the caller asks to overwrite it.

mod batches;
mod benchmark;
mod builder;
pub(crate) mod checkpoint;
mod measured;
mod saver;

pub use builder::TrainerBuilder;
pub(crate) use builder::ValidatedRun;
pub use measured::Replanner;

use crate::error::{Error, Note, Result};
use crate::options::Options;
use crate::profile::Recorder;
use crate::session::{Call, Session};
use batches::Batches;
use checkpoint::RunPosition;
use saver::CheckpointSaver;
use std::ops::RangeInclusive;
use std::time::{Duration, Instant};
use tg_ir::tensor::Tensor;
use tg_ir::units::Seconds;

/// A [`Session`] that calls one entry step after step, each time with the next batch, and keeps checkpoints.
///
/// ```no_run
/// use tg_runtime::{TensorFiles, TrainerBuilder, TrainingEvent, read_plan};
///
/// let plan = read_plan("model.tgp".as_ref())?;
/// let weights = TensorFiles::open(["model.safetensors"])?;
/// let batches = TensorFiles::open(["batches.npz"])?;
/// let mut trainer =
///     TrainerBuilder::new(plan, "train", &batches).weights(&weights).save_to("run").save_every(100).load()?;
/// trainer.run(1000, |event| match event {
///     TrainingEvent::Step { step, time, .. } => println!("step {step} took {time:?}"),
///     TrainingEvent::Note(note) => eprintln!("{note}"),
///     _ => {}
/// })?;
/// # Ok::<(), tg_runtime::Error>(())
/// ```
///
/// It holds the lock on its checkpoint's folder until it is dropped. Dropping it saves nothing.
pub struct Trainer<'a> {
    session: Session,
    entry: usize,
    call: Call,
    batches: Batches<'a>,
    position: RunPosition,
    /// Of several processes, only the leader has one.
    saver: Option<CheckpointSaver<'a>>,
    /// Whether the run has a checkpoint's folder. All processes take part in a save.
    saves: bool,
    save_every: Option<u64>,
    options: Options,
    recorder: Option<Recorder>,
    notes: Vec<Note>,
}

/// What [`Trainer::run`] reports as it goes.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum TrainingEvent<'a> {
    /// A step has ended.
    #[non_exhaustive]
    Step {
        /// Counted from 1, with the steps before any resumption.
        step: u64,
        /// That of the call, with the passing of inputs and outputs.
        time: Duration,
        /// In the order that the entry declares them.
        outputs: &'a [(String, Tensor)],
    },
    /// The checkpoint now holds the params and state after this step.
    #[non_exhaustive]
    Saved { step: u64 },
    /// A warning or a remark.
    Note(Note),
}

impl Trainer<'_> {
    /// Takes `steps` more steps. If there is a checkpoint's folder, it saves at the interval of
    /// [`TrainerBuilder::save_every`], and after the last step.
    ///
    /// It stops at the first step or save that fails, and the last checkpoint then stays as it is.
    pub fn run(&mut self, steps: u64, mut on_event: impl FnMut(TrainingEvent<'_>)) -> Result<()> {
        self.notes.extend(self.batches.repetition_note(self.position.batch, steps));
        self.report_notes(&mut on_event);
        if steps == 0 {
            return Ok(());
        }
        let step_numbers = self.next_steps(steps);
        for step in step_numbers.clone() {
            self.step_with_events(step == *step_numbers.end(), &mut on_event)?;
        }
        Ok(())
    }

    /// Takes one step, and returns its outputs. It saves if the step is a multiple of [`TrainerBuilder::save_every`].
    ///
    /// ```no_run
    /// # fn train(mut trainer: tg_runtime::Trainer<'_>) -> Result<(), tg_runtime::Error> {
    /// while trainer.steps_taken() < 1000 {
    ///     let (_name, loss) = &trainer.step()?[0];
    ///     if loss.scalars().all(|loss| loss.as_f64() < 0.01) {
    ///         break;
    ///     }
    /// }
    /// trainer.save()
    /// # }
    /// ```
    pub fn step(&mut self) -> Result<&[(String, Tensor)]> {
        self.call_entry()?;
        if self.is_periodic_save_due() {
            self.save()?;
        }
        Ok(self.call.outputs())
    }

    /// Replaces the checkpoint in the folder of [`TrainerBuilder::save_to`] by the present params and state.
    ///
    /// It fails with [`Error::Diverged`], and leaves the last checkpoint, if a tensor has become NaN or a param infinite.
    pub fn save(&mut self) -> Result<()> {
        if !self.saves {
            return Err(Error::NoSaveFolder);
        }
        self.session.on_leader(|session| match &self.saver {
            Some(saver) => saver.save(session, &self.position, &mut self.notes),
            None => Ok(()),
        })
    }

    /// The steps so far, those before any resumption included.
    pub fn steps_taken(&self) -> u64 {
        self.position.steps
    }

    /// The bytes of an input, for a caller that loads its own data between steps. An input that has batches is
    /// overwritten by the next step.
    pub fn input_mut(&mut self, name: &str) -> Result<&mut [u8]> {
        self.call.input_mut(name)
    }

    /// The session, to fetch a param or to call another entry. Such calls are not counted as steps.
    pub fn session_mut(&mut self) -> &mut Session {
        &mut self.session
    }

    /// The warnings and remarks that neither this nor [`Self::run`] has handed over yet.
    pub fn take_notes(&mut self) -> Vec<Note> {
        let mut notes = std::mem::take(&mut self.notes);
        notes.append(&mut self.session.take_notes());
        notes
    }

    pub(crate) fn session(&self) -> &Session {
        &self.session
    }

    /// The outputs of the last step.
    pub(crate) fn outputs(&self) -> &[(String, Tensor)] {
        self.call.outputs()
    }

    /// Whether each step has a result of its own, as in batch inference: the entry has batches, and changes nothing.
    pub(crate) fn has_independent_steps(&self) -> bool {
        self.batches.count().is_some() && !self.session.plan().changes_storage(self.entry)
    }

    /// The numbers of the next `count` steps, of which there must be at least one.
    pub(crate) fn next_steps(&self, count: u64) -> RangeInclusive<u64> {
        self.position.steps.saturating_add(1)..=self.position.steps.saturating_add(count)
    }

    /// Takes one step of a run, saves if that is due, and reports both. Notes are reported even if either fails.
    fn step_with_events(&mut self, is_last: bool, on_event: &mut dyn FnMut(TrainingEvent<'_>)) -> Result<()> {
        let called = self.call_entry();
        self.report_notes(on_event);
        let time = called?;
        let step = self.position.steps;
        on_event(TrainingEvent::Step { step, time, outputs: self.call.outputs() });

        if self.saves && (is_last || self.is_periodic_save_due()) {
            let saved = self.save();
            self.report_notes(on_event);
            saved?;
            on_event(TrainingEvent::Saved { step });
        }
        Ok(())
    }

    fn is_periodic_save_due(&self) -> bool {
        self.save_every.is_some_and(|interval| self.position.steps.is_multiple_of(interval))
    }

    fn report_notes(&mut self, on_event: &mut dyn FnMut(TrainingEvent<'_>)) {
        for note in self.take_notes() {
            on_event(TrainingEvent::Note(note));
        }
    }

    /// Calls the entry with the next batch, and returns the time of the call. A call that fails is not counted, and
    /// does not use its batch up.
    fn call_entry(&mut self) -> Result<Duration> {
        let step = self.position.steps.saturating_add(1);
        self.batches.load_into(self.position.batch, &mut self.call)?;
        let start = Instant::now();
        if let Err(error) = self.session.run(&mut self.call) {
            if matches!(error, Error::OutOfRange(_))
                && let Some(batch) = self.batches.number(self.position.batch)
            {
                self.notes.push(Note::FailedBatch { step, batch });
            }
            return Err(error);
        }
        let time = start.elapsed();
        self.position.steps = step;
        self.position.batch = self.position.batch.wrapping_add(1);
        if let Some(recorder) = &mut self.recorder {
            recorder.add_step(&self.session, step, start, Seconds(time.as_secs_f64()));
        }
        Ok(time)
    }
}
