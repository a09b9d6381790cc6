//! The cost model: how long a kernel takes on a device, and a transfer over the links that it crosses.
//!
//! The formulas are here, and their fitted constants in the topology's devices and links. `docs/cost-model.md` gives
//! both, with the error against published timings.

mod collective;
mod fabric;
mod kernel;
mod load;
mod nest;
mod rounds;

pub use collective::Algorithm;
pub use fabric::Fabric;
pub use kernel::{Work, causal_share, kernel_time, launch_time};
pub use nest::KernelCost;
pub use tg_ir::plan::LibraryOp as Collective;

pub(crate) use kernel::{memory_time, under_load};
pub(crate) use rounds::Rounds;

use std::collections::BTreeSet;
use tg_topology::{Basis, Topology};

/// A short phrase on what the times predicted for `topology` rest on.
///
/// ```
/// let topology = tg_topology::Topology::preset("dgx-h100")?;
/// assert_eq!(tg_passes::cost::basis(&topology), "published cuBLAS and NCCL figures");
/// # Ok::<(), tg_topology::TopologyError>(())
/// ```
pub fn basis(topology: &Topology) -> String {
    let devices = topology.designs().flat_map(|(machine, _)| machine.devices());
    let phrases = devices.map(|device| device.basis).collect::<BTreeSet<_>>().into_iter().map(|basis| match basis {
        Basis::Published => "published cuBLAS and NCCL figures",
        Basis::Nominal => "typical CPU speeds, not measured here",
        Basis::Stated => "the speeds stated in the topology file",
        Basis::Measured => "speeds measured by `tg topo detect --measure`",
        Basis::Profiled => "speeds measured in a profile",
    });
    phrases.collect::<Vec<_>>().join(" and ")
}
