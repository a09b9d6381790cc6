//! The small tensors of an imported model that its plan holds, and what becomes of other values that the user gives for them.

use crate::error::{Error, Result, Role};
use crate::tensors::TensorSource;
use std::collections::{BTreeMap, HashSet};
use tg_ir::plan::{Embedded, Port};
use tg_ir::tensor::Tensor;

/// For each of `embedded`, the tensor that `source` has of its name, if any, in its type.
pub fn given<'a>(
    embedded: impl IntoIterator<Item = &'a Embedded>,
    source: &dyn TensorSource,
    role: Role,
) -> Result<Vec<(&'a Embedded, Tensor)>> {
    // A source that makes tensors up has no names, and must not make these up.
    let names: HashSet<&str> = source.names().into_iter().collect();
    let mut all = Vec::new();
    for each in embedded.into_iter().filter(|each| names.contains(each.name.as_str())) {
        let ty = &each.tensor.ty;
        let mut port = Port::unplaced(&each.name, ty.clone());
        // NumPy and its writers turn a scalar into a vector of one at many a step.
        if let Some(view) =
            source.find(&port)?.filter(|view| ty.elements() == 1 && view.shape().iter().all(|&n| n == 1))
        {
            port.ty.shape = view.shape().into();
        }
        all.push((each, Tensor { ty: ty.clone(), bytes: source.tensor(role, &port)?.bytes }));
    }
    Ok(all)
}

/// The values of `embedded`, with those of `source` in the place of any that are not fixed. It may not contradict the others.
pub fn resolve<'a>(
    embedded: impl IntoIterator<Item = &'a Embedded> + Clone,
    source: &dyn TensorSource,
    role: Role,
) -> Result<BTreeMap<String, Tensor>> {
    let mut values: BTreeMap<String, Tensor> =
        embedded.clone().into_iter().map(|each| (each.name.clone(), each.tensor.clone())).collect();
    for (each, tensor) in given(embedded, source, role)? {
        if each.is_fixed && tensor != each.tensor {
            return Err(Error::Contradiction { role, name: each.name.clone() });
        }
        values.insert(each.name.clone(), tensor);
    }
    Ok(values)
}
