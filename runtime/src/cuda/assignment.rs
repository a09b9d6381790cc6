//! Device assignment: finds a GPU for each device of a plan, and checks that it can run the plan before any work starts.

use super::driver::{CudaDriver, CudaFunction, CudaGpu, CudaModule, PrimaryContext};
use super::ptx;
use crate::commands::{CollectiveLibrary, device_memory};
use crate::error::{CudaError, Error, Result};
use crate::hosts::World;
use crate::options::Options;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use tg_ir::ids::KernelId;
use tg_ir::kernel::{CublasGemm, TmaDescriptor};
use tg_ir::plan::{CodeImage, Launch, Plan, ProgramTarget};
use tg_ir::units::Bytes;

/// A GPU with the kernels of all the devices that are on it.
pub struct LoadedGpu {
    pub context: Arc<PrimaryContext>,
    /// By id. A kernel of the plan that is not launched here has none.
    pub kernels: Vec<Option<LoadedKernel>>,
    modules: Vec<CudaModule>,
    /// The sum of the arenas.
    memory_needed: Bytes,
}

#[derive(Clone)]
pub struct LoadedKernel {
    pub function: CudaFunction,
    /// The buffers of one copy of its nest. A horizontally fused kernel has several copies.
    pub buffers_per_nest: usize,
    pub tma_descriptors: Vec<TmaDescriptor>,
    /// The call that takes its place where cuBLAS is installed.
    pub cublas_gemm: Option<CublasGemm>,
}

/// Which GPU each of this process's ranks is on.
pub struct GpuAssignment {
    driver: CudaDriver,
    /// In the order of the local ranks.
    ordinals: Vec<usize>,
    ranks_by_ordinal: BTreeMap<usize, Vec<usize>>,
}

/// A GPU that can run the kernels of its ranks.
struct CheckedGpu {
    gpu: CudaGpu,
    kernels: BTreeSet<KernelId>,
    memory_needed: Bytes,
}

impl GpuAssignment {
    /// If devices may share, GPUs are counted modulo their number.
    pub fn new(plan: &Plan, options: &Options, local_ranks: &[usize]) -> Result<Self> {
        let driver = CudaDriver::open()?;
        let wanted = wanted_ordinals(plan, local_ranks, options.world.as_deref(), driver.gpus);
        let needed = match wanted.iter().max() {
            Some(last) if !options.oversubscribe => last + 1,
            _ => 1,
        };
        if driver.gpus < needed {
            return Err(CudaError::TooFewGpus { needed, found: driver.gpus }.into());
        }
        let ordinals: Vec<usize> = wanted.into_iter().map(|ordinal| ordinal % driver.gpus).collect();
        let mut ranks_by_ordinal: BTreeMap<usize, Vec<usize>> = BTreeMap::new();
        for (&rank, &ordinal) in local_ranks.iter().zip(&ordinals) {
            ranks_by_ordinal.entry(ordinal).or_default().push(rank);
        }
        Ok(Self { driver, ordinals, ranks_by_ordinal })
    }

    pub fn gpu_count(&self) -> usize {
        self.ranks_by_ordinal.len()
    }

    /// Loads the kernels, and returns the GPU of each of the local ranks.
    pub fn load(&self, plan: &Plan, library: CollectiveLibrary) -> Result<Vec<Arc<LoadedGpu>>> {
        // Creating a context takes a good part of a second, so what needs none is checked first, for all GPUs.
        let mut checked = Vec::new();
        for (&ordinal, ranks) in &self.ranks_by_ordinal {
            let gpu = self.driver.gpu(ordinal)?;
            let kernels = launched_kernels(plan, ranks);
            check_architecture(plan, ranks, &kernels, &gpu)?;
            let arenas = ranks.iter().map(|&rank| device_memory(plan, rank, library).0);
            checked.push(CheckedGpu { gpu, kernels, memory_needed: Bytes(arenas.fold(0, u64::saturating_add)) });
        }
        let mut loaded = BTreeMap::new();
        for gpu in checked {
            loaded.insert(gpu.gpu.ordinal, Arc::new(LoadedGpu::open(plan, gpu, self.driver)?));
        }
        Ok(self.ordinals.iter().map(|ordinal| Arc::clone(&loaded[ordinal])).collect())
    }
}

/// The driver's number for the GPU of each of this process's ranks, if there were enough.
fn wanted_ordinals(plan: &Plan, local_ranks: &[usize], world: Option<&World>, visible_gpus: usize) -> Vec<usize> {
    let count = local_ranks.len();
    match world {
        // A process that sees just as many as it drives has been given its own.
        Some(_) if visible_gpus == count => (0..count).collect(),
        // On several hosts, the processes of each take its GPUs in order.
        Some(world) if world.processes_on_host.len() != world.processes => {
            let processes_before = world.processes_on_host.iter().filter(|&&other| other < world.process).count();
            (processes_before * count..(processes_before + 1) * count).collect()
        }
        // On one host, device `d` of the topology is GPU `d`.
        _ => local_ranks.iter().map(|&rank| plan.mesh.devices[rank].index()).collect(),
    }
}

