//! The description of a virtual machine, and how it reaches another process: through environment variables.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::str::FromStr;
use std::time::Duration;
use std::{env, fs};

use tg_gpu_emulator::Architecture;

const LIBRARY: &str = "libtg_virtual_gpus.so";
/// Set in the process that [`VirtualGpus::run_test`] starts.
const INSIDE_TEST: &str = "TG_EMULATOR_INSIDE_TEST";

/// A machine with identical virtual GPUs.
///
/// ```no_run
/// use std::process::Command;
/// use tg_virtual_gpus::VirtualGpus;
///
/// let machine = VirtualGpus { peer_access: false, seed: 7, ..VirtualGpus::new(4) };
/// assert!(machine.apply(Command::new("tg-run").arg("model.tgp"))?.status()?.success());
/// # Ok::<(), std::io::Error>(())
/// ```
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct VirtualGpus {
    pub count: usize,
    pub architecture: Architecture,
    /// For each GPU.
    pub memory_bytes: usize,
    /// As `cuDriverGetVersion` gives it: 12080 is CUDA 12.8. With 0, `libcuda` cannot be loaded.
    pub driver_version: u32,
    pub peer_access: bool,
    /// Whether `libnccl.so.2` can be loaded.
    pub nccl: bool,
    /// Chooses the order of streams, blocks and warps.
    pub seed: u64,
    /// Whether unordered use of the same bytes is a fault. If not, it can only give a wrong answer.
    pub race_check: bool,
    /// How long a stuck wait gives the other host threads to act before it is a deadlock.
    pub patience: Duration,
    /// A file to which the name of every call is appended, for [`call_counts`].
    pub call_log: Option<PathBuf>,
    /// A folder through which the NCCL ranks of several processes reach one another.
    pub meeting_place: Option<PathBuf>,
}

fn variable(setting: &str) -> String {
    format!("TG_EMULATOR_{setting}")
}

fn setting<T: FromStr>(name: &str, default: T) -> io::Result<T> {
    let name = variable(name);
    let Some(text) = env::var_os(&name) else { return Ok(default) };
    let invalid = || io::Error::new(ErrorKind::InvalidInput, format!("{name} must be a whole number, not {text:?}"));
    text.to_str().and_then(|text| text.parse().ok()).ok_or_else(invalid)
}

impl VirtualGpus {
    /// `count` GPUs of architecture sm_80 with 16 GiB each, peer access, NCCL and a CUDA 13.0 driver.
    pub fn new(count: usize) -> VirtualGpus {
        VirtualGpus {
            count,
            architecture: Architecture(80),
            memory_bytes: 16 << 30,
            driver_version: 13_000,
            peer_access: true,
            nccl: true,
            seed: 0,
            race_check: true,
            patience: Duration::from_secs(30),
            call_log: None,
            meeting_place: None,
        }
    }

    /// The settings that this process was given, and defaults for the others.
    pub fn from_environment() -> io::Result<VirtualGpus> {
        let default = VirtualGpus::new(1);
        Ok(VirtualGpus {
            count: setting("GPUS", default.count)?,
            architecture: Architecture(setting("ARCHITECTURE", default.architecture.0)?),
            memory_bytes: setting("MEMORY", default.memory_bytes)?,
            driver_version: setting("DRIVER", default.driver_version)?,
            peer_access: setting("PEER_ACCESS", u8::from(default.peer_access))? != 0,
            nccl: setting("NCCL", u8::from(default.nccl))? != 0,
            seed: setting("SEED", default.seed)?,
            race_check: setting("RACE_CHECK", u8::from(default.race_check))? != 0,
            patience: Duration::from_millis(setting("PATIENCE_MS", default.patience.as_millis() as u64)?),
            call_log: env::var_os(variable("CALL_LOG")).map(PathBuf::from),
            meeting_place: env::var_os(variable("MEETING_PLACE")).map(PathBuf::from),
        })
    }

