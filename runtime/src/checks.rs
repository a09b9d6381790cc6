//! The host's part in range checks: see [`tg_ir::check`].

use crate::error::{Error, Result};
use crate::tensors::zeros;
use std::collections::BTreeMap;
use tg_ir::check::{CheckedTensor, RangeCheck};
use tg_ir::plan::{Plan, Port};
use tg_ir::tensor::Tensor;

/// A copy on the host of each stored tensor that some entry checks, by its number. They are small, and are fetched with the
/// outputs of every call, so that checking them before the next takes no trip to a device.
pub type Watched = BTreeMap<usize, Tensor>;

pub fn watched(plan: &Plan) -> Result<Watched> {
    let mut all = Watched::new();
    for check in plan.entries.iter().flat_map(|entry| &entry.checks) {
        if let CheckedTensor::Stored(storage) = check.tensor {
            all.insert(storage.index(), zeros(&plan.storage[storage.index()].port)?);
        }
    }
    Ok(all)
}

/// Checks what is known before a call. A process that does not lead has no `watched` tensors.
pub fn before(plan: &Plan, entry: usize, inputs: &[(String, Tensor)], watched: Option<&Watched>) -> Result<()> {
    plan.entries[entry].checks.iter().try_for_each(|check| match (&check.tensor, watched) {
        (CheckedTensor::Input(number), _) => make(plan, check, &inputs[*number].1),
        (CheckedTensor::Stored(storage), Some(watched)) => make(plan, check, &watched[&storage.index()]),
        _ => Ok(()),
    })
}

/// Checks the tensors that a call has computed for that.
pub fn after(plan: &Plan, entry: usize, computed: &[(String, Tensor)]) -> Result<()> {
    let checks = plan.entries[entry].checks.iter().filter(|check| check.computed().is_some());
    checks.zip(computed).try_for_each(|(check, (_, tensor))| make(plan, check, tensor))
}

fn make(plan: &Plan, check: &RangeCheck<Port>, tensor: &Tensor) -> Result<()> {
    match check.rule.offender(tensor) {
        Some(value) => Err(Error::OutOfRange(check.rule.broken_by(value, &plan.files))),
        None => Ok(()),
    }
}
