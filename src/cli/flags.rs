//! The flags that several commands share.

use crate::profiled::{Measured, profiled};
use crate::tune;
use crate::{Compression, DeviceId, Error, Model, ModelOptions, Planned, SearchOptions, Strategy, Topology, topo};
use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use std::io::{IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use tg_ir::layout::MeshAxis;
use tg_ir::plan::CollectiveAlgorithm;
use tg_ir::spelling::printable;
use tg_ir::units::Bytes;
use tg_runtime::cli::{CliError, DataArgs, Guard};
use tg_runtime::profile::Profile;
use tg_runtime::{Role, TensorFiles};
use tg_topology::{ComponentKind, InstructionSet};

/// A search that has taken this long starts to say what it is doing.
const PATIENCE: Duration = Duration::from_secs(2);

fn define(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(name, value)| (name.into(), value.into())).ok_or("expected NAME=VALUE")
}

fn algorithms() -> impl TypedValueParser<Value = CollectiveAlgorithm> {
    PossibleValuesParser::new(CollectiveAlgorithm::ALL.iter().map(<&str>::from)).try_map(|name| name.parse())
}

fn instruction_sets() -> impl TypedValueParser<Value = InstructionSet> {
    PossibleValuesParser::new(InstructionSet::ALL.iter().map(<&str>::from)).try_map(|name| name.parse())
}

fn calls(text: &str) -> Result<(String, u64), &'static str> {
    let count = |(name, count): (&str, &str)| Some((name.into(), count.parse().ok().filter(|&count| count > 0)?));
    text.split_once('=').and_then(count).ok_or("expected an entry's name, `=` and a positive whole number")
}

#[derive(Args, Clone, Debug, Default, PartialEq)]
#[group(id = "model_flags")]
pub struct ModelFlags {
    /// Set a constant of the model, or the size of a symbolic dimension of ONNX
    #[arg(short = 'D', value_name = "NAME=VALUE", value_parser = define)]
    defines: Vec<(String, String)>,
    /// Declare a mesh for --pin, such as data=2,model=4
    #[arg(long, value_name = "AXES")]
    mesh: Option<String>,
    /// Pin the params, state, inputs and outputs whose names match, such as 'blocks.*.up=[_,model]'
    #[arg(long = "pin", value_name = "GLOB=LAYOUT")]
    pins: Vec<String>,
    /// Fix an input of an ONNX model to its value in --inputs, so that it may decide a shape; may be repeated
    #[arg(long = "const", value_name = "NAME", requires = "inputs")]
    constants: Vec<String>,
}

/// `--inputs`, for the commands that run nothing.
#[derive(Args, Clone, Debug)]
pub struct ConstantInputs {
    /// The values for --const: a .safetensors, .npz or .npy file, or a folder; may be repeated
    #[arg(long, value_name = "PATH", requires = "constants")]
    pub inputs: Vec<PathBuf>,
}

impl ModelFlags {
    fn options(&self, entries: &[String], inputs: &[PathBuf]) -> Result<ModelOptions, Error> {
        let Self { defines, mesh, pins, constants } = self.clone();
        let files = if constants.is_empty() { TensorFiles::default() } else { TensorFiles::open(inputs)? };
        let constants =
            constants.into_iter().map(|name| files.as_stored(Role::Inputs, &name).map(|value| (name, value)));
        let constants = constants.collect::<Result<_, _>>()?;
        Ok(ModelOptions { defines, entries: entries.into(), mesh, pins, constants })
    }

    pub fn open(&self, path: &Path, entries: &[String], inputs: &[PathBuf]) -> Result<Model, Error> {
        Model::open(path, &self.options(entries, inputs)?)
    }

    /// Opens a model that is about to run, so that what is folded into it can be what `data` gives.
    pub fn open_to_run(&self, path: &Path, entries: &[String], data: &DataArgs) -> Result<Model, Error> {
        let options = self.options(entries, &data.inputs)?;
        if !crate::onnx::is_onnx(path) {
            return Model::open(path, &options);
        }
        // A pipe can be read only once, which is left to the run.
        let open = |paths: &[PathBuf]| TensorFiles::open(paths.iter().filter(|path| path.is_file() || path.is_dir()));
        Model::import_for(path, &options, &open(&data.weights)?, &open(&data.inputs)?)
    }
}

