//! Assembles PTX with NVIDIA's `ptxas`, if it is installed. Without a cubin the driver compiles the PTX at load.

use crate::BackendError;
use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

/// The `ptxas` that `PTXAS` names, or else the one on `PATH` or under `CUDA_HOME`.
pub fn find() -> Option<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    let folders = env::split_paths(&path).chain(env::var_os("CUDA_HOME").map(|home| Path::new(&home).join("bin")));
    let named = env::var_os("PTXAS").map(PathBuf::from);
    named.into_iter().chain(folders.map(|folder| folder.join("ptxas"))).find(|candidate| candidate.is_file())
}

/// The cubin, unless this `ptxas` is too old or too new for the GPU or for the version of PTX.
pub fn assemble(ptxas: &Path, ptx: &str, architecture: &str) -> Result<Option<Vec<u8>>, BackendError> {
    let header: Vec<&str> = ptx.split_inclusive('\n').take_while(|line| !line.starts_with(".address_size")).collect();
    match run(ptxas, ptx, architecture) {
        Ok(cubin) => Ok(Some(cubin)),
        Err(_) if run(ptxas, &(header.concat() + ".address_size 64\n"), architecture).is_err() => Ok(None),
        Err(message) => Err(BackendError::Ptxas { path: ptxas.to_owned(), message: message.to_string() }),
    }
}

fn run(ptxas: &Path, ptx: &str, architecture: &str) -> std::io::Result<Vec<u8>> {
    let folder = tempfile::tempdir()?;
    std::fs::write(folder.path().join("kernels.ptx"), ptx)?;
    // A cubin records the command line, so the names are relative to keep it the same from run to run.
    let output = Command::new(std::path::absolute(ptxas)?)
        .args([&format!("-arch={architecture}"), "kernels.ptx", "-o", "kernels.cubin"])
        .current_dir(folder.path())
        .output()?;
    if !output.status.success() {
        return Err(std::io::Error::other(String::from_utf8_lossy(&output.stderr).trim()));
    }
    std::fs::read(folder.path().join("kernels.cubin"))
}

/// The release and the path of the `ptxas` that would be used, or why there is none.
pub fn version() -> Result<String, String> {
    let path = find().ok_or("it is not in PTXAS, on the PATH or in $CUDA_HOME/bin")?;
    let output =
        Command::new(&path).arg("--version").output().map_err(|error| format!("{}: {error}", path.display()))?;
    let text = String::from_utf8_lossy(&output.stdout);
    let release = text.split(", ").find(|part| part.starts_with("release "));
    Ok(format!(
        "{} at {}",
        release.ok_or_else(|| format!("{} does not give its release", path.display()))?,
        path.display()
    ))
}
