//! The work of `run` and `bench`: loading a plan, and calling one of its entries step after step.

use super::checkpoint::{Position, Resumed, digest, types};
use super::data::with_optional_inputs;
use super::progress::Progress;
use super::saver::Saver;
use super::stack::Stack;
use super::{CliError, FOLLOWS, OwnWeights, RunArgs, choose_entry, print_notes, remark, report};
use crate::error::quoted;
use crate::profile::{Profile, Recorder};
use crate::session::entry_number;
use crate::tensors::{Batches, Overlay, count_not_finite};
use crate::{Call, Options, OutputFile, Plan, Session, Tensor, TensorSource, World};
use std::collections::BTreeMap;
use std::io::{self, Write};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};
use tg_ir::units::Seconds;

/// A loaded plan with a call ready to run.
struct Job<'a> {
    session: Session,
    entry: usize,
    call: Call,
    batches: Batches<'a>,
    position: Position,
    output: Option<OutputFile>,
    /// The outputs of all steps, if each step has a result of its own.
    stack: Option<Stack>,
    saver: Option<Saver>,
    options: Options,
    recorder: Option<Recorder>,
    /// How long it took to load the plan with its weights.
    loading: Seconds,
}

/// Decides from measured speeds whether another plan would be better.
pub trait Replanner {
    /// Is told of the last few steps, of how many are left, and of how long it takes to move to another plan. If it gives
    /// a plan, it says why.
    fn replan(&mut self, profile: &Profile, remaining: u64, moving: Seconds) -> Option<(Plan, String)>;
}

/// A replanner hears of this many steps at a time.
const WATCHED_STEPS: u64 = 3;

/// Where a run starts whose batches have this digest. It goes on with the next batch only if they are those of the saved run,
/// and its entry `changes_storage`. The results of any other entry belong to the batches in their order.
fn first_position(
    batches: &Batches,
    digest: String,
    resumed: Option<&Resumed>,
    changes_storage: bool,
) -> Result<Position, CliError> {
    let Some(resumed) = resumed else { return Ok(Position { steps: 0, batches: digest, batch: 0 }) };
    let saved = resumed.position();
    let batch = if changes_storage && resumed.had(batches, &digest)? { saved.batch } else { 0 };
    let at = batches.count().map(|count| format!(", with batch {} of {count}", batch % count + 1));
    remark(format_args!("resuming after step {}{}", saved.steps, at.unwrap_or_default()));
    Ok(Position { steps: saved.steps, batches: digest, batch })
}

/// The checkpoint's params and state. Only what it never had is read elsewhere, and nothing of that is made up.
fn resumed_weights(
    plan: &Plan,
    own: OwnWeights,
    args: &RunArgs,
    resumed: &Rc<Resumed>,
) -> Result<Rc<dyn TensorSource>, CliError> {
    let refuse = |cause| CliError::Resume { path: args.resume.clone().unwrap_or_default(), cause };
    let missing: Vec<String> = resumed.missing(plan).iter().map(|port| port.name.clone()).collect();
    if missing.is_empty() && args.data.weights.is_empty() {
        return Ok(resumed.clone());
    }
    let Some(weights) = args.data.real_weights(plan, own)? else {
        return Err(refuse(format!(
            "its run did not use {}, which this entry needs; give --weights",
            quoted(&missing)
        )));
    };
    if !missing.is_empty() {
        remark(format_args!("note: the weights give only what the checkpoint lacks: {}", quoted(&missing)));
    } else if let Some(name) = resumed.contradiction(plan, &*weights)? {
        return Err(refuse(format!(
            "it has all the params, and --weights gives `{name}` another value; leave one out"
        )));
    }
    Ok(Rc::new(Overlay::<Rc<dyn TensorSource>>(resumed.clone(), weights)))
}

