//! A kernel while it is being put together, from its store backwards.

use crate::communicate::Shift;
use crate::numbering::Numbering;
use tg_ir::ids::{ExprId, SlotId, ValueId};
use tg_ir::kernel::{Address, Affine, Expr, ExprKind, Loop, LoopRole, Store};
use tg_ir::op::Elementwise;
use tg_ir::types::{DType, Scalar, strides};

/// What a kernel's argument points at.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Argument {
    Value(ValueId),
    /// This many elements of a value, from an offset that the device's table gives.
    Shifted(ValueId, Shift, u64),
    Table(SlotId),
}

/// Which element of a value a kernel wants, as a function of its loops.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Want {
    /// The row-major position.
    pub flat: Affine,
    /// The position in each dimension, unless a reshape has lost it.
    pub dims: Option<Vec<Affine>>,
    pub lookup: Option<(ExprId, i64)>,
    pub mask: Option<ExprId>,
    /// Whether it is for an operand of a matmul, which is read many times.
    pub for_dot: bool,
}

#[derive(Clone, Debug)]
pub enum Term {
    /// Not yet decided: it will be loaded or computed.
    Wanted(Want),
    /// An address's buffer is a number in [`Draft::arguments`].
    Done(ExprKind),
    Same(ExprId),
}

/// Why a position cannot be followed through an op.
#[derive(Clone, Copy, Debug)]
pub enum Obstacle {
    /// It can, once this loop is split so that the inner part has this extent.
    Split(usize, u64),
    Final,
}

#[derive(Clone, Debug)]
pub struct Draft {
    pub loops: Vec<Loop>,
    pub terms: Vec<(Term, DType)>,
    pub arguments: Vec<Argument>,
    pub store: Store,
    /// Attention may store a second result, to the second argument.
    pub companion: Option<Store>,
    /// Whether it is a matmul by a param, and whether it stores its value in another order than row-major.
    pub has_weights: bool,
    pub is_reordered: bool,
}

/// `offset` plus the sum of some positions, each times a step.
pub fn combine<'a>(loops: usize, offset: i64, terms: impl IntoIterator<Item = (&'a Affine, i64)>) -> Affine {
    let mut sum = Affine { offset, strides: vec![0; loops] };
    for (term, step) in terms {
        sum.offset += term.offset * step;
        sum.strides.iter_mut().zip(&term.strides).for_each(|(total, stride)| *total += stride * step);
    }
    sum
}

/// The variable of one loop. That of a single iteration is plain zero, so that equal positions are written alike.
pub fn variable(loops: &[Loop], number: usize) -> Affine {
    let strides = (0..loops.len()).map(|other| i64::from(other == number && loops[number].extent > 1));
    Affine { offset: 0, strides: strides.collect() }
}

pub fn flatten(loops: usize, dims: &[Affine], shape: &[u64]) -> Affine {
    combine(loops, 0, dims.iter().zip(strides(shape).into_iter().map(|stride| stride as i64)))
}

/// The least and greatest value of a position.
pub fn bounds(loops: &[Loop], position: &Affine) -> (i64, i64) {
    let reaches = || loops.iter().zip(&position.strides).map(|(each, stride)| (each.extent as i64 - 1) * stride);
    let total = |keep: fn(i64, i64) -> i64| position.offset + reaches().map(|reach| keep(reach, 0)).sum::<i64>();
    (total(i64::min), total(i64::max))
}

