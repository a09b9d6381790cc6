//! The configuration of a kernel launch.

use crate::Architecture;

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

/// The number of threads in a block, or of blocks in a grid.
pub(crate) fn volume(extents: [u32; 3]) -> u64 {
    extents.iter().fold(1, |volume, &extent| u64::from(extent).saturating_mul(volume))
}
