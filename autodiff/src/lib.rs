//! The **autodiff** pass: reverse-mode differentiation of the IR, for any front end. This crate is internal: its API may
//! change in any release.
//!
//! It appends ordinary ops to a graph, so its result can be differentiated again, and no later pass knows of gradients
//! except by their phase. Each op has a **vector-Jacobian product** (VJP), which turns the gradient of its result into
//! those of its operands. The conventions at ties and kinks are PyTorch's.
//!
//! | Module | Holds |
//! | --- | --- |
//! | `reverse` | the walk back from the loss |
//! | `custom` | how a front end stops a gradient, or has a whole function such as softmax differentiated as one |
//! | `vjp` | the rules |
//! | `accumulator` | the sum of the gradients from a value's uses |
//! | `builder` | tensors with operators, so that a rule reads like its formula |
//!
//! ```
//! let text = r#"tg-ir 1
//!     file "square.tg"
//!     param @w: f32[] at 1
//!     entry main {
//!       %w = read @w : f32[] at 1
//!       %loss = mul %w, %w : f32[] at 2
//!       output loss = %loss
//!     }"#;
//! let mut module = tg_ir::text::parse("square", text)?;
//! let w = tg_ir::ids::StorageId(0);
//! tg_autodiff::differentiate(&mut module, "main", "loss", &[w], &Default::default())?;
//! assert_eq!(module.entries[0].outputs[1].0, "w.grad");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod accumulator;
mod builder;
mod custom;
mod error;
mod reverse;
mod vjp;

pub use custom::{Composite, CustomGradient, CustomGradients, original};
pub use error::AutodiffError;
pub use reverse::{Request, backward};

use builder::BackwardBuilder;
use rustc_hash::FxHashMap;
use tg_ir::ids::{StorageId, ValueId};
use tg_ir::module::Module;
use tg_ir::op::Op;

/// The most nodes that [`differentiate`] adds.
const MOST_NODES: usize = 4_000_000;

/// Gives an entry one more output for each of `params`, named `NAME.grad`: the gradient of its output `loss`. That is zero
/// for a param that the loss does not depend on. The module is unchanged if this fails.
///
/// `custom` is what the front end said about the values of this entry, so the module must not have been simplified since.
pub fn differentiate(
    module: &mut Module,
    entry: &str,
    loss: &str,
    params: &[StorageId],
    custom: &CustomGradients,
) -> Result<(), AutodiffError> {
    if module.placed_mesh().is_some() {
        return Err(AutodiffError::Partitioned);
    }
    let Some(entry) = module.entries.iter_mut().find(|other| other.name == entry) else {
        return Err(AutodiffError::NoEntry(entry.into()));
    };
    let Some(&(_, loss)) = entry.outputs.iter().find(|(name, _)| name == loss) else {
        return Err(AutodiffError::NoOutput(loss.into()));
    };
    let mut reads: FxHashMap<StorageId, ValueId> = FxHashMap::default();
    for (value, node) in entry.graph.nodes() {
        if let Op::Read(stored) = node.op {
            reads.insert(stored, value);
        }
    }

    let mut graph = entry.graph.clone();
    let mut custom = custom.clone();
    let with_respect_to: Vec<ValueId> = params.iter().filter_map(|param| reads.get(param).copied()).collect();
    let origin = graph[loss].origin;
    let request = Request { loss, with_respect_to: &with_respect_to, origin, most_nodes: MOST_NODES };
    let gradients = backward(&mut graph, &mut custom, &request)?;

    let builder = BackwardBuilder::new(&mut graph, &mut custom, origin, MOST_NODES);
    let mut outputs = entry.outputs.clone();
    for param in params {
        let stored = &module.storage[param.index()];
        let name = format!("{}.grad", stored.name);
        if outputs.iter().any(|(other, _)| *other == name) {
            return Err(AutodiffError::OutputTaken(name));
        }
        let gradient = reads.get(param).and_then(|read| gradients.get(read));
        outputs.push((name, gradient.copied().unwrap_or_else(|| builder.zeros(&stored.ty).id)));
    }
    builder.check()?;
    entry.graph = graph;
    entry.outputs = outputs;
    Ok(())
}
