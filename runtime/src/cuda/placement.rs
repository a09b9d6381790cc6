//! Finds a GPU for each device of a plan, and checks that it can run the plan before any work starts.

use super::driver::{Context, Driver, Function, Gpu, Module};
use super::error::CudaError;
use super::ptx::{directive, driver_for, target};
use crate::error::{Error, Result};
use crate::hosts::World;
use crate::options::Options;
use crate::steps::Library;
use crate::substitute::memory;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use tg_ir::ids::KernelId;
use tg_ir::kernel::{CublasGemm, TmaDescriptor};
use tg_ir::plan::{CodeImage, Launch, Plan, ProgramTarget};
use tg_ir::units::Bytes;

/// A GPU with the kernels of all the devices that are on it.
pub struct Site {
    pub context: Arc<Context>,
    /// For each kernel of the plan that is launched here.
    pub functions: Vec<Option<Loaded>>,
    _modules: Vec<Module>,
    /// The sum of the arenas.
    needed: Bytes,
}

#[derive(Clone)]
pub struct Loaded {
    pub function: Function,
    /// The buffers of one copy of its nest.
    pub buffers: usize,
    pub maps: Vec<TmaDescriptor>,
    pub library: Option<CublasGemm>,
}

impl Site {
    pub fn too_little_memory(&self, free: u64) -> Error {
        Error::Memory {
            what: format!("on {}, the plan", self.context.gpu),
            needed: self.needed,
            free: Some(Bytes(free)),
        }
    }
}

/// The driver's number for the GPU of each of this process's ranks, if there were enough. On one host, device `d` of the
/// topology is GPU `d`. On several, the processes of each host take its GPUs in order. A process that sees just as many as
/// it drives has been given its own.
fn ordinals(plan: &Plan, local: &[usize], world: Option<&World>, visible: usize) -> Vec<usize> {
    let by_number = || local.iter().map(|&rank| plan.mesh.devices[rank].index()).collect();
    let Some(world) = world else { return by_number() };
    let before = world.neighbours.iter().filter(|&&other| other < world.process).count() * local.len();
    match () {
        () if visible == local.len() => (0..local.len()).collect(),
        () if world.neighbours.len() == world.processes => by_number(),
        () => (before..before + local.len()).collect(),
    }
}

/// The site of each of the `local` ranks. If devices may share, GPUs are counted modulo their number. `library` says whether
/// NCCL is to be used, given how many GPUs are.
pub fn place(
    plan: &Plan,
    options: &Options,
    local: &[usize],
    library: impl FnOnce(usize) -> Result<Library>,
) -> Result<(Vec<Arc<Site>>, Library)> {
    let driver = Driver::open()?;
    let ordinals = ordinals(plan, local, options.world.as_deref(), driver.gpus);
    let needed = ordinals.iter().max().filter(|_| !options.oversubscribe).map_or(1, |last| last + 1);
    if driver.gpus < needed {
        return Err(CudaError::TooFewGpus { needed, found: driver.gpus }.into());
    }
    let ordinals: Vec<usize> = ordinals.into_iter().map(|ordinal| ordinal % driver.gpus).collect();
    let mut tenants: BTreeMap<usize, Vec<usize>> = BTreeMap::new();
    local.iter().zip(&ordinals).for_each(|(&rank, &ordinal)| tenants.entry(ordinal).or_default().push(rank));

    let library = library(tenants.len())?;

    // Creating a context takes a good part of a second, so what needs none is checked first, for all GPUs.
    let mut sites = Vec::new();
    for (&ordinal, ranks) in &tenants {
        let (gpu, kernels) = (driver.gpu(ordinal)?, launched(plan, ranks));
        check_architecture(plan, ranks, &kernels, &gpu)?;
        sites.push((
            gpu,
            kernels,
            Bytes(ranks.iter().fold(0, |sum, &rank| memory(plan, rank, library).0.saturating_add(sum))),
        ));
    }
    let open = |(gpu, kernels, needed): (Gpu, BTreeSet<KernelId>, Bytes)| {
        let mut site = Site { context: Context::new(gpu)?, functions: vec![], _modules: vec![], needed };
        let free = site.context.free_bytes()?;
        if free < needed.0 {
            return Err(site.too_little_memory(free));
        }
        (site.functions, site._modules) = load(plan, &kernels, &site.context, driver)?;
        Ok((site.context.gpu.ordinal, Arc::new(site)))
    };
    let sites: BTreeMap<usize, Arc<Site>> = sites.into_iter().map(open).collect::<Result<_>>()?;
    Ok((ordinals.iter().map(|ordinal| Arc::clone(&sites[ordinal])).collect(), library))
}

