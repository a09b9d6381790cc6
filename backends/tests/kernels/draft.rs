//! Writes nests by hand.

use tg_ir::ids::ExprId;
use tg_ir::kernel::{Address, Affine, Expr, ExprKind, KernelBuffer, Loop, LoopRole, Nest, Store};
use tg_ir::op::Elementwise;
use tg_ir::types::{DType, Scalar};

pub struct Draft {
    pub nest: Nest,
}

impl Draft {
    pub fn new(loops: &[(LoopRole, u64)]) -> Self {
        let loops = loops.iter().map(|&(role, extent)| Loop { extent, role }).collect();
        Self { nest: Nest { buffers: Vec::new(), loops, exprs: Vec::new(), stores: Vec::new(), copies: 1 } }
    }

    pub fn dtype(&self, expr: ExprId) -> DType {
        self.nest.exprs[expr.index()].dtype
    }

    pub fn push(&mut self, kind: ExprKind, dtype: DType) -> ExprId {
        self.nest.exprs.push(Expr { kind, dtype });
        ExprId::new(self.nest.exprs.len() - 1)
    }

    pub fn constant(&mut self, number: i64, dtype: DType) -> ExprId {
        self.push(ExprKind::Constant(Scalar::Int(number).cast(dtype)), dtype)
    }

    pub fn map(&mut self, function: Elementwise, operands: &[ExprId]) -> ExprId {
        let dtypes: Vec<DType> = operands.iter().map(|&operand| self.dtype(operand)).collect();
        self.push(ExprKind::Map(function, operands.to_vec()), function.result(&dtypes).expect("the types fit"))
    }

    pub fn cast(&mut self, operand: ExprId, dtype: DType) -> ExprId {
        self.push(ExprKind::Map(Elementwise::Cast, vec![operand]), dtype)
    }

    /// An address in a new buffer that is just large enough for it.
    pub fn address(&mut self, dtype: DType, strides: &[i64]) -> Address {
        let spans = || strides.iter().zip(&self.nest.loops).map(|(stride, each)| stride * (each.extent as i64 - 1));
        let at = Affine { offset: -spans().filter(|&span| span < 0).sum::<i64>(), strides: strides.to_vec() };
        let elements = 1 + spans().map(i64::unsigned_abs).sum::<u64>();
        self.nest.buffers.push(KernelBuffer { dtype, elements, alignment: 64, prepacked_width: None });
        Address { buffer: self.nest.buffers.len() - 1, at, lookup: None, mask: None }
    }

    pub fn load(&mut self, dtype: DType, strides: &[i64]) -> ExprId {
        let address = self.address(dtype, strides);
        self.push(ExprKind::Load(address), dtype)
    }

    pub fn store(&mut self, value: ExprId, strides: &[i64]) {
        let address = self.address(self.dtype(value), strides);
        self.nest.stores.push(Store { address, value, add: false });
    }
}

/// The product of row-major matrices, either of which may be stored transposed.
pub fn matmul(dtype: DType, [m, n, k]: [u64; 3], transposed: [bool; 2]) -> Nest {
    let mut draft = Draft::new(&[(LoopRole::Row, m), (LoopRole::Column, n), (LoopRole::Reduced, k)]);
    let [m, n, k] = [m, n, k].map(|extent| extent as i64);
    let a = draft.load(dtype, &if transposed[0] { [1, 0, m] } else { [k, 0, 1] });
    let b = draft.load(dtype, &if transposed[1] { [0, k, 1] } else { [0, 1, n] });
    let product = draft.push(ExprKind::Dot(a, b), dtype);
    draft.store(product, &[n, 1, 0]);
    draft.nest
}

/// The softmax of each row of a matrix.
pub fn softmax(rows: u64, columns: u64) -> Nest {
    use tg_ir::op::Reduction::{Max, Sum};
    let mut draft = Draft::new(&[(LoopRole::Parallel, rows), (LoopRole::Reduced, columns)]);
    let x = draft.load(DType::F32, &[columns as i64, 1]);
    let greatest = draft.push(ExprKind::Reduce(Max, x), DType::F32);
    let shifted = draft.map(Elementwise::Sub, &[x, greatest]);
    let weight = draft.map(Elementwise::Exp, &[shifted]);
    let total = draft.push(ExprKind::Reduce(Sum, weight), DType::F32);
    let share = draft.map(Elementwise::Div, &[weight, total]);
    draft.store(share, &[columns as i64, 1]);
    draft.nest
}
