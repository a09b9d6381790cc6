//! Seeded random nests of every form.
//!
//! All their values are small whole numbers, so sums are exact in any order and in any type, and a kernel has to agree
//! with the reference exactly.

use crate::draft::Draft;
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

pub fn nest(form: NestKind, seed: u64) -> Nest {
    let mut rng = Rng::with_seed(seed);
    let roles: &[(LoopRole, usize, u64)] = match form {
        NestKind::Map => &[(LoopRole::Parallel, 0, 6000)],
        NestKind::Rows if rng.bool() => &[(LoopRole::Parallel, 0, 8), (LoopRole::Reduced, 1, 3000)],
        NestKind::Rows => &[(LoopRole::Parallel, 0, 200), (LoopRole::Reduced, 1, 100)],
        NestKind::Matmul if rng.u8(..3) == 0 => &[
            (LoopRole::Parallel, 0, 3),
            (LoopRole::Row, 1, 8),
            (LoopRole::Column, 1, 150),
            (LoopRole::Reduced, 1, 100),
        ],
        NestKind::Matmul => {
            &[(LoopRole::Parallel, 0, 2), (LoopRole::Row, 1, 70), (LoopRole::Column, 1, 70), (LoopRole::Reduced, 1, 50)]
        }
        NestKind::Attention => unreachable!("attention is tested through the compiler"),
        NestKind::Scatter => &[(LoopRole::Parallel, 0, 300), (LoopRole::Serial, 1, 20)],
        NestKind::TopK => &[(LoopRole::Parallel, 0, 20), (LoopRole::Serial, 1, 1), (LoopRole::Reduced, 1, 400)],
    };
    let mut loops = Vec::new();
    for &(role, fewest, most) in roles {
        let count = if form == NestKind::TopK && role == LoopRole::Serial {
            1
        } else {
            rng.usize(1..=6).saturating_sub(3).max(1)
        };
        let count = if rng.u8(..8) == 0 { fewest } else { count };
        let mut left = most;
        for later in (0..count as u32).rev() {
            let extent = rng.u64(1..=(left as f64).powf(1.5 / (1.5 + f64::from(later))) as u64);
            // Round extents allow the wide accesses, and ragged ones need the tails.
            let extent = if rng.bool() && extent >= 8 { extent / 8 * 8 } else { extent };
            loops.push((role, extent));
            left /= extent;
        }
    }
    let mut writer = Writer { draft: Draft::new(&loops), rng };
    match form {
        NestKind::Map => writer.map(),
        NestKind::Rows => writer.rows(),
        NestKind::Matmul => writer.matmul(),
        NestKind::Attention => unreachable!("attention is tested through the compiler"),
        NestKind::Scatter => writer.scatter(),
        NestKind::TopK => writer.top_k(),
    }
    let Writer { draft: Draft { mut nest }, mut rng } = writer;
    for buffer in &mut nest.buffers {
        buffer.alignment = if rng.u8(..4) == 0 { buffer.dtype.size() << rng.u8(..3) } else { 64 };
    }
    nest
}

struct Writer {
    draft: Draft,
    rng: Rng,
}

