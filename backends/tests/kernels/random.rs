//! Seeded random nests of every kind.
//!
//! All their values are small whole numbers, so sums are exact in any order and in any type, and a kernel has to agree
//! with the reference exactly.

use crate::nest_builder::TestNestBuilder;
use fastrand::Rng;
use strum::VariantArray;
use tg_ir::ids::ExprId;
use tg_ir::kernel::{Address, Affine, ExprKind, LoopRole, Nest, NestKind, Store};
use tg_ir::op::{Elementwise, Reduction};
use tg_ir::types::{DType, Scalar};

/// Buffers hold the numbers from `-LARGEST` to `LARGEST`.
const LARGEST: i64 = 3;

pub fn data(nest: &Nest, seed: u64) -> Vec<Vec<Scalar>> {
    let mut rng = Rng::with_seed(seed);
    let mut number =
        |dtype| Scalar::Int(rng.i64(if dtype == DType::Bool { 0..=1 } else { -LARGEST..=LARGEST })).cast(dtype);
    nest.arguments().map(|(buffer, _)| (0..buffer.elements).map(|_| number(buffer.dtype)).collect()).collect()
}

/// How many loops of one role a nest may have, and how long they may be together.
struct LoopBudget {
    role: LoopRole,
    min_loops: usize,
    max_iterations: u64,
}

fn loop_budgets(kind: NestKind, rng: &mut Rng) -> Vec<LoopBudget> {
    use LoopRole::{Column, Reduced, Row, Serial};
    let parallel = |max_iterations| LoopBudget { role: LoopRole::Parallel, min_loops: 0, max_iterations };
    let required = |role, max_iterations| LoopBudget { role, min_loops: 1, max_iterations };
    match kind {
        NestKind::Pointwise => vec![parallel(6000)],
        NestKind::Reduction if rng.bool() => vec![parallel(8), required(Reduced, 3000)],
        NestKind::Reduction => vec![parallel(200), required(Reduced, 100)],
        NestKind::Matmul if rng.u8(..3) == 0 => {
            vec![parallel(3), required(Row, 8), required(Column, 150), required(Reduced, 100)]
        }
        NestKind::Matmul => vec![parallel(2), required(Row, 70), required(Column, 70), required(Reduced, 50)],
        NestKind::Attention => unreachable!("attention is tested through the compiler"),
        NestKind::Scatter => vec![parallel(300), required(Serial, 20)],
        NestKind::TopK => vec![parallel(20), required(Serial, 1), required(Reduced, 400)],
    }
}

fn random_loops(kind: NestKind, rng: &mut Rng) -> Vec<(LoopRole, u64)> {
    let mut loops = Vec::new();
    for LoopBudget { role, min_loops, max_iterations } in loop_budgets(kind, rng) {
        let is_single = kind == NestKind::TopK && role == LoopRole::Serial;
        let mut count = if is_single { 1 } else { rng.usize(1..=6).saturating_sub(3).max(1) };
        if rng.u8(..8) == 0 {
            count = min_loops;
        }
        let mut iterations_left = max_iterations;
        for later_loops in (0..count as u32).rev() {
            let max_extent = (iterations_left as f64).powf(1.5 / (1.5 + f64::from(later_loops))) as u64;
            let mut extent = rng.u64(1..=max_extent);
            // Round extents allow the wide accesses, and ragged ones need the tails.
            if rng.bool() && extent >= 8 {
                extent = extent / 8 * 8;
            }
            loops.push((role, extent));
            iterations_left /= extent;
        }
    }
    loops
}

pub fn nest(kind: NestKind, seed: u64) -> Nest {
    let mut rng = Rng::with_seed(seed);
    let loops = random_loops(kind, &mut rng);
    let mut generator = RandomNestGenerator { builder: TestNestBuilder::new(&loops), rng };
    match kind {
        NestKind::Pointwise => generator.map(),
        NestKind::Reduction => generator.rows(),
        NestKind::Matmul => generator.matmul(),
        NestKind::Attention => unreachable!("attention is tested through the compiler"),
        NestKind::Scatter => generator.scatter(),
        NestKind::TopK => generator.top_k(),
    }
    let RandomNestGenerator { builder: TestNestBuilder { mut nest }, mut rng } = generator;
    for buffer in &mut nest.buffers {
        buffer.alignment = if rng.u8(..4) == 0 { buffer.dtype.size() << rng.u8(..3) } else { 64 };
    }
    nest
}

struct RandomNestGenerator {
    builder: TestNestBuilder,
    rng: Rng,
}