impl<'a> Job<'a> {
    /// Whatever can be refused cheaply is refused before the weights are read.
    fn start(
        plan: Plan,
        own: OwnWeights,
        args: &RunArgs,
        inputs: &'a dyn TensorSource,
        world: Option<Arc<World>>,
    ) -> Result<Self, CliError> {
        let (leads, options) =
            (world.as_ref().is_none_or(|world| world.leads()), Options { world, ..args.devices.options() });
        let name = choose_entry(&plan, args.entry.as_deref())?.to_owned();
        let (entry, mut notes) = (entry_number(&plan, &name)?, Vec::new());
        let signature = &plan.entries[entry];
        let output = args
            .output
            .as_ref()
            .filter(|_| leads)
            .map(|path| OutputFile::new(path, signature.outputs.len()))
            .transpose()?;
        let batches = Batches::open(inputs, &signature.inputs, &mut notes)?;
        if let Some(count) = batches.count().filter(|_| args.steps.is_none()) {
            return Err(CliError::Batches(count));
        }
        let resumed = args.resume.as_ref().map(|path| Resumed::open(path, &plan).map(Rc::new)).transpose()?;
        let save = args.save.as_deref().filter(|_| leads);
        let mut saver = save.map(|folder| Saver::new(folder, resumed.as_deref(), args.overwrite)).transpose()?;
        // The digest takes a pass over all batches, so it is made only for those who compare it.
        let is_compared = args.save.is_some() || resumed.is_some() || options.world.is_some();
        let batches_digest = if is_compared { batches.digest()? } else { String::new() };
        let position = first_position(&batches, batches_digest, resumed.as_deref(), plan.changes_storage(entry))?;
        if let Some(world) = &options.world {
            world.agree("plan", digest([&plan.to_bytes()[..]]).into())?;
            let RunArgs { steps, save, save_every, profile, trace, data, .. } = args;
            let course =
                (entry, steps, save.is_some(), save_every, profile.is_some() || trace.is_some(), data.seed, &position);
            world.agree("flags, batches and checkpoint", format!("{course:?}").into())?;
        }
        if let Some((count, steps)) =
            batches.count().zip(args.steps).filter(|(count, steps)| *steps > count - position.batch % count)
        {
            remark(format_args!("note: the {count} batches run out within {steps} steps, and then start again"));
        }
        let start = Instant::now();
        let weights = match &resumed {
            Some(resumed) => with_optional_inputs(&plan, resumed_weights(&plan, own, args, resumed)?, inputs)?,
            None => args.data.weights(&plan, own, inputs)?,
        };
        let mut session = Session::load(plan, &*weights, &options)?;
        if let Some(resumed) = &resumed {
            session.restore(&**resumed)?;
            if !resumed.reset().is_empty() {
                let names = quoted(&resumed.reset());
                remark(format_args!("note: the layouts are new, so the compiler's state starts at zero: {names}"));
            }
        }
        if let Some(saver) = &mut saver {
            saver.read_from(weights, resumed.as_deref(), session.plan());
        }
        let call = session.prepare(&name, &batches.get(position.batch)?)?;
        print_notes(&mut session);
        notes.iter().for_each(remark);
        let recorder = (args.profile.is_some() || args.trace.is_some()).then(|| Recorder::new(&mut session, entry));
        let loading = Seconds(start.elapsed().as_secs_f64());
        Ok(Self { session, entry, call, batches, position, output, stack: None, saver, options, recorder, loading })
    }

    /// Calls the entry with the next batch, and gives the time of the call.
    fn step(&mut self) -> Result<Seconds, CliError> {
        self.batches.load(self.position.batch, &mut self.call)?;
        let start = Instant::now();
        self.session.run(&mut self.call).inspect_err(|error| {
            if let (crate::Error::OutOfRange(_), Some(count)) = (error, self.batches.count()) {
                let (step, batch) = (self.position.steps.saturating_add(1), self.position.batch % count + 1);
                remark(format_args!("step {step} fails, on batch {batch} of {count}"));
            }
        })?;
        let time = Seconds(start.elapsed().as_secs_f64());
        self.position.steps = self.position.steps.saturating_add(1);
        self.position.batch = self.position.batch.wrapping_add(1);
        self.stack.iter_mut().for_each(|stack| stack.push(self.call.outputs()));
        self.recorder.iter_mut().for_each(|recorder| recorder.note(&self.session, self.position.steps, start, time));
        Ok(time)
    }

