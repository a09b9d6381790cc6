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
use tg_ir::interpret::{self, largest};
use tg_ir::kernel::{CudaSchedule, KernelConfig};
use tg_ir::module::{Module, StorageKind};
use tg_ir::op::Op;
use tg_ir::plan::{Kernel, Plan};
use tg_ir::tensor::Tensor;
use tg_ir::types::{DType, Scalar};
use tg_runtime::{Role, Session, TensorSource};

/// The interpreter, with the params and state of one model.
pub struct Reference<'a> {
    module: &'a Module,
    /// The tensors that the plan stores, in its order, each with the size of what it was computed from.
    stored: Vec<(StorageId, f64)>,
    storage: BTreeMap<StorageId, Tensor>,
    tolerance: f64,
}

#[derive(Clone, Debug)]
pub struct Expected {
    /// `output`, `param` or `state`.
    pub role: String,
    pub name: String,
    pub tensor: Tensor,
    /// The greatest error that a finite float may have.
    pub allowed: f64,
}

#[derive(Clone, Debug)]
pub struct Comparison {
    pub expected: Expected,
    /// The greatest error: infinite if NaNs or infinities differ.
    pub error: f64,
    /// How many elements are wrong, and the position and value of the worst.
    pub wrong: Option<(usize, usize, Scalar)>,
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
pub fn rounding(kernel: &Kernel) -> Option<DType> {
    let is_own = matches!(kernel.config, KernelConfig::Cuda { schedule: CudaSchedule::MultistageGemm(own), .. } if own.element_bytes == 4);
    (is_own || kernel.library.is_some_and(|gemm| gemm.is_tf32)).then_some(DType::F16)
}

impl Expected {
    pub fn compare(self, got: &Tensor) -> Comparison {
        let distance = |(expected, got): (Scalar, Scalar)| match (expected, got) {
            (Scalar::Float(a), Scalar::Float(b)) if a == b || a.is_nan() && b.is_nan() => 0.0,
            (Scalar::Float(a), Scalar::Float(b)) if a.is_finite() && b.is_finite() => (a - b).abs(),
            (Scalar::Int(a), Scalar::Int(b)) => a.abs_diff(b) as f64,
            _ => f64::INFINITY,
        };
        let errors = || self.tensor.scalars().zip(got.scalars()).map(distance);
        let (at, error) =
            errors().enumerate().fold((0, 0.0), |worst, each| if each.1 > worst.1 { each } else { worst });
        let count = errors().filter(|&error| error > self.allowed).count();
        let wrong = got.scalars().nth(at).filter(|_| count > 0).map(|value| (count, at, value));
        Comparison { expected: self, error, wrong }
    }
}

impl Comparison {
    /// Whether a wrong plan would have given the same: the expected tensor has a NaN, and nothing finite.
    pub fn is_empty(&self) -> bool {
        let elements = || self.expected.tensor.scalars().map(Scalar::as_f64);
        !elements().any(f64::is_finite) && elements().any(f64::is_nan)
    }

    pub fn is_ok(&self) -> bool {
        self.wrong.is_none() && !self.is_empty()
    }
}

impl<'a> Reference<'a> {
    /// Reads the params and state that `plan`, a plan of `model`, uses. The tolerance defaults to that of the narrowest float.
    pub fn new(
        model: &'a Model,
        plan: &Plan,
        weights: &dyn TensorSource,
        tolerance: Option<f64>,
    ) -> Result<Self, Error> {
        let module = &model.module;
        let nodes = || module.entries.iter().flat_map(|entry| entry.graph.nodes()).map(|(_, node)| node);
        let read = nodes().filter_map(|node| if let Op::Read(id) = node.op { Some(id) } else { None });
        let written = module.entries.iter().flat_map(|entry| &entry.writes).map(|write| write.0);
        let (mut stored, mut storage) = (Vec::new(), BTreeMap::new());
        let mut listed = BTreeSet::new();
        let embedded = tg_runtime::embedded::resolve(&plan.embedded, weights, Role::Weights)?;
        let given = BTreeSet::from_iter(weights.names().into_iter().filter(|name| !name.starts_with("__")));
        for id in read.chain(written).collect::<BTreeSet<_>>() {
            let declared = &module.storage[id.index()];
            // What the plan does not store does not affect the results.
            let own = plan
                .storage
                .iter()
                .find(|own| (own.kind, &own.port.name, &own.port.ty) == (declared.kind, &declared.name, &declared.ty));
            stored.extend(own.filter(|_| listed.insert(&declared.name)).map(|_| (id, 0.0)));
            let tensor = match own {
                Some(_) if embedded.contains_key(&declared.name) => embedded[&declared.name].clone(),
                Some(own) if own.kind == StorageKind::Param || given.contains(declared.name.as_str()) => {
                    weights.tensor(Role::Weights, &own.port)?
                }
                _ => Tensor::zeros(declared.ty.clone()),
            };
            storage.insert(id, tensor);
        }
        let dtypes = nodes().map(|node| node.ty.dtype).chain(plan.kernels.iter().filter_map(rounding));
        let tolerance = tolerance.unwrap_or_else(|| dtypes.map(self::tolerance).fold(0.0, f64::max));
        Ok(Self { module, stored, storage, tolerance })
    }

