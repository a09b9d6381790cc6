//! The host's part in range checks: see [`tg_ir::check`].

use crate::error::{Error, Result};
use crate::session::InputBytes;
use crate::tensors::zeros;
use std::collections::BTreeMap;
use tg_ir::check::{CheckedTensor, RangeCheck};
use tg_ir::plan::{Plan, Port};
use tg_ir::tensor::Tensor;
use tg_ir::types::DType;

/// A copy on the host of each stored tensor that some entry checks, by its number. They are small, and are fetched with the
/// outputs of every call, so that checking them before the next takes no trip to a device.
pub type HostMirrors = BTreeMap<usize, Tensor>;

/// The mirrors that a plan needs, all zero.
pub fn allocate_mirrors(plan: &Plan) -> Result<HostMirrors> {
    let mut mirrors = HostMirrors::new();
    for check in plan.entries.iter().flat_map(|entry| &entry.checks) {
        if let CheckedTensor::Stored(storage) = check.tensor {
            mirrors.insert(storage.index(), zeros(&plan.storage[storage.index()].port)?);
        }
    }
    Ok(mirrors)
}

/// Checks what is known before a call. A process that does not lead has no `mirrors`.
pub fn check_before_call(
    plan: &Plan,
    entry: usize,
    inputs: InputBytes<'_, '_>,
    mirrors: Option<&HostMirrors>,
) -> Result<()> {
    for check in &plan.entries[entry].checks {
        match (&check.tensor, mirrors) {
            (CheckedTensor::Input(number), _) => {
                let dtype = plan.entries[entry].inputs[*number].ty.dtype;
                check_elements(plan, check, dtype, inputs(*number))?;
            }
            (CheckedTensor::Stored(storage), Some(mirrors)) => check_tensor(plan, check, &mirrors[&storage.index()])?,
            _ => {}
        }
    }
    Ok(())
}

/// Checks the tensors that a call has computed for that.
pub fn check_after_call(plan: &Plan, entry: usize, computed: &[(String, Tensor)]) -> Result<()> {
    let checks = plan.entries[entry].checks.iter().filter(|check| check.computed().is_some());
    for (check, (_, tensor)) in checks.zip(computed) {
        check_tensor(plan, check, tensor)?;
    }
    Ok(())
}

fn check_tensor(plan: &Plan, check: &RangeCheck<Port>, tensor: &Tensor) -> Result<()> {
    check_elements(plan, check, tensor.ty.dtype, &tensor.bytes)
}

fn check_elements(plan: &Plan, check: &RangeCheck<Port>, dtype: DType, bytes: &[u8]) -> Result<()> {
    match check.rule.first_violation_in(dtype, bytes) {
        Some(value) => Err(Error::OutOfRange(check.rule.broken_by(value, &plan.files))),
        None => Ok(()),
    }
}
