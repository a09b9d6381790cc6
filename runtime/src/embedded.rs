//! The small tensors of an imported model that its plan holds, and what becomes of other values that the user gives for them.

use crate::error::{Error, Result, Role};
use crate::tensors::{Overlay, SharedSource, TensorSource};
use std::collections::{BTreeMap, HashSet};
use std::rc::Rc;
use tg_ir::module::StorageKind;
use tg_ir::plan::{Embedded, Plan, Port};
use tg_ir::tensor::Tensor;

/// For each of `embedded`, the tensor that `source` has of its name, if any, in its type.
pub fn given<'a>(
    embedded: impl IntoIterator<Item = &'a Embedded>,
    source: &dyn TensorSource,
    role: Role,
) -> Result<Vec<(&'a Embedded, Tensor)>> {
    // A source that makes tensors up has no names, and must not make these up.
    let names: HashSet<&str> = source.names().into_iter().collect();
    let mut given = Vec::new();
    for constant in embedded.into_iter().filter(|constant| names.contains(constant.name.as_str())) {
        let ty = &constant.tensor.ty;
        let mut port = Port::unplaced(&constant.name, ty.clone());
        // NumPy and its writers turn a scalar into a vector of one at many a step.
        if let Some(view) = source.find(&port)?
            && ty.elements() == 1
            && view.shape().iter().all(|&size| size == 1)
        {
            port.ty.shape = view.shape().into();
        }
        given.push((constant, Tensor { ty: ty.clone(), bytes: source.tensor(role, &port)?.bytes }));
    }
    Ok(given)
}

/// The values of `embedded`, with those of `source` in the place of any that are not fixed. It may not contradict the others.
pub fn resolve<'a>(
    embedded: impl IntoIterator<Item = &'a Embedded> + Clone,
    source: &dyn TensorSource,
    role: Role,
) -> Result<BTreeMap<String, Tensor>> {
    let mut values = BTreeMap::new();
    for constant in embedded.clone() {
        values.insert(constant.name.clone(), constant.tensor.clone());
    }
    for (constant, tensor) in given(embedded, source, role)? {
        if constant.is_fixed && tensor != constant.tensor {
            return Err(Error::Contradiction { role, name: constant.name.clone() });
        }
        values.insert(constant.name.clone(), tensor);
    }
    Ok(values)
}

/// The params whose values are not in the plan.
pub fn params_to_read(plan: &Plan) -> Vec<&Port> {
    let embedded: HashSet<&String> = plan.embedded.iter().map(|constant| &constant.name).collect();
    let params = plan.storage.iter().filter(|stored| stored.kind == StorageKind::Param);
    params.map(|param| &param.port).filter(|port| !embedded.contains(&port.name)).collect()
}

/// `weights`, with what `inputs` has for the inputs that a model declares with a default. Those are params or constants of
/// the plan.
pub(crate) fn with_optional_inputs<'a>(
    plan: &Plan,
    weights: SharedSource<'a>,
    inputs: &dyn TensorSource,
) -> Result<SharedSource<'a>> {
    let names: HashSet<&str> = inputs.names().into_iter().collect();
    let given: HashSet<&String> = plan.optional_inputs.iter().filter(|name| names.contains(name.as_str())).collect();
    if given.is_empty() {
        return Ok(weights);
    }
    let constants = plan.embedded.iter().filter(|constant| given.contains(&constant.name));
    let mut values = resolve(constants, inputs, Role::Inputs)?;
    for port in params_to_read(plan).into_iter().filter(|port| given.contains(&port.name)) {
        values.insert(port.name.clone(), inputs.tensor(Role::Inputs, port)?);
    }
    Ok(Rc::new(Overlay::<SharedSource<'a>> { preferred: Rc::new(values), fallback: weights }))
}
