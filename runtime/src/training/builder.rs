//! Starts a run, from weights or from a checkpoint.
//!
//! Whatever can be refused cheaply is refused before the weights are read, so starting has two halves: validation, and
//! loading.

use super::Trainer;
use super::batches::Batches;
use super::checkpoint::{Checkpoint, RunPosition, short_sha256};
use super::saver::{CheckpointSaver, SaveFolder};
use crate::embedded::with_optional_inputs;
use crate::error::{Error, Note, Result, ResumeError};
use crate::options::Options;
use crate::session::{Session, entry_number};
use crate::tensors::{Borrowed, Overlay, SharedSource, TensorSource};
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::rc::Rc;
use tg_ir::plan::Plan;

/// The settings of a [`Trainer`].
///
/// This goes on from the checkpoint in `run`, whichever topology wrote it, and saves over it:
///
/// ```no_run
/// use tg_runtime::{TensorFiles, TrainerBuilder, read_plan};
///
/// let plan = read_plan("model.tgp".as_ref())?;
/// let batches = TensorFiles::open(["batches.npz"])?;
/// let mut trainer = TrainerBuilder::new(plan, "train", &batches).resume_from("run").save_to("run").load()?;
/// trainer.run(1000, |_| {})?;
/// # Ok::<(), tg_runtime::Error>(())
/// ```
#[must_use]
pub struct TrainerBuilder<'a> {
    plan: Plan,
    entry: String,
    inputs: &'a dyn TensorSource,
    weights: Option<&'a dyn TensorSource>,
    options: Options,
    resume_from: Option<PathBuf>,
    save_to: Option<PathBuf>,
    save_every: Option<u64>,
    overwrite: bool,
}

impl<'a> TrainerBuilder<'a> {
    /// A run of one of the plan's entries. A tensor of `inputs` that has one more leading dimension than the entry
    /// declares holds a batch for each step, and after the last comes the first again. Any other is the same in all steps.
    pub fn new(plan: Plan, entry: &str, inputs: &'a dyn TensorSource) -> Self {
        Self {
            plan,
            entry: entry.into(),
            inputs,
            weights: None,
            options: Options::default(),
            resume_from: None,
            save_to: None,
            save_every: None,
            overwrite: false,
        }
    }

    /// The first values of the params, and of any state that is not to start at zero.
    ///
    /// Beside a checkpoint they supply only the params that the saved run did not use. If there are none, other values
    /// than the checkpoint's are refused. [`Random`](crate::Random) weights are never mixed with a checkpoint's.
    pub fn weights(mut self, weights: &'a dyn TensorSource) -> Self {
        self.weights = Some(weights);
        self
    }

    /// How the plan is loaded.
    pub fn options(mut self, options: Options) -> Self {
        self.options = options;
        self
    }

    /// Starts from a checkpoint, given its folder or its file. The run goes on with the next batch if the inputs are
    /// those of the saved run, and otherwise starts at their first.
    pub fn resume_from(mut self, checkpoint: impl Into<PathBuf>) -> Self {
        self.resume_from = Some(checkpoint.into());
        self
    }

    /// The folder for `checkpoint.safetensors`. It is made if need be, and locked for as long as the trainer lives.
    pub fn save_to(mut self, folder: impl Into<PathBuf>) -> Self {
        self.save_to = Some(folder.into());
        self
    }

    /// Also saves after each step whose number is a multiple of `steps`, or never if that is 0. It needs [`Self::save_to`].
    pub fn save_every(mut self, steps: u64) -> Self {
        self.save_every = Some(steps).filter(|&steps| steps > 0);
        self
    }

    /// Whether a save may replace a checkpoint that this run did not resume from. By default it may not.
    pub fn overwrite(mut self, overwrite: bool) -> Self {
        self.overwrite = overwrite;
        self
    }

    /// Checks the inputs, the checkpoint and the folder, and then loads the plan.
    ///
    /// Besides the errors of [`Session::load`], it fails with [`Error::Resume`], [`Error::FolderOccupied`] and
    /// [`Error::FolderLocked`]. No checkpoint is changed by then.
    pub fn load(self) -> Result<Trainer<'a>> {
        // A source that makes tensors up has no names. It must not fill the gaps in a checkpoint of trained weights.
        let is_resuming = self.resume_from.is_some();
        let weights = self.weights.filter(|weights| !(is_resuming && weights.names().is_empty()));
        let weights = weights.map(|weights| Rc::new(Borrowed(weights)) as SharedSource<'a>);

        let mut notes = Vec::new();
        let batches = self.open_batches()?;
        let run = self.validate(batches, "", &mut |note| notes.push(note))?;
        let mut trainer = run.load(weights, &mut |note| notes.push(note))?;
        trainer.notes = notes;
        Ok(trainer)
    }

