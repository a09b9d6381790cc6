//! Builds the nests that the tests compile.

use tg_ir::ids::ExprId;
use tg_ir::kernel::{Address, Affine, Expr, ExprKind, KernelBuffer, Loop, LoopRole, Nest, Store};
use tg_ir::op::Elementwise;
use tg_ir::types::{DType, Scalar};

pub struct TestNestBuilder {
    pub nest: Nest,
}

impl TestNestBuilder {
    pub fn new(loops: &[(LoopRole, u64)]) -> Self {
        let loops = loops.iter().map(|&(role, extent)| Loop { extent, role }).collect();
        Self {
            nest: Nest {
                buffers: Vec::new(),
                loops,
                exprs: Vec::new(),
                stores: Vec::new(),
                copies: 1,
                shard_visibility: None,
            },
        }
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
        let mut at = Affine { offset: 0, strides: strides.to_vec() };
        let mut elements = 1;
        for (stride, nest_loop) in strides.iter().zip(&self.nest.loops) {
            let distance = stride * (nest_loop.extent as i64 - 1);
            // A loop that runs backwards starts at the far end.
            at.offset -= distance.min(0);
            elements += distance.unsigned_abs();
        }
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

/// Which operands of a matmul are stored transposed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Transposes {
    pub a: bool,
    pub b: bool,
}

impl Transposes {
    pub const NEITHER: Self = Self { a: false, b: false };
    pub const A: Self = Self { a: true, b: false };
    pub const B: Self = Self { a: false, b: true };
    pub const BOTH: Self = Self { a: true, b: true };
    pub const ALL: [Self; 4] = [Self::NEITHER, Self::A, Self::B, Self::BOTH];
}

/// The matmul of row-major matrices.
pub fn matmul(dtype: DType, [m, n, k]: [u64; 3], transposes: Transposes) -> Nest {
    let mut builder = TestNestBuilder::new(&[(LoopRole::Row, m), (LoopRole::Column, n), (LoopRole::Reduced, k)]);
    let [m, n, k] = [m, n, k].map(|extent| extent as i64);
    let a = builder.load(dtype, &if transposes.a { [1, 0, m] } else { [k, 0, 1] });
    let b = builder.load(dtype, &if transposes.b { [0, k, 1] } else { [0, 1, n] });
    let dot = builder.push(ExprKind::Dot(a, b), dtype);
    builder.store(dot, &[n, 1, 0]);
    builder.nest
}

/// The softmax of each row of a matrix.
pub fn softmax(rows: u64, columns: u64) -> Nest {
    use tg_ir::op::Reduction::{Max, Sum};
    let mut builder = TestNestBuilder::new(&[(LoopRole::Parallel, rows), (LoopRole::Reduced, columns)]);
    let x = builder.load(DType::F32, &[columns as i64, 1]);
    let greatest = builder.push(ExprKind::Reduce(Max, x), DType::F32);
    let shifted = builder.map(Elementwise::Sub, &[x, greatest]);
    let weight = builder.map(Elementwise::Exp, &[shifted]);
    let total = builder.push(ExprKind::Reduce(Sum, weight), DType::F32);
    let share = builder.map(Elementwise::Div, &[weight, total]);
    builder.store(share, &[columns as i64, 1]);
    builder.nest
}
