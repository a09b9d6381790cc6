//! Assembles PTX with NVIDIA's `ptxas`, if it is installed. Without a cubin the driver compiles the PTX at load.

use crate::BackendError;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, io};

/// The `ptxas` that `PTXAS` names, or else the one on `PATH` or under `CUDA_HOME`.
pub fn find() -> Option<PathBuf> {
    let mut candidates = Vec::new();
    if let Some(named) = env::var_os("PTXAS") {
        candidates.push(PathBuf::from(named));
    }
    for folder in env::split_paths(&env::var_os("PATH").unwrap_or_default()) {
        candidates.push(folder.join("ptxas"));
    }
    if let Some(cuda_home) = env::var_os("CUDA_HOME") {
        candidates.push(Path::new(&cuda_home).join("bin").join("ptxas"));
    }
    candidates.into_iter().find(|candidate| candidate.is_file())
}

/// The cubin, unless this `ptxas` is too old or too new for the GPU or for the version of PTX.
pub fn assemble(ptxas: &Path, ptx: &str, architecture: &str) -> Result<Option<Vec<u8>>, BackendError> {
    let error = match run(ptxas, ptx, architecture) {
        Ok(cubin) => return Ok(Some(cubin)),
        Err(error) => error,
    };
    // If it rejects even a module with no kernels, the fault is not in the generated code.
    if run(ptxas, &empty_module_like(ptx), architecture).is_err() {
        tracing::debug!(architecture, %error, "no cubin: ptxas does not support this GPU or this version of PTX");
        return Ok(None);
    }
    Err(BackendError::Ptxas { path: ptxas.to_owned(), message: error.to_string() })
}

/// A module with the version and the target of `ptx`, and nothing else.
fn empty_module_like(ptx: &str) -> String {
    let header: String = ptx.split_inclusive('\n').take_while(|line| !line.starts_with(".address_size")).collect();
    header + ".address_size 64\n"
}

fn run(ptxas: &Path, ptx: &str, architecture: &str) -> io::Result<Vec<u8>> {
    let folder = tempfile::tempdir()?;
    fs::write(folder.path().join("kernels.ptx"), ptx)?;
    // A cubin records the command line, so the names are relative to keep it the same from run to run.
    let output = Command::new(std::path::absolute(ptxas)?)
        .args([&format!("-arch={architecture}"), "kernels.ptx", "-o", "kernels.cubin"])
        .current_dir(folder.path())
        .output()?;
    if !output.status.success() {
        return Err(io::Error::other(String::from_utf8_lossy(&output.stderr).trim()));
    }
    fs::read(folder.path().join("kernels.cubin"))
}

/// The release and the path of the `ptxas` that would be used, or why there is none.
pub fn version() -> Result<String, String> {
    let ptxas = find().ok_or("it is not in PTXAS, on the PATH or in $CUDA_HOME/bin")?;
    let path = ptxas.display();
    let output = Command::new(&ptxas).arg("--version").output().map_err(|error| format!("{path}: {error}"))?;
    let text = String::from_utf8_lossy(&output.stdout);
    match text.split(", ").find(|field| field.starts_with("release ")) {
        Some(release) => Ok(format!("{release} at {path}")),
        None => Err(format!("{path} does not give its release")),
    }
}
