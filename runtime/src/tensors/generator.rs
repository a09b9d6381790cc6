//! A counter-based generator of a tensor's elements, on SplitMix64 (Steele, Lea and Flood, 2014).

use tg_ir::check::Interval;
use tg_ir::types::{DType, Scalar};

const GOLDEN_GAMMA: u64 = 0x9e37_79b9_7f4a_7c15;

/// One step of SplitMix64.
fn split_mix(state: u64) -> u64 {
    let mut bits = state.wrapping_add(GOLDEN_GAMMA);
    bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ bits >> 31
}

/// The key of a tensor's stream of numbers.
pub fn stream_key(seed: u64, name: &str) -> u64 {
    name.bytes().fold(split_mix(seed), |key, byte| split_mix(key ^ u64::from(byte)))
}

#[derive(Clone, Copy)]
pub struct RandomGenerator {
    pub key: u64,
    pub dtype: DType,
    /// Floats are within `amplitude` of `centre`.
    pub centre: f64,
    pub amplitude: f64,
    pub integers: Interval,
}

impl RandomGenerator {
    /// Fills `out` with the elements from the position `first` on.
    pub fn fill(&self, first: u64, out: &mut [u8]) {
        let words = (first..).map(|position| split_mix(self.key.wrapping_add(position.wrapping_mul(GOLDEN_GAMMA))));
        // Most weights are f32, and this loop has no dispatch on the type.
        if self.dtype == DType::F32 {
            for (word, element) in words.zip(out.as_chunks_mut().0) {
                *element = (self.float(word) as f32).to_le_bytes();
            }
            return;
        }
        for (word, element) in words.zip(out.chunks_exact_mut(self.dtype.size() as usize)) {
            let value =
                if self.dtype.is_float() { Scalar::Float(self.float(word)) } else { Scalar::Int(self.integer(word)) };
            value.write(self.dtype, element);
        }
    }

    /// As a signed number, the word is uniform within 2^63 of zero.
    fn float(&self, word: u64) -> f64 {
        self.centre + word as i64 as f64 * (self.amplitude / (1u64 << 63) as f64)
    }

    /// The high half of the word times the count is below the count, and needs no division.
    fn integer(&self, word: u64) -> i64 {
        let Interval { least, greatest } = self.integers;
        let count = greatest.abs_diff(least).saturating_add(1);
        least.wrapping_add(((u128::from(word) * u128::from(count)) >> u64::BITS) as i64)
    }
}