/// Turns a row-major position in `shape` into one for each dimension. That needs each loop to stay in one dimension.
pub fn unflatten(loops: &[Loop], flat: &Affine, shape: &[u64]) -> Result<Vec<Affine>, Obstacle> {
    let units: Vec<i64> = strides(shape).into_iter().map(|stride| stride as i64).collect();
    let start = |(unit, &size): (&i64, &u64)| combine(loops.len(), flat.offset / unit % size as i64, []);
    let mut dims: Vec<Affine> = units.iter().zip(shape).map(start).collect();
    for (number, (each, &stride)) in loops.iter().zip(&flat.strides).enumerate() {
        if stride == 0 || each.extent == 1 {
            continue;
        }
        let dim = units.iter().position(|&unit| unit <= stride.abs()).ok_or(Obstacle::Final)?;
        if stride % units[dim] != 0 {
            return Err(Obstacle::Final);
        }
        let step = (stride / units[dim]).unsigned_abs();
        if step * (each.extent - 1) >= shape[dim] {
            let inner = shape[dim] / step;
            let divides = shape[dim].is_multiple_of(step) && inner > 1 && each.extent.is_multiple_of(inner);
            return Err(if divides { Obstacle::Split(number, inner) } else { Obstacle::Final });
        }
        dims[dim].strides[number] = stride / units[dim];
    }
    let inside = |(position, &size): (&Affine, &u64)| {
        let (least, greatest) = bounds(loops, position);
        least >= 0 && greatest < size as i64
    };
    if dims.iter().zip(shape).all(inside) { Ok(dims) } else { Err(Obstacle::Final) }
}

impl Want {
    /// The element of a tensor of `shape` at these positions.
    pub fn at(loops: usize, dims: Vec<Affine>, shape: &[u64]) -> Self {
        Self { flat: flatten(loops, &dims, shape), dims: Some(dims), lookup: None, mask: None, for_dot: false }
    }

    pub fn is_same(&self, other: &Self) -> bool {
        (&self.flat, self.lookup, self.mask, self.for_dot) == (&other.flat, other.lookup, other.mask, other.for_dot)
    }

    /// The position in each dimension of `shape`. A masked position may be wild, and then says nothing of them.
    pub fn positions(&self, loops: &[Loop], shape: &[u64]) -> Result<Vec<Affine>, Obstacle> {
        match (&self.dims, self.lookup, self.mask) {
            (Some(dims), None, _) => Ok(dims.clone()),
            (None, None, None) => unflatten(loops, &self.flat, shape),
            _ => Err(Obstacle::Final),
        }
    }
}

impl Draft {
    /// A kernel that stores into `value`. Its store is yet to be given a value.
    pub fn new(loops: Vec<Loop>, value: ValueId, at: Affine) -> Self {
        let store =
            Store { address: Address { buffer: 0, at, lookup: None, mask: None }, value: ExprId(0), add: false };
        Self {
            loops,
            terms: vec![],
            arguments: vec![Argument::Value(value)],
            store,
            companion: None,
            has_weights: false,
            is_reordered: false,
        }
    }

    pub fn has(&self, role: LoopRole) -> bool {
        self.loops.iter().any(|each| each.role == role)
    }

    /// Whether the kernel reads what it wants many times. Attention reads the rows of its scores once.
    pub fn reads_often(&self, want: &Want) -> bool {
        let moves =
            |role| self.loops.iter().zip(&want.flat.strides).any(|(each, &stride)| each.role == role && stride != 0);
        want.for_dot && (!moves(LoopRole::Inner) || moves(LoopRole::Reduced))
    }

    pub fn push(&mut self, term: Term, dtype: DType) -> ExprId {
        self.terms.push((term, dtype));
        ExprId::new(self.terms.len() - 1)
    }

    /// Adds an expression, or finds an equal one, so that equal masks make equal wants.
    pub fn expr(&mut self, kind: ExprKind, dtype: DType) -> ExprId {
        let is_equal =
            |term: &(Term, DType)| matches!(term, (Term::Done(other), own) if *other == kind && *own == dtype);
        self.terms.iter().position(is_equal).map(ExprId::new).unwrap_or_else(|| self.push(Term::Done(kind), dtype))
    }

    pub fn map(&mut self, function: Elementwise, operands: &[ExprId], dtype: DType) -> ExprId {
        self.expr(ExprKind::Map(function, operands.into()), dtype)
    }