    /// What a call of the entry with this number gives: its outputs, and then every tensor that the plan stores.
    pub fn call(&mut self, entry: usize, inputs: &[Tensor]) -> Result<Vec<Expected>, OutOfRange> {
        let entry = &self.module.entries[entry];
        let outcome = interpret::call(entry, inputs, &mut self.storage);
        if let Some((check, value)) = outcome.failed_check {
            return Err(entry.checks[check].rule.broken_by(value, &self.module.files));
        }
        for (write, scale) in entry.writes.iter().zip(&outcome.scales[entry.outputs.len()..]) {
            self.stored
                .iter_mut()
                .filter(|stored| stored.0 == write.0)
                .for_each(|stored| stored.1 = stored.1.max(*scale));
        }
        let expect = |role: String, name: &str, tensor: Tensor, scale: f64| {
            let size = largest(&tensor.scalars().collect::<Vec<_>>()).max(scale.min(1.0));
            Expected {
                role,
                name: name.into(),
                allowed: if tensor.ty.dtype.is_float() { self.tolerance * size } else { 0.0 },
                tensor,
            }
        };
        let outputs = entry.outputs.iter().zip(outcome.outputs).zip(&outcome.scales);
        let stored = self.stored.iter().map(|(id, scale)| {
            let declaration = &self.module.storage[id.index()];
            expect(declaration.kind.to_string(), &declaration.name, self.storage[id].clone(), *scale)
        });
        let outputs = outputs.map(|((output, tensor), &scale)| expect("output".into(), &output.0, tensor, scale));
        Ok(outputs.chain(stored).collect())
    }

    /// Calls an entry here and in `session`, and compares the outputs and all that is stored.
    pub fn check(
        &mut self,
        session: &mut Session,
        entry: usize,
        inputs: &dyn TensorSource,
    ) -> Result<Vec<Comparison>, Error> {
        let signature = session.plan().entries[entry].clone();
        let mut outputs = session.call(&signature.name, inputs)?.into_iter();
        let tensors: Result<Vec<Tensor>, _> =
            signature.inputs.iter().map(|port| inputs.tensor(Role::Inputs, port)).collect();
        let compare = |expected: Expected| match outputs.next() {
            Some((_, output)) => Ok(expected.compare(&output)),
            None => session.stored(&expected.name).map(|stored| expected.compare(&stored)),
        };
        let unnoticed =
            |error| Error::Internal { pass: "simplify", fault: format!("the plan did not notice that {error}") };
        Ok(self.call(entry, &tensors?).map_err(unnoticed)?.into_iter().map(compare).collect::<Result<_, _>>()?)
    }
}

impl std::fmt::Display for Comparison {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Expected { role, name, tensor, allowed } = &self.expected;
        write!(f, "{role} {name:?}: {}, greatest error {:.1e} of {allowed:.1e} allowed", tensor.ty, self.error)?;
        let Some(((count, at, got), expected)) =
            self.wrong.and_then(|wrong| Some((wrong, tensor.scalars().nth(wrong.1)?)))
        else {
            return Ok(());
        };
        let shape = &tensor.ty.shape;
        let index: Vec<u64> =
            tg_ir::types::strides(shape).iter().zip(shape).map(|(stride, size)| at as u64 / stride % size).collect();
        write!(f, "; {count} wrong, the worst at {index:?}: {got} instead of {expected}")
    }
}