    /// Makes `command` run on this machine. Cargo must have built this crate for the calling executable.
    pub fn apply<'c>(&self, command: &'c mut Command) -> io::Result<&'c mut Command> {
        let inherited = env::var_os("LD_LIBRARY_PATH");
        let folders = std::iter::once(self.library_folder()?).chain(inherited.iter().flat_map(env::split_paths));
        command.env("LD_LIBRARY_PATH", env::join_paths(folders).map_err(io::Error::other)?);
        for (name, value) in [
            ("GPUS", self.count as u64),
            ("ARCHITECTURE", self.architecture.0.into()),
            ("MEMORY", self.memory_bytes as u64),
            ("DRIVER", self.driver_version.into()),
            ("PEER_ACCESS", self.peer_access.into()),
            ("NCCL", self.nccl.into()),
            ("SEED", self.seed),
            ("RACE_CHECK", self.race_check.into()),
            ("PATIENCE_MS", self.patience.as_millis() as u64),
        ] {
            command.env(variable(name), value.to_string());
        }
        for (name, path) in [("CALL_LOG", &self.call_log), ("MEETING_PLACE", &self.meeting_place)] {
            match path {
                Some(path) => command.env(variable(name), std::path::absolute(path)?),
                None => command.env_remove(variable(name)),
            };
        }
        Ok(command)
    }

    /// Runs `scenario` on this machine, by starting the calling `#[test]` again in a new process.
    ///
    /// That process runs the first scenario that the test comes to, and then exits. So a test may try one scenario on
    /// several machines, but not several scenarios.
    pub fn run_test(&self, scenario: impl FnOnce()) -> io::Result<Output> {
        if env::var_os(INSIDE_TEST).is_some() {
            scenario();
            std::process::exit(0);
        }
        let thread = std::thread::current();
        let test =
            thread.name().filter(|&name| name != "main").ok_or_else(|| io::Error::other("not in a test's thread"))?;
        self.apply(Command::new(env::current_exe()?).args(["--exact", test, "--nocapture"]).env(INSIDE_TEST, "1"))?
            .output()
    }

    /// A folder, beside the built library, in which it goes by NVIDIA's file names.
    fn library_folder(&self) -> io::Result<PathBuf> {
        let executable = env::current_exe()?;
        let mut candidates = executable.ancestors().skip(1).take(2).map(|folder| folder.join("deps"));
        let missing = || io::Error::new(ErrorKind::NotFound, format!("no {LIBRARY} near {}", executable.display()));
        let built = candidates.find(|folder| folder.join(LIBRARY).is_file()).ok_or_else(missing)?;
        let driver = self.driver_version != 0;
        let folder = built.with_file_name("virtual-gpus").join(format!("cuda-{driver}-nccl-{}", self.nccl));
        fs::create_dir_all(&folder)?;
        for (name, present) in [
            ("libcuda.so", driver),
            ("libcuda.so.1", driver),
            ("libcublas.so.13", driver),
            ("libnccl.so", self.nccl),
            ("libnccl.so.2", self.nccl),
        ] {
            // An empty file stops the loader's search, so a library stays absent even if the real one is installed.
            let made = match present {
                true => std::os::unix::fs::symlink(Path::new("../../deps").join(LIBRARY), folder.join(name)),
                false => fs::write(folder.join(name), []),
            };
            made.or_else(|error| if error.kind() == ErrorKind::AlreadyExists { Ok(()) } else { Err(error) })?;
        }
        Ok(folder)
    }
}

/// How often each function, by its exported name, appears in a [`VirtualGpus::call_log`].
pub fn call_counts(log: &Path) -> io::Result<BTreeMap<String, usize>> {
    let mut counts = BTreeMap::new();
    for name in fs::read_to_string(log)?.lines() {
        *counts.entry(name.into()).or_default() += 1;
    }
    Ok(counts)
}
