//! Compares a plan's results with the reference interpreter's.
//!
//! Integers and bools must be equal, as must NaNs and infinities. Other floats must agree to within a tolerance times
//! the tensor's largest magnitude. Where larger numbers cancelled to give the tensor their magnitude counts instead, up
//! to 1, since rounding errors do not cancel with them. A tensor of NaNs with no finite element shows nothing, and fails as
//! empty.

use crate::{Error, Model};
use std::collections::{BTreeMap, BTreeSet};
use tg_ir::check::OutOfRange;
use tg_ir::ids::StorageId;
use tg_ir::interpret::{self, max_finite_magnitude};
use tg_ir::kernel::{CudaSchedule, KernelConfig};
use tg_ir::module::{Module, StorageKind};
use tg_ir::op::Op;
use tg_ir::plan::{Kernel, Plan};
use tg_ir::tensor::Tensor;
use tg_ir::types::{DType, Scalar};
use tg_runtime::{Role, Session, TensorSource};

/// The interpreter, with the params and state of one model.
pub struct ReferenceInterpreter<'a> {
    module: &'a Module,
    /// The tensors that the plan stores, in its order.
    compared: Vec<ComparedStorage>,
    storage: BTreeMap<StorageId, Tensor>,
    tolerance: f64,
}

struct ComparedStorage {
    id: StorageId,
    /// The size of the numbers that it has been computed from.
    scale: f64,
}

#[derive(Clone, Debug)]
pub struct ExpectedTensor {
    /// `output`, `param` or `state`.
    pub role: String,
    pub name: String,
    pub tensor: Tensor,
    /// The greatest error that a finite float may have.
    pub allowed: f64,
}

#[derive(Clone, Debug)]
pub struct TensorComparison {
    pub expected: ExpectedTensor,
    /// The greatest error: infinite if NaNs or infinities differ.
    pub error: f64,
    pub mismatch: Option<Mismatch>,
}

/// The elements whose error is more than is allowed.
#[derive(Clone, Copy, Debug)]
pub struct Mismatch {
    count: usize,
    /// The row-major position of the worst, and the value that it has.
    worst_position: usize,
    worst_value: Scalar,
}

/// The tolerance for a model whose narrowest float is `dtype`.
pub fn tolerance(dtype: DType) -> f64 {
    match dtype {
        DType::Bf16 => 3e-2,
        DType::F16 => 4e-3,
        DType::F32 => 1e-4,
        _ => 1e-10,
    }
}

/// The type that has as many digits as a kernel keeps of f32, if it multiplies in tf32.
pub(crate) fn tf32_precision(kernel: &Kernel) -> Option<DType> {
    let has_f32_on_tensor_cores = match kernel.config {
        KernelConfig::Cuda { schedule: CudaSchedule::MultistageGemm(gemm), .. } => gemm.element_bytes == 4,
        _ => false,
    };
    (has_f32_on_tensor_cores || kernel.library.is_some_and(|gemm| gemm.is_tf32)).then_some(DType::F16)
}

fn absolute_error(expected: Scalar, got: Scalar) -> f64 {
    match (expected, got) {
        (Scalar::Float(a), Scalar::Float(b)) if a == b || (a.is_nan() && b.is_nan()) => 0.0,
        (Scalar::Float(a), Scalar::Float(b)) if a.is_finite() && b.is_finite() => (a - b).abs(),
        (Scalar::Int(a), Scalar::Int(b)) => a.abs_diff(b) as f64,
        _ => f64::INFINITY,
    }
}

impl ExpectedTensor {
    pub fn compare(self, got: &Tensor) -> TensorComparison {
        let mut greatest_error = 0.0;
        let mut worst_position = 0;
        let mut count = 0;
        for (position, (expected, value)) in self.tensor.scalars().zip(got.scalars()).enumerate() {
            let error = absolute_error(expected, value);
            if error > greatest_error {
                greatest_error = error;
                worst_position = position;
            }
            if error > self.allowed {
                count += 1;
            }
        }
        let mismatch = match got.scalars().nth(worst_position) {
            Some(worst_value) if count > 0 => Some(Mismatch { count, worst_position, worst_value }),
            _ => None,
        };
        TensorComparison { expected: self, error: greatest_error, mismatch }
    }
}

impl TensorComparison {
    /// Whether a wrong plan would have given the same: the expected tensor has a NaN, and nothing finite.
    pub fn is_empty(&self) -> bool {
        let tensor = &self.expected.tensor;
        !tensor.scalars().any(|value| value.as_f64().is_finite())
            && tensor.scalars().any(|value| value.as_f64().is_nan())
    }

    pub fn is_ok(&self) -> bool {
        self.mismatch.is_none() && !self.is_empty()
    }
}

/// The params and state that any entry reads or writes.
fn used_storage(module: &Module) -> BTreeSet<StorageId> {
    let mut used = BTreeSet::new();
    for entry in &module.entries {
        for (_, node) in entry.graph.nodes() {
            if let Op::Read(id) = node.op {
                used.insert(id);
            }
        }
        used.extend(entry.writes.iter().map(|&(id, _)| id));
    }
    used
}

/// The tolerance of the narrowest float that the module or the plan's kernels compute in.
fn default_tolerance(module: &Module, plan: &Plan) -> f64 {
    let nodes = module.entries.iter().flat_map(|entry| entry.graph.nodes());
    let dtypes = nodes.map(|(_, node)| node.ty.dtype).chain(plan.kernels.iter().filter_map(tf32_precision));
    dtypes.map(tolerance).fold(0.0, f64::max)
}

