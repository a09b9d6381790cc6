//! Computing a value inside the kernel that wants it: first whether the kernel's loops can reach its operands, then
//! the expressions that do so.

use super::Fuser;
use super::draft::{Argument, Draft, Obstacle, Term, Want, bounds, combine, flatten, unflatten, variable};
use crate::communicate::LocalOp;
use tg_ir::graph::Node;
use tg_ir::ids::ExprId;
use tg_ir::kernel::{Affine, ExprKind, Loop, LoopRole};
use tg_ir::op::{DimMap, Elementwise, FactorKind, Factors, Op, Reduction};
use tg_ir::types::{DType, Scalar, TensorType, strides};

/// A row that is reduced and then used again is kept in one kernel up to this length. Beyond it, a second pass would
/// miss the cache anyway, and a kernel of its own can spread that pass over more threads.
const LONGEST_FUSED_ROW: u64 = 1 << 18;

/// How a kernel would reach the operands of a value.
pub struct Route {
    /// The kernel's loops afterwards.
    pub loops: Vec<Loop>,
    pub operands: Vec<Want>,
    /// For a matmul, the operand that gives the rows.
    rows: Option<usize>,
}

/// The position in each dimension of a tensor, from the position along each factor. Reshapes do not come here, so a
/// product has at most one factor.
pub fn positions(loops: usize, maps: &[DimMap], factors: &[Affine]) -> Vec<Affine> {
    let position = |map: &DimMap| match map {
        DimMap::Product(list) => combine(loops, 0, list.iter().map(|&factor| (&factors[factor], 1))),
        DimMap::Affine { offset, terms } => {
            combine(loops, *offset, terms.iter().map(|&(factor, step)| (&factors[factor], step)))
        }
    };
    maps.iter().map(position).collect()
}

pub fn route(draft: &Draft, want: &Want, node: &Node<LocalOp>, operands: &[&TensorType]) -> Result<Route, Obstacle> {
    let direct = |operands| Ok(Route { loops: draft.loops.clone(), operands, rows: None });
    let count = draft.loops.len();
    let op = match &node.op {
        LocalOp::Table(_) | LocalOp::Compute(Op::Constant(_)) => return direct(vec![]),
        LocalOp::Compute(Op::Reshape) => return direct(vec![Want { dims: None, ..want.clone() }]),
        LocalOp::Compute(Op::Map(_)) if operands.iter().all(|ty| ty.shape == node.ty.shape || ty.elements() == 1) => {
            let first = |ty: &TensorType| Want::at(count, vec![combine(count, 0, []); ty.rank()], &ty.shape);
            let same = |ty: &&TensorType| {
                if ty.shape == node.ty.shape { want.clone() } else { Want { for_dot: want.for_dot, ..first(ty) } }
            };
            return direct(operands.iter().map(same).collect());
        }
        LocalOp::Rearrange(moves) => {
            let dims = Want { dims: None, ..want.clone() }.positions(&draft.loops, &moves[0].extents)?;
            let flat = combine(count, moves[0].from.offset, dims.iter().zip(moves[0].from.strides.iter().copied()));
            return direct(vec![Want { flat, dims: None, ..want.clone() }]);
        }
        LocalOp::Compute(op) => op,
        LocalOp::Exchange { .. } => return Err(Obstacle::Final),
    };
    let factors = Factors::of(op, operands, &node.ty);
    let mut along = want.positions(&draft.loops, &node.ty.shape)?;
    if *op == Op::Iota {
        return direct(vec![]);
    }
    along.resize(factors.factors.len(), combine(count, 0, []));
    let (mut loops, mut rows) = (draft.loops.clone(), None);
    if let Op::Reduce { .. } | Op::Contract(_) = op {
        let roles = matmul_roles(draft, &along, &factors, node, operands[0].dtype);
        let reduced: Vec<usize> =
            (0..along.len()).filter(|&f| matches!(factors.factors[f].kind, FactorKind::Reduced(_))).collect();
        let sizes: Vec<u64> = reduced.iter().map(|&factor| factors.factors[factor].size).collect();
        let is_busy = draft.has(LoopRole::Row) || draft.has(LoopRole::Serial) || want.mask.is_some();
        let inner = match roles {
            _ if is_busy => return Err(Obstacle::Final),
            Some((first, roles)) if !draft.has(LoopRole::Reduced) && unused(&loops, &want.flat).is_empty() => {
                rows = Some(first);
                loops.iter_mut().zip(roles).for_each(|(each, role)| each.role = role);
                loops.extend([LoopRole::Row, LoopRole::Column].map(|role| Loop { extent: 1, role }));
                fresh_loops(&mut loops, &sizes)
            }
            Some(_) => return Err(Obstacle::Final),
            None => row_loops(&mut loops, &want.flat, &sizes)?,
        };
        reduced.into_iter().zip(inner).for_each(|(factor, position)| along[factor] = position);
    }
    let reach = |(maps, ty): (&Vec<DimMap>, &&TensorType)| Want {
        mask: want.mask,
        for_dot: want.for_dot || rows.is_some(),
        ..Want::at(loops.len(), positions(loops.len(), maps, &along), &ty.shape)
    };
    Ok(Route { operands: factors.operands.iter().zip(operands).map(reach).collect(), loops, rows })
}

