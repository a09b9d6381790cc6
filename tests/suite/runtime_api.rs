//! Training through the runtime's Rust API, with no command line.

use crate::harness::{plan, source, spread};
use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use tempfile::TempDir;
use tg::Model;
use tg::runtime::{
    DType, Error, Note, OutputFile, Plan, Random, ResumeError, Role, Scalar, Tensor, TensorFiles, TensorType, Trainer,
    TrainerBuilder, TrainingEvent,
};
use tg::verify::ReferenceInterpreter;

type Tensors = BTreeMap<String, Tensor>;

/// Each step adds its batch to `w`, and gives the sum of `w`.
const ACCUMULATE: &str = "param w: f32[2]; entry train(x: f32[2]) { w = w + x; output total = sum(w); }";

/// Least squares, by gradient descent with momentum.
const REGRESSION: &str = "param w: f32[8, 4]; state velocity: f32[8, 4];
entry train(x: f32[12, 8], y: f32[12, 4]) {
    let error = x @ w - y;
    let loss = sum(error * error) / 48;
    velocity = 0.9 * velocity + grad(loss, w);
    w = w - 0.1 * velocity;
    output loss = loss;
}";

fn compile(model: &Model, devices: usize) -> Plan {
    plan(model, &format!("cpu:{devices}"), &spread()).compile().unwrap()
}

fn floats(shape: &[u64], values: impl IntoIterator<Item = f64>) -> Tensor {
    Tensor::from_scalars(TensorType::new(DType::F32, shape), values.into_iter().map(Scalar::Float))
}

fn named(name: &str, tensor: Tensor) -> Tensors {
    Tensors::from([(name.into(), tensor)])
}

fn values(tensor: &Tensor) -> Vec<f64> {
    tensor.scalars().map(Scalar::as_f64).collect()
}

fn first_output(outputs: &[(String, Tensor)]) -> f64 {
    let (_, tensor) = &outputs[0];
    values(tensor)[0]
}

fn saved_values(folder: &Path, name: &str) -> Vec<f64> {
    let files = TensorFiles::open([folder.join("checkpoint.safetensors")]).unwrap();
    values(&files.as_stored(Role::Weights, name).unwrap())
}

/// A line for each event of a run.
fn transcript(trainer: &mut Trainer, steps: u64) -> Vec<String> {
    let mut lines = Vec::new();
    let result = trainer.run(steps, |event| match event {
        TrainingEvent::Step { step, outputs, .. } => lines.push(format!("step {step}: {}", first_output(outputs))),
        TrainingEvent::Saved { step, .. } => lines.push(format!("saved {step}")),
        TrainingEvent::Note(note) => lines.push(note.to_string()),
        _ => {}
    });
    result.unwrap();
    lines
}

fn refusal(builder: TrainerBuilder) -> Error {
    builder.load().err().expect("it is refused")
}

fn resume_refusal(builder: TrainerBuilder) -> ResumeError {
    match refusal(builder) {
        Error::Resume { cause, .. } => cause,
        other => panic!("{other}"),
    }
}

/// [`ACCUMULATE`] from `w = [100, 200]`, on three batches whose sums are 3, 7 and 11.
struct Accumulation {
    plan: Plan,
    weights: Tensors,
    batches: Tensors,
    folder: TempDir,
}

impl Accumulation {
    fn new() -> Self {
        Self {
            plan: compile(&source(ACCUMULATE), 1),
            weights: named("w", floats(&[2], [100.0, 200.0])),
            batches: named("x", floats(&[3, 2], (1..).map(f64::from))),
            folder: TempDir::new().unwrap(),
        }
    }

    /// With the checkpoint of two steps in its folder, in which `w` is `[104, 206]`.
    fn after_two_steps() -> Self {
        let run = Self::new();
        run.starting().save_to(run.path()).load().unwrap().run(2, |_| {}).unwrap();
        run
    }

    fn path(&self) -> &Path {
        self.folder.path()
    }

    fn builder(&self) -> TrainerBuilder<'_> {
        TrainerBuilder::new(self.plan.clone(), "train", &self.batches)
    }

    fn starting(&self) -> TrainerBuilder<'_> {
        self.builder().weights(&self.weights)
    }

    fn resuming(&self) -> TrainerBuilder<'_> {
        self.builder().resume_from(self.path())
    }
}

