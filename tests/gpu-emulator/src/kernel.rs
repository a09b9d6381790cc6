//! Decoded modules and kernels, and the limits that a launch must keep.

use std::sync::Arc;

use crate::isa::{self, Instruction};
use crate::launch::{Launch, volume};
use crate::machine::{Frame, GlobalMemory};
use crate::symbols::Symbols;
use crate::{Architecture, Check, Counts, Error, Fault, Target, ptx, scheduler};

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

/// One `.entry`, ready to run.
pub struct Kernel {
    name: String,
    target: Target,
    required_block: Option<[u32; 3]>,
    largest_block: Option<[u32; 3]>,
    frame: Frame,
    code: Vec<Instruction>,
}

/// Whether every extent is at least 1 and at most its limit.
fn within_limits(extents: [u32; 3], limits: [u32; 3]) -> bool {
    (0..3).all(|axis| (1..=limits[axis]).contains(&extents[axis]))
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
        let static_bytes = self.static_shared_bytes();
        let dynamic_limit =
            launch.shared_opt_in.unwrap_or(Architecture::DEFAULT_SHARED_BYTES.saturating_sub(static_bytes));
        let problem = if !self.target.runs_on(device) {
            format!("code for {} does not run on {device}", self.target)
        } else if !within_limits(grid, Architecture::MAX_GRID) {
            format!("grid {grid:?} is empty or exceeds {:?}", Architecture::MAX_GRID)
        } else if !within_limits(block, Architecture::MAX_BLOCK) {
            format!("block {block:?} is empty or exceeds {:?}", Architecture::MAX_BLOCK)
        } else if let Some(required) = self.required_block.filter(|&required| required != block) {
            format!("block {block:?} is not the {required:?} that .reqntid requires")
        } else if volume(block) > self.max_threads_per_block().into() {
            format!("block {block:?} has more than {} threads", self.max_threads_per_block())
        } else if static_bytes > Architecture::DEFAULT_SHARED_BYTES {
            format!("{static_bytes} bytes of static shared memory exceed {}", Architecture::DEFAULT_SHARED_BYTES)
        } else if dynamic_limit.saturating_add(static_bytes) > device.max_shared_bytes() {
            format!(
                "{static_bytes} + {dynamic_limit} bytes of shared memory exceed the {} of {device}",
                device.max_shared_bytes()
            )
        } else if dynamic > dynamic_limit {
            format!("{dynamic} bytes of dynamic shared memory need an opt-in above {dynamic_limit}")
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
        let given: Vec<_> = params.iter().map(Vec::len).collect();
        let declared: Vec<_> = self.param_sizes().collect();
        if given != declared {
            let problem = format!("the arguments have sizes {given:?} but the parameters have {declared:?}");
            return Err(self.located(Check::InvalidOperand.fault(problem)));
        }
        let mut packed = vec![0; self.frame.param_bytes()];
        for (range, bytes) in self.frame.params.iter().zip(params) {
            packed[range.clone()].copy_from_slice(bytes);
        }
        scheduler::run_grid(&self.code, &self.frame, launch, &packed, memory, counts)
            .map_err(|fault| self.located(fault))
    }

    fn located(&self, fault: Fault) -> Fault {
        fault.within(format_args!("kernel `{}`", self.name))
    }
}