/// The loops of several iterations on which a position does not depend.
fn unused(loops: &[Loop], position: &Affine) -> Vec<usize> {
    (0..loops.len()).filter(|&number| loops[number].extent > 1 && position.strides[number] == 0).collect()
}

/// Adds a reduced loop for each size, and at least one, and gives their variables.
fn fresh_loops(loops: &mut Vec<Loop>, sizes: &[u64]) -> Vec<Affine> {
    let first = loops.len();
    loops.extend(sizes.iter().chain([&1]).map(|&extent| Loop { extent, role: LoopRole::Reduced }));
    (0..sizes.len()).map(|number| variable(loops, first + number)).collect()
}

/// The positions along reduced factors of these sizes, for a reduction whose result is wanted at `result`. The loops
/// that the result does not depend on must make up exactly one row, or else there must be none.
fn row_loops(loops: &mut Vec<Loop>, result: &Affine, sizes: &[u64]) -> Result<Vec<Affine>, Obstacle> {
    let row = unused(loops, result);
    let has_rows = loops.iter().any(|each| each.role == LoopRole::Reduced);
    if row.is_empty() && !has_rows {
        return Ok(fresh_loops(loops, sizes));
    }
    let extents: Vec<u64> = row.iter().map(|&number| loops[number].extent).collect();
    let length: u64 = extents.iter().product();
    let is_reduced = |number: &usize| loops[*number].role == LoopRole::Reduced && loops[*number].extent > 1;
    let agrees = !has_rows || (0..loops.len()).filter(is_reduced).eq(row.iter().copied());
    if !agrees || length != sizes.iter().product::<u64>() || length > LONGEST_FUSED_ROW {
        return Err(Obstacle::Final);
    }
    row.iter().for_each(|&number| loops[number].role = LoopRole::Reduced);
    let variables: Vec<Affine> = row.iter().map(|&number| variable(loops, number)).collect();
    unflatten(loops, &flatten(loops.len(), &variables, &extents), sizes)
}

/// For a contraction that matmul kernels take, the operand that gives the rows and the role of each loop. Columns are
/// the side along which the kernel's stores are closest together.
fn matmul_roles(
    draft: &Draft,
    along: &[Affine],
    factors: &Factors,
    node: &Node<LocalOp>,
    dtype: DType,
) -> Option<(usize, Vec<LoopRole>)> {
    (matches!(node.op, LocalOp::Compute(Op::Contract(_))) && dtype.widened() == DType::F32).then_some(())?;
    let only_operand = |number: usize| {
        let factor =
            along.iter().position(|position| position.strides[number] != 0 && draft.loops[number].extent > 1)?;
        let [first, second] = [0, 1].map(|operand| factors.operands[operand].iter().any(|map| map.uses(factor)));
        (first != second).then_some(usize::from(second))
    };
    let sides: Vec<Option<usize>> = (0..draft.loops.len()).map(only_operand).collect();
    let spaced =
        sides.iter().zip(&draft.store.address.at.strides).filter_map(|(side, stride)| Some((stride.abs(), (*side)?)));
    let columns = spaced.min()?.1;
    let role = |side: &Option<usize>| {
        side.map_or(LoopRole::Parallel, |side| if side == columns { LoopRole::Column } else { LoopRole::Row })
    };
    Some((1 - columns, sides.iter().map(role).collect()))
}

