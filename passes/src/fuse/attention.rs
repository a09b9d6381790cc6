//! The kernels of attention and of its gradients: see [`tg_ir::kernel::Chain`].

use super::Fuser;
use super::draft::{Argument, Want, flatten, variable};
use super::inline::positions;
use crate::communicate::LocalOp;
use tg_ir::ids::{ExprId, ValueId};
use tg_ir::kernel::{Address, Affine, ExprKind, Loop, Role, Store};
use tg_ir::op::{Attention, Elementwise, Factors, Gives, Op};
use tg_ir::types::{DType, Scalar};

/// One kernel while its expressions are written. It has a loop for each factor, and a second one for the width.
struct Writer<'a, 'b> {
    fuser: &'a mut Fuser<'b>,
    kernel: usize,
    operands: &'b [ValueId],
    factors: Factors,
    /// The position along each factor, with the width as the inner loop and as the columns.
    along: [Vec<Affine>; 2],
    attention: Attention,
}

const INNER: usize = 0;
const COLUMNS: usize = 1;

impl Fuser<'_> {
    pub(super) fn store_attention(&mut self, value: ValueId, attention: Attention) {
        let graph = self.graph;
        let node = &graph[value];
        let leader =
            attention.gives.leader().map(|gives| LocalOp::Compute(Op::Attention(Attention { gives, ..attention })));
        let leads = |&other: &ValueId| {
            other < value && Some(&graph[other].op) == leader.as_ref() && graph[other].operands == node.operands
        };
        if let Some(leader) = graph.users(node.operands[0]).find(leads).filter(|at| !self.companions.contains_key(at)) {
            self.stored[leader.index()] = true;
            self.companions.insert(leader, value);
            return;
        }
        let factors_of =
            |value: ValueId, op| Factors::of(&Op::Attention(op), &graph.operand_types(node), &graph[value].ty);
        let factors = factors_of(value, attention);
        let (queries, keys) =
            if attention.gives.is_of_keys() { (Role::Reduced, Role::Row) } else { (Role::Row, Role::Reduced) };
        let roles = [Role::Parallel, Role::Parallel, queries, queries, keys, Role::Inner];
        let mut loops: Vec<Loop> =
            factors.factors.iter().zip(roles).map(|(own, role)| Loop { extent: own.size, role }).collect();
        loops.push(Loop { extent: node.ty.shape[node.ty.rank() - 1], role: Role::Column });
        let count = loops.len();
        let along = [0, 1].map(|later| {
            (0..Attention::WIDTH).chain([Attention::WIDTH + later]).map(|at| variable(&loops, at)).collect::<Vec<_>>()
        });
        let place = |value: ValueId, factors: &Factors| {
            flatten(count, &positions(count, &factors.result, &along[COLUMNS]), &graph[value].ty.shape)
        };
        let kernel = self.begin(value, loops, place(value, &factors));
        let companion = self.companions.get(&value).map(|&later| {
            let LocalOp::Compute(Op::Attention(own)) = graph[later].op else {
                unreachable!("a companion is attention")
            };
            self.kernels[kernel].1.arguments.push(Argument::Value(later));
            (own.gives, Address { buffer: 1, at: place(later, &factors_of(later, own)), lookup: None, mask: None })
        });
        let mut writer = Writer { fuser: self, kernel, operands: &node.operands, factors, along, attention };
        let own = writer.result(attention.gives);
        let companion = companion.map(|(gives, address)| Store { address, value: writer.result(gives), add: false });
        let draft = &mut self.kernels[kernel].1;
        (draft.store.value, draft.companion) = (own, companion);
    }
}

impl Writer<'_, '_> {
    fn operand(&mut self, number: usize, width: usize) -> ExprId {
        let (value, along) = (self.operands[number], &self.along[width]);
        let dims = positions(along.len() + 1, &self.factors.operands[number], along);
        let want = Want { for_dot: true, ..Want::at(along.len() + 1, dims, &self.fuser.graph[value].ty.shape) };
        self.fuser.ask(self.kernel, value, want)
    }

    fn constant_operand(&self, number: usize) -> Option<i64> {
        match self.fuser.graph[self.operands[number]].op {
            LocalOp::Compute(Op::Constant(Scalar::Int(number))) => Some(number),
            _ => None,
        }
    }