    pub(crate) fn open_batches(&self) -> Result<Batches<'a>> {
        let entry = entry_number(&self.plan, &self.entry)?;
        Batches::open(self.inputs, &self.plan.entries[entry].inputs)
    }

    /// Does all that needs no weights. `caller_settings` is whatever else the processes of a job must have in common.
    pub(crate) fn validate(
        self,
        batches: Batches<'a>,
        caller_settings: &str,
        on_note: &mut dyn FnMut(Note),
    ) -> Result<ValidatedRun<'a>> {
        if self.save_every.is_some() && self.save_to.is_none() {
            return Err(Error::NoSaveFolder);
        }
        let entry = entry_number(&self.plan, &self.entry)?;
        let checkpoint = match &self.resume_from {
            Some(path) => Some(Checkpoint::open(path, &self.plan)?),
            None => None,
        };
        let save_folder = match &self.save_to {
            Some(folder) if self.options.is_leader() => {
                Some(SaveFolder::claim(folder, checkpoint.as_ref(), self.overwrite, on_note)?)
            }
            _ => None,
        };

        let position = self.first_position(entry, &batches, checkpoint.as_ref())?;
        if checkpoint.is_some() {
            on_note(Note::Resumed { steps: position.steps, next_batch: batches.number(position.batch) });
        }
        if let Some(world) = &self.options.world {
            world.check_agreement("plan", short_sha256([&self.plan.to_bytes()[..]]).into())?;
            let settings = (entry, self.save_to.is_some(), self.save_every, &position, caller_settings);
            world.check_agreement("flags, batches and checkpoint", format!("{settings:?}").into())?;
        }
        Ok(ValidatedRun { settings: self, entry, batches, checkpoint: checkpoint.map(Rc::new), save_folder, position })
    }

    /// A run goes on with the next batch only if the batches are those of the saved run, and its entry changes params or
    /// state. The results of any other entry belong to the batches in their order.
    fn first_position(&self, entry: usize, batches: &Batches, checkpoint: Option<&Checkpoint>) -> Result<RunPosition> {
        // The digest takes a pass over all batches, so it is made only for those who compare it.
        let is_compared = self.save_to.is_some() || checkpoint.is_some() || self.options.world.is_some();
        let batches_digest = if is_compared { batches.digest()? } else { String::new() };
        let Some(checkpoint) = checkpoint else {
            return Ok(RunPosition { steps: 0, batches_digest, batch: 0 });
        };
        let saved = checkpoint.position();
        let continues = self.plan.changes_storage(entry) && checkpoint.has_same_batches(batches, &batches_digest)?;
        Ok(RunPosition { steps: saved.steps, batches_digest, batch: if continues { saved.batch } else { 0 } })
    }
}

/// A run that has passed every check that needs no weights, and holds its folder's lock.
pub(crate) struct ValidatedRun<'a> {
    settings: TrainerBuilder<'a>,
    entry: usize,
    batches: Batches<'a>,
    checkpoint: Option<Rc<Checkpoint>>,
    save_folder: Option<SaveFolder>,
    position: RunPosition,
}

impl<'a> ValidatedRun<'a> {
    pub fn plan(&self) -> &Plan {
        &self.settings.plan
    }

    /// Whether the run resumes a checkpoint that has every param of the plan.
    pub fn has_all_params(&self) -> bool {
        self.checkpoint.as_ref().is_some_and(|checkpoint| checkpoint.missing_params(self.plan()).is_empty())
    }

    /// A note if the batches run out within so many `steps`.
    pub fn repetition_note(&self, steps: u64) -> Option<Note> {
        self.batches.repetition_note(self.position.batch, steps)
    }

    pub fn load(mut self, weights: Option<SharedSource<'a>>, on_note: &mut dyn FnMut(Note)) -> Result<Trainer<'a>> {
        let weights = match &self.checkpoint {
            Some(checkpoint) => checkpoint_with_weights(checkpoint, weights, self.plan(), on_note)?,
            None => weights.unwrap_or_else(|| Rc::new(BTreeMap::new())),
        };
        let TrainerBuilder { plan, entry: entry_name, inputs, options, save_to, save_every, .. } = self.settings;
        let weights = with_optional_inputs(&plan, weights, inputs)?;
        let mut session = Session::load(plan, &*weights, &options)?;

        let mut passed_on = BTreeMap::new();
        if let Some(checkpoint) = &self.checkpoint {
            session.restore_compiler_state(&**checkpoint)?;
            let reset = checkpoint.reset_state();
            if !reset.is_empty() {
                on_note(Note::CompilerStateReset(reset));
            }
            passed_on = checkpoint.unused_by(session.plan());
        }
        let saver = self.save_folder.map(|folder| CheckpointSaver::new(folder, Rc::clone(&weights), passed_on));

        let call = session.prepare(&entry_name, &self.batches.read_all_inputs(self.position.batch)?)?;
        for note in session.take_notes().into_iter().chain(self.batches.take_notes()) {
            on_note(note);
        }
        Ok(Trainer {
            session,
            entry: self.entry,
            call,
            batches: self.batches,
            position: self.position,
            saver,
            saves: save_to.is_some(),
            save_every,
            options,
            recorder: None,
            notes: Vec::new(),
        })
    }
}

/// The checkpoint's params and state. Only what it never had is read from `weights`.
fn checkpoint_with_weights<'a>(
    checkpoint: &Rc<Checkpoint>,
    weights: Option<SharedSource<'a>>,
    plan: &Plan,
    on_note: &mut dyn FnMut(Note),
) -> Result<SharedSource<'a>> {
    let missing = checkpoint.missing_params(plan);
    let saved: SharedSource<'a> = checkpoint.clone();
    let Some(weights) = weights else {
        return if missing.is_empty() {
            Ok(saved)
        } else {
            Err(checkpoint.refusal(ResumeError::NeedsWeights(missing)))
        };
    };
    if !missing.is_empty() {
        on_note(Note::FilledFromWeights(missing));
    } else if let Some(name) = checkpoint.first_conflict(plan, &*weights)? {
        return Err(checkpoint.refusal(ResumeError::ConflictingWeights(name)));
    }
    Ok(Rc::new(Overlay { preferred: saved, fallback: weights }))
}