    /// Keeps the outputs of all `steps`, if they are separate results: the entry has batches, and changes nothing.
    fn keep_all_outputs(&mut self, steps: u64) -> Result<(), CliError> {
        let plan = self.session.plan();
        if self.batches.count().is_none() || plan.changes_storage(self.entry) {
            return Ok(());
        }
        if self.output.is_some() {
            self.stack = Some(Stack::new(&plan.entries[self.entry].outputs, steps)?);
        } else if steps > 1 {
            remark("note: the summary is of the last batch; -o writes the outputs of all");
        }
        Ok(())
    }

    /// Whether a call that failed its range check was refused for its state, and changed nothing.
    fn can_stop_early(&self) -> bool {
        self.batches.count().is_none() && self.options.world.is_none() && !self.session.is_spoilt
    }

    fn outputs(&self) -> &[(String, Tensor)] {
        self.stack.as_ref().map_or(self.call.outputs(), |stack| &stack.outputs)
    }

    fn save(&mut self) -> Result<(), CliError> {
        let (saver, position) = (&self.saver, &self.position);
        self.session.lead(|session| saver.iter().try_for_each(|saver| saver.save(session, position)))?;
        remark(format_args!("saved step {}", position.steps));
        Ok(())
    }

    /// Moves params and state to another plan, by way of the host. The old plan's memory is freed first.
    fn moved(mut self, plan: Plan) -> Result<Self, CliError> {
        let names = types(self.session.plan()).into_keys().filter(|name| !crate::session::is_compilers(name));
        let stored = names.map(|name| Ok((name.clone(), self.session.stored_under(&name)?)));
        let stored: BTreeMap<String, Tensor> = stored.collect::<Result<_, CliError>>()?;
        drop(self.session);
        let mut session = Session::load(plan, &stored, &self.options)?;
        let recorder = Some(Recorder::new(&mut session, self.entry));
        Ok(Self { session, recorder, ..self })
    }

    /// Writes the files, and what `report` makes of the job to standard output.
    fn finish(&mut self, args: &RunArgs, report: impl FnOnce(&Self) -> String) -> Result<(), CliError> {
        self.session.gather_counts()?;
        let recorder = self.recorder.as_ref().filter(|_| args.profile.is_some() || args.trace.is_some());
        let profile =
            recorder.map(|recorder| recorder.profile(&self.session, self.options.world.as_deref())).transpose()?;
        if FOLLOWS.load(Ordering::Relaxed) {
            return Ok(());
        }
        for (name, tensor) in self.outputs() {
            let count = count_not_finite(tensor);
            if count > 0 {
                let all = tensor.ty.elements();
                remark(format_args!("warning: the output `{name}` is not finite in {count} of its {all} elements"));
            }
        }
        self.output.iter().try_for_each(|file| file.write(self.outputs()))?;
        profile.as_ref().zip(args.profile.as_ref()).map_or(Ok(()), |(profile, path)| profile.write(path))?;
        profile.as_ref().zip(args.trace.as_ref()).map_or(Ok(()), |(profile, path)| profile.write_trace(path))?;
        let mut stdout = io::stdout().lock();
        stdout.write_all(report(self).as_bytes()).and_then(|()| stdout.flush()).map_err(CliError::Stdout)
    }
}