#[test]
fn training_resumed_on_another_topology_agrees_with_an_unbroken_run_and_the_interpreter() {
    const BATCHES: u64 = 4;
    const STEPS: u64 = 7;
    const STEPS_BEFORE_SAVE: u64 = 3;
    fn wave(shape: &[u64], first: u64) -> Tensor {
        floats(shape, (first..).map(|position| (position as f64 * 0.7).sin()))
    }

    let model = source(REGRESSION);
    let weights = named("w", wave(&[8, 4], 5));
    let batches = Tensors::from([("x".into(), wave(&[BATCHES, 12, 8], 0)), ("y".into(), wave(&[BATCHES, 12, 4], 0))]);
    let on_devices = |devices| TrainerBuilder::new(compile(&model, devices), "train", &batches);
    let folder = TempDir::new().unwrap();

    let mut unbroken = on_devices(2).weights(&weights).load().unwrap();
    let mut broken = on_devices(2).weights(&weights).save_to(folder.path()).load().unwrap();
    let mut reference = ReferenceInterpreter::new(&model, unbroken.session_mut().plan(), &weights, None).unwrap();
    for step in 0..STEPS {
        if step == STEPS_BEFORE_SAVE {
            broken.save().unwrap();
            broken = on_devices(3).resume_from(folder.path()).load().unwrap();
        }
        let batch = step % BATCHES;
        let inputs = [wave(&[12, 8], batch * 12 * 8), wave(&[12, 4], batch * 12 * 4)];
        let expected = reference.call(0, &inputs).unwrap();
        assert_eq!(Vec::from_iter(expected.iter().map(|tensor| tensor.name.as_str())), ["loss", "w", "velocity"]);
        for trainer in [&mut unbroken, &mut broken] {
            let (_, loss) = trainer.step().unwrap()[0].clone();
            let w = trainer.session_mut().stored("w").unwrap();
            let velocity = trainer.session_mut().stored("velocity").unwrap();
            for (expected, found) in expected.iter().zip([loss, w, velocity]) {
                let comparison = expected.clone().compare(&found);
                assert!(comparison.is_ok(), "step {step}: {comparison}");
            }
        }
    }
    assert_eq!(broken.steps_taken(), STEPS);
    assert_eq!(broken.session_mut().sent_bytes().len(), 3);
}

#[test]
fn a_run_reports_its_steps_and_saves_at_the_interval_and_at_its_end() {
    let run = Accumulation::new();
    let mut trainer = run.starting().save_to(run.path()).save_every(2).load().unwrap();
    let expected = [
        "note: the 3 batches run out within 5 steps, and then start again",
        "step 1: 303",
        "step 2: 310",
        "saved 2",
        "step 3: 321",
        "step 4: 324",
        "saved 4",
        "step 5: 331",
        "saved 5",
    ];
    assert_eq!(transcript(&mut trainer, 5), expected);
    assert_eq!(saved_values(run.path(), "w"), [113.0, 218.0]);
    assert!(transcript(&mut trainer, 0).is_empty());
}

#[test]
fn single_steps_take_the_callers_data_and_save_at_the_interval() {
    let run = Accumulation::new();
    let inputs = named("x", floats(&[2], [0.0, 0.0]));
    let builder = TrainerBuilder::new(run.plan.clone(), "train", &inputs).weights(&run.weights);
    let mut trainer = builder.save_to(run.path()).save_every(2).load().unwrap();
    for (x, total) in [(1.0, 302.0), (10.0, 322.0), (100.0, 522.0)] {
        trainer.input_mut("x").unwrap().copy_from_slice(&floats(&[2], [x, x]).bytes);
        assert_eq!(first_output(trainer.step().unwrap()), total);
    }
    drop(trainer);
    assert_eq!(saved_values(run.path(), "w"), [111.0, 211.0]);
}

#[test]
fn a_resumed_run_goes_on_with_the_same_batches_and_starts_other_ones() {
    let run = Accumulation::after_two_steps();
    let mut same = run.resuming().load().unwrap();
    assert_eq!(transcript(&mut same, 1), ["resuming after step 2, with batch 3 of 3", "step 3: 321"]);

    let other_batches = named("x", floats(&[3, 2], (10..).map(f64::from)));
    let builder = TrainerBuilder::new(run.plan.clone(), "train", &other_batches);
    let mut other = builder.resume_from(run.path()).load().unwrap();
    let notes = other.take_notes();
    assert!(matches!(notes[..], [Note::Resumed { steps: 2, next_batch: Some(batch), .. }] if batch.number == 1));
    assert_eq!(transcript(&mut other, 1), ["step 3: 331"]);
}

#[test]
fn only_a_resumed_checkpoint_is_replaced_unasked() {
    let run = Accumulation::after_two_steps();
    assert!(matches!(refusal(run.starting().save_to(run.path())), Error::FolderOccupied(_)));
    assert_eq!(saved_values(run.path(), "w"), [104.0, 206.0]);

    run.resuming().save_to(run.path()).load().unwrap().run(1, |_| {}).unwrap();
    assert_eq!(saved_values(run.path(), "w"), [109.0, 212.0]);
    run.starting().save_to(run.path()).overwrite(true).load().unwrap().run(1, |_| {}).unwrap();
    assert_eq!(saved_values(run.path(), "w"), [101.0, 202.0]);
}