    fn expr(&mut self, kind: ExprKind, dtype: DType) -> ExprId {
        self.fuser.kernels[self.kernel].1.expr(kind, dtype)
    }

    fn map(&mut self, function: Elementwise, operands: &[ExprId]) -> ExprId {
        self.expr(ExprKind::Map(function, operands.into()), DType::F32)
    }

    fn number(&mut self, number: f64) -> ExprId {
        self.fuser.kernels[self.kernel].1.constant(Scalar::Float(number), DType::F32)
    }

    /// The product of an operand of the queries and one of the keys.
    fn product(&mut self, mut operands: [usize; 2]) -> ExprId {
        operands.rotate_left(usize::from(self.attention.gives.is_of_keys()));
        let [rows, terms] = operands.map(|number| self.operand(number, INNER));
        self.expr(ExprKind::Score(rows, terms), DType::F32)
    }

    fn score(&mut self) -> ExprId {
        let factors = [self.product([0, 1]), self.number(self.attention.scale.as_f64())];
        let (mut score, hidden) = (self.map(Elementwise::Mul, &factors), self.number(f64::NEG_INFINITY));
        if self.constant_operand(Attention::MASK) != Some(1) {
            let mask = self.operand(Attention::MASK, INNER);
            score = match self.fuser.graph[self.operands[Attention::MASK]].ty.dtype {
                DType::Bool => self.map(Elementwise::Select, &[mask, score, hidden]),
                _ if self.attention.mask_replaces => {
                    let threshold = self.number(Attention::HIDDEN);
                    let is_hidden = self.expr(ExprKind::Map(Elementwise::Le, vec![mask, threshold]), DType::Bool);
                    let biased = self.map(Elementwise::Add, &[score, mask]);
                    self.map(Elementwise::Select, &[is_hidden, mask, biased])
                }
                _ => self.map(Elementwise::Add, &[score, mask]),
            };
        }
        let fixed = self.constant_operand(Attention::POSITIONS).zip(self.constant_operand(Attention::LAST));
        if fixed.is_none_or(|(position, last)| position > last) {
            let seen = ExprKind::Seen(self.operand(Attention::POSITIONS, INNER), self.operand(Attention::LAST, INNER));
            let seen = self.expr(seen, DType::Bool);
            score = self.map(Elementwise::Select, &[seen, score, hidden]);
        }
        score
    }

    /// The softmax of the score, from the log total that the forward pass found.
    fn weight(&mut self) -> ExprId {
        let (log_total, least) = (self.operand(7, INNER), self.number(f32::MIN.into()));
        // A query that sees nothing has a log total of -inf, and weights of zero.
        let terms = [self.score(), self.map(Elementwise::Max, &[log_total, least])];
        let lowered = self.map(Elementwise::Sub, &terms);
        self.map(Elementwise::Exp, &[lowered])
    }

    /// The gradient of the product of a query and a key.
    fn slope(&mut self) -> ExprId {
        let terms = [self.product([6, 2]), self.operand(8, INNER)];
        let factors = [self.weight(), self.map(Elementwise::Sub, &terms)];
        let factors = [self.map(Elementwise::Mul, &factors), self.number(self.attention.scale.as_f64())];
        self.map(Elementwise::Mul, &factors)
    }

    fn result(&mut self, gives: Gives) -> ExprId {
        let kind = match gives {
            Gives::LogTotal => ExprKind::LogTotal(self.score()),
            Gives::Average | Gives::UnguardedAverage => ExprKind::Average {
                scores: self.score(),
                values: self.operand(2, COLUMNS),
                is_guarded: gives == Gives::Average,
            },
            Gives::ByQueries => ExprKind::Dot(self.slope(), self.operand(1, COLUMNS)),
            Gives::ByKeys => ExprKind::Dot(self.slope(), self.operand(0, COLUMNS)),
            Gives::ByValues => ExprKind::Dot(self.weight(), self.operand(6, COLUMNS)),
        };
        let dtype = self.fuser.graph[self.operands[0]].ty.dtype;
        self.expr(kind, if gives == Gives::LogTotal { DType::F32 } else { dtype })
    }
}