impl RandomNestGenerator {
    fn one_of<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())]
    }

    fn one_in(&mut self, odds: u8) -> bool {
        self.rng.u8(..odds) == 0
    }

    fn number_type(&mut self) -> DType {
        if self.one_in(3) { DType::F32 } else { self.one_of(&DType::VARIANTS[..DType::VARIANTS.len() - 1]) }
    }

    fn loops(&self, roles: &[LoopRole]) -> Vec<usize> {
        self.builder.nest.loops_of(roles)
    }

    /// Strides that give each iteration of `loops` an element of its own.
    fn distinct_strides(&mut self, loops: &[usize]) -> Vec<i64> {
        let mut order = loops.to_vec();
        if self.rng.bool() {
            self.rng.shuffle(&mut order);
        }
        let mut strides = vec![0; self.builder.nest.loops.len()];
        let mut size = 1;
        for &number in order.iter().rev() {
            size += if self.one_in(6) { self.rng.i64(1..4) } else { 0 };
            strides[number] = if self.one_in(10) { -size } else { size };
            size *= self.builder.nest.loops[number].extent as i64;
        }
        strides
    }

    fn some_of(&mut self, loops: &[usize]) -> Vec<usize> {
        loops.iter().copied().filter(|_| !self.one_in(6)).collect()
    }

    fn is_within(&mut self, index: ExprId, end: i64) -> ExprId {
        let [zero, end] = [0, end].map(|bound| self.builder.constant(bound, self.builder.dtype(index)));
        let bounds =
            [self.builder.map(Elementwise::Le, &[zero, index]), self.builder.map(Elementwise::Lt, &[index, end])];
        self.builder.map(Elementwise::And, &bounds)
    }

    fn index(&mut self, at: Affine) -> ExprId {
        let dtype = self.one_of(&[DType::I32, DType::I64]);
        self.builder.push(ExprKind::Index(at), dtype)
    }

    /// Makes `address` pick one of several copies of its buffer, by an index that may be out of range.
    fn look_up(&mut self, address: &mut Address, loops: &[usize]) {
        let loops = self.some_of(loops);
        let dtype = self.one_of(&[DType::I32, DType::I64]);
        let strides = self.distinct_strides(&loops);
        let index = self.builder.load(dtype, &strides);
        let buffer = &mut self.builder.nest.buffers[address.buffer];
        address.lookup = Some((index, buffer.elements as i64));
        buffer.elements *= LARGEST as u64;
        address.mask = Some(self.is_within(index, LARGEST));
    }

    fn load(&mut self, dtype: DType, loops: &[usize]) -> ExprId {
        let indexing_loops = self.some_of(loops);
        let strides = self.distinct_strides(&indexing_loops);
        let mut address = self.builder.address(dtype, &strides);
        match self.rng.u8(..10) {
            // As a pad does, the address runs off both ends of the buffer.
            0 | 1 => {
                let buffer = &mut self.builder.nest.buffers[address.buffer];
                buffer.elements = (buffer.elements * 2 / 3).max(1);
                let elements = buffer.elements as i64;
                address.at.offset -= elements / 4;
                let position = self.index(address.at.clone());
                address.mask = Some(self.is_within(position, elements));
            }
            2 => {
                let loops = self.some_of(loops);
                let strides = self.distinct_strides(&loops);
                address.mask = Some(self.builder.load(DType::Bool, &strides));
            }
            3 => self.look_up(&mut address, loops),
            _ => {}
        }
        self.builder.push(ExprKind::Load(address), dtype)
    }

    /// The same type, and small again.
    fn shrunk(&mut self, value: ExprId) -> ExprId {
        let dtype = self.builder.dtype(value);
        let divisor = self.builder.constant(5, dtype);
        if dtype == DType::Bool { value } else { self.builder.map(Elementwise::Mod, &[value, divisor]) }
    }

    /// A number that depends on `loops` at most, and is made of new leaves and perhaps of those `given`.
    fn expr(&mut self, dtype: DType, loops: &[usize], given: &[ExprId], depth: u32) -> ExprId {
        use Elementwise::*;
        if depth == 0 || self.one_in(4) {
            return match self.rng.u8(..12) {
                0 => self.builder.constant(2, dtype),
                1 => {
                    let at = Affine { offset: self.rng.i64(-9..9), strides: self.distinct_strides(loops) };
                    let index = self.index(at);
                    let index = self.shrunk(index);
                    self.builder.cast(index, dtype)
                }
                2..8 if !given.is_empty() => {
                    let value = self.one_of(given);
                    self.builder.cast(value, dtype)
                }
                2 => {
                    let other = self.one_of(DType::VARIANTS);
                    let value = self.load(other, loops);
                    self.builder.cast(value, dtype)
                }
                _ => self.load(dtype, loops),
            };
        }
        let [a, b] = [0, 1].map(|_| self.expr(dtype, loops, given, depth - 1));
        match self.one_of(&[Add, Sub, Mul, Max, Min, Lt, Eq]) {
            comparison @ (Lt | Eq) => {
                let condition = self.builder.map(comparison, &[a, b]);
                let negated = self.builder.map(Neg, &[b]);
                self.builder.map(Select, &[condition, a, negated])
            }
            function => self.builder.map(function, &[a, b]),
        }
    }

    /// Like `expr`, but sure to depend on `value`.
    fn expr_using(&mut self, value: ExprId, loops: &[usize], given: &[ExprId]) -> ExprId {
        if self.builder.dtype(value) == DType::Bool || self.one_in(3) {
            return value;
        }
        let other = self.expr(self.builder.dtype(value), loops, given, 1);
        self.builder.map(Elementwise::Sub, &[value, other])
    }

    fn store(&mut self, value: ExprId, loops: &[usize]) {
        let dtype = self.one_of(DType::VARIANTS);
        let value = if self.one_in(5) { self.builder.cast(value, dtype) } else { value };
        let strides = self.distinct_strides(loops);
        self.builder.store(value, &strides);
    }

    /// Makes the only store add to what is there, as an update in place does.
    fn update_in_place(&mut self) {
        let [Store { address, value, .. }] = &self.builder.nest.stores[..] else { return };
        let address = address.clone();
        let value = *value;
        let old = self.builder.push(ExprKind::Load(address), self.builder.dtype(value));
        self.builder.nest.stores[0].value = self.builder.map(Elementwise::Max, &[old, value]);
    }

    fn map(&mut self) {
        let all = self.loops(&[LoopRole::Parallel]);
        let mut given = Vec::new();
        for number in 0..self.rng.usize(1..=2) {
            let dtype = self.number_type();
            let loops = if number == 0 { all.clone() } else { self.some_of(&all) };
            let value = self.expr(dtype, &loops, if loops == all { &given } else { &[] }, 2 - number as u32);
            self.store(value, &loops);
            given.push(value);
        }
        if self.one_in(3) {
            self.update_in_place();
        }
    }

    fn rows(&mut self) {
        let outer = self.loops(&[LoopRole::Parallel]);
        let all = self.loops(&[LoopRole::Parallel, LoopRole::Reduced]);
        let dtype = self.number_type();
        let first = self.expr(dtype, &all, &[], 1);
        let mut given = vec![if self.rng.bool() { self.shrunk(first) } else { first }];
        if self.one_in(6) {
            let running = self.builder.push(ExprKind::Scan(given[0]), dtype);
            let value = self.expr_using(running, &all, &given);
            return self.store(value, &all);
        }
        for reductions_left in (0..self.rng.usize(0..=3)).rev() {
            let reduction = self.one_of(Reduction::VARIANTS);
            let term = self.expr_using(given[0], &all, &given);
            let term =
                if reduction != Reduction::Sum && self.one_in(6) { self.builder.cast(term, DType::Bool) } else { term };
            let total = self.builder.push(ExprKind::Reduce(reduction, term), self.builder.dtype(term));
            given.push(self.shrunk(total));
            if reductions_left == 0 && self.rng.bool() || self.one_in(4) {
                let value = self.expr_using(total, &outer, &[]);
                self.store(value, &outer);
            }
        }
        if self.builder.nest.stores.is_empty() || self.one_in(3) {
            let last = self.builder.cast(given[given.len() - 1], dtype);
            let value = self.builder.map(Elementwise::Add, &[given[0], last]);
            self.store(value, &all);
        }
        if self.one_in(3) {
            self.update_in_place();
        }
    }

    fn matmul(&mut self) {
        let dtype = self.one_of(&[DType::F32, DType::Bf16, DType::F16]);
        let [a, b] = [LoopRole::Row, LoopRole::Column].map(|side| {
            let loops = self.loops(&[LoopRole::Parallel, side, LoopRole::Reduced]);
            if self.one_in(4) { self.expr(dtype, &loops, &[], 1) } else { self.load(dtype, &loops) }
        });
        let dot = self.builder.push(ExprKind::Dot(a, b), dtype);
        let outer = self.builder.nest.independent_loops();
        for _ in 0..self.rng.usize(1..=2) {
            let value = self.expr_using(dot, &outer, &[]);
            self.store(value, &outer);
        }
    }

    fn scatter(&mut self) {
        let outer = self.loops(&[LoopRole::Parallel]);
        let all = self.loops(&[LoopRole::Parallel, LoopRole::Serial]);
        let dtype = self.number_type();
        let value = self.expr(dtype, &all, &[], 1);
        let strides = self.distinct_strides(&outer);
        let mut address = self.builder.address(dtype, &strides);
        self.look_up(&mut address, &all);
        self.builder.nest.stores.push(Store { address, value, add: self.rng.bool() });
    }

    fn top_k(&mut self) {
        let serial = self.loops(&[LoopRole::Serial])[0];
        let row = self.builder.nest.extent(LoopRole::Reduced);
        self.builder.nest.loops[serial].extent = self.rng.u64(1..=row.min(if row < 30 { 30 } else { 5 }));
        let dtype = self.one_of(DType::VARIANTS);
        let loops = self.loops(&[LoopRole::Parallel, LoopRole::Reduced]);
        let keys = if dtype == DType::Bool { self.load(dtype, &loops) } else { self.expr(dtype, &loops, &[], 2) };
        let ranked = self.builder.push(ExprKind::TopKIndex(keys), DType::I32);
        let strides = self.distinct_strides(&self.loops(&[LoopRole::Parallel, LoopRole::Serial]));
        self.builder.store(ranked, &strides);
    }
}