    pub fn constant(&mut self, value: Scalar, dtype: DType) -> ExprId {
        self.expr(ExprKind::Constant(value.cast(dtype.widened())), dtype)
    }

    pub fn both(&mut self, a: Option<ExprId>, b: Option<ExprId>) -> Option<ExprId> {
        a.zip(b).map(|(a, b)| self.map(Elementwise::And, &[a, b], DType::Bool)).or(a).or(b)
    }

    /// Whether `index` is in `0..size`, leaving out the tests that `bounds` make needless.
    pub fn is_inside(&mut self, index: ExprId, (least, greatest): (i64, i64), size: u64) -> Option<ExprId> {
        let dtype = self.terms[index.index()].1;
        let mut test = |limit: i64, flip: bool| {
            let limit = self.constant(Scalar::Int(limit), dtype);
            self.map(Elementwise::Le, &if flip { [limit, index] } else { [index, limit] }, DType::Bool)
        };
        let tests =
            ((least < 0).then(|| test(0, true)), (greatest >= size as i64).then(|| test(size as i64 - 1, false)));
        self.both(tests.0, tests.1)
    }

    pub fn load(
        &mut self,
        argument: Argument,
        at: Affine,
        lookup: Option<(ExprId, i64)>,
        mask: Option<ExprId>,
    ) -> ExprKind {
        let buffer = self.arguments.iter().position(|&known| known == argument).unwrap_or_else(|| {
            self.arguments.push(argument);
            self.arguments.len() - 1
        });
        ExprKind::Load(Address { buffer, at, lookup, mask })
    }

    fn done(&self, term: ExprId) -> Option<&ExprKind> {
        match &self.terms[term.index()].0 {
            Term::Done(kind) => Some(kind),
            Term::Same(other) => self.done(*other),
            Term::Wanted(_) => None,
        }
    }

    /// Whether a selection only puts zero where its load gives zero anyway.
    fn is_masking(&self, operands: &[ExprId]) -> bool {
        matches!(self.done(operands[1]), Some(ExprKind::Load(address)) if address.mask == Some(operands[0]))
            && matches!(self.done(operands[2]), Some(ExprKind::Constant(zero)) if zero.as_f64().to_bits() == 0)
    }

    fn positions(&mut self) -> impl Iterator<Item = &mut Affine> {
        let of_terms = self.terms.iter_mut().flat_map(|(term, _)| match term {
            Term::Wanted(want) => want.dims.iter_mut().flatten().chain([&mut want.flat]).collect(),
            Term::Done(ExprKind::Index(at) | ExprKind::Load(Address { at, .. })) => vec![at],
            _ => vec![],
        });
        of_terms.chain([&mut self.store].into_iter().chain(&mut self.companion).map(|store| &mut store.address.at))
    }

    /// Replaces the loops by `loops`, of which the first are the present ones, perhaps with new roles.
    pub fn extend_loops(&mut self, loops: Vec<Loop>) {
        self.positions().for_each(|at| at.strides.resize(loops.len(), 0));
        self.loops = loops;
    }

    pub fn split_loop(&mut self, number: usize, inner: u64) {
        self.positions().for_each(|at| at.strides.insert(number, at.strides[number] * inner as i64));
        self.loops.insert(number, Loop { extent: self.loops[number].extent / inner, ..self.loops[number] });
        self.loops[number + 1].extent = inner;
    }

    pub fn make_innermost(&mut self, number: usize) {
        self.positions().for_each(|at| at.strides[number..].rotate_left(1));
        self.loops[number..].rotate_left(1);
    }

    /// Has a term that is wanted be loaded from another place.
    pub fn move_want(&mut self, term: ExprId, flat: Affine) {
        if let Term::Wanted(want) = &mut self.terms[term.index()].0 {
            (want.flat, want.dims) = (flat, None);
        }
    }