impl Fuser<'_> {
    /// Builds the expression of `node` at `want`, in kernel `kernel`, and asks for its operands.
    pub(super) fn inline(&mut self, kernel: usize, want: &Want, node: &Node<LocalOp>, route: Route) -> ExprId {
        let Route { loops, mut operands, rows } = route;
        let dtype = node.ty.dtype;
        let has_weights = rows.is_some() && node.operands.iter().any(|&operand| self.is_weight(operand));
        let draft = &mut self.kernels[kernel].1;
        draft.has_weights |= has_weights;
        draft.extend_loops(loops);
        let op = match &node.op {
            LocalOp::Compute(op) => op,
            LocalOp::Table(slot) => {
                let load = draft.load(Argument::Table(*slot), combine(draft.loops.len(), 0, []), None, None);
                return draft.expr(load, dtype);
            }
            LocalOp::Rearrange(moves) => return self.load_move(kernel, node, &moves[0], operands.remove(0).flat),
            LocalOp::Exchange { .. } => unreachable!("an exchange has no route"),
        };
        match op {
            Op::Constant(value) => return draft.constant(*value, dtype),
            Op::Iota => return draft.expr(ExprKind::Index(want.flat.clone()), dtype),
            Op::Pad { value, .. } => return self.choose(kernel, node, operands, Some(*value)),
            Op::Concat { .. } => return self.choose(kernel, node, operands, None),
            Op::Gather(_) => {
                let (lookup, inside) = self.look_up(kernel, node, op, operands.remove(1));
                let mask = self.kernels[kernel].1.both(want.mask, inside);
                let found = self.ask(
                    kernel,
                    node.operands[0],
                    Want { lookup: Some(lookup), mask, dims: None, ..operands.remove(0) },
                );
                let draft = &mut self.kernels[kernel].1;
                let zero = draft.constant(Scalar::Int(0), dtype);
                return inside.map_or(found, |inside| draft.map(Elementwise::Select, &[inside, found, zero], dtype));
            }
            _ => {}
        }
        let terms: Vec<ExprId> =
            node.operands.iter().zip(operands).map(|(&value, want)| self.ask(kernel, value, want)).collect();
        let draft = &mut self.kernels[kernel].1;
        let from = draft.terms[terms[0].index()].1;
        let mut reduce = |reduction: Reduction, function: Option<Elementwise>| {
            let term = function.map_or(terms[0], |function| draft.map(function, &terms, from));
            let term = if from == dtype { term } else { draft.map(Elementwise::Cast, &[term], dtype) };
            draft.expr(ExprKind::Reduce(reduction, term), dtype)
        };
        match (op, rows) {
            (Op::Reduce { reduction, .. }, _) => reduce(*reduction, None),
            (Op::Contract(_), None) => reduce(Reduction::Sum, Some(Elementwise::Mul)),
            (Op::Contract(_), Some(rows)) => draft.expr(ExprKind::Dot(terms[rows], terms[1 - rows]), dtype),
            (Op::Map(function), _) if !op.is_view() => draft.map(*function, &terms, dtype),
            _ => terms[0],
        }
    }

    /// The lookup of a gather or scatter whose indices are at `indices`, and whether it is in range.
    pub(super) fn look_up(
        &mut self,
        kernel: usize,
        node: &Node<LocalOp>,
        op: &Op,
        indices: Want,
    ) -> ((ExprId, i64), Option<ExprId>) {
        let shape = &self.graph[node.operands[0]].ty.shape;
        let dim = op.looked_up().expect("the op is a gather or a scatter");
        let index = self.ask(kernel, node.operands[1], indices);
        ((index, strides(shape)[dim] as i64), self.kernels[kernel].1.is_inside(index, (i64::MIN, i64::MAX), shape[dim]))
    }

    /// The operand of a pad or concatenation that the position falls in, or else `fill`.
    fn choose(&mut self, kernel: usize, node: &Node<LocalOp>, operands: Vec<Want>, fill: Option<Scalar>) -> ExprId {
        let dtype = node.ty.dtype;
        let mut chosen = fill.map(|fill| self.kernels[kernel].1.constant(fill, dtype));
        for (&value, want) in node.operands.iter().zip(operands).rev() {
            let draft = &mut self.kernels[kernel].1;
            let (mut inside, mut reached) = (None, true);
            for (position, &size) in want.dims.iter().flatten().zip(&self.graph[value].ty.shape) {
                let (least, greatest) = bounds(&draft.loops, position);
                let narrow = least > i32::MIN.into() && greatest.max(size as i64) < i32::MAX.into();
                let index = draft.expr(ExprKind::Index(position.clone()), if narrow { DType::I32 } else { DType::I64 });
                let test = draft.is_inside(index, (least, greatest), size);
                (inside, reached) = (draft.both(inside, test), reached && greatest >= 0 && least < size as i64);
            }
            if reached {
                let mask = draft.both(want.mask, inside);
                let found = self.ask(kernel, value, Want { mask, ..want });
                let select =
                    |(inside, other)| self.kernels[kernel].1.map(Elementwise::Select, &[inside, found, other], dtype);
                chosen = Some(inside.zip(chosen).map_or(found, select));
            }
        }
        chosen.unwrap_or_else(|| self.kernels[kernel].1.constant(Scalar::Int(0), dtype))
    }

    /// The term of `value` at `want`, to be met when the pass comes to that value.
    pub(super) fn ask(&mut self, kernel: usize, value: tg_ir::ids::ValueId, want: Want) -> ExprId {
        let draft = &mut self.kernels[kernel].1;
        let requests = &mut self.requests[value.index()];
        let is_same = |&&(other, term): &&(usize, ExprId)| {
            other == kernel && matches!(&draft.terms[term.index()].0, Term::Wanted(known) if known.is_same(&want))
        };
        if let Some(&(_, term)) = requests.iter().find(is_same) {
            return term;
        }
        let term = draft.push(Term::Wanted(want), self.graph[value].ty.dtype);
        requests.push((kernel, term));
        term
    }
}
