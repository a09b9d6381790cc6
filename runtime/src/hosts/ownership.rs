//! Which process of a job drives each of a plan's ranks.

use super::{MAX_TAG, World};
use crate::error::{Error, Result};
use tg_ir::plan::Plan;

#[derive(Clone, Copy, Debug, Default)]
pub struct RankOwner {
    pub process: usize,
    /// The rank's position among those of that process.
    pub local_index: usize,
}

#[derive(Clone, Debug)]
pub struct RankOwnership {
    /// By rank.
    pub owners: Vec<RankOwner>,
    /// The ranks of this process.
    pub local: Vec<usize>,
}

impl RankOwnership {
    /// Devices go to processes in the order of their numbers, so that those of one machine stay together.
    pub fn new(plan: &Plan, world: Option<&World>) -> Result<Self> {
        let devices = plan.ranks.len();
        let process = world.map_or(0, |world| world.process);
        let processes = world.map_or(1, |world| world.processes);
        if !devices.is_multiple_of(processes) {
            let advice = "start a number that divides it, or compile with --spread for as many devices";
            return Err(Error::Hosts(format!(
                "{processes} processes cannot share a plan for {devices} devices equally: {advice}"
            )));
        }
        let per_process = devices / processes;
        let mut ranks: Vec<usize> = (0..devices).collect();
        if world.is_some() {
            ranks.sort_by_key(|&rank| plan.mesh.devices[rank]);
        }
        let mut owners = vec![RankOwner::default(); devices];
        for (position, &rank) in ranks.iter().enumerate() {
            owners[rank] = RankOwner { process: position / per_process, local_index: position % per_process };
        }
        Ok(Self { owners, local: ranks[process * per_process..][..per_process].into() })
    }

    /// Checks that the devices of a process can each use MPI by themselves: from a thread each, with a tag for each pair.
    pub fn check_mpi_threads(&self, world: &World) -> Result<()> {
        let devices = self.local.len();
        if (devices > 1 && !world.is_thread_safe) || devices * devices > MAX_TAG {
            return Err(Error::Hosts(format!(
                "this MPI cannot serve {devices} CPU devices in one process: start one for each"
            )));
        }
        Ok(())
    }

    /// The tag of the transfers from one rank to another. It is never that of the hosts' own messages.
    pub fn mpi_tag(&self, from: usize, to: usize) -> usize {
        1 + self.owners[from].local_index * self.local.len() + self.owners[to].local_index
    }
}