    /// Sorts the loops by role, drops those of one iteration that the form does not need, and joins the rest where
    /// every position allows it.
    fn tidy_loops(&mut self) {
        let mut order: Vec<usize> = (0..self.loops.len()).collect();
        order.sort_by_key(|&number| self.loops[number].role);
        self.positions().for_each(|at| at.strides = order.iter().map(|&number| at.strides[number]).collect());
        self.loops = order.iter().map(|&number| self.loops[number]).collect();
        for number in (0..self.loops.len()).rev() {
            let Loop { extent, role } = self.loops[number];
            let inner = self.loops.get(number + 1).filter(|inner| inner.role == role).map(|inner| inner.extent);
            let is_only = inner.is_none() && (number == 0 || self.loops[number - 1].role != role);
            let runs_on = |at: &mut Affine, inner: u64| at.strides[number] == at.strides[number + 1] * inner as i64;
            if extent == 1 && is_only && role != LoopRole::Parallel {
                self.positions().for_each(|at| at.strides[number] = 0);
            } else if extent == 1 || inner.is_some_and(|inner| self.positions().all(|at| runs_on(at, inner))) {
                self.loops[number + usize::from(extent > 1)].extent *= extent;
                self.loops.remove(number);
                self.positions().for_each(|at| _ = at.strides.remove(number));
            }
        }
    }

    /// The loops, the expressions that the stores need in an order that defines each before its uses, and the stores.
    /// `buffer` gives the final number of each argument that is used.
    pub fn finish(mut self, mut buffer: impl FnMut(Argument) -> usize) -> (Vec<Loop>, Vec<Expr>, Vec<Store>) {
        self.tidy_loops();
        let mut stores: Vec<Store> = [&self.store].into_iter().chain(&self.companion).cloned().collect();
        let mut sorter =
            Sorter { draft: &self, numbers: vec![None; self.terms.len()], known: Numbering::new(), exprs: vec![] };
        stores.iter_mut().for_each(|store| sorter.address(&mut store.address, &mut buffer));
        stores.iter_mut().for_each(|store| sorter.expr(&mut store.value, &mut buffer));
        let exprs = sorter.exprs;
        (self.loops, exprs, stores)
    }
}

struct Sorter<'a> {
    draft: &'a Draft,
    numbers: Vec<Option<ExprId>>,
    known: Numbering<Expr>,
    exprs: Vec<Expr>,
}

impl Sorter<'_> {
    fn address(&mut self, address: &mut Address, buffer: &mut impl FnMut(Argument) -> usize) {
        address.buffer = buffer(self.draft.arguments[address.buffer]);
        address.operands_mut().for_each(|operand| self.expr(operand, buffer));
    }

    /// Replaces the number of a term by that of its expression.
    fn expr(&mut self, id: &mut ExprId, buffer: &mut impl FnMut(Argument) -> usize) {
        let term = id.index();
        if let Some(number) = self.numbers[term] {
            *id = number;
            return;
        }
        match self.draft.terms[term].clone() {
            (Term::Wanted(_), _) => unreachable!("every want is met before a kernel is finished"),
            (Term::Same(other), _) => {
                *id = other;
                self.expr(id, buffer);
            }
            (Term::Done(ExprKind::Map(Elementwise::Select, operands)), _) if self.draft.is_masking(&operands) => {
                *id = operands[1];
                self.expr(id, buffer);
            }
            (Term::Done(mut kind), dtype) => {
                match &mut kind {
                    ExprKind::Load(address) => self.address(address, buffer),
                    other => other.operands_mut().into_iter().for_each(|operand| self.expr(operand, buffer)),
                }
                let (number, is_new) = self.known.number(Expr { kind: kind.clone(), dtype });
                if is_new {
                    self.exprs.push(Expr { kind, dtype });
                }
                *id = ExprId::new(number);
            }
        }
        self.numbers[term] = Some(*id);
    }
}