#[derive(Args, Clone, Debug, Default, PartialEq)]
#[group(id = "search_flags")]
pub struct SearchFlags {
    /// A preset (see `tg topo list`), a topology file, or the saved output of `nvidia-smi topo -m` [default: cpu:1]
    #[arg(short, long)]
    topology: Option<String>,
    /// The kind of the GPUs in the output of nvidia-smi
    #[arg(long, value_name = "KIND")]
    gpu: Option<String>,
    /// Generate CPU code for this instruction set, instead of the topology's
    #[arg(long, value_name = "SET", value_parser = instruction_sets())]
    cpu: Option<InstructionSet>,
    /// Let GPUs multiply f32 matrices on tensor cores, keeping 10 bits of each operand's fraction
    #[arg(long)]
    pub tf32: bool,
    /// Use every device, even where fewer would be faster
    #[arg(long)]
    spread: bool,
    /// Use only these devices, such as 0,2,5
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    devices: Option<Vec<u32>>,
    /// Use at most this much memory on each device, such as 40GiB
    #[arg(long, value_name = "BYTES", value_parser = topo::size)]
    memory_limit: Option<Bytes>,
    /// Do not reassociate or factor sums of products, nor round a part of a sum to 16 bits
    #[arg(long)]
    exact_math: bool,
    /// Weigh an entry as if it were called N times for each call of the others
    #[arg(long, value_name = "ENTRY=N", value_delimiter = ',', value_parser = calls)]
    calls: Vec<(String, u64)>,
    /// Fix any part of the strategy, such as dp=8,tp=8,pp=4,micro_batch=2,schedule=1f1b,recompute=full,zero=1
    #[arg(long, value_name = "KEY=VALUE,...")]
    strategy: Option<Strategy>,
    /// Keep the decisions in this file, which --write-lock wrote, or fail
    #[arg(long, value_name = "FILE", conflicts_with = "strategy")]
    locked: Option<PathBuf>,
    /// Use this algorithm for every collective to which it applies, instead of the fastest
    #[arg(long, value_name = "ALGORITHM", value_parser = algorithms())]
    collective: Option<CollectiveAlgorithm>,
    /// Compress gradients before summing them, which changes results: bf16, int8, top-k[=SHARE] or random-k[=SHARE]
    #[arg(long, value_name = "METHOD")]
    pub compress: Option<Compression>,
    /// `--profile`, of the commands that read one. Those that run write one.
    #[arg(skip)]
    pub measured: Vec<PathBuf>,
    /// For tests: pick a random legal plan
    #[arg(long, hide = true, value_name = "SEED")]
    scramble: Option<u64>,
}

impl SearchFlags {
    /// Tells `guard` of the files that these flags name.
    pub fn guard(&self, guard: &mut Guard) -> Result<(), CliError> {
        self.topology.iter().try_for_each(|spec| topo::guard_topology(guard, spec))?;
        self.locked.iter().try_for_each(|path| guard.reads("the lock", path))?;
        self.measured.iter().try_for_each(|path| guard.reads("the profile", path))
    }

    pub fn topology(&self) -> Result<Topology, Error> {
        let mut topology = self.adapted(topo::load(self.topology.as_deref().unwrap_or("cpu:1"), self.gpu.as_deref())?);
        for path in &self.measured {
            topology = match Measured::read(path)? {
                Measured::Run(profile) => profiled(&topology, &profile)?,
                Measured::Kernels(tuning) => tune::tuned(topology, &tuning)?,
            };
        }
        Ok(topology)
    }

    fn adapted(&self, topology: Topology) -> Topology {
        let topology = self.cpu.into_iter().fold(topology, Topology::with_instruction_set);
        if self.tf32 { topology.with_tf32() } else { topology }
    }

    /// The last profile of a run.
    pub fn profile(&self) -> Result<Option<Profile>, Error> {
        let all = self.measured.iter().map(|path| Measured::read(path)).collect::<Result<Vec<_>, _>>()?;
        Ok(all.into_iter().rev().find_map(|own| if let Measured::Run(profile) = own { Some(profile) } else { None }))
    }

