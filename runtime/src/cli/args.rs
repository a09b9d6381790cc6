//! The flags of `run` and `bench`.

use super::CliError;
use super::data::DataArgs;
use super::guard::FileGuard;
use crate::file::destination;
use crate::options::{Options, TransportKind};
use crate::training::checkpoint;
use clap::Args;
use std::path::PathBuf;
use std::time::Duration;

/// How a plan for GPUs is run.
#[derive(Args, Clone, Debug, Default)]
pub struct DeviceArgs {
    /// How GPUs reach one another
    #[arg(long, value_enum, default_value_t)]
    pub transport: TransportKind,
    /// Let the plan's devices share the GPUs that there are, to check a plan for more of them
    #[arg(long)]
    pub oversubscribe: bool,
    /// Queue each GPU kernel by itself instead of replaying CUDA graphs
    #[arg(long)]
    pub no_graphs: bool,
}

impl DeviceArgs {
    pub fn options(&self) -> Options {
        let Self { transport, oversubscribe, no_graphs } = *self;
        Options { transport, oversubscribe, no_graphs, ..Options::default() }
    }
}

/// The flags of `run` and of `bench`.
#[derive(Args, Clone, Debug, Default)]
pub struct RunArgs {
    /// The entry to call [default: the only one, or `main`]
    #[arg(long, value_name = "NAME")]
    pub entry: Option<String>,
    #[command(flatten)]
    pub data: DataArgs,
    /// Write the outputs here: .safetensors, .npz, or .npy for a single one. They are the last step's, or those of all
    /// batches if the entry changes no param or state
    #[arg(short, long, value_name = "FILE")]
    pub output: Option<PathBuf>,
    /// Call the entry this many times, each with the next batch of any input that has one more leading dimension
    /// [default: once, or for about two seconds when timing]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    pub steps: Option<u64>,
    /// Write all params and state to DIR/checkpoint.safetensors after the last step
    #[arg(long, value_name = "DIR")]
    pub save: Option<PathBuf>,
    /// Also save after every N steps
    #[arg(long, value_name = "N", requires = "save", value_parser = clap::value_parser!(u64).range(1..))]
    pub save_every: Option<u64>,
    /// Let --save replace a checkpoint that this run did not resume from
    #[arg(long, requires = "save")]
    pub overwrite: bool,
    /// Start from the params and state that --save wrote, on any topology
    #[arg(long, value_name = "DIR")]
    pub resume: Option<PathBuf>,
    /// Write the time of each kernel and collective, for `tg compile --profile`
    #[arg(long, value_name = "FILE.json")]
    pub profile: Option<PathBuf>,
    /// Write the timeline of the last steps, for Perfetto
    #[arg(long, value_name = "FILE.json")]
    pub trace: Option<PathBuf>,
    /// Under mpirun or srun: end the job if a rank does not answer for this long
    #[arg(long, value_name = "SECONDS", default_value = "600", value_parser = parse_seconds)]
    pub timeout: Duration,
    /// Print the results as one JSON object
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub devices: DeviceArgs,
}

impl RunArgs {
    /// Tells `guard` of the files that a run reads and writes, other than its model or plan.
    pub fn guard(&self, guard: &mut FileGuard) -> Result<(), CliError> {
        guard.reads_tensors("the inputs", &self.data.inputs)?;
        let mut saved_file = None;
        if let Some(folder) = &self.save {
            let file = folder.join(checkpoint::FILE_NAME);
            guard.writes_with_folder("--save", &file)?;
            if !folder.exists() {
                guard.writes_with_folder("--save", folder)?;
            }
            saved_file = Some(destination(&file));
        }
        // A run may save over the checkpoint that it resumes.
        if let Some(file) = self.resume.as_deref().map(checkpoint::file_path)
            && saved_file != Some(destination(&file))
        {
            guard.reads("the checkpoint", &file)?;
        }
        guard.reads_tensors("the weights", &self.data.weights)?;
        for (flag, path) in [("-o", &self.output), ("--profile", &self.profile), ("--trace", &self.trace)] {
            if let Some(path) = path {
                guard.writes(flag, path)?;
            }
        }
        Ok(())
    }

    pub(super) fn wants_profile(&self) -> bool {
        self.profile.is_some() || self.trace.is_some()
    }
}

fn parse_seconds(text: &str) -> Result<Duration, &'static str> {
    let number = text.strip_suffix('s').unwrap_or(text);
    let seconds = number.parse::<f64>().ok().filter(|&seconds| seconds > 0.0);
    seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()).ok_or("expected a positive number of seconds")
}
