//! How many slots expert parallelism plans for, and the time that its rows take to travel.
//!
//! Routing is data. Times assume that all experts are picked equally often, so that no further round is needed.

use super::fabric::Fabric;
use super::grouped::is_cpu;
use super::reshard::packing_time;
use super::roofline::launch_time;
use super::step::exposed_time;
use tg_ir::plan::LibraryOp;
use tg_ir::units::{Bytes, Seconds};
use tg_topology::{Device, Processor};

/// A device has slots for this many times the rows that it is expected to send to a peer.
const CAPACITY_FACTOR: f64 = 1.5;
/// Few rows vary more, so it also has slots for this many standard deviations of a random routing.
const CAPACITY_DEVIATIONS: f64 = 4.0;
/// A GPU's stream drains, the host reads a count from it, and the next kernel starts. This is an allowance, and has not
/// been measured.
const HOST_ROUND_TRIP: Seconds = Seconds(20e-6);
/// The kernels that make a routing table. Each matmul is charged its share, as one of so many.
const TABLE_LAUNCHES: f64 = 30.0;
const MATMULS_PER_TABLE: f64 = 6.0;
/// Rows can travel under the gradient of a weight, and under that of its input.
const MATMULS_OF_BACKWARD_PASS: f64 = 2.0;

/// For one sender and one receiver.
#[derive(Clone, Copy, Debug)]
pub struct SlotCounts {
    pub expected_rows: u64,
    pub capacity: u64,
}

impl SlotCounts {
    /// Where the sender has so many `rows`, and the receiver this `share` of the groups.
    pub fn new(rows: u64, share: f64) -> Self {
        let mean = rows as f64 * share;
        let bound = (mean * CAPACITY_FACTOR).max(mean + CAPACITY_DEVIATIONS * mean.sqrt());
        Self { expected_rows: (mean.ceil() as u64).min(rows), capacity: (bound.ceil() as u64).min(rows).max(1) }
    }
}

/// What it adds to an instruction that the host must first read the device's memory.
pub fn host_read_time(device: &Device) -> Seconds {
    if let Processor::Cuda { .. } = device.processor { HOST_ROUND_TRIP } else { Seconds(0.0) }
}

/// What one device sends for a routed matmul.
#[derive(Clone, Copy, Debug, Default)]
pub struct RowTraffic {
    /// Of the rows of `x`, and of those of the result or of `y`.
    pub transfers: [RowTransfer; 2],
    /// Whether it is the gradient of the weights, for which no other matmul waits.
    pub can_wait: bool,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct RowTransfer {
    pub bytes: f64,
    /// How much of it this matmul is charged.
    pub share: f64,
}

impl RowTraffic {
    pub fn charged_bytes(&self) -> f64 {
        self.transfers.iter().map(|transfer| transfer.bytes * transfer.share).sum()
    }

    /// The largest tensor in slots that is sent or received.
    pub fn largest_buffer(&self) -> f64 {
        let sent = self.transfers.iter().filter(|transfer| transfer.share > 0.0);
        sent.map(|transfer| transfer.bytes * CAPACITY_FACTOR).fold(0.0, f64::max)
    }

    /// What it adds to the time of the `matmul`. `fabric` is that of the axes along which the rows travel.
    pub fn time(&self, device: &Device, fabric: &Fabric, matmul: Seconds) -> Seconds {
        // The matmul asks whether it needs further rounds.
        let mut time = host_read_time(device) + launch_time(device) * (TABLE_LAUNCHES / MATMULS_PER_TABLE);
        let mut travelling = Seconds(0.0);
        for &RowTransfer { bytes, share } in self.transfers.iter().filter(|transfer| transfer.share > 0.0) {
            travelling += fabric.library_choice(LibraryOp::AllToAll, Bytes(bytes as u64)).time * share;
            time += (host_read_time(device) + packing_time(device, bytes)) * share;
        }
        let overlaps = self.can_wait && !is_cpu(device);
        time + exposed_time(travelling, if overlaps { matmul * MATMULS_OF_BACKWARD_PASS } else { Seconds(0.0) })
    }
}
