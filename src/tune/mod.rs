//! `tg tune`: times the ways to run each of a plan's kernels on this machine's GPU, and what a compilation makes of that.

mod trial;

use crate::profiled::{fit, scaled};
use crate::{Error, Planned, Topology};
use serde::{Deserialize, Serialize};
use std::sync::Arc;
use tg_ir::kernel::{CublasGemm, KernelConfig, Nest};
use tg_ir::plan::Kernel;
use tg_ir::units::Seconds;
use tg_passes::select::candidates;
use tg_runtime::driver::Driver;
use tg_topology::{KernelTiming, Processor};

pub const VERSION: u64 = 2;

/// cuBLAS is preferred only if it takes less than this share of the time of tg's own kernel, which needs no library.
const LIBRARY_MARGIN: f64 = 0.98;

/// The profile that `tg tune` writes. `docs/profiles.md` has the format.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Tuning {
    pub version: u64,
    pub hardware: String,
    pub capability: u32,
    pub tf32: bool,
    pub tuned: Vec<Tuned>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Tuned {
    pub name: String,
    pub nest: Nest,
    /// The cost model's choice comes first.
    pub candidates: Vec<Candidate>,
    pub cublas_s: Option<Seconds>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Candidate {
    pub config: KernelConfig,
    pub time_s: Seconds,
}

impl Tuned {
    pub fn best(&self) -> Option<KernelTiming> {
        let own = self.candidates.iter().min_by(|a, b| a.time_s.0.total_cmp(&b.time_s.0))?;
        let library = self.cublas_s.filter(|time| time.0 < LIBRARY_MARGIN * own.time_s.0);
        Some(KernelTiming {
            config: own.config.clone(),
            uses_library: library.is_some(),
            time: library.unwrap_or(own.time_s),
        })
    }
}

/// Times the plan's kernels on GPU 0, and shows each to `progress` when it is done.
pub fn tune(planned: &Planned, progress: &mut dyn FnMut(&Tuned)) -> Result<Tuning, Error> {
    let plan = planned.outline();
    let device = planned.topology.device(plan.mesh.devices[0]);
    let Processor::Cuda { capability, tf32, .. } = device.processor else {
        return Err(Error::Tune("it times kernels on a GPU, so -t must name GPUs".into()));
    };
    let gpu = Driver::open().and_then(|driver| driver.gpu(0)).map_err(tg_runtime::Error::from)?;
    if gpu.capability != capability {
        let (name, found) = (planned.topology.name(), gpu.capability);
        return Err(Error::Tune(format!("{name} has sm_{capability}, and {gpu} is sm_{found}; try `tg topo detect`")));
    }
    let mut tuned: Vec<Tuned> = Vec::new();
    for Kernel { name, nest, .. } in &plan.kernels {
        let configs = candidates(nest, &device.processor);
        let kernel = |(number, config): (usize, &KernelConfig)| {
            Kernel::new(format!("{name}_{number}"), nest.clone(), config.clone())
        };
        let mut kernels: Vec<Kernel> = configs.iter().enumerate().map(kernel).collect();
        let gemm = CublasGemm::of(nest, tf32).filter(|_| tg_runtime::has_cublas());
        kernels.extend(gemm.map(|gemm| Kernel { library: Some(gemm), ..kernel((configs.len(), &configs[0])) }));
        let times = trial::times(kernels, device)?;
        let cublas_s = times.get(configs.len()).copied();
        let candidates = configs.into_iter().zip(times).map(|(config, time_s)| Candidate { config, time_s }).collect();
        tuned.push(Tuned { name: name.clone(), nest: nest.clone(), candidates, cublas_s });
        progress(&tuned[tuned.len() - 1]);
    }
    Ok(Tuning { version: VERSION, hardware: gpu.name, capability, tf32, tuned })
}

/// The topology whose GPUs of the tuned kind know the tuned kernels. Their speeds are fitted to those too, so that a kernel
/// that was not timed has no unfair edge.
pub fn tuned(topology: Topology, tuning: &Tuning) -> Result<Topology, Error> {
    let suits = |processor: &Processor| matches!(*processor, Processor::Cuda { capability, tf32, .. } if (capability, tf32) == (tuning.capability, tuning.tf32));
    let refuse = |cause: String| Err(Error::Profile { topology: tuning.hardware.clone(), cause });
    let Some(device) = topology.designs().flat_map(|design| design.0.devices()).find(|device| suits(&device.processor))
    else {
        let with = if tuning.tf32 { "with" } else { "without" };
        return refuse(format!("it is for sm_{} {with} --tf32", tuning.capability));
    };
    let mut timed = (*device.timed).clone();
    for own in &tuning.tuned {
        match own.best().filter(|best| own.nest.is_well_formed() && best.time.0 > 0.0) {
            Some(best) => _ = timed.insert(own.nest.timing_key(), best),
            None => return refuse(format!("its kernel {:?} is malformed", own.name)),
        }
    }
    let kernels: Vec<Kernel> =
        tuning.tuned.iter().map(|own| tg_passes::select::kernel(String::new(), &own.nest, device)).collect();
    let runs: Vec<_> = kernels.iter().map(|kernel| (kernel, 1.0, timed[&kernel.nest.timing_key()].time)).collect();
    let (factors, timed) = (fit(device, true, &runs), Arc::new(timed));
    Ok(topology.with_devices(|device| {
        if suits(&device.processor) {
            *device = tg_topology::Device { timed: Arc::clone(&timed), ..scaled(device, factors) };
        }
    }))
}
