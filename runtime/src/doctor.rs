//! What this machine has of the libraries that plans may need, for `tg doctor`.

pub use crate::cpu::features::is_detected as has_feature;
use crate::cuda::driver::CudaDriver;
use crate::cuda::nccl_api::NcclApi;
use crate::error::cuda::{CudaError, format_cuda_version, format_nccl_version};

/// What was found, or why nothing was.
pub type Finding = Result<String, String>;

/// The cause, without the words about a plan that needs it.
fn cause(error: CudaError) -> String {
    match error {
        CudaError::NoDriver { found } | CudaError::NoNccl { found } => {
            found.trim_start_matches("none was found: ").into()
        }
        other => other.to_string(),
    }
}

pub fn driver() -> Finding {
    let driver = CudaDriver::open().map_err(cause)?;
    let mut text = format!("for CUDA {}", format_cuda_version(driver.version));
    for ordinal in 0..driver.gpus {
        let gpu = driver.gpu(ordinal).map_err(cause)?;
        text += &format!("; {gpu} is sm_{}", gpu.capability);
    }
    if driver.gpus == 0 { Err(format!("there is one {text}, but no GPU")) } else { Ok(text) }
}

pub fn nccl() -> Finding {
    let api = NcclApi::get().map_err(cause)?;
    Ok(format_nccl_version(api.version))
}

pub fn cublas() -> Finding {
    if crate::cuda::has_cublas() {
        Ok("on the library path".into())
    } else {
        Err("libcublas is not on the library path".into())
    }
}

pub fn mpi() -> Finding {
    crate::hosts::mpi::Mpi::load(true).map(|mpi| mpi.description())
}
