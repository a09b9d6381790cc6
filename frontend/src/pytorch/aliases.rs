//! PyTorch's tensors, which may share memory, in terms of the graph's values, which never change.
//!
//! A **view** remembers the call that made it from its base. Writing to one undoes those calls up to the tensor that owns
//! the memory, and every other view of that is made again when it is next read.

use super::call::OperatorCall;
use super::error::{Result, invalid};
use super::importer::Importer;
use super::schema::{Strides, TensorMeta};
use crate::lower::value::ExprValue;
use std::rc::Rc;
use tg_autodiff::CustomGradient;
use tg_ir::ids::ValueId;
use tg_ir::op::Op;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TensorId(usize);

#[derive(Clone)]
pub struct View<'a> {
    pub base: TensorId,
    pub call: Rc<OperatorCall<'a>>,
    /// Which of the call's results it is.
    pub result: usize,
    /// Whether no gradient passes from it to its base.
    pub is_detached: bool,
}

struct TorchTensor<'a> {
    value: ValueId,
    /// How often its owner had been written when `value` was made.
    version: u64,
    owner: TensorId,
    view: Option<View<'a>>,
    shape: Vec<u64>,
    strides: Strides,
    device: String,
}

impl TorchTensor<'_> {
    /// The size and the stride of each dimension that has several elements.
    fn long_dims(&self) -> Vec<(u64, u64)> {
        long_dims(&self.shape, &self.strides)
    }
}

fn long_dims(shape: &[u64], strides: &Strides) -> Vec<(u64, u64)> {
    shape.iter().copied().zip(strides.steps.iter().copied()).filter(|&(size, _)| size > 1).collect()
}

/// Joins the neighbouring dimensions that one stride can walk. Two tensors for which that gives the same list visit the same
/// memory in the same order.
fn merged(dims: Vec<(u64, u64)>) -> Vec<(u64, u64)> {
    let mut runs: Vec<(u64, u64)> = Vec::new();
    for (size, stride) in dims {
        match runs.last_mut() {
            Some(run) if Some(run.1) == size.checked_mul(stride) => *run = (run.0 * size, stride),
            _ => runs.push((size, stride)),
        }
    }
    runs
}

#[derive(Default)]
pub struct TorchTensors<'a>(Vec<TorchTensor<'a>>);

impl<'a> TorchTensors<'a> {
    pub fn add(&mut self, value: ValueId, meta: Option<&TensorMeta>, view: Option<View<'a>>) -> Result<TensorId> {
        let id = TensorId(self.0.len());
        let owner = view.as_ref().map_or(id, |view| self.0[view.base.0].owner);
        let version = self.0.get(owner.0).map_or(0, |owner| owner.version);
        let (shape, strides, device) = match meta {
            Some(meta) => (meta.ty()?.shape, meta.strides()?, meta.device.kind.clone()),
            None => Default::default(),
        };
        self.0.push(TorchTensor { value, version, owner, view, shape, strides, device });
        Ok(id)
    }

    pub fn is_written(&self, tensor: TensorId) -> bool {
        self.0[tensor.0].version > 0
    }

    pub fn dense_offset(&self, tensor: TensorId) -> Option<u64> {
        let tensor = &self.0[tensor.0];
        matches!(merged(tensor.long_dims())[..], [] | [(_, 1)]).then_some(tensor.strides.offset)
    }

    /// Whether a result with the elements of `base`, in their order, can be in the same memory. If not, a reshape or a
    /// conversion has copied them.
    pub fn has_memory_of(&self, base: TensorId, result: &TensorMeta) -> Result<bool> {
        let base = &self.0[base.0];
        let dims = long_dims(&result.ty()?.shape, &result.strides()?);
        Ok(base.device == result.device.kind && merged(base.long_dims()) == merged(dims))
    }
}

impl<'a> Importer<'a> {
    /// The present value of a tensor.
    pub fn read(&mut self, id: TensorId) -> Result<ValueId> {
        let tensor = &self.tensors.0[id.0];
        let version = self.tensors.0[tensor.owner.0].version;
        let Some(view) = tensor.view.clone().filter(|_| tensor.version != version) else { return Ok(tensor.value) };
        let base = self.read(view.base)?;
        let mut value = self.view_of(&view, base)?;
        if view.is_detached {
            value = self.library.builder().copy_with_gradient(value, CustomGradient::Stop)?;
        }
        let tensor = &mut self.tensors.0[id.0];
        tensor.value = value;
        tensor.version = version;
        Ok(value)
    }

    fn view_of(&mut self, view: &View<'a>, base: ValueId) -> Result<ValueId> {
        let mut call = OperatorCall::clone(&view.call);
        call.arguments[0].1 = ExprValue::Tensor(base);
        let results = self.invoke(&call)?;
        Ok(self.library.builder().tensor(&results[view.result])?)
    }

    pub fn write(&mut self, mut id: TensorId, mut value: ValueId) -> Result<()> {
        let old = self.read(id)?;
        let builder = self.library.builder();
        if builder.ty(old) != builder.ty(value) {
            return invalid(format!("it writes {} over {}", builder.graph[value].ty, builder.graph[old].ty));
        }
        let mut written = vec![(id, value)];
        while let Some(view) = self.tensors.0[id.0].view.clone() {
            let base = self.read(view.base)?;
            value = self.with_view_replaced(&view, base, value)?;
            if view.is_detached {
                value = self.library.builder().copy_with_gradient(value, CustomGradient::Identity(base))?;
            }
            id = view.base;
            written.push((id, value));
        }
        let version = self.tensors.0[id.0].version + 1;
        for (id, value) in written {
            self.tensors.0[id.0].value = value;
            self.tensors.0[id.0].version = version;
        }
        Ok(())
    }

    /// What `base` becomes when its `view` is given the elements of `updated`.
    fn with_view_replaced(&mut self, view: &View<'a>, base: ValueId, updated: ValueId) -> Result<ValueId> {
        if let Some(undo) = view.call.operator.companion("undo", &self.library) {
            let mut call = OperatorCall { operator: undo, arguments: view.call.arguments.clone() };
            call.arguments[0].1 = ExprValue::Tensor(base);
            call.arguments.push(("updated".into(), ExprValue::Tensor(updated)));
            let results = self.invoke(&call)?;
            return Ok(self.library.builder().tensor(&results[0])?);
        }
        let viewed = self.view_of(view, base)?;
        if self.is_reshape_of(viewed, base) {
            return self.call_on_tensors("_shaped_like", &[updated, base]);
        }
        // Any other view says where its elements are when it is taken of the base's positions.
        let all_positions = self.call_on_tensors("_all_positions", &[base])?;
        let positions = self.view_of(view, all_positions)?;
        self.call_on_tensors("_written_at", &[base, positions, updated])
    }

    pub fn is_reshape_of(&mut self, value: ValueId, base: ValueId) -> bool {
        let graph = &self.library.builder().graph;
        let behind_reshapes = |mut value: ValueId| {
            while graph[value].op == Op::Reshape {
                value = graph[value].operands[0];
            }
            value
        };
        behind_reshapes(value) == behind_reshapes(base)
    }
}
