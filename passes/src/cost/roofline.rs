//! The terms of a device's roofline: how long a launch, arithmetic and memory traffic take, alone and together.

use tg_ir::types::DType;
use tg_ir::units::{Bandwidth, FlopRate, Flops, Seconds};
use tg_topology::{Device, Processor};

/// A call that keeps the tensor cores busy for this long loses half of what a very long one does to the power limit.
const HALF_THROTTLED_AFTER: Seconds = Seconds(0.03);

/// The rate of f64 on graphics chips, as a share of that of f32: they have two f64 units to a multiprocessor's 128.
const GRAPHICS_F64_SHARE: f64 = 1.0 / 64.0;

/// The rate of tf32 on tensor cores, as a share of that of the 16-bit types.
const TF32_SHARE: f64 = 0.5;

/// The rate of f64 on other processors, and of the types that have no rate of their own, as a share of that of f32.
const OTHER_TYPES_SHARE: f64 = 0.5;

/// A device as it is on average during a call of so much arithmetic, while its power limit lowers its clock.
pub fn power_throttled(device: &Device, flops: Flops) -> Device {
    let busy_seconds = device.speeds.tensor.map_or(0.0, |rate| (flops / rate).0);
    let loss = (1.0 - device.fitted.throttled_share) * busy_seconds / (busy_seconds + HALF_THROTTLED_AFTER.0);
    let mut throttled = device.clone();
    throttled.fitted.matmul_efficiency *= 1.0 - loss;
    throttled
}

/// The time of a kernel that does nothing.
pub fn launch_time(device: &Device) -> Seconds {
    device.fitted.launch
}

/// The peak rate of the units that multiply matrices of `dtype`.
pub fn peak_matmul_rate(device: &Device, dtype: DType) -> FlopRate {
    let f32_rate = device.speeds.f32;
    match (dtype, device.processor) {
        // Tensor cores take bf16 only from Ampere on.
        (DType::Bf16, Processor::Cuda { capability: ..80, .. }) => f32_rate,
        (DType::Bf16 | DType::F16, _) => device.speeds.tensor.unwrap_or(f32_rate),
        (DType::F64, Processor::Cuda { capability: 86..=89 | 120.., .. }) => f32_rate * GRAPHICS_F64_SHARE,
        (DType::F32, Processor::Cuda { capability: 80.., tf32: true, .. }) => {
            device.speeds.tensor.map_or(f32_rate, |rate| rate * TF32_SHARE)
        }
        (DType::F32, _) => f32_rate,
        _ => f32_rate * OTHER_TYPES_SHARE,
    }
}

/// The f32 lanes of a CPU's register.
pub(super) fn f32_lanes(vector_bytes: u32) -> u64 {
    u64::from(vector_bytes) / DType::F32.size()
}

/// The time of instructions outside a matmul's tiles, counted once for every element.
pub(super) fn elementwise_time(device: &Device, flops: Flops) -> Seconds {
    flops / (device.speeds.f32 * device.fitted.elementwise_efficiency)
}

/// The time of two things that go on together, such as a matmul's arithmetic and its memory traffic. The longer hides
/// most of the shorter.
pub(super) fn overlapped(device: &Device, Seconds(first): Seconds, Seconds(second): Seconds) -> Seconds {
    Seconds(first.max(second) + first.min(second) * device.fitted.unoverlapped_share)
}

/// The time to read or write `bytes`, from the cache if they fit in it.
pub fn memory_time(device: &Device, bytes: f64) -> Seconds {
    let speeds = &device.speeds;
    let Bandwidth(rate) = if bytes <= speeds.cache_bytes.0 as f64 { speeds.cache } else { speeds.memory };
    Seconds(bytes / (rate * device.fitted.memory_efficiency))
}

/// The time to read `bytes` and write them elsewhere in the same device.
pub fn copy_time(device: &Device, bytes: f64) -> Seconds {
    memory_time(device, 2.0 * bytes)
}