/// Starts a job and has `work` do it. If this is one of several processes, a failure ends them all.
fn with_job(
    plan: Plan,
    own: OwnWeights,
    args: &RunArgs,
    work: impl FnOnce(Job<'_>) -> Result<(), CliError>,
) -> Result<(), CliError> {
    let world = World::join(args.timeout)?.map(Arc::new);
    FOLLOWS.store(world.as_ref().is_some_and(|world| !world.leads()), Ordering::Relaxed);
    let inputs = choose_entry(&plan, args.entry.as_deref()).and_then(|entry| args.data.inputs(&plan, entry));
    let outcome = inputs.and_then(|inputs| work(Job::start(plan, own, args, &*inputs, world.clone())?));
    match (world, outcome) {
        (None, outcome) => outcome,
        (Some(world), Ok(())) => Ok(Arc::into_inner(world).map_or(Ok(()), World::leave)?),
        (Some(world), Err(error)) => {
            _ = io::stderr().write_all(format!("error: on rank {}: {error}\n", world.process).as_bytes());
            world.abort(error.exit_status())
        }
    }
}

/// Calls an entry and writes its outputs, or prints a summary of them if there is no file to write.
pub fn run(
    plan: Plan,
    own: OwnWeights,
    args: &RunArgs,
    mut replanner: Option<&mut dyn Replanner>,
) -> Result<(), CliError> {
    with_job(plan, own, args, |mut job| {
        if replanner.is_some() && job.options.world.is_some() {
            return Err(CliError::Usage(
                "--rebalance needs all devices in one process; use --profile, and compile again".into(),
            ));
        } else if replanner.is_some() {
            job.recorder = Some(Recorder::new(&mut job.session, job.entry));
        }
        job.keep_all_outputs(args.steps.unwrap_or(1))?;
        let before = job.position.steps;
        let (first, last) = (before.saturating_add(1), before.saturating_add(args.steps.unwrap_or(1)));
        let (mut progress, mut is_cold) = (Progress::new(first..=last, args.json), true);
        for step in first..=last {
            let time = job.step()?;
            progress.note(step, time, job.call.outputs());
            if args.save.is_some() && (step == last || args.save_every.is_some_and(|every| step.is_multiple_of(every)))
            {
                job.save()?;
            }
            let Some(recorder) = job.recorder.as_mut().filter(|_| step < last) else { continue };
            // A plan's first step touches fresh pages, so it is recorded only if it is the only one.
            if std::mem::take(&mut is_cold) {
                recorder.clear();
            } else if let Some(replanner) = replanner.as_mut().filter(|_| recorder.steps() == WATCHED_STEPS) {
                let profile = recorder.profile(&job.session, None)?;
                recorder.clear();
                if let Some((plan, reason)) = replanner.replan(&profile, last - step, job.loading * 2.0) {
                    remark(format_args!("rebalancing after step {step}: {reason}"));
                    (job, is_cold) = (job.moved(plan)?, true);
                }
            }
        }
        job.finish(args, |job| match (progress.log, &job.output) {
            (Some(log), _) => report::outputs_json(&job.session, job.entry, job.outputs(), log),
            (None, None) => report::outputs(job.call.outputs()),
            (None, Some(_)) => String::new(),
        })
    })
}

/// Times calls of an entry, with the passing of inputs and outputs.
pub fn bench(plan: Plan, own: OwnWeights, args: &RunArgs) -> Result<(), CliError> {
    // The first call touches fresh pages, and on GPUs the second builds graphs.
    const WARM_UP_CALLS: usize = 2;
    const CALLS: std::ops::RangeInclusive<u64> = 5..=100_000;
    const DURATION: Duration = Duration::from_secs(2);
    if args.save.is_some() {
        return Err(CliError::Usage("--save is for `run`: a benchmark takes as many steps as it needs".into()));
    }
    with_job(plan, own, args, |mut job| {
        (0..WARM_UP_CALLS).try_for_each(|_| job.step().map(drop))?;
        job.recorder.iter_mut().for_each(Recorder::clear);
        let (start, mut times) = (Instant::now(), Vec::new());
        let by_the_clock = |calls| calls < *CALLS.start() || (calls < *CALLS.end() && start.elapsed() < DURATION);
        for calls in 0.. {
            let goes_on = vec![args.steps.map_or_else(|| by_the_clock(calls), |steps| calls < steps).into()];
            // The leader's clock decides.
            if job.options.world.as_ref().map_or(Ok(goes_on.clone()), |world| world.broadcast(goes_on))? == [0] {
                break;
            }
            match job.step() {
                Ok(time) => times.push(time),
                // Calls that the user did not count may use up what the state has room for, as decoding fills a cache.
                Err(CliError::Runtime(error @ crate::Error::OutOfRange(_)))
                    if args.steps.is_none() && !times.is_empty() && job.can_stop_early() =>
                {
                    remark(format_args!("note: {} calls were timed, since the next fails at {error}", times.len()));
                    break;
                }
                Err(error) => return Err(error),
            }
        }
        job.finish(args, |job| report::times(&job.session, job.entry, times, args.json))
    })
}
