//! Builds the bundle: compiles its plans, computes their expected results, and copies in the rest.

use clap::Parser;
use std::fs;
use std::path::{Path, PathBuf};
use tg::verify::ReferenceInterpreter;
use tg::{Model, ModelOptions, SearchOptions, Topology};
use tg_gpu_check::{Case, Error, Params, SEED, Tolerance, plan_file, sample};
use tg_ir::module::StorageKind;
use tg_runtime::{OutputFile, Plan, Random, Role, Session, Tensor, TensorSource};

/// Builds the bundle of `make gpu-check`
#[derive(Parser)]
struct Command {
    /// The folder to make, which must not exist
    bundle: PathBuf,
    /// The programs to put in it, `gpu-check` among them
    #[arg(required = true)]
    binaries: Vec<PathBuf>,
    /// Only the newest GPU's plans, and only those that an emulator can run
    #[arg(long)]
    small: bool,
}

const PRESETS: [(u32, &str); 3] = [(70, "dgx1-v100"), (80, "dgx-a100"), (90, "dgx-h100")];

/// The source files are relative to the repository's root.
struct Recipe {
    name: String,
    source: &'static str,
    defines: String,
    devices: usize,
    large: bool,
    dtype: &'static str,
}

fn recipes() -> Vec<Recipe> {
    const MLP: (&str, &str) = ("examples/mlp.tg", "B=4 D=64");
    const GPT2: (&str, &str) = ("examples/gpt2.tg", "S=16 LAYERS=2 D=32 HEADS=4 VOCAB=101 POSITIONS=16");
    const LLAMA: (&str, &str) = ("examples/llama.tg", "S=12 LAYERS=1 D=48 HEADS=6 KV_HEADS=2 FFN=80 VOCAB=90");
    let mut recipes = Vec::new();
    let mut add =
        |name: &str, (source, sizes): (&'static str, &str), dtypes: &[&'static str], devices: usize, large| {
            recipes.extend(dtypes.iter().map(|dtype| {
                let (name, defines) = (format!("{name}-{dtype}-x{devices}"), format!("{sizes} T={dtype}"));
                Recipe { name, source, defines, devices, large, dtype }
            }));
        };
    add("kernels", ("tests/gpu-check/models/kernels.tg", ""), &["f32", "bf16", "f16"], 1, false);
    add("mlp", MLP, &["f32", "bf16"], 2, false);
    add("llama", LLAMA, &["f32"], 1, false);
    for devices in [1, 4] {
        add("gpt2", GPT2, &["f32", "bf16"], devices, false);
    }
    for devices in [2, 3, 8] {
        add(
            "collectives",
            ("tests/gpu-check/models/collectives.tg", &format!("DEVICES={devices}")),
            &["f32"],
            devices,
            false,
        );
    }
    add("8192x8192", ("tests/gpu-check/models/speed.tg", ""), &["f32", "bf16"], 1, true);
    add("llama-layer", ("tests/gpu-check/models/layer.tg", ""), &["bf16"], 1, true);
    for devices in [1, 2, 8] {
        add("distilgpt2", (GPT2.0, ""), &["f32", "bf16"], devices, true);
    }
    recipes
}

fn main() -> Result<(), Error> {
    let Command { bundle, binaries, small } = Command::parse();
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    fs::create_dir(&bundle).map_err(|error| format!("cannot make {}: {error}", bundle.display()))?;
    copy(&root.join("tests/gpu-check/run"), &bundle.join("run"))?;
    copy(&root.join("tests/gpu-check/peers.py"), &bundle.join("peers.py"))?;
    copy(&root.join("tests/gpu-emulator/tests/cases"), &bundle.join("conformance"))?;
    for binary in binaries {
        copy(&binary, &bundle.join("bin").join(binary.file_name().unwrap_or_default()))?;
    }
    let mut cases = Vec::new();
    for recipe in recipes().iter().filter(|recipe| !(small && recipe.large)) {
        eprintln!("compiling {}", recipe.name);
        let presets = &PRESETS[if small { PRESETS.len() - 1 } else { 0 }..];
        cases.extend(build(recipe, presets, &root, &bundle).map_err(|error| format!("{}: {error}", recipe.name))?);
    }
    Ok(fs::write(bundle.join("cases.json"), serde_json::to_vec_pretty(&cases)?)?)
}

