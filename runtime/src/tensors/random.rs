//! Made-up tensors. An element depends only on the seed, the tensor's name and its position, so each device can make
//! its own shard and every topology sees the same values.

use super::generator::{RandomGenerator, stream_key};
use super::source::TensorSource;
use super::view::{TensorView, ViewData};
use crate::error::Result;
use tg_ir::check::Interval;
use tg_ir::plan::{Port, ValueDomain};
use tg_ir::tensor::Tensor;
use tg_ir::types::DType;

/// Floats that must be positive are this near to one.
const POSITIVE_AMPLITUDE: f64 = 0.5;
/// Signed integers that index nothing are this near to zero.
const SMALL_INTEGER: i64 = 8;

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
    pub const fn inputs(seed: u64) -> Self {
        Self { seed, scaled: false }
    }

    /// Floats are scaled so that multiplying by a matrix does not grow its operand, whichever way round it is used.
    /// That keeps deep models finite.
    pub const fn weights(seed: u64) -> Self {
        Self { seed, scaled: true }
    }

    fn generator(self, port: &Port) -> RandomGenerator {
        let is_positive = port.domain == ValueDomain::Positive;
        RandomGenerator {
            key: stream_key(self.seed, &port.name),
            dtype: port.ty.dtype,
            centre: if is_positive { 1.0 } else { 0.0 },
            amplitude: if is_positive { POSITIVE_AMPLITUDE } else { self.amplitude(port) },
            integers: integer_range(port),
        }
    }

    /// A number that is uniform within `a` of zero has the variance a²/3.
    fn amplitude(self, port: &Port) -> f64 {
        if !self.scaled {
            return 3f64.sqrt();
        }
        if port.ty.rank() < 2 {
            return 1.0;
        }
        // The greater of fan-in and fan-out, since it is not known which dimension is contracted.
        let longest = port.ty.shape.iter().fold(1, |longest, &size| size.max(longest));
        let fan = longest.max(port.ty.elements() / longest);
        (3.0 / fan as f64).sqrt()
    }
}

fn integer_range(port: &Port) -> Interval {
    match (port.ty.dtype, port.domain) {
        (DType::Bool, _) => Interval::new(0, 1),
        (dtype, ValueDomain::Integers(wanted)) => {
            wanted.intersection(Interval::of_type(dtype)).unwrap_or(Interval::new(0, 0))
        }
        (DType::U8, _) => Interval::new(0, 2 * SMALL_INTEGER),
        _ => Interval::new(-SMALL_INTEGER, SMALL_INTEGER),
    }
}

impl TensorSource for Random {
    fn names(&self) -> Vec<&str> {
        Vec::new()
    }

    fn find(&self, port: &Port) -> Result<Option<TensorView<'_>>> {
        Ok(Some(TensorView { format: (&port.ty).into(), data: ViewData::Random(self.generator(port)) }))
    }
}

/// The tensor that [`Random::weights`] has for a port.
pub fn random_tensor(port: &Port, seed: u64) -> Tensor {
    let mut tensor = Tensor::zeros(port.ty.clone());
    Random::weights(seed).generator(port).fill(0, &mut tensor.bytes);
    tensor
}