fn launched_kernels(plan: &Plan, ranks: &[usize]) -> BTreeSet<KernelId> {
    let programs: BTreeSet<usize> = ranks.iter().map(|&rank| plan.ranks[rank].program).collect();
    let procedures = programs.into_iter().flat_map(|program| &plan.programs[program].procedures);
    let instructions = procedures.flat_map(|procedure| procedure.instruction_counts());
    instructions.filter_map(|(instruction, _)| instruction.kind.kernel()).collect()
}

fn check_architecture(plan: &Plan, ranks: &[usize], kernels: &BTreeSet<KernelId>, gpu: &CudaGpu) -> Result<()> {
    let found = gpu.capability;
    for &rank in ranks {
        let ProgramTarget::Cuda { capability: needed } = plan.program(rank).target else {
            return Err(Error::MixedTargets);
        };
        if found < needed {
            return Err(CudaError::Architecture { needed, exactly: false, gpu: gpu.to_string(), found }.into());
        }
    }
    // Code for a target such as `sm_90a` does not run on later GPUs.
    for code in plan.code.iter().filter(|code| code.kernels.iter().any(|kernel| kernels.contains(kernel))) {
        if let CodeImage::Cuda { ptx, .. } = &code.image
            && let Some((needed, true)) = ptx::target(ptx)
            && needed != found
        {
            return Err(CudaError::Architecture { needed, exactly: true, gpu: gpu.to_string(), found }.into());
        }
    }
    for kernel in kernels.iter().map(|id| &plan.kernels[id.index()]) {
        if let Launch::Cuda { shared_bytes: needed, .. } = kernel.launch
            && needed > gpu.shared_bytes
        {
            let kernel = kernel.name.clone();
            return Err(
                CudaError::SharedMemory { kernel, needed, gpu: gpu.to_string(), found: gpu.shared_bytes }.into()
            );
        }
    }
    Ok(())
}

impl LoadedGpu {
    fn open(plan: &Plan, checked: CheckedGpu, driver: CudaDriver) -> Result<Self> {
        let CheckedGpu { gpu, kernels, memory_needed } = checked;
        let context = PrimaryContext::new(gpu)?;
        let mut loaded = Self { context, kernels: vec![None; plan.kernels.len()], modules: vec![], memory_needed };
        let free = loaded.context.free_bytes()?;
        if free < memory_needed.0 {
            return Err(loaded.too_little_memory(free));
        }
        loaded.load_kernels(plan, &kernels, driver)?;
        Ok(loaded)
    }

    pub fn too_little_memory(&self, free: u64) -> Error {
        let what = format!("on {}, the plan", self.context.gpu);
        Error::Memory { what, needed: self.memory_needed, free: Some(Bytes(free)) }
    }

    fn load_kernels(&mut self, plan: &Plan, launched: &BTreeSet<KernelId>, driver: CudaDriver) -> Result<()> {
        let _entered = self.context.enter()?;
        for code in plan.code.iter().filter(|code| code.kernels.iter().any(|kernel| launched.contains(kernel))) {
            let module = load_module(&code.image, &self.context, driver)?;
            for id in code.kernels.iter().filter(|id| launched.contains(id)) {
                let kernel = &plan.kernels[id.index()];
                let Launch::Cuda { grid, block, shared_bytes } = kernel.launch else { return Err(Error::MixedTargets) };
                self.kernels[id.index()] = Some(LoadedKernel {
                    function: module.function(&kernel.name, grid, block, shared_bytes)?,
                    buffers_per_nest: kernel.nest.buffers.len(),
                    tma_descriptors: kernel.tma_descriptors.clone(),
                    cublas_gemm: kernel.library,
                });
            }
            self.modules.push(module);
        }
        Ok(())
    }
}

/// Loads the image's cubin if the driver accepts it, and otherwise has the driver compile its PTX.
fn load_module(image: &CodeImage, context: &Arc<PrimaryContext>, driver: CudaDriver) -> Result<CudaModule> {
    let CodeImage::Cuda { capability, ptx, cubin } = image else { return Err(Error::MixedTargets) };
    // A cubin runs only within its major architecture, and a driver may refuse one from a newer toolkit.
    if let Some(cubin) = cubin
        && capability / 10 == context.gpu.capability / 10
        && let Ok(module) = context.load(cubin)
    {
        return Ok(module);
    }
    if let Some(needed) = ptx::directive(ptx, ".version").and_then(ptx::driver_for)
        && needed > driver.version
    {
        return Err(CudaError::OldDriver { needed, found: driver.version }.into());
    }
    Ok(context.load(ptx.as_bytes())?)
}