#[test]
fn a_folder_is_locked_for_as_long_as_its_trainer_lives() {
    let run = Accumulation::new();
    let first = run.starting().save_to(run.path()).load().unwrap();
    assert!(matches!(refusal(run.starting().save_to(run.path()).overwrite(true)), Error::FolderLocked(_)));
    drop(first);
    assert_eq!(fs::read_dir(run.path()).unwrap().count(), 0);
    run.starting().save_to(run.path()).load().unwrap();
}

#[test]
fn saving_needs_a_folder() {
    let run = Accumulation::new();
    assert!(matches!(refusal(run.starting().save_every(10)), Error::NoSaveFolder));
    assert!(matches!(run.starting().load().unwrap().save(), Err(Error::NoSaveFolder)));
}

#[test]
fn a_run_that_diverges_keeps_its_last_checkpoint() {
    let mut run = Accumulation::new();
    run.batches = named("x", floats(&[2, 2], [1.0, 2.0, f64::NAN, 4.0]));
    let mut trainer = run.starting().save_to(run.path()).save_every(1).load().unwrap();
    let error = trainer.run(2, |_| {}).unwrap_err();
    assert!(matches!(error, Error::Diverged { step: 2, value: "NaN", is_kept: true, .. }), "{error}");
    assert_eq!(saved_values(run.path(), "w"), [101.0, 202.0]);
}

#[test]
fn a_step_that_fails_names_its_batch_and_is_not_counted() {
    let model = source("param w: f32[2]; entry train(i: i32[]) { w = w + w[i]; output total = sum(w); }");
    let indices = Tensor::from_scalars(TensorType::new(DType::I32, [2]), [0, 2].map(Scalar::Int));
    let batches = named("i", indices);
    let run = Accumulation::new();
    let builder = TrainerBuilder::new(compile(&model, 1), "train", &batches).weights(&run.weights);
    let mut trainer = builder.save_to(run.path()).load().unwrap();
    let mut notes = Vec::new();
    let result = trainer.run(2, |event| {
        if let TrainingEvent::Note(note) = event {
            notes.push(note.to_string());
        }
    });
    assert!(matches!(result, Err(Error::OutOfRange(_))));
    assert_eq!(notes, ["step 2 fails, on batch 2 of 2"]);
    assert_eq!(trainer.steps_taken(), 1);
    assert!(!run.path().join("checkpoint.safetensors").exists());
}

#[test]
fn what_is_no_checkpoint_of_this_model_is_refused() {
    let empty = Accumulation::new();
    assert!(matches!(resume_refusal(empty.resuming()), ResumeError::NotFound(_)));

    let plain_weights = empty.path().join("weights.safetensors");
    OutputFile::new(&plain_weights, 1).unwrap().write(&Vec::from_iter(empty.weights.clone())).unwrap();
    assert_eq!(resume_refusal(empty.builder().resume_from(plain_weights)), ResumeError::NotACheckpoint);

    let mut run = Accumulation::after_two_steps();
    run.plan = compile(&source("param w: f32[3]; entry train(x: f32[2]) { w = w + sum(x); output w = w; }"), 1);
    let difference = "`w` is f32[2] there and f32[3] here";
    assert_eq!(resume_refusal(run.resuming()), ResumeError::OtherModel(difference.into()));
}

#[test]
fn weights_beside_a_checkpoint_only_fill_its_gaps() {
    let mut run = Accumulation::new();
    run.plan = compile(&source(&format!("param bias: f32[]; {ACCUMULATE}")), 1);
    run.starting().save_to(run.path()).load().unwrap().run(2, |_| {}).unwrap();
    assert_eq!(resume_refusal(run.resuming().weights(&run.weights)), ResumeError::ConflictingWeights("w".into()));

    let biased = ACCUMULATE.replace("sum(w)", "sum(w) + bias");
    run.plan = compile(&source(&format!("param bias: f32[]; {biased}")), 1);
    let needs_bias = ResumeError::NeedsWeights(vec!["bias".into()]);
    assert_eq!(resume_refusal(run.resuming()), needs_bias);
    assert_eq!(resume_refusal(run.resuming().weights(&Random::weights(0))), needs_bias);

    run.weights.insert("bias".into(), floats(&[], [0.5]));
    let mut trainer = run.resuming().weights(&run.weights).load().unwrap();
    assert!(trainer.take_notes().contains(&Note::FilledFromWeights(vec!["bias".into()])));
    assert_eq!(first_output(trainer.step().unwrap()), 321.5);
}