impl<'a> ReferenceInterpreter<'a> {
    /// Reads the params and state that `plan`, a plan of `model`, uses. The tolerance defaults to that of the narrowest float.
    pub fn new(
        model: &'a Model,
        plan: &Plan,
        weights: &dyn TensorSource,
        tolerance: Option<f64>,
    ) -> Result<Self, Error> {
        let module = &model.module;
        let embedded = tg_runtime::embedded::resolve(&plan.embedded, weights, Role::Weights)?;
        let given: BTreeSet<&str> = weights.names().into_iter().filter(|name| !name.starts_with("__")).collect();
        let mut storage = BTreeMap::new();
        let mut compared = Vec::new();
        let mut compared_names = BTreeSet::new();
        for id in used_storage(module) {
            let declared = &module.storage[id.index()];
            let in_plan = plan.storage.iter().find(|stored| {
                stored.kind == declared.kind && stored.port.name == declared.name && stored.port.ty == declared.ty
            });
            // What the plan does not store does not affect the results.
            let Some(stored) = in_plan else {
                storage.insert(id, Tensor::zeros(declared.ty.clone()));
                continue;
            };
            if compared_names.insert(&declared.name) {
                compared.push(ComparedStorage { id, scale: 0.0 });
            }
            let tensor = if let Some(tensor) = embedded.get(&declared.name) {
                tensor.clone()
            } else if stored.kind == StorageKind::Param || given.contains(declared.name.as_str()) {
                weights.tensor(Role::Weights, &stored.port)?
            } else {
                // State starts at zero unless it is given.
                Tensor::zeros(declared.ty.clone())
            };
            storage.insert(id, tensor);
        }
        let tolerance = tolerance.unwrap_or_else(|| default_tolerance(module, plan));
        Ok(Self { module, compared, storage, tolerance })
    }

    /// What a call of the entry with this number gives: its outputs, and then every tensor that the plan stores.
    pub fn call(&mut self, entry: usize, inputs: &[Tensor]) -> Result<Vec<ExpectedTensor>, OutOfRange> {
        let entry = &self.module.entries[entry];
        let result = interpret::call(entry, inputs, &mut self.storage);
        if let Some((check, value)) = result.failed_check {
            return Err(entry.checks[check].rule.broken_by(value, &self.module.files));
        }
        let (output_scales, write_scales) = result.scales.split_at(entry.outputs.len());
        // The rounding errors of a write stay in the tensor through later calls, so its scale only grows.
        for (&(id, _), &scale) in entry.writes.iter().zip(write_scales) {
            if let Some(stored) = self.compared.iter_mut().find(|stored| stored.id == id) {
                stored.scale = stored.scale.max(scale);
            }
        }

        let mut expected = Vec::new();
        for (((name, _), tensor), &scale) in entry.outputs.iter().zip(result.outputs).zip(output_scales) {
            expected.push(self.expect("output".into(), name, tensor, scale));
        }
        for &ComparedStorage { id, scale } in &self.compared {
            let declared = &self.module.storage[id.index()];
            expected.push(self.expect(declared.kind.to_string(), &declared.name, self.storage[&id].clone(), scale));
        }
        Ok(expected)
    }

    /// `scale` is the size of the numbers that `tensor` was computed from.
    fn expect(&self, role: String, name: &str, tensor: Tensor, scale: f64) -> ExpectedTensor {
        let magnitude = max_finite_magnitude(&tensor.scalars().collect::<Vec<_>>()).max(scale.min(1.0));
        let allowed = if tensor.ty.dtype.is_float() { self.tolerance * magnitude } else { 0.0 };
        ExpectedTensor { role, name: name.into(), tensor, allowed }
    }

    /// Calls an entry here and in `session`, and compares the outputs and all that is stored.
    pub fn check(
        &mut self,
        session: &mut Session,
        entry: usize,
        inputs: &dyn TensorSource,
    ) -> Result<Vec<TensorComparison>, Error> {
        let signature = session.plan().entries[entry].clone();
        let mut outputs = session.call(&signature.name, inputs)?.into_iter();
        let mut input_tensors = Vec::new();
        for port in &signature.inputs {
            input_tensors.push(inputs.tensor(Role::Inputs, port)?);
        }
        // The session's call succeeded, so a range check that fails here was lost on the way to the plan.
        let all_expected = self.call(entry, &input_tensors).map_err(|error| Error::Internal {
            pass: "simplify",
            fault: format!("the plan did not notice that {error}"),
        })?;
        let mut comparisons = Vec::new();
        for expected in all_expected {
            let got = match outputs.next() {
                Some((_, output)) => output,
                None => session.stored(&expected.name)?,
            };
            comparisons.push(expected.compare(&got));
        }
        Ok(comparisons)
    }
}

impl std::fmt::Display for TensorComparison {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let ExpectedTensor { role, name, tensor, allowed } = &self.expected;
        write!(f, "{role} {name:?}: {}, greatest error {:.1e} of {allowed:.1e} allowed", tensor.ty, self.error)?;
        let Some(Mismatch { count, worst_position, worst_value }) = self.mismatch else { return Ok(()) };
        let Some(expected) = tensor.scalars().nth(worst_position) else { return Ok(()) };
        let shape = &tensor.ty.shape;
        let strides = tg_ir::types::strides(shape);
        let index: Vec<u64> =
            strides.iter().zip(shape).map(|(stride, size)| worst_position as u64 / stride % size).collect();
        write!(f, "; {count} wrong, the worst at {index:?}: {worst_value} instead of {expected}")
    }
}
