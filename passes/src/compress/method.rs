//! The methods of compression, as `--compress` spells them.

use std::fmt;
use std::str::FromStr;

/// A way to compress gradients, read from text such as `int8` or `top-k=0.01`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Compression(pub(super) CompressionMethod);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum CompressionMethod {
    Bf16,
    Int8,
    TopK(Density),
    RandomK(Density),
}

/// The share of a gradient's elements that is sent. It is an integer so that options can be compared exactly.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Density {
    millionths: u64,
}

const MILLION: u64 = 1_000_000;
const DEFAULT_DENSITY: &str = "0.01";

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "expected bf16, int8, top-k or random-k, the last two perhaps with a share above 0 and at most 1, as in top-k=0.01"
)]
pub struct CompressionError;

impl Density {
    fn parse(text: &str) -> Result<Self, CompressionError> {
        match text.parse::<f64>() {
            Ok(share) if share > 0.0 && share <= 1.0 => {
                let millionths = (share * MILLION as f64).round() as u64;
                Ok(Self { millionths: millionths.max(1) })
            }
            _ => Err(CompressionError),
        }
    }

    /// How many elements of a row of this length are sent.
    pub fn count_of(self, row_length: u64) -> u64 {
        (row_length * self.millionths).div_ceil(MILLION)
    }
}

impl fmt::Display for Density {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.millionths as f64 / MILLION as f64)
    }
}

impl FromStr for Compression {
    type Err = CompressionError;

    fn from_str(text: &str) -> Result<Self, CompressionError> {
        let (name, density) = text.split_once('=').unwrap_or((text, DEFAULT_DENSITY));
        let has_density = text.contains('=');
        let method = match name {
            "bf16" if !has_density => CompressionMethod::Bf16,
            "int8" if !has_density => CompressionMethod::Int8,
            "top-k" => CompressionMethod::TopK(Density::parse(density)?),
            "random-k" => CompressionMethod::RandomK(Density::parse(density)?),
            _ => return Err(CompressionError),
        };
        Ok(Self(method))
    }
}

impl fmt::Display for Compression {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            CompressionMethod::Bf16 => write!(f, "bf16"),
            CompressionMethod::Int8 => write!(f, "int8"),
            CompressionMethod::TopK(density) => write!(f, "top-k={density}"),
            CompressionMethod::RandomK(density) => write!(f, "random-k={density}"),
        }
    }
}