fn copy(from: &Path, to: &Path) -> Result<(), Error> {
    if from.is_dir() {
        return from
            .read_dir()?
            .try_for_each(|entry| entry.map(|entry| copy(&entry.path(), &to.join(entry.file_name())))?);
    }
    to.parent().map(fs::create_dir_all).transpose()?;
    Ok(fs::copy(from, to).map(drop).map_err(|error| format!("cannot copy {}: {error}", from.display()))?)
}

fn build(recipe: &Recipe, presets: &[(u32, &str)], root: &Path, bundle: &Path) -> Result<Vec<Case>, Error> {
    let defines = recipe.defines.split_whitespace().filter_map(|define| define.split_once('='));
    let defines = defines.map(|(name, value)| (name.into(), value.into())).collect();
    let text = fs::read_to_string(root.join(recipe.source))?;
    let entries = Vec::from_iter(text.contains("entry forward(").then(|| "forward".into()));
    let model = Model::parse(recipe.source, &text, &ModelOptions { defines, entries, ..ModelOptions::default() })?;
    let compile = |topology: &str| -> Result<Plan, Error> {
        let search = SearchOptions { spread: true, ..SearchOptions::default() };
        Ok(model.plan(&Topology::preset(topology)?, &search)?.compile()?)
    };
    fs::create_dir_all(bundle.join("plans").join(&recipe.name))?;
    let mut newest = None;
    for &(capability, preset) in presets {
        let plan = newest.insert(compile(&format!("{preset}:{}", recipe.devices))?);
        fs::write(plan_file(bundle, &recipe.name, capability), plan.to_bytes())?;
    }
    let plan = newest.ok_or("there is no GPU to compile for")?;
    let on_cpu = recipe.large.then(|| compile("cpu:1")).transpose()?;
    let case = |entry: usize| {
        let results = match &on_cpu {
            Some(on_cpu) => from_the_cpu(on_cpu, entry)?,
            None => from_the_interpreter(&model, &plan, entry)?,
        };
        let samples: Vec<_> =
            results.iter().map(|result| (result.tolerance.name.clone(), sample(&result.tensor))).collect();
        let case = Case {
            plan: recipe.name.clone(),
            entry: plan.entries[entry].name.clone(),
            devices: recipe.devices,
            capabilities: presets.iter().map(|preset| preset.0).collect(),
            large: recipe.large,
            peer: (recipe.large && recipe.source.starts_with("tests/")).then(|| recipe.dtype.into()),
            results: results.into_iter().map(|result| result.tolerance).collect(),
        };
        OutputFile::new(&case.expected(bundle), samples.len())?.write(&samples)?;
        Ok(case)
    };
    (0..plan.entries.len()).map(case).collect()
}

struct Expected {
    tensor: Tensor,
    tolerance: Tolerance,
}

fn from_the_interpreter(model: &Model, plan: &Plan, entry: usize) -> Result<Vec<Expected>, Error> {
    let inputs = plan.entries[entry].inputs.iter().map(|port| Random::inputs(SEED).tensor(Role::Inputs, port));
    let inputs = inputs.collect::<Result<Vec<_>, _>>()?;
    let mut reference = ReferenceInterpreter::new(model, plan, &Params, None)?;
    let mut results = Vec::new();
    for result in reference.call(entry, &inputs).map_err(tg::runtime::Error::OutOfRange)? {
        if result.role != "param" {
            let tolerance = Tolerance { name: result.name, absolute: result.allowed, relative_norm: None };
            results.push(Expected { tensor: result.tensor, tolerance });
        }
    }
    Ok(results)
}

/// The interpreter would take hours over a large model, so the CPU back end stands in for it.
fn from_the_cpu(plan: &Plan, entry: usize) -> Result<Vec<Expected>, Error> {
    let mut session = Session::load(plan.clone(), &Params, &Default::default())?;
    let mut results = session.call(&plan.entries[entry].name, &Random::inputs(SEED))?;
    for state in plan.storage.iter().filter(|stored| stored.kind == StorageKind::State) {
        results.push((state.port.name.clone(), session.stored(&state.port.name)?));
    }
    let with_tolerance = |(name, tensor): (String, Tensor)| {
        let largest = tensor.scalars().map(|element| element.as_f64().abs()).fold(0.0, f64::max);
        let fraction = tg::verify::tolerance(tensor.ty.dtype);
        Expected { tensor, tolerance: Tolerance { name, absolute: largest * fraction, relative_norm: Some(fraction) } }
    };
    Ok(results.into_iter().map(with_tolerance).collect())
}
