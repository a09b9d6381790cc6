//! `run` and `bench`: turns their flags into a [`Trainer`], and prints and writes what it gives.

use super::args::RunArgs;
use super::data::BundledWeights;
use super::progress::ProgressPrinter;
use super::{CliError, choose_entry, is_silenced, remark, report, silence_remarks};
use crate::hosts::World;
use crate::options::Options;
use crate::session::entry_number;
use crate::tensors::{OutputFile, OutputStack, SharedSource, TensorSource, count_not_finite};
use crate::training::{Replanner, Trainer, TrainerBuilder, TrainingEvent, ValidatedRun};
use std::io::{self, Write};
use std::sync::Arc;
use std::time::Instant;
use tg_ir::plan::Plan;
use tg_ir::tensor::Tensor;
use tg_ir::units::Seconds;

/// A trainer that is ready for its first step, and what a command needs to know beside it.
struct LoadedRun<'a> {
    trainer: Trainer<'a>,
    entry: usize,
    /// Of several processes, only the leader has one.
    output_file: Option<OutputFile>,
    is_multi_process: bool,
    /// How long it took to load the plan with its weights.
    load_time: Seconds,
}

/// Calls an entry and writes its outputs, or prints a summary of them if there is no file to write.
pub fn run(
    plan: Plan,
    bundled: BundledWeights,
    args: &RunArgs,
    replanner: Option<&mut dyn Replanner>,
) -> Result<(), CliError> {
    with_loaded_run(plan, bundled, args, |loaded| run_steps(loaded, args, replanner))
}

/// Times calls of an entry, with the passing of inputs and outputs.
pub fn bench(plan: Plan, bundled: BundledWeights, args: &RunArgs) -> Result<(), CliError> {
    if args.save.is_some() {
        return Err(CliError::Usage("--save is for `run`: a benchmark takes as many steps as it needs".into()));
    }
    with_loaded_run(plan, bundled, args, |loaded| time_calls(loaded, args))
}

fn run_steps(loaded: LoadedRun<'_>, args: &RunArgs, replanner: Option<&mut dyn Replanner>) -> Result<(), CliError> {
    let LoadedRun { mut trainer, entry, output_file, is_multi_process, load_time } = loaded;
    if replanner.is_some() {
        if is_multi_process {
            let message = "--rebalance needs all devices in one process; use --profile, and compile again";
            return Err(CliError::Usage(message.into()));
        }
        trainer.start_profiling();
    }

    let steps = args.steps.unwrap_or(1);
    let mut stack = None;
    if trainer.has_independent_steps() {
        if output_file.is_some() {
            stack = Some(OutputStack::new(&trainer.session().plan().entries[entry].outputs, steps)?);
        } else if steps > 1 {
            remark("note: the summary is of the last batch; -o writes the outputs of all");
        }
    }

    let mut progress = ProgressPrinter::new(trainer.next_steps(steps), args.json);
    let mut trainer = trainer.run_measured(steps, replanner, load_time, &mut |event| match event {
        TrainingEvent::Step { step, time, outputs } => {
            if let Some(stack) = &mut stack {
                stack.push(outputs);
            }
            progress.print_step(step, Seconds(time.as_secs_f64()), outputs);
        }
        TrainingEvent::Saved { step } => remark(format_args!("saved step {step}")),
        TrainingEvent::Note(note) => remark(note),
    })?;

    trainer.session_mut().gather_sent_bytes()?;
    let outputs = stack.as_ref().map_or(trainer.outputs(), OutputStack::outputs);
    write_results(&trainer, outputs, output_file.as_ref(), args, || match (progress.into_log(), &output_file) {
        (Some(log), _) => report::outputs_json(trainer.session(), entry, outputs, log),
        (None, None) => report::outputs_summary(trainer.outputs()),
        (None, Some(_)) => String::new(),
    })
}

fn time_calls(loaded: LoadedRun<'_>, args: &RunArgs) -> Result<(), CliError> {
    let LoadedRun { mut trainer, entry, output_file, .. } = loaded;
    let timed = trainer.benchmark(args.steps);
    // A note may name the batch on which the benchmark failed.
    trainer.take_notes().iter().for_each(remark);
    let timed = timed?;
    if let Some(error) = &timed.stopped_by {
        remark(format_args!("note: {} calls were timed, since the next fails at {error}", timed.times.len()));
    }
    trainer.session_mut().gather_sent_bytes()?;
    write_results(&trainer, trainer.outputs(), output_file.as_ref(), args, || {
        report::call_times(trainer.session(), entry, timed.times, args.json)
    })
}

