//! The `.tgp` file: a fixed header, then the plan in MessagePack. `docs/plan-format.md` has the layout.
//!
//! The body names every field and variant, and no type. So a type may be renamed and its fields reordered freely. A new field
//! needs `#[serde(default)]`, and a renamed field or variant `#[serde(rename = "old")]`. `tests/compat/` holds files that
//! notice if either is forgotten.

mod v1;

use super::{InvalidPlan, Plan};
use sha2::{Digest, Sha256};

/// The version that is written. It goes up when an older tg would run a new plan wrongly, as by ignoring a field.
pub const FORMAT_VERSION: u32 = 2;

/// The first byte is not text, and the line ends show up a transfer that rewrote them.
const MAGIC: [u8; 8] = *b"\x89TGP\r\n\x1a\n";
const CHECKSUM_BYTES: usize = 32;
/// The magic, the version, the length of the body and its SHA-256.
const HEADER_BYTES: u64 = (MAGIC.len() + size_of::<u32>() + size_of::<u64>() + CHECKSUM_BYTES) as u64;

/// Why some bytes are not a plan.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum PlanFileError {
    #[error("it is not a plan; `tg compile` makes one")]
    NotAPlan,
    #[error("the plan has format version {0}, and this version of tg reads only 1 to {FORMAT_VERSION}")]
    Version(u32),
    #[error("the plan is truncated: it has {found} bytes and needs {needed}")]
    Truncated { found: u64, needed: u64 },
    #[error("the plan was altered or damaged: its checksum does not match")]
    Altered,
    #[error("the plan cannot be decoded: {0}")]
    Undecodable(String),
    #[error(transparent)]
    Invalid(#[from] InvalidPlan),
}

impl Plan {
    /// The contents of a `.tgp` file. Equal plans give equal bytes.
    pub fn to_bytes(&self) -> Vec<u8> {
        let body = rmp_serde::to_vec_named(self).expect("writing to memory cannot fail");
        let length = body.len() as u64;
        [&MAGIC[..], &FORMAT_VERSION.to_le_bytes(), &length.to_le_bytes(), &Sha256::digest(&body), &body].concat()
    }

    /// Whether `bytes` begin as a `.tgp` file does.
    pub fn has_magic(bytes: &[u8]) -> bool {
        bytes.starts_with(&MAGIC)
    }

    /// Reads the contents of a `.tgp` file, and verifies the plan.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, PlanFileError> {
        let PlanFile { version, body } = PlanFile::open(bytes)?;
        let plan = match version {
            1 => decode(&v1::migrate(body).map_err(undecodable)?)?,
            _ => decode(body)?,
        };
        plan.verify()?;
        Ok(plan)
    }
}

/// A file whose header has been checked.
struct PlanFile<'a> {
    version: u32,
    body: &'a [u8],
}

impl<'a> PlanFile<'a> {
    fn open(bytes: &'a [u8]) -> Result<Self, PlanFileError> {
        let found = bytes.len() as u64;
        let truncated_header = PlanFileError::Truncated { found, needed: HEADER_BYTES };
        let Some(rest) = bytes.strip_prefix(&MAGIC) else {
            let ends_within_magic = !bytes.is_empty() && MAGIC.starts_with(bytes);
            return Err(if ends_within_magic { truncated_header } else { PlanFileError::NotAPlan });
        };

        // The version is checked before the rest of the header, which a later version may lay out differently.
        let (version, rest) = rest.split_first_chunk().ok_or(truncated_header.clone())?;
        let version = u32::from_le_bytes(*version);
        if !(1..=FORMAT_VERSION).contains(&version) {
            return Err(PlanFileError::Version(version));
        }

        let (length, rest) = rest.split_first_chunk().ok_or(truncated_header.clone())?;
        let (checksum, body) = rest.split_first_chunk::<CHECKSUM_BYTES>().ok_or(truncated_header)?;
        let length = u64::from_le_bytes(*length);
        if (body.len() as u64) < length {
            return Err(PlanFileError::Truncated { found, needed: length.saturating_add(HEADER_BYTES) });
        }
        if body.len() as u64 > length || Sha256::digest(body)[..] != checksum[..] {
            return Err(PlanFileError::Altered);
        }
        Ok(Self { version, body })
    }
}

fn decode(body: &[u8]) -> Result<Plan, PlanFileError> {
    rmp_serde::from_slice(body).map_err(undecodable)
}

fn undecodable(error: impl std::error::Error) -> PlanFileError {
    PlanFileError::Undecodable(crate::spelling::printable(&error.to_string()))
}
