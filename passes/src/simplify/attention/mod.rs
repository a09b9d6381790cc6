//! Goes between the fused attention op and the plain ops that mean the same.
//!
//! | Module | Job |
//! | --- | --- |
//! | `pattern` | Matches a matmul of values with the softmax of a scaled and masked matmul, however it was spelt |
//! | `dimensions` | Tells the batch, heads, queries and keys of those two matmuls from their subscripts |
//! | `causality` | Tells whether its mask is causal |
//! | `rewrite` | Builds the fused op for a match |
//! | `unfuse` | Builds plain ops for a fused op |

mod causality;
mod dimensions;
mod pattern;
mod rewrite;
mod unfuse;

pub use causality::read_causality;
pub use pattern::{AttentionMatch, find_all};
pub use rewrite::build_fused;
pub use unfuse::build_unfused;

use tg_ir::types::{DType, TensorType};

/// Wider heads would not fit the shared memory of every GPU.
const MAX_HEAD_DIM: u64 = 256;

/// Whether the flash attention kernels take queries of this type, whose last dimension is the head's.
pub fn has_kernel(queries: &TensorType) -> bool {
    queries.dtype != DType::F64 && (1..=MAX_HEAD_DIM).contains(&queries.shape[queries.rank() - 1])
}