fn launched(plan: &Plan, ranks: &[usize]) -> BTreeSet<KernelId> {
    let programs: BTreeSet<usize> = ranks.iter().map(|&rank| plan.ranks[rank].program).collect();
    let procedures = programs.into_iter().flat_map(|program| &plan.programs[program].procedures);
    procedures.flat_map(|procedure| procedure.counted()).filter_map(|(each, _)| each.kind.kernel()).collect()
}

fn check_architecture(plan: &Plan, ranks: &[usize], kernels: &BTreeSet<KernelId>, gpu: &Gpu) -> Result<()> {
    let wrong =
        |needed, exactly| CudaError::Architecture { needed, exactly, gpu: gpu.to_string(), found: gpu.capability };
    for &rank in ranks {
        let ProgramTarget::Cuda { capability } = plan.program(rank).target else { return Err(Error::MixedTargets) };
        if gpu.capability < capability {
            return Err(wrong(capability, false).into());
        }
    }
    for code in plan.code.iter().filter(|code| code.kernels.iter().any(|kernel| kernels.contains(kernel))) {
        if let CodeImage::Cuda { ptx, .. } = &code.image
            && let Some((capability, true)) = target(ptx)
            && capability != gpu.capability
        {
            return Err(wrong(capability, true).into());
        }
    }
    for kernel in kernels.iter().map(|id| &plan.kernels[id.index()]) {
        if let Launch::Cuda { shared_bytes: needed, .. } = kernel.launch
            && needed > gpu.shared_bytes
        {
            let (kernel, found) = (kernel.name.clone(), gpu.shared_bytes);
            return Err(CudaError::SharedMemory { kernel, needed, gpu: gpu.to_string(), found }.into());
        }
    }
    Ok(())
}

fn load(
    plan: &Plan,
    kernels: &BTreeSet<KernelId>,
    context: &Arc<Context>,
    driver: Driver,
) -> Result<(Vec<Option<Loaded>>, Vec<Module>)> {
    let _entered = context.enter()?;
    let (mut functions, mut modules) = (vec![None; plan.kernels.len()], Vec::new());
    for code in plan.code.iter().filter(|code| code.kernels.iter().any(|kernel| kernels.contains(kernel))) {
        let CodeImage::Cuda { capability, ptx, cubin } = &code.image else { return Err(Error::MixedTargets) };
        // A cubin runs only within its major architecture, and a driver may refuse one from a newer toolkit.
        let cubin = cubin.as_ref().filter(|_| capability / 10 == context.gpu.capability / 10);
        let module =
            match (cubin.and_then(|cubin| context.load(cubin).ok()), directive(ptx, ".version").and_then(driver_for)) {
                (Some(module), _) => module,
                (None, Some(needed)) if needed > driver.version => {
                    return Err(CudaError::OldDriver { needed, found: driver.version }.into());
                }
                (None, _) => context.load(ptx.as_bytes())?,
            };
        for id in code.kernels.iter().filter(|id| kernels.contains(id)) {
            let kernel = &plan.kernels[id.index()];
            let Launch::Cuda { grid, block, shared_bytes } = kernel.launch else { return Err(Error::MixedTargets) };
            let (function, buffers) =
                (module.function(&kernel.name, grid, block, shared_bytes)?, kernel.nest.buffers.len());
            functions[id.index()] =
                Some(Loaded { function, buffers, maps: kernel.tma_descriptors.clone(), library: kernel.library });
        }
        modules.push(module);
    }
    Ok((functions, modules))
}