/// Loads the plan and hands it to `command`. If this is one of several processes, a failure ends them all.
fn with_loaded_run(
    plan: Plan,
    bundled: BundledWeights,
    args: &RunArgs,
    command: impl FnOnce(LoadedRun<'_>) -> Result<(), CliError>,
) -> Result<(), CliError> {
    let world = World::join(args.timeout)?.map(Arc::new);
    silence_remarks(world.as_ref().is_some_and(|world| !world.is_leader()));
    let inputs = choose_entry(&plan, args.entry.as_deref()).and_then(|entry| args.data.inputs(&plan, entry));
    let result = inputs.and_then(|inputs| command(load(plan, bundled, args, &*inputs, world.clone())?));

    let Some(world) = world else { return result };
    if let Err(error) = result {
        // One write, so that the messages of several ranks do not mix.
        _ = io::stderr().write_all(format!("error: on rank {}: {error}\n", world.process).as_bytes());
        world.abort(error.exit_status());
    }
    Ok(Arc::into_inner(world).map_or(Ok(()), World::leave)?)
}

/// Whatever can be refused cheaply is refused before the weights are read.
fn load<'a>(
    plan: Plan,
    bundled: BundledWeights,
    args: &RunArgs,
    inputs: &'a dyn TensorSource,
    world: Option<Arc<World>>,
) -> Result<LoadedRun<'a>, CliError> {
    let is_multi_process = world.is_some();
    let options = Options { world, ..args.devices.options() };
    let entry_name = choose_entry(&plan, args.entry.as_deref())?.to_owned();
    let entry = entry_number(&plan, &entry_name)?;
    let output_file = match &args.output {
        Some(path) if options.is_leader() => Some(OutputFile::new(path, plan.entries[entry].outputs.len())?),
        _ => None,
    };

    let builder = with_checkpoint_flags(TrainerBuilder::new(plan, &entry_name, inputs).options(options), args);
    let batches = builder.open_batches()?;
    if let (Some(count), None) = (batches.count(), args.steps) {
        return Err(CliError::Batches(count));
    }
    let shared_flags = format!("{:?}", (args.steps, args.wants_profile(), args.data.seed));
    let validated = builder.validate(batches, &shared_flags, &mut remark)?;
    if let Some(note) = args.steps.and_then(|steps| validated.repetition_note(steps)) {
        remark(note);
    }

    let start = Instant::now();
    let weights = open_weights(&validated, bundled, args)?;
    let mut trainer = validated.load(weights, &mut remark)?;
    if args.wants_profile() {
        trainer.start_profiling();
    }
    let load_time = Seconds(start.elapsed().as_secs_f64());
    Ok(LoadedRun { trainer, entry, output_file, is_multi_process, load_time })
}

fn with_checkpoint_flags<'a>(mut builder: TrainerBuilder<'a>, args: &RunArgs) -> TrainerBuilder<'a> {
    if let Some(checkpoint) = &args.resume {
        builder = builder.resume_from(checkpoint);
    }
    if let Some(folder) = &args.save {
        builder = builder.save_to(folder).save_every(args.save_every.unwrap_or(0)).overwrite(args.overwrite);
    }
    builder
}

fn open_weights(
    run: &ValidatedRun<'_>,
    bundled: BundledWeights,
    args: &RunArgs,
) -> Result<Option<SharedSource<'static>>, CliError> {
    if args.resume.is_none() {
        return args.data.real_or_random_weights(run.plan(), bundled).map(Some);
    }
    // Training has changed the weights that came with the model, so they would only conflict with the checkpoint's.
    if run.has_all_params() && args.data.weights.is_empty() {
        return Ok(None);
    }
    // Beside a checkpoint, `--random` makes up no weights.
    args.data.real_weights(run.plan(), bundled)
}

/// Writes the files that the flags ask for, and then the `report` to standard output.
fn write_results(
    trainer: &Trainer<'_>,
    outputs: &[(String, Tensor)],
    output_file: Option<&OutputFile>,
    args: &RunArgs,
    report: impl FnOnce() -> String,
) -> Result<(), CliError> {
    // Every process contributes to the profile, though only the leader writes it.
    let profile = if args.wants_profile() { trainer.profile()? } else { None };
    if is_silenced() {
        return Ok(());
    }
    for (name, tensor) in outputs {
        let count = count_not_finite(tensor);
        if count > 0 {
            let all = tensor.ty.elements();
            remark(format_args!("warning: the output `{name}` is not finite in {count} of its {all} elements"));
        }
    }
    if let Some(file) = output_file {
        file.write(outputs)?;
    }
    if let (Some(profile), Some(path)) = (&profile, &args.profile) {
        profile.write(path)?;
    }
    if let (Some(profile), Some(path)) = (&profile, &args.trace) {
        profile.write_trace(path)?;
    }
    let mut stdout = io::stdout().lock();
    stdout.write_all(report().as_bytes()).and_then(|()| stdout.flush()).map_err(CliError::Stdout)
}