    pub fn options(&self) -> SearchOptions {
        let Self { spread, memory_limit, exact_math, scramble, .. } = *self;
        let devices = self.devices.as_ref().map(|numbers| numbers.iter().copied().map(DeviceId).collect());
        SearchOptions {
            spread,
            devices,
            memory_limit,
            exact_math,
            calls: self.calls.clone(),
            strategy: self.strategy.unwrap_or_default(),
            collective: self.collective,
            compression: self.compress,
            scramble,
            ..SearchOptions::default()
        }
    }

    /// The topology with `count` devices: a preset grown to that, or a file's machines cut short or repeated.
    pub fn topology_of(&self, count: usize) -> Result<Topology, Error> {
        let spec = self.topology.as_deref().unwrap_or("cpu:1");
        let whole = self.topology()?;
        let machines = match &whole.designs().collect::<Vec<_>>()[..] {
            _ if Topology::preset(spec).is_ok() => {
                return Ok(
                    self.adapted(topo::load(&format!("{}:{count}", spec.split(':').next().unwrap_or(spec)), None)?)
                );
            }
            [(machine, _)] if machine.parts().any(|(_, part)| part.kind == ComponentKind::Network) => {
                vec![((*machine).clone(), count.div_ceil(machine.devices().len()))]
            }
            designs => designs.iter().map(|&(machine, copies)| (machine.clone(), copies)).collect(),
        };
        Ok(Topology::new(whole.name(), machines).and_then(|all| all.first(count)).map_err(topo::Error::from)?)
    }

    pub fn plan(&self, model: &Model) -> Result<Planned, Error> {
        let (topology, options) = (self.topology()?, self.options());
        let Some(path) = &self.locked else {
            return with_progress("searching", |progress| model.plan_with_progress(&topology, &options, progress));
        };
        let file = printable(&path.to_string_lossy());
        let lock = tg_ir::text::lock::parse(&file, &crate::files::read_text(path, "a lock")?)?;
        with_progress("searching", |progress| model.plan_locked((lock, &file), &topology, &options, progress))
    }
}

/// Runs searches, and says on standard error what they are `doing` once they have taken a while.
pub fn with_progress<T>(doing: &str, search: impl FnOnce(&mut dyn FnMut(&[MeshAxis])) -> T) -> T {
    let (start, is_terminal) = (Instant::now(), std::io::stderr().is_terminal());
    // On a terminal each line takes the place of the last.
    let say = |line: String| {
        _ = write!(std::io::stderr(), "{}", if is_terminal { format!("\r\x1b[K{line}") } else { line + "\n" })
    };
    let mut tried = 0;
    let result = search(&mut |axes| {
        tried += 1;
        if start.elapsed() > PATIENCE {
            say(format!("{doing}: mesh {tried}, {}", MeshAxis::describe(axes)));
        }
    });
    if is_terminal && start.elapsed() > PATIENCE {
        say(String::new());
    }
    result
}

/// `--profile`, for the commands that plan and do not run.
#[derive(Args, Clone, Debug)]
pub struct MeasuredSpeeds {
    /// Plan from what `tg run --profile` or `tg tune` measured; may be repeated
    #[arg(long, value_name = "FILE.json")]
    pub profile: Vec<PathBuf>,
}

/// The flags of a command that compiles a model.
#[derive(Args, Clone, Debug)]
pub struct CompileFlags {
    #[command(flatten)]
    pub model: ModelFlags,
    #[command(flatten)]
    pub search: SearchFlags,
}

impl CompileFlags {
    /// A guard that knows all that compiling `model`, from `path`, reads.
    pub fn guard(&self, path: &Path, model: &Model, inputs: &[PathBuf]) -> Result<Guard, CliError> {
        let mut guard = Guard::default();
        guard.reads("the model", path)?;
        model.external_data().try_for_each(|file| guard.reads("the model's external data", &file))?;
        guard.reads_tensors("the inputs", inputs)?;
        self.search.guard(&mut guard)?;
        Ok(guard)
    }

    /// Whether any was given, which makes no sense for a plan that is already compiled.
    pub fn is_any_given(&self) -> bool {
        let Self { model, search } = self;
        *model != ModelFlags::default() || *search != SearchFlags::default()
    }
}
