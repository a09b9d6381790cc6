//! How unlike devices share the work along each axis of a mesh.

use crate::reserve::likely_capacity;
use crate::sharding::AxisShares;
use tg_ir::ids::{AxisId, DeviceId};
use tg_ir::layout::Mesh;
use tg_ir::units::Bytes;
use tg_topology::{Device, Topology};

/// Proportions are whole numbers that add up to about this.
const WHOLE: f64 = 1e6;
/// The share of its memory that a device may give to stored tensors.
const STORABLE_SHARE: f64 = 0.9;
/// Shards follow a user's weights if they are within this factor of them.
const WEIGHT_TOLERANCE: f64 = 1.01;

/// What work might be shared in proportion to.
const RATES: [fn(&Device) -> f64; 5] =
    [speed, |_| 1.0, |device| device.speeds.f32.0, |device| device.speeds.memory.0, |device| device.memory.0 as f64];

/// The user's weight, or else the sustained rate of matmuls.
pub fn speed(device: &Device) -> f64 {
    let peak = device.speeds.tensor.unwrap_or(device.speeds.f32).0;
    device.weight.unwrap_or(peak * device.fitted.matmul_efficiency * device.fitted.throttled_share)
}

/// For each axis, the proportions in which it might cut; the likeliest first. A user's weights are the only ones. Others
/// follow arithmetic or bandwidth, with no device given more of the `stored` bytes than it can hold.
pub fn axis_shares(topology: &Topology, mesh: &Mesh, stored: f64, limit: Option<Bytes>) -> Vec<Vec<AxisShares>> {
    let devices: Vec<&Device> = mesh.devices.iter().map(|&device| topology.device(device)).collect();
    let are_alike = devices.iter().all(|&device| std::ptr::eq(device, devices[0]) || device == devices[0]);
    let has_weights = devices.iter().any(|device| device.weight.is_some());
    let mut all = Vec::with_capacity(mesh.axes.len());
    for axis in mesh.axis_ids() {
        let size = mesh.size(axis);
        let mut candidates: Vec<Vec<f64>> = Vec::new();
        if mesh.pipeline() == Some(axis) || are_alike {
            candidates.push(vec![1.0; size]);
        } else if has_weights {
            candidates.push(over_slices(mesh, axis, &devices, |device| device.weight.unwrap_or(1.0), |a, b| a + b));
        } else {
            let of_slice = stored.max(1.0) * size as f64 / devices.len() as f64;
            let storable =
                |device: &Device| STORABLE_SHARE * likely_capacity(device, mesh.axes.len(), limit).0 as f64 / of_slice;
            let room = over_slices(mesh, axis, &devices, storable, f64::min);
            // The slowest device of a slice sets its pace, unless another axis evens that out.
            for rate in RATES {
                for rates in [
                    over_slices(mesh, axis, &devices, rate, |a, b| a + b),
                    over_slices(mesh, axis, &devices, rate, f64::min),
                ] {
                    candidates.extend([within_room(&rates, &room), rates]);
                }
            }
        }
        let mut shares: Vec<AxisShares> = Vec::new();
        for each in candidates.iter().map(|rates| shares_of(rates)) {
            if !shares.contains(&each) {
                shares.push(each);
            }
        }
        all.push(shares);
    }
    all
}

/// Whether cutting each axis in its first proportions gives every device the share that a user's weight asks for.
pub fn follows_weights(topology: &Topology, mesh: &Mesh, shares: &[Vec<AxisShares>]) -> bool {
    let weight = |rank: usize| topology.device(mesh.devices[rank]).weight;
    let load_for_weight = |rank: usize| {
        let along_axes = mesh.axis_ids().zip(shares).map(|(axis, shares)| match &shares[0] {
            AxisShares::Even(_) => 1.0,
            AxisShares::Proportional(weights) => weights[mesh.coordinate(rank, axis)] as f64,
        });
        along_axes.product::<f64>() / weight(rank).unwrap_or(1.0)
    };
    let ranks = 0..mesh.devices.len();
    let loads = ranks.clone().map(load_for_weight);
    let is_unweighted = ranks.clone().all(|rank| weight(rank).is_none()) || mesh.pipeline().is_some();
    is_unweighted || loads.clone().fold(0.0, f64::max) <= WEIGHT_TOLERANCE * loads.fold(f64::INFINITY, f64::min)
}

/// For each coordinate of an axis, a measure of all the devices that have it.
fn over_slices(
    mesh: &Mesh,
    axis: AxisId,
    devices: &[&Device],
    measure: impl Fn(&Device) -> f64,
    join: fn(f64, f64) -> f64,
) -> Vec<f64> {
    let mut slices: Vec<Option<f64>> = vec![None; mesh.size(axis)];
    for (rank, device) in devices.iter().enumerate() {
        let slice = &mut slices[mesh.coordinate(rank, axis)];
        *slice = Some(slice.map_or(measure(device), |so_far| join(so_far, measure(device))));
    }
    slices.into_iter().flatten().collect()
}

fn shares_of(rates: &[f64]) -> AxisShares {
    let total: f64 = rates.iter().sum();
    let weights: Vec<u64> = rates.iter().map(|rate| ((rate / total * WHOLE).round() as u64).max(1)).collect();
    if weights.iter().all(|&weight| weight == weights[0]) {
        AxisShares::Even(rates.len())
    } else {
        AxisShares::Proportional(weights)
    }
}

/// Shares in proportion to `rates`, except that none is more than its `room`, as far as that can be.
fn within_room(rates: &[f64], room: &[f64]) -> Vec<f64> {
    let mut is_full = vec![false; rates.len()];
    loop {
        let taken: f64 = (0..rates.len()).filter(|&at| is_full[at]).map(|at| room[at]).sum();
        let other_rates: f64 = (0..rates.len()).filter(|&at| !is_full[at]).map(|at| rates[at]).sum();
        let level = (1.0 - taken) / other_rates;
        match (0..rates.len()).find(|&at| !is_full[at] && rates[at] * level > room[at]) {
            Some(at) => is_full[at] = true,
            None => return (0..rates.len()).map(|at| if is_full[at] { room[at] } else { rates[at] * level }).collect(),
        }
    }
}

/// The first of the fastest of some devices.
pub fn fastest<'a>(topology: &'a Topology, devices: &[DeviceId]) -> &'a Device {
    let all = devices.iter().rev().map(|&device| topology.device(device));
    all.max_by(|a, b| speed(a).total_cmp(&speed(b))).expect("there is a device")
}
