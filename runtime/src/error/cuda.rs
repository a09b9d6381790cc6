//! Why a plan cannot run on this machine's GPUs. Each message is one line, with what was needed and what was found.

/// A version of CUDA, as `cuDriverGetVersion` gives it.
pub const OLDEST_DRIVER: u32 = 12_000;
/// A version of NCCL, as `ncclGetVersion` gives it.
pub const OLDEST_NCCL: u32 = 21_400;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum CudaError {
    #[error("the plan needs an NVIDIA driver for CUDA {} or later, and {found}", format_cuda_version(OLDEST_DRIVER))]
    NoDriver { found: String },
    #[error("the plan needs an NVIDIA driver for CUDA {} or later, and this one is for CUDA {}", format_cuda_version(*needed), format_cuda_version(*found))]
    OldDriver { needed: u32, found: u32 },
    #[error("the plan needs {}, and this machine has {found}{}", format_gpu_count(*needed), oversubscribe_hint(*found))]
    TooFewGpus { needed: usize, found: usize },
    #[error("the plan needs compute capability {}{}, and {gpu} has {}",
        format_capability(*needed), if *exactly { " exactly" } else { " or later" }, format_capability(*found))]
    Architecture { needed: u32, exactly: bool, gpu: String, found: u32 },
    #[error("kernel `{kernel}` needs {needed} bytes of shared memory in a block, and {gpu} has {found}")]
    SharedMemory { kernel: String, needed: u32, gpu: String, found: u32 },
    #[error("peer copies need GPU {to} to have access to GPU {from}, and it has none; try --transport host")]
    NoPeerAccess { from: usize, to: usize },
    #[error("the nccl transport needs NCCL {} or later, and {found}", format_nccl_version(OLDEST_NCCL))]
    NoNccl { found: String },
    #[error("NCCL needs a GPU for each of the plan's {devices} devices, and they share {gpus}; try --transport peer")]
    SharedGpus { devices: usize, gpus: usize },
    #[error("{call} failed: {cause}")]
    Call { call: &'static str, cause: String },
}

pub fn format_cuda_version(version: u32) -> String {
    format!("{}.{}", version / 1000, version % 1000 / 10)
}

/// The minor number has had two digits since 2.9.
pub fn format_nccl_version(version: u32) -> String {
    let major = if version < 10_000 { 1000 } else { 10_000 };
    format!("{}.{}", version / major, version % major / 100)
}

fn format_capability(capability: u32) -> String {
    format!("{}.{}", capability / 10, capability % 10)
}

fn format_gpu_count(count: usize) -> String {
    format!("{count} GPU{}", if count == 1 { "" } else { "s" })
}

fn oversubscribe_hint(gpus: usize) -> &'static str {
    if gpus == 0 { "" } else { "; --oversubscribe lets the plan's devices share GPUs" }
}
