//! Made-up tensors. An element depends only on the seed, the tensor's name and its position, so each device can make
//! its own shard and every topology sees the same values.

use super::{Data, Format, TensorSource, TensorView};
use crate::error::Result;
use tg_ir::check::Interval;
use tg_ir::plan::{Port, ValueDomain};
use tg_ir::tensor::Tensor;
use tg_ir::types::{DType, Scalar};

/// A source that has every tensor.
///
/// Floats are uniform about zero, or about one if they must be positive. Integers that index something are in range, and other integers are small.
#[derive(Clone, Copy, Debug)]
pub struct Random {
    seed: u64,
    scaled: bool,
}

impl Random {
    /// Floats have variance 1.
    pub fn inputs(seed: u64) -> Self {
        Self { seed, scaled: false }
    }

    /// Floats are scaled so that multiplying by a matrix does not grow its operand, whichever way round it is used.
    /// That keeps deep models finite.
    pub fn weights(seed: u64) -> Self {
        Self { seed, scaled: true }
    }

    fn generator(self, port: &Port) -> Generator {
        let key = port.name.bytes().fold(mix(self.seed), |key, byte| mix(key ^ u64::from(byte)));
        let (dtype, longest) = (port.ty.dtype, port.ty.shape.iter().fold(1, |longest, &size| size.max(longest)));
        let amplitude = match port.ty.rank() {
            _ if !self.scaled => 3f64.sqrt(),
            0 | 1 => 1.0,
            _ => (3.0 / longest.max(port.ty.elements() / longest) as f64).sqrt(),
        };
        let integers = match (dtype, port.domain) {
            (DType::Bool, _) => Interval::new(0, 1),
            (_, ValueDomain::Integers(wanted)) => {
                wanted.intersection(Interval::of_type(dtype)).unwrap_or(Interval::new(0, 0))
            }
            (DType::U8, _) => Interval::new(0, 16),
            _ => Interval::new(-8, 8),
        };
        let count = integers.greatest.abs_diff(integers.least).saturating_add(1);
        let (centre, amplitude) = if port.domain == ValueDomain::Positive { (1.0, 0.5) } else { (0.0, amplitude) };
        Generator { key, dtype, centre, amplitude, least: integers.least, count }
    }
}

impl TensorSource for Random {
    fn names(&self) -> Vec<&str> {
        Vec::new()
    }

    fn find(&self, port: &Port) -> Result<Option<TensorView<'_>>> {
        let format = Format { element: port.ty.dtype.into(), shape: port.ty.shape.clone(), column_major: false };
        Ok(Some(TensorView { format, data: Data::Random(self.generator(port)) }))
    }
}

/// The tensor that [`Random::weights`] has for a port.
pub fn random_tensor(port: &Port, seed: u64) -> Tensor {
    let mut tensor = Tensor::zeros(port.ty.clone());
    Random::weights(seed).generator(port).fill(0, &mut tensor.bytes);
    tensor
}

#[derive(Clone, Copy)]
pub struct Generator {
    key: u64,
    dtype: DType,
    /// Floats are within `amplitude` of `centre`.
    centre: f64,
    amplitude: f64,
    /// Integers are in `least..least + count`.
    least: i64,
    count: u64,
}

impl Generator {
    pub fn fill(&self, first: u64, out: &mut [u8]) {
        let bits = (first..).map(|position| mix(self.key.wrapping_add(position.wrapping_mul(GOLDEN))));
        let float = |bits: u64| self.centre + bits as i64 as f64 * (self.amplitude / (1u64 << 63) as f64);
        if self.dtype == DType::F32 {
            return bits.zip(out.as_chunks_mut().0).for_each(|(bits, out)| *out = (float(bits) as f32).to_le_bytes());
        }
        for (bits, out) in bits.zip(out.chunks_exact_mut(self.dtype.size() as usize)) {
            let integer = || self.least.wrapping_add(((u128::from(bits) * u128::from(self.count)) >> 64) as i64);
            let value = if self.dtype.is_float() { Scalar::Float(float(bits)) } else { Scalar::Int(integer()) };
            value.write(self.dtype, out);
        }
    }
}

const GOLDEN: u64 = 0x9e37_79b9_7f4a_7c15;

/// One step of SplitMix64 (Steele, Lea and Flood, 2014).
fn mix(state: u64) -> u64 {
    let mut bits = state.wrapping_add(GOLDEN);
    bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ bits >> 31
}
