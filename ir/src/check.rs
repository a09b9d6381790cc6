//! Range checks: integers that must be in range, or else the call fails.
//!
//! Kernels never trap. A lookup clips or drops a wild index, so that every device ends its program and no collective hangs,
//! and the host looks at the integers themselves. It looks at an input or a stored tensor before the call, which costs the
//! devices nothing. It fetches any other value afterwards, as it does an output.

use crate::graph::Origin;
use crate::ids::StorageId;
use crate::tensor::Tensor;
use crate::types::{DType, Scalar};
use serde::{Deserialize, Serialize};
use std::fmt;

/// `V` names a computed tensor: a value in a module, and a port in a plan.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RangeCheck<V> {
    pub tensor: CheckedTensor<V>,
    pub rule: RangeRule,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum CheckedTensor<V> {
    /// The entry's input of this number.
    Input(usize),
    /// A param or state, as it is when the call begins.
    Stored(StorageId),
    Computed(V),
}

/// What every element of a tensor must keep to.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RangeRule {
    /// What a message calls an element, such as `index` or `label`.
    pub noun: String,
    pub allowed: Vec<Interval>,
    pub origin: Origin,
}

/// The integers from `least` to `greatest`, both included.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Interval {
    pub least: i64,
    pub greatest: i64,
}

impl Interval {
    pub fn new(least: i64, greatest: i64) -> Self {
        Self { least, greatest }
    }

    /// All the values of a type of integers or bools.
    pub fn of_type(dtype: DType) -> Self {
        let (least, greatest) = dtype.limits();
        Self::new(least.as_i64(), greatest.as_i64())
    }

    pub fn contains(self, value: i64) -> bool {
        self.least <= value && value <= self.greatest
    }

    pub fn includes(self, other: Self) -> bool {
        self.least <= other.least && other.greatest <= self.greatest
    }

    /// The least interval that includes both.
    pub fn hull(self, other: Self) -> Self {
        Self::new(self.least.min(other.least), self.greatest.max(other.greatest))
    }

    pub fn intersection(self, other: Self) -> Option<Self> {
        let common = Self::new(self.least.max(other.least), self.greatest.min(other.greatest));
        (common.least <= common.greatest).then_some(common)
    }
}

impl fmt::Display for Interval {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.least == self.greatest {
            write!(f, "{}", self.least)
        } else {
            write!(f, "from {} to {}", self.least, self.greatest)
        }
    }
}

impl<V> RangeCheck<V> {
    pub fn computed(&self) -> Option<&V> {
        if let CheckedTensor::Computed(value) = &self.tensor { Some(value) } else { None }
    }

    /// The same check, with another name for a computed tensor.
    pub fn map<W>(&self, rename: impl FnOnce(&V) -> W) -> RangeCheck<W> {
        let tensor = match &self.tensor {
            CheckedTensor::Input(number) => CheckedTensor::Input(*number),
            CheckedTensor::Stored(storage) => CheckedTensor::Stored(*storage),
            CheckedTensor::Computed(value) => CheckedTensor::Computed(rename(value)),
        };
        RangeCheck { tensor, rule: self.rule.clone() }
    }
}

impl RangeRule {
    /// Whether every integer of `interval` is allowed.
    pub fn allows(&self, interval: Interval) -> bool {
        self.allowed.iter().any(|allowed| allowed.includes(interval))
    }

    /// The first element of a tensor of integers that is out of range.
    pub fn first_violation(&self, tensor: &Tensor) -> Option<i64> {
        self.first_violation_in(tensor.ty.dtype, &tensor.bytes)
    }

    pub fn first_violation_in(&self, dtype: DType, bytes: &[u8]) -> Option<i64> {
        // A batch may have millions of ids, so the usual types get loops of their own.
        match dtype {
            DType::I32 if self.allows_every_i32(bytes) => None,
            DType::I32 => self.first_out_of_range(i32_elements(bytes).map(i64::from)),
            DType::I64 if self.allows_every_i64(bytes) => None,
            DType::I64 => self.first_out_of_range(i64_elements(bytes)),
            _ => self.first_out_of_range(
                bytes.chunks_exact(dtype.size() as usize).map(|each| Scalar::read(dtype, each).as_i64()),
            ),
        }
    }

