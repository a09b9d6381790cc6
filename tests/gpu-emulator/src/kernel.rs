//! Decoded modules and kernels, and the limits that a launch must keep.

use std::sync::Arc;

use crate::isa::{self, Instruction};
use crate::machine::{self, GlobalMemory};
use crate::symbols::{Frame, Symbols};
use crate::{Architecture, Check, Counts, Error, Fault, Target, ptx};

/// The size of the parameter space.
const MAX_PARAM_BYTES: usize = 4096;

/// A PTX module with every instruction decoded, reachable or not.
pub struct Module {
    /// The major and minor number of `.version`.
    pub version: (u32, u32),
    pub target: Target,
    kernels: Vec<Arc<Kernel>>,
}

impl Module {
    pub fn parse(text: &str) -> Result<Module, Error> {
        let unit = ptx::parse(text)?;
        let kernels = unit.entries.iter().map(|entry| Kernel::decode(&unit, entry).map(Arc::new));
        Ok(Module { version: unit.version, target: unit.target, kernels: kernels.collect::<Result<_, _>>()? })
    }

    pub fn kernel(&self, name: &str) -> Result<&Arc<Kernel>, Error> {
        self.kernels.iter().find(|kernel| kernel.name == name).ok_or_else(|| Error::NoSuchEntry(name.into()))
    }
}

/// The shape of one launch.
#[derive(Debug, Clone)]
pub struct Launch {
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub dynamic_shared_bytes: usize,
    /// The dynamic shared memory that the host opted in to. Without it, a block has 48 KiB in all.
    pub shared_opt_in: Option<usize>,
    /// The device whose limits apply; by default the module's own target.
    pub device: Option<Architecture>,
    /// Chooses the order in which blocks and warps run.
    pub seed: u64,
    /// The number of warp instructions after which a block is taken to be stuck in a loop.
    pub step_limit: u64,
}

impl Launch {
    pub fn new(grid: [u32; 3], block: [u32; 3]) -> Launch {
        Launch { grid, block, dynamic_shared_bytes: 0, shared_opt_in: None, device: None, seed: 0, step_limit: 1 << 30 }
    }

    /// Asks for dynamic shared memory, and opts in to that much.
    pub fn with_dynamic_shared(self, bytes: usize) -> Launch {
        Launch { dynamic_shared_bytes: bytes, shared_opt_in: Some(bytes), ..self }
    }
}

/// One `.entry`, ready to run.
pub struct Kernel {
    name: String,
    target: Target,
    required_block: Option<[u32; 3]>,
    largest_block: Option<[u32; 3]>,
    pub(crate) frame: Frame,
    pub(crate) code: Vec<Instruction>,
}

pub(crate) fn volume(extents: [u32; 3]) -> u64 {
    extents.iter().fold(1, |volume, &extent| u64::from(extent).saturating_mul(volume))
}

impl Kernel {
    fn decode<'a>(unit: &'a ptx::Unit<'a>, entry: &'a ptx::Entry<'a>) -> Result<Kernel, Error> {
        let mut symbols = Symbols::new(unit, entry);
        let code = entry.statements.iter().map(|statement| isa::decode(statement, &mut symbols, unit.target));
        Ok(Kernel {
            code: code.collect::<Result<_, _>>()?,
            name: entry.name.into(),
            target: unit.target,
            required_block: entry.required_block,
            largest_block: entry.largest_block,
            frame: symbols.frame,
        })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// The size of each parameter, in order.
    pub fn param_sizes(&self) -> impl Iterator<Item = usize> {
        self.frame.params.iter().map(|range| range.len())
    }

    pub fn static_shared_bytes(&self) -> usize {
        self.frame.static_shared.iter().map(|range| range.len()).sum()
    }

    pub fn local_bytes(&self) -> usize {
        self.frame.local_bytes
    }

    pub fn max_threads_per_block(&self) -> u32 {
        let declared = self.required_block.or(self.largest_block).map_or(u64::MAX, volume);
        declared.min(Architecture::MAX_THREADS_PER_BLOCK.into()) as u32
    }

    /// Checks `launch` against the limits of the device and the bounds that the kernel declares.
    pub fn check_limits(&self, launch: &Launch) -> Result<(), Fault> {
        let Launch { grid, block, dynamic_shared_bytes: dynamic, .. } = *launch;
        let device = launch.device.unwrap_or(self.target.architecture);
        let fits = |extents: [u32; 3], limits: [u32; 3]| (0..3).all(|axis| (1..=limits[axis]).contains(&extents[axis]));
        let fixed = self.static_shared_bytes();
        let allowed = launch.shared_opt_in.unwrap_or(Architecture::DEFAULT_SHARED_BYTES.saturating_sub(fixed));
        let problem = if !self.target.runs_on(device) {
            format!("code for {} does not run on {device}", self.target)
        } else if !fits(grid, Architecture::MAX_GRID) {
            format!("grid {grid:?} is empty or exceeds {:?}", Architecture::MAX_GRID)
        } else if !fits(block, Architecture::MAX_BLOCK) {
            format!("block {block:?} is empty or exceeds {:?}", Architecture::MAX_BLOCK)
        } else if let Some(required) = self.required_block.filter(|&required| required != block) {
            format!("block {block:?} is not the {required:?} that .reqntid requires")
        } else if volume(block) > self.max_threads_per_block().into() {
            format!("block {block:?} has more than {} threads", self.max_threads_per_block())
        } else if fixed > Architecture::DEFAULT_SHARED_BYTES {
            format!("{fixed} bytes of static shared memory exceed {}", Architecture::DEFAULT_SHARED_BYTES)
        } else if allowed.saturating_add(fixed) > device.max_shared_bytes() {
            format!("{fixed} + {allowed} bytes of shared memory exceed the {} of {device}", device.max_shared_bytes())
        } else if dynamic > allowed {
            format!("{dynamic} bytes of dynamic shared memory need an opt-in above {allowed}")
        } else if self.frame.param_bytes() > MAX_PARAM_BYTES {
            format!("{} bytes of parameters exceed {MAX_PARAM_BYTES}", self.frame.param_bytes())
        } else {
            return Ok(());
        };
        Err(self.located(Check::LaunchLimit.fault(problem)))
    }

    /// Runs the whole grid. `params` holds the bytes of each parameter.
    pub fn launch(&self, launch: &Launch, params: &[Vec<u8>], memory: &mut GlobalMemory) -> Result<(), Fault> {
        self.launch_counting(launch, params, memory, None)
    }

    /// Like [`Self::launch`], but slower if it is given `counts` to add to.
    pub fn launch_counting(
        &self,
        launch: &Launch,
        params: &[Vec<u8>],
        memory: &mut GlobalMemory,
        counts: Option<&mut Counts>,
    ) -> Result<(), Fault> {
        self.check_limits(launch)?;
        let (given, declared): (Vec<_>, Vec<_>) = (params.iter().map(Vec::len).collect(), self.param_sizes().collect());
        if given != declared {
            let problem = format!("the arguments have sizes {given:?} but the parameters have {declared:?}");
            return Err(self.located(Check::InvalidOperand.fault(problem)));
        }
        let mut packed = vec![0; self.frame.param_bytes()];
        for (range, bytes) in self.frame.params.iter().zip(params) {
            packed[range.clone()].copy_from_slice(bytes);
        }
        machine::run_grid(self, launch, &packed, memory, counts).map_err(|fault| self.located(fault))
    }

    fn located(&self, fault: Fault) -> Fault {
        fault.within(format_args!("kernel `{}`", self.name))
    }
}
