//! The cost model: how long a kernel takes on a device, and a transfer over the links that it crosses.
//!
//! The formulas are here, and their fitted constants in the topology's devices and links. `docs/cost-model.md` gives
//! both, with the error against published timings.
//!
//! | Module | Gives the time of |
//! | --- | --- |
//! | `roofline` | a launch, of arithmetic and of memory traffic on one device |
//! | `kernel` | a kernel that is known only by its sizes, as the search knows it |
//! | `nest` | a kernel of a plan |
//! | `bottleneck`, `fabric` | a pattern of traffic among groups of devices |
//! | `collective` | a collective under each of a library's algorithms |
//! | `rounds` | one round of tg's own algorithms |

mod bottleneck;
mod collective;
mod fabric;
mod kernel;
mod nest;
mod roofline;
mod rounds;

pub use collective::{LibraryAlgorithm, LibraryChoice};
pub use fabric::Fabric;
pub use kernel::{KernelWork, causal_share, kernel_time};
pub use nest::KernelCost;
pub use roofline::launch_time;

pub(crate) use bottleneck::pipeline_fill_time;
pub(crate) use roofline::{copy_time, memory_time, power_throttled};
pub(crate) use rounds::RoundCostModel;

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
    let devices = topology.machine_types().flat_map(|(machine, _)| machine.devices());
    let bases: BTreeSet<Basis> = devices.map(|device| device.basis).collect();
    let phrases: Vec<&str> = bases.into_iter().map(basis_phrase).collect();
    phrases.join(" and ")
}

fn basis_phrase(basis: Basis) -> &'static str {
    match basis {
        Basis::Published => "published cuBLAS and NCCL figures",
        Basis::Nominal => "typical CPU speeds, not measured here",
        Basis::Stated => "the speeds stated in the topology file",
        Basis::Measured => "speeds measured by `tg topo detect --measure`",
        Basis::Profiled => "speeds measured in a profile",
    }
}