    fn first_out_of_range(&self, mut values: impl Iterator<Item = i64>) -> Option<i64> {
        values.find(|&value| !self.allowed.iter().any(|allowed| allowed.contains(value)))
    }

    /// Whether the first interval alone holds all these integers. The loop has no branch, so it is vectorised.
    fn allows_every_i32(&self, bytes: &[u8]) -> bool {
        let usual = self.allowed.first().and_then(|first| first.intersection(Interval::of_type(DType::I32)));
        let Some(Interval { least, greatest }) = usual else { return false };
        let values = i32_elements(bytes);
        values.fold(true, |all, value| all & (value >= least as i32) & (value <= greatest as i32))
    }

    /// The same for i64, which baseline x86-64 cannot compare in vectors. So it looks at the signs of differences.
    fn allows_every_i64(&self, bytes: &[u8]) -> bool {
        let Some(&Interval { least, greatest }) = self.allowed.first() else { return false };
        let values = i64_elements(bytes);
        // The two differences add up to the interval's length, so wrapping cannot make both of them positive.
        let signs = values.fold(0, |signs, value| signs | value.wrapping_sub(least) | greatest.wrapping_sub(value));
        signs >= 0
    }

    /// The error for an element with this `value`. Origins refer to `files`.
    pub fn broken_by(&self, value: i64, files: &[String]) -> OutOfRange {
        let noun = crate::spelling::printable(&self.noun);
        OutOfRange { at: self.origin.locate(files), noun, value, allowed: self.allowed.clone() }
    }
}

fn i32_elements(bytes: &[u8]) -> impl Iterator<Item = i32> {
    let (elements, _) = bytes.as_chunks();
    elements.iter().map(|&element| i32::from_le_bytes(element))
}

fn i64_elements(bytes: &[u8]) -> impl Iterator<Item = i64> {
    let (elements, _) = bytes.as_chunks();
    elements.iter().map(|&element| i64::from_le_bytes(element))
}

/// A check that failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{at}: the {noun} {value} is out of range: {}", advice(allowed))]
pub struct OutOfRange {
    /// The line of the source, or the node of an imported model.
    pub at: String,
    pub noun: String,
    pub value: i64,
    pub allowed: Vec<Interval>,
}

fn advice(allowed: &[Interval]) -> String {
    if allowed.is_empty() {
        return "there is nothing to choose from".into();
    }
    format!("it must be {}", allowed.iter().map(ToString::to_string).collect::<Vec<_>>().join(", or "))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::types::TensorType;

    #[test]
    fn the_offender_is_found_at_the_limits_of_each_type() {
        for dtype in [DType::I8, DType::I32, DType::I64] {
            let Interval { least, greatest } = Interval::of_type(dtype);
            let edges = [least, least + 1, -4, -3, -1, 0, 2, 3, greatest - 1, greatest];
            let bounds = edges.into_iter().chain([i64::MIN, i64::MAX]);
            let pairs = bounds.clone().flat_map(|low| bounds.clone().map(move |high| Interval::new(low, high)));
            for allowed in pairs.filter(|interval| interval.least <= interval.greatest) {
                let rule = RangeRule {
                    noun: "index".into(),
                    allowed: vec![allowed],
                    origin: Origin::of_node(crate::ids::FileId::new(0)),
                };
                for value in edges {
                    let tensor =
                        Tensor::from_scalars(TensorType::new(dtype, [37]), std::iter::repeat(Scalar::Int(value)));
                    let is_out = value < allowed.least || value > allowed.greatest;
                    assert_eq!(rule.first_violation(&tensor), is_out.then_some(value), "{value} in {allowed}");
                }
            }
        }
    }
}
