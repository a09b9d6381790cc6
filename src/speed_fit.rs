//! Scales a device's speeds so that the cost model gives the times that were measured for some kernels.
//!
//! A device gets two factors: one for matmuls and attention, which follow its arithmetic rate, and one for all other
//! kernels, which follow its memory's.

use tg_ir::kernel::NestKind;
use tg_ir::plan::Kernel;
use tg_ir::units::Seconds;
use tg_passes::cost::KernelCost;
use tg_topology::{Basis, Device};

/// No fit moves a speed by more than this factor.
const MAX_FACTOR: f64 = 100.0;
/// A kernel's time depends on both factors, so they are found by this many rounds of fixed-point iteration.
const ITERATIONS: usize = 12;
/// A class of kernels that took this many times less than the other says too little, and follows the other.
const NEGLIGIBLE_RATIO: f64 = 20.0;

/// How many times faster a device is than its topology says.
#[derive(Clone, Copy)]
pub struct SpeedFactors {
    pub matmul: f64,
    pub other: f64,
}

/// All runs of one kernel, and the time that they took together.
pub struct MeasuredKernel<'a> {
    pub kernel: &'a Kernel,
    pub runs: f64,
    pub time: Seconds,
}

/// The predicted and the measured time of some work, in seconds.
#[derive(Clone, Copy, Default)]
pub struct TimeTotals {
    pub predicted: f64,
    pub measured: f64,
}

impl TimeTotals {
    /// `factor`, corrected by how much faster the work was than predicted.
    pub fn corrected(self, factor: f64) -> f64 {
        let speedup = if self.measured > 0.0 { self.predicted / self.measured } else { 1.0 };
        (factor * speedup).clamp(1.0 / MAX_FACTOR, MAX_FACTOR)
    }

    fn or_if_negligible(self, other: Self) -> Self {
        if NEGLIGIBLE_RATIO * self.measured > other.measured { self } else { other }
    }
}

impl SpeedFactors {
    /// How much faster than `device` one is that ran `kernels`. With `is_cache_cold`, the last buffer of a matmul is
    /// taken to come from memory, as a weight does.
    pub fn fit(device: &Device, is_cache_cold: bool, kernels: &[MeasuredKernel<'_>]) -> Self {
        let mut factors = Self { matmul: 1.0, other: 1.0 };
        for _ in 0..ITERATIONS {
            // Times from `tg tune` would take the place of the predictions that are being fitted.
            let scaled = Device { kernel_timings: Default::default(), ..factors.apply(device) };
            let mut matmuls = TimeTotals::default();
            let mut others = TimeTotals::default();
            for &MeasuredKernel { kernel, runs, time } in kernels {
                let is_matmul = matches!(kernel.nest.kind(), NestKind::Matmul | NestKind::Attention);
                let is_weight = |buffer: usize| is_cache_cold && is_matmul && buffer + 1 == kernel.nest.buffers.len();
                let totals = if is_matmul { &mut matmuls } else { &mut others };
                totals.predicted += KernelCost::new(&scaled, kernel).time(is_weight).0 * runs;
                totals.measured += time.0;
            }
            factors.matmul = matmuls.or_if_negligible(others).corrected(factors.matmul);
            factors.other = others.or_if_negligible(matmuls).corrected(factors.other);
        }
        factors
    }

    pub fn apply(self, device: &Device) -> Device {
        let mut scaled = Device { basis: Basis::Profiled, ..device.clone() };
        let speeds = &mut scaled.speeds;
        speeds.f32 = speeds.f32 * self.matmul;
        speeds.tensor = speeds.tensor.map(|rate| rate * self.matmul);
        speeds.memory = speeds.memory * self.other;
        speeds.cache = speeds.cache * self.other;
        // Elementwise arithmetic is a share of the f32 rate, but it should follow the other kernels.
        scaled.fitted.elementwise_efficiency *= self.other / self.matmul;
        // Any throttling is already in the measured times.
        scaled.fitted.throttled_share = 1.0;
        scaled
    }
}