impl Writer {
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
        self.draft.nest.loops_of(roles)
    }

    /// Strides that give each iteration of `loops` an element of its own.
    fn layout(&mut self, loops: &[usize]) -> Vec<i64> {
        let mut order = loops.to_vec();
        if self.rng.bool() {
            self.rng.shuffle(&mut order);
        }
        let (mut strides, mut size) = (vec![0; self.draft.nest.loops.len()], 1);
        for &number in order.iter().rev() {
            size += if self.one_in(6) { self.rng.i64(1..4) } else { 0 };
            strides[number] = if self.one_in(10) { -size } else { size };
            size *= self.draft.nest.loops[number].extent as i64;
        }
        strides
    }

    fn some_of(&mut self, loops: &[usize]) -> Vec<usize> {
        loops.iter().copied().filter(|_| !self.one_in(6)).collect()
    }

    fn is_within(&mut self, index: ExprId, end: i64) -> ExprId {
        let [zero, end] = [0, end].map(|bound| self.draft.constant(bound, self.draft.dtype(index)));
        let bounds = [self.draft.map(Elementwise::Le, &[zero, index]), self.draft.map(Elementwise::Lt, &[index, end])];
        self.draft.map(Elementwise::And, &bounds)
    }

    fn index(&mut self, at: Affine) -> ExprId {
        let dtype = self.one_of(&[DType::I32, DType::I64]);
        self.draft.push(ExprKind::Index(at), dtype)
    }

    /// Makes `address` pick one of several copies of its buffer, by an index that may be out of range.
    fn look_up(&mut self, address: &mut Address, loops: &[usize]) {
        let (loops, dtype) = (self.some_of(loops), self.one_of(&[DType::I32, DType::I64]));
        let strides = self.layout(&loops);
        let index = self.draft.load(dtype, &strides);
        let buffer = &mut self.draft.nest.buffers[address.buffer];
        address.lookup = Some((index, buffer.elements as i64));
        buffer.elements *= LARGEST as u64;
        address.mask = Some(self.is_within(index, LARGEST));
    }

    fn load(&mut self, dtype: DType, loops: &[usize]) -> ExprId {
        let own = self.some_of(loops);
        let strides = self.layout(&own);
        let mut address = self.draft.address(dtype, &strides);
        match self.rng.u8(..10) {
            // As a pad does, the address runs off both ends of the buffer.
            0 | 1 => {
                let buffer = &mut self.draft.nest.buffers[address.buffer];
                buffer.elements = (buffer.elements * 2 / 3).max(1);
                let elements = buffer.elements as i64;
                address.at.offset -= elements / 4;
                let position = self.index(address.at.clone());
                address.mask = Some(self.is_within(position, elements));
            }
            2 => {
                let loops = self.some_of(loops);
                let strides = self.layout(&loops);
                address.mask = Some(self.draft.load(DType::Bool, &strides));
            }
            3 => self.look_up(&mut address, loops),
            _ => {}
        }
        self.draft.push(ExprKind::Load(address), dtype)
    }

    /// The same type, and small again.
    fn shrunk(&mut self, value: ExprId) -> ExprId {
        let dtype = self.draft.dtype(value);
        let divisor = self.draft.constant(5, dtype);
        if dtype == DType::Bool { value } else { self.draft.map(Elementwise::Mod, &[value, divisor]) }
    }

    /// A number that depends on `loops` at most, and is made of new leaves and perhaps of those `given`.
    fn expr(&mut self, dtype: DType, loops: &[usize], given: &[ExprId], depth: u32) -> ExprId {
        use Elementwise::*;
        if depth == 0 || self.one_in(4) {
            return match self.rng.u8(..12) {
                0 => self.draft.constant(2, dtype),
                1 => {
                    let at = Affine { offset: self.rng.i64(-9..9), strides: self.layout(loops) };
                    let index = self.index(at);
                    let index = self.shrunk(index);
                    self.draft.cast(index, dtype)
                }
                2..8 if !given.is_empty() => {
                    let value = self.one_of(given);
                    self.draft.cast(value, dtype)
                }
                2 => {
                    let other = self.one_of(DType::VARIANTS);
                    let value = self.load(other, loops);
                    self.draft.cast(value, dtype)
                }
                _ => self.load(dtype, loops),
            };
        }
        let [a, b] = [0, 1].map(|_| self.expr(dtype, loops, given, depth - 1));
        match self.one_of(&[Add, Sub, Mul, Max, Min, Lt, Eq]) {
            comparison @ (Lt | Eq) => {
                let (condition, negated) = (self.draft.map(comparison, &[a, b]), self.draft.map(Neg, &[b]));
                self.draft.map(Select, &[condition, a, negated])
            }
            function => self.draft.map(function, &[a, b]),
        }
    }

    /// Like `expr`, but sure to depend on `value`.
    fn follow(&mut self, value: ExprId, loops: &[usize], given: &[ExprId]) -> ExprId {
        if self.draft.dtype(value) == DType::Bool || self.one_in(3) {
            return value;
        }
        let other = self.expr(self.draft.dtype(value), loops, given, 1);
        self.draft.map(Elementwise::Sub, &[value, other])
    }

    fn store(&mut self, value: ExprId, loops: &[usize]) {
        let dtype = self.one_of(DType::VARIANTS);
        let value = if self.one_in(5) { self.draft.cast(value, dtype) } else { value };
        let strides = self.layout(loops);
        self.draft.store(value, &strides);
    }

    /// Makes the only store add to what is there, as an update in place does.
    fn update_in_place(&mut self) {
        let [Store { address, value, .. }] = &self.draft.nest.stores[..] else { return };
        let (address, value) = (address.clone(), *value);
        let old = self.draft.push(ExprKind::Load(address), self.draft.dtype(value));
        self.draft.nest.stores[0].value = self.draft.map(Elementwise::Max, &[old, value]);
    }

    fn map(&mut self) {
        let (all, mut given) = (self.loops(&[LoopRole::Parallel]), Vec::new());
        for number in 0..self.rng.usize(1..=2) {
            let (dtype, loops) = (self.number_type(), if number == 0 { all.clone() } else { self.some_of(&all) });
            let value = self.expr(dtype, &loops, if loops == all { &given } else { &[] }, 2 - number as u32);
            self.store(value, &loops);
            given.push(value);
        }
        if self.one_in(3) {
            self.update_in_place();
        }
    }

    fn rows(&mut self) {
        let (outer, all) = (self.loops(&[LoopRole::Parallel]), self.loops(&[LoopRole::Parallel, LoopRole::Reduced]));
        let dtype = self.number_type();
        let first = self.expr(dtype, &all, &[], 1);
        let mut given = vec![if self.rng.bool() { self.shrunk(first) } else { first }];
        if self.one_in(6) {
            let running = self.draft.push(ExprKind::Scan(given[0]), dtype);
            let value = self.follow(running, &all, &given);
            return self.store(value, &all);
        }
        for stage in (0..self.rng.usize(0..=3)).rev() {
            let reduction = self.one_of(Reduction::VARIANTS);
            let term = self.follow(given[0], &all, &given);
            let term =
                if reduction != Reduction::Sum && self.one_in(6) { self.draft.cast(term, DType::Bool) } else { term };
            let total = self.draft.push(ExprKind::Reduce(reduction, term), self.draft.dtype(term));
            given.push(self.shrunk(total));
            if stage == 0 && self.rng.bool() || self.one_in(4) {
                let value = self.follow(total, &outer, &[]);
                self.store(value, &outer);
            }
        }
        if self.draft.nest.stores.is_empty() || self.one_in(3) {
            let last = self.draft.cast(given[given.len() - 1], dtype);
            let value = self.draft.map(Elementwise::Add, &[given[0], last]);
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
        let (product, outer) = (self.draft.push(ExprKind::Dot(a, b), dtype), self.draft.nest.independent_loops());
        for _ in 0..self.rng.usize(1..=2) {
            let value = self.follow(product, &outer, &[]);
            self.store(value, &outer);
        }
    }

    fn scatter(&mut self) {
        let (outer, all) = (self.loops(&[LoopRole::Parallel]), self.loops(&[LoopRole::Parallel, LoopRole::Serial]));
        let dtype = self.number_type();
        let value = self.expr(dtype, &all, &[], 1);
        let strides = self.layout(&outer);
        let mut address = self.draft.address(dtype, &strides);
        self.look_up(&mut address, &all);
        self.draft.nest.stores.push(Store { address, value, add: self.rng.bool() });
    }

    fn top_k(&mut self) {
        let (serial, row) = (self.loops(&[LoopRole::Serial])[0], self.draft.nest.extent(LoopRole::Reduced));
        self.draft.nest.loops[serial].extent = self.rng.u64(1..=row.min(if row < 30 { 30 } else { 5 }));
        let (dtype, loops) = (self.one_of(DType::VARIANTS), self.loops(&[LoopRole::Parallel, LoopRole::Reduced]));
        let keys = if dtype == DType::Bool { self.load(dtype, &loops) } else { self.expr(dtype, &loops, &[], 2) };
        let ranked = self.draft.push(ExprKind::TopKIndex(keys), DType::I32);
        let strides = self.layout(&self.loops(&[LoopRole::Parallel, LoopRole::Serial]));
        self.draft.store(ranked, &strides);
    }
}
